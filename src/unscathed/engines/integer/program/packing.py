"""A layer's weights and biases in the form that the tiles read, whether damaged or not."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from unscathed.engines.integer.graph.activations import Rescale, wrapped
from unscathed.engines.integer.graph.codes import INT32
from unscathed.engines.integer.kernels.records import DENSE, DEPTHWISE, GROUPED
from unscathed.engines.integer.kernels.tiles import SMALL_WEIGHT
from unscathed.engines.integer.kernels.vectors import BLOCK
from unscathed.engines.integer.program.images import StepImage, aligned, rounded_up, zero_byte
from unscathed.faults.editing import storable
from unscathed.faults.sites import Group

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
        total = np.int32(0)
        for value in values[channel]:
            total = np.int32(total + value)
        totals[channel] = total
    return totals


class WeightPacker:
    """Where each weight of one layer goes.

    Tiles multiply by signed bytes. A weight less its zero point may not be one, so a constant `rest` is taken off each
    channel's weights, and further taps (*planes*) multiply by that.

    Taps are in order of their four input channels, so that a change in few channels concerns one run of them.
    """

    def __init__(self, image: StepImage, group: Group) -> None:
        self.layer = layer = image.layer
        (source,), weights, self.padded = image.sources, layer.weights, rounded_up(layer.channels, BLOCK)
        self.input_zero = zero_byte(source.form)  # type: ignore[arg-type]
        groups, depth = getattr(layer, "groups", 1), weights.length("I")
        self.kind = DENSE if groups == 1 else DEPTHWISE if groups == layer.channels and depth == 1 else GROUPED
        # The lowest and the highest code that a fault can give.
        ends = storable(np.array([-256, 256]), group).astype(np.int64)
        reach = np.abs(weights.centred(np.broadcast_to(ends, (layer.channels, 2))))
        fits = (ends[0] - weights.zero >= -128) & (ends[1] - weights.zero <= 127)
        self.lift = np.where(fits, weights.zero, 128 * (ends[1] > 127))
        self.rest = self.lift - weights.zero
        planes = [part for part in (self.rest.clip(max=127), (self.rest - 127).clip(0)) if part.any()]
        self.small = reach.max() <= SMALL_WEIGHT
        self.largest_sum = 255 * int(reach.max()) * (weights.values.size // layer.channels)

        # Each channel's weights stay in the file's order, so that they need no transposing where O comes first.
        self.order = "O" + "".join(axis for axis in dict.fromkeys(weights.layout + "HW") if axis != "O")
        index = dict(
            zip(self.order[1:], np.indices([weights.length(a) for a in self.order[1:]]).reshape(3, -1), strict=True)
        )
        down, across = layer.sliding.dilation if hasattr(layer, "sliding") else (1, 1)
        rows, columns = index["H"] * down * source.row, index["W"] * across * source.pixel
        channels = np.arange(layer.channels)
        self.first_inputs = channels // (layer.channels // groups) * depth
        self.reads = rows + columns + index["I"]
        self.shifts, starts, fours = self._windows(source, depth)
        within = (columns * source.packed + index["I"]) + np.arange(4)[:, None]
        if source.packed:
            corners, cells = np.unique(rows + within[0] // 4 * 4, return_inverse=True)
        else:
            corners, cells = np.unique(rows + columns, return_inverse=True)
        self.taps_of_four = len(corners) * (1 + len(planes))
        self.distances = (4 * np.arange(fours)[:, None] + np.tile(corners, 1 + len(planes))).ravel()
        self.columns = (within // 4 * self.taps_of_four * (not source.packed) + cells) * _TAP + within % 4
        self.rows = (
            channels // BLOCK * len(self.distances) + starts // 4 * self.taps_of_four
        ) * _TAP + channels % BLOCK * 4
        self.phases = starts % 4
        # Four weights that lie together in both forms move as one.
        self.in_fours = (
            depth % 4 == 0
            and not np.any(np.diff(self.columns[0].reshape(-1, 4)) != 1)
            and not (self.columns[0, ::4] % 4).any()
        )
        self.columns = (self.columns[:1, ::4] // 4 if self.in_fours else self.columns).astype(np.uint64)
        self.blank = aligned(self.padded * 4 * len(self.distances))
        for number, plane in enumerate(planes, 1):
            values = np.repeat(plane.astype(np.int8)[:, None], len(self.reads), axis=1)
            self._place(values, self.blank[number * len(corners) * _TAP :])

    def _windows(self, source: StepImage, depth: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Each block's first input channel, each channel's first within that, and how many fours a block reads."""
        firsts = self.first_inputs
        if self.kind == DEPTHWISE:
            return np.arange(0, self.padded, BLOCK), np.zeros_like(firsts), 1
        blocks, shifts = np.arange(len(firsts)) // BLOCK, firsts[::BLOCK] // 4 * 4
        span = rounded_up(int((firsts + depth - shifts[blocks]).max()), 4)
        shifts = shifts.clip(max=rounded_up(source.shape[2], 4) - span)
        return shifts, firsts - shifts[blocks], 1 if source.packed else span // 4

    def _place(self, values: np.ndarray, out: np.ndarray) -> None:
        kind, size = (np.int32, 4) if self.in_fours else (np.int8, 1)
        _scatter(values.view(kind), self.rows // size, self.columns, self.phases, out.view(kind))

    def by_channel(self, flat: Any) -> np.ndarray:
        """Something of each weight as (output channel, the rest)."""
        return self.layer.weights.arranged(flat, self.order).reshape(self.layer.channels, -1)

    def packed(self, flat: np.ndarray) -> PackedWeights:
        values = self.by_channel(flat)
        if self.layer.weights.bipolar:
            values = self.layer.weights.centred(values)
        elif self.lift.any():
            values = values - self.lift[:, None].astype(np.int16)
        values, taps = np.require(values, np.int8, ["C", "W"]), aligned(len(self.blank))
        if self.rest.any():
            taps[:] = self.blank
        self._place(values, taps)
        totals = _totals(values) + self.rest * values.shape[1] if self.input_zero else np.zeros(len(values), np.int64)
        return PackedWeights(taps, totals)

    def starts(self, weights: PackedWeights, bias: np.ndarray | None) -> np.ndarray:
        """Two rows of int32: what the sums start from, which makes up for the input's zero point, and the biases."""
        rows = np.zeros((2, self.padded), np.int32)
        rows[1, : self.layer.channels] = 0 if bias is None else bias
        rows[0, : self.layer.channels] = wrapped(rows[1, : self.layer.channels] - self.input_zero * weights.totals)
        return rows

    def may_overflow(self, bias: np.ndarray | None) -> bool:
        """Whether sums that must not wrap could do so with these biases."""
        if bias is None or isinstance(self.layer.activation, Rescale):
            return False
        return max(int(bias.max()), -int(bias.min())) + self.largest_sum > INT32.high
