"""What every trainer must do: the six built-in methods, and two that a user might write."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import unscathed as us
from unscathed.engines.network import Network
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Sites
from unscathed.faults.storage import Float
from unscathed.support import progress, threads
from unscathed.training import trainer as base
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.methods import METHODS, trainer_for
from unscathed.training.trainer import Learned, Trainer

X, y = load_iris(return_X_y=True)
DEAD = "synapse-dead:0.3"


@dataclass(frozen=True, eq=False)
class Centroids(Network):
    means: np.ndarray

    @property
    def sites(self):
        return Sites([us.Group("means", "synapse", self.means, Float("float64"))])

    def forward(self, inputs, damage):
        means = damaged(self.sites["means"], damage.edits).reshape(self.means.shape)
        return -((inputs[:, None] - means) ** 2).sum(axis=2)


class NearestMean(Trainer):
    """The smallest trainer: no settings, no encoder, and a network of its own."""

    method = "nearest-mean"

    def learn(self, data):
        return Centroids(np.array([data.X[data.y == label].mean(axis=0) for label in range(data.classes)]))


class LinearModule(Trainer):
    """A trainer with settings, which returns a wrapped module."""

    method = "linear"

    def __init__(self, steps=60, random_state=None):
        self.steps, self.random_state = steps, random_state

    def learn(self, data):
        layer, rows = torch.nn.Linear(data.X.shape[1], data.classes), torch.tensor(data.X).float()
        layer.weight.data = torch.tensor(data.checkpointer.rng("start").normal(0, 0.1, layer.weight.shape)).float()
        layer.bias.data.zero_()
        optimiser = torch.optim.Rprop(layer.parameters())
        for _ in range(self.steps):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(layer(rows), torch.tensor(data.y)).backward()
            optimiser.step()
        return us.from_torch(layer)


BUILT_IN = {
    "eons": us.EONS(generations=60, population=50, random_state=0),
    "reservoir": us.Reservoir(copies=40, random_state=0),
    "compact": us.Compact(synapses=18, swaps=0.5, random_state=0),
    "whetstone": us.Whetstone(warm_up=1, random_state=0),
    "slayer": us.Slayer(updates=60, random_state=0),
    "fixed-point": us.FixedPoint(width=16, epochs=20, pretraining_epochs=2, random_state=0),
}
ALL = BUILT_IN | {"own network": NearestMean(), "own module": LinearModule(random_state=0)}


@pytest.fixture(params=ALL)
def trainer(request):
    return clone(ALL[request.param])


@pytest.fixture(params=METHODS)
def built_in(request):
    return clone(BUILT_IN[request.param])


def learned(trainer):
    """The stored values of a fitted trainer's network, and its class scores on the training rows."""
    model = trainer.model_
    scores = model.decoder(model.network.respond(model.prepare(X)))
    return [group.values.tolist() for group in model.network.sites], scores.tolist()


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


def test_it_learns_text_labels_in_a_pipeline_and_is_scored_under_damage(trainer):
    pipeline, names = make_pipeline(StandardScaler(), trainer), np.array(["c", "a", "b"])[y]
    sound = cross_val_score(pipeline, X, names, cv=2).mean()
    resilient = cross_val_score(pipeline, X, names, cv=2, scoring=us.resilience_scorer(rate=0.8, omega=0)).mean()
    assert sound > 0.8 > resilient > 0.2


def test_gaps_text_wild_values_and_images_are_read_alike_in_training_and_after(trainer):
    table = pd.DataFrame(X).add_prefix("x").assign(size=np.where(X[:, 2] > 4.8, "large", "small"))
    table.iloc[::15, 0], table.iloc[7, 3] = np.nan, -1e9
    assert trainer.fit(table, y).score(table[table.columns[::-1]], y) > 0.85
    assert trainer.model_.limits
    assert trainer.fit(X.reshape(-1, 2, 2), y).score(X.reshape(-1, 2, 2), y) > 0.85


def test_rows_of_another_width_are_refused(trainer):
    with pytest.raises(us.InputError, match="takes 4 features"):
        trainer.fit(X, y).predict(X[:, :1])


def test_constant_features_and_tiny_data(trainer):
    assert len(trainer.fit(np.ones((4, 2)), [0, 1, 0, 1]).predict(np.zeros((3, 2)))) == 3
    assert set(trainer.fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.0], [1.0]])) <= {"no", "yes"}


