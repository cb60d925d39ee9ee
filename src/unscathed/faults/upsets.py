"""Which bits of the values in flight flip in each inference, for every engine."""

from typing import NamedTuple

import numpy as np
from numba import njit

from unscathed.faults.edit import Edit
from unscathed.faults.sampling import as_indices, by_word, keyed, sparse_sample
from unscathed.faults.sites import Group


class Flips(NamedTuple):
    """An entry for each value that is hit, in order of `rows` and then of `sites`.

    Attributes
    ----------
    rows
        int64 places in the samples that were asked for.
    sites
        int64 flat positions in the group. Those of its r-th repeat in an inference follow from r × its size on.
    masks
        uint64, with the bits that flip.
    """

    rows: np.ndarray
    sites: np.ndarray
    masks: np.ndarray


def flips(edit: Edit, group: Group, samples: np.ndarray) -> Flips:
    """What a "flip" or an "xor" of a group of signals does to the `samples`, which are places in their batch."""
    if edit.operation == "xor":
        index = as_indices(edit.index)
        order = np.argsort(index)
        repeats = np.arange(0, group.in_flight, group.size)
        sites = (repeats[:, None] + index[order]).ravel()
        masks = np.broadcast_to(np.asarray(edit.operand, np.uint64), index.shape)[order]
        rows = np.repeat(np.arange(len(samples)), len(sites))
        return Flips(rows, np.tile(sites, len(samples)), np.tile(masks, len(samples) * len(repeats)))
    upsets, numbers = edit.operand, np.asarray(samples, np.int64) + edit.first_sample
    bits = np.array(upsets.bits, np.int64)
    draw = upsets.total, upsets.rate, upsets.exact, upsets.count or 0
    hits = _drawn(np.uint64(edit.key), numbers, *draw, upsets.start, group.in_flight * len(bits))
    words, masks = by_word(hits, bits)
    rows, sites = np.divmod(words, group.in_flight)
    return Flips(rows, sites, masks)


@njit(cache=True, nogil=True)
def _drawn(
    key: np.uint64, numbers: np.ndarray, total: int, rate: float, exact: bool, count: int, start: int, size: int
) -> np.ndarray:
    """The bits from `start` on that flip in each numbered sample, as row × `size` + bit."""
    hits, found = np.empty(len(numbers) + 16, np.int64), 0
    for row, number in enumerate(numbers):
        for bit in sparse_sample(keyed(key, number), total, rate, exact, count):
            if start <= bit < start + size:
                if found == len(hits):
                    hits = np.concatenate((hits, hits))
                hits[found] = row * size + bit - start
                found += 1
    return hits[:found]
