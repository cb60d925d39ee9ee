"""RISP's rules, for 128 samples at once.

A neuron's spikes at one step are a bit mask over the samples. A ring of these masks is all that is in
flight: each neuron reads its sources' masks from `delay` steps ago and adds the weights in registers.

A network is first *wired* into a plan, which holds only the neurons that can fire and reach an output:

- `table`, int32: a head (see _CELLS to _OUTPUTS), a row for each neuron in the plan (see _NEURON to _FLAGS),
  each output's row, and for each synapse its source's offset in the ring;
- `numbers`, of the lane type: the floor, then the thresholds, then the weights.
"""

import numpy as np
from numba import njit

from unscathed.faults.sampling import keyed, uniform
from unscathed.networks.event.lanes import (
    LANES,
    add_where,
    both,
    either,
    every_lane,
    load,
    load_mask,
    no_lane,
    raised_to,
    reaches,
    store,
    zero_where,
)

_CELLS, _LONGEST, _RING, _LAG, _OUTPUTS, _HEAD = range(6)
_NEURON, _STOP, _CHANNEL, _FLAGS, _ROW = range(5)
_LEAKY, _NEEDS_EVENT, _FAULTY = 1, 2, 4
HEALTHY, SILENT, SATURATED, RANDOM = range(4)
# What is wrong with a neuron at run time: how its output is forced, and the odds of losing each spike.
EFFECT = np.dtype(
    [("force", np.int64), ("force_key", np.uint64), ("drop", np.float64), ("drop_key", np.uint64)]
)


@njit(cache=True, nogil=True)
def _reach(marked: np.ndarray, tails: np.ndarray, heads: np.ndarray, usable: np.ndarray) -> None:
    """Mark every neuron that usable synapses lead to from a marked one."""
    first, following = np.full(len(marked), -1, np.int32), np.empty(len(tails), np.int32)
    for synapse in range(len(tails)):
        if usable[synapse]:
            following[synapse] = first[tails[synapse]]
            first[tails[synapse]] = synapse
    stack, height = np.empty(len(marked), np.int32), 0
    for neuron in range(len(marked)):
        stack[height] = neuron
        height += marked[neuron]
    while height:
        height -= 1
        synapse = first[stack[height]]
        while synapse >= 0:
            if not marked[heads[synapse]]:
                marked[heads[synapse]] = True
                stack[height] = heads[synapse]
                height += 1
            synapse = following[synapse]


@njit(cache=True, nogil=True)
def wire(layout: tuple, values: tuple, effects: np.ndarray, whole: int, like: np.ndarray) -> tuple:
    """Build a plan, with numbers of the type of `like`.

    `layout` is (sources, targets, leaky, channels, outputs, floor, lag), where a neuron's input channel is -1
    for none, and `values` is (weights, delays, alive, thresholds). `effects` is empty or has an entry a
    neuron. A `whole` above 0 keeps every neuron, in a ring for delays up to `whole`, so that state fits the
    plan under any damage.
    """
    sources, targets, leaky, channels, outputs, floor, lag = layout
    weights, delays, alive, thresholds = values
    neurons, synapses = len(thresholds), len(sources)
    kept, usable = np.full(neurons, whole > 0), alive.copy()
    if whole == 0:
        for neuron in range(neurons):
            kept[neuron] = channels[neuron] >= 0
        for neuron in range(len(effects)):
            kept[neuron] |= effects[neuron].force > SILENT
        for synapse in range(synapses):
            usable[synapse] &= weights[synapse] > 0 or thresholds[targets[synapse]] <= 0
        _reach(kept, sources, targets, usable)
        for synapse in range(synapses):
            usable[synapse] = alive[synapse] and kept[sources[synapse]] and kept[targets[synapse]]
        kept[:] = False
        for neuron in outputs:
            kept[neuron] = True
        _reach(kept, targets, sources, usable)

    row, cells = np.empty(neurons, np.int32), 0
    for neuron in range(neurons):
        row[neuron] = cells
        cells += kept[neuron]
    place, longest = np.zeros(cells + 1, np.int32), max(whole, 1)
    for synapse in range(synapses):
        usable[synapse] &= kept[targets[synapse]]
        if usable[synapse]:
            place[row[targets[synapse]] + 1] += 1
            longest = max(longest, int(delays[synapse]))
    for cell in range(cells):
        place[cell + 1] += place[cell]
    ring = 1
    while ring < (longest + 1) * cells:
        ring *= 2

    links = _HEAD + _ROW * cells + len(outputs)
    table, numbers = np.empty(links + place[cells], np.int32), np.empty(1 + cells + place[cells], like.dtype)
    table[_CELLS], table[_LONGEST], table[_RING], table[_LAG], table[_OUTPUTS] = (
        cells,
        longest,
        ring,
        lag,
        len(outputs),
    )
    numbers[0] = floor
    for neuron in range(neurons):
        if kept[neuron]:
            at = _HEAD + _ROW * row[neuron]
            faulty = len(effects) > 0 and (effects[neuron].force != HEALTHY or effects[neuron].drop > 0)
            # Charge is below a positive threshold until an event comes, unless it is carried over.
            needs_event = whole > 0 or thresholds[neuron] <= 0
            table[at + _NEURON], table[at + _STOP] = neuron, place[row[neuron] + 1]
            table[at + _CHANNEL] = channels[neuron]
            table[at + _FLAGS] = _LEAKY * leaky[neuron] + _NEEDS_EVENT * needs_event + _FAULTY * faulty
            numbers[1 + row[neuron]] = thresholds[neuron]
    for channel, neuron in enumerate(outputs):
        table[_HEAD + _ROW * cells + channel] = row[neuron]
    for synapse in range(synapses):
        if usable[synapse]:
            cell = row[targets[synapse]]
            table[links + place[cell]] = row[sources[synapse]] - int(delays[synapse]) * cells
            numbers[1 + cells + place[cell]] = weights[synapse]
            place[cell] += 1
    return table, numbers


