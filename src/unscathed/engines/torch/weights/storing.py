"""Other values, or another format, for a module's weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from unscathed.engines.rounding import WeightFormat
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Float
from unscathed.support.broadcasting import narrowest
from unscathed.support.errors import InputError


def stored_as(handle: WeightHandle, form: WeightFormat, scales: Any = None) -> WeightHandle:
    """Float synapses rounded to another format. `scales` fixes their scale, or lists one for each target neuron."""
    group = handle.group
    if group.role == "bias" or not handle.plain or not isinstance(group.storage, Float) or group.storage.bits <= 8:
        return handle
    if np.ndim(scales):
        targets = group.ends()[0]
        if np.shape(scales) != (targets.max() + 1,):
            raise InputError(f'"{group.name}" has {targets.max() + 1} channels, and {np.size(scales)} scales.')
        scales = narrowest(np.asarray(scales, np.float32)[targets].reshape(group.shape))
    group, scale = form.rounded(group, scales)
    return replace(handle, group=group, scale=scale, differs=True)


def scales_of(handle: WeightHandle) -> float | list[float]:
    """The `scales` that make `stored_as` give this handle's."""
    assert handle.scale is not None
    if handle.scale.size == 1:
        return handle.scale.item()
    targets = handle.group.ends()[0]
    scales = np.ones(targets.max() + 1)
    scales[targets] = np.broadcast_to(handle.scale, handle.group.shape).reshape(-1)
    return scales.tolist()


def as_hashed(values: np.ndarray, form: WeightFormat | None) -> tuple:
    """What a fingerprint takes of a tensor. A matrix is rounded, so that it is the same after it has been saved."""
    if form is None or values.ndim < 2 or not np.isfinite(values).all():
        return values, None
    group, scale = form.rounded(Group("", Kind.SYNAPSE, values))
    # Adding 0 turns −0 into 0.
    return group.values + 0, None if scale is None else Float("bfloat16").nearest(scale)


def checked_values(groups: Mapping[str, Group], values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies of new values for some groups, refused unless the groups can store them."""
    checked = {}
    for name, given in values.items():
        if name not in groups:
            raise InputError(f'"{name}" is not one of this network\'s weights or biases.')
        group, array = groups[name], np.array(given, groups[name].values.dtype, order="C")
        if array.shape != group.shape:
            raise InputError(f'"{name}" has shape {group.shape}, so values of {array.shape} do not fit.')
        storage = group.storage
        if isinstance(storage, Float):
            array = storage.nearest(array) if storage.bits == 8 else array
            array = storage.decode(storage.encode(array.reshape(-1))).astype(array.dtype).reshape(group.shape)
        elif np.any(((array % 1 != 0) | (array < storage.low) | (array > storage.high)) & (array != group.zero)):
            raise InputError(f'"{name}" stores whole numbers from {storage.low} to {storage.high} only.')
        checked[name] = array
    return checked
