"""Retraining a deployed network around one chip's defects."""

from dataclasses import replace

import numpy as np
import torch

from unscathed.engines.integer.network import FixedNetwork
from unscathed.engines.integer.validation import check_inputs
from unscathed.faults.damage import Damage
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.fixed_point.backpropagation import Learner
from unscathed.training.fixed_point.quantising import Grid
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.fixed_point.trainer import FixedPoint

# Adam's rate, as a share of the largest weight: the codes start half a step from any change.
_RATE = 0.02


def retrain_with_defects(
    network: FixedNetwork,
    inputs: np.ndarray,
    y: np.ndarray,
    damage: Damage,
    checkpointer: Checkpointer,
    *,
    epochs: int | None = None,
    device: str = "cpu",
) -> FixedNetwork:
    """New codes for the same steps and tables, learned with `damage` held fixed.

    `inputs` are encoded rows, shape (samples, features), and `y` their classes from 0.
    """
    damage.check(network.sites)
    rows = check_inputs(inputs, network.input_width)
    settings = FixedPoint(width=len(network.biases[0]), epochs=epochs, device=device)
    settings.check()
    recipe, grid = Recipe.suiting(len(rows), settings.get_params()), Grid.of(network)
    learner = Learner(
        [weights * step for weights, step in zip(network.weights, grid.steps, strict=True)],
        [bias * unit for bias, unit in zip(network.biases, grid.units, strict=True)],
        recipe,
        grid,
    )

    def real(batch: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(rows[batch]).to(device) * grid.input_step

    rate = _RATE * float(np.median(grid.steps)) * (grid.levels // 2)
    learner.learn("Repairing", real, np.asarray(y), recipe.epochs, rate, checkpointer, lambda sites, rng: damage)
    repaired = learner.network()
    return replace(network, weights=repaired.weights, biases=repaired.biases)
