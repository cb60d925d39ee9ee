"""The effect of every single fault."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unscathed.analysis.sample_sizes import faults_for_margin
from unscathed.campaigns.executors.execution import Execution, Spread
from unscathed.campaigns.identity import sketch, task_record
from unscathed.campaigns.rows import rows_to_score
from unscathed.campaigns.scan.effects import check_scannable, gain_unit, scan_edits
from unscathed.campaigns.scan.parts import Part, Parts, kept
from unscathed.campaigns.scan.result import (
    GroupScan,
    Scan,
    clean_note,
    critical_columns,
    most_critical,
    ranks_by_changed,
    read_scan,
)
from unscathed.campaigns.scan.spot_check import is_confirmed, warn_of_whole_runs
from unscathed.campaigns.store.folder import claimed, new_run, other_work, write_run
from unscathed.campaigns.trials import selection
from unscathed.data.source import Source
from unscathed.data.sources import as_source
from unscathed.engines.single_faults import Effects
from unscathed.faults.base import Fault, FaultLike, as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged_at
from unscathed.faults.signals import FORCING, forced_outputs
from unscathed.faults.sites import Group
from unscathed.formats.model_file import fingerprint
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.choice import MeasureLike, TaskLike, as_task
from unscathed.models.tasks.task import Task
from unscathed.support import threads
from unscathed.support.errors import InputError, check_count, check_number
from unscathed.support.identity import stream
from unscathed.support.progress import advance, log

_BLOCK_SECONDS = 1.0
_LARGEST_BLOCK = 2**19
_LONG_SECONDS = 30


class Block(NamedTuple):
    """Some sites of a group, under one variant of the fault or, for None, under all. `plain` runs each whole."""

    group: str
    sites: np.ndarray
    variant: int | None = None
    plain: bool = False


@dataclass
class ScanJob:
    """What all blocks of a scan share. It travels to a worker unprepared, and is prepared there once."""

    fault: Fault
    model: Model
    data: Source
    task: Task
    device: str
    # `Execution.stand_in`, which does not travel.
    stand_in: str | None = None

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.model, self.data, task=self.task, device=self.stand_in or self.device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("evaluator", "stand_in")}


def scan(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    fault: FaultLike = "synapse-dead",
    only: str | Sequence[str] | None = None,
    margin: float | None = None,
    seed: int = 0,
    task: TaskLike = None,
    measure: MeasureLike = None,
    out: str | Path | None = None,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    shard: str | None = None,
) -> Scan:
    """For every site, and every value that the fault can give it, find the answers and the score that change.

    Parameters
    ----------
    margin
        Sample each group's faults instead, enough for its critical share to be within ± this much.

    The other parameters are those of `sweep`.
    """
    fault, execution, data = one_fault(fault), Execution(jobs, device, scheduler, shard), as_source(X, y)
    chosen = as_task(data, task, measure)
    rows = rows_to_score([model], data, classes=chosen.has_labels).announce()
    job = ScanJob(fault, model, rows.data, chosen, device, execution.stand_in)
    return scan_rows(job, data, rows.notes, only, margin, seed, execution, Path(out) if out else None)


def scan_rows(
    job: ScanJob,
    data: Source,
    notes: dict[str, Any],
    only: str | Sequence[str] | None,
    margin: float | None,
    seed: int,
    execution: Execution,
    out: Path | None = None,
) -> Scan:
    """`scan`, on the job's rows of the `data`, which the `notes` describe."""
    check_count("seed", seed, 0)
    if margin is not None:
        check_number("margin", margin, 1e-5, 0.5)
    fault, model = job.fault, job.model
    with threads.limited(execution.jobs, model.network.work * len(job.data)):
        evaluator = job.evaluator
        check_scannable(evaluator)
        of_task, task_notes = task_record(evaluator)
        notes = notes | {"warnings": (*notes.get("warnings", ()), *evaluator.warn_of_missed(fault, only))}
        groups = fault.groups(evaluator.logical_sites(fault, only).select(only))
        shapes = {group.name: (*group.shape, len(fault.single(group, np.arange(1)))) for group in groups}
        settings = {
            "command": "scan",
            "data": {data.name: data.fingerprint},
            "methods": {model.method: {"fingerprint": fingerprint(model), **model.network.settings}},
            "fault": str(fault),
            "only": [selection(only)],
            "margin": margin,
            "seed": seed,
            **{name: value for name, value in of_task.items() if value},
            "shard": execution.share,
        }
        with execution.on_device(job) as on_device:
            score = on_device(_clean_score, None)
        clean = {"samples": len(evaluator), clean_note(evaluator.scale): score}
        notes = notes | clean | task_notes | {"gain unit": gain_unit(evaluator), "device": execution.device}
        notes |= {"off_chip": model.off_chip, "domain": {model.method: evaluator.domain(groups)}}
        if model.network.ranks_by_changed and evaluator.scale.is_share:
            notes["ranked by"] = "answers changed"
        notes["axes"] = {group.name: list(group.axes) for group in groups if group.kind.is_weight}
        if model.network.diagram:
            notes["groups in the graph"] = [group.name for group in groups if group.grid is not None]
        sketches = (
            {model.method: sketch(evaluator, Damage(tuple(fault.single(groups[0], np.arange(1)))))} if out else {}
        )
        with claimed(out, new_run(settings, notes, sketches)) as run:
            stored = read_scan([out], run) if out and (out / "scan.npz").exists() else None
            if out:
                _check_stored(out, run, stored, job, score, execution)
                write_run(out, run)
            if stored and (not stored.missing or execution.share[1] > 1):
                return stored
            with kept(out) as parts:
                # A folder that was merged from some of the shards goes on from what they found.
                for name, each in stored.groups.items() if stored else ():
                    parts.append((name, each.positions(), each.changed, each.gained))
                found = _scan_groups(groups, shapes, job, margin, seed, execution, parts)
            critical = [_critical(fault, group, found[group.name], run) for group in groups]
            result = Scan(found, most_critical(critical, run), run, model.network.diagram)
            if out:
                result.write(out)
                parts.remove_checkpoints()
            return result


