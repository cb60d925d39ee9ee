"""Whether two sets of rows have more in common than two samples from one source would."""

import numpy as np
from scipy import special

LEVEL = 1e-3
_SLOPES = np.geomspace(1e-3, 50, 40)[:, None]


def share_more_than_chance(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays of keys overlap more than they would once in a thousand random deals of all their keys.

    Where keys seldom repeat, a few shared ones are enough. Where few keys are possible, all are shared in
    any case, and only their counts can tell.
    """
    if not len(first) or not len(second):
        return False
    codes = np.unique(np.concatenate([first, second]), return_inverse=True)[1]
    one, two = (np.bincount(part, minlength=codes.max() + 1) for part in np.split(codes, [len(first)]))
    if np.array_equal(one, two):
        return True
    # Counting each shared key once still sees rows that one side holds many copies of.
    return any(_log_odds(one, two, most) < np.log(LEVEL) for most in (1, len(first)))


def _log_odds(one: np.ndarray, two: np.ndarray, most: int) -> float:
    """The log of Chernoff's bound on the odds of so large an overlap. A shared key counts up to `most` times."""
    share, overlap = one.sum() / (one.sum() + two.sum()), np.minimum(one, two).clip(max=most).sum()
    bound = -_SLOPES[:, 0] * overlap
    for total, keys in zip(*np.unique(one + two, return_counts=True), strict=True):
        dealt = np.arange(total + 1)
        ways = -special.betaln(dealt + 1, total - dealt + 1) - np.log(total + 1)
        log_odds = ways + dealt * np.log(share) + (total - dealt) * np.log1p(-share)
        bound += keys * special.logsumexp(log_odds + _SLOPES * np.minimum(dealt, total - dealt).clip(max=most), axis=1)
    return float(bound.min())
