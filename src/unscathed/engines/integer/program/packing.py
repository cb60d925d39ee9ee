"""A layer's weights and biases in the form that the tiles read, whether damaged or not."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from unscathed.engines.integer.graph.activations import Rescale
from unscathed.engines.integer.graph.codes import INT32
from unscathed.engines.integer.kernels.records import DENSE, DEPTHWISE, GROUPED
from unscathed.engines.integer.kernels.tiles import SMALL_WEIGHT
from unscathed.engines.integer.kernels.vectors import BLOCK
from unscathed.engines.integer.program.images import StepImage, aligned, rounded_up, zero_byte

_TAP = 4 * BLOCK


class PackedWeights(NamedTuple):
    """The bytes of all blocks and taps, and the sum of what each channel's weights count for."""

    taps: np.ndarray
    totals: np.ndarray


@njit(cache=True, nogil=True)
def _scatter(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, phases: np.ndarray, out: np.ndarray) -> None:
    for channel in range(len(values)):
        own, places, target = values[channel], columns[phases[channel]], out[rows[channel] :]
        for place in range(len(own)):
            target[places[place]] = own[place]


@njit(cache=True, nogil=True)
def _totals(values: np.ndarray) -> np.ndarray:
    totals = np.empty(len(values), np.int64)
    for channel in range(len(values)):
        own, total = values[channel], np.int32(0)
        for place in range(len(own)):
            total = np.int32(total + own[place])
        totals[channel] = total
    return totals


