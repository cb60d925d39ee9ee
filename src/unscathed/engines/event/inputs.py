"""Input spikes packed into lanes."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numba import njit

from unscathed.data.spike_trains import SpikeTrains
from unscathed.engines.event.lanes import LANES
from unscathed.engines.event.processor import InputRules, Processor
from unscathed.support import limits
from unscathed.support.errors import InputError

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(slots=True, eq=False)
class Packed:
    """Inputs for one processor.

    Attributes
    ----------
    masks
        The samples that get an event, shape (blocks, steps, inputs, 2).
    amounts
        What the events add: one number for all, or flat with a lane for each bit of `masks`.
    largest, whole
        The largest magnitude among the amounts, and whether all are whole numbers.
    ready
        What the network that last ran these inputs worked out about them.
    fired
        The network that was last scanned on these inputs, and which of its neurons fire.
    """

    processor: Processor
    samples: int
    steps: int
    masks: np.ndarray
    amounts: np.ndarray
    largest: float
    whole: bool
    ready: tuple = (None, None)
    fired: tuple = (None, None)
    _typed: dict[type, np.ndarray] = field(default_factory=dict)

    def amounts_as(self, lane: type) -> np.ndarray:
        if lane not in self._typed:
            self._typed[lane] = self.amounts.astype(lane)
        return self._typed[lane]


@njit(cache=True, nogil=True)
def _pack_bits(bits: np.ndarray) -> tuple[np.ndarray, np.uint64, np.uint64]:
    """Masks of the entries of `bits[sample, step, input]` other than 0, and their least and greatest."""
    samples, steps, inputs = bits.shape
    rows = bits.reshape(samples, steps * inputs)
    masks = np.zeros((-(-samples // LANES), steps * inputs, 2), np.uint64)
    words, one = np.empty(steps * inputs, np.uint64), np.uint64(1)
    below, greatest, used = ~np.uint64(0), np.uint64(0), 0
    for first in range(0, samples, 64):
        words[:] = 0
        for lane in range(min(64, samples - first)):
            row, bit = rows[first + lane], one << np.uint64(lane)
            for place in range(len(row)):
                value = np.uint64(row[place])
                words[place] |= bit if value else np.uint64(0)
                # Less one, 0 wraps around to the greatest number and drops out of the minimum.
                below, greatest = min(below, value - one), max(greatest, value)
        for place in range(len(words)):
            masks[first // LANES, place, first // 64 % 2] = words[place]
            used = max(used, place // inputs + 1) if words[place] else used
    kept = np.ascontiguousarray(masks[:, : used * inputs])
    return kept.reshape(len(masks), used, inputs, 2), below + one, greatest


@njit(cache=True, nogil=True)
def _pack_counts(counts: np.ndarray, gap: int, masks: np.ndarray) -> None:
    for sample in range(len(counts)):
        block, half, bit = sample // LANES, sample // 64 % 2, np.uint64(1) << np.uint64(sample % 64)
        for channel in range(counts.shape[1]):
            for spike in range(counts[sample, channel]):
                masks[block, spike * gap, channel, half] |= bit


@lru_cache(maxsize=64)
def _value_of(bits: int, dtype: np.dtype) -> float:
    return float(np.array(bits, _UNSIGNED[dtype.itemsize]).view(dtype))


@lru_cache(maxsize=64)
def _amount_of(rules: InputRules, value: float) -> float:
    return float(rules.amounts(np.array(value)))


def _uniform(processor: Processor, samples: int, steps: int, masks: np.ndarray, value: float) -> Packed:
    amount = _amount_of(processor.input_rules, value)
    return Packed(processor, samples, steps, masks, np.array([amount]), abs(amount), amount.is_integer())


def _graded(processor: Processor, events: np.ndarray, amounts: np.ndarray) -> Packed:
    masks = _pack_bits(np.ascontiguousarray(events).view(np.uint8))[0]
    blocks, steps, inputs, _ = masks.shape
    lanes = np.zeros((blocks * LANES, steps, inputs))
    np.copyto(lanes[: len(events)], amounts[:, :steps], where=events[:, :steps])
    flat = np.moveaxis(lanes.reshape(blocks, LANES, steps, inputs), 1, -1).ravel() if steps else np.zeros(1)
    return Packed(
        processor,
        len(events),
        events.shape[1],
        masks,
        flat,
        float(np.abs(flat).max()),
        bool(np.all(flat == np.floor(flat))),
    )


def pack(spikes: Any, processor: Processor, inputs: int, raw: bool = False) -> Packed:
    if isinstance(spikes, SpikeTrains):
        shape = (-(-len(spikes) // LANES), spikes.steps, inputs, 2)
        if spikes.counts.shape[1] != inputs:
            raise InputError(f"the network has {inputs} inputs, but the spikes have {spikes.counts.shape[1]}.")
        limits.check_limit("the size of the input spikes in bytes", 8 * np.prod(shape, dtype=float), limits.ARRAY_BYTES)
        masks = np.zeros(shape, np.uint64)
        _pack_counts(spikes.counts, spikes.gap, masks)
        return _uniform(processor, len(spikes), spikes.steps, masks, 1.0)

    values = np.asarray(spikes)
    if values.ndim != 3 or values.shape[2] != inputs or not len(values) or values.dtype.kind not in "biuf":
        raise InputError(
            f"spikes must be numbers of shape (samples, steps, {inputs}), not {values.dtype} of shape "
            f"{values.shape}. To give this network rows of features, load it with an encoder."
        )
    if raw:
        events = ~np.isnan(values)
        return _graded(processor, events, processor.input_rules.raw_amounts(np.where(events, values, 0.0)))
    # Floats from 0 to 1 are ordered as their bits are, so one pass over those packs and checks them.
    values = np.ascontiguousarray(
        values, values.dtype if values.dtype.kind in "biu" or values.itemsize == 4 else np.float64
    )
    masks, least, greatest = _pack_bits(values.view(_UNSIGNED[values.itemsize]))
    value = _value_of(greatest, values.dtype)
    if least in (0, greatest) and (0 < value <= 1 or greatest == 0):
        return _uniform(processor, len(values), values.shape[1], masks, value)
    if not 0 <= values.min() <= values.max() <= 1:
        raise InputError(f"spikes must lie in 0..1, but these span {values.min()}..{values.max()}.")
    return _graded(processor, values > 0, processor.input_rules.amounts(values.astype(np.float64)))
