"""A cell's thresholds and leaks as groups of sites, with one for each neuron even where the cell keeps one for all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unscathed.engines.torch.libraries.known import cell_adapter
from unscathed.engines.torch.libraries.probe import CellSettings
from unscathed.engines.torch.libraries.spiking.cell import CellAdapter, Leak
from unscathed.engines.torch.neurons.hooks import ActivationHook
from unscathed.engines.torch.weights.handles import as_values
from unscathed.engines.torch.weights.references import joined
from unscathed.faults.sites import Group, Kind


@dataclass(frozen=True, eq=False)
class CellConstant:
    """The thresholds of the neurons at `hook` or, with a `leak`, their time constants in steps.

    The cell keeps them in `attribute`, and computes in `dtype`.
    """

    group: Group
    hook: ActivationHook
    adapter: CellAdapter
    attribute: str
    dtype: torch.dtype
    leak: Leak | None = None

    def settings(self, values: np.ndarray, device: torch.device) -> CellSettings:
        """What makes the cell compute with these values. A neuron whose value is unchanged keeps its own bits."""
        own = self.adapter.read(self.hook.layer, self.attribute)
        own = _for_each(own, self.group.shape, self.dtype).to(device)
        old, new = (torch.tensor(each, dtype=torch.float64).view(own.shape) for each in (self.group.flat, values))
        changed, gain = new != old, None
        if self.leak:
            # Forward Euler forgets within one step, and no faster. A neuron without a leak has none to shift.
            changed &= old.isfinite()
            new = new.clamp(min=1e-30) if self.leak.exponential else new.maximum(old.clamp(max=1))
            if not self.leak.decay_input:
                gain = torch.where(changed, self.leak.share(new) / self.leak.share(old), 1).clamp(min=1e-30).to(own)
            new = self.leak.from_tau(new)
        new = new.to(own) + (own - own.detach()) if own.requires_grad else new.to(own)
        return CellSettings({self.attribute: torch.where(changed.to(device), new, own)}, gain)


def _for_each(value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    tensor = (
        value if isinstance(value, torch.Tensor) and value.is_floating_point() else torch.as_tensor(value, dtype=dtype)
    )
    return tensor.expand(*[1] * (tensor.ndim - len(shape)), *shape).reshape(shape)


def constants_of(hook: ActivationHook, dtype: torch.dtype, left_out: dict[Group, str]) -> Iterator[CellConstant]:
    """The constants of a cell's neurons. Those that cannot be sites go into `left_out`."""
    adapter, neurons = cell_adapter(hook.layer), hook.group
    if adapter is None:
        return
    leak = adapter.leak(hook.layer)
    wanted = ("threshold", adapter.threshold(hook.layer), None), ("tau", leak and leak.attribute, leak)
    timed = neurons.timed and (adapter.time_axis(hook.layer) is None or adapter.resumes(hook.layer))
    for suffix, attribute, form in wanted:
        if not attribute:
            continue
        name, kind = joined(neurons.name, suffix), Kind.LEAK if form else Kind.THRESHOLD
        stand_in = Group(name, kind, neurons.values, role=neurons.role)
        try:
            own = _for_each(adapter.read(hook.layer, attribute), neurons.shape, dtype).detach().cpu()
        except (AttributeError, RuntimeError, TypeError, ValueError):
            left_out[stand_in] = f'its "{attribute}" is not a number for each of its {neurons.shape} neurons'
            continue
        values = form.to_tau(own.double()).float() if form else own
        if form and not values.isfinite().any():
            continue
        if form and not form.exponential and values.min() < 1 - 1e-5:
            left_out[stand_in] = "its time constant is shorter than one step. If you declared the class, look at dt="
        elif form and not form.decay_input and not adapter.can_amplify(hook.layer):
            left_out[stand_in] = (
                "a new time constant scales the input of the membranes, and that comes from weights inside it"
            )
        else:
            group = Group(
                name, kind, *as_values(values.clone(memory_format=torch.contiguous_format)), neurons.role, timed=timed
            )
            yield CellConstant(group, hook, adapter, attribute, dtype, form)


def combined(parts: list[CellSettings]) -> CellSettings:
    """The settings of a cell's threshold and its leak, as one."""
    attributes = {name: value for part in parts for name, value in part.attributes.items()}
    return CellSettings(attributes, next((part.gain for part in parts if part.gain is not None), None))


def serving(constants: list[CellConstant], inputs: torch.Tensor, use: str) -> list[CellConstant]:
    """Those of a cell's constants that belong to this call. If it runs at several sizes, the inputs tell which."""
    in_use = (each for each in constants if each.hook.inside and each.hook.inside[1] == use)
    return [each for each in in_use if not each.hook.one_of_several or each.hook.takes(inputs)]
