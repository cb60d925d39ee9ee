"""A network, a fault and hardware as a user would write them, for the contract suites."""

from dataclasses import dataclass, replace

import numpy as np

import unscathed as us
from unscathed.engines.network import Network
from unscathed.faults.sites import Sites
from unscathed.hardware.hardware import Hardware


class Perceptron(Network):
    def __init__(self, first, second):
        self.first, self.second = us.Group("first", "synapse", first), us.Group("second", "synapse", second)
        self.hidden = us.Group("hidden", "neuron", np.ones(len(first)))

    @property
    def sites(self):
        return [self.first, self.hidden, self.second]

    def forward(self, inputs, damage):
        hidden = 0.5 + 0.5 * np.tanh(inputs @ damage.values(self.first).T)
        return damage.outputs(self.hidden, hidden) @ damage.values(self.second).T


@dataclass(frozen=True, kw_only=True)
class Inverted(us.Fault):
    name = "weight-inverted"

    def edit(self, group, index, rate, key):
        return us.Edit(group.name, index, "scale", -1.0)


@dataclass(frozen=True)
class SharedCells(Hardware):
    """The weights of one group lie in pairs, and each pair has a driver. A fault of the driver hits both weights."""

    group: str

    def expand(self, sites):
        own = sites[self.group]
        drivers = replace(own, name="drivers", values=own.flat[: own.size // 2], grid=None, spare_of=own.name)
        return Sites([*sites, drivers])

    def reduce(self, damage, sites):
        edits = []
        for edit in damage.edits:
            if edit.group == "drivers":
                pairs = edit.narrowed(slice(None))
                edits += [replace(pairs, group=self.group, index=2 * pairs.index + half) for half in (0, 1)]
            else:
                edits.append(edit)
        return replace(damage, edits=tuple(edits))
