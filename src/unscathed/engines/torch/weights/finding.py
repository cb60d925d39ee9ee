"""Finding every weight and bias that a module stores."""

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.libraries.known import adapter_of
from unscathed.engines.torch.weights.handles import WeightHandle, as_values, weight_group
from unscathed.engines.torch.weights.references import Reference, held_tensors, joined, memory_of, overlap, view_of
from unscathed.faults.sites import Group, Kind
from unscathed.support.errors import InputError


def _tensor_handle(prefix: str, layer: nn.Module, name: str, tensor: torch.Tensor) -> WeightHandle:
    if special := adapter_of(layer).handle(joined(prefix, name), layer, name, tensor):
        return special
    homes, label, exists = (Reference(layer, name),), name, None
    dense = tensor.detach().to_dense()
    if name.endswith("_orig") and f"{name[:-5]}_mask" in layer._buffers:
        label, exists = name[:-5], layer.get_buffer(f"{name[:-5]}_mask")
    elif tensor.layout != torch.strided:
        exists = dense
    values, storage = as_values(dense)
    if exists is None:
        return WeightHandle(weight_group(joined(prefix, label), values, storage), homes, tensor)
    kept = torch.nonzero(exists.reshape(-1))[:, 0].cpu()
    group = weight_group(joined(prefix, label), values.reshape(-1)[kept.numpy()], storage)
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
        if tensor is None or tensor.dtype == torch.bool or not adapter_of(layer).is_site(layer, name):
            continue
        if tensor.is_complex() or tensor.is_meta or tensor.is_quantized:
            raise InputError(f'"{name}" of {type(layer).__name__} is not a tensor of plain real numbers.')
        if tensor.numel():
            yield name, tensor


def _statistics(prefix: str, layer: nn.Module) -> Iterator[WeightHandle]:
    """A norm's running statistics. No fault of the catalogue hits them, but they move with their channel."""
    for name, tensor in layer._buffers.items():
        if name in ("running_mean", "running_var") and tensor is not None and adapter_of(layer).is_site(layer, name):
            group = Group(joined(prefix, name), Kind.STATISTIC, *as_values(tensor), "bias")
            yield WeightHandle(group, (Reference(layer, name),), tensor)


def layers_of(module: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, torch.Tensor]]]:
    """Each submodule's name, itself, and the weights that it keeps packed. The insides of those are left out."""
    inside: tuple[str, ...] = ()
    for prefix, layer in module.named_modules():
        if not f"{prefix}.".startswith(inside):
            if packed := adapter_of(layer).packed(layer):
                inside += (f"{prefix}." if prefix else "",)
            yield prefix, layer, packed


class _Ties:
    """Handles by their memory, so that a tensor which lies within one becomes a further home of it."""

    def __init__(self) -> None:
        self.handles: dict[Reference, WeightHandle] = {}
        self._sharing: dict[int, list[Reference]] = {}

    def tie(self, place: Reference, tensor: torch.Tensor) -> bool:
        """Returns whether the tensor lies within a handle."""
        for first in self._sharing.get(memory_of(tensor), ()):
            handle = self.handles[first]
            # A quantiser may list its layer's weight among the tensors that it watches.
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
    layers, ties = list(layers_of(module)), _Ties()
    weights = [(prefix, layer, *each) for prefix, layer, packed in layers if not packed for each in _weights(layer)]
    # The largest first, so that a slice finds the tensor that it is cut from.
    for prefix, layer, name, tensor in sorted(weights, key=lambda each: -each[3].numel()):
        if not ties.tie(Reference(layer, name), tensor):
            ties.add(_tensor_handle(prefix, layer, name, tensor))
    for layer in module.modules():
        for place, tensor in held_tensors(layer):
            ties.tie(place, tensor)
    found: list[WeightHandle] = []
    for prefix, layer, packed in layers:
        if packed:
            found += (_tensor_handle(prefix, layer, *each) for each in packed.items())
        else:
            own = (Reference(layer, name) for name in (*layer._parameters.keys(), *layer._buffers.keys()))
            found += [*(ties.handles[place] for place in own if place in ties.handles), *_statistics(prefix, layer)]
    return {handle.group.name: handle for handle in found}
