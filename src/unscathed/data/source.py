"""The data source contract: samples in batches, which can be read again and again."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from unscathed.support.errors import InputError, check_count

TEST_SHARE = 0.33


class Batch(NamedTuple):
    """Consecutive samples of a source.

    Attributes
    ----------
    inputs
        An array or a DataFrame with a row a sample, or a tuple or a dict of such arrays.
    targets
        An array with a row a sample, or None.
    start, stop
        The samples' numbers run from `start` up to `stop`. A sample's random numbers follow from its number.
    """

    inputs: Any
    targets: np.ndarray | None
    start: int
    stop: int

    def part(self, start: int, stop: int) -> "Batch":
        """Some of the batch's rows, counted from its first."""

        def cut(rows: Any) -> Any:
            if isinstance(rows, dict):
                return {name: cut(each) for name, each in rows.items()}
            return tuple(map(cut, rows)) if isinstance(rows, tuple) else None if rows is None else rows[start:stop]

        return Batch(cut(self.inputs), cut(self.targets), self.start + start, min(self.stop, self.start + stop))


class Source(ABC):
    """Samples, with or without targets. Every pass over the batches gives the same samples in the same order.

    Attributes
    ----------
    y
        The targets of all samples in one array. It is None without targets, and where they are too large or too
        unlike in shape for one; `has_targets` tells which.
    test_rows
        The data's own test set, where it comes with one.
    fold
        Labels that are scored as another label, or not at all where that is None.
    target, header
        For a table: the label column, and all its columns in order.
    notes
        What was filled or left out in reading.
    """

    name: str
    y: Any
    test_rows: np.ndarray | None
    fold: Mapping[str, str | None]
    target: str | None
    header: tuple[str, ...]
    notes: tuple[str, ...]

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """All samples, in order, in batches that each fit in memory. Batches may differ in all their axes."""

    @abstractmethod
    def take(self, rows: np.ndarray) -> "Source":
        """The samples with these distinct numbers, renumbered from 0. One that streams may put them in its order."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that is the same for the same samples and targets, whatever held them and however they are cut."""

    @property
    def has_targets(self) -> bool:
        return self.y is not None

    @property
    def streams(self) -> bool:
        """Whether it is too large to keep in memory, so that each pass reads and prepares it again."""
        return False

    def split(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Training and test rows: the data's own, or those of `train_test_split(test_size=0.33)`."""
        check_count("the split seed", seed, 0, 2**32 - 1)
        if self.test_rows is not None:
            return np.setdiff1d(np.arange(len(self)), self.test_rows), self.test_rows
        if len(self) < 3:
            raise InputError(f"{self.name} has {len(self)} rows, too few to split into training and test rows.")
        # scikit-learn's own shuffle, without the second that importing it takes.
        order = np.random.RandomState(seed).permutation(len(self))
        cut = ceil(TEST_SHARE * len(self))
        return order[cut:], order[:cut]

    def describe(self) -> str:
        """One line that says what was read."""
        return f"Read {self.name}: " + "; ".join([f"{len(self):,} samples", *self.notes]) + "."
