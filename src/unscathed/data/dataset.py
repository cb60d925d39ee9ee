"""One table or array of inputs with its targets, which is what trainers take."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, cast

import numpy as np
import pandas as pd

from unscathed.data import arrays
from unscathed.data.arrays import LazyArray, as_array, byte_count, cut, is_lazy, is_small, loaded, row_shapes, take
from unscathed.data.labels import label_names
from unscathed.data.loaders.forms import as_targets, has_several_inputs, is_loader
from unscathed.data.loaders.gathering import gather
from unscathed.data.source import Batch, Source, numbered
from unscathed.data.speech.frames import Frames
from unscathed.support import limits
from unscathed.support.errors import InputError
from unscathed.support.identity import digest


@dataclass(frozen=True, eq=False)
class Dataset(Source):
    """Rows `X` (an array, a DataFrame, speech frames or an array on disk), and their targets `y`.

    `continuous` says that the targets were read as quantities, though they may be whole numbers.
    """

    X: Any
    y: Any = None
    name: str = "data"
    test_rows: np.ndarray | None = None
    fold: dict[str, str | None] = field(default_factory=dict)
    target: str | None = None
    header: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    numbered_classes: tuple[str, ...] = ()
    continuous: bool = False

    def __post_init__(self) -> None:
        if len(self.X) == 0:
            raise InputError(f"{self.name} has no rows.")
        if self.y is not None and len(self.y) != len(self.X):
            raise InputError(f"{self.name} has {len(self.X):,} rows but {len(self.y):,} labels.")

    def __len__(self) -> int:
        return len(self.X)

    @cached_property
    def fingerprint(self) -> str:
        if not isinstance(self.X, Frames):
            return super().fingerprint
        labels = self.y if self.y is None or self.y.ndim > 1 else label_names(self.y).tolist()
        return digest(self.X.features, self.X.rows, labels)

    @cached_property
    def has_targets(self) -> bool:
        return self.y is not None

    @cached_property
    def streams(self) -> bool:
        # Frames are never gathered whole, and what is prepared from them is smaller.
        return is_lazy(self.X) or byte_count(self.X) > arrays.MEMORY_BYTES * (8 if isinstance(self.X, Frames) else 1)

    def batches(self) -> Iterator[Batch]:
        return numbered(cut((self.X, self.y)) if self.streams else [(self.X, self.y)])

    def take(self, rows: np.ndarray) -> "Dataset":
        X, y = take((self.X, self.y), rows)
        X = loaded(X) if is_small(byte_count(X)) else X
        return replace(self, X=X, y=y, test_rows=None, target=None, header=(), notes=())

    def labelled(self) -> "Dataset":
        return cast(Dataset, super().labelled())

    def _only(self, rows: np.ndarray, note: str) -> "Dataset":
        return replace(
            self,
            X=take(self.X, rows),
            y=np.array(self.y[rows].tolist()),
            test_rows=None if self.test_rows is None else np.flatnonzero(np.isin(rows, self.test_rows)),
            notes=(*self.notes, note),
        )

    def _contents(self) -> list[str]:
        features = f"{prod(self.X.shape[1:]):,} features"
        return [f"{len(self):,} rows", features, *self._targets_in_words(self.continuous)]


def blocks(X: Any) -> Iterator[np.ndarray]:
    """Rows as flat float arrays, a few at a time, so that lazy data never stands whole in memory."""
    size = max(1, 2**21 // prod(X.shape[1:]))
    for start in range(0, len(X), size):
        block = np.asarray(X[start : start + size], np.float64)
        yield block.reshape(len(block), -1)


def as_rows(X: Any) -> Any:
    if isinstance(X, pd.DataFrame | Frames):
        return X
    rows = as_array(X)
    if rows.ndim < 2:
        raise InputError(f"X needs a row a sample, but its shape is {rows.shape}. For one sample, pass [x].")
    return pd.DataFrame(rows).infer_objects() if rows.dtype.kind in "OUS" and rows.ndim == 2 else rows


def as_dataset(X: Any, y: Any = None) -> Dataset:
    """A Dataset from whatever gives one array of inputs: an array, a tensor, a DataFrame, a loader or a source.

    Given with a Dataset, `y` replaces its labels.
    """
    if isinstance(X, Dataset):
        return X if y is None else replace(X, y=as_targets(y), numbered_classes=())
    if is_loader(X, y):
        X, y = gather(X, y, limits.ARRAY_BYTES), None
    if isinstance(X, LazyArray) or (isinstance(X, Source) and X.streams):
        raise InputError("the data is too large for one array in memory. Use fewer or smaller samples.")
    if isinstance(X, Source):
        pieces = [batch[:2] for batch in X.batches()]
        if any(row_shapes(piece) != row_shapes(pieces[0]) for piece in pieces):
            raise InputError("the samples differ in shape, but this takes one array. Pad them to one length.")
        inputs, targets = arrays.join(pieces)
        if not isinstance(inputs, tuple | dict):
            targets = as_targets(targets if y is None else y)
            return Dataset(as_rows(inputs), targets, X.name, X.test_rows, dict(X.fold), X.target, X.header, X.notes)
    if isinstance(X, Source) or (has_several_inputs(X, y) and not _are_vectors(X)):
        raise InputError("the data has several inputs for each sample, but this takes one array. Join them.")
    return Dataset(as_rows(X), as_targets(y))


def _are_vectors(X: Any) -> bool:
    return isinstance(X, tuple) and all(len(each.shape) == 1 for each in X)
