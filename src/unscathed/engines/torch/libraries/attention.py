"""PyTorch's attention, which applies its four linear layers inside one function."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.libraries.probe import Probe

_ARGUMENTS = inspect.signature(functional.multi_head_attention_forward)


class Attention(Adapter):
    """Its neurons are the features of the queries, the keys, the values and the output, for all tokens."""

    classes = ("torch.nn.modules.activation.MultiheadAttention",)
    opens = True

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        # The layer leaves its fused kernel while any mode is active.
        with _Projecting(probe):
            return forward(*args, **kwargs)


class _Projecting(TorchFunctionMode):
    """Projects the queries, keys and values, and leaves the attention to PyTorch, with identities for weights."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is not functional.multi_head_attention_forward:
            return func(*args, **(kwargs or {}))
        given, step = _ARGUMENTS.bind(*args, **(kwargs or {})).arguments, self._probe.advance(1)
        separate, bias = given.get("use_separate_proj_weight"), given["in_proj_bias"]
        for at, name in enumerate(("query", "key", "value")):
            weight = given[f"{name[0]}_proj_weight"] if separate else given["in_proj_weight"].chunk(3)[at]
            projected = functional.linear(given[name], weight, None if bias is None else bias.chunk(3)[at])
            given[name] = self._emit(projected, step, f"{name[0]}_proj")
            given[f"{name[0]}_proj_weight"] = torch.eye(len(weight), dtype=projected.dtype, device=projected.device)
        given.update(use_separate_proj_weight=True, in_proj_bias=None)
        outputs, weights = func(**given)
        return self._emit(outputs, step, "out_proj"), weights

    def _emit(self, tokens: torch.Tensor, step: int, part: str) -> torch.Tensor:
        """`tokens` has shape (tokens, samples, features), or no axis for its one sample."""
        if tokens.ndim == 2:
            return self._probe.emit(tokens[None], step, part)[0]
        return self._probe.emit(tokens.transpose(0, 1), step, part).transpose(0, 1)
