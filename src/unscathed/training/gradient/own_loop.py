"""Training a torch network under damage: in a user's own loop, or against one chip's defects."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import ceil, cos, pi
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from unscathed.engines.tensors import slope_under, substitute, under_edits
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.engines.torch.module import ModuleNetwork, check_module
from unscathed.engines.torch.neurons.hooks import ActivationHook, HookRunner, RowOrder
from unscathed.engines.torch.samples import as_samples
from unscathed.engines.torch.weights.handles import WeightHandle, find_weights
from unscathed.engines.torch.weights.reach import checking_reach
from unscathed.faults.base import FaultLike, as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Sites
from unscathed.faults.storage import Integer
from unscathed.models.decoders import Decoder, Readout
from unscathed.support.errors import InputError
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.gradient.descent import Adam, batches

Trainable = TypeVar("Trainable", ModuleNetwork, DenseNetwork)

_BATCH = 128
_FEWEST_STEPS = 1500
# Adam's first steps, as a share of the largest weight of their group.
_STEP = 0.02
# For each module that `under_damage` has seen, the groups that faults are known to reach.
_checked: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


@contextmanager
def under_damage(
    module: nn.Module,
    fault: FaultLike,
    rate: float,
    seed: int | np.random.Generator | None = None,
    *,
    only: str | Sequence[str] | None = None,
    inputs: Any = None,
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
        A tensor, tuple or dict that the module can run on. Faults of neurons need it to find them.

    Examples
    --------
    >>> with under_damage(module, "synapse-dead", 0.3, rng):  # doctest: +SKIP
    ...     loss = cross_entropy(module(x), y)
    >>> loss.backward()  # doctest: +SKIP
    """
    check_module(module)
    fault, handles, hooks = as_fault(fault), find_weights(module), {}
    sites = Sites(handle.group for handle in handles.values())
    if any(part.kind != "synapse" for part in fault.parts):
        if inputs is None:
            raise InputError(f'fault "{fault}" has to find the neurons. Pass a batch as inputs=.')
        network = ModuleNetwork(module)
        runner = network.runner(network.prepare(inputs, device=str(as_samples(inputs, None).first.device)))
        handles, hooks = handles | runner.neurons.constants, runner.neurons.hooks
        sites = Sites(replace(group, timed=False) for group in runner.sites)
    (damage,) = fault.draw(sites.select(only), rate, np.random.default_rng(seed))
    edits = damage.by_group()

    def change(hook: ActivationHook, outputs: torch.Tensor, calls: int) -> torch.Tensor:
        # The user's batches are of any size, so each row counts as a sample.
        rows = np.arange(outputs.shape[hook.batch_axis])
        return replace(hook, order=RowOrder.BY_SAMPLE).damage(outputs, edits[hook.group.name], rows, calls)

    with ExitStack() as stack:
        for name in edits.keys() & handles.keys():
            for holder, key, value in handles[name].places(_following(handles[name], edits[name])):
                if key in holder:
                    stack.callback(holder.__setitem__, key, holder[key])
                else:
                    stack.callback(holder.pop, key)
                holder[key] = value
        if hit := [hook for name, hook in hooks.items() if name in edits]:
            stack.enter_context(HookRunner(hit, change).active())
        # Watching slows the block, so each group is checked only the first time that it is hit.
        checked = _checked.setdefault(module, set())
        if new := (edits.keys() & handles.keys()) - checked:
            stack.enter_context(checking_reach(module, {name: handles[name] for name in sorted(new)}))
        yield damage
    checked |= new


def _following(handle: WeightHandle, edits: Sequence[Edit]) -> torch.Tensor:
    """The damaged tensor, with gradients going to the module's own."""
    master = getattr(handle.owner, handle.homes[0].name)
    if not isinstance(master, torch.Tensor):
        raise InputError(f'"{handle.group.name}" is packed as int8 and takes no gradients. Train before converting.')
    used = handle.real(torch.from_numpy(damaged(handle.group, edits)).to(master.device))
    return substitute(
        master, used, handle.spread(torch.from_numpy(slope_under(handle.group.size, edits)).to(master.device))
    )


