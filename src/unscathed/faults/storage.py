"""How a value is held in memory, bit by bit."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from unscathed.support.errors import check_choice

ENCODINGS = ("twos-complement", "sign-magnitude")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")


@dataclass(frozen=True)
class Integer:
    """Whole numbers from `low` to `high` in the fewest bits that hold them; unsigned if `low` ≥ 0."""

    low: int
    high: int
    encoding: str = "twos-complement"

    def __post_init__(self) -> None:
        check_choice("encoding", self.encoding, ENCODINGS)

    @property
    def bits(self) -> int:
        if self.low >= 0:
            return max(1, self.high.bit_length())
        lowest = -self.low if self.encoding == "sign-magnitude" else -self.low - 1
        return max(lowest, self.high).bit_length() + 1

    def encode(self, values: np.ndarray) -> np.ndarray:
        whole = values.astype(np.int64)
        if self.encoding == "sign-magnitude":
            whole = np.abs(whole) | ((whole < 0) << (self.bits - 1))
        return (whole & ((1 << self.bits) - 1)).astype(np.uint64)

    def decode(self, words: np.ndarray) -> np.ndarray:
        """Every word has a value, even one outside `low`..`high`: a ternary weight can become −2."""
        whole = words.astype(np.int64) & ((1 << self.bits) - 1)
        if self.low >= 0:
            return whole
        sign = 1 << (self.bits - 1)
        if self.encoding == "sign-magnitude":
            return np.where(whole & sign, sign - whole, whole)
        return (whole ^ sign) - sign

    def __str__(self) -> str:
        return f"{self.bits}-bit {'unsigned' if self.low >= 0 else self.encoding}"


@dataclass(frozen=True)
class Float:
    """An IEEE format, bfloat16, or one of `FLOAT8`. Narrow formats are handled as the float32 values they equal."""

    name: str = "float32"

    @property
    def bits(self) -> int:
        return 8 if self.name in FLOAT8 else int(self.name[-2:])

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The nearest values of this format, with a finite one beyond its range held to that range."""
        top = float(ml_dtypes.finfo(self.name).max)
        return np.where(np.isfinite(values), np.clip(values, -top, top), values).astype(self.name).astype(values.dtype)

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.name == "bfloat16":
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint64)
        return values.astype(self.name, copy=False).view(f"uint{self.bits}").astype(np.uint64)

    def decode(self, words: np.ndarray) -> np.ndarray:
        if self.name == "bfloat16":
            return (words.astype(np.uint32) << 16).view(np.float32)
        values = words.astype(f"uint{self.bits}").view(self.name)
        return values.astype(np.float32) if self.name in FLOAT8 else values

    def __str__(self) -> str:
        return self.name


Storage = Integer | Float
