"""Retraining without gradients: random changes to a few values at a time, of which the best is kept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from unscathed.faults.damage import Damage, Edit
from unscathed.faults.storage import Integer
from unscathed.hardware.hardware import DIRECT
from unscathed.models.evaluator import Evaluator
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.spike_margin import MARGIN, mean_credit

_MOST_ROWS = 2048
_CANDIDATES = 32
_ROUNDS = 300


def climb(
    evaluator: Evaluator, ranges: Mapping[str, tuple[float, float]], damage: Damage, checkpointer: Checkpointer
) -> dict[str, np.ndarray]:
    """New values within the `ranges` of these groups, which score better under the logical `damage`."""
    groups = [evaluator.logical_sites()[name] for name in ranges]
    if len(evaluator) > _MOST_ROWS or evaluator.model.hardware is not DIRECT:
        rows = np.sort(checkpointer.rng("repair rows").permutation(len(evaluator))[:_MOST_ROWS])
        model = replace(evaluator.model, hardware=DIRECT)
        evaluator = Evaluator(model, evaluator.data.take(rows), task=evaluator.asked, device=evaluator.device)
    merit = partial(_spike_margins, evaluator) if _counts_spikes(evaluator) else evaluator.merit
    values, sizes = np.concatenate([group.flat for group in groups], dtype=np.float64), [g.size for g in groups]
    low, high = np.repeat(list(ranges.values()), sizes, axis=0).T
    whole = [isinstance(g.storage, Integer) or all(isinstance(end, int) for end in ranges[g.name]) for g in groups]
    rounded = np.repeat(whole, sizes)
    places = dict(zip(ranges, np.split(np.arange(len(values)), np.cumsum(sizes)[:-1]), strict=True))

    def on_chip(candidate: np.ndarray) -> Damage:
        """A candidate is written as edits before the defects, so that many run in one batch."""
        edits = (Edit(name, np.arange(len(at)), "set", candidate[at]) for name, at in places.items())
        return Damage(tuple(edits)) + damage

    for _, rng in checkpointer.rounds("repair", _ROUNDS, {"values": values}):
        candidates = np.repeat(values[None], 1 + _CANDIDATES, axis=0)
        for changes in (1, 2, 4):
            rows = np.arange(changes, 1 + _CANDIDATES, changes)
            at = rng.integers(len(values), size=len(rows))
            reach = (high - low)[at] * rng.choice([0.05, 0.2, 0.6], len(rows))
            moved = values[at] + rng.normal(size=len(rows)) * reach
            candidates[rows, at] = np.where(rounded[at], np.rint(moved), moved).clip(low[at], high[at])
        # The first candidate is unchanged and wins a tie, so nothing moves without a gain.
        values[:] = candidates[merit([on_chip(candidate) for candidate in candidates]).argmax()]
    return {g.name: values[places[g.name]].astype(g.values.dtype).reshape(g.shape) for g in groups}


def _counts_spikes(evaluator: Evaluator) -> bool:
    """Whether a sample's class is that of its highest spike count."""
    model, batch = evaluator.model, next(evaluator.batches())
    spiking = model.network.input_spikes(batch.inputs) is not None and model.decoder(batch.clean).dtype.kind == "i"
    return spiking and batch.truth is not None and model.folding is None


def _spike_margins(evaluator: Evaluator, damages: Sequence[Damage]) -> np.ndarray:
    """Unlike the score, this grows as a wrong answer comes nearer to the right one, which guides the search better."""
    model, total = evaluator.model, np.zeros(len(damages))
    for batch in evaluator.batches():
        chunks = model.network.evaluate(batch.inputs, evaluator.met_by(list(damages), batch))
        counts, y = np.concatenate([model.decoder(chunk.values) for chunk in chunks]), np.asarray(batch.truth)
        if not (known := (y >= 0) & (y < counts.shape[2])).all():
            counts, y = counts[:, known], y[known]
        total += [len(y) and len(y) * mean_credit(each, y, MARGIN) for each in counts]
    return total
