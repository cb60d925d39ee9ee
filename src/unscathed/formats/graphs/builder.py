"""Building an integer graph from a file's operators, whose shapes and axes count the batch too."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.codes import Codes
from unscathed.engines.integer.graph.ends import Arithmetic, GraphInput, GraphOutput
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import (
    FullyConnected,
    GraphLayer,
    Lookup,
    MaxPool,
    PairLookup,
    Signal,
    Sliding,
    StoredCodes,
    SumPool,
)
from unscathed.engines.integer.graph.moves import Concatenate, Crop, Pad, Reshape, Transpose
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count, listing

Shape = tuple[int, ...]
INPUT = "input"
# Tables are far larger than the few bytes of a file that ask for them.
_TABLE_ENTRIES = 2**26


@dataclass(frozen=True)
class CodedTensor:
    """The output of the layer `source`, in the `shape` that the file gives it. Bare accumulators have no `codes`."""

    source: str
    shape: Shape
    codes: Any


def refuse_unsupported(operators: Sequence[str]) -> None:
    if operators:
        raise InputError(
            f"it uses {listing(operators)}, which unscathed does not run. docs/integer-models.md lists the operators."
        )


def checked_shape(shape: Any) -> Shape:
    """The shape of a tensor that is computed, as Python's integers."""
    check_count("the number of a tensor's axes", len(shape), 1, 8)
    lengths = tuple(map(int, shape))
    if min(lengths) < 1:
        raise InputError(f"no tensor can have the shape {lengths}.")
    limits.check_limit("the size of a tensor", prod(lengths), limits.SIGNAL)
    return lengths


def checked_scale(scale: Any) -> np.ndarray:
    scale = np.asarray(scale, np.float32)
    if scale.size == 0 or not np.all((scale > 0) & np.isfinite(scale)):
        raise InputError("a scale is not a positive number, so the file is damaged.")
    return scale


def all_codes(codes: Codes) -> np.ndarray:
    return np.arange(codes.low, codes.high + 1)


