"""A model and labelled rows, prepared once and scored under many damages."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unscathed.data.dataset import Dataset
from unscathed.data.labels import label_names
from unscathed.engines.single_faults import Scorer
from unscathed.faults.base import Fault
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Sites
from unscathed.models.decoders import Votes
from unscathed.models.model import NO_ANSWER, Model
from unscathed.support.errors import InputError, listing

Measure = Callable[[np.ndarray, np.ndarray], float]


class Scores(NamedTuple):
    """One entry a damage. `score` is the accuracy, or the user's own measure."""

    altered: np.ndarray
    correct: np.ndarray
    changed: np.ndarray
    nonfinite: np.ndarray
    score: np.ndarray


class Evaluator:
    """`measure(outputs, y)`, if given, replaces accuracy as the score."""

    def __init__(self, model: Model, data: Dataset, *, measure: Measure | None = None, device: str = "cpu"):
        if data.y is None:
            raise InputError("scoring needs labels. Pass y, or a DataLoader of (inputs, labels) batches.")
        if unscored := [label for label, folded in model.fold.items() if folded is None]:
            data = data.take(np.flatnonzero(~np.isin(data.y, unscored)))
        self.model, self.data, self.measure = model, data if measure else data.labelled(), measure
        self.inputs = model.prepare(self.data.X, device)
        self.clean_outputs = model.network.respond(self.inputs)
        self.clean = model.decode(self.clean_outputs)
        self.truth = self._truth()
        self._undamaged = self.tally(self.clean_outputs[None], np.zeros(1, np.int64))

    def _truth(self) -> np.ndarray:
        y, scores = self.data.y, self.model.decoder(self.clean_outputs)
        if self.measure and (y.ndim > 1 or scores.ndim != 2 or (y.dtype.kind == "f" and np.any(y % 1))):
            return np.full(self.clean.shape, NO_ANSWER - 1)
        if not self.measure and (y.ndim > 1 or scores.ndim != 2 or scores.shape[1] < 2):
            raise InputError(
                f"accuracy needs one label a row and one output a class, but the labels have shape {y.shape} and "
                f"the outputs {scores.shape}. Pass a measure of your own for anything else."
            )
        truth = self.model.truth(y, scores.shape[1])
        strangers = truth >= scores.shape[1]
        # A few rows of a class that training never saw are merely wrong; numbered outputs have no such excuse.
        if not self.measure and strangers.mean() > (0.5 if self.model.classes else 0):
            raise InputError(
                f"the labels {listing(np.unique(label_names(y[strangers])), 8)} are not among the model's "
                f"classes: {listing(self.model.classes or range(scores.shape[1]), 8)}."
            )
        return truth

    def __len__(self) -> int:
        return len(self.data)

    @property
    def clean_score(self) -> float:
        return float(self._undamaged.score[0])

    @property
    def baseline(self) -> float:
        """The accuracy of always answering these rows' most common class."""
        return np.nan if self.measure else float(np.bincount(self.truth).max() / len(self))

    @cached_property
    def _all_sites(self) -> Sites:
        return self.model.network.sites_on(self.inputs)

    def logical_sites(self, fault: Fault | None = None) -> Sites:
        """The network's sites. Faults of weights alone spare a module the run that finds its neurons."""
        known = self.model.network.sites
        if fault and all(p.kind == "synapse" and not p.window and p.eligible(known) for p in fault.parts):
            return known
        return self._all_sites

    def sites(self, fault: Fault | None = None, only: str | Sequence[str] | None = None) -> Sites:
        """The physical sites that `only` selects."""
        return self.model.physical(self.logical_sites(fault)).select(only)

    def score(self, damages: Sequence[Damage]) -> Scores:
        """Score physical damages. One that leaves nothing changed is not run."""
        logical = [self.model.logical(damage) for damage in damages]
        running = np.array([bool(damage.edits) for damage in logical], np.bool_)
        scores = Scores(*(np.repeat(column, len(damages)) for column in self._undamaged))
        places, start = np.flatnonzero(running), 0
        for chunk in self.model.network.evaluate(self.inputs, [logical[place] for place in places]):
            stop = start + len(chunk.altered)
            for column, values in zip(scores, self.tally(*chunk), strict=True):
                column[places[start:stop]] = values
            start = stop
        return scores

    def tally(self, outputs: np.ndarray, altered: np.ndarray) -> Scores:
        codes = self.model.decode(outputs)

        def rows_with(flags: np.ndarray) -> np.ndarray:
            return flags.reshape(len(outputs), len(self), -1).any(axis=2).sum(axis=1)

        correct = rows_with(codes == self.truth)
        if self.measure:
            score = np.array([float(self.measure(each, self.data.y)) for each in outputs])
        else:
            score = correct / len(self)
        return Scores(altered, correct, rows_with(codes != self.clean), rows_with(codes == NO_ANSWER), score)

    @cached_property
    def scorer(self) -> Scorer:
        owner = None
        if self.model.decoder == Votes(1):
            owner = np.arange(self.clean_outputs.shape[-1]) if self.model.folding is None else self.model.folding
        return Scorer(self.model.decode, self.clean, self.truth, owner)

    def costs(self) -> dict[str, Any]:
        """What the model takes of a chip."""
        network = self.model.network
        spikes = network.input_spikes(self.inputs)
        return {**network.size(self.inputs)._asdict(), "input_spikes": spikes, "bits": self.model.bits}
