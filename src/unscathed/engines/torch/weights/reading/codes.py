"""Finding the codes between a stored tensor and its operand, with their range and their zero point.

Nothing here knows a quantiser by name. A step holds codes if its values are whole, the operand is those values times a
scale plus an offset, and the stored tensor affects the operand in no other way. Each is tried by computing it.
"""

from typing import Any, NamedTuple

import torch

from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.handles import as_values
from unscathed.engines.torch.weights.reading.expressions import Derivation, Expression
from unscathed.engines.torch.weights.reading.layout import positions
from unscathed.faults.storage import FLOAT8, Float, Integer, Storage
from unscathed.support.errors import InputError

_HUGE = 1e9


class WeightCodes(NamedTuple):
    """The `values` of the codes in the shape of the `step` that has them, where that is `offset` + `scale` × values."""

    step: Expression
    values: torch.Tensor
    storage: Storage
    zero: Any = 0
    scale: Any = 1.0
    offset: Any = 0.0

    def at_step(self, values: torch.Tensor) -> torch.Tensor:
        return self.offset + self.scale * values


def not_understood(name: str, cause: str) -> InputError:
    return InputError(
        f'the codes of "{name}" cannot be read: {cause}. Faults in its float values would give a wrong figure. '
        "Store the codes in an integer buffer, and compute with (codes − zero point) × scale."
    )


def codes_of(way: Derivation, name: str) -> WeightCodes | None:
    """The codes that a chip would hold. None where the operand is computed from float weights without rounding."""
    source, way = way.source, _up_to_other_weights(way)
    if operators.is_code_type(source.dtype) and not any(map(_unpacks, way.steps)):
        return _with_zero(way, _as_stored(way), name)
    rounding = [step for step in way.steps[1:] if _rounds(step)]
    if not rounding:
        return None
    if any(not step.operator for step in way.steps[1:]):
        raise not_understood(name, "forward() writes them into parts of another tensor")
    if any(way.value(step).is_quantized for step in rounding):
        raise not_understood(name, "forward() makes a tensor of a torch.qint type from it")
    if not _settled_by(way, rounding):
        # As when small weights are dropped, and the others stay as they are.
        if any(step.name not in operators.COMPARISONS | {"sign", "sgn"} for step in rounding):
            raise not_understood(name, "it is rounded, but not to whole numbers with a fixed scale")
        return None
    for step in reversed(way.steps[way.steps.index(rounding[0]) :]):
        if step in rounding and operators.is_quantiser(step.operator) and step.dtype.is_floating_point:
            if not (found := _of_fake_quantiser(way, step)):
                # It is switched off.
                return None
        else:
            found = _of_step(way, step, rounding)
        if found and _settled_by(way, [step]) and _is_affine(way, found):
            return _with_zero(way, found, name)
    raise not_understood(name, "it is rounded, but not to whole numbers with a fixed scale")


def _up_to_other_weights(way: Derivation) -> Derivation:
    """Other weights that are added to the rounded ones, as in a differential pair, are no zero point of theirs."""
    last = max((place for place, step in enumerate(way.steps) if place and _rounds(step)), default=0)
    for step in way.steps[last + 1 :]:
        if step.name in ("add", "sub") and len(before := way.before(step)) < len(step.carried):
            return Derivation(before[0], way.source, way.given)
    return way


def _unpacks(step: Expression) -> bool:
    return step.name in operators.UNPACKINGS or (step.name == "div" and bool(step.arguments.get("rounding_mode")))


def _rounds(step: Expression) -> bool:
    if step.name in ("to_copy", "copy"):
        return operators.is_code_type(step.dtype) and not operators.is_code_type(step.carried[0].dtype)
    named = step.name in operators.ROUNDINGS | operators.COMPARISONS or _unpacks(step)
    return named or bool(step.operator and operators.is_quantiser(step.operator))


def _close(first: torch.Tensor, second: torch.Tensor, size: torch.Tensor) -> bool:
    """Whether two operands differ by no more than the rounding of numbers of that `size`."""
    room = 16 * torch.finfo(first.dtype if first.dtype.is_floating_point else torch.float32).eps
    return bool((first.float() - second.float()).abs().max() <= min(max(room, 1e-5), 0.03) * size.float().abs().max())


