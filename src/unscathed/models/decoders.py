"""From a network's outputs to a score for each class. The highest wins; a tie goes to the first."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from unscathed.support.errors import InputError, check_count

NO_ANSWER = -1
# So many outputs from 0 to 1 are no logits that happen to lie there.
_ENOUGH_TO_TELL = 8


def threshold_for(low: float, high: float, count: int) -> float:
    """Where a yes-or-no output turns to yes, given that `count` undamaged ones range from `low` to `high`."""
    if low < 0 or high > 1:
        return 0.0
    if count < _ENOUGH_TO_TELL:
        raise InputError(
            "these few outputs all lie from 0 to 1, so they may be logits or probabilities. Give more rows, or pass "
            "task=us.Classification(threshold=0) for logits and 0.5 for probabilities."
        )
    return 0.5


def yes_or_no(outputs: np.ndarray, threshold: float) -> np.ndarray:
    """1 for each output above the threshold, 0 for one that is not, and NO_ANSWER for one that is not finite."""
    return np.where(np.isfinite(outputs), outputs > threshold, np.int8(NO_ANSWER))


@dataclass(frozen=True)
class Votes:
    """Each class owns `per_class` consecutive outputs, and scores their sum."""

    per_class: int = 1

    def __post_init__(self) -> None:
        check_count("outputs per class", self.per_class)

    def outputs_for(self, classes: int) -> int:
        return classes * self.per_class

    def __call__(self, outputs: Any) -> Any:
        """Takes an array or a tensor."""
        if self.per_class == 1:
            return outputs
        return outputs.reshape(*outputs.shape[:-1], -1, self.per_class).sum(-1)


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

    def __call__(self, outputs: Any) -> Any:
        """Takes an array or a tensor."""
        if not isinstance(outputs, np.ndarray):
            return outputs @ outputs.new_tensor(self.weights.T) + outputs.new_tensor(self.bias)
        return outputs.astype(np.float64) @ self.weights.T + self.bias


Decoder = Votes | Readout
