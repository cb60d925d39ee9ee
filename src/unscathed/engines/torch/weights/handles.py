"""Where a module keeps its weights: each tensor as a group of sites, and the way back into the module."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.libraries.cells import NOT_SYNAPSES, is_cell
from unscathed.engines.torch.snapshot import borrowed
from unscathed.engines.torch.weights.references import Reference, held_tensors, joined, memory_of, overlap, view_of
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Float, Integer, Storage
from unscathed.support.errors import InputError

# A mapping of the module's, a key in it, and what goes there.
Place = tuple[Any, str, Any]


@dataclass(frozen=True, eq=False)
class WeightHandle:
    """One stored tensor. The module computes with (stored value − `zero`) × `scale`.

    Attributes
    ----------
    homes
        Each place that holds the tensor or a view of it. The first gave the group its name.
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
    homes: tuple[Reference, ...]
    like: torch.Tensor
    scale: Any = None
    zero: Any = None
    kept: torch.Tensor | None = None
    differs: bool = False

    @property
    def owner(self) -> nn.Module:
        return self.homes[0].module

    @property
    def trainable(self) -> bool:
        return self.group.kind.is_weight and isinstance(self.like, nn.Parameter) and self.like.is_floating_point()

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
        """What makes the module compute with `tensor`. Fill each place before asking for the next."""
        tensor = tensor.to_sparse(layout=self.like.layout) if self.like.layout != torch.strided else tensor
        for home in self.homes:
            yield home.holder, home.name, home.holding(tensor)

    def install(self, tensor: torch.Tensor) -> None:
        """Make a borrowed module compute with the result of `real`."""
        for holder, name, value in self.places(tensor):
            holder[name] = value

    def holding(self, values: np.ndarray) -> "WeightHandle":
        return replace(self, group=replace(self.group, values=values), differs=True)


class _Packed(WeightHandle):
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
        _repack(self.owner, _unpack(self.owner) | {self.homes[0].name: tensor})


class _Quantiser(WeightHandle):
    """The weights of a Brevitas layer. Its quantiser would round a fault away, so its result is replaced."""

    plain = False

    def places(self, tensor: torch.Tensor) -> Iterator[Place]:
        for layer, *_ in self.homes:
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


def _group(name: str, values: np.ndarray, storage: Storage) -> Group:
    return Group(name, Kind.SYNAPSE, values, storage, "bias" if "bias" in name.rpartition(".")[2] else "hidden")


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


def _packed_handles(prefix: str, layer: nn.Module) -> Iterator[WeightHandle]:
    for name, tensor in _unpack(layer).items():
        if tensor is None:
            continue
        values, storage = as_values(tensor.int_repr() if tensor.is_quantized else tensor)
        if tensor.is_quantized and tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            values = values - tensor.q_zero_point()
        yield _Packed(_group(joined(prefix, name), values, storage), (Reference(layer, name),), tensor.detach())


def _quantiser_handle(name: str, layer: Any) -> WeightHandle:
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
    homes = (Reference(layer, "weight"),)
    return _Quantiser(_group(name, codes.numpy(), storage), homes, layer.weight, scale, zero)


def _tensor_handle(prefix: str, layer: nn.Module, name: str, tensor: torch.Tensor) -> WeightHandle:
    if name == "weight" and getattr(getattr(layer, "weight_quant", None), "is_quant_enabled", False):
        return _quantiser_handle(joined(prefix, name), layer)
    homes, label, exists = (Reference(layer, name),), name, None
    dense = tensor.detach().to_dense()
    if name.endswith("_orig") and f"{name[:-5]}_mask" in layer._buffers:
        label, exists = name[:-5], layer.get_buffer(f"{name[:-5]}_mask")
    elif tensor.layout != torch.strided:
        exists = dense
    values, storage = as_values(dense)
    if exists is None:
        return WeightHandle(_group(joined(prefix, label), values, storage), homes, tensor)
    kept = torch.nonzero(exists.reshape(-1))[:, 0].cpu()
    group = _group(joined(prefix, label), values.reshape(-1)[kept.numpy()], storage)
    grid = np.divmod(kept.numpy(), prod(tensor.shape[1:]))
    return WeightHandle(replace(group, grid=grid), homes, tensor, kept=kept)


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


