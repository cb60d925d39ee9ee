"""Every place where a module holds a tensor, and which tensors share their memory."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from unscathed.engines.torch.snapshot import BOOKKEEPING

# Makes a view from the tensor that it is a view of.
View = Callable[[torch.Tensor], torch.Tensor]

_NESTED = (torch.Tensor, list, tuple, dict)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@dataclass(frozen=True)
class Inner:
    """The key of a tensor inside a tensor subclass."""

    name: str


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that carries out operators itself, on other tensors."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: torch.Tensor) -> tuple[dict[str, torch.Tensor], Any]:
    """The tensors that a subclass is made of, and its other settings. A plain tensor has none."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {}, None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def flattened(name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensor or, for a subclass, the plain ones inside it, by name."""
    inner = inner_tensors(tensor)[0]
    parts = (part for key, each in inner.items() for part in flattened(joined(name, key), each).items())
    return dict(parts) if inner else {name: tensor}


def _part(container: Any, key: Any) -> Any:
    return getattr(container, key.name) if isinstance(key, Inner) else container[key]


class Reference(NamedTuple):
    """A place where a submodule holds a stored tensor, or a `view` of it.

    `name` is a parameter, a buffer or a plain attribute. Where that is a list, a tuple, a dict or a tensor
    subclass, `keys` lead from it to the tensor.
    """

    module: nn.Module
    name: str
    keys: tuple[Any, ...] = ()
    view: View = whole

    @property
    def holder(self) -> Any:
        """The mapping of the submodule's that has `name` as a key."""
        module = self.module
        return next((each for each in (module._parameters, module._buffers) if self.name in each), vars(module))

    def get(self) -> torch.Tensor:
        """What is in this place now."""
        value = self.holder[self.name]
        for key in self.keys:
            value = _part(value, key)
        return value

    def holding(self, tensor: torch.Tensor) -> Any:
        """The value for `name` that puts this place's view of `tensor` here."""
        return self.with_tensor(self.view(tensor))

    def with_tensor(self, view: torch.Tensor) -> Any:
        """The value for `name` that puts `view` in this place. Containers are copied, since they are the user's."""
        return replaced(self.holder[self.name], self.keys, view) if self.keys else view

    def label(self, prefix: str) -> str:
        """The place as the user would write it, given the submodule's name."""
        return joined(prefix, self.name) + "".join(f"[{key!r}]" for key in self.keys)


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def replaced(container: Any, keys: tuple[Any, ...], tensor: torch.Tensor) -> Any:
    """A copy of nested lists, tuples and dicts, with `tensor` where the `keys` lead."""
    if not keys:
        return tensor
    if isinstance(keys[0], Inner):
        inner, context = inner_tensors(container)
        inner[keys[0].name] = replaced(inner[keys[0].name], keys[1:], tensor)
        return type(container).__tensor_unflatten__(inner, context, container.shape, container.stride())
    fresh = list(container) if isinstance(container, tuple) else copy(container)
    fresh[keys[0]] = replaced(container[keys[0]], keys[1:], tensor)
    if not isinstance(container, tuple):
        return fresh
    return getattr(container, "_make", type(container))(fresh)


def tensors_in(value: Any, outer: tuple[int, ...] = ()) -> Iterator[tuple[tuple[Any, ...], torch.Tensor]]:
    """The tensors in nested lists, tuples and dicts, each after the keys that lead to it."""
    if isinstance(value, torch.Tensor):
        yield (), value
    elif isinstance(value, list | tuple | dict) and id(value) not in outer:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(part, _NESTED):
                yield from (((key, *keys), tensor) for keys, tensor in tensors_in(part, (*outer, id(value))))


def attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """A submodule's buffers and plain attributes."""
    return [*module._buffers.items(), *(item for item in vars(module).items() if item[0] not in BOOKKEEPING)]


def held_tensors(module: nn.Module) -> Iterator[tuple[Reference, torch.Tensor]]:
    """The tensors that a submodule holds besides its parameters."""
    for name, value in attributes(module):
        for keys, tensor in tensors_in(value):
            yield Reference(module, name, keys), tensor


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's numbers lie at addresses that its strides give, so that it can have views."""
    if tensor.layout != torch.strided or tensor.is_nested or is_wrapper(tensor) or nn.parameter.is_lazy(tensor):
        return False
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        # Within `torch.vmap` and its like, a tensor only wraps another.
        return False


def memory_of(tensor: torch.Tensor) -> int:
    """A number that a tensor has in common with its views, for as long as it lives."""
    return tensor.untyped_storage().data_ptr() if has_memory(tensor) else id(tensor)


def _extent(tensor: torch.Tensor) -> range:
    """The addresses from the tensor's first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not has_memory(first) or not has_memory(second) or first.device != second.device:
        return False
    one, other = _extent(first), _extent(second)
    return one.start < other.stop and other.start < one.stop


def _positions(tensor: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """For each number of `tensor`, its flat position in `base`, or −1 where it lies outside."""
    extents, size = (_extent(tensor), _extent(base)), base.element_size()
    start = min(extent.start for extent in extents)
    places = torch.arange((max(extent.stop for extent in extents) - start) // size)

    def places_of(each: torch.Tensor) -> torch.Tensor:
        return places.as_strided(each.shape, each.stride(), (each.data_ptr() - start) // size)

    table = torch.full_like(places, -1)
    table[places_of(base).reshape(-1)] = torch.arange(base.numel())
    return table[places_of(tensor)]


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether a write to one tensor can change the other."""
    if not _may_overlap(first, second):
        return first is second
    if first.data_ptr() == second.data_ptr() or first.dtype != second.dtype:
        return True
    return bool((_positions(first, second) >= 0).any())


def view_of(tensor: torch.Tensor, base: torch.Tensor) -> View | None:
    """How `tensor` follows from `base`, if all of its numbers lie in the memory of `base`."""
    if tensor is base:
        return whole
    if tensor.dtype != base.dtype or not _may_overlap(tensor, base):
        return None
    if tensor.data_ptr() == base.data_ptr():
        if (tensor.shape, tensor.stride()) == (base.shape, base.stride()):
            return whole
        if tensor.ndim == 2 and (tensor.shape[::-1], tensor.stride()[::-1]) == (base.shape, base.stride()):
            return torch.t
    positions = _positions(tensor, base)
    return partial(_gathered, positions) if (positions >= 0).all() else None


def _gathered(positions: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    # Not a view with the same strides, because a damaged tensor may lie in memory in another order.
    return tensor.reshape(-1).index_select(0, positions.reshape(-1).to(tensor.device)).view(positions.shape)


def writes_to(tensor: torch.Tensor) -> int:
    """How often the tensor, or a view of it, has been changed in place. Writes through `.data` are not counted."""
    return 0 if tensor.is_inference() else tensor._version
