"""SLAYER (Shrestha and Orchard, 2018): spike errors are sent back through layers and through time."""

from math import ceil
from typing import Any

import numpy as np

from unscathed.engines.layered.slayer.network import SpikeResponse, Trains
from unscathed.models.encoders import SpikeEncoder, Standardiser
from unscathed.support import limits
from unscathed.support.errors import check_choice, check_count, check_number
from unscathed.training.gradient.layers import Hidden, check_flag, check_layers, hidden_widths
from unscathed.training.slayer.descent import DescentSettings, fit_counts, initial_network
from unscathed.training.trainer import Learned, Trainer, TrainingSet


class Slayer(Trainer):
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

    def __init__(
        self,
        *,
        hidden: Hidden = None,
        spikes: int = 12,
        gap: int = 1,
        ranges: int = 1,
        complement: bool = False,
        span: str = "spread",
        steps: int | None = None,
        tau_response: float = 16.0,
        tau_refractory: float = 1.0,
        refractory: float = 1.0,
        tau_rho: float = 1.0,
        true_rate: float = 0.3,
        false_rate: float = 0.05,
        updates: int | None = None,
        batch_size: int = 64,
        learning_rate: float = 0.15,
        delay_rate: float = 0.05,
        device: str = "cpu",
        aware: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden = hidden
        self.spikes = spikes
        self.gap = gap
        self.ranges = ranges
        self.complement = complement
        self.span = span
        self.steps = steps
        self.tau_response = tau_response
        self.tau_refractory = tau_refractory
        self.refractory = refractory
        self.tau_rho = tau_rho
        self.true_rate = true_rate
        self.false_rate = false_rate
        self.updates = updates
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.delay_rate = delay_rate
        self.device = device
        self.aware = aware
        self.random_state = random_state

    def check(self) -> None:
        super().check()
        hidden_widths(self.hidden, 2)
        check_count("spikes", self.spikes, 1, 255)
        check_count("gap", self.gap, 1, limits.STEPS // self.spikes)
        check_count("ranges", self.ranges, 1, 64)
        check_flag("complement", self.complement)
        check_choice("span", self.span, ("spread", "range"))
        self._neuron()
        if self.steps is not None:
            check_count("steps", self.steps, (self.spikes - 1) * self.gap + 2, limits.STEPS)
        check_number("false_rate", self.false_rate, 0, 0.99)
        check_number("true_rate", self.true_rate, self.false_rate + 0.01, 1)
        if self.updates is not None:
            check_count("updates", self.updates)
        check_count("batch_size", self.batch_size)
        check_number("learning_rate", self.learning_rate, 0, 100)
        check_number("delay_rate", self.delay_rate, 0, 100)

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

    def learn(self, training: TrainingSet) -> Learned:
        encoder = self._encoder(training.X)
        widths = [encoder.width, *hidden_widths(self.hidden, training.classes), training.classes]
        steps = self.steps or self.spikes * self.gap + ceil(self.tau_response)
        check_layers(widths)
        limits.check_limit("the widest layer × the steps", max(widths) * steps, limits.LAYER_WIDTH)
        inputs = Trains(encoder(training.X), steps, self.device)
        network = initial_network(widths, self._neuron(), inputs, training.checkpointer.rng("start"))
        targets = (self.true_rate, self.false_rate)
        settings = DescentSettings(self.updates, self.batch_size, self.learning_rate, self.delay_rate, targets)
        return Learned(
            encoder, fit_counts(network, inputs, training.y, settings, training.checkpointer, training.aware)
        )
