"""Pools, tables and moves. Each computes a box of one sample's image `out` from the images at the addresses given."""

from typing import Any

import numpy as np

from unscathed.engines.integer.kernels.boxes import Box, needed
from unscathed.engines.integer.kernels.records import ADD, LOOKUP, MAX_POOL, SUM_POOL
from unscathed.engines.integer.kernels.vectors import (
    BLOCK,
    at,
    convert,
    copy_bytes,
    entry,
    greater,
    inner,
    lesser,
    load,
    plus,
    shifted_right,
    spread,
    store,
    times,
)


@inner
def _widened(address: int) -> Any:
    return convert(load(address, np.uint8), np.int32)


@inner
def pool(step: Any, source: Any, box: Box, first: int, out: int, room: int) -> None:
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            window = needed(step, source, Box(y, y + 1, x, x + 1, 0, 0), 0, 0)
            corner, target = (
                first + window.top * source.row + window.left * source.pixel,
                out + y * step.row + x * step.pixel,
            )
            size = window.bottom - window.top, window.right - window.left
            for channel in range(box.first, box.last, BLOCK):
                if step.kind == MAX_POOL:
                    _highest(source, corner + channel, size, target + channel)
                elif step.kind == SUM_POOL:
                    _by_sum(step, source, corner, size, channel, target, room)
                else:
                    _by_floats(step, source, corner, size, channel, target)


@inner
def _highest(source: Any, corner: int, size: tuple[int, int], target: int) -> None:
    highest = load(corner, np.uint8)
    for y in range(size[0]):
        for x in range(size[1]):
            highest = greater(highest, load(corner + y * source.row + x * source.pixel, np.uint8))
    store(target, highest)


@inner
def _by_sum(step: Any, source: Any, corner: int, size: tuple[int, int], channel: int, target: int, room: int) -> None:
    """For each number of cells, `table` has three int64: the address of the bytes by sum, its last place, and the bytes
    from one channel's to the next's. Sums count from `input_zero`."""
    cells = size[0] * size[1]
    total, other = spread(-cells * step.input_zero, np.int32), spread(0, np.int32)
    rows, length, pixel = size[0], size[1] * source.pixel, source.pixel
    if length == source.row:
        rows, length = 1, rows * length
    for y in range(rows):
        place = corner + channel + y * source.row
        stop = place + length
        while place + pixel < stop:
            total, other = plus(total, _widened(place)), plus(other, _widened(place + pixel))
            place += 2 * pixel
        if place < stop:
            total = plus(total, _widened(place))
    total = plus(total, other)
    own = at(step.table + 24 * cells, np.int64)
    store(room, lesser(greater(total, spread(0, np.int32)), spread(own[1], np.int32)))
    table, pitch, sums, out = at(own[0], np.uint8), own[2], at(room, np.int32), at(target, np.uint8)
    for each in range(channel, min(channel + BLOCK, step.channels)):
        out[each] = table[each * pitch + sums[each - channel]]


@inner
def _by_floats(step: Any, source: Any, corner: int, size: tuple[int, int], channel: int, target: int) -> None:
    """`table` has a float32 for each byte. The `constants` are two more: the scale, and what to add before rounding."""
    values, constants = at(step.table, np.float32), at(step.constants, np.float32)
    for each in range(channel, min(channel + BLOCK, step.channels)):
        total, codes = np.float32(0), at(corner + each, np.uint8)
        for y in range(size[0]):
            for x in range(size[1]):
                total += values[codes[y * source.row + x * source.pixel]]
        code = np.rint(total / np.float32(size[0] * size[1]) / constants[0] + constants[1]) + step.zero
        at(target, np.uint8)[each] = min(max(code, step.low), step.high)


@inner
def look_up(step: Any, source: Any, other: Any, box: Box, first: int, second: int, out: int) -> None:
    """A `table` has a byte for each byte, with `table_pitch` between channels, or for each pair of bytes.

    An add has four int32 `constants` instead: it is (first · a + second · b + c) >> d, clamped. It takes whole blocks.
    """
    table, pitch, pixel = at(step.table, np.uint8), step.table_pitch, step.pixel
    for y in range(box.top, box.bottom):
        ones, twos, targets = first + y * source.row, second + y * other.row, out + y * step.row
        if step.kind == ADD:
            if box.last - box.first == pixel:
                _add(step, ones, twos, targets, box.left * pixel, box.right * pixel, BLOCK)
                continue
            for channel in range(box.first, box.last, BLOCK):
                _add(step, ones, twos, targets, box.left * pixel + channel, box.right * pixel, pixel)
            continue
        for start in range(box.left * pixel, box.right * pixel, pixel):
            a, b, new = at(ones + start, np.uint8), at(twos + start, np.uint8), at(targets + start, np.uint8)
            if step.kind == LOOKUP:
                for channel in range(box.first, box.last):
                    new[channel] = table[channel * pitch + a[channel]]
            else:
                for channel in range(box.first, box.last):
                    new[channel] = table[256 * a[channel] + b[channel]]


@inner
def _add(step: Any, first: int, second: int, out: int, place: int, stop: int, stride: int) -> None:
    constants, low, high = at(step.constants, np.int32), spread(step.low, np.int32), spread(step.high, np.int32)
    by_first, by_second = spread(constants[0], np.int32), spread(constants[1], np.int32)
    offset, shift = spread(constants[2], np.int32), spread(constants[3], np.int32)
    while place < stop:
        total = plus(offset, times(_widened(first + place), by_first))
        total = plus(total, times(_widened(second + place), by_second))
        store(out + place, convert(lesser(greater(shifted_right(total, shift), low), high), np.uint8))
        place += stride


@inner
def copy_runs(runs: int, count: int, first: int, out: int) -> None:
    """A run is three int64: a place in the source, one in the output, and a number of bytes."""
    for number in range(count):
        run = at(runs + 24 * number, np.int64)
        if run[2] == 1:
            at(out, np.uint8)[run[1]] = at(first, np.uint8)[run[0]]
        else:
            copy_bytes(out + run[1], first + run[0], run[2])


@entry
def copy_rows(sources: np.ndarray, runs: np.ndarray, targets: np.ndarray) -> None:
    for row in range(len(sources)):
        first, out = np.int64(sources[row].ctypes.data), np.int64(targets[row].ctypes.data)
        copy_runs(np.int64(runs.ctypes.data), len(runs), first, out)


@inner
def clip(step: Any, box: Box, out: int) -> None:
    floor, ceiling = spread(step.floor, np.uint8), spread(step.ceiling, np.uint8)
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            pixel = out + y * step.row + x * step.pixel
            for place in range(pixel + box.first, pixel + box.last, BLOCK):
                store(place, lesser(greater(load(place, np.uint8), floor), ceiling))
