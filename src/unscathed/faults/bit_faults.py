"""Faults of single stored bits."""

import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numba import njit

from unscathed.faults.base import Fault
from unscathed.faults.damage import Edit
from unscathed.faults.sampling import as_indices
from unscathed.faults.sites import Group, Kind
from unscathed.support.errors import InputError


@njit(cache=True, nogil=True)
def _by_word(hits: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gather ascending bit sites into the words that hold them, and a mask of the hit bits for each."""
    words, masks = np.empty(len(hits), np.int64), np.zeros(len(hits), np.uint64)
    count, last, bits = 0, -1, len(positions)
    # A division, or a branch on whether the word is new, would cost more than all the rest.
    shift = int(np.log2(bits)) if bits & (bits - 1) == 0 else -1
    for hit in hits:
        word = hit >> shift if shift >= 0 else hit // bits
        count += word != last
        words[count - 1] = last = word
        masks[count - 1] |= np.uint64(1) << np.uint64(positions[hit - word * bits])
    return words[:count], masks[:count]


@dataclass(frozen=True, kw_only=True)
class BitFault(Fault):
    """`bits` selects positions, counted from the least significant: 7, 23-30 or 0+31."""

    operation: ClassVar[str]
    needs = "stored weights with those bits"
    hits_bits = True
    default_rates = (0.0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)

    count: str = "binomial"
    bits: str | int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits is not None and not re.fullmatch(r"\d\d?(-\d\d?)?(\+\d\d?(-\d\d?)?)*", str(self.bits)):
            raise InputError(f'write bit positions as 7, 23-30 or 0+31, not "{self.bits}".')

    def bit_positions(self, group: Group) -> tuple[int, ...]:
        return tuple(self.positions(group).tolist())

    def positions(self, group: Group) -> np.ndarray:
        stored = np.arange(group.storage.bits)
        if self.bits is None or group.kind is Kind.CHECK:
            return stored
        spans = [[int(end) for end in span.split("-")] for span in str(self.bits).split("+")]
        return np.array([bit for bit in stored if any(min(s) <= bit <= max(s) for s in spans)], np.int64)

    def fits(self, group: Group) -> bool:
        return group.kind in (Kind.SYNAPSE, Kind.CHECK) and len(self.positions(group)) > 0

    def size(self, group: Group) -> int:
        return group.size * len(self.positions(group))

    def _on_bits(self, group: Group, words: np.ndarray, masks: np.ndarray | np.uint64) -> Edit:
        every = np.uint64(2**group.storage.bits - 1)
        return Edit(group.name, words, self.operation, masks ^ every if self.operation == "and" else masks)

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        return self._on_bits(group, *_by_word(as_indices(index), self.positions(group)))

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        return [self._on_bits(group, index, np.uint64(1 << int(bit))) for bit in self.positions(group)]


class BitFlip(BitFault):
    """The bit is inverted."""

    name = "bit-flip"
    operation = "xor"


class BitStuckAtZero(BitFault):
    """The bit reads 0."""

    name = "bit-stuck-0"
    operation = "and"


class BitStuckAtOne(BitFault):
    """The bit reads 1."""

    name = "bit-stuck-1"
    operation = "or"