def _statistics(prefix: str, layer: nn.Module) -> Iterator[WeightHandle]:
    """A norm's running statistics. No fault of the catalogue hits them, but they move with their channel."""
    for name, tensor in layer._buffers.items():
        if name in ("running_mean", "running_var") and tensor is not None:
            group = Group(joined(prefix, name), Kind.STATISTIC, *as_values(tensor), "bias")
            yield WeightHandle(group, (Reference(layer, name),), tensor)


def _layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The named submodules, less the insides of eager int8 layers and of Brevitas's quantisers."""
    inside: tuple[str, ...] = ()
    for prefix, layer in module.named_modules():
        if f"{prefix}.".startswith(inside) or type(layer).__module__.startswith(("brevitas.core", "brevitas.proxy")):
            continue
        if _is_packed(layer):
            inside += (f"{prefix}." if prefix else "",)
        yield prefix, layer


def packed_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    """Copies of the weights of eager int8 layers, which are neither parameters nor buffers."""
    for _, layer in _layers(module):
        if _is_packed(layer):
            yield from (tensor for tensor in _unpack(layer).values() if tensor is not None)


class _Ties:
    """Handles by their memory, so that a tensor which lies within one becomes a further home of it."""

    def __init__(self) -> None:
        self.handles: dict[Reference, WeightHandle] = {}
        self._sharing: dict[int, list[Reference]] = {}

    def tie(self, place: Reference, tensor: torch.Tensor) -> bool:
        """Returns whether the tensor lies within a handle."""
        for first in self._sharing.get(memory_of(tensor), ()):
            handle = self.handles[first]
            # Brevitas lists a layer's weight among the tensors that its quantiser watches.
            if (handle.plain or not place.keys) and (view := view_of(tensor, handle.like)):
                if all(place[:3] != home[:3] for home in handle.homes):
                    self.handles[first] = replace(handle, homes=(*handle.homes, place._replace(view=view)))
                return True
        return False

    def add(self, handle: WeightHandle) -> None:
        sharing = self._sharing.setdefault(memory_of(handle.like), [])
        for other in map(self.handles.__getitem__, sharing):
            if overlap(handle.like, other.like):
                raise InputError(
                    f'"{handle.group.name}" and "{other.group.name}" share part of their memory, so a fault in one '
                    "would be a fault in the other. Make them slices of one parameter, or clone one of them."
                )
        sharing.append(handle.homes[0])
        self.handles[handle.homes[0]] = handle


def find_weights(module: nn.Module) -> dict[str, WeightHandle]:
    """Every weight and bias, by the name of its group. A tensor and its views are one."""
    layers, ties = list(_layers(module)), _Ties()
    weights = [(prefix, layer, *each) for prefix, layer in layers if not _is_packed(layer) for each in _weights(layer)]
    # The largest first, so that a slice finds the tensor that it is cut from.
    for prefix, layer, name, tensor in sorted(weights, key=lambda each: -each[3].numel()):
        if not ties.tie(Reference(layer, name), tensor):
            ties.add(_tensor_handle(prefix, layer, name, tensor))
    for layer in module.modules():
        for place, tensor in held_tensors(layer):
            ties.tie(place, tensor)
    found: list[WeightHandle] = []
    for prefix, layer in layers:
        if _is_packed(layer):
            found += _packed_handles(prefix, layer)
        else:
            own = (Reference(layer, name) for name in (*layer._parameters.keys(), *layer._buffers.keys()))
            found += [*(ties.handles[place] for place in own if place in ties.handles), *_statistics(prefix, layer)]
    return {handle.group.name: handle for handle in found}
