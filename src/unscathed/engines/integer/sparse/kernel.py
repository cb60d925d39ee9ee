"""Single faults as sparse integer differences from the undamaged run.

A fault moves one neuron's accumulator, which matters only if the neuron changes level. So each level that
a neuron can reach on a sample is followed through the network once, however many faults lead to it.
Each kernel adds to `changed` and `gained`, which have shape (sites, variants).
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

# Layers are padded to a multiple of this, so that their flags fill whole 64-bit masks.
PADDING = 64
_UNKNOWN = -1
# With no more faults than this on a neuron, trying each beats trying every level.
_FEW_FAULTS = 32
# Multiplying eight bytes of 0 or 1 by this gathers them in the top byte.
_GATHER = np.uint64(0x0102040810204080)

# The kernels allocate nothing. Counting references to their slices would take a third of their time.
kernel = njit(cache=True, nogil=True, _nrt=False)


class PackedLayers(NamedTuple):
    """The network. Neurons are numbered through all layers, padding included, from `starts[layer]`.

    A neuron's weights into the next layer lie together in `columns`, from `column_starts[that layer]` on.
    """

    starts: np.ndarray
    columns: np.ndarray
    column_starts: np.ndarray
    thresholds: np.ndarray
    owner: np.ndarray
    largest_weight: int


class UndamagedLevels(NamedTuple):
    """The undamaged run of a batch, each array [sample, neuron] or [sample].

    A hidden neuron keeps its level while its accumulator moves by `down` to `up`, both included.
    `margins` is by how much the highest output leads the second.
    """

    accumulators: np.ndarray
    levels: np.ndarray
    down: np.ndarray
    up: np.ndarray
    outputs: np.ndarray
    margins: np.ndarray


class Faults(NamedTuple):
    """Sites `bounds[k]` to `bounds[k + 1]` belong to neuron `neurons[k]` of `layer`.

    Each adds `amounts[site, variant]` times input `sources[site]` to the accumulator or, if they are
    `forced`, makes that amount the neuron's output.
    """

    layer: int
    forced: bool
    neurons: np.ndarray
    bounds: np.ndarray
    sources: np.ndarray
    amounts: np.ndarray


class Scratch(NamedTuple):
    """One thread's room to work in. `words` is `flags` seen as 64-bit numbers."""

    moves: np.ndarray
    flags: np.ndarray
    words: np.ndarray
    movers: np.ndarray
    changes: np.ndarray
    answers: np.ndarray


@njit(inline="always")
def level_of(accumulator: int, thresholds: np.ndarray) -> int:
    """A binary search without branches. The table has 2**bits − 1 entries."""
    level, half = np.uint64(0), np.uint64(len(thresholds) + 1) >> np.uint64(1)
    while half:
        level += half * np.uint64(accumulator >= thresholds[level + half - np.uint64(1)])
        half >>= np.uint64(1)
    return np.int64(level)  # type: ignore[return-value]


@njit(inline="always")
def _add_columns(moves: np.ndarray, columns: np.ndarray, scratch: Scratch, count: int) -> None:
    """What the `count` neurons that changed add to each accumulator of the next layer."""
    width, movers, changes, narrow = len(moves), scratch.movers, scratch.changes, moves.dtype.type
    first, change = columns[movers[0] * width :], changes[0]
    for target in range(width):
        moves[target] = narrow(change * first[target])
    done = 1
    while done + 4 <= count:
        a, b = columns[movers[done] * width :], columns[movers[done + 1] * width :]
        c, d = columns[movers[done + 2] * width :], columns[movers[done + 3] * width :]
        by_a, by_b, by_c, by_d = changes[done], changes[done + 1], changes[done + 2], changes[done + 3]
        for target in range(width):
            moves[target] += by_a * a[target] + by_b * b[target] + by_c * c[target] + by_d * d[target]
        done += 4
    for place in range(done, count):
        column, change = columns[movers[place] * width :], changes[place]
        for target in range(width):
            moves[target] += change * column[target]


