"""Whatever a user passes as X and y, as a data source."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from unscathed.data import arrays
from unscathed.data.arrays import LazyArray, byte_count, is_small, map_parts
from unscathed.data.dataset import Dataset, as_dataset, as_rows
from unscathed.data.loaders.forms import (
    as_inputs,
    as_targets,
    check_batch,
    has_several_inputs,
    is_loader,
    split_targets,
)
from unscathed.data.loaders.gathering import Arrays, gather
from unscathed.data.loaders.mapped import lazy_if_mapped
from unscathed.data.source import Source
from unscathed.support.errors import InputError


def as_source(X: Any, y: Any = None) -> Source:
    """A source from arrays, a DataFrame, a tuple or a mapping of arrays, a loader, a dataset, or a source.

    Data that fits in memory is read once, and is a Dataset if its inputs are one array. Larger data streams.
    """
    if isinstance(X, np.ndarray) and y is None and X.nbytes <= arrays.MEMORY_BYTES:
        # Every prediction comes through here, so the usual case skips the questions below.
        return Dataset(as_rows(X))
    if isinstance(X, str | PathLike):
        raise InputError(f'X is the name "{X}", not data. Read it with load_data first.')
    if isinstance(X, Dataset):
        return as_dataset(X, y)
    if isinstance(X, Source) and y is None:
        # The default of this attribute comes from a first pass, which refuses a source that breaks the contract.
        _ = X.streams
        return X
    if isinstance(X, LazyArray):
        return Dataset(X, as_targets(y))
    if isinstance(X, Source) or is_loader(X, y):
        source = gather(X, y, arrays.MEMORY_BYTES)
        if isinstance(X, Source):
            source.name, source.test_rows, source.fold = X.name, X.test_rows, X.fold
    elif has_several_inputs(X, y):
        inputs, targets = split_targets(X) if isinstance(X, Mapping) and y is None else (as_inputs(X), y)
        source = Arrays(_on_disk_if_large(check_batch((inputs, as_targets(targets)))))
    else:
        data = as_dataset(X, y)
        inputs, targets = _on_disk_if_large((data.X, data.y))
        return Arrays((inputs, targets)) if isinstance(targets, LazyArray) else replace(data, X=inputs)
    if source.streams:
        return source
    first = next(source.batches())
    return as_dataset(source) if first.stop == len(source) and isinstance(first.inputs, np.ndarray) else source


def _on_disk_if_large(samples: arrays.Samples) -> arrays.Samples:
    if byte_count(samples) <= arrays.MEMORY_BYTES:
        return samples
    inputs, targets = samples
    keep_targets = targets is None or targets.ndim == 1 or is_small(2 * targets.nbytes)
    return map_parts(lazy_if_mapped, inputs), targets if keep_targets else lazy_if_mapped(targets)
