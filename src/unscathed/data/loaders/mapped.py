"""A memory-mapped array, read so that its pages do not pile up in the memory of the process."""

import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from unscathed.data import arrays
from unscathed.data.arrays import LazyArray, checksum
from unscathed.support.errors import InputError


@dataclass(frozen=True)
class _MappedFile:
    """Where an array lies in a file. Another process gets this in place of the values."""

    path: str
    stamp: tuple[int, int]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if _stamp(self.path) != self.stamp:
            raise InputError(f"{self.path} has changed since it was first read. Every trial must see the same data.")
        values, order = np.empty((len(rows), *self.shape[1:]), self.dtype), np.argsort(rows)
        # The pages that were touched are given back with the mapping, so each mapping serves a short stretch.
        stretches = rows[order] * abs(self.strides[0]) // arrays.BATCH_BYTES
        for places in np.split(order, np.flatnonzero(np.diff(stretches)) + 1):
            whole = np.ndarray(self.shape, self.dtype, np.memmap(self.path, mode="r"), self.offset, self.strides)
            values[places] = whole[rows[places]]
        return values


def _stamp(path: str) -> tuple[int, int] | None:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.isfile(path) else None


def lazy_if_mapped(array: Any) -> Any:
    """A LazyArray for an np.memmap, or a view of one, that its file can give again. Otherwise the array itself."""
    root = array
    while isinstance(getattr(root, "base", None), np.ndarray):
        root = root.base
    # A copy-on-write mapping may hold changes that the file lacks.
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap) or root.mode == "c":
        return array
    if not root.filename or not (stamp := _stamp(path := os.path.abspath(root.filename))):
        return array
    offset = root.offset + array.ctypes.data - root.ctypes.data
    read = _MappedFile(path, stamp, offset, array.shape, array.strides, array.dtype)
    ends = np.array([0, len(array) - 1])
    if stamp[0] < root.offset + root.nbytes or checksum(read(ends)) != checksum(array[ends]):
        # Another file has taken its name.
        return array
    return LazyArray(read, np.arange(len(array)), array.shape[1:], array.dtype)
