"""One operation on some sites, and the check that those sites can take it."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from unscathed.faults.sampling import as_indices, count_of
from unscathed.faults.sites import BIT_OPERATIONS, IN_FLIGHT, Group, Kind
from unscathed.faults.storage import Integer
from unscathed.support.errors import InputError, check_count, unknown

# These draw random numbers from the edit's key.
KEYED_OPERATIONS = ("random", "noise", "drop", "flip")
OPERATIONS = tuple(dict.fromkeys(operation for kind in Kind for operation in kind.operations))


@dataclass(frozen=True)
class Upsets:
    """The operand of "flip": how the bits that flip are drawn, anew for each sample.

    Attributes
    ----------
    bits
        The positions that can flip in each value, 0 for the least significant.
    rate, count
        The chance for each bit in one inference. If `exact`, that share of the bits flips, or just `count` of them.
    start, total
        The draw is over `total` bits, of which this group's come from `start` on. Edits of several groups
        with one key thus share a count.
    """

    bits: tuple[int, ...]
    rate: float
    exact: bool
    count: int | None
    start: int
    total: int


@dataclass(slots=True, weakref_slot=True, eq=False)
class Edit:
    """One operation on some sites of one group. It acts on whatever they hold when it is applied.

    Attributes
    ----------
    index
        Distinct flat positions in the group, or a mask over it.
    operation
        "remove"; "set", "add" or "scale"; "and", "or" or "xor" on the stored bits; "random" for any other
        value (for a neuron: a new level each sample); "noise" with the operand as its deviation; "drop"
        to lose each spike with the operand as its probability; "flip" for transient upsets.
    operand
        One number, or one for each site hit. For "flip", an `Upsets`.
    window
        The steps [start, stop) in which the edit holds; None for all.
    key
        Fixes the random operations, site by site.
    altered
        How many of the fault's sites change, where that is not the number of values that do.
    first_sample, highest
        Set by `Damage.for_batch`: the number of the batch's first sample, and the highest output of each of the
        group's neurons over all batches.
    """

    group: str
    index: np.ndarray
    operation: str
    operand: Any = 0.0
    window: tuple[int, int] | None = None
    key: int = 0
    altered: int | None = None
    first_sample: int = 0
    highest: np.ndarray | None = None

    def holds_at(self, step: int) -> bool:
        return self.window is None or self.window[0] <= step < self.window[1]

    def check(self, group: Group) -> None:
        """Refuse what the group's sites cannot take. Engines trust an edit, and would run a wrong one as another."""
        if self.operation not in group.kind.operations:
            raise unknown(f'operation on "{group.name}"', self.operation, group.kind.operations)
        if self.operation == "drop" and not group.spiking:
            raise InputError(f'"drop" loses spikes, and the neurons of "{group.name}" do not spike.')
        _check_index(self.index, group)
        if self.operation in IN_FLIGHT and group.kind.is_signal and not group.in_flight:
            raise InputError(f'the bits of what "{group.name}" puts out are not known, so none can be flipped.')
        (_check_upsets if self.operation == "flip" else _check_operand)(self, group)
        if self.operation in KEYED_OPERATIONS:
            check_count("an edit's key", self.key, 0, 2**64 - 1)
        if self.window is not None:
            if not group.timed:
                raise InputError(f'"{group.name}" does not run in time steps, so it takes no window.')
            if not isinstance(self.window, tuple) or len(self.window) != 2:
                raise InputError(f"an edit's window is a pair of steps, (start, stop), not {self.window!r}.")
            check_count("a window's start", self.window[0], 0)
            check_count("a window's stop", self.window[1], self.window[0] + 1)

    def narrowed(self, keep: Any, index: np.ndarray | None = None) -> "Edit":
        """This edit on those of its sites that `keep` picks, optionally renumbered as `index`."""
        operand = self.operand[keep] if np.ndim(self.operand) else self.operand
        return replace(self, index=as_indices(self.index)[keep] if index is None else index, operand=operand)


def _described(value: object) -> str:
    return f"{value.dtype} of shape {value.shape}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"


def _check_index(index: Any, group: Group) -> None:
    if not isinstance(index, np.ndarray) or index.ndim != 1 or index.dtype.kind not in "biu":
        raise InputError(
            f'the index of an edit of "{group.name}" must be a flat NumPy array, of integer positions or a mask, '
            f"not {_described(index)}."
        )
    if index.dtype == np.bool_:
        if len(index) != group.size:
            raise InputError(f'a mask of {len(index):,} sites does not fit "{group.name}", which has {group.size:,}.')
    elif len(index):
        if not 0 <= index.min() <= index.max() < group.size:
            raise InputError(
                f'the damage names a site outside 0 to {group.size - 1} in "{group.name}". '
                "Was it made for another model?"
            )
        if np.any(index[1:] <= index[:-1]) and len(np.unique(index)) < len(index):
            raise InputError(f'an edit names a site of "{group.name}" twice. Name it once, or make two edits.')


def _check_upsets(edit: Edit, group: Group) -> None:
    upsets = edit.operand
    fits = isinstance(upsets, Upsets) and max(upsets.bits) < group.storage.bits and count_of(edit.index) == group.size
    if not fits or upsets.start + group.in_flight * len(upsets.bits) > upsets.total:
        raise InputError(
            f'these flips were not drawn for "{group.name}" of this model. Draw them with a transient fault.'
        )


def _check_operand(edit: Edit, group: Group) -> None:
    what, storage = f'the operand of "{edit.operation}" on "{group.name}"', group.word
    count, given = count_of(edit.index), edit.operand
    operand = np.asarray(given if isinstance(given, Real | np.ndarray | np.generic) else None)
    if operand.dtype.kind not in "biuf" or operand.shape not in ((), (count,)):
        raise InputError(
            f"{what} must be one number, or a NumPy array with one for each of the {count:,} sites hit, "
            f"not {_described(given)}."
        )
    if edit.operation in BIT_OPERATIONS:
        whole = operand.dtype.kind in "iu"
        if not whole or operand.min(initial=0) < 0 or int(operand.max(initial=0)) >> storage.bits:
            raise InputError(
                f"{what} must be an integer bit mask from 0 to {2**storage.bits - 1:#x}, since the sites are {storage}."
            )
    elif edit.operation == "drop":
        if not np.all((operand >= 0) & (operand <= 1)):
            raise InputError(f"{what} is a probability, so it must be from 0 to 1.")
    elif edit.operation != "set" and not np.isfinite(operand).all():
        raise InputError(f"{what} must be finite.")
    elif isinstance(storage, Integer) and np.isnan(operand).any():
        raise InputError(f"{what} is NaN, which whole numbers cannot hold.")
