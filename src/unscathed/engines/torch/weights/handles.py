"""A module's stored tensor as a group of sites, and the way back into the module."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.weights.references import Inner, Reference
from unscathed.faults.sites import Axes, Group, Kind
from unscathed.faults.storage import FLOAT8, Float, Integer, Storage
from unscathed.support.errors import InputError

# A mapping of the module's, a key in it, and what goes there.
Place = tuple[Any, str, Any]


@dataclass(frozen=True, eq=False)
class WeightHandle:
    """One stored tensor. The module is given the group's values, times `scale` if there is one.

    Attributes
    ----------
    homes
        Each place that holds the tensor or a view of it. The first gave the group its name.
    like
        The module's own tensor, which gives the shape and the type.
    scale
        Broadcasts to the group's values.
    kept
        For a pruned tensor, the flat positions of the weights that exist.
    differs
        Whether the undamaged values differ from the module's own.
    rewritten
        Whether the forward pass writes to the tensor, so that the module must be given a copy.
    """

    # Whether the tensor of `real` has one number for each site, which follows from that site alone.
    patchable: ClassVar[bool] = True

    group: Group
    homes: tuple[Reference, ...]
    like: torch.Tensor
    scale: np.ndarray | None = None
    kept: torch.Tensor | None = None
    differs: bool = False
    rewritten: bool = False

    @property
    def owner(self) -> nn.Module:
        return self.homes[0].module

    @cached_property
    def layers(self) -> frozenset[nn.Module]:
        """The submodules that `install` may change."""
        return frozenset(home.module for home in self.homes)

    @property
    def plain(self) -> bool:
        """Whether the module computes with the tensor of `real` as with any other."""
        return self.patchable and not any(isinstance(key, Inner) for key in self.homes[0].keys)

    @property
    def trainable(self) -> bool:
        learns = isinstance(self.like, nn.Parameter) and self.like.is_floating_point() and self.like.element_size() > 1
        return self.group.kind.is_weight and learns

    @property
    def whole_shape(self) -> torch.Size:
        """The shape of the weights with those that are pruned."""
        return self.like.shape

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """From one number a site, on the last axis, to the tensor's shape."""
        if self.kept is not None:
            whole = values.new_zeros(*values.shape[:-1], self.whole_shape.numel())
            values = whole.index_copy(-1, self.kept.to(values.device), values)
        return values.reshape((*values.shape[:-1], *self.whole_shape))

    def scale_at(self, index: np.ndarray) -> Any:
        """The scale of the sites at these flat positions."""
        if self.scale is None or self.scale.size == 1:
            return np.float32(1 if self.scale is None else self.scale.item())
        if self.scale.size == len(self.scale):
            return self.scale.reshape(-1)[index // (self.group.size // self.scale.size)]
        return np.broadcast_to(self.scale, self.group.shape)[np.unravel_index(index, self.group.shape)]

    def real(self, values: torch.Tensor) -> torch.Tensor:
        """The tensor that flat stored values stand for. Plain floats are not copied."""
        if self.scale is not None:
            scale = torch.from_numpy(self.scale).to(values.device)
            values = (values.view(*values.shape[:-1], *self.group.shape) * scale).reshape(values.shape)
        return self.spread(values).to(self.like.dtype)

    def places(self, tensor: torch.Tensor) -> Iterator[Place]:
        """What makes the module compute with `tensor`. Fill each place before asking for the next."""
        if self.like.layout != torch.strided:
            tensor = tensor.to_mkldnn() if self.like.is_mkldnn else tensor.to_sparse(layout=self.like.layout)
        elif self.rewritten:
            tensor = tensor.clone()
        for home in self.homes:
            yield home.holder, home.name, home.holding(tensor)

    def install(self, tensor: torch.Tensor) -> None:
        """Make a borrowed module compute with the result of `real`."""
        for holder, name, value in self.places(tensor):
            holder[name] = value

    def holding(self, values: np.ndarray) -> "WeightHandle":
        return replace(self, group=replace(self.group, values=values), differs=True)

    def pruned(self, kept: torch.Tensor | None) -> "WeightHandle":
        """With only the weights at these flat positions as sites."""
        if kept is None:
            return self
        index, (targets, sources) = kept.numpy(), self.group.ends()
        return replace(
            self, group=self.group.part(index, grid=(targets[index], sources[index]), axes=Axes()), kept=kept
        )


def as_values(tensor: torch.Tensor) -> tuple[np.ndarray, Storage]:
    """A tensor's values and their format. Float32 and float64 on the CPU are not copied."""
    tensor = tensor.detach().to_dense().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.dtype == torch.bool:
        return tensor.float().numpy(), Integer(0, 1)
    if not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized):
        span = torch.iinfo(tensor.dtype)
        values = tensor.numpy().astype(np.float64 if span.bits > 16 else np.float32)
        return values, Integer(max(span.min, -(2**31)), min(span.max, 2**31 - 1))
    if name not in ("float16", "bfloat16", "float32", "float64", *FLOAT8):
        raise InputError(f"weights of type {name} are not supported. Convert them to float16 or int8.")
    return (tensor.float() if tensor.element_size() < 4 else tensor).numpy(), Float(name)


def handle_of(name: str, homes: tuple[Reference, ...], tensor: torch.Tensor, **fields: Any) -> WeightHandle:
    """For a tensor whose own numbers are the sites. `fields` are those of the group."""
    values, storage = as_values(tensor)
    fields = {"kind": Kind.SYNAPSE, "storage": storage, **fields}
    handle = WeightHandle(Group(name, values=values, **fields), homes, tensor)
    sparse = tensor.layout != torch.strided and not tensor.is_mkldnn
    return handle.pruned(torch.from_numpy(np.flatnonzero(values)) if sparse else None)