def retrain_with_defects(
    network: Trainable,
    inputs: Any,
    y: np.ndarray,
    decoder: Decoder,
    damage: Damage,
    checkpointer: Checkpointer,
    *,
    epochs: int = 25,
    device: str = "cpu",
) -> Trainable:
    """The network after gradient descent on a chip with `damage`.

    A weight stays within its group's range, since the chip's cells reach no further, and a defective site
    keeps the value it had. Small data gets more than `epochs`, to make up 1,500 steps.
    """
    runner = network.runner(network.prepare(inputs, device=device))
    if damage.windowed:
        raise InputError("a defect that holds for some steps only cannot be trained against. Leave the window out.")
    handles = {name: handle for name, handle in runner.handles.items() if _trainable(handle)}
    if not handles:
        raise InputError("the module's weights are int8, and take no gradients. Repair it before converting.")
    edits = damage.by_group()
    # Each master is in units of its group's largest value, so that one step size suits all.
    units = {name: _unit(handle) for name, handle in handles.items()}
    masters = {
        name: torch.tensor(handle.group.flat / units[name], device=runner.working.device, requires_grad=True)
        for name, handle in handles.items()
    }
    sharpness = torch.zeros((), device=runner.working.device, requires_grad=True)
    adam = Adam({**masters, "#sharpness": sharpness})
    labels = torch.tensor(np.asarray(y), dtype=torch.int64, device=runner.working.device)
    steps_each = ceil(len(labels) / _BATCH)
    epochs = max(epochs, ceil(_FEWEST_STEPS / steps_each))
    of_neurons = {
        name: each for name, each in edits.items() if name not in runner.handles and name in runner.neurons.hooks
    }
    with runner.lent(), torch.enable_grad():
        for name in edits.keys() - handles.keys() - of_neurons.keys():
            runner.install(name, edits[name])
        for epoch, rng in checkpointer.rounds("repair", epochs, adam.state):
            for step, rows in enumerate(batches(len(labels), _BATCH, rng), epoch * steps_each):
                for name, handle in handles.items():
                    handle.install(_on_chip(handle, masters[name] * units[name], edits.get(name, ())))
                scores = _scores(runner.forward(rows, runner.damaging(of_neurons, rows)), decoder)
                # Stuck weights swell the outputs. A learned factor, which no prediction sees, undoes that.
                loss = functional.cross_entropy(scores * sharpness.exp(), labels[rows])
                if not loss.isfinite():
                    raise InputError("the defects make the outputs NaN or infinite. Clip their ranges first.")
                adam.descend(loss, _STEP * (1 + cos(pi * step / (epochs * steps_each))) / 2)
                with torch.no_grad():
                    for name, handle in handles.items():
                        if handle.group.role != "bias" and handle.like.ndim > 1:
                            masters[name].clamp_(*(end / units[name] for end in handle.group.span))
    trained = {}
    for name, handle in handles.items():
        group, sound = handle.group, slope_under(handle.group.size, edits.get(name, ()))
        trained[name] = np.where(sound, _stored(handle, masters[name] * units[name]), group.flat).reshape(group.shape)
    return network.with_values(trained)


def _trainable(handle: WeightHandle) -> bool:
    return handle.group.kind.is_weight and isinstance(handle.like, nn.Parameter) and handle.like.is_floating_point()


def _unit(handle: WeightHandle) -> float:
    largest = max(map(abs, handle.group.span))
    return max(largest, 1.0) if handle.group.role == "bias" else largest or 1.0


def _stored(handle: WeightHandle, master: torch.Tensor) -> np.ndarray:
    values = master.detach().cpu().numpy()
    return np.rint(values) if isinstance(handle.group.storage, Integer) else values


def _on_chip(handle: WeightHandle, master: torch.Tensor, edits: Sequence[Edit]) -> torch.Tensor:
    return handle.real(under_edits(master, handle.group, [edits], _stored(handle, master))[0])


def _scores(outputs: torch.Tensor, decoder: Decoder) -> torch.Tensor:
    if isinstance(decoder, Readout):
        return functional.linear(outputs, outputs.new_tensor(decoder.weights), outputs.new_tensor(decoder.bias))
    scores = outputs.unflatten(1, (-1, decoder.per_class)).sum(dim=2)
    probabilities = scores.min() >= 0 and (scores % 1).any() and (scores.sum(dim=1) - 1).abs().max() < 1e-3
    return scores.clamp_min(1e-30).log() if probabilities else scores