@njit(inline="always")
def _find_movers(moves: np.ndarray, down: np.ndarray, up: np.ndarray, scratch: Scratch) -> int:
    """List the neurons that leave their level. Returns how many they are."""
    flags, words, movers = scratch.flags, scratch.words, scratch.movers
    for neuron in range(len(moves)):
        flags[neuron] = (moves[neuron] < down[neuron]) | (moves[neuron] > up[neuron])
    count = np.uint64(0)
    for block in range(len(moves) // PADDING):
        mask = np.uint64(0)
        for word in range(8):
            mask |= (words[8 * block + word] * _GATHER) >> np.uint64(56) << np.uint64(8 * word)
        while mask:
            movers[count] = PADDING * block + np.int64(trailing_zeros(mask))
            count += np.uint64(1)
            mask &= mask - np.uint64(1)
    return np.int64(count)  # type: ignore[return-value]


@kernel
def _follow(
    packed: PackedLayers,
    run: UndamagedLevels,
    scratch: Scratch,
    sample: int,
    layer: int,
    neuron: int,
    change: int,
    clean: int,
) -> int:
    """The class that the sample gets when one hidden neuron's level changes."""
    starts, movers, changes = packed.starts, scratch.movers, scratch.changes
    last = len(starts) - 2
    movers[0], changes[0] = neuron, change
    count, total = 1, abs(change)
    for depth in range(layer + 1, last + 1):
        if depth == last and 2 * packed.largest_weight * total < run.margins[sample]:
            return clean
        start = starts[depth]
        moves = scratch.moves[: starts[depth + 1] - start]
        _add_columns(moves, packed.columns[packed.column_starts[depth] :], scratch, count)
        if depth == last:
            break
        count, total = _find_movers(moves, run.down[sample, start:], run.up[sample, start:], scratch), 0
        if count == 0:
            return clean
        accumulators, levels = run.accumulators[sample, start:], run.levels[sample, start:]
        thresholds = packed.thresholds[depth]
        for place in range(count):
            mover = np.uint64(movers[place])
            changes[place] = level_of(accumulators[mover] + moves[mover], thresholds) - levels[mover]
            total += abs(changes[place])
    outputs, winner = run.outputs[sample], 0
    best = outputs[0] + scratch.moves[0]
    for output in range(1, len(outputs)):
        if outputs[output] + scratch.moves[output] > best:
            winner, best = output, outputs[output] + scratch.moves[output]
    return packed.owner[winner]


@kernel
def scan_hidden(
    packed: PackedLayers,
    run: UndamagedLevels,
    faults: Faults,
    scratch: Scratch,
    inputs: np.ndarray,
    clean: np.ndarray,
    truth: np.ndarray,
    changed: np.ndarray,
    gained: np.ndarray,
) -> None:
    """Add the effects of faults in a hidden layer, whose `inputs` are [sample, source]."""
    layer, amounts, answers = faults.layer, faults.amounts, scratch.answers
    thresholds, variants = packed.thresholds[layer], amounts.shape[1]
    least, most = 0, 0
    for site in range(faults.bounds[0], faults.bounds[-1]):
        for variant in range(variants):
            least, most = min(least, amounts[site, variant]), max(most, amounts[site, variant])
    for sample in range(len(inputs)):
        signals, was = inputs[sample], clean[sample]
        lowest, highest = 0, 0
        for signal in signals:
            lowest, highest = min(lowest, signal), max(highest, signal)
        fall, rise = min(least * highest, most * lowest), max(most * highest, least * lowest)
        for place, neuron in enumerate(faults.neurons):
            first, stop, at = faults.bounds[place], faults.bounds[place + 1], packed.starts[layer] + neuron
            accumulator, level = run.accumulators[sample, at], np.int64(run.levels[sample, at])
            answers[:] = _UNKNOWN
            answers[level] = was
            if not faults.forced and (stop - first) * variants > _FEW_FAULTS:
                matters = False
                for new in range(
                    level_of(accumulator + fall, thresholds), level_of(accumulator + rise, thresholds) + 1
                ):
                    if new != level:
                        answers[new] = _follow(packed, run, scratch, sample, layer, neuron, new - level, was)
                        matters |= answers[new] != was
                if not matters:
                    continue
            for site in range(first, stop):
                for variant in range(variants):
                    new = amounts[site, variant]
                    if not faults.forced:
                        new = level_of(accumulator + new * signals[faults.sources[site]], thresholds)
                    if answers[new] == _UNKNOWN:
                        answers[new] = _follow(packed, run, scratch, sample, layer, neuron, new - level, was)
                    changed[site, variant] += answers[new] != was
                    gained[site, variant] += (answers[new] == truth[sample]) - (was == truth[sample])


@kernel
def scan_output(
    packed: PackedLayers,
    run: UndamagedLevels,
    faults: Faults,
    scratch: Scratch,
    inputs: np.ndarray,
    clean: np.ndarray,
    truth: np.ndarray,
    changed: np.ndarray,
    gained: np.ndarray,
) -> None:
    """The same for the last layer. It has no levels: an output either beats the best of the others or not."""
    for sample in range(len(inputs)):
        outputs, signals, was = run.outputs[sample], inputs[sample], clean[sample]
        for place, neuron in enumerate(faults.neurons):
            rival = -1
            for other in range(len(outputs)):
                if other != neuron and (rival < 0 or outputs[other] > outputs[rival]):
                    rival = other
            if rival < 0 or packed.owner[rival] == packed.owner[neuron]:
                continue
            needed = outputs[rival] + (rival < neuron)
            wins = outputs[neuron] >= needed
            gain = (packed.owner[rival if wins else neuron] == truth[sample]) - (was == truth[sample])
            for site in range(faults.bounds[place], faults.bounds[place + 1]):
                for variant in range(faults.amounts.shape[1]):
                    new = faults.amounts[site, variant]
                    if not faults.forced:
                        new = outputs[neuron] + new * signals[faults.sources[site]]
                    if (new >= needed) != wins:
                        changed[site, variant] += 1
                        gained[site, variant] += gain
