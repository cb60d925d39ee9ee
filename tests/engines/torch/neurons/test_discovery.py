"""Layers whose neurons are easy to miss or to mistake."""

import numpy as np
import pytest
import snntorch as snn
import torch
from norse.torch import LIF, LIFCell, LIFParameters
from torch import nn
from torch.nn import functional

import unscathed as us
from tests.engines.torch.zoo import draw, outputs_under, ready

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


def read(module, inputs=X, **options):
    network, prepared = ready(module, inputs, **options)
    groups = {g.name: g for g in network.sites_on(prepared) if not g.kind.is_weight}
    return groups, network.left_out(prepared)


def dead(name, index):
    return us.Damage((us.Edit(name, np.array(index), "remove"),))


class Experts(nn.Module):
    """The first input says which expert a sample goes to."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(4))

    def forward(self, x):
        outputs = x.new_zeros(len(x), 3)
        for number, expert in enumerate(self.experts):
            if (chosen := x[:, 0] == number).any():
                outputs[chosen] = expert(x[chosen])
        return outputs


ROUTED = torch.cat([torch.tensor([0.0] * 20 + [1] * 19 + [2])[:, None], X[:, 1:]], 1)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_experts_that_the_first_rows_skip_are_found(batch_size):
    module = Experts()
    groups, left_out = read(module, ROUTED, batch_size=batch_size)
    roles = [(f"experts.{n}.{at}", role) for n in range(3) for at, role in ((0, "hidden"), (2, "output"))]
    assert [(name, group.role) for name, group in groups.items()] == roles
    assert "never called" in left_out["experts.3.0"]
    model = us.from_torch(module, batch_size=batch_size)
    found = model.outputs(ROUTED, damage=dead("experts.2.0", [1, 3]))
    with torch.no_grad():
        module.experts[2][2].weight[:, [1, 3]] = 0
        np.testing.assert_allclose(found, module(ROUTED), atol=1e-6)
    with pytest.raises(us.InputError, match="cannot be matched to samples"):
        us.sweep(model, ROUTED, fault="neuron-random", only="experts.0.0", rates=[0.5], trials=1, jobs=1)


def test_experts_that_only_a_later_batch_uses_are_swept_alike():
    module = Experts()
    labels = module(ROUTED).argmax(1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ROUTED, labels), 8)
    options = {"fault": "neuron-saturated", "rates": [0.4], "trials": 4, "jobs": 1}
    whole, parts = (us.sweep(us.from_torch(module), *data, **options).trials for data in ((ROUTED, labels), (loader,)))
    assert whole["sites"][0] == 15
    assert whole[["sites", "altered", "changed"]].equals(parts[["sites", "altered", "changed"]])


def test_a_layer_whose_activation_depends_on_the_samples_is_not_half_cut():
    class Moody(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 3)

        def forward(self, x):
            return self.last((torch.relu if x[:, 0].max() < 1.5 else torch.tanh)(self.first(x)))

    with pytest.raises(us.InputError, match="would miss some calls"):
        us.from_torch(Moody()).outputs(ROUTED, damage=dead("first", [0]))


def test_a_functional_convolution_has_a_neuron_for_each_channel_and_position():
    class Filter(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(2, 1, 3, 3))

        def forward(self, x):
            return functional.conv2d(x, self.kernel)

    groups, _ = read(nn.Sequential(Filter(), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3)), torch.rand(4, 1, 5, 6))
    assert groups["0"].shape == (2, 3, 4)


def test_a_module_that_hands_out_a_weight_has_no_neurons():
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5, 4))

        def forward(self):
            return self.weight.tanh()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.holder, self.last = Holder(), nn.Linear(5, 3)

        def forward(self, x):
            return self.last(functional.linear(x, self.holder()))

    groups, left_out = read(Net())
    assert list(groups) == ["last"] and "holder" in left_out


def test_a_hand_written_recurrence_is_left_out():
    class Elman(nn.Module):
        def __init__(self):
            super().__init__()
            self.loop = nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            for _ in range(3):
                x = (x @ self.loop).tanh()
            return x

    groups, left_out = read(nn.Sequential(Elman(), nn.Linear(4, 3)))
    assert list(groups) == ["1"] and "back to its own weights" in left_out["0"]


@pytest.mark.parametrize("read_by", ["weights", "the caller"])
def test_spikes_that_nothing_reads_are_no_sites(read_by):
    class Voltages(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.cell, self.last = nn.Linear(4, 3), snn.Leaky(0.9), nn.Linear(3, 3)

        def forward(self, x):
            voltage = self.cell(self.first(x))[1]
            return self.last(voltage) if read_by == "weights" else voltage

    groups, left_out = read(Voltages(), steps=3)
    assert "cell" not in groups and "membranes" in left_out["cell"] and "cell.tau" in groups


def test_a_cell_at_two_sizes_has_neurons_thresholds_and_a_time_for_each():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.second, self.cell = nn.Linear(4, 6), nn.Linear(6, 3), LIFCell(LIFParameters(v_th=0.05))

        def forward(self, x, late=None):
            hidden, outer, total = None, None, 0
            for step in range(10):
                spikes, hidden = self.cell(self.first(x), hidden)
                spikes, outer = (late if late and step >= 6 else self.cell)(self.second(spikes), outer)
                total = total + spikes
            return total

    module = Shared()
    assert {name: group.shape for name, group in read(module)[0].items()} == {
        f"cell:{size}{part}": (size,) for size in (6, 3) for part in ("", ".threshold", ".tau")
    }
    damage = us.Damage((us.Edit("cell:3.threshold", np.arange(3), "scale", 4.0, (6, 10)),))
    expected = module(X, LIFCell(LIFParameters(v_th=0.2))).detach()
    assert not torch.equal(expected, module(X))
    np.testing.assert_array_equal(us.from_torch(module).outputs(X, damage=damage), expected)


def test_a_router_whose_first_output_is_not_used_and_neurons_between_bare_weights_are_listed():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(6, 4))

        def forward(self, x):
            scores = (x @ self.first).relu() @ self.second
            return scores, scores.softmax(-1)

    class Net(nn.Module):
        def __init__(self, used):
            super().__init__()
            self.used, self.router, self.last = used, Router(), nn.Linear(4, 3)

        def forward(self, x):
            return self.last(x * self.router(x)[self.used])

    groups, left_out = read(Net(0))
    assert "router" in groups and "not found" in left_out["router (inside)"]
    groups, left_out = read(Net(1))
    assert "router" not in groups and "first output" in left_out["router"]


def test_a_batch_that_an_expert_never_sees_takes_its_damage_in_any_process():
    network = us.from_torch(Experts()).network
    first = network.prepare(ROUTED[:20])
    clean = network.respond(first)
    np.testing.assert_array_equal(network.respond(first, dead("experts.2.0", [1])), clean)
    assert "experts.2.0" in network.sites_on(network.prepare_like(first, ROUTED[20:]))
    assert "experts.2.0" in network.sites_on(first)


@pytest.mark.parametrize("sequences", [False, True])
def test_one_cell_that_serves_two_layers_of_one_size_is_two_groups(sequences):
    class Net(nn.Module):
        def __init__(self, shared):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.second, self.last = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3)
            self.cell, self.twin = ((LIF if sequences else LIFCell)(LIFParameters(v_th=0.05)) for _ in range(2))
            self.twin = self.cell if shared else self.twin

        def forward(self, x):
            current, lower, upper, total = self.first(x.expand(10, -1, -1) if sequences else x), None, None, 0
            for _ in range(1 if sequences else 10):
                spikes, lower = self.cell(current, lower)
                spikes, upper = self.twin(self.second(spikes), upper)
                total = total + self.last(spikes)
            return total

    shared, apart = ready(Net(True), X), ready(Net(False), X)
    assert {"cell", "cell#2", "cell#2.tau"} < set(read(Net(True))[0])
    for fault in ("neuron-saturated,window=2:5", "threshold-shift,factor=3,window=4:9", "spike-drop"):
        one, other = (outputs_under(*each, draw(*each, fault, 0.5)) for each in (shared, apart))
        np.testing.assert_array_equal(one, other)
        assert not np.array_equal(one[0], shared[0].respond(shared[1]))
