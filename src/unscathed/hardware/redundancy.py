"""Triple modular redundancy."""

from dataclasses import replace

import numpy as np

from unscathed.faults.damage import Edit
from unscathed.faults.sites import Group
from unscathed.hardware.protection import Protection


class TripleRedundancy(Protection):
    """Three copies of each protected word, and a vote on each bit."""

    scheme = "triple"

    @staticmethod
    def spare_bits(bits: int) -> int:
        return 2 * bits

    def spares(self, group: Group, index: np.ndarray) -> list[Group]:
        targets, sources = group.ends()
        copy = group.part(index, grid=(targets[index], sources[index]), spare_of=group.name)
        copies = [replace(copy, name=f"{group.name}#{number}") for number in (2, 3)]
        for each in copies:
            # A copy sticks at the ends of the whole group's range, as the first does.
            vars(each).update(span=group.span, largest=group.largest)
        return copies

    def read(self, words: list[np.ndarray], removed: list[np.ndarray], bits: int) -> tuple[np.ndarray, np.ndarray]:
        return _majority(*words), _majority(*removed)

    def passes(self, group: Group, edit: Edit) -> np.ndarray:
        return ~self.protects(group, edit)


def _majority(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    return (first & second) | (first & third) | (second & third)
