"""The operators that only move values, so that they can be done on codes wherever the quantiser stands."""

from typing import Any

import numpy as np

from unscathed.engines.integer.graph.layers import MaxPool, Sliding
from unscathed.formats.graphs.builder import CodedTensor, GraphBuilder, Shape, same_padding
from unscathed.formats.onnx.constants import RESHAPES, new_shape, order_of, setting, slices_of
from unscathed.formats.onnx.file import OnnxNode
from unscathed.formats.onnx.reals import PendingMove, is_monotone, reshaped
from unscathed.support.errors import InputError, check_choice, check_count

MOVES = (*RESHAPES, "Transpose", "Slice", "Gather", "Pad", "MaxPool", "GlobalMaxPool", "ReduceMax")


def as_image(shape: Shape) -> Shape:
    """(N, C, H, W), where a series has the height 1."""
    if len(shape) not in (3, 4):
        raise InputError(f"it works on shape {shape}, and only series and images, with channels, are supported.")
    return (*shape[:2], *[1] * (4 - len(shape)), *shape[2:])


def _check_channels_first(node: OnnxNode) -> None:
    if node.attributes.get("channels_last"):
        raise InputError("it has its channels last, as in a file that onnxruntime has optimised. Use the original.")


def sliding_of(node: OnnxNode, shape: Shape, window: Any) -> tuple[tuple[int, int], Sliding, Shape]:
    """The window and the sliding of a convolution or a pool as those on `as_image`, and its output's own sides."""
    sides, settings = as_image(shape)[2:], node.attributes
    rank, mode = len(shape) - 2, settings.get("auto_pad", "NOTSET")
    check_choice("auto_pad", mode, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    _check_channels_first(node)

    def pair(values: Any, fill: int) -> Any:
        if len(values) != rank:
            raise InputError(f"its settings do not fit shape {shape}.")
        return (fill,) * (2 - rank) + tuple(values)

    stride, dilation = (pair(settings.get(name, [1] * rank), 1) for name in ("strides", "dilations"))
    window, pads = pair(window, 1), settings.get("pads", [0] * 2 * rank)
    padding, lengths = [], []
    for side, size, step, gap, *ends in zip(
        sides, window, stride, dilation, pair(pads[:rank], 0), pair(pads[rank:], 0), strict=True
    ):
        check_count("a stride", step)
        if mode != "NOTSET":
            ends = [0, 0] if mode == "VALID" else sorted(same_padding(side, size, step, gap), reverse="LOWER" in mode)
        room = side + sum(ends) - (size - 1) * gap - 1
        # A last window may reach past the end, if it starts inside.
        if settings.get("ceil_mode") and room % step and (room // step + 1) * step < side + ends[0]:
            ends[1], room = ends[1] + -room % step, room + -room % step
        padding += ends
        lengths.append(room // step + 1)
    return window, Sliding(stride, tuple(padding), dilation, channels_first=True), tuple(lengths[-rank:])


def reduced_axes(node: OnnxNode, rank: int, given: Any = None) -> tuple[list[int], bool]:
    """The axes that a global pool or a reduction takes, and whether it keeps them."""
    _check_channels_first(node)
    if "Global" in node.operator:
        return list(range(2, rank)), True
    return setting(node, "axes", given) or list(range(rank)), bool(node.attributes.get("keepdims", 1))


def move_of(node: OnnxNode, shape: Shape, *given: Any) -> PendingMove:
    """The move that one of `MOVES` makes on a tensor of this shape."""
    if node.operator in RESHAPES:
        after = new_shape(node, shape, *given)
        return PendingMove(
            lambda builder, tensor: builder.reshape(tensor, after),
            lambda _, operand: reshaped(operand, after, shape),
            keeps_order=True,
        )
    if node.operator == "Transpose":
        order = order_of(node, len(shape))
        return PendingMove(
            lambda builder, tensor: builder.transpose(tensor, order),
            lambda _, operand: (
                np.array(operand, ndmin=len(shape)).transpose(np.argsort(order)) if operand.ndim else operand
            ),
        )
    if node.operator == "Gather":
        return _picking(node, shape, *given)
    if node.operator == "Slice":
        slices = slices_of(node, len(shape), *given)
        return PendingMove(
            lambda builder, tensor: builder.crop(tensor, slices), lambda _, operand: None if operand.ndim else operand
        )
    return _padding(node, len(shape), *given) if node.operator == "Pad" else _highest(node, shape, *given)


def _picking(node: OnnxNode, shape: Shape, index: Any) -> PendingMove:
    axis, places = node.attributes.get("axis", 0), setting(node, "indices", index)
    if len(places) != 1:
        raise InputError("it takes several positions, and only one is supported.")
    slices, after = [slice(None)] * len(shape), list(shape)
    slices[axis], after[axis % len(shape) : axis % len(shape) + 1] = (
        slice(places[0], places[0] + 1 or None),
        index.shape,
    )
    return PendingMove(
        lambda builder, tensor: builder.reshape(builder.crop(tensor, slices), after or [1]),
        lambda _, operand: None if operand.ndim else operand,
    )


def _padding(node: OnnxNode, rank: int, pads: Any = None, value: Any = None, axes: Any = None) -> PendingMove:
    if (mode := node.attributes.get("mode", "constant")) != "constant":
        raise InputError(f'its mode "{mode}" is not supported.')
    pads, axes = setting(node, "pads", pads), setting(node, "axes", axes) or range(rank)
    fill, widths = np.ravel(setting(node, "value", value, 0))[0], [(0, 0)] * rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = before, after
    # Integers are padded with a code, and floats with a real value.
    is_code = value is not None and value.dtype.kind in "iu"
    if fill and not is_code:
        raise InputError("it pads with another value than 0, which is not supported.")

    def apply(builder: GraphBuilder, tensor: CodedTensor) -> CodedTensor:
        if tensor.codes.bipolar:
            raise InputError("bipolar activations have no code for 0 to pad with.")
        return builder.pad(tensor, widths, int(fill) if is_code else tensor.codes.zero)

    return PendingMove(apply, lambda *_: None, lambda table, tensor: table[tensor.codes.zero - tensor.codes.low] == 0)


def _highest(node: OnnxNode, shape: Shape, given: Any = None) -> PendingMove:
    def apply(builder: GraphBuilder, tensor: CodedTensor) -> CodedTensor:
        def pool(image: CodedTensor, window: tuple[int, int], sliding: Sliding) -> CodedTensor:
            return builder.add("maxpool", MaxPool, [image], window, sliding)

        if node.operator != "MaxPool":
            return builder.reduce(tensor, *reduced_axes(node, len(shape), given), pool)
        window, sliding, sides = sliding_of(node, shape, node.attributes["kernel_shape"])
        return builder.reshape(pool(builder.reshape(tensor, as_image(shape)), window, sliding), (*shape[:2], *sides))

    def before(name: str, operand: np.ndarray) -> np.ndarray | None:
        falls = not is_monotone(((name, operand),)) or (name in ("multiply", "divide") and np.any(operand < 0))
        by_channel = node.operator != "ReduceMax" and set(operand.shape[2 - len(shape) :]) == {1}
        return operand if not falls and (not operand.ndim or by_channel) else None

    return PendingMove(apply, before, lambda table, _: np.all(np.diff(table) >= 0))
