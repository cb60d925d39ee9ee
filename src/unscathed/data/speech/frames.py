"""Speech frames whose context is gathered on demand, since stacking it takes eleven times the memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

CONTEXT = 11


@dataclass(frozen=True, eq=False)
class Frames:
    """Looks like an array (frames, 11 × features). At an utterance's ends the edge frame repeats.

    Attributes
    ----------
    features
        Shape (all frames, features).
    bounds
        The first and last frame of each frame's utterance, shape (all frames, 2).
    rows
        The frames that this view holds.
    """

    features: np.ndarray
    bounds: np.ndarray
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), CONTEXT * self.features.shape[1]

    @property
    def nbytes(self) -> int:
        """The size that it has once gathered."""
        return self.shape[0] * self.shape[1] * self.features.itemsize

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> "Frames":
        return replace(self, rows=self.rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        bounds = self.bounds[self.rows]
        around = self.rows[:, None] + np.arange(CONTEXT) - CONTEXT // 2
        return np.asarray(self.features[around.clip(bounds[:, :1], bounds[:, 1:])].reshape(self.shape), dtype)
