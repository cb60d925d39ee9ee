"""What a command may replace: never one of its inputs, and someone else's file only when it is forced to."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from unscathed.support.errors import InputError

_inputs: ContextVar[tuple[Path, ...]] = ContextVar("inputs", default=())
_force: ContextVar[bool] = ContextVar("force", default=False)


@contextmanager
def overwriting(*, force: bool, inputs: Iterable[Path]) -> Iterator[None]:
    """Set the rules for all that is written within this block. `inputs` are files or folders."""
    tokens = _force.set(force), _inputs.set(tuple(path.resolve() for path in inputs if path.exists()))
    try:
        yield
    finally:
        _force.reset(tokens[0])
        _inputs.reset(tokens[1])


def check_replaceable(path: Path, *, ours: bool) -> None:
    """Refuse to replace what is at `path`, if anything is. `ours` says that unscathed wrote it."""
    real = path.resolve()
    if not os.path.lexists(path) and not real.exists():
        return
    if real.is_dir():
        raise InputError(f"{path} is a folder, where a file is to be written. Move it, or write elsewhere.")
    if real.exists() and any(real.samefile(each) or (not ours and each in real.parents) for each in _inputs.get()):
        raise InputError(f"{path} is an input of this command, and would be overwritten. Choose another --out.")
    if not ours:
        check_forced(path)


def check_forced(path: Path) -> None:
    """Refuse to go on over `path`, which is someone else's, unless the command was given --force."""
    if not _force.get():
        raise InputError(
            f"{path} is in the way: it is not this work's, as unscathed wrote it. "
            "Move it, or write elsewhere. On the command line, --force writes over it."
        )
