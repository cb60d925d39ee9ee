"""What a speech study's file says."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from unscathed.support.errors import InputError
from unscathed.training.methods import trainer_for

FAULTS = ("synapse-dead", "weight-random", "neuron-dead", "neuron-random")
CONVENTIONAL, UNIT_DROPOUT, WEIGHT_DROPOUT, AWARE = "conventional", "unit-dropout", "weight-dropout", "aware"
# The weight levels and signal bits of Table 2 and of every figure.
DEPLOYED = (3, 3)
_OURS = {"width", "levels", "signal_bits", "stage", "unit_dropout", "weight_dropout", "aware"}
_OURS |= {"device", "random_state"}

COMMAND = "speech study"
_RECORDED = {"seed", "widths", "levels", "signal_bits", "training", "rates", "stride"}
Positive = Annotated[int, Field(gt=0)]


class SpeechStudy(BaseModel):
    """Lee, Hwang and Sung's experiments on a folder of labelled speech.

    Attributes
    ----------
    widths
        Of the conventional networks. Table 1 and the other methods use the widest.
    levels, signal_bits
        The columns and the rows of Table 1.
    aware
        "fault:rate" adds a network trained under that fault, which the paper does not have.
    training
        Other settings of the `fixed-point` method, for all networks.
    stride
        Sweeps score every `stride`-th test frame. Tables score them all.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["speech"] = "speech"
    data: str | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    widths: Annotated[list[Positive], Field(min_length=1)] = [256, 512, 1024]
    levels: Annotated[list[Positive], Field(min_length=1)] = [3, 7, 15]
    signal_bits: Annotated[list[Positive], Field(min_length=1)] = [1, 2, 3, 8]
    unit_dropout: float = 0.2
    weight_dropout: float = 0.3
    aware: str | None = None
    training: dict[str, Any] = {}
    rates: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1)] = [0.05, 0.1, 0.3, 0.5]
    trials: Annotated[int, Field(ge=2)] = 20
    stride: Positive = 1

    @property
    def settings(self) -> dict[str, Any]:
        """What run.json says of it."""
        return {"methods": self.methods, **self.model_dump(include=_RECORDED)}

    @classmethod
    def of_settings(cls, settings: dict[str, Any]) -> "SpeechStudy":
        methods = {name: value for each in settings["methods"].values() for name, value in each.items()}
        return cls(**methods, **{name: settings[name] for name in _RECORDED})

    @property
    def widest(self) -> int:
        return max(self.widths)

    @property
    def methods(self) -> dict[str, dict[str, Any]]:
        """Each way of training, with the settings that make it."""
        return {
            CONVENTIONAL: {},
            UNIT_DROPOUT: {"unit_dropout": self.unit_dropout},
            WEIGHT_DROPOUT: {"weight_dropout": self.weight_dropout},
            **({AWARE: {"aware": self.aware}} if self.aware else {}),
        }

    @property
    def networks(self) -> list[tuple[int, str]]:
        """The width and method of each row of Table 2."""
        narrower = sorted(set(self.widths))[:-1]
        return [(width, CONVENTIONAL) for width in narrower] + [(self.widest, name) for name in self.methods]

    def check(self) -> None:
        """Refuse what the trainer would refuse an hour in."""
        if taken := sorted(_OURS & self.training.keys()):
            raise InputError(f'the study sets "{taken[0]}" itself. Take it out of [training].')
        varied = [{"levels": each} for each in self.levels] + [{"signal_bits": b} for b in self.signal_bits]
        for settings in (*self.methods.values(), *varied):
            trainer_for("fixed-point", {**self.training, **settings, "width": self.widest})
