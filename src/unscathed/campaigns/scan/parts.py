"""The finished parts of a scan, which are also its checkpoints."""

import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from unscathed.support import files
from unscathed.support.errors import reading

# A group's name, the flat positions of some of its faults, and their `changed` and `gained`.
Part = tuple[str, np.ndarray, np.ndarray, np.ndarray]


def saved_in(out: Path) -> list[Path]:
    """The checkpoints of a scan in the result folder `out`. Other files beside them are someone else's."""
    return sorted(path for path in out.glob("checkpoints/*.npz") if re.fullmatch("[0-9a-f]{32}", path.stem))


class Parts(list[Part]):
    """Finished blocks, which are also written to the result folder `out` every few seconds."""

    def __init__(self, out: Path | None) -> None:
        self.out, self.saved_at = out, time.monotonic()
        for path in saved_in(out) if out else ():
            with reading(path, "checkpoint"), np.load(path, allow_pickle=False) as arrays:
                columns = iter(arrays.values())
                self += [(name.item(), *rest) for name, *rest in zip(*[columns] * 4, strict=True)]
        self.saved = len(self)

    def add(self, part: Part) -> None:
        self.append(part)
        if time.monotonic() - self.saved_at > 2:
            self.save()

    def save(self) -> None:
        if self.out and self.saved < len(self):
            path = self.out / "checkpoints" / f"{uuid.uuid4().hex}.npz"
            with files.atomic(path) as scratch, scratch.open("wb") as file:
                np.savez(file, *(column for part in self[self.saved :] for column in part))
        self.saved, self.saved_at = len(self), time.monotonic()

    def discard(self, group: str) -> None:
        """Forget the blocks of one group."""
        self[:] = [part for part in self if part[0] != group]
        self.remove_checkpoints()
        self.save()

    def remove_checkpoints(self) -> None:
        if self.out:
            files.remove(saved_in(self.out), within=self.out)
        self.saved = 0


@contextmanager
def kept(out: Path | None) -> Iterator[Parts]:
    parts = Parts(out)
    try:
        yield parts
    except KeyboardInterrupt:
        parts.save()
        raise
