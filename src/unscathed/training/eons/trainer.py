"""The EONS trainer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unscathed.engines.event.inputs import pack
from unscathed.engines.event.processor import Processor
from unscathed.models.encoders import SpikeEncoder
from unscathed.support import limits
from unscathed.support.errors import check_number
from unscathed.training.eons.breeding import Rules, breed, start_afresh
from unscathed.training.eons.fitness import Fitness
from unscathed.training.eons.genomes import TOP, Genomes, GenomeShape, as_network, blank
from unscathed.training.settings import choice, count, number
from unscathed.training.spike_margin import ACCURACY, MARGIN
from unscathed.training.trainer import Learned, Trainer, TrainingSet

_MOST_ROWS = 2**16
# The last choice is made on this many times the rows and the damaged copies, so that luck does not make it.
_FINAL_CARE = 8


@dataclass(kw_only=True, eq=False, repr=False)
class EONS(Trainer):
    """Evolves the structure and the parameters of a RISP-127 network.

    Parameters
    ----------
    generations, population
        How long evolution runs, and how many networks it keeps.
    fitness
        "accuracy", as in Schuman et al., or "margin", which also rewards a lead of a few spikes.
    aware
        A fault to train against, as "fault:rate". The fitness becomes ω·a(net) + (1 − ω)/n · Σ a(net_i).
    omega, copies
        That equation's ω, and its number n of damaged copies. They count only with `aware`.
    warm_up
        With `aware`: generations without damage that come first, since damage hides small gains while
        networks are poor. By default as many as `generations`, or none with the paper's fitness, "accuracy".
    size_penalty
        What each synapse and each hidden neuron takes off the fitness.
    spikes, gap, ranges, complement
        The encoder: the most spikes an input, the steps between them, the overlapping ramps a feature, and
        whether each ramp has a falling twin.
    steps
        How long the network runs each sample.
    hidden, synapses, max_delay
        The most hidden neurons, the most synapses and the longest delay.
    crossover, merge
        The odds that a child is made from parts of two parents, or is their union.
    mutations
        The most mutations a child.
    tournament, elites, fresh
        Shares of the population: those that compete to be a parent, those that pass on unchanged, and those
        that are replaced by random networks.
    batch
        With more rows than this, each generation is scored on a sample of them.
    """

    method = "eons"

    generations: int = count(250, high=10**9)
    population: int = count(100, 2, 100_000)
    fitness: str = choice("margin", "accuracy")
    aware: str | None = None
    omega: float = number(0.1)
    copies: int = count(10, high=10_000)
    warm_up: int | None = count(None, 0)
    size_penalty: float = number(0.0)
    spikes: int = count(10, high=255)
    gap: int = count(3, high=1000)
    ranges: int = count(3, high=64)
    complement: bool = choice(True, False)
    steps: int = count(40, high=limits.STEPS)
    hidden: int = count(32, high=10_000)
    synapses: int = count(200, high=10_000)
    max_delay: int = count(10, high=TOP)
    crossover: float = number(0.5)
    merge: float = number(0.0)
    mutations: int = count(5, high=1000)
    tournament: float = number(0.1)
    elites: float = number(0.04)
    fresh: float = number(0.05)
    batch: int = count(256, high=10**9)
    random_state: Any = None

    def check(self) -> None:
        super().check()
        check_number("crossover + merge", self.crossover + self.merge, 0, 1)
        check_number("elites + fresh", self.elites + self.fresh, 0, 1)

    def learn(self, data: TrainingSet) -> Learned:
        encoder = SpikeEncoder.fit(
            data.X, spikes=self.spikes, gap=self.gap, ranges=self.ranges, complement=self.complement
        )
        evolution = self.start(data, encoder)
        warm_up = self.generations * (self.fitness == "margin") if self.warm_up is None else self.warm_up
        warm_up *= data.aware is not None
        rounds = data.checkpointer.rounds("evolution", warm_up + self.generations, evolution.genomes._asdict())
        for generation, rng in rounds:
            evolution.advance(rng, damage=generation >= warm_up)
        best = evolution.best(data.checkpointer.rng("choice"))
        return Learned(as_network(evolution.fitness.shape, evolution.genomes, best, int(self.steps)), encoder)

    def start(self, data: TrainingSet, encoder: SpikeEncoder) -> "Evolution":
        """The first, random generation."""
        shape = GenomeShape(*map(int, (encoder.width, data.classes, self.hidden, self.synapses, self.max_delay)))
        genes = self.population * (shape.inputs + shape.outputs + shape.hidden + 4 * shape.synapses)
        limits.check_limit("the population's size in bytes", 8 * genes, limits.ARRAY_BYTES)
        X, y = data.shuffled(_MOST_ROWS)
        fitness = Fitness(
            shape,
            pack(encoder(X), Processor(), encoder.width),
            y,
            int(self.steps),
            ACCURACY if self.fitness == "accuracy" else MARGIN,
            data.aware,
            self.omega,
            self.copies,
            self.size_penalty,
        )
        shares = (self.elites, self.fresh, self.tournament)
        elites, fresh, entrants = (int(np.ceil(share * self.population - 1e-9)) for share in shares)
        rules = Rules(elites, fresh, max(1, entrants), float(self.crossover), float(self.merge), int(self.mutations))
        genomes, rng = blank(shape, self.population), data.checkpointer.rng("start")
        for member in range(self.population):
            start_afresh(rng, shape, genomes, member)
        return Evolution(genomes, fitness, rules, self.batch)


class Evolution:
    """A population that changes in place, one generation at a time."""

    def __init__(self, genomes: Genomes, fitness: Fitness, rules: Rules, batch: int) -> None:
        self.genomes, self.fitness, self.rules, self.batch = genomes, fitness, rules, batch
        self._children = blank(fitness.shape, len(genomes.sizes))

    def advance(self, rng: np.random.Generator, damage: bool = True) -> None:
        fitness = self.fitness if damage else replace(self.fitness, aware=None)
        scores = fitness.on_sample(rng, self.batch)(self.genomes, rng)
        # Elites stand first and lose ties to their children, so that evolution drifts across plateaus.
        ranking = np.argsort(scores, kind="stable")[::-1].copy()
        breed(rng, self.fitness.shape, self.rules, self.genomes, ranking, self._children)
        for parents, children in zip(self.genomes, self._children, strict=True):
            parents[...] = children

    def best(self, rng: np.random.Generator) -> int:
        careful = replace(self.fitness, copies=_FINAL_CARE * self.fitness.copies)
        return int(careful.on_sample(rng, _FINAL_CARE * self.batch)(self.genomes, rng).argmax())
