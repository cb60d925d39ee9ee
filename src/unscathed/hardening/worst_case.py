"""The few faults that together lose most."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.analysis.curves import mean_interval
from unscathed.campaigns.executors.execution import Execution
from unscathed.campaigns.rows import ScoredRows, at_most, rows_to_choose_on
from unscathed.campaigns.scan.result import Scan, worst_case_columns
from unscathed.campaigns.scan.run import ScanJob, one_fault, scan_rows, single_edit
from unscathed.campaigns.store.folder import locked, other_work, write_run
from unscathed.campaigns.trials import patterns
from unscathed.data.source import Source
from unscathed.data.sources import as_source
from unscathed.faults.base import FaultLike
from unscathed.faults.damage import Damage
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.choice import MeasureLike, TaskLike, as_task
from unscathed.support import threads
from unscathed.support.errors import check_count
from unscathed.support.identity import stream
from unscathed.support.progress import advance

_SEARCH_ROWS = 1000
_CANDIDATES = 150
_RANDOM_TRIALS = 100

Single = tuple[str, int, int]


def worst_case(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    faults: int = 10,
    fault: FaultLike = "synapse-dead",
    only: str | Sequence[str] | None = None,
    margin: float | None = None,
    seed: int = 0,
    split_seed: int = 0,
    task: TaskLike = None,
    measure: MeasureLike = None,
    jobs: int | None = None,
    device: str = "cpu",
) -> pd.DataFrame:
    """Search greedily on training rows for the `faults` single faults that lose most together.

    Returns
    -------
    A row for each number of faults from 0: the `group`, `site` and `variant` added, the `accuracy` or `score` on
    held-out rows with all so far, and that under as many `random` faults, from `low` to `high`.
    """
    data = as_source(X, y)
    chosen = as_task(data, task, measure)
    _, training, scored = rows_to_choose_on(model, data, split_seed, classes=chosen.has_labels)
    job = ScanJob(one_fault(fault), model, at_most(training, _SEARCH_ROWS), chosen, device)
    return _search(job, scored, faults, only, margin, seed, Execution(jobs, device))


def add_worst_case(
    found: Scan,
    out: Path,
    model: Model,
    data: Source,
    task: TaskLike,
    faults: int,
    split_seed: int,
    execution: Execution,
) -> Scan:
    """The scan in the folder `out`, with the worst case of its fault. The search is skipped where it is stored."""
    chosen = as_task(data, task)
    _, training, scored = rows_to_choose_on(model, data, split_seed, classes=chosen.has_labels)
    settings, notes = found.run["settings"], found.run["notes"]
    searched = {"rows": scored.words, "fingerprint": scored.data.fingerprint}
    if notes.get("worst case", searched) != searched:
        raise other_work(out, "the rows that its worst case was searched and scored on, as another --split-seed gives")
    if "worst case" in notes and found.worst_case is not None and len(found.worst_case) == faults + 1:
        return found
    job = ScanJob(one_fault(settings["fault"]), model, at_most(training, _SEARCH_ROWS), chosen, execution.device)
    what = patterns(settings["only"][0]), settings["margin"], settings["seed"]
    jobs = 1 if execution.stand_in else execution.jobs
    with execution.on_device(job) as on_device:
        table = on_device(lambda job, _: _search(job, scored, faults, *what, Execution(jobs, job.device)), None)
    found = replace(found, worst_case=table)
    with locked(out):
        found.write(out)
        notes["worst case"] = searched
        write_run(out, found.run)
    return found


def _search(
    job: ScanJob,
    scored: ScoredRows,
    faults: int,
    only: str | Sequence[str] | None,
    margin: float | None,
    seed: int,
    execution: Execution,
) -> pd.DataFrame:
    check_count("the number of faults", faults, 1, 10_000)
    job.fault.check_lasts("the worst case")
    scored.announce()
    found, kind = scan_rows(job, job.data, {}, only, margin, seed, execution), job.fault
    with threads.limited(execution.jobs, job.model.network.work * len(job.data)):
        search, test = job.evaluator, replace(job, data=scored.data).evaluator
        sites = search.logical_sites(kind, only)

        def damage_of(singles: Sequence[Single]) -> Damage:
            return Damage(tuple(single_edit(kind, sites[name], site, variant) for name, site, variant in singles))

        candidates = {each: damage_of([each]) for each in _candidates(found, search, max(_CANDIDATES, 3 * faults))}
        chosen: list[Single] = []
        while candidates and len(chosen) < faults:
            so_far = damage_of(chosen)
            best = list(candidates)[int(np.argmin(search.merit([so_far + each for each in candidates.values()])))]
            chosen.append(best)
            candidates = {each: damage for each, damage in candidates.items() if each[:2] != best[:2]}
            advance("Searching", len(chosen), faults)

        rng = stream(seed, "random singles")
        draws = [damage_of(_random_singles(found, rng, len(chosen))).edits for _ in range(_RANDOM_TRIALS)]
        rows = [(0, "", -1, -1, *[test.clean_score] * 4)]
        for count, single in enumerate(chosen, 1):
            chance = mean_interval(test.score([Damage(edits[:count]) for edits in draws]).score, test.scale)
            worst = test.score([damage_of(chosen[:count])]).score[0]
            rows.append((count, *single, worst, float(chance), chance.low, chance.high))
    return pd.DataFrame(rows, columns=list(worst_case_columns(test.scale)))


def _candidates(found: Scan, evaluator: Evaluator, count: int) -> list[Single]:
    """The faults that lose most alone. Among those that lose nothing, the ones at the largest values."""
    ranked, known = [], evaluator.model.network.sites
    for name, group in found.groups.items():
        sites, variants = np.divmod(group.positions(), group.shape[-1])
        size = (
            np.abs(known[name].flat[sites] * 1.0 - known[name].zero_at(sites))
            if name in known
            else np.zeros(len(sites))
        )
        for place in np.lexsort((-size, -group.changed, group.gained))[:count]:
            rank = (group.gained[place], -group.changed[place], -size[place] / (size.max() or 1))
            ranked.append((rank, (name, int(sites[place]), int(variants[place]))))
    return [single for _, single in sorted(ranked)[:count]]


def _random_singles(found: Scan, rng: np.random.Generator, count: int) -> list[Single]:
    names = list(found.groups)
    bounds = np.cumsum([0, *(prod(group.shape[:-1]) for group in found.groups.values())])
    sites = rng.choice(bounds[-1], count, replace=False)
    places = bounds.searchsorted(sites, "right") - 1
    return [
        (names[place], int(site - bounds[place]), int(rng.integers(found.groups[names[place]].shape[-1])))
        for site, place in zip(sites, places, strict=True)
    ]
