"""Weights for PyTorch's CPU kernel for 4-bit products, which takes them in an order of its own, two to a byte."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.references import Reference
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Integer

# The kernel computes with (code − 8) × scale + offset.
_MIDDLE = 8


@dataclass(frozen=True, eq=False)
class PackedInt4Handle(WeightHandle):
    patchable: ClassVar[bool] = False

    def real(self, values: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(values.view(self.group.shape).int(), 1)


def packed_int4_handle(
    name: str, homes: tuple[Reference, ...], packed: torch.Tensor, block: int, scales_and_offsets: torch.Tensor
) -> WeightHandle:
    """The kernel itself unpacks the codes, by multiplying with the identity. It takes no code between two others."""
    units = torch.zeros(scales_and_offsets.shape)
    units[..., 0] = 1
    codes = torch.ops.aten._weight_int4pack_mm_for_cpu(torch.eye(len(units) * block), packed, block, units).T + _MIDDLE
    scales, offsets = scales_and_offsets.float().unbind(-1)
    zero = (_MIDDLE - offsets / scales).nan_to_num(_MIDDLE).round().clamp(0, 15).T.repeat_interleave(block, 1)
    group = Group(name, Kind.SYNAPSE, codes.contiguous().numpy(), Integer(0, 15), zero=zero.numpy())
    return PackedInt4Handle(group, homes, packed)
