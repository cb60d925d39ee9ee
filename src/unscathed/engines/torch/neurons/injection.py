"""Applying one damage to a module's neurons, thresholds and leaks while it runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.libraries.probe import UNCHANGED, CellSettings
from unscathed.engines.torch.neurons.constants import CellConstant, combined, serving
from unscathed.engines.torch.neurons.discovery import Neurons
from unscathed.engines.torch.neurons.hooks import ActivationHook, CellDamage, HookRunner, RowOrder, clip
from unscathed.faults.damage import Edit
from unscathed.faults.editing import damaged
from unscathed.faults.signals import FORCING
from unscathed.support.errors import InputError, unknown


@dataclass(eq=False)
class Injection:
    """The edits of groups of neurons and of their constants, and then the clipping ranges, for one call of a module.

    Attributes
    ----------
    rows
        The place of each sample in its batch. With None, batches are of any size, and each row counts as a sample.
    clock
        Where the loop over time is ours: its step.
    """

    neurons: Neurons
    edits: Mapping[str, Sequence[Edit]]
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    rows: np.ndarray | None = None
    clock: Callable[[], int] | None = None
    # How many values of each of its neurons a group has put out for each sample so far.
    _repeats: Counter[str] = field(default_factory=Counter)
    _settings: dict[tuple, CellSettings] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        hooks = self.neurons.hooks
        if strangers := self.ranges.keys() - hooks.keys():
            raise unknown("layer to clip", min(strangers), hooks)
        constants: dict[nn.Module, list[CellConstant]] = {}
        for name, constant in self.neurons.constants.items():
            if name in self.edits:
                constants.setdefault(constant.hook.layer, []).append(constant)
        hit = (hook for name, hook in hooks.items() if name in self.edits or name in self.ranges)
        settings = {
            layer: CellDamage(own[0].hook.uses, partial(self._settings_at, own)) for layer, own in constants.items()
        }
        runner = HookRunner(hit, self._change, self._force, settings)
        with runner.active():
            yield
        for name in (hook.group.name for hook in runner.missed if hook.group.name in self.edits):
            raise InputError(
                f'the output of "{name}" does not take the same way to its activation for all samples, so a fault '
                "would miss some calls. Leave it out with only=, or give the layer one activation."
            )
        for name in (name for name, edits in self.edits.items() if any(edit.operation == "flip" for edit in edits)):
            group = hooks[name].group
            if self._repeats[name] != group.in_flight // group.size or runner.is_padded(hooks[name].layer):
                raise InputError(
                    f'"{name}" runs more often for some samples than for others, so the bits exposed have no one '
                    "number. Leave it out with only=."
                )

    def _now(self, hook: ActivationHook, step: int) -> int:
        return self.clock() if self.clock and not hook.sequence else step

    def _damage(self, hook: ActivationHook, outputs: torch.Tensor, edits: Sequence[Edit], step: int) -> torch.Tensor:
        if not edits:
            return outputs
        if self.rows is not None:
            return hook.damage(outputs, edits, self.rows, self._now(hook, step), self._repeats[hook.group.name])
        rows = np.arange(outputs.shape[hook.batch_axis])
        return replace(hook, order=RowOrder.BY_SAMPLE, rows=None).damage(outputs, edits, rows, step)

    def _change(self, hook: ActivationHook, outputs: torch.Tensor, step: int) -> torch.Tensor:
        name = hook.group.name
        outputs = self._damage(hook, outputs, self.edits.get(name, ()), step)
        self._repeats[name] += 0 if self.rows is None else outputs.numel() // hook.group.size // len(self.rows)
        return clip(outputs, *self.ranges[name]) if name in self.ranges else outputs

    def _force(self, hook: ActivationHook, values: torch.Tensor, step: int) -> torch.Tensor:
        forcing = [edit for edit in self.edits.get(hook.group.name, ()) if edit.operation in FORCING]
        return self._damage(hook, values, forcing, step)

    def _settings_at(self, constants: list[CellConstant], inputs: torch.Tensor, step: int, use: str) -> CellSettings:
        holding = {
            each: now
            for each in serving(constants, inputs, use)
            if (now := [edit for edit in self.edits[each.group.name] if edit.holds_at(self._now(each.hook, step))])
        }
        key = tuple(id(edit) for edits in holding.values() for edit in edits)
        if key and key not in self._settings:
            parts = [each.settings(damaged(each.group, edits), inputs.device) for each, edits in holding.items()]
            self._settings[key] = combined(parts)
        return self._settings.get(key, UNCHANGED)
