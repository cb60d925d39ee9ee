"""What a fixed-point network and its inputs must satisfy before any kernel sees them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unscathed.faults.storage import ENCODINGS
from unscathed.support import limits
from unscathed.support.errors import InputError, check_choice, check_count, check_number

_TABLE_SIZES = [2**bits - 1 for bits in range(1, 9)]


def check_levels(levels: Any) -> None:
    check_count("levels", levels, 3, 255)
    if levels % 2 == 0:
        raise InputError(f"levels must be odd, so that 0 is one of them: 3, 7 or 15, say, not {levels}.")


def _integers(what: str, values: Any, dimensions: int, low: int, high: int, kind: type) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != dimensions or array.size == 0 or array.dtype.kind not in "iu":
        raise InputError(
            f"{what} must be a {dimensions}-D array of integers, not {array.dtype} of shape {array.shape}."
        )
    if not low <= array.min() <= array.max() <= high:
        raise InputError(f"{what} must lie from {low:,} to {high:,}, but span {array.min()} to {array.max()}.")
    return np.array(array, kind, order="C")


def check_network(parts: Mapping[str, Any]) -> dict[str, Any]:
    """A network's sequences, checked and copied into the types that the kernels take."""
    check_levels(parts["levels"])
    check_count("bias_bits", parts["bias_bits"], 2, 32)
    check_choice("encoding", parts["encoding"], ENCODINGS)
    depth = len(parts["weights"])
    if depth < 2 or not depth == len(parts["biases"]) == len(parts["steps"]) == len(parts["thresholds"]) + 1:
        raise InputError(
            "a fixed-point network needs at least two layers, each with weights, biases and a step, "
            "and a table of thresholds for all but the last."
        )
    for step in (*parts["steps"], parts["input_step"]):
        check_number("a step", step, 1e-30, 1e30)
    limits.check_limit("the number of weights", sum(map(np.size, parts["weights"])), limits.WEIGHTS)
    high, bias_high = parts["levels"] // 2, 2 ** (parts["bias_bits"] - 1) - 1
    weights = tuple(_integers("weights", each, 2, -high, high, np.int8) for each in parts["weights"])
    biases = tuple(_integers("biases", each, 1, -bias_high, bias_high, np.int32) for each in parts["biases"])
    tables = tuple(_integers("thresholds", each, 1, -(2**31), 2**31 - 1, np.int32) for each in parts["thresholds"])
    for number, (matrix, bias) in enumerate(zip(weights, biases, strict=True)):
        if len(bias) != len(matrix) or (number and matrix.shape[1] != len(weights[number - 1])):
            raise InputError(f"the weights of fc{number + 1} do not fit its biases or the layer before it.")
        limits.check_limit(f"the width of fc{number + 1}", len(matrix), limits.LAYER_WIDTH)
        # Even with every weight at its worst code, the sum must fit 32 bits.
        most_inputs = (2**31 - 1) // (256 << high.bit_length())
        limits.check_limit(f"the number of inputs of fc{number + 1}", matrix.shape[1], most_inputs)
    if any(len(t) != len(tables[0]) or len(t) not in _TABLE_SIZES or np.any(t[1:] < t[:-1]) for t in tables):
        raise InputError("each table must hold 2**bits − 1 ascending thresholds, for the same 1 to 8 bits.")
    return {
        "weights": weights,
        "biases": biases,
        "thresholds": tables,
        "steps": tuple(map(float, parts["steps"])),
    }


def check_inputs(inputs: Any, width: int) -> np.ndarray:
    rows = np.asarray(inputs)
    if rows.ndim < 2 or len(rows) == 0 or rows[0].size != width:
        raise InputError(f"the network takes rows of {width} inputs, but the data has shape {rows.shape}.")
    if rows.dtype != np.int8 and not (
        rows.dtype.kind in "biuf" and np.all((rows >= -128) & (rows <= 127) & (rows == np.rint(rows)))
    ):
        raise InputError("a fixed-point network takes whole numbers from −128 to 127. A model's encoder makes them.")
    return rows.reshape(len(rows), width).astype(np.int8, copy=False)
