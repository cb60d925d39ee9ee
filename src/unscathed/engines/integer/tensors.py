"""A graph's layers on torch tensors, which is how it runs on a GPU.

Codes travel as float32, shape (samples, *the layer's shape), and accumulators as int64.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from unscathed.engines.integer.graph.activations import Rescale, Thresholds, rescaled, wrapped
from unscathed.engines.integer.graph.codes import INT32, Codes
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import (
    Convolution,
    FloatPool,
    Lookup,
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

_EXACT_IN_FLOAT32 = 2**24


class TensorGraph:
    """Runs layers on one device, and keeps their tables and undamaged weights there."""

    def __init__(self, graph: IntegerGraph, sites: Sites, device: str) -> None:
        self.graph, self.sites, self.device = graph, sites, device
        self._kept: dict[tuple[str, Any], torch.Tensor] = {}

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(self.device)

    def _constant(self, layer: Any, what: Any, values: Any) -> torch.Tensor:
        if (layer.name, what) not in self._kept:
            self._kept[layer.name, what] = self.tensor(values() if callable(values) else values)
        return self._kept[layer.name, what]

    def _stored(self, layer: Any, part: str, damaged: Mapping[str, torch.Tensor]) -> torch.Tensor:
        name = f"{layer.name}.{part}"
        return damaged[name] if name in damaged else self._constant(layer, part, self.sites[name].flat)

    def run(
        self,
        layer: Any,
        signals: Mapping[str, torch.Tensor],
        damaged: Mapping[str, torch.Tensor],
        edits: Mapping[str, Sequence[Edit]],
        rows: np.ndarray,
    ) -> torch.Tensor:
        """A layer's output, from those of earlier layers, flat `damaged` stored values, and the edits of signals.

        `rows` are the samples' places in their batch. Bare accumulators are left undamaged.
        """
        sources, formats = [signals[name] for name in layer.sources], self.graph.sources_of(layer)
        if isinstance(layer, WeightedLayer):
            sums = self.sums(layer, sources[0], damaged)
            if not layer.activation:
                return sums
            sums = wrapped(sums) if isinstance(layer.activation, Rescale) else sums.clamp(INT32.low, INT32.high)
            codes = self.activated(layer, self._damaged(sums, f"{layer.name}.accumulator", edits, rows))
        elif isinstance(layer, Pool):
            codes = self._pooled(layer, sources[0], formats[0])
        elif isinstance(layer, Move):
            flat = [source.flatten(1) for source in sources]
            flat.append(torch.full_like(flat[0][:, :1], getattr(layer, "fill", 0)))
            return torch.cat(flat, 1)[:, self._constant(layer, "origins", lambda: layer.origins(*formats))]
        elif isinstance(layer, StoredCodes):
            return (
                self._stored(layer, "bias", damaged)
                .float()
                .view(layer.values.shape)
                .expand(len(rows), *layer.values.shape)
            )
        else:
            codes = self._looked_up(layer, [_entries(*each) for each in zip(sources, formats, strict=True)])
        codes = self._damaged(codes.float(), layer.name, edits, rows)
        return codes.clamp(*self.graph.ranges[layer.name]) if layer.name in self.graph.ranges else codes

    def _damaged(self, values: Any, name: str, edits: Mapping[str, Sequence[Edit]], rows: np.ndarray) -> torch.Tensor:
        if name not in edits:
            return values
        # Double precision holds every accumulator, and rounds a scaled code as the kernels' tables do.
        new = damage_outputs(values.flatten(1).double(), self.sites[name], edits[name], rows)
        return new.to(values.dtype).view(values.shape)

    def sums(self, layer: Any, source: torch.Tensor, damaged: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The exact accumulators, before any wrapping. Every partial sum fits the float type, even as TF32."""
        weights, (signal,) = layer.weights, self.graph.sources_of(layer)
        largest = weights.values.size // layer.channels * 2 ** (weights.storage.bits + signal.codes.storage.bits)
        # A convolution may go through transforms that round.
        narrow = largest < _EXACT_IN_FLOAT32 and not isinstance(layer, Convolution)
        kind = torch.float32 if narrow else torch.float64
        kernel = weights.arranged(self._stored(layer, "weight", damaged), "OIHW").to(kind)
        if weights.bipolar:
            kernel = 2 * kernel - 1
        elif weights.zero.any():
            kernel = kernel - self._constant(layer, "zero", weights.zero).view(-1, 1, 1, 1)
        inputs = signal.codes.centred(source.to(kind))
        with torch.autocast(inputs.device.type, enabled=False):
            if isinstance(layer, Convolution):
                sliding = layer.sliding
                padded = _padded(inputs, sliding, 0)
                sums = functional.conv2d(padded, kernel, None, sliding.stride, 0, sliding.dilation, layer.groups)
                sums = sums.round().movedim(1, -1).long()
            else:
                sums = (inputs @ kernel.flatten(1).T).long()
        if layer.bias is not None:
            sums += self._stored(layer, "bias", damaged)
        return sums.movedim(-1, 1) if layer.channels_first else sums

    def activated(self, layer: Any, sums: torch.Tensor) -> torch.Tensor:
        sums = sums.movedim(1, -1) if layer.channels_first else sums
        activate = self._counted if isinstance(layer.activation, Thresholds) else self._rescaled
        codes = activate(layer, layer.activation, sums)
        return codes.movedim(-1, 1) if layer.channels_first else codes

    def _counted(self, layer: Any, thresholds: Thresholds, sums: torch.Tensor) -> torch.Tensor:
        table = self._constant(layer, "table", lambda: thresholds.table.astype(np.int64))
        if thresholds.falling.any():
            sums = torch.where(self._constant(layer, "falling", thresholds.falling), -sums, sums)
        if len(table) == 1:
            return torch.bucketize(sums.contiguous(), table[0], right=True) + layer.output.low
        by_channel = sums.reshape(-1, len(table)).T.contiguous()
        return torch.searchsorted(table, by_channel, right=True).T.reshape(sums.shape) + layer.output.low

    def _rescaled(self, layer: Any, rescale: Rescale, sums: torch.Tensor) -> torch.Tensor:
        if rescale.rounding == "float":
            codes = (sums.float() * self._constant(layer, "multiplier", rescale.multiplier).float()).round()
            return (codes + layer.output.zero).clamp(*rescale.ends(layer.output))
        fixed, codes = [self._constant(layer, place, part) for place, part in enumerate(rescale.fixed)], sums
        for rounding in np.unique(rescale.roundings):
            chosen = self._constant(layer, rounding, rescale.roundings == rounding)
            codes = torch.where(chosen, rescaled(sums, fixed[0], fixed[1], rounding), codes)
        return wrapped(codes + layer.output.zero).clamp(*rescale.ends(layer.output))

    def _pooled(self, layer: Pool, source: torch.Tensor, signal: Any) -> torch.Tensor:
        def windows(values: torch.Tensor, outside: float) -> torch.Tensor:
            padded, stride = _padded(values, layer.sliding, outside), layer.sliding.stride
            return padded.unfold(2, layer.window[0], stride[0]).unfold(3, layer.window[1], stride[1]).flatten(4)

        cells = self._constant(layer, "cells", lambda: layer.cells(signal.shape))
        if isinstance(layer, MaxPool):
            codes = windows(source, -np.inf).amax(4)
        elif isinstance(layer, SumPool):
            sums = windows(source - signal.codes.low, 0).sum(4).long()
            codes = torch.zeros_like(sums)
            for count, values in layer.tables.items():
                table = self._constant(layer, count, values).expand(sums.shape[1], -1)
                channels = torch.arange(len(table), device=table.device).view(-1, 1, 1)
                codes = torch.where(cells == count, table[channels, sums.clamp(0, table.shape[1] - 1)], codes)
        else:
            assert isinstance(layer, FloatPool)
            # Dividing by a tensor is a true division, and by a number a multiplication by its inverse.
            scale, output_scale = self._constant(
                layer, "scales", np.array([layer.scale, layer.output_scale], np.float32)
            )
            total = sum(windows(signal.codes.centred(source) * scale, 0).unbind(4)) / cells / output_scale
            first = (layer.output.zero + layer.lift) * layer.zero_first
            codes = ((total + first).round() + (layer.output.zero - first)).clamp(layer.output.low, layer.output.high)
        return codes if layer.sliding.channels_first else codes.movedim(1, -1)

    def _looked_up(self, layer: Lookup | PairLookup, entries: list[torch.Tensor]) -> torch.Tensor:
        table, axes = self._constant(layer, "table", layer.table), len(self.graph.signals[layer.name].shape)
        if isinstance(layer, PairLookup):
            first, second = (
                each.reshape(len(each), *[1] * (axes + 1 - each.ndim), *each.shape[1:]) for each in entries
            )
            return table[first, second]
        rows = torch.arange(len(table), device=table.device).view(-1, *[1] * (axes - 1 - layer.axis % axes))
        return table[rows, entries[0]]


def _entries(codes: torch.Tensor, signal: Any) -> torch.Tensor:
    """Places in a table."""
    form: Codes = signal.codes
    return codes.clamp(form.low, form.high).long() - form.low


def _padded(images: torch.Tensor, sliding: Any, value: float) -> torch.Tensor:
    """Images as (samples, C, H, W), with their padding."""
    top, bottom, left, right = sliding.padding
    images = images if sliding.channels_first else images.movedim(-1, 1)
    return functional.pad(images, (left, right, top, bottom), value=value)
