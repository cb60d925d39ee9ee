"""Running a user's module without leaving a trace on it.

Each submodule gets a stand-in for its `__dict__`. Whatever a trial swaps, hooks or overwrites lands in the
stand-in, and putting the originals back is one assignment a submodule.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from copy import copy
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from unscathed.engines.torch.eager import uncompiled

ModuleState = list[dict[str, Any]]

_REWRITTEN = ("_parameters", "_forward_hooks", "_forward_pre_hooks")
_MUTABLE = frozenset({torch.Tensor, list, dict})
_FIXED = frozenset({bool, int, float, str, tuple, type(None)})
# The attributes that every module has.
BOOKKEEPING = frozenset(vars(nn.Module()))
_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def _private(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """A copy of anything that a forward pass may change in place."""
    if isinstance(value, torch.Tensor):
        # Not detached: repair takes gradients through weights that are kept as buffers or attributes.
        return value.clone()
    if not isinstance(value, list | dict | set) or id(value) in outer:
        return value
    fresh: Any = copy(value)
    for key, part in () if isinstance(value, set) else value.items() if isinstance(value, dict) else enumerate(value):
        # A state may lie in a container. Parameters are left as they are, since nothing writes to them.
        if type(part) in _MUTABLE:
            fresh[key] = _private(part, (*outer, id(value)))
    return fresh


def _stand_in(module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
    fresh = attributes.copy()
    if isinstance(module, torch.jit.ScriptModule):
        return fresh
    for name in _REWRITTEN:
        fresh[name] = attributes[name].copy()
    buffers = attributes["_buffers"]
    # Pruning reads its mask and recomputes its weight, and both are as large as the layer.
    pruned = {name for mask in buffers if mask.endswith("_mask") for name in (mask, mask[:-5])} if buffers else set()
    if pruned and not any(f"{name}_orig" in attributes["_parameters"] for name in pruned):
        pruned = set()
    fresh["_buffers"] = {name: each if name in pruned else _private(each) for name, each in buffers.items()}
    for name in attributes.keys() - BOOKKEEPING:
        if type(value := attributes[name]) not in _FIXED and name not in pruned:
            fresh[name] = _private(value)
    if attributes.get("max_norm") is not None and "weight" in attributes["_parameters"]:
        # Such an embedding renormalises its own rows as it reads them.
        fresh["_parameters"]["weight"] = attributes["_parameters"]["weight"].clone()
    return fresh


class ModuleSnapshot:
    """A module's submodules while they are borrowed."""

    def __init__(self, module: nn.Module) -> None:
        self.modules = list(module.modules())
        self._scripted = [each for each in self.modules if isinstance(each, torch.jit.ScriptModule)]

    def state(self) -> ModuleState:
        """The state at this moment. Call `rewind` before anything else changes the modules."""
        compiled = [
            {"training": each.training, **dict(each._parameters.items()), **dict(each._buffers.items())}
            for each in self._scripted
        ]
        return [*map(vars, self.modules), *compiled]

    def rewind(self, state: ModuleState, *, original: bool = False, only: Container | None = None) -> None:
        """Go on from a copy of `state`, or from the state itself. Submodules that `only` lacks may stay as they are."""
        for module, attributes in zip(self.modules, state, strict=False):
            if only is None or module in only:
                object.__setattr__(module, "__dict__", attributes if original else _stand_in(module, attributes))
        # TorchScript keeps its tensors outside Python.
        for module, tensors in zip(self._scripted, state[len(self.modules) :], strict=True):
            for name, value in tensors.items():
                shared = original or name in module._parameters
                setattr(module, name, value if shared else _private(value))


def lock_of(module: nn.Module) -> Any:
    """Held by the thread that has borrowed the module."""
    return _locks.setdefault(module, RLock())


@contextmanager
def borrowed(module: nn.Module) -> Iterator[ModuleSnapshot]:
    """Lend the module, in evaluation mode, to one thread. It comes back as it was, whatever is raised."""
    with lock_of(module), uncompiled():
        snapshot = ModuleSnapshot(module)
        original, random_state = snapshot.state(), torch.get_rng_state()
        try:
            with torch.no_grad():
                snapshot.rewind(original)
            _as_evaluated(snapshot.modules)
            yield snapshot
        finally:
            try:
                snapshot.rewind(original, original=True)
            except BaseException:
                # Ctrl-C can land here too.
                snapshot.rewind(original, original=True)
                raise
            finally:
                torch.set_rng_state(random_state)


def _as_evaluated(modules: list[nn.Module]) -> None:
    """Put the borrowed module, which is the first, in evaluation mode and on one device."""
    for each in modules:
        if isinstance(each, nn.DataParallel):
            each.device_ids = []
        elif isinstance(each, torch.fx.GraphModule) and "train" in vars(each):
            # An exported graph's mode is fixed. These methods of it raise an error, or rewrite the graph.
            del each.train, each.eval
    if any(each.training for each in modules):
        modules[0].eval()


def move(snapshot: ModuleSnapshot, device: torch.device, moved: dict[int, tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Put the borrowed module's tensors on `device`. `moved` keeps the parameters' copies for next time."""
    for module in snapshot.modules:
        for name, tensor in module._parameters.items():
            if tensor is not None and tensor.device != device:
                if id(tensor) not in moved:
                    moved[id(tensor)] = tensor, nn.Parameter(tensor.detach().to(device), requires_grad=False)
                module._parameters[name] = moved[id(tensor)][1]  # type: ignore[assignment]
        for holder in (module._buffers, vars(module)):
            for name in set(holder.keys()) - BOOKKEEPING:
                if isinstance(value := holder[name], torch.Tensor) and value.device != device:
                    holder[name] = value.to(device)
