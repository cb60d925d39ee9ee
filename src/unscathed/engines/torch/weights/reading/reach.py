"""Refusing a module whose real weights no fault can reach, and which would look immune.

A fault replaces a tensor wherever the module holds it. A reference elsewhere, or a copy that was made earlier, keeps
the undamaged numbers.
"""

from math import sqrt, tanh
from typing import Any

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.weights.reading.roles import Roles
from unscathed.engines.torch.weights.reading.watching import DataFlow
from unscathed.engines.torch.weights.references import has_memory, overlap
from unscathed.engines.torch.weights.stored import StoredTensor, layers_of
from unscathed.support.errors import InputError, listing

# How many standard errors a correlation must lie from 0, to be no chance.
_SURE = 5.0


def refuse_references(flow: DataFlow, tensors: list[StoredTensor]) -> None:
    for tensor in filter(has_memory, flow.outside):
        for stored in tensors:
            if (stored.is_parameter or stored.is_matrix) and overlap(tensor, stored.tensor):
                raise InputError(
                    f'the module reads "{stored.name}" through a reference in a closure, a global, TorchScript or '
                    f'another object, where a fault cannot replace it. Read "{stored.name}" itself in forward().'
                )


def refuse_copies(roles: Roles) -> None:
    """A float attribute that stands in for a parameter is a cache, and not what a chip would hold."""
    suspects = {f"a tensor of shape {tuple(each.shape)}": each for each in roles.unreachable}
    for stored, handle in roles.handles.items():
        if not stored.is_registered and stored.tensor.element_size() > 1 and handle.group.role != "bias":
            suspects[f'"{stored.name}"'] = stored.tensor
    for stored in (each for each in roles.idle if each.is_parameter and each.is_matrix):
        for what in (what for what, each in suspects.items() if _resembles(_numbers(each), _numbers(stored.tensor))):
            raise InputError(
                f'the module computes with {what}, which is an earlier copy of "{stored.name}", so no fault in that '
                "would reach the outputs. Make the copy in forward() each time, clear it if it is a cache, or register "
                "it as a buffer if it is what the chip holds."
            )


def refuse_hidden_weights(module: nn.Module, flow: DataFlow, roles: Roles) -> None:
    packed = any(packed for _, _, packed in layers_of(module))
    # An adapter reaches the packed weights of eager layers, and none those of a function or of TorchScript.
    elsewhere = any(_holds_object(layer) for _, layer, packed in layers_of(module) if not packed)
    if flow.opaque and (elsewhere or not packed):
        raise InputError(
            f"the module keeps weights packed for {listing(sorted(flow.opaque))}, where no fault can reach them. "
            "Pass the quantised module as it was before torch.jit.script or torch.jit.trace, and write its "
            "functional layers as modules."
        )
    if roles.unreachable and not packed and all(each.group.role == "bias" for each in roles.handles.values()):
        raise InputError(
            f"the module has no weights that a fault can reach. It computes with a matrix of shape "
            f"{tuple(roles.unreachable[0].shape)} that it does not hold, such as a global or a constant. "
            "Register the matrix as a buffer."
        )


def _holds_object(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):
        return hasattr(layer, "_packed_params")
    return any(isinstance(each, torch.ScriptObject) for each in vars(layer).values())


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
