"""Watching a test call: which layers run, and where each one's output goes."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, takewhile
from typing import Any, NamedTuple

import torch
from torch import nn

from unscathed.engines.torch.calling import is_record
from unscathed.engines.torch.libraries.known import adapter_of, cell_adapter, is_cell
from unscathed.engines.torch.libraries.probe import UNCHANGED, CellSettings, Probe, signal
from unscathed.engines.torch.neurons.flow import LabelFlow
from unscathed.engines.torch.neurons.hooks import Call, CallListener, CellDamage, Route, function_name, opened
from unscathed.engines.torch.neurons.undeclared import SpikeSpotter
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.references import writes_to

ACTIVATIONS = frozenset(
    {"relu", "relu6", "leakyrelu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid"}
    | {"hardsigmoid", "logsigmoid", "tanh", "hardtanh", "hardswish", "softplus", "softsign", "threshold"}
    | {"clamp", "clampmin", "clip", "sign", "heaviside"}
)
_NORMS = ("batchnorm", "layernorm", "groupnorm", "instancenorm", "rmsnorm", "dropout")
# Calls that belong to a layer only if its activation comes after them.
_BRIDGES = ("maxpool", "avgpool", "adaptivemaxpool", "adaptiveavgpool", "add", "iadd")
_WHOLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Layers of these kinds have no neurons at their output: none at all, or some inside that only an adapter can reach.
RECURRENT = ("lstm", "gru", "rnn", "multiheadattention")
_NO_NEURONS = ("embedding", *RECURRENT)
_ROUNDING = re.compile(r"(round|sign|\w*fake_quant\w*|quantize_(per|affine)\w*)(\.\w+)?")


def kind_of(call: Call) -> str:
    """One name for a function, the module that wraps it, and a quantised form of that such as QuantReLU."""
    name = call if isinstance(call, str) else type(call).__name__.removeprefix("Quant")
    return name.lower().replace("_", "")


def is_standard(layer: nn.Module) -> bool:
    """Whether this is a linear or a convolutional layer of PyTorch's, or a quantised form of one."""
    return isinstance(layer, _WHOLE) or type(layer).__module__.startswith("torch.ao.nn")


class _SeenCall(NamedTuple):
    """A call, the shape that came out, whether that was its own input, and whether it wrote to its input."""

    call: Call
    shape: torch.Size
    same: bool = False
    wrote: bool = False


class OutputPath:
    """The calls that one output of a layer went through. `tensor` is where it has got to; None at its end.

    Neurons inside a layer have the name of their `part`, and their path ends at once. The last `axes` hold the neurons.
    """

    def __init__(self, layer: nn.Module, result: torch.Tensor, part: str | None = None, axes: int = 1) -> None:
        self.layer, self.part, self.axes, self.dtype = layer, part, axes, result.dtype
        self.whole_numbers = is_cell(layer) and bool((result == result.round()).all())
        self.steps: list[_SeenCall] = []
        self.tensor: torch.Tensor | None = None
        self.writes = 0
        # Enough of the layer's output to tell its rows apart.
        self.sums = (result.dequantize() if result.is_quantized else result).float().sum(-1)
        self.extend(layer, result)

    def extend(self, call: Call, result: torch.Tensor) -> None:
        same = result is self.tensor
        self.steps.append(_SeenCall(call, result.shape, same, same and writes_to(result) != self.writes))
        self.activated = kind_of(call) in ACTIVATIONS or self.part is not None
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


class ModuleLayers(NamedTuple):
    """A module's `units`, which are heard as a whole, and those of them that have neurons.

    Attributes
    ----------
    around
        The modules that hold units.
    weighted
        The submodules that hold a matrix or a kernel.
    """

    units: list[nn.Module]
    with_neurons: set[nn.Module]
    around: list[nn.Module]
    weighted: set[nn.Module]

    @classmethod
    def of(cls, module: nn.Module, handles: Mapping[str, WeightHandle]) -> "ModuleLayers":
        matrices = [each for each in handles.values() if each.like.ndim > 1 and each.group.role != "bias"]
        weighted = {home.module for handle in matrices for home in handle.homes}
        parts = dict(_parts(module, weighted))
        units = [each for each, whole in parts.items() if whole]
        with_neurons = {
            unit
            for unit in units
            if adapter_of(unit).opens or (weighted & set(unit.modules()) and not kind_of(unit).startswith(_NO_NEURONS))
        }
        return cls(units, with_neurons, [each for each, whole in parts.items() if not whole], weighted)


