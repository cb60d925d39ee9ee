"""How a layer whose neurons lie inside it talks to the engine while it runs."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import nn

from unscathed.engines.torch.weights.references import Reference, replaced


class CellSettings(NamedTuple):
    """The attributes of a cell that damage replaces at one step, and the factor on all that enters its membranes."""

    attributes: Mapping[str, torch.Tensor]
    gain: torch.Tensor | None = None


UNCHANGED = CellSettings({})


class Probe(ABC):
    """The engine's end of one layer, for one call of the module.

    A cell that serves several layers of neurons has a name for each of these `uses`, and takes them in turn.
    """

    def __init__(self, uses: Sequence[str] = ("",)) -> None:
        self._elapsed: Counter[Any] = Counter()
        self._uses, self.use = cycle(uses), ""
        # Whether some samples skip steps for which the layer reports outputs, as in a packed sequence.
        self.padded = False

    def begin_call(self) -> None:
        self.use = next(self._uses)

    def advance(self, steps: int, size: Any = None) -> int:
        """Returns the number of the first of so many further time steps. Each use and `size` has its own time."""
        self._elapsed[self.use, size] += steps
        return self._elapsed[self.use, size] - steps

    @abstractmethod
    def emit(self, outputs: torch.Tensor, step: int, part: str = "") -> torch.Tensor:
        """What the receivers get of one step's outputs, shape (samples, ...). A `part` names one of several groups."""

    def force(self, values: torch.Tensor, step: int) -> torch.Tensor:
        """A second signal that the neurons send, with those that are dead, saturated or random at their level."""
        return values

    def settings(self, inputs: torch.Tensor, step: int) -> CellSettings:
        """The damage to thresholds and leaks. It is the same object for as long as that does not change."""
        return UNCHANGED


def signal(value: Any) -> torch.Tensor | None:
    """The tensor that a call takes or gives: itself, or the first part of a tuple."""
    while isinstance(value, tuple) and value:
        value = value[0]
    return value if isinstance(value, torch.Tensor) else None


def with_signal(value: Any, tensor: torch.Tensor) -> Any:
    return replaced(value, (0,), with_signal(value[0], tensor)) if isinstance(value, tuple) else tensor


@contextmanager
def replacing(layer: nn.Module, path: str, value: Any) -> Iterator[None]:
    """Within the block, an attribute has another value. A dotted path may lead through submodules and named tuples."""
    name, *fields = path.split(".")
    while fields and name in layer._modules:
        layer, name = layer.get_submodule(name), fields.pop(0)
    holder = Reference(layer, name).holder
    before = {name: holder[name]} if name in holder else {}
    holder[name] = _with_field(getattr(layer, name), fields, value) if fields else value
    try:
        yield
    finally:
        if before:
            holder.update(before)
        else:
            del holder[name]


def _with_field(record: Any, fields: list[str], value: Any) -> Any:
    first, *rest = fields
    return record._replace(**{first: _with_field(getattr(record, first), rest, value) if rest else value})
