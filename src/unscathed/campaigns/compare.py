"""Train several networks with each method, and sweep them all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.campaigns.executors.execution import Execution
from unscathed.campaigns.results import Results
from unscathed.campaigns.runner import Campaign, run_campaign
from unscathed.campaigns.store import written
from unscathed.campaigns.store.folder import new_run
from unscathed.campaigns.store.tables import one_line
from unscathed.campaigns.trials import InjectionPlan, Subject
from unscathed.data.dataset import Dataset, as_dataset
from unscathed.data.labels import never_seen
from unscathed.faults.base import FaultLike
from unscathed.formats.loading import load
from unscathed.formats.model_file import to_bytes
from unscathed.formats.records import is_storable
from unscathed.models.model import Model
from unscathed.support import files, limits
from unscathed.support.errors import InputError, check_choice, check_count, check_number
from unscathed.support.identity import digest, stream
from unscathed.support.progress import log
from unscathed.training.aware import DEFAULT_RATE
from unscathed.training.checkpoints import checkpoint_files
from unscathed.training.methods import METHODS, train, trainer_for

DEFAULT_METHODS = ("eons", "eons+aware", "reservoir", "whetstone", "slayer")
_AWARE_BIT_RATE = 0.01
_NOT_SETTINGS = ("random_state", "device")
# A method's name, or a trainer.
Method = Any


@dataclass(kw_only=True)
class Comparison(Campaign):
    """Networks to train and sweep. `entries` gives each label its method and settings."""

    data: dict[str, Dataset]
    entries: dict[str, tuple[Method, dict[str, Any]]]
    splits: tuple[int, ...] = (0,)

    @cached_property
    def methods(self) -> dict[str, dict[str, Any]]:
        """Each label's settings in full."""
        trainers = {label: trainer_for(*entry) for label, entry in self.entries.items()}
        return {
            label: {"method": each.method, **{k: v for k, v in each.get_params().items() if k not in _NOT_SETTINGS}}
            for label, each in trainers.items()
        }

    def subjects(self, networks: int, execution: Execution) -> dict[Subject, str]:
        crossed = product(*map(enumerate, (range(networks), self.data, self.splits, self.entries)))
        owned = (zip(*each, strict=True) for each in crossed)
        return {
            Subject(data, split, label, network): digest(self.data[data].fingerprint, self.methods[label])
            for places, (network, data, split, label) in owned
            if execution.owns(sum(places))
        }

    def uses_gpu(self, subject: Subject) -> bool:
        if not super().uses_gpu(subject):
            return False
        method, settings = self.entries[subject.method]
        # The package's trainers take a device if their networks can use one. A user's network may do so anyway.
        return not isinstance(method, str) or "device" in trainer_for(method, settings).get_params()

    def rows(self, subject: Subject) -> Dataset:
        data = self.data[subject.data]
        return data.take(data.split(subject.split)[1])

    def stored(self, subject: Subject) -> Model | None:
        name = _model_file(subject)
        return load(self.out / name) if self.out and written.is_ours(self.out, name) else None

    def checkpoints(self, subject: Subject) -> Path | None:
        # A cluster's worker can keep checkpoints only where it sees the result folder.
        return self.out / "checkpoints" / _file_name(subject) if self.out and self.out.is_dir() else None

    def train(self, subject: Subject) -> Model:
        trainer = trainer_for(*self.entries[subject.method], self.device)
        # The label is left out, so that a method and its +aware twin start alike.
        trainer.random_state = int(stream(self.injection.seed, "train", subject.split, subject.network).integers(2**31))
        return train(trainer, self.data[subject.data], subject.split, self.checkpoints(subject))

    def keep(self, subject: Subject, model: Model) -> None:
        if self.out and (checkpoints := self.checkpoints(subject)):
            # A network of the user's own is not saved, and is trained again if more trials are asked of it.
            if is_storable(model.network):
                written.write(self.out, _model_file(subject), to_bytes(model))
            files.remove(checkpoint_files(checkpoints), within=self.out)


def _file_name(subject: Subject) -> str:
    return files.slug(f"{subject.data[:30]}-{subject.method[:30]}-{subject.split}-{subject.network}")


def _model_file(subject: Subject) -> str:
    return f"models/{_file_name(subject)}.safetensors"


