"""How a module is called on a batch, and how its answer becomes one row of outputs a sample."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import nn

from unscathed.engines.torch.libraries.known import adapter_of
from unscathed.engines.torch.samples import Samples
from unscathed.support import limits
from unscathed.support.devices import raise_if_out_of_memory
from unscathed.support.errors import InputError, check_count

# The most numbers that a call of the module should put into one tensor.
_LARGEST_TENSOR = 2**23


@dataclass(frozen=True)
class Calling:
    """The options of `from_torch` that say how to run the module."""

    steps: int | None = None
    stepwise: bool = False
    time_first: bool = False
    batch_size: int | None = None
    output: Callable[[Any], torch.Tensor] | None = None
    reset: Callable[[Any], Any] | str | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_count("steps", self.steps, 1, limits.STEPS)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if (self.steps is not None) + bool(self.stepwise) + bool(self.time_first) > 1:
            raise InputError("steps, stepwise and time_first exclude each other. Give one of them.")
        if self.output is not None and not callable(self.output):
            raise InputError(f"output must be a function of what the module returns, not {self.output!r}.")

        if self.reset is not None and not callable(self.reset) and not isinstance(self.reset, str):
            raise InputError(f"reset must be a function of the module, or the name of its method, not {self.reset!r}.")

    @property
    def settings(self) -> dict[str, Any]:
        """The options, with a name for each function."""
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: getattr(each, "__name__", "custom") if callable(each) else each for name, each in given.items()}

    @property
    def looped(self) -> bool:
        """Whether the loop over time is ours."""
        return self.stepwise or self.steps is not None

    def check(self, samples: Samples) -> None:
        """Refuse samples that lack the axis of steps which the options speak of."""
        if (self.stepwise or self.time_first) and len(samples.tensors) > 1:
            raise InputError(
                "stepwise and time_first take one array of inputs, since nothing tells which of several have steps. "
                "Leave the option out, and give the module a forward() that takes them with the samples first."
            )
        if samples.first.ndim < (3 if self.stepwise else 1 + self.time_first):
            raise InputError(f"the inputs must have shape (samples, steps, ...), not {tuple(samples.first.shape)}.")

    def width(self, samples: Samples) -> int:
        """How many numbers of one sample go into one call."""
        return samples.width // (samples.first.shape[1] if self.stepwise else 1)

    def rows_at_once(self, samples: Samples, largest: int) -> int:
        """How many samples go into one call, if each takes `largest` numbers in the module's largest tensor."""
        # Images and sequences swell in the first layer, so fewer of them than of flat rows fit the processor's cache.
        budget = 2**19 if self.stepwise or all(each.ndim <= 2 for each in samples.tensors.values()) else 2**17
        return self.batch_size or min(max(budget // self.width(samples), 8), 4096, max(1, _LARGEST_TENSOR // largest))

    def clear(self, module: nn.Module) -> None:
        """Make a borrowed module forget its last call."""
        for layer in module.modules():
            adapter_of(layer).clear_state(layer)
        if self.reset is None:
            return
        try:
            getattr(module, self.reset)() if isinstance(self.reset, str) else self.reset(module)
        except Exception as error:
            raise_if_out_of_memory(error)
            raise InputError(
                f"reset raised {type(error).__name__}: {str(error).rstrip('.')}. It must be a function that takes the "
                "module and clears its state, or the name of a method that does."
            ) from error

    def __call__(self, module: nn.Module, samples: Samples, on_step: Callable[[int], None]) -> torch.Tensor:
        count, looped = len(samples), self.looped
        adapters = [(layer, adapter_of(layer)) for layer in module.modules()]
        for layer, adapter in adapters:
            adapter.expect_batch(layer, count, looped)
        if looped:
            return self._loop(module, samples, on_step)
        if samples.folded:
            samples = samples.map(lambda each: each.flatten(0, 1))
        elif self.time_first:
            samples = samples.map(lambda each: each.transpose(0, 1).contiguous())
        args, kwargs = samples.arguments()
        answer = self.answer(module(*args, **kwargs), any(adapter.is_cell for _, adapter in adapters))
        if any(adapter.folds_steps for _, adapter in adapters) and len(answer) > count and not len(answer) % count:
            return answer.unflatten(0, (count, -1)).sum(1)
        return answer

    def _loop(self, module: nn.Module, samples: Samples, on_step: Callable[[int], None]) -> torch.Tensor:
        # Some modules take their state as an argument, and return the next one last.
        stateful = not isinstance(module, torch.jit.ScriptModule) and (
            "state" in inspect.signature(module.forward).parameters
        )
        total: Any = 0
        state = None
        for step in range(self.steps or samples.first.shape[1]):
            on_step(step)
            args, kwargs = samples.map(
                torch.clone if self.steps else partial(torch.select, dim=1, index=step)
            ).arguments()
            result = module(*args, **kwargs, state=state) if stateful else module(*args, **kwargs)
            state = result[-1] if stateful else None
            total = total + self.answer(result)
        return total

    def answer(self, result: Any, spiking: bool = False) -> torch.Tensor:
        """The tensor that counts in what the module returns. A `spiking` one may list a tensor for each step."""
        answer = self.output(result) if self.output else result
        while isinstance(answer, tuple | list | Mapping) and len(answer):
            if spiking and is_record(answer):
                answer = torch.stack(list(answer))
                break
            named = isinstance(answer, Mapping)
            answer = answer.get("logits", next(iter(answer.values()))) if named else answer[0]  # type: ignore[union-attr]
        if not isinstance(answer, torch.Tensor) or answer.ndim == 0:
            raise InputError(
                f"the module returns a {type(result).__name__} that holds no tensor with a row a sample. "
                "Pass output=, a function that picks one."
            )
        answer = (answer.dequantize() if answer.is_quantized else answer).float()
        return answer[:, None] if answer.ndim == 1 else answer


def is_record(value: Any) -> bool:
    """Whether this is a list that may hold a tensor for each time step."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    return all(isinstance(each, torch.Tensor) and each.shape == value[0].shape for each in value)
