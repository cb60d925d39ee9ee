"""Small random integer graphs that hold every kind of layer, and whose signals take many codes."""

from dataclasses import replace
from math import prod

import numpy as np

from unscathed.engines.integer.graph.activations import ROUNDINGS, Rescale, Thresholds
from unscathed.engines.integer.graph.codes import BIPOLAR, Codes, Weights
from unscathed.engines.integer.graph.ends import GraphInput, GraphOutput
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import (
    Convolution,
    FloatPool,
    FullyConnected,
    Lookup,
    MaxPool,
    PairLookup,
    Signal,
    Sliding,
    StoredCodes,
    SumPool,
)
from unscathed.engines.integer.graph.moves import Concatenate, Crop, Pad, Reshape, Transpose
from unscathed.engines.integer.network import IntegerNetwork
from unscathed.faults.storage import Integer


class RandomGraph:
    """Grows a graph layer by layer. `last` names its output so far."""

    def __init__(self, rng, side, widths):
        self.rng, self.widths, self.first = rng, widths, bool(rng.integers(2))
        shape = (*rng.integers(1, side + 1, 2).tolist(), self.pick(1, 3, *widths))
        self.input = GraphInput("x", (shape[2], *shape[:2]) if self.first else shape, self.codes())
        self.layers, self.signals, self.last = [], {"x": Signal(self.input.shape, self.input.codes)}, "x"

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def codes(self, bipolar=True):
        low, high = self.pick(*[(-128, 127), (0, 255)] * 3, (-1, 1), (0, 5), (-16, 15), (0, 1))
        zero = self.pick(low, 0, int(self.rng.integers(low, high + 1)))
        return BIPOLAR if high == 1 and low == 0 and bipolar else Codes(low, high, zero)

    def add(self, kind, *fields, sources=None, **options):
        layer = kind(f"n{len(self.layers)}", (self.last,) if sources is None else sources, *fields, **options)
        self.signals[layer.name] = layer.signal(*(self.signals[name] for name in layer.sources))
        self.layers.append(layer)
        self.last = layer.name

    @property
    def signal(self):
        return self.signals[self.last]

    @property
    def image(self):
        return Sliding(channels_first=self.first).image(self.signal.shape)

    def weighted(self, layout, lengths, bare=False):
        """Weights, a bias, an activation and its format, scaled so that the outputs vary."""
        rng, channels, source = self.rng, lengths["O"], self.signal.codes
        low, high = self.pick(*[(-128, 127)] * 4, (0, 255), (-1, 1), (-8, 7), (0, 1))
        zero = self.pick(0, 0, low, rng.integers(low, high + 1, channels)) if high > 1 else 0
        values = rng.integers(low, high + 1, [lengths[axis] for axis in layout])
        weights = Weights(values, layout, Integer(low, high), zero, bipolar=(low, high) == (0, 1))
        centred = weights.centred(weights.arranged(weights.values, "OHWI")).reshape(channels, -1).astype(float)
        spread = np.sqrt((centred**2).sum(axis=1) + 1) * source.count / 3
        middle = centred.sum(axis=1) * source.centred((source.low + source.high) / 2)
        bias = self.pick(*[(rng.normal(size=channels) * spread / 3 - middle).astype(np.int64)] * 5, None)
        if bare:
            return weights, bias
        output = self.codes()
        if output.bipolar or rng.random() < 0.2:
            rows = self.pick(1, channels)
            table = np.sort(rng.normal(size=(rows, output.count - 1)) * spread[:rows, None]).astype(np.int64)
            return weights, bias, Thresholds(table, rng.random(rows) < 0.3), output
        multiplier = output.count / 3 / self.pick(spread, spread, spread.mean()) * self.pick(1, 1, 1, 1, 1, 0.25, 9)
        rounding = self.pick(*ROUNDINGS, "twice-away", tuple(self.pick(*ROUNDINGS[:3]) for _ in range(channels)))
        clamp = self.pick(None, (output.zero, output.high), (output.low, max(output.zero, output.high - 9)))
        return weights, bias, Rescale(self.pick(multiplier, 2 ** np.rint(np.log2(multiplier))), rounding, clamp), output

    def sliding(self, window, dilation=(1, 1), same=False):
        padding = []
        for side, length, step in zip(self.image, window, dilation, strict=False):
            reach = (length - 1) * step
            before = int(self.rng.integers(reach + 1))
            after = reach - before if same else int(self.rng.integers(max(0, reach + 1 - side - before), reach + 1))
            padding += [before, after]
        stride = (1, 1) if same else (self.pick(1, 1, 2), self.pick(1, 1, 2))
        return Sliding(stride, tuple(padding), dilation, self.first)

    def convolution(self, same=False, bare=False):
        depth = self.image[2]
        groups = self.pick(1, 1, depth, self.pick(*(each for each in range(1, depth + 1) if depth % each == 0)))
        channels = (
            depth if same else self.pick(*self.widths) if groups == 1 else groups * self.pick(1, 1, 1 + (depth < 20))
        )
        window = self.pick(1, 2, 3), self.pick(1, 3)
        lengths = {"O": channels, "I": depth // groups, "H": window[0], "W": window[1]}
        sliding = self.sliding(window, (self.pick(1, 1, 2), self.pick(1, 1, 2)), same)
        parts = self.weighted(self.pick("OHWI", "IHWO", "OIHW"), lengths, bare)
        self.add(Convolution, *parts, sliding=sliding, groups=groups)

    def fully_connected(self, bare=False):
        lengths = {"O": self.pick(*self.widths), "I": self.signal.shape[-1]}
        self.add(FullyConnected, *self.weighted(self.pick("OI", "IO"), lengths, bare))

    def ramp(self, output, *shape):
        """Rows of codes that rise from the lowest to the highest, with some noise."""
        codes = np.linspace(output.low, output.high, shape[-1]) + self.rng.normal(size=shape)
        return np.rint(codes).clip(output.low, output.high).astype(int)

    def pool(self):
        window = self.pick(self.image[:2], (2, 2), (3, 1))
        sliding = Sliding(channels_first=self.first) if window == self.image[:2] else self.sliding(window)
        kind, output, source = self.pick(MaxPool, SumPool, FloatPool), self.codes(False), self.signal
        if kind is SumPool:
            cells, rows = np.unique(MaxPool("", (), window, sliding).cells(source.shape)), self.pick(1, self.image[2])
            tables = {n: self.ramp(output, rows, n * (source.codes.count - 1) + 1) for n in cells}
            self.add(kind, window, sliding, tables, output)
        else:
            values = self.pick(None, np.sin(np.arange(source.codes.count, dtype=np.float32)) / 9)
            scales = 0.3 / source.codes.count, 0.3 / output.count, output, self.pick(True, False), self.pick(0, 128)
            self.add(kind, window, sliding, *(*scales, values) if kind is FloatPool else ())

    def lookup(self, output=None):
        axis, output = int(self.rng.integers(-3, 3)), output or self.codes()
        self.add(
            Lookup, self.ramp(output, self.pick(1, self.signal.shape[axis]), self.signal.codes.count), output, axis
        )

    def pair(self):
        before, other = self.last, self.pick("residual", "residual", "stored", "itself")
        if other == "residual":
            self.convolution(same=True)
        elif other == "stored":
            codes, shape = self.codes(), [self.pick(1, length) for length in self.signal.shape][self.pick(0, 1, 2) :]
            self.add(StoredCodes, self.rng.integers(codes.low, codes.high + 1, shape), codes, sources=())
        sources, output = self.pick((before, self.last), (self.last, before)), self.codes()
        first, second = (np.linspace(-1, 1, self.signals[name].codes.count) for name in sources)
        real = self.pick(np.add, np.add, np.multiply).outer(first * self.rng.uniform(-1, 1), second * self.rng.random())
        table = np.rint((real + 1) / 2 * output.count + output.low).clip(output.low, output.high)
        self.add(PairLookup, table.astype(int), output, sources=sources)

    def move(self):
        shape, codes = self.signal
        kind, before = self.pick(Reshape, Transpose, Pad, Crop, Concatenate), self.last
        if kind is Concatenate:
            self.lookup(codes)
            self.add(kind, int(self.rng.integers(-3, 3)), sources=(before, self.last))
        elif kind is Pad:
            self.add(kind, tuple(map(tuple, self.rng.integers(0, 2, (3, 2)))), self.pick(codes.zero, codes.high))
        elif kind is Crop:
            self.add(kind, tuple((int(self.rng.integers(-(-n // 2))), n, self.pick(1, 1, 2)) for n in shape))
        else:
            self.add(kind, tuple(self.rng.permutation(shape if kind is Reshape else 3).tolist()))


def random_graph(rng, samples, depth=4, side=6, widths=(2, 5, 16, 20, 36)):
    """A network, and input codes for it."""
    graph = RandomGraph(rng, side, widths)
    graph.pick(graph.convolution, graph.convolution, graph.move)()
    for _ in range(depth - 1):
        graph.pick(*[graph.convolution] * 3, graph.fully_connected, graph.pool, graph.lookup, graph.pair, graph.move)()
    ending = graph.pick("dense", "dense", "dense", "convolution", "none")
    if ending == "dense":
        graph.add(Reshape, (prod(graph.signal.shape),))
        for _ in range(graph.pick(0, 1)):
            graph.fully_connected()
        graph.fully_connected(bare=graph.pick(True, False, False))
    elif ending == "convolution":
        graph.convolution(bare=True)
    steps = graph.pick((), (("subtract", 3), ("multiply", rng.uniform(0.5, 1, graph.signal.shape[-1]))))
    made = IntegerGraph(graph.input, graph.layers, GraphOutput(graph.last, steps))
    if rng.random() < 0.3:
        formats = {name: graph.signals[name].codes for name in made.clippable}
        ranges = {name: (min(c.zero, c.low + 3), max(c.zero, c.high - 5)) for name, c in formats.items() if c.count > 9}
        made = replace(made, ranges=ranges)
    codes = graph.input.codes
    return IntegerNetwork(made), rng.integers(codes.low, codes.high + 1, (samples, *graph.input.shape))
