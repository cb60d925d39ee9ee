"""Applying edits to stored values, for every engine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numba import njit

from unscathed.faults.edit import Edit
from unscathed.faults.sampling import as_indices, count_of, keyed, uniform
from unscathed.faults.sites import BIT_OPERATIONS, Group
from unscathed.faults.storage import FLOAT8, Integer
from unscathed.support.errors import InputError

_SET, _ADD, _SCALE, _RANDOM, _NOISE = range(5)
_CODES = {"remove": _SET, "set": _SET, "add": _ADD, "scale": _SCALE, "random": _RANDOM, "noise": _NOISE}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_NO_TABLE = np.zeros(1, np.float32)
_ALIGNMENT = 64


@cache
def _normal_quantiles() -> np.ndarray:
    """65,536 equally likely values of a standard normal: a look-up is ten times quicker than a logarithm."""
    from scipy.special import ndtri

    return ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)


@njit(inline="always")
def _edited(code: int, old: float, operand: float, site: int, rules: tuple, normal: np.ndarray) -> float:
    key, whole, low, high = rules
    if code == _RANDOM:
        new = low + uniform(key, site) * (high - low)
        if whole:
            new = np.floor(new)
            new = min(new + (new >= old), high)
        return new
    if code == _SET:
        return operand
    if code == _NOISE:
        # Four sites share the 64 bits of one draw.
        operand *= normal[(keyed(key, site >> 2) >> np.uint64(16 * (site & 3))) & np.uint64(0xFFFF)]
    new = old * operand if code == _SCALE else old + operand
    return min(max(np.rint(new), low), high) if whole else new


@njit(inline="always")
def _mask_loop(
    code: int, values: np.ndarray, mask: np.ndarray, operand: float, rules: tuple, normal: np.ndarray
) -> int:
    altered = 0
    for site in range(len(mask)):
        old = values[site]
        new = values.dtype.type(_edited(code, np.float64(old), operand, site, rules, normal))
        values[site] = new if mask[site] else old
        altered += mask[site] & (new != old)
    return altered


@njit(cache=True, nogil=True)
def _noise_loop(values: np.ndarray, mask: np.ndarray, deviation: float, rules: tuple, normal: np.ndarray) -> int:
    """The look-ups get a loop of their own, so that the loops before and after it vectorise."""
    draws, noise, altered = np.empty(256, np.uint64), np.empty(1024, np.float32), 0
    quarters = draws.view(np.uint16)
    for start in range(0, len(mask), len(noise)):
        part, hit = values[start : start + len(noise)], mask[start : start + len(noise)]
        for place in range((len(hit) + 3) // 4):
            draws[place] = keyed(rules[0], start // 4 + place)
        for place in range(len(hit)):
            noise[place] = normal[quarters[place]]
        for place in range(len(hit)):
            old = part[place]
            new = values.dtype.type(_edited(_ADD, np.float64(old), deviation * noise[place], 0, rules, normal))
            part[place] = new if hit[place] else old
            altered += hit[place] & (new != old)
    return altered


@njit(cache=True, nogil=True)
def _edit_mask(
    code: int, values: np.ndarray, mask: np.ndarray, operand: float, rules: tuple, normal: np.ndarray
) -> int:
    # A constant code in each call gives each loop a body without branches, which vectorises.
    if code == _SET:
        return _mask_loop(_SET, values, mask, operand, rules, normal)
    if code == _RANDOM:
        return _mask_loop(_RANDOM, values, mask, operand, rules, normal)
    if code == _NOISE:
        return _noise_loop(values, mask, operand, rules, normal)
    return _mask_loop(code, values, mask, operand, rules, normal)


@njit(cache=True, nogil=True, boundscheck=True)
def _edit_indices(
    code: int, values: np.ndarray, index: np.ndarray, operands: np.ndarray, rules: tuple, normal: np.ndarray
) -> int:
    altered = 0
    for place, site in enumerate(index):
        old = values[site]
        operand = operands[min(place, len(operands) - 1)]
        values[site] = _edited(code, np.float64(old), operand, site, rules, normal)
        altered += values[site] != old
    return altered


def edited_words(words: np.ndarray, edit: Edit) -> np.ndarray:
    """What an operation on bits makes of the stored words of the sites that it hits."""
    return _BITWISE[edit.operation](words, np.asarray(edit.operand, np.uint64))


def _edit_bits(values: np.ndarray, edit: Edit, group: Group) -> int:
    index = as_indices(edit.index)
    before = group.word.encode(values[index])
    after = edited_words(before, edit)
    with np.errstate(invalid="ignore"):
        values[index] = group.word.decode(after)
    return int(np.bitwise_count(before ^ after).sum())


def storable(operand: object, group: Group) -> np.ndarray:
    """The nearest values to the operand that the group's bits can spell."""
    value = np.asarray(operand, np.float64)
    if isinstance(group.storage, Integer):
        ends = group.storage.decode(np.arange(2, dtype=np.uint64) << np.uint64(group.storage.bits - 1))
        low = min(group.storage.low, ends[1])
        return np.clip(np.rint(np.nan_to_num(value)), low, max(group.storage.high, -low - 1))
    return value


