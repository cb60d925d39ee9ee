"""Operators on constants, which exporters use to work out shapes and padding."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from unscathed.formats.graphs.builder import Shape
from unscathed.formats.onnx.file import OnnxNode
from unscathed.support import limits
from unscathed.support.errors import InputError


def setting(node: OnnxNode, name: str, given: Any, default: Any = None) -> Any:
    """What older versions of an operator have as an attribute, and newer ones as an input."""
    if given is None:
        return node.attributes.get(name, default)
    if not isinstance(given, np.ndarray) or given.size > 16:
        raise InputError(f'its "{name}" is computed from the data, and only a short constant is supported.')
    return given.ravel().tolist()


def new_shape(node: OnnxNode, shape: Shape, given: Any = None) -> Shape:
    """The shape that a Reshape, Flatten, Squeeze or Unsqueeze gives."""
    # This takes no memory, and lets NumPy check the axes.
    empty = np.broadcast_to(np.False_, shape)
    if node.operator == "Flatten":
        axis = node.attributes.get("axis", 1)
        return prod(shape[:axis]), prod(shape[axis:])
    if node.operator == "Reshape":
        copies = not node.attributes.get("allowzero")
        wanted = setting(node, "shape", given)
        return empty.reshape([shape[at] if copies and not n else n for at, n in enumerate(wanted)]).shape
    axes = setting(node, "axes", given)
    return (np.squeeze if node.operator == "Squeeze" else np.expand_dims)(empty, axes and tuple(axes)).shape


def order_of(node: OnnxNode, rank: int) -> list[int]:
    return node.attributes.get("perm", list(reversed(range(rank))))


def slices_of(node: OnnxNode, rank: int, *given: Any) -> tuple[slice, ...]:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = map(partial(setting, node), names, (*given, None, None, None, None))
    slices = [slice(None)] * rank
    for axis, *each in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True):
        slices[axis] = slice(*each)
    return tuple(slices)


def _room(size: float, *inputs: np.ndarray) -> None:
    """A few bytes of a file can ask for a huge constant."""
    limits.check_limit("the size of a computed constant", size, max([2**16, *(each.size for each in inputs)]))


def _constant(node: OnnxNode) -> np.ndarray:
    ((name, value),) = node.attributes.items()
    if not name.startswith(("value_int", "value_float")) and not isinstance(value, np.ndarray):
        raise InputError("it holds no plain numbers.")
    return np.asarray(value, np.float32 if "float" in name else None)


def _filled(node: OnnxNode, shape: np.ndarray) -> np.ndarray:
    _room(prod(lengths := setting(node, "shape", shape)))
    return np.full(lengths, node.attributes.get("value", np.float32(0)).reshape(()))


def _expanded(node: OnnxNode, values: np.ndarray, shape: np.ndarray) -> np.ndarray:
    _room(prod(lengths := np.broadcast_shapes(values.shape, setting(node, "shape", shape))), values)
    return np.broadcast_to(values, lengths)


def _gathered(node: OnnxNode, values: np.ndarray, index: np.ndarray) -> np.ndarray:
    _room(values.size * index.size)
    return np.take(values, index, node.attributes.get("axis", 0))


def _joined(node: OnnxNode, *parts: np.ndarray) -> np.ndarray:
    _room(sum(part.size for part in parts))
    return np.concatenate(parts, node.attributes["axis"])


def _clipped(node: OnnxNode, values: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
    return values.clip(setting(node, "min", low), setting(node, "max", high)).astype(values.dtype).reshape(values.shape)


def _elementwise(function: Any, node: OnnxNode, *values: np.ndarray) -> np.ndarray:
    _room(np.broadcast(*values).size, *values)
    return function(*values).astype(values[0].dtype)


def _reshaped(node: OnnxNode, values: np.ndarray, given: Any = None) -> np.ndarray:
    return values.reshape(new_shape(node, values.shape, given))


RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_FUNCTIONS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    **{name: getattr(np, name.lower()) for name in ("Sqrt", "Log", "Ceil", "Floor", "Round", "Abs", "Reciprocal")},
}
FOLDED: dict[str, Callable[..., np.ndarray]] = {
    **{name: partial(_elementwise, function) for name, function in _FUNCTIONS.items()},
    **dict.fromkeys(RESHAPES, _reshaped),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Expand": _expanded,
    "Gather": _gathered,
    "Concat": _joined,
    "Clip": _clipped,
    "Cast": lambda node, values: values.astype(node.attributes["to"]),
    "CastLike": lambda node, values, other: values.astype(other.dtype),
    "Transpose": lambda node, values: values.transpose(order_of(node, values.ndim)),
    "Slice": lambda node, values, *given: values[slices_of(node, values.ndim, *given)],
}