def compare(
    X: Any,
    y: Any = None,
    *,
    methods: Sequence[Method] = DEFAULT_METHODS,
    networks: int = 5,
    settings: Mapping[str, Any] | None = None,
    aware_rate: float | None = None,
    fault: FaultLike = "synapse-dead",
    rates: Sequence[float] | None = None,
    trials: int = 20,
    seed: int = 0,
    split_seed: int | Sequence[int] = 0,
    only: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    shard: str | None = None,
) -> Results:
    """Train `networks` networks with each method on each split, and sweep each on its test rows.

    Parameters
    ----------
    methods
        Names of methods, or trainers. A name with "+aware" is trained against `fault` at `aware_rate`, which is 0.3 by
        default and 0.01 for bit faults.
    settings
        For the trainers: "eons.generations" is for one method, "steps" for all that have it.

    The other parameters are those of `sweep`.
    """
    injection = InjectionPlan.of(fault, rates, seed, only)
    if aware_rate is None:
        aware_rate = _AWARE_BIT_RATE if injection.fault.hits_bits else DEFAULT_RATE
    check_number("the rate to train against", aware_rate, 0, 1)
    given = as_dataset(X, y)
    if len(data := given.labelled()) < len(given):
        log.warning(f"Left out {len(given) - len(data):,} rows without a label.")
    splits = tuple(dict.fromkeys(split_seed if isinstance(split_seed, Sequence) else [split_seed]))
    entries = _entries(
        [methods] if isinstance(methods, str) else methods, settings or {}, f"{injection.fault}:{aware_rate:g}"
    )
    comparison = Comparison(
        injection=injection, out=Path(out).resolve() if out else None, device=device,
        data={one_line(data.name): data}, entries=entries, splits=splits,
    )  # fmt: skip
    return run_comparison(comparison, networks, trials, Execution(jobs, device, scheduler, shard))


def _entries(methods: Sequence[Method], settings: Mapping[str, Any], aware: str) -> dict[str, tuple[Method, dict]]:
    entries: dict[str, tuple[Method, dict]] = {}
    known: set[str] = set()
    for method in methods:
        hardened = isinstance(method, str) and method.endswith("+aware")
        if isinstance(method, str):
            check_choice("method", method, [*METHODS, *(f"{name}+aware" for name in METHODS)])
            method = method.removesuffix("+aware")
        trainer = trainer_for(method)
        label = trainer.method + ("+aware" if hardened or getattr(trainer, "aware", None) else "")
        if label in entries and entries[label][0] != method:
            raise InputError(f'two trainers are called "{label}". Give each a `method` of its own.')
        names = sorted(set(trainer.get_params()) - {"aware", *_NOT_SETTINGS})
        keys = {prefix + name: name for prefix in ("", f"{trainer.method}.", f"{label}.") for name in names}
        chosen = {name: settings[key] for key, name in keys.items() if key in settings}
        entries[label] = method, chosen | ({"aware": aware} if hardened else {})
        known |= keys.keys()
    for key in settings:
        check_choice("setting", key, sorted(known))
    return entries


def run_comparison(
    comparison: Comparison, networks: int, trials: int, execution: Execution, command: str = "compare"
) -> Results:
    """Train and sweep whatever of a comparison its folder lacks."""
    check_count("networks", networks, 1, limits.TRIALS)
    data, splits = comparison.data, comparison.splits
    if not comparison.entries or not splits:
        raise InputError("name at least one method and one split seed.")
    comparison.injection.check_trials(trials, networks * len(splits) * len(comparison.entries) * len(data))
    settings = {
        "command": command,
        "data": {name: each.fingerprint for name, each in data.items()},
        "methods": comparison.methods,
        "splits": splits,
        **comparison.injection.settings,
        "shard": execution.share,
    }
    rows = ", ".join(f"{len(each.split(splits[0])[1]):,} test rows of {name}" for name, each in data.items())
    shapes = {
        name: {"features": prod(each.X.shape[1:]), "classes": len(set(each.y)), "rows": len(each)}
        for name, each in data.items()
    }
    warnings = list(_classes_never_seen(comparison))
    for warning in warnings:
        log.warning(warning)
    notes = {"rows": rows, "shapes": shapes, "threads": 1, "device": comparison.device, "warnings": warnings}
    return run_campaign(comparison, new_run(settings, notes), execution, trials=trials, networks=networks)


def _classes_never_seen(comparison: Comparison) -> Iterator[str]:
    """A sentence for each split whose test rows have a class that its training rows lack."""
    for name, data in comparison.data.items():
        for split in comparison.splits:
            training, test = (data.y[rows] for rows in data.split(split))
            for words in never_seen(test, ~pd.Index(test).isin(np.unique(training))):
                yield f"In split {split} of {name}, {words}"
