"""A module's neurons: where their outputs can be read and changed while it runs.

A layer's neurons end at its activation, which may be a shared module or a plain function. So the layer's
output is followed from call to call, by the identity of the tensor. A layer whose neurons lie inside it, such
as a spiking or a recurrent one, is run by its adapter instead, which reports each step to a probe.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.eager import EagerMode, uncompiled
from unscathed.engines.torch.libraries.known import adapter_of
from unscathed.engines.torch.libraries.probe import UNCHANGED, CellSettings, Probe, replacing, signal, with_signal
from unscathed.faults.damage import KEYED_OPERATIONS, Edit
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Group
from unscathed.support.errors import InputError

# A submodule, or the name of a torch function.
Call = nn.Module | str


class Route(NamedTuple):
    """The calls from a layer to its activation, and whether the last of them overwrites its input."""

    calls: tuple[Call, ...]
    in_place: bool = False


class RowOrder(Enum):
    """How the rows along a layer's batch axis belong to the samples."""

    # One sample after another, each with one row or, after a flatten, with a row for each token or step.
    BY_SAMPLE = auto()
    # One step after another, each with a row for each sample.
    BY_STEP = auto()
    # The layer runs once for all samples, as on a table of positions.
    SHARED = auto()
    # The samples have unlike numbers of rows, as where padding is left out.
    UNKNOWN = auto()


