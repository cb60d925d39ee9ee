"""The effects of single faults on a model's score, over all batches and through its hardware."""

from collections.abc import Sequence

import numpy as np

from unscathed.engines.single_faults import Effects, single_damages
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group
from unscathed.models.evaluator import Evaluator, Scores
from unscathed.models.tasks.task import Task
from unscathed.support.errors import InputError


def gain_unit(evaluator: Evaluator) -> int:
    """What `gained` is divided by to give the gain in score: the number of answers where it counts them, or else 1."""
    return int(evaluator.weight) if _gains_are_counts(evaluator) else 1


def _gains_are_counts(evaluator: Evaluator) -> bool:
    task, whole = evaluator.task, evaluator.undamaged.total.dtype.kind == "i"
    return whole and not task.needs_all_outputs and type(task).overall is Task.overall and evaluator.weight % 1 == 0


def check_scannable(evaluator: Evaluator) -> None:
    evaluator.scale.sign("ranking faults")
    if not np.isfinite(evaluator.clean_score):
        raise InputError(f"the undamaged model scores {evaluator.clean_score}, so no fault can make it worse.")


def effects_of(evaluator: Evaluator, scores: Scores) -> Effects:
    """Whole runs' scores as effects. `gained` is negative for a worse score, in whichever direction that lies."""
    sign = evaluator.scale.sign("ranking faults")
    if _gains_are_counts(evaluator):
        return Effects(
            scores.changed.astype(np.int32), (sign * (scores.total - evaluator.undamaged.total)).astype(np.int32)
        )
    return Effects(scores.changed.astype(np.int32), sign * (scores.score - evaluator.clean_score))


def scan_edits(evaluator: Evaluator, group: Group, variants: Sequence[Edit], *, plain: bool = False) -> Effects:
    """The effect of each variant on each of its sites, alone: by the engine's shortcut, or by whole runs."""
    passing = [evaluator.model.hardware.passes(group, edit) for edit in variants]
    if plain or evaluator.task.needs_all_outputs or any(mask is None for mask in passing):
        shape = (len(variants[0].index), len(variants))
        found = effects_of(evaluator, evaluator.score(single_damages(variants, *np.indices(shape).reshape(2, -1))))
        return Effects(*(each.reshape(shape) for each in found))
    network, batches = evaluator.model.network, evaluator.batches()
    parts = (
        network.scan(batch.inputs, group, evaluator.met_by([Damage(tuple(variants))], batch)[0].edits, batch.scorer)
        for batch in batches
    )
    changed, gained = next(parts)
    for part in parts:
        changed, gained = changed + part.changed, gained + part.gained
    for variant, mask in enumerate(passing):
        if mask is not None and not mask.all():
            changed[~mask, variant] = gained[~mask, variant] = 0
    sign = evaluator.scale.sign("ranking faults")
    if _gains_are_counts(evaluator):
        return Effects(changed, gained if sign > 0 else -gained)
    moved, gains = gained != 0, np.zeros(gained.shape)
    gains[moved] = sign * (evaluator.overall(evaluator.undamaged.total + gained[moved]) - evaluator.clean_score)
    return Effects(changed, gains)
