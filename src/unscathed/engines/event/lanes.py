"""Vectors of 128 samples as Numba values.

LLVM maps them to whatever SIMD registers the machine has. A `mask` holds one bit a lane and is stored
as two uint64 words; `lanes` hold one number a lane. Arrays are addressed flat, in whole vectors.

Only AVX-512 has registers for masks. Elsewhere LLVM would take a vector of bits apart one by one, so there
a mask stays two words, and is widened by shuffling its bytes to their lanes and testing a bit in each.

Numba's cache does not notice edits here: delete the `__pycache__` folders after one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from unscathed.support.processor import has_feature

LANES = 128
_MASK_REGISTERS, _AVX2 = has_feature("avx512bw"), has_feature("avx2")

_BYTE, _SHORT = ir.IntType(8), ir.IntType(16)
_BITS = ir.VectorType(ir.IntType(1), LANES)
_STORED = ir.IntType(LANES) if _MASK_REGISTERS else ir.VectorType(ir.IntType(64), 2)
_HELD = _BITS if _MASK_REGISTERS else _STORED
# The 16-bit lanes of one AVX2 register.
_PART = 16


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


class _Mask(types.Type):
    def __init__(self) -> None:
        super().__init__("LaneMask")


_MASK = _Mask()


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Any) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


@register_model(_Mask)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, mask: Any) -> None:
        super().__init__(manager, mask, _HELD)


def _vector(element: Any, values: Any) -> Any:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


def _pick(builder: Any, first: Any, places: Any, second: Any = None) -> Any:
    """Elements of two vectors by their places. The second is all 0 unless given."""
    second = ir.Constant(first.type, None) if second is None else second
    return builder.shuffle_vector(first, second, _vector(ir.IntType(32), places))


def _joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        places = range(2 * parts[0].type.count)
        parts = [_pick(builder, low, places, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _own_bits(builder: Any, mask: Any) -> list[Any]:
    """A mask as 16-bit lanes, a register at a time: above 0 where it is set, else 0."""
    octets = builder.bitcast(mask, ir.VectorType(_BYTE, LANES // 8))
    bits = _vector(_SHORT, [1 << lane % 8 for lane in range(_PART)])
    parts = []
    for first in range(0, LANES, _PART):
        places = [place for lane in range(first, first + _PART) for place in (lane // 8, LANES // 8)]
        parts.append(builder.and_(builder.bitcast(_pick(builder, octets, places), bits.type), bits))
    return parts


def _condition(builder: Any, mask: Any) -> Any:
    if _MASK_REGISTERS:
        return mask
    bits = _joined(builder, _own_bits(builder, mask))
    return builder.icmp_signed("!=", bits, ir.Constant(bits.type, None))


def _shorts_where(builder: Any, mask: Any, amounts: Any) -> Any:
    """16-bit amounts where the mask is set and 0 elsewhere, which AVX2 gives in one instruction."""
    part = ir.VectorType(_SHORT, _PART)
    sign = cgutils.get_or_insert_function(builder.module, ir.FunctionType(part, [part, part]), "llvm.x86.avx2.psign.w")
    parts = [
        builder.call(sign, [_pick(builder, amounts, range(place * _PART, (place + 1) * _PART)), bits])
        for place, bits in enumerate(_own_bits(builder, mask))
    ]
    return _joined(builder, parts)


def _address(context: Any, builder: Any, signature: Any, args: Any, vector: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [index])


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: Any) -> Any:
    """`value` as lanes: as it is, or one number in every lane."""
    if isinstance(given, _Lanes):
        return value
    blank = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, given, lanes.dtype), ir.IntType(32)(0))
    return _pick(builder, first, [0] * LANES, blank)


def _at_least(builder: Any, lanes: Any, left: Any, right: Any) -> Any:
    compare = builder.fcmp_ordered if isinstance(lanes.dtype, types.Float) else builder.icmp_signed
    return compare(">=", left, right)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, signature, args, vector), align=1)

    return _Lanes(array.dtype)(array, index), code


@intrinsic
def load_mask(_: Any, words: Any, index: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = builder.load(_address(context, builder, signature, args, _STORED), align=1)
        return builder.bitcast(stored, _HELD)

    return _MASK(words, index), code


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store lanes or a mask."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = builder.bitcast(args[2], _STORED) if value == _MASK else args[2]
        builder.store(stored, _address(context, builder, signature, args, stored.type), align=1)

    return types.none(array, index, value), code


@intrinsic
def add_where(_: Any, mask: Any, lanes: Any, amount: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        add = builder.fadd if isinstance(lanes.dtype, types.Float) else builder.add
        amounts = _spread(context, builder, args[2], amount, lanes)
        if _MASK_REGISTERS:
            return builder.select(args[0], add(args[1], amounts), args[1])
        if _AVX2 and lanes.dtype == types.int16:
            return add(args[1], _shorts_where(builder, args[0], amounts))
        return add(args[1], builder.select(_condition(builder, args[0]), amounts, ir.Constant(amounts.type, None)))

    return lanes(mask, lanes, amount), code


@intrinsic
def zero_where(_: Any, mask: Any, lanes: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_condition(builder, args[0]), ir.Constant(args[1].type, None), args[1])

    return lanes(mask, lanes), code


@intrinsic
def zero_from(_: Any, lanes: Any, bound: Any) -> Any:
    """`zero_where(reaches(lanes, bound), lanes)`, without narrowing the mask and widening it again."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        reached = _at_least(builder, lanes, args[0], _spread(context, builder, args[1], bound, lanes))
        return builder.select(reached, ir.Constant(args[0].type, None), args[0])

    return lanes(lanes, bound), code


@intrinsic
def reaches(_: Any, lanes: Any, bound: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        reached = _at_least(builder, lanes, args[0], _spread(context, builder, args[1], bound, lanes))
        return builder.bitcast(reached, _HELD)

    return _MASK(lanes, bound), code


@intrinsic
def raised_to(_: Any, lanes: Any, bound: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floor = _spread(context, builder, args[1], bound, lanes)
        return builder.select(_at_least(builder, lanes, args[0], floor), args[0], floor)

    return lanes(lanes, bound), code


@intrinsic
def worth_adding(_: Any, mask: Any) -> Any:
    """False for an empty mask, on machines where asking takes less time than adding nothing."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _MASK_REGISTERS:
            return cgutils.true_bit
        word = builder.bitcast(args[0], ir.IntType(LANES))
        return builder.icmp_unsigned("!=", word, word.type(0))

    return types.boolean(mask), code


@intrinsic
def either(_: Any, left: Any, right: Any) -> Any:
    return _MASK(left, right), lambda context, builder, signature, args: builder.or_(*args)


@intrinsic
def both(_: Any, left: Any, right: Any) -> Any:
    return _MASK(left, right), lambda context, builder, signature, args: builder.and_(*args)


@intrinsic
def every_lane(_: Any) -> Any:
    return _MASK(), lambda context, builder, signature, args: builder.bitcast(ir.IntType(LANES)(-1), _HELD)


@intrinsic
def no_lane(_: Any) -> Any:
    return _MASK(), lambda context, builder, signature, args: ir.Constant(_HELD, None)
