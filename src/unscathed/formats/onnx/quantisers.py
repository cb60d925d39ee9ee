"""The operators that make codes of floats, ONNX's and QONNX's, and the constants that they have quantised."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.codes import BIPOLAR, Codes, Weights
from unscathed.faults.storage import Integer
from unscathed.formats.graphs.builder import Shape, checked_scale
from unscathed.formats.onnx.file import OnnxNode
from unscathed.support.broadcasting import narrowest
from unscathed.support.errors import InputError, check_choice, check_count

f32 = np.float32
_RANGES = {
    "int4": (-8, 7),
    "uint4": (0, 15),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-(2**15), 2**15 - 1),
    "uint16": (0, 2**16 - 1),
    "int32": (-(2**31), 2**31 - 1),
}
_ROUNDING_MODES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ROUND": np.rint,
    "HALF_EVEN": np.rint,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "DOWN": np.trunc,
    "UP": lambda x: np.sign(x) * np.ceil(np.abs(x)),
    "HALF_UP": lambda x: np.sign(x) * np.floor(np.abs(x) + 0.5),
    "HALF_DOWN": lambda x: np.sign(x) * np.ceil(np.abs(x) - 0.5),
}


@dataclass(frozen=True, eq=False)
class CodeGrid:
    """A code stands for (code − zero) · scale, and a bipolar one for ±scale. Scale and zero broadcast to the codes.

    Attributes
    ----------
    rounded
        The codes of float32 values, before they are clamped.
    rounding
        What `GraphInput` calls that function, if it has it.
    kernel
        The type in which onnxruntime's integer kernels would hold the codes. It runs an operator on them if that is
        the same for all inputs and the output. It is None in QONNX.
    """

    storage: Integer
    scale: np.ndarray
    zero: np.ndarray
    rounded: Callable[[np.ndarray], np.ndarray]
    rounding: str | None
    kernel: str | None = None
    bipolar: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if np.isnan(codes := self.rounded(values)).any():
            raise InputError("it computes NaN, so the file is damaged.")
        return codes.astype(np.float64).clip(self.storage.low, self.storage.high).astype(np.int64)

    @property
    def codes(self) -> Codes:
        """The format of activations on this grid."""
        if self.storage.bits > 8:
            name = "int16" if self.storage.bits == 16 else f"{self.storage.bits}-bit"
            raise InputError(f"it has {name} activations, and up to 8 bits are supported.")
        if narrowest(self.scale).size > 1 or narrowest(self.zero).size > 1:
            raise InputError("its activations have a scale for each channel, and only one for all is supported.")
        return BIPOLAR if self.bipolar else Codes(self.storage.low, self.storage.high, int(self.zero.flat[0]))

    @property
    def step(self) -> np.float32:
        """The one scale of activations."""
        return self.scale.flat[0]

    @property
    def lift(self) -> int:
        """What onnxruntime adds to the file's codes."""
        return 128 if self.kernel == "uint8" and self.storage.low < 0 else 0


def _constant(value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray) or not value.size:
        raise InputError("its scales or zero points are computed from the data. Quantise the model statically.")
    return value


def linear_grid(scale: Any, zero: Any, kind: Any, rank: int = 0, axis: int = 0, lifted: bool = False) -> CodeGrid:
    """ONNX's own quantiser, for codes of the type `kind` unless `zero` has a type. Several scales lie on `axis`."""
    name = np.dtype(kind).name if zero is None else _constant(zero).dtype.name
    if name not in _RANGES or _constant(scale).dtype != f32:
        raise InputError(f"it quantises {_constant(scale).dtype} to {name}, and only float32 to integers is supported.")
    if scale.ndim > 1 and scale.size > 1:
        raise InputError("it quantises in blocks, which is not supported.")

    def along_axis(values: np.ndarray) -> np.ndarray:
        if values.size > 1 and not -rank <= axis < rank:
            raise InputError("it has a scale for each channel, where only one for all is supported.")
        return values.reshape([-1 if values.size > 1 and each == axis % rank else 1 for each in range(rank)])

    scale, zero = along_axis(checked_scale(scale)), along_axis(np.array(0) if zero is None else zero.astype(np.int64))
    kernel = "uint8" if lifted and name == "int8" else name
    return CodeGrid(Integer(*_RANGES[name]), scale, zero, lambda x: np.rint(x / scale) + zero, "even", kernel)


