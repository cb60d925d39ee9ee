"""A module's stored tensor as a group of sites, and the way back into the module."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.weights.references import Reference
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


def weight_group(name: str, values: np.ndarray, storage: Storage) -> Group:
    return Group(name, Kind.SYNAPSE, values, storage, "bias" if "bias" in name.rpartition(".")[2] else "hidden")
