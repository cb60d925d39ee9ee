"""Retraining any model for one chip, whose defects stay as they are."""

from dataclasses import replace

import numpy as np

from unscathed.faults.damage import Damage
from unscathed.models.decoders import Readout
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.hill_climb import climb


def retrain(evaluator: Evaluator, damage: Damage, checkpointer: Checkpointer) -> Model | None:
    """The evaluator's model, trained on its data to do its task on a chip with the logical `damage`.

    A classifier's linear readout is refitted. Otherwise the network's values are changed, by gradient descent if it is
    `differentiable` and else by a search within its `value_ranges`. Every site keeps its place, so the damage
    addresses the result as it did the original.

    Returns
    -------
    None for a network that has neither ability.
    """
    model, network = evaluator.model, evaluator.model.network
    damage.check(evaluator.logical_sites())
    # scikit-learn and torch each take seconds to import, and only one of them is needed.
    if isinstance(model.decoder, Readout) and next(evaluator.batches()).truth is not None:
        return replace(model, decoder=_refitted(evaluator, damage, len(model.decoder.bias)))
    if differentiable := network.differentiable(evaluator.inputs):
        from unscathed.training.gradient.defects import descend_around

        return replace(model, network=descend_around(evaluator, differentiable.groups, damage, checkpointer))
    if ranges := network.value_ranges():
        return replace(model, network=network.with_values(climb(evaluator, ranges, damage, checkpointer)))
    return None


def _refitted(evaluator: Evaluator, damage: Damage, classes: int) -> Readout:
    from unscathed.training.reservoir.readout import fit_readout

    network = evaluator.model.network
    parts = [(network.respond(b.inputs, *evaluator.met_by([damage], b)), b.truth) for b in evaluator.batches()]
    outputs, y = map(np.concatenate, zip(*parts, strict=True))
    usable = (y >= 0) & (y < classes) & np.isfinite(outputs).all(axis=1)
    return fit_readout(outputs[usable], y[usable], classes)
