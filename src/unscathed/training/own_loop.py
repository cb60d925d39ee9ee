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

from unscathed.faults.base import FaultLike, as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Sites
from unscathed.faults.storage import Integer
from unscathed.networks.decoders import Decoder, Readout
from unscathed.networks.torch.dense import DenseNetwork
from unscathed.networks.torch.injury import slope_under, substitute
from unscathed.networks.torch.module import ModuleNetwork, check_module
from unscathed.networks.torch.reach import checking_reach
from unscathed.networks.torch.slots import Slot, find_slots
from unscathed.networks.torch.taps import Tap, Tapper
from unscathed.support.errors import InputError
from unscathed.training.descent import Adam, batches, under_edits
from unscathed.training.journal import Journal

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
    inputs: torch.Tensor | None = None,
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
        A batch that the module can run on. Faults of neurons need it to find them.

    Examples
    --------
    >>> with under_damage(module, "synapse-dead", 0.3, rng):  # doctest: +SKIP
    ...     loss = cross_entropy(module(x), y)
    >>> loss.backward()  # doctest: +SKIP
    """
    check_module(module)
    fault, slots, taps = as_fault(fault), find_slots(module), {}
    sites = Sites(slot.group for slot in slots.values())
    if any(part.kind != "synapse" for part in fault.parts):
        if inputs is None:
            raise InputError(f'fault "{fault}" has to find the neurons. Pass a batch as inputs=.')
        network = ModuleNetwork(module)
        runner = network.runner(network.prepare(inputs, device=str(inputs.device)))
        slots, taps = slots | runner.neurons.constants, runner.neurons.taps
        sites = Sites(replace(group, timed=False) for group in runner.sites)
    (damage,) = fault.draw(sites.select(only), rate, np.random.default_rng(seed))
    edits = damage.by_group()

    def change(tap: Tap, outputs: torch.Tensor, calls: int) -> torch.Tensor:
        axis = tap.batch_axis
        return tap.injure(outputs, edits[tap.group.name], np.arange(outputs.shape[axis]), calls)

    with ExitStack() as stack:
        for name in edits.keys() & slots.keys():
            for holder, key, value in slots[name].places(_following(slots[name], edits[name])):
                if key in holder:
                    stack.callback(holder.__setitem__, key, holder[key])
                else:
                    stack.callback(holder.pop, key)
                holder[key] = value
        if hit := [tap for name, tap in taps.items() if name in edits]:
            stack.enter_context(Tapper(hit, change).tapping())
        # Watching slows the block, so each group is checked only the first time that it is hit.
        checked = _checked.setdefault(module, set())
        if new := (edits.keys() & slots.keys()) - checked:
            stack.enter_context(checking_reach(module, {name: slots[name] for name in sorted(new)}))
        yield damage
    checked |= new


def _following(slot: Slot, edits: Sequence[Edit]) -> torch.Tensor:
    """The damaged tensor, with gradients going to the module's own."""
    master = getattr(slot.owner, slot.homes[0].name)
    if not isinstance(master, torch.Tensor):
        raise InputError(f'"{slot.group.name}" is packed as int8 and takes no gradients. Train before converting.')
    used = slot.real(torch.from_numpy(damaged(slot.group, edits)).to(master.device))
    return substitute(
        master, used, slot.spread(torch.from_numpy(slope_under(slot.group.size, edits)).to(master.device))
    )


def retrain_with_defects(
    network: Trainable,
    inputs: Any,
    y: np.ndarray,
    decoder: Decoder,
    damage: Damage,
    journal: Journal,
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
    slots = {name: slot for name, slot in runner.slots.items() if _trainable(slot)}
    if not slots:
        raise InputError("the module's weights are int8, and take no gradients. Repair it before converting.")
    edits = damage.by_group()
    # Each master is in units of its group's largest value, so that one step size suits all.
    units = {name: _unit(slot) for name, slot in slots.items()}
    masters = {
        name: torch.tensor(slot.group.flat / units[name], device=runner.device, requires_grad=True)
        for name, slot in slots.items()
    }
    sharpness = torch.zeros((), device=runner.device, requires_grad=True)
    adam = Adam({**masters, "#sharpness": sharpness})
    labels = torch.tensor(np.asarray(y), dtype=torch.int64, device=runner.device)
    steps_each = ceil(len(labels) / _BATCH)
    epochs = max(epochs, ceil(_FEWEST_STEPS / steps_each))
    of_neurons = {
        name: each for name, each in edits.items() if name not in runner.slots and name in runner.neurons.taps
    }
    with runner.lent(), torch.enable_grad():
        for name in edits.keys() - slots.keys() - of_neurons.keys():
            runner.install(name, edits[name])
        for epoch, rng in journal.rounds("repair", epochs, adam.state):
            for step, rows in enumerate(batches(len(labels), _BATCH, rng), epoch * steps_each):
                for name, slot in slots.items():
                    slot.install(_on_chip(slot, masters[name] * units[name], edits.get(name, ())))
                scores = _scores(runner.forward(rows, runner.injuring(of_neurons, rows)), decoder)
                # Stuck weights swell the outputs. A learned factor, which no prediction sees, undoes that.
                loss = functional.cross_entropy(scores * sharpness.exp(), labels[rows])
                if not loss.isfinite():
                    raise InputError("the defects make the outputs NaN or infinite. Clip their ranges first.")
                adam.descend(loss, _STEP * (1 + cos(pi * step / (epochs * steps_each))) / 2)
                with torch.no_grad():
                    for name, slot in slots.items():
                        if slot.group.role != "bias" and slot.like.ndim > 1:
                            masters[name].clamp_(*(end / units[name] for end in slot.group.span))
    trained = {}
    for name, slot in slots.items():
        group, sound = slot.group, slope_under(slot.group.size, edits.get(name, ()))
        trained[name] = np.where(sound, _stored(slot, masters[name] * units[name]), group.flat).reshape(group.shape)
    return network.with_values(trained)


def _trainable(slot: Slot) -> bool:
    return slot.group.kind == "synapse" and isinstance(slot.like, nn.Parameter) and slot.like.is_floating_point()


def _unit(slot: Slot) -> float:
    largest = max(map(abs, slot.group.span))
    return max(largest, 1.0) if slot.group.role == "bias" else largest or 1.0


def _stored(slot: Slot, master: torch.Tensor) -> np.ndarray:
    values = master.detach().cpu().numpy()
    return np.rint(values) if isinstance(slot.group.storage, Integer) else values


def _on_chip(slot: Slot, master: torch.Tensor, edits: Sequence[Edit]) -> torch.Tensor:
    return slot.real(under_edits(master, slot.group, [edits], _stored(slot, master))[0])


def _scores(outputs: torch.Tensor, decoder: Decoder) -> torch.Tensor:
    if isinstance(decoder, Readout):
        return functional.linear(outputs, outputs.new_tensor(decoder.weights), outputs.new_tensor(decoder.bias))
    scores = outputs.unflatten(1, (-1, decoder.per_class)).sum(dim=2)
    probabilities = scores.min() >= 0 and (scores % 1).any() and (scores.sum(dim=1) - 1).abs().max() < 1e-3
    return scores.clamp_min(1e-30).log() if probabilities else scores
