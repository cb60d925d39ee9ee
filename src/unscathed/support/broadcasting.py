"""Arrays that stand for larger ones, as a scale for each channel does."""

import numpy as np


def narrowest(values: np.ndarray) -> np.ndarray:
    """The smallest array with as many axes that broadcasts to `values`."""
    for axis in range(values.ndim):
        if np.all(values == (first := values.take([0], axis))):
            values = first
    return values
