"""The `storage` option: float weights rounded to the format that a chip holds them in."""

import re
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from unscathed.faults.sites import Group
from unscathed.faults.storage import FLOAT8, Float, Integer, Storage
from unscathed.support.errors import InputError, listing

_HALVES = ("float16", "bfloat16")
_SCALED = re.compile(rf"(?:int(\d\d?)(-sign-magnitude)?|({'|'.join(FLOAT8)}))(?:-per-(channel|tensor))?")


@dataclass(frozen=True)
class WeightFormat:
    """Integer and float8 codes are symmetric about 0, with a scale for each target neuron or one `per_tensor`."""

    storage: Storage
    per_tensor: bool = False

    def rounded(self, group: Group, scale: Any = None) -> tuple[Group, np.ndarray | None]:
        """A group of float weights as codes, and the scale that these are multiplied by, which broadcasts to them.

        Unless it is given, the scale maps the largest weight that it serves to the largest code.
        16-bit floats have none.
        """
        storage = self.storage
        if isinstance(storage, Float) and storage.name in _HALVES:
            return replace(group, values=group.values.astype(storage.name).astype(np.float32), storage=storage), None
        if scale is None:
            top = storage.high if isinstance(storage, Integer) else float(ml_dtypes.finfo(storage.name).max)
            scale = (self._largest(group) / top).astype(np.float32)
            scale = np.where(scale > 0, scale, 1)
        scale = np.asarray(scale, np.float32)
        if scale.ndim not in (0, group.values.ndim) or not np.all(np.isfinite(scale) & (scale > 0)):
            raise InputError(f'"{group.name}" has no finite scale as {storage}. Are its weights finite?')
        steps = group.values / scale
        whole = isinstance(storage, Integer)
        codes = np.rint(steps).clip(storage.low, storage.high) if whole else storage.nearest(steps)  # type: ignore[union-attr]
        return replace(group, values=np.asarray(codes, np.float32), storage=storage), scale

    def _largest(self, group: Group) -> np.ndarray:
        """The largest magnitude among the weights that share a scale."""
        sizes, (target, groups, grouped) = np.abs(group.values), group.axes
        if self.per_tensor or (sizes.ndim < 2 and group.grid is None):
            return np.asarray(sizes.max(), np.float64)
        if group.grid is None and (groups == 1 or grouped == target):
            return sizes.max(tuple(set(range(sizes.ndim)) - {target}), keepdims=True).astype(np.float64)
        targets = group.ends()[0]
        np.maximum.at(largest := np.zeros(targets.max() + 1), targets, sizes.reshape(-1))
        return largest[targets].reshape(group.shape)


def parse_storage(text: str) -> WeightFormat:
    if text in _HALVES:
        return WeightFormat(Float(text))
    match = _SCALED.fullmatch(str(text))
    if not match or not 2 <= int(match[1] or 8) <= 16:
        raise InputError(
            f'unknown storage "{text}". Choose from: {listing(_HALVES)}, int2 to int16, int2-sign-magnitude to '
            f"int16-sign-magnitude, {listing(FLOAT8)}. Integers and float8 have a scale for each channel; "
            'add "-per-tensor" for one scale a tensor.'
        )
    bits, sign_magnitude, float8, scales = match.groups()
    if float8:
        return WeightFormat(Float(float8), scales == "tensor")
    top = 2 ** (int(bits) - 1) - 1
    return WeightFormat(
        Integer(-top, top, "sign-magnitude" if sign_magnitude else "twos-complement"), scales == "tensor"
    )
