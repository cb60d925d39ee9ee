"""Telling whether the user has changed a module: a quick and a thorough record of its state."""

import zlib
from types import FunctionType

import torch
from torch import nn

from unscathed.engines.torch.weights.references import (
    attributes,
    flattened,
    has_memory,
    held_tensors,
    is_wrapper,
    memory_of,
    writes_to,
)
from unscathed.engines.torch.weights.stored import layers_of


def versions_of(module: nn.Module) -> list[tuple]:
    """A record that changes when a parameter is written to, replaced or moved. It reads none of their numbers."""
    parameters = (each for layer in module.modules() for each in layer._parameters.values() if each is not None)
    return [(id(each), memory_of(each), writes_to(each)) for each in parameters if not nn.parameter.is_lazy(each)]


def content_of(module: nn.Module) -> list[tuple]:
    """The layers, their settings, the tensors that they hold, and a checksum of each stored one."""
    content: list[tuple] = [(_checksum(tensor),) for _, _, packed in layers_of(module) for tensor in packed.values()]
    for prefix, layer in module.named_modules(remove_duplicate=False):
        settings = [(name, repr(value)) for name, value in attributes(layer) if isinstance(value, int | float | str)]
        functions = [value for _, value in attributes(layer) if isinstance(value, FunctionType)]
        content.append((prefix, layer, settings, functions, [*layer._forward_pre_hooks, *layer._forward_hooks]))
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            for part in () if tensor is None else flattened(name, tensor).values():
                content.append((name, _identity(part), _checksum(part)))
        for place, tensor in held_tensors(layer):
            weighs = place.name not in layer._buffers and not is_wrapper(tensor) and tensor.ndim > 1
            content.append((place.label(""), _identity(tensor), weighs and _checksum(tensor)))
    return content


def _identity(tensor: torch.Tensor) -> tuple:
    return (id(tensor), tensor.data_ptr(), tensor.shape, tensor.stride()) if has_memory(tensor) else (id(tensor),)


def _checksum(tensor: torch.Tensor) -> tuple:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested or is_wrapper(tensor):
        return ()
    dense = (tensor.dequantize() if tensor.is_quantized else tensor).detach().to_dense().cpu()
    return dense.dtype, zlib.crc32(
        dense.resolve_conj().contiguous().as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
    )
