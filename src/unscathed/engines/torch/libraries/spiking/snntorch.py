"""snnTorch's neurons, which keep their own state."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar

import torch

from unscathed.engines.torch.libraries.probe import Probe, replacing, signal
from unscathed.engines.torch.libraries.spiking.cell import CellAdapter, Leak, scale
from unscathed.engines.torch.weights.references import replaced


def _is(layer: Any, *names: str) -> bool:
    return any(base.__name__ in names and base.__module__.startswith("snntorch") for base in type(layer).__mro__)


class SnnTorch(CellAdapter):
    classes: ClassVar[tuple[str, ...]] = ("snntorch.*.SpikingNeuron",)

    def spikes(self, layer: Any) -> bool:
        return self.time_axis(layer) is None or bool(layer.output)

    def threshold(self, layer: Any) -> str | None:
        return "delta_threshold" if hasattr(layer, "delta_threshold") else "threshold" if self.spikes(layer) else None

    def leak(self, layer: Any) -> Leak | None:
        if _is(layer, "Lapicque"):
            # It computes with R and C, whatever its `beta` says.
            unit = (layer.R / layer.time_step).detach().double().cpu()
            return Leak("C", lambda capacitance: capacitance * unit, lambda tau: tau / unit)
        if _is(layer, "StateLeaky"):
            return Leak("tau", decay_input=False, exponential=True)
        # The `beta` of Alpha is the decay of a current: its voltage has no memory.
        return Leak.of_decay("beta") if _is(layer, "LIF") and not _is(layer, "Alpha") else None

    def time_axis(self, layer: Any) -> int | None:
        return 0 if hasattr(layer, "kernel_truncation_steps") or hasattr(layer, "num_spiking_neurons") else None

    def resumes(self, layer: Any) -> bool:
        return False

    def height(self, layer: Any) -> torch.Tensor | None:
        factor = layer.graded_spikes_factor
        if (factor.ndim == 0 and factor.item() == 1) or not self.spikes(layer) or not factor.all():
            return None
        # StateLeaky applies the factor twice, and a neuron that inhibits others or sends changes not at all.
        if getattr(layer, "inhibition", False) or _is(layer, "DeltaLeaky"):
            return None
        return factor**2 if _is(layer, "StateLeaky") else factor

    def clear_state(self, layer: Any) -> None:
        if hasattr(layer, "reset_mem"):
            layer.reset_mem()

    def feed_back(self, layer: Any, result: Any, probe: Probe, step: int) -> Any:
        if "spk" in layer._buffers:
            layer.spk = signal(result)
        return result

    def can_amplify(self, layer: Any) -> bool:
        return type(layer).forward.__module__.startswith("snntorch") or super().can_amplify(layer)

    def amplify(self, layer: Any, inputs: torch.Tensor, gain: torch.Tensor, call: ExitStack) -> torch.Tensor:
        def amplified(_: Any, __: Any, current: torch.Tensor) -> torch.Tensor:
            return current * gain

        if _is(layer, "LinearLeaky"):
            call.enter_context(layer.linear.register_forward_hook(amplified))
            return inputs
        if hasattr(layer, "recurrent"):
            call.enter_context(layer.recurrent.register_forward_hook(amplified))
        if "syn" in layer._buffers:
            update = layer.state_function

            # The current may come in as an argument, so it is scaled only once the layer has taken it.
            def scaled(given: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
                scale(layer, "syn", gain)
                current, voltage = update(given)
                return current / gain, voltage

            call.enter_context(replacing(layer, "state_function", scaled))
        return inputs * gain

    def may_be_weight(self, attribute: str) -> bool:
        """V holds the recurrent weights of neurons that hear only themselves."""
        return attribute == "V" or super().may_be_weight(attribute)


class SnnTorchLSTM(SnnTorch):
    """Its neurons hear each other's membranes, so a neuron that is forced to a level sends that level there too."""

    classes = ("snntorch.*.SLSTM", "snntorch.*.SConv2dLSTM")
    traced = False

    def feed_back(self, layer: Any, result: Any, probe: Probe, step: int) -> Any:
        layer.mem = probe.force(layer.mem, step)
        return replaced(result, (-1,), layer.mem) if isinstance(result, tuple) else result


class SnnTorchParallel(SnnTorch):
    """LeakyParallel: an `nn.RNN` with the leaks on the diagonal of its recurrent matrix, and a threshold after it."""

    classes = ("snntorch.*.LeakyParallel",)
    traced = False

    def spikes(self, layer: Any) -> bool:
        return True

    def leak(self, layer: Any) -> Leak | None:
        return None if self.is_recurrent(layer) else Leak.of_decay("rnn.weight_hh_l0")

    def time_axis(self, layer: Any) -> int | None:
        return 0

    def resumes(self, layer: Any) -> bool:
        return True

    def is_recurrent(self, layer: Any) -> bool:
        matrix = layer.rnn.weight_hh_l0
        return bool(matrix.count_nonzero() > matrix.diagonal().count_nonzero())

    def read(self, layer: Any, attribute: str) -> Any:
        value = super().read(layer, attribute)
        return value.diagonal() if attribute.startswith("rnn.") else value

    def holding(self, layer: Any, attribute: str, value: torch.Tensor) -> AbstractContextManager:
        return replacing(layer, attribute, value.diag() if attribute.startswith("rnn.") else value)

    def amplify(self, layer: Any, inputs: torch.Tensor, gain: torch.Tensor, call: ExitStack) -> torch.Tensor:
        for name in ("weight_ih_l0", "bias_ih_l0", "bias_hh_l0")[: 3 if layer.rnn.bias else 1]:
            tensor = getattr(layer.rnn, name)
            call.enter_context(replacing(layer.rnn, name, tensor * (gain[:, None] if tensor.ndim > 1 else gain)))
        return inputs

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        integrate = layer.rnn.forward

        def resumed(inputs: torch.Tensor) -> Any:
            result = integrate(inputs, layer.membranes)
            vars(layer)["membranes"] = result[1]
            return result

        with replacing(layer, "membranes", None), replacing(layer.rnn, "forward", resumed):
            return super().run(layer, forward, probe, *args, **kwargs)

    def feed_back(self, layer: Any, result: Any, probe: Probe, step: int) -> Any:
        vars(layer)["membranes"] = probe.force(layer.membranes[0], step)[None]
        return result
