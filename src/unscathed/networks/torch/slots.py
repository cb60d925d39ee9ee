"""Where a module keeps its weights: each tensor as a group of sites, and the way back into the module."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from unscathed.faults.sites import Group
from unscathed.faults.storage import Float, Integer, Storage
from unscathed.networks.torch.cells import NOT_SYNAPSES, is_cell
from unscathed.networks.torch.loan import borrowed
from unscathed.support.errors import InputError

# A mapping of the module's, a key in it, and what goes there.
Place = tuple[Any, str, Any]


@dataclass(frozen=True, eq=False)
class Slot:
    """One stored tensor. The module computes with (stored value − `zero`) × `scale`.

    Attributes
    ----------
    homes
        Each submodule and attribute that holds the tensor, and whether it holds the transpose.
    like
        The module's own tensor, which gives the shape and the type.
    kept
        For a pruned tensor, the flat positions of the weights that exist.
    differs
        Whether the undamaged values differ from the module's own.
    """

    # Whether a state dict can hold the values as an ordinary tensor.
    plain: ClassVar[bool] = True

    group: Group
    homes: tuple[tuple[nn.Module, str, bool], ...]
    like: torch.Tensor
    scale: Any = None
    zero: Any = None
    kept: torch.Tensor | None = None
    differs: bool = False

    @property
    def owner(self) -> nn.Module:
        return self.homes[0][0]

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """From one number a site, on the last axis, to the tensor's shape."""
        if self.kept is not None:
            whole = values.new_zeros(*values.shape[:-1], self.like.numel())
            values = whole.index_copy(-1, self.kept.to(values.device), values)
        return values.reshape((*values.shape[:-1], *self.like.shape))

    def real(self, values: torch.Tensor) -> torch.Tensor:
        """The tensor that flat stored values stand for. Plain floats are not copied."""
        values = self.spread(values)
        if self.zero is not None:
            values = values - self.zero.to(values.device)
        if self.scale is not None:
            values = values * self.scale.to(values.device)
        return values.to(self.like.dtype)

    def places(self, tensor: torch.Tensor) -> Iterator[Place]:
        tensor = tensor.to_sparse(layout=self.like.layout) if self.like.layout != torch.strided else tensor
        for module, name, transposed in self.homes:
            holder = next((each for each in (module._parameters, module._buffers) if name in each), vars(module))
            yield holder, name, tensor.mT if transposed else tensor

    def install(self, tensor: torch.Tensor) -> None:
        """Make a borrowed module compute with the result of `real`."""
        for holder, name, value in self.places(tensor):
            holder[name] = value

    def holding(self, values: np.ndarray) -> "Slot":
        return replace(self, group=replace(self.group, values=values), differs=True)


class _Packed(Slot):
    """The weights of an eager int8 layer, which lie packed for its kernel."""

    plain = False

    def real(self, values: torch.Tensor) -> torch.Tensor:
        like = self.like
        if not like.is_quantized:
            return self.spread(values)
        if like.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            codes = (self.spread(values) + like.q_zero_point()).to(like.int_repr().dtype)
            return torch._make_per_tensor_quantized_tensor(codes, like.q_scale(), like.q_zero_point())
        grid = like.q_per_channel_scales(), like.q_per_channel_zero_points(), like.q_per_channel_axis()
        return torch._make_per_channel_quantized_tensor(self.spread(values).to(like.int_repr().dtype), *grid)

    def install(self, tensor: torch.Tensor) -> None:
        layer, name, _ = self.homes[0]
        _repack(layer, _unpack(layer) | {name: tensor})


class _Quantiser(Slot):
    """The weights of a Brevitas layer. Its quantiser would round a fault away, so its result is replaced."""

    plain = False

    def places(self, tensor: torch.Tensor) -> Iterator[Place]:
        for layer, _, _ in self.homes:
            quantiser: Any = layer.weight_quant

            def forward(weight: Any, *rest: Any, layer: Any = layer, inner: Any = quantiser.forward) -> Any:
                result = inner(weight, *rest)
                return result.set(value=tensor) if weight.data_ptr() == layer.weight.data_ptr() else result

            yield vars(quantiser), "forward", forward


