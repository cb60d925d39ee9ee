"""SLAYER (Shrestha and Orchard, 2018): spike errors are sent back through layers and through time."""

from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from unscathed.engines.layered.slayer.network import SpikeResponse, Trains
from unscathed.models.encoders import SpikeEncoder, Standardiser
from unscathed.support import limits
from unscathed.support.errors import check_count, check_number
from unscathed.training.gradient.layers import DenseTrainer, Hidden
from unscathed.training.settings import choice, count, number
from unscathed.training.slayer.descent import DescentSettings, fit_counts, initial_network
from unscathed.training.trainer import Learned, TrainingSet


@dataclass(kw_only=True, eq=False, repr=False)
class Slayer(DenseTrainer):
    """A spiking network of spike-response neurons, with learned weights and axonal delays.

    Parameters
    ----------
    hidden
        The hidden layer's neurons, or a list of layers. By default six a class, within 20 to 256.
    spikes, gap, ranges, complement
        The input code: up to `spikes` spikes, `gap` steps apart, on `ranges` inputs a feature, each
        followed by its `complement` if asked.
    span
        "range" spreads the spikes over each feature's range in the training rows; "spread" leaves out what
        lies beyond three deviations. The paper's spike-count code is `span="range", spikes=10`.
    steps
        How long a sample runs. By default until `tau_response` after the input ends.
    tau_response, tau_refractory, refractory, tau_rho
        The neuron, as in `SpikeResponse`, with times in steps.
    true_rate, false_rate
        The spikes wanted of the right output and of the others, as shares of the steps.
    updates
        Steps of descent. By default four passes over the rows, and at least 500; under `aware`, twice that.
    learning_rate, delay_rate
        Adam's first rates: for weights as a share of their initial size, and for delays in steps.
    aware
        A fault to train against, as "synapse-dead:0.3".
    """

    method = "slayer"

    hidden: Hidden = None
    spikes: int = count(12, high=255)
    gap: int = 1
    ranges: int = count(1, high=64)
    complement: bool = choice(False, True)
    span: str = choice("spread", "range")
    steps: int | None = None
    tau_response: float = 16.0
    tau_refractory: float = 1.0
    refractory: float = 1.0
    tau_rho: float = 1.0
    true_rate: float = 0.3
    false_rate: float = number(0.05, high=0.99)
    updates: int | None = count(None)
    batch_size: int = count(64)
    learning_rate: float = number(0.15, high=100)
    delay_rate: float = number(0.05, high=100)
    device: str = "cpu"
    aware: str | None = None
    random_state: Any = None

    def check(self) -> None:
        super().check()
        check_count("gap", self.gap, 1, limits.STEPS // self.spikes)
        if self.steps is not None:
            check_count("steps", self.steps, (self.spikes - 1) * self.gap + 2, limits.STEPS)
        check_number("true_rate", self.true_rate, self.false_rate + 0.01, 1)
        self._neuron()

    def _neuron(self) -> SpikeResponse:
        return SpikeResponse(
            tau_response=self.tau_response,
            tau_refractory=self.tau_refractory,
            tau_rho=self.tau_rho,
            refractory=self.refractory,
        )

    def _encoder(self, X: Any) -> SpikeEncoder:
        whole = SpikeEncoder.fit(X)
        low, high = whole.start, whole.stop
        if self.span == "spread":
            moments = Standardiser.fit(X)
            low = np.maximum(low, moments.mean - 3 * moments.scale)
            high = np.minimum(high, moments.mean + 3 * moments.scale)
        knots = np.linspace(low, high, self.ranges + 2, axis=1)
        return SpikeEncoder.from_ramps(knots[:, :-2], knots[:, 2:], self.complement, self.spikes, self.gap)

    def learn(self, data: TrainingSet) -> Learned:
        encoder = self._encoder(data.X)
        widths = self.widths(encoder.width, data.classes, data.classes)
        steps = self.steps or self.spikes * self.gap + ceil(self.tau_response)
        limits.check_limit("the widest layer × the steps", max(widths) * steps, limits.LAYER_WIDTH)
        inputs = Trains(encoder(data.X), steps, self.device)
        network = initial_network(widths, self._neuron(), inputs, data.checkpointer.rng("start"))
        targets = (self.true_rate, self.false_rate)
        settings = DescentSettings(self.updates, self.batch_size, self.learning_rate, self.delay_rate, targets)
        return Learned(fit_counts(network, inputs, data.y, settings, data.checkpointer, data.aware), encoder)
