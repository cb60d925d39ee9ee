"""One prepared batch under a task: its targets, its undamaged answers, and how damaged outputs compare."""

from typing import Any

import numpy as np

from unscathed.data.arrays import checksum
from unscathed.engines.single_faults import Scorer
from unscathed.models.batches import PreparedBatch
from unscathed.models.model import Model
from unscathed.models.tasks.task import Task, any_in_row
from unscathed.support.errors import InputError


class ScoredBatch:
    """With a `reference`, the targets are those of that batch, which another model gave.

    Attributes
    ----------
    start, stop
        The numbers of its samples in the data.
    targets
        As the task reads them.
    clean_answers, clean_scores
        Each sample's undamaged answer, and what that adds to the score.
    truth
        Each sample's class number, or None unless the task has one class a sample.
    """

    def __init__(self, prepared: PreparedBatch, model: Model, task: Task, reference: "ScoredBatch | None") -> None:
        self._prepared, self._task, self.inputs = prepared, task, prepared.inputs
        self._reference = reference
        self.start, self.stop = prepared.batch.start, prepared.batch.stop
        outputs = prepared.undamaged()
        self.output_bytes, self.nonfinite = outputs.nbytes, int(any_in_row(~np.isfinite(outputs)).sum())
        self.targets: np.ndarray = reference.targets if reference else np.asarray(task.targets(prepared.batch, outputs))
        self.clean_answers = task.answers(outputs)
        given = (outputs, self.targets) if self.start else (outputs.copy(), self.targets.copy())
        scores = np.asarray(task.sample_scores(*given))
        if not self.start and checksum(given) != checksum((outputs, self.targets)):
            raise InputError("sample_scores writes to its arguments, which later trials need. Work on a copy.")
        if scores.shape != (len(outputs),):
            raise InputError(f"sample_scores must give one number a sample, not shape {scores.shape}.")
        self.clean_scores = scores.astype(np.int64 if scores.dtype.kind in "biu" else np.float64)
        self.truth = task.class_numbers(self.targets)
        self._owner = None if self.truth is None else model.owners(outputs.shape[-1])

    @property
    def clean(self) -> np.ndarray:
        """The undamaged outputs."""
        return self._prepared.undamaged()

    @property
    def given_targets(self) -> np.ndarray:
        """The targets as the data has them or, without any, the undamaged outputs."""
        given = self._prepared.batch.targets
        return (self._reference or self).clean if given is None else given

    def rows(self, copies: int) -> Any:
        """An index of all samples, so many times over."""
        return slice(None) if copies == 1 else np.tile(np.arange(self.stop - self.start), copies)

    def compare(self, outputs: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """For outputs of the samples `rows`: whether each answer has changed, and what each adds to the score."""
        with np.errstate(all="ignore"):
            changed, scores = self._task.compare(outputs, self.clean_answers[rows], self.targets[rows])
        scores = np.asarray(scores)
        return np.asarray(changed), scores.astype(np.float64, copy=False) if scores.dtype.kind == "f" else scores

    @property
    def scorer(self) -> Scorer:
        def effects(outputs: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
            changed, scores = self.compare(outputs, rows)
            return changed, scores - self.clean_scores[rows]

        whole = self.clean_scores.dtype.kind == "i"
        return Scorer(effects, np.int32 if whole else np.float64, self._owner, self.clean_answers, self.targets)
