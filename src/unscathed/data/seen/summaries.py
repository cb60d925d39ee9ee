"""A short row of numbers for each sample, by which samples that are no rows of one array can be recognised."""

from functools import lru_cache

import numpy as np

from unscathed.data.arrays import parts
from unscathed.data.source import Batch, Source

WIDTH = 29


def summaries(data: Source) -> np.ndarray:
    """Fixed random projections of each sample's inputs, shape (samples, WIDTH). Padding at the end changes none."""
    return np.concatenate([_of_batch(batch) for batch in data.batches()])


def _of_batch(batch: Batch) -> np.ndarray:
    inputs = dict(sorted(batch.inputs.items())) if isinstance(batch.inputs, dict) else batch.inputs
    mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
    total = np.zeros((batch.stop - batch.start, WIDTH))
    for place, part in enumerate(map(np.asarray, parts(inputs))):
        if mask is not None and part.shape[: mask.ndim] == mask.shape:
            part = part * (mask != 0).reshape(*mask.shape, *[1] * (part.ndim - mask.ndim))
        flat = np.nan_to_num(part.reshape(len(part), -1).astype(np.float64), posinf=0, neginf=0)
        total += flat @ _directions(place, 1 << flat.shape[1].bit_length())[: flat.shape[1]]
    return total


@lru_cache(maxsize=4)
def _directions(place: int, length: int) -> np.ndarray:
    # NumPy promises that this generator's numbers never change, and a longer draw begins with the shorter one.
    return np.random.RandomState(place).standard_normal((length, WIDTH))
