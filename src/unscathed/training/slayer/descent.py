"""Descending SLAYER's count loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt

import numpy as np
import torch

from unscathed.engines.layered.slayer.kernels import convolve
from unscathed.engines.layered.slayer.network import SlayerNetwork, SpikeResponse, Trains
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Kind, Sites
from unscathed.support.progress import log
from unscathed.training.aware import Aware
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.gradient.descent import Schedule, TrainableNetwork, descend
from unscathed.training.gradient.layers import DAMAGED_CHIPS, as_array, sound_and_damaged, under_bounded

_UPDATES_AN_EPOCH = 25
_PROBED_ROWS = 256


@dataclass(frozen=True)
class DescentSettings:
    """`Slayer` documents these. `targets` are its `true_rate` and `false_rate`."""

    updates: int | None = None
    batch_size: int = 64
    learning_rate: float = 0.15
    delay_rate: float = 0.05
    targets: tuple[float, float] = (0.3, 0.05)


def _probe(inputs: Trains) -> tuple[torch.Tensor, np.ndarray]:
    rows = np.linspace(0, len(inputs) - 1, min(len(inputs), _PROBED_ROWS)).astype(np.int64)[None]
    return inputs.signal(rows), rows


def initial_network(
    widths: Sequence[int], neuron: SpikeResponse, inputs: Trains, rng: np.random.Generator
) -> SlayerNetwork:
    """Random weights, scaled and shifted layer by layer so that a typical input peaks at 1.5 thresholds.

    With no biases, a neuron that starts far from its threshold gets no gradient and stays there.
    """
    weights: list[np.ndarray] = []
    signal, rows = _probe(inputs)
    spikes = signal
    for sources, targets in pairwise(widths):
        typical = as_array(convolve(spikes, neuron.kernels(inputs.steps)[0])[0].amax(dim=1).mean(dim=1))
        size = max(float(np.linalg.norm(typical)), 1.0)
        drawn = rng.normal(0, 0.7 * neuron.threshold / size, (targets, sources))
        weights.append(drawn + np.outer(1.5 * neuron.threshold - drawn @ typical, typical) / size**2)
        delays = tuple(np.zeros(each.shape[1]) for each in weights)
        network = SlayerNetwork(tuple(weights), delays, neuron, inputs.steps)
        spikes = network.propagate(signal, rows, [{}])[-1]
    return network


class _CountLoss(TrainableNetwork):
    """Weights and delays as their starting values plus the parameters, each in a unit that is its learning rate."""

    def __init__(
        self,
        start: SlayerNetwork,
        inputs: Trains,
        y: np.ndarray,
        settings: DescentSettings,
        aware: bool,
        rng: np.random.Generator,
    ) -> None:
        self.start, self.inputs, self.y, self.targets = start, inputs, y, settings.targets
        # Under `aware`, each chip has half a batch of its own.
        self._shape = (1 + DAMAGED_CHIPS, -(-settings.batch_size // 2)) if aware else (1, settings.batch_size)
        self._response = start.neuron.kernels(start.steps)[0]
        self._delays = {group.name for group in start.sites if group.kind is Kind.DELAY}
        self._start: dict[str, torch.Tensor] = {}
        self._unit: dict[str, float] = {}
        for group in start.sites:
            if group.kind.is_weight:
                values, unit = group.values, settings.learning_rate * (sqrt(np.mean(group.flat**2)) or 1.0)
            elif group.name in self._delays:
                values, unit = group.values + rng.uniform(0, 0.999, group.shape), settings.delay_rate
            else:
                continue
            self._start[group.name] = torch.tensor(values, dtype=torch.float32, device=inputs.device)
            self._unit[group.name] = unit
        self.parameters = {name: torch.zeros_like(each, requires_grad=True) for name, each in self._start.items()}

    def _values(self) -> dict[str, torch.Tensor]:
        found = {}
        for name, move in self.parameters.items():
            if name not in self._delays:
                # Spikes are never negative, so moving all of a neuron's weights together has a huge effect.
                move = move.sub(move.mean(dim=1, keepdim=True), alpha=max(0, 1 - 2 / sqrt(move.shape[1])))
            found[name] = self._start[name].add(move, alpha=self._unit[name])
        return found

    def network(self) -> SlayerNetwork:
        arrays = {name: as_array(values) for name, values in self._values().items()}
        return self.start.with_values(arrays | {name: np.trunc(arrays[name]) for name in self._delays})

    def batches(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        while True:
            yield rng.integers(len(self.y), size=self._shape)

    def loss(self, batch: np.ndarray, sites: Sites, damages: list[Damage], rng: np.random.Generator) -> torch.Tensor:
        values, edits, classes = self._values(), [damage.by_group() for damage in damages], self.start.output_width
        spikes = self.start.propagate(
            self.inputs.signal(batch), batch, edits, lambda group, each: under_bounded(values[group.name], group, each)
        )[-1]
        right = torch.from_numpy(self.y[batch][:, None] == np.arange(classes)[:, None]).to(spikes.device)
        error = spikes.detach().mean(dim=2) - torch.where(right, *self.targets)
        # Among many classes, the wrong outputs would outvote the right one and silence them all.
        error = torch.where(right, error * max(1, classes / 5), error)
        if len(damages) > 1:
            # Damage moves counts both ways, and a count beyond its target on the safe side is no error.
            error = torch.where(right, error.clamp(max=0), error.clamp(min=0))
            # The sound chip counts as much as all the damaged ones.
            error[0] *= DAMAGED_CHIPS
        # This has the count loss's gradient: the same error at every step, correlated with ε.
        return (convolve(spikes, self._response) * error[:, :, None]).sum() / batch.size

    def after_step(self) -> None:
        for name in self._delays:
            if unit := self._unit[name]:
                lowest = -self._start[name] / unit
                self.parameters[name].detach().clamp_(lowest, lowest + (self.start.steps - 1) / unit)


def fit_counts(
    start: SlayerNetwork,
    inputs: Trains,
    y: np.ndarray,
    settings: DescentSettings,
    checkpointer: Checkpointer,
    aware: Aware | None = None,
) -> SlayerNetwork:
    """The network after descent on the count loss from `start`."""
    trainable = _CountLoss(start, inputs, y, settings, aware is not None, checkpointer.rng("delays"))
    updates = settings.updates or max(500, 4 * len(y) // settings.batch_size) * (2 if aware else 1)
    descend(trainable, Schedule("training", updates, _UPDATES_AN_EPOCH, 1.0), checkpointer, sound_and_damaged(aware))
    trained = trainable.network()
    _report_silence(trained, inputs)
    return trained


def _report_silence(network: SlayerNetwork, inputs: Trains) -> None:
    for name, spikes in zip(network.layers, network.propagate(*_probe(inputs), [{}]), strict=True):
        if not spikes.any():
            log.warning(
                f"SLAYER's layer {name} is silent on the training rows, so the network gives one answer to "
                "all. Check that the features vary; then try a lower learning_rate, or more spikes or steps."
            )
            return
