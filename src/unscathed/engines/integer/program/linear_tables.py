"""Recognising a table of two bytes as an add.

Each runtime adds by a formula of its own, and all are close to one straight line. Where some line gives the very same
65,536 entries, a few vector instructions replace the table.
"""

import numpy as np

_GRID = np.stack(np.meshgrid(*[np.arange(-3, 4)] * 2), axis=-1).reshape(-1, 2)
# Only the entries that a first estimate puts this near to a step can decide between the lines around it.
_NEAR = 0.05


def as_linear(table: np.ndarray) -> np.ndarray | None:
    """int32 (a, b, c, d) for which `table[x, y]` is (x · a + y · b + c) >> d, held to the table's range; or None."""
    low, high, codes = int(table.min()), int(table.max()), table.ravel().astype(np.int64)
    inputs, inside = np.indices(table.shape).reshape(2, -1), (codes > low) & (codes < high)
    terms = np.vstack([inputs, np.ones(len(codes))])
    if np.linalg.matrix_rank(normal := terms[:, inside] @ terms[:, inside].T) < 3:
        return None
    line = np.linalg.solve(normal, terms[:, inside] @ (codes[inside] + 0.5))
    real = line @ terms
    if np.abs(real.clip(low, high + 1) - codes - 0.5).max() > 0.5 + _NEAR:
        return None
    shift = 31 - int(np.abs(real).max() + 2).bit_length()
    floors, ceilings = (codes > low) & (real < codes + _NEAR), (codes < high) & (real > codes + 1 - _NEAR)
    if shift < 1 or not floors.any() or not ceilings.any():
        return None

    def offsets(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each pair of slopes, the least and the most that c can be."""
        least = ((codes[floors] << shift) - slopes @ inputs[:, floors]).max(axis=1)
        return least, (((codes[ceilings] + 1) << shift) - 1 - slopes @ inputs[:, ceilings]).min(axis=1)

    # The room between the two is concave in the slopes, so a grid that closes in on the best finds it.
    slopes, step = np.rint(line[:2] * 2**shift).astype(np.int64), max(1, 2**shift >> 14)
    while step:
        least, most = offsets(tried := slopes + step * _GRID)
        best = np.argmax(most - least)
        slopes, offset, step = tried[best], least[best], step // 2
    total = slopes @ inputs + offset
    fits = np.abs(total).max() < 2**31 and np.array_equal((total >> shift).clip(low, high), codes)
    return np.array([*slopes, offset, shift]).astype(np.int32) if fits else None
