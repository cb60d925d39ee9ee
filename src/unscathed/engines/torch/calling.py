"""How a module is called on a batch, and how its answer becomes one row of outputs a sample."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from unscathed.support import limits
from unscathed.support.errors import InputError, check_count


@dataclass(frozen=True)
class Calling:
    """The options of `from_torch` that say how to run the module."""

    steps: int | None = None
    stepwise: bool = False
    time_first: bool = False
    batch_size: int | None = None
    output: Callable[[Any], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_count("steps", self.steps, 1, limits.STEPS)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if (self.steps is not None) + bool(self.stepwise) + bool(self.time_first) > 1:
            raise InputError("steps, stepwise and time_first exclude each other. Give one of them.")
        if self.output is not None and not callable(self.output):
            raise InputError(f"output must be a function of what the module returns, not {self.output!r}.")

    @property
    def looped(self) -> bool:
        """Whether the loop over time is ours."""
        return self.stepwise or self.steps is not None

    def rows_at_once(self, inputs: torch.Tensor) -> int:
        """Images and sequences swell in the first layer, so they go in smaller batches than flat rows."""
        budget = 2**19 if inputs.ndim == 2 or self.stepwise else 2**17
        per_row = inputs[0, 0].numel() if self.stepwise else inputs[0].numel()
        return self.batch_size or min(max(budget // max(1, per_row), 8), 4096)

    def __call__(self, module: nn.Module, batch: torch.Tensor, on_step: Callable[[int], None]) -> torch.Tensor:
        if not self.looped:
            return self.answer(module(batch.transpose(0, 1).contiguous() if self.time_first else batch))
        # Norse's modules take their state as an argument and return the next one.
        stateful = not isinstance(module, torch.jit.ScriptModule) and (
            "state" in inspect.signature(module.forward).parameters
        )
        total: Any = 0
        state = None
        for step in range(self.steps or batch.shape[1]):
            on_step(step)
            now = batch.clone() if self.steps else batch[:, step]
            result = module(now, state) if stateful else module(now)
            state = result[-1] if stateful else None
            total = total + self.answer(result)
        return total

    def answer(self, result: Any) -> torch.Tensor:
        answer = self.output(result) if self.output else result
        while isinstance(answer, tuple | list | Mapping) and len(answer):
            named = isinstance(answer, Mapping)
            answer = answer.get("logits", next(iter(answer.values()))) if named else answer[0]  # type: ignore[union-attr]
        if not isinstance(answer, torch.Tensor) or answer.ndim == 0:
            raise InputError(
                f"the module returns a {type(result).__name__} that holds no tensor with a row a sample. "
                "Pass output=, a function that picks one."
            )
        return (answer.dequantize() if answer.is_quantized else answer).float()
