"""Every tensor that a module stores, whatever it is used for."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from unscathed.engines.torch.libraries.known import adapter_of
from unscathed.engines.torch.weights.references import (
    Inner,
    Reference,
    held_tensors,
    inner_tensors,
    is_wrapper,
    joined,
    memory_of,
    overlap,
    view_of,
)
from unscathed.support.errors import InputError

_NARROW = {getattr(torch, f"{sign}int{bits}"): (bits, not sign) for sign in ("", "u") for bits in range(1, 8)}


@dataclass(eq=False)
class StoredTensor:
    """A parameter, a buffer, a tensor in a plain attribute, or one inside a tensor subclass.

    Attributes
    ----------
    homes
        Each place that holds the tensor or a view of it. The first gave it its name.
    reserved
        Whether the library of a layer around it says that it is no weight, as a neuron's threshold is not.
    in_cell
        Whether it belongs to a layer of spiking neurons.
    span
        The lowest and highest code, where a tensor subclass says that its codes are narrower than their type.
    rewritten
        Whether a run was seen to write to this parameter.
    """

    name: str
    tensor: torch.Tensor
    homes: list[Reference] = field(default_factory=list)
    is_parameter: bool = False
    reserved: bool = False
    in_cell: bool = False
    span: tuple[int, int] | None = None
    rewritten: bool = False

    @property
    def is_matrix(self) -> bool:
        one_row = self.tensor.ndim == 2 and (self.is_parameter or self.tensor.element_size() == 1)
        return one_row or sum(length > 1 for length in self.tensor.shape) > 1

    @property
    def is_registered(self) -> bool:
        """Whether it is a parameter or a buffer, or lies inside one."""
        return self.homes[0].holder is not vars(self.homes[0].module)

    @property
    def is_statistic(self) -> bool:
        return self.homes[0].name in ("running_mean", "running_var") and not self.is_parameter


def layers_of(module: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, torch.Tensor]]]:
    """Each submodule's name, itself, and the weights that it keeps packed. The insides of those are left out."""
    inside: tuple[str, ...] = ()
    for prefix, layer in module.named_modules():
        if not f"{prefix}.".startswith(inside):
            if packed := adapter_of(layer).packed(layer):
                inside += (f"{prefix}." if prefix else "",)
            yield prefix, layer, packed


def stored_tensors(module: nn.Module) -> list[StoredTensor]:
    """In the order of the layers. A tensor and its views are one."""
    found = [each for prefix, layer, packed in layers_of(module) if not packed for each in _of_layer(prefix, layer)]
    around = _layers_around(module)
    for each in found:
        home = each.homes[0]
        adapters = [(layer, adapter_of(layer), joined(path, home.name)) for layer, path in around[home.module]]
        each.reserved = not all(adapter.is_site(layer, path) for layer, adapter, path in adapters)
        each.in_cell = any(adapter.is_cell for _, adapter, _ in adapters)
    sharing: dict[int, list[StoredTensor]] = {}
    # Parameters and large tensors first, so that a view finds the tensor that it is cut from. A quantiser may list its
    # layer's weight among its own tensors.
    for stored in sorted(found, key=lambda each: (not each.is_parameter, -each.tensor.numel(), each.reserved)):
        others = sharing.setdefault(memory_of(stored.tensor), [])
        if not _tied(stored, others):
            others.append(stored)
    return [each for each in found if each in sharing[memory_of(each.tensor)]]


def _layers_around(module: nn.Module) -> dict[nn.Module, list[tuple[nn.Module, str]]]:
    """For each submodule: itself and those that it lies in, each with the dotted path from there to it."""
    around = {module: [(module, "")]}
    for layer in module.modules():
        for name, child in layer.named_children():
            around.setdefault(child, [(child, ""), *((outer, joined(path, name)) for outer, path in around[layer])])
    return around


def _of_layer(prefix: str, layer: nn.Module) -> Iterator[StoredTensor]:
    parameters = [(Reference(layer, name), each) for name, each in layer._parameters.items() if each is not None]
    for number, (place, tensor) in enumerate([*parameters, *held_tensors(layer)]):
        if nn.parameter.is_lazy(tensor):
            raise InputError("the module has lazy layers that have no weights yet. Run it once first.")
        name, is_parameter = place.label(prefix), number < len(parameters)
        if is_parameter and (tensor.is_complex() or tensor.is_meta):
            raise InputError(f'"{place.name}" of {type(layer).__name__} is not a tensor of plain real numbers.')
        if place.name.endswith("_orig") and f"{place.name[:-5]}_mask" in layer._buffers:
            # `torch.nn.utils.prune` has renamed it.
            name = name[:-5]
        elif f"{place.name}_orig" in layer._parameters:
            name += " (pruned)"
        if tensor.numel() and not tensor.is_meta:
            yield from _unwrapped(StoredTensor(name, tensor, [place], is_parameter))


def _unwrapped(outer: StoredTensor) -> Iterator[StoredTensor]:
    """The tensor itself or, for a subclass, those inside it. The largest has the name of the whole."""
    inner, context = inner_tensors(outer.tensor)
    if not inner and outer.is_parameter and is_wrapper(outer.tensor):
        raise InputError(
            f'"{outer.name}" is a {type(outer.tensor).__name__}, which does not show the tensors that it is made of. '
            "Give that class __tensor_flatten__ and __tensor_unflatten__."
        )
    if not inner:
        yield outer
        return
    settings = context.values() if isinstance(context, dict) else context if isinstance(context, list | tuple) else ()
    bits, signed = next(
        (_NARROW[each] for each in settings if isinstance(each, torch.dtype) and each in _NARROW), (0, 0)
    )
    span = ((-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)) if bits else outer.span
    largest, (place,) = max(inner, key=lambda name: inner[name].numel()), outer.homes
    for name, tensor in inner.items():
        main, home = name == largest, place._replace(keys=(*place.keys, Inner(name)))
        label = outer.name if main else joined(outer.name, name)
        yield from _unwrapped(StoredTensor(label, tensor, [home], outer.is_parameter and main, span=span))


def _tied(stored: StoredTensor, others: list[StoredTensor]) -> bool:
    """Whether the tensor lies within one of the `others`. It is then made a further home of that."""
    for other in others:
        if view := view_of(stored.tensor, other.tensor):
            other.homes.append(stored.homes[0]._replace(view=view))
            return True
    for other in others:
        if other.is_parameter and overlap(stored.tensor, other.tensor):
            if not stored.is_parameter:
                # No fault can follow it there. A run that reads it is refused.
                return True
            raise InputError(
                f'"{stored.name}" and "{other.name}" share part of their memory, so a fault in one '
                "would be a fault in the other. Make them slices of one parameter, or clone one of them."
            )
    return False
