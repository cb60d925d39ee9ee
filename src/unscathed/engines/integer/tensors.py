"""A graph's layers on torch tensors, which is how it runs on a GPU and how it is differentiated.

Codes travel as float32, shape (samples, *the layer's shape), and accumulators as int64.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from unscathed.engines.integer.graph.activations import Rescale, Thresholds, rescaled, wrapped
from unscathed.engines.integer.graph.codes import INT32
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import (
    Convolution,
    FloatPool,
    MaxPool,
    PairLookup,
    Pool,
    StoredCodes,
    SumPool,
    WeightedLayer,
)
from unscathed.engines.integer.graph.moves import Move
from unscathed.faults.edit import Edit
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Sites
from unscathed.support.devices import naming_out_of_memory

Tensors = Mapping[str, torch.Tensor]
Edits = Mapping[str, Sequence[Edit]]
_EXACT_IN_FLOAT32 = 2**24
# How many values of all layers run at a time, and how many undamaged ones a batch keeps.
_VALUES, _KEPT_VALUES = 2**25, 2**26
# A table of thresholds that span no more than this becomes one of the level for each accumulator.
_LISTED_SUMS = 2**18


class TensorGraph:
    """Runs layers on one device, and keeps their tables and undamaged weights there."""

    def __init__(self, graph: IntegerGraph, sites: Sites, device: str) -> None:
        self.graph, self.sites, self.device = graph, sites, device
        self._kept: dict[tuple[str, Any], torch.Tensor] = {}

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(self.device)

    def constant(self, layer: Any, what: Any, values: Any) -> torch.Tensor:
        """An array of a layer, or what a function makes, on the device."""
        if (layer.name, what) not in self._kept:
            self._kept[layer.name, what] = self.tensor(values() if callable(values) else values)
        return self._kept[layer.name, what]

    def _stored(self, layer: Any, part: str, damaged: Tensors) -> torch.Tensor:
        name = f"{layer.name}.{part}"
        return damaged[name] if name in damaged else self.constant(layer, part, self.sites[name].flat)

    def run(self, layer: Any, signals: Tensors, damaged: Tensors, edits: Edits, rows: np.ndarray) -> torch.Tensor:
        """A layer's output, from those of earlier layers, flat `damaged` stored values, and the edits of signals.

        `rows` are the samples' places in their batch.
        """
        codes = self.clipped(layer, self.computed(layer, signals, damaged, edits, rows))
        return self.clipped(layer, self._damaged(codes, layer.name, edits, rows))

    def clipped(self, layer: Any, codes: torch.Tensor) -> torch.Tensor:
        return codes.clamp(*self.graph.ranges[layer.name]) if layer.name in self.graph.ranges else codes

    def computed(self, layer: Any, signals: Tensors, damaged: Tensors, edits: Edits, rows: np.ndarray) -> torch.Tensor:
        """`run`, up to the edits of the layer's own output."""
        sources, formats = [signals[name] for name in layer.sources], self.graph.sources_of(layer)
        if isinstance(layer, WeightedLayer):
            return self._weighted(layer, sources[0], damaged, edits, rows)
        if isinstance(layer, Pool):
            return self._pooled(layer, sources[0], formats[0]).float()
        if isinstance(layer, Move):
            flat = [source.flatten(1) for source in sources]
            flat.append(torch.full_like(flat[0][:, :1], getattr(layer, "fill", 0)))
            return torch.cat(flat, 1)[:, self.constant(layer, "origins", lambda: layer.origins(*formats))]
        if isinstance(layer, StoredCodes):
            shape = layer.values.shape
            return self._stored(layer, "bias", damaged).float().view(shape).expand(len(rows), *shape)
        return self.constant(layer, "table", layer.table)[self.entries(layer, self.broadcast(layer, sources))].float()

    def _damaged(self, values: Any, name: str, edits: Edits, rows: np.ndarray) -> torch.Tensor:
        if name not in edits:
            return values
        # Double precision holds every accumulator, and rounds a scaled code as the kernels' tables do.
        new = damage_outputs(values.flatten(1).double(), self.sites[name], edits[name], rows)
        return new.to(values.dtype).view(values.shape)

    def _weighted(self, layer: Any, source: Any, damaged: Tensors, edits: Edits, rows: np.ndarray) -> torch.Tensor:
        weights, (signal,) = layer.weights, self.graph.sources_of(layer)
        largest = layer.fan_in * 2 ** (weights.storage.bits + signal.codes.storage.bits)
        # Where every partial sum fits float32, products are exact even as TF32. A convolution's transforms may round.
        narrow = largest < _EXACT_IN_FLOAT32 and not isinstance(layer, Convolution)
        sums = self.products(layer, source, damaged, torch.float32 if narrow else torch.float64).round_().long()
        if layer.bias is not None:
            sums += self._stored(layer, "bias", damaged)
        axes = (-1, 1) if layer.channels_first else (-1, -1)
        if layer.activation:
            sums = wrapped(sums) if isinstance(layer.activation, Rescale) else sums.clamp_(INT32.low, INT32.high)
            sums = self._damaged(sums.movedim(*axes), f"{layer.name}.accumulator", edits, rows)
            sums = self.activated(layer, sums.movedim(*axes[::-1]))
        return sums.movedim(*axes).contiguous()

    def products(self, layer: Any, source: torch.Tensor, damaged: Tensors, kind: Any, bias: Any = None) -> torch.Tensor:
        """The sums of products in a float type, plus a `bias` if it is given, with the channels last."""
        weights, (signal,) = layer.weights, self.graph.sources_of(layer)
        kernel = self._stored(layer, "weight", damaged).view(weights.values.shape).to(kind)
        if weights.bipolar:
            kernel = 2 * kernel - 1
        elif weights.zero.any():
            kernel = kernel - self.constant(layer, "zero", weights.shaped_zero)
        inputs = (signal.codes.centred(source) if signal.codes.zero or signal.codes.bipolar else source).to(kind)
        with torch.autocast(inputs.device.type, enabled=False):
            if not isinstance(layer, Convolution):
                return functional.linear(inputs, kernel if weights.layout == "OI" else kernel.T, bias)
            padded, kernel, sliding = _padded(inputs, layer.sliding, 0), weights.arranged(kernel, "OIHW"), layer.sliding
            sums = functional.conv2d(padded, kernel, bias, sliding.stride, 0, sliding.dilation, layer.groups)
            return sums.movedim(1, -1)

    def activated(self, layer: Any, sums: torch.Tensor) -> torch.Tensor:
        """The codes for whole numbers whose last axis is the channel."""
        activate = self._counted if isinstance(layer.activation, Thresholds) else self._rescaled
        return activate(layer, layer.activation, sums).float()

    def _counted(self, layer: Any, thresholds: Thresholds, sums: torch.Tensor) -> torch.Tensor:
        rows, low = thresholds.table, layer.output.low
        if thresholds.falling.any():
            sums = torch.where(self.constant(layer, "falling", thresholds.falling), -sums, sums)
        first, last = int(rows[0, 0]) - 1, int(rows[0, -1])
        if len(rows) == 1 and max(-first, last) < _LISTED_SUMS:
            codes = self.constant(
                layer, "codes", lambda: np.float32(low + rows[0].searchsorted(np.arange(first, last + 1), "right"))
            )
            return codes.index_select(0, sums.clamp(first, last).sub_(first).int().ravel()).view(sums.shape)
        table = self.constant(layer, "table", lambda: rows.astype(np.int64))
        by_channel = sums.long().reshape(-1, len(table)).T.contiguous()
        return torch.searchsorted(table, by_channel, right=True).T.reshape(sums.shape) + low

    def _rescaled(self, layer: Any, rescale: Rescale, sums: torch.Tensor) -> torch.Tensor:
        if rescale.rounding == "float":
            codes = (sums.float() * self.constant(layer, "multiplier", rescale.multiplier).float()).round()
            return (codes + layer.output.zero).clamp(*rescale.ends(layer.output))
        fixed = [self.constant(layer, place, part) for place, part in enumerate(rescale.fixed)]
        codes = sums = sums.long()
        for rounding in np.unique(rescale.roundings):
            chosen = self.constant(layer, rounding, rescale.roundings == rounding)
            codes = torch.where(chosen, rescaled(sums, fixed[0], fixed[1], rounding), codes)
        return wrapped(codes + layer.output.zero).clamp(*rescale.ends(layer.output))

    def _pooled(self, layer: Pool, source: torch.Tensor, signal: Any) -> torch.Tensor:
        cells = self.constant(layer, "cells", lambda: layer.cells(signal.shape))
        if isinstance(layer, MaxPool):
            codes = windows(layer, source, -np.inf).amax(4)
        elif isinstance(layer, SumPool):
            sums = windows(layer, source - signal.codes.low, 0).sum(4).long()
            codes = torch.zeros_like(sums)
            for count, values in layer.tables.items():
                table = self.constant(layer, count, values).expand(sums.shape[1], -1)
                channels = torch.arange(len(table), device=table.device).view(-1, 1, 1)
                codes = torch.where(cells == count, table[channels, sums.clamp(0, table.shape[1] - 1)], codes)
        else:
            assert isinstance(layer, FloatPool)
            halves = np.arange(-256, 512) / 2
            reals = self.constant(layer, "values", lambda: layer.summed(signal.codes, halves))[
                (2 * source).long() + 256
            ]
            # Dividing by a tensor is a true division, and by a number a multiplication by its inverse.
            scale = self.constant(layer, "scale", np.array([layer.output_scale], np.float32))
            total = sum(windows(layer, reals, 0).unbind(4)) / cells / scale
            first = (layer.output.zero + layer.lift) * layer.zero_first
            codes = ((total + first).round() + (layer.output.zero - first)).clamp(layer.output.low, layer.output.high)
        return codes if layer.sliding.channels_first else codes.movedim(1, -1)

    def broadcast(self, layer: Any, sources: list[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs of a table, with as many axes as its output."""
        axes = 1 + len(self.graph.signals[layer.name].shape)
        return [each.reshape(len(each), *[1] * (axes - each.ndim), *each.shape[1:]) for each in sources]

    def entries(self, layer: Any, sources: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The rows and the columns of a layer's table that its inputs pick."""
        formats = (signal.codes for signal in self.graph.sources_of(layer))
        places = [x.clamp(form.low, form.high).long() - form.low for x, form in zip(sources, formats, strict=True)]
        if isinstance(layer, PairLookup):
            return tuple(places)
        later = (-1 - layer.axis) % (sources[0].ndim - 1)
        return torch.arange(len(layer.table), device=self.device).view(-1, *[1] * later), places[0]


class TensorRunner:
    """One batch on a device, under one damage after another. Each run starts at its first damaged layer."""

    def __init__(self, layers: TensorGraph, codes: np.ndarray) -> None:
        self.layers, values = layers, sum(prod(signal.shape) for signal in layers.graph.signals.values())
        self._parts = np.array_split(np.arange(len(codes)), min(len(codes), -(-len(codes) * values // _VALUES)))
        self._keeps = len(codes) * values <= _KEPT_VALUES
        self._undamaged = [{layers.graph.input.name: layers.tensor(codes[rows]).float()} for rows in self._parts]

    def outputs(self, damages: Sequence[Edits], stored: Callable[[int], Mapping[str, np.ndarray]]) -> np.ndarray:
        with naming_out_of_memory():
            return np.stack([self._under(edits, stored(place)) for place, edits in enumerate(damages)])

    def _under(self, edits: Edits, values: Mapping[str, np.ndarray]) -> np.ndarray:
        layers, outputs = self.layers, []
        hit, damaged = {layers.sites[name].layer for name in edits}, {n: layers.tensor(v) for n, v in values.items()}
        for rows, undamaged in zip(self._parts, self._undamaged, strict=True):
            signals, changed = dict(undamaged), set[str]()
            for layer in layers.graph.layers:
                if layer.name in hit or not changed.isdisjoint(layer.sources):
                    changed.add(layer.name)
                if layer.name in changed or layer.name not in signals:
                    signals[layer.name] = layers.run(layer, signals, damaged, edits, rows)
                if self._keeps and layer.name not in changed:
                    undamaged[layer.name] = signals[layer.name]
            outputs.append(signals[layers.graph.output.source].flatten(1))
        return torch.cat(outputs).cpu().numpy()


def windows(layer: Pool, images: torch.Tensor, outside: float) -> torch.Tensor:
    """A pool's windows, shape (samples, C, H, W, cells)."""
    padded, stride = _padded(images, layer.sliding, outside), layer.sliding.stride
    return padded.unfold(2, layer.window[0], stride[0]).unfold(3, layer.window[1], stride[1]).flatten(4)


def _padded(images: torch.Tensor, sliding: Any, value: float) -> torch.Tensor:
    """Images as (samples, C, H, W), with their padding."""
    top, bottom, left, right = sliding.padding
    images = images if sliding.channels_first else images.movedim(-1, 1)
    return functional.pad(images, (left, right, top, bottom), value=value)
