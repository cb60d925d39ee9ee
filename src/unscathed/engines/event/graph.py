"""The neurons and synapses of an event network, and the sites that they make."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from unscathed.engines.event.processor import Processor
from unscathed.engines.event.validation import check_network
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.faults.storage import Float, Integer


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
        for name, array in check_network(vars(self)).items():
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
        for role, neurons in self.members.items():
            thresholds = self.thresholds[neurons]
            groups += [
                Group(role, Kind.NEURON, np.ones(len(neurons)), Integer(0, 1), role, spiking=True, timed=True),
                Group(f"{role}.threshold", Kind.THRESHOLD, thresholds, Float("float64"), role, timed=True),
            ]
        return Sites(groups)
