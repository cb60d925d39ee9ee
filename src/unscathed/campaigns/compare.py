"""Train several networks with each method, and sweep them all."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.campaigns import plan
from unscathed.campaigns.executors.execution import Execution, Executor
from unscathed.campaigns.identity import trial_that_differs
from unscathed.campaigns.results import Results, finish, table_logs
from unscathed.campaigns.store import written
from unscathed.campaigns.store.folder import claimed, new_run, other_work
from unscathed.campaigns.store.tables import TableLog, one_line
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
from unscathed.data.labels import never_seen
from unscathed.faults.base import FaultLike
from unscathed.faults.bit_faults import BitFault
from unscathed.formats.loading import load
from unscathed.formats.model_file import to_bytes
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.support import files, limits, threads
from unscathed.support.errors import InputError, check_choice, check_count, check_number
from unscathed.support.identity import digest, stream
from unscathed.support.progress import advance, log
from unscathed.training.aware import DEFAULT_RATE
from unscathed.training.checkpoints import checkpoint_files
from unscathed.training.methods import METHODS, train, trainer_for

DEFAULT_METHODS = ("eons", "eons+aware", "reservoir", "whetstone", "slayer")
_AWARE_BIT_RATE = 0.01
_PIECES_A_TASK = 20


@dataclass(frozen=True)
class Contest:
    """Every network to train: `entries` gives each label its method and settings."""

    data: dict[str, Dataset]
    entries: dict[str, tuple[str, dict[str, Any]]]
    injection: InjectionPlan
    splits: tuple[int, ...] = (0,)
    device: str = "cpu"
    out: Path | None = None
    _evaluators: dict[Subject, Evaluator] = field(default_factory=dict)

    def stored(self, subject: Subject) -> Model | None:
        """The network's model, if the folder holds it as it was saved."""
        name = _model_file(subject)
        return load(self.out / name) if self.out and written.is_ours(self.out, name) else None

    def checkpoints(self, subject: Subject) -> Path | None:
        # A cluster's worker can keep checkpoints only where it sees the result folder.
        return self.out / "checkpoints" / _file_name(subject) if self.out and self.out.is_dir() else None

    def evaluator(self, subject: Subject, model: Model) -> Evaluator:
        """The last one is kept, since a large network's tasks come in a row."""
        if (evaluator := self._evaluators.get(subject)) is None:
            data = self.data[subject.data]
            evaluator = Evaluator(model, data.take(data.split(subject.split)[1]), device=self.device)
            self._evaluators.clear()
            self._evaluators[subject] = evaluator
        return evaluator

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_benches": {}}


def _file_name(subject: Subject) -> str:
    return files.slug(f"{subject.data[:30]}-{subject.method[:30]}-{subject.split}-{subject.network}")


def _model_file(subject: Subject) -> str:
    return f"models/{_file_name(subject)}.safetensors"


def compare(
    X: Any,
    y: Any = None,
    *,
    methods: Sequence[str] = DEFAULT_METHODS,
    networks: int = 5,
    settings: Mapping[str, Any] | None = None,
    aware_rate: float | None = None,
    fault: FaultLike = "synapse-dead",
    rates: Sequence[float] | None = None,
    trials: int = 20,
    seed: int = 0,
    split_seed: int | Sequence[int] = 0,
    only: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    shard: str | None = None,
) -> Results:
    """Train `networks` networks with each method on each split, and sweep each on its test rows.

    Parameters
    ----------
    methods
        Names of methods. One with "+aware" is trained against `fault` at `aware_rate`, which is 0.3 by
        default and 0.01 for bit faults.
    settings
        For the trainers: "eons.generations" is for one method, "steps" for all that have it.

    The other parameters are those of `sweep`.
    """
    injection = InjectionPlan.of(fault, rates, seed, only)
    if aware_rate is None:
        aware_rate = _AWARE_BIT_RATE if any(isinstance(p, BitFault) for p in injection.fault.parts) else DEFAULT_RATE
    check_number("the rate to train against", aware_rate, 0, 1)
    given = as_dataset(X, y)
    if len(data := given.labelled()) < len(given):
        log.warning(f"Left out {len(given) - len(data):,} rows without a label.")
    splits = tuple(dict.fromkeys(split_seed if isinstance(split_seed, Sequence) else [split_seed]))
    entries = _entries(
        [methods] if isinstance(methods, str) else methods, settings or {}, f"{injection.fault}:{aware_rate:g}"
    )
    contest = Contest(
        {one_line(data.name): data}, entries, injection, splits, device, Path(out).resolve() if out else None
    )
    return hold(contest, networks, trials, Execution(jobs, device, scheduler, shard))


