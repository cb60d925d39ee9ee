import numpy as np

from unscathed.engines.single_faults import Scorer


def class_scorer(decode, clean, truth, owner):
    """Counts the classes that change, and the right ones gained, given how outputs turn into a class."""

    def compare(outputs, rows):
        classes = decode(outputs)
        return classes != clean[rows], (classes == truth[rows]).astype(int) - (clean[rows] == truth[rows])

    return Scorer(compare, np.int32, owner, clean, truth)