def _scan_groups(
    groups: list[Group],
    shapes: dict[str, tuple[int, ...]],
    job: ScanJob,
    margin: float | None,
    seed: int,
    execution: Execution,
    parts: Parts,
) -> dict[str, GroupScan]:
    """Scan what `parts` lacks. A group whose results whole runs contradict is scanned again, the plain way."""
    fault = job.fault

    def work_on(chosen: list[Group], plain: bool) -> dict[str, GroupScan]:
        blocks = [
            block._replace(plain=plain)
            for group in chosen
            for block in _to_do(
                group.name, shapes[group.name], margin, stream(seed, "scan", groups.index(group)), execution, parts
            )
        ]
        _work_through(blocks, shapes, job, execution, parts)
        return {group.name: _gathered(fault, group, shapes[group.name], parts) for group in chosen}

    found = work_on(groups, plain=False)
    with execution.on_device(job) as on_device:
        wrong = [group for group in groups if not on_device(_is_confirmed, (group.name, found[group.name]))]
    for group in wrong:
        warn_of_whole_runs(group)
        parts.discard(group.name)
    return found | work_on(wrong, plain=True)


def _clean_score(job: ScanJob, task: None) -> float:
    return job.evaluator.clean_score


def _is_confirmed(job: ScanJob, task: tuple[str, GroupScan]) -> bool:
    group, found = job.evaluator.group(task[0]), task[1]
    return is_confirmed(job.evaluator, job.fault, group, found.faults, Effects(found.changed, found.gained))


def _check_stored(
    out: Path, run: dict[str, Any], stored: Scan | None, job: ScanJob, score_now: float, execution: Execution
) -> None:
    """Refuse a folder whose results are not those that the model gives now."""
    evaluator = job.evaluator
    samples, score = run["notes"]["samples"], run["notes"][clean_note(evaluator.scale)]
    if samples != len(evaluator) or abs(score - score_now) > 0.01 * evaluator.scale.drop:
        now = f"{score_now:.4g} on {len(evaluator):,}"
        raise other_work(out, f"the undamaged model (it scored {score:.4g} on {samples:,} rows, and now {now})")
    with execution.on_device(job) as on_device:
        for name, found in stored.groups.items() if stored else ():
            if not on_device(_is_confirmed, (name, found)):
                raise other_work(out, f'the effects of faults in "{name}", which come out otherwise now')


def one_fault(fault: FaultLike) -> Fault:
    if len((fault := as_fault(fault)).parts) > 1:
        raise InputError("a scan tries one fault at a time. Scan each of these on its own.")
    return fault


