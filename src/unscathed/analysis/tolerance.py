"""The tolerated rate: where a curve's mean score has first got worse by a given drop."""

from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd

from unscathed.analysis.curves import NETWORK, at_rate, by_unit
from unscathed.analysis.intervals import Estimate, t_interval
from unscathed.models.tasks.scale import Scale

# The fall is located once the two swept rates around it are within this ratio.
_LOCATED = 1.25
_LOWEST_RATE = 1e-12
# Where trials are noisy, the rates within this ratio of the fall are filled in, up to so many, a few in each round.
_NEAR, _MOST_NEAR, _A_ROUND = 1.6, 12, 4


class ToleratedRate(Estimate):
    """A tolerated rate. It is infinite where the score never falls that far.

    Attributes
    ----------
    bracket
        The last swept rate before the mean score falls, and the first at which it has.
    located
        Whether those are within 25% of each other. Then the value is interpolated between them. Otherwise it is
        the lower one, since nothing is known of the rates between.
    low, high
        The 95% interval: the last swept rate up to which the score is surely above the floor, and the first at
        which it is surely below.
    """

    bracket: tuple[float, float]

    def __new__(
        cls, rate: float, low: float = np.nan, high: float = np.nan, bracket: tuple[float, float] = (np.nan, np.nan)
    ) -> Self:
        found = super().__new__(cls, rate, low, high)
        found.bracket = bracket
        return found

    @property
    def located(self) -> bool:
        return _is_narrow(*self.bracket)

    def __repr__(self) -> str:
        before, after = self.bracket
        if self.located:
            return f"{self:.2g} [{self.low:.3g}, {self.high:.3g}]"
        if np.isfinite(after):
            return f"between {before:.3g} and {after:.3g}"
        return f"> {before:.3g}" if before > 0 else "–"


def _gains(trials: pd.DataFrame, scale: Scale, axis: str = "rate") -> tuple[pd.DataFrame, Scale]:
    """One curve's trials, with a score of which more is better, which has bounds, and which is never NaN.

    No number of trials pins down a mean that one wild trial can move. So where the score has no bounds, a trial
    counts as at most `scale.range` from the undamaged network, as for accuracy, whose range is all of it.
    """
    sign = scale.sign(f"the tolerated {axis}")
    scores, scale = (sign * trials["score"]).fillna(-np.inf), scale if sign > 0 else scale.negated()
    if np.isinf(scale.high - scale.low):
        clean = scores.where(trials[axis] == 0).groupby([trials[name] for name in NETWORK]).transform("first")
        scores = scores.clip(clean - scale.range, clean + scale.range)
        scale = replace(scale, low=max(scale.low, clean.min() - scale.range), high=scores.max())
    return trials.assign(score=scores), scale


def tolerated_rate(trials: pd.DataFrame, scale: Scale, axis: str = "rate", *, pooled: bool = False) -> ToleratedRate:
    """From one curve's trials, which include those of rate 0.

    With `pooled`, the rates were chosen by `next_rates`, and lie so close that their means are smoothed first.
    """
    trials, scale = _gains(trials, scale, axis)
    table = by_unit(trials, axis)
    drop = scale.drop
    means = _pooled(table.mean(), drop) if pooled else table.mean()
    if not np.isfinite(means.iloc[0]):
        return ToleratedRate(np.nan)
    floor = _floor(means, drop)
    before, after = _bracket(means > floor)
    if table.index.name == "trial":
        scores = [at_rate(table, rate, scale) for rate in table]
    else:
        # Each network is held against its own undamaged score, so their unlike starts do not widen the interval.
        falls = table.sub(table[0], axis=0) + means.iloc[0]
        scores = [t_interval(falls[rate].dropna().to_numpy()) for rate in table]
    low = _bracket(pd.Series([score.low > floor for score in scores], means.index))[0]
    high = _bracket(pd.Series([not score.high <= floor for score in scores], means.index))[1]
    rate = before if np.isfinite(after) else np.inf
    if _is_narrow(before, after) and np.isfinite(means[after]):
        rate = float(np.interp(floor, [means[after], means[before]], [after, before]))
    return ToleratedRate(rate, min(low, before), max(high, after), (before, after))


def next_rates(trials: pd.DataFrame, scale: Scale) -> list[float]:
    """The rates to add to one curve's trials in search of its tolerated rate; none once that is located."""
    if scale.greater_is_better is None:
        return []
    drop = scale.drop
    trials, _ = _gains(trials, scale)
    means = _pooled(by_unit(trials).mean(), drop)
    before, after = _bracket(means > _floor(means, drop))
    if before == 1 or after <= _LOWEST_RATE or not np.isfinite(means.iloc[0]):
        return []
    if np.isinf(after):
        return [min(1.0, 2 * before)]
    if not _is_narrow(before, after):
        return [float(f"{np.sqrt(before * after) if before else after / 10:.2g}")]
    # One unlucky rate can pin the search. A score falls at least in proportion to the rate, so an error of an
    # eighth of the drop, twice over, is within 25% of the rate.
    ends = after / _NEAR, min(1.0, before * _NEAR)
    near = trials[trials["rate"].between(*ends)]
    variance = near.groupby([*NETWORK, "rate"])["score"].var().mean()
    if not np.sqrt(variance / len(near)) > drop / 8:
        return []
    rates, added = sorted({*ends, *near["rate"]}), []
    for _ in range(min(_A_ROUND, _MOST_NEAR - near["rate"].nunique())):
        widest = int(np.argmax(np.diff(np.log(rates))))
        added.append(float(f"{np.sqrt(rates[widest] * rates[widest + 1]):.3g}"))
        rates.insert(widest + 1, added[-1])
    return added


def _floor(means: pd.Series, drop: float) -> float:
    """The score that counts as a fall. The margin makes one of exactly `drop` count, however it was rounded."""
    return means.iloc[0] - drop + 1e-12 * min(1.0, 20 * drop or 1.0)


def _pooled(means: pd.Series, drop: float) -> pd.Series:
    """Mean scores that never rise with the rate, by isotonic regression, as far as the first that has fallen far."""
    from scipy.optimize import isotonic_regression

    values = means.to_numpy(np.float64, copy=True)
    stop = 1 + int(np.argmin(np.append(values[1:] > values[0] - 4 * drop, False)))
    if stop > 1:
        values[1:stop] = isotonic_regression(values[1:stop], increasing=False).x
    return pd.Series(values, means.index)


def _bracket(holds: pd.Series) -> tuple[float, float]:
    """The last rate up to which something holds, and the first at which it does not, or infinity. Rate 0 holds."""
    first = 1 + int(np.argmin(np.append(holds.to_numpy(np.bool_)[1:], False)))
    rates = [*holds.index, np.inf]
    return float(rates[first - 1]), float(rates[first])


def _is_narrow(before: float, after: float) -> bool:
    return after <= _LOCATED * before * (1 + 1e-9)