def _parts(module: nn.Module, weighted: set[nn.Module]) -> Iterator[tuple[nn.Module, bool]]:
    """The submodules down to the units, and whether each is one: a layer, or whatever holds none."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    below = [each for each in module.modules() if each is not module]
    container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    holds_layers = container or any(each in weighted or adapter_of(each).opens for each in below)
    whole = adapter_of(module).opens or isinstance(module, _WHOLE) or not holds_layers
    yield module, whole
    for child in () if whole else module.children():
        yield from _parts(child, weighted)


class _PathProbe(Probe):
    """Starts a path for each step of a layer's inner neurons."""

    def __init__(self, finder: "PathFinder", layer: nn.Module, settings: CellDamage | None) -> None:
        super().__init__(settings.uses if settings else ("",))
        self._finder, self._layer, self._settings = finder, layer, settings

    def advance(self, steps: int, size: Any = None) -> int:
        self._finder.steps.setdefault(self._layer, []).append(steps)
        return super().advance(steps, size)

    def emit(self, outputs: torch.Tensor, step: int, part: str = "") -> torch.Tensor:
        self._finder.paths.append(OutputPath(self._layer, outputs, part))
        return self._finder.flow.replaced(outputs, self._layer) if self._layer in self._finder.flow.cells else outputs

    def settings(self, inputs: torch.Tensor, step: int) -> CellSettings:
        return self._settings.at(inputs, step, self.use) if self._settings else UNCHANGED


