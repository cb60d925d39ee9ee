"""snnTorch's neurons, against the same faults put into snnTorch by hand."""

from functools import cache

import numpy as np
import pytest
import snntorch as snn
import torch
from torch import nn

import unscathed as us
from tests.engines.torch.spiking.faults import HIT, INPUTS, SAMPLES, STEPS, WIDTH, X, check, ends

RESETS = ["subtract", "zero", "none"]
BETA, ALPHA, THETA = 0.7, 0.5, 0.9


def seeded(kind, *args, **options):
    torch.manual_seed(1)
    return kind(*args, **options)


KINDS = {
    "Leaky": lambda **options: snn.Leaky(BETA, THETA, **options),
    "Synaptic": lambda **options: snn.Synaptic(ALPHA, BETA, 2 * THETA, **options),
    "RLeaky": lambda **options: seeded(snn.RLeaky, BETA, linear_features=WIDTH, threshold=THETA, **options),
    "RLeaky, one to one": lambda **options: snn.RLeaky(BETA, 0.3, all_to_all=False, threshold=THETA, **options),
    "RSynaptic": lambda **options: seeded(
        snn.RSynaptic, ALPHA, BETA, linear_features=WIDTH, threshold=2 * THETA, **options
    ),
}


class Explicit(nn.Module):
    """As in snnTorch's tutorials: it loops over time, passes the state in, and returns a record with time first."""

    def __init__(self, first, cell, last):
        super().__init__()
        self.first, self.cell, self.last = first, cell, last

    def forward(self, x):
        state, record = self.cell.reset_mem(), []
        state = state if isinstance(state, tuple) else (state,)
        for step in range(x.shape[1]):
            result = self.cell(self.first(x[:, step]), *state)
            state = result[-len(state) :]
            record.append(self.last(result[0]))
        return torch.stack(record)


def in_both_styles(make, reference, without=()):
    (first, last), reference = ends(), cache(reference)
    check(Explicit(first, make(), last), reference, "cell", without)
    hidden = nn.Sequential(first, make(init_hidden=True), last)
    # An earlier call leaves its potentials behind.
    hidden(X[:4, 0])
    check(hidden, reference, "1", without, stepwise=True)


# In snnTorch 1.0, RSynaptic itself fails without the delay, and without a reset the delay means nothing.
MODES = [(kind, reset, True) for kind in KINDS for reset in RESETS]
MODES += [(kind, reset, False) for kind in KINDS if kind != "RSynaptic" for reset in RESETS[:2]]


@pytest.mark.parametrize(("kind", "reset", "delay"), MODES)
def test_leaky_neurons(kind, reset, delay):
    def make(**options):
        return KINDS[kind](reset_mechanism=reset, reset_delay=delay, **options)

    def reference(fault):
        (first, last), cell, total = ends(), make(init_hidden=True), 0
        threshold, current, sent = cell.threshold, 0, torch.zeros(SAMPLES, WIDTH)
        # The synapses are taken out of the cell, so that it is plain what reaches the membrane.
        recurrent = getattr(cell, "recurrent", torch.zeros_like)
        alpha = ALPHA if "Synaptic" in kind else 0
        if "Synaptic" in kind:
            cell.alpha = torch.tensor(0.0)
        if hasattr(cell, "recurrent"):
            cell.recurrent = nn.Threshold(9, 0)
        for step in range(STEPS):
            slower = fault.factors("tau", step)
            cell.threshold, cell.beta = threshold * fault.factors("threshold", step), 1 - (1 - BETA) / slower
            current = alpha * current + first(X[:, step]) + recurrent(sent)
            sent = fault.sent(cell(current / slower), step)
            total = total + last(sent)
        return total

    in_both_styles(make, reference)


@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("kind", ["Lapicque", "Alpha"])
def test_neurons_whose_beta_is_no_leak(kind, reset):
    def make(**options):
        if kind == "Alpha":
            return snn.Alpha(0.8, 0.6, threshold=0.5, reset_mechanism=reset, **options)
        return snn.Lapicque(R=2.0, C=1.5, threshold=0.5, reset_mechanism=reset, **options)

    def reference(fault):
        (first, last), cell, total = ends(), make(init_hidden=True), 0
        for step in range(STEPS):
            cell.threshold, cell.C = 0.5 * fault.factors("threshold", step), 1.5 * fault.factors("tau", step)
            total = total + last(fault.sent(cell(first(X[:, step])), step))
        return total

    in_both_styles(make, reference, ["tau"] * (kind == "Alpha"))


@pytest.mark.parametrize("reset", RESETS)
def test_a_spiking_lstm_is_cut_in_its_recurrence(reset):
    def make(**options):
        return seeded(snn.SLSTM, WIDTH, WIDTH, threshold=0.05, reset_mechanism=reset, **options)

    def reference(fault):
        (first, last), cell, total = ends(), make(), 0
        memory, hidden = cell.reset_mem()
        for step in range(STEPS):
            cell.threshold = 0.05 * fault.factors("threshold", step)
            spikes, memory, hidden = cell(first(X[:, step]), memory, hidden)
            total, hidden = total + last(fault.sent(spikes, step)), fault.forced(hidden, step)
        return total

    in_both_styles(make, reference, ["tau"])


