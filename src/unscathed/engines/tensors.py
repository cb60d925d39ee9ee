"""Damage on tensors. Gradients flow through it, so evaluation and training share it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from unscathed.faults.damage import Edit, hit_mask
from unscathed.faults.editing import damaged
from unscathed.faults.signals import FORCING
from unscathed.faults.sites import Group


class _Substitute(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, master: torch.Tensor, used: torch.Tensor, slope: torch.Tensor | None) -> torch.Tensor:
        context.slope, context.shape = slope, master.shape
        return used.view_as(used)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return (
            (gradient if context.slope is None else gradient * context.slope).sum_to_size(context.shape),
            None,
            None,
        )


def substitute(master: torch.Tensor, used: torch.Tensor, slope: torch.Tensor | None = None) -> torch.Tensor:
    """`used` in the forward pass, with its gradient times `slope` going to `master`. It may stack several."""
    return _Substitute.apply(master, used, slope)


def slope_under(size: int, edits: Sequence[Edit]) -> np.ndarray:
    """1 where a damaged value still follows its master, 0 where it is removed, set or random."""
    return ~hit_mask(size, (edit for edit in edits if edit.operation in FORCING))


def under_edits(
    master: torch.Tensor,
    group: Group,
    edits: Sequence[Sequence[Edit]],
    stored: np.ndarray | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """`master` under each list of edits, stacked, with gradients flowing to the sites that still follow it.

    The edits act on the master's current values or, for a quantised one, on its `stored` codes, which
    are `scale` apart.
    """
    now = replace(group, values=(master.detach().cpu().numpy() if stored is None else stored).reshape(group.shape))

    def stacked(arrays: list[np.ndarray]) -> torch.Tensor:
        whole = np.stack(arrays) if len(arrays) > 1 else arrays[0]
        return torch.from_numpy(whole).to(master.device).view(len(arrays), *master.shape)

    used = stacked([damaged(now, each) for each in edits]).to(master.dtype)
    slope = stacked([slope_under(group.size, each) for each in edits]) if any(edits) else None
    return substitute(master, used if scale == 1 else used.mul_(scale), slope)
