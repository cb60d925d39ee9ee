"""Norse's neurons, which hand their state back instead of keeping it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import torch

from unscathed.engines.torch.libraries.probe import Probe, replacing
from unscathed.engines.torch.libraries.spiking.cell import CellAdapter, Leak


def _path_to(record: Any, *names: str, path: str = "p") -> str | None:
    """Where a field lies in Norse's parameters. Those of a refractory neuron hold those of a plain one."""
    for field in getattr(record, "_fields", ()):
        if field in names:
            return f"{path}.{field}"
        if found := _path_to(getattr(record, field), *names, path=f"{path}.{field}"):
            return found
    return None


def _with_spikes(state: Any, spikes: torch.Tensor) -> Any:
    if not hasattr(state, "_fields"):
        return state
    return type(state)(
        *(spikes if name == "z" else _with_spikes(getattr(state, name), spikes) for name in state._fields)
    )


def _adapts(layer: Any) -> bool:
    return hasattr(layer.p, "tau_adapt_inv")


def _shifted(layer: Any, own: torch.Tensor, update: Callable[..., Any], state: Any, inputs: torch.Tensor) -> Any:
    """One step of an LSNN. It fires at its state `b`, which would take many steps to follow a change of `v_th`."""
    shift = layer.p.v_th - own
    spikes, state = update(inputs, state and state._replace(b=state.b + shift))
    return spikes, state._replace(b=state.b - shift)


class Norse(CellAdapter):
    """A cell, which runs one step."""

    classes: ClassVar[tuple[str, ...]] = (
        "norse.*.SNNCell",
        "norse.*.SNNRecurrentCell",
        "norse.*.LILinearCell",
        "norse.*.CobaLIFCell",
    )

    def spikes(self, layer: Any) -> bool:
        """Leaky integrators have no threshold."""
        return self.threshold(layer) is not None

    def threshold(self, layer: Any) -> str | None:
        return _path_to(layer.p, "v_th", "v_thresh")

    def leak(self, layer: Any) -> Leak | None:
        path = _path_to(layer.p, "tau_mem_inv", "c_m_inv")
        # A conductance-based neuron has τ = C / g.
        unit = layer.dt * torch.as_tensor(getattr(layer.p, "g_l", 1.0)).detach().double().cpu()

        def inverse(value: torch.Tensor) -> torch.Tensor:
            return 1 / (value * unit)

        return Leak(path, inverse, inverse) if path else None

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        if not _adapts(layer):
            return super().run(layer, forward, probe, *args, **kwargs)
        inputs, *rest = *args, *kwargs.values()
        state = rest[0] if rest else None
        return self.step(layer, partial(_shifted, layer, layer.p.v_th, forward, state), probe, inputs)

    def feed_back(self, layer: Any, result: Any, probe: Probe, step: int) -> Any:
        return result[0], _with_spikes(result[1], result[0])


class NorseSequence(Norse):
    """A module that calls its `activation`, a cell's step function, for each step."""

    classes = ("norse.*.SNN", "norse.*.SNNRecurrent")

    def time_axis(self, layer: Any) -> int | None:
        return 0

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        def step(activation: Callable[..., Any], inputs: torch.Tensor, state: Any, *rest: Any) -> Any:
            def update(given: torch.Tensor, state: Any = state) -> Any:
                # The parameters are read anew, since damage replaces them for the step.
                return activation(given, state, *rest[:-2], layer.p, rest[-1])

            call = partial(_shifted, layer, layer.p.v_th, update, state) if _adapts(layer) else update
            return self.step(layer, call, probe, inputs)

        with ExitStack() as stack:
            for name in ("activation", "activation_sparse"):
                if activation := getattr(layer, name, None):
                    stack.enter_context(replacing(layer, name, partial(step, activation)))
            return forward(*args, **kwargs)
