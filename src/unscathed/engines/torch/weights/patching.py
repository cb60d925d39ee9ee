"""A group's damaged values, and the tensor that they stand for, from trial to trial."""

from collections.abc import Sequence

import numpy as np
import torch

from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.faults.damage import Edit
from unscathed.faults.editing import WorkingCopy


class WorkingTensor:
    """Converting all of a group's codes costs as much as a small batch does, so a few changes are patched in."""

    def __init__(self, handle: WeightHandle, device: torch.device) -> None:
        self._copy, self._device = WorkingCopy(handle.group), device
        self._tensor: torch.Tensor | None = None
        # The sites that the last damage hit. None where they are too many to pick out.
        self._hit: list[np.ndarray] | None = None

    def damage(self, handle: WeightHandle, edits: Sequence[Edit]) -> tuple[int, torch.Tensor]:
        """Undo the last damage and apply this one. Returns how many sites changed, and the tensor."""
        altered, values = self._copy.damage(edits), self._copy.values
        # A mask counts as the whole group.
        few = 32 * sum(len(edit.index) for edit in edits) < len(values)
        hit, before = [edit.index for edit in edits] if few else None, self._hit
        if self._tensor is None or hit is None or before is None or not handle.patchable:
            # The old one goes first, so that memory never holds both.
            self._tensor = None
            self._tensor = handle.real(torch.from_numpy(values).to(self._device))
        elif self._tensor.data_ptr() != values.ctypes.data:
            for index in (*before, *hit):
                _patch(self._tensor.view(-1), handle, values, index)
        self._hit = hit
        return altered, self._tensor


def _patch(flat: torch.Tensor, handle: WeightHandle, values: np.ndarray, index: np.ndarray) -> None:
    places = torch.tensor(index, dtype=torch.int64)
    places = places if handle.kept is None else handle.kept[places]
    with np.errstate(all="ignore"):
        new = torch.from_numpy(values[index] * handle.scale_at(index)).to(flat.device, flat.dtype)
    if flat.element_size() == 1:
        # Float8 tensors cannot be indexed.
        flat, new = flat.view(torch.uint8), new.view(torch.uint8)
    flat.index_copy_(0, places.to(flat.device), new)