def qonnx_grid(node: OnnxNode, *settings: Any) -> CodeGrid:
    """Quant, BipolarQuant or Trunc, with the float32 arithmetic of qonnx's executor."""
    scale, *others = (_constant(each).astype(f32) for each in settings)
    scale, none = checked_scale(scale), np.array(0)
    if node.operator == "BipolarQuant":
        return CodeGrid(BIPOLAR.storage, scale, none, lambda x: x >= 0, "even", bipolar=True)
    zero, bits = others[0], others[-1].item()
    signed, narrow = node.attributes.get("signed", 1), node.attributes.get("narrow", 0)
    check_choice("rounding mode", mode := node.attributes.get("rounding_mode", "ROUND").upper(), _ROUNDING_MODES)
    rounded, bipolar = _ROUNDING_MODES[mode], bits == 1 and bool(signed)
    check_count("a bit width", int(bits) if bits.is_integer() else bits, 1, 32)
    if np.any(zero != np.rint(zero)) or (zero.any() and (bipolar or node.operator == "Trunc")):
        raise InputError("its zero point is not supported.")
    half = 2 ** (int(bits) - 1)
    storage = Integer(narrow - half, half - 1) if signed else Integer(0, 2 * half - 1 - narrow)
    if node.operator == "Trunc":
        if len(others) < 4 or bipolar:
            raise InputError("this version of Trunc does not say its range. Export it with Brevitas 0.12 or later.")
        wider = checked_scale(others[2])
        ratio = 2 ** np.rint(np.log2(wider / scale))
        return CodeGrid(storage, wider, none, lambda x: rounded(np.rint(x / scale) / ratio), None)
    if bipolar:
        return CodeGrid(BIPOLAR.storage, scale, none, lambda x: x / scale >= 0, "even", bipolar=True)
    rounding = "even-with-zero" if rounded is np.rint else None
    return CodeGrid(storage, scale, zero.astype(np.int64), lambda x: rounded(x / scale + zero), rounding)


@dataclass(frozen=True, eq=False)
class QuantisedConstant:
    """Codes in the file's own layout, which an operator sees with their axes in `order`.

    `memory` is the same for constants that the file stores once.
    """

    values: np.ndarray
    grid: CodeGrid
    memory: Hashable
    order: tuple[int, ...]

    @classmethod
    def of(cls, values: np.ndarray, grid: CodeGrid, memory: Hashable) -> "QuantisedConstant":
        check_fit(values.shape, grid)
        return cls(values, grid, memory, tuple(range(values.ndim)))

    @property
    def shape(self) -> Shape:
        return self.values.transpose(self.order).shape

    def real(self) -> np.ndarray:
        centred = 2 * self.values - 1 if self.grid.bipolar else self.values.astype(np.int64) - self.grid.zero
        return np.asarray(centred.astype(f32) * self.grid.scale).reshape(self.values.shape).transpose(self.order)

    def transposed(self, order: list[int]) -> "QuantisedConstant":
        return replace(self, order=tuple(self.order[axis] for axis in order))

    def reshaped(self, shape: Shape) -> "QuantisedConstant":
        def moved(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values, self.values.shape).transpose(self.order).reshape(shape)

        grid = replace(self.grid, scale=narrowest(moved(self.grid.scale)), zero=narrowest(moved(self.grid.zero)))
        return self.of(moved(self.values), grid, self.memory)

    def weights(self, layout: str) -> tuple[Weights, np.ndarray]:
        """As weights whose axes an operator sees as `layout`, and the scale of each output channel."""
        if len(layout) != self.values.ndim:
            raise InputError(f"its weights have shape {self.shape}, which is not supported.")
        if self.grid.storage.bits > 8:
            raise InputError(f"its weights have {self.grid.storage.bits} bits, and up to 8 are supported.")
        own = "".join(layout[self.order.index(axis)] for axis in range(len(layout)))
        parts = []
        for values in (self.grid.scale, self.grid.zero):
            values = narrowest(values.reshape((1,) * (len(own) - values.ndim) + values.shape))
            if values.size != values.shape[own.index("O")]:
                raise InputError("its weights must have one scale and zero point, or one for each output channel.")
            parts.append(values.ravel())
        weights = Weights(self.values, own, self.grid.storage, parts[1], self.grid.bipolar)
        return weights, np.broadcast_to(parts[0], weights.length("O"))


def check_fit(shape: Shape, grid: CodeGrid) -> None:
    if np.prod(np.broadcast_shapes(shape, grid.scale.shape, grid.zero.shape), dtype=float) != np.prod(shape):
        raise InputError(f"its scales or zero points do not fit shape {shape}.")
