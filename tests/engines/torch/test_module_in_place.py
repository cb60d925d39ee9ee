"""Modules that write to tensors in place, read a weight twice or use a layer twice."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import unscathed as us
from tests.engines.torch.zoo import outputs_under, plain_outputs, ready
from unscathed.data.dataset import Dataset
from unscathed.engines.torch.scan import scanning
from unscathed.faults.damage import Damage, Edit
from unscathed.models.evaluator import Evaluator

X = 3 * torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


class Layers(nn.Module):
    """Four layers, wired by the function `wiring`."""

    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.skip, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.wiring = wiring
        self.head.bias.data.zero_()

    def forward(self, x):
        return self.head(self.wiring(self, x))


class BasicBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(2, 3, 3, 2, 1, bias=False), nn.BatchNorm2d(3)
        self.conv2, self.bn2 = nn.Conv2d(3, 3, 3, 1, 1, bias=False), nn.BatchNorm2d(3)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Sequential(nn.Conv2d(2, 3, 1, 2, bias=False), nn.BatchNorm2d(3))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


def dead_by_hand(module, X, name):
    """How many predictions change when each weight of one tensor is 0."""
    twin, clean = deepcopy(module), plain_outputs(module, X).argmax(1)
    weights, changed = twin.get_parameter(name).data.view(-1), []
    for site, weight in enumerate(weights.tolist()):
        weights[site] = 0
        changed.append(np.count_nonzero(plain_outputs(twin, X).argmax(1) != clean))
        weights[site] = weight
    return changed


def dead(evaluator, name):
    group = evaluator.logical_sites()[name]
    return group, [Edit(name, np.arange(group.size), "remove")], evaluator.scorer


def evaluator_of(model, X):
    return Evaluator(model, Dataset(X.numpy(), np.arange(len(X)) % 3))


COMPILED = torch.jit.CompilationUnit("def turned(w):\n    return w.t() + 0.0\n")

SECOND_READS = {
    "product": lambda m, x: m.a(x).relu() @ m.a.weight,
    "transpose": lambda m, x: functional.linear(m.a(x).relu(), m.a.weight.t()),
    "parameters": lambda m, x: m.a(x).relu() @ next(m.parameters()).t(),
    "number": lambda m, x: m.a(x).relu() - 9 * next(m.parameters()).tolist()[0][0],
    "compiled": lambda m, x: m.a(x).relu() @ COMPILED.turned(m.a.weight),
}


@pytest.mark.parametrize("read", SECOND_READS)
@pytest.mark.parametrize("kept", ["as it is", "as int8", "as new values"])
def test_a_scan_follows_a_weight_that_is_read_twice(read, kept):
    module = Layers(SECOND_READS[read])
    for layer in module.children():
        step = layer.weight.data.abs().max() / 127
        layer.weight.data = (layer.weight.data / step).round() * step
    model = us.from_torch(module, storage="int8-per-tensor" if kept == "as int8" else None)
    if kept == "as new values":
        model = replace(model, network=model.network.with_values({"a.weight": module.a.weight.detach().numpy()}))
    evaluator, expected = evaluator_of(model, X), dead_by_hand(module, X, "a.weight")
    assert model.network.scan(evaluator.inputs, *dead(evaluator, "a.weight")).changed[:, 0].tolist() == expected
    assert any(expected)


def test_a_basic_block_keeps_the_scans_shortcut():
    torch.manual_seed(0)
    module, images = nn.Sequential(BasicBlock(), nn.Flatten(), nn.Linear(12, 3)), 3 * torch.randn(30, 2, 4, 4)
    evaluator = evaluator_of(us.from_torch(module), images)
    runner = evaluator.model.network.runner(evaluator.inputs)
    for name in ("0.conv1.weight", "0.conv2.weight", "0.downsample.0.weight", "0.bn2.weight"):
        with runner.lent():
            effects = scanning.scan(runner, *dead(evaluator, name))
        assert effects.changed[:, 0].tolist() == dead_by_hand(module, images, name) and effects.changed.any()
    with runner.lent():
        assert all(scanning.scan(runner, *dead(evaluator, name)) for name in ("0.conv1", "0.conv2", "0.downsample.0"))


def in_place(m, x):
    x = m.a(x)
    x.relu_()
    x += m.b(x.clone())
    out = m.skip(x)
    out *= 2
    return out.tanh_()


def out_of_place(m, x):
    x = m.a(x).relu()
    return (m.skip(x + m.b(x)) * 2).tanh()


def test_writing_in_place_changes_no_result():
    results = []
    for wiring in (in_place, out_of_place):
        model, y = us.from_torch(Layers(wiring)), np.arange(len(X)) % 3
        clipped = replace(model, network=model.network.clipped([model.prepare(X[:3])]))
        sweeps = [
            us.sweep(each, X, y, fault=fault, rates=[0.3], trials=5, per_layer=True, jobs=1).trials["changed"].tolist()
            for each in (model, clipped)
            for fault in ("weight-stuck", "neuron-saturated")
        ]
        scans = [us.scan(each, X, y, jobs=1).changed["a.weight"].tolist() for each in (model, clipped)]
        results.append([*sweeps, *scans])
    assert results[0] == results[1] and all(map(np.any, results[0]))


def test_training_takes_gradients_through_a_damaged_in_place_activation():
    module, twin = Layers(in_place), Layers(out_of_place)
    with us.under_damage(module, "neuron-dead", 0.5, 0, only="a", inputs=X) as damage:
        module(X).square().sum().backward()
    alive = torch.ones(4)
    alive[damage.edits[0].index] = 0
    twin.a.register_forward_hook(lambda _, __, sums: sums * alive)
    twin(X).square().sum().backward()
    torch.testing.assert_close([each.grad for each in module.parameters()], [each.grad for each in twin.parameters()])
    assert not alive.all()


def test_an_activation_with_an_out_argument_is_damaged():
    def wiring(m, x):
        torch.sigmoid(m.a(x), out=x)
        return x

    module = Layers(wiring).requires_grad_(False)
    found = outputs_under(*ready(module, X), [Damage((Edit("a", np.array([1]), "remove"),))])
    module.head.weight[:, 1] = 0
    np.testing.assert_allclose(found[0], plain_outputs(module, X.clone()), atol=1e-6)


def test_inference_mode_hides_no_write():
    module, damage = Layers(in_place), Damage((Edit("a", np.arange(4), "remove"),))
    with torch.inference_mode():
        (found,) = outputs_under(*ready(module, X), [damage])
    module.a.weight.data.zero_(), module.a.bias.data.zero_()
    np.testing.assert_allclose(found, plain_outputs(module, X), atol=1e-6)


def test_a_convolution_at_two_sizes_has_neurons_for_each():
    torch.manual_seed(0)
    conv, images = nn.Conv2d(2, 2, 3, padding=1), torch.randn(5, 2, 4, 4)
    module = nn.Sequential(conv, nn.ReLU(), nn.MaxPool2d(2), conv, nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))
    network, inputs = ready(module, images)
    shapes = {group.name: group.shape for group in network.sites_on(inputs) if group.kind == "neuron"}
    assert shapes == {"0": (2, 4, 4), "0:2x2x2": (2, 2, 2), "6": (3,)}
    found = network.respond(inputs, Damage((Edit("0:2x2x2", np.array([5]), "remove"),)))
    module[6].weight.data[:, 5] = 0
    np.testing.assert_allclose(found, plain_outputs(module, images), atol=1e-6)


def test_the_layer_that_runs_last_holds_the_outputs_even_if_it_also_ran_first():
    twice = nn.Linear(4, 4)
    network, inputs = ready(nn.Sequential(twice, nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), twice), X)
    assert [network.sites_on(inputs)[name].role for name in ("0", "2")] == ["output", "hidden"]
