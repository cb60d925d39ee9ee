"""The `fixed-point` method."""

from typing import Any

from unscathed.engines.integer.validation import check_levels
from unscathed.faults.storage import ENCODINGS
from unscathed.models.encoders import Standardiser
from unscathed.support import limits
from unscathed.support.errors import InputError, check_choice, check_count, check_number
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.fixed_point.stages import Stages
from unscathed.training.trainer import Learned, Trainer, TrainingSet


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

    def __init__(
        self,
        *,
        width: int | None = None,
        depth: int | None = None,
        levels: int = 3,
        signal_bits: int = 3,
        stage: str = "retrained",
        unit_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        pretraining_epochs: int | None = None,
        pretraining_rate: float | None = None,
        epochs: int | None = None,
        retraining_epochs: int | None = None,
        batch_size: int | None = None,
        optimiser: str = "adam",
        learning_rate: float | None = None,
        encoding: str = "twos-complement",
        precision: str = "auto",
        aware: str | None = None,
        device: str = "cpu",
        random_state: Any = None,
    ) -> None:
        self.width = width
        self.depth = depth
        self.levels = levels
        self.signal_bits = signal_bits
        self.stage = stage
        self.unit_dropout = unit_dropout
        self.weight_dropout = weight_dropout
        self.pretraining_epochs = pretraining_epochs
        self.pretraining_rate = pretraining_rate
        self.epochs = epochs
        self.retraining_epochs = retraining_epochs
        self.batch_size = batch_size
        self.optimiser = optimiser
        self.learning_rate = learning_rate
        self.encoding = encoding
        self.precision = precision
        self.aware = aware
        self.device = device
        self.random_state = random_state

    def check(self) -> None:
        super().check()
        check_levels(self.levels)
        check_count("signal_bits", self.signal_bits, 1, 8)
        check_choice("stage", self.stage, ("float", "direct", "retrained"))
        check_choice("optimiser", self.optimiser, ("adam", "sgd"))
        check_choice("encoding", self.encoding, ENCODINGS)
        check_choice("precision", self.precision, ("auto", "float32", "bfloat16"))
        check_number("unit_dropout", self.unit_dropout, 0, 0.95)
        check_number("weight_dropout", self.weight_dropout, 0, 0.95)
        for name in ("learning_rate", "pretraining_rate"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1e-9, 100)
        for name, low, high in (
            ("width", 1, 2**15),
            ("depth", 1, 100),
            ("pretraining_epochs", 0, 10**6),
            ("epochs", 1, 10**6),
            ("retraining_epochs", 1, 10**6),
            ("batch_size", 1, 10**6),
        ):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), low, high)
        if self.aware is not None and self.stage == "direct":
            raise InputError('stage "direct" skips the retraining that meets the fault. Use "retrained" with aware.')

    def step_work(self, rows: int, features: int) -> float:
        recipe = Recipe.suiting(rows, self.get_params())
        return 3.0 * recipe.batch_size * recipe.width * (features + recipe.depth * recipe.width)

    def learn(self, training: TrainingSet) -> Learned:
        recipe = Recipe.suiting(len(training.y), self.get_params())
        fan_ins = training.X.shape[1] + (recipe.depth - 1) * recipe.width + training.classes
        limits.check_limit("the number of weights", fan_ins * recipe.width, limits.WEIGHTS)
        stages = Stages(training, recipe, Standardiser.fit(training.X))
        real = stages.fine_tuned(stages.pretrained(), final=self.stage == "float")
        if self.stage == "float":
            return Learned(stages.encoder, real)
        direct = stages.direct(real)
        return Learned(stages.integer_encoder, direct if self.stage == "direct" else stages.retrained(real, direct))
