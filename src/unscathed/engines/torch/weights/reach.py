"""Refusing a module whose forward pass gets at a weight by a way that no fault can take.

A fault reaches a module by replacing a tensor wherever the module holds it. A copy made earlier, or a reference
in a closure, keeps the undamaged numbers, and the module would look immune.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import sqrt, tanh
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.reads import DataFlow
from unscathed.engines.torch.weights.references import held_tensors, joined, memory_of, overlap
from unscathed.faults.sites import Sites
from unscathed.support.devices import raise_if_out_of_memory
from unscathed.support.errors import InputError, listing

# How many standard errors a correlation must lie from 0, to be no chance.
_SURE = 5.0


class _UnreachedTensor(NamedTuple):
    """A tensor that outputs are computed from and that no fault hits, with its name if the module has one for it."""

    name: str | None
    tensor: torch.Tensor


def check_reach(runner: Runner) -> None:
    """Raise unless faults reach every weight that the module computes with. It takes a pass on a few rows.

    A weight that is not used is no reason to refuse, unless a tensor that is used looks like a copy of it.
    """
    handles = {name: handle for name, handle in runner.handles.items() if _is_replaced(handle)}
    rows, watched = runner.few_rows(), []
    users_own = _named_tensors(runner.module)

    @contextmanager
    def watching() -> Iterator[None]:
        # Fresh memory tells the references that we replace from those that we cannot.
        for handle in handles.values():
            handle.install(runner.working.tensor(handle, handle.group.flat).clone())
        with DataFlow(handles) as flow:
            watched.append((flow, _named_tensors(runner.module)))
            yield

    def has_no_effect(names: list[str]) -> bool:
        with runner.lent():
            for handle in map(handles.__getitem__, names):
                spoiled = np.nan if handle.like.is_floating_point() else 1 - handle.group.flat
                handle.install(runner.working.tensor(handle, np.full_like(handle.group.flat, spoiled)))
            try:
                return torch.equal(runner.forward(rows).nan_to_num(), outputs.nan_to_num())
            except Exception as error:
                raise_if_out_of_memory(error)
                return False

    with runner.lent():
        outputs = runner.forward(rows, watching)
    ((flow, lent),) = watched
    reached, tensors = flow.behind(outputs)
    # The lent module computes with clones of the user's attributes, which no longer show whose memory they shared.
    sources = [_UnreachedTensor(name, users_own.get(name or "", tensor)) for name, tensor in _with_names(tensors, lent)]
    sources += _in_torchscript(runner.module)
    _refuse_references(handles, sources)
    # DataFlow cannot see into compiled code, so a weight that seems unused is spoiled, to see if the outputs change.
    for name in (name for name in handles if name not in reached):
        if (copy := _copy_among(sources, handles[name])) and has_no_effect([name]):
            raise _copy_error(name, copy)
    weights = [group.name for group in Sites(handle.group for handle in runner.handles.values()).synapses()]
    if weights and handles.keys() >= set(weights) and reached.isdisjoint(weights) and has_no_effect(weights):
        raise InputError(
            f"the module's outputs do not depend on its weights ({listing(weights, 5)}), so no fault in them would "
            "show. If forward() computes with tensors that were made from them earlier, make those in forward()."
        )


@contextmanager
def checking_reach(module: nn.Module, handles: Mapping[str, WeightHandle]) -> Iterator[None]:
    """`check_reach` for the calls of `module` within the block, where the tensors of `handles` are replaced."""
    handles = {name: handle for name, handle in handles.items() if _is_replaced(handle)}
    flow, held = DataFlow(handles), _named_tensors(module)
    found: list[tuple[set[str], list[torch.Tensor]]] = []
    with ExitStack() as stack:
        # TorchScript takes no hooks, and could not be watched anyway.
        if not isinstance(module, torch.jit.ScriptModule):
            stack.enter_context(module.register_forward_hook(lambda _, __, output: found.append(flow.behind(output))))
            stack.enter_context(flow)
        yield
    for reached, tensors in found[:1]:
        sources = _with_names(tensors, held)
        _refuse_references(handles, sources)
        # There is no second pass here to clear the result of a compiled function, so only attributes are suspects.
        stored = [source for source in sources if source.name]
        for name in (name for name in handles if name not in reached):
            if copy := _copy_among(stored, handles[name]):
                raise _copy_error(name, copy)


def _is_replaced(handle: WeightHandle) -> bool:
    return handle.plain and handle.group.kind.is_weight


def _named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        place.label(prefix): tensor for prefix, layer in module.named_modules() for place, tensor in held_tensors(layer)
    }


def _with_names(tensors: list[torch.Tensor], held: dict[str, torch.Tensor]) -> list[_UnreachedTensor]:
    names = {memory_of(tensor): name for name, tensor in held.items()}
    return [_UnreachedTensor(names.get(memory_of(tensor)), tensor) for tensor in tensors]


def _in_torchscript(module: nn.Module) -> Iterator[_UnreachedTensor]:
    """The plain attributes and buffers that scripted submodules may read."""
    scripted = {prefix: each for prefix, each in module.named_modules() if isinstance(each, torch.jit.ScriptModule)}
    graphs: list[Any] = [
        each.inlined_graph for each in scripted.values() if isinstance(each.forward, torch.ScriptMethod)
    ]
    names = sorted({node.s("name") for graph in graphs for node in graph.findAllNodes("prim::GetAttr")})
    for prefix, layer in scripted.items():
        for name in names:
            value = getattr(layer, name, None)
            if isinstance(value, torch.Tensor) and name not in layer._parameters:
                yield _UnreachedTensor(joined(prefix, name), value)


def _refuse_references(handles: Mapping[str, WeightHandle], sources: list[_UnreachedTensor]) -> None:
    for source in sources:
        for name, handle in handles.items():
            if overlap(source.tensor, handle.like):
                way = f'"{source.name}"' if source.name else "a reference in a closure, a global or another object"
                raise InputError(
                    f'the module reads "{name}" through {way}, where a fault cannot replace it. '
                    f'Read "{name}" itself in forward().'
                )


def _copy_error(name: str, copy: _UnreachedTensor) -> InputError:
    what = f'"{copy.name}"' if copy.name else f"a tensor of shape {tuple(copy.tensor.shape)}"
    return InputError(
        f'the module computes with {what}, which is an earlier copy of "{name}", so no fault in "{name}" would reach '
        "the outputs. Make the copy in forward() each time, clear it if it is a cache, or make it the parameter."
    )


def _copy_among(sources: list[_UnreachedTensor], handle: WeightHandle) -> _UnreachedTensor | None:
    weight = _numbers(handle.like if handle.kept is None else handle.real(torch.tensor(handle.group.flat)))
    return next((source for source in sources if _resembles(_numbers(source.tensor), weight)), None)


def _numbers(tensor: Any) -> np.ndarray:
    if tensor.is_nested:
        return np.zeros(0)
    dense = (tensor.dequantize() if tensor.is_quantized else tensor).detach().to_dense()
    return np.nan_to_num(dense.real.cpu().float().numpy())


def _resembles(other: np.ndarray, weight: np.ndarray) -> bool:
    """Whether `other` was made from `weight`: rearranged, cut or joined to others, or else scaled or rounded."""
    ours, theirs = _telling(weight), _telling(other)
    if len(np.intersect1d(ours, theirs, assume_unique=True)) > max(1, min(len(ours), len(theirs))) / 2:
        return True
    if other.size != weight.size or weight.size < 4:
        return False
    if not np.ptp(other) or not np.ptp(weight):
        return weight.ndim > 1 and bool(weight.any()) and np.array_equal(other.ravel(), weight.ravel())
    # Fisher's transform of a chance correlation has a standard error of 1 / √(n − 3).
    least = max(0.5, tanh(_SURE / sqrt(weight.size - 3)))
    orders = (other, other.reshape(-1, len(weight)).T)
    return any(abs(np.corrcoef(order.ravel(), weight.ravel())[0, 1]) > least for order in orders)


def _telling(values: np.ndarray) -> np.ndarray:
    """The distinct values with too many digits for two unrelated tensors to share them, as they would 0 or 1."""
    distinct = np.unique(values)
    return distinct[distinct.view(np.uint32) & 0x1FFF != 0]