@njit(cache=True, nogil=True)
def _disturb(ring: np.ndarray, at: int, effects: np.ndarray, neuron: int, step: int, block: int) -> None:
    """Apply a neuron's run-time effects to the spikes that it has just stored."""
    effect = effects[neuron]
    force_key, drop_key = keyed(effect.force_key, neuron), keyed(keyed(effect.drop_key, neuron), step)
    for half in range(2):
        word, first = ring[2 * at + half], block * LANES + 64 * half
        if effect.force == RANDOM:
            word = keyed(force_key, first)
        elif effect.force != HEALTHY:
            word = ~np.uint64(0) if effect.force == SATURATED else np.uint64(0)
        if effect.drop > 0 and word:
            for lane in range(64):
                word &= ~(np.uint64(uniform(drop_key, first + lane) < effect.drop) << np.uint64(lane))
        ring[2 * at + half] = word


@njit(inline="always")
def _advance(
    table: np.ndarray,
    numbers: np.ndarray,
    masks: np.ndarray,
    amounts: np.ndarray,
    block: int,
    start: int,
    stop: int,
    clock: int,
    charges: np.ndarray,
    ring: np.ndarray,
    counts: np.ndarray,
    effects: np.ndarray,
    raster: np.ndarray,
    shown: np.ndarray,
) -> None:
    """Run one block from step `start` to `stop`. `clock` is the time at which step 0 falls.

    `raster` (steps, neurons, 2) and `shown` (the charges that RISP reports) are filled unless empty.
    """
    cells, wrap, lag, outputs = np.intp(table[_CELLS]), table[_RING] - 1, table[_LAG], table[_OUTPUTS]
    links, weights, floor = _HEAD + _ROW * cells + outputs, 1 + cells, numbers[0]
    input_steps, channels, graded = masks.shape[1], masks.shape[2], len(amounts) > 1
    may_stop, quiet = len(shown) == 0 and len(effects) == 0, 0
    for step in range(start, stop):
        now = (clock + step) * cells
        arrivals = (block * input_steps + step) * channels
        last = 0
        for cell in range(cells):
            at = np.uintp(_HEAD + _ROW * cell)
            first, last = last, table[at + np.uintp(_STOP)]
            channel, flags = table[at + np.uintp(_CHANNEL)], table[at + np.uintp(_FLAGS)]
            threshold = numbers[np.uintp(1 + cell)]
            fed = channel >= 0 and step < input_steps
            arrived = load_mask(masks, arrivals + channel) if fed else no_lane()
            if first == last and flags <= _LEAKY and (not fed or (not graded and amounts[0] >= threshold)):
                store(ring, (now + cell) & wrap, arrived)
                continue
            charge = load(charges, cell)
            if fed and graded:
                charge = add_where(arrived, charge, load(amounts, arrivals + channel))
            elif fed:
                charge = add_where(arrived, charge, amounts[0])
            for synapse in range(first, last):
                spikes = load_mask(ring, (now + table[np.uintp(links + synapse)]) & wrap)
                charge = add_where(spikes, charge, numbers[np.uintp(weights + synapse)])
            fired = reaches(charge, threshold)
            if flags & _NEEDS_EVENT:
                for synapse in range(first, last):
                    arrived = either(
                        arrived, load_mask(ring, (now + table[np.uintp(links + synapse)]) & wrap)
                    )
                fired = both(fired, arrived)
                if len(shown):
                    # Firing like RAVENS resets at the next step, which shows only in the reported charge.
                    reset = every_lane() if flags & _LEAKY else no_lane() if lag else fired
                    store(shown, cell, zero_where(reset, raised_to(charge, floor)))
            store(ring, (now + cell) & wrap, fired)
            if not flags & _LEAKY:
                store(charges, cell, zero_where(fired, raised_to(charge, floor)))
            if flags & _FAULTY:
                _disturb(ring, (now + cell) & wrap, effects, table[at], clock + step, block)

        counted = now - lag * cells
        for output in range(outputs):
            spikes = load_mask(ring, (counted + table[np.uintp(links - outputs + output)]) & wrap)
            store(counts, output, add_where(spikes, load(counts, output), 1))
        if len(raster):
            for cell in range(cells):
                store(raster, step * cells + cell, load_mask(ring, (counted + cell) & wrap))
        if may_stop and step >= input_steps:
            quiet += 1
            for cell in range(cells):
                slot = np.uintp(2 * ((now + cell) & wrap))
                if ring[slot] | ring[slot + np.uintp(1)]:
                    quiet = 0
                    break
            if quiet >= table[_LONGEST]:
                return


