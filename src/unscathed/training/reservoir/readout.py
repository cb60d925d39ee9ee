"""Fitting a linear classifier to a network's outputs."""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression

from unscathed.models.decoders import Readout

PENALTY = 0.03


def fit_readout(
    counts: np.ndarray,
    y: np.ndarray,
    classes: int,
    penalty: float = PENALTY,
    emphasis: np.ndarray | None = None,
) -> Readout:
    """Logistic regression on `counts[sample, output]`. A class that `y` lacks is never the answer."""
    present = np.unique(y)
    weights, bias = np.zeros((classes, counts.shape[1])), np.full(classes, -1e9)
    bias[present] = 0
    if len(present) > 1:
        mean = np.average(counts, axis=0, weights=emphasis)
        # Half a spike keeps an output that hardly ever fires from being blown up.
        scale = np.sqrt(np.average((counts - mean) ** 2, axis=0, weights=emphasis)) + 0.5
        solver = "newton-cholesky" if len(present) * counts.shape[1] <= 500 else "lbfgs"
        with warnings.catch_warnings():
            # Outputs that move together make the solver complain, and the penalty settles them all the same.
            warnings.simplefilter("ignore")
            fitted = LogisticRegression(C=1 / penalty, solver=solver, tol=1e-3, max_iter=300)
            fitted.fit((counts - mean) / scale, y, emphasis)
        # For two classes there is one row, which scores the second against the first.
        scored = present[-len(fitted.coef_) :]
        weights[scored] = fitted.coef_ / scale
        bias[scored] = fitted.intercept_ - weights[scored] @ mean
    return Readout(weights, bias)
