"""Faults of whole synapses."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from unscathed.faults.base import Fault
from unscathed.faults.damage import Edit
from unscathed.faults.sampling import as_indices, split_mask, uniform_at
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Integer
from unscathed.support.errors import InputError, check_count

_MOST_SCANNED_VALUES = 1024
_LARGE_MASK = 10_000


class SynapseDead(Fault):
    """The synapse is removed: it carries no event and weighs 0."""

    name = "synapse-dead"
    removes = "synapses"

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        return Edit(group.name, index, "remove")


class WeightRandom(Fault):
    """The weight takes any other storable value; a float, any value in its group's range."""

    name = "weight-random"

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        return Edit(group.name, index, "random", key=key)

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        storage = group.storage
        if not isinstance(storage, Integer) or storage.high - storage.low > _MOST_SCANNED_VALUES:
            raise self.unscannable(group)
        old = group.flat[index]
        return [Edit(group.name, index, "set", v + (v >= old)) for v in range(storage.low, storage.high)]


@dataclass(frozen=True, kw_only=True)
class WeightStuck(Fault):
    """The weight sticks at its group's "low" or "high" value, at "either" with even odds, or at a number."""

    name = "weight-stuck"
    at: str | float = "either"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.at not in ("low", "high", "either") and not isinstance(self.at, int | float):
            raise InputError(f'weight-stuck takes at=low, at=high, at=either or a number, not "{self.at}".')

    def _levels(self, group: Group) -> list[float]:
        if isinstance(self.at, str):
            low, high = group.span
            if low == high and isinstance(group.storage, Integer):
                # Sticking at the one value that all weights have would be no fault at all.
                low, high = group.storage.low, group.storage.high
            return {"low": [low], "high": [high], "either": [low, high]}[self.at]
        storage = group.storage
        if isinstance(storage, Integer) and not (storage.low <= self.at <= storage.high and self.at % 1 == 0):
            raise InputError(
                f'"{group.name}" stores whole numbers from {storage.low} to {storage.high}, '
                f"so it cannot stick at {self.at}."
            )
        return [float(self.at)]

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        levels = self._levels(group)
        if len(levels) == 1:
            return Edit(group.name, index, "set", levels[0])
        index = as_indices(index)
        return Edit(group.name, index, "set", np.take(levels, uniform_at(key, index) < 0.5))

    def edits(self, group: Group, index: np.ndarray, rate: float, key: int) -> list[Edit]:
        if self.at != "either" or index.dtype != np.bool_ or len(index) < _LARGE_MASK:
            return super().edits(group, index, rate, key)
        halves = zip(split_mask(np.uint64(key), index), self._levels(group), strict=True)
        return [Edit(group.name, half, "set", level) for half, level in halves]

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        return [Edit(group.name, index, "set", level) for level in self._levels(group)]


class WeightNoise(Fault):
    """Gaussian noise on every weight. The rate is its deviation over the group's largest magnitude."""

    name = "weight-noise"
    picks_sites = False

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        return Edit(group.name, index, "noise", rate * group.largest, key=key)


class DelayShift(Fault):
    """The delay is one step shorter or longer. At an end of its range it moves inward."""

    name = "delay-shift"
    kind = Kind.DELAY
    needs = "synapses with delays"

    def fits(self, group: Group) -> bool:
        return super().fits(group) and isinstance(group.storage, Integer)

    def _shift(self, group: Group, index: np.ndarray, later: np.ndarray | bool) -> Edit:
        assert isinstance(group.storage, Integer)
        old = group.flat[index]
        later = (later | (old <= group.storage.low)) & (old < group.storage.high)
        return Edit(group.name, index, "add", np.where(later, 1.0, -1.0))

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        index = as_indices(index)
        return self._shift(group, index, uniform_at(key, index) < 0.5)

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        return [self._shift(group, index, later) for later in (False, True)]


@dataclass(frozen=True, kw_only=True)
class _LineDead(Fault):
    """Every synapse on one line of a `tile` × `tile` crossbar is dead. Only lines in use are sites."""

    needs = "a matrix of synapses"
    scanned_as = "synapse-dead"
    # Which of `Group.ends` a line runs along: 0 for the targets, 1 for the sources.
    runs_along: ClassVar[int]
    tile: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("tile", self.tile)

    def fits(self, group: Group) -> bool:
        return super().fits(group) and (group.grid is not None or group.values.ndim > 1)

    def _lines(self, group: Group) -> tuple[np.ndarray, np.ndarray]:
        """Each synapse's line, and whether each line holds a weight other than 0."""
        if (self.name, self.tile) not in group.memo:
            ends = group.ends()
            along, across = ends[self.runs_along], ends[1 - self.runs_along]
            line = np.unique(across * (along.max() + 1) + along // self.tile, return_inverse=True)[1]
            group.memo[self.name, self.tile] = (
                line.astype(np.int32),
                np.bincount(line, group.flat != group.zero_at()) > 0,
            )
        return group.memo[self.name, self.tile]

    def size(self, group: Group) -> int:
        return len(self._lines(group)[1])

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        line, loaded = self._lines(group)
        dead = np.zeros(len(loaded), np.bool_)
        dead[index] = True
        return Edit(group.name, dead.take(line), "remove", altered=int(np.count_nonzero(dead & loaded)))

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        raise self.unscannable(group)


class RowDead(_LineDead):
    """A row, which carries one source neuron's signal into a tile, is dead."""

    name = "row-dead"
    removes = "lines"
    runs_along = 0


class ColumnDead(_LineDead):
    """A column, which collects a tile's sum for one target neuron, is dead."""

    name = "column-dead"
    removes = "lines"
    runs_along = 1
