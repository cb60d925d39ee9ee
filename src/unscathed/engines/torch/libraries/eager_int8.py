"""The eager int8 layers of `torch.ao`, whose weights lie packed for their kernels."""

from typing import Any

import torch

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.weights.handles import WeightHandle, as_values, weight_group
from unscathed.engines.torch.weights.references import Reference


class EagerInt8(Adapter):
    classes = ("torch.ao.nn.*",)

    def packed(self, layer: Any) -> dict[str, torch.Tensor]:
        return {name: each for name, each in _unpack(layer).items() if each is not None} if _is_packed(layer) else {}

    def handle(self, name: str, layer: Any, attribute: str, tensor: torch.Tensor) -> WeightHandle | None:
        if not _is_packed(layer):
            return None
        values, storage = as_values(tensor.int_repr() if tensor.is_quantized else tensor)
        if tensor.is_quantized and _has_one_scale(tensor):
            values = values - tensor.q_zero_point()
        return _PackedHandle(weight_group(name, values, storage), (Reference(layer, attribute),), tensor.detach())


class _PackedHandle(WeightHandle):
    plain = False

    def real(self, values: torch.Tensor) -> torch.Tensor:
        like, codes = self.like, self.spread(values)
        if not like.is_quantized:
            return codes
        # Rounding a whole multiple of the scale gives back the code.
        if _has_one_scale(like):
            scale, zero = like.q_scale(), like.q_zero_point()
            codes = (codes + zero).to(like.int_repr().dtype).float()
            return torch.quantize_per_tensor((codes - zero) * scale, scale, zero, like.dtype)
        scales, zeros, axis = like.q_per_channel_scales(), like.q_per_channel_zero_points(), like.q_per_channel_axis()
        real = ((codes.movedim(axis, -1) - zeros) * scales).movedim(-1, axis).float().contiguous()
        return torch.quantize_per_channel(real, scales, zeros, axis, like.dtype)

    def install(self, tensor: torch.Tensor) -> None:
        layer: Any = self.owner
        tensors = _unpack(layer) | {self.homes[0].name: tensor}
        if hasattr(layer, "get_weight") and hasattr(layer, "num_layers"):
            # This one replaces a submodule, so it needs a table of them that is not the user's.
            vars(layer)["_modules"] = layer._modules.copy()
            layer.set_weight_bias(tensors)
        elif hasattr(layer, "set_weight"):
            layer.set_weight(tensors["weight"])
        else:
            layer.set_weight_bias(tensors["weight"], tensors["bias"])


def _has_one_scale(tensor: torch.Tensor) -> bool:
    return tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric)


def _is_packed(layer: Any) -> bool:
    return "_packed_params" in vars(layer) or hasattr(layer, "set_weight_bias") or hasattr(layer, "set_weight")


def _unpack(layer: Any) -> dict[str, torch.Tensor | None]:
    if hasattr(layer, "get_weight"):
        return layer.get_weight() | layer.get_bias()
    return {"weight": layer.weight()} | ({"bias": layer.bias()} if hasattr(layer, "bias") else {})
