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
from unscathed.engines.torch.weights.operators import mapped
from unscathed.engines.torch.weights.reading.reading import Reading, RunError, read_from_run
from unscathed.engines.torch.weights.reading.runs import SmallRun
from unscathed.engines.torch.weights.references import writes_to
from unscathed.engines.torch.weights.stored import StoredTensor, stored_tensors
from unscathed.engines.torch.weights.survey import WeightSurvey, lending
from unscathed.support.errors import InputError


class _Remembered(NamedTuple):
    """The handles that a run has shown, without their homes, since those would keep the module alive.

    There are none if some are codes, which must be read anew after each step.
    """

    outline: list[tuple]
    handles: dict[str, WeightHandle] | None


_remembered: WeakKeyDictionary[nn.Module, _Remembered] = WeakKeyDictionary()


def current_handles(module: nn.Module, calling: Calling, samples: Samples | None) -> dict[str, WeightHandle]:
    """The handles for the weights as they are now."""
    tensors, known = stored_tensors(module), _remembered.get(module)
    if known and known.outline != _outline(tensors):
        del _remembered[module]
    elif known and known.handles:
        return {each.name: _refilled(known.handles[each.name], each) for each in tensors if each.name in known.handles}
    survey = WeightSurvey(module, calling)
    survey.tensors = tensors
    if samples is not None:
        with suppress(RunError):
            survey.observe(samples)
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


def _read(module: nn.Module, calling: Calling, call: Any) -> Reading:
    inputs = mapped(call, torch.Tensor, torch.detach)
    run = SmallRun(module, lending(module, calling), inputs, lambda given: module(*given[0], **given[1]))
    return read_from_run(run, stored_tensors(module))


def _compare(reading: Reading, hit: Mapping[str, WeightHandle]) -> None:
    for name, guessed in hit.items():
        if name in reading.handles and (storage := reading.handles[name].group.storage) != guessed.group.storage:
            raise InputError(f'"{name}" is {storage}, which shows only when the module runs. Pass a batch as inputs=.')


def _remember(module: nn.Module, reading: Reading) -> None:
    plain = all(handle.plain for handle in reading.handles.values())
    handles = {name: replace(handle, homes=()) for name, handle in reading.handles.items()}
    _remembered[module] = _Remembered(_outline(stored_tensors(module)), handles if plain else None)


def _outline(tensors: list[StoredTensor]) -> list[tuple]:
    """What must stay the same for the roles to stay: the parameters' names and shapes, and any masks."""
    masks = (each for each in tensors if each.is_matrix and each.homes[0].name in each.homes[0].module._buffers)
    shapes = [(each.name, each.tensor.shape, each.tensor.dtype) for each in tensors if each.is_parameter]
    return [*shapes, *((id(each.tensor), writes_to(each.tensor)) for each in masks)]


def _refilled(handle: WeightHandle, stored: StoredTensor) -> WeightHandle:
    values = as_values(stored.tensor)[0]
    values = values if handle.kept is None else values.reshape(-1)[handle.kept.numpy()]
    return replace(handle, group=replace(handle.group, values=values), homes=tuple(stored.homes), like=stored.tensor)
