"""A result folder: its lock, and the settings that it belongs to."""

import json
import platform
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from unscathed import __version__
from unscathed.formats.records import check_version
from unscathed.support import files
from unscathed.support.errors import InputError, reading

VERSION = 1
_SECONDS_OF_NO_LOSS = 30
_OURS = (
    "trials.csv",
    "networks.csv",
    "summary.csv",
    "scan.npz",
    "report.html",
    "models",
    "figures",
    "checkpoints",
)
_PACKAGES = ("numpy", "scipy", "numba", "scikit-learn", "torch", "pandas")


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a result folder: it has no run.json.")
    with reading(path, "run.json"):
        run = json.loads(path.read_bytes())
        check_version(run["version"], VERSION, "result folder")
        return {**run, "settings": dict(run["settings"]), "notes": dict(run["notes"])}


def write_run(folder: Path, run: dict[str, Any]) -> None:
    write_if_changed(folder / "run.json", json.dumps(run, indent=1) + "\n")


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_bytes() != text.encode():
        files.write(path, text)


def new_run(settings: dict[str, Any], notes: dict[str, Any]) -> dict[str, Any]:
    """`settings` fix the results, and must be the same to resume or merge. `notes` only describe the run."""
    return json.loads(json.dumps({"version": VERSION, "settings": settings, "notes": notes}, default=str))


def what_differs(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return [each for key in old for each in what_differs(old[key], new[key], f"{name} {key}".strip())]
    if isinstance(old, dict) and isinstance(new, dict):
        if not name:
            return what_differs(old.get("command"), new.get("command"), "command")
        old, new = list(old), list(new)
    return [] if old == new else [f"{name} ({json.dumps(old)} against {json.dumps(new)})"]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the results.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another process is writing to {folder}. Wait for it, or give this one its own --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claimed(out: str | Path | None, run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Hold a folder for one run, and yield the run as the folder knows it: an earlier one's notes stand."""
    if out is None:
        yield run
        return
    folder = Path(out)
    with locked(folder):
        fresh, began = not (folder / "run.json").exists(), time.monotonic()
        if fresh:
            if taken := [name for name in _OURS if (folder / name).exists()]:
                raise InputError(f"{folder} holds a {taken[0]} that is not this run's. Choose another --out.")
            versions = {name: metadata.version(name) for name in _PACKAGES}
            run["versions"] = {"unscathed": __version__, "python": platform.python_version(), **versions}
            write_run(folder, run)
        else:
            old = read_run(folder)
            if differences := what_differs(old["settings"], run["settings"]):
                raise InputError(
                    f"{folder} holds results of other settings: {'; '.join(differences)}. Choose another --out."
                )
            run = {**old, "notes": run["notes"] | old["notes"]}
            for scrap in folder.rglob(".*.part"):
                scrap.unlink(missing_ok=True)
        try:
            yield run
        except InputError:
            # Settings that fail at once must not keep the corrected ones out. Longer work is never thrown away.
            if fresh and time.monotonic() - began < _SECONDS_OF_NO_LOSS:
                for name in (*_OURS, "run.json"):
                    shutil.rmtree(folder / name, ignore_errors=True)
                    (folder / name).unlink(missing_ok=True)
            raise


def page_is_current(folder: Path) -> bool:
    """Whether the folder's report is newer than all that it is made from."""
    page = folder / "report.html"
    sources = (path for pattern in ("*.csv", "*.npz", "run.json") for path in folder.glob(pattern))
    return page.exists() and all(path.stat().st_mtime_ns < page.stat().st_mtime_ns for path in sources)
