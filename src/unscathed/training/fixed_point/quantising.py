"""From real weights to integer codes, and the search for each layer's step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unscathed.engines.integer.network import FixedNetwork

# Tried around the step of least squared error, nearest first, so that a tie keeps the nearest.
_FACTORS = [1.15**power for power in (-1, 1, -2, 2, -3, 3, 4, 5)]


def sigmoid_thresholds(bits: int, unit: float) -> np.ndarray:
    """Where round(top · sigmoid(unit · accumulator)) steps up, for top = 2**bits − 1."""
    top = 2**bits - 1
    middles = (np.arange(top) + 0.5) / top
    return np.ceil(np.log(middles / (1 - middles)) / unit).clip(-(2**31), 2**31 - 1).astype(np.int32)


@dataclass(frozen=True)
class Grid:
    """The real values that a network can store."""

    steps: tuple[float, ...]
    input_step: float
    levels: int
    signal_bits: int
    encoding: str = "twos-complement"
    bias_bits: int = 32

    @classmethod
    def of(cls, network: FixedNetwork) -> "Grid":
        bits = network.top.bit_length()
        return cls(network.steps, network.input_step, network.levels, bits, network.encoding, network.bias_bits)

    @property
    def top(self) -> int:
        return 2**self.signal_bits - 1

    @property
    def bias_high(self) -> int:
        return 2 ** (self.bias_bits - 1) - 1

    @property
    def units(self) -> list[float]:
        """The real value of 1 in each layer's accumulator."""
        return [step * (1 / self.top if depth else self.input_step) for depth, step in enumerate(self.steps)]

    def network(self, weights: Sequence[np.ndarray], biases: Sequence[np.ndarray]) -> FixedNetwork:
        """The network nearest to these real weights and biases."""
        return FixedNetwork(
            tuple(_codes(w, step, self.levels // 2, np.int8) for w, step in zip(weights, self.steps, strict=True)),
            tuple(
                _codes(bias.astype(np.float64), unit, self.bias_high, np.int32)
                for bias, unit in zip(biases, self.units, strict=True)
            ),
            tuple(sigmoid_thresholds(self.signal_bits, unit) for unit in self.units[:-1]),
            self.steps,
            self.input_step,
            self.levels,
            self.bias_bits,
            self.encoding,
        )


def _codes(values: np.ndarray, step: float, high: int, kind: type) -> np.ndarray:
    return np.rint(values / step).clip(-high, high).astype(kind)


def least_squares_step(weights: np.ndarray, levels: int) -> float:
    """The step that minimises the squared error of rounding the weights to `levels` levels."""
    sizes = np.sort(np.abs(weights), axis=None).astype(np.float64)
    if sizes[-1] == 0:
        return 1.0
    high, tails = levels // 2, np.append(np.cumsum(sizes[::-1])[::-1], 0)
    # With the sizes sorted, Σ code·size and Σ code² take one search a level, so every step can be tried.
    steps = np.geomspace(sizes.mean() / high / 4, sizes[-1], 2000)
    codes = np.arange(1, high + 1)
    cuts = sizes.searchsorted(steps[:, None] * (codes - 0.5))
    cross, squares = tails[cuts].sum(axis=1), ((len(sizes) - cuts) * (2 * codes - 1)).sum(axis=1)
    best = np.argmax(cross**2 / squares)
    return float(cross[best] / squares[best])


def search_steps(
    grid: Grid, weights: Sequence[np.ndarray], biases: Sequence[np.ndarray], inputs: np.ndarray, y: np.ndarray
) -> Grid:
    """Layer by layer, the step near `grid`'s with the fewest errors on these encoded training rows."""
    prepared = grid.network(weights, biases).prepare(inputs)

    def errors(candidate: Grid) -> int:
        return int(np.count_nonzero(candidate.network(weights, biases).respond(prepared).argmax(axis=1) != y))

    for depth, step in enumerate(grid.steps):
        before, after = grid.steps[:depth], grid.steps[depth + 1 :]
        grid = min([grid, *(replace(grid, steps=(*before, step * f, *after)) for f in _FACTORS)], key=errors)
    # A stored bias gets 16 bits where that leaves retraining room to double it.
    largest = max(np.abs(bias).max() / unit for bias, unit in zip(biases, grid.units, strict=True))
    return replace(grid, bias_bits=16 if largest < 2**14 else 32)
