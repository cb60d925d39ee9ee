"""The one loop of gradient descent, with or without damage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from math import ceil, cos, pi
from typing import Any

import numpy as np
import torch

from unscathed.engines.network import Network
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Sites
from unscathed.support.devices import computing_on
from unscathed.support.errors import InputError
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.gradient.optimisers import Adam, Momentum

# Gives the damages of one step, one for each chip that the step runs.
DrawDamages = Callable[[Sites, np.random.Generator], list[Damage]]


class TrainableNetwork(ABC):
    """A network in training, with its data and its loss.

    Attributes
    ----------
    parameters
        The tensors that the optimiser changes.
    """

    parameters: dict[str, torch.Tensor]

    @abstractmethod
    def network(self) -> Network:
        """The network that the parameters stand for now."""

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Iterator[Any]:
        """The batches of an epoch, as `loss` takes them. Any beyond the epoch's steps are left unread."""

    @abstractmethod
    def loss(self, batch: Any, sites: Sites, damages: list[Damage], rng: np.random.Generator) -> torch.Tensor:
        """The loss on chips with these damages, which were drawn on `sites`."""

    def after_step(self) -> None:  # noqa: B027
        """Called after each step, for instance to clamp the parameters."""

    def after_epoch(self, epoch: int) -> None:  # noqa: B027
        """Called after each epoch, before a checkpoint is saved."""

    @property
    def finished(self) -> bool:
        """Whether training should end before its schedule does."""
        return False

    @property
    def state(self) -> dict[str, Any]:
        """Arrays besides the parameters that training changes in place, for checkpoints."""
        return {}


@dataclass(frozen=True)
class Schedule:
    """How long descent runs, and at what learning rate.

    Attributes
    ----------
    stage
        Names the progress bar, the checkpoint and the random streams.
    steps, steps_per_epoch
        The last epoch may be short. Checkpoints are saved between epochs.
    cosine, warm_up
        Whether the rate falls to 0 along a cosine, and if so over what share of the steps it rises first.
    """

    stage: str
    steps: int
    steps_per_epoch: int
    rate: float
    cosine: bool = True
    warm_up: float = 0.0

    def rate_at(self, step: int) -> float:
        if not self.cosine:
            return self.rate
        # A rate that rises from 0 starts one step on, so that the first step is not wasted.
        done = (step + 1) / (self.steps + 1) if self.warm_up else step / self.steps
        risen = min(1, done / self.warm_up) if self.warm_up else 1
        return self.rate * (risen * (1 + cos(pi * done)) / 2)


def descend(
    trainable: TrainableNetwork,
    schedule: Schedule,
    checkpointer: Checkpointer,
    draw: DrawDamages | None = None,
    optimiser_type: type[Adam | Momentum] = Adam,
) -> None:
    """Lower the loss by changing `trainable` in place, under fresh damages from `draw` in each step."""
    optimiser, length = optimiser_type(trainable.parameters), schedule.steps_per_epoch
    epochs, device = ceil(schedule.steps / length), next(iter(trainable.parameters.values())).device
    for epoch, rng in checkpointer.rounds(schedule.stage, epochs, optimiser.state | trainable.state):
        if trainable.finished:
            continue
        sites = trainable.network().sites if draw else Sites(())
        batches = islice(trainable.batches(rng), min(length, schedule.steps - epoch * length))
        for step, batch in enumerate(batches, epoch * length):
            with computing_on(device):
                loss = trainable.loss(batch, sites, draw(sites, rng) if draw else [Damage()], rng)
                # A drawn damage, such as a flipped exponent bit, can leave nothing to learn from.
                if loss.isfinite():
                    optimiser.step(loss, schedule.rate_at(step))
                elif not draw:
                    raise InputError("training diverged. Lower learning_rate.")
            trainable.after_step()
            if trainable.finished:
                break
        trainable.after_epoch(epoch)


def parameter(values: Any, device: str) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)


def shuffled_batches(rows: int, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """One pass: every row's number once, shuffled, in batches of nearly equal size."""
    return iter(np.array_split(rng.permutation(rows), ceil(rows / size)))
