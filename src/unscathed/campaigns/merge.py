"""Reading result folders, and merging the shards of one campaign."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from unscathed.campaigns import tables
from unscathed.campaigns.folder import claimed, read_run, what_differs
from unscathed.campaigns.results import Results, listed
from unscathed.campaigns.scan_result import Scan, read_scan
from unscathed.campaigns.trials import Subject
from unscathed.support import files
from unscathed.support.errors import InputError, listing, reading
from unscathed.support.progress import log


def read_results(*folders: str | Path) -> Results | Scan:
    """What one result folder holds, or several of one campaign together. No trial counts twice."""
    if not folders:
        raise InputError("name at least one result folder.")
    paths = [Path(folder) for folder in folders]
    run = _common_run(paths)
    with reading(paths[0], "result folder"):
        if run["settings"]["command"] == "scan":
            return read_scan(paths, run)
        if run["settings"]["command"] == "speech study":
            raise InputError("a speech study writes its own report. Run it again, or name one of its sweeps' folders.")
        names = listed(run)

    def merged(name: str, columns: dict[str, str], key: list[str]) -> pd.DataFrame:
        sources = [files.existing(path / name) for path in paths]
        parts = [tables.parse(tables.whole_lines(source.read_bytes()), columns, source) for source in sources]
        table = pd.concat(parts, ignore_index=True).astype(columns).drop_duplicates(key)
        return table.iloc[tables.order(table, names)].reset_index(drop=True)

    networks = merged("networks.csv", tables.NETWORKS, list(Subject._fields))
    return Results(merged("trials.csv", tables.TRIALS, ["task"]), networks, run)


def _common_run(paths: list[Path]) -> dict[str, Any]:
    runs = [read_run(path) for path in paths]
    shards = [tuple(run["settings"].pop("shard", (0, 1))) for run in runs]
    for path, run in zip(paths[1:], runs[1:], strict=True):
        if differences := what_differs(runs[0]["settings"], run["settings"]):
            raise InputError(f"{paths[0]} and {path} do not belong together. They differ in {'; '.join(differences)}.")
    count = min(total for _, total in shards)
    if absent := sorted(set(range(count)) - {number for number, total in shards if total == count}):
        log.warning(f"These results lack shard {listing(absent)} of {count}.")
        runs[0]["notes"]["missing shards"] = absent
    runs[0]["settings"]["shard"] = [0, 1]
    return runs[0]


def write_results(results: Results | Scan, out: Path, sources: Sequence[Path]) -> None:
    """Make merged results a result folder of their own, which a campaign can go on in."""
    with claimed(out, results.run):
        if (out / "trials.csv").exists():
            results = read_results(out, *sources)
        if isinstance(results, Scan):
            results.write(out)
            return
        for model in (path for source in sources for path in source.glob("models/*.safetensors")):
            files.write(out / "models" / model.name, model.read_bytes())
        files.write(out / "trials.csv", tables.to_csv(results.trials))
        results.write_tables(out)
