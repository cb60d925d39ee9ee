"""Back-propagation for fine-tuning and retraining: real weights learn, stored ones compute."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, linear

from unscathed.engines.integer.network import FixedNetwork
from unscathed.engines.tensors import substitute, under_edits
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sampling import sample
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Sites
from unscathed.support.errors import InputError
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.fixed_point.quantising import Grid
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.gradient.descent import (
    DrawDamages,
    Schedule,
    TrainableNetwork,
    descend,
    parameter,
    shuffled_batches,
)
from unscathed.training.gradient.layers import as_array, under_bounded
from unscathed.training.gradient.optimisers import Adam, Momentum

_WARM_UP = 0.05


class Backpropagation(TrainableNetwork):
    """High-precision weights, starting from those of a float network, that lower the cross-entropy.

    `inputs` gives the encoded rows with some numbers. With a `grid`, both passes use quantised weights and signals.
    """

    def __init__(
        self,
        start: DenseNetwork,
        inputs: Callable[[np.ndarray], torch.Tensor],
        y: np.ndarray,
        recipe: Recipe,
        grid: Grid | None = None,
    ) -> None:
        self.inputs, self.y, self.recipe, self.grid = inputs, y, recipe, grid
        self.names = [f"fc{number}" for number in range(1, len(start.weights) + 1)]
        self.parameters = {
            f"{name}.{part}": parameter(values, recipe.device)
            for part, arrays in (("weight", start.weights), ("bias", start.biases))
            for name, values in zip(self.names, arrays, strict=True)
        }

    def network(self) -> DenseNetwork | FixedNetwork:
        arrays = list(map(as_array, self.parameters.values()))
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("training diverged. Lower learning_rate.")
        weights, biases = tuple(arrays[: len(self.names)]), tuple(arrays[len(self.names) :])
        return self.grid.network(weights, biases) if self.grid else DenseNetwork(weights, biases)

    def _stored(self, depth: int, part: str, sites: Sites, edits: dict[str, list[Edit]]) -> torch.Tensor:
        """The real values of a layer's "weight" or "bias", as the damaged chip holds them."""
        name, grid = f"{self.names[depth]}.{part}", self.grid
        master = self.parameters[name]
        if grid is None:
            return under_bounded(master, sites[name], [edits[name]]).squeeze(0) if name in edits else master
        step, high = (grid.units[depth], grid.bias_high) if part == "bias" else (grid.steps[depth], grid.levels // 2)
        codes = master.detach().div(step).round_().clamp_(-float(high), float(high))
        if name not in edits:
            return substitute(master, codes.mul_(step))
        stored = codes.to(torch.int32 if part == "bias" else torch.int8).cpu().numpy()
        return under_edits(master, sites[name], [edits[name]], stored, step).squeeze(0)

    def logits(self, rows: np.ndarray, sites: Sites, damage: Damage, rng: np.random.Generator) -> torch.Tensor:
        recipe, grid, edits = self.recipe, self.grid, damage.by_group()
        signals = self.inputs(rows).to(recipe.dtype)
        for depth, name in enumerate(self.names):
            weights, bias = (self._stored(depth, part, sites, edits).to(signals.dtype) for part in ("weight", "bias"))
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

    def batches(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        return shuffled_batches(len(self.y), self.recipe.batch_size, rng)

    def loss(self, batch: np.ndarray, sites: Sites, damages: list[Damage], rng: np.random.Generator) -> torch.Tensor:
        logits = self.logits(batch, sites, damages[0], rng)
        return cross_entropy(logits, torch.from_numpy(self.y[batch]).long().to(logits.device))

    def run(self, stage: str, epochs: int, rate: float, checkpointer: Checkpointer, draw: DrawDamages | None) -> Any:
        """The network after descent with the recipe's optimiser."""
        length, adam = ceil(len(self.y) / self.recipe.batch_size), self.recipe.optimiser == "adam"
        schedule = Schedule(stage, epochs * length, length, rate, cosine=adam, warm_up=_WARM_UP)
        descend(self, schedule, checkpointer, draw, Adam if adam else Momentum)
        return self.network()


def _dropout(values: torch.Tensor, rate: float, rng: np.random.Generator) -> torch.Tensor:
    """Zero a share of the values and scale up the rest, so that the whole network needs no rescaling."""
    if rate == 0:
        return values
    kept = sample(np.uint64(rng.bit_generator.random_raw()), values.numel(), 1 - rate, exact=False)
    return values * torch.from_numpy(kept.view(np.uint8)).view(values.shape).to(values).div_(1 - rate)
