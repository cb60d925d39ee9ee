"""Accuracy against fault rate, for trained models."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.analysis.sample_sizes import trials_for_precision
from unscathed.campaigns import plan
from unscathed.campaigns.executors.execution import Execution, Spread
from unscathed.campaigns.identity import sweep_sketch, trial_that_differs
from unscathed.campaigns.results import Results, finish, table_logs
from unscathed.campaigns.rows import rows_to_score
from unscathed.campaigns.store import tables
from unscathed.campaigns.store.folder import claimed, new_run, other_work
from unscathed.campaigns.trials import (
    InjectionPlan,
    Subject,
    TrialChunk,
    append_trials,
    finished,
    network_row,
    patterns,
    piece_size,
    trial_work,
)
from unscathed.data.dataset import Dataset, as_dataset
from unscathed.faults.base import FaultLike
from unscathed.formats.model_file import fingerprint
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.choice import MeasureLike, as_task
from unscathed.support import threads
from unscathed.support.errors import InputError, check_number
from unscathed.support.identity import digest
from unscathed.support.progress import advance, log

_PILOT_TRIALS = 100
# Below this much work a trial, an event sweep spends its time in Python, which threads cannot share.
_KERNEL_BOUND = 4e6
_WORTH_PROCESSES = 100_000
# Locating a tolerated rate needs every shard's trials. Up to this many pieces a rate, shard 0 runs them itself.
_FEW_PIECES = 16


@dataclass
class Evaluators:
    """Models and their rows. Only those travel to a worker, which prepares them once."""

    models: dict[str, Model]
    data: Dataset
    device: str = "cpu"
    measure: MeasureLike = None
    _ready: dict[str, Evaluator] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Evaluator:
        if name not in self._ready:
            self._ready[name] = Evaluator(
                self.models[name], self.data, task=as_task(self.data, None, self.measure), device=self.device
            )
        return self._ready[name]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ready": {}}


def sweep(
    model: Model | Mapping[str, Model],
    X: Any,
    y: Any = None,
    *,
    fault: FaultLike = "synapse-dead",
    rates: Sequence[float] | None = None,
    trials: int = 100,
    seed: int = 0,
    only: str | Sequence[str] | None = None,
    per_layer: bool = False,
    precision: float | None = None,
    measure: MeasureLike = None,
    out: str | Path | None = None,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    shard: str | None = None,
) -> Results:
    """Score a model under random damages at each rate.

    Parameters
    ----------
    model
        One model, or several by name, which then meet the same damages where their shapes agree.
    X, y
        Rows and labels; or a Dataset or DataLoader as `X`. Rows that a model has learned from are left out.
    fault
        `name[,key=value...]`, a Fault, or several to combine.
    rates
        By default 0, 0.1, ..., 0.9; a log scale for bit faults. More are then added until the tolerated rate is
        located to within 25%.
    only
        Glob patterns that select groups of sites.
    per_layer
        One curve for each group, damaged alone.
    precision
        Replaces `trials` by as many as a pilot run shows are needed for intervals of ± this much.
    measure
        `measure(outputs, y)` as the score, in place of accuracy.
    out
        A result folder. The same call again finishes what is missing there.
    """
    injection, execution = InjectionPlan.of(fault, rates, seed, only), Execution(jobs, device, scheduler, shard)
    named = model if isinstance(model, Mapping) else {getattr(model, "method", ""): model}
    models = {tables.one_line(name): each for name, each in named.items()}
    if len(models) < max(1, len(named)):
        raise InputError("give at least one model, and each a name of its own.")
    injection.check_trials(trials, len(models))
    if precision is not None:
        check_number("precision", precision, 1e-4, 0.5)
    data = as_dataset(X, y)
    rows = rows_to_score(models.values(), data, classes=not measure).announce()
    evaluators = Evaluators(models, rows.data, device, measure)
    work = max(trial_work(each.network, len(rows.data)) for each in models.values())
    with threads.limited(jobs, work):
        for name in models:
            groups = injection.fault.groups(evaluators[name].sites(injection.fault, patterns(injection.selections[0])))
    if per_layer:
        injection = replace(injection, selections=tuple(glob.escape(g.name) for g in groups if "#" not in g.name))
    first = next(iter(models.values()))
    split = first.origin.split_seed if first.origin and rows.left_out else 0
    subjects = [Subject(tables.one_line(data.name), split, name, 0) for name in models]
    prints = {name: fingerprint(each) for name, each in models.items()}
    settings = {
        "command": "sweep",
        "data": {data.name: data.fingerprint},
        "methods": {name: {"fingerprint": prints[name], **each.network.settings} for name, each in models.items()},
        **injection.settings,
        "measure": getattr(measure, "__name__", type(measure).__name__) if measure else None,
        "shard": execution.share,
    }
    notes = rows.notes | {"batch": piece_size(work), "threads": threads.for_torch(jobs, work), "device": device}
    if code := getattr(measure, "__code__", None):
        # Every lambda has the same name, and `paired` must tell them apart.
        notes["measure's code"] = digest(
            code.co_code.hex(), code.co_names, [c for c in code.co_consts if np.isscalar(c)]
        )
    folder = Path(out) if out else None
    with threads.limited(jobs, work):
        sketches = {s.method: sweep_sketch(evaluators[s.method], injection, s) for s in subjects if folder}

    with claimed(folder, new_run(settings, notes, sketches)) as run:
        notes = run["notes"]
        trial_table, network_table = table_logs(folder, run)
        # Float sums can depend on the number of threads, so a folder keeps the number it began with.
        with threads.limited(notes["threads"], work):
            for subject in subjects if folder else ():
                stored = trial_table.table()
                if words := trial_that_differs(evaluators[subject.method], injection, subject, stored, notes["batch"]):
                    raise other_work(folder, words)
        if precision is not None:
            sized = notes.setdefault("trials for precision", {})
            if str(precision) not in sized:
                sized[str(precision)] = _pilot(injection, evaluators, subjects, notes["batch"], precision)
            injection.check_trials(trials := sized[str(precision)], len(models))
        plan.ask_for(run, folder, trial_table.table(), locate=injection.default_rates, trials=trials)
        known = set(network_table.table()["method"])
        network_table.append("".join(network_row(evaluators[s.method], s) for s in subjects if s.method not in known))
        marks = {subject: prints[subject.method] + data.fingerprint for subject in subjects}
        _run_trials(injection, evaluators, marks, execution, run, trial_table, work)
        return finish(trial_table, network_table, run)


def _run_trials(
    injection: InjectionPlan,
    evaluators: Evaluators,
    marks: dict[Subject, str],
    execution: Execution,
    run: dict[str, Any],
    table: tables.TableLog,
    work: float,
) -> None:
    """Run this shard's missing trials. `marks` gives each network the fingerprint that its tasks are named by."""
    notes, (shard, shards) = run["notes"], execution.share
    locate = injection.default_rates and (
        shards == 1 or (shard == 0 and notes["trials"] <= _FEW_PIECES * notes["batch"])
    )
    others = tables.TableLog(None, table.columns, table.listed)

    def tasks(table_log: tables.TableLog) -> list[tuple[Subject, TrialChunk, str]]:
        done = finished(table_log.table())
        return [
            (subject, piece, mark)
            for subject, mark in marks.items()
            for number, piece in injection.pieces(
                subject, notes["trials"], notes["batch"], done, plan.added_rates(run, subject)
            )
            if execution.owns(number) == (table_log is table)
        ]

    spread: Spread = "inline"
    if all(each.network.engine == "event" for each in evaluators.models.values()):
        total = plan.missing_trials(run, table.table()) / shards
        spread = "processes" if work < _KERNEL_BOUND and total > _WORTH_PROCESSES else "threads"
    else:
        execution = replace(execution, jobs=notes["threads"])
    with execution.executor((injection, evaluators), spread) as executor:

        def complete() -> pd.DataFrame:
            for table_log in (table, others) if locate and shards > 1 else (table,):
                waiting = tasks(table_log)
                append_trials(table_log, executor.map(_run_piece, waiting), sum(task[1].new for task in waiting))
            return pd.concat([table.table(), others.table()]) if locate and shards > 1 else table.table()

        if locate:
            plan.locate_tolerated_rates(run, table.path and table.path.parent, complete)
        else:
            complete()


def _run_piece(shared: tuple[InjectionPlan, Evaluators], task: tuple[Subject, TrialChunk, str]) -> str:
    injection, evaluators = shared
    return injection.run(evaluators[task[0].method], *task)


def _pilot(
    injection: InjectionPlan, evaluators: Evaluators, subjects: list[Subject], size: int, precision: float
) -> int:
    needed = 1
    for subject in subjects:
        evaluator = evaluators[subject.method]
        scores: dict[tuple[str, float], list[float]] = {}
        pieces = [piece for _, piece in injection.pieces(subject, _PILOT_TRIALS, size, {}) if piece.rate > 0]
        for number, piece in enumerate(pieces, 1):
            found = evaluator.score(injection.damages(evaluator, subject, piece, "pilot")).score
            scores.setdefault((piece.only, piece.rate), []).extend(found)
            advance("Pilot run", number, len(pieces))
        needed = max([needed, *(trials_for_precision(np.array(each), precision) for each in scores.values())])
    log.info(f"A pilot run asks for {needed:,} trials a rate to reach ±{precision:g}.")
    return needed
