"""The one runner of trials: for sweeps, comparisons and studies."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.analysis.sample_sizes import trials_for_precision
from unscathed.campaigns import plan
from unscathed.campaigns.executors.execution import Execution, Executor, Spread
from unscathed.campaigns.identity import trial_that_differs
from unscathed.campaigns.results import Results, listed
from unscathed.campaigns.store import tables
from unscathed.campaigns.store.folder import claimed, other_work, write_run
from unscathed.campaigns.trials import (
    InjectionPlan,
    Subject,
    TrialChunk,
    chunk_size,
    finished,
    network_row,
    trial_work,
)
from unscathed.data.source import Source
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.task import Task
from unscathed.support import threads
from unscathed.support.errors import InputError
from unscathed.support.progress import advance, log

_PILOT_TRIALS = 100
# A trained model travels with its task, so such a task holds several chunks.
_CHUNKS_A_TASK = 20
# Below this much work a trial, a sweep spends its time in Python, which threads cannot share.
_KERNEL_BOUND = 4e6
_WORTH_PROCESSES = 100_000
# Locating a tolerated rate needs every shard's trials. Up to this many chunks a rate, shard 0 runs them itself.
_FEW_CHUNKS = 16


@dataclass(kw_only=True)
class Campaign(ABC):
    """Networks, and what each is put through. It travels to each worker once.

    Attributes
    ----------
    given
        The models that are there from the start. Any other is `stored` or comes from `train`.
    shares_trials
        Whether shards divide each network's trials among them. Otherwise they divide the networks.
    stand_in
        `Execution.stand_in`. It does not travel.
    """

    injection: InjectionPlan
    out: Path | None
    device: str = "cpu"
    task: Task | None = None
    given: dict[Subject, Model] = field(default_factory=dict)
    shares_trials: bool = False
    stand_in: str | None = None
    _evaluators: dict[Subject, Evaluator] = field(default_factory=dict)

    @abstractmethod
    def subjects(self, networks: int, execution: Execution) -> dict[Subject, str]:
        """This shard's networks, each with the fingerprint that its trials are named by."""

    @abstractmethod
    def rows(self, subject: Subject) -> Source:
        """What a network is scored on."""

    def uses_gpu(self, subject: Subject) -> bool:
        """Whether training or scoring a network may compute on a GPU."""
        return self.device != "cpu"

    def stored(self, subject: Subject) -> Model | None:
        """A network's model, if it need not be trained."""
        return self.given.get(subject)

    def train(self, subject: Subject) -> Model:
        raise NotImplementedError

    def keep(self, subject: Subject, model: Model) -> None:
        """Store a model that has just been trained."""
        raise NotImplementedError

    def evaluator(self, subject: Subject, model: Model | None = None) -> Evaluator:
        """Those of the given models are kept, and the last other one, since a network's tasks come in a row."""
        if (evaluator := self._evaluators.get(subject)) is None:
            device = self.stand_in or self.device
            evaluator = Evaluator(model or self.given[subject], self.rows(subject), task=self.task, device=device)
            self._evaluators = {s: each for s, each in self._evaluators.items() if s in self.given} | {
                subject: evaluator
            }
        return evaluator

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_evaluators": {}, "stand_in": None}


def run_campaign(
    campaign: Campaign,
    run: dict[str, Any],
    execution: Execution,
    *,
    trials: int,
    networks: int | None = None,
    precision: float | None = None,
) -> Results:
    """Train and sweep whatever of a campaign its folder lacks. `run` comes from `new_run`."""
    # These say how to read the trials, so the newest command's hold.
    reading = {name: note for name, note in run["notes"].items() if name in ("score", "upset rate")}
    with claimed(campaign.out, run) as run:
        run["notes"] |= reading
        opened = _OpenCampaign(campaign, run, execution)
        opened.check_stored()
        if precision is not None:
            trials = opened.trials_for(precision)
        counts = {"trials": trials} | ({"networks": networks} if networks else {})
        plan.ask_for(run, campaign.out, opened.trials.table(), locate=campaign.injection.default_rates, **counts)
        opened.run_missing()
        results = Results(opened.trials.sorted(), opened.networks.sorted(), run)
        if campaign.out:
            results.write_tables(campaign.out)
        return results


