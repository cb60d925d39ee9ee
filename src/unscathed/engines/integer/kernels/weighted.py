"""Convolutions and fully connected layers. The latter are convolutions with a window of one pixel."""

from typing import Any, NamedTuple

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
from unscathed.engines.integer.kernels.vectors import (
    BLOCK,
    at,
    inner,
    load,
    minus,
    saturating_plus,
    store,
)


@inner
def kept_sums(step: Any, run: Any, number: int) -> int:
    """The address of the accumulators of the pixel with this number, which counts on through the run's samples."""
    return run.sums + step.sums * run.count + 4 * number * step.pixel


class Pixels(NamedTuple):
    """Some pixels of a step, as the addresses of three int64 for each: its window's corner, its number, and its place.

    Corners count from the address `inputs`, and places from `out`. The lists can be read on to a whole tile.
    """

    length: int
    corners: int
    numbers: int
    targets: int
    inputs: int
    out: int


@inner
def size_of(box: Box, run: Any) -> int:
    return run.count * (box.bottom - box.top) * (box.right - box.left)


@inner
def chunk_of(step: Any, source: Any, run: Any, box: Box, done: int) -> Pixels:
    """The pixels of a box that follow the first `done`, counted through all samples of the run."""
    length, wide, tall = min(CHUNK, size_of(box, run) - done), box.right - box.left, box.bottom - box.top
    if run.count == 1 and wide == step.width:
        skipped, only = 8 * (box.top * wide + done), np.int64(0)
        inputs, out = image(source, step.source, run, only), work_image(step, run, only)
        return Pixels(length, step.corners + skipped, step.numbers + skipped, step.targets + skipped, inputs, out)
    corners, numbers, targets = at(run.corners, np.int64), at(run.numbers, np.int64), at(run.targets, np.int64)
    own_corners, own_targets, width = at(step.corners, np.int64), at(step.targets, np.int64), step.width
    slot, y, x, listed = done // (wide * tall), box.top + done // wide % tall, box.left + done % wide, 0
    while listed < length:
        inputs, out, first = (
            image(source, step.source, run, slot),
            work_image(step, run, slot),
            slot * step.height * width,
        )
        while y < box.bottom and listed < length:
            pixel = y * width + x
            corners[listed], targets[listed] = inputs + own_corners[pixel], out + own_targets[pixel]
            numbers[listed] = first + pixel
            listed, x = listed + 1, x + 1
            if x == box.right:
                y, x = y + 1, box.left
        slot, y = slot + 1, box.top
    while listed % PIXELS:
        corners[listed], numbers[listed] = corners[0], numbers[0]
        listed += 1
    return Pixels(length, run.corners, run.numbers, run.targets, 0, 0)


@inner
def weigh(step: Any, source: Any, run: Any, box: Box, first_tap: int, taps: int, keeps: bool) -> None:
    """Compute a box of whole blocks. Given only some of the taps, it updates the undamaged sums by their change."""
    updates, slot = taps < step.taps, np.int64(0)
    earlier = clean_image(source, run, slot) - work_image(source, run, slot) if updates else 0
    start, pitch = kept_sums(step, run, slot) if updates else step.starts, 4 * BLOCK * step.taps
    distances, weights = step.distances + 8 * first_tap, step.weights + 4 * BLOCK * first_tap
    for done in range(0, size_of(box, run), CHUNK):
        pixels, channel = chunk_of(step, source, run, box, done), box.first
        while channel < box.last:
            block = channel // BLOCK
            shift = pixels.inputs + at(step.shifts, np.int64)[block]
            some = Taps(
                distances, taps, weights + block * pitch, pitch, shift, earlier, start + 4 * channel, 4 * step.pixel
            )
            blocks = _form_sums(step, run.chunk, some, pixels, (box.last - channel) // BLOCK)
            for sums in range(run.chunk, run.chunk + 4 * BLOCK * blocks, 4 * BLOCK):
                if step.saturating or keeps:
                    _settle(step, run, channel, sums, pixels, keeps)
                finish(step, channel, sums, pixels.targets, pixels.out, pixels.length)
                channel += BLOCK


@inner
def _form_sums(step: Any, chunk: int, taps: Taps, pixels: Pixels, blocks: int) -> int:
    """The sums of the pixels, for as many of the blocks as one tile has. Returns that number."""
    count, corners, numbers = pixels.length, pixels.corners, pixels.numbers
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
def _settle(step: Any, run: Any, channel: int, sums: int, pixels: Pixels, keeps: bool) -> None:
    """Undo the wrapping of sums that should saturate, and keep them if that is asked for."""
    numbers = at(pixels.numbers, np.int64)
    for place in range(pixels.length):
        values = load(sums + place * SUMS_PITCH, np.int32)
        if step.saturating:
            biases = load(step.saturating + 4 * channel, np.int32)
            values = saturating_plus(minus(values, biases), biases)
            store(sums + place * SUMS_PITCH, values)
        if keeps:
            store(kept_sums(step, run, numbers[place]) + 4 * channel, values)
