"""A graph's sites."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.activations import Rescale
from unscathed.engines.integer.graph.codes import INT32, Codes
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import Convolution, StoredCodes, WeightedLayer
from unscathed.engines.integer.graph.moves import Move
from unscathed.faults.sites import Axes, Group, Kind
from unscathed.faults.storage import Float


def groups_of(graph: IntegerGraph) -> Iterator[Group]:
    """For each layer, those that it has of LAYER.weight, LAYER.bias, LAYER (its outputs) and LAYER.accumulator."""
    last = _last_layers(graph)
    for layer in graph.layers:
        name, (shape, codes) = layer.name, graph.signals[layer.name]
        role = "output" if name in last else "hidden"
        if isinstance(layer, StoredCodes):
            yield _of_codes(f"{name}.bias", Kind.SYNAPSE, layer.values, layer.output, role="bias", layer=name)
        if isinstance(layer, StoredCodes | Move):
            continue
        if isinstance(layer, WeightedLayer):
            yield from _stored(layer)
        if codes:
            kind = Kind.NEURON if isinstance(layer, WeightedLayer) else Kind.ACTIVATION
            # A fused ReLU or ReLU6 keeps a neuron within a part of its format.
            rule = layer.activation if isinstance(layer, WeightedLayer) else None
            low, high = rule.ends(codes) if isinstance(rule, Rescale) else (codes.low, codes.high)
            yield _of_codes(name, kind, np.full(shape, high), codes, role=role, layer=name, lowest=low)
        else:
            # The bits of these outputs are those of the accumulators.
            sums = _highest_sums(layer, graph.sources_of(layer)[0], shape)
            yield Group(name, Kind.NEURON, sums, Float("float64"), role, layer=name, repeats=0)
        if isinstance(layer, WeightedLayer):
            highest = np.broadcast_to(np.int32(INT32.high), shape)
            yield Group(f"{name}.accumulator", Kind.ACCUMULATOR, highest, INT32, role, layer=name)


def _last_layers(graph: IntegerGraph) -> set[str]:
    """The layers whose outputs reach the graph's with no weights between."""
    last = {graph.output.source}
    for layer in reversed(graph.layers):
        if layer.name in last and not isinstance(layer, WeightedLayer):
            last.update(layer.sources)
    return last


def _of_codes(name: str, kind: Kind, values: np.ndarray, codes: Codes, **others: Any) -> Group:
    if codes.bipolar:
        return Group(name, kind, values.astype(np.float32), codes.storage, zero=0.5, **others)
    return Group(name, kind, values, codes.storage, zero=codes.zero, **others)


def _stored(layer: WeightedLayer) -> Iterator[Group]:
    weights, name = layer.weights, layer.name
    target = weights.layout.index("O")
    axes = Axes(target, layer.groups, target) if isinstance(layer, Convolution) and layer.groups > 1 else Axes(target)
    values, zero = (
        (weights.values.astype(np.float32), 0.5) if weights.bipolar else (weights.values, weights.shaped_zero)
    )
    yield Group(f"{name}.weight", Kind.SYNAPSE, values, weights.storage, layer=name, zero=zero, axes=axes)
    if layer.bias is not None:
        yield Group(f"{name}.bias", Kind.SYNAPSE, layer.bias, layer.bias_storage, "bias", layer=name)


def _highest_sums(layer: Any, source: Any, shape: tuple[int, ...]) -> np.ndarray:
    weights = layer.weights.centred(layer.weights.arranged(layer.weights.values, "OHWI")).reshape(layer.channels, -1)
    low, high = (source.codes.centred(end) for end in (source.codes.low, source.codes.high))
    sums = weights.clip(0).sum(axis=1, dtype=np.float64) * high + weights.clip(max=0).sum(axis=1) * low
    sums += 0 if layer.bias is None else layer.bias
    return np.broadcast_to(sums[:, None, None] if layer.channels_first else sums, shape)