@njit(cache=True, nogil=True)
def run_plan(
    table: np.ndarray,
    numbers: np.ndarray,
    masks: np.ndarray,
    amounts: np.ndarray,
    steps: int,
    effects: np.ndarray,
    first_block: int,
    out: np.ndarray,
) -> None:
    """Run from rest the samples from `first_block` on, as many as `out[sample, output]` has room for."""
    cells, outputs = table[_CELLS], table[_OUTPUTS]
    spare = np.empty((cells + outputs + 1) * LANES, numbers.dtype)
    # A vector that straddles two cache lines is slow to store.
    memory = spare[(64 - np.intp(spare.ctypes.data) % 64) // spare.itemsize :]
    counts = memory[cells * LANES :]
    ring = np.empty(2 * table[_RING], np.uint64)
    for first in range(0, len(out), LANES):
        spare[:] = 0
        ring[:] = 0
        block = first_block + first // LANES
        _advance(
            table,
            numbers,
            masks,
            amounts,
            block,
            0,
            steps,
            0,
            memory,
            ring,
            counts,
            effects,
            ring[:0],
            spare[:0],
        )
        for lane in range(min(LANES, len(out) - first)):
            for output in range(outputs):
                out[np.uintp(first + lane), np.uintp(output)] = counts[np.uintp(output * LANES + lane)]


@njit(cache=True, nogil=True)
def count_spikes(
    table: np.ndarray,
    numbers: np.ndarray,
    masks: np.ndarray,
    amounts: np.ndarray,
    steps: int,
    out: np.ndarray,
) -> None:
    """`run_plan` without damage. Each argument less is felt in a run of a few microseconds."""
    run_plan(table, numbers, masks, amounts, steps, np.empty(0, EFFECT), np.intp(0), out)


@njit(cache=True, nogil=True)
def run_damaged(
    layout: tuple,
    values: tuple,
    effects: np.ndarray,
    masks: np.ndarray,
    amounts: np.ndarray,
    steps: int,
    out: np.ndarray,
) -> None:
    """Fill `out[damage, sample, output]`. Each array in `values` has a row a damage, or one row for all."""
    weights, delays, alive, thresholds = values
    for damage in range(len(out)):
        mine = (
            weights[damage % len(weights)],
            delays[damage % len(delays)],
            alive[damage % len(alive)],
            thresholds[damage % len(thresholds)],
        )
        table, numbers = wire(layout, mine, effects[damage], np.intp(0), amounts)
        run_plan(table, numbers, masks, amounts, steps, effects[damage], np.intp(0), out[damage])


@njit(cache=True, nogil=True)
def resume_plan(
    table: np.ndarray,
    numbers: np.ndarray,
    masks: np.ndarray,
    amounts: np.ndarray,
    span: tuple,
    effects: np.ndarray,
    state: tuple,
    blocks: tuple,
) -> None:
    """Carry on a whole plan. `span` is (start, stop, clock); each array in `state` has a row a block."""
    start, stop, clock = span
    charges, ring, counts, raster, shown = state
    for b in range(blocks[0], blocks[1]):
        _advance(
            table,
            numbers,
            masks,
            amounts,
            b,
            start,
            stop,
            clock,
            charges[b],
            ring[b],
            counts[b],
            effects,
            raster[b],
            shown[b],
        )


def ring_words(table: np.ndarray) -> int:
    return 2 * int(table[_RING])
