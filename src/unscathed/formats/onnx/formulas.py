"""What float tensors come from, and the layers that each becomes when it is quantised."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.activations import Rescale, Thresholds
from unscathed.engines.integer.graph.codes import INT32, Codes
from unscathed.engines.integer.graph.layers import FloatPool, Sliding
from unscathed.formats.graphs.builder import CodedTensor, GraphBuilder, Shape, all_codes
from unscathed.formats.onnx.quantisers import CodeGrid, QuantisedConstant
from unscathed.formats.onnx.reals import (
    NO_QUANTISER,
    Dequantised,
    Formula,
    RealTensor,
    Steps,
    applied,
    arithmetic,
    is_monotone,
    is_uniform,
)
from unscathed.support.errors import InputError

f32: Any = np.float32


@dataclass(frozen=True, eq=False)
class FloatInput(Formula):
    own_shape: Shape
    # The first quantiser's settings, and its codes.
    made: list[tuple[str, CodedTensor]] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.own_shape

    def quantised(self, builder: GraphBuilder, steps: Steps, grid: CodeGrid) -> CodedTensor:
        if not grid.rounding:
            raise InputError("the input's quantiser must round to the nearest code.")
        ends = [*arithmetic(builder, steps, self.shape, "before its first quantiser"), ("divide", grid.step)]
        key = repr((grid.codes, grid.rounding, [(name, operand.tobytes()) for name, operand in ends]))
        if not self.made:
            self.made.append((key, builder.start(grid.codes, ends, grid.rounding)))
        if self.made[0][0] != key:
            raise InputError("it quantises the input a second time in another way, which is not supported.")
        return self.made[0][1]


@dataclass(frozen=True, eq=False)
class WeightedSums(Formula):
    """The accumulators of a convolution or of a matrix product, times their scale.

    Attributes
    ----------
    add
        `add(bias, activation, output, bias_storage=...)` adds the layer.
    axis
        That of the channels, counted from the end.
    """

    add: Callable[..., CodedTensor]
    own_shape: Shape
    axis: int
    source: Dequantised
    weight_scale: np.ndarray
    memory: Any
    bias: QuantisedConstant | None = None

    @property
    def shape(self) -> Shape:
        return self.own_shape

    def along_channels(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (-self.axis - 1))

    @property
    def scale(self) -> np.ndarray:
        return self.along_channels(float(self.source.scale) * self.weight_scale.astype(np.float64))

    def with_bias(self, bias: Any) -> "WeightedSums | None":
        """With this constant in its accumulators, if that has a code on their grid for each channel."""
        if self.bias or not isinstance(bias, QuantisedConstant) or bias.grid.bipolar or bias.grid.zero.any():
            return None
        shape = self.scale.shape
        if bias.shape[self.axis :] != shape or prod(bias.shape) != prod(shape):
            return None
        bias = bias.reshaped(shape)
        return replace(self, bias=bias) if np.allclose(bias.grid.scale, self.scale, 1e-5, 0) else None

    def _added(self, builder: GraphBuilder, activation: Any, output: Codes | None, steps: Steps) -> CodedTensor:
        bias, storage = (self.bias.values.ravel(), self.bias.grid.storage) if self.bias else (None, INT32)
        tensor = self.add(bias, activation, output, bias_storage=storage)
        builder.note_holder(self.memory, f"{tensor.source}.weight")
        if any(name in ("add", "subtract") for name, _ in steps):
            builder.left_out[f"{tensor.source}'s float bias or batch norm"] = "it is folded into thresholds"
        return tensor

    def quantised(self, builder: GraphBuilder, steps: Steps, grid: CodeGrid) -> CodedTensor:
        if grid.kernel and is_uniform(steps) and all(name in ("maximum", "minimum") for name, _ in steps):
            low, high = grid(applied(steps, f32([-np.inf, np.inf]))).ravel().tolist()
            rescale = Rescale(self.source.scale * self.weight_scale / grid.step, "float", (low, high))
            return self._added(builder, rescale, grid.codes, steps)
        return self._added(builder, self._thresholds(builder, steps, grid), grid.codes, steps)

    def _thresholds(self, builder: GraphBuilder, steps: Steps, grid: CodeGrid) -> Thresholds:
        """For each channel and code, the first accumulator that reaches it, found by bisecting the file's formula."""
        shape = (1,) * (len(self.shape) + self.axis) + self.scale.shape
        if not is_monotone(steps) or np.broadcast_shapes(shape, *(operand.shape for _, operand in steps)) != shape:
            raise InputError(f"what follows its sums is no rising or falling function for each channel. {NO_QUANTISER}")
        builder.spend(grid.codes.count * prod(shape))

        def code(sums: Any) -> np.ndarray:
            return grid(applied(steps, (sums * self.scale).astype(f32)))

        falling = code(INT32.high) < code(INT32.low)
        levels = all_codes(grid.codes)[1:].reshape(-1, *[1] * len(shape))
        low, high = (np.full((len(levels), *shape), end) for end in (INT32.low, INT32.high))
        for _ in range(32):
            middle = (low + high) >> 1
            reached = code(np.where(falling, -middle, middle)) >= levels
            low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
        return Thresholds(high.reshape(len(levels), -1).T, falling.ravel())

    def as_output(self, builder: GraphBuilder) -> tuple[CodedTensor, Steps]:
        return self._added(builder, None, None, ()), (("multiply", self.scale.astype(f32)),)


