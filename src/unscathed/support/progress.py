"""The library's logger, and progress reports from long work to a watcher such as a progress bar."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("unscathed")

Watcher = Callable[[str, int, int], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    """Call `watcher(title, done, total)` as the work in this block advances."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def advance(title: str, done: int, total: int) -> None:
    if watcher := _watcher.get():
        watcher(title, done, total)
