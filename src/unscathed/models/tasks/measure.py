"""A user's own score."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import islice
from math import inf
from typing import Any

import numpy as np

from unscathed.data.source import Batch, Source
from unscathed.models.model import Model
from unscathed.models.tasks.classification import Agreement, Classification
from unscathed.models.tasks.regression import Regression
from unscathed.models.tasks.task import Task, Undamaged
from unscathed.support.devices import raise_if_out_of_memory
from unscathed.support.errors import InputError

_PROBE = 64


@dataclass(frozen=True, eq=False)
class Measure(Task):
    """A score that `function(outputs, y)` computes from NumPy arrays: the raw outputs and targets of all samples.

    Without targets, `y` is the undamaged outputs. `bounds` and `drop` are as for any `Task`.

    Attributes
    ----------
    greater_is_better
        True for a score such as F1, and False for an error or a loss.
    name
        What tables and figures call the score. By default the function's name.
    task
        Says what an answer is, and so when it has changed. By default that is read off the outputs and the targets.
    """

    needs_all_outputs = True

    function: Callable[[np.ndarray, np.ndarray], float]
    _: KW_ONLY
    greater_is_better: bool | None = field()
    name: str = ""
    bounds: tuple[float, float] = (-inf, inf)
    drop: float | None = None
    task: Any = None
    # Found by `fitted`: whether the function needs a sample's single output without an axis of its own.
    flat: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"a measure is a function of the outputs and the targets, not {self.function!r}.")
        if not isinstance(self.task, Task | None):
            raise InputError(f"a Measure's task is an instance, such as us.Regression(), not {self.task!r}.")
        if not self.name:
            name = getattr(self.function, "__name__", "score")
            object.__setattr__(self, "name", name if name.isidentifier() else "score")

    @property
    def change(self) -> str:  # type: ignore[override]
        return self.task.change

    @property
    def counts_right_answers(self) -> bool:  # type: ignore[override]
        # A bare function stands in for accuracy, in the same tables.
        return self.greater_is_better is None

    def usable(self, model: Model, data: Source) -> Source:
        return super().usable(model, data).labelled()

    def fitted(self, model: Model, undamaged: Undamaged) -> Task:
        task = self.task.fitted(model, undamaged) if self.task else _likeliest(model, undamaged)
        return replace(self, task=task, flat=self._broadcasts(undamaged))

    def _broadcasts(self, undamaged: Undamaged) -> bool:
        """Whether outputs of shape (samples, 1) each meet every target, as in `outputs - y`.

        Then, and only then, the order of the targets matters once the outputs are flat and not before.
        """
        pairs = [(outputs[:_PROBE], batch.targets) for batch, outputs in islice(undamaged, _PROBE)]
        if any(outputs.shape[1:] != (1,) or targets is None or targets.ndim != 1 for outputs, targets in pairs):
            return False
        y: Any = np.concatenate([np.asarray(targets)[:_PROBE] for _, targets in pairs])[:_PROBE]
        column = np.concatenate([outputs for outputs, _ in pairs])[:_PROBE].astype(np.float64)
        orders = [np.random.default_rng(seed).permutation(len(y)) for seed in range(3)]

        def heeds_order(outputs: np.ndarray) -> bool:
            first = self.function(outputs.copy(), y.copy())
            return not np.allclose([self.function(outputs.copy(), y[order]) for order in orders], first, 1e-6, 0)

        with suppress(Exception):
            return not heeds_order(column) and heeds_order(column[:, 0])
        return False

    def of_all_outputs(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        try:
            score = self.function(outputs[:, 0] if self.flat else outputs, targets)
        except Exception as error:
            raise_if_out_of_memory(error)
            # Many metrics, scikit-learn's among them, refuse NaN. Such a trial is as bad as one that scores NaN.
            if np.isfinite(outputs).all():
                raise
            return np.nan
        try:
            return float(score.item() if hasattr(score, "item") else score)
        except (TypeError, ValueError, RuntimeError):
            given = f"shape {tuple(score.shape)}" if hasattr(score, "shape") else type(score).__name__
            raise InputError(f'the measure "{self.name}" must return one number, not {given}.') from None

    def targets(self, batch: Batch, undamaged: np.ndarray) -> np.ndarray:
        return self.task.targets(batch, undamaged)

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        return self.task.answers(outputs)

    def changed(self, answers: np.ndarray, undamaged: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.task.changed(answers, undamaged, targets)

    def sample_scores(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The right answers, if there are such. They do not enter the score."""
        counted = self.task.counts_right_answers
        return self.task.sample_scores(outputs, targets) if counted else np.zeros(len(outputs), np.int64)


def _likeliest(model: Model, undamaged: Undamaged) -> Task:
    """Classes where the targets or the outputs show some, and otherwise quantities."""
    batch, outputs = next(iter(undamaged))
    targets = batch.targets
    if targets is not None:
        with suppress(InputError):
            return Classification().laid_out(model, undamaged)
    if targets is None or (targets.ndim == outputs.ndim - 1 and targets.dtype.kind != "f"):
        with suppress(InputError):
            return Agreement().fitted(model, undamaged)
    return Regression(uses_targets=False).fitted(model, undamaged)
