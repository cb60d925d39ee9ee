"""Checkpoints, so that interrupted training goes on where it stopped and ends the same."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from unscathed.support import files
from unscathed.support.identity import stream
from unscathed.support.progress import advance

_DONE = "rounds done"


@dataclass(frozen=True)
class Checkpointer:
    """The random streams of one training and, given a `folder`, its checkpoints.

    A round is an epoch or a generation. Each has a stream of its own, so training that resumes draws the same numbers.
    The state is saved after a round, at most once in so many `seconds`.
    """

    seed: int
    folder: Path | None = None
    seconds: float = 15.0

    def rng(self, *identity: object) -> np.random.Generator:
        """A random generator that depends only on the seed and on `identity`, such as a name for its purpose."""
        return stream(self.seed, *identity)

    def rounds(self, stage: str, count: int, state: Mapping[str, Any]) -> Iterator[tuple[int, np.random.Generator]]:
        """Yield the number and the random stream of each epoch or generation that is still to do.

        `state` holds every array and tensor that a round changes, in place. It is restored first where
        there is a checkpoint. Each stage of one training needs its own name.
        """
        path = self.folder / f"{files.slug(stage)}.safetensors" if self.folder else None
        done, saved_at, began = 0, time.monotonic(), time.monotonic()
        if path and path.exists():
            saved = safetensors.numpy.load_file(path)
            done = int(saved.pop(_DONE)[0])
            for name, values in saved.items():
                _restore(state[name], values)
        for number in range(done, count):
            yield number, self.rng(stage, number)
            advance(stage, number + 1, count)
            since = began if number + 1 == count else saved_at
            if path and time.monotonic() - since >= self.seconds:
                arrays = {name: _as_array(values) for name, values in state.items()}
                files.write(path, safetensors.numpy.save({**arrays, _DONE: np.array([number + 1])}))
                saved_at = time.monotonic()


def checkpoint_files(folder: Path) -> list[Path]:
    """The checkpoints anywhere under `folder`, with any half-written ones. Other files there are left out."""
    saved = [path for path in folder.rglob("*.safetensors") if _is_checkpoint(path)]
    return saved + [scrap for each in (folder, *folder.glob("*/")) for scrap in files.scraps(each)]


def _is_checkpoint(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return _DONE in file.keys()  # noqa: SIM118
    except (SafetensorError, OSError):
        return False


def _as_array(values: Any) -> np.ndarray:
    return np.array(values if isinstance(values, np.ndarray) else values.detach().cpu().numpy(), order="C")


def _restore(target: Any, values: np.ndarray) -> None:
    if isinstance(target, np.ndarray):
        target[...] = values
    else:
        target.detach().copy_(target.new_tensor(values))
