"""The four stages of the method, apart, so that a study can share the early ones."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from unscathed.faults.damage import Damage
from unscathed.faults.neuron_faults import NeuronDead
from unscathed.faults.sites import Sites
from unscathed.faults.synapse_faults import ColumnDead, RowDead, SynapseDead
from unscathed.networks.encoders import Standardiser
from unscathed.networks.fixed.network import FixedNetwork
from unscathed.networks.torch.dense import DenseNetwork
from unscathed.training.base import Lesson
from unscathed.training.fixed_point.backpropagation import Learner
from unscathed.training.fixed_point.pretraining import pretrain
from unscathed.training.fixed_point.quantising import Grid, least_squares_step, search_steps
from unscathed.training.fixed_point.recipe import Recipe

# Eight bits then span four standard deviations either way.
INPUT_STEP = 1 / 32
_SEARCH_ROWS = 3000
_RETRAINING_SHARE = 0.5
# Aware training takes this share of its steps on a sound chip, and the rest at the rate asked for. On
# held-out speakers that beat both a constant rate and rates spread around it.
_SOUND_SHARE = 0.2


@dataclass(frozen=True)
class Stages:
    lesson: Lesson
    recipe: Recipe
    encoder: Standardiser

    @property
    def integer_encoder(self) -> Standardiser:
        return replace(self.encoder, step=INPUT_STEP)

    def _real_inputs(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.encoder(self.lesson.X[rows])).to(self.recipe.device)

    def _rounded_inputs(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.integer_encoder(self.lesson.X[rows])).to(self.recipe.device) * INPUT_STEP

    def _harm(self, sites: Sites, rng: np.random.Generator) -> Damage:
        aware = self.lesson.aware
        return aware.draw(sites, rng)[0] if aware and rng.random() >= _SOUND_SHARE else Damage()

    def pretrained(self) -> DenseNetwork:
        """Hidden layers from Boltzmann machines (random, given no epochs) under a random last layer."""
        lesson, recipe = self.lesson, self.recipe
        widths = [self.encoder.width, *[recipe.width] * recipe.depth, lesson.classes]
        rng = lesson.journal.rng("start")
        layers = []
        for depth, (inputs, outputs) in enumerate(pairwise(widths)):
            # A sigmoid's slope is a quarter, and its output is a half on average: the bias cancels that.
            gain = 4 if 0 < depth < recipe.depth else 1
            weights = rng.normal(0, gain * inputs**-0.5, (outputs, inputs)).astype(np.float32)
            layers.append((weights, weights.sum(axis=1) * (-0.5 if depth else 0)))
        if recipe.pretraining_epochs:
            layers[:-1] = pretrain(self._real_inputs, len(lesson.y), widths[:-1], recipe, lesson.journal)
        return DenseNetwork(*zip(*layers, strict=True))

    def fine_tuned(self, start: DenseNetwork, *, final: bool = False) -> DenseNetwork:
        """The float network. Unless it is `final`, it meets only faults that mean the same for integers."""
        lesson, recipe = self.lesson, self.recipe
        removals = SynapseDead | NeuronDead | RowDead | ColumnDead
        aware = lesson.aware and (final or all(isinstance(f, removals) for f in lesson.aware.fault.parts))
        learner = Learner(start.weights, start.biases, recipe)
        learner.learn(
            "Fine-tuning", self._real_inputs, lesson.y, recipe.epochs, recipe.learning_rate, lesson.journal,
            self._harm if aware else None,
        )  # fmt: skip
        return _as(DenseNetwork, learner.network())

    def direct(self, real: DenseNetwork) -> FixedNetwork:
        """The float network rounded, with the steps that do best on a sample of the training rows."""
        lesson, recipe = self.lesson, self.recipe
        steps = tuple(least_squares_step(weights, recipe.levels) for weights in real.weights)
        rows = lesson.journal.rng("search").permutation(len(lesson.y))[:_SEARCH_ROWS]
        grid = Grid(steps, INPUT_STEP, recipe.levels, recipe.signal_bits, recipe.encoding)
        grid = search_steps(grid, real.weights, real.biases, self.integer_encoder(lesson.X[rows]), lesson.y[rows])
        return grid.network(real.weights, real.biases)

    def retrained(self, real: DenseNetwork, direct: FixedNetwork) -> FixedNetwork:
        """The float network trained on through the quantisers of `direct`."""
        lesson, recipe = self.lesson, self.recipe
        learner = Learner(real.weights, real.biases, recipe, Grid.of(direct))
        rate = recipe.learning_rate * _RETRAINING_SHARE
        harm = self._harm if lesson.aware else None
        learner.learn(
            "Retraining", self._rounded_inputs, lesson.y, recipe.retraining_epochs, rate, lesson.journal, harm
        )
        return _as(FixedNetwork, learner.network())


def _as(kind: type, network: object) -> Any:
    assert isinstance(network, kind)
    return network
