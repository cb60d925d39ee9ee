"""An integer graph in plain NumPy, cell by cell where that is clearer: the oracle for the kernels and the tensors."""

import math

import numpy as np

from unscathed.engines.integer.graph.activations import Rescale
from unscathed.engines.integer.graph.layers import (
    Convolution,
    Lookup,
    MaxPool,
    PairLookup,
    Pool,
    StoredCodes,
    SumPool,
    WeightedLayer,
)
from unscathed.engines.integer.graph.moves import Concatenate, Crop, Pad, Reshape, Transpose
from unscathed.faults.damage import Damage
from unscathed.faults.signals import damage_outputs


def wrap(values):
    return np.asarray(values, np.int64).astype(np.int32).astype(np.int64)


def requantised(sums, multiplier, rounding):
    """TFLite's MultiplyByQuantizedMultiplier, as its reference writes it."""
    fraction, exponent = math.frexp(multiplier)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    mantissa, exponent = (mantissa // 2, exponent + 1) if mantissa == 2**31 else (mantissa, exponent)
    mantissa, exponent = (0, 0) if exponent < -31 else (mantissa, exponent)
    if rounding == "once":
        return wrap((sums * mantissa + 2 ** (30 - exponent)) // 2 ** (31 - exponent))
    product = wrap(sums * 2 ** max(exponent, 0)) * mantissa
    nudged = product + np.where(product >= 0, 2**30, 1 - 2**30)
    whole, rest = np.divmod(np.sign(nudged) * (np.abs(nudged) // 2**31), divisor := 2 ** max(-exponent, 0))
    return whole + (rest > (divisor - 1) // 2 + (whole < 0) * (rounding == "twice-away") * (divisor > 1))


def activated(layer, sums):
    """Codes for accumulators whose last axis is the channel."""
    rule, codes = layer.activation, np.empty(sums.shape)
    for channel in range(layer.channels):
        own = sums[..., channel]
        if not isinstance(rule, Rescale):
            row = channel % len(rule.table)
            reached = (-own if rule.falling[row] else own)[..., None] >= rule.table[row]
            codes[..., channel] = layer.output.low + reached.sum(axis=-1)
            continue
        multiplier = rule.multiplier[channel % len(rule.multiplier)]
        rounding = rule.rounding if isinstance(rule.rounding, str) else rule.rounding[channel]
        if rounding == "float":
            new = np.rint(own.astype(np.float32) * np.float32(multiplier)) + layer.output.zero
        else:
            new = wrap(requantised(own, multiplier, rounding) + layer.output.zero)
        codes[..., channel] = new.clip(*rule.clamp or (layer.output.low, layer.output.high))
    return codes


def convolved(layer, images, weights):
    """Of centred images (samples, H, W, C) and centred weights (O, H, W, I)."""
    (top, bottom, left, right), (down, across), dilation = (
        getattr(layer.sliding, name) for name in ("padding", "stride", "dilation")
    )
    images = np.pad(images, ((0, 0), (top, bottom), (left, right), (0, 0)))
    reach = [(length - 1) * step + 1 for length, step in zip(weights.shape[1:3], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(images, reach, (1, 2))
    windows = windows[:, ::down, ::across, :, :: dilation[0], :: dilation[1]]
    groups = zip(np.split(windows, layer.groups, 3), np.split(weights, layer.groups), strict=True)
    return np.concatenate([np.einsum("nyxihw,ohwi->nyxo", *pair) for pair in groups], axis=3)


def pooled(layer, images, codes):
    (top, bottom, left, right), (down, across), (high, wide) = layer.sliding.padding, layer.sliding.stride, layer.window
    rows = []
    for y in range(-top, images.shape[1] + bottom - high + 1, down):
        rows.append([])
        for x in range(-left, images.shape[2] + right - wide + 1, across):
            cells = images[:, max(y, 0) : y + high, max(x, 0) : x + wide].reshape(len(images), -1, images.shape[3])
            rows[-1].append(of_window(layer, cells, codes))
    return np.array(rows).transpose(2, 0, 1, 3)


def of_window(layer, cells, codes):
    count = cells.shape[1]
    if isinstance(layer, MaxPool):
        return cells.max(axis=1)
    if isinstance(layer, SumPool):
        table, sums = layer.tables[count], (cells - codes.low).sum(axis=1).astype(int)
        return table[np.arange(cells.shape[2]) % len(table), sums.clip(0, table.shape[1] - 1)]
    values = codes.centred(cells).astype(np.float32) * np.float32(layer.scale)
    if layer.values is not None:
        values = layer.values[cells.clip(codes.low, codes.high).astype(int) - codes.low]
    total = np.cumsum(values, axis=1)[:, -1]
    mean, zero = total / np.float32(count) / np.float32(layer.output_scale), np.float32(layer.output.zero)
    return (np.rint(mean + (zero + layer.lift)) - layer.lift if layer.zero_first else np.rint(mean) + zero).clip(
        layer.output.low, layer.output.high
    )


def moved(layer, sources):
    match layer:
        case Reshape():
            return sources[0].reshape(-1, *layer.shape)
        case Transpose():
            return sources[0].transpose(0, *(axis + 1 for axis in layer.order))
        case Pad():
            return np.pad(sources[0], ((0, 0), *layer.widths), constant_values=layer.fill)
        case Crop():
            return sources[0][(slice(None), *(slice(*each) for each in layer.ranges))]
        case Concatenate():
            return np.concatenate(sources, layer.axis + (layer.axis >= 0))


def twin_signals(network, inputs, damage=None):
    """Each layer's output under the damage, by name."""
    graph, sites, damage = network.graph, network.sites, damage or Damage()
    edits, signals = damage.by_group(), {graph.input.name: graph.input.encoded(inputs).astype(np.float64)}

    def hit(name, values):
        if name not in edits:
            return values
        flat = values.reshape(len(values), -1).astype(np.float64)
        return damage_outputs(flat, sites[name], edits[name]).reshape(values.shape)

    for layer in graph.layers:
        sources, formats = [signals[name] for name in layer.sources], [each.codes for each in graph.sources_of(layer)]
        entries = [(x.clip(c.low, c.high) - c.low).astype(int) for x, c in zip(sources, formats, strict=True)]
        first = isinstance(layer, Convolution | Pool) and layer.sliding.channels_first
        inward, outward = ((0, 2, 3, 1), (0, 3, 1, 2)) if first else (range(sources[0].ndim) if sources else (),) * 2
        if isinstance(layer, WeightedLayer):
            stored, letters = damage.values(sites[f"{layer.name}.weight"]).astype(float), layer.weights.layout
            stored = np.einsum(f"{letters}->{'OHWI' if len(letters) > 2 else 'OI'}", stored)
            weights = (2 * stored - 1 if layer.weights.bipolar else (stored.T - layer.weights.zero).T).astype(np.int64)
            centred = formats[0].centred(sources[0]).astype(np.int64).transpose(inward)
            sums = convolved(layer, centred, weights) if isinstance(layer, Convolution) else centred @ weights.T
            sums = sums + (0 if layer.bias is None else damage.values(sites[f"{layer.name}.bias"]))
            held = wrap(sums) if isinstance(layer.activation, Rescale) else sums.clip(-(2**31), 2**31 - 1)
            flipped = hit(f"{layer.name}.accumulator", held.transpose(outward)).astype(np.int64).transpose(inward)
            values = activated(layer, flipped) if layer.activation else np.where(flipped == held, sums, flipped)
            values = values.transpose(outward)
        elif isinstance(layer, Pool):
            values = pooled(layer, sources[0].transpose(inward), formats[0]).transpose(outward)
        elif isinstance(layer, Lookup):
            last = np.moveaxis(entries[0], axis := layer.axis + (layer.axis >= 0), -1)
            values = np.moveaxis(layer.table[np.arange(last.shape[-1]) % len(layer.table), last], -1, axis)
        elif isinstance(layer, PairLookup):
            values = np.array([layer.table[pair] for pair in zip(*entries, strict=True)])
        elif isinstance(layer, StoredCodes):
            values = np.array([damage.values(sites[f"{layer.name}.bias"])] * len(inputs))
        else:
            values = moved(layer, sources)
        ends = graph.ranges.get(layer.name, (-np.inf, np.inf))
        signals[layer.name] = hit(layer.name, values.astype(np.float64).clip(*ends)).clip(*ends)
    return signals


def twin(network, inputs, damage=None):
    last = network.graph.output.source
    values = twin_signals(network, inputs, damage)[last].reshape(len(inputs), -1)
    signal = network.graph.signals[last]
    return network.graph.output.decoded(values if signal.codes else np.rint(values), signal)
