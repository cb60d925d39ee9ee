"""The layers that compute. A shape is that of one sample, in the file's own order of axes.

A fault can give a code that lies outside its format's range, such as −2 among −1..1. Tables read their nearest entry.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from unscathed.engines.integer.graph.activations import Rescale, Thresholds
from unscathed.engines.integer.graph.codes import INT32, Codes, Weights, settle, whole_numbers
from unscathed.faults.storage import Integer
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count, check_number

Pair = tuple[int, int]
_LARGEST_SUM = 2**31 - 1


class Signal(NamedTuple):
    """What a layer puts out for one sample. Bare accumulators have no `codes`."""

    shape: tuple[int, ...]
    codes: Codes | None


@dataclass(frozen=True, eq=False)
class GraphLayer(ABC):
    """A step of a graph. Its output goes by its `name`, and `sources` name earlier layers or the graph's input."""

    name: str
    sources: tuple[str, ...]

    @property
    def fan_in(self) -> int:
        """How many inputs the window of each of its outputs holds. It is 0 for a layer without windows."""
        return 0

    @abstractmethod
    def signal(self, *sources: Any) -> Signal:
        """What it puts out when it is given these `Signal`s. It refuses what does not fit."""


def counts(what: str, values: Sequence[int], length: int, low: int) -> None:
    if len(values) != length:
        raise InputError(f"{what} must be {length} numbers, not {len(values)}.")
    for value in values:
        check_count(what, value, low, limits.LAYER_WIDTH)


