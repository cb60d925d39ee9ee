"""95% intervals for a mean."""

from typing import Self

import numpy as np
from scipy import special

TAIL = 0.025
_DRAWS = 4000
_MOST_LEVELS = 128


class Estimate(float):
    """A mean, with the ends `low` and `high` of its 95% interval."""

    low: float
    high: float

    def __new__(cls, mean: float, low: float = np.nan, high: float = np.nan) -> Self:
        estimate = super().__new__(cls, mean)
        estimate.low, estimate.high = float(low), float(high)
        return estimate

    def __repr__(self) -> str:
        return f"{self:.4f} [{self.low:.4f}, {self.high:.4f}]"


def bounded_interval(values: np.ndarray, low: float = 0.0, high: float = 1.0) -> Estimate:
    """Gaffke's interval, which allows for a rare extreme outcome that the values do not show.

    Each end is a quantile of the values' mean under uniform Dirichlet weights, with the bound on that
    side added as one more value. On zeros and ones it is Clopper and Pearson's interval.
    """
    ordered = np.sort(values)
    levels, starts = np.unique(ordered, return_index=True)
    if len(levels) > _MOST_LEVELS:
        # Neighbouring values share a weight and stand at their mean, which keeps the cost fixed.
        cuts = np.concatenate([np.linspace(levels[0], levels[-1], _MOST_LEVELS), levels[:: len(levels) // 32]])
        starts = np.unique(ordered.searchsorted(cuts))
    counts = np.diff(starts, append=len(ordered))
    levels = np.add.reduceat(ordered, starts) / counts
    weights = np.random.default_rng(0).standard_gamma(np.append(counts, 1), (_DRAWS, len(counts) + 1))
    weights /= weights.sum(axis=1, keepdims=True)
    seen, unseen, mean = weights[:, :-1] @ levels, weights[:, -1], ordered.mean()
    ends = np.quantile(seen + unseen * low, TAIL), np.quantile(seen + unseen * high, 1 - TAIL)
    return Estimate(mean, min(mean, ends[0]), max(mean, ends[1]))


def t_interval(values: np.ndarray, low: float = -np.inf, high: float = np.inf) -> Estimate:
    """Student's interval, cut to the possible range."""
    mean, count = values.mean(), len(values)
    if count < 2 or not np.isfinite(mean):
        return Estimate(mean)
    half = special.stdtrit(count - 1, 1 - TAIL) * values.std(ddof=1) / np.sqrt(count)
    return Estimate(mean, max(low, mean - half), min(high, mean + half))


def share_interval(hits: int, count: int) -> Estimate:
    """Clopper and Pearson's interval for a share."""
    low = special.betaincinv(hits, count - hits + 1, TAIL) if hits else 0.0
    high = special.betaincinv(hits + 1, count - hits, 1 - TAIL) if hits < count else 1.0
    return Estimate(hits / count, low, high)
