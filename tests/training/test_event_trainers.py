"""What EONS, the reservoir and compact networks must all do."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import unscathed as us
from unscathed.data.dataset import Dataset
from unscathed.faults.base import as_fault
from unscathed.formats.tennlab import to_tennlab
from unscathed.models.evaluator import Evaluator
from unscathed.support import progress, threads
from unscathed.training import trainer as base
from unscathed.training.checkpoints import Checkpointer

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


@pytest.mark.parametrize(
    "check",
    [
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_estimators_unfitted",
        "check_estimators_fit_returns_self",
        "check_estimators_overwrite_params",
        "check_dont_overwrite_parameters",
        "check_estimators_pickle",
        "check_estimators_dtypes",
        "check_fit_idempotent",
        "check_n_features_in",
        "check_methods_subset_invariance",
        "check_methods_sample_order_invariance",
        "check_fit2d_1feature",
    ],
)
def test_the_scikit_learn_contract(trainer, check):
    getattr(estimator_checks, check)(type(trainer).__name__, trainer)


def test_it_learns_inside_a_pipeline(trainer):
    names = np.array(["a", "b", "c"])[y]
    assert cross_val_score(make_pipeline(StandardScaler(), trainer), X, names, cv=3).mean() > 0.85


def test_the_seed_fixes_the_model_for_any_number_of_threads(trainer):
    models = []
    for count, seed in ((1, 0), (3, 0), (1, 1)):
        with threads.limited(count):
            models.append(to_tennlab(trainer.set_params(aware=DEAD, random_state=seed).fit(X, y).model_))
    assert models[0] == models[1] != models[2]


def test_constant_features_and_tiny_data(trainer):
    assert len(trainer.fit(np.ones((4, 2)), [0, 1, 0, 1]).predict(np.zeros((3, 2)))) == 3
    assert trainer.fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.0], [1.0]]).tolist() == ["no", "yes"]


def test_many_rows_in_order_of_class(trainer):
    rows = np.repeat(np.arange(150), 20)
    assert trainer.fit(X[rows], y[rows]).score(X, y) > 0.85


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


def test_a_fault_that_does_not_fit_is_refused(trainer):
    with pytest.raises(us.InputError, match="Faults that fit it"):
        trainer.set_params(aware="leak-shift:0.1").fit(X, y)


def test_every_setting_is_checked(trainer):
    for name in trainer.get_params():
        for value in ("many", -1):
            with pytest.raises(us.InputError):
                clone(trainer).set_params(**{name: value}).fit(X, y)


@pytest.mark.parametrize("method", ["eons", "compact"])
def test_interrupted_training_goes_on_and_ends_the_same(method, tmp_path, monkeypatch):
    trainer, rounds = clone(QUICK[method]).set_params(aware=DEAD), []
    expected = to_tennlab(trainer.fit(X, y).model_)
    monkeypatch.setattr(base, "Checkpointer", lambda seed, folder: Checkpointer(seed, folder, seconds=0))

    def interrupt(title, done, total):
        if done == 21:
            raise KeyboardInterrupt

    with progress.watching(interrupt), pytest.raises(KeyboardInterrupt):
        trainer.fit(X, y, checkpoints=tmp_path)
    with progress.watching(lambda title, done, total: rounds.append(done)):
        assert to_tennlab(trainer.fit(X, y, checkpoints=tmp_path).model_) == expected
    assert rounds[0] == 21


def test_checkpoints_of_other_training_are_not_taken_up(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "Checkpointer", lambda seed, folder: Checkpointer(seed, folder, seconds=0))
    trainer, other = clone(QUICK["eons"]), (y + 1) % 3
    trainer.fit(X, y, checkpoints=tmp_path)
    assert to_tennlab(trainer.fit(X, other, checkpoints=tmp_path).model_) == to_tennlab(trainer.fit(X, other).model_)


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
