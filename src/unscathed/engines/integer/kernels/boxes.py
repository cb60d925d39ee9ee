"""The part of an image that a fault reaches. Only that part is computed; the rest is read from the undamaged run."""

from typing import Any, NamedTuple

import numpy as np

from unscathed.engines.integer.kernels.records import DENSE, GROUPED
from unscathed.engines.integer.kernels.vectors import BLOCK, at, differ, inner, load, store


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
    row, pixel = step.row, step.pixel
    for slot in range(run.count):
        clean, work = clean_image(step, run, slot), work_image(step, run, slot)
        for y in range(box.top, box.bottom):
            for channel in range(box.first, box.last, BLOCK):
                held = had.top <= y < had.bottom and had.first <= channel < had.last
                left, right = (had.left, had.right) if held else (box.right, box.right)
                start = y * row + channel
                for x in range(box.left, left):
                    store(work + start + x * pixel, load(clean + start + x * pixel, np.uint8))
                for x in range(right, box.right):
                    store(work + start + x * pixel, load(clean + start + x * pixel, np.uint8))


@inner
def _differs(step: Any, run: Any, box: Box) -> bool:
    for slot in range(run.count):
        clean, work = clean_image(step, run, slot), work_image(step, run, slot)
        for y in range(box.top, box.bottom):
            for x in range(box.left, box.right):
                start = y * step.row + x * step.pixel
                for place in range(start + (box.first & -BLOCK), start + box.last, BLOCK):
                    if differ(load(clean + place, np.uint8), load(work + place, np.uint8)):
                        return True
    return False


@inner
def shrunk(step: Any, run: Any, box: Box) -> Box:
    """A box without those of its outer rows and columns, and in one pixel its outer blocks, that came out undamaged."""
    top, bottom, left, right, first, last = box
    while not _differs(step, run, Box(top, top + 1, left, right, first, last)):
        top += 1
        if top == bottom:
            return NOWHERE
    while bottom - top > 1 and not _differs(step, run, Box(bottom - 1, bottom, left, right, first, last)):
        bottom -= 1
    while right - left > 1 and not _differs(step, run, Box(top, bottom, left, left + 1, first, last)):
        left += 1
    while right - left > 1 and not _differs(step, run, Box(top, bottom, right - 1, right, first, last)):
        right -= 1
    if step.height * step.width == 1:
        while last - first > BLOCK and not _differs(step, run, Box(0, 1, 0, 1, first, first + 1)):
            first = (first & -BLOCK) + BLOCK
        while last - first > BLOCK and not _differs(step, run, Box(0, 1, 0, 1, last - 1, last)):
            last = (last - 1) & -BLOCK
    return Box(top, bottom, left, right, first, last)
