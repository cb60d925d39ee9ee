"""The adapter of a layer."""

from fnmatch import fnmatchcase
from functools import cache

from torch import nn

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.libraries.brevitas import Brevitas
from unscathed.engines.torch.libraries.eager_int8 import EagerInt8
from unscathed.engines.torch.libraries.norse import Norse
from unscathed.engines.torch.libraries.snntorch import SnnTorch


@cache
def _adapter(kind: type) -> Adapter:
    names = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
    for adapter in (SnnTorch, Norse, Brevitas, EagerInt8):
        if any(fnmatchcase(name, pattern) for name in names for pattern in adapter.classes):
            return adapter()
    return Adapter()


def adapter_of(layer: nn.Module) -> Adapter:
    return _adapter(type(layer))  # type: ignore[arg-type]


def is_cell(layer: nn.Module) -> bool:
    return adapter_of(layer).is_cell
