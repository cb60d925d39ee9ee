"""Fitting a model to the defects of one chip."""

from dataclasses import replace
from typing import Any

import pandas as pd

from unscathed.campaigns.rows import at_most, rows_to_choose_on
from unscathed.data.sources import as_source
from unscathed.faults.damage import Damage
from unscathed.hardening.placement import placed
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.choice import MeasureLike, TaskLike, as_task
from unscathed.support import threads
from unscathed.support.devices import check_device
from unscathed.support.errors import InputError, check_count
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.retraining import retrain

_JUDGING_ROWS = 10_000
_BATCH = 256


def repair(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    defects: Damage,
    seed: int = 0,
    split_seed: int = 0,
    task: TaskLike = None,
    measure: MeasureLike = None,
    jobs: int | None = None,
    device: str = "cpu",
) -> Model:
    """A model for the chip that has `defects`: its neurons are moved away from them, and it is then retrained.

    Only training rows are used. Each step is kept only if it scores no worse on them. The result is laid out
    for that chip, so the same defects apply to it: `repaired.predict(X, damage=defects)`.
    """
    check_count("seed", seed, 0)
    check_device(device)
    if defects.is_transient:
        raise InputError(
            "transient flips are no defects of a chip, so nothing can be moved away from them. Use protect."
        )
    data = as_source(X, y)
    chosen = as_task(data, task, measure)
    model, training, _ = rows_to_choose_on(model, data, split_seed, classes=chosen.has_labels)
    with threads.limited(jobs, model.network.work * _BATCH):
        original = Evaluator(model, at_most(training, _JUDGING_ROWS), task=chosen, device=device)
        original.check(defects)
        sign = original.scale.sign("repair")

        def better(old: Model, new: Model) -> Model:
            return max((new, old), key=lambda each: sign * original.with_model(each).score([defects]).score[0])

        # Training is on the classes as they are before any fold, and on what the hardware leaves of the defects.
        network = model.network if model.hardware.pins_sites else placed(original, model.logical(defects))
        moved = model if network is model.network else better(model, replace(model, network=network))
        unfolded = Evaluator(replace(moved, fold={}), training, task=chosen, device=device)
        retrained = retrain(unfolded, moved.logical(defects), Checkpointer(seed))
        if retrained is None and network is model.network:
            raise InputError(
                "this network can neither be rearranged nor retrained. If it was made from a PyTorch module, as a NIR "
                "graph or an int8 module is, repair that module and convert it again."
            )
        best = moved if retrained is None else better(moved, replace(retrained, fold=moved.fold))
    return replace(best, method=model.method.removesuffix("+repaired") + "+repaired")


def before_and_after(original: Evaluator, repaired: Model, defects: Damage) -> pd.DataFrame:
    """The scores of the original on a sound chip and on the defective one, and of the repaired model on that."""
    cases = {
        "sound chip": (original, Damage()),
        "defective chip": (original, defects),
        "repaired": (original.with_model(repaired), defects),
    }
    column = original.scale.column
    outcome = pd.DataFrame(
        {"model": name, column: each.score([damage]).score[0], **each.costs()} for name, (each, damage) in cases.items()
    )
    return outcome.assign(share_of_clean=outcome[column] / outcome[column][0]) if original.scale.is_share else outcome
