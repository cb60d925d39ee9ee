"""Other values, or another format, for a module's weights."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.faults.sites import Group
from unscathed.faults.storage import Float, Integer, Storage
from unscathed.support.errors import InputError


def parse_storage(text: str) -> Storage:
    if text in ("float16", "bfloat16"):
        return Float(text)
    match = re.fullmatch(r"int(\d\d?)(-sign-magnitude)?", str(text))
    if not match or not 2 <= int(match[1]) <= 16:
        raise InputError(
            f'unknown storage "{text}". Choose from: float16, bfloat16, int2 to int16, and '
            "int2-sign-magnitude to int16-sign-magnitude."
        )
    top = 2 ** (int(match[1]) - 1) - 1
    return Integer(-top, top, "sign-magnitude" if match[2] else "twos-complement")


def stored_as(handle: WeightHandle, storage: Storage, scale: float | None) -> WeightHandle:
    """A float tensor rounded to another format; for integers, symmetrically with one scale."""
    group = handle.group
    if group.role == "bias" or not handle.plain or isinstance(group.storage, Integer):
        return handle
    if isinstance(storage, Float):
        values, step = torch.tensor(group.values).to(getattr(torch, storage.name)).float().numpy(), None
    else:
        scale = scale or float(np.float32(max(map(abs, group.span)) / storage.high)) or 1.0
        codes = np.rint(group.values / scale).clip(storage.low, storage.high)
        values, step = np.asarray(codes, np.float32), torch.tensor(scale)
    return replace(handle, group=replace(group, values=values, storage=storage), scale=step, differs=True)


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
            array = storage.decode(storage.encode(array.reshape(-1))).astype(array.dtype).reshape(group.shape)
        elif np.any((array % 1 != 0) | (array < storage.low) | (array > storage.high)):
            raise InputError(f'"{name}" stores whole numbers from {storage.low} to {storage.high} only.')
        checked[name] = array
    return checked
