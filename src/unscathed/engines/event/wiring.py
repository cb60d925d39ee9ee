"""The plan that the kernel runs.

A network is first *wired* into a plan, which holds only the neurons that can fire and reach an output:

- `table`, int32: a head (see CELLS to OUTPUTS), a row for each neuron in the plan (see NEURON to FLAGS),
  each output's row, and for each synapse its source's offset in the ring;
- `numbers`, of the lane type: the floor, then the thresholds, then the weights.
"""

import numpy as np
from numba import njit

CELLS, LONGEST, RING, LAG, OUTPUTS, HEAD = range(6)
NEURON, STOP, CHANNEL, FLAGS, ROW = range(5)
LEAKY, NEEDS_EVENT, FAULTY = 1, 2, 4
HEALTHY, SILENT, SATURATED, RANDOM = range(4)
# What is wrong with a neuron at run time: how its output is forced, and the odds of losing each spike. Random
# numbers follow from a key and from a sample's number in the data, which for the first of a batch is `first_sample`.
EFFECT = np.dtype(
    [("force", "i8"), ("force_key", "u8"), ("drop", "f8"), ("drop_key", "u8"), ("first_sample", "i8")],
)


@njit(cache=True, nogil=True)
def reach(marked: np.ndarray, tails: np.ndarray, heads: np.ndarray, usable: np.ndarray) -> None:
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
        reach(kept, sources, targets, usable)
        for synapse in range(synapses):
            usable[synapse] = alive[synapse] and kept[sources[synapse]] and kept[targets[synapse]]
        kept[:] = False
        for neuron in outputs:
            kept[neuron] = True
        reach(kept, targets, sources, usable)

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

    links = HEAD + ROW * cells + len(outputs)
    table, numbers = np.empty(links + place[cells], np.int32), np.empty(1 + cells + place[cells], like.dtype)
    table[CELLS], table[LONGEST], table[RING] = cells, longest, ring
    table[LAG], table[OUTPUTS] = lag, len(outputs)
    numbers[0] = floor
    for neuron in range(neurons):
        if kept[neuron]:
            at = HEAD + ROW * row[neuron]
            faulty = len(effects) > 0 and (effects[neuron].force != HEALTHY or effects[neuron].drop > 0)
            # Charge is below a positive threshold until an event comes, unless it is carried over.
            needs_event = whole > 0 or thresholds[neuron] <= 0
            table[at + NEURON], table[at + STOP] = neuron, place[row[neuron] + 1]
            table[at + CHANNEL] = channels[neuron]
            table[at + FLAGS] = LEAKY * leaky[neuron] + NEEDS_EVENT * needs_event + FAULTY * faulty
            numbers[1 + row[neuron]] = thresholds[neuron]
    for channel, neuron in enumerate(outputs):
        table[HEAD + ROW * cells + channel] = row[neuron]
    for synapse in range(synapses):
        if usable[synapse]:
            cell = row[targets[synapse]]
            table[links + place[cell]] = row[sources[synapse]] - int(delays[synapse]) * cells
            numbers[1 + cells + place[cell]] = weights[synapse]
            place[cell] += 1
    return table, numbers
