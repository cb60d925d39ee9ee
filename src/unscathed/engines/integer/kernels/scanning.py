"""Single faults of one step, sample by sample, as differences from an undamaged run that stays in the cache.

A fault changes one channel. Depthwise layers, adds and pools pass that on as one block of channels, the first layer
that mixes channels updates its undamaged sums, and only the layers after it do their full work.
"""

from typing import Any

import numpy as np

from unscathed.engines.integer.kernels.boxes import NOWHERE, Box, clean_image, fill, in_blocks, is_empty, work_image
from unscathed.engines.integer.kernels.finishing import finish
from unscathed.engines.integer.kernels.records import CHUNK, THRESHOLDS
from unscathed.engines.integer.kernels.running import conclude, propagate, read_out
from unscathed.engines.integer.kernels.tiles import SUMS_PITCH
from unscathed.engines.integer.kernels.vectors import BLOCK, at, entry, inner, load, store, with_lane
from unscathed.engines.integer.kernels.weighted import chunk_of, kept_sums, size_of

UNCHANGED, _UNKNOWN = -1, -2


@entry
def scan_samples(
    steps: np.ndarray,
    patches: np.ndarray,
    runs: np.ndarray,
    clean_arena: int,
    number: int,
    faults: np.ndarray,
    samples: np.ndarray,
    places: np.ndarray,
    known: np.ndarray,
    found: np.ndarray,
    outputs: np.ndarray,
    owners: np.ndarray,
) -> tuple[int, int]:
    """Try the faults of step `number` on the first samples, for as long as `outputs` has room.

    `found[place of the sample, fault]` becomes a row of `outputs`, or `UNCHANGED`, and `owners` has each row's sample.
    Faults that leave the same byte in the same cell share a row, through the 256 entries of `known`.
    Returns the number of samples, and of rows.
    """
    run, step, rows = runs[0], steps[number], 0
    work, changed, last = run.work, at(run.changed, NOWHERE), len(steps) - 1
    for done in range(len(samples)):
        if rows + len(faults) > len(outputs):
            return done, rows
        run.samples, run.count = np.int64(samples.ctypes.data) + 8 * done, 1
        run.work, run.has_clean, run.has_sums, run.keeps_sums = clean_arena, 0, 0, 1
        propagate(steps, patches, run, np.int64(0))
        run.work, run.has_clean, run.has_sums, run.keeps_sums = work, 1, 1, 0
        for earlier in range(number):
            changed[earlier] = NOWHERE
        cell = -1
        for place in range(len(faults)):
            fault = faults[place]
            _inject(steps, number, run, fault)
            found[done, place], byte = UNCHANGED, 0
            if is_empty(changed[number]):
                continue
            if fault.y >= 0:
                own = fault.y * step.row + fault.x * step.pixel + fault.channel
                if own != cell:
                    cell, known[:] = own, _UNKNOWN
                byte = at(work_image(step, run, np.int64(0)), np.uint8)[cell]
                if known[byte] != _UNKNOWN:
                    found[done, place] = known[byte]
                    continue
            propagate(steps, patches, run, number + 1)
            if not is_empty(changed[last]):
                read_out(steps, run, np.int64(0), places, outputs[rows])
                found[done, place], owners[rows] = rows, samples[done]
                rows += 1
            known[byte] = found[done, place]
    return len(samples), rows


@inner
def _inject(steps: np.ndarray, number: int, run: Any, fault: Any) -> None:
    """Write what a fault makes of its own step's image."""
    step, slot = steps[number], np.int64(0)
    box = Box(fault.y, fault.y + 1, fault.x, fault.x + 1, fault.channel, fault.channel + 1)
    if fault.y < 0:
        box = Box(0, step.height, 0, step.width, box.first, box.last)
    if fault.table:
        at(run.valid, NOWHERE)[number] = NOWHERE
        fill(step, number, run, box)
        cell = fault.y * step.row + fault.x * step.pixel + fault.channel
        old = at(clean_image(step, run, slot), np.uint8)[cell]
        at(work_image(step, run, slot), np.uint8)[cell] = at(fault.table, np.uint8)[old & fault.keep]
    else:
        _move_sums(step, steps[step.source], run, box, fault)
        at(run.valid, NOWHERE)[number] = in_blocks(box)
    conclude(step, number, run, box)


@inner
def _move_sums(step: Any, source: Any, run: Any, box: Box, fault: Any) -> None:
    channel, lane, chunk = fault.channel & -BLOCK, fault.channel % BLOCK, run.chunk
    first, pitch = kept_sums(step, run, np.int64(0)) + 4 * channel, 4 * step.pixel
    by_input, mask, saturates = fault.by_input, fault.mask, step.finish == THRESHOLDS
    plain = fault.plain - by_input * step.input_zero
    for done in range(0, size_of(box, run), CHUNK):
        pixels = chunk_of(step, source, run, box, done)
        corners, numbers = at(pixels.corners, np.int64), at(pixels.numbers, np.int64)
        inputs = at(pixels.inputs + fault.distance, np.uint8)
        for pixel in range(pixels.length):
            sums = first + numbers[pixel] * pitch
            new = at(sums, np.int32)[lane] + plain + by_input * inputs[corners[pixel]]
            new = min(max(new, -(2**31)), 2**31 - 1) if saturates else new
            store(chunk + pixel * SUMS_PITCH, with_lane(load(sums, np.int32), lane, new ^ mask))
        finish(step, channel, chunk, pixels.targets, pixels.out, pixels.length)
