"""A module's tensors as a safetensors file holds them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.libraries.known import adapter_of
from unscathed.engines.torch.snapshot import borrowed
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.references import flattened, joined, memory_of
from unscathed.engines.torch.weights.stored import layers_of
from unscathed.support.errors import InputError, listing

# This marks the stored values of a group that a state dict has no plain tensor for.
_CODES = "#codes"
# What `nn.DataParallel` and `torch.compile` put into the names of the tensors that they wrap.
_WRAPPERS = ("module", "_orig_mod")


def _plain_tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors = (each for each in state.items() if isinstance(each[1], torch.Tensor) and not each[1].is_quantized)
    return {name: part for each in tensors for name, part in flattened(*each).items()}


def tensors_to_save(module: nn.Module, handles: Mapping[str, WeightHandle]) -> dict[str, torch.Tensor]:
    """The state dict with the values of the handles. Codes that it cannot hold come beside it."""
    tensors = {}
    with borrowed(module):
        for name, handle in handles.items():
            home = handle.homes[0]
            transient = getattr(home.module, "_non_persistent_buffers_set", ())
            in_state = home.holder is not vars(home.module) and home.name not in transient
            if handle.differs and handle.patchable and in_state:
                handle.install(handle.real(torch.tensor(handle.group.flat)))
            elif handle.differs or home.name not in home.holder:
                tensors[name + _CODES] = torch.tensor(handle.group.values).contiguous()
        for name, tensor in _plain_tensors(module.state_dict()).items():
            tensors[name] = tensor.to_dense().cpu().clone(memory_format=torch.contiguous_format)
    return tensors


def load_tensors(module: nn.Module, tensors: dict[str, torch.Tensor], *, shifted: bool) -> dict[str, np.ndarray]:
    """Load a file's tensors into a module of our own. Returns the stored values that came beside them.

    In a file that is `shifted`, eager int8 codes with one scale are counted from their zero point.
    """
    codes = {name.removesuffix(_CODES): tensors.pop(name).numpy() for name in list(tensors) if _CODES in name}
    for prefix, layer, packed in layers_of(module) if shifted else ():
        for attribute, tensor in packed.items():
            if (name := joined(prefix, attribute)) in codes and tensor.is_quantized:
                one_scale = tensor.qscheme() == torch.per_tensor_affine
                codes[name] = (
                    codes[name] + one_scale * adapter_of(layer).handle(name, layer, attribute, tensor).group.zero
                )
    state = module.state_dict()
    plain = _plain_tensors(state)
    tensors = _renamed(tensors, plain)
    # A file may hold tied tensors once.
    loaded = {(memory_of(plain[name]), _start(plain[name])) for name in tensors if name in plain}
    missing = [
        name for name, each in plain.items() if name not in tensors and (memory_of(each), _start(each)) not in loaded
    ]
    if missing:
        raise InputError(f"it lacks the module's tensors {listing(missing, 5)}. Is it for another module?")
    try:
        for name, tensor in tensors.items():
            like = plain.get(name)
            if like is not None and name not in state:
                if like.shape != tensor.shape:
                    raise RuntimeError(f'"{name}" has shape {tuple(tensor.shape)}, and not {tuple(like.shape)}.')
                like.copy_(tensor)
            else:
                sparse = like is not None and like.layout != torch.strided
                state[name] = tensor.to_sparse(layout=like.layout) if sparse else tensor  # type: ignore[union-attr]
        module.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"its tensors do not fit the module. {' '.join(str(error).split())}") from error
    return codes


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) if tensor.layout == torch.strided else 0


def _renamed(tensors: dict[str, torch.Tensor], own: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors under the module's own names, if the two were wrapped differently and that is all."""

    def bare(name: str) -> str:
        *layers, last = name.split(".")
        return ".".join([*(each for each in layers if each not in _WRAPPERS), last])

    names = {bare(name): name for name in own}
    if len(names) < len(own) or len(set(map(bare, tensors))) < len(tensors):
        return tensors
    return {names.get(bare(name), name): tensor for name, tensor in tensors.items()}
