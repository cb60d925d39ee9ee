"""The parameters of a RISP processor."""

from dataclasses import dataclass, fields
from functools import cached_property
from math import ceil, floor, isfinite
from typing import NamedTuple

import numpy as np

from unscathed.faults.storage import ENCODINGS, Float, Integer, Storage
from unscathed.support import limits
from unscathed.support.errors import InputError, check_choice, check_count, check_number

# Discrete values stay far enough below 2^53 for float64 to add a million of them exactly.
_LARGEST_DISCRETE = 2**31 - 1


class InputRules(NamedTuple):
    """How an input becomes charge: scaled by `factor`, or looked up in a `table` of weights."""

    discrete: bool
    factor: float
    table: tuple[float, ...]

    def amounts(self, values: np.ndarray) -> np.ndarray:
        """The charge that inputs in 0..1 add."""
        if self.table:
            return _look_up(self.table, values * len(self.table))
        return np.floor(values * self.factor) if self.discrete else values * self.factor

    def raw_amounts(self, values: np.ndarray) -> np.ndarray:
        if np.isinf(values).any():
            raise InputError("raw inputs must be finite, or NaN for none.")
        if self.table and not 0 <= values.min(initial=0) <= values.max(initial=0) < len(self.table):
            raise InputError(f"a raw input must index the table of {len(self.table)} weights.")
        return _look_up(self.table, values) if self.table else values


def _look_up(table: tuple[float, ...], index: np.ndarray) -> np.ndarray:
    return np.take(np.array(table, np.float64), np.asarray(index, np.int64), mode="clip")


@dataclass(frozen=True)
class Processor:
    """Named as in TENNLab's `proc_params`, but for `encoding`. The defaults are RISP-127."""

    discrete: bool = True
    min_weight: float = -127
    max_weight: float = 127
    min_threshold: float = 0
    max_threshold: float = 127
    min_potential: float = -127
    max_delay: int = 127
    leak_mode: str = "none"
    threshold_inclusive: bool = True
    run_time_inclusive: bool = False
    fire_like_ravens: bool = False
    spike_value_factor: float | None = None
    weights: tuple[float, ...] = ()
    inputs_from_weights: bool = False
    encoding: str = "twos-complement"

    def __post_init__(self) -> None:
        check_choice("leak_mode", self.leak_mode, ("none", "all", "configurable"))
        check_choice("encoding", self.encoding, ENCODINGS)
        check_count("max_delay", self.max_delay, 1, limits.DELAY)
        for name in (each.name for each in fields(self) if each.type is bool):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        top = _LARGEST_DISCRETE if self.discrete else 1e100
        check_number("min_weight", self.min_weight, -top, top)
        check_number("max_weight", self.max_weight, self.min_weight, top)
        check_number("min_threshold", self.min_threshold, -top, top)
        check_number("max_threshold", self.max_threshold, self.min_threshold, top)
        check_number("min_potential", self.min_potential, -top, 0)
        check_number("spike_value_factor", self.factor, -top, top)
        if not all(map(isfinite, self.weights)) or list(self.weights) != sorted(self.weights):
            raise InputError("the table of weights must be finite and sorted.")
        if self.inputs_from_weights and not self.weights:
            raise InputError("inputs_from_weights needs a table of weights.")

    @property
    def factor(self) -> float:
        return self.max_weight if self.spike_value_factor is None else self.spike_value_factor

    @property
    def weight_storage(self) -> Storage:
        """With a table of weights, a synapse stores an index into it."""
        if self.weights:
            return Integer(0, len(self.weights) - 1)
        return (
            Integer(ceil(self.min_weight), floor(self.max_weight), self.encoding) if self.discrete else Float("float64")
        )

    @property
    def weight_range(self) -> tuple[float, float]:
        """The lowest and the highest value that a synapse stores: ints if it stores whole numbers, else floats."""
        if isinstance(storage := self.weight_storage, Integer):
            return storage.low, storage.high
        return float(self.min_weight), float(self.max_weight)

    @property
    def threshold_range(self) -> tuple[float, float]:
        """The same for a threshold."""
        low, high = float(self.min_threshold), float(self.max_threshold)
        return (ceil(low), floor(high)) if self.discrete else (low, high)

    def leaks(self, asked: np.ndarray) -> np.ndarray:
        """Whether each neuron leaks. What a network asks for counts only where the leak is configurable."""
        return np.where(self.leak_mode == "configurable", asked, self.leak_mode == "all")

    def delivered(self, stored: np.ndarray) -> np.ndarray:
        """The weights that stored values stand for. An index past the table reads its last entry."""
        return _look_up(self.weights, stored) if self.weights else stored

    def firing_levels(self, thresholds: np.ndarray) -> np.ndarray:
        """The charge at or above which a neuron fires. A discrete processor holds whole thresholds."""
        if self.discrete:
            return np.ceil(thresholds) if self.threshold_inclusive else np.floor(thresholds) + 1
        # Flipped bits can spell NaN, which no charge reaches.
        thresholds = np.where(np.isnan(thresholds), np.inf, thresholds)
        return thresholds if self.threshold_inclusive else thresholds + 1e-7

    @cached_property
    def input_rules(self) -> InputRules:
        return InputRules(self.discrete, self.factor, self.weights if self.inputs_from_weights else ())
