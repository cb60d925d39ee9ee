"""A Hamming code that corrects one wrong bit in a word and detects two (SEC-DED)."""

import numpy as np

from unscathed.faults.damage import Edit
from unscathed.faults.editing import edited_words
from unscathed.faults.sites import BIT_OPERATIONS, Group, Kind
from unscathed.faults.storage import Integer
from unscathed.hardware.protection import Protection


class ErrorCorrection(Protection):
    """Check bits for each protected word. One wrong bit is mended, two are left, and three may be made worse."""

    scheme = "ecc"

    @staticmethod
    def spare_bits(bits: int) -> int:
        return _hamming_columns(bits)[-1].bit_length() + 1

    def spares(self, group: Group, index: np.ndarray) -> list[Group]:
        name, bits = f"{group.name}#check", group.storage.bits
        checks = _check_bits(group.storage.encode(group.flat[index]), bits).astype(np.int32)
        storage = Integer(0, 2 ** self.spare_bits(bits) - 1)
        return [Group(name, Kind.CHECK, checks, storage, group.role, timed=group.timed, spare_of=group.name)]

    def read(self, words: list[np.ndarray], removed: list[np.ndarray], bits: int) -> tuple[np.ndarray, np.ndarray]:
        data, checks = words
        syndrome = (_check_bits(data, bits) ^ checks) >> np.uint64(1)
        odd = _parity(data) ^ _parity(checks)
        for bit, column in enumerate(_hamming_columns(bits)):
            data = data ^ (((syndrome == column) * odd) << np.uint64(bit))
        return data, removed[0]

    def passes(self, group: Group, edit: Edit) -> np.ndarray | None:
        passing = ~self.protects(group, edit)
        if passing.all() or edit.operation == "remove":
            return np.ones_like(passing)
        if edit.operation not in BIT_OPERATIONS:
            return None
        words = group.storage.encode(group.flat[edit.index])
        flips = np.bitwise_count(words ^ edited_words(words, edit))
        return passing | (flips == 2) if (passing | (flips <= 2)).all() else None


def _hamming_columns(bits: int) -> list[int]:
    """The syndrome of each data bit: the numbers from 3 up that are no power of two."""
    return [number for number in range(3, 2 * bits + 3) if number & (number - 1)][:bits]


def _parity(words: np.ndarray) -> np.ndarray:
    return (np.bitwise_count(words) & 1).astype(np.uint64)


def _check_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """The Hamming bits of each word, shifted left by one, and an overall parity bit."""
    syndrome = np.zeros_like(words)
    for bit, column in enumerate(_hamming_columns(bits)):
        syndrome ^= ((words >> np.uint64(bit)) & np.uint64(1)) * np.uint64(column)
    return (syndrome << np.uint64(1)) | (_parity(words) ^ _parity(syndrome))
