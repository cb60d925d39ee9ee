"""What the kernels are told: a table of steps, the state of one run, and the faults.

Each step writes one image of bytes, (height, width, channels), with the channels padded to whole blocks of 16 and
a border of zero points for the convolutions that read it. A code is stored as an unsigned byte. The images of one
sample lie together in an *arena*. Every field is an int64, and those that name arrays hold addresses.
"""

import numpy as np

# The kinds of step.
INPUT, STORED, GATHER, DENSE, GROUPED, DEPTHWISE, MAX_POOL, SUM_POOL, FLOAT_POOL, LOOKUP, PAIR, ADD = range(12)
# How accumulators become bytes. The short way to rescale suits multipliers below ½ whose halves all round up.
BARE, RESCALE, RESCALE_SHORT, RESCALE_FLOAT, THRESHOLDS = range(5)
# How many pixels are listed before their sums are formed.
CHUNK = 64


def _record(*lines: str) -> np.dtype:
    return np.dtype([(name, np.int64) for line in lines for name in line.split()], align=True)


STEP = _record(
    # The steps that it reads, or −1.
    "kind source other",
    # Its image: the size, the bytes from row to row and from pixel to pixel, and the first pixel's place in an arena.
    "height width channels row pixel origin",
    # The first pixel of the undamaged image of sample 0, and the bytes to the next sample's.
    "clean clean_pitch",
    # Its window: the rows and columns that it spans, its stride, and the padding before the first pixel.
    "tall wide down across top left",
    # The `Taps`: their distances, their number, and how many belong to each four input channels. `shifts` has the first
    # input channel of each block.
    "distances taps taps_of_four shifts weights small",
    # The `Pixels` of its whole image.
    "corners numbers targets",
    # The int32 that sums start from, the biases where adding them must saturate (or 0), and the input's zero point.
    "starts saturating input_zero",
    # The place of its accumulators among a sample's, where those are kept.
    "sums",
    # The output's zero point, lowest and highest byte, and the bytes from one level of a threshold to the next.
    "finish zero low high gain",
    # What else its kind needs, which the kernel of that kind describes.
    "constants table table_pitch count",
    # The bytes that clipping lets pass.
    "floor ceiling",
    # The damage: the channels whose stored values it changes, and the step's run of `PATCH`es.
    "first_damaged last_damaged first_patch last_patch",
)

RUN = _record(
    # The samples that run together: their int64 numbers, and how many they are.
    "samples count",
    # The arenas that they write, the bytes from one to the next, and the room for their accumulators.
    "work work_pitch sums",
    # Whether undamaged images are there to start from, and whether undamaged accumulators are, or are to be kept.
    "has_clean has_sums keeps_sums",
    # For each step, a `Box` outside which its image is undamaged, and one within which the work arenas hold it.
    "changed valid",
    # Room for a chunk of pixels: the corners of their windows, their numbers, where they go, and their sums.
    "corners numbers targets chunk",
)

# Edits of one step's outputs, or of its accumulators if `on_sums`. Entries `bounds[sample]` to `bounds[sample + 1]`
# hit a sample or, without bounds, all `count` hit each. An entry has a byte's place from the first pixel and, in
# `values`, a mask of bits to flip in the accumulator, or the address of the new byte for each (old byte & `keep`).
PATCH = _record("on_sums bounds count places values keep")

# One fault of a scan, in one `channel` of one pixel, or of all for a `y` of −1. It gives the new byte by a `table`
# as a patch does. With none, the accumulator gains `plain` + `by_input` × the input at `distance`, and `mask` flips.
SINGLE_FAULT = _record("y x channel table keep plain by_input distance mask")
