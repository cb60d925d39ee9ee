"""The sums of products of a few pixels and blocks of channels, held in registers.

A *tap* is four neighbouring bytes of the input, at a fixed distance from the corner of a pixel's window. A block
of 16 output channels has 64 bytes of weights for each tap: four for each channel. In a depthwise layer a tap is
16 bytes, one for each channel, and only the first of a channel's four weights counts.

With VNNI, one instruction multiplies a tap. Elsewhere bytes are widened to 16 bits first, since adding pairs
of 8-bit products in 16 bits would saturate, unless the weights are small.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from unscathed.engines.integer.kernels.vectors import BLOCK, called, read, repeated, shuffled, write
from unscathed.support.processor import has_feature

_BYTE, _SHORT, _INT, _LONG = map(ir.IntType, (8, 16, 32, 64))
_AVX512, _AVX2 = has_feature("avx512bw"), has_feature("avx2")
_VNNI = has_feature("avx512vnni") if _AVX512 else has_feature("avxvnni")
_X86 = has_feature("sse2")
_LANES = 16 if _AVX512 else 8 if _AVX2 else 4
_REGISTER, _SHORTS, _BYTES = (ir.VectorType(kind, _LANES * 32 // kind.width) for kind in (_INT, _SHORT, _BYTE))
_PREFIX, _SUFFIX = ("x86.avx512", ".512") if _AVX512 else ("x86.avx2" if _AVX2 else "x86.sse2", "")

# How many pixels a tile has, and how many blocks at most. A tile of one pixel has more blocks.
PIXELS, BLOCKS, BLOCKS_OF_ONE = (8, 2, 4) if _AVX512 else (4, 1, 4) if _AVX2 else (2, 1, 2)
# The bytes from one pixel's sums to the next's, where tiles leave them.
SUMS_PITCH = 4 * BLOCK * BLOCKS_OF_ONE
# Weights up to this size take a shorter way. It is 0 where there is none.
SMALL_WEIGHT = 64 if _AVX2 and not _VNNI else 0


class Taps(NamedTuple):
    """What the tiles of some blocks share.

    Attributes
    ----------
    distances, number
        The address of the taps' int64 distances from a window's corner, and their number.
    weights, pitch
        The address of the first block's weights for those taps, and the bytes to the next block's.
    shift
        What to add to the address of each corner.
    earlier
        If not 0, the products of the input that lies so many bytes further on are subtracted.
    start, start_pitch
        The sums begin as the int32 at `start` or, with an `earlier` input, a pixel's number × `start_pitch` past it.
    """

    distances: int
    number: int
    weights: int
    pitch: int
    shift: int
    earlier: int
    start: int
    start_pitch: int


def _pairs(builder: Any, left: Any, right: Any) -> Any:
    """The sums of neighbouring products of 16-bit lanes."""
    if _X86:
        return called(builder, f"{_PREFIX}.pmadd{'w.d' if _AVX512 else '.wd'}{_SUFFIX}", _REGISTER, left, right)
    wide = builder.mul(*(builder.sext(each, ir.VectorType(_INT, 2 * _LANES)) for each in (left, right)))
    return builder.add(*(shuffled(builder, wide, range(first, 2 * _LANES, 2)) for first in range(2)))


def _multiplied(builder: Any, way: str, sums: Any, inputs: Any, weights: Any) -> Any:
    """`sums` plus, in each lane, four products of unsigned and signed bytes."""
    if _VNNI:
        return called(builder, f"x86.avx512.vpdpbusd.{32 * _LANES}", _REGISTER, sums, inputs, weights)
    if way == "small" and SMALL_WEIGHT:
        name = f"{_PREFIX}.pmadd{'ubs.w' if _AVX512 else '.ub.sw'}{_SUFFIX}"
        pairs = called(builder, name, _SHORTS, *(builder.bitcast(each, _BYTES) for each in (inputs, weights)))
        return builder.add(sums, _pairs(builder, pairs, repeated(builder, _SHORT(1), 2 * _LANES)))
    inputs, weights = (builder.bitcast(each, _SHORTS) for each in (inputs, weights))
    byte, low = (repeated(builder, _SHORT(number), 2 * _LANES) for number in (8, 255))
    even = builder.ashr(builder.shl(weights, byte), byte)
    if way == "depthwise":
        return builder.add(sums, _pairs(builder, inputs, even))
    odd = _pairs(builder, builder.lshr(inputs, byte), builder.ashr(weights, byte))
    return builder.add(sums, builder.add(_pairs(builder, builder.and_(inputs, low), even), odd))


def _tile(pixels: int, blocks: int, way: str = "any") -> Any:
    """An intrinsic `(taps, corners, numbers, out)`. The middle two are addresses of an int64 for each pixel."""
    # Each register of a pixel: its block, and its first channel within that.
    parts = [(block, lane) for block in range(blocks) for lane in range(0, BLOCK, _LANES)]

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        taps, (corners, numbers, out) = Taps._make(cgutils.unpack_tuple(builder, args[0])), args[1:]

        def past(address: Any, count: Any, size: Any = 1) -> Any:
            count, size = (_LONG(each) if isinstance(each, int) else each for each in (count, size))
            return builder.add(address, builder.mul(count, size))

        sums = [[cgutils.alloca_once_value(builder, _REGISTER(None)) for _ in parts] for _ in range(pixels)]
        windows = [past(read(builder, past(corners, pixel, 8), _LONG), taps.shift) for pixel in range(pixels)]

        def inputs_at(address: Any, lane: int) -> Any:
            if way == "depthwise":
                return builder.zext(read(builder, past(address, lane), ir.VectorType(_BYTE, _LANES)), _REGISTER)
            return repeated(builder, read(builder, address, _INT), _LANES)

        def add_products(further: Any) -> None:
            with cgutils.for_range(builder, taps.number) as loop:
                distance = past(read(builder, past(taps.distances, loop.index, 8), _LONG), further)
                first = past(taps.weights, loop.index, 4 * BLOCK)
                weights = [read(builder, past(past(first, b, taps.pitch), lane, 4), _REGISTER) for b, lane in parts]
                for window, own in zip(windows, sums, strict=True):
                    for (_, lane), weight, total in zip(parts, weights, own, strict=True):
                        inputs = inputs_at(past(window, distance), lane)
                        builder.store(_multiplied(builder, way, builder.load(total), inputs, weight), total)

        def for_each_sum(action: Callable[[int, int, Any], Any]) -> None:
            for pixel, own in enumerate(sums):
                for place, total in enumerate(own):
                    action(pixel, 4 * _LANES * place, total)

        def leave(pixel: int, place: int, total: Any) -> None:
            write(builder, past(out, pixel * SUMS_PITCH + place), builder.load(total))

        def begin(pixel: int, place: int, total: Any) -> None:
            start = past(taps.start, read(builder, past(numbers, pixel, 8), _LONG), taps.start_pitch)
            builder.store(builder.sub(read(builder, past(start, place), _REGISTER), builder.load(total)), total)

        def begin_alike(pixel: int, place: int, total: Any) -> None:
            builder.store(read(builder, past(taps.start, place), _REGISTER), total)

        if way == "depthwise":
            for_each_sum(begin_alike)
        else:
            with builder.if_else(builder.icmp_signed("!=", taps.earlier, _LONG(0))) as (updating, afresh):
                with updating:
                    add_products(taps.earlier)
                    for_each_sum(begin)
                with afresh:
                    for_each_sum(begin_alike)
        add_products(0)
        for_each_sum(leave)

    @intrinsic
    def tile(_: Any, taps: Any, corners: Any, numbers: Any, out: Any) -> Any:
        return types.none(taps, types.int64, types.int64, types.int64), code

    return tile


wide_tile, small_tile = _tile(PIXELS, BLOCKS), _tile(PIXELS, BLOCKS, "small")
narrow_tile, depthwise_tile, single_tile = _tile(PIXELS, 1), _tile(PIXELS, 1, "depthwise"), _tile(1, BLOCKS_OF_ONE)
