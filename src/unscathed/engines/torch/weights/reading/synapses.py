"""From the operands that hold one stored tensor's numbers to its group of synapses."""

from typing import Any, NamedTuple

import numpy as np
import torch

from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.handles import WeightHandle, handle_of
from unscathed.engines.torch.weights.intercepting import CodePath, ComputedHandle, changes_nothing
from unscathed.engines.torch.weights.packed_int4 import packed_int4_handle
from unscathed.engines.torch.weights.reading.codes import WeightCodes, codes_of, not_understood
from unscathed.engines.torch.weights.reading.expressions import Derivation, Expression
from unscathed.engines.torch.weights.reading.layout import Operand, axes_in, existing, positions
from unscathed.engines.torch.weights.stored import StoredTensor
from unscathed.faults.sites import Axes, Group, Kind
from unscathed.faults.storage import Float, Integer
from unscathed.support.broadcasting import narrowest


class Synapses(NamedTuple):
    """A group's handle and, if it is quantised, the step that holds its codes."""

    handle: WeightHandle
    codes: Expression | None = None


def synapses_of(stored: StoredTensor, uses: list[tuple[Operand, Derivation]]) -> Synapses:
    name, homes = stored.name, tuple(stored.homes)
    # The use whose axes are known tells the layout; of a tied embedding and output layer, the latter.
    uses = sorted(uses, key=lambda each: (each[0].axes is None, operators.name_of(each[0].use.operator) == "embedding"))
    (operand, way), ways = uses[0], [way for _, way in uses]
    if operators.name_of(operand.use.operator) == operators.PACKED_INT4:
        _, _, block, scales = operand.use.arguments.values()
        return Synapses(packed_int4_handle(name, homes, stored.tensor, block, way.value(scales)), way.source)
    for each, _ in uses:
        if not each.known and not each.expression.dtype.is_floating_point:
            raise not_understood(name, f"they go to {each.use.operator}, which may take them in a packed form")
    _refuse_codebook(name, way)
    every = [codes_of(each, name) for each in ways]
    kept, codes = existing(ways, way.source), every[0]
    if not any(every):
        layout = _layout(stored.tensor.shape, positions(way, way.source, way.operand), operand.axes)
        handle = handle_of(name, homes, stored.tensor, **layout)
        return Synapses(handle if handle.kept is not None else handle.pruned(kept))
    if codes is None or not all(_same(way, codes, *each) for each in zip(ways, every, strict=True)):
        raise not_understood(name, "forward() rounds it for one use and otherwise, or not at all, for another")
    zero = np.asarray(codes.zero)
    if codes.step is way.source and not np.any(zero % 1):
        layout = _layout(stored.tensor.shape, positions(way, way.source, way.operand), operand.axes)
        held = isinstance(codes.storage, Integer) and np.all((codes.storage.low <= zero) & (zero <= codes.storage.high))
        if held or not zero.any():
            handle = handle_of(name, homes, stored.tensor, storage=codes.storage, zero=narrowest(zero), **layout)
            return Synapses(handle.pruned(kept), codes.step)
    computed = _computed(stored, way, operand, codes)
    return Synapses(computed.pruned(kept if computed.whole_shape == stored.tensor.shape else None), codes.step)


def _layout(shape: torch.Size, places: torch.Tensor | None, axes: Axes | None) -> dict[str, Any]:
    found = axes_in(shape, places, axes)
    return {"axes": found} if isinstance(found, Axes) else {"grid": found}


def _refuse_codebook(name: str, way: Derivation) -> None:
    for step in way.steps[1:]:
        table = step.carried[0].size
        if step.name in operators.LOOKUPS and table <= 2**12 and any(each.size > table for each in step.parents):
            raise not_understood(name, "it is a codebook, from which stored numbers pick the weights")


def _same(way: Derivation, codes: WeightCodes, other_way: Derivation, other: WeightCodes | None) -> bool:
    if other is None or other.storage != codes.storage or _steps(way, codes.step) != _steps(other_way, other.step):
        return False
    return torch.equal(codes.values, other.values)


