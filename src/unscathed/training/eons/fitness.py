"""How good each network of a population is, sound and damaged."""

from dataclasses import dataclass, replace

import numpy as np
from numba import njit

from unscathed.engines.event import kernel, wiring
from unscathed.engines.event.circuit import lane_type
from unscathed.engines.event.inputs import Packed
from unscathed.engines.event.lanes import LANES
from unscathed.faults.damage import Damage
from unscathed.faults.sampling import fill_mask_by_id
from unscathed.support import threads
from unscathed.training.aware import Aware
from unscathed.training.eons.genomes import DELAY, SOURCE, TARGET, TOP, WEIGHT, Genomes, GenomeShape, as_network
from unscathed.training.spike_margin import mean_credit


@njit(cache=True, nogil=True)
def _in_use(shape: GenomeShape, genomes: Genomes, member: int) -> tuple:
    """A genome as `wiring.wire` takes it, without the many inputs that have no synapse."""
    size, synapses = genomes.sizes[member], genomes.synapses[member]
    number = np.full(genomes.thresholds.shape[1], -1, np.int32)
    channels = np.full(shape.outputs + 2 * size, -1, np.int32)
    thresholds, outputs = np.empty(len(channels)), np.empty(shape.outputs, np.int32)
    for output in range(shape.outputs):
        number[shape.inputs + output] = outputs[output] = output
        thresholds[output] = genomes.thresholds[member, shape.inputs + output]
    ends, values, used = np.empty((2, size), np.int32), np.empty((2, size)), shape.outputs
    for place in range(size):
        for end in range(2):
            neuron = synapses[place, end]
            if number[neuron] < 0:
                number[neuron], thresholds[used] = used, genomes.thresholds[member, neuron]
                channels[used] = neuron if neuron < shape.inputs else -1
                used += 1
            ends[end, place] = number[neuron]
        values[0, place], values[1, place] = synapses[place, WEIGHT], synapses[place, DELAY]
    leaky, floor = np.zeros(used, np.bool_), float(genomes.floors[member])
    layout = (ends[SOURCE], ends[TARGET], leaky, channels[:used], outputs, floor, np.intp(0))
    return layout, (values[0], values[1], np.empty(size, np.bool_), thresholds[:used])


@njit(cache=True, nogil=True)
def _score_dead_synapses(
    shape: GenomeShape, genomes: Genomes, bounds: tuple, data: tuple, fault: tuple, scores: np.ndarray
) -> None:
    """Fill `scores[member, copy]`. Copy 0 is sound, and each other copy has a key for its dead synapses."""
    masks, amounts, steps, y, credit = data
    keys, rate, exact = fault
    counts, effects = np.empty((len(y), shape.outputs), np.int32), np.empty(0, wiring.EFFECT)
    for member in range(bounds[0], bounds[1]):
        layout, values = _in_use(shape, genomes, member)
        alive, synapses = values[2], genomes.synapses[member]
        dead = np.zeros(len(alive), np.bool_)
        # A synapse is known by its ends, so kin lose the same synapses, and luck cancels when they are compared.
        ids = np.empty(len(dead), np.int64)
        for place in range(len(dead)):
            ids[place] = (np.int64(synapses[place, SOURCE]) << 32) + synapses[place, TARGET]
        for copy in range(1 + len(keys)):
            if copy:
                fill_mask_by_id(dead, ids, keys[copy - 1], rate, exact)
            for place in range(len(dead)):
                alive[place] = not dead[place]
            table, numbers = wiring.wire(layout, values, effects, np.intp(0), amounts)
            kernel.run_plan(table, numbers, masks, amounts, steps, effects, np.intp(0), counts)
            scores[member, copy] = mean_credit(counts, y, credit)


@dataclass(frozen=True, eq=False)
class Fitness:
    """Equation 2 of Schuman et al.: ω·a(net) + (1 − ω)/n · Σ a(net_i), less a penalty for size.

    `a` is the mean `credit` of the samples, and the n `copies` are damaged by `aware`.
    """

    shape: GenomeShape
    inputs: Packed
    y: np.ndarray
    steps: int
    credit: np.ndarray
    aware: Aware | None
    omega: float
    copies: int
    size_penalty: float

    def on_sample(self, rng: np.random.Generator, rows: int) -> "Fitness":
        """The same on about so many rows, in whole blocks of lanes."""
        wanted, blocks = -(-rows // LANES), len(self.inputs.masks)
        if blocks <= wanted:
            return self
        chosen = np.sort(rng.choice(blocks, wanted, replace=False))
        kept = (chosen[:, None] * LANES + np.arange(LANES)).ravel()
        y = self.y[kept[kept < len(self.y)]]
        return replace(self, inputs=replace(self.inputs, samples=len(y), masks=self.inputs.masks[chosen]), y=y)

    def __call__(self, genomes: Genomes, rng: np.random.Generator) -> np.ndarray:
        copies = self.copies if self.aware and self.omega < 1 else 0
        keys = rng.bit_generator.random_raw(copies)
        scores = np.empty((len(genomes.sizes), 1 + copies))
        if not self.aware or not copies:
            self._compiled(genomes, (keys, 0.0, True), scores)
        elif (death := self.aware.synapse_death) is not None:
            self._compiled(genomes, (keys, death, self.aware.fault.count == "exact"), scores)
        else:
            self._general(genomes, self.aware, keys, scores)
        fitness = scores[:, 0]
        if copies:
            fitness = self.omega * fitness + (1 - self.omega) * scores[:, 1:].mean(axis=1)
        hidden = np.count_nonzero(genomes.thresholds[:, -self.shape.hidden :], axis=1)
        return fitness - self.size_penalty * (hidden + genomes.sizes)

    def _compiled(self, genomes: Genomes, fault: tuple, scores: np.ndarray) -> None:
        # Between steps a charge is within ±TOP, and a step adds an input and each synapse at most once.
        lane = lane_type(max(TOP * (2 + int(genomes.sizes.max())), self.steps), whole=True)
        data = (self.inputs.masks, self.inputs.amounts_as(lane), self.steps, self.y, self.credit)
        threads.spread(
            lambda *bounds: _score_dead_synapses(self.shape, genomes, bounds, data, fault, scores),
            len(scores),
        )

    def _general(self, genomes: Genomes, aware: Aware, keys: np.ndarray, scores: np.ndarray) -> None:
        for member in range(len(scores)):
            network = as_network(self.shape, genomes, member, self.steps)
            damages = [Damage(), *aware.fault.from_keys(network.sites, aware.rate, keys)]
            chunks = network.evaluate(self.inputs, damages)
            scores[member] = [mean_credit(each, self.y, self.credit) for chunk in chunks for each in chunk.values]