def same_padding(size: int, window: int, stride: int, dilation: int = 1) -> tuple[int, int]:
    """The padding before and after that gives ceil(size / stride) outputs, with the smaller half first."""
    check_count("a stride", stride)
    total = max((size - 1) // stride * stride + (window - 1) * dilation + 1 - size, 0)
    return total // 2, total - total // 2


class GraphBuilder:
    """Layers are named after their kind and numbered in the file's order: conv1, conv2, add1.

    A file may be written for a fixed `batch` of samples. A layer sees one sample's share of each tensor.
    """

    def __init__(self, shape: Sequence[int], batch: int | None = None) -> None:
        self.input_shape = checked_shape(shape)
        self.batch = batch or (self.input_shape[0] if len(shape) > 1 else 1)
        self.left_out: dict[str, str] = {}
        self.layers: list[GraphLayer] = []
        self.input: GraphInput | None = None
        self._shapes = {INPUT: self.sample(self.input_shape)}
        self._numbers: Counter[str] = Counter()
        self._holders: dict[Hashable, str] = {}
        self._sharing: list[str] = []
        self._entries = 0

    def start(self, codes: Codes, steps: Arithmetic = (), rounding: str | None = None) -> CodedTensor:
        self.input = GraphInput(INPUT, self._shapes[INPUT], codes, steps, rounding)
        return CodedTensor(INPUT, self.input_shape, codes)

    def finish(self, last: CodedTensor, steps: Arithmetic, settings: Mapping[str, Any]) -> IntegerGraph:
        """The graph of the layers that `last` depends on."""
        source = self._shaped(last, self.sample(last.shape))
        needed, layers = {source}, []
        for layer in reversed(self.layers):
            if layer.name in needed:
                needed.update(layer.sources)
                layers.append(layer)
        if self.input is None or not layers:
            raise InputError("it has no layer that computes with integers.")
        return IntegerGraph(
            self.input, tuple(reversed(layers)), GraphOutput(source, steps), settings, left_out=self.left_out
        )

    def shape_after(self, move: "Callable[[GraphBuilder, CodedTensor], CodedTensor]", shape: Shape) -> Shape:
        """The shape that a move gives a tensor, without adding its layers."""
        scratch = GraphBuilder(shape, self.batch)
        return move(scratch, scratch.start(Codes())).shape

    def sample(self, shape: Shape) -> Shape:
        """One sample's share of a shape."""
        if shape[0] % self.batch:
            raise InputError(f"a tensor of shape {shape} does not split into the batch of {self.batch} samples.")
        return shape[1:] if self._has_batch_axis(shape) else (shape[0] // self.batch, *shape[1:])

    def _has_batch_axis(self, shape: Shape) -> bool:
        return shape[0] == self.batch and len(shape) > 1

    def _per_axis(self, shape: Shape, settings: Sequence[Any], untouched: Any) -> tuple[Any, ...]:
        """An operator's setting for each axis, without that of the batch axis, which must leave it `untouched`."""
        if len(settings) != len(shape):
            raise InputError(f"it has settings for {len(settings)} axes, but its input has shape {shape}.")
        if settings[0] != untouched and (self.batch > 1 or self._has_batch_axis(shape)):
            raise InputError("it works along the first axis, which holds the samples of a batch.")
        return tuple(settings[self._has_batch_axis(shape) :])

    def sample_operand(self, operand: np.ndarray, shape: Shape) -> np.ndarray:
        """A constant that broadcasts to `shape`, as one that broadcasts to a sample's share."""
        operand = operand.reshape((1,) * (len(shape) - operand.ndim) + operand.shape)
        return operand.reshape(self._per_axis(shape, operand.shape, 1))

    def spend(self, entries: int) -> None:
        """Call this before a table with so many entries is filled."""
        self._entries += entries
        limits.check_limit("the size of the layers' tables", self._entries, _TABLE_ENTRIES)

    def note_holder(self, memory: Hashable, group: str) -> None:
        """Say in which part of the file a group of sites lies."""
        if (first := self._holders.setdefault(memory, group)) != group:
            self._sharing.append(f"{first} and {group}")

    @property
    def assumptions(self) -> tuple[str, ...]:
        words = f"The file stores {listing(self._sharing, 5)} once. Here each has a copy, and a fault hits only one."
        return (words,) if self._sharing else ()

    def _append(self, kind: str, make: Callable[..., GraphLayer], sources: Sequence[str], *signals: Signal) -> Any:
        limits.check_limit("the number of layers", len(self.layers) + 1, limits.LAYERS)
        self._numbers[kind] += 1
        layer = make(f"{kind}{self._numbers[kind]}", tuple(sources))
        shape, codes = layer.signal(*signals)
        self._shapes[layer.name] = shape = checked_shape(shape)
        self.layers.append(layer)
        return CodedTensor(layer.name, (self.batch, *shape), codes)

    def _shaped(self, tensor: CodedTensor, shape: Shape) -> str:
        """A layer that gives the tensor in this shape. Only here do a file's reshapes become layers."""
        if self._shapes[tensor.source] == shape:
            return tensor.source
        signal = Signal(self._shapes[tensor.source], tensor.codes)
        return self._append("reshape", lambda *head: Reshape(*head, shape), [tensor.source], signal).source  # type: ignore[call-arg]

    def add(self, kind: str, layer: Any, sources: Sequence[CodedTensor], *fields: Any, **named: Any) -> CodedTensor:
        """Add a layer of the class `layer`, with the `fields` that follow its name and its sources."""
        signals = [Signal(self.sample(source.shape), source.codes) for source in sources]
        names = [self._shaped(source, signal.shape) for source, signal in zip(sources, signals, strict=True)]
        result = self._append(kind, lambda *head: layer(*head, *fields, **named), names, *signals)
        if sources and not any(self._has_batch_axis(source.shape) for source in sources):
            return replace(result, shape=(result.shape[0] * result.shape[1], *result.shape[2:]))
        return result

    def reshape(self, tensor: CodedTensor, shape: Sequence[int]) -> CodedTensor:
        shape = checked_shape(shape)
        if prod(shape) != prod(tensor.shape):
            raise InputError(f"a tensor of shape {tensor.shape} cannot take the shape {shape}.")
        self.sample(shape)
        return replace(tensor, shape=shape)

    def transpose(self, tensor: CodedTensor, order: Sequence[int]) -> CodedTensor:
        rank = len(tensor.shape)
        if sorted(order) != list(range(rank)):
            raise InputError(f"{tuple(order)} is no order of the axes of shape {tensor.shape}.")
        long = [axis for axis in order if tensor.shape[axis] > 1]
        if long == sorted(long):
            return self.reshape(tensor, [tensor.shape[axis] for axis in order])
        own = self._per_axis(tensor.shape, order, 0)
        return self.add("transpose", Transpose, [tensor], tuple(axis - rank + len(own) for axis in own))

    def pad(self, tensor: CodedTensor, widths: Sequence[tuple[int, int]], fill: int) -> CodedTensor:
        own = self._per_axis(tensor.shape, widths, (0, 0))
        return self.add("pad", Pad, [tensor], own, fill) if np.any(own) else tensor

    def crop(self, tensor: CodedTensor, slices: Sequence[slice]) -> CodedTensor:
        ranges = [each.indices(length) for each, length in zip(slices, tensor.shape, strict=True)]
        return self.add("slice", Crop, [tensor], self._per_axis(tensor.shape, ranges, (0, tensor.shape[0], 1)))

    def concatenate(self, parts: Sequence[CodedTensor], axis: int) -> CodedTensor:
        own = self._per_axis(parts[0].shape, _marked(parts[0].shape, [axis]), False)
        return self.add("concat", Concatenate, parts, own.index(True))

    def stored(self, values: np.ndarray, codes: Codes, beside: Shape) -> CodedTensor:
        """Constant codes, for an operator whose other input has the shape `beside`."""
        if values.ndim > len(beside):
            raise InputError(f"a constant of shape {values.shape} has more axes than its input of shape {beside}.")
        return self.add("constant", StoredCodes, [], self.sample_operand(values, beside), codes)

    def lookup(self, kind: str, tensor: CodedTensor, table: np.ndarray, output: Codes, axis: int = -1) -> CodedTensor:
        """`table` gives the output for each of `all_codes`. One that changes nothing adds no layer."""
        if output == tensor.codes and np.all(table == all_codes(output)):
            return tensor
        self.spend(table.size)
        return self.add(kind, Lookup, [tensor], table.astype(np.int16), output, axis)

    def pair(self, kind: str, first: CodedTensor, second: CodedTensor, table: np.ndarray, output: Codes) -> CodedTensor:
        if self.batch > 1 and len(first.shape) != len(second.shape):
            raise InputError("it works along the first axis, which holds the samples of a batch.")
        self.spend(table.size)
        return self.add(kind, PairLookup, [first, second], table.astype(np.int16), output)

    def fully_connected(self, tensor: CodedTensor, *fields: Any, **named: Any) -> CodedTensor:
        return self.add("dense", FullyConnected, [tensor], *fields, **named)

    def sum_pool(
        self,
        kind: str,
        tensor: CodedTensor,
        window: tuple[int, int],
        sliding: Sliding,
        average: Callable[[np.ndarray, int], np.ndarray],
        output: Codes,
    ) -> CodedTensor:
        """`average(sums, n)` gives the output's codes for the sums of the codes in a window of n cells."""
        shape, codes, tables = self.sample(tensor.shape), tensor.codes, {}
        counts = np.unique(MaxPool("", (), window, sliding).cells(shape)).tolist()
        self.spend(sum(counts) * codes.count)
        for cells in counts:
            table = average(np.arange(cells * codes.low, cells * codes.high + 1), cells)
            tables[cells] = table.clip(output.low, output.high).astype(np.int16)
        return self.add(kind, SumPool, [tensor], window, sliding, tables, output)

    def reduce(
        self, tensor: CodedTensor, axes: Sequence[int], keep: bool, pool: Callable[..., CodedTensor]
    ) -> CodedTensor:
        """Reduce neighbouring axes by `pool(image, window, sliding)`, whose window covers just those."""
        shape, own = self.sample(tensor.shape), self._per_axis(tensor.shape, _marked(tensor.shape, axes), False)
        places = np.flatnonzero(own).tolist()
        if not places or places[-1] - places[0] >= len(places):
            raise InputError(f"it reduces the axes {tuple(axes)}, and only neighbouring axes are supported.")
        before, inside, after = shape[: places[0]], shape[places[0] : places[-1] + 1], shape[places[-1] + 1 :]
        window = prod(inside[:-1]), inside[-1]
        if not before:
            image = (*window, prod(after))
        elif not after:
            image = (prod(before), *window)
        else:
            image, window = (prod(before), prod(inside), prod(after)), (1, prod(inside))
        sliding = Sliding(channels_first=bool(before and not after))
        return self.reshape(
            pool(self.reshape(tensor, (self.batch, *image)), window, sliding), reduced(tensor.shape, axes, keep)
        )


def _marked(shape: Shape, axes: Sequence[int]) -> list[bool]:
    for axis in axes:
        check_count("an axis", axis, -len(shape), len(shape) - 1)
    return [axis in axes or axis - len(shape) in axes for axis in range(len(shape))]


def reduced(shape: Shape, axes: Sequence[int], keep: bool) -> Shape:
    """The shape that is left when these axes are reduced."""
    pairs = zip(shape, _marked(shape, axes), strict=True)
    return tuple(1 if gone else length for length, gone in pairs if keep or not gone) or (1,)
