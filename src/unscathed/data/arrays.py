"""The inputs of a batch, which are one array or a tuple or a dict of arrays, each with a row a sample."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from unscathed.support.errors import InputError

# Data of up to MEMORY_BYTES is read once and kept. Larger data streams, in batches of BATCH_BYTES.
MEMORY_BYTES = 2**29
BATCH_BYTES = 2**25

# The inputs and the targets, or None, of some samples.
Samples = tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array on disk. Choosing rows reads nothing, and `np.asarray` reads those chosen by `read(rows)`."""

    read: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> "LazyArray":
        return replace(self, rows=self.rows[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(self.rows), dtype)


def as_array(values: Any) -> np.ndarray:
    """An array from a list, a sparse matrix or a torch tensor."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().to_dense()
        values = values.float() if "bfloat" in str(values.dtype) else values
    try:
        return np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    except ValueError as error:
        raise InputError(f"the data is not a rectangular array: {error}") from error


def parts(inputs: Any) -> list[Any]:
    """All the arrays in some inputs or `Samples`."""
    if isinstance(inputs, tuple | dict):
        return [part for each in (inputs.values() if isinstance(inputs, dict) else inputs) for part in parts(each)]
    return [] if inputs is None else [inputs]


def map_parts(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Inputs or `Samples` built like `first`, of `function` applied to the arrays in the same place of each."""
    if isinstance(first, dict):
        return {name: map_parts(function, first[name], *(each[name] for each in others)) for name in first}
    if isinstance(first, tuple):
        return tuple(map_parts(function, *place) for place in zip(first, *others, strict=True))
    return None if first is None else function(first, *others)


def row_count(inputs: Any) -> int:
    return len(parts(inputs)[0])


def byte_count(inputs: Any) -> int:
    return sum(8 * part.size if isinstance(part, pd.DataFrame) else part.nbytes for part in parts(inputs))


def row_shapes(inputs: Any) -> Any:
    """The shape of one sample in each array. Batches can be joined where this is equal."""
    return map_parts(lambda part: tuple(part.shape[1:]), inputs)


def take(inputs: Any, rows: np.ndarray | slice) -> Any:
    return map_parts(lambda part: part.iloc[rows] if isinstance(part, pd.DataFrame) else part[rows], inputs)


def is_lazy(inputs: Any) -> bool:
    return any(isinstance(part, LazyArray) for part in parts(inputs))


def loaded(inputs: Any) -> Any:
    return map_parts(lambda part: np.asarray(part) if isinstance(part, LazyArray) else part, inputs)


def is_small(size: float) -> bool:
    """Whether `size` bytes picked from streaming data may stay in memory, and leave room for its batches."""
    return size <= MEMORY_BYTES / 4


def join(pieces: Sequence[Any]) -> Any:
    """Several batches of inputs or of `Samples` as one."""

    def concatenate(*arrays: Any) -> Any:
        return pd.concat(arrays) if isinstance(arrays[0], pd.DataFrame) else np.concatenate(arrays)

    return pieces[0] if len(pieces) == 1 else map_parts(concatenate, *pieces)


def _batch_rows(inputs: Any) -> int:
    return max(1, BATCH_BYTES * row_count(inputs) // max(1, byte_count(inputs)))


def cut(inputs: Any) -> Iterator[Any]:
    """Inputs or `Samples` in pieces of at most BATCH_BYTES, or of one sample."""
    size = _batch_rows(inputs)
    return (loaded(take(inputs, slice(start, start + size))) for start in range(0, row_count(inputs), size))


def recut(pieces: Iterable[Any]) -> Iterator[Any]:
    """Pieces of any size as batches of about BATCH_BYTES. Only neighbours of one shape are joined."""
    for _, run in groupby(pieces, row_shapes):
        waiting: list[Any] = []
        count = size = 0
        for piece in run:
            size = size or _batch_rows(piece)
            while count + row_count(piece) >= size:
                yield join([*waiting, take(piece, slice(size - count))])
                piece, waiting, count = take(piece, slice(size - count, None)), [], 0
            if row_count(piece):
                waiting.append(piece)
                count += row_count(piece)
        if waiting:
            yield join(waiting)


def checksum(inputs: Any) -> int:
    """A quick check of whether a batch is as it was before."""
    value = 0
    for part in map(np.asarray, parts(inputs)):
        content: Any = repr(part.tolist()).encode() if part.dtype.hasobject else np.ascontiguousarray(part)
        value = zlib.crc32(content, zlib.crc32(str(part.shape).encode(), value))
    return value
