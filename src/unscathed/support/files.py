"""Reading and writing files safely."""

import os
import re
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from unscathed.support import limits
from unscathed.support.errors import InputError

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_SCRAP = re.compile(r"\..+\.[0-9a-f]{8}\.part")
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def existing(path: str | Path, limit: int = limits.ARRAY_BYTES) -> Path:
    """The path of a file that is there, and no larger than `limit` bytes."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} is {'a folder, not a file' if path.is_dir() else 'not there'}. Check the path.")
    limits.check_limit(f"the size of {path} in bytes", path.stat().st_size, limit)
    return path


def is_safetensors(path: Path) -> bool:
    """Such a file opens with its header's length in eight bytes, of which the last four are zero."""
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def check_unpacked_size(path: Path, limit: int) -> None:
    with zipfile.ZipFile(path) as archive:
        limits.check_limit("its unpacked size in bytes", sum(m.file_size for m in archive.infolist()), limit)


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block ends well."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write(path: str | Path, content: str | bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_bytes() != text.encode():
        write(path, text)


def scraps(folder: Path) -> list[Path]:
    """The scratch files that `atomic` left in a folder when its process was killed."""
    return [path for path in folder.glob(".*.part") if _SCRAP.fullmatch(path.name)]


def remove(paths: Iterable[Path], *, within: Path) -> None:
    """Delete files, and the folders below `within` that this leaves empty."""
    for path in paths:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in path.parents[: len(path.relative_to(within).parts) - 1]:
                folder.rmdir()


def slug(name: object) -> str:
    """A name made safe as part of a file's name."""
    return re.sub(r"[^\w.+-]+", "_", str(name)).strip(".")[:80]


def as_cell(text: str) -> str:
    """Text for a CSV cell, with an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def from_cell(cell: str) -> str:
    """The inverse of `as_cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
