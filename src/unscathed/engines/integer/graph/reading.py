"""What a user's data means to a model from a file. Data that could mean two things is refused.

The reading follows from the settings and the type of the array alone. The values can only get a batch refused, so no
sample's codes depend on its batch.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from unscathed.engines.integer.graph.codes import Codes
from unscathed.support.errors import InputError, check_choice

INPUTS = ("codes", "real", "pixels")
LAYOUTS = ("NCHW", "NHWC")
_CHOICE = (
    "Say what they are with --set inputs=... (inputs= in Python): codes for the model's own integers, real for the "
    "values that it was trained on, or pixels for 0 to 255 that stand for 0 to 1."
)
# Quantised data spreads over many codes. Whole numbers that span fewer than this are counts or flags.
_SPREAD_OF_CODES = 32


class RealRange(NamedTuple):
    """The real values that an input's lowest and highest code stand for."""

    low: float
    high: float

    def holds(self, rows: np.ndarray, room: float = 0.01) -> np.ndarray:
        """Which values lie inside, with `room` times the width to spare at each end."""
        spare = room * (self.high - self.low)
        return (rows >= self.low - spare) & (rows <= self.high + spare)


@dataclass(frozen=True)
class DataReading:
    """The user's settings, and what the file says of its input.

    Attributes
    ----------
    inputs
        One of `INPUTS`. By default integers are codes, and floats are real values.
    layout
        The order of the data's axes, if the user gave it.
    channels_first, takes_floats
        Whether the file's own input is NCHW, and whether it is a float.
    """

    inputs: str | None = None
    layout: str | None = None
    channels_first: bool = False
    takes_floats: bool = False

    def __post_init__(self) -> None:
        for name, known in (("inputs", INPUTS), ("layout", LAYOUTS)):
            if (value := getattr(self, name)) is not None:
                check_choice(name, value, known)

    def arranged(self, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Rows with their axes in the order of the model's input `shape`, if they can be."""
        if len(shape) < 2 or rows.ndim < 2 or prod(rows.shape[1:]) != prod(shape):
            return rows
        channels, sides = (shape[0], shape[1:]) if self.channels_first else (shape[-1], shape[:-1])
        own, other = ("NCHW", "NHWC") if self.channels_first else ("NHWC", "NCHW")
        turned = (*sides, channels) if self.channels_first else (channels, *sides)
        given = _long(rows.shape[1:])
        if self.layout == other:
            if len(given) > 1 and given != _long(turned):
                raise InputError(f"in {other}, samples have shape {turned}, but the data has shape {rows.shape}.")
            return np.moveaxis(rows.reshape(len(rows), *turned), *((-1, 1) if self.channels_first else (1, -1)))
        if self.layout is None and len(given) == 1 and len(_long(shape)) > 2:
            raise InputError(
                f"the model takes images of shape {shape}, and flat rows do not say in which order their pixels come. "
                "Give the data that shape, or say with --set layout=NHWC or layout=NCHW (layout= in Python)."
            )
        if given == _long(turned) != _long(shape):
            raise InputError(
                f"the model takes samples of shape {shape} ({own}), but the data has shape {rows.shape}. If that is "
                f"{other}, say so with --set layout={other} (layout= in Python)."
            )
        return rows

    def meant(self, rows: np.ndarray, codes: Codes, real: RealRange | None) -> np.ndarray:
        """The rows as integers if they are codes, and as floats if they are real values."""
        if rows.dtype.kind not in "biuf" or (rows.dtype.kind == "f" and np.isnan(rows).any()):
            return rows
        low, high = float(rows.min()), float(rows.max())
        whole = rows.dtype.kind != "f" or bool(np.all(rows == np.rint(rows)))
        could_be_codes = whole and codes.low <= low and high <= codes.high
        data = f"the data holds {'whole ' * whole}numbers from {low:g} to {high:g} as {rows.dtype}"
        own = f"the model's codes run from {codes.low} to {codes.high}"
        if self.inputs == "codes" or (real is None and self.inputs is None):
            if not could_be_codes:
                raise InputError(f"{data}, but {own}.")
            return rows.astype(np.int16)
        if real is None:
            raise InputError("the file does not say what its input's codes stand for, so it takes codes only.")
        if self.inputs == "real":
            return rows.astype(np.float32, copy=False)
        if self.inputs == "pixels":
            if low < 0 or high > 255 or (high <= 1 and not whole):
                raise InputError(f"{data}, but pixels run from 0 to 255.")
            return rows.astype(np.float32) / np.float32(255)
        same = could_be_codes and np.allclose(real, (codes.low, codes.high))
        if rows.dtype.kind == "f":
            doubt = _doubt_about_floats(rows, codes, real, could_be_codes and not same)
        else:
            doubt = "" if same else self._doubt_about_integers(rows, codes, real, could_be_codes)
        if doubt:
            raise InputError(f"{data}, and {own}, which stand for {real.low:.4g} to {real.high:.4g}. {doubt} {_CHOICE}")
        return rows

    def _doubt_about_integers(self, rows: np.ndarray, codes: Codes, real: RealRange, could_be_codes: bool) -> str:
        if not could_be_codes or (rows.dtype == np.uint8 and codes.low < 0):
            return "Integers are taken as codes, and these cannot be."
        if not self.takes_floats and rows.dtype == (np.int8 if codes.low < 0 else np.uint8):
            return ""
        # Zeros fit both readings, and test data may pass the range that the model was calibrated on.
        if np.count_nonzero(real.holds(rows) & (rows != 0)) > 0.9 * np.count_nonzero(rows):
            return "They could be either."
        # One quantiser serves all channels, so raw colours that the model wants normalised are nearly, but not, codes.
        colour = rows.ndim == 4 and rows.shape[1 if self.channels_first else -1] == 3
        as_they_are = np.allclose(real, (0, 1), atol=1e-3)
        if self.takes_floats and rows.dtype == np.uint8 and colour and not as_they_are:
            return "The file takes floats, and these could be raw pixels, which are not yet normalised."
        return ""


def _doubt_about_floats(rows: np.ndarray, codes: Codes, real: RealRange, could_be_codes: bool) -> str:
    spread = float(rows.max()) - float(rows.min())
    if could_be_codes and (spread >= _SPREAD_OF_CODES or not real.holds(rows).all()):
        return "Floats are taken as real values, but these could be codes, as a table gives them."
    if real.holds(rows, 4).mean() < 0.95:
        return "Floats are taken as real values, but many of these lie far outside that range."
    few_codes = codes.count > 127 and spread < (real.high - real.low) / 32
    if few_codes and len(np.unique(rows.flat[:100_000])) > 32:
        return "Floats are taken as real values, but these would all fall on a few codes, so they may need scaling."
    return ""


def _long(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
