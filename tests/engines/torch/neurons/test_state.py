"""Modules that keep state between calls, and neurons that a user has written."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import snntorch as snn
import torch
from torch import nn

import unscathed as us
from tests.engines.torch.spiking.faults import SAMPLES, STEPS, WIDTH, X, check, ends
from tests.engines.torch.test_module import portrait
from tests.engines.torch.zoo import ready


def own_class():
    """A new class each time, since a declaration lasts."""

    class OwnLIF(nn.Module):
        def __init__(self, recurrent=False):
            super().__init__()
            self.beta, self.v_th, self.v, self.last = 0.7, 0.9, 0.0, None
            self.loop = nn.Linear(WIDTH, WIDTH) if recurrent else None

        def forward(self, x):
            if self.loop and self.last is not None:
                x = x + self.loop(self.last.detach())
            self.v = self.beta * self.v + ((1 - self.beta) * 3 * x if self.loop else x)
            self.last = (self.v > self.v_th).float()
            self.v = self.v - self.last * self.v_th
            return self.last

        def clear(self):
            self.v, self.last = 0.0, None

    return OwnLIF


def own_network(**options):
    first, last = ends()
    return nn.Sequential(first, own_class()(**options), last)


def stepped(module):
    module[1].clear()
    with torch.no_grad():
        return sum(module(X[:, step]) for step in range(STEPS))


@pytest.mark.parametrize("earlier", [0, 1, 2, 5])
def test_state_in_a_plain_attribute_is_refused_or_reset(earlier):
    module = own_network()
    if earlier:
        module(X[:earlier, 0])
    left, before = module[1].v, portrait(module)
    with pytest.raises(us.InputError, match=r'"1\.v".*reset='):
        us.from_torch(module, stepwise=True).predict(X)
    found = us.from_torch(module, stepwise=True, batch_size=3, reset=lambda net: net[1].clear()).outputs(X)
    assert module[1].v is left and portrait(module) == before
    np.testing.assert_allclose(found, stepped(module), atol=1e-5)


def test_state_is_noticed_even_where_the_first_rows_stay_silent():
    module = own_network()
    module[1].v_th = 1e3
    with pytest.raises(us.InputError, match="keeps state"):
        us.from_torch(module, stepwise=True).predict(X)


def test_a_reset_that_misses_something_or_fails_is_refused():
    module = own_network()
    with pytest.raises(us.InputError, match=r'even after reset.*"1\.v"'):
        us.from_torch(module, stepwise=True, reset=lambda net: None).predict(X)
    with pytest.raises(us.InputError, match="reset raised AttributeError"):
        us.from_torch(module, stepwise=True, reset="forget").predict(X)


class Keeping(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.where, self.layer = where, nn.Linear(5, 3)
        self.box, self.states, self.count = SimpleNamespace(total=0), {"v": [torch.zeros(3)]}, 0
        self.register_buffer("seen", torch.zeros(3))
        self.cache = None

    def forward(self, x):
        y = self.layer(x)
        if self.where == "another object":
            y = self.box.total = self.box.total + y
        elif self.where == "containers":
            y = y + self.states["v"][0].add_(1)
        elif self.where == "a number":
            self.count += 1
            y = y * self.count
        elif self.where == "a record":
            self.count, self.latest = self.count + 1, y
            self.seen += y.sum(0)
        elif self.where == "a cache":
            self.cache = torch.arange(3.0) if self.cache is None else self.cache
            y = y + self.cache
        else:
            self.v = torch.zeros_like(y) if not hasattr(self, "v") or self.v.shape != y.shape else self.v.zero_()
            y = self.v.add_(y) * 1
        return y


@pytest.mark.parametrize("where", ["another object", "containers", "a number"])
def test_state_is_refused_wherever_it_is_kept(where):
    module = Keeping(where)
    with pytest.raises(us.InputError, match="keeps state"):
        us.from_torch(module).predict(X[:, 0])
    assert module.count == 0 and not module.states["v"][0].any()


@pytest.mark.parametrize("where", ["a record", "a cache", "cleared by itself"])
def test_what_is_no_state_is_not_refused(where):
    module = Keeping(where)
    expected = module(X[:, 0]).detach()
    np.testing.assert_allclose(us.from_torch(module).outputs(X[:, 0]), expected, atol=1e-6)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_declared_neuron_takes_every_fault(recurrent):
    module = own_network(recurrent=recurrent)
    cell, (first, last) = module[1], ends()
    settings = {"state": {"v": 0.0, "last": None}, "threshold": "v_th", "decay": "beta", "decay_input": recurrent}

    def reference(fault):
        voltage, sent, total = 0, None, 0
        for step in range(STEPS):
            slower, threshold = fault.factors("tau", step), 0.9 * fault.factors("threshold", step)
            current = first(X[:, step]) + (cell.loop(sent) if recurrent and step else 0)
            voltage = (1 - 0.3 / slower) * voltage + current * (0.9 if recurrent else 1) / slower
            spikes = (voltage > threshold).float()
            voltage, sent = voltage - spikes * threshold, fault.sent(spikes, step)
            total = total + last(sent)
        return total

    module(X[:2, 0])
    us.declare_neuron(type(cell), **settings)
    if recurrent:
        network, inputs = ready(module, X, stepwise=True)
        assert "1" not in network.sites_on(inputs) and "feedback=" in network.left_out(inputs)["1"]
        us.declare_neuron(type(cell), **settings, feedback="last")
    check(module, reference, "1", stepwise=True)


def test_a_declaration_reaches_another_process():
    module = own_network()
    us.declare_neuron(type(module[1]), state={"v": 0.0}, threshold="v_th")
    script = "import pickle, sys; model, X = pickle.load(sys.stdin.buffer); print(model.outputs(X).sum())"
    given = pickle.dumps((us.from_torch(module, stepwise=True), X.numpy()))
    printed = subprocess.run([sys.executable, "-c", script], input=given, capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(float(stepped(module).sum()), abs=1e-3)


def test_a_constant_that_the_neuron_does_not_read_or_take_is_no_site():
    class Careless(own_class()):
        unused = 2.0

        def forward(self, x):
            self.v = float(self.beta) * self.v + x
            return (self.v > 1).float()

    us.declare_neuron(Careless, state={"v": 0.0}, threshold="unused", decay="beta", decay_input=False)
    first, last = ends()
    network, inputs = ready(nn.Sequential(first, Careless(), last), X, stepwise=True)
    assert [group.name for group in network.sites_on(inputs) if group.name.startswith("1")] == ["1"]
    left_out = network.left_out(inputs)
    assert "does not compute with" in left_out["1.threshold"] and "value for each neuron" in left_out["1.tau"]


def test_a_declared_neuron_that_runs_a_whole_sequence():
    class Sequence(nn.Module):
        tau, v_th = 0.03, 0.3

        def forward(self, x):
            v, spikes = 0, []
            for current in x.unbind(1):
                v = v + (current - v) * 0.01 / self.tau
                spikes.append((v >= self.v_th).float())
                v = v * (1 - spikes[-1])
            return torch.stack(spikes, 1)

    def reference(fault):
        cell = Sequence()
        cell.tau, cell.v_th = 0.03 * fault.factors("tau", 0), 0.3 * fault.factors("threshold", 0)
        return sum(last(fault.sent(spikes, step)) for step, spikes in enumerate(cell(first(X)).unbind(1)))

    first, last = ends(2)
    module, settings = nn.Sequential(first, Sequence(), last), {"threshold": "v_th", "tau": "tau", "decay_input": True}
    us.declare_neuron(Sequence, **settings, dt=0.01)
    with pytest.raises(us.InputError, match="time_axis="):
        us.from_torch(module).predict(X)
    us.declare_neuron(Sequence, **settings, dt=0.01, time_axis=1)
    check(module, reference, "1", ["threshold in a window", "faster in a window"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decay": "beta"}, "decay_input"),
        ({"decay": "beta", "tau": "beta"}, "one of them"),
        ({"state": ["v"]}, "first value"),
        ({"threshold": 1.0}, "name of an attribute"),
        ({"threshold": "vth", "state": {"v": 0.0}}, 'Did you mean "v_th"'),
    ],
)
def test_a_bad_declaration_is_refused(settings, message):
    module = own_network()
    with pytest.raises(us.InputError, match=message):
        us.declare_neuron(type(module[1]), **settings)
        us.from_torch(module, stepwise=True).predict(X)


def test_spikes_of_an_undeclared_class_come_with_the_remedy():
    model = us.from_torch(own_network(), stepwise=True, reset=lambda net: net[1].clear())
    assert "declare_neuron" in model.network.left_out(model.prepare(X))["1"]
    with pytest.raises(us.InputError, match="declare_neuron"):
        us.sweep(model, X, fault="spike-drop", trials=1)


def test_a_layer_that_feeds_undeclared_spikes_is_not_taken_for_them():
    class Inline(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = ends()

        def forward(self, x):
            v, total = 0, 0
            for current in x.unbind(1):
                v = 0.7 * v + self.first(current)
                spikes = (v > 1).float()
                v, total = v - spikes, total + self.last(spikes)
            return total

    network, inputs = ready(Inline(), X)
    assert "first" not in network.sites_on(inputs) and "carries current" in network.left_out(inputs)["first"]


@pytest.mark.parametrize("spiking", [False, True])
def test_the_whole_check_takes_at_most_five_small_calls(spiking):
    (first, last), sizes = ends(), []
    module = nn.Sequential(first, snn.Leaky(0.9, init_hidden=True) if spiking else nn.ReLU(), last)
    module.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    network, inputs = ready(module, X[:, 0], steps=1)
    network.sites_on(inputs)
    # One whole pass finds the highest outputs.
    assert sizes.count(SAMPLES) == 1 and len(sizes) <= 6


def test_an_unchanged_module_is_not_checked_again():
    (first, last), sizes = ends(), []
    module = nn.Sequential(first, snn.Leaky(0.9, init_hidden=True), last)
    module.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    model = us.from_torch(module, steps=1)
    outputs = model.outputs(X[:, 0])
    sizes.clear()
    assert np.array_equal(model.outputs(X[:, 0]), outputs) and sizes == [2, SAMPLES]
    options = {"fault": "neuron-dead & leak-shift", "rates": [0.5], "trials": 2, "jobs": 1}
    again, fresh = (us.sweep(each, X[:, 0], **options).trials for each in (model, us.from_torch(module, steps=1)))
    assert again.equals(fresh)
    module[1] = own_class()()
    with pytest.raises(us.InputError, match="keeps state"):
        model.outputs(X[:, 0])


def test_a_reset_that_fails_only_after_a_call_is_named():
    def clear(module):
        if isinstance(module[1].v, torch.Tensor):
            module[1].v.no_such_method()

    first, last = ends()
    with pytest.raises(us.InputError, match="reset raised AttributeError"):
        us.from_torch(nn.Sequential(first, own_class()(), last), stepwise=True, reset=clear).outputs(X)


def test_a_result_names_the_layers_that_its_fault_misses(caplog):
    (first, last), options = ends(), {"rates": [0.5], "trials": 1, "jobs": 1}
    module = nn.Sequential(first, own_class()(), nn.Linear(WIDTH, WIDTH), snn.Leaky(0.9, init_hidden=True), last)
    model = us.from_torch(module, stepwise=True, reset=lambda each: setattr(each[1], "v", 0.0))
    for fault in ("threshold-shift", "spike-drop"):
        caplog.clear()
        (warning,) = us.sweep(model, X, fault=fault, **options).warnings
        assert warning.startswith('Outside the fault domain: "1": OwnLIF') and warning in caplog.text
    assert warning in us.scan(model, X, fault="threshold-shift", jobs=1).warnings
    for fault, only in (("synapse-dead", None), ("neuron-dead", None), ("threshold-shift", "3")):
        assert not us.sweep(model, X, fault=fault, only=only, **options).warnings
    assert us.sweep(model, X, fault="neuron-dead", **options).trials["sites"].max() == 2 * WIDTH


def test_leaks_are_selected_by_their_former_name_and_old_values_refused():
    first, last = ends()
    model = us.from_torch(nn.Sequential(first, snn.Leaky(0.9, init_hidden=True), last), stepwise=True)
    old, new = (us.sweep(model, X, fault="leak-shift", only=only, trials=1, jobs=1) for only in ("*.beta", "*.tau"))
    assert old.trials[["sites", "changed"]].equals(new.trials[["sites", "changed"]])
    with pytest.raises(us.InputError, match=r'is now "1\.tau"'):
        model.outputs(X, damage=us.Damage((us.Edit("1.beta", np.array([0]), "set", 0.5),)))
