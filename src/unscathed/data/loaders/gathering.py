"""A first pass over a loader, which keeps its samples if they fit in memory and else makes a stream of them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from unscathed.data import arrays
from unscathed.data.arrays import Samples, byte_count, checksum, cut, is_lazy, is_small, join, loaded, recut, take
from unscathed.data.loaders.forms import as_targets, from_either, from_list, from_samples
from unscathed.data.source import Batch, Source, Survey, changed_error, numbered
from unscathed.support.errors import InputError
from unscathed.support.progress import advance

# Starts a pass over some data.
Reader = Callable[[], Iterable[Samples]]


class Arrays(Source):
    """Samples of one shape, in any number of arrays that are in memory or on disk."""

    def __init__(self, samples: Samples):
        self._samples, targets = samples, samples[1]
        if not len(self):
            raise InputError("data has no rows.")
        self.has_targets, self.y = targets is not None, None if is_lazy(targets) else targets
        self.streams = is_lazy(samples) or byte_count(samples) > arrays.MEMORY_BYTES

    def __len__(self) -> int:
        return arrays.row_count(self._samples)

    def batches(self) -> Iterator[Batch]:
        return numbered(cut(self._samples) if self.streams else [self._samples])

    def take(self, rows: np.ndarray) -> Source:
        samples = take(self._samples, rows)
        chosen = Arrays(loaded(samples) if is_small(byte_count(samples)) else samples)
        chosen.name, chosen.fold = self.name, self.fold
        return chosen


class HeldBatches(Source):
    """Batches in memory, as they came."""

    streams = False

    def __init__(self, pieces: Iterable[Samples]):
        self._batches = list(numbered(pieces))

    def __len__(self) -> int:
        return self._batches[-1].stop

    def batches(self) -> Iterator[Batch]:
        return iter(self._batches)

    def split(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        # In a shuffled order, few neighbours would have one shape and share a batch.
        training, test = super().split(seed)
        return np.sort(training), np.sort(test)


class Stream(Source):
    """Data that is read again on each pass, and refused if it differs from the first pass."""

    streams = True

    def __init__(self, read: Reader, survey: Survey, checksums: list[int]):
        self._read, self._survey, self._checksums = read, survey, checksums
        self.y, self.has_targets = as_targets(survey.y), survey.has_targets

    def __len__(self) -> int:
        return self._survey.length

    def batches(self) -> Iterator[Batch]:
        pieces = self._checked()
        return numbered(recut(pieces) if self._survey.one_shape else (each for piece in pieces for each in cut(piece)))

    def _checked(self) -> Iterator[Samples]:
        start = 0
        for piece, expected in zip_longest(self._read(), self._checksums):
            if piece is None or checksum(piece) != expected:
                raise changed_error("the data, which is too large to keep in memory,", start)
            stop = start + arrays.row_count(piece)
            yield piece if self.y is None else (piece[0], self.y[start:stop])
            start = stop

    def take(self, rows: np.ndarray) -> Source:
        chosen = super().take(rows)
        if not is_small(self._survey.bytes * len(chosen) / len(self)):
            return chosen
        pieces = [batch[:2] for batch in chosen.batches()]
        held = Arrays(join(pieces)) if self._survey.one_shape else HeldBatches(pieces)
        held.name, held.fold = self.name, self.fold
        return held


def gather(X: Any, y: Any, memory: int) -> Source:
    """Read a loader, a dataset or an iterable once. What takes at most `memory` bytes is kept."""
    read, length, notes = _reader(X, y)
    if (y := as_targets(y)) is not None:
        read = partial(_with_targets, read, y)
    survey = Survey("the data")
    checksums: list[int] = []
    held: list[Samples] | None = []
    for number, piece in enumerate(_not_empty(read)):
        survey.add(piece)
        # Data that is plainly going to be too large does not fill the memory first.
        foreseen = survey.bytes * (length or 0) / survey.length if survey.one_shape and number > 1 else 0
        if held is not None and survey.bytes <= memory and foreseen <= 2 * memory:
            held.append(piece)
        elif isinstance(X, Iterator):
            raise InputError(
                f"X is a generator, which can be read only once, and it gives more than the {memory / 2**20:,.0f} MB "
                "that are kept in memory. Pass a DataLoader, or an object whose __iter__ starts again."
            )
        else:
            checksums += map(checksum, [*(held or ()), piece])
            held = None
        if length:
            advance("Reading data", min(survey.length, length), length)
    if not survey.length:
        raise InputError("the data gives no samples." + isinstance(X, Iterator) * " A generator can be read only once.")
    source: Source
    if held is None:
        source = Stream(partial(_not_empty, read), survey, checksums)
    elif survey.one_shape:
        inputs, targets = join(held)
        source = Arrays((inputs, as_targets(targets)))
        source.streams = False
    else:
        y = as_targets(survey.y)
        source = HeldBatches(held if y is None else ((b.inputs, y[b.start : b.stop]) for b in numbered(held)))
    source.notes = tuple(notes)
    return source


def _reader(X: Any, y: Any) -> tuple[Reader, int | None, list[str]]:
    """How to make a pass over X, its number of samples where that is known, and notes on how it is read."""
    if isinstance(X, Source):
        return partial(_inputs_alone, X), len(X), list(X.notes)
    # Whoever passes something of torch's has imported it.
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(X, torch_data.DataLoader):
        if type(X).__iter__ is not torch_data.DataLoader.__iter__:
            # Its own __iter__ may change the batches, so that it cannot be gone round.
            return partial(from_either, X), None, ["drop_last may have left out samples"] * X.drop_last
        from unscathed.data.loaders.torch_loaders import OrderedLoader

        loader = OrderedLoader(X)
        if y is not None and loader.reordered:
            raise InputError("the loader shuffles, so the order of y is unclear. Let its dataset give the targets.")
        return loader.__iter__, loader.length, loader.notes
    if torch_data and isinstance(X, torch_data.IterableDataset):
        return partial(from_samples, X), None, []
    if hasattr(X, "__iter__") and not (torch_data and isinstance(X, torch_data.Dataset)):
        return partial(from_list if isinstance(X, list | tuple) else from_either, X), None, []
    if not hasattr(X, "__len__"):
        raise InputError(f"{type(X).__name__} has no __len__, so its number of samples is unknown. Give it one.")
    return partial(_by_index, X), len(X), []


def _by_index(dataset: Any) -> Iterator[Samples]:
    return from_samples(dataset[index] for index in range(len(dataset)))


def _not_empty(read: Reader) -> Iterator[Samples]:
    return filter(arrays.row_count, read())


def _inputs_alone(source: Source) -> Iterator[Samples]:
    return ((batch.inputs, None) for batch in source.batches())


def _with_targets(read: Reader, y: np.ndarray) -> Iterator[Samples]:
    stop = 0
    for inputs, targets, start, stop in numbered(read()):
        if targets is not None:
            raise InputError("the data has targets of its own, so it is unclear what y is for. Leave out one of them.")
        if stop <= len(y):
            yield inputs, y[start:stop]
    if stop != len(y):
        raise InputError(f"the data has {stop:,} samples but y has {len(y):,} labels.")
