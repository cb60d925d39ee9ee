"""How many trials or faults are needed for a given precision."""

from math import ceil

import numpy as np
from scipy import special

from unscathed.analysis.intervals import TAIL
from unscathed.support.errors import InputError

_Z = float(special.ndtri(1 - TAIL))


def faults_for_margin(population: int, margin: float) -> int:
    """Faults to sample for a share within ±`margin` at 95% (Leveugle et al., DATE 2009)."""
    return min(population, ceil(population / (1 + margin**2 * (population - 1) / (_Z**2 * 0.25))))


def trials_for_precision(pilot: np.ndarray, precision: float, low: float = 0.0, high: float = 1.0) -> int:
    """Trials after which the interval of a score from `low` to `high` should be within `precision` of the mean.

    The pilot's trials must not be counted among them: then the interval is valid whatever the pilot showed.
    """
    if not np.isfinite(pilot).all():
        raise InputError("some trials score infinity or NaN, so no number of them gives a precision. Give trials.")
    # The pilot's deviation is itself uncertain, so it is taken a fifth larger.
    spread = _Z * 1.2 * pilot.std()
    unseen = -np.log(TAIL) * max(pilot.mean() - low, high - pilot.mean()) if np.isfinite(high - low) else 0.0
    # Solves spread / √n + unseen / n = precision.
    return max(2, int(np.ceil(((spread + np.sqrt(spread**2 + 4 * precision * unseen)) / (2 * precision)) ** 2)))
