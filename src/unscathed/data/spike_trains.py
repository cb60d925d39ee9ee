"""Regular spike trains, held as counts."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class SpikeTrains:
    """`counts[sample, input]` spikes on each input, `gap` steps apart from step 0."""

    counts: np.ndarray
    gap: int

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: np.ndarray | slice) -> "SpikeTrains":
        return SpikeTrains(self.counts[rows], self.gap)

    @property
    def steps(self) -> int:
        return max(0, int(self.counts.max()) - 1) * self.gap + 1

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """The spikes themselves, shape (samples, steps, inputs)."""
        spikes = np.zeros((len(self), self.steps, self.counts.shape[1]), dtype or np.float32)
        for number in range(int(self.counts.max())):
            spikes[:, number * self.gap] = self.counts > number
        return spikes