def _settled_by(way: Derivation, steps: list[Expression]) -> bool:
    """Whether other stored values leave the operand as it is, so long as these steps keep their values."""
    stored, operand = way.value(way.source), way.value(way.operand)
    other = stored.flip(list(range(stored.ndim))) * (-0.7 if stored.is_floating_point() else 1)
    given = {way.source: other} | {step: way.value(step) for step in steps}
    return _close(way.value_with(way.operand, given), operand, operand)


def _as_stored(way: Derivation) -> WeightCodes:
    stored = way.source.stored
    assert stored
    values, storage = as_values(way.value(way.source))
    span = next(filter(None, map(_declared_span, way.steps)), stored.span)
    if span and isinstance(storage, Integer) and span[0] <= values.min() and values.max() <= span[1]:
        storage = Integer(max(span[0], storage.low), min(span[1], storage.high))
    return WeightCodes(way.source, torch.from_numpy(values), storage)


def _declared_span(step: Expression) -> tuple[int, int] | None:
    low, high = step.arguments.get("quant_min"), step.arguments.get("quant_max")
    return (low, high) if isinstance(low, int) and isinstance(high, int) else None


def _of_fake_quantiser(way: Derivation, step: Expression) -> WeightCodes | None:
    """An operator that rounds and scales back in one. Its arguments say how."""
    arguments, span = step.arguments, _declared_span(step)
    assert span

    def setting(*names: str) -> torch.Tensor:
        value = next(arguments[name] for name in names if name in arguments)
        value = (way.value(value) if isinstance(value, Expression) else torch.tensor(value)).float().cpu().reshape(-1)
        axis = arguments.get("axis", arguments.get("ch_axis", 0)) % len(step.shape)
        return value.view(-1, *[1] * (len(step.shape) - axis - 1))

    scale, zero = setting("scale", "scales"), setting("zero_point", "zero_points")
    zero = zero.round() if "learnable" in step.name else zero
    steps = way.value(step).float().cpu() / scale + zero
    codes = steps.round()
    if (steps - codes).abs().max() > (0.01 if step.dtype.itemsize > 2 else 0.5):
        return None
    return WeightCodes(step, codes.clamp(*span), Integer(*span), 0, scale, -scale * zero)


def _of_step(way: Derivation, step: Expression, rounding: list[Expression]) -> WeightCodes | None:
    """The codes of a step that rounds, limits or joins, if its values are whole. A later zero point does none."""
    joins = len(way.before(step)) > 1 and all(_follows(way, each, rounding) for each in way.before(step))
    if not (step in rounding or joins or step.name in operators.CLAMPS):
        return None
    if step.dtype.is_floating_point and step.dtype.itemsize == 1:
        return WeightCodes(step, way.value(step).float().cpu(), Float(str(step.dtype).removeprefix("torch.")))
    codes = way.value(step).float().cpu()
    # The codes of other masters, of all sizes, tell whole numbers from those of a small float format.
    master = way.value(way.source)
    others = codes
    if master.is_floating_point():
        sizes = torch.logspace(0, -3, master.numel(), device=master.device).view(master.shape)
        others = way.value_with(step, {way.source: sizes * master.abs().max()}).float().cpu()
    if not all(torch.equal(each, each.round()) for each in (codes, others)):
        return _of_float8(way, step, codes, others)
    if codes.abs().max() >= 2**24:
        return None
    low, high = _declared_span(step) or _limits(way, step, int(codes.min()), int(codes.max()))
    if (low, high) == (-1, 1) and codes.all() and not any(each.name == "round" for each in rounding):
        # Binary weights are ±1, stored as 1 and 0.
        return WeightCodes(step, (codes > 0).float(), Integer(0, 1), 0, 2.0, -1.0)
    return WeightCodes(step, codes, Integer(low, high))


def _of_float8(way: Derivation, step: Expression, codes: torch.Tensor, others: torch.Tensor) -> WeightCodes | None:
    """For a quantiser that works out exponents and mantissas itself. Its largest value tells the format."""
    master = way.value(way.source)
    largest = way.value_with(step, {way.source: torch.full_like(master, 1e3) * master.abs().max()}).max()
    for name in FLOAT8:
        dtype = getattr(torch, name)
        if largest == torch.finfo(dtype).max and all(
            torch.equal(each.to(dtype).float(), each) for each in (codes, others)
        ):
            # A format with fewer bits would fit as well, but never set the last one.
            return WeightCodes(step, codes, Float(name)) if (others.to(dtype).view(torch.uint8) & 1).any() else None
    return None


