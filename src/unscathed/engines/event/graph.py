"""The neurons and synapses of an event network, and the sites that they make."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from unscathed.engines.event.processor import Processor
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.faults.storage import Float, Integer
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


@dataclass(frozen=True, eq=False)
class EventGraph:
    """Neurons are numbered from 0; `ids` and `names` hold what a TENNLab file called them.

    `inputs` and `outputs` list neurons by channel. `steps` is how long a model runs each sample; without
    it, as long as the input lasts.
    """

    thresholds: np.ndarray
    leaky: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    delays: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    processor: Processor = field(default_factory=Processor)
    steps: int | None = None
    ids: np.ndarray | None = None
    names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        """Keep read-only copies of the arrays, checked here because the kernel checks no bounds."""
        processor, neurons, synapses = self.processor, len(self.thresholds), len(self.weights)
        check_count("the number of neurons", neurons, 1, limits.NEURONS)
        limits.check_limit("the number of synapses", synapses, limits.SYNAPSES)
        if self.steps is not None:
            check_count("steps", self.steps, 1, limits.STEPS)
        for name, labels in (("ids", self.ids), ("names", self.names)):
            if labels is not None and len(labels) != neurons:
                raise InputError(f"the network has {neurons} neurons but {len(labels)} {name}.")
        (low, high), whole = processor.weight_range, isinstance(processor.weight_storage, Integer)
        thresholds = (processor.min_threshold, processor.max_threshold)
        arrays = {
            "thresholds": _within("threshold", self.thresholds, neurons, *thresholds, processor.discrete),
            "leaky": _within("leak", self.leaky, neurons, 0, 1, True).astype(np.bool_),
            "weights": _within("weight", self.weights, synapses, low, high, whole),
            "delays": _within("delay", self.delays, synapses, 1, processor.max_delay, True),
        }
        for name, length in (("sources", synapses), ("targets", synapses), ("inputs", None), ("outputs", None)):
            given = getattr(self, name)
            arrays[name] = _within(f"neuron in {name}", given, length, 0, neurons - 1, True).astype(np.int32)
        in_flight = neurons * arrays["delays"].max(initial=1)
        limits.check_limit("neurons × the longest delay", in_flight, limits.NEURON_STEPS_IN_FLIGHT)
        pairs = arrays["sources"].astype(np.int64) * neurons + arrays["targets"]
        for what, values in (("synapse", pairs), ("input", arrays["inputs"]), ("output", arrays["outputs"])):
            if np.any(np.diff(np.sort(values)) == 0):
                raise InputError(f"the network lists the same {what} twice.")
        for name, array in arrays.items():
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    @cached_property
    def members(self) -> dict[str, np.ndarray]:
        """The neurons of the groups "input", "hidden" and "output". One that is both counts as an output."""
        role = np.ones(len(self.thresholds), np.int8)
        role[self.inputs], role[self.outputs] = 0, 2
        return {name: np.flatnonzero(role == code) for code, name in enumerate(("input", "hidden", "output"))}

    @cached_property
    def sites(self) -> Sites:
        processor, grid = self.processor, (self.targets, self.sources)
        groups = [
            Group("synapses", Kind.SYNAPSE, self.weights, processor.weight_storage, timed=True, grid=grid),
            Group("synapses.delay", Kind.DELAY, self.delays, Integer(1, processor.max_delay), timed=True, grid=grid),
        ]
        # A shifted threshold need not be whole, but a discrete processor stores it as a whole number.
        low, high = processor.threshold_range
        bits = Integer(int(low), int(high)) if processor.discrete else None
        for role, neurons in self.members.items():
            thresholds = self.thresholds[neurons]
            groups += [
                Group(role, Kind.NEURON, np.ones(len(neurons)), Integer(0, 1), role, spiking=True, timed=True),
                Group(
                    f"{role}.threshold",
                    Kind.THRESHOLD,
                    thresholds,
                    Float("float64"),
                    role,
                    timed=True,
                    bit_storage=bits,
                ),
            ]
        return Sites(groups)
