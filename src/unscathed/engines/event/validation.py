"""What an event network must satisfy before the kernel, which checks no bounds, may see it."""

from typing import Any

import numpy as np

from unscathed.faults.storage import Integer
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count


def _within(what: str, values: Any, length: int | None, low: float, high: float, whole: bool) -> np.ndarray:
    array = np.array(values, np.float64)
    if array.ndim != 1 or length not in (None, len(array)):
        raise InputError(f"the network's list of {what}s has the wrong shape, {array.shape}.")
    good = (array >= low) & (array <= high) & (array == np.floor(array) if whole else True)
    if not good.all():
        kind = "whole number" if whole else "number"
        raise InputError(f"a {what} is {array[~good][0]:g}, but must be a {kind} from {low:g} to {high:g}.")
    return array


def check_network(fields: dict[str, Any]) -> dict[str, np.ndarray]:
    """Checked, read-only copies of an EventNetwork's arrays."""
    processor, neurons, synapses = fields["processor"], len(fields["thresholds"]), len(fields["weights"])
    check_count("the number of neurons", neurons, 1, limits.NEURONS)
    limits.check_limit("the number of synapses", synapses, limits.SYNAPSES)
    if fields["steps"] is not None:
        check_count("steps", fields["steps"], 1, limits.STEPS)
    for name in ("ids", "names"):
        if fields[name] is not None and len(fields[name]) != neurons:
            raise InputError(f"the network has {neurons} neurons but {len(fields[name])} {name}.")
    (low, high), whole = processor.weight_range, isinstance(processor.weight_storage, Integer)
    thresholds = (processor.min_threshold, processor.max_threshold)
    arrays = {
        "thresholds": _within("threshold", fields["thresholds"], neurons, *thresholds, processor.discrete),
        "leaky": _within("leak", fields["leaky"], neurons, 0, 1, True).astype(np.bool_),
        "weights": _within("weight", fields["weights"], synapses, low, high, whole),
        "delays": _within("delay", fields["delays"], synapses, 1, processor.max_delay, True),
    }
    for name, length in (("sources", synapses), ("targets", synapses), ("inputs", None), ("outputs", None)):
        arrays[name] = _within(f"neuron in {name}", fields[name], length, 0, neurons - 1, True).astype(np.int32)
    in_flight = neurons * arrays["delays"].max(initial=1)
    limits.check_limit("neurons × the longest delay", in_flight, limits.NEURON_STEPS_IN_FLIGHT)
    pairs = arrays["sources"].astype(np.int64) * neurons + arrays["targets"]
    for what, values in (("synapse", pairs), ("input", arrays["inputs"]), ("output", arrays["outputs"])):
        if np.any(np.diff(np.sort(values)) == 0):
            raise InputError(f"the network lists the same {what} twice.")
    for array in arrays.values():
        array.flags.writeable = False
    return arrays
