"""A small network, built within a budget of synapses to survive their loss."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from unscathed.engines.event.network import EventNetwork
from unscathed.engines.event.processor import Processor
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Kind
from unscathed.faults.synapse_faults import SynapseDead
from unscathed.models.encoders import SpikeEncoder
from unscathed.training.aware import DEFAULT_RATE, Aware
from unscathed.training.blur import BLUR, blurred
from unscathed.training.compact.ramp_votes import CLASS, choose_votes
from unscathed.training.settings import count, number
from unscathed.training.trainer import Learned, Trainer, TrainingSet

_RISP = Processor()
_ROWS = 2000
_MOST_RAMPS = 8192
# Ramps span one, two, four or all of the eighths into which quantiles cut a feature.
_SPANS = np.array([(first, first + width) for width in (1, 2, 4, 8) for first in range(9 - width)])
_DEATHS_TRIED = (0.0, DEFAULT_RATE, 0.5)
_COPIES = 40


def _candidate_ramps(X: np.ndarray, spikes: int, rng: np.random.Generator) -> SpikeEncoder:
    knots = np.quantile(X, np.linspace(0, 1, 9), axis=0).T
    every = SpikeEncoder.from_ramps(knots[:, _SPANS[:, 0]], knots[:, _SPANS[:, 1]], True, spikes, 1)
    distinct = np.unique([every.feature, every.start, every.stop], axis=1, return_index=True)[1]
    sloped = distinct[every.start[distinct] != every.stop[distinct]]
    return every.subset(np.sort(rng.permutation(sloped if len(sloped) else distinct)[:_MOST_RAMPS]), 1)


def build(ramps: SpikeEncoder, votes: np.ndarray, classes: int, spacing: int = 1) -> Learned:
    """A network whose outputs count their votes' spikes exactly.

    Any event fires an output. Each vote has a delay of its own, so votes never coincide and their spikes add.
    Twins share a delay, so together they fire it once, and any one of them is enough.
    """
    most = int(np.bincount(votes[:, CLASS]).max())
    spacing = min(spacing, _RISP.max_delay // most)
    inputs: dict[tuple[int, int], int] = {}
    uses: Counter[tuple[int, int]] = Counter()
    turns, synapses = np.zeros(classes, np.int64), []
    for ramp, label, twins in sorted(votes.tolist()):
        turns[label] += spacing
        for _ in range(twins):
            # Two neurons have one synapse at most, so each twin needs another input with the same ramp.
            uses[ramp, label] += 1
            synapses.append((inputs.setdefault((ramp, uses[ramp, label]), len(inputs)), label, turns[label]))
    sources, labels, delays = np.array(synapses).T
    gap, outputs = spacing * most, len(inputs) + np.arange(classes)
    network = EventNetwork(
        thresholds=np.ones(len(inputs) + classes),
        leaky=np.zeros(len(inputs) + classes),
        sources=sources,
        targets=outputs[labels],
        weights=np.full(len(sources), _RISP.max_weight),
        delays=delays,
        inputs=np.arange(len(inputs)),
        outputs=outputs,
        processor=_RISP,
        steps=ramps.spikes * gap + 2,
    )
    return Learned(network, ramps.subset(np.array([ramp for ramp, _ in inputs]), gap))


@dataclass(kw_only=True, eq=False, repr=False)
class Compact(Trainer):
    """A RISP-127 network whose few synapses run straight from chosen ramps of the features to the outputs.

    It has no hidden neurons and no negative weights. The encoder does much of the work, so weigh its input
    neurons and spikes together with the synapses.

    Parameters
    ----------
    synapses
        The budget.
    aware
        The fault to train against, as "fault:rate". Without it, that is "synapse-dead:0.3".
    spikes
        The most spikes an input.
    sharpness
        The log odds that a full ramp adds to its class. Higher values favour twin synapses over more ramps.
    blur
        The noise added to training rows, in units of a feature's deviation within classes × rows^(−1/5).
    swaps
        How often, for each synapse of the budget, a choice is taken back and made again.
    """

    method = "compact"

    synapses: int = count(50, high=10_000)
    aware: str | None = None
    spikes: int = count(10, high=255)
    sharpness: float = number(1.0, 0.001, 20)
    blur: float = number(BLUR, high=100)
    swaps: float = number(1.5, high=1000)
    random_state: Any = None

    def learn(self, data: TrainingSet) -> Learned:
        rows, y = data.shuffled(_ROWS)
        X, rng = np.asarray(rows, np.float64), data.checkpointer.rng("ramps")
        ramps = _candidate_ramps(X, int(self.spikes), rng)
        samples, labels = blurred(X, y, _ROWS, rng, self.blur)
        counts = np.concatenate([ramps(part).counts for part in np.array_split(samples, 16)])
        counts = np.ascontiguousarray(counts.T, np.float32)
        aware = data.aware or Aware(SynapseDead(), DEFAULT_RATE)
        # Votes two steps apart could still meet when one delay grows and the next shrinks.
        spacing = 3 if any(part.kind is Kind.DELAY for part in aware.fault.parts) else 1

        def design(death: float) -> Learned:
            votes = choose_votes(
                counts,
                labels,
                data.classes,
                np.linspace(0, self.sharpness, self.spikes + 1),
                synapses=self.synapses,
                most_per_class=_RISP.max_delay,
                death=death,
                swaps=round(self.swaps * self.synapses),
                checkpointer=data.checkpointer,
            )
            return build(ramps, votes, data.classes, spacing)

        def accuracy(learned: Learned) -> float:
            network, encoder, _ = learned
            assert encoder
            damages = aware.draw_around(network.sites, data.checkpointer.rng("damage"), _COPIES)
            chunks = network.evaluate(network.prepare(encoder(samples)), [Damage(), *damages])
            return float(np.concatenate([chunk.values.argmax(axis=-1) == labels for chunk in chunks]).mean())

        if aware.synapse_death is not None:
            return design(aware.synapse_death)
        # Other faults have no closed form. Designs with fewer and more twins are tried under drawn damages.
        return max(map(design, _DEATHS_TRIED), key=accuracy)