def _entries(labels: Sequence[str], settings: Mapping[str, Any], aware: str) -> dict[str, tuple[str, dict[str, Any]]]:
    entries = {}
    known: set[str] = set()
    for label in labels:
        check_choice("method", label, [*METHODS, *(f"{method}+aware" for method in METHODS)])
        method = label.removesuffix("+aware")
        names = sorted(set(trainer_for(method).get_params()) - {"random_state", "aware", "device"})
        keys = {prefix + name: name for prefix in ("", f"{method}.", f"{label}.") for name in names}
        chosen = {name: settings[key] for key, name in keys.items() if key in settings}
        entries[label] = method, chosen | ({"aware": aware} if label != method else {})
        known |= keys.keys()
    for key in settings:
        check_choice("setting", key, sorted(known))
    return entries


def hold(contest: Contest, networks: int, trials: int, execution: Execution, command: str = "compare") -> Results:
    """Train and sweep whatever of a contest its folder lacks."""
    check_count("networks", networks, 1, limits.TRIALS)
    if not contest.entries or not contest.splits:
        raise InputError("name at least one method and one split seed.")
    injection = contest.injection
    injection.check_trials(trials, networks * len(contest.splits) * len(contest.entries) * len(contest.data))
    methods = {}
    for label, (method, given) in contest.entries.items():
        chosen = trainer_for(method, given).get_params()
        methods[label] = {
            "method": method,
            **{k: v for k, v in chosen.items() if k not in ("random_state", "device")},
        }
    test_rows = {name: len(data.split(split)[1]) for name, data in contest.data.items() for split in contest.splits}
    settings = {
        "command": command,
        "data": {name: data.fingerprint for name, data in contest.data.items()},
        "methods": methods,
        "splits": contest.splits,
        **injection.settings,
        "shard": execution.share,
    }
    rows = ", ".join(f"{count:,} test rows of {name}" for name, count in test_rows.items())
    shapes = {
        name: {"features": prod(data.X.shape[1:]), "classes": len(set(data.y)), "rows": len(data)}
        for name, data in contest.data.items()
    }
    warnings = list(_classes_never_seen(contest))
    for warning in warnings:
        log.warning(warning)
    notes = {"rows": rows, "shapes": shapes, "threads": 1, "device": contest.device, "warnings": warnings}

    with claimed(contest.out, new_run(settings, notes)) as run:
        trial_table, network_table = table_logs(contest.out, run)
        _check_stored(contest, trial_table.table())
        plan.ask_for(
            run, contest.out, trial_table.table(), locate=injection.default_rates, trials=trials, networks=networks
        )
        subjects = [
            Subject(data, split, label, network)
            for network in range(run["notes"]["networks"])
            for data, split, label, places in _crossed(contest)
            if execution.owns(network + sum(places))
        ]
        marks = {s: digest(settings["data"][s.data], methods[s.method]) for s in subjects}
        with execution.executor(contest, "processes") as executor:
            complete = partial(_complete, contest, marks, {}, test_rows, run, trial_table, network_table, executor)
            if injection.default_rates and execution.share[1] == 1:
                plan.locate_tolerated_rates(run, contest.out, complete)
            else:
                complete()
        for folder in filter(None, map(contest.checkpoints, subjects)):
            files.remove(checkpoint_files(folder), within=folder.parents[1])
        return finish(trial_table, network_table, run)