def _fused(first: Any, second: Any, third: Any) -> np.ndarray:
    """first · second + third with one rounding, as a fused multiply-add of float32s."""
    return f32(np.float64(first) * np.float64(second) + np.float64(third))


@dataclass(frozen=True, eq=False)
class PairOfTensors(Formula):
    """The "add", "subtract" or "multiply" of two tensors."""

    operation: str
    first: RealTensor
    second: RealTensor

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(self.first.shape, self.second.shape)

    def quantised(self, builder: GraphBuilder, steps: Steps, grid: CodeGrid) -> CodedTensor:
        if not is_uniform(steps):
            raise InputError(f"it scales or shifts each channel of a float {self.operation}. {NO_QUANTISER}")
        (a, rows), (b, columns), codes = self.first.as_table(), self.second.as_table(), grid.codes
        plain = not (steps or self.first.steps or self.second.steps) and self.operation != "subtract"
        if plain and grid.kernel in ("int8", "uint8") and a.kernel == b.kernel == grid.kernel:
            table = (self._kernel(a, b, grid) - grid.lift).clip(codes.low, codes.high)
        else:
            table = grid(applied(((self.operation, columns), *steps), rows[:, None])).reshape(len(rows), -1)
        return builder.pair(self.operation[:3], a.tensor, b.tensor, table, codes)

    def _kernel(self, a: Dequantised, b: Dequantised, grid: CodeGrid) -> np.ndarray:
        """onnxruntime's QLinearAdd and QLinearMul."""
        zero = f32(grid.codes.zero + grid.lift)
        if self.operation == "multiply":
            products = np.outer(*(each.tensor.codes.centred(all_codes(each.tensor.codes)) for each in (a, b)))
            return np.rint(f32(products) * (a.scale * b.scale / grid.step) + zero)
        # Where one value of the first meets a run of the second, the kernel takes them the other way round.
        padded = (1,) * (len(self.shape) - len(a.shape)) + a.shape
        swapped = [own for own, whole in zip(padded, self.shape, strict=True) if whole > 1][-1:] == [1]
        (x, x_zero, x_ratio), (y, y_zero, y_ratio) = (
            (all_codes(each.tensor.codes) + each.lift, f32(each.tensor.codes.zero + each.lift), each.scale / grid.step)
            for each in ((b, a) if swapped else (a, b))
        )
        offset = zero - _fused(x_ratio, x_zero, y_ratio * y_zero)
        table = np.rint(_fused(x[:, None], x_ratio, _fused(y, y_ratio, offset)))
        return table.T if swapped else table


@dataclass(frozen=True, eq=False)
class Averages(Formula):
    """An average pool or a mean.

    Attributes
    ----------
    over
        `over(pool)` gives the result of `pool(image, window, sliding)` on the source's codes.
    whole
        Whether the window covers all that is averaged.
    values
        What each code stands for, if that is not a multiple of it.
    """

    kind: str
    source: Dequantised
    over: Callable[[Callable[..., CodedTensor]], CodedTensor]
    own_shape: Shape
    whole: bool
    values: np.ndarray | None

    @property
    def shape(self) -> Shape:
        return self.own_shape

    def quantised(self, builder: GraphBuilder, steps: Steps, grid: CodeGrid) -> CodedTensor:
        if not is_uniform(steps):
            raise InputError(f"it scales or shifts each channel of a float average. {NO_QUANTISER}")
        scale, inner, codes = self.source.scale, self.source.tensor.codes, grid.codes
        fused = self.kind == "avgpool" and not steps and grid.kernel is not None and grid.kernel == self.source.kernel

        def average(sums: np.ndarray, cells: int) -> np.ndarray:
            centred = 2 * sums - cells if inner.bipolar else sums - cells * inner.zero
            if fused:
                return np.rint(f32(centred) * (scale / (grid.step * f32(cells)))) + codes.zero
            return grid(applied(steps, f32(centred * float(scale)) / f32(cells))).ravel()

        def pool(image: CodedTensor, window: tuple[int, int], sliding: Sliding) -> CodedTensor:
            rounds_plainly = grid.rounding and not (steps or codes.bipolar or inner.bipolar)
            if self.values is not None and not rounds_plainly:
                raise InputError(f"it averages floats that are not quantised. {NO_QUANTISER}")
            if self.values is None and (self.whole or not rounds_plainly):
                return builder.sum_pool(self.kind, image, window, sliding, average, codes)
            # Many averages of a small window lie just between two codes, where float32's errors decide.
            zero_first = fused or grid.rounding == "even-with-zero"
            fields = window, sliding, float(scale), float(grid.step), codes, zero_first, grid.lift * fused, self.values
            return builder.add(self.kind, FloatPool, [image], *fields)

        return self.over(pool)


@dataclass(frozen=True, eq=False)
class JoinedTensors(Formula):
    parts: tuple[RealTensor, ...]
    axis: int

    @property
    def shape(self) -> Shape:
        shape = list(self.parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in self.parts)
        return tuple(shape)

    def quantised(self, builder: GraphBuilder, steps: Steps, grid: CodeGrid) -> CodedTensor:
        parts, start = [], 0
        for part in self.parts:
            stop = start + part.shape[self.axis]
            for name, operand in steps:
                operand = operand.reshape((1,) * (len(part.shape) - operand.ndim) + operand.shape)
                part = part.then(name, operand.take(range(start, stop), self.axis, mode="clip"))
            parts.append(part.quantised(builder, grid))
            start = stop
        return builder.concatenate(parts, self.axis)
