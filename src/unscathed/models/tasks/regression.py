"""Regression."""

from dataclasses import dataclass, field, replace
from math import inf, nan
from typing import Any

import numpy as np

from unscathed.data.source import Batch
from unscathed.models.model import Model
from unscathed.models.tasks.task import Task, Undamaged, any_in_row, padding_of, sum_of_row
from unscathed.support.errors import InputError, check_number
from unscathed.support.progress import log

_TOLERANCE, _DROP = 0.01, 0.05


@dataclass(frozen=True, kw_only=True, eq=False)
class Regression(Task):
    """The score is the root mean squared error from the targets or, without any, from the undamaged outputs.

    Attributes
    ----------
    tolerance
        An answer has changed once an output has moved by more than this. By default that is 1% of the standard
        deviation of that output's targets.
    drop
        The rise of the error that marks the tolerated rate. By default 5% of the targets' standard deviation.
    """

    name = "RMSE"
    greater_is_better = False
    bounds = (0.0, inf)

    tolerance: Any = None
    drop: float | None = None
    # Found by `fitted`.
    decoder: Any = field(default=None, repr=False)
    baseline: float = field(default=nan, repr=False)
    change: str = field(default="", repr=False)
    # False measures from the undamaged outputs even where there are targets.
    uses_targets: bool = field(default=True, repr=False)

    def fitted(self, model: Model, undamaged: Undamaged) -> Task:
        if self.tolerance is not None:
            check_number("tolerance", self.tolerance, 0, inf)
        task, origin, gaps = replace(self, decoder=model.decoder), None, 0
        sums: Any = 0
        for batch, outputs in undamaged:
            targets = task.targets(batch, outputs)
            if model.network.settings.get("outputs") == "codes":
                _check_are_codes(targets, batch)
            # Flat outputs may each be another quantity. The pixels or tokens of a sample are taken as one.
            columns = targets if targets.ndim == 2 else targets.reshape(-1, 1)
            origin = np.nan_to_num(columns[0]) if origin is None else origin
            if len(origin) != columns.shape[1]:
                raise InputError("the number of outputs differs from batch to batch. Give them a last axis of 1.")
            known, moved = ~np.isnan(columns), np.nan_to_num(columns - origin)
            sums = sums + np.stack([known.sum(axis=0), moved.sum(axis=0), np.square(moved).sum(axis=0)])
            gaps += int(np.isnan(np.asarray(batch.targets, float)).sum()) if task._has_targets(batch) else 0
        if not sums[0].any():
            raise InputError("every target is missing, so there is nothing to score.")
        if gaps:
            log.warning(f"Left out {gaps:,} targets that are missing.")
        mean, square = sums[1:] / np.maximum(sums[0], 1)
        variance = np.maximum(square - mean**2, 0)
        baseline = float(np.sqrt(np.average(variance, weights=sums[0])))
        # Targets that never vary have only their size to go by.
        size = np.maximum(np.abs(origin + mean), 1e-12)
        words = "1% of the standard deviation of its targets" if self.tolerance is None else f"{self.tolerance:g}"
        return replace(
            task,
            tolerance=_TOLERANCE * np.where(variance, np.sqrt(variance), size)
            if self.tolerance is None
            else self.tolerance,
            drop=_DROP * (baseline or float(size.mean())) if self.drop is None else self.drop,
            baseline=baseline,
            change=f"an output has moved from the undamaged one by more than {words}",
        )

    def _has_targets(self, batch: Batch) -> bool:
        return self.uses_targets and batch.targets is not None

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        return self.decoder(outputs)

    def targets(self, batch: Batch, undamaged: np.ndarray) -> np.ndarray:
        """Floats in the shape of the answers, with NaN for those that are not scored."""
        answers = self.answers(undamaged)
        given = np.asarray(batch.targets if self._has_targets(batch) else answers)
        if given.dtype.kind not in "biuf" or np.isinf(given).any():
            raise InputError("regression needs targets that are finite numbers, with NaN for a missing one.")
        if np.squeeze(given[:1]).shape != np.squeeze(answers[:1]).shape:
            raise InputError(
                f"regression needs a target for each output, but the targets have shape {given.shape} and the "
                f"outputs {answers.shape}."
            )
        targets = given.reshape(answers.shape).astype(np.float64)
        padding = padding_of(batch, answers.shape) if answers.ndim > 2 else None
        return targets if padding is None else np.where(padding, np.nan, targets)

    def sample_scores(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        errors = np.square(self.answers(outputs) - targets)
        return sum_of_row(np.where(np.isnan(targets), 0, np.where(np.isnan(errors), inf, errors)))

    def sample_weights(self, targets: np.ndarray) -> np.ndarray:
        return sum_of_row(~np.isnan(targets))

    def overall(self, mean: float) -> float:
        # A scan adds a fault's small effect to the undamaged sum, which can round to just below 0.
        return np.sqrt(np.maximum(mean, 0))

    def changed(self, answers: np.ndarray, undamaged: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return any_in_row(~(np.abs(answers * 1.0 - undamaged) <= self.tolerance) & ~np.isnan(targets))

    def loss(self, outputs: Any, targets: Any, undamaged: Any, sharpness: Any) -> Any:
        errors = (self.decoder(outputs) - targets.nan_to_num().to(outputs)) * ~targets.isnan()
        return (errors / (self.baseline or 1.0)).square().mean()


def _check_are_codes(targets: np.ndarray, batch: Batch) -> None:
    """Refuse targets that are on another scale than a model's output codes, as its own input codes are."""
    if np.any(targets % 1 > 0) or np.array_equal(targets.ravel(), np.ravel(batch.inputs)):
        raise InputError(
            "the model gives integer codes, but the targets are real values, or the codes of its input. Give real "
            "targets, and dequantise its outputs with --set outputs=real (outputs= in Python)."
        )
