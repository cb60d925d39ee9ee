"""Sixteen channels as one Numba value, and memory by its address.

LLVM maps a vector to whatever SIMD registers the machine has. 64-bit numbers come eight to a vector.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

BLOCK = 16

# What Python calls, and what only other kernels do. None of them allocates.
entry = njit(cache=True, nogil=True, _nrt=False, error_model="numpy")
inner = njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

_INT, _LONG = ir.IntType(32), ir.IntType(64)


class _Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, BLOCK // 2 if dtype.bitwidth == 64 else BLOCK
        super().__init__(f"Vector({dtype})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Any) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


def shuffled(builder: Any, first: Any, places: Any, second: Any = None) -> Any:
    """Elements of one vector, or of two laid end to end, by their places."""
    places = list(places)
    order = ir.Constant(ir.VectorType(_INT, len(places)), places)
    return builder.shuffle_vector(first, first if second is None else second, order)


def repeated(builder: Any, value: Any, count: int) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    return shuffled(builder, builder.insert_element(blank, value, _INT(0)), [0] * count)


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    # LLVM may take either term of an address for its base. Where that term is 0, it must not find the access
    # impossible and drop the branch that leads there. llvmlite's `add` does not know this attribute.
    builder.function.attributes.update({"null_pointer_is_valid"})
    return builder.inttoptr(address, kind)


def read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(_pointer(builder, address, kind.as_pointer()), align=1)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address, value.type.as_pointer()), align=1)


def called(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


@intrinsic
def at(_: Any, address: Any, kind: Any) -> Any:
    """Memory as an array of a NumPy type, or of values like the one given."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pointer(builder, args[0], context.get_value_type(signature.return_type))

    return types.CPointer(getattr(kind, "instance_type", kind))(types.int64, kind), code


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ends = (_pointer(builder, address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, *ends, args[2], 1)

    return types.none(types.int64, types.int64, types.int64), code


@intrinsic
def load(_: Any, address: Any, dtype: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return read(builder, args[0], context.get_value_type(signature.return_type))

    return _Vector(dtype.instance_type)(types.int64, dtype), code


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    return types.none(types.int64, vector), lambda context, builder, signature, args: write(builder, *args)


@intrinsic
def spread(_: Any, number: Any, dtype: Any) -> Any:
    """One number in every lane."""
    vector = _Vector(dtype.instance_type)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return repeated(builder, context.cast(builder, args[0], signature.args[0], vector.dtype), vector.count)

    return vector(number, dtype), code


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Bytes to int32 and back, or int32 to float32 and, for whole numbers, back."""
    target = dtype.instance_type
    ways = {types.uint8: "zext", types.float32: "fptosi", types.int32: "trunc" if target == types.uint8 else "sitofp"}

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, ways[vector.dtype])(args[0], context.get_value_type(signature.return_type))

    return _Vector(target)(vector, dtype), code


def _is_below(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
    if dtype == types.float32:
        return builder.fcmp_ordered("<", left, right)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)("<", left, right)


def _lane_by_lane(operation: Callable[..., Any]) -> Any:
    """An intrinsic of two vectors of one type, from `operation(builder, dtype, left, right)`."""

    @intrinsic
    def binary(_: Any, left: Any, right: Any) -> Any:
        return left(left, left), lambda context, builder, signature, args: operation(builder, left.dtype, *args)

    return binary


def _instruction(name: str) -> Any:
    def operation(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        return getattr(builder, f"f{name}" if dtype == types.float32 else name)(left, right)

    return _lane_by_lane(operation)


# Integers wrap.
plus, minus, times, shifted_left, shifted_right = map(_instruction, ("add", "sub", "mul", "shl", "ashr"))
lesser = _lane_by_lane(lambda builder, dtype, a, b: builder.select(_is_below(builder, dtype, a, b), a, b))
greater = _lane_by_lane(lambda builder, dtype, a, b: builder.select(_is_below(builder, dtype, b, a), a, b))
saturating_plus = _lane_by_lane(lambda builder, _, a, b: called(builder, "sadd.sat.v16i32", a.type, a, b))
saturating_minus = _lane_by_lane(lambda builder, _, a, b: called(builder, "ssub.sat.v16i32", a.type, a, b))


@intrinsic
def where_below(_: Any, left: Any, right: Any, below: Any, otherwise: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_is_below(builder, left.dtype, *args[:2]), *args[2:])

    return below(left, left, below, below), code


@intrinsic
def with_lane(_: Any, vector: Any, lane: Any, number: Any) -> Any:
    """An int32 vector with one lane replaced."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place, new = (repeated(builder, builder.trunc(each, _INT), BLOCK) for each in args[1:])
        return builder.select(builder.icmp_signed("==", place, place.type([*range(BLOCK)])), new, args[0])

    return vector(vector, types.int64, types.int64), code


@intrinsic
def nearest(_: Any, floats: Any) -> Any:
    """Floats below 2²² as the nearest int32, with halves to even. Adding 1.5 · 2²³ leaves that in the low bits."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = ir.VectorType(_INT, BLOCK)
        shift = repeated(builder, ir.FloatType()(1.5 * 2**23), BLOCK)
        return builder.sub(builder.bitcast(builder.fadd(args[0], shift), whole), builder.bitcast(shift, whole))

    return _Vector(types.int32)(floats), code


@intrinsic
def products(_: Any, left: Any, right: Any) -> Any:
    """The 64-bit products of the even lanes of two int32 vectors, and those of the odd lanes."""
    pair = types.UniTuple(_Vector(types.int64), 2)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        half = repeated(builder, _LONG(32), BLOCK // 2)

        def widened(vector: Any, odd: int) -> Any:
            # LLVM knows this pair of shifts as part of one multiplication.
            words = builder.bitcast(shuffled(builder, vector, (lane | odd for lane in range(BLOCK))), half.type)
            return builder.ashr(builder.shl(words, half), half)

        return context.make_tuple(builder, pair, [builder.mul(*(widened(v, odd) for v in args)) for odd in range(2)])

    return pair(left, right), code


def _halves(high: int) -> Any:
    @intrinsic
    def halves(_: Any, even: Any, odd: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first, second = (builder.bitcast(each, ir.VectorType(_INT, BLOCK)) for each in args)
            return shuffled(builder, first, (lane // 2 * 2 + high + lane % 2 * BLOCK for lane in range(BLOCK)), second)

        return _Vector(types.int32)(even, odd), code

    return halves


# The way back from `products`: 32 bits of each lane, in the lanes' first order.
low_halves, high_halves = _halves(0), _halves(1)


@intrinsic
def differ(_: Any, left: Any, right: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        unlike = builder.bitcast(builder.icmp_unsigned("!=", *args), ir.IntType(left.count))
        return builder.icmp_unsigned("!=", unlike, unlike.type(0))

    return types.boolean(left, left), code
