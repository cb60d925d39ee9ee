"""A batch of samples as the arguments of a module: one tensor, or a tuple or a dict of them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.libraries.known import adapter_of
from unscathed.support.devices import check_device
from unscathed.support.errors import InputError, listing

# A keyword, a position in a tuple, or None for the one tensor that came alone.
Key = str | int | None


class InputForm(NamedTuple):
    """How a module takes its inputs: the type of each, and whether they go in `together`, as one tuple or dict.

    If `folded`, it takes (samples, steps, ...) as (samples * steps, ...).
    """

    types: dict[Key, torch.dtype]
    together: bool
    folded: bool = False


@dataclass(frozen=True, eq=False)
class Samples:
    """Tensors that each have a row a sample. They are a call's arguments, or `together` its one argument."""

    tensors: dict[Key, torch.Tensor]
    together: bool = False
    folded: bool = False

    def __len__(self) -> int:
        return len(self.first)

    def __str__(self) -> str:
        if None in self.tensors:
            return f"samples of shape {tuple(self.first.shape[1:])}"
        parts = (f"{key}: {each.dtype} of shape {tuple(each.shape[1:])}" for key, each in self.tensors.items())
        return f"samples with {listing(parts)}" + " (as one argument, since it has none for each)" * self.together

    @property
    def first(self) -> torch.Tensor:
        return next(iter(self.tensors.values()))

    @property
    def width(self) -> int:
        """How many numbers one sample has."""
        return sum(each.shape[1:].numel() for each in self.tensors.values())

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Samples":
        return Samples({key: change(each) for key, each in self.tensors.items()}, self.together, self.folded)

    def take(self, rows: np.ndarray) -> "Samples":
        """A copy of these rows."""
        return self.map(lambda each: each.index_select(0, torch.from_numpy(rows).to(each.device)))

    def arguments(self) -> tuple[tuple, dict[Any, Any]]:
        """The positional and the keyword arguments of the call."""
        if isinstance(next(iter(self.tensors)), str):
            return ((dict(self.tensors),), {}) if self.together else ((), dict(self.tensors))
        values = tuple(self.tensors.values())
        return (values,) if self.together else values, {}

    def forms(self, module: nn.Module) -> Iterator[InputForm]:
        """Each form in which the module may want these samples, the likeliest first."""
        real = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
        choices = [_types(each, real, alone=len(self.tensors) == 1) for each in self.tensors.values()]
        together = self._go_together(module)
        folds = self.first.ndim > 2 and any(adapter_of(layer).folds_steps for layer in module.modules())
        foldings = (False,) if not folds else (False, True) if _may_fold(module) else (True, False)
        for types in dict.fromkeys(zip(*choices, strict=True)):
            for folded in foldings:
                yield InputForm(dict(zip(self.tensors, types, strict=True)), together, folded)

    def in_form(self, form: InputForm) -> "Samples":
        if self.tensors.keys() != form.types.keys():
            raise InputError(
                f"one batch holds {_parts(form.types)}, and another {_parts(self.tensors)}. All must hold the same."
            )
        tensors = {key: self.tensors[key].to(dtype) for key, dtype in form.types.items()}
        for key, new in tensors.items():
            old = self.tensors[key]
            if new is not old and not new.is_floating_point() and not torch.equal(new.to(old.dtype), old):
                raise InputError(
                    f"the module took the first batch as {new.dtype}, but another has values of type {old.dtype} "
                    "that this cannot hold. Give all batches one type."
                )
        return replace(self, tensors=tensors, together=form.together, folded=form.folded)

    def _go_together(self, module: nn.Module) -> bool:
        """Whether `forward` has one parameter for the whole tuple or dict, rather than one for each part."""
        if None in self.tensors or isinstance(module, torch.jit.ScriptModule):
            return False
        signature, (args, kwargs) = inspect.signature(module.forward), self.arguments()
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            names = signature.parameters.keys()
            if len(names) == 1 or (kwargs and names.isdisjoint(kwargs)):
                return True
            raise InputError(
                f"the module's forward({', '.join(names)}) cannot take {_parts(self.tensors)}: {error}. "
                "Give the inputs that it takes, and the labels apart from them."
            ) from None
        return False


def as_samples(inputs: Any, device: str | None) -> Samples:
    """An array, or a tuple or a dict of arrays, as tensors on `device`. With None, tensors stay where they are."""
    if device is not None:
        check_device(device)
    parts: dict[Any, Any] = {None: inputs}
    if isinstance(inputs, tuple | Mapping):
        parts = dict(enumerate(inputs) if isinstance(inputs, tuple) else inputs)
        if not parts or (isinstance(inputs, Mapping) and not all(isinstance(key, str) for key in parts)):
            raise InputError("a tuple or a dict of inputs needs at least one array, and a dict needs names as keys.")
    tensors = {}
    for key, part in parts.items():
        what = "the data" if key is None else f"input {key!r}"
        tensors[key] = tensor = _as_tensor(part, what).detach().to(device)
        # One of several may be a single number a sample, such as a length.
        if tensor.ndim < 1 + (key is None) or not tensor.numel():
            raise InputError(f"{what} must have shape (samples, ...), not {tuple(tensor.shape)}.")
    if len(set(map(len, tensors.values()))) > 1:
        lengths = listing(f"{key!r} has {len(each)}" for key, each in tensors.items())
        raise InputError(f"each input needs one row a sample, but {lengths}.")
    return Samples(tensors)


def _as_tensor(values: Any, what: str) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values
    try:
        # Lazy speech frames turn into an array only when sliced.
        array = np.asarray(values[:])
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(
            f"{what} must be an array with rows of one shape, not this {type(values).__name__}."
        ) from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"a module takes numbers, but {what} is of type {array.dtype}.")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _may_fold(module: nn.Module) -> bool:
    """Whether the module may fold the steps into the samples itself: by a layer, or by code of the user's."""
    return any(
        getattr(layer, "start_dim", None) == 0 or not type(layer).forward.__module__.startswith(("torch.", "sinabs."))
        for layer in module.modules()
    )


def _types(tensor: torch.Tensor, real: torch.dtype, alone: bool) -> tuple[torch.dtype, ...]:
    """Three types to try. Only a tensor that is `alone` changes its kind: a mask of floats means another thing."""
    if tensor.is_floating_point():
        return real, torch.float32, torch.int64 if alone and _is_whole(tensor) else real
    own = tensor.dtype
    return own, own if own == torch.bool and not alone else torch.int64, real if alone else own


def _is_whole(tensor: torch.Tensor) -> bool:
    # The first row settles it for most data, without a pass over the rest.
    return all(torch.equal(each, each.round()) for each in (tensor[0], tensor))


def _parts(keys: Mapping[Key, Any]) -> str:
    if None in keys:
        return "one array"
    return f"a tuple of {len(keys)} arrays" if 0 in keys else f"the keys {listing(keys)}"
