"""What a sample or a batch holds: which part is the target, and which axis runs over the samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from unscathed.data.arrays import Samples, as_array, map_parts, parts, recut
from unscathed.data.source import Source
from unscathed.support.errors import InputError, listing

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_SAMPLES = "If each item is one sample, pass DataLoader(X)."
_TIME_FIRST = (
    "Put the samples on the first axis, as pad_sequence(batch_first=True) does. "
    "For a module that takes time first, add from_torch(time_first=True)."
)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "toarray")


def _has_axes(value: Any) -> bool:
    return _is_array(value) and len(getattr(value, "shape", ())) > 0


def has_several_inputs(X: Any, y: Any) -> bool:
    """Whether X is a mapping or a tuple of arrays. A tuple with an entry for each label is rows, as a list is."""
    if isinstance(X, tuple) and X and all(map(_has_axes, X)):
        return y is None or len(y) != len(X) or len(y) == X[0].shape[0]
    return isinstance(X, Mapping)


def is_loader(X: Any, y: Any) -> bool:
    """Whether X gives samples or batches one after another, and is not itself rows."""
    if isinstance(X, Source | Mapping | str | bytes) or _is_array(X):
        return False
    if not isinstance(X, list | tuple):
        return hasattr(X, "__iter__") or hasattr(X, "__getitem__")
    first = X[0] if X else None
    if not isinstance(first, list | tuple) or not any(map(_holds_arrays, first)):
        return isinstance(first, Mapping)
    if not all(map(_has_axes, first)) or len({tuple(each.shape) for each in first}) > 1:
        # Lists of lists of arrays stack into rows too.
        return not all(isinstance(each, list | tuple) for each in first)
    if y is None:
        raise InputError(
            "each entry of the list X holds arrays of one shape, so it could be a row, a sample or a batch. Pass "
            "np.array(X) for rows, DataLoader(X) for samples, or DataLoader(X, batch_size=None) for batches."
        )
    return False


def _holds_arrays(value: Any) -> bool:
    return (
        _has_axes(value)
        or isinstance(value, Mapping)
        or (isinstance(value, list | tuple) and any(map(_has_axes, value)))
    )


def as_targets(y: Any) -> np.ndarray | None:
    """The targets of all samples as an array. A single column is a value a sample."""
    if y is None:
        return None
    targets = as_array(y)
    if not targets.ndim:
        raise InputError(f"y needs an entry for each sample, but it is one {type(y).__name__}.")
    if targets.dtype.kind == "U" and isinstance(y, list | tuple) and pd.isna(np.array(y, object)).any():
        # NumPy has turned the NaN among the texts into the text "nan".
        targets = np.array(y, object)
    return targets[:, 0] if targets.shape[1:] == (1,) else targets


def _numbers(value: Any, what: str) -> np.ndarray:
    listed = isinstance(value, list | tuple)
    if listed and any(map(_is_array, value)) and not all(isinstance(each, np.generic) for each in value):
        raise InputError(
            f"{what} is a {type(value).__name__} of {len(value)} arrays, not one array. Stack or pad them; "
            "a dataset should give a tensor there, since a DataLoader turns lists inside out."
        )
    try:
        array = as_array(value) if listed or _is_array(value) or isinstance(value, Number | str) else np.array(None)
    except InputError:
        raise InputError(f"{what} holds lists of unlike lengths. Pad them to one length.") from None
    if array.dtype.kind in "biufc" or (what == "the target" and array.dtype.kind in "US"):
        return array
    found = (
        "text" if array.dtype.kind in "US" else "records" if array.dtype.names else f"of type {type(value).__name__}"
    )
    raise InputError(f"{what} is {found}, not an array of numbers. Turn it into one, or leave it out.")


def as_inputs(inputs: Any) -> Any:
    """One input, or a tuple, a list or a mapping of them, as an array, a tuple or a dict of arrays."""
    if isinstance(inputs, Mapping):
        if not inputs:
            raise InputError("the data holds no inputs.")
        return {name: _numbers(value, f'the input "{name}"') for name, value in inputs.items()}
    if isinstance(inputs, list | tuple) and any(map(_has_axes, inputs)):
        return tuple(_numbers(value, f"input {place}") for place, value in enumerate(inputs, 1))
    return _numbers(inputs, "the input")


def split_targets(piece: Any) -> Samples:
    """The inputs and the targets, or None, of one sample or one batch."""
    targets = None
    if isinstance(piece, tuple) or (isinstance(piece, list) and not all(isinstance(each, Number) for each in piece)):
        if len(piece) not in (1, 2):
            raise InputError(
                f"the data gives {len(piece)} items at a time, and any of them could be the target. Give (inputs, "
                "targets), where the inputs may be a tuple or a dict of several."
            )
        piece, targets = piece if len(piece) == 2 else (piece[0], None)
    if isinstance(piece, Mapping) and targets is None and (keys := [key for key in TARGET_KEYS if key in piece]):
        if len(keys) > 1:
            raise InputError(f"the data has the entries {listing(keys)}, and either could be the target. Keep one.")
        targets, piece = piece[keys[0]], {name: value for name, value in piece.items() if name != keys[0]}
        if len(piece) == 1:
            # Its name is the dataset's, such as "image", and need not be the model's.
            (piece,) = as_inputs(piece).values()
    return as_inputs(piece), None if targets is None else _numbers(targets, "the target")


def _shapes(samples: Samples) -> str:
    """The shape of each array, in words."""
    inputs, targets = samples
    if isinstance(inputs, dict):
        named = {f'"{name}"': part for name, part in inputs.items()}
    elif isinstance(inputs, tuple):
        named = {f"input {place}": part for place, part in enumerate(inputs, 1)}
    else:
        named = {"the input": inputs}
    named["the target"] = targets
    return listing(f"{name} has shape {part.shape}" for name, part in named.items() if part is not None)


def time_first_error(samples: Samples) -> InputError:
    return InputError(f"the data has time first, and its samples on the second axis: {_shapes(samples)}. {_TIME_FIRST}")


def check_batch(samples: Samples, size: int | None = None) -> Samples:
    """Refuse a batch unless each of its arrays has a row a sample. `size` is the number of samples, if known."""
    shapes, targets = [part.shape for part in parts(samples)], samples[1]
    if targets is not None and targets.ndim == 1:
        # A collate function may drop or multiply samples, and one label for each shows how many are left.
        size = len(targets)
    elif size is None:
        size = shapes[-1][0] if shapes[-1] else 0
    if wrong := [shape for shape in shapes if shape[:1] != (size,)]:
        if all(shape[1:2] == (size,) for shape in wrong):
            raise time_first_error(samples)
        raise InputError(
            f"each array needs a row for each of {size:,} samples on its first axis, but {_shapes(samples)}."
        )
    if isinstance(samples[0], np.ndarray) and samples[0].ndim < 2:
        raise InputError(
            f"the input needs a row a sample, but in a batch {_shapes(samples)}. Give the inputs first, and the "
            "targets second."
        )
    return samples


def from_batch(batch: Any, size: int | None = None) -> Samples:
    """A checked copy of a batch. A loader may fill the same memory again for its next one."""
    return map_parts(np.array, check_batch(split_targets(batch), size))


def from_samples(items: Iterable[Any]) -> Iterator[Samples]:
    """Single samples as batches. Neighbours of one shape share a batch, and nothing is padded."""
    singles = (map_parts(lambda part: np.array(part)[None], split_targets(item)) for item in items)
    return map(check_batch, recut(singles))


def _is_one_sample(piece: Any) -> bool:
    """Whether this cannot be a batch, which has a target for each sample and a second axis in some input."""
    inputs, targets = split_targets(piece)
    axes = [part.ndim for part in parts(inputs)]
    if min(axes) == 0 or (targets is not None and targets.ndim == 0):
        return True
    # Several vectors of one length are the columns of a batch, or else the tokens of a text with its mask.
    several = not isinstance(inputs, np.ndarray) and len({len(part) for part in parts((inputs, targets))}) == 1
    if max(axes) == 1 and targets is not None and several:
        raise InputError(
            f"it is unclear whether the data gives samples or batches: {_shapes((inputs, targets))}. {_SAMPLES}"
        )
    return max(axes) == 1


def from_either(pieces: Iterable[Any]) -> Iterator[Samples]:
    """Batches from `pieces`. Those count as batches already, unless the first can only be a single sample."""
    pieces = iter(pieces)
    for first in pieces:
        if _is_one_sample(first):
            yield from from_samples(chain([first], pieces))
            return
        try:
            yield from_batch(first)
        except InputError as error:
            raise InputError(f"{error} {_SAMPLES}") from None
        yield from map(from_batch, pieces)


def from_list(pieces: Sequence[Any]) -> Iterator[Samples]:
    """`from_either` for a list. Sequences of unlike length, with a target for each step, would pass for batches."""
    if not _is_one_sample(pieces[0]):
        shapes = [parts(split_targets(piece))[0].shape for piece in pieces]
        if len({shape[:1] for shape in shapes[:-1]}) > 1 and len({shape[1:] for shape in shapes}) == 1:
            raise InputError(
                "the arrays in the list X have unlike lengths, so each could be one sequence or one batch. "
                f"{_SAMPLES} For batches, pass DataLoader(X, batch_size=None)."
            )
    return from_either(pieces)