@dataclass(frozen=True)
class Sliding:
    """How a window moves over an image of shape (H, W, C), or (C, H, W) if `channels_first`.

    `padding` is (top, bottom, left, right). Output row y reads the rows y·stride − top + k·dilation.
    """

    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    channels_first: bool = False

    def __post_init__(self) -> None:
        counts("a stride", self.stride, 2, 1)
        counts("padding", self.padding, 4, 0)
        counts("a dilation", self.dilation, 2, 1)
        settle(self, **{name: tuple(map(int, getattr(self, name))) for name in ("stride", "padding", "dilation")})

    def image(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A shape as (H, W, C)."""
        if len(shape) != 3:
            raise InputError(f"it takes images, which have three axes, not shape {shape}.")
        return (*shape[1:], shape[0]) if self.channels_first else shape

    def output(self, shape: tuple[int, ...], window: Pair, channels: int) -> tuple[int, ...]:
        *sides, depth = self.image(shape)
        padded = [side + sum(self.padding[2 * axis : 2 * axis + 2]) for axis, side in enumerate(sides)]
        limits.check_limit("the size of its padded input", prod(padded) * depth, limits.SIGNAL)
        sides = [(padded[a] - (window[a] - 1) * self.dilation[a] - 1) // self.stride[a] + 1 for a in range(2)]
        if min(sides) < 1:
            raise InputError(f"a window of {window} does not fit an input of shape {shape}.")
        return (channels, *sides) if self.channels_first else (*sides, channels)


@dataclass(frozen=True, eq=False)
class WeightedLayer(GraphLayer):
    """accumulator = bias + Σ (x − the input's zero point) · (w − the weights' zero point), and then `activation`.

    Attributes
    ----------
    bias
        One for each output channel on the accumulators' grid, held as `bias_storage`; or None.
    activation, output
        What makes codes of the accumulators, and their format. A last layer may have neither: its accumulators,
        which then never wrap, are its outputs.
    """

    weights: Weights
    bias: np.ndarray | None = None
    activation: Rescale | Thresholds | None = None
    output: Codes | None = None
    bias_storage: Integer = INT32

    def __post_init__(self) -> None:
        check_count("the bits of a bias", self.bias_storage.bits, 1, 32 if self.bias_storage.low < 0 else 31)
        if self.bias is not None:
            ends = self.bias_storage.low, self.bias_storage.high
            settle(self, bias=whole_numbers("biases", self.bias, *ends, np.int32, 1))

    @property
    def channels(self) -> int:
        return self.weights.length("O")

    @property
    def fan_in(self) -> int:
        return self.weights.values.size // self.channels

    @property
    def channels_first(self) -> bool:
        """Whether the output's channels are its first axis, and not its last."""
        return False

    def _signal(self, shape: tuple[int, ...]) -> Signal:
        if self.bias is not None and len(self.bias) != self.channels:
            raise InputError(f"{len(self.bias):,} biases do not fit {self.channels:,} channels.")
        if (self.activation is None) != (self.output is None):
            raise InputError("an activation and the format of its output go together.")
        if self.activation and self.output:
            self.activation.check(self.channels, self.output)
        # Even with every weight at its worst code, the sum of the products must fit 32 bits.
        storage, zero = self.weights.storage, int(np.abs(self.weights.zero).max())
        worst = 2 ** (storage.bits - 1) + zero if storage.low < 0 else 2**storage.bits
        limits.check_limit("the number of its inputs", self.fan_in, _LARGEST_SUM // (256 * worst))
        return Signal(shape, self.output)


@dataclass(frozen=True, eq=False)
class FullyConnected(WeightedLayer):
    """Shape (..., I) to (..., O)."""

    def signal(self, source: Signal) -> Signal:
        if len(self.weights.layout) != 2 or source.shape[-1] != self.weights.length("I"):
            raise InputError(f"weights of shape {self.weights.values.shape} do not fit inputs of shape {source.shape}.")
        return self._signal((*source.shape[:-1], self.channels))


@dataclass(frozen=True, eq=False)
class Convolution(WeightedLayer):
    """A 2-D convolution, padded with the real value 0.

    The input's channels fall into `groups` runs of I, and output channel o reads run o // (O / groups). A depthwise
    convolution has as many groups as input channels.
    """

    sliding: Sliding = field(default_factory=Sliding)
    groups: int = 1

    @property
    def channels_first(self) -> bool:
        return self.sliding.channels_first

    @property
    def window(self) -> Pair:
        return self.weights.length("H"), self.weights.length("W")

    def signal(self, source: Signal) -> Signal:
        check_count("the number of groups", self.groups)
        if self.sliding.image(source.shape)[2] != self.groups * self.weights.length("I") or self.channels % self.groups:
            raise InputError(
                f"weights of shape {self.weights.values.shape} in {self.groups:,} groups do not fit inputs of "
                f"shape {source.shape}."
            )
        return self._signal(self.sliding.output(source.shape, self.window, self.channels))


@dataclass(frozen=True, eq=False)
class Pool(GraphLayer):
    """A window over each channel alone. Only the cells that lie inside the image count."""

    window: Pair
    sliding: Sliding

    @property
    def fan_in(self) -> int:
        return prod(map(int, self.window))

    def cells(self, shape: tuple[int, ...]) -> np.ndarray:
        """How many cells each window covers in an input of this shape, as an array (H, W) of the output."""
        counts("a window", self.window, 2, 1)
        limits.check_limit("the size of its window", prod(self.window), 2**16)
        sliding, inside = self.sliding, []
        if sliding.dilation != (1, 1):
            raise InputError("pools take no dilation.")
        sides = sliding.image(sliding.output(shape, self.window, 1))
        for axis, side in enumerate(sliding.image(shape)[:2]):
            starts = np.arange(sides[axis]) * sliding.stride[axis] - sliding.padding[2 * axis]
            inside.append((starts + self.window[axis]).clip(0, side) - starts.clip(0, side))
        if not (cells := np.outer(*inside)).all():
            raise InputError("one of its windows lies wholly in the padding.")
        return cells

    def _shape(self, source: Signal) -> tuple[int, ...]:
        self.cells(source.shape)
        return self.sliding.output(source.shape, self.window, self.sliding.image(source.shape)[2])


@dataclass(frozen=True, eq=False)
class MaxPool(Pool):
    """The highest code in each window."""

    def signal(self, source: Signal) -> Signal:
        return Signal(self._shape(source), source.codes)


@dataclass(frozen=True, eq=False)
class SumPool(Pool):
    """An average pool or a mean: code = tables[n][Σ (x − the input's lowest code)] over a window's n cells.

    `tables` has an entry for each n in `cells`, of n · (the input's highest code − its lowest) + 1 codes. An entry
    may have a row of them for each channel.
    """

    tables: Mapping[int, np.ndarray]
    output: Codes

    def __post_init__(self) -> None:
        settle(self, tables={int(n): _table(np.atleast_2d(table), self.output, 2) for n, table in self.tables.items()})

    def signal(self, source: Any) -> Signal:
        for cells in np.union1d(self.cells(source.shape), list(self.tables)).astype(int).tolist():
            rows, sums = np.shape(self.tables.get(cells, [[]]))
            if rows not in (1, self.sliding.image(source.shape)[2]) or sums != cells * (source.codes.count - 1) + 1:
                raise InputError(f"it has no table that fits a window of {cells:,} cells.")
        return Signal(self._shape(source), self.output)


@dataclass(frozen=True, eq=False)
class FloatPool(Pool):
    """An average pool that a runtime computes in float32, where the order of the sum decides ties.

    code = clamp(rint(Σ (x − the input's zero point) · `scale` / n / `output_scale` + z)), summed row by row over
    a window's n cells. The output's zero point z is added before rounding if `zero_first`, and otherwise after.
    `lift` is added with it and taken off after rounding, for a runtime that computes int8 codes as uint8.
    `values` has a float32 for each input code to sum instead, such as a function of it that is not quantised.
    """

    scale: float
    output_scale: float
    output: Codes
    zero_first: bool = False
    lift: int = 0
    values: np.ndarray | None = None

    def summed(self, codes: Codes, of: np.ndarray) -> np.ndarray:
        """What is summed for some codes of this format."""
        if self.values is None:
            return codes.centred(of).astype(np.float32) * np.float32(self.scale)
        return np.asarray(self.values, np.float32)[of.clip(codes.low, codes.high).astype(int) - codes.low]

    def signal(self, source: Any) -> Signal:
        check_count("a lift", self.lift, 0, 128)
        if self.values is not None and not (
            np.shape(self.values) == (source.codes.count,) and np.all(np.abs(self.values) < 1e18)
        ):
            raise InputError("it needs a finite value for each code of its input.")
        for scale in (self.scale, self.output_scale):
            check_number("a scale", scale, 1e-15, 1e15)
        if self.output.bipolar:
            raise InputError("an average cannot be bipolar.")
        return Signal(self._shape(source), self.output)


def _table(values: Any, output: Codes, dimensions: int | None) -> np.ndarray:
    return whole_numbers("a table's codes", values, output.low, output.high, np.int16, dimensions)


@dataclass(frozen=True, eq=False)
class Lookup(GraphLayer):
    """Any function of one code: code = table[x − the input's lowest code]. That covers requantising and clamps.

    A `table` of shape (channels, codes) has a row for each position along `axis`.
    """

    table: np.ndarray
    output: Codes
    axis: int = -1

    def __post_init__(self) -> None:
        settle(self, table=_table(np.atleast_2d(self.table), self.output, 2))

    def signal(self, source: Any) -> Signal:
        check_count("an axis", self.axis, -len(source.shape), len(source.shape) - 1)
        if len(self.table) not in (1, source.shape[self.axis]) or self.table.shape[1] != source.codes.count:
            raise InputError(f"a table of shape {self.table.shape} does not fit its input.")
        return Signal(source.shape, self.output)


@dataclass(frozen=True, eq=False)
class PairLookup(GraphLayer):
    """Any function of two codes, such as an add: code = table[a − a's lowest code, b − b's lowest code].

    The two sources broadcast as in NumPy. The engine finds out by itself where arithmetic gives the same table.
    """

    table: np.ndarray
    output: Codes

    def __post_init__(self) -> None:
        settle(self, table=_table(self.table, self.output, 2))

    def signal(self, first: Any, second: Any) -> Signal:
        if self.table.shape != (first.codes.count, second.codes.count):
            raise InputError(f"a table of shape {self.table.shape} does not fit its inputs.")
        try:
            return Signal(np.broadcast_shapes(first.shape, second.shape), self.output)
        except ValueError:
            raise InputError(f"inputs of shapes {first.shape} and {second.shape} do not go together.") from None


@dataclass(frozen=True, eq=False)
class StoredCodes(GraphLayer):
    """Codes that the file holds, such as a bias that an add brings in. It has no sources. Faults hit it as a bias."""

    values: np.ndarray
    output: Codes

    def __post_init__(self) -> None:
        settle(self, values=_table(np.atleast_1d(self.values), self.output, None))

    def signal(self) -> Signal:
        return Signal(self.values.shape, self.output)
