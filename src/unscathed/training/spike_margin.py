"""Credit by how far the right class leads in spikes, which a search can climb where accuracy is flat."""

import numpy as np
from numba import njit

# Nothing for a wrong answer, and all for a right one.
ACCURACY = np.array([0.0, 1.0])
# From four spikes behind to four ahead, steepest around a tie so that turning an answer right counts most.
_LEADS = np.linspace(-1, 1, 8)
MARGIN = 0.5 + 0.5 * np.sign(_LEADS) * np.sqrt(np.abs(_LEADS))


@njit(cache=True, nogil=True)
def mean_credit(counts: np.ndarray, y: np.ndarray, credit: np.ndarray) -> float:
    """`credit` is a table by lead. Its upper half is for right answers, the narrowest win first."""
    half, total = len(credit) // 2, 0.0
    for sample in range(len(y)):
        truth, lead = y[sample], half - 1
        own = counts[sample, np.uintp(truth)]
        for other in range(counts.shape[1]):
            # A tie goes to the lower class.
            gap = own - counts[sample, other] - (other < truth)
            lead = min(lead, gap + half * (other == truth))
        total += credit[np.uintp(half + max(lead, -half))]
    return total / len(y)
