"""Greedy pre-training: each hidden layer as a restricted Boltzmann machine."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import linear

from unscathed.faults.sampling import uniform_table
from unscathed.support.errors import InputError
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.gradient.descent import shuffled_batches

# The paper's settings. Its Gaussian machine also runs for twice the epochs of the others.
_GAUSSIAN_RATE, _MOMENTUM, _BATCH = 0.005, 0.9, 128
_WEIGHT_DECAY = 2e-4


def pretrain(
    inputs: Callable[[np.ndarray], torch.Tensor],
    rows: int,
    widths: list[int],
    recipe: Recipe,
    checkpointer: Checkpointer,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The weights and biases of each hidden layer. `widths` starts with that of `inputs(rows)`."""
    done: list[tuple[torch.Tensor, torch.Tensor]] = []
    layers = []

    def visible(batch: np.ndarray) -> torch.Tensor:
        signals = inputs(batch).to(recipe.dtype)
        for weights, bias in done:
            signals = linear(signals, weights, bias).sigmoid_()
        return signals

    for depth in range(len(widths) - 1):
        weights, bias = _machine(visible, rows, (widths[depth + 1], widths[depth]), depth, recipe, checkpointer)
        if not weights.isfinite().all():
            raise InputError("pre-training diverged on this data. Set pretraining_epochs=0.")
        done.append((weights.to(recipe.dtype), bias.to(recipe.dtype)))
        layers.append((weights.cpu().numpy(), bias.cpu().numpy()))
    return layers


def _machine(
    visible: Callable[[np.ndarray], torch.Tensor],
    rows: int,
    shape: tuple[int, int],
    depth: int,
    recipe: Recipe,
    checkpointer: Checkpointer,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One-step contrastive divergence. The first machine's visible units are Gaussian, of variance 1."""
    stage, gaussian = f"Pre-training fc{depth + 1}", depth == 0
    start = checkpointer.rng(stage).normal(0, shape[1] ** -0.5, shape)
    values = [torch.tensor(v, dtype=torch.float32, device=recipe.device) for v in (start, *map(np.zeros, shape))]
    speeds = [torch.zeros_like(each) for each in values]
    state = {str(place): each for place, each in enumerate(values + speeds)}
    rate, units = _GAUSSIAN_RATE if gaussian else recipe.pretraining_rate, np.arange(shape[0])
    for _, rng in checkpointer.rounds(stage, recipe.pretraining_epochs * (1 + gaussian), state):
        for batch in shuffled_batches(rows, max(_BATCH, recipe.batch_size), rng):
            weights, hidden_bias, visible_bias = (each.to(recipe.dtype) for each in values)
            data = visible(batch)
            hidden = linear(data, weights, hidden_bias).sigmoid_()
            coins = torch.from_numpy(uniform_table(np.uint64(rng.bit_generator.random_raw()), batch, units))
            dream = torch.addmm(visible_bias, (coins.to(hidden) < hidden).to(hidden), weights)
            dream = dream if gaussian else dream.sigmoid_()
            echo = linear(dream, weights, hidden_bias).sigmoid_()
            # One product for both phases: their small difference is then rounded once, after it is taken.
            pulls = [
                torch.cat([hidden, -echo]).T @ torch.cat([data, dream]),
                (hidden - echo).sum(dim=0),
                (data - dream).sum(dim=0),
            ]
            speeds[0].sub_(values[0], alpha=_WEIGHT_DECAY)
            for value, speed, pull in zip(values, speeds, pulls, strict=True):
                speed.mul_(_MOMENTUM).add_(pull.float(), alpha=1 / len(batch))
                value.add_(speed, alpha=rate)
    return values[0], values[1]
