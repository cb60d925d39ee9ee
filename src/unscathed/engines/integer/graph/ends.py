"""How data becomes a graph's codes, and how its last layer becomes the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.activations import halves_away
from unscathed.engines.integer.graph.codes import Codes, settle
from unscathed.engines.integer.graph.layers import Signal
from unscathed.engines.integer.graph.reading import DataReading, RealRange
from unscathed.support.errors import InputError, check_choice

# Operations in float32, in order: each the name of a NumPy function, and a number or an array that broadcasts.
Arithmetic = Sequence[tuple[str, Any]]
_INVERSES = {"add": np.subtract, "subtract": np.add, "multiply": np.divide, "divide": np.multiply}
ARITHMETIC = tuple(_INVERSES)


def _checked(steps: Arithmetic) -> Arithmetic:
    checked = tuple((operation, np.array(operand, np.float32)) for operation, operand in steps)
    for operation, operand in checked:
        check_choice("operation", operation, ARITHMETIC)
        if not np.isfinite(operand).all() or (operation == "divide" and not operand.all()):
            raise InputError("a scale or an offset is not finite, or divides by 0.")
    return checked


def check_fit(steps: Arithmetic, shape: tuple[int, ...]) -> None:
    for _, operand in steps:
        if operand.ndim > len(shape) or any(
            n not in (1, m) for n, m in zip(operand.shape[::-1], shape[::-1], strict=False)
        ):
            raise InputError(f"scales or offsets of shape {operand.shape} do not fit shape {shape}.")


def _applied(steps: Arithmetic, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
        for operation, operand in steps:
            getattr(np, operation)(values, operand, out=values)
    return values


@dataclass(frozen=True, eq=False)
class GraphInput:
    """Integers are taken as codes. Floats x are quantised: code = clamp(round(steps(x)) + the zero point).

    Attributes
    ----------
    steps
        Float32 arithmetic, which usually ends with ("divide", scale).
    rounding
        "even" or "away" for where halves go; "even-with-zero" to add the zero point first, as QONNX does. Bipolar
        codes are 1 where steps(x) ≥ 0. With None nothing is quantised, and floats must be whole codes too.
    reading
        For a model from a file: what the user's data means.
    """

    name: str
    shape: tuple[int, ...]
    codes: Codes
    steps: Arithmetic = ()
    rounding: str | None = None
    reading: DataReading | None = None

    def __post_init__(self) -> None:
        check_choice("rounding of inputs", self.rounding, (None, "even", "away", "even-with-zero"))
        settle(self, steps=_checked(self.steps))

    def encoded(self, inputs: Any) -> np.ndarray:
        """The codes of a batch, shape (samples, *shape), as int8 or, past 127, as uint8."""
        rows, (low, high) = np.asarray(inputs), (self.codes.low, self.codes.high)
        if self.reading:
            rows = self.reading.arranged(rows, self.shape)
        if rows.ndim < 2 or len(rows) == 0 or not self._fits(rows.shape[1:]):
            wanted = f"rows of {self.shape[0]} inputs" if len(self.shape) == 1 else f"samples of shape {self.shape}"
            hint = " One sample needs a first axis of 1." if rows.shape == self.shape else ""
            raise InputError(f"the network takes {wanted}, but the data has shape {rows.shape}.{hint}")
        rows = rows.reshape(len(rows), *self.shape)
        if self.reading:
            rows = self.reading.meant(rows, self.codes, self._real_range())
        if rows.dtype.kind == "f" and self.rounding:
            rows = self._quantised(rows)
        elif not (
            rows.dtype.kind in "biuf"
            and low <= rows.min() <= rows.max() <= high
            and (rows.dtype.kind != "f" or np.all(rows == np.rint(rows)))
        ):
            remedy = "Give real values as floats." if self.rounding else "A model's encoder makes them."
            span = f"from {low} to {high}".replace("-", "−")
            raise InputError(f"this network takes whole numbers {span} as its codes. {remedy}")
        return rows.astype(np.uint8 if high > 127 else np.int8, copy=False)

    def _real_range(self) -> RealRange | None:
        if not self.rounding:
            return None
        ends = self.codes.centred(np.array([self.codes.low, self.codes.high])).reshape(2, *[1] * len(self.shape))
        with np.errstate(all="ignore"):
            for operation, operand in reversed(self.steps):
                ends = _INVERSES[operation](ends, operand)
        return RealRange(float(ends.min()), float(ends.max()))

    def _fits(self, shape: tuple[int, ...]) -> bool:
        """Flat rows fit, and so do axes of length 1 more or fewer. Axes in another order would scramble an image."""
        given, own = ([length for length in each if length != 1] for each in (shape, self.shape))
        return prod(given) == prod(own) and (given == own or min(len(given), len(own)) <= 1)

    def _quantised(self, rows: np.ndarray) -> np.ndarray:
        values = _applied(self.steps, rows)
        if np.isnan(values).any():
            raise InputError("the data holds NaN, which has no code. Fill in or drop those samples.")
        if self.codes.bipolar:
            return values >= 0
        if self.rounding == "even-with-zero":
            codes = np.rint(values + np.float32(self.codes.zero))
        elif self.rounding == "even":
            codes = np.rint(values) + self.codes.zero
        else:
            codes = halves_away(values) + self.codes.zero
        return codes.clip(self.codes.low, self.codes.high)


@dataclass(frozen=True, eq=False)
class GraphOutput:
    """The codes or the accumulators of the layer `source`, as int64 or, through float32 `steps`, as float32.

    Dequantising is (("subtract", zero point), ("multiply", scale)).
    """

    source: str
    steps: Arithmetic = ()

    def __post_init__(self) -> None:
        settle(self, steps=_checked(self.steps))

    @staticmethod
    def shape(signal: Signal) -> tuple[int, ...]:
        """One sample's outputs are flat, unless several of the layer's axes are longer than 1."""
        return signal.shape if max(signal.shape) < prod(signal.shape) else (prod(signal.shape),)

    def decoded(self, values: np.ndarray, signal: Signal) -> np.ndarray:
        """The outputs for that layer's `values[..., flat position]`, with their `shape` for the last axis."""
        shape = (*values.shape[:-1], *self.shape(signal))
        if not self.steps:
            return values.astype(np.int64, copy=False).reshape(shape)
        return _applied(self.steps, values.reshape(-1, *signal.shape)).reshape(shape)
