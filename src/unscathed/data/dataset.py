"""Rows with labels, and how they are split."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from unscathed.data.labels import has_label, label_names
from unscathed.data.source import Batch, Source
from unscathed.data.speech.frames import Frames
from unscathed.support.errors import InputError, listing
from unscathed.support.identity import digest


@dataclass(frozen=True, eq=False)
class Dataset(Source):
    """Rows `X` in memory (an array, a DataFrame or speech frames), and their targets `y`."""

    X: Any
    y: Any = None
    name: str = "data"
    test_rows: np.ndarray | None = None
    fold: dict[str, str | None] = field(default_factory=dict)
    target: str | None = None
    header: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.X) == 0:
            raise InputError(f"{self.name} has no rows.")
        if self.y is not None and len(self.y) != len(self.X):
            raise InputError(f"{self.name} has {len(self.X):,} rows but {len(self.y):,} labels.")

    def __len__(self) -> int:
        return len(self.X)

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same values and labels, whatever file or container held them."""
        if isinstance(self.X, Frames):
            parts: list[Any] = [self.X.features, self.X.rows]
        elif isinstance(self.X, pd.DataFrame):
            numbers = self.X.select_dtypes(["number", "bool"])
            parts = [numbers.to_numpy(np.float64, na_value=np.nan)]
            parts += [self.X[name].astype(object).fillna("").tolist() for name in self.X if name not in numbers]
        else:
            parts = [self.X.astype(np.float64, copy=False) if self.X.ndim == 2 else self.X]
        return digest(*parts, self.y if self.y is None or self.y.ndim > 1 else label_names(self.y).tolist())

    def batches(self) -> Iterator[Batch]:
        yield Batch(self.X, self.y, 0, len(self))

    def take(self, rows: np.ndarray) -> "Dataset":
        labels = None if self.y is None else self.y[rows]
        return Dataset(take(self.X, rows), labels, self.name, fold=self.fold)

    def labelled(self) -> "Dataset":
        """The data without its rows that have no label. A note says how many those were."""
        if self.y is None or self.y.ndim != 1 or (present := has_label(self.y)).all():
            return self
        if not present.any():
            raise InputError(f"no row of {self.name} has a label.")
        rows = np.flatnonzero(present)
        return replace(
            self,
            X=take(self.X, rows),
            y=np.array(self.y[rows].tolist()),
            test_rows=None if self.test_rows is None else np.flatnonzero(np.isin(rows, self.test_rows)),
            notes=(*self.notes, f"left out {len(self) - len(rows):,} rows without a label"),
        )

    def describe(self) -> str:
        """One line that says what was read."""
        parts = [f"{len(self):,} rows", f"{prod(self.X.shape[1:]):,} features"]
        if self.y is not None:
            classes = np.unique(self.y)
            where = f'label "{self.target}"' if self.target else "labels"
            parts.append(f"{where} with {len(classes)} classes ({listing(classes, 6)})")
        return f"Read {self.name}: " + "; ".join([", ".join(parts), *self.notes]) + "."


def take(X: Any, rows: np.ndarray | slice) -> Any:
    return X.iloc[rows] if isinstance(X, pd.DataFrame) else X[rows]


def blocks(X: Any) -> Iterator[np.ndarray]:
    """Rows as flat float arrays, a few at a time, so that lazy data never stands whole in memory."""
    size = max(1, 2**21 // int(np.prod(X.shape[1:])))
    for start in range(0, len(X), size):
        block = np.asarray(X[start : start + size], np.float64)
        yield block.reshape(len(block), -1)


def as_array(values: Any) -> np.ndarray:
    """An array from a list, a sparse matrix or a torch tensor."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
    try:
        return np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    except ValueError as error:
        raise InputError(f"the data is not a rectangular array: {error}") from error


def as_rows(X: Any) -> Any:
    if isinstance(X, pd.DataFrame | Frames):
        return X
    rows = as_array(X)
    if rows.ndim < 2:
        raise InputError(f"X needs a row a sample, but its shape is {rows.shape}. For one sample, pass [x].")
    return pd.DataFrame(rows).infer_objects() if rows.dtype.kind in "OUS" and rows.ndim == 2 else rows


def _inputs_and_labels(batch: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        found = f"{len(batch)} items" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
        raise InputError(f"a DataLoader must give (inputs, labels), but a batch of this one is {found}.")
    return as_array(batch[0]), as_array(batch[1])


def as_dataset(X: Any, y: Any = None) -> Dataset:
    """A Dataset from arrays, tensors, a DataFrame, or a DataLoader of (inputs, labels) batches.

    Given with a Dataset, `y` replaces its labels.
    """
    if isinstance(X, Dataset) and y is None:
        return X
    if y is None and hasattr(X, "batch_sampler"):
        batches = [_inputs_and_labels(batch) for batch in X]
        X, y = (np.concatenate(side) for side in zip(*batches, strict=True))
    labels = None if y is None else as_array(y)
    if labels is not None and labels.dtype.kind == "U" and isinstance(y, list | tuple):
        # NumPy has turned any NaN among the texts into the text "nan".
        labels = np.array(y, object) if pd.isna(np.array(y, object)).any() else labels
    if labels is not None and labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    return replace(X, y=labels) if isinstance(X, Dataset) else Dataset(as_rows(X), labels)
