"""The task contract: what an answer is, when it has changed, and how answers are scored."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import inf, nan
from typing import Any

import numpy as np

from unscathed.data.source import Batch, Source
from unscathed.models.model import Model

# Each batch of the data with the model's undamaged outputs on it. It can be gone through several times.
Undamaged = Iterable[tuple[Batch, np.ndarray]]


class Task(ABC):
    """How outputs are scored. A subclass sets `name` and `greater_is_better`, and defines `sample_scores`.

    The score of a trial is `overall(Σ sample_scores / Σ sample_weights)`, with the sums over all samples, so it does
    not depend on how they are cut into batches. Every array has a row a sample, and a row must depend on that sample
    alone: one call may hold the same sample several times, under different damages.

    Attributes
    ----------
    name
        What the score is called in tables and figures.
    greater_is_better
        The score's direction. Without it there is no tolerated rate, yield, scan or hardening.
    bounds
        The lowest and the highest score. A trial that scores NaN counts as the worse of the two.
    drop
        The loss of score that marks the tolerated rate. By default 5% of the width of finite `bounds`, and otherwise
        5% of the undamaged score or, where that is 0, of what outputs of 0 score.
    baseline
        What the best constant answer scores, where that is known.
    change
        Words that say when a sample's answer counts as changed.
    """

    name: str = "score"
    greater_is_better: bool | None = None
    bounds: tuple[float, float] = (-inf, inf)
    drop: float | None = None
    baseline: float = nan
    change: str = "it differs from the undamaged answer"
    # Whether targets are class labels, which are checked against the model's classes.
    has_labels: bool = False
    # Whether `sample_scores` are whole numbers of right answers. Result tables then call the score accuracy.
    counts_right_answers: bool = False
    # Whether the score is `of_all_outputs`, and no sum over samples.
    needs_all_outputs: bool = False

    def usable(self, model: Model, data: Source) -> Source:
        """The samples of `data` that can be scored."""
        unscored = model.is_unscored(data.y) if model.fold and data.y is not None and data.y.ndim == 1 else None
        return data if unscored is None or not unscored.any() else data.take(np.flatnonzero(~unscored))

    def fitted(self, model: Model, undamaged: Undamaged) -> "Task":
        """This task for one model and its data. It is the place to refuse outputs or targets that do not fit."""
        return self

    def check(self, data: Source) -> None:
        """Once fitted: refuse what the data says of itself, beyond its batches."""
        return

    def targets(self, batch: Batch, undamaged: np.ndarray) -> np.ndarray:
        """What the other methods get as `targets`: the batch's own or, without any, the undamaged outputs."""
        return undamaged if batch.targets is None else batch.targets

    @abstractmethod
    def sample_scores(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """What each sample adds to the score, shape (samples,)."""

    def sample_weights(self, targets: np.ndarray) -> np.ndarray:
        """How many answers each sample has, such as its tokens or pixels, shape (samples,)."""
        return np.ones(len(targets), np.int64)

    def overall(self, mean: float) -> float:
        """The score, from the mean of `sample_scores` over all answers."""
        return mean

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        """What a user of the model would take from its outputs, shape (samples, ...)."""
        return outputs

    def changed(self, answers: np.ndarray, undamaged: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Whether each sample's `answers` differ from its `undamaged` ones, shape (samples,)."""
        # Floats round otherwise in batches of another size, and that is no change.
        if answers.dtype.kind != "f":
            return any_in_row(answers != undamaged)
        size = np.abs(np.nan_to_num(undamaged, posinf=0, neginf=0))
        room = 1e-4 * size + 1e-5 * size.max(tuple(range(1, size.ndim)), keepdims=True)
        return any_in_row(~(np.abs(answers - undamaged) <= room) & (answers != undamaged))

    # What follows is optional, and serves speed or hardening.

    def compare(self, outputs: np.ndarray, undamaged: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`changed` and `sample_scores` in one call. `undamaged` holds answers."""
        return self.changed(self.answers(outputs), undamaged, targets), self.sample_scores(outputs, targets)

    def of_all_outputs(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        """The score of a task that `needs_all_outputs`. The targets are as the user gave them."""
        raise NotImplementedError

    def class_numbers(self, targets: np.ndarray) -> np.ndarray | None:
        """Each sample's class, shape (samples,), if the score is how often `Model.decode` gives it."""
        return None

    def safety(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """From 0 to 1, how far each sample is from losing score. It breaks ties in a search."""
        return np.zeros(len(outputs))

    def loss(self, outputs: Any, targets: Any, undamaged: Any, sharpness: Any) -> Any:
        """What `repair` descends, from torch tensors. By default, the distance from the undamaged outputs.

        `sharpness` is a learned number, for a loss whose answers do not depend on the outputs' scale.
        """
        return (outputs - undamaged).square().mean()

    @property
    def worst(self) -> float:
        """What a trial that scores NaN counts as. Without a direction it stays NaN, and so does any mean of it."""
        return nan if self.greater_is_better is None else self.bounds[not self.greater_is_better]


def any_in_row(flags: np.ndarray) -> np.ndarray:
    return flags if flags.ndim == 1 else np.asarray(flags.reshape(len(flags), -1).any(axis=1))


def sum_of_row(values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 1 else values.reshape(len(values), -1).sum(axis=1)


def padding_of(batch: Batch, shape: tuple[int, ...]) -> np.ndarray | None:
    """For answers of `shape` with an axis of tokens: a mask of those that the batch's attention mask calls padding."""
    mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, dict) else None
    if mask is None or mask.ndim != 2 or mask.shape != shape[:2]:
        return None
    return np.broadcast_to((mask == 0).reshape(*mask.shape, *[1] * (len(shape) - 2)), shape)
