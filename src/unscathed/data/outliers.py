"""Finding "wild" training values, which lie far from all the "tame" others, such as −999 for "not measured"."""

from typing import Any

import numpy as np

_SAMPLE = 4000
# A value is wild beyond a gap of _GAP times the other values' range or, without a gap, _REACH such ranges away.
_GAP, _REACH = 2.5, 10
# A feature with few levels, such as a rare count, has a small range by nature.
_STEPS = 20
# Wild values end up this share of the range outside it, so they can still be told from the others.
_MARGIN = 0.25

# A feature, and the lowest and the highest value that it may have.
Limit = tuple[int, float, float]


def find_limits(rows: np.ndarray, labels: np.ndarray | None = None) -> tuple[Limit, ...]:
    """Limits for the features of `rows`, shape (samples, features), that have wild values.

    Far values that are usual for one of the classes in `labels` are what marks that class, and are not wild.
    """
    limits = []
    for feature in _suspects(rows):
        values = rows[:, feature].astype(np.float64)
        bottom, top = _tame_range(values)
        far = (values < bottom) | (values > top)
        for label in np.unique(labels[far]) if labels is not None else ():
            if (mine := labels == label).sum() > 2 and far[mine].mean() > 0.5:
                low, high = _tame_range(values[mine])
                bottom, top = min(bottom, low), max(top, high)
        if values.min() < bottom or values.max() > top:
            margin = _MARGIN * (top - bottom)
            limits.append((feature, bottom - margin, top + margin))
    return tuple(limits)


def held_within(rows: Any, limits: tuple[Limit, ...]) -> Any:
    """The rows, flat and with each limited feature clipped. Without limits, `rows` itself."""
    if not limits:
        return rows
    held = np.array(rows, np.float64).reshape(len(rows), -1)
    for feature, low, high in limits:
        held[:, feature] = held[:, feature].clip(low, high)
    return held


def _suspects(rows: np.ndarray) -> list[int]:
    """The features in which a sample shows a wide gap or a long tail. Only those are worth sorting whole."""
    sample = np.vstack([rows.min(axis=0), np.sort(rows[:: -(-len(rows) // _SAMPLE)], axis=0), rows.max(axis=0)])
    sample = sample.astype(np.float64)
    whole, core = sample[-1] - sample[0], sample[-1 - len(sample) // 20] - sample[len(sample) // 20]
    return np.flatnonzero((np.diff(sample, axis=0).max(axis=0) > 0.3 * whole) | (whole > _REACH * core)).tolist()


def _tame_range(values: np.ndarray) -> tuple[float, float]:
    distinct, counts = np.unique(values, return_counts=True)
    # A code for "missing" may fill many rows, and is still one value.
    inner = np.ptp(distinct[1:-1]) if len(distinct) > 3 else np.diff(distinct).min(initial=np.inf)
    for end, gap in zip((0, -1), np.diff(distinct)[[0, -1]] if len(distinct) > 2 else (0, 0), strict=True):
        if gap > _GAP * inner and 2 * counts[end] < len(values):
            counts[end] = 1
    # In a feature that is nearly always 0, the other values show what is usual.
    usual = counts.argmax()
    if counts[usual] > 0.8 * counts.sum():
        counts[usual] = max(1, counts.sum() - counts[usual])
    ascending = np.repeat(distinct, counts)
    return -_highest_tame(-ascending[::-1]), _highest_tame(ascending)


def _highest_tame(ascending: np.ndarray) -> float:
    few = max(len(ascending) // 20, min(3, len(ascending) // 6))
    core, tail = ascending[few : len(ascending) - few], ascending[len(ascending) - few - 1 :]
    if not (steps := np.count_nonzero(np.diff(core))):
        return float(ascending[-1])
    span = core[-1] - core[0]
    least = _STEPS * span / steps
    beyond_gap = np.diff(tail) > np.maximum(_GAP * (tail[:-1] - core[0]), least)
    wild = np.flatnonzero(beyond_gap | (tail[1:] - core[-1] > max(_REACH * span, least)))
    return float(tail[wild[0] if len(wild) else -1])