def test_many_rows_in_order_of_class(trainer):
    rows = np.repeat(np.arange(150), 15)
    assert trainer.fit(X[rows], y[rows]).score(X, y) > 0.85


def test_the_seed_fixes_the_model_for_any_number_of_threads(built_in):
    found = []
    for count, seed in ((1, 0), (3, 0), (1, 1)):
        with threads.limited(count):
            found.append(learned(built_in.set_params(aware=DEAD, random_state=seed).fit(X, y)))
    assert found[0] == found[1] != found[2]
    assert built_in.model_.method == f"{built_in.method}+aware"


def test_a_fault_that_does_not_fit_is_refused(built_in):
    with pytest.raises(us.InputError, match="Faults that fit it"):
        built_in.set_params(aware="leak-shift:0.1").fit(X, y)


def test_every_setting_is_checked(built_in):
    for name in built_in.get_params():
        for value in ("many", -1):
            with pytest.raises(us.InputError):
                clone(built_in).set_params(**{name: value}).fit(X, y)


def test_the_model_file_keeps_the_answers(built_in, tmp_path):
    us.save(built_in.fit(X, np.array(["c", "a", "b"])[y]).model_, tmp_path / "model.safetensors")
    np.testing.assert_equal(us.load(tmp_path / "model.safetensors").predict(X), built_in.predict(X))


@pytest.mark.parametrize(
    ("method", "stage", "stop"),
    [
        ("eons", "evolution", 21),
        ("compact", "votes at 0.3", 21),
        ("whetstone", "training", 7),
        ("slayer", "training", 2),
        *(("fixed-point", stage, 2) for stage in ("Pre-training fc2", "Fine-tuning", "Retraining")),
    ],
)
def test_interrupted_training_goes_on_and_ends_the_same(method, stage, stop, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "Checkpointer", lambda seed, folder: Checkpointer(seed, folder, seconds=0))
    trainer, seen = clone(BUILT_IN[method]).set_params(aware=DEAD), []
    expected = learned(trainer.fit(X, y))

    def interrupt(title, done, total):
        if (title, done) == (stage, stop):
            raise KeyboardInterrupt

    with progress.watching(interrupt), pytest.raises(KeyboardInterrupt):
        trainer.fit(X, y, checkpoints=tmp_path)
    with progress.watching(lambda title, done, total: seen.append((title, done))):
        assert learned(trainer.fit(X, y, checkpoints=tmp_path)) == expected
    assert seen[0] == (stage, stop)


def test_checkpoints_of_other_training_are_not_taken_up(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "Checkpointer", lambda seed, folder: Checkpointer(seed, folder, seconds=0))
    trainer, other = clone(BUILT_IN["eons"]), (y + 1) % 3
    trainer.fit(X, y, checkpoints=tmp_path)
    assert learned(trainer.fit(X, other, checkpoints=tmp_path)) == learned(trainer.fit(X, other))


def test_an_instance_is_cloned_and_takes_settings():
    given = LinearModule(steps=5, random_state=3).fit(X, y)
    made = trainer_for(given, {"steps": 7})
    assert made.get_params() == {"steps": 7, "random_state": 3} and given.steps == 5 and not hasattr(made, "model_")


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (NearestMean(), {"aware": DEAD}, '"nearest-mean" cannot train against a fault'),
        (LinearModule(), {"step": 3}, 'Did you mean "steps"'),
        (NearestMean, {}, "a name or an instance"),
        (Trainer(), {}, "needs a name"),
    ],
)
def test_what_a_trainer_cannot_be_or_do_is_refused(method, settings, message):
    with pytest.raises(us.InputError, match=message):
        trainer_for(method, settings)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.nn.Linear(4, 3), "its network is a Linear"),
        (Learned(torch.nn.Linear(4, 3)), "its network is a Linear"),
        (Centroids(np.ones((2, 4))), "do not fit 3 classes"),
        (us.Model(Centroids(np.ones((3, 4))), classes=(2, 1, 0)), "follow the class numbers"),
    ],
)
def test_what_is_no_classifier_of_the_data_is_refused(returned, message, monkeypatch):
    monkeypatch.setattr(NearestMean, "learn", lambda self, data: returned)
    with pytest.raises(us.InputError, match=message):
        NearestMean().fit(X, y)
