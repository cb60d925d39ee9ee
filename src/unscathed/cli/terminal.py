"""What the command prints: results on standard output; notes and progress on standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unscathed.support.progress import log, watching

_SECONDS_BETWEEN_LINES = 20


def printable(text: object) -> str:
    """Text without the control characters that would steer a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in str(text))


def say(message: object) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(table: Any) -> None:
    """Print a DataFrame of text."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name, cells in table.items():
        numeric = all(cell[:1] in "0123456789+->–" for cell in map(str, cells))
        shown.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold")
    for row in table.to_numpy():
        shown.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(shown)


def show_json(**content: Any) -> None:
    def plain(value: Any) -> Any:
        if hasattr(value, "to_json"):
            return json.loads(value.to_json(orient="records", double_precision=15))
        return value.tolist() if hasattr(value, "tolist") else str(value)

    print(json.dumps(content, default=plain, indent=1))


class _Notes(logging.Handler):
    """Says each note once, however many networks or steps give it."""

    def __init__(self) -> None:
        super().__init__()
        self.said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.said:
            self.said.append(message)
            say(message)


class _Progress:
    """A bar with the time left or, where standard error is a log file, a line now and then."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._title, self._began, self._first, self._said = "", 0.0, 0, time.monotonic()

    def __call__(self, title: str, done: int, total: int) -> None:
        now = time.monotonic()
        if title != self._title:
            self.close()
            self._title, self._began, self._first = title, now, done
        if done >= total:
            self.close()
        elif sys.stderr.isatty():
            self._bar = self._bar or self._start()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif now - self._said > _SECONDS_BETWEEN_LINES and done > self._first:
            left = (now - self._began) * (total - done) / (done - self._first)
            say(f"{title}: {done:,} of {total:,}, about {left // 60:.0f} min {left % 60:.0f} s left")
            self._said = now

    def _start(self) -> Any:
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            "left",
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=600,
        )
        bar.add_task(self._title, completed=self._first)
        bar.start()
        return bar

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._title = None, ""


@contextmanager
def talking() -> Iterator[None]:
    """Show the library's notes and progress."""
    notes, progress, level = _Notes(), _Progress(), log.level
    log.addHandler(notes)
    log.setLevel(logging.INFO)
    try:
        with watching(progress):
            yield
    finally:
        progress.close()
        log.removeHandler(notes)
        log.setLevel(level)