class _OpenCampaign:
    """A campaign in the folder that it has claimed. Only this process writes there."""

    def __init__(self, campaign: Campaign, run: dict[str, Any], execution: Execution) -> None:
        self.campaign, self.run, self.notes, self.execution = campaign, run, run["notes"], execution
        self.trials, self.networks = (
            tables.TableLog(campaign.out and campaign.out / name, columns(run), listed(run))
            for name, columns in (("trials.csv", tables.trial_columns), ("networks.csv", tables.network_columns))
        )
        self.models = dict(campaign.given)
        self.work = max((trial_work(m.network, len(campaign.rows(s))) for s, m in self.models.items()), default=0)

    def _chunk_size(self, subject: Subject) -> int:
        return self.notes.get("batch") or chunk_size(self.models[subject].network, len(self.campaign.rows(subject)))

    def check_stored(self) -> None:
        """Refuse a folder whose trials come out otherwise now. Of trained networks, one is enough to show that."""
        campaign, stored = self.campaign, self.trials.table()
        first = stored[list(Subject._fields)].head(1).itertuples(index=False)
        subjects = campaign.given or [Subject(row.data, int(row.split), row.method, int(row.network)) for row in first]
        if not len(stored):
            return
        # Float sums can depend on the number of threads, so a folder keeps the number it began with.
        with threads.limited(self.notes["threads"], self.work), self.execution.on_device(campaign) as run:
            for subject in subjects:
                model = None if subject in campaign.given else campaign.stored(subject)
                if words := run(_check_trials, (subject, model, stored, self.notes.get("batch"))):
                    raise other_work(campaign.out, words)

    def trials_for(self, precision: float) -> int:
        """As many trials as a pilot run on the given models shows are needed."""
        sized, injection = self.notes.setdefault("trials for precision", {}), self.campaign.injection
        for subject in self.campaign.given if str(precision) not in sized else ():
            evaluator = self.campaign.evaluator(subject)
            chunks = [c for _, c in injection.chunks(subject, _PILOT_TRIALS, self._chunk_size(subject), {}) if c.level]
            scores: dict[tuple[str, float], list[float]] = {}
            for number, chunk in enumerate(chunks, 1):
                damages = injection.damages(evaluator, subject, chunk, "pilot")
                scores.setdefault(chunk[:2], []).extend(evaluator.score(damages).score)
                advance("Pilot run", number, len(chunks))
            bounds = evaluator.scale.low, evaluator.scale.high
            needed = (trials_for_precision(np.array(each), precision, *bounds) for each in scores.values())
            sized[str(precision)] = max([sized.get(str(precision), 1), *needed])
        log.info(f"A pilot run asks for {sized[str(precision)]:,} trials a rate to reach ±{precision:g}.")
        injection.check_trials(sized[str(precision)], len(self.campaign.given))
        return sized[str(precision)]

    def run_missing(self) -> None:
        """Run this shard's trials. With default rates, add more until the tolerated one is located."""
        campaign, (shard, shards) = self.campaign, self.execution.share
        marks = campaign.subjects(self.notes.get("networks", 1), self.execution)
        cheap = campaign.shares_trials and self.notes["trials"] <= _FEW_CHUNKS * self.notes["batch"]
        locates = campaign.injection.default_rates and (shards == 1 or (shard == 0 and cheap))
        # The other shards' trials, which only serve to locate the rate, are not written.
        others = [tables.TableLog(None, self.trials.columns, self.trials.listed)] if locates and shards > 1 else []
        with self._executor() as executor:
            while True:
                for table in (self.trials, *others):
                    self._complete(table, marks, executor)
                known = (
                    pd.concat([table.table() for table in (self.trials, *others)]) if others else self.trials.table()
                )
                if not locates or not (rates := plan.rates_to_add(self.run, known)):
                    return
                self.notes[plan.ADDED] += rates
                if campaign.out:
                    write_run(campaign.out, self.run)

    def _on_gpu(self, task: tuple) -> bool:
        return self.campaign.uses_gpu(task[0])

    def _executor(self) -> Any:
        execution, given = self.execution, self.campaign.given
        spread: Spread = "processes"
        if given and all(model.network.thread_safe for model in given.values()):
            total = plan.missing_trials(self.run, self.trials.table()) / execution.share[1]
            spread = "processes" if self.work < _KERNEL_BOUND and total > _WORTH_PROCESSES else "threads"
        elif given:
            execution, spread = replace(execution, jobs=self.notes["threads"]), "inline"
        return execution.executor(self.campaign, spread)

    def _complete(self, table: tables.TableLog, marks: dict[Subject, str], executor: Executor) -> None:
        """Run the planned trials that fall to this table and that it lacks."""
        campaign, trials, done = self.campaign, self.notes["trials"], finished(table.table())

        def missing(subject: Subject, size: int) -> list[TrialChunk]:
            chunks = campaign.injection.chunks(subject, trials, size, done, plan.added_rates(self.run, subject))
            ours = table is self.trials
            return [
                each for number, each in chunks if not campaign.shares_trials or self.execution.owns(number) == ours
            ]

        recorded = set(self.networks.table()[list(Subject._fields)].itertuples(index=False, name=None))
        open_ = [s for s in marks if s in self.models or s not in recorded or missing(s, trials)]
        self._get_models(open_, recorded, executor)
        tasks = []
        for subject in open_:
            chunks = missing(subject, self._chunk_size(subject))
            model, size = (None, 1) if subject in campaign.given else (self.models[subject], _CHUNKS_A_TASK)
            tasks += [(subject, model, chunks[at : at + size], marks[subject]) for at in range(0, len(chunks), size)]
        count, total = 0, sum(chunk.new for task in tasks for chunk in task[2])
        for rows in executor.map(_run_chunks, tasks, self._on_gpu):
            table.append(rows)
            advance("Trials", count := count + rows.count("\n"), total)

    def _get_models(self, subjects: list[Subject], recorded: set[tuple], executor: Executor) -> None:
        """Load or train these networks' models, and give each its row of networks.csv."""
        campaign = self.campaign

        def record(row: dict[str, Any]) -> None:
            self.networks.append(tables.line(row.get(name) for name in self.networks.columns) + "\n")

        given = [subject for subject in campaign.given if subject not in recorded]
        for row in executor.map(_given_row, given) if campaign.stand_in else map(partial(_given_row, campaign), given):
            record(row)
        subjects = [subject for subject in subjects if subject not in self.models]
        self.models |= {subject: model for subject in subjects if (model := campaign.stored(subject))}
        tasks = [(s, self.models.get(s)) for s in subjects if s not in self.models or s not in recorded]
        if tasks:
            advance("Training", 0, len(tasks))
        for number, (subject, model, row) in enumerate(executor.map(_train, tasks, self._on_gpu), 1):
            if subject not in self.models:
                campaign.keep(subject, model)
            if subject not in recorded:
                record(row)
            self.models[subject] = model
            advance("Training", number, len(tasks))