def _complete(
    contest: Contest,
    marks: dict[Subject, str],
    models: dict[Subject, Model],
    test_rows: dict[str, int],
    run: dict[str, Any],
    trial_table: TableLog,
    network_table: TableLog,
    executor: Executor,
) -> pd.DataFrame:
    """Run the planned trials that are missing, and return all trials.

    `marks` gives each network the fingerprint that its tasks are named by. `models` keeps those trained or loaded.
    """
    trials, done = run["notes"]["trials"], finished(trial_table.table())
    recorded = set(network_table.table()[list(Subject._fields)].itertuples(index=False, name=None))

    def pieces(subject: Subject, size: int) -> list[TrialChunk]:
        added = plan.added_rates(run, subject)
        return [piece for _, piece in contest.injection.pieces(subject, trials, size, done, added)]

    open_ = [subject for subject in marks if subject not in recorded or pieces(subject, trials)]
    models |= _train_all(contest, [s for s in open_ if s not in models], recorded, network_table, executor)
    tasks = []
    for subject in open_:
        mine = pieces(subject, piece_size(trial_work(models[subject].network, test_rows[subject.data])))
        for start in range(0, len(mine), _PIECES_A_TASK):
            tasks.append((subject, models[subject], mine[start : start + _PIECES_A_TASK], marks[subject]))
    append_trials(trial_table, executor.map(_sweep, tasks), sum(piece.new for task in tasks for piece in task[2]))
    return trial_table.table()


def _classes_never_seen(contest: Contest) -> Iterator[str]:
    """A sentence for each split whose test rows have a class that its training rows lack."""
    for name, data in contest.data.items():
        for split in contest.splits:
            training, test = (data.y[rows] for rows in data.split(split))
            for words in never_seen(test, ~pd.Index(test).isin(np.unique(training))):
                yield f"In split {split} of {name}, {words}"


def _check_stored(contest: Contest, trials: pd.DataFrame) -> None:
    """Refuse a folder whose trials come out otherwise now. One network shows that, since all meet the same fault."""
    for row in trials[list(Subject._fields)].head(1).itertuples(index=False):
        subject = Subject(row.data, int(row.split), row.method, int(row.network))
        with threads.limited(1):
            model = _train(contest, (subject, contest.stored(subject)))[1]
            evaluator = contest.evaluator(subject, model)
            size = piece_size(trial_work(model.network, len(evaluator)))
            if words := trial_that_differs(evaluator, contest.injection, subject, trials, size):
                raise other_work(contest.out, words)


def _crossed(contest: Contest) -> Iterator[tuple[str, int, str, tuple[int, int, int]]]:
    for first, data in enumerate(contest.data):
        for second, split in enumerate(contest.splits):
            for third, label in enumerate(contest.entries):
                yield data, split, label, (first, second, third)


def _train_all(
    contest: Contest, subjects: list[Subject], recorded: set[tuple], table: TableLog, executor: Executor
) -> dict[Subject, Model]:
    models = {subject: model for subject in subjects if (model := contest.stored(subject))}
    tasks = [(s, models.get(s)) for s in subjects if s not in models or s not in recorded]
    advance("Training", 0, len(tasks))
    for number, (subject, model, row) in enumerate(executor.map(_train, tasks), 1):
        if subject not in models and contest.out:
            written.write(contest.out, _model_file(subject), to_bytes(model))
        if subject not in recorded:
            table.append(row)
        models[subject] = model
        advance("Training", number, len(tasks))
    return models


def _train(contest: Contest, task: tuple[Subject, Model | None]) -> tuple[Subject, Model, str]:
    subject, model = task
    injection, seconds = contest.injection, float("nan")
    try:
        if model is None:
            trainer = trainer_for(*contest.entries[subject.method], contest.device)
            # The label is left out, so that a method and its +aware twin start alike.
            trainer.random_state = int(stream(injection.seed, "train", subject.split, subject.network).integers(2**31))
            began = time.perf_counter()
            model = train(trainer, contest.data[subject.data], subject.split, contest.checkpoints(subject))
            seconds = time.perf_counter() - began
        evaluator = contest.evaluator(subject, model)
        injection.fault.groups(evaluator.sites(injection.fault, patterns(injection.selections[0])))
    except InputError as error:
        raise InputError(f"{subject.method} on {subject.data}: {error}") from error
    return subject, model, network_row(evaluator, subject, seconds)


def _sweep(contest: Contest, task: tuple[Subject, Model, list[TrialChunk], str]) -> str:
    subject, model, pieces, mark = task
    evaluator = contest.evaluator(subject, model)
    return "".join(contest.injection.run(evaluator, subject, piece, mark) for piece in pieces)
