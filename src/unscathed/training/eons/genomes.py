"""A population of networks as arrays of fixed capacity, which compiled code can breed and score."""

from typing import NamedTuple

import numpy as np
from numba import njit

from unscathed.engines.event.network import EventNetwork
from unscathed.engines.event.processor import Processor

# RISP-127's range for weights, thresholds and the floor.
TOP = 127
SOURCE, TARGET, WEIGHT, DELAY = range(4)


class GenomeShape(NamedTuple):
    """The sizes that all genomes share. `hidden` and `synapses` are the most that there is room for.

    Neurons are numbered inputs first, then outputs, then hidden ones.
    """

    inputs: int
    outputs: int
    hidden: int
    synapses: int
    max_delay: int


class Genomes(NamedTuple):
    """A row a network.

    Attributes
    ----------
    thresholds
        Shape (networks, neurons). A hidden neuron that is not there has 0.
    synapses, sizes
        Shape (networks, capacity, 4): source, target, weight and delay; and how many of them are in use.
    floors
        The network's own parameter, `min_potential`.
    """

    thresholds: np.ndarray
    synapses: np.ndarray
    sizes: np.ndarray
    floors: np.ndarray


def blank(shape: GenomeShape, networks: int) -> Genomes:
    neurons = shape.inputs + shape.outputs + shape.hidden
    shapes = ((networks, neurons), (networks, shape.synapses, 4), (networks,), (networks,))
    return Genomes(*(np.zeros(each, np.int32) for each in shapes))


@njit(cache=True, nogil=True)
def count_hidden(shape: GenomeShape, thresholds: np.ndarray) -> int:
    count = 0
    for neuron in range(shape.inputs + shape.outputs, len(thresholds)):
        count += thresholds[neuron] > 0
    return count


def as_network(shape: GenomeShape, genomes: Genomes, member: int, steps: int) -> EventNetwork:
    present = genomes.thresholds[member] > 0
    number = np.cumsum(present) - 1
    sources, targets, weights, delays = genomes.synapses[member, : genomes.sizes[member]].T
    return EventNetwork(
        thresholds=genomes.thresholds[member, present],
        leaky=np.zeros(number[-1] + 1),
        sources=number[sources],
        targets=number[targets],
        weights=weights,
        delays=delays,
        inputs=np.arange(shape.inputs),
        outputs=shape.inputs + np.arange(shape.outputs),
        processor=Processor(min_potential=int(genomes.floors[member])),
        steps=steps,
    )
