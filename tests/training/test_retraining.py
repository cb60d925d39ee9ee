"""Retraining around a chip's defects, through each ability that a network can have."""

from dataclasses import dataclass, replace
from functools import cache
from types import MappingProxyType

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris, load_wine
from torch import nn

import unscathed as us
from tests.engines.event.reference import any_network, any_spikes
from tests.examples import example
from unscathed.data.dataset import Dataset
from unscathed.data.source import Batch, Source
from unscathed.engines.network import Network
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.faults.base import as_fault
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Sites
from unscathed.faults.storage import Float
from unscathed.models.decoders import Votes
from unscathed.models.evaluator import Evaluator
from unscathed.models.tasks.regression import Regression
from unscathed.training import hill_climb
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.gradient import defects
from unscathed.training.retraining import retrain

IRIS, WINE = load_iris(return_X_y=True), load_wine(return_X_y=True)


def retrained(model, X, y, damage):
    return retrain(Evaluator(model, Dataset(X, y)), damage, Checkpointer(0))


def accuracy(model, X, y, damage=None):
    return np.mean(model.predict(X, damage=damage) == y)


@cache
def trained(method):
    trainer = {
        "eons": us.EONS(generations=100),
        "reservoir": us.Reservoir(),
        "slayer": us.Slayer(updates=150),
        "fixed-point": us.FixedPoint(width=12, epochs=40),
    }[method]
    return trainer.set_params(random_state=0).fit(*IRIS).model_


@pytest.mark.parametrize("fault", ["synapse-dead", "weight-stuck"])
@pytest.mark.parametrize("method", ["eons", "reservoir", "slayer", "fixed-point"])
def test_a_damaged_chip_recovers(method, fault):
    model = trained(method)
    damages = as_fault(fault).draw(model.network.sites, 0.2, np.random.default_rng(0), 9)
    damage = sorted(damages, key=lambda damage: accuracy(model, *IRIS, damage))[2]
    repaired = retrained(model, *IRIS, damage)
    assert 1 - accuracy(repaired, *IRIS, damage) < (1 - accuracy(model, *IRIS, damage)) / 2
    np.testing.assert_equal(repaired.network.diagram, model.network.diagram)


@pytest.mark.parametrize("kind", ["fixed-point", "slayer"])
def test_the_function_that_is_descended_is_the_engines_own(kind):
    model, data = example(kind)
    network, inputs = model.network, model.prepare(data.X)
    (damage,) = as_fault("weight-random & neuron-random").draw(network.sites, 0.3, np.random.default_rng(0))
    (groups, forward), edits, rows = network.differentiable(inputs), damage.by_group(), np.array([41, 3, 17])
    values = {g.name: torch.tensor(damaged(g, edits.pop(g.name, ()))).float().requires_grad_() for g in groups}
    outputs = forward(rows, values, us.Damage(tuple(edit for each in edits.values() for edit in each)))
    np.testing.assert_array_equal(outputs.detach(), network.respond(inputs, damage)[rows])
    outputs[:, 0].sum().backward()
    assert all(each.grad.any() for each in values.values())


@pytest.mark.parametrize("seed", range(12))
def test_any_processor_keeps_valid_values_and_never_does_worse(seed, monkeypatch):
    monkeypatch.setattr(hill_climb, "_ROUNDS", 15)
    rng = np.random.default_rng(seed)
    model = us.Model(any_network(rng, steps=20))
    spikes, labels = np.asarray(any_spikes(rng, model.network, 30, 10)), rng.integers(0, 2, 30)
    (damage,) = as_fault(["synapse-dead", "threshold-shift"]).draw(model.network.sites, 0.3, rng)
    repaired = retrained(model, spikes, labels, damage)
    assert accuracy(repaired, spikes, labels, damage) >= accuracy(model, spikes, labels, damage)


def test_a_readout_is_refitted_on_rows_that_lack_a_class():
    X, y = (each[IRIS[1] != 1] for each in IRIS)
    assert accuracy(retrained(trained("reservoir"), X, y, us.Damage()), X, y) == 1


