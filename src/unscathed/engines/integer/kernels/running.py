"""Running the steps on some samples, only where a damage reaches and only for as long as something differs."""

from typing import Any

import numpy as np

from unscathed.engines.integer.kernels.boxes import (
    NOWHERE,
    Box,
    around,
    fill,
    image,
    in_blocks,
    is_empty,
    needed,
    reached,
    shrunk,
    whole,
    work_image,
)
from unscathed.engines.integer.kernels.finishing import finish
from unscathed.engines.integer.kernels.records import (
    ADD,
    BARE,
    DENSE,
    DEPTHWISE,
    FLOAT_POOL,
    GATHER,
    GROUPED,
    INPUT,
    STORED,
)
from unscathed.engines.integer.kernels.unweighted import clip, copy_runs, look_up, pool
from unscathed.engines.integer.kernels.vectors import BLOCK, at, entry, inner, load, store
from unscathed.engines.integer.kernels.weighted import kept_sums, weigh

# More entries of a patch than this, in one sample, are taken to reach the whole image.
_FEW_ENTRIES = 16


@entry
def run_samples(
    steps: np.ndarray,
    patches: np.ndarray,
    runs: np.ndarray,
    samples: np.ndarray,
    together: int,
    advance: int,
    places: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Write `outputs[sample]` from the last step's `places`, for each of the samples, so many `together`.

    The work arenas move on by `advance` bytes a sample, which lets an undamaged run leave its images behind.
    """
    run = runs[0]
    for start in range(0, len(samples), together):
        run.samples, run.count = np.int64(samples.ctypes.data) + 8 * start, min(together, len(samples) - start)
        propagate(steps, patches, run, np.int64(0))
        for slot in range(run.count):
            read_out(steps, run, slot, places, outputs[samples[start + slot]])
        run.work += advance * together


@inner
def read_out(steps: np.ndarray, run: Any, slot: int, places: np.ndarray, outputs: np.ndarray) -> None:
    last = steps[len(steps) - 1]
    _provide(steps, len(steps) - 1, run, whole(last))
    first = image(last, len(steps) - 1, run, slot)
    if _is_bare(last):
        for place in range(len(places)):
            outputs[place] = at(first + places[place], np.int32)[0]
        return
    for place in range(len(places)):
        outputs[place] = at(first, np.uint8)[places[place]]


@inner
def _is_bare(step: Any) -> bool:
    return DENSE <= step.kind <= DEPTHWISE and step.finish == BARE


@inner
def propagate(steps: np.ndarray, patches: np.ndarray, run: Any, first: int) -> None:
    """Bring the steps from `first` on up to date with the damage, and with what has changed before them."""
    changed, valid = at(run.changed, NOWHERE), at(run.valid, NOWHERE)
    for number in range(first, len(steps)):
        step = steps[number]
        box = _affected(steps, step, run)
        hit = _patched(step, patches, run, np.int64(1))
        box = whole(step) if _is_bare(step) and not is_empty(box) else around(box, hit)
        changed[number] = valid[number] = NOWHERE
        if not is_empty(box):
            _compute(steps, number, run, box, run.keeps_sums or not is_empty(hit))
        hit = _patched(step, patches, run, np.int64(0))
        box = around(box, hit)
        if is_empty(box):
            continue
        if step.first_patch < step.last_patch:
            fill(step, number, run, box)
            _apply_patches(step, patches, run, np.int64(1))
            _clip(step, run, box)
            _apply_patches(step, patches, run, np.int64(0))
        conclude(step, number, run, box)


@inner
def conclude(step: Any, number: int, run: Any, box: Box) -> None:
    """Clip a box that has been written, and note which part of it differs from the undamaged image."""
    _clip(step, run, box)
    at(run.changed, NOWHERE)[number] = shrunk(step, run, box) if run.has_clean and not _is_bare(step) else box


@inner
def _clip(step: Any, run: Any, box: Box) -> None:
    if step.floor > 0 or step.ceiling < 255:
        for slot in range(run.count):
            clip(step, in_blocks(box), work_image(step, run, slot))


@inner
def _affected(steps: np.ndarray, step: Any, run: Any) -> Box:
    changed = at(run.changed, NOWHERE)
    if step.kind == INPUT:
        return NOWHERE
    if not run.has_clean:
        return whole(step)
    box = NOWHERE
    if step.kind == GATHER:
        for part in range(step.count):
            if not is_empty(changed[at(step.table + 24 * part, np.int64)[0]]):
                box = whole(step)
    elif step.source >= 0:
        box = reached(
            step, changed[step.source] if step.other < 0 else around(changed[step.source], changed[step.other])
        )
    if step.first_damaged < step.last_damaged:
        box = around(box, Box(0, step.height, 0, step.width, step.first_damaged, step.last_damaged))
    return box


@inner
def _provide(steps: np.ndarray, number: int, run: Any, box: Box) -> None:
    """Make sure that `image` holds a box of a step."""
    if not is_empty(at(run.changed, NOWHERE)[number]) and not is_empty(box):
        fill(steps[number], number, run, box)


@inner
def _compute(steps: np.ndarray, number: int, run: Any, box: Box, keeps: bool) -> None:
    step, blocks = steps[number], in_blocks(box)
    if step.kind in (STORED, GATHER):
        _gather(steps, step, run)
        at(run.valid, NOWHERE)[number] = blocks
        return
    source, other = steps[step.source], step.source if step.other < 0 else step.other
    first, last, first_tap, taps = box.first, box.last, 0, step.taps
    if step.kind in (DENSE, GROUPED):
        first, last, moved = 0, source.channels, at(run.changed, NOWHERE)[step.source]
        fours = (moved.last + 3) // 4 - moved.first // 4
        # An update multiplies twice: by what the inputs are, and by what they were.
        if run.has_sums and step.kind == DENSE and 2 * fours * step.taps_of_four < taps:
            first, last = moved.first, moved.last
            first_tap, taps = first // 4 * step.taps_of_four, fours * step.taps_of_four
    window = needed(step, source, box, first, last)
    _provide(steps, step.source, run, window)
    _provide(steps, other, run, window)
    if step.kind <= DEPTHWISE:
        weigh(step, source, run, blocks, first_tap, taps, keeps)
    else:
        # Tables go byte by byte, so they leave the channels beside the box to the undamaged image.
        by_bytes = FLOAT_POOL < step.kind < ADD
        if by_bytes and (box.first % BLOCK or (box.last % BLOCK and box.last < step.channels)):
            fill(step, number, run, box)
        for slot in range(run.count):
            inputs, out = image(source, step.source, run, slot), work_image(step, run, slot)
            if step.kind <= FLOAT_POOL:
                pool(step, source, blocks, inputs, out, run.chunk)
            else:
                second = image(steps[other], other, run, slot)
                look_up(step, source, steps[other], box if by_bytes else blocks, inputs, second, out)
    at(run.valid, NOWHERE)[number] = blocks


@inner
def _gather(steps: np.ndarray, step: Any, run: Any) -> None:
    """For each of `count` parts, `table` has three int64: a step, or −1 for `weights`; its runs; and their number."""
    for part in range(step.count):
        own = at(step.table + 24 * part, np.int64)
        if own[0] >= 0:
            _provide(steps, own[0], run, whole(steps[own[0]]))
        for slot in range(run.count):
            first = image(steps[own[0]], own[0], run, slot) if own[0] >= 0 else step.weights
            copy_runs(own[1], own[2], first, work_image(step, run, slot))


@inner
def _entries(patch: Any, run: Any, slot: int) -> tuple[int, int]:
    if not patch.bounds:
        return 0, patch.count
    bounds = at(patch.bounds + 8 * at(run.samples, np.int64)[slot], np.int64)
    return bounds[0], bounds[1]


@inner
def _cell(step: Any, place: int) -> Box:
    y, x, channel = place // step.row, place % step.row // step.pixel, place % step.pixel
    return Box(y, y + 1, x, x + 1, channel, channel + 1)


@inner
def _patched(step: Any, patches: np.ndarray, run: Any, on_sums: int) -> Box:
    """The box that holds what the patches hit of a step's accumulators, or of its outputs."""
    box = NOWHERE
    for number in range(step.first_patch, step.last_patch):
        patch = patches[number]
        for slot in range(run.count if patch.on_sums == on_sums else 0):
            start, stop = _entries(patch, run, slot)
            if stop - start > _FEW_ENTRIES:
                return whole(step)
            for place in range(start, stop):
                box = around(box, _cell(step, at(patch.places, np.int64)[place]))
    return box


@inner
def _apply_patches(step: Any, patches: np.ndarray, run: Any, on_sums: int) -> None:
    for number in range(step.first_patch, step.last_patch):
        patch = patches[number]
        places, values, keep = at(patch.places, np.int64), at(patch.values, np.int64), patch.keep
        for slot in range(run.count if patch.on_sums == on_sums else 0):
            (start, stop), first = _entries(patch, run, slot), work_image(step, run, slot)
            for place in range(start, stop):
                if on_sums:
                    _flip_sum(step, run, slot, _cell(step, places[place]), values[place])
                else:
                    byte = at(first + places[place], np.uint8)
                    byte[0] = at(values[place], np.uint8)[byte[0] & keep]


@inner
def _flip_sum(step: Any, run: Any, slot: int, cell: Box, mask: int) -> None:
    sums = kept_sums(step, run, (slot * step.height + cell.top) * step.width + cell.left)
    at(sums, np.int32)[cell.first] ^= mask
    channel = cell.first & -BLOCK
    store(run.chunk, load(sums + 4 * channel, np.int32))
    targets = step.targets + 8 * (cell.top * step.width + cell.left)
    finish(step, channel, run.chunk, targets, work_image(step, run, slot), np.int64(1))
