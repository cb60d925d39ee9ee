"""What a fixed-point network must satisfy, beyond what every graph must."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.codes import INT32, whole_numbers
from unscathed.faults.storage import ENCODINGS
from unscathed.support import limits
from unscathed.support.errors import InputError, check_choice, check_count, check_number

_TABLE_SIZES = [2**bits - 1 for bits in range(1, 9)]


def check_levels(levels: Any) -> None:
    check_count("levels", levels, 3, 255)
    if levels % 2 == 0:
        raise InputError(f"levels must be odd, so that 0 is one of them: 3, 7 or 15, say, not {levels}.")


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
    weights = tuple(whole_numbers("weights", each, -high, high, np.int8, 2) for each in parts["weights"])
    biases = tuple(whole_numbers("biases", each, -bias_high, bias_high, np.int32, 1) for each in parts["biases"])
    tables = tuple(
        whole_numbers("thresholds", each, INT32.low, INT32.high, np.int32, 1) for each in parts["thresholds"]
    )
    for number, (matrix, bias) in enumerate(zip(weights, biases, strict=True)):
        if len(bias) != len(matrix) or (number and matrix.shape[1] != len(weights[number - 1])):
            raise InputError(f"the weights of fc{number + 1} do not fit its biases or the layer before it.")
    if any(len(t) != len(tables[0]) or len(t) not in _TABLE_SIZES or np.any(t[1:] < t[:-1]) for t in tables):
        raise InputError("each table must hold 2**bits − 1 ascending thresholds, for the same 1 to 8 bits.")
    return {
        "weights": weights,
        "biases": biases,
        "thresholds": tables,
        "steps": tuple(map(float, parts["steps"])),
    }