@pytest.mark.parametrize("coupled", [False, True])
def test_leaky_parallel(coupled):
    cell = seeded(
        snn.LeakyParallel, INPUTS, WIDTH, beta=None if coupled else BETA, threshold=0.3, weight_hh_enable=coupled
    )
    last, rnn = ends()[1], cell.rnn

    def reference(fault):
        voltage, total = torch.zeros(SAMPLES, WIDTH), 0
        for step in range(STEPS):
            slower = fault.factors("tau", step)
            kept = voltage @ rnn.weight_hh_l0.T if coupled else voltage * (1 - (1 - BETA) / slower)
            voltage = (kept + (X[:, step] @ rnn.weight_ih_l0.T + rnn.bias_ih_l0 + rnn.bias_hh_l0) / slower).relu()
            spikes = (voltage > 0.3 * fault.factors("threshold", step)).float()
            total = total + last(fault.sent(spikes, step))
            voltage = fault.forced(voltage, step) if coupled else voltage
        return total

    check(nn.Sequential(cell, last), reference, "0", ["tau"] * coupled, time_first=True)


class WholeSequence(Explicit):
    def forward(self, x):
        return self.last(self.cell(self.first(x))[0])


def test_a_neuron_that_convolves_over_time():
    first, last = ends()

    def reference(fault):
        tau, new = 1 / (1 - BETA), fault.factors("tau", 0) / (1 - BETA)
        cell = snn.StateLeaky(1 - 1 / new, WIDTH, threshold=THETA * fault.factors("threshold", 0))
        spikes = cell(first(X.transpose(0, 1)) * torch.expm1(-1 / new) / np.expm1(-1 / tau))[0]
        return sum(last(fault.sent(each, step)) for step, each in enumerate(spikes))

    module = WholeSequence(first, snn.StateLeaky(BETA, WIDTH, threshold=THETA), last)
    check(module, reference, "cell", ["threshold in a window", "faster in a window"], time_first=True)
    with pytest.raises(us.InputError, match="window"):
        us.sweep(us.from_torch(module, time_first=True), X, fault="leak-shift,window=1:3", trials=1)


def test_a_saturated_neuron_sends_spikes_of_its_own_height():
    first, last = ends()
    cell = snn.Leaky(BETA, init_hidden=True, graded_spikes_factor=2.5)
    damage = us.Damage((us.Edit("1", np.arange(WIDTH), "set", 1.0),))
    outputs = us.from_torch(nn.Sequential(first, cell, last), stepwise=True).outputs(X, damage=damage)
    np.testing.assert_allclose(outputs[0], 2.5 * STEPS * last.weight.detach().sum(1), atol=1e-4)


def test_learned_constants_are_no_weights_and_thresholds_take_bit_faults():
    first, last = ends()
    cell = snn.Leaky(torch.full((WIDTH,), BETA), 1.0, learn_beta=True, learn_threshold=True, init_hidden=True)
    model = us.from_torch(module := nn.Sequential(first, cell, last), stepwise=True)
    assert [group.name for group in model.network.sites] == ["0.weight", "0.bias", "2.weight"]
    trials = us.sweep(model, X, fault="bit-flip", only="1.threshold", rates=[0.1], trials=1, jobs=1).trials
    assert trials["sites"][0] == 32 * WIDTH
    # The lowest bit of the exponent halves 1.0.
    flipped = model.outputs(X, damage=us.Damage((us.Edit("1.threshold", np.flatnonzero(HIT), "xor", 1 << 23),)))
    cell.threshold = nn.Parameter(torch.where(HIT, 0.5, 1.0))
    with torch.no_grad():
        np.testing.assert_allclose(flipped, sum(module(X[:, step]) for step in range(STEPS)), atol=1e-4)


def test_a_time_constant_below_one_step_forgets_within_one():
    first, last = ends()
    model = us.from_torch(nn.Sequential(first, snn.Leaky(BETA, THETA, init_hidden=True), last), stepwise=True)
    outputs = model.outputs(X, damage=us.Damage((us.Edit("1.tau", np.arange(WIDTH), "scale", 0.01),)))
    cell = snn.Leaky(0.0, THETA, init_hidden=True)
    with torch.no_grad():
        expected = sum(last(cell(first(X[:, step]) / (1 - BETA))) for step in range(STEPS))
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


def test_a_window_on_recurrent_weights_counts_the_steps_of_their_cell():
    """With this reset, snnTorch calls the recurrent layer twice a step."""
    (first, last), make = ends(), KINDS["RLeaky"]
    damage = us.Damage((us.Edit("cell.recurrent.weight", np.arange(WIDTH**2), "remove", window=(4, 9)),))
    found = us.from_torch(Explicit(first, make(reset_mechanism="zero"), last)).outputs(X, damage=damage)
    cell, total = make(reset_mechanism="zero", init_hidden=True), 0
    weight = cell.recurrent.weight.data
    for step in range(STEPS):
        cell.recurrent.weight.data = weight * (not 4 <= step < 9)
        total = total + last(cell(first(X[:, step]))).detach()
    np.testing.assert_allclose(found, total, atol=1e-4)
