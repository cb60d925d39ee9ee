"""What the adapters of all spiking neurons share: running a cell step by step, under damage."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar

import torch

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.libraries.probe import UNCHANGED, CellSettings, Probe, replacing, signal, with_signal

Conversion = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Leak:
    """How a cell keeps its membrane's time constant τ, in steps.

    Attributes
    ----------
    to_tau, from_tau
        From the `attribute` to τ, and back.
    decay_input
        Whether the cell's own equation weighs its input by the leak, as in v += (x − v) / τ. If not, as in
        v = βv + x, a change of τ has to scale the input too.
    exponential
        Whether a step leaves exp(−1/τ) of the voltage, and not forward Euler's 1 − 1/τ.
    """

    attribute: str
    to_tau: Conversion = torch.clone
    from_tau: Conversion = torch.clone
    decay_input: bool = True
    exponential: bool = False

    @classmethod
    def of_decay(cls, attribute: str, *, decay_input: bool = False) -> "Leak":
        """For an attribute that holds β = 1 − 1/τ."""
        return cls(attribute, lambda beta: 1 / (1 - beta.clamp(0, 1)), lambda tau: 1 - 1 / tau, decay_input)

    def share(self, tau: torch.Tensor) -> torch.Tensor:
        """The share of the voltage that leaks in one step."""
        return -torch.expm1(-1 / tau) if self.exponential else 1 / tau


class CellAdapter(Adapter):
    """A layer of neurons with membranes. It takes its input first, and returns its spikes first."""

    is_cell = opens = True
    # Whether a test run should make sure that no signal gets past the spikes. Off where the adapter cuts that too.
    traced: ClassVar[bool] = True

    def spikes(self, layer: Any) -> bool:
        """Whether the outputs are spikes, and not voltages."""
        return True

    def threshold(self, layer: Any) -> str | None:
        """The attribute that holds the threshold."""
        return None

    def leak(self, layer: Any) -> Leak | None:
        return None

    def time_axis(self, layer: Any) -> int | None:
        """The axis of the steps, 0 or 1, if one call runs a whole sequence."""
        return None

    def resumes(self, layer: Any) -> bool:
        """Whether a sequence can be run in pieces, each going on from the last."""
        return True

    def is_recurrent(self, layer: Any) -> bool:
        """Whether, within a sequence, each step needs the damaged spikes of the one before."""
        return False

    def height(self, layer: Any) -> torch.Tensor | None:
        """The value of a spike, if that is not 1."""
        return None

    def feed_back(self, layer: Any, result: Any, probe: Probe, step: int) -> Any:
        """Put the damaged spikes, which `result` has first, wherever the next step reads them. Returns the result."""
        return result

    def piece(self, layer: Any, inputs: torch.Tensor) -> torch.Tensor:
        """What the layer is called with for a stretch of a sequence."""
        return inputs

    def read(self, layer: Any, attribute: str) -> Any:
        return attrgetter(attribute)(layer)

    def holding(self, layer: Any, attribute: str, value: torch.Tensor) -> AbstractContextManager:
        """Within the block, the cell computes with this value for each neuron."""
        return replacing(layer, attribute, value)

    def can_amplify(self, layer: Any) -> bool:
        """Whether `amplify` reaches all that enters the membranes. Weights inside the cell come after its input."""
        return not any(each.ndim > 1 and self.is_site(layer, name) for name, each in layer.named_parameters())

    def currents(self, layer: Any) -> tuple[str, ...]:
        """The attributes that hold synaptic currents from step to step."""
        return ()

    def amplify(self, layer: Any, inputs: torch.Tensor, gain: torch.Tensor, call: ExitStack) -> torch.Tensor:
        """Scale all that enters the membranes, until `call` is closed. Returns the inputs to call the layer with."""
        for name in self.currents(layer):
            # Currents are scaled for this call only, since the gain may be another one in the next.
            scale(layer, name, gain)
            call.callback(scale, layer, name, 1 / gain)
        return inputs * gain

    def is_site(self, layer: Any, attribute: str) -> bool:
        leak, own = self.leak(layer), layer._parameters.get(attribute)
        if attribute in (self.threshold(layer), leak and leak.attribute):
            return False
        return "." in attribute or self.may_be_weight(attribute) or (own is not None and own.ndim > 1)

    def may_be_weight(self, attribute: str) -> bool:
        """Whether a tensor of the cell's own is anything but a state or a constant of its neurons."""
        return "weight" in attribute or "bias" in attribute

    def run(self, layer: Any, forward: Callable[..., Any], probe: Probe, /, *args: Any, **kwargs: Any) -> Any:
        inputs, *rest = args or [kwargs.pop(next(iter(kwargs)))]

        def call(given: torch.Tensor) -> Any:
            return forward(given, *rest, **kwargs)

        axis = self.time_axis(layer)
        return (
            self.step(layer, call, probe, inputs) if axis is None else self.sequence(layer, call, probe, inputs, axis)
        )

    def step(self, layer: Any, call: Callable[[torch.Tensor], Any], probe: Probe, inputs: torch.Tensor) -> Any:
        step = probe.advance(1, inputs.shape[1:])
        result = self._under(layer, call, probe.settings(inputs, step), inputs)
        result = with_signal(result, self._sent(layer, probe, _spikes_in(result), step))
        return self.feed_back(layer, result, probe, step)

    def sequence(
        self, layer: Any, call: Callable[[torch.Tensor], Any], probe: Probe, inputs: torch.Tensor, axis: int
    ) -> Any:
        """Run the steps in stretches over which thresholds and leaks stay the same."""
        first, recurrent, sent = probe.advance(inputs.shape[axis], inputs.shape[2:]), self.is_recurrent(layer), []
        settings = [probe.settings(inputs, first + at) for at in range(inputs.shape[axis])]
        for _, stretch in groupby(range(len(settings)), lambda at: at if recurrent else id(settings[at])):
            start, *others = stretch
            piece = self.piece(layer, inputs.narrow(axis, start, 1 + len(others)))
            result = self._under(layer, call, settings[start], piece)
            steps = enumerate(_spikes_in(result).unbind(axis), first + start)
            sent += [self._sent(layer, probe, spikes, step) for step, spikes in steps]
            if recurrent:
                self.feed_back(layer, sent[-1], probe, first + start)
        if len(sent) != len(settings):
            raise ValueError(f"it takes {len(settings)} steps along axis {axis}, and returns {len(sent)}")
        return with_signal(result, torch.stack(sent, axis))

    def _under(
        self, layer: Any, call: Callable[[torch.Tensor], Any], settings: CellSettings, inputs: torch.Tensor
    ) -> Any:
        if settings is UNCHANGED:
            return call(inputs)
        with ExitStack() as stack:
            for attribute, value in settings.attributes.items():
                stack.enter_context(self.holding(layer, attribute, value))
            return call(inputs if settings.gain is None else self.amplify(layer, inputs, settings.gain, stack))

    def _sent(self, layer: Any, probe: Probe, spikes: torch.Tensor, step: int) -> torch.Tensor:
        height = self.height(layer)
        return probe.emit(spikes, step) if height is None else probe.emit(spikes / height, step) * height


def scale(layer: Any, name: str, factor: torch.Tensor) -> None:
    """Multiply a state by a factor for each neuron, unless the state is still empty."""
    state = getattr(layer, name, None)
    if isinstance(state, torch.Tensor) and state.shape[-factor.ndim :] == factor.shape:
        setattr(layer, name, state * factor)


def _spikes_in(result: Any) -> torch.Tensor:
    if (spikes := signal(result)) is None:
        raise TypeError(f"it returns a {type(result).__name__}, and not its spikes or a tuple that starts with them")
    return spikes
