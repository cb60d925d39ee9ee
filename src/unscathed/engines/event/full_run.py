"""Runs that simulate every neuron: for rasters, charges, carried state, and damage that comes and goes."""

from typing import NamedTuple

import numpy as np

from unscathed.engines.event import kernel, wiring
from unscathed.engines.event.circuit import Circuit
from unscathed.engines.event.inputs import Packed
from unscathed.engines.event.lanes import LANES
from unscathed.faults.damage import Damage, spans
from unscathed.support import limits, threads
from unscathed.support.errors import InputError


class EventState(NamedTuple):
    """Charges and spikes in flight after `time` steps. Pass it to `run` to carry on."""

    charges: np.ndarray
    ring: np.ndarray
    time: int


class EventRun(NamedTuple):
    """What a run gives. All but the counts are None unless asked for.

    Attributes
    ----------
    counts
        Spikes, shape (samples, outputs).
    raster
        Whether each neuron fired, shape (samples, steps, neurons).
    charges
        Charges at the end, shape (samples, neurons).
    """

    counts: np.ndarray
    raster: np.ndarray | None = None
    charges: np.ndarray | None = None
    state: EventState | None = None


def run_in_full(
    circuit: Circuit,
    packed: Packed,
    length: int,
    damage: Damage,
    raster: bool = False,
    charges: bool = False,
    state: EventState | bool = False,
) -> EventRun:
    """Run one stretch of steps for each window of the damage."""
    if state and packed.masks.shape[1] > length:
        raise InputError("some input spikes come after the last step. Give those to the next run.")
    network, blocks = circuit.network, len(packed.masks)
    neurons, outputs = len(network.thresholds), len(network.outputs)
    stretches = spans(damage.edits, length) or [(0, 0)]
    chips = [
        circuit.damaged([Damage(tuple(edit for edit in damage.edits if edit.holds_at(start)))])
        for start, _ in stretches
    ]
    # One step to spare lets a state pass between an undamaged run and one with shifted delays.
    longest = int(max(network.delays.max(initial=1) + 1, *(chip.delays.max(initial=1) for chip in chips)))
    limits.check_limit("neurons × the longest delay", neurons * longest / 2, limits.NEURON_STEPS_IN_FLIGHT)
    limits.check_limit("the raster's size in bytes", raster * blocks * LANES * length * neurons, limits.ARRAY_BYTES)
    lane = np.float64 if state else circuit.lane(packed, length, chips)
    plans = [circuit.wire(chip, longest, lane) for chip in chips]
    now = EventState(
        np.zeros((blocks, neurons * LANES), lane),
        np.zeros((blocks, 2 * int(plans[0][0][wiring.RING])), np.uint64),
        0,
    )
    if isinstance(state, EventState):
        if state.charges.shape != now.charges.shape or state.ring.shape != now.ring.shape:
            raise InputError("this state comes from another network or another number of samples.")
        now = EventState(state.charges.astype(lane, "C"), state.ring.astype(np.uint64, "C"), int(state.time))
    counts: np.ndarray = np.zeros((blocks, outputs * LANES), lane)
    shown = now.charges.copy()
    spikes = np.zeros((blocks, raster * length * neurons * 2), np.uint64)
    arrays, amounts = (now.charges, now.ring, counts, spikes, shown), packed.amounts_as(lane)

    def run_blocks(*bounds: int) -> None:
        for span, chip, plan in zip(stretches, chips, plans, strict=True):
            kernel.resume_plan(*plan, packed.masks, amounts, (*span, now.time), chip.effects[0], arrays, bounds)

    def by_sample(lanes: np.ndarray, *shape: int) -> np.ndarray:
        samples = np.moveaxis(lanes.reshape(blocks, *shape, LANES), -1, 1)
        return samples.reshape(blocks * LANES, *shape)[: packed.samples]

    threads.spread(run_blocks, blocks)
    fired = np.unpackbits(spikes.view(np.uint8), bitorder="little").view(np.bool_)
    return EventRun(
        by_sample(counts, outputs).astype(np.int32),
        by_sample(fired, length, neurons) if raster else None,
        by_sample(shown, neurons).astype(np.float64) if charges else None,
        now._replace(time=now.time + length) if state else None,
    )
