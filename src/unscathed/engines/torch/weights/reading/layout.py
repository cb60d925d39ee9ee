"""Which numbers of a stored tensor an operand holds, and which neurons each of them joins."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.reading.expressions import Derivation, Expression, is_mask
from unscathed.engines.torch.weights.reading.watching import SignalArgument, Use
from unscathed.faults.sites import Axes


class Operand(NamedTuple):
    """An argument by which a call weighs its input, and its `axes` if they are known.

    A `known` operator takes each number as one weight. Any other may take codes in a packed form.
    """

    expression: Expression
    use: Use
    axes: Axes | None = None
    known: bool = True

    @property
    def signals(self) -> list[SignalArgument]:
        return operators.parts_of(self.use.arguments, SignalArgument)


def operands_of(use: Use) -> list[Operand]:
    name, values = operators.name_of(use.operator), list(use.arguments.values())
    found: list[tuple[object, Axes | None]]
    if name in operators.PRODUCTS:
        left, right = (values[place] for place in operators.PRODUCTS[name])
        found = [(left, _of_matrix(left.shape, -2)), (right, _of_matrix(right.shape, -1))]
        if isinstance(left, Expression) and isinstance(right, Expression):
            found = [(left, None), (right, None)]
    elif name in operators.CONVOLUTIONS:
        found = [(values[1], Axes(int(use.arguments["transposed"]), use.arguments["groups"]))]
    elif name in operators.LOOKUPS:
        table = values[0]
        is_table = len(table.shape) > 1 and getattr(table, "dtype", None) not in (torch.int64, torch.int32, torch.bool)
        layouts = {2: Axes(1), 3: Axes(1, table.shape[0])} if is_table and name != "gather" else {}
        found = [(table, layouts.get(len(table.shape)))] if is_table else []
    elif operators.is_pointwise(use.operator):
        return _of_pointwise(use, name)
    else:
        return _of_other_operator(use, name)
    return [Operand(each, use, axes) for each, axes in found if isinstance(each, Expression)]


def _of_matrix(shape: torch.Size, target: int) -> Axes | None:
    if len(shape) < 2:
        return None
    return Axes(len(shape) + target, shape[0] if len(shape) == 3 else 1)


def _of_other_operator(use: Use, name: str) -> list[Operand]:
    """A fused layer, or an operator of some library. Each matrix that its signature calls nothing else weighs."""
    if name in operators.NO_PRODUCTS or name.endswith("_norm"):
        return []
    found = []
    for argument, value in use.arguments.items():
        for each in operators.parts_of(value, Expression):
            matrix = _is_matrix(each) or ("weight" in argument and len(each.shape) > 1)
            if matrix and each.size and not any(word in argument.lower() for word in ("mask", "bias", "scale")):
                axes = _of_matrix(each.shape, -1) if "grouped_mm" in name else None
                found.append(Operand(each, use, axes, known=name == "weight_int8pack_mm"))
    return found


def _of_pointwise(use: Use, name: str) -> list[Operand]:
    """In `(x[..., None] * w).sum(1)` the targets lie along the axis that the signal lacks."""
    found = []
    for each in operators.parts_of(use.arguments, Expression):
        if _is_matrix(each) and each.size > 1 and all(each.rank):
            signal = (1,) * len(each.shape) + operators.parts_of(use.arguments, SignalArgument)[0].shape
            lacking = [axis for axis, length in enumerate(each.shape) if length > signal[axis - len(each.shape)]]
            if use.multiplied or (use.summed and (lacking or name == "mul")):
                found.append(Operand(each, use, Axes(lacking[0]) if len(lacking) == 1 else None))
    return found


def _is_matrix(expression: Expression) -> bool:
    return sum(length > 1 for length in expression.shape) > 1


def positions(way: Derivation, start: Expression, end: Expression, *, masked: bool = False) -> torch.Tensor | None:
    """For each number of `end`, one more than its flat position in `start`. None where a step mixes them.

    It is 0 for a number from elsewhere and, with `masked`, for one that a fixed mask takes away.
    """
    found: dict[Expression, torch.Tensor] = {start: torch.arange(1, start.shape.numel() + 1).int().view(start.shape)}
    for step in way.steps[way.steps.index(start) + 1 : way.steps.index(end) + 1]:
        before = [each for each in step.carried if each in found]
        if not before:
            continue
        if step.name in operators.MOVES and "dtype" not in step.arguments:
            found[step] = _moved(way, step, found, masked)
        elif step.operator and (
            operators.is_pointwise(step.operator) or (before[0].shape == step.shape and not masked)
        ):
            if "dtype" in step.arguments and before[0].shape != step.shape:
                return None
            first, *others = (found[each].expand(step.shape) for each in before)
            for other in others if masked else ():
                if ((first > 0) & (other > 0) & (first != other)).any():
                    return None
                first = torch.maximum(first, other)
            found[step] = first
            if masked and (mask := _mask_of(way, step)) is not None:
                found[step] = found[step] * mask.cpu()
        else:
            return None
    return found.get(end)


def _moved(way: Derivation, step: Expression, found: dict[Expression, torch.Tensor], masked: bool) -> torch.Tensor:
    data = operators.parts_of(next(iter(step.arguments.values())), Expression)
    if step.name in ("tril", "triu") and not masked:
        return found[data[0]]

    def value_of(each: Expression) -> torch.Tensor:
        if each in data:
            return found[each] if each in found else torch.zeros(each.shape, dtype=torch.int32)
        return way.value(each).cpu()

    return step.computed(value_of)


def _mask_of(way: Derivation, step: Expression) -> torch.Tensor | None:
    """Where a step lets the weights through, if it multiplies by a mask or selects by one."""
    if step.name not in ("mul", "where", "masked_fill"):
        return None
    for argument, each in step.arguments.items():
        if isinstance(each, Expression) and not each.sources & way.source.sources and each.shape.numel() > 1:
            if step.name == "mul" and is_mask(value := way.value(each)):
                return value != 0
            if argument in ("condition", "mask"):
                through = argument == "condition" and step.arguments["self"] in way.steps
                return way.value(each) == through
    return None


def existing(ways: list[Derivation], start: Expression) -> torch.Tensor | None:
    """The flat positions in `start` of the weights that no mask takes away. None if that is all of them."""
    if not all(
        any(step.name in ("tril", "triu") or _mask_of(way, step) is not None for step in way.steps) for way in ways
    ):
        return None
    reached = torch.zeros(2, start.shape.numel() + 1, dtype=torch.bool)
    for way in ways:
        for masked in (False, True):
            if (found := positions(way, way.source, way.operand, masked=masked)) is None:
                return None
            reached[int(masked), found.reshape(-1).long()] = True
    absent = (reached[0] & ~reached[1])[1:]
    return torch.nonzero(~absent)[:, 0] if absent.any() else None


def axes_in(shape: torch.Size, found: torch.Tensor | None, axes: Axes | None) -> Axes | tuple[np.ndarray, np.ndarray]:
    """The `axes` of an operand, for the tensor of `shape` whose positions were `found` in it.

    Where no one axis of that tensor holds the targets, the result is the target and the source of each weight.
    """
    if found is None or axes is None or not shape or not found.any():
        return Axes()
    if found.shape == shape and _varying(shape, found) == [[axis] * (n > 1) for axis, n in enumerate(shape)]:
        return axes
    varying = _varying(shape, found)
    targets, blocks = varying[axes.target], varying[axes.grouped] if axes.groups > 1 else []
    others = {axis for place, each in enumerate(varying) if place != axes.target for axis in each}
    if not targets:
        # One target. It lies along an axis of length 1, if there is one.
        return Axes(shape.index(1)) if 1 in shape else Axes()
    if len(targets) == 1 and targets[0] not in others:
        # An axis that the operand does not span is one of several matrices, such as those of experts.
        spare = [axis for axis, length in enumerate(shape) if length > 1 and axis not in others | {*targets}]
        if len(blocks) == 1 and shape[blocks[0]] % axes.groups == 0:
            return Axes(targets[0], axes.groups, blocks[0])
        return Axes(targets[0], shape[spare[0]], spare[0]) if len(shape) == 3 and len(spare) == 1 else Axes(targets[0])
    if found.numel() != prod(shape) or not found.all():
        return Axes()
    order = found.reshape(-1).argsort().numpy()
    target, source = np.divmod(np.arange(found.numel()), found.numel() // found.shape[axes.target])
    moved = [found.shape[axes.target], *(n for axis, n in enumerate(found.shape) if axis != axes.target)]
    target, source = (np.moveaxis(each.reshape(moved), 0, axes.target).reshape(-1)[order] for each in (target, source))
    return target, source


def _varying(shape: torch.Size, found: torch.Tensor) -> list[list[int]]:
    """For each axis of the operand, the axes of the stored tensor that change along it."""
    corner: list[Any] = [0] * found.ndim if found[(0,) * found.ndim] else torch.nonzero(found)[0].tolist()
    varying = []
    for axis in range(found.ndim):
        line = found[(*corner[:axis], slice(None), *corner[axis + 1 :])].numpy()
        places = np.unravel_index(line[line > 0] - 1, shape)
        varying.append([stored for stored, each in enumerate(places) if np.ptp(each)])
    return varying
