"""Vectors of 128 samples as Numba values.

LLVM maps them to whatever SIMD registers the machine has. A `mask` holds one bit a lane and is stored
as two uint64 words; `lanes` hold one number a lane. Arrays are addressed flat, in whole vectors.

Numba's cache does not notice edits here: delete the `__pycache__` folders after one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 128
_BITS = ir.VectorType(ir.IntType(1), LANES)
_WORD = ir.IntType(LANES)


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
        super().__init__(manager, mask, _BITS)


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
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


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
        return builder.bitcast(
            builder.load(_address(context, builder, signature, args, _WORD), align=1), _BITS
        )

    return _MASK(words, index), code


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store lanes or a mask."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = builder.bitcast(args[2], _WORD) if value == _MASK else args[2]
        builder.store(stored, _address(context, builder, signature, args, stored.type), align=1)

    return types.none(array, index, value), code


@intrinsic
def add_where(_: Any, mask: Any, lanes: Any, amount: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        add = builder.fadd if isinstance(lanes.dtype, types.Float) else builder.add
        return builder.select(
            args[0], add(args[1], _spread(context, builder, args[2], amount, lanes)), args[1]
        )

    return lanes(mask, lanes, amount), code


@intrinsic
def zero_where(_: Any, mask: Any, lanes: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], ir.Constant(args[1].type, None), args[1])

    return lanes(mask, lanes), code


@intrinsic
def reaches(_: Any, lanes: Any, bound: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _at_least(builder, lanes, args[0], _spread(context, builder, args[1], bound, lanes))

    return _MASK(lanes, bound), code


@intrinsic
def raised_to(_: Any, lanes: Any, bound: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floor = _spread(context, builder, args[1], bound, lanes)
        return builder.select(_at_least(builder, lanes, args[0], floor), args[0], floor)

    return lanes(lanes, bound), code


@intrinsic
def either(_: Any, left: Any, right: Any) -> Any:
    return _MASK(left, right), lambda context, builder, signature, args: builder.or_(*args)


@intrinsic
def both(_: Any, left: Any, right: Any) -> Any:
    return _MASK(left, right), lambda context, builder, signature, args: builder.and_(*args)


@intrinsic
def every_lane(_: Any) -> Any:
    return _MASK(), lambda context, builder, signature, args: builder.bitcast(_WORD(-1), _BITS)


@intrinsic
def no_lane(_: Any) -> Any:
    return _MASK(), lambda context, builder, signature, args: ir.Constant(_BITS, None)
