"""Whatever a user passes as X and y, as a data source."""

from typing import Any

from unscathed.data.dataset import as_dataset
from unscathed.data.source import Source


def as_source(X: Any, y: Any = None) -> Source:
    """A source from arrays, tensors, a DataFrame or a DataLoader."""
    return X if isinstance(X, Source) and y is None else as_dataset(X, y)
