"""Single faults that cannot change any output, which a scan need not run."""

from collections.abc import Sequence

import numpy as np

from unscathed.engines.event import kernel, wiring
from unscathed.engines.event.circuit import Circuit
from unscathed.engines.event.inputs import Packed
from unscathed.engines.event.lanes import LANES
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group, Kind


def _fired(circuit: Circuit, packed: Packed, length: int) -> np.ndarray:
    """Whether each neuron of the undamaged network fires for any sample."""
    known = packed.fired
    if known[0] is not circuit:
        clean, fired = circuit.damaged([Damage()]), np.zeros(len(circuit.network.thresholds), np.bool_)
        lane = circuit.lane(packed, length, [clean])
        # Every neuron is an output here, and counts its spikes as they are sent.
        layout = (*circuit.layout[:4], np.arange(len(fired), dtype=np.int32), circuit.layout[5], 0)
        values, amounts = tuple(rows[0] for rows in clean.values), packed.amounts_as(lane)
        plan = wiring.wire(layout, values, clean.effects[0], 0, amounts)
        for block in range(len(packed.masks)):
            counts = np.empty((min(LANES, packed.samples - block * LANES), len(fired)), np.int32)
            kernel.run_plan(*plan, packed.masks, amounts, length, clean.effects[0], block, counts)
            fired |= counts.any(axis=0)
        known = packed.fired = (circuit, fired)
    return known[1]


def can_matter(circuit: Circuit, packed: Packed, length: int, group: Group, variants: Sequence[Edit]) -> np.ndarray:
    """False for each site and variant that is sure to leave the outputs as they are.

    A fault does nothing if it only touches spikes that are never sent, or has no path to an output.
    """
    network, index = circuit.network, variants[0].index
    heard = np.zeros(len(network.thresholds), np.bool_)
    heard[network.outputs] = True
    wiring.reach(heard, circuit.layout[1], circuit.layout[0], np.ones(len(network.weights), np.bool_))
    fired = _fired(circuit, packed, length)
    if group.kind in (Kind.SYNAPSE, Kind.DELAY):
        live = fired[network.sources[index]] & heard[network.targets[index]]
        return np.repeat(live[:, None], len(variants), axis=1)
    neurons = network.members[group.role][index]
    silences = np.array([variant.operation == "remove" for variant in variants])
    return heard[neurons, None] & (fired[neurons, None] | ~silences)
