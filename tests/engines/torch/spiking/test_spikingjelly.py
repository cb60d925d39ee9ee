"""SpikingJelly's neurons, against the same faults put into SpikingJelly by hand."""

import math
from functools import cache

import pytest
import torch
from spikingjelly.activation_based import functional, layer, neuron
from torch import nn

import unscathed as us
from tests.engines.torch.spiking.faults import HIT, SAMPLES, STEPS, WIDTH, X, check, ends

TAU, THETA = 3.0, 0.3
KINDS = {
    "IF": lambda **options: neuron.IFNode(**options),
    "LIF": lambda **options: neuron.LIFNode(TAU, **options),
    "LIF, whole input": lambda **options: neuron.LIFNode(TAU, decay_input=False, **options),
    "PLIF": lambda **options: neuron.ParametricLIFNode(TAU, **options),
    "PLIF, whole input": lambda **options: neuron.ParametricLIFNode(TAU, decay_input=False, **options),
    "CUBALIF": lambda **options: neuron.CUBALIFNode(0.5, 1 - 1 / TAU, **options),
    "QIF": lambda **options: neuron.QIFNode(TAU, v_c=0.25, v_rest=0.0, **options),
}


class ByHandNodes:
    """A node takes one threshold and one leak, so the neurons that are hit get a node of their own."""

    def __init__(self, kind, reset, fault):
        self.kind, self.fault, self.current = kind, fault, 0
        self.nodes = [KINDS[kind](v_threshold=THETA, v_reset=reset) for _ in range(2)]

    def __call__(self, inputs, step):
        hit, slower = self.nodes[0], self.fault.factor("tau", step)
        hit.v_threshold = THETA * self.fault.factor("threshold", step)
        if self.kind == "CUBALIF":
            inputs = self.current = 0.5 * self.current + inputs
            hit.c_decay = self.nodes[1].c_decay = 0.0
            hit.v_decay = 1 - 1 / (TAU * slower)
        elif self.kind.startswith("PLIF"):
            hit.w.data.fill_(-math.log(TAU * slower - 1))
        elif self.kind != "IF":
            hit.tau = TAU * slower
        gain = 1 / slower if "whole input" in self.kind or self.kind == "CUBALIF" else 1
        return self.fault.sent(torch.where(HIT, hit(inputs * gain), self.nodes[1](inputs)), step)


class Rates(nn.Sequential):
    """It takes the samples first, and returns rates."""

    def forward(self, x):
        return super().forward(x.transpose(0, 1)).mean(0) * STEPS


@pytest.mark.parametrize("reset", [0.0, -0.1, None])
@pytest.mark.parametrize("kind", KINDS)
def test_single_step_and_multi_step(kind, reset):
    first, last = ends(0.4 if "whole" in kind or kind in ("IF", "CUBALIF") else 1.5)

    @cache
    def reference(fault):
        nodes = ByHandNodes(kind, reset, fault)
        return sum(last(nodes(first(X[:, step]), step)) for step in range(STEPS))

    cell, without = KINDS[kind](v_threshold=THETA, v_reset=reset), ["tau"] * (kind == "IF")
    module = nn.Sequential(first, cell, last)
    # An earlier call leaves its potentials behind.
    module(X[:4, 0])
    check(module, reference, "1", without, stepwise=True)
    cell.step_mode = "m"
    check(module, reference, "1", without, time_first=True)
    if reset is None:
        check(Rates(first, cell, last), reference, "1", without)


@pytest.mark.parametrize("mode", ["s", "m"])
@pytest.mark.parametrize("linear", [False, True])
def test_recurrent_containers_feed_back_the_damaged_spikes(linear, mode):
    (first, last), cell = ends(3 if linear else 1), neuron.LIFNode(TAU, v_threshold=THETA)
    if linear:
        container = layer.LinearRecurrentContainer(cell, WIDTH, WIDTH, step_mode=mode)
    else:
        container = layer.ElementWiseRecurrentContainer(cell, lambda y, x: x + 0.5 * y.roll(1, -1), step_mode=mode)

    def reference(fault):
        nodes, sent, total = ByHandNodes("LIF", 0.0, fault), torch.zeros(SAMPLES, WIDTH), 0
        for step in range(STEPS):
            x = first(X[:, step])
            sent = nodes(container.rc(torch.cat([x, sent], -1)) if linear else x + 0.5 * sent.roll(1, -1), step)
            total = total + last(sent)
        return total

    module = nn.Sequential(first, container, last)
    module(X[:, 0] if mode == "s" else X.transpose(0, 1))
    check(module, reference, "1.sub_module", stepwise=mode == "s", time_first=mode == "m")


def test_a_convolution_over_steps_has_a_neuron_for_each_channel_and_position():
    module = nn.Sequential(
        layer.Conv2d(1, 2, 3), layer.BatchNorm2d(2), neuron.LIFNode(), layer.Flatten(), layer.Linear(8, 3)
    )
    functional.set_step_mode(module, "m")
    model = us.from_torch(module, time_first=True)
    sites = model.network.sites_on(model.prepare(torch.rand(3, 2, 1, 4, 4)))
    assert {g.name: g.shape for g in sites if g.name.startswith("2")} == dict.fromkeys(
        ["2", "2.threshold", "2.tau"], (2, 2, 2)
    )


@pytest.mark.parametrize(
    ("mode", "options", "remedy"),
    [("m", {}, "time_first=True"), ("m", {"stepwise": True}, "Leave out stepwise"), ("s", {}, "stepwise=True")],
)
def test_options_that_mistake_the_steps_are_refused(mode, options, remedy):
    first, last = ends()
    with pytest.raises(us.InputError, match=remedy):
        us.from_torch(nn.Sequential(first, neuron.LIFNode(step_mode=mode), last), **options).predict(X)


def test_a_sweep_of_a_small_network_does_not_flood_the_terminal(capfd):
    module = nn.Sequential(nn.Linear(4, 3), neuron.LIFNode())
    us.sweep(us.from_torch(module, steps=2), 9 * torch.ones(5, 4), rates=[0.5], trials=8, jobs=1)
    assert "performance drop" not in capfd.readouterr().err
