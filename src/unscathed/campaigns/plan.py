"""The trials that a sweep or a comparison is to run, as its run.json records them."""

from pathlib import Path
from typing import Any

import pandas as pd

from unscathed.analysis import curves
from unscathed.analysis.tolerance import next_rates
from unscathed.campaigns.store.folder import write_run
from unscathed.campaigns.trials import Subject
from unscathed.models.tasks.scale import Scale

# The note that lists the rates added to the default ones, each as [data, method, only, rate].
ADDED = "added rates"


def added_rates(run: dict[str, Any], subject: Subject) -> list[tuple[str, float]]:
    """The selections and rates that a network is swept at beyond those of the run's settings."""
    added = run["notes"].get(ADDED, ())
    return [(only, rate) for data, method, only, rate in added if (data, method) == (subject.data, subject.method)]


def levels(run: dict[str, Any]) -> list[float]:
    """The rates or the counts that the run's settings name."""
    return run["settings"].get("counts") or run["settings"]["rates"]


def planned_trials(run: dict[str, Any]) -> int:
    """How many trials the whole campaign has, over all its shards."""
    settings, notes = run["settings"], run["notes"]
    points = len(settings["data"]) * len(settings["methods"]) * len(settings["only"]) * len(levels(run))
    networks = len(settings.get("splits", [0])) * notes.get("networks", 1)
    return (points + len(notes.get(ADDED, ()))) * networks * notes.get("trials", 0)


def missing_trials(run: dict[str, Any], trials: pd.DataFrame) -> int:
    notes = run["notes"]
    asked = (trials["trial"] < notes.get("trials", 0)) & (trials["network"] < notes.get("networks", 1))
    return max(0, planned_trials(run) - int(asked.sum()))


def ask_for(run: dict[str, Any], out: Path | None, done: pd.DataFrame, *, locate: bool, **counts: int) -> None:
    """Record the `trials`, and perhaps `networks`, that are wanted. A finished folder keeps larger numbers."""
    notes, finished = run["notes"], not missing_trials(run, done)
    notes |= {name: max(count, notes.get(name, 0) if finished else 0) for name, count in counts.items()}
    if locate:
        notes.setdefault(ADDED, [])
    if out:
        write_run(out, run)


def rates_to_add(run: dict[str, Any], trials: pd.DataFrame) -> list[list[Any]]:
    """For each curve whose tolerated rate is not located yet, the next rates to sweep, as the note lists them."""
    return [
        [key["data"], key["method"], key["only"], rate]
        for key, rows in curves.curves(trials)
        for rate in next_rates(rows, Scale.of_run(run))
    ]
