"""What a trial table says: accuracy against rate, areas, yield and differences.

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
    """One curve's scores with a column a rate, and a row a network or, for one network, a trial.

    NaN stands for a trial that was not run. One that scored NaN is −inf here, so that no mean passes it over.
    """
    rows = rows.assign(score=rows["score"].fillna(-np.inf))
    table = rows.groupby([*NETWORK, "rate"])["score"].mean().unstack("rate")
    return table if len(table) > 1 else rows.pivot(index="trial", columns="rate", values="score")


def _weighted(table: pd.DataFrame, weights: pd.Series, lowest: float = 0.0) -> Estimate:
    """The mean of a weighted sum of scores at several rates. Scores are expected from `lowest` to 1."""
    scores = table[weights.index].dropna()
    if scores.empty or not np.isfinite(scores.to_numpy()).all():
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
    """Equation 1 of Schuman et al. as a weight for each of 0, 0.1, ..., `upto`; None unless all are among `rates`."""
    steps = np.round(10 * upto)
    if not steps >= 1 or abs(10 * upto - steps) > 1e-9:
        return None
    weights = pd.Series(1 / steps, np.arange(steps + 1) / 10)
    weights.iloc[[0, -1]] /= 2
    return weights if weights.index.isin(rates).all() else None


def area(table: pd.DataFrame, upto: float, lowest: float = 0.0) -> Estimate:
    """Schuman's g: the mean score over rates from 0 to `upto`, by the trapezoid rule on steps of 0.1."""
    weights = area_weights(table.columns, upto)
    return Estimate(np.nan) if weights is None else _weighted(table, weights, lowest)


def network_areas(trials: pd.DataFrame, upto: float) -> pd.Series:
    """g for each network of each curve."""
    means = trials.groupby([*CURVE, *NETWORK, "rate"], observed=True)["score"].mean(skipna=False).unstack("rate")
    weights = area_weights(means.columns, upto)
    if weights is None:
        return pd.Series(np.nan, means.index)
    return means[weights.index] @ weights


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
