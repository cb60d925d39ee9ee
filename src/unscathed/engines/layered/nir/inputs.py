"""A NIR graph's input, one step at a time."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch

from unscathed.data.spike_trains import SpikeTrains
from unscathed.support import limits
from unscathed.support.errors import InputError

# Below this share of inputs other than 0, adding up rows of weights beats a matrix product.
_SPARSE = 0.15


@dataclass(eq=False)
class StepInput:
    """One step's `values[sample, input]`, in the form that the node which reads them asks for."""

    values: np.ndarray
    device: str
    is_sparse: bool = False
    binary: bool = False

    def dense(self) -> torch.Tensor:
        return torch.from_numpy(np.array(self.values, np.float32, order="C")).to(self.device)

    @cached_property
    def bags(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The inputs that are not 0, where each sample's begin, and their values unless all are 1."""
        samples, inputs = np.divmod(np.flatnonzero(self.values != 0), self.values.shape[1])
        starts = samples.searchsorted(np.arange(len(self.values)))
        amounts = None if self.binary else self._tensor(self.values[samples, inputs], np.float32)
        return self._tensor(inputs, np.int32), self._tensor(starts, np.int32), amounts

    def _tensor(self, array: np.ndarray, kind: type) -> torch.Tensor:
        return torch.from_numpy(array.astype(kind)).to(self.device)


@dataclass(eq=False)
class Sequences:
    """`values[sample, step, input]`, then zeros up to `steps`; or, if `held`, one step's values throughout.

    `spiking` tells that the values are counts of spikes, and `memo` keeps what a network learns of them.
    """

    values: np.ndarray
    steps: int
    held: bool
    device: str
    memo: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.active, self.spiking, self.binary = 0, not self.held, True
        for part in np.array_split(self.values, 1 + min(len(self) - 1, self.values.size // 2**20)):
            found = part[part != 0].astype(np.float64)
            if not np.all(np.abs(found) <= np.finfo(np.float32).max):
                raise InputError("the inputs must be finite.")
            self.active += len(found)
            self.binary &= bool(np.all(found == 1))
            self.spiking &= self.binary or bool(np.all((found > 0) & (found == np.floor(found))))

    def __len__(self) -> int:
        return len(self.values)

    def at_step(self, rows: range, step: int, columns: range) -> StepInput:
        step = 0 if self.held else min(step, self.values.shape[1])
        if (key := (rows, step, columns)) not in self.memo:
            if step < self.values.shape[1]:
                values = self.values[rows.start : rows.stop, step, columns.start : columns.stop]
            else:
                values = np.broadcast_to(np.float32(0), (len(rows), len(columns)))
            self.memo[key] = StepInput(values, self.device, self.active < _SPARSE * self.values.size, self.binary)
        return self.memo[key]


def as_sequences(inputs: Any, shape: tuple[int, ...], steps: int | None, timed: bool, device: str) -> Sequences:
    """From an encoder's trains, `[sample, step, *input]`, or `[sample, *input]` held for `steps`."""
    if isinstance(inputs, SpikeTrains):
        limits.check_limit("the input spikes' size", inputs.counts.size * inputs.steps, limits.ARRAY_BYTES)
        inputs = np.asarray(inputs, np.uint8)
    values = np.asarray(inputs)
    if values.dtype.kind not in "biuf" or values.ndim < 2 or not values.size:
        raise InputError(f"a NIR graph takes an array of numbers, not {values.dtype} of shape {values.shape}.")
    width = prod(shape)
    if values.ndim > 2 and prod(values.shape[2:]) == width and not (steps and values.shape[1:] == shape):
        values = values.reshape(len(values), -1, width)[:, :steps]
        limits.check_limit("the number of steps", values.shape[1], limits.STEPS)
        return Sequences(values, steps or values.shape[1], False, device)
    if prod(values.shape[1:]) != width:
        raise InputError(
            f"this graph takes {width} inputs at each step, as (samples, steps, inputs), but the data has "
            f"shape {values.shape}."
        )
    if timed and steps is None:
        raise InputError(
            f"the data has shape {values.shape}, with no axis of steps. Give it one after the samples', "
            "or say for how long each row is held, such as --set steps=100."
        )
    return Sequences(values.reshape(len(values), 1, width), steps or 1, True, device)
