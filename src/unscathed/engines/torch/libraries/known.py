"""The adapter of a layer."""

from fnmatch import fnmatchcase
from functools import cache
from weakref import WeakKeyDictionary

from torch import nn

from unscathed.engines.torch.libraries.adapter import Adapter
from unscathed.engines.torch.libraries.attention import Attention
from unscathed.engines.torch.libraries.brevitas import Brevitas
from unscathed.engines.torch.libraries.brevitas_recurrent import BrevitasRecurrent
from unscathed.engines.torch.libraries.eager_int8 import EagerInt8, FakeQuantize
from unscathed.engines.torch.libraries.recurrent import Recurrent, RecurrentCell
from unscathed.engines.torch.libraries.spiking.cell import CellAdapter
from unscathed.engines.torch.libraries.spiking.norse import Norse, NorseSequence
from unscathed.engines.torch.libraries.spiking.sinabs import Sinabs, SinabsSqueeze, SinabsUnflatten
from unscathed.engines.torch.libraries.spiking.snntorch import SnnTorch, SnnTorchLSTM, SnnTorchParallel
from unscathed.engines.torch.libraries.spiking.spikingjelly import SpikingJelly, SpikingJellyMemory

# The first that fits a class serves it.
_SPIKING = (
    *(SnnTorchLSTM, SnnTorchParallel, SnnTorch, NorseSequence, Norse),
    *(SpikingJelly, SpikingJellyMemory, SinabsSqueeze, SinabsUnflatten, Sinabs),
)
_QUANTISED = (BrevitasRecurrent, Brevitas, EagerInt8, FakeQuantize)
_OF_TORCH = (Recurrent, RecurrentCell, Attention)
_declared: WeakKeyDictionary[type, Adapter] = WeakKeyDictionary()


@cache
def _adapter(kind: type) -> Adapter:
    for base in kind.__mro__:
        if base in _declared:
            return _declared[base]
    names = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
    for adapter in (*_SPIKING, *_QUANTISED, *_OF_TORCH):
        if any(fnmatchcase(name, pattern) for name in names for pattern in adapter.classes):
            return adapter()
    return Adapter()


def adapter_of(layer: nn.Module) -> Adapter:
    return _adapter(type(layer))  # type: ignore[arg-type]


def is_cell(layer: nn.Module) -> bool:
    return adapter_of(layer).is_cell


def cell_adapter(layer: nn.Module) -> CellAdapter | None:
    return adapter if isinstance(adapter := adapter_of(layer), CellAdapter) else None


def declare(kind: type, adapter: Adapter) -> None:
    """From now on, `adapter` serves this class and those derived from it."""
    _declared[kind] = adapter
    _adapter.cache_clear()


def declarations(module: nn.Module) -> dict[str, Adapter]:
    """The adapters that a user has declared, by the names of the layers that they serve."""
    adapters = ((name, adapter_of(layer)) for name, layer in module.named_modules())
    return {name: adapter for name, adapter in adapters if adapter in _declared.values()}
