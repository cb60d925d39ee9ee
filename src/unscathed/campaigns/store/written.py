"""Which files of a folder unscathed wrote. A list there holds a hash of each, so that no other is replaced."""

import hashlib
from pathlib import Path

from unscathed.support import files
from unscathed.support.overwriting import check_replaceable

LIST = "unscathed.sums"
_FOOTER = b"<footer>Made by unscathed "


def write(folder: Path, name: str, content: str | bytes) -> None:
    """Write the file `name`, a path within `folder`, unless it holds this content already."""
    path, content = folder / name, content.encode() if isinstance(content, str) else content
    same = path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    if same and is_ours(folder, name):
        return
    if not same:
        check(folder, name)
    if not (folder / LIST).exists():
        files.write(folder / LIST, "".join(f"{entry}\n" for entry in _entries(folder)))
    # Listed first, so that an interruption leaves no file of ours unlisted.
    with (folder / LIST).open("a", encoding="utf-8") as file:
        file.write(f"{_entry(name, content)}\n")
    files.write(path, content)


def check(folder: Path, *names: str) -> None:
    """Refuse to go on if one of these files is there, and may not be replaced."""
    for name in names:
        check_replaceable(folder / name, ours=is_ours(folder, name))


def is_ours(folder: Path, name: str) -> bool:
    """Whether the file is there, just as unscathed wrote it."""
    return (folder / name).is_file() and _entry(name, (folder / name).read_bytes()) in _entries(folder)


def start(folder: Path) -> None:
    """Begin the list of a folder in which nothing is ours yet."""
    files.write(folder / LIST, "")


def remove_all(folder: Path) -> None:
    """Delete the files that are ours, and their list."""
    names = {entry.partition(" ")[2] for entry in _entries(folder)}
    files.remove([folder / name for name in names if is_ours(folder, name)] + [folder / LIST], within=folder)


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:16]} {name}"


def _entries(folder: Path) -> list[str]:
    if (folder / LIST).exists():
        return (folder / LIST).read_text("utf-8", "replace").splitlines()
    # Version 0.1.0 kept no list. Its files are known by their places, and a figure by being that of the page.
    page = (folder / "report.html").read_bytes() if (folder / "report.html").is_file() else b""
    patterns = ["*.csv", "scan.npz", "models/*"] if (folder / "run.json").exists() else []
    patterns += ["report.html", "figures/*"] if _FOOTER in page else []
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    contents = ((path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths)
    return [_entry(name, content) for name, content in contents if not _is_edited_figure(name, content, page)]


def _is_edited_figure(name: str, content: bytes, page: bytes) -> bool:
    if name.endswith(".svg"):
        return content[max(0, content.find(b"<svg")) :] not in page
    return name.endswith(".pdf") and b"Matplotlib pdf backend" not in content
