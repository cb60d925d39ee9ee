"""Finding a module's neurons by watching it run."""

from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.libraries.known import adapter_of, is_cell
from unscathed.engines.torch.neurons.hooks import ActivationHook, Call, CallListener, Route, RowOrder
from unscathed.engines.torch.weights.handles import WeightHandle, as_values
from unscathed.engines.torch.weights.references import Reference, joined, writes_to
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Float, Integer

ACTIVATIONS = frozenset(
    {"relu", "relu6", "leakyrelu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid"}
    | {"hardsigmoid", "logsigmoid", "tanh", "hardtanh", "hardswish", "softplus", "softsign", "threshold"}
    | {"clamp", "clampmin", "clip", "sign", "heaviside"}
)
_NORMS = ("batchnorm", "layernorm", "groupnorm", "instancenorm", "rmsnorm", "dropout")
# Calls that belong to a layer only if its activation comes after them.
_BRIDGES = ("maxpool", "avgpool", "adaptivemaxpool", "adaptiveavgpool", "add", "iadd")
_WHOLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NO_NEURONS = ("embedding", "lstm", "gru", "rnn", "multiheadattention")


def kind_of(call: Call) -> str:
    """One name for a function, the module that wraps it, and a quantised form of that such as QuantReLU."""
    name = call if isinstance(call, str) else type(call).__name__.removeprefix("Quant")
    return name.lower().replace("_", "")


class Neurons(NamedTuple):
    """The hooks in the order in which they run; the cells' constants; the layers that run more than once."""

    hooks: dict[str, ActivationHook]
    constants: dict[str, WeightHandle]
    repeated: frozenset[nn.Module]


class _SeenCall(NamedTuple):
    """A call, the shape that came out, whether that was its own input, and whether it wrote to its input."""

    call: Call
    shape: torch.Size
    same: bool = False
    wrote: bool = False


class _OutputPath:
    """The calls that one output of a layer went through. `tensor` is where it has got to; None at its end."""

    def __init__(self, layer: nn.Module, result: torch.Tensor) -> None:
        self.layer = layer
        self.steps: list[_SeenCall] = []
        self.tensor: torch.Tensor | None = None
        self.writes = 0
        # Enough of the layer's output to tell its rows apart.
        self.sums = (result.dequantize() if result.is_quantized else result).float().sum(-1)
        self.extend(layer, result)

    def extend(self, call: Call, result: torch.Tensor) -> None:
        same = result is self.tensor
        self.steps.append(_SeenCall(call, result.shape, same, same and writes_to(result) != self.writes))
        self.activated = kind_of(call) in ACTIVATIONS or (isinstance(call, nn.Module) and is_cell(call))
        self.tensor, self.writes = None if self.activated else result, writes_to(result)

    @property
    def own(self) -> list[_SeenCall]:
        """The steps that belong to the layer's neurons."""
        steps = self.steps
        if self.activated:
            return steps
        steps = [steps[0], *takewhile(lambda step: not kind_of(step.call).startswith(_BRIDGES), steps[1:])]
        # Dropout hands back its input, which the module may also read under its earlier name.
        while steps[-1].same and not steps[-1].wrote:
            steps.pop()
        return steps

    @property
    def route(self) -> Route:
        steps = self.own
        return Route(tuple(step.call for step in steps), steps[-1].wrote)


class _PathFinder(CallListener):
    """Follows each output of each of the `layers` from call to call, up to its activation."""

    def __init__(self, layers: set[nn.Module]) -> None:
        super().__init__()
        self.layers = layers
        self.paths: list[_OutputPath] = []
        self._open: list[_OutputPath] = []

    def expect(self, call: Call, given: torch.Tensor) -> torch.Tensor:
        # A write such as `x *= 2` makes another signal of the same tensor, and ends a path as `x * 2` would.
        self._open = [each for each in self._open if each.tensor is not None and writes_to(each.tensor) == each.writes]
        return given

    def heard(self, call: Call, given: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
        path = next((each for each in self._open if given is not None and each.tensor is given), None)
        if isinstance(call, nn.Module) and call in self.layers:
            if path:
                path.tensor = None
            self.paths.append(_OutputPath(call, result))
            self._open.append(self.paths[-1])
        elif path and given is not None and _carries_on(call, given, result):
            path.extend(call, result)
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
    whole = is_cell(module) or isinstance(module, _WHOLE)
    container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    if whole or not (container or any(each in weighted or is_cell(each) for each in below)):
        yield module
    else:
        for child in module.children():
            yield from _units(child, weighted)


def _constants(name: str, cell: nn.Module, neurons: Group) -> Iterator[WeightHandle]:
    """A cell's threshold and leak, one for each neuron even where the cell keeps one for all."""
    for attribute, kind in adapter_of(cell).constants.items():
        tensor = cell._parameters.get(attribute, cell._buffers.get(attribute))
        if tensor is None or tensor.ndim > len(neurons.shape):
            continue
        each = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float16)).expand(neurons.shape)
        each = (each if tensor.is_floating_point() else each.float()).contiguous()
        group = Group(joined(name, attribute), kind, *as_values(each), neurons.role, timed=neurons.timed)
        yield WeightHandle(group, (Reference(cell, attribute),), each)


