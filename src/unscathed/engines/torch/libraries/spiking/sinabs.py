"""Sinabs's neurons, which take (samples, steps, ...), keep their own state, and may fire several spikes a step."""

from collections.abc import Callable
from typing import Any

import torch

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.libraries.probe import Probe, replacing
from unscathed.engines.torch.libraries.spiking.cell import CellAdapter, Leak


class Sinabs(CellAdapter):
    classes = ("sinabs.*.StatefulLayer",)

    def spikes(self, layer: Any) -> bool:
        return bool(layer.does_spike)

    def threshold(self, layer: Any) -> str | None:
        """An adaptive neuron's threshold is a state, which rests at `b0`."""
        return ("b0" if hasattr(layer, "b0") else "spike_threshold") if layer.does_spike else None

    def leak(self, layer: Any) -> Leak | None:
        decay_input = bool(getattr(layer, "norm_input", True))
        if getattr(layer, "train_alphas", False):
            return Leak("alpha_mem", _alpha_to_tau, lambda tau: (-1 / tau).exp(), decay_input, exponential=True)
        if getattr(layer, "tau_mem", None) is None:
            return None
        return Leak("tau_mem", decay_input=decay_input, exponential=True)

    def time_axis(self, layer: Any) -> int | None:
        return 1

    def is_recurrent(self, layer: Any) -> bool:
        return hasattr(layer, "rec_connect")

    def can_amplify(self, layer: Any) -> bool:
        return type(layer).forward.__module__.startswith("sinabs") or super().can_amplify(layer)

    def currents(self, layer: Any) -> tuple[str, ...]:
        return ("i_syn",) if "i_syn" in layer._buffers else ()

    def clear_state(self, layer: Any) -> None:
        # As in a new layer. `reset_states` would keep the size of the last batch.
        for name, state in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, state.new_zeros(0))

    def sequence(
        self, layer: Any, call: Callable[[torch.Tensor], Any], probe: Probe, inputs: torch.Tensor, axis: int
    ) -> Any:
        with replacing(layer, "recurrent_input", 0):
            return super().sequence(layer, call, probe, inputs, axis)

    def piece(self, layer: Any, inputs: torch.Tensor) -> torch.Tensor:
        """Each call of a recurrent layer starts without recurrent input, so that is added here."""
        return inputs + layer.recurrent_input if self.is_recurrent(layer) else inputs

    def feed_back(self, layer: Any, result: Any, probe: Probe, step: int) -> Any:
        vars(layer)["recurrent_input"] = layer.rec_connect(result).reshape(result.shape).unsqueeze(1)
        return result


class SinabsSqueeze(Sinabs):
    """A layer that takes (samples * steps, ...), and was told one of the two numbers when it was made."""

    classes = ("sinabs.*.SqueezeMixin",)
    folds_steps = True

    def expect_batch(self, layer: Any, samples: int, looped: bool) -> None:
        told = layer.num_timesteps

        def check(_: Any, arguments: tuple) -> None:
            steps = len(arguments[0]) / samples
            if steps != told if told > 0 else steps == 1:
                raise ValueError(
                    f"its {type(layer).__name__} gets {steps:g} time steps for each sample"
                    + f", and was made for {told}" * (told > 0)
                )

        layer.batch_size, layer.num_timesteps = samples, -1
        if not looped:
            layer.register_forward_pre_hook(check)

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        (inputs,) = *args, *kwargs.values()
        inputs = inputs.reshape(layer.batch_size, layer.num_timesteps, *inputs.shape[1:])

        def call(given: torch.Tensor) -> torch.Tensor:
            return forward(given.flatten(0, 1)).unflatten(0, given.shape[:2])

        with replacing(layer, "batch_size", len(inputs)), replacing(layer, "num_timesteps", -1):
            return self.sequence(layer, call, probe, inputs, 1).flatten(0, 1)


class SinabsUnflatten(Adapter):
    classes = ("sinabs.*.UnflattenTime",)

    def expect_batch(self, layer: Any, samples: int, looped: bool) -> None:
        layer.batch_size = samples


def _alpha_to_tau(alpha: torch.Tensor) -> torch.Tensor:
    return 1 / alpha.clamp(0, 1).log().abs()
