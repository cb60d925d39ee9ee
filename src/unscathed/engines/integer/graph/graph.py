"""A feed-forward graph of integer layers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from inspect import signature
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.codes import settle
from unscathed.engines.integer.graph.ends import GraphInput, GraphOutput, check_fit
from unscathed.engines.integer.graph.layers import GraphLayer, Signal, StoredCodes, WeightedLayer, counts
from unscathed.engines.integer.graph.moves import Move
from unscathed.support import limits
from unscathed.support.errors import InputError, check_choice, check_count


@dataclass(frozen=True, eq=False)
class IntegerGraph:
    """One input, layers in the order of running, and one output. Whatever would not run is refused here.

    Attributes
    ----------
    settings
        What every result records besides, such as {"rounding": "tflite-micro"}.
    ranges
        For some layers with sites: the lowest and the highest code that clipping lets pass. It acts on what
        the layer computes, and again on what faults make of that.
    left_out
        What the file stores that no fault can hit, each with the reason.
    file
        The bytes of the file that it was read from, where that can be written again with faults in it.
    signals
        The shape and the format of the input and of each layer's output, by name.
    """

    input: GraphInput
    layers: tuple[GraphLayer, ...]
    output: GraphOutput
    settings: Mapping[str, Any] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    file: np.ndarray | None = field(default=None, repr=False)
    signals: dict[str, Signal] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        check_count("the number of layers", len(self.layers), 1, limits.LAYERS)
        settle(self, layers=tuple(self.layers), signals={})
        self._add(self.input.name, Signal(self.input.shape, self.input.codes))
        check_fit(self.input.steps, self.signals[self.input.name].shape)
        for layer in self.layers:
            try:
                self._add(layer.name, self._signal_of(layer))
            except InputError as error:
                raise InputError(f'layer "{layer.name}": {error}') from error
        if self.output.source != self.layers[-1].name:
            raise InputError(f'the output must be that of the last layer, not of "{self.output.source}".')
        check_fit(self.output.steps, self.signals[self.output.source].shape)
        read = {source for layer in self.layers for source in layer.sources}
        if unread := [name for name in list(self.signals)[:-1] if name not in read]:
            raise InputError(f'nothing reads "{unread[0]}", so faults there would seem to do nothing.')
        for name, (low, high) in self.ranges.items():
            check_choice("layer to clip", name, self.clippable)
            codes: Any = self.signals[name].codes
            check_count("the low end of a range", low, codes.low, codes.zero)
            check_count("the high end of a range", high, codes.zero, codes.high)
        total = sum(prod(signal.shape) for signal in self.signals.values())
        limits.check_limit("the size of all layers' outputs", total, 4 * limits.SIGNAL)
        weights = sum(layer.weights.values.size for layer in self.layers if isinstance(layer, WeightedLayer))
        limits.check_limit("the number of weights", weights, limits.WEIGHTS)
        limits.check_limit("the number of operations for one sample", self.work, limits.OPERATIONS)

    @property
    def work(self) -> int:
        """How many values one sample's sums and pools take in."""
        return sum(prod(self.signals[layer.name].shape) * layer.fan_in for layer in self.layers)

    @property
    def computing(self) -> list[GraphLayer]:
        """The layers whose outputs are sites."""
        return [layer for layer in self.layers if not isinstance(layer, Move | StoredCodes)]

    @property
    def clippable(self) -> list[str]:
        formats = ((layer.name, self.signals[layer.name].codes) for layer in self.computing)
        return [name for name, codes in formats if codes and not codes.bipolar]

    def _signal_of(self, layer: GraphLayer) -> Signal:
        for source in layer.sources:
            if source not in self.signals or self.signals[source].codes is None:
                raise InputError(f'it reads "{source}", and no layer before it gives codes by that name.')
        try:
            signature(layer.signal).bind(*layer.sources)
        except TypeError:
            raise InputError(f"it cannot take {len(layer.sources)} inputs.") from None
        return layer.signal(*self.sources_of(layer))

    def _add(self, name: str, signal: Signal) -> None:
        if not isinstance(name, str) or not name or name in self.signals or name.endswith(_RESERVED):
            raise InputError(f"each layer needs a name of its own, which ends in none of {', '.join(_RESERVED)}.")
        check_count("the number of axes", len(signal.shape), 1, 8)
        counts("a shape", signal.shape, len(signal.shape), 1)
        shape = tuple(map(int, signal.shape))
        limits.check_limit("the size of a layer's output", prod(shape), limits.SIGNAL)
        self.signals[name] = Signal(shape, signal.codes)

    def parts(self) -> Iterator[Any]:
        """The numbers, names and arrays that fix what it computes."""
        return _parts((self.input, self.layers, self.output, dict(self.settings), dict(self.ranges)))

    def sources_of(self, layer: GraphLayer) -> list[Any]:
        """The `Signal`s that a layer reads."""
        return [self.signals[source] for source in layer.sources]


# Groups of sites are named so after their layer.
_RESERVED = (".weight", ".bias", ".accumulator")


def _parts(value: Any) -> Iterator[Any]:
    if is_dataclass(value):
        value = (type(value).__name__, *(getattr(value, each.name) for each in fields(value)))
    if isinstance(value, Mapping):
        value = sorted(value.items())
    if isinstance(value, tuple | list):
        yield len(value)
        for each in value:
            yield from _parts(each)
    else:
        yield value.item() if isinstance(value, np.generic) else value
