"""More rows like the training rows, so that a fit does not lean on where single rows happen to lie."""

import numpy as np

from unscathed.models.encoders import power_of_two_near

BLUR = 1.2


def blurred(
    X: np.ndarray, y: np.ndarray, count: int, rng: np.random.Generator, blur: float = BLUR
) -> tuple[np.ndarray, np.ndarray]:
    """`count` rows and their classes, from a kernel density estimate of each class.

    A feature's bandwidth is `blur` × its deviation within classes × rows^(−1/5).
    """
    within = X.copy()
    for label in np.unique(y):
        within[y == label] -= X[y == label].mean(axis=0)
    unit = power_of_two_near(within)
    rows, bandwidth = np.arange(count) % len(y), blur * len(y) ** -0.2 * unit * (within / unit).std(axis=0)
    return X[rows] + bandwidth * rng.normal(size=(count, X.shape[1])), y[rows]