@pytest.mark.parametrize("kind", ["module", "int8", "softmax", "step"])
def test_descent_wins_back_what_defects_took(kind, monkeypatch):
    monkeypatch.setattr(defects, "_FEWEST_STEPS", 100)
    X, y = WINE
    X, rng = (X - X.mean(0)) / X.std(0), np.random.default_rng(0)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(13, 24), nn.ReLU(), nn.Linear(24, 3), *[nn.Softmax(1)] * (kind == "softmax"))
    model = us.from_torch(module, storage="int8" if kind == "int8" else None)
    if kind == "step":
        weights = rng.normal(size=(24, 13)) / 2, rng.normal(size=(12, 24)) / 2
        model = us.Model(DenseNetwork(weights, (np.zeros(24), np.zeros(12)), "step", True), decoder=Votes(4))
    before = module[0].weight.clone()
    model = retrained(model, X, y, us.Damage())
    (damage,) = as_fault(["weight-stuck", "neuron-dead"]).draw(model.network.sites_on(model.prepare(X)), 0.4, rng)
    repaired = retrained(model, X, y, damage)
    assert accuracy(model, X, y, damage) < 0.95 < 0.98 < accuracy(repaired, X, y, damage)
    assert torch.equal(module[0].weight, before)
    edit = damage.edits[0]
    old, new = (each.network.sites[edit.group] for each in (model, repaired))
    np.testing.assert_allclose(new.flat[edit.index], old.flat[edit.index], rtol=1e-6)
    assert old.span[0] - 1e-6 <= new.span[0] and new.span[1] <= old.span[1] + 1e-6


@dataclass(frozen=True, eq=False)
class Linear(Network):
    """A user's own network, with no ability beyond running."""

    weights: np.ndarray

    @property
    def sites(self):
        return Sites([us.Group("weights", "synapse", self.weights, Float("float64"))])

    def forward(self, inputs, damage):
        return inputs @ damaged(self.sites["weights"], damage.edits).reshape(self.weights.shape).T


class SearchedLinear(Linear):
    def with_values(self, values):
        return replace(self, **values)

    def value_ranges(self):
        return {"weights": (-3.0, 3.0)}


def test_a_network_without_an_ability_is_not_retrained():
    assert retrained(us.Model(Linear(np.eye(3, 4))), *IRIS, us.Damage()) is None


@pytest.mark.parametrize("kind", ["search", "descent"])
def test_a_regression_moves_a_dead_weight_to_its_twin(kind):
    X = np.random.default_rng(0).normal(size=(80, 2))[:, [0, 0, 1, 1]] * [1, 1, 1, 0]
    # The span of a module's weights limits them, so one weight that no input uses widens it.
    weights, layer = np.array([[0.5, 0.5, -2, 3]]), nn.Linear(4, 1, bias=False)
    layer.weight.data = torch.tensor(weights).float()
    model = us.Model(SearchedLinear(weights)) if kind == "search" else us.from_torch(layer)
    (group,) = model.network.sites.synapses()
    damage = us.Damage((us.Edit(group.name, np.array([0]), "remove"),))
    repaired = retrain(Evaluator(model, Dataset(X, X @ weights[0]), task=Regression()), damage, Checkpointer(0))
    np.testing.assert_allclose(repaired.network.sites[group.name].flat[1:3], [1, -2], atol=0.02)


@pytest.mark.parametrize("streams", [False, True])
def test_descent_reads_data_in_several_batches(streams):
    rows, labels = (each[np.random.default_rng(0).permutation(150)] for each in IRIS)

    class Batches(Source):
        name, test_rows, fold, y = "batches", None, MappingProxyType({}), labels

        def __len__(self):
            return len(labels)

        def batches(self):
            return (Batch(rows[at : at + 50], labels[at : at + 50], at, at + 50) for at in (0, 50, 100))

        def take(self, chosen):
            raise NotImplementedError

        fingerprint = "batches"

    Batches.streams, model = streams, trained("fixed-point")
    (damage,) = as_fault("weight-stuck & neuron-random").draw(model.network.sites, 0.3, np.random.default_rng(0))
    repaired = retrain(Evaluator(model, Batches()), damage, Checkpointer(0))
    assert accuracy(model, rows, labels, damage) < 0.8 < 0.9 < accuracy(repaired, rows, labels, damage)


def test_a_weights_defect_within_a_window_is_refused():
    damage = us.Damage((us.Edit("fc1.weight", np.arange(3), "remove", window=(2, 5)),))
    with pytest.raises(us.InputError, match="Leave the window out"):
        retrained(trained("slayer"), *IRIS, damage)


def test_a_search_on_a_sample_of_many_rows_repairs_a_regression():
    class Line(us.Network):
        def __init__(self, weights):
            self.weights = us.Group("weights", "synapse", weights)

        @property
        def sites(self):
            return [self.weights]

        def forward(self, inputs, damage):
            return inputs @ damage.values(self.weights).T

        def with_values(self, values):
            return Line(values["weights"])

        def value_ranges(self):
            return {"weights": (-3.0, 3.0)}

    # Both features are the same, so the sound weight can make up for the dead one.
    X = np.random.default_rng(0).normal(size=(3300, 1)).repeat(2, axis=1)
    dead = us.Damage((us.Edit("weights", np.array([0]), "remove"),))
    repaired = us.repair(us.Model(Line(np.ones((1, 2)))), X, 2 * X[:, 0], task="regression", defects=dead)
    assert repaired.outputs(np.ones((1, 2)), damage=dead)[0, 0] == pytest.approx(2, abs=0.01)
