"""Classification, and agreement with the undamaged classes."""

from collections import Counter
from dataclasses import dataclass, field, replace
from math import nan
from typing import Any, Self

import numpy as np
import pandas as pd

from unscathed.data.labels import label_names
from unscathed.data.source import Batch, Source
from unscathed.models.decoders import NO_ANSWER, yes_or_no
from unscathed.models.model import Model
from unscathed.models.tasks.class_layout import OTHER_TASKS, Layout, find_layout
from unscathed.models.tasks.task import Task, Undamaged, any_in_row, padding_of, sum_of_row
from unscathed.support.errors import InputError, listing
from unscathed.support.progress import log

# Among targets: an answer that is not scored, and one that is wrong whatever it is.
_IGNORED, _UNREACHABLE = -2, -3


@dataclass(frozen=True, kw_only=True, eq=False)
class Classification(Task):
    """The score is accuracy: the share of right answers. Without labels it is `Agreement`.

    A sample has one answer, or one for each label, pixel or token. Which of these holds is read off the shapes of
    the outputs and the labels, and the settings below are needed only where that is ambiguous.

    Attributes
    ----------
    axis
        The axis of the outputs that holds the classes, with the samples' as 0.
    multi_label
        Whether each output says yes or no by itself. By default so, if the labels have the outputs' shape and are
        not one-hot.
    threshold
        Above this, a single or multi-label output says yes. By default 0.5 if all undamaged outputs lie from 0 to 1,
        and otherwise 0.
    ignore
        The label of samples, pixels or tokens that are not scored.
    """

    name = "accuracy"
    greater_is_better = True
    bounds = (0.0, 1.0)
    change = "any of its predicted classes differs from the undamaged model's"
    has_labels = True
    counts_right_answers = True

    axis: int | None = None
    multi_label: bool | None = None
    threshold: float | None = None
    ignore: int = -100
    # Found by `fitted`.
    model: Any = field(default=None, repr=False)
    layout: Layout = field(default=Layout(), repr=False)
    classes: int = field(default=0, repr=False)
    spread: float = field(default=1.0, repr=False)
    baseline: float = field(default=nan, repr=False)

    def usable(self, model: Model, data: Source) -> Source:
        data = super().usable(model, data)
        return data.labelled() if self.has_labels else data

    def fitted(self, model: Model, undamaged: Undamaged) -> Task:
        first, _ = next(iter(undamaged))
        if first.targets is None:
            return Agreement(**vars(self), declared=True).fitted(model, undamaged)
        if _repeats_tokens(first, self.ignore):
            raise InputError(
                "the labels repeat the input tokens, as a language model's do, so they are not the classes of the "
                "outputs at the same places. Pass a task that shifts them, as examples/language_model.py does."
            )
        return self.laid_out(model, undamaged)

    def laid_out(self, model: Model, undamaged: Undamaged) -> Self:
        """This task, knowing how the model's outputs stand for classes. Labels that it cannot give are refused."""
        scores = ((batch, model.decoder(outputs)) for batch, outputs in undamaged)
        settings: Any = {name: getattr(self, name) for name in ("axis", "multi_label", "threshold")}
        declared = getattr(self, "declared", True) or model.classes is not None
        layout = find_layout(scores, labelled=self.has_labels, declared=declared, **settings)
        task = replace(self, model=model, layout=layout)
        labels: Counter[Any] = Counter()
        squares, several, left_out = np.zeros(3), False, 0
        for batch, outputs in undamaged:
            finite = np.nan_to_num(decoded := model.decoder(outputs), posinf=0, neginf=0).ravel()[: 2**20].astype(float)
            # A dot product would wake BLAS's threads, which then spin on the cores that the trials need.
            squares += len(finite), finite.sum(), np.square(finite).sum()
            if self.has_labels:
                given, ignored = task._labels(batch.targets)
                several, left_out = given.size > len(given), left_out + int(ignored.sum())
                codes, distinct = pd.factorize(given[~ignored], use_na_sentinel=False)
                labels.update(dict(zip(distinct.tolist(), np.bincount(codes).tolist(), strict=True)))
        task = replace(
            task, spread=float(np.sqrt(max(0, squares[2] / squares[0] - (squares[1] / squares[0]) ** 2))) or 1.0
        )
        task = replace(task, classes=2 if layout.axis is None else decoded.shape[layout.axis])
        if left_out and not several:
            log.warning(f"Left out {left_out:,} rows without a label.")
        return task._checked(labels, several) if self.has_labels else task

    def check(self, data: Source) -> None:
        if self.has_labels and len(data.numbered_classes) not in (0, self.classes):
            raise InputError(
                f"{data.name} has {len(data.numbered_classes):,} classes and the model {self.classes:,}, so their "
                "numbers need not agree. Give the model its classes, in the order of its outputs."
            )

    def _labels(self, targets: Any) -> tuple[np.ndarray, np.ndarray]:
        """A label for each answer, and a mask of those that are not scored."""
        if self.layout.one_hot:
            return (targets == 1).argmax(axis=self.layout.axis), ~(targets == 1).any(axis=self.layout.axis)
        return targets, (targets == self.ignore) | pd.isna(targets)

    def _checked(self, labels: Counter[Any], several: bool) -> Self:
        """This task with its baseline, given how often each label occurs, and whether a sample has `several`."""
        if not labels:
            raise InputError(f"every label is {self.ignore} or missing, so there is nothing to score.")
        model, classes = self.model, self.classes
        names, counts = np.array(list(labels), object), np.array(list(labels.values()))
        masks = several and not any(isinstance(name, str) for name in names)
        masks = masks and all(isinstance(name, str) and not name.isdecimal() for name in model.classes or ())
        if masks or self.layout.one_hot or (self.layout.axis is None and len(model.classes or ()) != 2):
            # Such labels are given by their place, whatever the classes are called.
            signs = self.layout.axis is None and set(labels) <= {-1, 1} and -1 in labels
            model = replace(model, classes=(-1, 1) if signs else None, fold={})
        truth = model.truth(names, classes)
        # A few rows of a class that training never saw are merely wrong; numbered outputs have no such excuse.
        if counts[truth >= classes].sum() > (0.5 * counts.sum() if model.classes and not several else 0):
            raise InputError(
                f"the labels {listing(np.unique(label_names(names[truth >= classes])), 8)} are not among the model's "
                f"classes: {listing(model.classes or range(classes), 8)}. "
                f"{OTHER_TASKS} To leave out one label's pixels or tokens, pass task=us.Classification(ignore=...)."
            )
        return replace(self, model=model, baseline=float(np.bincount(truth, counts).max() / counts.sum()))

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        if self.layout.axis is None:
            return yes_or_no(self.model.decoder(outputs), self.layout.threshold or 0.0)
        return self.model.decode(outputs if outputs.ndim == 2 else np.moveaxis(outputs, self.layout.axis, -1))

    def targets(self, batch: Batch, undamaged: np.ndarray) -> np.ndarray:
        answers = self.answers(undamaged)
        if self.has_labels:
            labels, ignored = self._labels(batch.targets)
            truth = self.model.truth(labels.ravel(), self.classes)
            targets = np.where(ignored.ravel(), _IGNORED, truth).reshape(answers.shape)
        else:
            targets = np.where(answers == NO_ANSWER, _UNREACHABLE, answers)
        padding = padding_of(batch, targets.shape) if undamaged.ndim > 2 else None
        return targets if padding is None else np.where(padding, _IGNORED, targets)

    def sample_scores(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return sum_of_row(self.answers(outputs) == targets)

    def sample_weights(self, targets: np.ndarray) -> np.ndarray:
        return sum_of_row(targets != _IGNORED)

    def changed(self, answers: np.ndarray, undamaged: np.ndarray, targets: np.ndarray) -> np.ndarray:
        differs = answers != undamaged
        return differs if differs.ndim == 1 else any_in_row(differs & (targets != _IGNORED))

    def compare(self, outputs: np.ndarray, undamaged: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        answers = self.answers(outputs)
        return self.changed(answers, undamaged, targets), sum_of_row(answers == targets)

    def class_numbers(self, targets: np.ndarray) -> np.ndarray | None:
        return targets if targets.ndim == 1 and self.layout.axis is not None and _IGNORED not in targets else None

    def safety(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        scores = np.nan_to_num(self.model.decoder(outputs).astype(np.float64), posinf=0, neginf=0)
        if self.layout.axis is None:
            lead = np.abs(scores - self.layout.threshold)
        else:
            second, best = np.moveaxis(np.sort(np.moveaxis(scores, self.layout.axis, -1))[..., -2:], -1, 0)
            lead = best - second
        right = self.answers(outputs) == targets
        return sum_of_row(np.tanh(lead / self.spread) * right) / right[0].size

    def loss(self, outputs: Any, targets: Any, undamaged: Any, sharpness: Any) -> Any:
        """The cross-entropy. Stuck weights swell the outputs, and the learned factor undoes that."""
        from torch.nn import functional

        scores, axis = self.model.decoder(outputs), self.layout.axis
        if axis is None:
            logits = scores.logit(1e-6) if self.layout.threshold == 0.5 else scores - self.layout.threshold
            scored = (targets == 0) | (targets == 1)
            logits, wanted = logits[scored] * sharpness.exp(), targets[scored].to(logits)
            return functional.binary_cross_entropy_with_logits(logits, wanted)
        scores = scores.movedim(axis, 1)
        if scores.min() >= 0 and (scores % 1).any() and (scores.sum(dim=1) - 1).abs().max() < 1e-3:
            scores = scores.clamp_min(1e-30).log()
        wanted = targets.long().masked_fill((targets < 0) | (targets >= scores.shape[1]), _IGNORED)
        total = functional.cross_entropy(scores * sharpness.exp(), wanted, ignore_index=_IGNORED, reduction="sum")
        return total / (wanted != _IGNORED).sum().clamp_min(1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Agreement(Classification):
    """For data without labels: the share of answers that are the classes which the undamaged model gives."""

    name = "agreement"
    has_labels = False
    counts_right_answers = False

    # Whether the user has said that the outputs are classes, and not quantities.
    declared: bool = field(default=False, repr=False)

    # The undamaged outputs say more than their classes do.
    loss = Task.loss

    def fitted(self, model: Model, undamaged: Undamaged) -> Task:
        told = any(setting is not None for setting in (self.axis, self.multi_label, self.threshold))
        return replace(self, declared=self.declared or told).laid_out(model, undamaged)


def _repeats_tokens(batch: Batch, ignore: int) -> bool:
    tokens = batch.inputs.get("input_ids") if isinstance(batch.inputs, dict) else batch.inputs
    labels = batch.targets
    if not isinstance(tokens, np.ndarray) or tokens.dtype.kind != "i" or labels is None or labels.shape != tokens.shape:
        return False
    return bool(np.all((labels == tokens) | (labels == ignore)) and np.any(labels != ignore))