class PathFinder(CallListener):
    """Follows each output of each layer from call to call, up to its activation.

    A call with `settings` for the cells only shows shapes, and which of the settings are read. That is much quicker.

    Attributes
    ----------
    closed
        The layers with inner neurons that are left to run by themselves, each with the reason.
    steps
        For each other such layer: how many time steps each of its calls ran.
    rounded
        The shapes of the tensors that were quantised, be they weights or signals.
    uses
        The cells that serve several layers of neurons of one size, as a `Probe` takes that.
    listed
        If the module's answer is a list of tensors: its length.
    failed
        The layer that was running when an error was raised.
    samples, labels
        Set when the call has ended: its size, and the labels that reached its outputs.
    """

    def __init__(
        self,
        layers: ModuleLayers,
        closed: Mapping[nn.Module, str],
        settings: Mapping[nn.Module, CellDamage] | None = None,
    ) -> None:
        super().__init__()
        self.layers, self.closed, self._settings = layers, closed, settings or {}
        self.paths: list[OutputPath] = []
        self.uses: dict[nn.Module, tuple[str, ...]] = {}
        # For each call of a cell: the layer that fed it, and the paths that it started.
        self._cell_calls: dict[nn.Module, list[tuple[nn.Module | None, list[OutputPath]]]] = {}
        self.steps: dict[nn.Module, list[int]] = {}
        self.failed: nn.Module | None = None
        self.rounded: set[torch.Size] = set()
        self.samples, self.listed = 0, 0
        self.labels: frozenset = frozenset()
        self._tracing = settings is None
        cells = (each for each in layers.with_neurons if (cell := cell_adapter(each)) and cell.traced)
        self.flow = LabelFlow(cells if self._tracing else ())
        self.spotter = SpikeSpotter(layers.with_neurons)
        self._open: list[OutputPath] = []
        # The calls under way of layers that are not PyTorch's own, and the axes that the last convolution gave.
        self._running = ExitStack()
        self._in_known_layer, self._axes = 0, 1
        self._feeder: nn.Module | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._running)
            for layer in self.layers.with_neurons - self.closed.keys():
                if adapter_of(layer).opens:
                    stack.enter_context(
                        opened(layer, partial(self._run, layer, _PathProbe(self, layer, self._settings.get(layer))))
                    )
            stack.enter_context(self.attached(self.layers.units))
            for root in (self.layers.around or self.layers.units)[:1]:
                stack.enter_context(root.register_forward_hook(self._returned))
            if self._tracing:
                stack.enter_context(self.spotter.attached([*self.layers.units, *self.layers.around]))
            yield

    def _returned(self, module: nn.Module, arguments: tuple, output: Any) -> None:
        while isinstance(output, tuple) and output:
            output = output[0]
        self.listed = len(output) if is_record(output) else 0

    def runs_sequences(self, layer: nn.Module) -> bool:
        """Whether one call of the layer runs all time steps."""
        cell = cell_adapter(layer)
        return cell.time_axis(layer) is not None if cell else max(self.steps.get(layer, [1])) > 1

    def finish(self, outputs: torch.Tensor, samples: int) -> None:
        self.samples, self.labels = samples, self.flow.labels(outputs)
        for path in self.paths:
            path.tensor = None
        for layer, calls in self._cell_calls.items():
            inputs = [(feeder, paths[0].steps[0].shape) for feeder, paths in calls if paths]
            if any(uses := _uses(inputs, self.runs_sequences(layer))):
                self.uses[layer] = uses
                for use, (_, paths) in zip(cycle(uses), calls):
                    for path in paths:
                        path.part = use

    def _run(self, layer: nn.Module, probe: Probe, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        feeder, earlier = self._feeder, len(self.paths)
        probe.begin_call()
        with ExitStack() as stack:
            if layer in self.flow.cells:
                stack.enter_context(self.flow.inside(layer, (args, kwargs)))
            self.failed, self._in_known_layer, self._depth = layer, self._in_known_layer + 1, self._depth + 1
            result = adapter_of(layer).run(layer, forward, probe, *args, **kwargs)
            self.failed, self._in_known_layer, self._depth = None, self._in_known_layer - 1, self._depth - 1
        if is_cell(layer):
            self._cell_calls.setdefault(layer, []).append((feeder, self.paths[earlier:]))
        return result

    def _is_custom(self, module: nn.Module) -> bool:
        """Whether this is a layer of which nothing is known but that it has weights."""
        known = is_standard(module) or adapter_of(module).opens
        return self._tracing and module in self.layers.with_neurons and not known

    def _enter(self, module: nn.Module, arguments: tuple) -> tuple:
        if not self._depth:
            self._axes = 1
            if self._is_custom(module):
                self._running.enter_context(self.flow.inside(module, arguments))
        return super()._enter(module, arguments)

    def _leave(self, module: nn.Module, arguments: tuple, output: Any) -> Any:
        if self._depth == 1:
            self._running.close()
        return super()._leave(module, arguments, output)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), function_name(func)
        if self._tracing or self.flow.unread:
            self.flow.note(name, args, kwargs or {}, result)
        if not self._in_known_layer:
            self.spotter.note(name, args)
            if _ROUNDING.fullmatch(name) and isinstance(given := signal(args), torch.Tensor) and given.ndim > 1:
                self.rounded.add(given.shape)
        if name.startswith("conv") and name[-2:] in ("1d", "2d", "3d"):
            self._axes = 1 + int(name[-2])
        elif name in ("linear", "matmul", "addmm", "mm"):
            self._axes = 1
        return result

    def expect(self, call: Call, given: torch.Tensor) -> torch.Tensor:
        # A write such as `x *= 2` makes another signal of the same tensor, and ends a path as `x * 2` would.
        self._open = [each for each in self._open if each.tensor is not None and writes_to(each.tensor) == each.writes]
        self._feeder = next((each.layer for each in self._open if each.tensor is given), None)
        return given

    def heard(self, call: Call, given: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
        path = next((each for each in self._open if given is not None and each.tensor is given), None)
        if isinstance(call, nn.Module) and call in self.layers.with_neurons:
            if path:
                path.tensor = None
            if not adapter_of(call).opens:
                result = self.flow.replaced(result, call) if self._is_custom(call) else result
                kernel = getattr(call, "kernel_size", None)
                axes = 1 + len(kernel) if isinstance(kernel, tuple) and self._axes == 1 else self._axes
                self.paths.append(OutputPath(call, result, axes=axes))
                self._open.append(self.paths[-1])
        elif path and given is not None and _carries_on(call, given, result):
            path.extend(call, result)
        return result


def _uses(calls: list[tuple[nn.Module | None, torch.Size]], sequences: bool) -> tuple[str, ...]:
    """The uses of a cell, from the layer that fed each call and the shape that came out.

    A cell that is handed its state can serve several layers. Their calls then come round in a fixed order.
    """
    # The first step may differ, as where a constant current is computed before the loop.
    later = calls if sequences else calls[1:]
    period = len(set(later))
    if period < 2 or len(calls) % period or later[period:] != later[:-period] or len(calls) < (2 - sequences) * period:
        return ("",)
    shapes = [shape for _, shape in calls[:period]]
    return tuple(f"#{before + 1}" if (before := shapes[:at].count(shape)) else "" for at, shape in enumerate(shapes))


def _carries_on(call: Call, given: torch.Tensor, result: torch.Tensor) -> bool:
    kind = kind_of(call)
    if kind.startswith(_BRIDGES):
        return True
    if result.shape != given.shape or "softm" in kind or kind.startswith(_NO_NEURONS):
        return False
    return isinstance(call, nn.Module) or kind in ACTIVATIONS or kind.startswith(_NORMS)
