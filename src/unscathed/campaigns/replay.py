"""The damage of any past trial."""

from collections.abc import Mapping
from typing import Any

from unscathed.campaigns.results import Results
from unscathed.campaigns.rows import rows_to_score
from unscathed.campaigns.store.tables import one_line
from unscathed.campaigns.trials import InjectionPlan, Subject, TrialChunk
from unscathed.data.dataset import as_dataset
from unscathed.faults.damage import Damage
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.choice import as_task
from unscathed.support.errors import InputError, check_choice


def replay(results: Results, task: str, model: Model | Mapping[str, Model], X: Any, y: Any = None) -> Damage:
    """Draw again the damage of the trial whose `task` is given, for the model and data that it was run on.

    Models that were swept together, and have learned from different rows, must be given together here too.
    """
    found = results.trials[results.trials["task"] == task]
    if found.empty:
        raise InputError(f'no trial has the task "{task}". Take one from the first column of trials.csv.')
    row, settings = found.iloc[0], results.run["settings"]
    measure = (lambda outputs, labels: 0.0) if settings.get("measure") else None
    models = (
        {one_line(name): each for name, each in model.items()} if isinstance(model, Mapping) else {row["method"]: model}
    )
    check_choice("model", row["method"], models)
    rows = rows_to_score(models.values(), as_dataset(X, y), classes=not measure)
    evaluator = Evaluator(models[row["method"]], rows.data, task=as_task(rows.data, None, measure))
    injection = InjectionPlan.of(row["fault"], None, settings["seed"], None)
    subject = Subject(row["data"], int(row["split"]), row["method"], int(row["network"]))
    piece = TrialChunk(row["only"], float(row["rate"]), int(row["trial"]), int(row["trial"]) + 1)
    (damage,) = injection.damages(evaluator, subject, piece)
    again = (damage.sites, damage.faulted, len(evaluator), int(evaluator.score([damage]).altered[0]))
    if again != tuple(row[["sites", "faulted", "samples", "altered"]]):
        raise InputError("that trial was run on another model or other data. Give it all the models that were swept.")
    return damage
