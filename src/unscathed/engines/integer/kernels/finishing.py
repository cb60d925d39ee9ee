"""Accumulators to bytes, for one block of channels in some pixels.

Each function takes the address of the first pixel's 16 sums and, in `targets`, of the places of `count` pixels
past the address `out`. A step's `constants` are rows of 64 bytes, so many for each block.
"""

from typing import Any

import numpy as np

from unscathed.engines.integer.kernels.records import BARE, RESCALE, RESCALE_FLOAT, RESCALE_SHORT
from unscathed.engines.integer.kernels.tiles import SUMS_PITCH
from unscathed.engines.integer.kernels.vectors import (
    BLOCK,
    at,
    convert,
    greater,
    high_halves,
    inner,
    lesser,
    load,
    low_halves,
    minus,
    nearest,
    plus,
    products,
    saturating_minus,
    shifted_left,
    shifted_right,
    spread,
    store,
    times,
    where_below,
)

ROW = 4 * BLOCK


@inner
def finish(step: Any, channel: int, sums: int, targets: int, out: int, count: int) -> None:
    """The constants, in rows of int32 or, as a pair of rows for the even and the odd channels, of int64:

    rescaling
        The mantissa; the pair that rounds; the shift right past 32 bits, for the short way. For the long way, further:
        the shift left; the pair that rounds negative products; and the pair of whole shifts right.
    in floats
        The multiplier.
    thresholds
        −1 where a channel falls. Then the thresholds, level by level.
    """
    pixels, rows = at(targets, np.int64), step.constants + channel // BLOCK * step.table_pitch
    first = out + channel
    zero, low, high = spread(step.zero, np.int32), spread(step.low, np.int32), spread(step.high, np.int32)
    if step.finish == RESCALE_SHORT:
        mantissa, shift = load(rows, np.int32), load(rows + 3 * ROW, np.int32)
        half_even, half_odd = load(rows + ROW, np.int64), load(rows + 2 * ROW, np.int64)
        for place in range(count):
            even, odd = products(load(sums + place * SUMS_PITCH, np.int32), mantissa)
            codes = plus(shifted_right(high_halves(plus(even, half_even), plus(odd, half_odd)), shift), zero)
            store(pixels[place] + first, convert(lesser(greater(codes, low), high), np.uint8))
    elif step.finish == RESCALE:
        _rescale(step, rows, sums, targets, first, count)
    elif step.finish == RESCALE_FLOAT:
        multiplier = load(rows, np.float32)
        least, most = convert(minus(low, zero), np.float32), convert(minus(high, zero), np.float32)
        for place in range(count):
            real = times(convert(load(sums + place * SUMS_PITCH, np.int32), np.float32), multiplier)
            store(pixels[place] + first, convert(plus(nearest(lesser(greater(real, least), most)), zero), np.uint8))
    elif step.finish == BARE:
        for place in range(count):
            store(out + pixels[place] + 4 * channel, load(sums + place * SUMS_PITCH, np.int32))
    else:
        _count_thresholds(step, rows, sums, targets, first, count)


@inner
def _rescale(step: Any, rows: int, sums: int, targets: int, out: int, count: int) -> None:
    """The sum with the zero point may wrap, so it is formed in codes. `gain` makes bytes of those."""
    pixels, lift, none = at(targets, np.int64), spread(step.gain, np.int32), spread(0, np.int64)
    zero = spread(step.zero - step.gain, np.int32)
    low, high = spread(step.low - step.gain, np.int32), spread(step.high - step.gain, np.int32)
    mantissa, left = load(rows, np.int32), load(rows + 4 * ROW, np.int32)
    half_even, half_odd = load(rows + ROW, np.int64), load(rows + 2 * ROW, np.int64)
    away_even, away_odd = load(rows + 5 * ROW, np.int64), load(rows + 6 * ROW, np.int64)
    right_even, right_odd = load(rows + 7 * ROW, np.int64), load(rows + 8 * ROW, np.int64)
    for place in range(count):
        even, odd = products(shifted_left(load(sums + place * SUMS_PITCH, np.int32), left), mantissa)
        even = shifted_right(plus(even, where_below(even, none, away_even, half_even)), right_even)
        odd = shifted_right(plus(odd, where_below(odd, none, away_odd, half_odd)), right_odd)
        codes = lesser(greater(plus(low_halves(even, odd), zero), low), high)
        store(pixels[place] + out, convert(plus(codes, lift), np.uint8))


@inner
def _count_thresholds(step: Any, rows: int, sums: int, targets: int, out: int, count: int) -> None:
    """Comparing with every threshold in turn beats a search, which does not vectorise. Four pixels go side by side."""
    pixels, low, rise = at(targets, np.int64), spread(step.low, np.int32), spread(step.gain, np.int32)
    falling, stop = load(rows, np.int32), rows + ROW * (step.count + 1)
    for first in range(0, count, 4):
        start = sums + first * SUMS_PITCH
        a, b = _rising(start, falling), _rising(start + SUMS_PITCH, falling)
        c, d = _rising(start + 2 * SUMS_PITCH, falling), _rising(start + 3 * SUMS_PITCH, falling)
        of_a = of_b = of_c = of_d = low
        for row in range(rows + ROW, stop, ROW):
            cut = load(row, np.int32)
            of_a, of_b = where_below(a, cut, of_a, plus(of_a, rise)), where_below(b, cut, of_b, plus(of_b, rise))
            of_c, of_d = where_below(c, cut, of_c, plus(of_c, rise)), where_below(d, cut, of_d, plus(of_d, rise))
        store(pixels[first] + out, convert(of_a, np.uint8))
        if first + 1 < count:
            store(pixels[first + 1] + out, convert(of_b, np.uint8))
        if first + 2 < count:
            store(pixels[first + 2] + out, convert(of_c, np.uint8))
        if first + 3 < count:
            store(pixels[first + 3] + out, convert(of_d, np.uint8))


@inner
def _rising(sums: int, falling: Any) -> Any:
    values, none = load(sums, np.int32), spread(0, np.int32)
    return where_below(falling, none, saturating_minus(none, values), values)
