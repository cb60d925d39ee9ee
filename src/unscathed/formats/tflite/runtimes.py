"""How each runtime of TFLite files rounds. Every formula gives codes before they are clamped."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unscathed.engines.integer.graph.activations import fixed_point, halves_away, rescaled
from unscathed.support import limits
from unscathed.support.errors import InputError

f32 = np.float32


class Quantisation(NamedTuple):
    """A code stands for (code − zero) · scale. The scale is a float32, so a product of scales is rounded as in C."""

    scale: np.float32
    zero: int

    def code_of(self, value: float) -> int:
        return self.zero + int(halves_away(np.clip(f32(value) / self.scale, -1e6, 1e6)))


def _times(values: np.ndarray, multiplier: Any, rounding: str = "twice-away") -> np.ndarray:
    return rescaled(values, *fixed_point(multiplier), rounding)


def _halved(values: np.ndarray, times: Any) -> np.ndarray:
    """Divided by 2^times, with halves away from zero."""
    return halves_away(values / 2.0**times).astype(np.int64)


@dataclass(frozen=True)
class MicroRuntime:
    """TFLite Micro. The others are written as what they change."""

    def input(self, scale: np.float32) -> tuple[tuple[tuple[str, Any], ...], str]:
        """The steps and the rounding that quantise a float input."""
        return (("divide", scale),), "away"

    def rounding(self, kind: str, channels: int) -> Any:
        """The rounding of a "conv", a "grouped" or "depthwise" one, or a "dense" layer."""
        return "twice-away"

    def multiplier(self, source: Quantisation, weights: np.ndarray, output: Quantisation) -> np.ndarray:
        return float(source.scale) * weights.astype(np.float64) / float(output.scale)

    def add(self, a: np.ndarray, b: np.ndarray, scales: tuple[Any, Any], output: Quantisation) -> np.ndarray:
        """Here and below, `a`, `b` and `x` are codes less their zero point."""
        twice = 2 * float(max(scales))
        total = _times(a << 20, float(scales[0]) / twice) + _times(b << 20, float(scales[1]) / twice)
        return _times(total, twice / 2**20 / float(output.scale)) + output.zero

    def multiply(self, a: np.ndarray, b: np.ndarray, scales: tuple[Any, Any], output: Quantisation) -> np.ndarray:
        return _times(a * b, float(scales[0]) * float(scales[1]) / float(output.scale)) + output.zero

    def mean(self, sums: np.ndarray, cells: int, source: Quantisation, output: Quantisation) -> np.ndarray:
        mantissa, exponent = fixed_point(float(source.scale) / float(output.scale))
        shift = min(cells.bit_length() - 1, 31 + exponent)
        centred = sums - cells * source.zero
        return rescaled(centred, (mantissa << shift) // cells, exponent - shift, "twice-away") + output.zero

    def image_mean(
        self, channels: int, sums: np.ndarray, cells: int, source: Quantisation, output: Quantisation
    ) -> Any:
        """A mean over height and width that keeps those axes. The result may have a row for each channel."""
        return self.mean(sums, cells, source, output)

    def convert(self, size: int, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        """From int8 to uint8, or back. The result may have a row for each of the tensor's `size` positions."""
        return _times(x, float(source.scale) / float(output.scale)) + output.zero

    def requantise(self, size: int, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        return self.convert(size, x, source, output)

    def leaky_relu(self, slope: np.float32, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        below, above = source.scale * slope / output.scale, source.scale / output.scale
        return np.where(x < 0, _times(x, below), _times(x, above)) + output.zero

    def relu6(self, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        # This kernel never looks at the output's scale.
        return (x + source.zero).clip(source.zero, source.code_of(6))

    def curve(self, function: Any, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        """A logistic or a tanh."""
        return halves_away(function(x * float(source.scale)) / float(output.scale)) + output.zero


@dataclass(frozen=True)
class ReferenceRuntime(MicroRuntime):
    """LiteRT's reference kernels."""

    def rounding(self, kind: str, channels: int) -> Any:
        return "once" if kind == "dense" else "twice-away"

    def multiply(self, a: np.ndarray, b: np.ndarray, scales: tuple[Any, Any], output: Quantisation) -> np.ndarray:
        return _times(a * b, scales[0] * scales[1] / output.scale) + output.zero

    def relu6(self, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        return relu(x, source, output).clip(max=output.code_of(6))

    def curve(self, function: Any, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        return halves_away(function(f32(x) * source.scale) * (1 / output.scale)) + output.zero


@dataclass(frozen=True)
class OptimisedRuntime(ReferenceRuntime):
    """LiteRT's optimised kernels on x86-64. Their vector loops round halves up, and their scalar tails away from 0."""

    def input(self, scale: np.float32) -> tuple[tuple[tuple[str, Any], ...], str]:
        return (("multiply", 1 / scale),), "even"

    def rounding(self, kind: str, channels: int) -> Any:
        if kind == "grouped":
            return "twice-away"
        return _by_channel(channels, 8) if kind == "depthwise" else "twice-up"

    def add(self, a: np.ndarray, b: np.ndarray, scales: tuple[Any, Any], output: Quantisation) -> np.ndarray:
        # This kernel wraps at 16 bits before it clamps.
        return super().add(a, b, scales, output).astype(np.int16)

    def multiply(self, a: np.ndarray, b: np.ndarray, scales: tuple[Any, Any], output: Quantisation) -> np.ndarray:
        if np.abs(codes := super().multiply(a, b, scales, output)).max() >= 2**15:
            raise InputError("its scales make LiteRT's optimised kernel overflow. Choose another rounding rule.")
        return codes

    def image_mean(
        self, channels: int, sums: np.ndarray, cells: int, source: Quantisation, output: Quantisation
    ) -> Any:
        multiplier = source.scale / (f32(cells) * output.scale)
        offset = output.zero - halves_away(f32(source.zero) * source.scale / output.scale)
        return _vector_loop(channels, sums, multiplier) + offset

    def convert(self, size: int, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        return _vector_loop(size, x, float(source.scale) / float(output.scale)) + output.zero


def _vector_loop(length: int, values: np.ndarray, multiplier: Any) -> np.ndarray:
    """The products at each place of a loop that takes 16 at a time: one row if all are the same, else one each."""
    tables = {rounding: _times(values, multiplier, rounding) for rounding in ("twice-up", "twice-away")}
    if length < 16 or not length % 16 or np.array_equal(tables["twice-up"], tables["twice-away"]):
        return tables["twice-away" if length < 16 else "twice-up"]
    limits.check_limit("the size of its table", length * len(values), limits.SIGNAL)
    return np.array([tables[rounding] for rounding in _by_channel(length, 16)])


def _by_channel(channels: int, lanes: int) -> tuple[str, ...]:
    """One rounding if it serves all channels, and else one for each."""
    tail = channels % lanes
    return ("twice-up",) * (channels - tail) + ("twice-away",) * tail if tail else ("twice-up",)


@dataclass(frozen=True)
class XnnpackRuntime(OptimisedRuntime):
    """LiteRT's default. It leaves an operator to the optimised kernels where the scales are too far apart."""

    def rounding(self, kind: str, channels: int) -> Any:
        return "float"

    def multiplier(self, source: Quantisation, weights: np.ndarray, output: Quantisation) -> np.ndarray:
        return source.scale * weights / output.scale

    def add(self, a: np.ndarray, b: np.ndarray, scales: tuple[Any, Any], output: Quantisation) -> np.ndarray:
        ratios = np.array(scales, f32) / output.scale
        if not 2**-10 <= ratios.min() <= ratios.max() < 2**8:
            return super().add(a, b, scales, output)
        shift = 21 - int(np.frexp(ratios.max())[1])
        first, second = np.rint(np.ldexp(ratios, shift)).astype(np.int64)
        return ((a * first + b * second + (1 << (shift - 1))) >> shift) + output.zero

    def multiply(self, a: np.ndarray, b: np.ndarray, scales: tuple[Any, Any], output: Quantisation) -> np.ndarray:
        if not 2**-16 <= (ratio := scales[0] * scales[1] / output.scale) < 2**8:
            return super().multiply(a, b, scales, output)
        return np.rint(f32(a * b) * ratio) + output.zero

    def mean(self, sums: np.ndarray, cells: int, source: Quantisation, output: Quantisation) -> np.ndarray:
        ratio = source.scale / output.scale / f32(cells)
        return np.rint(f32(sums) * ratio + (f32(output.zero) - f32(source.zero * cells) * ratio))

    def image_mean(
        self, channels: int, sums: np.ndarray, cells: int, source: Quantisation, output: Quantisation
    ) -> Any:
        return self.mean(sums, cells, source, output)

    def requantise(self, size: int, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        if not 2**-8 <= (ratio := source.scale / output.scale) <= 2**7:
            return super().requantise(size, x, source, output)
        return _in_256ths(x, ratio) + output.zero

    def leaky_relu(self, slope: np.float32, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        ratio = source.scale / output.scale
        if not all(2**-8 <= abs(each) <= 2**7 for each in (ratio, ratio * slope)):
            return super().leaky_relu(slope, x, source, output)
        return _in_256ths(x, np.where(x < 0, ratio * slope, ratio)) + output.zero

    def curve(self, function: Any, x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
        return np.rint(function(f32(x) * source.scale) * (1 / output.scale) + f32(output.zero))


def _in_256ths(x: np.ndarray, ratio: Any) -> np.ndarray:
    return (x * np.rint(256 * ratio).astype(np.int64) + 128) >> 8


RUNTIMES = {
    "tflite-micro": MicroRuntime(),
    "litert-reference": ReferenceRuntime(),
    "litert": OptimisedRuntime(),
    "xnnpack": XnnpackRuntime(),
}


def average(sums: np.ndarray, cells: int) -> np.ndarray:
    return halves_away(sums / cells)


def relu(x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
    return _times(x, source.scale / output.scale).clip(min=0) + output.zero


def hard_swish(x: np.ndarray, source: Quantisation, output: Quantisation) -> np.ndarray:
    """x · clamp(x / 3, −1, 1) mapped to 0..1, in 16-bit fixed point with seven more bits than the codes have."""

    def times(values: np.ndarray, mantissa: Any) -> np.ndarray:
        return (values * min((mantissa + 2**15) >> 16, 2**15 - 1) + 2**14) >> 15

    def held(values: np.ndarray) -> np.ndarray:
        return values.clip(-(2**15), 2**15 - 1)

    fine, scale = x << 7, source.scale / 128
    mantissa, exponent = fixed_point(scale / f32(3 / 32768))
    if exponent > 0:
        gate = held(2 * times(held(fine << min(exponent - 1, 16)), mantissa))
    else:
        gate = _halved(times(fine, mantissa), -exponent)
    mantissa, exponent = fixed_point(scale / output.scale)
    return _halved(np.trunc(((gate + 2**15) >> 1) * times(fine, mantissa) / 2**15), -exponent) + output.zero
