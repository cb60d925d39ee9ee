"""Weights for PyTorch's CPU kernel for 4-bit products, which takes them in an order of its own, two to a byte."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.intercepting import changes_nothing
from unscathed.engines.torch.weights.references import Reference
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Integer

# The kernel computes with (code − 8) × scale + offset.
_MIDDLE = 8


class _WithRemainder(torch.Tensor):
    """Packed codes, and what the weights differ from them by. The kernel's result is put right by that.

    The offset is a float, so the 0 of a dead synapse is none of the codes.
    """

    packed: torch.Tensor
    rest: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, packed: torch.Tensor, rest: torch.Tensor) -> "_WithRemainder":
        self = torch.Tensor._make_wrapper_subclass(cls, packed.shape, dtype=packed.dtype, device=packed.device)
        self.packed, self.rest = packed, rest
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        codes = operators.parts_of(args, cls)[0]
        result = func(*operators.mapped(args, cls, lambda each: each.packed), **(kwargs or {}))
        if operators.name_of(func) != operators.PACKED_INT4:
            return codes if changes_nothing(func, codes.shape, getattr(result, "shape", torch.Size())) else result
        inputs, _, block, scales_and_offsets = args
        weights = codes.rest.T * scales_and_offsets[..., 0].repeat_interleave(block, 0)
        return (result + inputs.float() @ weights).to(result.dtype)


@dataclass(frozen=True, eq=False)
class PackedInt4Handle(WeightHandle):
    patchable: ClassVar[bool] = False

    def real(self, values: torch.Tensor) -> torch.Tensor:
        values = values.view(self.group.shape)
        codes = values.round().clamp(0, 15)
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        return packed if torch.equal(codes, values) else _WithRemainder(packed, values - codes)


def packed_int4_handle(
    name: str, homes: tuple[Reference, ...], packed: torch.Tensor, block: int, scales_and_offsets: torch.Tensor
) -> WeightHandle:
    """The kernel itself unpacks the codes, by multiplying with the identity."""
    units = torch.zeros(scales_and_offsets.shape)
    units[..., 0] = 1
    codes = torch.ops.aten._weight_int4pack_mm_for_cpu(torch.eye(len(units) * block), packed, block, units).T + _MIDDLE
    scales, offsets = scales_and_offsets.float().unbind(-1)
    zero = torch.where(scales != 0, _MIDDLE - offsets / scales, _MIDDLE).T.repeat_interleave(block, 1)
    group = Group(name, Kind.SYNAPSE, codes.contiguous().numpy(), Integer(0, 15), zero=zero.numpy())
    return PackedInt4Handle(group, homes, packed)
