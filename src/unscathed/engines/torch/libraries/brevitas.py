"""Brevitas's quantised layers, whose integer codes are the sites."""

from collections.abc import Iterator
from typing import Any

import torch

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.snapshot import borrowed
from unscathed.engines.torch.weights.handles import Place, WeightHandle, weight_group
from unscathed.engines.torch.weights.references import Reference
from unscathed.faults.storage import Integer
from unscathed.support.errors import InputError


class Brevitas(Adapter):
    classes = ("brevitas.*",)

    def is_site(self, layer: Any, attribute: str) -> bool:
        """A quantiser's own tensors, such as its scale, are not sites."""
        return not type(layer).__module__.startswith(("brevitas.core", "brevitas.proxy"))

    def handle(self, name: str, layer: Any, attribute: str, tensor: torch.Tensor) -> WeightHandle | None:
        if attribute != "weight" or not getattr(getattr(layer, "weight_quant", None), "is_quant_enabled", False):
            return None
        with borrowed(layer), torch.no_grad():
            weight = layer.quant_weight()
        if not hasattr(weight, "int"):
            raise InputError(f'"{name}" has a Brevitas quantiser that is not an integer one, which is needed.')
        scale, zero, bits = weight.scale.detach().cpu(), weight.zero_point.detach().cpu(), int(weight.bit_width)
        codes = torch.round(weight.value.detach().cpu() / scale + zero).float()
        if bits == 1 and weight.signed:
            # Binary weights are ±scale, stored as 1 and 0.
            codes, scale, zero, storage = (codes > 0).float(), 2 * scale, torch.tensor(0.5), Integer(0, 1)
        elif weight.signed:
            top = 2 ** (bits - 1) - 1
            storage = Integer(-top - (not layer.weight_quant.is_narrow_range), top)
        else:
            storage = Integer(0, 2**bits - 1)
        homes = (Reference(layer, "weight"),)
        return _QuantiserHandle(weight_group(name, codes.numpy(), storage), homes, layer.weight, scale, zero)


class _QuantiserHandle(WeightHandle):
    """The quantiser would round a fault away, so its result is replaced."""

    plain = False

    def places(self, tensor: torch.Tensor) -> Iterator[Place]:
        for layer, *_ in self.homes:
            quantiser: Any = layer.weight_quant

            def forward(weight: Any, *rest: Any, layer: Any = layer, inner: Any = quantiser.forward) -> Any:
                result = inner(weight, *rest)
                return result.set(value=tensor) if weight.data_ptr() == layer.weight.data_ptr() else result

            yield vars(quantiser), "forward", forward
