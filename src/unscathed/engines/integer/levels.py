"""The sigmoid as a table: a neuron's level is the number of thresholds that its accumulator reaches."""

import numpy as np
import torch
from numba import njit

# Up to here, comparing with every threshold in turn vectorises and beats a binary search.
_FEW_THRESHOLDS = 15


def sigmoid_thresholds(bits: int, unit: float) -> np.ndarray:
    """Where round(top · sigmoid(unit · accumulator)) steps up, for top = 2**bits − 1."""
    top = 2**bits - 1
    middles = (np.arange(top) + 0.5) / top
    return np.ceil(np.log(middles / (1 - middles)) / unit).clip(-(2**31), 2**31 - 1).astype(np.int32)


@njit(cache=True, nogil=True, inline="always")
def level_of(accumulator: int, thresholds: np.ndarray) -> int:
    """A binary search without branches. The table has 2**bits − 1 entries."""
    level, half = np.uint64(0), np.uint64(len(thresholds) + 1) >> np.uint64(1)
    while half:
        level += half * np.uint64(accumulator >= thresholds[level + half - np.uint64(1)])
        half >>= np.uint64(1)
    return np.int64(level)  # type: ignore[return-value]


@njit(cache=True, nogil=True)
def _activate(sums: np.ndarray, bias: np.ndarray, thresholds: np.ndarray, offset: int) -> np.ndarray:
    signals = np.full(sums.shape, -offset, np.int8)
    for neuron in range(len(sums)):
        row, out = sums[neuron], signals[neuron]
        if len(thresholds) > _FEW_THRESHOLDS:
            for sample in range(len(row)):
                out[sample] += level_of(row[sample] + bias[neuron], thresholds)
            continue
        for threshold in thresholds:
            cut = np.int32(min(max(threshold - bias[neuron], -(2**31)), 2**31 - 1))
            for sample in range(len(row)):
                out[sample] += row[sample] >= cut
    return signals


def activate_on_device(sums: torch.Tensor, bias: torch.Tensor, thresholds: np.ndarray, offset: int) -> torch.Tensor:
    table = torch.tensor(thresholds, dtype=torch.int64, device=sums.device)
    return (torch.bucketize(sums + bias[:, None], table, right=True) - offset).to(torch.int8)


def activate(sums: torch.Tensor, bias: torch.Tensor, thresholds: np.ndarray, offset: int) -> torch.Tensor:
    """The level, less `offset`, of the int32 `sums[neuron, sample]` plus each neuron's int64 `bias`."""
    if not sums.is_cpu:
        return activate_on_device(sums, bias, thresholds, offset)
    return torch.from_numpy(_activate(sums.numpy(), bias.numpy(), thresholds, offset))
