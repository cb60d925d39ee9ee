"""A model and its data, prepared once and scored under many damages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from unscathed.data.source import Batch, Source
from unscathed.engines.single_faults import Scorer
from unscathed.faults.base import Fault
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Group, Sites
from unscathed.models.batches import PreparedBatches
from unscathed.models.model import Model
from unscathed.models.scored_batch import ScoredBatch
from unscathed.models.tasks.choice import as_task
from unscathed.models.tasks.scale import Scale
from unscathed.models.tasks.task import Task, any_in_row
from unscathed.support import limits
from unscathed.support.errors import InputError, listing
from unscathed.support.progress import log

# A measure that needs all outputs at once gets those of so many damages in one pass over the data.
_GATHERED_BYTES = 2**27
# A network of more work than this runs all kept batches under one damage, before the next is applied to it.
_DEAR_TO_DAMAGE = 10**6


class Scores(NamedTuple):
    """One entry a damage: the sites `altered`, the sum of the samples' scores, and the task's `score`.

    `changed` and `nonfinite` count samples: those with another answer, and those with a NaN or infinite output.
    """

    altered: np.ndarray
    total: np.ndarray
    changed: np.ndarray
    nonfinite: np.ndarray
    score: np.ndarray


class Evaluator:
    """Scores one model on one data source, for one task.

    Attributes
    ----------
    data
        The samples that the task can score.
    asked, task, scale
        The task as it was given, the same fitted to this model, and what its score is like.
    weight
        The number of answers over all samples.
    undamaged
        The scores of the undamaged model, with one entry.
    """

    def __init__(
        self,
        model: Model,
        data: Source,
        *,
        task: Task | None = None,
        device: str = "cpu",
        reference: "Evaluator | None" = None,
    ) -> None:
        self.asked = task = task or as_task(data)
        self.model, self.data, self.device, self._reference = model, task.usable(model, data), device, reference
        self._prepared = PreparedBatches(model.network, model.encode, self.data, device)
        if reference is None:
            self._prepared.check_undamaged()
        reads_alike = reference and reference.model.decoder is model.decoder
        self.task: Task = (
            reference.task if reference and reads_alike else task.fitted(model, _Undamaged(self._prepared))
        )
        self.task.check(self.data)
        self._scored: list[ScoredBatch] | None = None
        if not self.data.streams:
            self._scored = list(self.batches())
        sums = [
            (
                self.task.sample_weights(batch.targets).sum(),
                batch.clean_scores.sum(),
                batch.output_bytes,
                batch.nonfinite,
            )
            for batch in self.batches()
        ]
        self.weight, total, self._output_bytes, nonfinite = map(sum, zip(*sums, strict=True))
        if not self.weight > 0:
            raise InputError(f"{data.name} has nothing to score.")
        if self.task.needs_all_outputs:
            limits.check_limit("the size of the outputs that a measure needs at once", self._output_bytes, 2**32)
            score = self._of_all_outputs([batch.clean for batch in self.batches()])
        else:
            score = self.overall(np.array([total]))[0]
        self.undamaged = Scores(*(np.array([each]) for each in (0, total, 0, nonfinite, score)))
        if score == 0 and self.task.drop is None and not reference:
            score = self._silent_score()
        self.scale: Scale = reference.scale if reference else Scale.of(self.task, abs(score))

    def with_model(self, model: Model) -> "Evaluator":
        """For a changed copy of the model. Without targets, it is held against this model's undamaged outputs."""
        return Evaluator(model, self.data, task=self.asked, device=self.device, reference=self)

    def __len__(self) -> int:
        return len(self.data)

    def batches(self) -> Iterator[ScoredBatch]:
        """Each prepared batch. Those of a stream are read and prepared anew."""
        if self._scored is not None:
            return iter(self._scored)
        references = self._reference.batches() if self._reference else repeat(None)
        return (
            ScoredBatch(each, self.model, self.task, known)
            for each, known in zip(self._prepared, references, strict=False)
        )

    @property
    def inputs(self) -> Any:
        """The first batch's prepared inputs."""
        return self._prepared.first

    @property
    def scorer(self) -> Scorer:
        """What judges single faults on the first batch."""
        return next(self.batches()).scorer

    @property
    def clean_outputs(self) -> np.ndarray:
        """The first batch's undamaged outputs."""
        return next(self.batches()).clean

    @property
    def clean_score(self) -> float:
        return float(self.undamaged.score[0])

    def logical_sites(self, fault: Fault | None = None, only: str | Sequence[str] | None = None) -> Sites:
        """The network's sites. Faults of weights alone spare a module the run that finds its neurons.

        With a selection, a bit fault may hit thresholds too.
        """
        known, parts = self.model.network.sites, fault.parts if fault else ()
        stored = parts and all(
            part.kind.is_weight and not part.window and not (only and part.hits_bits) and part.eligible(known)
            for part in parts
        )
        return known if stored else self._prepared.sites

    def group(self, name: str) -> Group:
        """One of the network's groups."""
        known = self.model.network.sites
        return (known if name in known else self._prepared.sites)[name]

    def sites(self, fault: Fault | None = None, only: str | Sequence[str] | None = None) -> Sites:
        """The physical sites that `only` selects."""
        sites = self.model.physical(self.logical_sites(fault, only)).select(only)
        if fault and (self._scored is None or len(self._scored) > 1):
            for part in fault.parts:
                self._prepared.check_steady((g.spare_of or g.name for g in part.groups(sites)), part.transient)
        return sites

    def check(self, damage: Damage) -> None:
        """Refuse a physical damage that does not fit the model's sites."""
        self.model.check_damage(damage, self._prepared)

    def score(self, damages: Sequence[Damage]) -> Scores:
        """Score physical damages. One that leaves nothing changed is not run."""
        return self._score(damages)[0]

    def merit(self, damages: Sequence[Damage]) -> np.ndarray:
        """For a search: greater for a better score and, among equal scores, for safer answers."""
        scores, safety = self._score(damages, with_safety=True)
        return self.scale.sign("a search") * scores.score + safety / (len(self) + 1) / self.weight

    def overall(self, totals: np.ndarray) -> np.ndarray:
        """The task's score for each of these sums of the samples' scores."""
        with np.errstate(all="ignore"):
            scores = np.array([self.task.overall(mean) for mean in totals / self.weight], np.float64)
        return np.where(np.isnan(scores), self.task.worst, scores)

    def _score(self, damages: Sequence[Damage], with_safety: bool = False) -> tuple[Scores, np.ndarray]:
        logical = [self.model.logical(damage) for damage in damages]
        places = np.flatnonzero([with_safety or bool(damage.edits) for damage in logical])
        scores, safety = Scores(*(np.repeat(each, len(damages)) for each in self.undamaged)), np.zeros(len(damages))
        size = max(1, _GATHERED_BYTES // self._output_bytes if self.task.needs_all_outputs else len(places))
        lasting = any(not logical[place].is_transient for place in places)
        if len(self._scored or ()) > 1 and self.model.network.work > _DEAR_TO_DAMAGE and lasting:
            size = 1
        for part in (places[start : start + size] for start in range(0, len(places), size)):
            found, safety[part] = self._run([logical[place] for place in part], with_safety)
            for column, values in zip(scores, found, strict=True):
                column[part] = values
        return scores, safety

    def _run(self, damages: list[Damage], with_safety: bool) -> tuple[Scores, np.ndarray]:
        """One pass over the data, under each of these logical damages."""
        altered, changed, nonfinite = (np.zeros(len(damages), np.int64) for _ in range(3))
        total, safety = np.zeros(len(damages), self.undamaged.total.dtype), np.zeros(len(damages))
        gathered: list[list[np.ndarray]] = [[] for _ in damages] if self.task.needs_all_outputs else []
        for batch in self.batches():
            stop = 0
            for chunk in self.model.network.evaluate(batch.inputs, self.met_by(damages, batch)):
                at, outputs = slice(stop, stop := stop + len(chunk.values)), chunk.values
                flat, rows = outputs.reshape(-1, *outputs.shape[2:]), batch.rows(len(outputs))
                per_sample: list[Any] = [*batch.compare(flat, rows)]
                per_sample.append(any_in_row(~np.isfinite(flat)) if flat.dtype.kind == "f" else None)
                per_sample.append(self.task.safety(flat, batch.targets[rows]) if with_safety else None)
                for column, values in zip((changed, total, nonfinite, safety), per_sample, strict=True):
                    if values is not None:
                        column[at] += values.reshape(len(outputs), -1).sum(axis=1)
                altered[at] = chunk.altered
                for parts, each in zip(gathered[at], outputs, strict=False):
                    parts.append(each)
        score = np.array(list(map(self._of_all_outputs, gathered))) if gathered else self.overall(total)
        return Scores(altered, total, changed, nonfinite, score), safety

    def met_by(self, damages: list[Damage], batch: ScoredBatch) -> list[Damage]:
        """Logical damages as one batch of the data meets them."""
        return self._prepared.met_by(damages, batch.start, batch.stop)

    @cached_property
    def _all_targets(self) -> np.ndarray:
        return _joined([batch.given_targets for batch in self.batches()])

    def _of_all_outputs(self, parts: list[np.ndarray]) -> float:
        score = self.task.of_all_outputs(_joined(parts), self._all_targets.copy())
        return self.task.worst if np.isnan(score) else score

    def _silent_score(self) -> float:
        """The score of outputs that are all 0. It is NaN for a task that cannot score those."""
        with suppress(Exception), np.errstate(all="ignore"):
            if self.task.needs_all_outputs:
                return self._of_all_outputs([np.zeros_like(batch.clean) for batch in self.batches()])
            total = sum(batch.compare(np.zeros_like(batch.clean), batch.rows(1))[1].sum() for batch in self.batches())
            return self.overall(np.array([total]))[0]
        return np.nan

    def chance_score(self) -> float:
        """The score with each sample's outputs given to the next one, on the first batch alone."""
        batch = next(self.batches())
        outputs = np.roll(batch.clean, 1, axis=0)
        if self.task.needs_all_outputs:
            return self.task.of_all_outputs(outputs, self._all_targets[: len(outputs)].copy())
        return float(self.overall(batch.compare(outputs, batch.rows(1))[1].sum(keepdims=True))[0])

    def domain(self, hit: Iterable[Group]) -> dict[str, Any]:
        """For a result's notes: the groups that are `hit`, and the parts of the model that no fault can reach."""
        exposed = [[group.name, str(group.kind), group.in_flight or group.size, str(group.word)] for group in hit]
        return {"exposed": exposed, "left out": self.model.network.left_out(self.inputs)}

    def warn_of_missed(self, fault: Fault, only: str | Sequence[str] | None) -> list[str]:
        """Log and return a sentence for each reason why the fault misses parts that it is meant to hit.

        A fault that misses all of them is refused, with those reasons.
        """
        reasons = self.model.network.missed(self.inputs)
        meant, names = Sites(reasons).matching(only), defaultdict(set)
        for group in (group for part in fault.parts for group in part.eligible(meant)):
            names[reasons[group]].add(f'"{group.layer or group.name}"')
        warnings = [f"Outside the fault domain: {listing(sorted(each), 5)}: {why}." for why, each in names.items()]
        for part in (part for part in fault.parts if part.eligible(meant)):
            if not part.eligible(self.logical_sites(part, only).matching(only)):
                raise InputError(
                    " ".join([f'fault "{part.name}" reaches none of the sites that it is for.', *warnings])
                )
        for warning in warnings:
            log.warning(warning)
        return warnings

    def costs(self) -> dict[str, Any]:
        """What the model takes of a chip. Of data in several batches, the first gives the spikes and neurons."""
        network = self.model.network
        spikes = network.input_spikes(self.inputs)
        return {**network.size(self.inputs)._asdict(), "input_spikes": spikes, "bits": self.model.bits}


class _Undamaged:
    """Each batch with its undamaged outputs, as often as a task goes through them."""

    def __init__(self, prepared: PreparedBatches) -> None:
        self._prepared = prepared

    def __iter__(self) -> Iterator[tuple[Batch, np.ndarray]]:
        return ((each.batch, each.undamaged()) for each in self._prepared)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError(
            "a measure gets the outputs and the targets of all samples as one array each, and these batches differ in "
            "shape. Pad them to one length, or write a us.Task, which scores sample by sample."
        )
    # Always a copy, since a user's function may write to what it gets.
    return np.concatenate(parts)
