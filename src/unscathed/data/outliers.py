"""Training values that lie far from all others, such as −999 for "not measured"."""

import numpy as np

_SAMPLE = 4000
# Wild is what lies beyond a gap of so many times the other values' range, or so many ranges away without one.
_GAP, _REACH = 2.5, 10
# A feature with few levels, such as a rare count, has a small range by nature.
_STEPS = 20
# Wild values end up this share of the range outside it, so a class that they mark can still be told apart.
_MARGIN = 0.25


def without_outliers(rows: np.ndarray) -> tuple[np.ndarray, dict[int, int]]:
    """The rows with wild values moved to just outside their feature's range, and how many each feature had.

    Up to a twentieth of a feature's values can be wild at each end. Without any, `rows` itself comes back.
    """
    sample = np.sort(rows[:: -(-len(rows) // _SAMPLE)], axis=0).astype(np.float64)
    low, high = sample[len(sample) // 5], sample[-1 - len(sample) // 5]
    suspects = (rows.max(axis=0) > high + _GAP * (high - low)) | (rows.min(axis=0) < low - _GAP * (high - low))
    tamed, counts = rows, {}
    for feature in np.flatnonzero(suspects).tolist():
        values = np.sort(rows[:, feature]).astype(np.float64)
        bottom, top = -_highest_tame(-values[::-1]), _highest_tame(values)
        if count := np.count_nonzero((values < bottom) | (values > top)):
            tamed = rows.astype(np.result_type(rows, np.float32)) if tamed is rows else tamed
            margin = _MARGIN * (top - bottom)
            tamed[:, feature], counts[feature] = tamed[:, feature].clip(bottom - margin, top + margin), int(count)
    return tamed, counts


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
