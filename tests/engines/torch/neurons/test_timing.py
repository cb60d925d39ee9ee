"""Where the time steps are in what a spiking module takes and returns."""

import numpy as np
import pytest
import sinabs.layers as sl
import snntorch as snn
import torch
from norse.torch import LIFCell
from torch import nn

import unscathed as us
from tests.engines.torch.spiking.faults import STEPS, X, ends
from tests.engines.torch.zoo import ready


class Recording(nn.Module):
    def __init__(self, collect):
        super().__init__()
        (self.first, self.last), self.cell, self.collect = ends(), snn.Leaky(0.8, init_hidden=True), collect

    def forward(self, x):
        self.cell.reset_mem()
        return self.collect([self.last(self.cell(self.first(step))) for step in x.unbind(1)])


@pytest.mark.parametrize("steps", [2, 3, STEPS])
@pytest.mark.parametrize("collect", [list, sum, torch.stack, lambda record: (torch.stack(record, 1), None)])
def test_a_record_is_summed_wherever_its_steps_are(collect, steps):
    expected = Recording(sum)(X[:, :steps]).detach()
    np.testing.assert_allclose(us.from_torch(Recording(collect)).outputs(X[:, :steps]), expected, atol=1e-5)


def test_a_list_of_other_things_is_not_taken_for_a_record():
    with pytest.raises(us.InputError, match="output="):
        us.from_torch(Recording(lambda record: [sum(record), record[-1]])).predict(X)


def test_as_many_channels_as_steps_are_not_summed():
    module, frames = nn.Sequential(nn.Conv2d(1, 4, 3), sl.IAFSqueeze(batch_size=5)), 9 * torch.rand(5, 4, 1, 3, 3)
    expected = module(frames.flatten(0, 1)).unflatten(0, (5, 4)).sum(1).detach()
    np.testing.assert_array_equal(us.from_torch(module).outputs(frames), expected)


def test_inputs_without_steps_are_refused_by_a_layer_that_needs_them():
    with pytest.raises(us.InputError, match="takes its neurons for the time steps"):
        us.from_torch(nn.Sequential(ends()[0], sl.LIF(3.0)), steps=5).predict(X[:, 0])


def test_a_cell_that_is_never_handed_its_state_is_refused():
    class Forgetful(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.cell = ends()[0], LIFCell()

        def forward(self, x, previous=None):
            return self.cell(self.first(x), previous)

    with pytest.raises(us.InputError, match="starts anew at every step"):
        us.from_torch(Forgetful(), stepwise=True).predict(X)


def test_thresholds_and_leaks_that_faults_reach_are_not_listed_as_left_out():
    first, last = ends()
    network, inputs = ready(nn.Sequential(first, sl.LIF(3.0, tau_syn=2.0), last), X)
    assert list(network.left_out(inputs)) == ["1.tau_syn"]


def test_a_single_step_is_pointed_out_unless_it_was_asked_for(caplog):
    module, x = nn.Sequential(nn.Linear(4, 3), snn.Leaky(0.9, init_hidden=True)), torch.ones(5, 4)
    us.from_torch(module, steps=1).outputs(x)
    assert not caplog.text
    us.from_torch(module).outputs(x)
    assert "one time step only" in caplog.text


def test_a_module_written_for_one_batch_size_is_told_of_a_short_last_call():
    module = nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (8, -1)), nn.Linear(4, 3), snn.Leaky(0.9, init_hidden=True))
    with pytest.raises(us.InputError, match="pass batch_size="):
        us.from_torch(module, steps=2).outputs(torch.ones(16, 4))
    model = us.from_torch(module, steps=2, batch_size=8)
    assert model.outputs(torch.ones(16, 4)).shape == (16, 3)
    with pytest.raises(us.InputError, match="a multiple of 8 samples"):
        model.outputs(torch.ones(15, 4))
