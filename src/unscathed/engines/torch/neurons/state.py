"""Telling whether a module's outputs depend on what its last call left in it."""

from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from torch import nn

from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.neurons.paths import PathFinder
from unscathed.engines.torch.weights.references import Reference, has_memory, held_tensors, writes_to
from unscathed.support.errors import InputError, listing

_RESET = "Pass reset=, a function that clears the module, or declare its neurons with us.declare_neuron"


class _Held(NamedTuple):
    place: Reference
    tensor: torch.Tensor
    writes: int


def held_by_name(module: nn.Module) -> dict[str, _Held]:
    """The buffers and the other tensors that the module holds besides its parameters."""
    return {
        place.label(prefix): _Held(place, tensor, writes_to(tensor))
        for prefix, layer in module.named_modules()
        for place, tensor in held_tensors(layer)
        if has_memory(tensor) and not tensor.is_quantized and not isinstance(tensor, nn.Parameter)
    }


class Leftovers:
    """What a first call has changed in a module, and clearing has not put right.

    A cache is read by the second call, and a record is written. Only a state is both, and reaches the outputs.
    """

    def __init__(self, cleared: dict[str, _Held]) -> None:
        self._cleared = cleared
        self._left: dict[str, _Held] = {}
        self._rewritten: list[str] = []

    def before_call(self, module: nn.Module, finder: PathFinder) -> None:
        for name, held in held_by_name(module).items():
            if not _same(self._cleared.get(name), held.tensor) and held.tensor.count_nonzero():
                self._left[name] = held
                finder.flow.label(held.tensor, name)

    def after_call(self, module: nn.Module) -> None:
        now = held_by_name(module) if self._left else {}
        self._rewritten = [
            name
            for name, held in self._left.items()
            if name not in now or now[name].tensor is not held.tensor or now[name].writes != held.writes
        ]

    def states(self, finder: PathFinder) -> list[str]:
        return [name for name in self._rewritten if name in finder.labels]


def _same(old: _Held | None, new: torch.Tensor) -> bool:
    if old is None or (old.tensor.shape, old.tensor.dtype) != (new.shape, new.dtype):
        return False
    return torch.equal(old.tensor, new) or bool(((old.tensor == new) | (new != new)).all())


def same_outputs(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    """Equal but for rounding, up to this share of the largest output."""
    if first.shape != second.shape:
        return False
    first, second = (each.nan_to_num(0.0, 0.0, 0.0) for each in (first, second))
    return bool((first - second).abs().max() <= tolerance * first.abs().max() + 1e-7)


def stateful_error(calling: Calling, states: list[str]) -> InputError:
    after = ", even after reset" * (calling.reset is not None)
    if states:
        names = listing((f'"{name}"' for name in states), 5)
        return InputError(
            f"the module keeps state between calls{after}: its outputs depend on what the last call left in {names}. "
            f"{_RESET}."
        )
    return InputError(
        f"the module does not give the same outputs when it is called again on the same samples{after}. It keeps state "
        f"between calls, or draws random numbers that PyTorch's seed does not fix. {_RESET}."
    )


def leftover_hint(module: nn.Module, error: BaseException) -> str:
    """For a first call that failed: a sentence on tensors in the failing layer that have the size complained of."""
    running: list[Any] = [frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__)]
    layer = next((each for each in reversed(running) if isinstance(each, nn.Module)), None)
    names = [
        f'"{name}"'
        for name, held in held_by_name(module).items()
        if held.place.module is layer and held.tensor.ndim > 1 and f"({len(held.tensor)})" in str(error)
    ]
    return (
        f" If {listing(names, 5)} is state that an earlier call left behind: {_RESET[0].lower()}{_RESET[1:]}."
        * bool(names)
    )
