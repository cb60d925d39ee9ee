"""The whole numbers that a graph stores and passes on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from unscathed.faults.storage import Integer
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count

INT32 = Integer(-(2**31), 2**31 - 1)


def whole_numbers(what: str, values: Any, low: int, high: int, kind: type, dimensions: int | None = None) -> np.ndarray:
    """A checked copy of an array of integers from `low` to `high`, as the type `kind`."""
    array = np.asarray(values)
    if dimensions not in (None, array.ndim) or array.size == 0 or array.dtype.kind not in "iu":
        form = "an" if dimensions is None else f"a {dimensions}-D"
        raise InputError(f"{what} must be {form} array of integers, not {array.dtype} of shape {array.shape}.")
    if not low <= array.min() <= array.max() <= high:
        raise InputError(f"{what} must lie from {low:,} to {high:,}, but span {array.min()} to {array.max()}.")
    return np.array(array, kind, order="C")


def settle(record: object, **fields: Any) -> None:
    """Replace fields of a frozen record by their checked forms."""
    for name, value in fields.items():
        object.__setattr__(record, name, value)


@dataclass(frozen=True)
class Codes:
    """The format of a signal: whole numbers from `low` to `high` in at most 8 bits, with `zero` standing for 0.

    The codes lie within −128..127 or within 0..255. `bipolar` codes are one bit: 0 stands for −1 and 1 for +1.
    """

    low: int = -128
    high: int = 127
    zero: int = 0
    bipolar: bool = False

    def __post_init__(self) -> None:
        check_count("the lowest code", self.low, -128, 254)
        check_count("the highest code", self.high, max(self.low + 1, 0), 127 if self.low < 0 else 255)
        check_count("a zero point", self.zero, self.low, self.high)
        settle(self, low=int(self.low), high=int(self.high), zero=int(self.zero))
        if self.bipolar and (self.low, self.high, self.zero) != (0, 1, 0):
            raise InputError("bipolar codes are 0 and 1, and have no zero point.")

    @property
    def storage(self) -> Integer:
        return Integer(self.low, self.high)

    @property
    def count(self) -> int:
        return self.high - self.low + 1

    def centred(self, codes: Any) -> Any:
        """What codes count for in a sum of products."""
        return 2 * codes - 1 if self.bipolar else codes - self.zero


BIPOLAR = Codes(0, 1, bipolar=True)


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's weights as the file holds them. A site's index is its flat position in `values`.

    Attributes
    ----------
    values
        The stored codes.
    layout
        A letter for each axis: O for the output channels, I for the input channels of one group, and H and W for
        the window. TFLite has "OHWI", "IHWO" (depthwise, where I is 1 long) and "OI"; ONNX has "OIHW", "OI" and "IO".
    storage
        The range of the codes, which fixes their bits: at most 8.
    zero
        The zero point: one, or one for each output channel. A weight counts for `code − zero`.
    bipolar
        The codes are 0 and 1, and count for −1 and +1.
    """

    values: np.ndarray
    layout: str
    storage: Integer = Integer(-128, 127)  # noqa: RUF009
    zero: Any = 0
    bipolar: bool = False

    def __post_init__(self) -> None:
        if sorted(self.layout) not in (sorted("OI"), sorted("OIHW")):
            raise InputError(f'a layout of weights holds O and I, or O, I, H and W, not "{self.layout}".')
        low, high = self.storage.low, self.storage.high
        Codes(low, high, low if self.bipolar else max(low, 0), self.bipolar)
        check_count("the bits of a weight", self.storage.bits, 1, 8)
        limits.check_limit("the number of weights", np.size(self.values), limits.WEIGHTS)
        kind = np.uint8 if high > 127 else np.int8
        settle(self, values=whole_numbers("weights", self.values, low, high, kind, len(self.layout)))
        zero = whole_numbers("the weights' zero points", self.zero, low, low if self.bipolar else high, np.int32)
        if zero.size not in (1, self.length("O")):
            raise InputError(f"{zero.size:,} zero points do not fit weights with {self.length('O'):,} channels.")
        settle(self, zero=np.broadcast_to(zero.ravel(), self.length("O")).copy())

    def length(self, axis: str) -> int:
        """The length of the axis with this letter, and 1 where there is none."""
        return self.values.shape[self.layout.index(axis)] if axis in self.layout else 1

    @property
    def shaped_zero(self) -> np.ndarray:
        """The zero points, with the axes of `values`."""
        return self.zero.reshape([-1 if axis == "O" else 1 for axis in self.layout])

    def centred(self, values: np.ndarray) -> np.ndarray:
        """What codes count for, as int16, when their first axis is O."""
        if self.bipolar:
            return (2 * values).astype(np.int16) - 1
        return values - self.zero.astype(np.int16).reshape(-1, *[1] * (values.ndim - 1))

    def arranged(self, values: Any, order: str) -> Any:
        """An array or a tensor of the size of `values`, with its axes in an `order` of all four letters."""
        absent = [axis for axis in "HW" if axis not in self.layout]
        whole = values.reshape(*self.values.shape, *[1] * len(absent))
        axes = [[*self.layout, *absent].index(axis) for axis in order]
        return whole.transpose(axes) if isinstance(whole, np.ndarray) else whole.permute(axes)
