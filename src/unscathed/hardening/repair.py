"""Fitting a model to the defects of one chip."""

from dataclasses import replace
from typing import Any

import pandas as pd

from unscathed.campaigns.rows import at_most, rows_to_choose_on
from unscathed.data.dataset import Dataset, as_dataset
from unscathed.faults.damage import Damage
from unscathed.hardening.placement import placed
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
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
    jobs: int | None = None,
    device: str = "cpu",
) -> Model:
    """A model for the chip that has `defects`: its neurons are moved away from them, and it is then retrained.

    Only training rows are used. Each step is kept only if it does no harm on them. The result is laid out
    for that chip, so the same defects apply to it: `repaired.predict(X, damage=defects)`.
    """
    check_count("seed", seed, 0)
    check_device(device)
    model, training, _ = rows_to_choose_on(model, as_dataset(X, y), split_seed)
    if model.protection and model.protection.sites:
        raise InputError(
            "repair moves synapses, and would part them from their protection. Repair first, then protect."
        )
    judged = at_most(training, _JUDGING_ROWS)

    def better(old: Model, new: Model) -> Model:
        return max((new, old), key=lambda each: Evaluator(each, judged, device=device).score([defects]).score[0])

    with threads.limited(jobs, model.network.work * _BATCH):
        evaluator = Evaluator(model, judged, device=device)
        defects.check(evaluator.logical_sites())
        moved = better(model, replace(model, network=placed(evaluator, defects)))
        # Training is on the classes as they are before any fold.
        unfolded = Evaluator(replace(moved, fold={}), training, device=device)
        if (retrained := retrain(unfolded, defects, Checkpointer(seed), device)) is None:
            raise InputError("this network does not say how to train it. Repair the PyTorch module that it came from.")
        best = better(moved, replace(retrained, fold=moved.fold))
    return replace(best, method=model.method.removesuffix("+repaired") + "+repaired")


def before_and_after(before: Model, after: Model, rows: Dataset, defects: Damage, device: str = "cpu") -> pd.DataFrame:
    """The scores of the original on a sound chip and on the defective one, and of the repaired model on that."""
    table = []
    for name, model, damage in (
        ("sound chip", before, Damage()),
        ("defective chip", before, defects),
        ("repaired", after, defects),
    ):
        evaluator = Evaluator(model, rows, device=device)
        table.append({"model": name, "accuracy": evaluator.score([damage]).score[0], **evaluator.costs()})
    outcome = pd.DataFrame(table)
    return outcome.assign(share_of_clean=outcome["accuracy"] / outcome["accuracy"][0])
