"""A random recurrent network whose spike counts feed a linear classifier."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from unscathed.engines.event.network import EventNetwork
from unscathed.models.encoders import SpikeEncoder
from unscathed.support import limits
from unscathed.training.blur import blurred
from unscathed.training.reservoir.readout import PENALTY, fit_readout
from unscathed.training.settings import choice, count, number
from unscathed.training.trainer import Learned, Trainer, TrainingSet

_MOST_ROWS = 2**14
_BLURRED_ROWS = 2000
# Each damaged copy is run on a sample of the rows where all of them together would be more than this.
_MOST_DAMAGED_ROWS = 2**17
# The share of the ring over which the odds of a synapse fall by a factor of e.
_REACH = 0.03


def _nearby_pairs(rng: np.random.Generator, sources: int, targets: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Distinct pairs between two layers that are spread round one ring, the near ones more likely."""
    count = min(count, sources * targets)
    band = min(targets, 4 * count // sources + 8)
    place = (np.arange(sources)[:, None] + 0.5) / sources * targets
    near = np.floor(place).astype(np.int64) + np.arange(band) - band // 2
    # The largest sums of log odds and Gumbel noise are a weighted draw without replacement.
    merit = rng.gumbel(size=near.shape) - ((near + 0.5 - place) / (targets * _REACH)) ** 2
    chosen = np.sort(np.argsort(-merit, axis=None)[:count])
    return chosen // band, near.ravel()[chosen] % targets


def random_reservoir(
    rng: np.random.Generator, inputs: int, hidden: int, outputs: int, synapses: int, steps: int
) -> EventNetwork:
    """Two fifths of the synapses leave the inputs, two fifths reach the outputs, and the rest recur.

    As in a liquid state machine, synapses are mostly short, so that outputs differ in what they respond to.
    """
    neurons, forward = inputs + hidden + outputs, 2 * synapses // 5
    first, middle, last = np.split(np.arange(neurons), [inputs, inputs + hidden])
    layers = (
        (first, middle, forward, (64, 128), 0.0),
        (middle, middle, synapses - 2 * forward, (16, 65), 0.4),
        (middle, last, forward, (32, 65), 0.0),
    )
    parts = []
    for tails, heads, pairs, magnitudes, inhibitory in layers:
        sources, targets = _nearby_pairs(rng, len(tails), len(heads), pairs)
        signs = np.where(rng.random(len(sources)) < inhibitory, -1, 1)
        parts.append((tails[sources], heads[targets], signs * rng.integers(*magnitudes, len(sources))))
    sources, targets, weights = np.concatenate(parts, axis=1)
    thresholds, delays = rng.integers(64, 128, neurons), rng.integers(1, 16, len(weights))
    return EventNetwork(thresholds, np.zeros(neurons), sources, targets, weights, delays, first, last, steps=steps)


@dataclass(kw_only=True, eq=False, repr=False)
class Reservoir(Trainer):
    """A random RISP-127 network, of which only the linear readout is trained.

    Parameters
    ----------
    hidden, outputs, synapses, steps
        The size of the reservoir, and how long it runs each sample.
    spikes, gap, ranges, complement
        The encoder: the most spikes an input, the steps between them, the overlapping ramps a feature, and
        whether each ramp has a falling twin.
    penalty
        The strength of the readout's L2 penalty.
    aware
        A fault to train against, as "fault:rate". The readout is then fitted on damaged reservoirs too.
    omega, copies
        With `aware`: the sound reservoir's share of the fit, and how many damaged ones share the rest.
    """

    method = "reservoir"

    hidden: int = count(100, high=limits.NEURONS)
    outputs: int = count(20, high=10_000)
    synapses: int = count(500, 3, limits.SYNAPSES)
    steps: int = count(1000, high=limits.STEPS)
    spikes: int = count(10, high=255)
    gap: int = count(5, high=1000)
    ranges: int = count(1, high=64)
    complement: bool = choice(False, True)
    penalty: float = number(PENALTY, 1e-9, 1e9)
    aware: str | None = None
    omega: float = number(0.8)
    copies: int = count(300, high=10_000)
    random_state: Any = None

    def learn(self, data: TrainingSet) -> Learned:
        encoder = SpikeEncoder.fit(
            data.X, spikes=self.spikes, gap=self.gap, ranges=self.ranges, complement=self.complement
        )
        sizes = (encoder.width, self.hidden, self.outputs, self.synapses, self.steps)
        network = random_reservoir(data.checkpointer.rng("wiring"), *map(int, sizes))
        X, y = data.shuffled(_MOST_ROWS)
        spikes = encoder(X)
        if not data.aware:
            counts = network.respond(network.prepare(spikes))
            return Learned(network, encoder, fit_readout(counts, y, data.classes, self.penalty))

        rng, rows = data.checkpointer.rng("damage"), len(y)
        # Damage pulls the boundary right up to the sound rows. Blurring them keeps it off their like too.
        samples, labels = blurred(np.asarray(X, np.float64), y, max(rows, _BLURRED_ROWS), rng)
        each = min(rows, _MOST_DAMAGED_ROWS // self.copies)
        picks = np.arange(self.copies * each).reshape(self.copies, each) % rows
        damages = data.aware.draw(network.sites, rng, self.copies)
        runs = [(encoder(samples), None), *zip((spikes[pick] for pick in picks), damages, strict=True)]
        counts = np.concatenate([network.respond(network.prepare(given), damage) for given, damage in runs])
        shares = np.array([len(labels), picks.size])
        emphasis = np.repeat(rows * np.array([self.omega, 1 - self.omega]) / shares, shares)
        labels = np.concatenate([labels, y[picks.ravel()]])
        return Learned(network, encoder, fit_readout(counts, labels, data.classes, self.penalty, emphasis))
