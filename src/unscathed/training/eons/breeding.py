"""Selection, crossover, merging and the seven mutations.

Every genome keeps at least one hidden neuron and one synapse, so that faults of either always fit it.
Each function changes the row `child` of its genomes in place.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.random import Generator

from unscathed.training.eons.genomes import DELAY, SOURCE, TARGET, TOP, WEIGHT, Genomes, GenomeShape, count_hidden

ADD_NEURON, DELETE_NEURON, ADD_SYNAPSE, DELETE_SYNAPSE, CHANGE_NEURON, CHANGE_SYNAPSE, CHANGE_NETWORK = range(7)
_ODDS = np.cumsum(np.array([0.03, 0.03, 0.32, 0.18, 0.1, 0.32, 0.02]))
_BEST_WINS = 0.9
_MUTATED = 0.9


class Rules(NamedTuple):
    """How a generation is bred. `crossover` and `merge` are odds, and the rest are counts."""

    elites: int
    fresh: int
    tournament: int
    crossover: float
    merge: float
    mutations: int


@njit(cache=True, nogil=True)
def _between(rng: Generator, low: int, high: int) -> int:
    return low + int(rng.random() * (high - low + 1))


@njit(cache=True, nogil=True)
def _varied(rng: Generator, value: int, low: int, high: int) -> int:
    """Mostly a value near the old one, sometimes any."""
    if rng.random() < 0.3:
        return _between(rng, low, high)
    reach = max(1, (high - low) // 8)
    return min(max(value + _between(rng, -reach, reach), low), high)


@njit(cache=True, nogil=True)
def _any_neuron(rng: Generator, thresholds: np.ndarray, first: int) -> int:
    """One of the neurons that are there, from number `first` on."""
    while True:
        neuron = _between(rng, first, len(thresholds) - 1)
        if thresholds[neuron]:
            return neuron


@njit(cache=True, nogil=True)
def _link(genomes: Genomes, child: int, source: int, target: int, weight: int, delay: int) -> None:
    """Add a synapse, unless the genome is full or has one between these neurons."""
    synapses, size = genomes.synapses[child], genomes.sizes[child]
    for place in range(size):
        if synapses[place, SOURCE] == source and synapses[place, TARGET] == target:
            return
    if size < len(synapses):
        synapses[size, SOURCE], synapses[size, TARGET] = source, target
        synapses[size, WEIGHT], synapses[size, DELAY] = weight, delay
        genomes.sizes[child] += 1


@njit(cache=True, nogil=True)
def _unlink(genomes: Genomes, child: int, place: int) -> None:
    genomes.sizes[child] -= 1
    for column in range(4):
        genomes.synapses[child, place, column] = genomes.synapses[child, genomes.sizes[child], column]


@njit(cache=True, nogil=True)
def _link_at_random(rng: Generator, shape: GenomeShape, genomes: Genomes, child: int, source: int, target: int) -> None:
    """Add a synapse, drawing each end that is given as -1."""
    thresholds = genomes.thresholds[child]
    if source < 0:
        source = _any_neuron(rng, thresholds, np.intp(0))
    if target < 0:
        # Inputs far outnumber the other neurons, so a uniform target would seldom reach an output.
        side = rng.random()
        if side < 0.6:
            target = shape.inputs + _between(rng, np.intp(0), shape.outputs - 1)
        else:
            target = _any_neuron(rng, thresholds, shape.inputs if side < 0.95 else 0)
    weight, delay = _between(rng, np.intp(-TOP), np.intp(TOP)), _between(rng, np.intp(1), shape.max_delay)
    _link(genomes, child, source, target, weight, delay)


@njit(cache=True, nogil=True)
def mutate(rng: Generator, shape: GenomeShape, genomes: Genomes, child: int, kind: int) -> None:
    """Apply one of the seven mutations. One that would pass a limit does nothing."""
    thresholds, synapses, size = genomes.thresholds[child], genomes.synapses[child], genomes.sizes[child]
    # Numba compiles a function anew for each literal that it is given.
    drawn, zero, one, top = np.intp(-1), np.intp(0), np.intp(1), np.intp(TOP)
    first_hidden = shape.inputs + shape.outputs
    if kind == ADD_NEURON and count_hidden(shape, thresholds) < shape.hidden:
        neuron = _between(rng, first_hidden, len(thresholds) - 1)
        while thresholds[neuron]:
            neuron = _between(rng, first_hidden, len(thresholds) - 1)
        thresholds[neuron] = _between(rng, one, top)
        _link_at_random(rng, shape, genomes, child, drawn, neuron)
        _link_at_random(rng, shape, genomes, child, neuron, drawn)
    elif kind == DELETE_NEURON and count_hidden(shape, thresholds) > 1:
        neuron = _any_neuron(rng, thresholds, first_hidden)
        thresholds[neuron] = 0
        for place in range(size - 1, -1, -1):
            if synapses[place, SOURCE] == neuron or synapses[place, TARGET] == neuron:
                _unlink(genomes, child, place)
    elif kind == ADD_SYNAPSE:
        _link_at_random(rng, shape, genomes, child, drawn, drawn)
    elif kind == DELETE_SYNAPSE and size > 1:
        _unlink(genomes, child, _between(rng, zero, size - 1))
    elif kind == CHANGE_NEURON:
        neuron = _any_neuron(rng, thresholds, shape.inputs if rng.random() < 0.9 else 0)
        thresholds[neuron] = _varied(rng, np.intp(thresholds[neuron]), one, top)
    elif kind == CHANGE_SYNAPSE and size > 0:
        column, low, high = (WEIGHT, -top, top) if rng.random() < 0.75 else (DELAY, one, shape.max_delay)
        place = _between(rng, zero, size - 1)
        synapses[place, column] = _varied(rng, np.intp(synapses[place, column]), low, high)
    elif kind == CHANGE_NETWORK:
        genomes.floors[child] = _varied(rng, np.intp(genomes.floors[child]), -top, zero)
    if genomes.sizes[child] == 0:
        _link_at_random(rng, shape, genomes, child, drawn, drawn)


@njit(cache=True, nogil=True)
def start_afresh(rng: Generator, shape: GenomeShape, genomes: Genomes, child: int) -> None:
    """A random network: the inputs and outputs, 3 to 10 hidden neurons and 6 to 20 synapses."""
    thresholds, first_hidden = genomes.thresholds[child], shape.inputs + shape.outputs
    drawn, one, top = np.intp(-1), np.intp(1), np.intp(TOP)
    present = first_hidden + min(shape.hidden, _between(rng, np.intp(3), np.intp(10)))
    for neuron in range(len(thresholds)):
        thresholds[neuron] = _between(rng, one, top) if neuron < present else 0
    genomes.sizes[child], genomes.floors[child] = 0, -TOP
    for _ in range(_between(rng, np.intp(6), np.intp(20))):
        _link_at_random(rng, shape, genomes, child, drawn, drawn)


@njit(cache=True, nogil=True)
def _copy(parents: Genomes, parent: int, children: Genomes, child: int) -> None:
    for neuron in range(parents.thresholds.shape[1]):
        children.thresholds[child, neuron] = parents.thresholds[parent, neuron]
    for place in range(parents.sizes[parent]):
        for column in range(4):
            children.synapses[child, place, column] = parents.synapses[parent, place, column]
    children.sizes[child], children.floors[child] = parents.sizes[parent], parents.floors[parent]


@njit(cache=True, nogil=True)
def _inherit(parents: Genomes, parent: int, children: Genomes, child: int, chosen: np.ndarray, end: int) -> None:
    """Add the parent's synapses whose `end` is a chosen neuron, and the neurons that they need."""
    thresholds = children.thresholds[child]
    for place in range(parents.sizes[parent]):
        synapse = parents.synapses[parent, place]
        if chosen[synapse[end]]:
            source, target = np.intp(synapse[SOURCE]), np.intp(synapse[TARGET])
            for neuron in (source, target):
                thresholds[neuron] = thresholds[neuron] or parents.thresholds[parent, neuron]
            _link(children, child, source, target, np.intp(synapse[WEIGHT]), np.intp(synapse[DELAY]))


