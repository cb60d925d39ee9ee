"""Back-propagation for fine-tuning, retraining and repair: real weights learn, stored ones compute."""

from collections.abc import Callable, Sequence
from math import ceil, cos, pi

import numpy as np
import torch
from torch.nn.functional import cross_entropy, linear

from unscathed.engines.integer.network import FixedNetwork
from unscathed.engines.tensors import substitute, under_edits
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sampling import fill_mask
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Group, Sites
from unscathed.support.errors import InputError
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.fixed_point.quantising import Grid
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.gradient.descent import Adam, batches

Harm = Callable[[Sites, np.random.Generator], Damage]

_MOMENTUM = 0.9
_WARM_UP = 0.05


class Momentum:
    """The paper's optimiser, with the interface of `Adam`."""

    def __init__(self, parameters: dict[str, torch.Tensor]) -> None:
        self.parameters = list(parameters.values())
        self._speeds = [torch.zeros_like(each) for each in self.parameters]
        self.state = parameters | {f"{name}/0": s for name, s in zip(parameters, self._speeds, strict=True)}

    def descend(self, loss: torch.Tensor, rate: float) -> None:
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        for parameter, speed, gradient in zip(self.parameters, self._speeds, gradients, strict=True):
            parameter.detach().sub_(speed.mul_(_MOMENTUM).add_(gradient), alpha=rate)


class Learner:
    """High-precision weights. With a `grid`, both passes use their quantised values and quantised signals."""

    def __init__(
        self,
        weights: Sequence[np.ndarray],
        biases: Sequence[np.ndarray],
        recipe: Recipe,
        grid: Grid | None = None,
    ) -> None:
        self.recipe, self.grid = recipe, grid
        self.names = [f"fc{number}" for number in range(1, len(weights) + 1)]
        self.masters = {
            f"{name}.{part}": torch.tensor(values, dtype=torch.float32, device=recipe.device, requires_grad=True)
            for part, arrays in (("weight", weights), ("bias", biases))
            for name, values in zip(self.names, arrays, strict=True)
        }

    def network(self) -> DenseNetwork | FixedNetwork:
        arrays = [master.detach().cpu().numpy().copy() for master in self.masters.values()]
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("training diverged. Lower learning_rate.")
        weights, biases = tuple(arrays[: len(self.names)]), tuple(arrays[len(self.names) :])
        return self.grid.network(weights, biases) if self.grid else DenseNetwork(weights, biases)

    def _stored(self, group: Group, step: float | None, edits: Sequence[Edit]) -> torch.Tensor:
        """A group's real values as the damaged chip holds them."""
        master = self.masters[group.name]
        if step is None:
            return under_edits(master, group, [edits]).squeeze(0) if edits else master
        high = float(group.storage.high)  # type: ignore[union-attr]
        codes = master.detach().div(step).round_().clamp_(-high, high)
        if not edits:
            return substitute(master, codes.mul_(step))
        stored = codes.to(torch.int32 if group.role == "bias" else torch.int8).cpu().numpy()
        return under_edits(master, group, [edits], stored, step).squeeze(0)

    def logits(
        self, signals: torch.Tensor, rows: np.ndarray, sites: Sites, damage: Damage, rng: np.random.Generator
    ) -> torch.Tensor:
        recipe, grid, edits = self.recipe, self.grid, damage.by_group()
        signals = signals.to(recipe.dtype)
        for depth, name in enumerate(self.names):
            step, unit = (grid.steps[depth], grid.units[depth]) if grid else (None, None)
            weights, bias = (
                self._stored(sites[group], scale, edits.get(group, [])).to(signals.dtype)
                for group, scale in ((f"{name}.weight", step), (f"{name}.bias", unit))
            )
            signals = linear(signals, _dropout(weights, recipe.weight_dropout, rng), bias)
            hidden = depth < len(self.names) - 1
            # What the engine calls 1: a hidden level, or a count of the last accumulator.
            one = 1.0 if grid is None else 1 / grid.top if hidden else grid.units[depth]
            if hidden:
                signals = signals.sigmoid()
            if hidden and grid:
                signals = substitute(signals, signals.detach().mul(grid.top).round_().mul_(one))
            if name in edits:
                signals = damage_outputs(signals / one, sites[name], edits[name], rows) * one
            if hidden:
                signals = _dropout(signals, recipe.unit_dropout, rng)
        return signals.float()

    def learn(
        self,
        stage: str,
        inputs: Callable[[np.ndarray], torch.Tensor],
        y: np.ndarray,
        epochs: int,
        rate: float,
        checkpointer: Checkpointer,
        harm: Harm | None = None,
    ) -> None:
        """Minimise the cross-entropy, under a damage from `harm` in each step."""
        recipe = self.recipe
        optimiser = Adam(self.masters) if recipe.optimiser == "adam" else Momentum(self.masters)
        steps = ceil(len(y) / recipe.batch_size)
        for epoch, rng in checkpointer.rounds(stage, epochs, optimiser.state):
            sites = self.network().sites
            for step, rows in enumerate(batches(len(y), recipe.batch_size, rng), epoch * steps + 1):
                logits = self.logits(inputs(rows), rows, sites, harm(sites, rng) if harm else Damage(), rng)
                loss = cross_entropy(logits, torch.from_numpy(y[rows]).long().to(recipe.device))
                # A flipped exponent bit of a float weight leaves nothing to learn from.
                if harm and not loss.isfinite():
                    continue
                done = step / (epochs * steps + 1)
                share = min(1, done / _WARM_UP) * (1 + cos(pi * done)) / 2
                optimiser.descend(loss, rate * share if recipe.optimiser == "adam" else rate)


def _dropout(values: torch.Tensor, rate: float, rng: np.random.Generator) -> torch.Tensor:
    """Zero a share of the values and scale up the rest, so that the whole network needs no rescaling."""
    if rate == 0:
        return values
    kept = np.empty(values.numel(), np.bool_)
    fill_mask(kept, np.uint64(rng.bit_generator.random_raw()), 1 - rate, False)
    return values * torch.from_numpy(kept.view(np.uint8)).view(values.shape).to(values).div_(1 - rate)
