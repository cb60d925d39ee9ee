"""The damage of any past trial."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unscathed.campaigns.results import Results
from unscathed.campaigns.rows import rows_to_score
from unscathed.campaigns.store.tables import one_line
from unscathed.campaigns.trials import InjectionPlan, Subject, TrialChunk
from unscathed.data.sources import as_source
from unscathed.faults.base import is_transient
from unscathed.faults.damage import Damage
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.task import Task
from unscathed.support.errors import InputError, check_choice


class _Unscored(Task):
    """Stands in for the task, since a trial's damage does not depend on its score."""

    def sample_scores(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(outputs))


def replay(results: Results, task: str, model: Model | Mapping[str, Model], X: Any, y: Any = None) -> Damage:
    """Draw again the damage of the trial whose `task` is given, for the model and data that it was run on.

    Models that were swept together, and have learned from different rows, must be given together here too.
    """
    found = results.trials[results.trials["task"] == task]
    if found.empty:
        raise InputError(f'no trial has the task "{task}". Take one from the first column of trials.csv.')
    row, settings = found.iloc[0], results.run["settings"]
    by_accuracy = not settings.get("measure") and not settings.get("task")
    models = (
        {one_line(name): each for name, each in model.items()} if isinstance(model, Mapping) else {row["method"]: model}
    )
    check_choice("model", row["method"], models)
    rows = rows_to_score(models.values(), as_source(X, y), classes=by_accuracy)
    evaluator = Evaluator(models[row["method"]], rows.data, task=_Unscored())
    injection = InjectionPlan.of(row["fault"], None, settings["seed"], None, settings.get("counts"))
    subject = Subject(row["data"], int(row["split"]), row["method"], int(row["network"]))
    chunk = TrialChunk(row["only"], row[injection.axis], row["trial"], row["trial"] + 1)
    (damage,) = injection.damages(evaluator, subject, chunk)
    altered = damage.faulted if is_transient(row["fault"]) else int(evaluator.score([damage]).altered[0])
    again = (damage.sites, damage.faulted, len(evaluator), altered)
    if again != tuple(row[["sites", "faulted", "samples", "altered"]]):
        raise InputError("that trial was run on another model or other data. Give it all the models that were swept.")
    return damage