@njit(cache=True, nogil=True)
def cross(rng: Generator, shape: GenomeShape, parents: Genomes, pair: tuple, children: Genomes, child: int) -> None:
    """Deal the neurons out to two parents. Each brings its synapses: all incoming, or all outgoing."""
    mother, father = pair
    hers = np.empty(parents.thresholds.shape[1], np.bool_)
    his = np.empty_like(hers)
    for neuron in range(len(hers)):
        hers[neuron] = rng.random() < 0.5
        his[neuron] = not hers[neuron]
        children.thresholds[child, neuron] = parents.thresholds[mother if hers[neuron] else father, neuron]
    children.sizes[child], children.floors[child] = 0, parents.floors[mother]
    end = SOURCE if rng.random() < 0.5 else TARGET
    _inherit(parents, mother, children, child, hers, end)
    _inherit(parents, father, children, child, his, end)
    if children.sizes[child] == 0 or count_hidden(shape, children.thresholds[child]) == 0:
        _copy(parents, mother, children, child)


@njit(cache=True, nogil=True)
def merge(parents: Genomes, pair: tuple, children: Genomes, child: int) -> None:
    """The union of two parents. Where both have a neuron or a synapse, the first one's holds."""
    mother, father = pair
    _copy(parents, mother, children, child)
    thresholds, every = children.thresholds[child], np.empty(parents.thresholds.shape[1], np.bool_)
    for neuron in range(len(thresholds)):
        thresholds[neuron], every[neuron] = thresholds[neuron] or parents.thresholds[father, neuron], True
    _inherit(parents, father, children, child, every, np.intp(SOURCE))


