"""What EONS, the reservoir and compact networks must all do."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris

import unscathed as us
from unscathed.data.dataset import Dataset
from unscathed.faults.base import as_fault
from unscathed.models.evaluator import Evaluator

X, y = load_iris(return_X_y=True)
DEAD = "synapse-dead:0.3"
QUICK = {
    "eons": us.EONS(generations=60, population=50, random_state=0),
    "reservoir": us.Reservoir(copies=40, random_state=0),
    "compact": us.Compact(synapses=18, swaps=0.5, random_state=0),
}


@pytest.fixture(params=QUICK)
def trainer(request):
    return clone(QUICK[request.param])


def damaged_accuracy(model, fault="synapse-dead", rate=0.3):
    evaluator = Evaluator(model, Dataset(X, y))
    return evaluator.score(as_fault(fault).draw(evaluator.sites(), rate, np.random.default_rng(0), 200)).score.mean()


def test_two_rows_are_enough(trainer):
    assert trainer.fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.0], [1.0]]).tolist() == ["no", "yes"]


@pytest.mark.parametrize("method", ["eons", "reservoir"])
def test_training_against_damage_helps(method):
    plain, aware = (clone(QUICK[method]).set_params(aware=a).fit(X, y).model_ for a in (None, DEAD))
    assert aware.method == f"{method}+aware"
    assert damaged_accuracy(aware) > damaged_accuracy(plain) + 0.05


@pytest.mark.parametrize("fault", ["weight-random", "delay-shift", "spike-drop", "bit-flip & synapse-dead"])
def test_any_fault_can_be_trained_against(trainer, fault):
    if isinstance(trainer, us.EONS):
        trainer.set_params(generations=15, population=30, copies=3)
    assert damaged_accuracy(trainer.set_params(aware=f"{fault}:0.05").fit(X, y).model_, fault, 0.05) > 0.55


def test_the_default_reservoir_is_the_papers():
    network = us.Reservoir(random_state=0).fit(X, y).model_.network
    assert (*network.size(), len(network.outputs), network.steps) == (124, 500, 4, 20, 1000)


def test_compact_spreads_its_votes_over_many_weak_features():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=900)
    X = rng.normal(size=(900, 120)) + 0.22 * rng.normal(size=(4, 120))[y]
    compact = us.Compact(random_state=0).fit(X[:600], y[:600])
    assert len(np.unique(compact.model_.encoder.feature)) >= 8
    assert compact.score(X[600:], y[600:]) > 0.35
