"""A module's neurons: where their outputs can be read and changed while it runs.

A layer's neurons end at its activation, which may be a shared module or a plain function. So the layer's
output is followed from call to call, by the identity of the tensor.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from unscathed.faults.damage import Edit
from unscathed.faults.sites import Group
from unscathed.networks.torch.injury import injure_outputs

# A submodule, or the name of a torch function.
Call = nn.Module | str


@dataclass(frozen=True, eq=False)
class Tap:
    """The neurons whose outputs appear after the calls in `path`, the first of which is their layer.

    The group's shape is that of the last axes. `batch_axis` holds the samples; in a `sequence`, axis 0 holds
    the time steps.
    """

    group: Group
    path: tuple[Call, ...]
    batch_axis: int = 0
    sequence: bool = False

    def injure(self, outputs: torch.Tensor, edits: Sequence[Edit], samples: np.ndarray, step: int) -> torch.Tensor:
        if self.sequence:
            steps = [self._injure(each, 0, edits, samples, at) for at, each in enumerate(outputs, step)]
            return torch.stack(steps)
        return self._injure(outputs, self.batch_axis, edits, samples, step)

    def _injure(
        self, outputs: torch.Tensor, axis: int, edits: Sequence[Edit], samples: np.ndarray, step: int
    ) -> torch.Tensor:
        rows = outputs.movedim(axis, 0)
        if prod(rows.shape[: rows.ndim - len(self.group.shape)]) % len(samples):
            # A layer that runs once for the whole batch.
            samples = np.zeros(1, np.int64)
        flat = rows.reshape(len(samples), -1, self.group.size)
        return injure_outputs(flat, self.group, edits, samples, step).reshape(rows.shape).movedim(0, axis)


def clip(outputs: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return outputs.nan_to_num(0.0).clamp(low, high)


def signal(value: Any) -> torch.Tensor | None:
    """The tensor that a call takes or gives: itself, or the first part of a tuple."""
    while isinstance(value, tuple) and value:
        value = value[0]
    return value if isinstance(value, torch.Tensor) else None


def _with_signal(value: Any, tensor: torch.Tensor) -> Any:
    if not isinstance(value, tuple):
        return tensor
    if hasattr(value, "set"):
        return value.set(value=tensor)
    parts = (_with_signal(value[0], tensor), *value[1:])
    return type(value)(*parts) if hasattr(value, "_fields") else parts


def function_name(function: Any) -> str:
    return getattr(function, "__name__", str(function)).strip("_")


class Listener(TorchFunctionMode):
    """Hears the calls of some submodules, each as a whole, and of the torch functions between them."""

    def __init__(self) -> None:
        super().__init__()
        self._depth = 0

    def heard(self, call: Call, given: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _pass_on(self, call: Call, arguments: tuple, output: Any) -> Any:
        result = signal(output)
        if self._depth or result is None:
            return output
        self._depth += 1
        try:
            changed = self.heard(call, signal(arguments), result)
            return output if changed is result else _with_signal(output, changed)
        finally:
            self._depth -= 1

    def _enter(self, module: nn.Module, arguments: tuple) -> None:
        self._depth += 1

    def _leave(self, module: nn.Module, arguments: tuple, output: Any) -> Any:
        self._depth -= 1
        return self._pass_on(module, arguments, output)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        return output if self._depth else self._pass_on(function_name(func), args, output)

    @contextmanager
    def attached(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(self._enter))
                stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield


class Tapper(Listener):
    """Replaces the outputs at each tap by `change(tap, outputs, number of earlier calls)`."""

    def __init__(self, taps: Iterable[Tap], change: Callable[[Tap, torch.Tensor, int], torch.Tensor]) -> None:
        super().__init__()
        self._taps, self._change = list(taps), change
        self._calls: Counter[Tap] = Counter()
        # For each tap under way: the tensor reached, and how many calls of its path lie behind.
        self._reached: dict[Tap, tuple[torch.Tensor, int]] = {}

    def tapping(self) -> Any:
        calls = {call for tap in self._taps for call in tap.path}
        return self.attached(call for call in calls if isinstance(call, nn.Module))

    def heard(self, call: Call, given: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
        arrived = []
        for tap, (tensor, done) in self._reached.items():
            if tensor is given and call == tap.path[done]:
                arrived.append((tap, done + 1))
        if isinstance(call, nn.Module):
            arrived += [(tap, 1) for tap in self._taps if tap.path[0] is call]
        for tap, done in arrived:
            self._reached.pop(tap, None)
            if done == len(tap.path) and result.shape[-len(tap.group.shape) :] == tap.group.shape:
                result = self._changed(tap, result)
        self._reached |= {tap: (result, done) for tap, done in arrived if done < len(tap.path)}
        return result

    def _changed(self, tap: Tap, result: torch.Tensor) -> torch.Tensor:
        changed = self._change(tap, result.dequantize() if result.is_quantized else result, self._calls[tap])
        self._calls[tap] += 1
        if result.is_quantized:
            return torch.quantize_per_tensor(changed, result.q_scale(), result.q_zero_point(), result.dtype)
        cell = tap.path[0]
        if tap.group.spiking and isinstance(cell, nn.Module) and "spk" in cell._buffers:
            # A recurrent snnTorch layer feeds back its own copy of the spikes.
            cell._buffers["spk"] = changed
        return changed
