"""Whetstone (Severa et al., 2019): bounded ReLUs are sharpened into steps, one layer after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from unscathed.engines.torch.dense import DenseNetwork
from unscathed.faults.damage import Damage
from unscathed.faults.editing import damaged
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Sites
from unscathed.models.decoders import Votes
from unscathed.models.encoders import Standardiser
from unscathed.training.gradient.descent import Schedule, TrainableNetwork, descend, parameter, shuffled_batches
from unscathed.training.gradient.layers import (
    DenseTrainer,
    Hidden,
    as_array,
    sound_and_damaged,
    under_bounded,
)
from unscathed.training.settings import choice, count, number
from unscathed.training.trainer import Learned, TrainingSet
from unscathed.training.whetstone.sharpening import Sharpening, sharpened

# An epoch is a pass over the rows, within these numbers of batches: sharpening needs small steps, not many.
_BATCHES = (12, 400)
_NORMALISING_ROWS = 16384


@dataclass(kw_only=True, eq=False, repr=False)
class Whetstone(DenseTrainer):
    """A dense network of binary neurons, in which each class has several outputs that vote.

    Parameters
    ----------
    hidden
        The hidden layer's neurons, or a list of layers. By default six a class, within 20 to 256.
    outputs_per_class
        The n of the n-hot output.
    batch_norm
        Normalise each layer while training. The finished network has that folded into its weights.
    warm_up
        Epochs before sharpening may start.
    learning_rate
        Adam's. It shrinks for layers of more than 32 inputs.
    temperature
        Divides the logits. The original's 1 is content with a lead of two votes; more asks for a wider one.
    aware
        A fault to train against, as "synapse-dead:0.3".
    """

    method = "whetstone"

    hidden: Hidden = None
    outputs_per_class: int = count(10, high=1000)
    batch_norm: bool = choice(False, True)
    warm_up: int = count(10)
    batch_size: int = count(128, 2)
    learning_rate: float = number(0.01)
    temperature: float = number(6.0, 0.01, 1000)
    device: str = "cpu"
    aware: str | None = None
    random_state: Any = None

    def learn(self, data: TrainingSet) -> Learned:
        encoder, decoder = Standardiser.fit(data.X), Votes(self.outputs_per_class)
        widths = self.widths(encoder.width, data.classes, decoder.outputs_for(data.classes))
        length = int(np.clip(-(-len(data.y) // self.batch_size), *_BATCHES)) * (2 if data.aware else 1)
        sharpening = Sharpening(len(widths) - 1, self.warm_up, length)
        layers = _Layers(self, widths, sharpening, encoder(data.X), data.y, data.checkpointer.rng("start"))
        schedule = Schedule("training", sharpening.most_epochs * length, length, self.learning_rate, cosine=False)
        descend(layers, schedule, data.checkpointer, sound_and_damaged(data.aware))
        return Learned(layers.network(), encoder, decoder)


class _Layers(TrainableNetwork):
    """The layers in training. Batch-norm is folded in at each step, so damage meets the chip's weights."""

    def __init__(
        self,
        settings: Whetstone,
        widths: Sequence[int],
        sharpening: Sharpening,
        X: np.ndarray,
        y: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.sharpening = settings, sharpening
        self.X, self.y = (torch.from_numpy(each).to(settings.device) for each in (X, y))
        self.names = [f"fc{number}" for number in range(1, len(widths))]
        # Adam moves every weight about as far, which would push a wide layer's neurons off their slope for
        # good. So its weights are kept in smaller units.
        self._units = [min(1.0, 32 / sources) for sources in widths[:-1]]
        arrays = {}
        for name, unit, (sources, targets) in zip(self.names, self._units, pairwise(widths), strict=True):
            arrays[f"{name}.weight"] = rng.uniform(-1, 1, (targets, sources)) / (unit * sources**0.5)
            arrays[f"{name}.bias"] = np.full(targets, 0.5)
            if settings.batch_norm:
                arrays[f"{name}.scale"] = np.full(targets, 0.5)
        self.parameters = {name: parameter(array, settings.device) for name, array in arrays.items()}
        self._typical = self.X[rng.permutation(len(X))[:_NORMALISING_ROWS]] if settings.batch_norm else self.X[:1]
        self._losses: list[torch.Tensor] = []

    def _folded(self, X: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's weights and biases, normalised on the rows `X` as a sound chip computes them."""
        layers = []
        for name, unit, sharp in zip(self.names, self._units, self.sharpening.sharpness, strict=True):
            weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
            weight = weight if unit == 1 else weight * unit
            if self.settings.batch_norm:
                sums = X @ weight.T
                variance, mean = torch.var_mean(sums, dim=0, correction=0)
                gain = self.parameters[f"{name}.scale"] * torch.rsqrt(variance + 1e-3)
                weight, bias = weight * gain[:, None], bias - gain * mean
                X = sharpened(sums * gain + bias, sharp)
            layers.append((weight, bias))
        return layers

    def network(self) -> DenseNetwork:
        weights, biases = (tuple(map(as_array, each)) for each in zip(*self._folded(self._typical), strict=True))
        return DenseNetwork(weights, biases, activation="step", binary_output=True)

    def batches(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        while True:
            yield from shuffled_batches(len(self.y), self.settings.batch_size, rng)

    def loss(self, batch: np.ndarray, sites: Sites, damages: list[Damage], rng: np.random.Generator) -> torch.Tensor:
        outputs = self._outputs(batch, sites, damages)
        # With disjoint keys, Σ(2y − 1)(2K − 1) is four times a class's votes, less what all share.
        votes = outputs.flatten(0, 1).unflatten(1, (-1, self.settings.outputs_per_class)).sum(dim=2)
        loss = cross_entropy(votes * (4 / self.settings.temperature), self.y[batch].repeat(len(outputs)))
        self._losses.append(loss.detach())
        return loss

    def after_step(self) -> None:
        self.sharpening.after_batch()

    def after_epoch(self, epoch: int) -> None:
        self.sharpening.after_epoch(epoch, float(torch.stack(self._losses).mean()))
        self._losses.clear()

    @property
    def finished(self) -> bool:
        return self.sharpening.finished

    @property
    def state(self) -> dict[str, Any]:
        return self.sharpening.state

    def _outputs(self, rows: np.ndarray, sites: Sites, damages: list[Damage]) -> torch.Tensor:
        """`[damage, sample, output]`, with a first axis of 1 where no damage has an edit."""
        chips = [damage.by_group() for damage in damages]

        def under(master: torch.Tensor, name: str) -> torch.Tensor:
            edits = [chip.get(name, ()) for chip in chips]
            return under_bounded(master, sites[name], edits) if any(edits) else master[None]

        X = self.X[rows]
        signal, sharpness = X[None], self.sharpening.sharpness
        for name, sharp, (weight, bias) in zip(self.names, sharpness, self._folded(X), strict=True):
            weight, bias = under(weight, f"{name}.weight"), under(bias, f"{name}.bias")
            if any(f"{name}.threshold" in chip for chip in chips):
                group = sites[f"{name}.threshold"]
                raised = np.stack([damaged(group, chip.get(group.name, ())) - group.flat for chip in chips])
                bias = bias - torch.from_numpy(raised).to(bias)
            signal = sharpened(signal @ weight.mT + bias[:, None], sharp)
            if any(name in chip for chip in chips):
                each = zip(signal.expand(len(chips), -1, -1), chips, strict=True)
                signal = torch.stack([damage_outputs(s, sites[name], chip.get(name, ()), rows) for s, chip in each])
        return signal
