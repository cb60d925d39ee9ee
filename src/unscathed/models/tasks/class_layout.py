"""Finding out how outputs stand for classes, from their shape and values and from those of the labels."""

from typing import NamedTuple

import numpy as np

from unscathed.data.source import Batch
from unscathed.models.decoders import threshold_for
from unscathed.models.tasks.task import Undamaged, padding_of
from unscathed.support.errors import InputError, check_count

OTHER_TASKS = 'For numbers, pass task="regression" (--task regression); for anything else, a measure of your own.'
# With fewer, a classifier may well have as many classes as features.
_MANY_OUTPUTS = 100


class Layout(NamedTuple):
    """Either the highest output along `axis` is the class, or each output above `threshold` says yes.

    With `one_hot`, the labels have that axis too.
    """

    axis: int | None = None
    threshold: float | None = None
    one_hot: bool = False


def find_layout(
    scores: Undamaged,
    *,
    labelled: bool,
    declared: bool,
    axis: int | None,
    multi_label: bool | None,
    threshold: float | None,
) -> Layout:
    """The one layout that fits every batch. `declared` says that the user has called this a classifier."""
    fitting: set[Layout] | None = None
    low, high, count, blank = np.inf, -np.inf, 0, False
    for batch, outputs in scores:
        if axis is not None:
            check_count(f"for outputs of shape {outputs.shape}, the axis", axis, 1 - outputs.ndim, outputs.ndim - 1)
        here = _with_labels(outputs, batch.targets) if labelled else _without_labels(outputs, batch, declared, axis)
        if multi_label and not labelled:
            here = {Layout()}
        if axis is not None:
            here = {each for each in here if each.axis == axis % outputs.ndim}
        if multi_label is not None:
            here = {each for each in here if (each.axis is None) == multi_label or outputs[0].size == 1}
        if not (fitting := here if fitting is None else fitting & here):
            labels = f"labels of shape {getattr(batch.targets, 'shape', ())}" if labelled else "data without labels"
            raise InputError(f"outputs of shape {outputs.shape} and {labels} do not show classes. {_remedy(labelled)}")
        blank |= any((np.asarray(batch.targets).sum(each.axis) == 0).any() for each in fitting if each.one_hot)
        if Layout() in fitting and len(finite := outputs[np.isfinite(outputs)]):
            low, high, count = min(low, finite.min()), max(high, finite.max()), count + len(finite)
    # Labels with a single 1 in every row are one-hot classes, and not several labels that happen to come alone.
    found = sorted(each for each in fitting or () if each.axis is not None)
    if len(found) > 1:
        raise InputError(
            f"the classes could lie along any of the axes {', '.join(str(each.axis) for each in found)} of the "
            "outputs. Say which, as in task=us.Classification(axis=1)."
        )
    if found and threshold is not None:
        if Layout() not in (fitting or ()):
            raise InputError(
                "a threshold is for outputs that each say yes or no, and here the highest output is the class. "
                "Leave it out, or pass output= a function that picks the one output."
            )
        found = []
    if found and blank and multi_label is None:
        raise InputError(
            "the labels are one-hot but for some that are all 0. Pass task=us.Classification(multi_label=False) to "
            "leave those out, or multi_label=True if each output says yes or no by itself."
        )
    return found[0] if found else Layout(threshold=threshold_for(low, high, count) if threshold is None else threshold)


def _remedy(labelled: bool) -> str:
    classifier = 'For a classifier, pass task="classification", or task=us.Classification(axis=...). '
    return OTHER_TASKS if labelled else classifier + OTHER_TASKS


def _with_labels(outputs: np.ndarray, labels: np.ndarray | None) -> set[Layout]:
    """A layout without an axis stands for outputs that each say yes or no."""
    assert labels is not None
    found, shape = set(), outputs.shape
    for axis in (axis for axis in range(1, len(shape)) if shape[axis] > 1 and axis in (1, len(shape) - 1)):
        if labels.shape in ((*shape[:axis], *shape[axis + 1 :]), (*shape[:axis], 1, *shape[axis + 1 :])):
            found.add(Layout(axis))
        elif labels.shape == shape and labels.dtype.kind in "biuf" and _is_one_hot(labels, axis):
            found.add(Layout(axis, one_hot=True))
    if _long_axes(labels) == _long_axes(outputs):
        found.add(Layout())
    return found


def _is_one_hot(labels: np.ndarray, axis: int) -> bool:
    """Whether there is at most a single 1 along the axis. Labels that are missing pass."""
    known = np.nan_to_num(labels)
    return bool(np.all(known.sum(axis=axis) <= 1) and np.all((known == 0) | (known == 1)))


def _long_axes(array: np.ndarray) -> list[int]:
    return [size for size in array.shape[1:] if size > 1]


def _without_labels(outputs: np.ndarray, batch: Batch, declared: bool, axis: int | None) -> set[Layout]:
    tokens = outputs.ndim == 3 and padding_of(batch, outputs.shape) is not None
    if axis is None and outputs.ndim == 3 and not tokens:
        # PyTorch has (samples, classes, steps) as well as (samples, steps, classes).
        return {Layout(axis) for axis in (1, 2) if outputs.shape[axis] > 1} if declared else set()
    axis = (2 if tokens else 1) if axis is None else axis % outputs.ndim
    # One output may be a quantity, and many that are shaped like the input are likely an image or an autoencoder's.
    many = outputs.ndim > 3 or (outputs.ndim == 2 and outputs.shape[1] >= _MANY_OUTPUTS)
    unsure = outputs.shape[axis] == 1 or (many and outputs.shape == getattr(batch.inputs, "shape", None))
    if unsure and not declared:
        return set()
    return {Layout(axis if outputs.shape[axis] > 1 else None)}
