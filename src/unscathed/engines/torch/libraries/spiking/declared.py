"""A class of spiking neurons that a user has written."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from unscathed.engines.torch.libraries.known import declare
from unscathed.engines.torch.libraries.probe import Probe, signal
from unscathed.engines.torch.libraries.spiking.cell import CellAdapter, Leak
from unscathed.support.errors import InputError, check_number, unknown


def declare_neuron(
    kind: type[nn.Module],
    *,
    state: Mapping[str, Any] | None = None,
    threshold: str | None = None,
    tau: str | None = None,
    decay: str | None = None,
    decay_input: bool | None = None,
    dt: float = 1.0,
    time_axis: int | None = None,
    feedback: str | None = None,
) -> None:
    """Make the layers of a class, and of those derived from it, spiking neurons in all models made from now on.

    Such a layer takes its input as the first argument, and returns its spikes, or a tuple that starts with them.

    Parameters
    ----------
    state
        The attributes that it keeps from step to step, each with its value before the first step.
    threshold
        The attribute that holds the threshold: a number, or a tensor that broadcasts to the neurons.
    tau, decay
        One of them: the attribute that holds the membrane's time constant, or the share β of the voltage that
        one step leaves.
    decay_input
        Needed with either. True where the input is weighed by the leak, as in v += (x - v) / tau or
        v = β v + (1 - β) x. False where it enters whole, as in v = β v + x.
    dt
        The length of a step, in the unit of `tau`.
    time_axis
        0 or 1 if one call runs a whole sequence, with the steps on that axis.
    feedback
        The attribute from which its recurrent weights read the last step's spikes.

    Examples
    --------
    >>> declare_neuron(MyLIF, state={"v": 0.0}, threshold="v_th", decay="beta", decay_input=False)  # doctest: +SKIP
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"declare_neuron takes a class derived from torch.nn.Module, not {kind!r}.")
    if not isinstance(state, Mapping | None):
        raise InputError(f'state must give each attribute its first value, as in {{"v": 0.0}}, not {state!r}.')
    for option, name in {"threshold": threshold, "tau": tau, "decay": decay, "feedback": feedback}.items():
        if not isinstance(name, str | None):
            raise InputError(f"{option} must be the name of an attribute, not {name!r}.")
    if tau and decay:
        raise InputError("tau and decay both say where the leak is. Give one of them.")
    if (tau or decay) and decay_input is None:
        raise InputError(
            "a leak needs decay_input as well: True if the input is weighed by it, as in v += (x - v) / tau, and "
            "False if the input enters whole, as in v = beta * v + x."
        )
    if time_axis not in (None, 0, 1):
        raise InputError(f"time_axis must be 0, 1 or None, not {time_axis!r}.")
    if feedback and time_axis is not None:
        raise InputError("feedback needs a layer that runs one step a call. Declare the class that does so.")
    check_number("dt", dt, 1e-12, 1e12)
    declare(kind, DeclaredNeuron(dict(state or {}), threshold, tau, decay, bool(decay_input), dt, time_axis, feedback))


@dataclass(frozen=True, eq=False)
class DeclaredNeuron(CellAdapter):
    """The arguments of `declare_neuron`."""

    state: dict[str, Any]
    threshold_name: str | None
    tau: str | None
    decay: str | None
    decay_input: bool
    dt: float
    axis: int | None
    feedback: str | None

    def threshold(self, layer: Any) -> str | None:
        return self.threshold_name

    def leak(self, layer: Any) -> Leak | None:
        if self.tau:
            return Leak(self.tau, lambda tau: tau / self.dt, lambda tau: tau * self.dt, self.decay_input)
        return Leak.of_decay(self.decay, decay_input=self.decay_input) if self.decay else None

    def time_axis(self, layer: Any) -> int | None:
        return self.axis

    def resumes(self, layer: Any) -> bool:
        """Whether it starts each call anew is not known."""
        return False

    def may_be_weight(self, attribute: str) -> bool:
        return attribute not in self.state

    def clear_state(self, layer: Any) -> None:
        for name in filter(None, (self.threshold_name, self.tau, self.decay)):
            if not hasattr(layer, name.partition(".")[0]):
                known = [*layer._parameters, *layer._buffers, *(key for key in vars(layer) if key[0] != "_")]
                raise unknown(f"attribute of {type(layer).__name__}", name, known)
        for name, value in self.state.items():
            old = getattr(layer, name, None)
            if isinstance(value, torch.Tensor):
                value = value.to(old.device if isinstance(old, torch.Tensor) else value.device, copy=True)
            elif name in layer._buffers and value is not None:
                value = torch.tensor(value) if old is None else old.new_tensor(value)
            setattr(layer, name, copy(value) if isinstance(value, list | dict) else value)

    def feed_back(self, layer: Any, result: Any, probe: Probe, step: int) -> Any:
        if self.feedback:
            setattr(layer, self.feedback, signal(result))
        return result
