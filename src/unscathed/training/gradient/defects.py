"""Gradient descent around one chip's defects, for any network that is `differentiable`."""

from collections.abc import Iterator
from math import ceil, log

import numpy as np
import torch

from unscathed.engines.network import Network
from unscathed.engines.tensors import slope_under, substitute, under_edits
from unscathed.faults.damage import Damage
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Integer
from unscathed.models.evaluator import Evaluator
from unscathed.support.errors import InputError
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.gradient.descent import Schedule, TrainableNetwork, descend, parameter, shuffled_batches

# Data of fewer samples gets batches of half the size.
_BATCH, _SMALL_DATA = 128, 10_000
# Small data gets more epochs, to make up so many steps.
_FEWEST_STEPS = 500
# Adam's first steps, as a share of the largest weight of their group.
_RATE = 0.02
# A task may learn a factor on the outputs. It is held to what gives the undamaged outputs this deviation, since a
# greater one would lower the loss without widening any margin.
_SPREAD = 5.0
_SHARPNESS = "#sharpness"


def descend_around(evaluator: Evaluator, groups: list[Group], damage: Damage, checkpointer: Checkpointer) -> Network:
    """The network after descent on the task's loss, on a chip with the logical `damage`.

    A weight stays within its group's span, since the chip's cells reach no further, and a defective site keeps the
    value that it had.
    """
    trainable = _DefectiveChip(evaluator, groups, damage)
    largest = max((_unit(group) for group in groups if group.role != "bias"), default=1.0)
    rate = min(_RATE, evaluator.model.network.largest_step / largest)
    length = sum(ceil((batch.stop - batch.start) / trainable.batch_size) for batch in evaluator.batches())
    # Longer descent gains a little, which is worth its time only where a sample takes little work.
    work = max(1.0, evaluator.model.network.work)
    epochs, fewest = round(np.clip(2.6e6 / work, 6, 25)), _FEWEST_STEPS * np.clip(3e4 / work, 1, 2)
    steps = length * max(epochs, ceil(fewest / length))
    with torch.enable_grad():
        descend(trainable, Schedule("repair", steps, length, rate), checkpointer)
    return trainable.network()


class _DefectiveChip(TrainableNetwork):
    """Each parameter is in units of its group's largest value, so that one learning rate suits all."""

    def __init__(self, evaluator: Evaluator, groups: list[Group], damage: Damage) -> None:
        device = evaluator.device
        self.evaluator, self.groups, self.edits = evaluator, groups, damage.by_group()
        self.batch_size = _BATCH // 2 if len(evaluator) < _SMALL_DATA else _BATCH
        self.units = {group.name: _unit(group) for group in groups}
        if any(edit.window for edit in damage.edits if edit.group in self.units):
            raise InputError("a defect that holds for some steps only cannot be trained against. Leave the window out.")
        self.other_damage = Damage(tuple(edit for edit in damage.edits if edit.group not in self.units))
        self.parameters = {group.name: parameter(group.flat / self.units[group.name], device) for group in groups}
        outputs = np.nan_to_num(next(evaluator.batches()).clean, posinf=0, neginf=0)
        self._sharpest = log(_SPREAD / (outputs.std(dtype=np.float64) or 1.0))
        self.parameters[_SHARPNESS] = parameter(min(0.0, self._sharpest), device)
        # For groups whose defects do not depend on what is stored: which sites are sound, and what the others hold.
        self._stuck = {
            group.name: (
                torch.tensor(slope_under(group.size, edits), device=device),
                torch.tensor(damaged(group, edits), dtype=torch.float32, device=device),
            )
            for group in groups
            if (edits := self.edits.get(group.name)) and all(edit.operation in ("remove", "set") for edit in edits)
        }

    def _stored(self, group: Group) -> np.ndarray:
        """What the chip is given to store in a group."""
        values = self.parameters[group.name].detach().cpu().numpy() * self.units[group.name]
        if isinstance(group.storage, Integer):
            values = np.rint(values, dtype=np.float64).clip(group.storage.low, group.storage.high)
        return values.astype(group.values.dtype, copy=False)

    def _on_chip(self, group: Group) -> torch.Tensor:
        """What the chip then holds. Gradients pass straight through the rounding."""
        name, master = group.name, self.parameters[group.name] * self.units[group.name]
        if name in self.edits and name not in self._stuck:
            return under_edits(master, group, [self.edits[name]], self._stored(group))[0]
        if isinstance(group.storage, Integer):
            master = substitute(master, master.detach().round())
        return torch.where(self._stuck[name][0], master, self._stuck[name][1]) if name in self._stuck else master

    def network(self) -> Network:
        values = {}
        for group in self.groups:
            sound = slope_under(group.size, self.edits.get(group.name, ()))
            values[group.name] = np.where(sound, self._stored(group), group.flat).reshape(group.shape)
        return self.evaluator.model.network.with_values(values)

    def batches(self, rng: np.random.Generator) -> Iterator[tuple]:
        network = self.evaluator.model.network
        steps = (
            (batch, differentiable, rows)
            for batch in self.evaluator.batches()
            for differentiable in [network.differentiable(batch.inputs)]
            for rows in shuffled_batches(batch.stop - batch.start, self.batch_size, rng)
        )
        if self.evaluator.data.streams:
            return steps
        # Batches that are all in memory take turns at random, since the data may be in order of class.
        every = list(steps)
        return (every[place] for place in rng.permutation(len(every)))

    def loss(self, batch: tuple, sites: Sites, damages: list[Damage], rng: np.random.Generator) -> torch.Tensor:
        scored, differentiable, rows = batch
        targets, clean = scored.targets[rows], scored.clean[rows]
        values = {group.name: self._on_chip(group) for group in self.groups}
        outputs = differentiable.forward(rows, values, *self.evaluator.met_by([self.other_damage], scored))
        if targets.dtype.kind in "biuf":
            targets = torch.tensor(targets, device=outputs.device)
        loss = self.evaluator.task.loss(outputs, targets, outputs.new_tensor(clean), self.parameters[_SHARPNESS])
        if not loss.isfinite():
            raise InputError("the defects make the outputs NaN or infinite. Clip their ranges first.")
        return loss

    def after_step(self) -> None:
        self.parameters[_SHARPNESS].detach().clamp_(max=self._sharpest)
        for group in self.groups:
            if ends := _ends(group):
                self.parameters[group.name].detach().clamp_(*(end / self.units[group.name] for end in ends))


def _unit(group: Group) -> float:
    return max(group.largest, 1.0) if group.role == "bias" else group.largest or 1.0


def _ends(group: Group) -> tuple[float, float] | None:
    """The range that a group's values are held to. Biases and other vectors are held only by their storage."""
    if group.role != "bias" and (group.values.ndim > 1 or group.grid is not None):
        return group.span
    return (group.storage.low, group.storage.high) if isinstance(group.storage, Integer) else None
