"""The damage of any past trial."""

from typing import Any

from unscathed.campaigns.results import Results
from unscathed.campaigns.rows import rows_to_score
from unscathed.campaigns.trials import Piece, Protocol, Subject
from unscathed.data.dataset import as_dataset
from unscathed.faults.damage import Damage
from unscathed.networks.bench import Bench
from unscathed.networks.model import Model
from unscathed.support.errors import InputError


def replay(results: Results, task: str, model: Model, X: Any, y: Any = None) -> Damage:
    """Draw again the damage of the trial whose `task` is given, for the model and data that it was run on."""
    found = results.trials[results.trials["task"] == task]
    if found.empty:
        raise InputError(f'no trial has the task "{task}". Take one from the first column of trials.csv.')
    row, settings = found.iloc[0], results.run["settings"]
    measure = (lambda outputs, labels: 0.0) if settings.get("measure") else None
    bench = Bench(model, rows_to_score([model], as_dataset(X, y), classes=not measure).data, measure=measure)
    protocol = Protocol.of(row["fault"], None, settings["seed"], None)
    subject = Subject(row["data"], int(row["split"]), row["method"], int(row["network"]))
    piece = Piece(row["only"], float(row["rate"]), int(row["trial"]), int(row["trial"]) + 1)
    (damage,) = protocol.damages(bench, subject, piece)
    again = (damage.sites, damage.faulted, len(bench), int(bench.score([damage]).altered[0]))
    if again != tuple(row[["sites", "faulted", "samples", "altered"]]):
        raise InputError("that trial was run on another model or other data.")
    return damage
