"""The test calls that follow a module's first: they check it for state, and find its neurons.

The second call repeats the first with nothing but clearing between them, and with every layer run as it is under
damage. It must give the same outputs. The third has one more sample, and a threshold and a leak for each neuron.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.libraries.known import adapter_of, is_cell
from unscathed.engines.torch.libraries.probe import CellSettings
from unscathed.engines.torch.neurons.constants import CellConstant, combined, serving
from unscathed.engines.torch.neurons.discovery import Neurons, find_neurons
from unscathed.engines.torch.neurons.hooks import CellDamage
from unscathed.engines.torch.neurons.paths import ModuleLayers, PathFinder
from unscathed.engines.torch.neurons.state import Leftovers, held_by_name, same_outputs, stateful_error
from unscathed.engines.torch.snapshot import ModuleState
from unscathed.engines.torch.working import WorkingModule
from unscathed.support.devices import raise_if_out_of_memory
from unscathed.support.errors import InputError


class Forward(Protocol):
    """Runs some rows through the lent module within `listening()`, going on from the state `after` if given."""

    def __call__(
        self, rows: np.ndarray, listening: Callable[[], AbstractContextManager], *, after: ModuleState | None = None
    ) -> torch.Tensor: ...


class FirstCall(NamedTuple):
    """The module's own outputs on some rows from a cleared state, and the state that it was left in."""

    rows: np.ndarray
    outputs: torch.Tensor
    left: ModuleState


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().splitlines()[0].rstrip('.') if str(error).strip() else ''}"


def watch(working: WorkingModule, forward: Forward, rows: np.ndarray, first: FirstCall | None = None) -> PathFinder:
    """Watch a call on `rows`. Given the `first` call on them, refuse a module that remembers it.

    A layer that cannot be run through its adapter, or that then computes something else, is left closed.
    """
    layers, module = ModuleLayers.of(working.module, working.handles), working.module
    closed: dict[nn.Module, str] = {}
    coarse = any(each.is_floating_point() and each.element_size() < 4 for each in module.parameters())
    # A recurrent layer rounds differently step by step than in its kernel, and that adds up.
    unrolled = any(adapter_of(layer).opens and not is_cell(layer) for layer in layers.units)
    tolerance = 5e-2 if coarse else 2e-3 if unrolled else 1e-5
    while True:
        finder, failure = PathFinder(layers, closed), None
        with working.lent():
            leftovers = Leftovers(held_by_name(module))

            @contextmanager
            def listening(finder: PathFinder = finder, leftovers: Leftovers = leftovers) -> Iterator[None]:
                leftovers.before_call(module, finder)
                with finder.active():
                    yield
                leftovers.after_call(module)

            try:
                outputs = forward(rows, listening, after=first and first.left)
            except Exception as error:
                raise_if_out_of_memory(error)
                if first is None and finder.failed is None:
                    raise
                failure = _reason(error)
            else:
                finder.finish(outputs, len(rows))
        if states := leftovers.states(finder):
            raise stateful_error(working.calling, states)
        if not failure and (first is None or same_outputs(first.outputs, outputs, tolerance)):
            return finder
        if first and not closed and not _repeats(working, forward, first, tolerance):
            raise stateful_error(working.calling, [])
        suspects = [finder.failed] if finder.failed else list(finder.steps)
        if not suspects:
            return _blind(finder, rows, failure)
        outcome = f"fails ({failure})" if failure else "changes the module's outputs"
        closed = closed | dict.fromkeys(
            suspects, f"running it step by step, as a fault of its neurons needs, {outcome}"
        )


def _blind(finder: PathFinder, rows: np.ndarray, failure: str | None) -> PathFinder:
    """For a module that runs by itself, but not while it is watched: no neurons, and the reason for each layer."""
    outcome = f"fails ({failure})" if failure else "gives other outputs"
    layers = finder.layers
    blind = PathFinder(
        layers, dict.fromkeys(layers.with_neurons, f"the module {outcome} while its neurons are watched")
    )
    blind.samples = len(rows)
    return blind


def _repeats(working: WorkingModule, forward: Forward, first: FirstCall, tolerance: float) -> bool:
    """Whether a second call that is left alone gives what the first gave."""
    try:
        with working.lent():
            return same_outputs(first.outputs, forward(first.rows, nullcontext, after=first.left), tolerance)
    except InputError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        return False


class Discovery(NamedTuple):
    """The neurons, and the call on one more sample with the shape of its outputs, if the module takes that."""

    neurons: Neurons
    other: PathFinder | None
    shape: torch.Size | None


class _Attempt(NamedTuple):
    """A watched call: the shape of its outputs, or else the error that it raised."""

    finder: PathFinder
    shape: torch.Size | None
    failure: str


def compare(working: WorkingModule, forward: Forward, seen: PathFinder, rows: np.ndarray) -> Discovery:
    """Find the neurons from the call `seen` on all `rows` but the last, and a call on all of them."""
    module, refused = working.module, {}
    # Until the samples' axis is known, the first one is taken for it.
    with working.lent():
        trial = find_neurons(module, seen, None).constants
    attempt = partial(_with_constants, working, forward, seen)
    checked = larger = attempt(rows, trial)
    if larger.failure and trial:
        # Either the module is written for one batch size, or a cell fails on a value for each neuron.
        checked = attempt(rows[:-1], trial)
    if checked.failure and trial:
        for name, each in list(trial.items()):
            if failure := attempt(rows[:-1], {name: each}).failure:
                refused[name] = f'the cell takes no value for each neuron in "{trial.pop(name).attribute}" ({failure})'
        checked, larger = attempt(rows[:-1], trial), attempt(rows, trial)
    other = None if larger.failure else larger.finder
    for name in (name for name in trial if name in checked.finder.flow.unread):
        refused[name] = f'the cell does not compute with "{trial[name].attribute}"'
    with working.lent():
        neurons = find_neurons(module, seen, other)
    refused = {name: reason for name, reason in refused.items() if name in neurons.constants}
    constants = {name: each for name, each in neurons.constants.items() if name not in refused}
    missed = neurons.missed | {neurons.constants[name].group: reason for name, reason in refused.items()}
    neurons = replace(neurons, constants=constants, left_out=neurons.left_out | refused, missed=missed)
    return Discovery(neurons, other, larger.shape)


def _with_constants(
    working: WorkingModule, forward: Forward, seen: PathFinder, rows: np.ndarray, constants: dict[str, CellConstant]
) -> _Attempt:
    """A call with the undamaged constants of each neuron."""
    by_layer: dict[nn.Module, list[CellConstant]] = {}
    for each in constants.values():
        by_layer.setdefault(each.hook.layer, []).append(each)
    known: dict[Any, CellSettings] = {}

    def settings(own: list[CellConstant], inputs: torch.Tensor, step: int, use: str) -> CellSettings:
        if (key := tuple(serving(own, inputs, use))) not in known:
            parts = [each.settings(each.group.flat, inputs.device) for each in key]
            for each, part in zip(key, parts, strict=True):
                finder.flow.label(part.attributes[each.attribute], each.group.name)
            known[key] = combined(parts)
        return known[key]

    given = {layer: CellDamage(own[0].hook.uses, partial(settings, own)) for layer, own in by_layer.items()}
    finder = PathFinder(seen.layers, seen.closed, given)
    try:
        with working.lent():
            outputs = forward(rows, finder.active)
    except Exception as error:
        raise_if_out_of_memory(error)
        return _Attempt(finder, None, _reason(error))
    finder.finish(outputs, len(rows))
    return _Attempt(finder, outputs.shape, "")