def find_neurons(
    module: nn.Module, handles: Mapping[str, WeightHandle], run: Callable[[Callable[[], Any], bool], int]
) -> Neurons:
    """`run(listening, other)` runs one batch within `listening()`; with `other`, one with a further sample.

    It returns the number of samples, or 0 if the module failed. Each group's values are still zeros: the highest
    outputs need a run with the hooks.
    """
    names = {each: name for name, each in module.named_modules()}
    matrices = [handle for handle in handles.values() if handle.like.ndim > 1]
    weighted = {home.module for handle in matrices for home in handle.homes}
    units = set(_units(module, weighted))
    layers = {
        unit
        for unit in units
        if is_cell(unit) or (weighted & set(unit.modules()) and not kind_of(unit).startswith(_NO_NEURONS))
    }
    finder, other = _PathFinder(layers), _PathFinder(layers)
    samples = run(lambda: finder.attached(units), False)
    compared = run(lambda: other.attached(units), True)

    calls, others = _by_layer(finder.paths), _by_layer(other.paths)
    # One layer may serve signals of several sizes, and then has a group of neurons for each.
    sizes: dict[tuple[nn.Module, torch.Size], list[_OutputPath]] = {}
    axes = {layer: _batch_axis(paths[0], others.get(layer, paths)[0]) for layer, paths in calls.items()}
    last = None
    for path in finder.paths:
        if len(path.steps[0].shape) > 1:
            last = path.layer, _neuron_shape(path, axes[path.layer])
            sizes.setdefault(last, []).append(path)
    if any(map(is_cell, calls)):
        # Among spiking cells, a layer without an activation of its own only carries current.
        sizes = {key: paths for key, paths in sizes.items() if key == last or any(t.activated for t in paths)}
    hooks: dict[str, ActivationHook] = {}
    constants: dict[str, WeightHandle] = {}
    for (layer, shape), paths in sizes.items():
        shapes = [each for owner, each in sizes if owner is layer]
        name = (names[layer] or "output") + _suffix(layer, shape, shapes)
        role = "output" if (layer, shape) == last else "hidden"
        routes = tuple(path.route if path in paths else None for path in calls[layer])
        spiking, sequence = adapter_of(layer).spikes(layer), is_cell(layer) and axes[layer] == 1
        storage = Integer(0, 1) if spiking else Float()
        timed = len(paths) > 1 or sequence
        group = Group(name, Kind.NEURON, np.zeros(shape, np.float32), storage, role, spiking, timed)
        order = RowOrder.BY_SAMPLE
        if compared and len(others.get(layer, ())) == len(routes):
            twin = others[layer][calls[layer].index(paths[0])]
            order = _row_order(paths[0], twin, axes[layer], samples)
        elif compared:
            # How often the layer runs depends on the samples, as for an expert or in a loop over them.
            order = RowOrder.UNKNOWN
        hooks[name] = ActivationHook(group, routes, axes[layer], sequence, order)
        if is_cell(layer) and len(shapes) == 1:
            constants |= {handle.group.name: handle for handle in _constants(names[layer], layer, group)}
    repeated = [layer for layer, paths in calls.items() if len(paths) > 1]
    return Neurons(hooks, constants, frozenset(each for layer in repeated for each in layer.modules()))


def _by_layer(paths: list[_OutputPath]) -> dict[nn.Module, list[_OutputPath]]:
    calls: dict[nn.Module, list[_OutputPath]] = {}
    for path in paths:
        calls.setdefault(path.layer, []).append(path)
    return calls


def _batch_axis(path: _OutputPath, other: _OutputPath) -> int:
    """The axis whose length differs between two batch sizes; else the first."""
    sizes = zip(path.own[-1].shape[:-1], other.own[-1].shape, strict=False)
    return next((at for at, (size, then) in enumerate(sizes) if size != then), 0)


def _row_order(path: _OutputPath, other: _OutputPath, axis: int, samples: int) -> RowOrder:
    """From one call of a layer on `samples`, and the same call with one `other` sample after them."""
    if path.own[-1].shape == other.own[-1].shape:
        return RowOrder.SHARED
    each = path.own[-1].shape[axis] // samples
    if (path.own[-1].shape[axis], other.own[-1].shape[axis]) != (each * samples, each * (samples + 1)):
        return RowOrder.UNKNOWN
    if each == 1 or path.sums.shape[axis : axis + 1] != (each * samples,):
        return RowOrder.BY_SAMPLE
    few, more = path.sums.movedim(axis, 0), other.sums.movedim(axis, 0)
    if few.shape[1:] != more.shape[1:]:
        return RowOrder.UNKNOWN
    by_sample, by_step = more[: len(few)], more.unflatten(0, (each, -1))[:, :samples].flatten(0, 1)
    return RowOrder.BY_STEP if 2 * few.dist(by_step) < few.dist(by_sample) else RowOrder.BY_SAMPLE


def _neuron_shape(path: _OutputPath, batch_axis: int) -> torch.Size:
    shape = path.own[-1].shape
    return shape[batch_axis + 1 :] if is_cell(path.layer) or hasattr(path.layer, "kernel_size") else shape[-1:]


def _suffix(layer: nn.Module, shape: torch.Size, shapes: list[torch.Size]) -> str:
    """What tells a layer's groups apart: a cell's width where that does, and else the shape of all but the first."""
    widths = {each[-1] for each in shapes}
    if is_cell(layer) and len(widths) == len(shapes) > 1:
        return f":{shape[-1]}"
    return "" if shape == shapes[0] else ":" + "x".join(map(str, shape))
