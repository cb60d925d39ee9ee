"""A step's tables and constants, as the fields of its record. The kernels' docstrings describe each layout."""

from typing import Any

import numpy as np

from unscathed.engines.integer.graph.activations import Rescale, Thresholds
from unscathed.engines.integer.graph.codes import Codes
from unscathed.engines.integer.graph.layers import FloatPool, Lookup, MaxPool, PairLookup, SumPool
from unscathed.engines.integer.kernels import records
from unscathed.engines.integer.kernels.finishing import ROW
from unscathed.engines.integer.kernels.vectors import BLOCK
from unscathed.engines.integer.program.images import StepImage, as_bytes, as_codes, rounded_up, zero_byte
from unscathed.engines.integer.program.linear_tables import as_linear

# Numbers, and arrays whose addresses go into the record. Those under "kept" are addressed by other arrays.
Fields = dict[str, Any]


def output_fields(form: Codes, ends: tuple[int, int] | None = None) -> Fields:
    low, high = (as_bytes(end, form) for end in ends or (form.low, form.high))
    return {"zero": zero_byte(form), "low": low, "high": high}


def finishing_fields(layer: Any) -> Fields:
    if not layer.activation:
        return {"finish": records.BARE}
    describe: Any = _rescaling if isinstance(layer.activation, Rescale) else _thresholds
    fields, rows = describe(layer.activation, layer.output)
    # Constants that all channels share are kept for one block only.
    channels = np.arange(rounded_up(max(map(len, rows)), BLOCK)).reshape(-1, BLOCK)
    blocks: list[np.ndarray] = []
    for row in rows:
        lanes = row[channels % len(row)]
        blocks += [lanes[:, ::2].copy(), lanes[:, 1::2].copy()] if lanes.itemsize == 8 else [lanes]
    constants = np.concatenate([block.view(np.uint8) for block in blocks], axis=1)
    return {"constants": constants, "table_pitch": ROW * len(blocks) * (len(channels) > 1), **fields}


def _rescaling(rescale: Rescale, output: Codes) -> tuple[Fields, list[np.ndarray]]:
    """Two roundings in a row are one, with both halves added first."""
    fields = output_fields(output, rescale.ends(output))
    if rescale.rounding == "float":
        return fields | {"finish": records.RESCALE_FLOAT}, [rescale.multiplier.astype(np.float32)]
    mantissa, exponent, rounding = np.broadcast_arrays(*rescale.fixed, rescale.roundings)
    # A multiplier of 0 takes any shift, so it gets one that suits the short way.
    exponent = np.where(mantissa == 0, -1, exponent).astype(np.int64)
    once = rounding == "once"
    left, right = np.where(once, 0, exponent.clip(0)), 31 - np.where(once, exponent, exponent.clip(max=0))
    twice = ~once & (exponent < 0)
    half = (1 << (right - 1)) + twice * 2**30
    away = half - (twice & (rounding == "twice-away")) * 2**31
    rows = [mantissa.astype(np.int32), half, (right - 32).astype(np.int32)]
    # Under a ReLU it does not matter which way negative numbers round.
    if exponent.max() < 0 and (fields["low"] >= fields["zero"] or np.array_equal(away, half)):
        return fields | {"finish": records.RESCALE_SHORT}, rows
    return fields | {"finish": records.RESCALE, "gain": as_bytes(0, output)}, [
        *rows,
        left.astype(np.int32),
        away,
        right,
    ]


def _thresholds(thresholds: Thresholds, output: Codes) -> tuple[Fields, list[np.ndarray]]:
    fields = {"finish": records.THRESHOLDS, "gain": 1 + output.bipolar, "count": output.count - 1}
    return output_fields(output) | fields, [-thresholds.falling.astype(np.int32), *thresholds.table.T]


def _entries(form: Codes) -> np.ndarray:
    """For each byte, the nearest entry of a table over these codes."""
    return as_codes(np.arange(256), form).clip(form.low, form.high).astype(np.int64) - form.low


def unweighted_fields(image: StepImage) -> Fields:
    layer, formats = image.layer, [source.form for source in image.sources if source.form]
    if isinstance(layer, MaxPool):
        return {"kind": records.MAX_POOL}
    if isinstance(layer, SumPool):
        return _sum_tables(layer, formats[0])
    if isinstance(layer, FloatPool):
        first = (layer.output.zero + layer.lift) * layer.zero_first
        return output_fields(layer.output) | {
            "kind": records.FLOAT_POOL,
            "zero": zero_byte(layer.output) - first,
            "constants": np.array([layer.output_scale, first], np.float32),
            "table": layer.summed(formats[0], as_codes(np.arange(256), formats[0])),
        }
    table = as_bytes(layer.table, layer.output).astype(np.uint8)
    if isinstance(layer, Lookup):
        table = table[image.rows] if len(table) > 1 else table
        return {"kind": records.LOOKUP, "table": table[:, _entries(formats[0])], "table_pitch": 256 * (len(table) > 1)}
    assert isinstance(layer, PairLookup)
    table = table[np.ix_(*map(_entries, formats))]
    if (line := as_linear(table)) is None:
        return {"kind": records.PAIR, "table": table}
    return {"kind": records.ADD, "constants": line, "low": table.min(), "high": table.max()}


def _sum_tables(layer: SumPool, source: Codes) -> Fields:
    index, kept = np.zeros((max(layer.tables) + 1, 3), np.int64), []
    for cells, codes in layer.tables.items():
        kept.append(table := np.repeat(as_bytes(codes, layer.output).astype(np.uint8), 1 + source.bipolar, axis=1))
        index[cells] = table.ctypes.data, table.shape[1] - 1, table.shape[1] * (len(table) > 1)
    return {"kind": records.SUM_POOL, "table": index, "kept": kept, "input_zero": as_bytes(source.low, source)}


def runs_of(origins: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Single bytes to copy, as few runs of (origin, target, length)."""
    starts = np.flatnonzero((np.diff(origins, prepend=-2) != 1) | (np.diff(targets, prepend=-2) != 1))
    return np.stack([origins[starts], targets[starts], np.diff(starts, append=len(origins))], axis=1)
