"""What a trial table says: the score against the rate, areas, yield and differences.

With several networks on a curve, the network is the unit and intervals are Student's. With one, the trial is the
unit, and intervals are Gaffke's if the score has bounds. All are conditional on the test rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from unscathed.analysis.intervals import Estimate, bounded_interval, share_interval, t_interval
from unscathed.models.tasks.scale import Scale

CURVE = ["data", "method", "fault", "only"]
NETWORK = ["split", "network"]
SHARE = Scale()


def curves(trials: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each curve's identity and trials, in order of appearance."""
    for key, rows in trials.groupby(CURVE, sort=False, observed=True):
        yield dict(zip(CURVE, key, strict=True)), rows


def axis_of(table: pd.DataFrame) -> str:
    """What was swept: the "rate" of faults, or their "count"."""
    return "count" if "count" in table else "rate"


def by_unit(rows: pd.DataFrame, axis: str = "rate") -> pd.DataFrame:
    """One curve's scores, with a column for each rate or count. Each row is a network or, with only one, a trial.

    NaN stands for a trial that was not run. One that scored NaN is −inf here, so that no mean passes it over.
    """
    rows = rows.assign(score=rows["score"].fillna(-np.inf))
    table = rows.groupby([*NETWORK, axis])["score"].mean().unstack(axis)
    return table if len(table) > 1 else rows.pivot(index="trial", columns=axis, values="score")


def _weighted(table: pd.DataFrame, weights: pd.Series, scale: Scale) -> Estimate:
    """The mean of a weighted sum of scores at several rates."""
    scores = table[weights.index].dropna().to_numpy()
    with np.errstate(invalid="ignore", over="ignore"):
        values = scores @ weights.to_numpy()
        if not len(values) or not np.isfinite(mean := values.mean()):
            # Only a score with a direction has a worst value to stand for a trial that gave no number.
            return Estimate(*[mean] * 3) if len(values) and scale.greater_is_better is not None else Estimate(np.nan)
        if scores.min() < scale.low or scores.max() > scale.high:
            return t_interval(values)
        if table.index.name != "trial" or np.isinf(scale.high - scale.low):
            return t_interval(values, scale.low, scale.high)
    # The undamaged score is known exactly, so only the rest of the weight is uncertain.
    certain = weights.get(0, 0.0)
    known = certain * scores[0, 0] if certain else 0.0
    if certain == 1:
        return Estimate(known, known, known)
    return bounded_interval(values, known + (1 - certain) * scale.low, known + (1 - certain) * scale.high)


def at_rate(table: pd.DataFrame, rate: float, scale: Scale = SHARE) -> Estimate:
    return _weighted(table, pd.Series({rate: 1.0}), scale)


def mean_interval(scores: np.ndarray, scale: Scale) -> Estimate:
    """The mean of some trials' scores."""
    return at_rate(pd.DataFrame({1.0: scores}).rename_axis("trial"), 1.0, scale)


def area_weights(rates: pd.Index, upto: float) -> pd.Series | None:
    """Equation 1 of Schuman et al. as a weight for each of 0, 0.1, ..., `upto`; None unless all are among `rates`."""
    steps = np.round(10 * upto)
    if not steps >= 1 or abs(10 * upto - steps) > 1e-9:
        return None
    weights = pd.Series(1 / steps, np.arange(steps + 1) / 10)
    weights.iloc[[0, -1]] /= 2
    return weights if weights.index.isin(rates).all() else None


def area(table: pd.DataFrame, upto: float, scale: Scale = SHARE) -> Estimate:
    """Schuman's g: the mean score over rates from 0 to `upto`, by the trapezoid rule on steps of 0.1."""
    weights = area_weights(table.columns, upto)
    return Estimate(np.nan) if weights is None else _weighted(table, weights, scale)


def network_areas(trials: pd.DataFrame, upto: float) -> pd.Series:
    """g for each network of each curve."""
    means = trials.groupby([*CURVE, *NETWORK, "rate"], observed=True)["score"].mean(skipna=False).unstack("rate")
    weights = area_weights(means.columns, upto)
    if weights is None:
        return pd.Series(np.nan, means.index)
    return means[weights.index] @ weights


def _points(rows: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """One curve's trials by rate, each time with the rate and any count."""
    for rate, at in rows.groupby("rate"):
        yield {"count": at["count"].iloc[0], "rate": rate} if "count" in at else {"rate": rate}, at


def summary(trials: pd.DataFrame, scale: Scale = SHARE, transient: bool = False) -> pd.DataFrame:
    """A row for each curve and rate: the mean score, and the share of changed answers, each with its interval.

    Under a `transient` fault each inference has flips of its own, so the inference is the unit for one network.
    """
    found = []
    for key, rows in curves(trials):
        scores, shares = by_unit(rows), by_unit(rows.assign(score=rows["changed"] / rows["samples"]))
        for point, at in _points(rows):
            mean, changed = at_rate(scores, point["rate"], scale), at_rate(shares, point["rate"])
            if transient and point["rate"] and scores.index.name == "trial":
                changed = share_interval(int(at["changed"].sum()), int(at["samples"].sum()))
                if "correct" in at and np.allclose(at["correct"] / at["samples"], at["score"]):
                    mean = share_interval(int(at["correct"].sum()), int(at["samples"].sum()))
            found.append(
                {
                    **key,
                    **point,
                    "networks": len(at[NETWORK].drop_duplicates()),
                    "trials": len(at),
                    scale.column: float(mean),
                    "low": mean.low,
                    "high": mean.high,
                    "changed": float(changed),
                    "nonfinite": at["nonfinite"].sum() / at["samples"].sum(),
                    "changed_low": changed.low,
                    "changed_high": changed.high,
                    "score": float(mean),
                }
            )
    return pd.DataFrame(found)


def chip_yield(trials: pd.DataFrame, target: float | pd.Series, sign: int = 1) -> pd.DataFrame:
    """For each curve and rate, the share of trials that are at least as good as `target` (one number, or one a trial).

    `sign` is −1 where a lower score is better.
    """
    found = []
    for key, rows in curves(trials.assign(score=(sign * (trials["score"] - target) >= -1e-12).astype(float))):
        table = by_unit(rows)
        for point, _ in _points(rows):
            good = table[rate := point["rate"]].dropna()
            share = share_interval(int(good.sum()), len(good)) if table.index.name == "trial" else at_rate(table, rate)
            found.append({**key, **point, "yield": float(share), "low": share.low, "high": share.high})
    return pd.DataFrame(found)


def differences(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """`by_unit` of the second curve's scores less the first's, over the trials that both have."""
    keys = [*NETWORK, axis_of(first), "trial"]
    both = first[[*keys, "score"]].merge(second[[*keys, "score"]], on=keys)
    with np.errstate(invalid="ignore", over="ignore"):
        return by_unit(both.assign(score=both["score_y"] - both["score_x"]), axis_of(first))
