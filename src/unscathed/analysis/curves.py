"""What a trial table says: accuracy against rate, areas, tolerated rates, yield and differences.

With several networks on a curve, the network is the unit and intervals are Student's. With one, the
trial is the unit and intervals are Gaffke's. Both are conditional on the test rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from unscathed.analysis.intervals import Estimate, bounded_interval, share_interval, t_interval

CURVE = ["data", "method", "fault", "only"]
NETWORK = ["split", "network"]


def curves(trials: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each curve's identity and trials, in order of appearance."""
    for key, rows in trials.groupby(CURVE, sort=False, observed=True):
        yield dict(zip(CURVE, key, strict=True)), rows


def by_unit(rows: pd.DataFrame) -> pd.DataFrame:
    """One curve's scores with a column a rate, and a row a network or, for one network, a trial."""
    table = rows.groupby([*NETWORK, "rate"])["score"].mean().unstack("rate")
    return table if len(table) > 1 else rows.pivot(index="trial", columns="rate", values="score")


def _weighted(table: pd.DataFrame, weights: pd.Series, lowest: float = 0.0) -> Estimate:
    """The mean of a weighted sum of scores at several rates. Scores are expected from `lowest` to 1."""
    weights = weights[weights > 0]
    scores = table[weights.index].dropna()
    if scores.empty:
        return Estimate(np.nan)
    values = scores.to_numpy() @ weights.to_numpy()
    if scores.min().min() < lowest or scores.max().max() > 1:
        return t_interval(values)
    if table.index.name != "trial":
        return t_interval(values, lowest, 1)
    # The undamaged score is known exactly, so only the rest of the weight is uncertain.
    certain = weights.get(0.0, 0.0)
    known = certain * scores[0.0].iloc[0] if certain else 0.0
    if certain == 1:
        return Estimate(known, known, known)
    return bounded_interval(values, known + (1 - certain) * lowest, known + 1 - certain)


def at_rate(table: pd.DataFrame, rate: float, lowest: float = 0.0) -> Estimate:
    return _weighted(table, pd.Series({rate: 1.0}), lowest)


def area_weights(rates: pd.Index, upto: float) -> pd.Series | None:
    """The trapezoid rule from 0 to `upto` as a weight for each rate; None where the rates do not span that."""
    if not len(rates) or rates[0] != 0 or not 0 < upto <= rates[-1] * (1 + 1e-9):
        return None
    grid = np.append(rates[rates < upto], upto)
    return pd.Series([np.trapezoid(np.interp(grid, rates, one), grid) / upto for one in np.eye(len(rates))], rates)


def area(table: pd.DataFrame, upto: float, lowest: float = 0.0) -> Estimate:
    """Schuman's g: the mean score over rates from 0 to `upto`."""
    weights = area_weights(table.columns, upto)
    return Estimate(np.nan) if weights is None else _weighted(table, weights, lowest)


def network_areas(trials: pd.DataFrame, upto: float) -> pd.Series:
    """g for each network of each curve."""
    means = trials.groupby([*CURVE, *NETWORK, "rate"], observed=True)["score"].mean().unstack("rate")
    weights = area_weights(means.columns, upto)
    if weights is None:
        return pd.Series(np.nan, means.index)
    return means[weights.index[weights > 0]] @ weights[weights > 0]


def tolerated_rate(means: pd.Series, drop: float) -> float:
    """Where mean scores by rate first fall `drop` below the undamaged one, interpolated; inf for never."""
    if means.index[0] != 0:
        return np.nan
    floor = means.iloc[0] - drop
    fallen = np.flatnonzero(means.to_numpy() <= floor + 1e-12)
    if not len(fallen):
        return np.inf
    before, after = means.index[max(0, fallen[0] - 1)], means.index[fallen[0]]
    return float(np.interp(floor, [means[after], means[before]], [after, before]))


def summary(trials: pd.DataFrame) -> pd.DataFrame:
    """A row for each curve and rate: the mean score and its interval, and the shares of predictions spoiled."""
    found = []
    for key, rows in curves(trials):
        table = by_unit(rows)
        for rate, at in rows.groupby("rate"):
            mean, samples = at_rate(table, rate), at["samples"].sum()
            found.append(
                {
                    **key,
                    "rate": rate,
                    "networks": len(at[NETWORK].drop_duplicates()),
                    "trials": len(at),
                    "accuracy": float(mean),
                    "low": mean.low,
                    "high": mean.high,
                    "changed": at["changed"].sum() / samples,
                    "nonfinite": at["nonfinite"].sum() / samples,
                }
            )
    return pd.DataFrame(found)


def chip_yield(trials: pd.DataFrame, target: float | pd.Series) -> pd.DataFrame:
    """For each curve and rate, the share of trials that score at least `target` (one number, or one a trial)."""
    found = []
    for key, rows in curves(trials.assign(score=(trials["score"] >= target - 1e-12).astype(float))):
        table = by_unit(rows)
        for rate in table:
            good = table[rate].dropna()
            share = share_interval(int(good.sum()), len(good)) if table.index.name == "trial" else at_rate(table, rate)
            found.append({**key, "rate": rate, "yield": float(share), "low": share.low, "high": share.high})
    return pd.DataFrame(found)


def differences(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """`by_unit` of the second curve's scores less the first's, over the trials that both have."""
    keys = [*NETWORK, "rate", "trial"]
    both = first[[*keys, "score"]].merge(second[[*keys, "score"]], on=keys)
    return by_unit(both.assign(score=both["score_y"] - both["score_x"]))
