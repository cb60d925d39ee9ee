"""Float tensors between two quantisers. Each is kept as a formula, which the next quantiser turns into layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.special import erf, expit, ndtr

from unscathed.engines.integer.graph.ends import ARITHMETIC, Arithmetic
from unscathed.formats.graphs.builder import CodedTensor, GraphBuilder, Shape, all_codes
from unscathed.formats.onnx.quantisers import CodeGrid
from unscathed.support.broadcasting import narrowest
from unscathed.support.errors import InputError

f32 = np.float32
# Each step is the name of a function of the values and of a float32 operand, and that operand.
Steps = tuple[tuple[str, np.ndarray], ...]
_FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    **{name: getattr(np, name) for name in (*ARITHMETIC, "maximum", "minimum")},
    "relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "sigmoid": lambda x, _: expit(x, dtype=np.float64).astype(f32),
    "tanh": lambda x, _: np.tanh(x, dtype=np.float64).astype(f32),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x, dtype=np.float64), x).astype(f32),
    "erf": lambda x, _: erf(x, dtype=np.float64).astype(f32),
    "hardswish": lambda x, _: x * (x * f32(1 / 6) + f32(0.5)).clip(0, 1),
    "gelu": lambda x, _: (x * ndtr(x, dtype=np.float64)).astype(f32),
}
_CURVES = ("hardswish", "gelu", "erf", "sigmoid", "tanh", "elu", "relu")
NO_QUANTISER = "Give each convolution, matrix product, add and average a quantiser on its inputs and after it."


def applied(steps: Steps, values: np.ndarray) -> np.ndarray:
    for name, operand in steps:
        values = _FUNCTIONS[name](values, operand)
    return values


def reshaped(operand: np.ndarray, shape: Shape, new: Shape) -> np.ndarray:
    """An operand for a tensor of this shape, as one for the same tensor in a `new` shape."""
    return narrowest(np.broadcast_to(operand, shape).reshape(new)) if operand.ndim else operand


def is_uniform(steps: Steps) -> bool:
    """Whether the steps do the same to every position."""
    return all(operand.size == 1 for _, operand in steps)


def is_monotone(steps: Steps) -> bool:
    return not any(
        name in ("hardswish", "gelu") or (name in ("relu", "elu") and np.any(operand < 0)) for name, operand in steps
    )


def arithmetic(builder: GraphBuilder, steps: Steps, shape: Shape, where: str) -> Arithmetic:
    """The steps as the ends of a graph take them."""
    for name, _ in steps:
        if name not in ARITHMETIC:
            what = "clamp or ReLU" if name in ("maximum", "minimum") else name
            raise InputError(f"it has a {what} on floats {where}, where only scaling and shifting are supported.")
    return [(name, builder.sample_operand(operand, shape)) for name, operand in steps]


class Formula(ABC):
    """Where a float tensor comes from. It has a `shape`."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def quantised(self, builder: GraphBuilder, steps: Steps, grid: CodeGrid) -> CodedTensor:
        """Add the layers that give the codes of `steps` applied to it."""

    def as_output(self, builder: GraphBuilder) -> tuple[CodedTensor, Steps]:
        """The integers that it is made of, and the steps that give it from them."""
        raise InputError("its last add, pool or concatenation computes with floats. Quantise the model's output.")


@dataclass(frozen=True, eq=False)
class Dequantised(Formula):
    """Codes, less their zero point, times `scale`. `kernel` is that of their `CodeGrid`."""

    tensor: CodedTensor
    scale: np.float32
    kernel: str | None = None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def lift(self) -> int:
        return 128 if self.kernel == "uint8" and self.tensor.codes.low < 0 else 0

    def table(self, steps: Steps = ()) -> np.ndarray:
        """The value of each code along the first axis, and after that the axes of the tensor."""
        codes = self.tensor.codes
        return applied(steps, f32(codes.centred(all_codes(codes))).reshape(-1, *[1] * len(self.shape)) * self.scale)

    def quantised(self, builder: GraphBuilder, steps: Steps, grid: CodeGrid) -> CodedTensor:
        shape = np.broadcast_shapes((1,) * len(self.shape), *(operand.shape for _, operand in steps))
        axes = [axis - len(shape) for axis, length in enumerate(shape) if length > 1]
        if len(axes) > 1:
            raise InputError(f"its constants differ along more than one axis. {NO_QUANTISER}")
        if axes:
            builder.sample_operand(np.empty(shape), self.shape)
            builder.spend(256 * prod(shape))
        table = grid(self.table(steps))
        names = {name for name, _ in steps}
        kind = next((name for name in _CURVES if name in names), "requantise")
        kind = "relu" if names and names <= {"maximum", "minimum"} else kind
        return builder.lookup(kind, self.tensor, table.reshape(len(table), -1).T, grid.codes, *axes)

    def as_output(self, builder: GraphBuilder) -> tuple[CodedTensor, Steps]:
        codes = self.tensor.codes
        steps = [("multiply", 2), ("subtract", 1)] if codes.bipolar else [("subtract", codes.zero)]
        return self.tensor, tuple((name, np.array(n, f32)) for name, n in (*steps, ("multiply", self.scale)))