def _to_do(
    name: str,
    shape: tuple[int, ...],
    margin: float | None,
    rng: np.random.Generator,
    execution: Execution,
    parts: Parts,
) -> list[Block]:
    """This shard's faults of one group, less those that are finished."""
    (shard, shards), variants = execution.share, shape[-1]
    done = np.concatenate([np.empty(0, np.int64), *(part[1] for part in parts if part[0] == name)])
    if margin is None:
        sites = np.array_split(np.arange(prod(shape[:-1])), shards)[shard]
        return [Block(name, sites[~np.isin(sites, done[::variants] // variants)])]
    sampled = np.sort(rng.choice(prod(shape), faults_for_margin(prod(shape), margin), replace=False))
    faults = np.setdiff1d(np.array_split(sampled, shards)[shard], done)
    return [Block(name, faults[faults % variants == each] // variants, each) for each in range(variants)]


def _work_through(
    blocks: list[Block],
    shapes: dict[str, tuple[int, ...]],
    job: ScanJob,
    execution: Execution,
    parts: Parts,
) -> None:
    """Time the first faults of each group, say how long the rest will take, and run them in pieces of a second."""
    pace: dict[str, float] = {}
    pieces, expected = [], 0.0
    with execution.on_device(job) as on_device:
        for block in blocks:
            shape, size = shapes[block.group], 2
            variants, row = shape[-1] if block.variant is None else 1, prod(shape[1:-1])
            while len(block.sites) and block.group not in pace:
                size = size if size < row else size // row * row
                began = time.perf_counter()
                parts.add(on_device(_run_block, block._replace(sites=block.sites[:size])))
                took, count = time.perf_counter() - began, len(block.sites[:size])
                block = block._replace(sites=block.sites[size:])
                # The first call also compiles kernels and runs the undamaged network, so it tells nothing.
                if size > 2 and (took > _BLOCK_SECONDS / 10 or size * variants >= _LARGEST_BLOCK):
                    pace[block.group] = took / count
                size *= 8
            if len(block.sites):
                size = int(np.clip(_BLOCK_SECONDS / pace[block.group], 1, max(1, _LARGEST_BLOCK // variants)))
                size = size if size < row else size // row * row
                pieces += [block._replace(sites=block.sites[at : at + size]) for at in range(0, len(block.sites), size)]
                expected += pace[block.group] * len(block.sites)
    if expected > _LONG_SECONDS:
        wait = f"{expected / 3600:.1f} hours" if expected > 5400 else f"{expected / 60:.1f} minutes"
        log.warning(f"This scan will take about {wait}. --margin samples the faults instead; --only selects groups.")
    if pieces:
        network = job.model.network
        spread: Spread = "threads" if network.thread_safe else "inline"
        with execution.executor(job, spread, network.work * len(job.data)) as executor:
            for number, part in enumerate(executor.map(_run_block, pieces), 1):
                parts.add(part)
                advance("Scanning", number, len(pieces))


def _run_block(job: ScanJob, block: Block) -> Part:
    fault, evaluator = job.fault, job.evaluator
    group = evaluator.group(block.group)
    variants = fault.single(group, block.sites)
    chosen = np.arange(len(variants)) if block.variant is None else np.array([block.variant])
    effects = scan_edits(evaluator, group, [variants[each] for each in chosen], plain=block.plain)
    return (
        block.group,
        (block.sites[:, None] * len(variants) + chosen).ravel(),
        effects.changed.ravel(),
        effects.gained.ravel(),
    )


def single_edit(fault: Fault, group: Group, site: int, variant: int) -> Edit:
    return fault.single(group, np.array([site]))[variant]


def _critical(fault: Fault, group: Group, found: GroupScan, run: dict[str, Any]) -> pd.DataFrame:
    places, columns = found.worst(100, ranks_by_changed(run)), critical_columns(run)
    sites, variants = np.divmod(found.positions(places), found.shape[-1])
    rows = []
    for place, site, variant in zip(places, sites, variants, strict=True):
        edit, old = single_edit(fault, group, site, variant), group.flat[site]
        if group.kind.is_signal:
            old, new = np.nan, forced_outputs(edit, group, np.arange(1))[0, 0] if edit.operation in FORCING else np.nan
        else:
            new = damaged_at(group, edit)[0]
        if group.grid is None:
            position = ", ".join(map(str, np.unravel_index(site, group.shape)))
        else:
            position = f"{group.grid[1][site]} → {group.grid[0][site]}"
        rows.append((group.name, site, position, variant, old, new, found.changed[place], found.gained[place]))
    return pd.DataFrame(rows, columns=list(columns)).astype(columns | {"group": "str"})


def _gathered(fault: Fault, group: Group, shape: tuple[int, ...], parts: Parts) -> GroupScan:
    mine = sorted((part[1:] for part in parts if part[0] == group.name), key=lambda part: part[0][:1].sum())
    return GroupScan.of(shape, list(mine), fault.bit_positions(group))
