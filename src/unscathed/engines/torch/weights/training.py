"""The weights of a module that is being trained, which change from step to step while their roles stay."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.samples import Samples
from unscathed.engines.torch.weights.handles import WeightHandle, as_values
from unscathed.engines.torch.weights.intercepting import Intercepted
from unscathed.engines.torch.weights.operators import mapped
from unscathed.engines.torch.weights.reading.expressions import Derivation, Expression, ordered
from unscathed.engines.torch.weights.reading.layout import Operand
from unscathed.engines.torch.weights.reading.reading import Reading, RunError, read_from_run
from unscathed.engines.torch.weights.reading.runs import SmallRun
from unscathed.engines.torch.weights.reading.synapses import synapses_of
from unscathed.engines.torch.weights.references import writes_to
from unscathed.engines.torch.weights.stored import StoredTensor, stored_tensors
from unscathed.engines.torch.weights.survey import WeightSurvey, lending
from unscathed.support.errors import InputError


class _Remembered(NamedTuple):
    """What a run has shown of a module with this `outline`. It names no homes, which would keep the module alive.

    Attributes
    ----------
    handles
        None if only another run can tell the codes.
    operands
        For the groups whose codes are computed in the forward pass.
    """

    outline: list[tuple]
    handles: dict[str, WeightHandle] | None
    operands: dict[str, list[Operand]]


_remembered: WeakKeyDictionary[nn.Module, _Remembered] = WeakKeyDictionary()


def current_handles(module: nn.Module, calling: Calling, samples: Samples | None) -> dict[str, WeightHandle]:
    """The handles for the weights as they are now."""
    tensors, known = stored_tensors(module), _remembered.get(module)
    if known and known.outline != _outline(module, tensors):
        del _remembered[module]
    elif known and known.handles:
        now = {each.name: each for each in tensors}
        with torch.no_grad():
            handles = {name: _updated(handle, known.operands.get(name), now) for name, handle in known.handles.items()}
        # A quantiser whose observer is on may have moved its scale.
        if all(handle.group.storage == known.handles[name].group.storage for name, handle in handles.items()):
            return handles
    survey = WeightSurvey(module, calling)
    survey.tensors = tensors
    if samples is not None:
        with suppress(RunError):
            survey.observe(samples)
            if module not in _remembered:
                _remember(module, survey.reading)
    return survey.reading.handles


@contextmanager
def checking(module: nn.Module, calling: Calling, hit: Mapping[str, WeightHandle]) -> Iterator[None]:
    """Unless that has been done, read the module afterwards on the block's first call. It was a guess without data."""
    calls: list[Any] = []
    # TorchScript takes no hooks.
    if module in _remembered or isinstance(module, torch.jit.ScriptModule):
        yield
        return
    with module.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        yield
    if calls:
        # A call that works only in training mode shows nothing.
        with suppress(RunError):
            _compare(reading := _read(module, calling, calls[0]), hit)
            _remember(module, reading)


def refuse_missed(given: Mapping[str, torch.Tensor]) -> None:
    """For after a block, with the damaged tensors that the module was given."""
    for name, tensor in given.items():
        if isinstance(tensor, Intercepted) and tensor.replacement.begun and not tensor.replacement.used:
            raise InputError(
                f'the block did not round "{name}" as the module does in evaluation mode, so the damage to its codes '
                "had no effect. Switch its quantiser on, and have it round in the same way in both modes."
            )


def _read(module: nn.Module, calling: Calling, call: Any) -> Reading:
    inputs = mapped(call, torch.Tensor, torch.detach)
    run = SmallRun(module, lending(module, calling), inputs, lambda given: module(*given[0], **given[1]))
    return read_from_run(run, stored_tensors(module))


def _compare(reading: Reading, hit: Mapping[str, WeightHandle]) -> None:
    for name, guessed in hit.items():
        if name in reading.handles and (storage := reading.handles[name].group.storage) != guessed.group.storage:
            raise InputError(f'"{name}" is {storage}, which shows only when the module runs. Pass a batch as inputs=.')


def _remember(module: nn.Module, reading: Reading) -> None:
    operands = {stored.name: each for stored, each in reading.roles.operands.items()}
    repeatable = all(handle.plain or name in operands for name, handle in reading.handles.items())
    handles = {name: replace(handle, homes=()) for name, handle in reading.handles.items()}
    _remembered[module] = _Remembered(
        _outline(module, stored_tensors(module)), handles if repeatable else None, operands
    )
    for stored in reading.tensors:
        stored.homes.clear()


def _outline(module: nn.Module, tensors: list[StoredTensor]) -> list[tuple]:
    """What must stay the same for the roles to stay: the parameters' names and shapes, any masks, and switches."""
    masks = (each for each in tensors if each.is_matrix and each.is_registered and not each.is_parameter)
    shapes = [(each.name, each.tensor.shape, each.tensor.dtype) for each in tensors if each.is_parameter]
    switches = tuple(
        value
        for layer in module.modules()
        for name, value in vars(layer).items()
        if type(value) is bool and name != "training"
    )
    return [*shapes, *((id(each.tensor), writes_to(each.tensor)) for each in masks), switches]


def _updated(handle: WeightHandle, operands: list[Operand] | None, now: Mapping[str, StoredTensor]) -> WeightHandle:
    stored = now[handle.group.name]
    if operands:
        ways = [_way_from(each.expression, stored.name, now) for each in operands]
        return replace(synapses_of(stored, list(zip(operands, ways, strict=True))).handle, rewritten=handle.rewritten)
    values = as_values(stored.tensor)[0]
    values = values if handle.kept is None else values.reshape(-1)[handle.kept.numpy()]
    return replace(handle, group=replace(handle.group, values=values), homes=tuple(stored.homes), like=stored.tensor)


def _way_from(operand: Expression, name: str, now: Mapping[str, StoredTensor]) -> Derivation:
    """The steps from the tensor `name` to an operand, with the stored tensors as they are `now`."""
    steps = ordered(operand, lambda each: each.parents)
    # A fused quantiser's observer stays off, as it was when it was watched. It would move the scale.
    switches = {each.arguments.get("observer_on") for each in steps}
    names = {each: each.stored.name for each in steps if each.stored and each not in switches}
    given = {
        each: now[own].tensor.detach()
        for each, own in names.items()
        if own in now and now[own].tensor.shape == each.shape
    }
    return Derivation(operand, next(each for each, own in names.items() if own == name), given)
