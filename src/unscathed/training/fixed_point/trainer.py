"""The `fixed-point` method."""

from dataclasses import dataclass
from typing import Any

from unscathed.engines.integer.validation import check_levels
from unscathed.models.encoders import Standardiser
from unscathed.support import limits
from unscathed.support.devices import check_device
from unscathed.support.errors import InputError
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.fixed_point.stages import Stages
from unscathed.training.settings import choice, count, number
from unscathed.training.trainer import Learned, Trainer, TrainingSet


@dataclass(kw_only=True, eq=False, repr=False)
class FixedPoint(Trainer):
    """A deep logistic network with few weight levels and narrow signals (Lee, Hwang and Sung, 2014).

    It is pre-trained as Boltzmann machines, fine-tuned, quantised and retrained. A setting left as None
    is chosen by the number of training rows.

    Parameters
    ----------
    width, depth
        The neurons of a hidden layer, and the number of hidden layers.
    levels
        The odd number of values that a weight can take: the paper's M.
    signal_bits
        The bits of a hidden neuron's output, 1 to 8.
    stage
        The network to return: "float", "direct" (quantised without retraining) or "retrained".
    unit_dropout, weight_dropout
        The share of hidden outputs, and of weights, zeroed in each step of fine-tuning and retraining.
    pretraining_epochs
        For each binary machine; the first, Gaussian one gets twice as many. 0 starts from random weights.
    pretraining_rate
        Of the binary machines. By default the paper's 0.05, and less for wide layers.
    epochs, retraining_epochs, batch_size
        Of back-propagation.
    optimiser, learning_rate
        "adam" with a cosine schedule, or the paper's "sgd" with momentum 0.9 at a fixed rate.
        Retraining takes half the rate.
    encoding
        How codes are stored, which decides what a bit fault does: "twos-complement" or "sign-magnitude".
    precision
        Of the products in training: "float32", "bfloat16", or "auto" for bfloat16 where the CPU has it.
    aware
        "fault:rate" to train under that fault. It doubles the default epochs.
    device
        "cpu" or "cuda".
    """

    method = "fixed-point"

    width: int | None = count(None, high=2**15)
    depth: int | None = count(None, high=100)
    levels: int = 3
    signal_bits: int = count(3, high=8)
    stage: str = choice("retrained", "float", "direct")
    unit_dropout: float = number(0.0, high=0.95)
    weight_dropout: float = number(0.0, high=0.95)
    pretraining_epochs: int | None = count(None, 0, 10**6)
    pretraining_rate: float | None = number(None, 1e-9, 100)
    epochs: int | None = count(None, high=10**6)
    retraining_epochs: int | None = count(None, high=10**6)
    batch_size: int | None = count(None, high=10**6)
    optimiser: str = choice("adam", "sgd")
    learning_rate: float | None = number(None, 1e-9, 100)
    encoding: str = choice("twos-complement", "sign-magnitude")
    precision: str = choice("auto", "float32", "bfloat16")
    aware: str | None = None
    device: str = "cpu"
    random_state: Any = None

    def check(self) -> None:
        super().check()
        check_device(self.device)
        check_levels(self.levels)
        if self.aware is not None and self.stage == "direct":
            raise InputError('stage "direct" skips the retraining that meets the fault. Use "retrained" with aware.')

    def step_work(self, rows: int, features: int) -> float:
        recipe = Recipe.suiting(rows, self.get_params())
        return 3.0 * recipe.batch_size * recipe.width * (features + recipe.depth * recipe.width)

    def learn(self, data: TrainingSet) -> Learned:
        recipe = Recipe.suiting(len(data.y), self.get_params())
        fan_ins = data.X.shape[1] + (recipe.depth - 1) * recipe.width + data.classes
        limits.check_limit("the number of weights", fan_ins * recipe.width, limits.WEIGHTS)
        stages = Stages(data, recipe, Standardiser.fit(data.X))
        real = stages.fine_tuned(stages.pretrained(), final=self.stage == "float")
        if self.stage == "float":
            return Learned(real, stages.encoder)
        direct = stages.direct(real)
        return Learned(direct if self.stage == "direct" else stages.retrained(real, direct), stages.integer_encoder)
