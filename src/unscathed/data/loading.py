"""DATA, whichever of its forms it has."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from unscathed.data.dataset import Dataset, as_dataset
from unscathed.data.speech.corpus import read_corpus
from unscathed.data.tables.reading import Expected, read_table
from unscathed.support import files, limits
from unscathed.support.errors import InputError, reading, unknown

BUILT_IN = {"iris": "load_iris", "wine": "load_wine", "cancer": "load_breast_cancer", "digits": "load_digits"}


def load_data(
    source: str | Path,
    *,
    target: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    expected: Expected | None = None,
    labelled: bool = True,
) -> Dataset:
    """Read a built-in set, a table, an .npz with X and y, or a folder of labelled speech.

    Parameters
    ----------
    target
        A table's label column, by name or by number from 1.
    ignore, keep
        Columns to leave out; columns to use although they look like row ids or mix numbers and text.
    expected
        The columns that a model wants.
    labelled
        False reads rows to predict, which need no labels.
    """
    path = Path(source)
    is_table = str(source) not in BUILT_IN and not path.is_dir() and path.suffix.lower() != ".npz"
    if not is_table and (target or ignore or keep):
        raise InputError(f"{source} is not a table, so it takes no --target, --ignore or --keep.")
    if str(source) in BUILT_IN:
        from sklearn import datasets

        bunch = getattr(datasets, BUILT_IN[str(source)])()
        return Dataset(bunch.data, bunch.target, str(source))
    if path.is_dir():
        return read_corpus(path)
    if not path.exists() and not path.suffix and len(path.parts) == 1:
        raise InputError(f"{unknown('data', source, BUILT_IN)} Or give the path of a file.")
    files.existing(path, limits.TEXT_BYTES if is_table else limits.ARRAY_BYTES)
    with reading(path, "table" if is_table else ".npz file"):
        return read_table(path, target, ignore, keep, expected, labelled) if is_table else _arrays(path, labelled)


def _arrays(path: Path, labelled: bool) -> Dataset:
    files.check_unpacked_size(path, limits.ARRAY_BYTES)
    with np.load(path, allow_pickle=False) as arrays:
        if "X" not in arrays or (labelled and "y" not in arrays):
            raise InputError(f"it must hold arrays X and y, but holds {', '.join(arrays) or 'none'}.")
        data = replace(as_dataset(arrays["X"], arrays["y"] if labelled else None), name=path.stem)
    if isinstance(data.X, np.ndarray) and data.X.dtype.kind == "f" and np.isinf(data.X).any():
        raise InputError(f"X is infinite in row {np.argwhere(np.isinf(data.X))[0, 0] + 1}. Mark a gap with NaN.")
    if labelled and data.y.ndim != 1:
        raise InputError(f"y must hold one label a row, but its shape is {data.y.shape}.")
    return data.labelled()
