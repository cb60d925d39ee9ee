"""How a layer's accumulators become codes: by rescaling, or by a table of thresholds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.codes import INT32, Codes, settle, whole_numbers
from unscathed.support.errors import InputError, check_choice, check_count

ROUNDINGS = ("twice-away", "twice-up", "once", "float")


def fixed_point(multiplier: Any) -> tuple[np.ndarray, np.ndarray]:
    """Multipliers as q · 2^(e − 31), with q from 2³⁰ to 2³¹ − 1. Below 2⁻³² both are 0."""
    fraction, exponent = np.frexp(np.asarray(multiplier, np.float64))
    mantissa = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carry = mantissa >> 31
    kept = exponent + carry >= -31
    return (mantissa >> carry) * kept, (exponent + carry) * kept


def halves_away(values: Any) -> Any:
    """The nearest whole numbers, with halves away from zero."""
    return np.trunc(values + np.copysign(0.5, values, dtype=np.float64))


def wrapped(values: Any) -> Any:
    """64-bit integers as a 32-bit register holds them."""
    return ((values + 2**31) & (2**32 - 1)) - 2**31


def rescaled(sums: Any, mantissa: Any, exponent: Any, rounding: str) -> Any:
    """`sums` times the multiplier that `fixed_point` gave, by a rounding other than "float".

    All three are 64-bit arrays, or all three tensors.
    """
    left, right = exponent.clip(min=0), (-exponent).clip(min=0)
    if rounding == "once":
        return wrapped((sums * mantissa + (1 << (30 - exponent))) >> (31 - exponent))
    high = (wrapped(sums << left) * mantissa + 2**30) >> 31
    half = (1 << right) >> 1
    return (high + half - 1 * ((high < 0) & (right > 0)) * (rounding == "twice-away")) >> right


@dataclass(frozen=True, eq=False)
class Rescale:
    """code = clamp(round(accumulator · multiplier) + the output's zero point).

    The accumulator wraps at 32 bits, and so does the sum with the zero point, except after "float".

    Attributes
    ----------
    multiplier
        s_in · s_w / s_out as the runtime computes it: one, or one for each output channel.
    rounding
        With q and e from `fixed_point`, and h = ((accumulator << max(e, 0)) · q + 2³⁰) >> 31:
        "twice-away" is h / 2^max(−e, 0) with halves away from zero, and "twice-up" the same with halves up;
        "once" is (accumulator · q + 2^(30 − e)) >> (31 − e);
        "float" is rint(float32(accumulator) · float32(multiplier)).
        A tuple gives each output channel its own, out of the first three.
    clamp
        The lowest and the highest code, as a fused ReLU or ReLU6 sets them. By default they are the output's.
    """

    multiplier: Any
    rounding: str | tuple[str, ...] = "twice-away"
    clamp: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        for rounding in self.roundings:
            check_choice("rounding", rounding, ROUNDINGS if isinstance(self.rounding, str) else ROUNDINGS[:-1])
        multiplier = np.array(self.multiplier, np.float64).ravel()
        if not np.all((multiplier >= 0) & (multiplier < 2**29)):
            raise InputError("the scales must give multipliers from 0 to 2^29.")
        settle(self, multiplier=multiplier)

    @cached_property
    def fixed(self) -> tuple[np.ndarray, np.ndarray]:
        return fixed_point(self.multiplier)

    @property
    def roundings(self) -> np.ndarray:
        """One name, or one for each channel."""
        return np.atleast_1d(self.rounding)

    def ends(self, output: Codes) -> tuple[int, int]:
        return (int(self.clamp[0]), int(self.clamp[1])) if self.clamp else (output.low, output.high)

    def check(self, channels: int, output: Codes) -> None:
        if not {len(self.multiplier), len(self.roundings)} <= {1, channels}:
            raise InputError(f"its scales or roundings do not fit {channels:,} channels.")
        if output.bipolar:
            raise InputError("bipolar outputs need a threshold.")
        low, high = self.clamp or self.ends(output)
        check_count("the low end of a clamp", low, output.low, output.high)
        check_count("the high end of a clamp", high, low, output.high)


@dataclass(frozen=True, eq=False)
class Thresholds:
    """code = the output's lowest code + the number of thresholds that the accumulator reaches (≥).

    The accumulator saturates at 32 bits.

    Attributes
    ----------
    table
        Ascending int32, shape (1 or output channels, the output's highest code − its lowest).
    falling
        One truth value, or one for each row of the table: there it is −accumulator that must reach the thresholds.
    """

    table: np.ndarray
    falling: Any = False

    def __post_init__(self) -> None:
        table = whole_numbers("thresholds", self.table, INT32.low, INT32.high, np.int32, 2)
        if np.any(table[:, 1:] < table[:, :-1]):
            raise InputError("each channel's thresholds must ascend.")
        if np.size(self.falling) not in (1, len(table)):
            raise InputError("each row of thresholds must either rise or fall.")
        settle(self, table=table, falling=np.broadcast_to(np.ravel(self.falling), len(table)).astype(np.bool_))

    def check(self, channels: int, output: Codes) -> None:
        if len(self.table) not in (1, channels) or self.table.shape[1] != output.count - 1:
            raise InputError(
                f"thresholds of shape {self.table.shape} do not fit {channels:,} channels of {output.count} codes."
            )
