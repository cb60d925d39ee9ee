"""Telling whether the user has changed a module: a quick and a thorough record of its state."""

import zlib

import torch
from torch import nn

from unscathed.engines.torch.weights.finding import layers_of
from unscathed.engines.torch.weights.references import attributes, has_memory, held_tensors, writes_to


def versions_of(module: nn.Module) -> list[tuple]:
    """A record that changes when a parameter is written to, replaced or moved. It reads none of their numbers."""
    return [
        (id(each), each.layout == torch.strided and each.data_ptr(), writes_to(each))
        for each in module.parameters()
        if not nn.parameter.is_lazy(each)
    ]


def content_of(module: nn.Module) -> list[tuple]:
    """The layers, their settings, the tensors that they hold, and a checksum of each stored one."""
    content: list[tuple] = [(_checksum(tensor),) for _, _, packed in layers_of(module) for tensor in packed.values()]
    for prefix, layer in module.named_modules(remove_duplicate=False):
        settings = [(name, repr(value)) for name, value in attributes(layer) if isinstance(value, int | float | str)]
        content.append((prefix, layer, settings))
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is not None:
                content.append((name, _identity(tensor), _checksum(tensor)))
        content += [(place.label(""), _identity(tensor)) for place, tensor in held_tensors(layer)]
    return content


def _identity(tensor: torch.Tensor) -> tuple:
    return (id(tensor), tensor.data_ptr(), tensor.shape, tensor.stride()) if has_memory(tensor) else (id(tensor),)


def _checksum(tensor: torch.Tensor) -> tuple:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return ()
    dense = (tensor.dequantize() if tensor.is_quantized else tensor).detach().to_dense().cpu()
    return dense.dtype, zlib.crc32(dense.contiguous().view(-1).view(torch.uint8).numpy().data)
