"""The batches of a data source as a model's engine reads them, with what the undamaged model makes of each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from unscathed.data.source import Batch, Source
from unscathed.engines.network import Network
from unscathed.engines.single_faults import Scorer
from unscathed.faults.sites import Sites
from unscathed.models.model import Model
from unscathed.models.tasks.task import Task, any_in_row
from unscathed.support.errors import InputError

# Batches are cut to give outputs of this size at most, and this much of the undamaged outputs is kept.
_OUTPUT_BYTES, _KEPT_BYTES = 2**26, 2**28


@dataclass(eq=False)
class PreparedBatch:
    """A batch, its prepared `inputs`, and the undamaged outputs if there is room for them."""

    model: Model
    batch: Batch
    inputs: Any
    kept: np.ndarray | None = None

    def undamaged(self) -> np.ndarray:
        outputs = self.model.network.respond(self.inputs) if self.kept is None else self.kept
        if outputs.ndim < 2 or len(outputs) != self.batch.stop - self.batch.start:
            raise InputError(
                f"the network gives outputs of shape {outputs.shape} for {self.batch.stop - self.batch.start} samples. "
                "They need a row a sample, and at least one more axis."
            )
        return outputs


class PreparedBatches:
    """Iterating gives each batch and its undamaged outputs. Data that fits is prepared once, a stream each time."""

    def __init__(self, model: Model, data: Source, device: str) -> None:
        self._model, self._data, self._device = model, data, device
        self.first: Any = None
        self._kept = None if data.streams else list(self._prepare())

    def prepared(self) -> Iterator[PreparedBatch]:
        return self._prepare() if self._kept is None else iter(self._kept)

    def __iter__(self) -> Iterator[tuple[Batch, np.ndarray]]:
        return ((each.batch, each.undamaged()) for each in self.prepared())

    def _prepare(self) -> Iterator[PreparedBatch]:
        room = _KEPT_BYTES
        for each in (part for batch in self._data.batches() for part in self._cut(batch)):
            if room > 0:
                each.kept = each.undamaged()
                room -= 0 if self._data.streams else each.kept.nbytes
            yield each

    def _cut(self, batch: Batch) -> Iterator[PreparedBatch]:
        """A batch in one part or, where its outputs dwarf its inputs as a language model's do, in several."""
        whole, network = self._one(batch), self._model.network
        size = max(1, _OUTPUT_BYTES // (4 * prod(network.output_shape(whole.inputs))))
        if batch.stop - batch.start <= size:
            yield whole
        else:
            yield from (self._one(batch.part(at, at + size)) for at in range(0, batch.stop - batch.start, size))

    def _one(self, batch: Batch) -> PreparedBatch:
        network: Network = self._model.network
        encoded = self._model.encode(batch.inputs)
        if self.first is None:
            self.first = network.prepare(encoded, device=self._device)
            return PreparedBatch(self._model, batch, self.first)
        return PreparedBatch(self._model, batch, network.prepare_like(self.first, encoded, device=self._device))


class ScoredBatch:
    """A prepared batch under a task.

    Attributes
    ----------
    start, stop
        The numbers of its samples in the data.
    given_targets, targets
        As the data has them, and as the task reads them.
    clean_answers, clean_scores
        Each sample's undamaged answer, and what that adds to the score.
    truth
        Each sample's class number, or None unless the task has one class a sample.
    """

    def __init__(self, prepared: PreparedBatch, task: Task) -> None:
        self._prepared, self._task, self.inputs = prepared, task, prepared.inputs
        _, self.given_targets, self.start, self.stop = prepared.batch
        outputs = prepared.undamaged()
        self.output_bytes, self.nonfinite = outputs.nbytes, int(any_in_row(~np.isfinite(outputs)).sum())
        self.targets, self.clean_answers = np.asarray(task.targets(prepared.batch, outputs)), task.answers(outputs)
        scores = np.asarray(task.sample_scores(outputs, self.targets))
        if scores.shape != (len(outputs),):
            raise InputError(f"sample_scores must give one number a sample, not shape {scores.shape}.")
        self.clean_scores = scores.astype(np.int64 if scores.dtype.kind in "biu" else np.float64)
        self.truth = task.class_numbers(self.targets)

    @property
    def clean(self) -> np.ndarray:
        """The undamaged outputs."""
        return self._prepared.undamaged()

    def rows(self, copies: int) -> Any:
        """An index of all samples, so many times over."""
        return slice(None) if copies == 1 else np.tile(np.arange(self.stop - self.start), copies)

    def compare(self, outputs: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """For outputs of the samples `rows`: whether each answer has changed, and what each adds to the score."""
        with np.errstate(all="ignore"):
            changed, scores = self._task.compare(outputs, self.clean_answers[rows], self.targets[rows])
        scores = np.asarray(scores)
        return np.asarray(changed), scores.astype(np.float64, copy=False) if scores.dtype.kind == "f" else scores

    @cached_property
    def scorer(self) -> Scorer:
        def effects(outputs: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
            changed, scores = self.compare(outputs, rows)
            return changed, scores - self.clean_scores[rows]

        whole = self.clean_scores.dtype.kind == "i"
        owner = None if self.truth is None else self._prepared.model.owners(self.clean.shape[-1])
        return Scorer(effects, np.int32 if whole else np.float64, owner, self.clean_answers, self.targets)


def merged_sites(found: Iterable[Sites]) -> tuple[Sites, list[str]]:
    """The sites that all batches have, with each neuron's highest output over them; and the groups that differ."""
    batches = iter(found)
    first = next(batches)
    groups, unsteady = {group.name: group for group in first}, []
    for sites in batches:
        for name in dict.fromkeys([*groups, *(group.name for group in sites)]):
            if name not in groups or name not in sites or sites[name].shape != groups[name].shape:
                unsteady.append(name)
                groups.pop(name, None)
            elif groups[name].kind.is_signal:
                groups[name] = replace(groups[name], values=np.maximum(groups[name].values, sites[name].values))
    return Sites(groups.values()), unsteady