class PendingMove(NamedTuple):
    """A reshape, a transposition, a slice, padding or a max pool of floats, which is done on their codes instead.

    Attributes
    ----------
    before
        `before(name, operand)` is the operand with which a step gives the same when it comes before the move. It is
        None if there is none.
    suits
        Whether moving codes gives the same as moving the values in this table of `Dequantised`.
    """

    apply: Callable[[GraphBuilder, CodedTensor], CodedTensor]
    before: Callable[[str, np.ndarray], np.ndarray | None]
    suits: Callable[[np.ndarray, CodedTensor], Any] = lambda table, tensor: True
    keeps_order: bool = False


@dataclass(frozen=True, eq=False)
class RealTensor:
    """`formula`, then the `steps`, then the `moves`, which leave it in `shape`."""

    formula: Formula
    shape: Shape
    steps: Steps = ()
    moves: tuple[PendingMove, ...] = ()

    @classmethod
    def of(cls, formula: Formula) -> "RealTensor":
        return cls(formula, formula.shape)

    def then(self, name: str, operand: Any = 0) -> "RealTensor":
        operand = np.asarray(operand, f32)
        if np.isnan(operand).any() or np.broadcast_shapes(operand.shape, self.shape) != self.shape:
            raise InputError(f"a constant of shape {operand.shape} holds NaN, or does not fit shape {self.shape}.")
        operand = narrowest(operand)
        operand = operand.reshape(()) if operand.size == 1 else operand
        for move in reversed(self.moves):
            if (operand := move.before(name, operand)) is None:
                raise InputError("it changes floats that were padded, sliced or pooled. Quantise them before that.")
        return replace(self, steps=(*self.steps, (name, operand)))

    def moved(self, builder: GraphBuilder, move: PendingMove) -> "RealTensor":
        if (source := self._by_table()) and move.suits(source.table(self.steps).ravel(), source.tensor):
            source = replace(source, tensor=move.apply(builder, source.tensor))
            return RealTensor(source, source.shape, self.steps)
        return replace(self, shape=builder.shape_after(move.apply, self.shape), moves=(*self.moves, move))

    def _by_table(self) -> Dequantised | None:
        plain = is_uniform(self.steps) and not self.moves
        return self.formula if plain and isinstance(self.formula, Dequantised) else None

    def as_table(self) -> tuple[Dequantised, np.ndarray]:
        """The codes that it is one function of, and the value for each code."""
        if not (source := self._by_table()):
            raise InputError(f"it takes floats that are not quantised. {NO_QUANTISER}")
        return source, source.table(self.steps).ravel()

    def as_codes(self) -> Dequantised:
        """It as a multiple of codes, which is what weights can be applied to."""
        source, table = self.as_summands()
        if table is not None:
            raise InputError(f"it takes floats that are not quantised. {NO_QUANTISER}")
        return source

    def as_summands(self) -> tuple[Dequantised, np.ndarray | None]:
        """`as_table`, but without the table where it is just a multiple of its codes."""
        source, table = self.as_table()
        plain = source.table().ravel()
        factor = np.abs(table).max() / np.abs(plain).max()
        if not factor > 0 or not np.allclose(table, plain * factor, 1e-6, 0):
            return replace(source, kernel=None), table
        return replace(source, scale=source.scale * factor, kernel=None if self.steps else source.kernel), None

    def quantised(self, builder: GraphBuilder, grid: CodeGrid) -> CodedTensor:
        tensor = builder.reshape(self.formula.quantised(builder, self.steps, grid), self.formula.shape)
        for move in self.moves:
            tensor = move.apply(builder, tensor)
        return tensor

    def as_output(self, builder: GraphBuilder) -> tuple[CodedTensor, Arithmetic]:
        if not all(move.keeps_order for move in self.moves):
            raise InputError("it ends by moving or pooling floats. Quantise the model's output.")
        tensor, steps = self.formula.as_output(builder)
        # Accumulators cannot be reshaped by a layer, so they keep their own shape.
        tensor = builder.reshape(tensor, self.shape) if tensor.codes else tensor
        steps = tuple(
            (name, reshaped(operand, self.formula.shape, tensor.shape)) for name, operand in steps + self.steps
        )
        return tensor, arithmetic(builder, steps, tensor.shape, "at its end")