def _check_trials(campaign: Campaign, task: tuple[Subject, Model | None, pd.DataFrame, int | None]) -> str | None:
    subject, stored, trials, count = task
    model = stored or campaign.given.get(subject) or campaign.train(subject)
    count = count or chunk_size(model.network, len(campaign.rows(subject)))
    return trial_that_differs(campaign.evaluator(subject, model), campaign.injection, subject, trials, count)


def _given_row(campaign: Campaign, subject: Subject) -> dict[str, Any]:
    return network_row(campaign.evaluator(subject), campaign.injection, subject, np.nan)


def _train(campaign: Campaign, task: tuple[Subject, Model | None]) -> tuple[Subject, Model, dict[str, Any]]:
    (subject, stored), began, injection = task, time.perf_counter(), campaign.injection
    try:
        model = stored or campaign.train(subject)
        seconds = np.nan if stored else time.perf_counter() - began
        evaluator = campaign.evaluator(subject, model)
        injection.groups(evaluator)
    except InputError as error:
        raise InputError(f"{subject.method} on {subject.data}: {error}") from error
    return subject, model, network_row(evaluator, injection, subject, seconds)


def _run_chunks(campaign: Campaign, task: tuple[Subject, Model | None, list[TrialChunk], str]) -> str:
    subject, model, chunks, mark = task
    return "".join(campaign.injection.run(campaign.evaluator(subject, model), subject, each, mark) for each in chunks)
