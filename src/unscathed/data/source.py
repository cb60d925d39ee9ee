"""The data source contract: samples in batches, which can be read again and again."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unscathed.data import arrays
from unscathed.data.arrays import Samples, byte_count, checksum, join, parts, recut, row_count, row_shapes, take
from unscathed.data.fingerprint import fingerprint
from unscathed.data.labels import has_label
from unscathed.support.errors import InputError, check_count, listing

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
        inputs, targets = take(self[:2], slice(start, stop))
        return Batch(inputs, targets, self.start + start, min(self.stop, self.start + stop))


def numbered(pieces: Iterable[Samples]) -> Iterator[Batch]:
    """Pairs of inputs and targets as the batches of a source."""
    start = 0
    for inputs, targets in pieces:
        yield Batch(inputs, targets, start, start := start + row_count(inputs))


class Survey:
    """What a pass over some batches shows: their size, whether they have one shape, and their targets if small."""

    def __init__(self, name: str):
        self.name, self.length, self.bytes = name, 0, 0
        self.one_shape, self.has_targets = True, False
        self._targets: list[np.ndarray] | None = []
        self._target_bytes = 0

    def add(self, samples: Samples) -> None:
        form, shapes, targets = arrays.map_parts(np.ndim, samples), row_shapes(samples), samples[1]
        if not self.length:
            self._form, self._shapes, self.has_targets = form, shapes, targets is not None
        elif form != self._form:
            raise InputError(
                f"the batches of {self.name} are not built alike: the numbers of axes of (inputs, targets) are "
                f"{self._form} at first, but {form} from sample {self.length:,} on."
            )
        self.length += row_count(samples)
        self.bytes += byte_count(samples)
        self.one_shape &= shapes == self._shapes
        self._target_bytes += byte_count(targets)
        if (
            targets is None
            or shapes[1] != self._shapes[1]
            or (shapes[1] and not arrays.is_small(2 * self._target_bytes))
        ):
            self._targets = None
        elif self._targets is not None:
            self._targets.append(targets.copy())

    @property
    def y(self) -> np.ndarray | None:
        return join(self._targets) if self._targets else None


class Source(ABC):
    """Samples, with or without targets. Every pass over the batches gives the same samples in the same order.

    A subclass defines `__len__` and `batches`. All else has a default, and is overridden to be quicker.

    Attributes
    ----------
    test_rows
        The data's own test set, where it comes with one.
    fold
        Labels that are scored as another label, or not at all where that is None.
    target, header
        For a table: the label column, and all its columns in order.
    numbered_classes
        Where the labels are only places in a sorted list of class names, that list. The numbers mean nothing to a
        model with another number of classes.
    notes
        What was filled or left out in reading.
    """

    name: str = "data"
    test_rows: np.ndarray | None = None
    fold: Mapping[str, str | None] = {}
    target: str | None = None
    header: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    numbered_classes: tuple[str, ...] = ()

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """All samples, in order, in batches that each fit in memory. Batches may differ in all their axes."""

    def take(self, rows: np.ndarray) -> "Source":
        """The samples with these distinct numbers, renumbered from 0. A source that streams may sort them."""
        return Selection(self, rows)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is the same for the same samples and targets, whatever held them and however they are cut."""
        targets: Any = () if not self.has_targets else [self.y]
        if self.has_targets and self.y is None:
            targets = (batch.targets for batch in self.batches())
        return fingerprint(len(self), (batch.inputs for batch in self.batches()), targets)

    @cached_property
    def y(self) -> Any:
        """The targets of all samples in one array.

        It is None without targets, and where they are too large or too unlike in shape; `has_targets` tells which.
        """
        return self._survey.y

    @cached_property
    def has_targets(self) -> bool:
        return self.y is not None or self._survey.has_targets

    @cached_property
    def streams(self) -> bool:
        """Whether it is too large to keep in memory, so that each pass reads and prepares it again."""
        return self._survey.bytes > arrays.MEMORY_BYTES

    @cached_property
    def _survey(self) -> Survey:
        """A first pass, which also checks that the batches keep to this contract."""
        name, first = type(self).__name__, None
        survey = Survey(name)
        for batch in self.batches():
            if not isinstance(batch, Batch) or not all(
                isinstance(part, np.ndarray | pd.DataFrame) and part.ndim for part in parts(batch[:2]) or [None]
            ):
                raise InputError(f"{name}.batches() must give Batch(inputs, targets, start, stop) of NumPy arrays.")
            lengths = [len(part) for part in parts(batch[:2])]
            if batch.start != survey.length or set(lengths) != {batch.stop - batch.start} or not lengths[0]:
                raise InputError(
                    f"after {survey.length:,} samples, {name} gives a batch numbered from {batch.start:,} up to "
                    f"{batch.stop:,} whose arrays have {lengths} rows. Number the samples in order from 0."
                )
            first = first or (batch[:2], checksum(batch[:2]))
            survey.add(batch[:2])
        if survey.length != len(self) or not survey.length:
            raise InputError(
                f"{name} has the length {len(self):,}, and a pass over its batches gives {survey.length:,} samples. "
                "Both must be the number of samples, at least 1."
            )
        if first and checksum(first[0]) != first[1]:
            raise InputError(f"{name} fills the same arrays again for each batch, but batches are kept. Give copies.")
        if first and [checksum(batch[:2]) for batch in islice(self.batches(), 1)] != [first[1]]:
            raise changed_error(name, 0)
        return survey

    def labelled(self) -> "Source":
        """The data without its samples whose label is missing. A note says how many those were."""
        if self.y is None or self.y.ndim != 1 or (present := has_label(self.y)).all():
            return self
        if not present.any():
            raise InputError(f"no row of {self.name} has a label.")
        return self._only(np.flatnonzero(present), f"left out {np.sum(~present):,} rows without a label")

    def _only(self, rows: np.ndarray, note: str) -> "Source":
        kept = Selection(self, rows)
        kept.notes = (*self.notes, note)
        kept.test_rows = None if self.test_rows is None else np.flatnonzero(np.isin(rows, self.test_rows))
        return kept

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
        return f"Read {self.name}: " + "; ".join([", ".join(self._contents()), *self.notes]) + "."

    def _contents(self) -> list[str]:
        return [f"{len(self):,} samples", *self._targets_in_words()]

    def _targets_in_words(self, continuous: bool = False) -> list[str]:
        y = self.y
        if y is None:
            return ["a target array for each"] if self.has_targets else []
        if y.ndim > 1:
            return [f"targets of shape {y.shape[1:]}"]
        y = y[has_label(y)]
        if continuous or (y.dtype.kind == "f" and np.any(y % 1) and len(np.unique(y)) > min(20, len(y) // 5)):
            return [(f'target "{self.target}"' if self.target else "targets") + f" from {y.min():g} to {y.max():g}"]
        classes = np.unique(y.astype(str) if y.dtype.hasobject else y)
        where = f'label "{self.target}"' if self.target else "labels"
        return [f"{where} with {len(classes)} classes ({listing(classes, 6)})"]


class Selection(Source):
    """Some samples of another source, picked from its batches on each pass."""

    def __init__(self, source: Source, rows: np.ndarray):
        rows = np.arange(len(source))[rows]
        if not len(rows):
            raise InputError(f"{source.name} has no rows.")
        self._source, self._rows = source, np.sort(rows) if source.streams else rows
        self.name, self.fold, self.numbered_classes = source.name, source.fold, source.numbered_classes
        self.streams, self.has_targets = source.streams, source.has_targets
        self.y = None if source.y is None else source.y[self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    def batches(self) -> Iterator[Batch]:
        return numbered(self._ascending() if np.all(np.diff(self._rows) >= 0) else recut(self._in_any_order()))

    def _ascending(self) -> Iterator[Samples]:
        for batch in self._source.batches():
            first, last = self._rows.searchsorted([batch.start, batch.stop])
            if first < last:
                yield take(batch[:2], self._rows[first:last] - batch.start)
            if last == len(self):
                return

    def _in_any_order(self) -> Iterator[Samples]:
        batches = list(self._source.batches())
        owners = np.searchsorted([batch.stop for batch in batches], self._rows, "right")
        for run in np.split(np.arange(len(self)), np.flatnonzero(np.diff(owners)) + 1):
            batch = batches[owners[run[0]]]
            yield take(batch[:2], self._rows[run] - batch.start)


def changed_error(name: str, sample: int) -> InputError:
    return InputError(
        f"{name} gave other data when it was read again, in the batch that starts at sample {sample:,}. "
        "Every trial must see the same samples: turn off shuffling and random augmentation."
    )