@dataclass(frozen=True, eq=False)
class ActivationHook:
    """The neurons whose outputs appear at the end of a route, which starts at their layer.

    A layer that runs several times takes its `routes` in turn; None marks a call that serves another group.
    Neurons `inside` a layer have no routes, but that layer and the part of it that they are.

    Attributes
    ----------
    group
        Its shape is that of the last axes. `batch_axis` holds the samples.
    sequence, one_of_several
        Whether one call of the layer runs several time steps, and whether the layer also runs at another size.
    uses
        As for a `Probe`. The part that these neurons are is then one of them.
    rows
        How many rows each call was seen to have, for each sample or, if they are shared, in all.
    """

    group: Group
    routes: tuple[Route | None, ...]
    batch_axis: int = 0
    order: RowOrder = RowOrder.BY_SAMPLE
    inside: tuple[nn.Module, str] | None = None
    sequence: bool = False
    one_of_several: bool = False
    uses: tuple[str, ...] = ("",)
    rows: frozenset[float] | None = None

    @cached_property
    def layer(self) -> Any:
        return self.inside[0] if self.inside else next(route.calls[0] for route in self.routes if route)

    def fits(self, outputs: torch.Tensor) -> bool:
        """Whether these outputs have the group's shape. A cell's neurons are all that follows the samples."""
        whole = self.inside and adapter_of(self.layer).is_cell
        return outputs.shape[self.batch_axis + 1 if whole else -len(self.group.shape) :] == self.group.shape

    def takes(self, inputs: torch.Tensor) -> bool:
        """Whether a cell that gets these inputs, of one step or of several, runs this group's neurons."""
        leading = inputs.ndim - len(self.group.shape) - self.batch_axis
        return inputs.shape[-len(self.group.shape) :] == self.group.shape and 1 <= leading <= 1 + self.sequence

    def damage(
        self, outputs: torch.Tensor, edits: Sequence[Edit], samples: np.ndarray, step: int, repeat: int = 0
    ) -> torch.Tensor:
        """The outputs under the edits.

        `samples` holds the place in its batch of each sample in this call, and `repeat` how many of the group's
        repeats came before it.
        """
        for edit in edits:
            if edit.highest is not None and len(edit.highest) != self.group.size:
                raise InputError(
                    f'"{edit.group}" has {self.group.size} neurons in one batch and {len(edit.highest)} in another, '
                    "so a fault would not hit the same ones. Pad or resize the samples to one shape."
                )
            if edit.operation in KEYED_OPERATIONS and not self._knows_rows(outputs, len(samples)):
                raise InputError(
                    f'the rows of "{edit.group}" cannot be matched to samples, so it takes no fault that is drawn anew '
                    "for each sample. Leave it out with only=, or draw the fault once a trial."
                )
        if not outputs.numel():
            return outputs
        rows = outputs.movedim(self.batch_axis, 0)
        count = outputs.numel() // self.group.size
        if self.order in (RowOrder.SHARED, RowOrder.UNKNOWN) or count % len(samples):
            # All rows count as the first sample of the whole data, whichever batch this is.
            samples = np.array([-edits[0].first_sample])
        by_step = self.order is RowOrder.BY_STEP and not len(rows) % len(samples)
        rows = rows.unflatten(0, (-1, len(samples))).transpose(0, 1) if by_step else rows
        flat = damage_outputs(rows.reshape(len(samples), -1, self.group.size), self.group, edits, samples, step, repeat)
        rows = flat.reshape(rows.shape)
        return (rows.transpose(0, 1).flatten(0, 1) if by_step else rows).movedim(0, self.batch_axis)

    def _knows_rows(self, outputs: torch.Tensor, samples: int) -> bool:
        """Whether this call has the rows that the test calls led us to expect. An expert's depend on the data."""
        if self.order is RowOrder.UNKNOWN or self.rows is None:
            return self.order is not RowOrder.UNKNOWN
        return outputs.numel() / self.group.size / (1 if self.order is RowOrder.SHARED else samples) in self.rows

    def unpadded(self, outputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The outputs at the tokens that an attention mask keeps, if they have a row for each token."""
        rows = outputs.movedim(self.batch_axis, 0).reshape(-1, self.group.size)
        if mask.ndim != 2 or len(rows) != mask.numel() or self.order is RowOrder.SHARED or not mask.any():
            return outputs
        return rows[(mask.T if self.order is RowOrder.BY_STEP else mask).flatten() != 0]


def clip(outputs: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return outputs.nan_to_num(0.0).clamp(low, high)


def function_name(function: Any) -> str:
    return getattr(function, "__name__", str(function)).strip("_")


@contextmanager
def hooked(modules: Iterable[nn.Module], before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """Within the block, each of the modules has these as its forward hooks."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(before))
            stack.enter_context(module.register_forward_hook(after))
        yield


class CallListener(EagerMode):
    """Intercepts the calls of some submodules and of the torch functions between them, but none inside those."""

    def __init__(self) -> None:
        super().__init__()
        self._depth = 0

    def expect(self, call: Call, given: torch.Tensor) -> torch.Tensor:
        """Runs before each call. Returns the tensor to give to it."""
        raise NotImplementedError

    def heard(self, call: Call, given: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
        """Runs after each call. Returns the tensor to go on with."""
        raise NotImplementedError

    def _pass_on(self, value: Any, tell: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """A call's arguments or its output, with what `tell` makes of the signal. Its own calls are not heard."""
        tensor = signal(value)
        if self._depth or tensor is None:
            return value
        self._depth += 1
        try:
            changed = tell(tensor)
            return value if changed is tensor else with_signal(value, changed)
        finally:
            self._depth -= 1

    def _enter(self, module: nn.Module, arguments: tuple) -> tuple:
        arguments = self._pass_on(arguments, partial(self.expect, module))
        self._depth += 1
        return arguments

    def _leave(self, module: nn.Module, arguments: tuple, output: Any) -> Any:
        self._depth -= 1
        return self._pass_on(output, partial(self.heard, module, signal(arguments)))

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._depth:
            return func(*args, **kwargs)
        name = function_name(func)
        args = self._pass_on(args, partial(self.expect, name))
        result = func(*args, **kwargs)
        output = self._pass_on(result, partial(self.heard, name, signal(args)))
        # The caller may go on with the tensor that it passed as `out`.
        return result.copy_(output) if output is not result and result is kwargs.get("out") else output

    @contextmanager
    def attached(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        with hooked(modules, self._enter, self._leave), self:
            yield


def opened(layer: nn.Module, run: Callable[..., Any]) -> AbstractContextManager:
    """Within the block, a call of the layer is `run(its own forward, the arguments)`."""
    # The signature stays, since callers look there for a parameter that takes a state.
    return replacing(layer, "forward", wraps(layer.forward)(partial(run, layer.forward)))


@dataclass(eq=False)
class _PendingRoute:
    """One call of a layer on its way to the activation: `tensor` has come out of the first `done` calls."""

    hook: ActivationHook
    route: Route
    earlier_calls: int
    tensor: torch.Tensor
    done: int = 1
    # The tensor that the module expects an in-place activation to overwrite.
    target: torch.Tensor | None = None

    def awaits(self, call: Call, given: torch.Tensor | None) -> bool:
        return self.tensor is given and call == self.route.calls[self.done]


Change = Callable[[ActivationHook, torch.Tensor, int], torch.Tensor]


class CellDamage(NamedTuple):
    """A cell's `uses`, and a function from its inputs, the step and the use to the settings of its constants."""

    uses: tuple[str, ...]
    at: Callable[[torch.Tensor, int, str], CellSettings]


class _HookProbe(Probe):
    """Passes what a layer reports to the hooks inside it."""

    def __init__(
        self, hooks: list[ActivationHook], change: Change, force: Change | None, settings: CellDamage | None
    ) -> None:
        super().__init__(settings.uses if settings else hooks[0].uses)
        self._hooks, self._change, self._force, self._settings = hooks, change, force, settings

    def _through(self, change: Change | None, outputs: torch.Tensor, step: int, part: str) -> torch.Tensor:
        for hook in self._hooks:
            if change and hook.inside and hook.inside[1] == part + self.use and hook.fits(outputs):
                return change(hook, outputs, step)
        return outputs

    def emit(self, outputs: torch.Tensor, step: int, part: str = "") -> torch.Tensor:
        return self._through(self._change, outputs, step, part)

    def force(self, values: torch.Tensor, step: int) -> torch.Tensor:
        return self._through(self._force, values, step, "")

    def settings(self, inputs: torch.Tensor, step: int) -> CellSettings:
        return self._settings.at(inputs, step, self.use) if self._settings else UNCHANGED


class HookRunner(CallListener):
    """Replaces the outputs at each hook by `change(hook, outputs, step)`. Without steps, earlier calls are counted.

    `force` does the same for `Probe.force`, and `settings` serves `Probe.settings` for some layers.

    Attributes
    ----------
    missed
        After the run: the hooks whose layers' outputs did not take their route.
    """

    def __init__(
        self,
        hooks: Iterable[ActivationHook],
        change: Change,
        force: Change | None = None,
        settings: Mapping[nn.Module, CellDamage] | None = None,
    ) -> None:
        super().__init__()
        self._change = change
        self._hooks: list[ActivationHook] = []
        inside: dict[nn.Module, list[ActivationHook]] = {layer: [] for layer in settings or ()}
        for hook in hooks:
            (inside.setdefault(hook.layer, []) if hook.inside else self._hooks).append(hook)
        self._probes = {
            layer: _HookProbe(each, change, force, (settings or {}).get(layer)) for layer, each in inside.items()
        }
        self._layer_calls: Counter[Call] = Counter()
        self._calls: Counter[ActivationHook] = Counter()
        self._under_way: list[_PendingRoute] = []
        self.missed: list[ActivationHook] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        calls = {call for hook in self._hooks for route in hook.routes if route for call in route.calls}
        with ExitStack() as stack:
            for layer, probe in self._probes.items():
                stack.enter_context(opened(layer, partial(self._run, layer, probe)))
            # A mode slows every call. It is needed to follow routes, and to keep fused kernels from skipping a layer.
            if self._hooks or not all(adapter_of(layer).is_cell for layer in self._probes):
                stack.enter_context(self.attached(call for call in calls if isinstance(call, nn.Module)))
            else:
                stack.enter_context(uncompiled())
            yield
        self.missed += [each.hook for each in self._under_way]

    def is_padded(self, layer: nn.Module) -> bool:
        return layer in self._probes and self._probes[layer].padded

    def _run(self, layer: nn.Module, probe: Probe, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        probe.begin_call()
        self._depth += 1
        try:
            return adapter_of(layer).run(layer, forward, probe, *args, **kwargs)
        finally:
            self._depth -= 1

    def expect(self, call: Call, given: torch.Tensor) -> torch.Tensor:
        for each in self._under_way:
            if each.route.in_place and each.done == len(each.route.calls) - 1 and each.awaits(call, given):
                # An activation keeps its output for the backward pass, so in training it overwrites a copy.
                each.target, each.tensor = given, given.clone() if given.requires_grad else given
                return each.tensor
        return given

    def heard(self, call: Call, given: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
        arrived = [each for each in self._under_way if each.awaits(call, given)]
        for each in arrived:
            self._under_way.remove(each)
            each.done += 1
        if isinstance(call, nn.Module):
            arrived += self._started(call, result)
        for each in arrived:
            if each.done < len(each.route.calls):
                each.tensor = result
                self._under_way.append(each)
                continue
            if each.hook.fits(result):
                result = self._changed(each.hook, result, each.earlier_calls)
            else:
                self.missed.append(each.hook)
            # After `x.relu_()` the module reads `x`, and not what the call returned.
            if each.target is not None and result is not each.target:
                result = each.target.copy_(result)
        return result

    def _started(self, layer: nn.Module, result: torch.Tensor) -> Iterator[_PendingRoute]:
        turn = self._layer_calls[layer]
        self._layer_calls[layer] += 1
        for hook in self._hooks:
            if hook.layer is layer and (route := hook.routes[turn % len(hook.routes)]):
                yield _PendingRoute(hook, route, self._calls[hook], result)
                self._calls[hook] += 1

    def _changed(self, hook: ActivationHook, result: torch.Tensor, earlier_calls: int) -> torch.Tensor:
        changed = self._change(hook, result.dequantize() if result.is_quantized else result, earlier_calls)
        if result.is_quantized:
            return torch.quantize_per_tensor(changed, result.q_scale(), result.q_zero_point(), result.dtype)
        return changed