def _follows(way: Derivation, step: Expression, rounding: list[Expression]) -> bool:
    """Whether every way to a step goes through a rounding."""
    rounded = set(rounding)
    for each in way.steps[1:]:
        if all(parent in rounded for parent in way.before(each)):
            rounded.add(each)
    return step in rounded


def _limits(way: Derivation, step: Expression, least: int, most: int) -> tuple[int, int]:
    """The range that the quantiser clamps to, if that fills its bits. Else that of their type, or the fewest bits."""
    low, high = -_HUGE, _HUGE
    for clamp in way.steps[: way.steps.index(step) + 1]:
        for given in way.before(clamp)[:1] if clamp.name in operators.CLAMPS | operators.COMPARISONS else ():
            top = _HUGE if given.dtype.itemsize > 2 else 1e4 if given.dtype.is_floating_point else 0
            value = way.value(given)
            ends = [way.value_with(step, {given: torch.full_like(value, end)}).float() for end in (-top, top)]
            lowest, highest = torch.minimum(*ends), torch.maximum(*ends)
            if top and lowest.min() == lowest.max() <= least and highest.min() == highest.max() >= most:
                low, high = max(low, float(lowest.min())), min(high, float(highest.max()))
    if high - low < 2**16 and 2 ** Integer(int(low), int(high)).bits - (high - low + 1) <= 1:
        return int(low), int(high)
    if step.dtype in (torch.int8, torch.uint8) and step.name == "to_copy":
        return torch.iinfo(step.dtype).min, torch.iinfo(step.dtype).max
    top = 2 ** (Integer(least, most).bits - (least < 0)) - 1
    return (min(least, -top), top) if least < 0 and top else (-1, 1) if least < 0 else (0, top)


def _line(way: Derivation, found: WeightCodes) -> tuple[torch.Tensor, torch.Tensor]:
    """The operand where all codes are 0, and what each step of the codes adds to it."""
    storage = found.storage
    high = min(storage.high, 128) if isinstance(storage, Integer) else 1
    at_zero, at_high = (_operand(way, found, torch.full_like(found.values, end)) for end in (0, high))
    return at_zero.double(), (at_high.double() - at_zero.double()) / high


def _operand(way: Derivation, found: WeightCodes, codes: torch.Tensor) -> torch.Tensor:
    device = way.value(found.step).device
    return way.value_with(way.operand, {found.step: found.at_step(codes).to(device)}).cpu()


def _is_affine(way: Derivation, found: WeightCodes) -> bool:
    places = positions(way, found.step, way.operand)
    if places is None:
        return False
    at_zero, slope = _line(way, found)
    expected = at_zero + slope * found.values.reshape(-1)[(places - 1).long()]
    operand = way.value(way.operand).cpu()
    return _close(operand, expected, torch.maximum(expected.abs(), at_zero.abs()))


def _with_zero(way: Derivation, found: WeightCodes, name: str) -> WeightCodes:
    """With the code at which the operand is 0."""
    if found.step is way.source and all(step.name in operators.MOVES for step in way.steps[1:]):
        return found
    if found.step is way.source and not _is_affine(way, found):
        raise not_understood(name, "the weights are not its codes times a scale")
    at_zero, slope = _line(way, found)
    if not at_zero.any():
        return found
    zeros = torch.where(slope != 0, -at_zero / slope, 0)
    # A zero point is whole or lies between two codes, unless the offset is a float of its own.
    near = (
        max(1e-3, min(0.25, 2 * torch.finfo(way.operand.dtype).eps * float(zeros.abs().max())))
        if (way.operand.dtype.is_floating_point)
        else 1e-3
    )
    for steps in (1, 2):
        if (zeros - (zeros * steps).round() / steps).abs().max() <= near:
            zeros = (zeros * steps).round() / steps
            break
    places = positions(way, found.step, way.operand)
    assert places is not None
    used = (slope != 0) & (places > 0)
    zero = torch.full((found.values.numel(),), float(zeros[used][0]) if used.any() else 0.0)
    zero[places[used].long() - 1] = zeros[used].float()
    return found._replace(zero=zero.view(found.values.shape))
