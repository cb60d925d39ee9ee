from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.engines.torch.zoo import specimen
from unscathed.data.dataset import Dataset
from unscathed.engines.network import Network
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.engines.torch.samples import as_samples
from unscathed.engines.torch.scan import margins, scanning, undamaged
from unscathed.engines.torch.scan.graph import graph_of
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.formats.modules import from_torch
from unscathed.models.decoders import Votes
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.models.tasks.choice import TASKS

FAULTS = ("synapse-dead", "weight-stuck", "bit-flip,bits=6+24+31", "neuron-dead", "neuron-saturated")


def compare_with_brute_force(model, X, faults=FAULTS, most=25):
    """Returns how many predictions the faults changed, so that a test can tell that it saw some."""
    rng = np.random.default_rng(3)
    evaluator = Evaluator(model, Dataset(X, rng.integers(0, 3, len(X))))
    network, total = model.network, 0
    for fault in map(as_fault, faults):
        for group in filter(fault.fits, network.sites_on(evaluator.inputs)):
            variants = fault.single(group, np.sort(rng.permutation(group.size)[:most]))
            found = network.scan(evaluator.inputs, group, variants, evaluator.scorer)
            expected = Network.scan(network, evaluator.inputs, group, variants, evaluator.scorer)
            np.testing.assert_array_equal(found, expected, f"{fault} in {group.name}")
            total += expected.changed.sum()
    return total


def traced(model, X):
    runner = model.network.runner(model.prepare(X))
    with runner.lent():
        return graph_of(runner)


@pytest.mark.parametrize(
    "name", ["relu", "sigmoid", "convolutional", "residual", "pruned", "volume", "transposed", "float64"]
)
def test_the_shortcuts_equal_brute_force(name):
    module, X = specimen(name, 40)
    assert traced(from_torch(module), X) is not None
    assert compare_with_brute_force(from_torch(module), X) > 0


@pytest.mark.parametrize("name", ["branching", "recurrent", "transformer"])
def test_other_modules_give_the_same_answer(name):
    module, X = specimen(name, 20)
    assert compare_with_brute_force(from_torch(module), X, ["weight-stuck", "neuron-dead"], most=4) > 0


@pytest.mark.parametrize("name", ["relu", "convolutional"])
def test_clipping_is_part_of_the_scan(name):
    module, X = specimen(name, 40)
    model = from_torch(module)
    model = replace(model, network=model.network.clipped([model.prepare(X[:20])]))
    assert traced(model, X) is not None
    assert compare_with_brute_force(model, X, ["bit-flip,bits=25+31", "neuron-saturated"], most=10) > 0


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("name", ["sigmoid", "convolutional"])
def test_neurons_that_are_scaled_or_shifted_equal_brute_force(name, clipped):
    module, X = specimen(name, 40)
    model = from_torch(module)
    if clipped:
        model = replace(model, network=model.network.clipped([model.prepare(X[:2])]))
    evaluator, total = Evaluator(model, Dataset(X, np.arange(40) % 3)), 0
    for group in (each for each in evaluator.sites() if each.kind.is_signal):
        index = np.arange(group.size)[:70:2]
        variants = [Edit(group.name, index, "scale", -0.5), Edit(group.name, index, "add", np.sin(index) * 9)]
        arguments = evaluator.inputs, group, variants, evaluator.scorer
        np.testing.assert_array_equal(found := model.network.scan(*arguments), Network.scan(model.network, *arguments))
        total += found.changed.sum(axis=0)
    assert total.all()


@pytest.mark.parametrize(
    ("head", "task", "shape"),
    [
        (lambda: nn.Conv2d(3, 4, 3, padding="same", dilation=2), "classification", (6, 6)),
        (lambda: nn.ConvTranspose2d(3, 2, 2, stride=2), "regression", (2, 12, 12)),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(108, 1)), "classification", ()),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(108, 1), nn.Flatten(0)), "regression", ()),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_outputs_of_any_shape_take_the_shortcut(head, task, shape):
    torch.manual_seed(0)
    module, rng = nn.Sequential(nn.Conv2d(1, 3, (2, 3), padding="same"), nn.Tanh(), head()), np.random.default_rng(0)
    data = Dataset(rng.normal(size=(20, 1, 6, 6)), rng.integers(0, 2, (20, *shape)))
    evaluator, total = Evaluator(from_torch(module), data, task=TASKS[task]()), 0
    network = evaluator.model.network
    runner = network.runner(evaluator.inputs)
    for fault in map(as_fault, ("weight-stuck", "neuron-saturated")):
        for group in filter(fault.fits, evaluator.sites()):
            arguments = group, fault.single(group, np.arange(group.size)[:15]), evaluator.scorer
            with runner.lent():
                found = scanning.scan(runner, *arguments)
            expected = Network.scan(network, evaluator.inputs, *arguments)
            np.testing.assert_array_equal(found.changed, expected.changed)
            np.testing.assert_allclose(found.gained, expected.gained, atol=1e-3)
            total += expected.changed.sum()
    assert total


