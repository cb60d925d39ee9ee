"""One layer of an integer network: its sites, and what it computes from signals of shape (neurons, samples)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from unscathed.engines.integer.levels import activate
from unscathed.engines.integer.products import product
from unscathed.faults.damage import Edit
from unscathed.faults.sampling import as_indices
from unscathed.faults.signals import FORCING, edited_outputs
from unscathed.faults.sites import Group


class Layer(NamedTuple):
    """One layer's groups, and the table that its neurons read. The output layer has no table.

    Signals travel as int8, so 128 is taken off levels of eight bits. `offset` is what this layer takes off its
    outputs, and `input_offset` what the layer before it took off.
    """

    weight: Group
    bias: Group
    neurons: Group
    thresholds: np.ndarray | None
    input_offset: int
    offset: int

    def tensors(self, weights: np.ndarray, bias: np.ndarray, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """These stored values on the device, with the bias making up for the inputs' offset."""
        matrix, sums = torch.from_numpy(weights).view(self.weight.shape).to(device), torch.from_numpy(bias).to(device)
        if self.input_offset:
            return matrix, sums + self.input_offset * matrix.sum(dim=1, dtype=torch.int32).long()
        return matrix, sums.long()

    def sums(self, weights: torch.Tensor, signals: torch.Tensor) -> torch.Tensor:
        """The accumulators before the bias is added."""
        return product(weights, signals, 2 ** (self.weight.storage.bits - 1))

    def outputs(self, sums: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return sums + bias[:, None] if self.thresholds is None else activate(sums, bias, self.thresholds, self.offset)

    def damage(self, signals: torch.Tensor, edits: Sequence[Edit], samples: np.ndarray) -> None:
        """Apply edits of the neurons to their `outputs`, in place. `samples` are the columns' places in the data."""
        for edit in edits:
            index = torch.tensor(as_indices(edit.index), dtype=torch.int64, device=signals.device)
            old = np.empty((0, 0)) if edit.operation in FORCING else signals[index].cpu().numpy().T + float(self.offset)
            new = self.nearest(edited_outputs(old, edit, self.neurons, samples)) - self.offset
            signals[index] = torch.from_numpy(new).to(signals).T

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The nearest integers that these neurons can output."""
        low, high = (-(2**53), 2**53) if self.thresholds is None else (0, len(self.thresholds))
        return np.rint(np.nan_to_num(values)).clip(low, high).astype(np.int64)


def depth_of(layers: Sequence[Layer], group: Group) -> int:
    """The number of the layer that a group belongs to, from 0."""
    return [each.name for layer in layers for each in layer[:3]].index(group.name) // 3