@njit(cache=True, nogil=True)
def tournament(rng: Generator, population: int, entrants: int) -> int:
    """The winner's rank. The best entrant wins with odds of 0.9, else the next best does, and so on."""
    wins = 0
    while wins < entrants - 1 and rng.random() >= _BEST_WINS:
        wins += 1
    # Going down the ranks, each is an entrant with the odds of drawing without replacement.
    for rank in range(population):
        if rng.random() * (population - rank) < entrants:
            if wins == 0:
                return rank
            wins, entrants = wins - 1, entrants - 1
    return population - 1


@njit(cache=True, nogil=True)
def breed(
    rng: Generator, shape: GenomeShape, rules: Rules, parents: Genomes, ranking: np.ndarray, children: Genomes
) -> None:
    """Fill `children` from `parents`, whose `ranking` lists the best first."""
    population = len(ranking)
    for child in range(population):
        if child < rules.elites:
            _copy(parents, ranking[child], children, child)
            continue
        if child >= population - rules.fresh:
            start_afresh(rng, shape, children, child)
            continue
        mother, way = ranking[tournament(rng, population, rules.tournament)], rng.random()
        pair = (mother, ranking[tournament(rng, population, rules.tournament)])
        if way < rules.crossover:
            cross(rng, shape, parents, pair, children, child)
        elif way < rules.crossover + rules.merge:
            merge(parents, pair, children, child)
        else:
            _copy(parents, mother, children, child)
        if rng.random() < _MUTATED:
            for _ in range(_between(rng, np.intp(1), rules.mutations)):
                draw, kind = rng.random(), 0
                while kind < CHANGE_NETWORK and draw >= _ODDS[kind]:
                    kind += 1
                mutate(rng, shape, children, child, np.intp(kind))