class WeightPacker:
    """Where each weight of one layer goes.

    Tiles multiply by signed bytes, and a weight less its zero point may not be one. So a channel's weights are packed
    less a `lift` that makes them fit, and further taps (*planes*) multiply by the `rest`, which is the lift less the
    zero point. Taps are in order of their four input channels, so that a change in few channels concerns one run.

    Attributes
    ----------
    reads, first_inputs
        The input of a channel's k-th weight lies `reads[k] + first_inputs[channel]` bytes past the window's corner.
    distances, taps_of_four, shifts, small
        As in a step's record.
    """

    def __init__(self, image: StepImage) -> None:
        self.layer = layer = image.layer
        (source,), weights, self.padded = image.sources, layer.weights, rounded_up(layer.channels, BLOCK)
        assert source.form
        self.input_zero, groups, depth = zero_byte(source.form), getattr(layer, "groups", 1), weights.length("I")
        self.kind = DENSE if groups == 1 else DEPTHWISE if groups == layer.channels and depth == 1 else GROUPED
        self.first_inputs = np.arange(layer.channels) // (layer.channels // groups) * depth
        # A fault can give any code that the bits spell.
        low = -(2 ** (weights.storage.bits - 1)) if weights.storage.low < 0 else 0
        high = low + 2**weights.storage.bits - 1
        fits = (low - weights.zero >= -128) & (high - weights.zero <= 127)
        self.lift = np.where(fits, weights.zero, 128 * (high > 127))
        self.rest = self.lift - weights.zero
        largest = int(max(weights.zero.max() - low, high - weights.zero.min()))
        self.small, self.largest_sum = largest <= SMALL_WEIGHT, 255 * largest * layer.fan_in
        self._planes = [part for part in (self.rest.clip(max=127), (self.rest - 127).clip(0)) if part.any()]
        # Each channel's weights stay in the file's order, so that they need no transposing where O comes first.
        self._order = "O" + "".join(axis for axis in dict.fromkeys(weights.layout + "HW") if axis != "O")
        self._lay_out(source, depth)

    def _lay_out(self, source: StepImage, depth: int) -> None:
        """Weight k of a channel goes to byte `_rows[channel] + _columns[_phases[channel], k]`."""
        layer, axes = self.layer, self._order[1:]
        index = dict(zip(axes, np.indices([layer.weights.length(axis) for axis in axes]).reshape(3, -1), strict=True))
        down, across = layer.sliding.dilation if hasattr(layer, "sliding") else (1, 1)
        rows, columns = index["H"] * down * source.row, index["W"] * across * source.pixel
        self.reads = rows + columns + index["I"]
        self.shifts, starts, fours = self._windows(source, depth)
        # In a packed image a tap runs on into the next pixel.
        within = columns * source.packed + index["I"] + np.arange(4)[:, None]
        corners, cells = np.unique(rows + (within[0] // 4 * 4 if source.packed else columns), return_inverse=True)
        self.taps_of_four = len(corners) * (1 + len(self._planes))
        self.distances = (4 * np.arange(fours)[:, None] + np.tile(corners, 1 + len(self._planes))).ravel()
        places = (within // 4 * self.taps_of_four * (not source.packed) + cells) * _TAP + within % 4
        block, lane = np.divmod(np.arange(layer.channels), BLOCK)
        self._rows = (block * len(self.distances) + starts // 4 * self.taps_of_four) * _TAP + 4 * lane
        self._phases, self._plane_bytes = starts % 4, len(corners) * _TAP
        # Four weights that lie together in both forms move as one.
        self._in_fours = depth % 4 == 0 and np.array_equal(
            places[0], (places[0, ::4, None] & -4 | np.arange(4)).ravel()
        )
        self._columns = (places[:1, ::4] // 4 if self._in_fours else places).astype(np.uint64)

    def _windows(self, source: StepImage, depth: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Each block's first input channel, each channel's first within that, and how many fours a block reads."""
        firsts = self.first_inputs
        if self.kind == DEPTHWISE:
            return np.arange(0, self.padded, BLOCK), np.zeros_like(firsts), 1
        blocks, shifts = np.arange(len(firsts)) // BLOCK, firsts[::BLOCK] // 4 * 4
        span = rounded_up(int((firsts + depth - shifts[blocks]).max()), 4)
        shifts = np.minimum(shifts, rounded_up(source.shape[2], 4) - span)
        return shifts, firsts - shifts[blocks], 1 if source.packed else span // 4

    def _place(self, values: np.ndarray, channels: Any, out: np.ndarray) -> None:
        kind, size = (np.int32, 4) if self._in_fours else (np.int8, 1)
        _scatter(values.view(kind), self._rows[channels] // size, self._columns, self._phases[channels], out.view(kind))

    def packed(self, flat: np.ndarray, like: PackedWeights | None = None, channels: Any = slice(None)) -> PackedWeights:
        """Some flat weights. If they are `like` packed ones but for some `channels`, only those are packed anew."""
        weights, taps = self.layer.weights, aligned(4 * self.padded * len(self.distances), like.taps if like else 0)
        values = weights.arranged(flat, self._order).reshape(self.layer.channels, -1)[channels]
        if weights.bipolar:
            values = weights.centred(values)
        elif self.lift.any():
            values = values - self.lift[channels, None].astype(np.int16)
        self._place(values := np.require(values, np.int8, ["C", "W"]), channels, taps)
        for number, plane in enumerate(() if like else self._planes, 1):
            constant = np.repeat(plane.astype(np.int8)[:, None], values.shape[1], axis=1)
            self._place(constant, channels, taps[number * self._plane_bytes :])
        totals = like.totals.copy() if like else np.zeros(len(values), np.int64)
        if self.input_zero:
            totals[channels] = _totals(values) + self.rest[channels] * values.shape[1]
        return PackedWeights(taps, totals)

    def starts(self, weights: PackedWeights, bias: np.ndarray | None) -> np.ndarray:
        """The int32 that the sums start from: the biases, less what the input's zero point adds."""
        starts = np.zeros(self.padded, np.int32)
        starts[: self.layer.channels] = (0 if bias is None else bias) - self.input_zero * weights.totals
        return starts

    def may_overflow(self, bias: np.ndarray | None) -> bool:
        """Whether sums that must not wrap could do so with these biases."""
        if bias is None or isinstance(self.layer.activation, Rescale):
            return False
        return max(int(bias.max()), -int(bias.min())) + self.largest_sum > INT32.high
