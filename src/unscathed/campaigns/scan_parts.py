"""The finished parts of a scan, which are also its checkpoints."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from unscathed.support import files

# A group's name, the flat positions of some of its faults, and their `changed` and `gained`.
Part = tuple[str, np.ndarray, np.ndarray, np.ndarray]


class Parts(list[Part]):
    """Finished blocks, which are also written to `folder` every few seconds."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.saved_at = folder, time.monotonic()
        for path in sorted(folder.glob("*.npz")) if folder else ():
            with np.load(path, allow_pickle=False) as arrays:
                columns = iter(arrays.values())
                self += [(name.item(), *rest) for name, *rest in zip(*[columns] * 4, strict=True)]
        self.saved = len(self)

    def add(self, part: Part) -> None:
        self.append(part)
        if time.monotonic() - self.saved_at > 2:
            self.save()

    def save(self) -> None:
        if self.folder and self.saved < len(self):
            with files.atomic(self.folder / f"{uuid.uuid4().hex}.npz") as scratch, scratch.open("wb") as file:
                np.savez(file, *(column for part in self[self.saved :] for column in part))
        self.saved, self.saved_at = len(self), time.monotonic()


@contextmanager
def kept(folder: Path | None) -> Iterator[Parts]:
    parts = Parts(folder)
    try:
        yield parts
    except KeyboardInterrupt:
        parts.save()
        raise