def _steps(way: Derivation, last: Expression) -> tuple[tuple[str, torch.Size], ...]:
    """The path of an intercepted tensor. It stays where it is through calls that change it in place."""
    steps: list[tuple[str, torch.Size]] = []
    step = last
    while step is not way.source:
        before = way.before(step)[-1]
        in_place = {"self", "out"} & set(operators.written_names(step.operator)) if step.operator else ()
        if step is last or not (
            in_place or not step.operator or changes_nothing(step.operator, before.shape, step.shape)
        ):
            steps.append((step.name, step.shape))
        step = before
    return tuple(reversed(steps))


def _computed(stored: StoredTensor, way: Derivation, operand: Operand, codes: WeightCodes) -> ComputedHandle:
    """The codes have the order and the shape of the stored tensor if there is one for each of its numbers."""
    shape, order, values = codes.values.shape, None, codes.values
    zero = torch.as_tensor(codes.zero).expand(shape)
    places = positions(way, way.source, codes.step)
    if shape.numel() < stored.tensor.numel():
        raise not_understood(stored.name, "forward() rounds it one part at a time")
    if places is not None and shape.numel() == stored.tensor.numel():
        order = places.reshape(-1).long() - 1
        back = order.argsort() if (order.diff() != 1).any() else slice(None)
        order, shape = None if isinstance(back, slice) else order, stored.tensor.shape
        values, zero = (each.reshape(-1)[back].view(shape) for each in (values, zero))
        layout = _layout(shape, positions(way, way.source, way.operand), operand.axes)
    else:
        # Codes that are unpacked take the shape that the module gives them next.
        later = (each for each in way.steps[way.steps.index(codes.step) :] if each.name in ("view", "unsafe_view"))
        shape = next((each.shape for each in later if each.shape.numel() == shape.numel()), shape)
        values, zero = values.reshape(shape), zero.reshape(shape)
        layout = _layout(shape, positions(way, codes.step, way.operand), operand.axes)
    group = Group(stored.name, Kind.SYNAPSE, values.numpy(), codes.storage, zero=narrowest(zero.numpy()), **layout)
    end, scale, offset = _first_float(way, codes, needed=not isinstance(codes.storage, Float))
    joins = end is codes.step and end.name == "mul" and isinstance(codes.storage, Integer)
    path = CodePath(_steps(way, end), scale, offset, order, joins)
    if not path.steps:
        raise not_understood(stored.name, "its zero point is none of its codes")
    falling = _falling(way, codes) if order is None and shape == stored.tensor.shape else None
    return ComputedHandle(
        group, tuple(stored.homes), stored.tensor, path=path, codes=values, dtype=end.dtype, falling=falling
    )


def _first_float(way: Derivation, codes: WeightCodes, *, needed: bool) -> tuple[Expression, Any, Any]:
    """The step whose result is replaced, with its scale and offset. Only floats can hold a zero between two codes."""
    step = codes.step
    floats = (each for each in way.steps[way.steps.index(step) :] if each.dtype.is_floating_point)
    end = next(floats, step) if needed else step
    places = positions(way, step, end)
    if end is step or places is None or not torch.equal(places.reshape(-1), torch.arange(1, places.numel() + 1).int()):
        if step.dtype.is_floating_point or not torch.as_tensor(codes.zero).remainder(1).any():
            return step, codes.scale, codes.offset
        raise not_understood(str(way.source.stored and way.source.stored.name), "its zero point is none of its codes")
    device = way.value(step).device
    at = [way.value_with(end, {step: codes.at_step(torch.full(step.shape, code)).to(device)}) for code in (0.0, 1.0)]
    scale, offset = (torch.from_numpy(narrowest(each.float().cpu().numpy())) for each in (at[1] - at[0], at[0]))
    return end, scale, offset


def _falling(way: Derivation, codes: WeightCodes) -> torch.Tensor | None:
    """Where the codes fall as the master rises, as under a negative norm scale that is folded in."""
    master = way.value(way.source)
    if not master.is_floating_point():
        return None
    top = master.abs().max()
    low, high = (way.value_with(codes.step, {way.source: end.expand(master.shape)}).float() for end in (-top, top))
    return (high < low).cpu().reshape(master.shape) if (high < low).any() else None
