"""Noticing spikes that come from a class which nobody has declared."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from unscathed.engines.torch.libraries.probe import signal
from unscathed.engines.torch.neurons.hooks import hooked
from unscathed.engines.torch.weights.references import has_memory

_COMPARISONS = ("gt", "ge", "lt", "le", "greater", "greater_equal", "heaviside", "sign")


def _is_real(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.ndim > 1 and has_memory(tensor)


class SpikeSpotter:
    """A spike is a comparison of real numbers that leaves a module, or enters a layer, as 0 or 1.

    Attributes
    ----------
    emitters
        The innermost watched modules that made such spikes. Encoders, which do so before any layer, are left out.
    """

    def __init__(self, layers: set[nn.Module]) -> None:
        self.emitters: dict[nn.Module, None] = {}
        self._layers, self._started = layers, False
        self._running: list[nn.Module] = []
        self._encoders: set[nn.Module] = set()
        self._compared: nn.Module | None = None

    def note(self, name: str, args: tuple) -> None:
        """A torch function has run."""
        if name in _COMPARISONS and self._running and _is_real(signal(args)):
            if not self._started and self._running[-1] is not self._running[0]:
                self._encoders.add(self._running[-1])
            elif self._started and self._running[-1] not in self._encoders:
                self._compared = self._running[-1]

    def _confirm(self, value: Any) -> None:
        tensor: Any = signal(value)
        if (source := self._compared) is not None and _is_real(tensor) and bool((tensor * (1 - tensor) == 0).all()):
            self.emitters[source] = self._compared = None

    def _enter(self, module: nn.Module, arguments: tuple) -> None:
        if module in self._layers:
            self._confirm(arguments)
            self._started, self._compared = True, None
        self._running.append(module)

    def _leave(self, module: nn.Module, arguments: tuple, output: Any) -> None:
        self._confirm(output)
        if self._running.pop() is self._compared:
            self._compared = None

    def attached(self, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
        return hooked(modules, self._enter, self._leave)
