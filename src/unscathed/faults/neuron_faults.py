"""Faults of neurons and of their spikes."""

from dataclasses import dataclass

import numpy as np

from unscathed.faults.base import Fault
from unscathed.faults.damage import Edit
from unscathed.faults.sampling import as_indices, uniform_at
from unscathed.faults.signals import level_at, lowest_output
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Integer
from unscathed.support.errors import check_choice, check_number

_DECLARE = "If a PyTorch module has spiking neurons of its own, declare their class with us.declare_neuron."


class _NeuronFault(Fault):
    kind = Kind.NEURON
    needs = "hidden neurons"


class NeuronDead(_NeuronFault):
    """The neuron outputs 0."""

    name = "neuron-dead"
    removes = "neurons"

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        return Edit(group.name, index, "remove")


class NeuronSaturated(_NeuronFault):
    """The neuron outputs its maximum; a spiking neuron fires at every step."""

    name = "neuron-saturated"

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        index = as_indices(index)
        return Edit(group.name, index, "set", group.flat[index])


@dataclass(frozen=True, kw_only=True)
class NeuronRandom(_NeuronFault):
    """The neuron outputs a uniform level, drawn anew `per` "sample" or once per "trial"."""

    name = "neuron-random"
    per: str = "sample"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("value of per", self.per, ("sample", "trial"))

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        if self.per == "sample":
            return Edit(group.name, index, "random", key=key)
        index = as_indices(index)
        return Edit(group.name, index, "set", level_at(uniform_at(key, index), group, group.flat[index]))

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        if not isinstance(group.storage, Integer):
            raise self.unscannable(group)
        levels = range(int(lowest_output(group)), int(group.span[1]) + 1)
        return [Edit(group.name, index, "set", float(level)) for level in levels]


@dataclass(frozen=True, kw_only=True)
class _ParameterShift(Fault):
    remedy = _DECLARE
    factor: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("factor", self.factor, 0, 1_000_000)

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        return Edit(group.name, index, "scale", float(self.factor))


class ThresholdShift(_ParameterShift):
    """The neuron's threshold is multiplied by `factor`."""

    name = "threshold-shift"
    kind = Kind.THRESHOLD
    needs = "hidden spiking neurons"


class LeakShift(_ParameterShift):
    """The time constant of the neuron's membrane is multiplied by `factor`."""

    name = "leak-shift"
    kind = Kind.LEAK
    needs = "hidden spiking neurons with a gradual leak"


class SpikeDrop(_NeuronFault):
    """Each spike of every neuron is lost with the rate as its probability."""

    name = "spike-drop"
    needs = "spiking neurons"
    remedy = _DECLARE
    picks_sites = False

    def fits(self, group: Group) -> bool:
        return super().fits(group) and group.spiking

    def by_default(self, group: Group) -> bool:
        return not group.on_request

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        return Edit(group.name, index, "drop", rate, key=key)
