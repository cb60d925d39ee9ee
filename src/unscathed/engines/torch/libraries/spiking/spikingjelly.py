"""SpikingJelly's neurons, which take one step or (steps, samples, ...), and keep their own state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.libraries.probe import replacing
from unscathed.engines.torch.libraries.spiking.cell import CellAdapter, Leak


class SpikingJellyMemory(Adapter):
    """A layer with a state that is no neuron, such as a recurrent container, which calls its neurons once a step."""

    classes: ClassVar[tuple[str, ...]] = ("spikingjelly.*.MemoryModule",)

    def clear_state(self, layer: Any) -> None:
        if hasattr(layer, "reset"):
            layer.reset()


class SpikingJelly(CellAdapter, SpikingJellyMemory):
    classes = (
        *(f"spikingjelly.*.{name}" for name in ("BaseNode", "SimpleBaseNode", "SpikingRNNCellBase")),
        *(f"spikingjelly.*.neuron.*{name}" for name in ("PSN", "GatedLIFNode", "DSR*Node", "STBIFNode", "AwareIFNode")),
    )

    def spikes(self, layer: Any) -> bool:
        """A LIAFNode sends an analogue value."""
        return not hasattr(layer, "act")

    def threshold(self, layer: Any) -> str | None:
        return "v_threshold" if hasattr(layer, "v_threshold") else None

    def leak(self, layer: Any) -> Leak | None:
        decay_input = bool(getattr(layer, "decay_input", True))
        if hasattr(layer, "v_decay"):
            return Leak.of_decay("v_decay")
        if hasattr(layer, "w") and hasattr(layer, "decay_input"):
            return Leak("w", lambda w: 1 / w.sigmoid(), lambda tau: -(tau - 1).log(), decay_input)
        # The `tau` of a GatedLIFNode, which is not built on the common base, is a gate.
        return Leak("tau", decay_input=decay_input) if hasattr(layer, "tau") and hasattr(layer, "v_reset") else None

    def time_axis(self, layer: Any) -> int | None:
        return 0 if getattr(layer, "step_mode", "s") == "m" else None

    def resumes(self, layer: Any) -> bool:
        return hasattr(layer, "v_reset") and "s" in layer.supported_step_mode()

    def currents(self, layer: Any) -> tuple[str, ...]:
        return ("c",) if hasattr(layer, "c_decay") else ()

    @contextmanager
    def holding(self, layer: Any, attribute: str, value: torch.Tensor) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replacing(layer, attribute, value))
            # The fused kernels take one number for all neurons. They are used only with a surrogate that they know.
            if isinstance(surrogate := layer._modules.get("surrogate_function"), torch.nn.Module):
                stack.enter_context(replacing(layer, "surrogate_function", _Unfused(surrogate)))
            if getattr(layer, "backend", "torch") != "torch":
                stack.callback(setattr, layer, "backend", layer.backend)
                layer.backend = "torch"
            yield


class _Unfused:
    """A surrogate function that SpikingJelly does not recognise."""

    def __init__(self, surrogate: Any) -> None:
        self._surrogate = surrogate

    def __call__(self, *args: Any) -> Any:
        return self._surrogate(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._surrogate, name)
