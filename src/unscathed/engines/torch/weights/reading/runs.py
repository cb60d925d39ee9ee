"""The runs that a reading takes: one that is watched, and one that proves what was concluded from it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from unscathed.engines.torch.weights import operators
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.intercepting import Intercepted
from unscathed.engines.torch.weights.operators import mapped, parts_of
from unscathed.engines.torch.weights.reading.codes import not_understood
from unscathed.engines.torch.weights.reading.watching import DataFlow, OperatorMode
from unscathed.engines.torch.weights.references import has_memory, memory_of, writes_to
from unscathed.engines.torch.weights.stored import StoredTensor
from unscathed.engines.torch.working import seeded
from unscathed.support.devices import raise_if_out_of_memory
from unscathed.support.errors import InputError

Lending = Callable[[], AbstractContextManager]


class SmallRun(NamedTuple):
    """Within `lent()`, the module is borrowed and without state, and `call(inputs)` gives its outputs.

    `inputs` are tensors, perhaps in tuples, lists and dicts.
    """

    module: nn.Module
    lent: Lending
    inputs: Any
    call: Callable[[Any], Any]

    def outputs(self, mode: OperatorMode, note: Callable[[Any], None] = lambda _: None) -> list[torch.Tensor]:
        inputs = mapped(self.inputs, torch.Tensor, lambda each: each.detach().clone())
        note(inputs)
        device = next((each.device for each in parts_of(inputs, torch.Tensor)), torch.device("cpu"))
        with seeded(0, device), mode.watching():
            return parts_of(self.call(inputs), torch.Tensor)


@contextmanager
def followed(tensors: list[StoredTensor], lent: Lending) -> Iterator[DataFlow]:
    """The lent module holds copies of its tensors. Fresh memory tells its own references from those elsewhere."""
    flow, copies = DataFlow(), {}
    with lent():
        for stored in tensors:
            # Clearing a module's state takes some of its tensors away.
            with suppress(LookupError, TypeError, AttributeError):
                copies[stored] = stored.homes[0].get().detach().clone()
        for stored, copy in copies.items():
            flow.follow(stored, copy)
            for home in stored.homes:
                with flow:
                    view = home.view(copy)
                with suppress(LookupError, TypeError):
                    home.holder[home.name] = home.with_tensor(view)
        before = {stored: (memory_of(copy), writes_to(copy)) for stored, copy in copies.items()}
        yield flow
        for stored, copy in copies.items():
            changed = (memory_of(copy), writes_to(copy)) != before[stored] or flow.bits[stored] & flow.written
            stored.rewritten |= stored.is_parameter and bool(changed)


class _Reads(OperatorMode):
    """Records the memory that operators compute with. Views and copies pass their origin on."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()

    def heard(self, operator: Any, arguments: dict[str, Any], tensors: list[torch.Tensor], call: Any) -> Any:
        output = call()
        if not operators.reads_only_shapes(operator):
            self.read |= set(map(memory_of, tensors)) - set(map(memory_of, parts_of(output, torch.Tensor)))
        return output

    def exported(self, tensor: torch.Tensor) -> None:
        self.read.add(memory_of(tensor))


def is_proven(
    run: SmallRun,
    handles: dict[StoredTensor, WeightHandle],
    seen: set[StoredTensor],
    idle: list[StoredTensor],
    own: list,
) -> bool:
    """Whether the module gives its `own` outputs from our values, with NaN in the `idle` parameters.

    It is refused if it does so without reading our values of a weight that was `seen` at work.
    """
    reads, given = _Reads(), {}
    with run.lent():
        for stored, handle in handles.items():
            if handle.group.kind.is_weight:
                device = stored.homes[0].get().device
                handle.install(handle.real(torch.tensor(handle.group.flat, device=device)))
                given[stored] = [home.get() for home in stored.homes]
        for stored in idle:
            if stored.is_parameter and stored.tensor.is_floating_point() and has_memory(stored.tensor):
                spoiled = torch.full_like(stored.homes[0].get(), torch.nan)
                for home in stored.homes:
                    home.holder[home.name] = home.holding(spoiled)
        memories = {stored: set(map(memory_of, tensors)) for stored, tensors in given.items()}
        try:
            outputs = run.outputs(reads)
        except Exception as error:
            raise_if_out_of_memory(error)
            return False
    for stored in (each for each in given if each in seen and handles[each].group.role != "bias"):
        if isinstance(first := given[stored][0], Intercepted):
            if not first.replacement.used:
                raise not_understood(stored.name, "forward() does not compute them anew from it in each call")
        elif not stored.rewritten and memories[stored].isdisjoint(reads.read):
            raise InputError(
                f'the module computes with an earlier copy of "{stored.name}", so no fault in it would reach the '
                "outputs. Make the copy in forward() each time, and clear it if it is a cache."
            )
    return len(outputs) == len(own) and all(map(_agree, outputs, own))


def _agree(ours: torch.Tensor, own: torch.Tensor) -> bool:
    if ours.is_nested or own.is_nested:
        return True
    room = max(1e-4, 4 * torch.finfo(own.dtype).eps) if own.is_floating_point() else 0
    ours, own = (
        (each.dequantize() if each.is_quantized else each).double().nan_to_num(1e30, 0, 0) for each in (ours, own)
    )
    size = own[own != 1e30].abs().max() if (own != 1e30).any() else 0
    return ours.shape == own.shape and bool(((ours - own).abs() <= room * size).all())
