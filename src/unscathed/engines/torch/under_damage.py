"""Training a module under damage in a user's own loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from unscathed.engines.tensors import slope_under, substitute
from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.module import check_module
from unscathed.engines.torch.neurons.discovery import Neurons
from unscathed.engines.torch.neurons.injection import Injection
from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.samples import as_samples
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.training import checking, current_handles, refuse_missed
from unscathed.engines.torch.working import WorkingModule
from unscathed.faults.base import FaultLike, as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Sites
from unscathed.support.errors import InputError


@contextmanager
def under_damage(
    module: nn.Module,
    fault: FaultLike,
    rate: float,
    seed: int | np.random.Generator | None = None,
    *,
    only: str | Sequence[str] | None = None,
    inputs: Any = None,
    **options: Any,
) -> Iterator[Damage]:
    """Within the block, `module` computes under one freshly drawn damage, which is yielded.

    Gradients reach the module's parameters, except where a site is dead, stuck or random. The parameters
    themselves stay clean, and the module keeps its training mode.

    Parameters
    ----------
    seed
        A generator gives a new damage each time; a number, the same one; None, an unrepeatable one.
    only
        Glob patterns that select groups.
    inputs
        A tensor, tuple or dict that the module can run on. Faults of neurons need it to find them, and
        so does a quantiser that runs only within the whole module.
    options
        How the module is run on `inputs`, as for `from_torch`: `steps`, `stepwise`, `time_first`, `output`, `reset`.

    Examples
    --------
    >>> with under_damage(module, "synapse-dead", 0.3, rng):  # doctest: +SKIP
    ...     loss = cross_entropy(module(x), y)
    >>> loss.backward()  # doctest: +SKIP
    """
    check_module(module)
    fault, neurons, calling = as_fault(fault), Neurons({}), Calling(**options)
    handles = current_handles(module, calling, None if inputs is None else as_samples(inputs, None))
    sites = Sites(handle.group for handle in handles.values())
    if not all(part.kind.is_weight for part in fault.parts):
        if inputs is None:
            raise InputError(f'fault "{fault}" has to find the neurons. Pass a batch as inputs=.')
        calling.check(samples := as_samples(inputs, None))
        runner = Runner(WorkingModule(module, handles, calling, {}, samples.first.device), samples)
        neurons, sites = runner.neurons, Sites(replace(group, timed=False) for group in runner.sites)
    (damage,) = fault.draw(sites.select(only), rate, np.random.default_rng(seed))
    edits = damage.by_group()
    hit = {name: handles[name] for name in edits if name in handles}
    given: dict[str, torch.Tensor] = {}
    with checking(module, calling, hit), ExitStack() as stack:
        for name, handle in hit.items():
            used = given[name] = handle.real(
                torch.from_numpy(damaged(handle.group, edits[name])).to(_master(handle).device)
            )
            for holder, key, value in handle.places(_following(handle, used, edits[name])):
                if key in holder:
                    stack.callback(holder.__setitem__, key, holder[key])
                else:
                    stack.callback(holder.pop, key)
                holder[key] = value
        if edits.keys() - handles.keys():
            stack.enter_context(Injection(neurons, edits).active())
        yield damage
    refuse_missed(given)


def _master(handle: WeightHandle) -> torch.Tensor:
    home = handle.homes[0]
    if home.name not in home.holder:
        raise InputError(f'"{handle.group.name}" is packed as int8 and takes no gradients. Train before converting.')
    return home.get()


def _following(handle: WeightHandle, used: torch.Tensor, edits: Sequence[Edit]) -> torch.Tensor:
    """The damaged tensor, with gradients going to the module's own."""
    master = _master(handle)
    if not master.requires_grad or handle.whole_shape != master.shape:
        return used
    slope = handle.spread(torch.from_numpy(slope_under(handle.group.size, edits)).to(master.device))
    return substitute(master, used, slope)
