"""`torch.ao`: its eager int8 layers, whose weights lie packed for their kernels, and its quantisers for training."""

from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.weights.handles import WeightHandle, as_values
from unscathed.engines.torch.weights.references import Reference
from unscathed.faults.sites import Axes, Group, Kind
from unscathed.faults.storage import Float
from unscathed.support.errors import InputError


class EagerInt8(Adapter):
    classes = ("torch.ao.nn.*",)

    def packed(self, layer: Any) -> dict[str, torch.Tensor]:
        return {name: each for name, each in _unpack(layer).items() if each is not None} if _is_packed(layer) else {}

    def handle(self, name: str, layer: Any, attribute: str, tensor: torch.Tensor) -> WeightHandle:
        values, storage = as_values(tensor.int_repr() if tensor.is_quantized else tensor)
        if tensor.dtype == torch.quint4x2:
            raise InputError(f'"{name}" is packed in 4 bits, which PyTorch does not unpack exactly. Use 8 bits.')
        is_table = hasattr(layer, "num_embeddings")
        turned = is_table or getattr(layer, "transposed", False)
        axes = Axes(int(turned), getattr(layer, "groups", 1)) if tensor.ndim > 1 else Axes()
        role, zero = "hidden" if tensor.ndim > 1 else "bias", _zero(tensor) if tensor.is_quantized else 0
        if tensor.ndim > 1 and not tensor.is_quantized:
            # The layer hands out its half floats as float32.
            storage = Float("float16")
        group = Group(name, Kind.SYNAPSE, values, storage, role, zero=zero, axes=axes)
        return (_TableHandle if is_table else _PackedHandle)(group, (Reference(layer, attribute),), tensor.detach())


class FakeQuantize(Adapter):
    """The quantisers of training with `torch.ao` or pt2e. Their observers would go on learning in evaluation mode."""

    classes = ("torch.ao.*.FakeQuantizeBase", "torchao.*.FakeQuantizeBase")

    def clear_state(self, layer: Any) -> None:
        if not getattr(layer, "observer_enabled", torch.zeros(1)).any():
            return
        seen = getattr(getattr(layer, "activation_post_process", None), "min_val", torch.zeros(1))
        if layer.fake_quant_enabled.any() and not seen.isfinite().any():
            raise InputError("the module's quantisers have seen no data, so they have no scales. Run it once first.")
        layer.observer_enabled = torch.zeros_like(layer.observer_enabled)

    def is_site(self, layer: Any, attribute: str) -> bool:
        return False


def _zero(tensor: torch.Tensor) -> Any:
    """The zero point. That of an embedding is a float, and so lies between two codes."""
    if _has_one_scale(tensor):
        return tensor.q_zero_point()
    later_axes = tensor.ndim - tensor.q_per_channel_axis() - 1
    return tensor.q_per_channel_zero_points().float().view(-1, *[1] * later_axes).numpy()


class _PackedHandle(WeightHandle):
    patchable = False

    @cached_property
    def layers(self) -> frozenset[torch.nn.Module]:
        return frozenset(self.owner.modules())

    def real(self, values: torch.Tensor) -> torch.Tensor:
        like, codes = self.like, self.spread(values)
        if not like.is_quantized:
            return codes
        # Rounding a whole multiple of the scale gives back the code.
        if _has_one_scale(like):
            scale, zero = like.q_scale(), like.q_zero_point()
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
        elif hasattr(layer, "get_weight"):
            layer.set_weight_bias({"weight": tensors, "bias": tensors})
        elif hasattr(layer, "set_weight"):
            layer.set_weight(tensors["weight"])
        else:
            layer.set_weight_bias(tensors["weight"], tensors["bias"])


class _TableHandle(_PackedHandle):
    """An embedding's kernel takes no value between two codes, so the rows are looked up in floats."""

    def real(self, values: torch.Tensor) -> torch.Tensor:
        zeros, scales = self.like.q_per_channel_zero_points(), self.like.q_per_channel_scales()
        return ((self.spread(values) - zeros[:, None]) * scales[:, None]).float()

    def install(self, tensor: torch.Tensor) -> None:
        like, last = self.like, getattr(self.owner, "include_last_offset", None)
        scales, zeros = like.q_per_channel_scales(), like.q_per_channel_zero_points()
        super().install(torch.quantize_per_channel(tensor, scales, zeros, 0, like.dtype))

        def forward(indices: torch.Tensor, offsets: Any = None, per_sample_weights: Any = None) -> torch.Tensor:
            if last is None:
                return functional.embedding(indices, tensor)
            # The kernel sums each bag, whatever the layer's mode.
            return functional.embedding_bag(
                indices, tensor, offsets, mode="sum", per_sample_weights=per_sample_weights, include_last_offset=last
            )

        vars(self.owner)["forward"] = forward


def _has_one_scale(tensor: torch.Tensor) -> bool:
    return tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric)


def _is_packed(layer: Any) -> bool:
    settable = "_packed_params" in vars(layer) or hasattr(layer, "set_weight_bias") or hasattr(layer, "set_weight")
    return settable and not isinstance(getattr(layer, "weight", None), torch.Tensor)


def _unpack(layer: Any) -> dict[str, torch.Tensor | None]:
    if hasattr(layer, "get_weight"):
        return layer.get_weight() | layer.get_bias()
    return {"weight": layer.weight()} | ({"bias": layer.bias()} if hasattr(layer, "bias") else {})
