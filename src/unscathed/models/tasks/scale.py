"""What statistics and reports must know of a task's score. A result folder keeps it, since it holds no task."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from math import inf, isfinite
from numbers import Real
from typing import Any

import numpy as np

from unscathed.models.tasks.classification import Classification
from unscathed.models.tasks.task import Task
from unscathed.support.errors import InputError, check_number

_DROP = 0.05


@dataclass(frozen=True)
class Scale:
    """A score's `name`, direction, bounds, `drop` and rule of `change`, as `Task` describes them.

    Attributes
    ----------
    column
        The score's column in result tables: "accuracy" for a classifier, and otherwise "score".
    """

    name: str = "accuracy"
    greater_is_better: bool | None = True
    low: float = 0.0
    high: float = 1.0
    drop: float = _DROP
    change: str = Classification.change
    column: str = "accuracy"

    @classmethod
    def of(cls, task: Task, size: float) -> "Scale":
        """`size` is that of the undamaged score, which sets the default drop of a score without bounds."""
        if task.greater_is_better not in (True, False, None):
            raise InputError(f"greater_is_better must be True or False, not {task.greater_is_better!r}.")
        ends: Any = task.bounds
        if np.shape(ends) != (2,) or not all(isinstance(end, Real) for end in ends) or not ends[0] < ends[1]:
            raise InputError(f"bounds are the lowest and the highest score, as (0, math.inf), not {ends!r}.")
        low, high = map(float, task.bounds)
        # A bare function is taken to be a share, unless it is larger.
        size = max(size, task.greater_is_better is None) if 0 < size < inf else 1.0
        drop = _DROP * (high - low if isfinite(high - low) else size) if task.drop is None else task.drop
        check_number("a task's drop", drop, 0, inf)
        if task.greater_is_better is None and task.counts_right_answers:
            low, high = 0.0, 1.0
        column = "accuracy" if task.counts_right_answers else "score"
        direction = None if task.greater_is_better is None else bool(task.greater_is_better)
        return cls(str(task.name), direction, low, high, float(drop), task.change, column)

    @property
    def note(self) -> dict[str, Any]:
        """For run.json, in which a missing bound is null."""
        return {name: None if value in (inf, -inf) else value for name, value in asdict(self).items()}

    @classmethod
    def of_run(cls, run: Mapping[str, Any]) -> "Scale":
        """From run.json. One without the note is of accuracy, or of a bare measure."""
        if note := run["notes"].get("score"):
            bounds = {name: end for name, end in (("low", -inf), ("high", inf)) if note[name] is None}
            return cls(**note | bounds)
        return cls("score", None) if run["settings"].get("measure") else cls()

    @property
    def is_share(self) -> bool:
        """Whether the score is known to be a share, and so is shown in percent."""
        return (self.low, self.high) == (0, 1) and self.greater_is_better is not None

    def sign(self, purpose: str) -> int:
        """1 where a greater score is better and otherwise −1, for a `purpose` that cannot do without knowing."""
        if self.greater_is_better is None:
            raise InputError(
                f"{purpose} must know whether a greater score is better. "
                "Pass measure=us.Measure(function, greater_is_better=...), or set that in your task."
            )
        return 1 if self.greater_is_better else -1

    @property
    def range(self) -> float:
        """A loss of score that leaves a model useless: twenty times the drop, which for accuracy is all of it."""
        return self.drop / _DROP or 1.0

    def share_of_range(self, gains: np.ndarray) -> np.ndarray:
        """Gains of score from −1 to 1. Beyond that, one wild trial would outweigh all others."""
        return np.clip(gains / self.range, -1, 1)

    def negated(self) -> "Scale":
        return replace(self, greater_is_better=not self.greater_is_better, low=-self.high, high=-self.low)

    def of_differences(self) -> "Scale":
        """The scale of one score less another."""
        return replace(self, greater_is_better=None, low=self.low - self.high, high=self.high - self.low)
