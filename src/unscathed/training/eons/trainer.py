"""The EONS trainer."""

from dataclasses import replace
from typing import Any

import numpy as np

from unscathed.engines.event.inputs import pack
from unscathed.engines.event.processor import Processor
from unscathed.models.encoders import SpikeEncoder
from unscathed.support import limits
from unscathed.support.errors import check_choice, check_count, check_number
from unscathed.training.eons.breeding import Rules, breed, start_afresh
from unscathed.training.eons.fitness import Fitness
from unscathed.training.eons.genomes import TOP, Frame, Genomes, as_network, blank
from unscathed.training.spike_margin import ACCURACY, MARGIN
from unscathed.training.trainer import Learned, Trainer, TrainingSet

_MOST_ROWS = 2**16
# The last choice is made on this many times the rows and the damaged copies, so that luck does not make it.
_FINAL_CARE = 8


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

    def __init__(
        self,
        *,
        generations: int = 250,
        population: int = 100,
        fitness: str = "margin",
        aware: str | None = None,
        omega: float = 0.1,
        copies: int = 10,
        warm_up: int | None = None,
        size_penalty: float = 0.0,
        spikes: int = 10,
        gap: int = 3,
        ranges: int = 3,
        complement: bool = True,
        steps: int = 40,
        hidden: int = 32,
        synapses: int = 200,
        max_delay: int = 10,
        crossover: float = 0.5,
        merge: float = 0.0,
        mutations: int = 5,
        tournament: float = 0.1,
        elites: float = 0.04,
        fresh: float = 0.05,
        batch: int = 256,
        random_state: Any = None,
    ) -> None:
        self.generations = generations
        self.population = population
        self.fitness = fitness
        self.aware = aware
        self.omega = omega
        self.copies = copies
        self.warm_up = warm_up
        self.size_penalty = size_penalty
        self.spikes = spikes
        self.gap = gap
        self.ranges = ranges
        self.complement = complement
        self.steps = steps
        self.hidden = hidden
        self.synapses = synapses
        self.max_delay = max_delay
        self.crossover = crossover
        self.merge = merge
        self.mutations = mutations
        self.tournament = tournament
        self.elites = elites
        self.fresh = fresh
        self.batch = batch
        self.random_state = random_state

    def check(self) -> None:
        super().check()
        check_choice("fitness", self.fitness, ("margin", "accuracy"))
        check_choice("value of complement", self.complement, (True, False))
        if self.warm_up is not None:
            check_count("warm_up", self.warm_up, 0)
        check_count("population", self.population, 2, 100_000)
        most = {"copies": 10_000, "spikes": 255, "ranges": 64, "hidden": 10_000, "synapses": 10_000}
        most |= {"gap": 1000, "steps": limits.STEPS, "max_delay": TOP, "mutations": 1000}
        for name, high in (most | {"generations": 10**9, "batch": 10**9}).items():
            check_count(name, getattr(self, name), 1, high)
        for name in ("omega", "size_penalty", "crossover", "merge", "tournament", "elites", "fresh"):
            check_number(name, getattr(self, name), 0, 1)
        check_number("crossover + merge", self.crossover + self.merge, 0, 1)
        check_number("elites + fresh", self.elites + self.fresh, 0, 1)

    def learn(self, training: TrainingSet) -> Learned:
        encoder = SpikeEncoder.fit(
            training.X, spikes=self.spikes, gap=self.gap, ranges=self.ranges, complement=self.complement
        )
        evolution = self.start(training, encoder)
        warm_up = self.generations * (self.fitness == "margin") if self.warm_up is None else self.warm_up
        warm_up *= training.aware is not None
        rounds = training.checkpointer.rounds("evolution", warm_up + self.generations, evolution.genomes._asdict())
        for number, rng in rounds:
            evolution.advance(rng, damage=number >= warm_up)
        best = evolution.best(training.checkpointer.rng("choice"))
        return Learned(encoder, as_network(evolution.fitness.frame, evolution.genomes, best, int(self.steps)))

    def start(self, training: TrainingSet, encoder: SpikeEncoder) -> "Evolution":
        """The first, random generation."""
        frame = Frame(*map(int, (encoder.width, training.classes, self.hidden, self.synapses, self.max_delay)))
        genes = self.population * (frame.inputs + frame.outputs + frame.hidden + 4 * frame.synapses)
        limits.check_limit("the population's size in bytes", 8 * genes, limits.ARRAY_BYTES)
        X, y = training.shuffled(_MOST_ROWS)
        fitness = Fitness(
            frame,
            pack(encoder(X), Processor(), encoder.width),
            y,
            int(self.steps),
            ACCURACY if self.fitness == "accuracy" else MARGIN,
            training.aware,
            self.omega,
            self.copies,
            self.size_penalty,
        )
        shares = (self.elites, self.fresh, self.tournament)
        elites, fresh, entrants = (int(np.ceil(share * self.population - 1e-9)) for share in shares)
        rules = Rules(elites, fresh, max(1, entrants), float(self.crossover), float(self.merge), int(self.mutations))
        genomes, rng = blank(frame, self.population), training.checkpointer.rng("start")
        for member in range(self.population):
            start_afresh(rng, frame, genomes, member)
        return Evolution(genomes, fitness, rules, self.batch)


class Evolution:
    """A population that changes in place, one generation at a time."""

    def __init__(self, genomes: Genomes, fitness: Fitness, rules: Rules, batch: int) -> None:
        self.genomes, self.fitness, self.rules, self.batch = genomes, fitness, rules, batch
        self._children = blank(fitness.frame, len(genomes.sizes))

    def advance(self, rng: np.random.Generator, damage: bool = True) -> None:
        fitness = self.fitness if damage else replace(self.fitness, aware=None)
        scores = fitness.on_sample(rng, self.batch)(self.genomes, rng)
        # Elites stand first and lose ties to their children, so that evolution drifts across plateaus.
        ranking = np.argsort(scores, kind="stable")[::-1].copy()
        breed(rng, self.fitness.frame, self.rules, self.genomes, ranking, self._children)
        for parents, children in zip(self.genomes, self._children, strict=True):
            parents[...] = children

    def best(self, rng: np.random.Generator) -> int:
        careful = replace(self.fitness, copies=_FINAL_CARE * self.fitness.copies)
        return int(careful.on_sample(rng, _FINAL_CARE * self.batch)(self.genomes, rng).argmax())
