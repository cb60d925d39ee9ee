"""Convolutions and fully connected layers. The latter are convolutions with a window of one pixel."""

from typing import Any

import numpy as np

from unscathed.engines.integer.kernels.boxes import Box, clean_image, image, work_image
from unscathed.engines.integer.kernels.finishing import finish
from unscathed.engines.integer.kernels.records import CHUNK, DENSE, DEPTHWISE
from unscathed.engines.integer.kernels.tiles import (
    BLOCKS,
    BLOCKS_OF_ONE,
    PIXELS,
    SMALL_WEIGHT,
    SUMS_PITCH,
    Taps,
    depthwise_tile,
    narrow_tile,
    single_tile,
    small_tile,
    wide_tile,
)
from unscathed.engines.integer.kernels.vectors import BLOCK, at, inner, load, minus, saturating_plus, store


@inner
def kept_sums(step: Any, run: Any, number: int) -> int:
    """The address of the accumulators of the pixel with this number, which counts on through the run's samples."""
    return run.sums + step.sums * run.count + 4 * number * step.pixel


@inner
def list_pixels(step: Any, source: Any, run: Any, box: Box, place: tuple[int, int, int]) -> tuple[int, tuple]:
    """List a chunk of a box's pixels, from the (slot, y, x) at `place` on. Returns their count, and the next place."""
    corners, numbers, targets = at(run.corners, np.int64), at(run.numbers, np.int64), at(run.targets, np.int64)
    (slot, y, x), count = place, 0
    pixel, across, row, down = step.pixel, step.across * source.pixel, step.row, step.down * source.row
    while slot < run.count:
        corner = image(source, step.source, run, slot) - step.top * source.row - step.left * source.pixel
        target, first, width = work_image(step, run, slot), slot * step.height, step.width
        while y < box.bottom:
            if count == CHUNK:
                return count, (slot, y, x)
            corners[count] = corner + y * down + x * across
            numbers[count] = (first + y) * width + x
            targets[count] = target + y * row + x * pixel
            count, x = count + 1, x + 1
            if x == box.right:
                y, x = y + 1, box.left
        slot, y = slot + 1, box.top
    return count, (slot, y, x)


@inner
def weigh(step: Any, source: Any, run: Any, box: Box, first_tap: int, taps: int, keeps: bool) -> None:
    """Compute a box of whole blocks. Given only some of the taps, it updates the undamaged sums by their change."""
    updates = taps < step.taps
    earlier = clean_image(source, run, 0) - work_image(source, run, 0) if updates else 0
    start, pitch = kept_sums(step, run, 0) if updates else step.starts, 4 * BLOCK * step.taps
    corners, numbers, place = at(run.corners, np.int64), at(run.numbers, np.int64), (0, box.top, box.left)
    while place[0] < run.count:
        count, place = list_pixels(step, source, run, box, place)
        # The last tile is filled up with copies of one pixel.
        for spare in range(count, (count + PIXELS - 1) & -PIXELS):
            corners[spare], numbers[spare] = corners[0], numbers[0]
        channel = box.first
        while channel < box.last:
            block = channel // BLOCK
            weights, shift = step.weights + block * pitch + 4 * BLOCK * first_tap, at(step.shifts, np.int64)[block]
            some = Taps(
                step.distances + 8 * first_tap,
                taps,
                weights,
                pitch,
                shift,
                earlier,
                start + 4 * channel,
                4 * step.pixel,
            )
            blocks = _form_sums(step, run, some, count, (box.last - channel) // BLOCK)
            for sums in range(run.chunk, run.chunk + 4 * BLOCK * blocks, 4 * BLOCK):
                if step.saturates or keeps:
                    _settle(step, run, channel, sums, count, keeps)
                finish(step, channel, sums, run.targets, count)
                channel += BLOCK


@inner
def _form_sums(step: Any, run: Any, taps: Taps, count: int, blocks: int) -> int:
    """The sums of the listed pixels, for as many of the blocks as one tile has. Returns that number."""
    corners, numbers, chunk = run.corners, run.numbers, run.chunk
    if step.kind == DEPTHWISE:
        for first in range(0, count, PIXELS):
            depthwise_tile(taps, corners + 8 * first, numbers + 8 * first, chunk + SUMS_PITCH * first)
        return 1
    if step.kind == DENSE and count == 1 and blocks >= BLOCKS_OF_ONE:
        single_tile(taps, corners, numbers, chunk)
        return BLOCKS_OF_ONE
    if SMALL_WEIGHT and step.small and step.kind == DENSE and blocks >= BLOCKS:
        for first in range(0, count, PIXELS):
            small_tile(taps, corners + 8 * first, numbers + 8 * first, chunk + SUMS_PITCH * first)
        return BLOCKS
    if BLOCKS > 1 and step.kind == DENSE and blocks >= BLOCKS:
        for first in range(0, count, PIXELS):
            wide_tile(taps, corners + 8 * first, numbers + 8 * first, chunk + SUMS_PITCH * first)
        return BLOCKS
    for first in range(0, count, PIXELS):
        narrow_tile(taps, corners + 8 * first, numbers + 8 * first, chunk + SUMS_PITCH * first)
    return 1


@inner
def _settle(step: Any, run: Any, channel: int, sums: int, count: int, keeps: bool) -> None:
    """Undo the wrapping of sums that should saturate, and keep them if that is asked for."""
    biases, numbers = load(step.biases + 4 * channel, np.int32), at(run.numbers, np.int64)
    for place in range(count):
        values = load(sums + place * SUMS_PITCH, np.int32)
        if step.saturates:
            values = saturating_plus(minus(values, biases), biases)
            store(sums + place * SUMS_PITCH, values)
        if keeps:
            store(kept_sums(step, run, numbers[place]) + 4 * channel, values)
