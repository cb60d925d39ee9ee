"""Descending SLAYER's count loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import cos, pi, sqrt

import numpy as np
import torch

from unscathed.engines.layered.slayer.kernels import convolve
from unscathed.engines.layered.slayer.network import SlayerNetwork, SpikeResponse, Trains
from unscathed.faults.damage import Damage
from unscathed.support.progress import log
from unscathed.training.aware import Aware
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.gradient.descent import Adam
from unscathed.training.gradient.layers import as_array, under_bounded

_UPDATES_A_ROUND = 25
_PROBED_ROWS = 256
# Under `aware`, an update sees this many damaged chips, and a sound one that counts as much as all of them.
# Each has half a batch of its own.
_CHIPS = 3


@dataclass(frozen=True)
class Course:
    """How a network is taught. `targets` are the spikes a step wanted of the right output and the rest."""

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


class _Pupil:
    """Weights and delays as their starting values plus `moves`, each in a unit that is its learning rate."""

    def __init__(self, network: SlayerNetwork, course: Course, device: str, rng: np.random.Generator) -> None:
        self.network = network
        self._delays = {group.name for group in network.sites if group.kind == "delay"}
        self._start: dict[str, torch.Tensor] = {}
        self._unit: dict[str, float] = {}
        for group in network.sites:
            if group.kind.is_weight:
                start, unit = group.values, course.learning_rate * (sqrt(np.mean(group.flat**2)) or 1.0)
            elif group.kind == "delay":
                start, unit = group.values + rng.uniform(0, 0.999, group.shape), course.delay_rate
            else:
                continue
            self._start[group.name] = torch.tensor(start, dtype=torch.float32, device=device)
            self._unit[group.name] = unit
        self.moves = {name: torch.zeros_like(start, requires_grad=True) for name, start in self._start.items()}

    def values(self) -> dict[str, torch.Tensor]:
        found = {}
        for name, move in self.moves.items():
            if name not in self._delays:
                # Spikes are never negative, so moving all of a neuron's weights together has a huge effect.
                move = move.sub(move.mean(dim=1, keepdim=True), alpha=max(0, 1 - 2 / sqrt(move.shape[1])))
            found[name] = self._start[name].add(move, alpha=self._unit[name])
        return found

    def bound_delays(self) -> None:
        for name in self._delays:
            if unit := self._unit[name]:
                lowest = -self._start[name] / unit
                self.moves[name].detach().clamp_(lowest, lowest + (self.network.steps - 1) / unit)

    def now(self) -> SlayerNetwork:
        arrays = {name: as_array(values) for name, values in self.values().items()}
        return self.network.with_values(arrays | {name: np.trunc(arrays[name]) for name in self._delays})

    def spikes(self, inputs: Trains, rows: np.ndarray, damages: Sequence[Damage]) -> torch.Tensor:
        values, edits = self.values(), [damage.by_group() for damage in damages]
        return self.network.propagate(
            inputs.signal(rows),
            rows,
            edits,
            lambda group, each: under_bounded(values[group.name], group, each),
        )[-1]


def teach(
    network: SlayerNetwork,
    inputs: Trains,
    y: np.ndarray,
    course: Course,
    checkpointer: Checkpointer,
    aware: Aware | None = None,
    defects: Damage | None = None,
) -> SlayerNetwork:
    """Descend the count loss from `network`, under fresh damages of `aware` or under fixed `defects`."""
    pupil = _Pupil(network, course, inputs.device, checkpointer.rng("delays"))
    adam, response = Adam(pupil.moves), network.neuron.kernels(network.steps)[0]
    updates = course.updates or max(500, 4 * len(y) // course.batch_size) * (2 if aware else 1)
    shape = (1 + _CHIPS, -(-course.batch_size // 2)) if aware else (1, course.batch_size)
    outputs = torch.arange(network.output_width, device=inputs.device)[:, None]
    for number, rng in checkpointer.rounds("training", -(-updates // _UPDATES_A_ROUND), adam.state):
        sites = pupil.now().sites
        for update in range(updates)[number * _UPDATES_A_ROUND :][:_UPDATES_A_ROUND]:
            rows = rng.integers(len(y), size=shape)
            damages = [defects or Damage(), *(aware.draw_around(sites, rng, _CHIPS) if aware else ())]
            spikes = pupil.spikes(inputs, rows, damages)
            right = torch.from_numpy(y[rows]).to(inputs.device)[:, None] == outputs
            error = spikes.detach().mean(dim=2) - torch.where(right, *course.targets)
            # Among many classes, the wrong outputs would outvote the right one and silence them all.
            error = torch.where(right, error * max(1, network.output_width / 5), error)
            if aware:
                # Damage moves counts both ways, and a count beyond its target on the safe side is no error.
                error = torch.where(right, error.clamp(max=0), error.clamp(min=0))
                error[0] *= _CHIPS
            # This has the count loss's gradient: the same error at every step, correlated with ε.
            loss = (convolve(spikes, response) * error[:, :, None]).sum() / rows.size
            adam.descend(loss, (1 + cos(pi * update / updates)) / 2)
            pupil.bound_delays()
    trained = pupil.now()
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
