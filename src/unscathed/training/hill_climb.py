"""Retraining an event network for one chip, whose defects stay as they are."""

from dataclasses import replace
from math import ceil, floor

import numpy as np

from unscathed.data.spike_trains import SpikeTrains
from unscathed.engines.event.inputs import Packed
from unscathed.engines.event.network import EventNetwork
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.storage import Integer
from unscathed.models.decoders import Decoder, Readout
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.reservoir import fit_readout
from unscathed.training.spike_margin import MARGIN, mean_credit

_MOST_ROWS = 2048
_CANDIDATES = 32
_ROUNDS = 300


def retrain_with_defects(
    network: EventNetwork,
    decoder: Decoder,
    inputs: SpikeTrains | np.ndarray,
    y: np.ndarray,
    damage: Damage,
    checkpointer: Checkpointer,
) -> tuple[EventNetwork, Decoder]:
    """A network and a decoder that answer better on the chip that has `damage`.

    A linear readout is refitted. Otherwise weights and thresholds are hill-climbed. Neurons and synapses keep
    their order, so the damage addresses the result as it did the original.

    Parameters
    ----------
    inputs, y
        Training rows from `Model.encode`, and their class numbers. Rows of an unknown class are left out.
    """
    damage.check(network.sites)
    classes = decoder(np.zeros(len(network.outputs))).size
    rows = checkpointer.rng("repair rows").permutation(np.flatnonzero((y >= 0) & (y < classes)))
    if isinstance(decoder, Readout):
        return network, fit_readout(network.respond(network.prepare(inputs[rows]), damage), y[rows], classes)
    rows = rows[:_MOST_ROWS]
    return _climb(network, decoder, network.prepare(inputs[rows]), y[rows], damage, checkpointer), decoder


def _ranges(network: EventNetwork) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each weight and then of each threshold."""
    processor, storage = network.processor, network.processor.weight_storage
    weights: list[float] = [processor.min_weight, processor.max_weight]
    if isinstance(storage, Integer):
        weights = [storage.low, storage.high]
    thresholds = [processor.min_threshold, processor.max_threshold]
    if processor.discrete:
        thresholds = [ceil(thresholds[0]), floor(thresholds[1])]
    # A network without negative weights or idle thresholds can be exported to NIR, and should stay so.
    if np.all(network.weights >= 0):
        weights[0] = max(weights[0], 0)
    if np.all(network.thresholds >= 1):
        thresholds[0] = max(thresholds[0], 1)
    low, high = np.repeat([weights, thresholds], [len(network.weights), len(network.thresholds)], axis=0).T
    return low, high


def _climb(
    network: EventNetwork, decoder: Decoder, inputs: Packed, y: np.ndarray, damage: Damage, checkpointer: Checkpointer
) -> EventNetwork:
    values, synapses = np.concatenate([network.weights, network.thresholds]), len(network.weights)
    low, high = _ranges(network)
    whole = np.full(len(values), network.processor.discrete)
    whole[:synapses] = isinstance(network.processor.weight_storage, Integer)
    places = {"synapses": np.arange(synapses)}
    places |= {f"{role}.threshold": synapses + neurons for role, neurons in network.members.items()}

    def on_chip(candidate: np.ndarray) -> Damage:
        """A candidate is written as edits before the defects, so that many run in one batch."""
        edits = [Edit(name, np.arange(len(at)), "set", candidate[at]) for name, at in places.items() if len(at)]
        return Damage(tuple(edits)) + damage

    for _, rng in checkpointer.rounds("repair", _ROUNDS, {"values": values}):
        candidates = np.repeat(values[None], 1 + _CANDIDATES, axis=0)
        for changes in (1, 2, 4):
            rows = np.arange(changes, 1 + _CANDIDATES, changes)
            at = rng.integers(len(values), size=len(rows))
            reach = (high - low)[at] * rng.choice([0.05, 0.2, 0.6], len(rows))
            moved = values[at] + rng.normal(size=len(rows)) * reach
            candidates[rows, at] = np.where(whole[at], np.rint(moved), moved).clip(low[at], high[at])
        chunks = network.evaluate(inputs, [on_chip(candidate) for candidate in candidates])
        credit = [mean_credit(decoder(counts), y, MARGIN) for chunk in chunks for counts in chunk.values]
        # The first candidate is unchanged and wins a tie, so nothing moves without a gain.
        values[:] = candidates[np.argmax(credit)]
    return replace(network, weights=values[:synapses], thresholds=values[synapses:])