def test_an_exponent_bit_that_overflows_counts_as_changed():
    module, X = specimen("relu", 40)
    assert compare_with_brute_force(from_torch(module), X, ["bit-flip,bits=30"], most=60) > 0


def test_integer_storage_scans_every_value():
    module, X = specimen("relu", 40)
    model = from_torch(module, storage="int3")
    evaluator = Evaluator(model, Dataset(X, np.arange(40) % 3))
    group = evaluator.sites()["2.weight"]
    variants = as_fault("weight-random").single(group, np.arange(group.size))
    found = model.network.scan(evaluator.inputs, group, variants, evaluator.scorer)
    assert found.changed.shape == (56, 6) and found.changed.any()
    np.testing.assert_array_equal(
        found, Network.scan(model.network, evaluator.inputs, group, variants, evaluator.scorer)
    )


def test_samples_that_do_not_fit_in_memory_go_in_blocks(monkeypatch):
    monkeypatch.setattr(undamaged, "_KEPT", 0)
    monkeypatch.setattr(scanning, "_AT_ONCE", 3000)
    module, X = specimen("relu", 4200)
    assert compare_with_brute_force(from_torch(module), X, ["synapse-dead"], most=5) > 0


def test_a_module_that_mixes_samples_is_not_traced():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 3)

        def forward(self, x):
            return self.layer(x - x.mean(dim=0))

    assert traced(from_torch(Centred()), specimen("relu")[1]) is None


def test_a_users_hook_is_not_bypassed():
    module, X = specimen("relu", 40)
    module[2].register_forward_hook(lambda _, __, output: output.flip(1))
    assert compare_with_brute_force(from_torch(module), X, ["weight-stuck"]) > 0


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.sampled_from(["sigmoid", "step"]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_dense_networks_of_any_shape(widths, activation, votes, seed):
    rng, widths = np.random.default_rng(seed), [*widths, 6 if votes else 3]
    weights = tuple(2 * rng.normal(size=shape) for shape in zip(widths[1:], widths, strict=False))
    network = DenseNetwork(weights, tuple(rng.normal(size=n) for n in widths[1:]), activation, votes)
    model = Model(network, decoder=Votes(1 + votes))
    faults = ["weight-stuck", "neuron-dead", "neuron-saturated", "threshold-shift"]
    compare_with_brute_force(model, rng.normal(size=(30, widths[0])), faults, most=8)


@pytest.mark.parametrize("activation", [nn.Sigmoid, nn.Tanh])
def test_no_change_within_a_neurons_radius_changes_a_prediction(activation):
    torch.manual_seed(0)
    layers = [part for _ in range(3) for part in (nn.Linear(12, 12), activation())]
    module, X = nn.Sequential(*layers, nn.Linear(12, 3)).requires_grad_(False), torch.randn(300, 12)
    for layer in module[::2]:
        layer.weight *= 5
    module[-1].bias -= module(X).mean(dim=0)
    graph, samples = traced(from_torch(module), X), as_samples(X, "cpu")
    block, start = undamaged.UndamagedBlock(graph, samples, np.arange(300), True), graph.hooked["0"]
    radii = margins.neuron_radii(graph, block.clean, block.radii, start)
    assert (radii > 3 * block.radius(start)).float().mean() > 0.5

    def changed(factor):
        moved = module[:2](X) + factor * radii[:, :, None] * torch.eye(12)[:, None]
        return int((module[2:](moved).argmax(-1) != module(X).argmax(-1)).sum())

    assert [changed(factor) for factor in (-1, -0.5, 0.5, 1)] == [0] * 4 and changed(2) > 0
    assert compare_with_brute_force(from_torch(module), X.numpy(), ["weight-stuck"], most=144) > 0


def test_the_spectral_bound_is_above_the_norm_and_near_it():
    matrix = torch.randn(40, 70, generator=torch.Generator().manual_seed(0))
    exact = float(torch.linalg.matrix_norm(matrix, 2))
    assert exact <= margins._spectral_norm(matrix) <= 1.1 * exact


@pytest.mark.parametrize(("name", "count"), [("relu", 2), ("convolutional", 3), ("residual", 1), ("branching", 0)])
def test_reordering_a_chain_keeps_the_function(name, count):
    module, X = specimen(name)
    network = from_torch(module).network
    inputs = network.prepare(X)
    chains = network.chains(inputs)
    assert len(chains) == count
    for rows, columns, neurons in chains:
        order = np.roll(np.arange(network.sites[rows[0]].shape[0]), 1)
        values = {each: network.sites[each].values[order] for each in rows}
        for each in columns:
            old = network.sites[each].values
            values[each] = old.reshape(len(old), len(order), -1)[:, order].reshape(old.shape)
        moved, each = network.with_values(values), network.sites_on(inputs)[neurons].size // len(order)
        np.testing.assert_allclose(moved.respond(inputs), network.respond(inputs), atol=1e-4)
        before, after = (Damage((Edit(neurons, at * each + np.arange(each), "set", 1.0),)) for at in (order[0], 0))
        np.testing.assert_allclose(moved.respond(inputs, after), network.respond(inputs, before), atol=1e-4)
