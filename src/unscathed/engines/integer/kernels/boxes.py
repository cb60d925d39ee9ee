"""The part of an image that a fault reaches. Only that part is computed; the rest is read from the undamaged run."""

from typing import Any, NamedTuple

import numpy as np

from unscathed.engines.integer.kernels.records import DENSE, GROUPED
from unscathed.engines.integer.kernels.vectors import BLOCK, at, copy_bytes, differ, inner, load, store


class Box(NamedTuple):
    """Rows, columns and channels, each up to but without the second number."""

    top: int
    bottom: int
    left: int
    right: int
    first: int
    last: int


NOWHERE = Box(2**40, 0, 2**40, 0, 2**40, 0)


@inner
def is_empty(box: Box) -> bool:
    return box.top >= box.bottom


@inner
def whole(step: Any) -> Box:
    return Box(0, step.height, 0, step.width, 0, step.channels)


@inner
def around(a: Box, b: Box) -> Box:
    return Box(
        min(a.top, b.top),
        max(a.bottom, b.bottom),
        min(a.left, b.left),
        max(a.right, b.right),
        min(a.first, b.first),
        max(a.last, b.last),
    )


@inner
def in_blocks(box: Box) -> Box:
    return Box(box.top, box.bottom, box.left, box.right, box.first & -BLOCK, (box.last + BLOCK - 1) & -BLOCK)


@inner
def reached(step: Any, box: Box) -> Box:
    """The outputs of a step whose windows touch a box of its input."""
    if is_empty(box):
        return NOWHERE
    top, left = (
        max(box.top + step.top - step.tall + step.down, 0),
        max(box.left + step.left - step.wide + step.across, 0),
    )
    bottom, right = box.bottom + step.top + step.down - 1, box.right + step.left + step.across - 1
    if step.down * step.across > 1:
        top, bottom, left, right = top // step.down, bottom // step.down, left // step.across, right // step.across
    bottom, right = min(bottom, step.height), min(right, step.width)
    if top >= bottom or left >= right:
        return NOWHERE
    if step.kind in (DENSE, GROUPED):
        return Box(top, bottom, left, right, 0, step.channels)
    return Box(top, bottom, left, right, box.first, box.last)


@inner
def needed(step: Any, source: Any, box: Box, first: int, last: int) -> Box:
    """Some channels of the pixels of its source that a step reads for a box of outputs."""
    return Box(
        max(box.top * step.down - step.top, 0),
        min((box.bottom - 1) * step.down - step.top + step.tall, source.height),
        max(box.left * step.across - step.left, 0),
        min((box.right - 1) * step.across - step.left + step.wide, source.width),
        first,
        last,
    )


@inner
def clean_image(step: Any, run: Any, slot: int) -> int:
    """The address of the first pixel of a step's undamaged image, for the run's sample number `slot`."""
    return step.clean + at(run.samples, np.int64)[slot] * step.clean_pitch


@inner
def work_image(step: Any, run: Any, slot: int) -> int:
    return run.work + slot * run.work_pitch + step.origin


@inner
def image(step: Any, number: int, run: Any, slot: int) -> int:
    """The image that later steps are to read."""
    return clean_image(step, run, slot) if is_empty(at(run.changed, NOWHERE)[number]) else work_image(step, run, slot)


@inner
def fill(step: Any, number: int, run: Any, wanted: Box) -> None:
    """Make the work arenas hold a box of a step's image, by copying what they lack from the undamaged one."""
    had = at(run.valid, NOWHERE)[number]
    box = around(had, in_blocks(wanted))
    if box == had:
        return
    at(run.valid, NOWHERE)[number] = box
    for slot in range(run.count):
        clean, work = clean_image(step, run, slot), work_image(step, run, slot)
        if is_empty(had):
            _copy(step, work, clean, box)
            continue
        top, bottom, left, right, first, last = had
        _copy(step, work, clean, Box(box.top, top, box.left, box.right, box.first, box.last))
        _copy(step, work, clean, Box(bottom, box.bottom, box.left, box.right, box.first, box.last))
        _copy(step, work, clean, Box(top, bottom, box.left, left, box.first, box.last))
        _copy(step, work, clean, Box(top, bottom, right, box.right, box.first, box.last))
        _copy(step, work, clean, Box(top, bottom, left, right, box.first, first))
        _copy(step, work, clean, Box(top, bottom, left, right, last, box.last))


@inner
def _copy(step: Any, target: int, source: int, box: Box) -> None:
    row, pixel = step.row, step.pixel
    if box.left == box.right or box.first == box.last:
        return
    for y in range(box.top, box.bottom):
        start, stop = y * row + box.left * pixel, y * row + box.right * pixel
        if box.last - box.first == pixel:
            copy_bytes(target + start, source + start, stop - start)
            continue
        for channel in range(box.first, box.last, BLOCK):
            place = start + channel
            while place < stop:
                store(target + place, load(source + place, np.uint8))
                place += pixel


@inner
def _differs(step: Any, run: Any, y: int, box: Box) -> bool:
    """Whether one row of a box differs from the undamaged image. Branches cost more here than bytes."""
    first, pixel = box.first & -BLOCK, step.pixel
    start, stop = y * step.row + box.left * pixel, y * step.row + box.right * pixel
    for slot in range(run.count):
        clean, work = clean_image(step, run, slot), work_image(step, run, slot)
        for channel in range(first, box.last, BLOCK):
            place, found = start + channel, False
            while place < stop:
                found |= differ(load(clean + place, np.uint8), load(work + place, np.uint8))
                place += pixel
            if found:
                return True
    return False


@inner
def shrunk(step: Any, run: Any, box: Box) -> Box:
    """A box without those of its outer rows, and in an image of one pixel its outer blocks, that came out undamaged."""
    top, bottom, left, right, first, last = box
    while not _differs(step, run, top, box):
        top += 1
        if top == bottom:
            return NOWHERE
    while bottom - top > 1 and not _differs(step, run, bottom - 1, box):
        bottom -= 1
    if step.height * step.width == 1:
        while last - first > BLOCK and not _differs(step, run, top, Box(0, 1, 0, 1, first, first + 1)):
            first = (first & -BLOCK) + BLOCK
        while last - first > BLOCK and not _differs(step, run, top, Box(0, 1, 0, 1, last - 1, last)):
            last = (last - 1) & -BLOCK
    return Box(top, bottom, left, right, first, last)
