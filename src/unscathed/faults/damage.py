"""Damage as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from unscathed.faults.sampling import as_indices
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.support.errors import InputError, unknown

OPERATIONS = tuple(dict.fromkeys(operation for kind in Kind for operation in kind.operations))


@dataclass(slots=True, eq=False)
class Edit:
    """One operation on some sites of one group. It acts on whatever they hold when it is applied.

    Attributes
    ----------
    index
        Distinct flat positions in the group, or a mask over it.
    operation
        "remove"; "set", "add" or "scale"; "and", "or" or "xor" on the stored bits; "random" for any other
        value (for a neuron: a new level each sample); "noise" with the operand as its deviation; "drop"
        to lose each spike with the operand as its probability.
    operand
        One number, or one for each site hit.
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

    def check_operation(self, group: Group) -> None:
        """Refuse an operation that the group's sites do not have, which an engine would take for another."""
        if self.operation not in group.kind.operations:
            raise unknown(f'operation on "{group.name}"', self.operation, group.kind.operations)

    def narrowed(self, keep: Any, index: np.ndarray | None = None) -> "Edit":
        """This edit on those of its sites that `keep` picks, optionally renumbered as `index`."""
        operand = self.operand[keep] if np.ndim(self.operand) else self.operand
        return replace(self, index=as_indices(self.index)[keep] if index is None else index, operand=operand)


@dataclass(slots=True, eq=False)
class Damage:
    """What is wrong with one chip: edits in order, hitting `faulted` of `sites` eligible sites."""

    edits: tuple[Edit, ...] = ()
    sites: int = 0
    faulted: int = 0

    def __add__(self, other: "Damage") -> "Damage":
        return Damage(self.edits + other.edits, self.sites + other.sites, self.faulted + other.faulted)

    def by_group(self) -> dict[str, list[Edit]]:
        """Each group's edits. Removals come last: no later fault brings a dead site back."""
        groups: dict[str, list[Edit]] = {}
        for edit in sorted(self.edits, key=_removes) if len(self.edits) > 1 else self.edits:
            groups.setdefault(edit.group, []).append(edit)
        return groups

    def for_batch(self, first_sample: int, sites: Sites) -> "Damage":
        """This damage for one batch of several, so that a sample meets the same whichever batch it is in."""
        edits = (
            replace(edit, first_sample=first_sample, highest=sites[edit.group].flat)
            if edit.group in sites and sites[edit.group].kind.is_signal
            else edit
            for edit in self.edits
        )
        return replace(self, edits=tuple(edits))

    @property
    def windowed(self) -> bool:
        return any(edit.window for edit in self.edits)

    def check(self, sites: Sites) -> None:
        """Refuse damage that addresses sites which are not there, or asks what they cannot do."""
        for edit in self.edits:
            group = sites[edit.group]
            edit.check_operation(group)
            index = as_indices(edit.index)
            if len(index) and not 0 <= index.min() <= index.max() < group.size:
                raise InputError(
                    f'the damage names a site outside 0 to {group.size - 1} in "{group.name}". '
                    "Was it made for another model?"
                )
            if edit.window and not group.timed:
                raise InputError(f'"{group.name}" does not run in time steps, so it takes no window.')


def _removes(edit: Edit) -> bool:
    return edit.operation == "remove"


def hit_mask(size: int, edits: Iterable[Edit]) -> np.ndarray:
    """A mask of the sites, out of `size`, that any of the edits hits."""
    mask = np.zeros(size, np.bool_)
    for edit in edits:
        if edit.index.dtype == np.bool_:
            mask |= edit.index
        else:
            mask[edit.index] = True
    return mask


def spans(edits: Iterable[Edit], steps: int) -> list[tuple[int, int]]:
    """The stretches of steps within which no edit starts or stops."""
    cuts = {min(step, steps) for edit in edits for step in edit.window or ()}
    return list(pairwise(sorted({0, steps, *cuts})))
