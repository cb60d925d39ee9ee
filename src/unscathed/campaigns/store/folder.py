"""A result folder: its lock, and the settings that it belongs to."""

import json
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from unscathed import __version__
from unscathed.campaigns.identity import what_computes_otherwise
from unscathed.campaigns.scan import parts as scan_parts
from unscathed.campaigns.store import written
from unscathed.formats.records import check_version
from unscathed.support import files
from unscathed.support.devices import kind_of_device
from unscathed.support.errors import InputError, listing, reading
from unscathed.support.overwriting import check_forced, check_replaceable

VERSION = 1
_SECONDS_OF_NO_LOSS = 30
# Files that a campaign reads back and changes in place. The others are derived, and `written` lists them.
_LOGS = ("trials.csv", "networks.csv")
_SCAN_FILES = ("scan.npz", "critical.csv", "worst_case.csv")
SHARD_NOTES = ("missing shards", "shards")
_FOLDERS = ("models", "figures", "checkpoints")
_PACKAGES = ("numpy", "scipy", "numba", "scikit-learn", "torch", "pandas")


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a result folder: it has no run.json.")
    with reading(path, "run.json"):
        run = json.loads(path.read_bytes())
        check_version(run["version"], VERSION, "result folder")
        settings = {"command": run["settings"]["command"], **run["settings"]}
        settings.setdefault("shard", [0, 1])
        return {**run, "settings": settings, "notes": dict(run["notes"])}


def write_run(folder: Path, run: dict[str, Any]) -> None:
    files.write_if_changed(folder / "run.json", json.dumps(run, indent=1) + "\n")


def new_run(settings: dict[str, Any], notes: dict[str, Any], sketches: dict[str, Any] | None = None) -> dict[str, Any]:
    """What run.json holds. To resume or merge, all must agree but the `notes`, and of those the device."""
    run = {"version": VERSION, "settings": settings, "notes": notes, "sketches": sketches or {}}
    return json.loads(json.dumps(run, default=str))


def pool_models(runs: list[dict[str, Any]]) -> None:
    """A shard records None for the models of other shards. Fill those in from the other `runs`, in place."""
    held = {name: each for run in runs for name, each in run["settings"]["methods"].items() if each is not None}
    sketches = {name: each for run in runs for name, each in run.get("sketches", {}).items()}
    for run in runs:
        methods = run["settings"]["methods"]
        for name in [name for name, each in methods.items() if each is None and name in held]:
            methods[name] = held[name]
            run.setdefault("sketches", {}).update({name: sketches[name]} if name in sketches else {})


def what_differs(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Words for each way in which two runs are not the same work."""
    names = old["settings"] | new["settings"]
    one, two = ({name: run["settings"].get(name) for name in names} for run in (old, new))
    if one["command"] != two["command"]:
        return _differences(one["command"], two["command"], "command")
    # Devices round differently, so their trials do not belong in one curve. Which GPU it is does not matter.
    devices = (kind_of_device(run["notes"].get("device", "cpu")) for run in (old, new))
    found = _differences(one, two) + _differences(next(devices), next(devices), "device")
    return found or what_computes_otherwise(old.get("sketches", {}), new.get("sketches", {}))


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.keys() == new.keys():
            return [each for key in old for each in _differences(old[key], new[key], f"{name} {key}".strip())]
        old, new = list(old), list(new)
    return [] if old == new else [f"{name} ({json.dumps(old)} against {json.dumps(new)})"]


def other_work(folder: str | Path | None, *differences: str) -> InputError:
    """The error for a folder that holds the results of something else than what is asked for."""
    return InputError(f"{folder} holds results of other settings: {'; '.join(differences)}. Choose another --out.")


def unfinished(run: dict[str, Any], missing: int, planned: int, what: str) -> str:
    """The sentence for results that lack `missing` of their `planned` trials or faults."""
    words = f"These results are unfinished: {missing:,} of {planned:,} {what} are missing."
    shard, shards = run["settings"].get("shard", (0, 1))
    if shards > 1:
        name = shard_names([shard], shards)
        return f"{words} They are those of shard {name} of {shards} alone; the command report merges shards."
    if absent := run["notes"].get("missing shards"):
        count = run["notes"].get("shards", 0)
        return f"{words} They lack shard {shard_names(absent, count)} of {count or 'several'}."
    return f"{words} Run the command again to finish them."


def shard_names(numbers: list[int], shards: int) -> str:
    """Shards are stored from 0 and named from 1, and `--shard N/N` is the same as `--shard 0/N`."""
    return listing(sorted(number or shards for number in numbers))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the results.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise InputError(
            f"another process is writing to {folder}. Wait for it, or give this one its own --out."
        ) from None
    with lock:
        yield


@contextmanager
def claimed(out: str | Path | None, run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Lock a folder for `run`, and refuse one that holds other work. Yields `run` with the notes saved there."""
    if out is None:
        yield run
        return
    folder, began = Path(out), time.monotonic()
    names = ("summary.csv", *(_SCAN_FILES if run["settings"]["command"] == "scan" else _LOGS))
    with locked(folder):
        if fresh := not holds_a_run(folder):
            _begin(folder, run, names)
        else:
            pool_models([old := read_run(folder), run])
            if differences := what_differs(old, run):
                raise other_work(folder, *differences)
            run = {**run, **old, "notes": run["notes"] | old["notes"]}
            # Whoever claims a folder does what it lacks, or says anew which shards are missing.
            run["notes"] = {name: note for name, note in run["notes"].items() if name not in SHARD_NOTES}
            written.check(folder, *(name for name in names if name not in _LOGS))
            places = (folder, *(folder / name for name in _FOLDERS))
            files.remove((scrap for place in places for scrap in files.scraps(place)), within=folder)
        try:
            yield run
        except InputError:
            # Settings that fail at once must not keep the corrected ones out. Longer work is never thrown away.
            if fresh and time.monotonic() - began < _SECONDS_OF_NO_LOSS:
                written.remove_all(folder)
                table_logs = (folder / name for name in names if name in _LOGS)
                files.remove([*table_logs, *scan_parts.saved_in(folder), folder / "run.json"], within=folder)
            raise


def holds_a_run(folder: Path) -> bool:
    """Whether the folder has a run.json of ours, even a damaged one. Other programs write files of that name too."""
    path = folder / "run.json"
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(200)
    return (folder / written.LIST).exists() or (b'"version"' in start and b'"settings"' in start)


def _begin(folder: Path, run: dict[str, Any], names: tuple[str, ...]) -> None:
    """Make a folder that holds no run this run's, if nothing there is in the way."""
    taken = [folder / name for name in ("run.json", *names)]
    for path in (*taken, folder / "report.html"):
        check_replaceable(path, ours=False)
    for path in (folder / name for name in _FOLDERS if (folder / name).exists()):
        check_forced(path)
    files.remove([*taken, *scan_parts.saved_in(folder)], within=folder)
    written.start(folder)
    versions = {name: metadata.version(name) for name in _PACKAGES}
    run["versions"] = {"unscathed": __version__, "python": platform.python_version(), **versions}
    write_run(folder, run)


def page_is_current(folder: Path) -> bool:
    """Whether the folder's report is ours, and newer than all that it is made from."""
    sources = (path for pattern in ("*.csv", "*.npz", "run.json") for path in folder.glob(pattern))
    return written.is_ours(folder, "report.html") and all(
        path.stat().st_mtime_ns < (folder / "report.html").stat().st_mtime_ns for path in sources
    )
