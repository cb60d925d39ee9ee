"""The faults that every spiking library must take, as damages and as what to do by hand at each step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import unscathed as us
from tests.engines.torch.test_module import portrait
from tests.engines.torch.zoo import outputs_under, ready

SAMPLES, STEPS, INPUTS, WIDTH, CLASSES = 7, 12, 5, 8, 3
X = torch.rand(SAMPLES, STEPS, INPUTS, generator=torch.Generator().manual_seed(0))
HIT = torch.arange(WIDTH) % 3 != 1
WINDOW = (3, 8)


@dataclass(frozen=True)
class ByHand:
    """One fault in the neurons `HIT`. `group` is "" for the neurons themselves, "threshold" or "tau"."""

    group: str = ""
    operation: str | None = None
    operand: float = 0.0
    window: tuple[int, int] | None = None

    def damage(self, cell):
        name = f"{cell}.{self.group}".rstrip(".")
        edit = us.Edit(name, np.flatnonzero(HIT), self.operation or "remove", self.operand, self.window, key=7)
        return us.Damage((edit,) if self.operation else ())

    def holds(self, step):
        return self.operation is not None and (not self.window or self.window[0] <= step < self.window[1])

    def factor(self, group, step):
        """What multiplies the threshold or the time constant of a neuron that is hit."""
        return self.operand if self.group == group and self.holds(step) else 1.0

    def factors(self, group, step):
        return torch.where(HIT, self.factor(group, step), 1.0)

    def forced(self, values, step):
        return self.sent(values, step) if self.operation != "drop" else values

    def sent(self, spikes, step):
        if self.group or not self.holds(step):
            return spikes
        if self.operation in ("remove", "set"):
            return torch.where(HIT, self.operand, spikes)
        # Which spikes are lost, and which level a sample gets, is the sampler's business.
        group = us.Group("any", "neuron", np.ones(WIDTH), spiking=True, timed=True)
        return self.damage("any").outputs(group, spikes, step)


FAULTS = {
    "dead": ByHand("", "remove"),
    "saturated": ByHand("", "set", 1.0),
    "random": ByHand("", "random"),
    "drop": ByHand("", "drop", 0.5),
    "dead in a window": ByHand("", "remove", 0.0, WINDOW),
    "threshold": ByHand("threshold", "scale", 1.7),
    "threshold in a window": ByHand("threshold", "scale", 0.4, WINDOW),
    "slower": ByHand("tau", "scale", 2.5),
    "faster in a window": ByHand("tau", "scale", 0.6, WINDOW),
}


def ends(gain=1.0, width=WIDTH):
    """The layers before and after the cell under test."""
    torch.manual_seed(0)
    first, last = nn.Linear(INPUTS, width), nn.Linear(WIDTH, CLASSES, bias=False)
    first.weight.data = (first.weight.data + 0.15) * gain
    first.bias.data *= gain / 2
    return first, last


def check(module, reference, cell, without=(), **options):
    """The module under each fault must give `reference(fault)`, which runs the library's neurons by hand."""
    before, (network, inputs) = portrait(module), ready(module, X, batch_size=4, **options)
    assert {g.name for g in network.sites_on(inputs) if not g.kind.is_weight and g.name.startswith(cell)} == {
        f"{cell}.{group}".rstrip(".") for group in ("", "threshold", "tau") if group not in without
    }
    faults = {"none": ByHand()} | {k: v for k, v in FAULTS.items() if v.group not in without and k not in without}
    found = outputs_under(network, inputs, [fault.damage(cell) for fault in faults.values()])
    with torch.no_grad():
        for (name, fault), outputs in zip(faults.items(), found, strict=True):
            np.testing.assert_allclose(outputs, reference(fault), atol=1e-4, err_msg=name)
            assert name == "none" or not np.allclose(outputs, found[0], atol=1e-3), f"{name} changes nothing"
    assert portrait(module) == before
