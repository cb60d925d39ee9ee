"""Running layers on made-up inputs, where no sample is at hand that reaches them."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from unscathed.engines.torch.weights.reading.roles import Roles, by_shape, roles_in
from unscathed.engines.torch.weights.reading.runs import Lending, followed
from unscathed.engines.torch.weights.reading.watching import DataFlow
from unscathed.engines.torch.weights.stored import StoredTensor
from unscathed.support.devices import raise_if_out_of_memory


def rehearsed(module: nn.Module, lent: Lending, tensors: list[StoredTensor], unknown: list[StoredTensor]) -> Roles:
    """The roles of the `unknown` tensors: each matrix's layer is called alone, or else a layer around it.

    A call may fail, so long as it gets as far as the product. The rest is told by its shape.
    """
    parents = {child: layer for layer in module.modules() for child in layer.children()}
    matrices = [each for each in unknown if _may_weigh(each)]
    # A layer that has run on the samples would only do the same again.
    tried = {each.homes[0].module for each in set(tensors) - set(unknown) if each.is_parameter and each.is_matrix}
    tried |= {ancestor for layer in tried for ancestor in _outwards(layer, parents)}
    with followed(tensors, lent) as flow:
        for stored in matrices:
            for layer in _outwards(stored.homes[0].module, parents):
                if layer not in tried and not _is_used(stored, flow):
                    tried.add(layer)
                    for inputs in _made_up(layer, stored):
                        if _call(layer, inputs, flow) is not None or _is_used(stored, flow):
                            break
    seen = roles_in(flow, flow.read)
    return by_shape(unknown).overruled_by(seen, set(unknown) - set(seen.idle))


def whole_rehearsal(module: nn.Module, lent: Lending, tensors: list[StoredTensor]) -> tuple[DataFlow, int] | None:
    """A run of the whole module and the sources of its outputs, if an input can be guessed from its first matrix."""
    for first in [each for each in tensors if _may_weigh(each)][:1]:
        for inputs in _made_up(module, first):
            with followed(tensors, lent) as flow:
                if (outputs := _call(module, inputs, flow)) is not None:
                    return flow, flow.sources_of(outputs)
    return None


def _may_weigh(stored: StoredTensor) -> bool:
    return stored.is_matrix and not stored.reserved and stored.tensor.dtype not in (torch.bool, torch.int64)


def _outwards(layer: nn.Module | None, parents: dict[nn.Module, nn.Module]) -> Iterator[nn.Module]:
    while layer is not None:
        yield layer
        layer = parents.get(layer)


def _is_used(stored: StoredTensor, flow: DataFlow) -> bool:
    return bool(flow.bits.get(stored, 0) & flow.used)


def _made_up(layer: nn.Module, stored: StoredTensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """The arguments that an exported graph was made with, and then those that the matrix suggests."""
    tensor, device = stored.tensor, stored.homes[0].get().device
    if isinstance(graph := getattr(layer, "graph", None), torch.fx.Graph):
        examples = [node.meta.get("val") for node in graph.nodes if node.op == "placeholder"]
        if all(isinstance(each, torch.Tensor) for each in examples):
            # A free length is a symbol, whose hint is the length of the example.
            shapes = [[n if isinstance(n, int) else n.node.hint for n in each.shape] for each in examples]
            yield tuple(
                torch.ones(n, dtype=each.dtype, device=device) for n, each in zip(shapes, examples, strict=True)
            )
    dtype = tensor.dtype if tensor.is_floating_point() and tensor.element_size() > 1 else torch.float32
    rows, columns, *kernel = tensor.shape
    image = [max(8, length) for length in kernel]
    for shape in dict.fromkeys([(2, columns, *image), (2, 2, columns), (2, rows, *image)]):
        yield (torch.ones(shape, dtype=dtype, device=device),)
    yield (torch.zeros(2, 2, dtype=torch.int64, device=device),)


def _call(layer: nn.Module, inputs: tuple[torch.Tensor, ...], flow: DataFlow) -> Any:
    """The layer's outputs, or None if it fails."""
    flow.follow_samples(inputs)
    try:
        with warnings.catch_warnings(action="ignore"), flow.watching():
            return layer(*inputs)
    except Exception as error:
        raise_if_out_of_memory(error)
        return None