def as_values(tensor: torch.Tensor) -> tuple[np.ndarray, Storage]:
    """A tensor's values and their format. Float32 and float64 on the CPU are not copied."""
    tensor = tensor.detach().cpu()
    if not tensor.is_floating_point():
        span = torch.iinfo(tensor.dtype)
        return tensor.numpy().astype(np.float64 if span.bits > 16 else np.float32), Integer(
            max(span.min, -(2**31)), min(span.max, 2**31 - 1)
        )
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in ("float16", "bfloat16", "float32", "float64"):
        raise InputError(f"weights of type {name} are not supported. Convert them to float16 or int8.")
    return (tensor.float() if tensor.element_size() < 4 else tensor).numpy(), Float(name)


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _group(name: str, values: np.ndarray, storage: Storage) -> Group:
    return Group(name, "synapse", values, storage, "bias" if "bias" in name.rpartition(".")[2] else "hidden")


def _is_packed(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.ao.nn.") and (
        "_packed_params" in vars(layer) or hasattr(layer, "set_weight_bias") or hasattr(layer, "set_weight")
    )


def _unpack(layer: Any) -> dict[str, torch.Tensor | None]:
    if hasattr(layer, "get_weight"):
        return layer.get_weight() | layer.get_bias()
    return {"weight": layer.weight()} | ({"bias": layer.bias()} if hasattr(layer, "bias") else {})


def _repack(layer: Any, tensors: dict[str, Any]) -> None:
    if hasattr(layer, "get_weight") and hasattr(layer, "num_layers"):
        # This one replaces a submodule, so it needs a table of them that is not the user's.
        vars(layer)["_modules"] = layer._modules.copy()
        layer.set_weight_bias(tensors)
    elif hasattr(layer, "set_weight"):
        layer.set_weight(tensors["weight"])
    else:
        layer.set_weight_bias(tensors["weight"], tensors["bias"])


def _packed_slots(prefix: str, layer: nn.Module) -> Iterator[Slot]:
    for name, tensor in _unpack(layer).items():
        if tensor is None:
            continue
        values, storage = as_values(tensor.int_repr() if tensor.is_quantized else tensor)
        if tensor.is_quantized and tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            values = values - tensor.q_zero_point()
        yield _Packed(_group(joined(prefix, name), values, storage), ((layer, name, False),), tensor.detach())


def _quantiser_slot(name: str, layer: Any) -> Slot:
    with borrowed(layer), torch.no_grad():
        weight = layer.quant_weight()
    if not hasattr(weight, "int"):
        raise InputError(f'"{name}" has a Brevitas quantiser that is not an integer one, which is needed.')
    scale, zero, bits = weight.scale.detach().cpu(), weight.zero_point.detach().cpu(), int(weight.bit_width)
    codes = torch.round(weight.value.detach().cpu() / scale + zero).float()
    if bits == 1 and weight.signed:
        # Binary weights are ±scale, stored as 1 and 0.
        codes, scale, zero, storage = (codes > 0).float(), 2 * scale, torch.tensor(0.5), Integer(0, 1)
    elif weight.signed:
        top = 2 ** (bits - 1) - 1
        storage = Integer(-top - (not layer.weight_quant.is_narrow_range), top)
    else:
        storage = Integer(0, 2**bits - 1)
    homes = ((layer, "weight", False),)
    return _Quantiser(_group(name, codes.numpy(), storage), homes, layer.weight, scale, zero)


