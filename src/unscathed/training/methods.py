"""The methods by name."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unscathed.data.dataset import Dataset, take
from unscathed.data.seen.records import SeenRows
from unscathed.models.model import Model, Origin
from unscathed.support.errors import InputError, check_choice

if TYPE_CHECKING:
    from unscathed.training.trainer import Trainer

METHODS = {
    "eons": "eons.trainer:EONS",
    "reservoir": "reservoir.trainer:Reservoir",
    "whetstone": "whetstone.trainer:Whetstone",
    "slayer": "slayer.trainer:Slayer",
    "fixed-point": "fixed_point.trainer:FixedPoint",
    "compact": "compact.trainer:Compact",
}


def trainer_for(
    method: "str | Trainer", settings: Mapping[str, Any] | None = None, device: str | None = None
) -> "Trainer":
    """A new trainer with checked settings: that of the method named, or a clone of the one given."""
    # scikit-learn takes a second to import, and most commands train nothing.
    from sklearn.base import clone

    from unscathed.training.trainer import Trainer

    if isinstance(method, Trainer):
        trainer = clone(method)
    elif isinstance(method, str):
        check_choice("method", method, METHODS)
        module, name = METHODS[method].split(":")
        trainer = getattr(import_module(f"unscathed.training.{module}"), name)()
    else:
        raise InputError(f"a method is a name or an instance of us.Trainer, such as us.EONS(), not {method!r}.")
    known, name = trainer.get_params(), getattr(trainer, "method", type(trainer).__name__)
    for setting in settings or {}:
        if setting == "aware" and setting not in known:
            raise InputError(
                f'"{name}" cannot train against a fault, since it has no setting called aware. Leave "+aware" out, '
                "or give it that setting and draw damages from data.aware in its learn."
            )
        check_choice(f"setting of {name}", setting, known)
    if device and "device" in known:
        trainer.set_params(device=device)
    trainer.set_params(**(settings or {})).check()
    return trainer


def remembering(model: Model, data: Dataset, split_seed: int) -> Model:
    """A model that has just learned from the training rows of a split, knowing which rows were held out."""
    held_out = data.split(split_seed)[1]
    origin = Origin(data.name, data.fingerprint, held_out, split_seed, data.target, data.header)
    seen = tuple(holding_out(record, model, data, held_out) for record in model.seen)
    return replace(model, origin=origin, seen=seen, fold=data.fold or model.fold)


def holding_out(record: SeenRows, model: Model, data: Dataset, rows: np.ndarray) -> SeenRows:
    """A record of some rows of `data`, which also knows that these other `rows` of it were not used."""
    return record.holding_out(model.numbers(take(data.X, rows)), data.y[rows], data.fingerprint)


def train(trainer: "Trainer", data: Dataset, split_seed: int = 0, checkpoints: Path | None = None) -> Model:
    """Train on the training rows of a split."""
    rows = data.split(split_seed)[0]
    return remembering(trainer.fit(take(data.X, rows), data.y[rows], checkpoints=checkpoints).model_, data, split_seed)
