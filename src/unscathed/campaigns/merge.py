"""Reading result folders, and merging the shards of one campaign."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from unscathed.campaigns import plan
from unscathed.campaigns.results import Results, listed
from unscathed.campaigns.scan.result import Scan, read_scan
from unscathed.campaigns.store import tables, written
from unscathed.campaigns.store.folder import (
    SHARD_NOTES,
    claimed,
    holds_a_run,
    pool_models,
    read_run,
    what_differs,
    write_run,
)
from unscathed.campaigns.trials import Subject
from unscathed.support import files
from unscathed.support.errors import InputError, reading
from unscathed.support.progress import log


def read_results(*folders: str | Path) -> Results | Scan:
    """What one result folder holds, or several of one campaign together. No trial counts twice."""
    if not folders:
        raise InputError("name at least one result folder.")
    results = merged([Path(folder) for folder in folders])
    if not results.missing:
        for name in SHARD_NOTES:
            results.run["notes"].pop(name, None)
    for warning in results.warnings:
        log.warning(warning)
    return results


def merged(paths: list[Path]) -> Results | Scan:
    """Like `read_results`, but it logs no warning that the results are unfinished."""
    run = common_run(paths)
    with reading(paths[0], "result folder"):
        if run["settings"]["command"] == "scan":
            return read_scan(paths, run)
        if run["settings"]["command"] == "speech study":
            raise InputError("a speech study holds several sweeps. Name the folder of one, such as synapse-dead.")
        names = listed(run)

    def joined(name: str, columns: dict[str, str], key: list[str]) -> pd.DataFrame:
        # A shard that was stopped early has no tables yet.
        contents = {path / name: (path / name).read_bytes() if (path / name).exists() else b"" for path in paths}
        parts = [tables.read(content, columns, names, source) for source, content in contents.items()]
        table = pd.concat(parts, ignore_index=True).astype(columns).drop_duplicates(key)
        return table.iloc[tables.order(table, names)].reset_index(drop=True)

    who = list(Subject._fields)
    networks = joined("networks.csv", tables.network_columns(run), who)
    trials = joined("trials.csv", tables.trial_columns(run), ["task"])
    if len(trials[who].drop_duplicates().merge(networks[who])) < len(trials[who].drop_duplicates()):
        raise InputError(
            f"networks.csv in {paths[0]} lacks a network that has trials. Run the command again to mend it."
        )
    return Results(trials, networks, run)


def common_run(paths: list[Path]) -> dict[str, Any]:
    """The run that these folders together hold. Folders of unlike work are refused."""
    runs = [read_run(path) for path in paths]
    pool_models(runs)
    shards = [tuple(run["settings"].pop("shard")) for run in runs]
    for path, run in zip(paths[1:], runs[1:], strict=True):
        if differences := what_differs(runs[0], run):
            raise InputError(f"{paths[0]} and {path} do not belong together. They differ in {'; '.join(differences)}.")
    notes, others = runs[0]["notes"], [run["notes"] for run in runs]
    for name in ("trials", "networks"):
        if counts := [each[name] for each in others if name in each]:
            notes[name] = max(counts)
    if any(plan.ADDED in each for each in others):
        added = dict.fromkeys(tuple(rate) for each in others for rate in each.get(plan.ADDED, ()))
        notes[plan.ADDED] = [list(rate) for rate in added]
    count = max(total for _, total in shards)
    if min(total for _, total in shards) == count > 1:
        notes |= {"missing shards": sorted(set(range(count)) - {number for number, _ in shards}), "shards": count}
    elif len(runs) > 1:
        notes.pop("missing shards", None)
    runs[0]["settings"]["shard"] = [0, 1]
    return runs[0]


def copy_models(sources: Sequence[Path], out: Path) -> None:
    for source in sources:
        for name in (f"models/{path.name}" for path in source.glob("models/*")):
            if written.is_ours(source, name):
                written.write(out, name, (source / name).read_bytes())


def merge_into(out: Path, sources: Sequence[Path]) -> Results | Scan:
    """Merge result folders into `out`, together with what it holds already. A campaign can go on there."""
    begun = holds_a_run(out) and any((out / name).exists() for name in ("trials.csv", "scan.npz"))
    results = read_results(*([out] if begun else []), *sources)
    with claimed(out, results.run):
        write_run(out, results.run)
        if isinstance(results, Scan):
            results.write(out)
            return results
        copy_models(sources, out)
        files.write(out / "trials.csv", tables.to_csv(results.trials))
        results.write_tables(out)
    return results
