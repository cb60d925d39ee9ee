"""Damage as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from unscathed.faults.edit import KEYED_OPERATIONS, Edit
from unscathed.faults.editing import count_altered, damaged
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Integer
from unscathed.support.errors import InputError


@dataclass(slots=True, eq=False)
class Damage:
    """What is wrong with one chip: edits in order, hitting `faulted` of `sites` eligible sites."""

    edits: tuple[Edit, ...] = ()
    sites: int = 0
    faulted: int = 0
    # Where it is a set, this collects the groups that a network asks for through `values` and `outputs`.
    asked: set[str] | None = field(default=None, init=False, repr=False)

    def __add__(self, other: "Damage") -> "Damage":
        return Damage(self.edits + other.edits, self.sites + other.sites, self.faulted + other.faulted)

    @property
    def is_transient(self) -> bool:
        """Whether any of it is drawn anew for each inference as flips of bits, and so is no defect of a chip."""
        return any(edit.operation == "flip" for edit in self.edits)

    def by_group(self) -> dict[str, list[Edit]]:
        """Each group's edits. Removals come last: no later fault brings a dead site back."""
        groups: dict[str, list[Edit]] = {}
        for edit in sorted(self.edits, key=_removes) if len(self.edits) > 1 else self.edits:
            groups.setdefault(edit.group, []).append(edit)
        return groups

    def values(self, group: Group, step: int | None = None) -> np.ndarray:
        """A copy of a group's values as this chip stores them, at `step` in a network that has time steps."""
        if group.kind.is_signal:
            raise InputError(f'the neurons of "{group.name}" store nothing. Pass what they compute to damage.outputs.')
        edits = [edit for edit in self._edits_of(group, step) if edit.holds_at(step or 0)]
        return damaged(group, edits).reshape(group.shape)

    def outputs(self, group: Group, signals: Any, step: int | None = None) -> Any:
        """What a group's neurons put out on this chip, at `step` in a network that has time steps.

        `signals` is what they computed for the whole batch: a NumPy array or a torch tensor of shape
        (samples, *group.shape). It is not changed.
        """
        if not group.kind.is_signal:
            raise InputError(f'"{group.name}" holds stored values and no neurons. Read them with damage.values.')
        if tuple(signals.shape[1:]) != group.shape:
            raise InputError(
                f'the outputs of "{group.name}" must have shape {("samples", *group.shape)}, not '
                f"{tuple(signals.shape)}. A network with time steps passes one step at a time."
            )
        if not (edits := self._edits_of(group, step)):
            return signals
        # Whole numbers would cut an operand such as 0.5 short.
        flat = signals.reshape(len(signals), -1) * 1.0
        flat = damage_outputs(flat, group, edits, step=step or 0).reshape(signals.shape)
        if not isinstance(group.storage, Integer):
            return flat
        return flat.astype(signals.dtype) if isinstance(flat, np.ndarray) else flat.to(signals.dtype)

    def _edits_of(self, group: Group, step: int | None) -> list[Edit]:
        if self.asked is not None:
            self.asked.add(group.name)
        edits = sorted((edit for edit in self.edits if edit.group == group.name), key=_removes)
        if step is None and group.timed and any(edit.window or edit.operation in KEYED_OPERATIONS for edit in edits):
            raise InputError(f'this damage to "{group.name}" differs from step to step, so it needs step= as well.')
        return edits

    def altered(self, sites: Sites) -> int:
        """How many of the sites it changes. A neuron that is hit always counts."""
        return sum(count_altered(sites[name], edits) for name, edits in self.by_group().items())

    def for_batch(self, first_sample: int, sites: Sites) -> "Damage":
        """This damage for one batch of several, so that a sample meets the same whichever batch it is in."""
        edits = (
            replace(edit, first_sample=first_sample, highest=sites[edit.group].flat)
            if edit.group in sites and sites[edit.group].kind.is_signal
            else edit
            for edit in self.edits
        )
        return replace(self, edits=tuple(edits))

    def check(self, sites: Sites) -> None:
        """Refuse damage that addresses sites which are not there, or asks what they cannot do."""
        for edit in self.edits:
            edit.check(sites[edit.group])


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
