"""From a network's outputs to a score for each class. The highest wins; a tie goes to the first."""

from dataclasses import dataclass

import numpy as np

from unscathed.support.errors import InputError, check_count


@dataclass(frozen=True)
class Votes:
    """Each class owns `per_class` consecutive outputs, and scores their sum."""

    per_class: int = 1

    def __post_init__(self) -> None:
        check_count("outputs per class", self.per_class)

    def outputs_for(self, classes: int) -> int:
        return classes * self.per_class

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        if self.per_class == 1:
            return outputs
        return outputs.reshape(*outputs.shape[:-1], -1, self.per_class).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class Readout:
    """A linear classifier off the chip: `weights[class, output]` and `bias[class]`."""

    weights: np.ndarray
    bias: np.ndarray

    def __post_init__(self) -> None:
        if not all(isinstance(part, np.ndarray) and np.isfinite(part).all() for part in (self.weights, self.bias)):
            raise InputError("the readout's weights and bias must be arrays of finite numbers.")

    def outputs_for(self, classes: int) -> int:
        if self.weights.ndim != 2 or self.bias.shape != (classes,) or len(self.weights) != classes:
            raise InputError(f"the readout does not have {classes} classes.")
        return self.weights.shape[1]

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64) @ self.weights.T + self.bias


Decoder = Votes | Readout
