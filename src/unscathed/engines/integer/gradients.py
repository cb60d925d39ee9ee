"""A graph as a function that torch can differentiate: exact codes forward, and a smooth stand-in's slope backward."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from unscathed.engines.integer.graph.activations import Rescale
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import FloatPool, Lookup, PairLookup, StoredCodes, SumPool, WeightedLayer
from unscathed.engines.integer.tensors import TensorGraph, windows
from unscathed.engines.network import Differentiable
from unscathed.engines.tensors import substitute
from unscathed.faults.damage import Damage
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Sites

# Codes as a smooth function of accumulators whose last axis is the channel.
Smooth = Callable[..., torch.Tensor]
# A table's slope is taken over this share of its entries to each side, which evens out its rounding.
_REACH = 1 / 32


def differentiable(
    graph: IntegerGraph, sites: Sites, codes: np.ndarray, device: str, smooth: Mapping[str, Smooth]
) -> Differentiable:
    """For some input codes. `smooth` names stand-ins for activations; the others get a straight line."""
    layers = TensorGraph(graph, sites, device)
    samples, output = layers.tensor(codes), graph.output

    def forward(rows: np.ndarray, values: Mapping[str, torch.Tensor], damage: Damage) -> torch.Tensor:
        signals, edits = {graph.input.name: samples[rows].float()}, damage.by_group()
        for layer in graph.layers:
            if isinstance(layer, WeightedLayer):
                new = _weighted(layers, layer, signals[layer.sources[0]], values, smooth.get(layer.name))
            elif isinstance(layer, Lookup | PairLookup | SumPool | FloatPool):
                new = layers.computed(layer, {name: signals[name].detach() for name in layer.sources}, {}, {}, rows)
                new = substitute(_linear(layers, layer, [signals[name] for name in layer.sources]).expand_as(new), new)
            else:
                new = layers.computed(layer, signals, values, {}, rows)
            if layer.name in edits and not isinstance(layer, StoredCodes):
                new = damage_outputs(
                    layers.clipped(layer, new).flatten(1), sites[layer.name], edits[layer.name], rows
                ).view(new.shape)
            signals[layer.name] = layers.clipped(layer, new)
        outputs = signals[output.source]
        for operation, operand in output.steps:
            outputs = getattr(torch, operation)(outputs, layers.tensor(operand))
        return outputs.reshape(len(rows), *output.shape(graph.signals[output.source]))

    return Differentiable([group for group in sites if group.kind.is_weight], forward)


def _weighted(
    layers: TensorGraph, layer: Any, source: torch.Tensor, values: Mapping[str, torch.Tensor], smooth: Smooth | None
) -> torch.Tensor:
    sums = layers.products(layer, source, values, torch.float32, values.get(f"{layer.name}.bias"))
    if layer.activation:
        smooth = smooth or partial(_ramp, layers, layer)
        sums = substitute(smooth(sums), layers.activated(layer, sums.detach().round()))
    return sums.movedim(-1, 1) if layer.channels_first else sums


def _ramp(layers: TensorGraph, layer: Any, sums: torch.Tensor) -> torch.Tensor:
    rule, output = layer.activation, layer.output
    if isinstance(rule, Rescale):
        return (sums * layers.tensor(rule.multiplier).float() + output.zero).clamp(*rule.ends(output))
    # A level is as wide as the thresholds lie apart. A lone threshold gets the spread of the sums.
    first, last = (layers.tensor(rule.table[:, end]).float() for end in (0, -1))
    levels = rule.table.shape[1]
    width = (last - first) / (levels - 1) if levels > 1 else 2 * sums.detach().std(correction=0)
    rising = torch.where(layers.tensor(rule.falling), -sums, sums)
    return ((rising - first) / width.clamp(min=1) + 0.5).clamp(0, levels)


def _slopes(table: np.ndarray, axis: int) -> np.ndarray:
    length = table.shape[axis]
    reach, places = max(1, round(_REACH * length)), np.arange(length)
    below, above = (places - reach).clip(0), (places + reach).clip(max=length - 1)
    rise = np.moveaxis(table.take(above, axis) - table.take(below, axis), axis, -1) / (above - below)
    return np.moveaxis(rise, -1, axis).astype(np.float32)


def _linear(layers: TensorGraph, layer: Any, sources: list[torch.Tensor]) -> torch.Tensor:
    """Something with the slopes that a table or an average has at these inputs."""
    if isinstance(layer, Lookup | PairLookup):
        sources, total = layers.broadcast(layer, sources), sources[0].new_zeros(())
        places = layers.entries(layer, [source.detach() for source in sources])
        for axis, source in enumerate(sources, 2 - len(sources)):
            total = (
                total + source * layers.constant(layer, ("slopes", axis), partial(_slopes, layer.table, axis))[places]
            )
        return total
    if isinstance(layer, FloatPool):
        gain = layer.scale / layer.output_scale
    else:
        cells, table = next(iter(layer.tables.items()))
        gain = cells * float(np.median((slopes := _slopes(table, 1))[slopes != 0])) if np.ptp(table, 1).any() else 0
    means = windows(layer, sources[0], 0).mean(4) * gain
    return means if layer.sliding.channels_first else means.movedim(1, -1)
