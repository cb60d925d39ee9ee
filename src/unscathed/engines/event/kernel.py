"""RISP's rules, for 128 samples at once.

A neuron's spikes at one step are a bit mask over the samples. A ring of these masks is all that is in
flight: each neuron reads its sources' masks from `delay` steps ago and adds the weights in registers.
"""

import numpy as np
from numba import njit

from unscathed.engines.event.lanes import (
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
    worth_adding,
    zero_from,
    zero_where,
)
from unscathed.engines.event.wiring import (
    CELLS,
    CHANNEL,
    EFFECT,
    FAULTY,
    FLAGS,
    HEAD,
    HEALTHY,
    LAG,
    LEAKY,
    LONGEST,
    NEEDS_EVENT,
    NEURON,
    OUTPUTS,
    RANDOM,
    RING,
    ROW,
    SATURATED,
    SILENT,
    STOP,
    wire,
)
from unscathed.faults.sampling import keyed, uniform


@njit(cache=True, nogil=True)
def _disturb(ring: np.ndarray, at: int, effects: np.ndarray, neuron: int, step: int, block: int) -> None:
    """Apply a neuron's run-time effects to the spikes that it has just stored."""
    effect = effects[neuron]
    force_key, drop_key = keyed(effect.force_key, neuron), keyed(keyed(effect.drop_key, neuron), step)
    for half in range(2):
        word, first = ring[2 * at + half], effect.first_sample + block * LANES + 64 * half
        if effect.force == RANDOM:
            # One draw serves 64 samples, counted from the start of the data, so a batch may straddle two.
            skipped = first % 64
            word = keyed(force_key, first - skipped) >> np.uint64(skipped)
            if skipped:
                word |= keyed(force_key, first - skipped + 64) << np.uint64(64 - skipped)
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
    effects: np.ndarray,
    block: int,
    span: tuple,
    state: tuple,
) -> None:
    """Run one block from step `start` to `stop`. `clock` is the time at which step 0 falls.

    `raster` (steps, neurons, 2) and `shown` (the charges that RISP reports) are filled unless empty.
    """
    start, stop, clock = span
    charges, ring, counts, raster, shown = state
    cells, wrap, lag, outputs = np.intp(table[CELLS]), table[RING] - 1, table[LAG], table[OUTPUTS]
    links, weights, floor = HEAD + ROW * cells + outputs, 1 + cells, numbers[0]
    input_steps, channels, graded = masks.shape[1], masks.shape[2], len(amounts) > 1
    may_stop, quiet = len(shown) == 0, 0
    for neuron in range(len(effects)):
        # A saturated or random neuron fires without any event.
        may_stop &= effects[neuron].force <= SILENT
    for step in range(start, stop):
        now = (clock + step) * cells
        arrivals = (block * input_steps + step) * channels
        last = 0
        for cell in range(cells):
            at = np.uintp(HEAD + ROW * cell)
            first, last = last, table[at + np.uintp(STOP)]
            channel, flags = table[at + np.uintp(CHANNEL)], table[at + np.uintp(FLAGS)]
            threshold = numbers[np.uintp(1 + cell)]
            fed = channel >= 0 and step < input_steps
            arrived = load_mask(masks, arrivals + channel) if fed else no_lane()
            if first == last and flags <= LEAKY and (not fed or (not graded and amounts[0] >= threshold)):
                store(ring, (now + cell) & wrap, arrived)
                continue
            charge, stirred = load(charges, cell), worth_adding(arrived)
            if stirred and fed and graded:
                charge = add_where(arrived, charge, load(amounts, arrivals + channel))
            elif stirred and fed:
                charge = add_where(arrived, charge, amounts[0])
            for synapse in range(first, last):
                spikes = load_mask(ring, (now + table[np.uintp(links + synapse)]) & wrap)
                if worth_adding(spikes):
                    charge, stirred = add_where(spikes, charge, numbers[np.uintp(weights + synapse)]), True
            if flags & NEEDS_EVENT:
                for synapse in range(first, last):
                    spikes = load_mask(ring, (now + table[np.uintp(links + synapse)]) & wrap)
                    arrived = either(arrived, spikes)
                fired = both(reaches(charge, threshold), arrived)
                charge = raised_to(charge, floor)
                if len(shown):
                    # Firing like RAVENS resets at the next step, which shows only in the reported charge.
                    reset = every_lane() if flags & LEAKY else no_lane() if lag else fired
                    store(shown, cell, zero_where(reset, charge))
                store(ring, (now + cell) & wrap, fired)
                if not flags & LEAKY:
                    store(charges, cell, zero_where(fired, charge))
            elif stirred:
                store(ring, (now + cell) & wrap, reaches(charge, threshold))
                if not flags & LEAKY:
                    store(charges, cell, raised_to(zero_from(charge, threshold), floor))
            else:
                store(ring, (now + cell) & wrap, no_lane())
            if flags & FAULTY:
                _disturb(ring, (now + cell) & wrap, effects, table[at + np.uintp(NEURON)], clock + step, block)

        counted = now - lag * cells
        for output in range(outputs):
            spikes = load_mask(ring, (counted + table[np.uintp(links - outputs + output)]) & wrap)
            if worth_adding(spikes):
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
            if quiet >= table[LONGEST]:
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
    cells, outputs = table[CELLS], table[OUTPUTS]
    spare = np.empty((cells + outputs + 1) * LANES, numbers.dtype)
    # A vector that straddles two cache lines is slow to store.
    memory = spare[(64 - np.intp(spare.ctypes.data) % 64) // spare.itemsize :]
    counts = memory[cells * LANES :]
    ring = np.empty(2 * table[RING], np.uint64)
    for first in range(0, len(out), LANES):
        spare[:] = 0
        ring[:] = 0
        block = first_block + first // LANES
        state = (memory, ring, counts, ring[:0], spare[:0])
        _advance(table, numbers, masks, amounts, effects, block, (0, steps, 0), state)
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
    """Carry on a whole plan over a `span` of steps. Each array in `state` has a row a block."""
    charges, ring, counts, raster, shown = state
    for block in range(blocks[0], blocks[1]):
        mine = (charges[block], ring[block], counts[block], raster[block], shown[block])
        _advance(table, numbers, masks, amounts, effects, block, span, mine)