def _tensor_slot(prefix: str, layer: nn.Module, name: str, tensor: torch.Tensor) -> Slot:
    if name == "weight" and getattr(getattr(layer, "weight_quant", None), "is_quant_enabled", False):
        return _quantiser_slot(joined(prefix, name), layer)
    homes, label, exists = ((layer, name, False),), name, None
    dense = tensor.detach().to_dense()
    if name.endswith("_orig") and f"{name[:-5]}_mask" in layer._buffers:
        label, exists = name[:-5], layer.get_buffer(f"{name[:-5]}_mask")
    elif tensor.layout != torch.strided:
        exists = dense
    values, storage = as_values(dense)
    if exists is None:
        return Slot(_group(joined(prefix, label), values, storage), homes, tensor)
    kept = torch.nonzero(exists.reshape(-1))[:, 0].cpu()
    group = _group(joined(prefix, label), values.reshape(-1)[kept.numpy()], storage)
    grid = np.divmod(kept.numpy(), prod(tensor.shape[1:]))
    return Slot(replace(group, grid=grid), homes, tensor, kept=kept)


def _weights(layer: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its own parameters, and the buffers in which hand-quantised layers keep their weights."""
    frozen = [
        (name, tensor)
        for name, tensor in layer._buffers.items()
        if tensor is not None and re.fullmatch(r"(\w*_|q)?weights?(_q|_int8?)?", name) and tensor.ndim > 1
    ]
    for name, tensor in [*layer._parameters.items(), *frozen]:
        if tensor is not None and nn.parameter.is_lazy(tensor):
            raise InputError("the module has lazy layers that have no weights yet. Run it once first.")
        if tensor is None or tensor.dtype == torch.bool or (is_cell(layer) and name in NOT_SYNAPSES):
            continue
        if tensor.is_complex() or tensor.is_meta or tensor.is_quantized:
            raise InputError(f'"{name}" of {type(layer).__name__} is not a tensor of plain real numbers.')
        if tensor.numel():
            yield name, tensor


def _statistics(prefix: str, layer: nn.Module) -> Iterator[Slot]:
    """A norm's running statistics. No fault of the catalogue hits them, but they move with their channel."""
    for name, tensor in layer._buffers.items():
        if name in ("running_mean", "running_var") and tensor is not None:
            group = Group(joined(prefix, name), "statistic", *as_values(tensor), "bias")
            yield Slot(group, ((layer, name, False),), tensor)


def _memory(tensor: torch.Tensor) -> tuple:
    if tensor.layout != torch.strided:
        return (id(tensor),)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def find_slots(module: nn.Module) -> dict[str, Slot]:
    """Every weight and bias, by the name of its group. Tensors that share their memory are one."""
    slots: dict[str, Slot] = {}
    seen: dict[tuple, str] = {}
    inside: tuple[str, ...] = ()

    def tie(layer: nn.Module, name: str, tensor: torch.Tensor) -> bool:
        twin = seen.get(_memory(tensor))
        matrix = tensor.ndim == 2 and tensor.layout == torch.strided
        first = twin or (seen.get(_memory(tensor.mT)) if matrix else None)
        if first and (home := (layer, name, not twin)) not in slots[first].homes:
            slots[first] = replace(slots[first], homes=(*slots[first].homes, home))
        return first is not None

    for prefix, layer in module.named_modules():
        if f"{prefix}.".startswith(inside) or type(layer).__module__.startswith(("brevitas.core", "brevitas.proxy")):
            continue
        if _is_packed(layer):
            inside += (f"{prefix}." if prefix else "",)
            slots |= {slot.group.name: slot for slot in _packed_slots(prefix, layer)}
            continue
        for name, tensor in _weights(layer):
            if not tie(layer, name, tensor):
                slot = _tensor_slot(prefix, layer, name, tensor)
                slots[slot.group.name], seen[_memory(tensor)] = slot, slot.group.name
        slots |= {slot.group.name: slot for slot in _statistics(prefix, layer)}
    # A view that is kept as a buffer or a plain attribute must see the damage too.
    for layer in module.modules():
        for name, value in [*layer._buffers.items(), *vars(layer).items()]:
            if isinstance(value, torch.Tensor):
                tie(layer, name, value)
    return slots
