"""A network and its damages in the form that the kernel takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unscathed.engines.event import wiring
from unscathed.engines.event.graph import EventGraph
from unscathed.engines.event.inputs import Packed
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import apply_edit, count_altered
from unscathed.faults.signals import FORCING, edited_outputs, forced_outputs
from unscathed.faults.sites import Group, Kind

# The effect that forces an output of 0, and of 1.
_FORCES = np.array([wiring.SILENT, wiring.SATURATED])
_NO_SAMPLES = np.empty(0, np.int64)


class DamagedCircuits(NamedTuple):
    """A circuit under several damages. Each of the `values` has a row for each damage, or one row for all."""

    weights: np.ndarray
    delays: np.ndarray
    alive: np.ndarray
    levels: np.ndarray
    effects: np.ndarray
    altered: np.ndarray

    @property
    def values(self) -> tuple[np.ndarray, ...]:
        return self[:4]


def lane_type(bound: float, whole: bool) -> type:
    """The narrowest type that holds every number up to `bound` in magnitude."""
    return np.float64 if not whole or bound >= 2**31 else np.int32 if bound >= 2**15 else np.int16


class Circuit:
    """A graph's `layout`, which no damage changes, and its values under damage."""

    def __init__(self, network: EventGraph) -> None:
        self.network, processor = network, network.processor
        # Longest delay first: the order in which RISP adds simultaneous events, which floats can tell.
        self._order = order = np.argsort(-network.delays, kind="stable")
        leaky = processor.leaks(network.leaky)
        channels = np.full(len(leaky), -1, np.int32)
        channels[network.inputs] = np.arange(len(network.inputs))
        ends = (network.sources[order], network.targets[order])
        rules = (float(processor.min_potential), int(processor.fire_like_ravens))
        self.layout = (*ends, leaky, channels, network.outputs.copy(), *rules)
        self._fan_in = int(np.bincount(network.targets, minlength=1).max())
        self._whole = processor.discrete and not any(v % 1 for v in (processor.min_potential, *processor.weights))

    def wire(self, chip: DamagedCircuits, whole: int, lane: type) -> tuple[np.ndarray, np.ndarray]:
        """The plan that the kernel runs under the first damage. `wiring.wire` explains `whole`."""
        values = tuple(rows[0] for rows in chip.values)
        return wiring.wire(self.layout, values, chip.effects[0], whole, np.empty(0, lane))

    def lane(self, packed: Packed, length: int, batches: Sequence[DamagedCircuits]) -> type:
        """A type that holds every charge and count, even where one damage takes over from another."""
        level = max(np.abs(chip.levels).max() for chip in batches)
        weight = max(np.abs(chip.weights).max(initial=0) for chip in batches)
        # Between steps a charge lies between the floor and the threshold; a step adds each synapse once.
        bound = max(-self.network.processor.min_potential, level) + self._fan_in * weight + packed.largest
        return lane_type(max(bound, length), self._whole and packed.whole)

    def damaged(self, damages: Sequence[Damage]) -> DamagedCircuits:
        """The circuit's values under each damage. Only the kinds of site that some damage hits are copied."""
        network, processor = self.network, self.network.processor
        sites, count = network.sites, len(damages)
        kinds = {sites[name].kind for name in {edit.group for damage in damages for edit in damage.edits}}

        def rows(clean: np.ndarray, kind: Kind) -> np.ndarray:
            return np.repeat(clean[None], count if kind in kinds else 1, axis=0)

        weights, delays = rows(network.weights, Kind.SYNAPSE), rows(network.delays, Kind.DELAY)
        alive = rows(np.ones(len(network.weights), np.bool_), Kind.SYNAPSE)
        thresholds = rows(network.thresholds, Kind.THRESHOLD)
        effects = np.zeros((count, len(network.thresholds) if Kind.NEURON in kinds else 0), wiring.EFFECT)
        altered = np.zeros(count, np.int64)
        for row, damage in enumerate(damages):
            for name, edits in damage.by_group().items():
                group = sites[name]
                if group.kind.is_signal:
                    _set_effects(effects[row], network.members[group.role], edits, group)
                    altered[row] += count_altered(group, edits)
                elif group.kind is Kind.THRESHOLD:
                    values = thresholds[row, network.members[group.role]]
                    altered[row] += sum(apply_edit(values, edit, group) for edit in edits)
                    thresholds[row, network.members[group.role]] = values
                else:
                    for edit in edits:
                        altered[row] += apply_edit((delays if group.kind is Kind.DELAY else weights)[row], edit, group)
                        if edit.operation == "remove":
                            alive[row][edit.index] = False
        if Kind.DELAY in kinds:
            delays = delays.clip(1, processor.max_delay)
        weights, delays, alive = (
            each.take(self._order, axis=1) for each in (processor.delivered(weights), delays, alive)
        )
        return DamagedCircuits(weights, delays, alive, processor.firing_levels(thresholds), effects, altered)


def _set_effects(effects: np.ndarray, members: np.ndarray, edits: Sequence[Edit], group: Group) -> None:
    """Reduce a group's edits, in order, to what the kernel does: force a neuron's output, and then drop spikes."""
    # For each key, the odds that a neuron's spike is lost. Edits of one key draw the same numbers.
    losses: dict[int, np.ndarray] = {}
    for edit in edits:
        neurons = members[edit.index]
        if edit.first_sample:
            effects["first_sample"][neurons] = edit.first_sample
        if edit.operation == "drop":
            odds = losses.setdefault(edit.key, np.zeros(len(effects)))
            odds[neurons], effects["drop_key"][neurons] = np.maximum(odds[neurons], edit.operand), edit.key
            continue
        if edit.operation == "random":
            effects["force"][neurons], effects["force_key"][neurons] = wiring.RANDOM, edit.key
        elif edit.operation in FORCING:
            effects["force"][neurons] = _FORCES.take(forced_outputs(edit, group, _NO_SAMPLES)[0] > 0)
        else:
            # What the edit makes of no spike, and of a spike. It either leaves both alone, or makes them the same.
            without, with_one = edited_outputs(np.indices((2, len(neurons)), float)[0], edit, group, _NO_SAMPLES) > 0
            neurons = neurons[without == with_one]
            effects["force"][neurons] = _FORCES.take(without[without == with_one])
        for odds in losses.values():
            odds[neurons] = 0
    for odds in losses.values():
        effects["drop"] = 1 - (1 - effects["drop"]) * (1 - odds)
