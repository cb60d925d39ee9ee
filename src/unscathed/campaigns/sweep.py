"""The score against the fault rate, for trained models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unscathed.campaigns.executors.execution import Execution
from unscathed.campaigns.identity import sweep_sketch, task_record
from unscathed.campaigns.results import Results, check_upset_rate
from unscathed.campaigns.rows import rows_to_score
from unscathed.campaigns.runner import Campaign, run_campaign
from unscathed.campaigns.store import tables
from unscathed.campaigns.store.folder import new_run
from unscathed.campaigns.trials import InjectionPlan, Subject, TrialChunk, chunk_size, patterns, trial_work
from unscathed.data.source import Source
from unscathed.data.sources import as_source
from unscathed.faults.base import FaultLike, is_transient
from unscathed.formats.model_file import fingerprint
from unscathed.models.model import Model
from unscathed.models.tasks.choice import MeasureLike, TaskLike, as_task
from unscathed.models.tasks.task import Task
from unscathed.support import threads
from unscathed.support.errors import InputError, check_number


@dataclass(kw_only=True)
class Sweep(Campaign):
    """Given models, all scored on the same `data`."""

    data: Source
    marks: dict[Subject, str]

    def subjects(self, networks: int, execution: Execution) -> dict[Subject, str]:
        return self.marks

    def rows(self, subject: Subject) -> Source:
        return self.data


def sweep(
    model: Model | Mapping[str, Model],
    X: Any,
    y: Any = None,
    *,
    fault: FaultLike = "synapse-dead",
    rates: Sequence[float] | None = None,
    counts: Sequence[int] | None = None,
    trials: int = 100,
    seed: int = 0,
    only: str | Sequence[str] | None = None,
    per_layer: bool = False,
    per_bit: bool = False,
    upset_rate: float | None = None,
    precision: float | None = None,
    task: TaskLike = None,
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
        Samples and their targets, or any data source as `X`. Rows that a model has learned from are left out.
    fault
        `name[,key=value...]`, a Fault, or several to combine.
    rates
        By default 0, 0.1, ..., 0.9; a log scale for bit faults. More are then added until the tolerated rate is
        located to within 25%.
    counts
        Exact numbers of faults, in place of `rates`.
    only
        Glob patterns that select groups of sites.
    per_layer, per_bit
        One curve for each group, or for each bit position, damaged alone. With both, one for each pair.
    upset_rate
        For a transient fault with a count of 1: the raw upsets of one bit in 10⁹ hours. The results then give FIT.
    precision
        Replaces `trials` by as many as a pilot run shows are needed for intervals of ± this much.
    task
        "classification", "regression", "agreement" or a `Task`. By default classification and, without targets,
        agreement with the undamaged answers.
    measure
        A `Measure` to score by instead. A bare `function(outputs, y)` has no direction, and so no tolerated rate.
    out
        A result folder. The same call again finishes what is missing there.
    """
    injection, execution = InjectionPlan.of(fault, rates, seed, only, counts), Execution(jobs, device, scheduler, shard)
    named = model if isinstance(model, Mapping) else {getattr(model, "method", ""): model}
    models = {tables.one_line(name): each for name, each in named.items()}
    if len(models) < max(1, len(named)):
        raise InputError("give at least one model, and each a name of its own.")
    injection.check_trials(trials, len(models))
    if precision is not None:
        check_number("precision", precision, 1e-12, float("inf"))
    if upset_rate is not None:
        check_upset_rate(upset_rate, str(injection.fault), counts)
    data, folder = as_source(X, y), Path(out) if out else None
    chosen = as_task(data, task, measure)
    return sweep_models(
        models,
        data,
        injection,
        chosen,
        execution,
        folder,
        trials,
        per_layer=per_layer,
        per_bit=per_bit,
        precision=precision,
        upset_rate=upset_rate,
    )


def sweep_models(
    models: Mapping[str, Model],
    data: Source,
    injection: InjectionPlan,
    task: Task,
    execution: Execution,
    out: Path | None,
    trials: int,
    *,
    per_layer: bool = False,
    per_bit: bool = False,
    precision: float | None = None,
    upset_rate: float | None = None,
    names: Sequence[str] | None = None,
) -> Results:
    """`sweep`, on checked arguments. With `names`, shards divide those models, and `models` are this shard's."""
    rows = rows_to_score(models.values(), data, classes=task.has_labels).announce()
    first = next(iter(models.values()))
    split = first.origin.split_seed if first.origin and rows.left_out else 0
    given = {Subject(tables.one_line(data.name), split, name, 0): each for name, each in models.items()}
    prints = {name: fingerprint(each) for name, each in models.items()}
    marks = {subject: prints[subject.method] + data.fingerprint for subject in given}
    campaign = Sweep(
        injection=injection, out=out, device=execution.device, task=task, given=given, data=rows.data, marks=marks,
        shares_trials=names is None, stand_in=execution.stand_in,
    )  # fmt: skip
    work = max(trial_work(each.network, len(rows.data)) for each in models.values())
    with threads.limited(execution.jobs, work):
        evaluators = {subject: campaign.evaluator(subject) for subject in given}
        chosen = patterns(injection.selections[0])
        missed = dict.fromkeys(w for each in evaluators.values() for w in each.warn_of_missed(injection.fault, chosen))
        domain = {subject.method: each.domain(injection.groups(each)) for subject, each in evaluators.items()}
        campaign.injection = injection = injection.split([*evaluators.values()][-1], per_layer, per_bit)
        # A count may be more than some selection has sites. That must show now, and not after hours.
        for subject, only in ((s, only) for s in given for only in injection.selections if injection.axis == "count"):
            injection.damages(evaluators[subject], subject, TrialChunk(only, injection.levels[-1], 0, 0))
        sketches = {s.method: sweep_sketch(each, injection, s) for s, each in evaluators.items() if out}
    methods = {name: {"fingerprint": prints[name], **each.network.settings} for name, each in models.items()}
    of_task, notes = task_record(*evaluators.values())
    settings = {
        "command": "sweep",
        "data": {data.name: data.fingerprint},
        "methods": dict.fromkeys(names or ()) | methods,
        **injection.settings,
        **of_task,
        "shard": execution.share,
    }
    transient = is_transient(str(injection.fault))
    batch = min(chunk_size(each.network, len(rows.data), rows.data.streams, transient) for each in models.values())
    notes |= {"batch": batch, "threads": threads.for_torch(execution.jobs, work), "device": execution.device}
    notes |= {"warnings": (*rows.warnings, *missed)}
    notes |= {"domain": domain} | ({} if upset_rate is None else {"upset rate": upset_rate})
    run = new_run(settings, rows.notes | notes, sketches)
    return run_campaign(campaign, run, execution, trials=trials, precision=precision)
