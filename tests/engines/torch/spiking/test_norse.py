"""Norse's neurons, against the same faults put into Norse by hand."""

from functools import cache

import norse.torch as norse
import pytest
import torch
from norse.torch.functional import reset
from norse.torch.module import iaf, lif_refrac
from torch import nn

from tests.engines.torch.spiking.faults import STEPS, WIDTH, X, check, ends

ONE = torch.tensor(1.0)


def lif(theta=ONE, slower=ONE):
    return norse.LIFParameters(tau_mem_inv=250 / slower, v_th=0.6 * theta, v_leak=torch.tensor(0.1), v_reset=-0.2 * ONE)


def box(method):
    return lambda theta=ONE, slower=ONE: norse.LIFBoxParameters(250 / slower, v_th=0.2 * theta, reset_method=method)


def simple(kind):
    return lambda theta=ONE, slower=ONE: kind(tau_mem_inv=250 / slower, v_th=0.6 * theta)


def refractory(theta=ONE, slower=ONE):
    return norse.LIFRefracParameters(lif(theta, slower), torch.tensor(2.0))


# The cell, the module that runs a sequence of it, and their parameters.
KINDS = {
    "LIF": (norse.LIFCell, norse.LIF, lif),
    "LIFBox": (norse.LIFBoxCell, None, box(reset.reset_value)),
    "LIFBox, subtracting": (norse.LIFBoxCell, None, box(reset.reset_subtract)),
    "IAF": (iaf.IAFCell, iaf.IAF, lambda theta=ONE, slower=ONE: iaf.IAFParameters(v_th=theta)),
    "LIFAdEx": (norse.LIFAdExCell, norse.LIFAdEx, simple(norse.LIFAdExParameters)),
    "LIFEx": (norse.LIFExCell, norse.LIFEx, simple(norse.LIFExParameters)),
    "LSNN": (norse.LSNNCell, norse.LSNN, simple(norse.LSNNParameters)),
    "LIFRefrac": (norse.LIFRefracCell, None, refractory),
    "LI": (norse.LICell, norse.LI, lambda theta=ONE, slower=ONE: norse.LIParameters(tau_mem_inv=250 / slower)),
    "LIFRecurrent": (norse.LIFRecurrentCell, norse.LIFRecurrent, lif),
    "LSNNRecurrent": (norse.LSNNRecurrentCell, norse.LSNNRecurrent, simple(norse.LSNNParameters)),
    "LIFRefracRecurrent": (norse.LIFRefracRecurrentCell, lif_refrac.LIFRefracRecurrent, refractory),
}


@pytest.mark.parametrize("kind", KINDS)
def test_cells_and_sequences(kind):
    (cell_class, sequence_class, parameters), (first, last) = KINDS[kind], ends(4 if "LSNN" in kind else 1)

    def make(layer_class):
        torch.manual_seed(1)
        if "Recurrent" not in kind:
            return layer_class(p=parameters())
        layer = layer_class(WIDTH, WIDTH, p=parameters())
        layer.input_weights.data = torch.eye(WIDTH)
        return layer

    @cache
    def reference(fault):
        cell, state, total = make(cell_class), None, 0
        for step in range(STEPS):
            cell.p = parameters(fault.factors("threshold", step), fault.factors("tau", step))
            if "LSNN" in kind and step:
                # It fires at its state b, whose resting level has moved.
                change = fault.factors("threshold", step) - fault.factors("threshold", step - 1)
                state = state._replace(b=state.b + 0.6 * change)
            spikes, state = cell(first(X[:, step]), state)
            sent = fault.sent(spikes, step)
            if kind == "LIFRefracRecurrent":
                state = state._replace(lif=state.lif._replace(z=sent))
            elif "Recurrent" in kind:
                state = state._replace(z=sent)
            total = total + last(sent)
        return total

    without = {"IAF": ["tau"], "LI": ["threshold", "random", "drop"]}.get(kind, [])
    check(norse.SequentialState(first, make(cell_class), last), reference, "1", without, stepwise=True)
    if sequence_class:
        check(norse.SequentialState(first, make(sequence_class), last), reference, "1", without, time_first=True)


def test_a_cell_that_is_lifted_over_time():
    first, last = ends()

    def reference(fault):
        state, total = None, 0
        for step in range(STEPS):
            cell = norse.LIFCell(lif(fault.factors("threshold", step), fault.factors("tau", step)))
            spikes, state = cell(first(X[:, step]), state)
            total = total + last(fault.sent(spikes, step))
        return total

    module = nn.Sequential(norse.Lift(norse.SequentialState(first, norse.LIFCell(lif()), last)))
    check(module, reference, "0.lifted_module.1", time_first=True)
