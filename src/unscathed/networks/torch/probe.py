"""Finding a module's neurons by watching it run."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from unscathed.faults.sites import Group
from unscathed.faults.storage import Float, Integer
from unscathed.networks.torch.cells import CONSTANTS, is_cell
from unscathed.networks.torch.slots import Slot, as_values, joined
from unscathed.networks.torch.taps import Call, Listener, Tap

ACTIVATIONS = frozenset(
    {"relu", "relu6", "leakyrelu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid"}
    | {"hardsigmoid", "logsigmoid", "tanh", "hardtanh", "hardswish", "softplus", "softsign", "threshold"}
    | {"clamp", "clampmin", "clip", "sign", "heaviside"}
)
_NORMS = ("batchnorm", "layernorm", "groupnorm", "instancenorm", "rmsnorm", "dropout")
# Calls that belong to a layer only if its activation comes after them.
_BRIDGES = ("maxpool", "avgpool", "adaptivemaxpool", "adaptiveavgpool", "add", "iadd")
_NO_NEURONS = ("embedding", "lstm", "gru", "rnn", "multiheadattention")


def kind_of(call: Call) -> str:
    """One name for a function and the module that wraps it."""
    name = call if isinstance(call, str) else type(call).__name__.removeprefix("Quant")
    return name.lower().replace("_", "")


class Neurons(NamedTuple):
    """The taps in the order in which they run; the cells' constants; the layers that run more than once."""

    taps: dict[str, Tap]
    constants: dict[str, Slot]
    repeated: frozenset[nn.Module]


@dataclass(eq=False)
class _Trail:
    """The calls that one layer's output went through, and what came out of each."""

    calls: list[Call] = field(default_factory=list)
    shapes: list[torch.Size] = field(default_factory=list)
    tensor: torch.Tensor | None = None
    activated: bool = False

    def extend(self, call: Call, result: torch.Tensor) -> None:
        self.calls.append(call)
        self.shapes.append(result.shape)
        self.activated = kind_of(call) in ACTIVATIONS or (isinstance(call, nn.Module) and is_cell(call))
        self.tensor = None if self.activated else result

    @property
    def length(self) -> int:
        bridges = (at for at, call in enumerate(self.calls) if at and kind_of(call).startswith(_BRIDGES))
        return len(self.calls) if self.activated else next(bridges, len(self.calls))


class _Scout(Listener):
    def __init__(self, layers: set[nn.Module]) -> None:
        super().__init__()
        self.layers = layers
        self.trails: dict[tuple, _Trail] = {}
        self.calls: Counter[tuple] = Counter()

    def heard(self, call: Call, given: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
        if isinstance(call, nn.Module) and call in self.layers:
            for trail in self.trails.values():
                trail.tensor = None if trail.tensor is given else trail.tensor
            # One cell may serve layers of several widths.
            key = (call, result.shape[-1:] if is_cell(call) else ())
            self.calls[key] += 1
            if key not in self.trails and result.ndim > 1:
                self.trails[key] = _Trail()
                self.trails[key].extend(call, result)
        elif given is not None:
            for trail in self.trails.values():
                if trail.tensor is given and _carries_on(call, given, result):
                    trail.extend(call, result)
                    break
        return result


def _carries_on(call: Call, given: torch.Tensor, result: torch.Tensor) -> bool:
    kind = kind_of(call)
    if kind.startswith(_BRIDGES):
        return True
    if result.shape != given.shape or "softm" in kind or kind.startswith(_NO_NEURONS):
        return False
    return isinstance(call, nn.Module) or kind in ACTIVATIONS or kind.startswith(_NORMS)


def _units(module: nn.Module, weighted: set[nn.Module]) -> Iterator[nn.Module]:
    """The submodules that are heard as a whole: cells, layers, and whatever holds neither."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    below = [each for each in module.modules() if each is not module]
    whole = is_cell(module) or isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
    container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    if whole or not (container or any(each in weighted or is_cell(each) for each in below)):
        yield module
    else:
        for child in module.children():
            yield from _units(child, weighted)


def _constants(name: str, cell: nn.Module, neurons: Group) -> Iterator[Slot]:
    """A cell's threshold and leak, one for each neuron even where the cell keeps one for all."""
    for attribute, kind in CONSTANTS.items():
        tensor = cell._parameters.get(attribute, cell._buffers.get(attribute))
        if tensor is None or tensor.ndim > len(neurons.shape):
            continue
        each = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float16)).expand(neurons.shape)
        each = (each if tensor.is_floating_point() else each.float()).contiguous()
        group = Group(joined(name, attribute), kind, *as_values(each), neurons.role, timed=neurons.timed)
        yield Slot(group, ((cell, attribute, False),), each)


def find_neurons(
    module: nn.Module, slots: Mapping[str, Slot], run: Callable[[Callable[[], Any], bool], object]
) -> Neurons:
    """`run(listening, other)` runs one batch within `listening()`; with `other`, one of another size.

    Each group's values are still zeros: the highest outputs need a run with the taps.
    """
    names = {each: name for name, each in module.named_modules()}
    matrices = [slot for slot in slots.values() if slot.like.ndim > 1]
    weighted = {home for slot in matrices for home, _, _ in slot.homes}
    units = set(_units(module, weighted))
    layers = {
        unit
        for unit in units
        if is_cell(unit) or (weighted & set(unit.modules()) and not kind_of(unit).startswith(_NO_NEURONS))
    }
    scout, other = _Scout(layers), _Scout(layers)
    run(lambda: scout.attached(units), False)
    run(lambda: other.attached(units), True)

    keys = list(scout.trails)
    if any(is_cell(layer) for layer, _ in keys):
        # Among spiking cells, a layer without an activation of its own only carries current.
        keys = [key for key in keys if scout.trails[key].activated or key == keys[-1]]
    uses = Counter(layer for layer, _ in keys)
    taps: dict[str, Tap] = {}
    constants: dict[str, Slot] = {}
    for key in keys:
        layer, trail = key[0], scout.trails[key]
        name = (names[layer] or "output") + (f":{key[1][0]}" if uses[layer] > 1 else "")
        role = "output" if key == keys[-1] else "hidden"
        taps[name] = tap = _tap(name, role, trail, other.trails.get(key, trail), scout.calls[key] > 1)
        if is_cell(layer) and uses[layer] == 1:
            constants |= {slot.group.name: slot for slot in _constants(names[layer], layer, tap.group)}
    repeated = [layer for (layer, _), count in scout.calls.items() if count > 1]
    return Neurons(taps, constants, frozenset(each for layer in repeated for each in layer.modules()))


def _tap(name: str, role: str, trail: _Trail, other: _Trail, repeated: bool) -> Tap:
    layer, shape = trail.calls[0], trail.shapes[trail.length - 1]
    assert isinstance(layer, nn.Module)
    sizes = zip(shape[:-1], other.shapes[other.length - 1], strict=False)
    axis = next((at for at, (size, then) in enumerate(sizes) if size != then), 0)
    cell = is_cell(layer)
    neurons = shape[axis + 1 :] if cell or hasattr(layer, "kernel_size") else shape[-1:]
    # Norse's leaky integrators are cells that never spike.
    spiking = cell and type(layer).__name__ not in ("LI", "LICell", "LIBoxCell")
    sequence = cell and axis == 1
    group = Group(
        name,
        "neuron",
        np.zeros(neurons, np.float32),
        Integer(0, 1) if spiking else Float(),
        role,
        spiking=spiking,
        timed=repeated or sequence,
    )
    return Tap(group, tuple(trail.calls[: trail.length]), axis, sequence)
