"""The four stages of the method, apart, so that a study can share the early ones."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from unscathed.engines.integer.network import FixedNetwork
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Sites
from unscathed.models.encoders import Standardiser
from unscathed.training.fixed_point.backpropagation import Backpropagation
from unscathed.training.fixed_point.pretraining import pretrain
from unscathed.training.fixed_point.quantising import Grid, least_squares_step, search_steps
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.trainer import TrainingSet

# Eight bits then span four standard deviations either way.
INPUT_STEP = 1 / 32
_SEARCH_ROWS = 3000
_RETRAINING_SHARE = 0.5
# Aware training takes this share of its steps on a sound chip, and the rest at the rate asked for. On
# held-out speakers that beat both a constant rate and rates spread around it.
_SOUND_SHARE = 0.2


@dataclass(frozen=True)
class Stages:
    data: TrainingSet
    recipe: Recipe
    encoder: Standardiser

    @property
    def integer_encoder(self) -> Standardiser:
        return replace(self.encoder, step=INPUT_STEP)

    def _real_inputs(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.encoder(self.data.X[rows])).to(self.recipe.device)

    def _rounded_inputs(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.integer_encoder(self.data.X[rows])).to(self.recipe.device) * INPUT_STEP

    def _draw(self, sites: Sites, rng: np.random.Generator) -> list[Damage]:
        aware = self.data.aware
        return aware.draw(sites, rng) if aware and rng.random() >= _SOUND_SHARE else [Damage()]

    def pretrained(self) -> DenseNetwork:
        """Hidden layers from Boltzmann machines (random, given no epochs) under a random last layer."""
        data, recipe = self.data, self.recipe
        widths = [self.encoder.width, *[recipe.width] * recipe.depth, data.classes]
        rng = data.checkpointer.rng("start")
        layers = []
        for depth, (inputs, outputs) in enumerate(pairwise(widths)):
            # A sigmoid's slope is a quarter, and its output is a half on average: the bias cancels that.
            gain = 4 if 0 < depth < recipe.depth else 1
            weights = rng.normal(0, gain * inputs**-0.5, (outputs, inputs)).astype(np.float32)
            layers.append((weights, weights.sum(axis=1) * (-0.5 if depth else 0)))
        if recipe.pretraining_epochs:
            layers[:-1] = pretrain(self._real_inputs, len(data.y), widths[:-1], recipe, data.checkpointer)
        return DenseNetwork(*zip(*layers, strict=True))

    def fine_tuned(self, start: DenseNetwork, *, final: bool = False) -> DenseNetwork:
        """The float network. Unless it is `final`, it meets only faults that mean the same for integers."""
        data, recipe = self.data, self.recipe
        aware = data.aware and (final or all(part.removes for part in data.aware.fault.parts))
        return Backpropagation(start, self._real_inputs, data.y, recipe).run(
            "Fine-tuning", recipe.epochs, recipe.learning_rate, data.checkpointer, self._draw if aware else None
        )

    def direct(self, real: DenseNetwork) -> FixedNetwork:
        """The float network rounded, with the steps that do best on a sample of the training rows."""
        data, recipe = self.data, self.recipe
        steps = tuple(least_squares_step(weights, recipe.levels) for weights in real.weights)
        rows = data.checkpointer.rng("search").permutation(len(data.y))[:_SEARCH_ROWS]
        grid = Grid(steps, INPUT_STEP, recipe.levels, recipe.signal_bits, recipe.encoding)
        grid = search_steps(grid, real.weights, real.biases, self.integer_encoder(data.X[rows]), data.y[rows])
        return grid.network(real.weights, real.biases)

    def retrained(self, real: DenseNetwork, direct: FixedNetwork) -> FixedNetwork:
        """The float network trained on through the quantisers of `direct`."""
        data, recipe = self.data, self.recipe
        rate, draw = recipe.learning_rate * _RETRAINING_SHARE, self._draw if data.aware else None
        trainable = Backpropagation(real, self._rounded_inputs, data.y, recipe, Grid.of(direct))
        return trainable.run("Retraining", recipe.retraining_epochs, rate, data.checkpointer, draw)
