"""Faults of single stored bits."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from unscathed.faults.base import Fault
from unscathed.faults.damage import Edit
from unscathed.faults.sampling import as_indices, by_word
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.support.errors import InputError


@dataclass(frozen=True, kw_only=True)
class BitFault(Fault):
    """`bits` selects positions, counted from the least significant: 7, 23-30 or 0+31."""

    operation: ClassVar[str]
    needs = "stored weights with those bits"
    hits_bits = True
    default_rates: ClassVar[tuple[float, ...]] = (0.0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)

    count: str = "binomial"
    bits: str | int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits is not None and not re.fullmatch(r"\d\d?(-\d\d?)?(\+\d\d?(-\d\d?)?)*", str(self.bits)):
            raise InputError(f'write bit positions as 7, 23-30 or 0+31, not "{self.bits}".')

    def bit_positions(self, group: Group) -> tuple[int, ...]:
        return tuple(self.positions(group).tolist())

    def at_bit(self, bit: int) -> Fault:
        return replace(self, bits=bit)

    def positions(self, group: Group) -> np.ndarray:
        stored = np.arange(group.word.bits)
        if self.bits is None or group.kind is Kind.CHECK:
            return stored
        spans = [[int(end) for end in span.split("-")] for span in str(self.bits).split("+")]
        return np.array([bit for bit in stored if any(min(s) <= bit <= max(s) for s in spans)], np.int64)

    def fits(self, group: Group) -> bool:
        return group.kind in (Kind.SYNAPSE, Kind.CHECK, Kind.THRESHOLD) and len(self.positions(group)) > 0

    def by_default(self, group: Group) -> bool:
        return super().by_default(group) and group.kind is not Kind.THRESHOLD

    def eligible(self, sites: Sites) -> list[Group]:
        """Like a bias, a threshold does not come along with the weights of a layer. It must be named."""
        groups = super().eligible(sites)
        return [g for g in groups if g.kind is not Kind.THRESHOLD or any(map(g.is_named, sites.patterns))] or groups

    def size(self, group: Group) -> int:
        return group.size * len(self.positions(group))

    def _on_bits(self, group: Group, words: np.ndarray, masks: np.ndarray | np.uint64) -> Edit:
        every = np.uint64(2**group.word.bits - 1)
        return Edit(group.name, words, self.operation, masks ^ every if self.operation == "and" else masks)

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        return self._on_bits(group, *by_word(as_indices(index), self.positions(group)))

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        return [self._on_bits(group, index, np.uint64(1 << int(bit))) for bit in self.positions(group)]


class BitFlip(BitFault):
    """The bit is inverted."""

    name = "bit-flip"
    operation = "xor"


class BitStuckAtZero(BitFault):
    """The bit reads 0."""

    name = "bit-stuck-0"
    operation = "and"


class BitStuckAtOne(BitFault):
    """The bit reads 1."""

    name = "bit-stuck-1"
    operation = "or"