def apply_edit(values: np.ndarray, edit: Edit, group: Group) -> int:
    """Apply one edit to a group's flat `values`, in place. Returns how many values, or bits, changed."""
    if edit.operation in BIT_OPERATIONS:
        return _edit_bits(values, edit, group)
    if edit.operation == "scale" and np.any(zero := group.zero_at(edit.index)):
        return apply_edit(values, _as_sum(edit, values[edit.index] - np.float64(zero)), group)
    code, storage = _CODES[edit.operation], group.storage
    if isinstance(storage, Integer):
        rules = (np.uint64(edit.key), True, float(storage.low), float(storage.high))
    else:
        rules = (np.uint64(edit.key), False, *(group.span if code == _RANDOM else (0.0, 0.0)))
    normal = _normal_quantiles() if code == _NOISE else _NO_TABLE
    operand = group.zero_at(edit.index) if edit.operation == "remove" else edit.operand
    if edit.operation == "set":
        operand = storable(operand, group)
    # The kernels round to whole numbers or to float32, and not to fewer bits.
    before = values[edit.index] if str(storage) in FLOAT8 else None
    if edit.index.dtype == np.bool_ and (isinstance(operand, float) or np.ndim(operand) == 0):
        if len(edit.index) != len(values):
            # The kernel checks no bounds.
            raise InputError(f'a mask of {len(edit.index)} sites does not fit "{group.name}".')
        altered = _edit_mask(code, values, edit.index, float(operand), rules, normal)
    else:
        operands = np.atleast_1d(np.asarray(operand, np.float64))
        altered = _edit_indices(code, values, as_indices(edit.index), operands, rules, normal)
    if before is not None and not isinstance(storage, Integer):
        values[edit.index] = storage.nearest(values[edit.index])
        altered = int(np.count_nonzero(values[edit.index] != before))
    return altered if edit.altered is None else edit.altered


def _as_sum(scaling: Edit, from_zero: np.ndarray) -> Edit:
    """Scaling about a zero point, as an addition to codes that lie so far from it."""
    return replace(scaling, operation="add", operand=from_zero * (scaling.operand - 1.0))


def damaged(group: Group, edits: Sequence[Edit]) -> np.ndarray:
    """A flat copy of a group's values with the edits applied."""
    values = group.flat.copy()
    for edit in edits:
        apply_edit(values, edit, group)
    return values


def damaged_words(group: Group, edits: Sequence[Edit]) -> np.ndarray:
    """`damaged`, as the stored bits. Values alone would lose some, such as the sign of a sign-magnitude zero."""
    first = next((place for place, edit in enumerate(edits) if edit.operation in BIT_OPERATIONS), len(edits))
    words = group.storage.encode(damaged(group, edits[:first]))
    for edit in edits[first:]:
        index = as_indices(edit.index)
        if edit.operation in BIT_OPERATIONS:
            words[index] = edited_words(words[index], edit)
        else:
            with np.errstate(invalid="ignore"):
                apply_edit(values := group.storage.decode(words).astype(group.flat.dtype), edit, group)
            words[index] = group.storage.encode(values[index])
    return words


def damaged_at(group: Group, edit: Edit) -> np.ndarray:
    """The new values of the sites that an edit hits. Not for random edits, which depend on position."""
    part = group.part(edit.index)
    apply_edit(part.values, edit.narrowed(slice(None), np.arange(part.size)), part)
    return part.values


def count_altered(group: Group, edits: Sequence[Edit]) -> int:
    """How many sites the edits change. A faulted neuron always counts."""
    if group.kind.is_signal:
        return sum(count_of(edit.index) if edit.altered is None else edit.altered for edit in edits)
    values = group.flat.copy()
    return sum(apply_edit(values, edit, group) for edit in edits)


class WorkingCopy:
    """One reusable copy of a group's values, so that sparse damage costs time in proportion to its size."""

    def __init__(self, group: Group) -> None:
        self.group = group
        # Aligned as PyTorch aligns: matrix products are quicker so, and round the same in every process.
        room = np.empty(group.flat.nbytes + _ALIGNMENT, np.uint8)
        start = -room.ctypes.data % _ALIGNMENT
        self.values = room[start : start + group.flat.nbytes].view(group.flat.dtype)
        np.copyto(self.values, group.flat)
        # The sites of the last damage and their clean values; None where they are too many to pick out.
        self._undo: list[tuple[np.ndarray, np.ndarray]] | None = []

    def damage(self, edits: Sequence[Edit]) -> int:
        """Undo the last damage and apply this one. Returns how many sites changed."""
        if self._undo is None:
            np.copyto(self.values, self.group.flat)
        for index, clean in self._undo or ():
            self.values[index] = clean
        # A mask counts as the whole group. Reading the sites also fetches them into the cache for the edits.
        few = 64 * sum(len(edit.index) for edit in edits) < len(self.values)
        self._undo = [(edit.index, self.values[edit.index]) for edit in edits] if few else None
        return sum(apply_edit(self.values, edit, self.group) for edit in edits)
