"""The fixed-point method, stage by stage."""

from functools import cache

import numpy as np
import pytest
import torch

from unscathed.data.loading import load_data
from unscathed.data.speech.frames import Frames
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.faults.base import as_fault
from unscathed.formats.model_file import fingerprint
from unscathed.models.evaluator import Evaluator
from unscathed.support.errors import InputError
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.fixed_point.backpropagation import Backpropagation
from unscathed.training.fixed_point.pretraining import pretrain
from unscathed.training.fixed_point.quantising import Grid, least_squares_step
from unscathed.training.fixed_point.recipe import Recipe
from unscathed.training.fixed_point.trainer import FixedPoint

DIGITS = load_data("digits")
TRAIN, TEST = map(DIGITS.take, DIGITS.split(0))
SMALL = {"width": 48, "epochs": 12, "pretraining_epochs": 2, "random_state": 0}


@cache
def trained(**settings):
    return FixedPoint(**SMALL | settings).fit(TRAIN.X, TRAIN.y).model_


def accuracy(model, fault="synapse-dead", rate=0.0):
    evaluator = Evaluator(model, TEST)
    return evaluator.score(as_fault(fault).draw(evaluator.sites(), rate, np.random.default_rng(0), 20)).score.mean()


def recipe(**settings):
    return Recipe.suiting(100, FixedPoint(**settings).get_params())


def test_retraining_recovers_direct_quantisation():
    models = real, direct, retrained = [trained(stage=s, signal_bits=1) for s in ("float", "direct", "retrained")]
    assert [model.network.engine for model in models] == ["torch", "integer", "integer"]
    assert accuracy(real) > 0.94 < accuracy(retrained)
    assert 1 - Evaluator(retrained, TRAIN).clean_score < (1 - Evaluator(direct, TRAIN).clean_score) / 2
    assert accuracy(real, rate=0.5) < accuracy(real)


@pytest.mark.parametrize(
    "settings",
    [
        {"levels": 7, "signal_bits": 2, "unit_dropout": 0.2},
        {"levels": 15, "signal_bits": 8, "weight_dropout": 0.3, "pretraining_epochs": 0},
        {"optimiser": "sgd", "precision": "bfloat16"},
        {"aware": "bit-flip:0.01", "encoding": "sign-magnitude"},
    ],
)
def test_other_settings_learn(settings):
    model = trained(**settings)
    assert accuracy(model) > 0.9
    assert max(np.abs(codes).max() for codes in model.network.weights) == settings.get("levels", 3) // 2
    assert model.network.top == 2 ** settings.get("signal_bits", 3) - 1


@pytest.mark.parametrize("fault", ["synapse-dead", "neuron-random"])
def test_aware_training_loses_less(fault):
    aware = trained(aware=f"{fault}:0.3", epochs=24)
    assert accuracy(aware, fault, 0.3) > accuracy(trained(epochs=24), fault, 0.3) + 0.02


def test_a_float_network_learns_under_flipped_exponents():
    assert accuracy(trained(stage="float", aware="bit-flip:0.002")) > 0.8


@pytest.mark.parametrize("fault", ["bit-flip", "weight-random & neuron-random", "neuron-saturated"])
def test_training_computes_what_the_engine_does(fault):
    model, rng = trained(), np.random.default_rng(0)
    network, inputs, grid = model.network, model.encode(TEST.X), Grid.of(model.network)
    (damage,) = as_fault(fault).draw(network.sites.select(["*", "fc3.bias"]), 0.1, rng)
    weights = [codes * step for codes, step in zip(network.weights, grid.steps, strict=True)]
    biases = [codes * unit for codes, unit in zip(network.biases, grid.units, strict=True)]
    real = torch.from_numpy(inputs) * grid.input_step
    trainable = Backpropagation(DenseNetwork(weights, biases), lambda rows: real[rows], TEST.y, recipe(), grid)
    logits = trainable.logits(np.arange(len(inputs)), network.sites, damage, rng)
    exact = network.respond(network.prepare(inputs), damage) * grid.units[-1]
    # An accumulator of 0 lies exactly on the middle threshold, where a float sum may fall to either side.
    assert np.isclose(logits.detach(), exact, atol=0.6 * grid.units[-1]).all(axis=1).mean() > 0.85


@pytest.mark.parametrize("levels", [3, 7, 15])
def test_the_step_has_the_least_squared_error(levels):
    weights = np.random.default_rng(0).laplace(size=2000)

    def error(step):
        return ((np.rint(weights / step).clip(-(levels // 2), levels // 2) * step - weights) ** 2).sum()

    assert error(least_squares_step(weights, levels)) <= min(map(error, np.linspace(0.05, 4, 800))) * 1.0001


def test_a_boltzmann_machine_finds_the_direction_of_its_data():
    rng = np.random.default_rng(0)
    direction = rng.choice([-1.0, 1.0], 20)
    rows = torch.tensor(rng.choice([-1, 1], (1000, 1)) * direction + 0.3 * rng.normal(size=(1000, 20)))
    ((weights, _),) = pretrain(lambda at: rows[at], 1000, [20, 4], recipe(pretraining_epochs=10), Checkpointer(0))
    assert np.abs(weights @ direction / np.linalg.norm(weights, axis=1) / 20**0.5).max() > 0.95


def test_lazy_frames_train_like_their_array():
    rng = np.random.default_rng(0)
    frames = Frames(rng.normal(size=(200, 3)).astype(np.float32), np.tile([0, 199], (200, 1)), np.arange(200))
    trainer = FixedPoint(**SMALL | {"width": 8, "epochs": 2})
    lazy, whole = (trainer.fit(X, frames.features[:, 0] > 0).model_ for X in (frames, np.asarray(frames)))
    assert fingerprint(lazy) == fingerprint(whole)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_training_on_cuda():
    assert accuracy(trained(device="cuda", unit_dropout=0.1, aware="synapse-dead & neuron-dead:0.1")) > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"levels": 4}, "must be odd"),
        ({"signal_bits": 9}, "signal_bits must be"),
        ({"stage": "floats"}, 'Did you mean "float"'),
        ({"unit_dropout": 1}, "unit_dropout must be"),
        ({"stage": "direct", "aware": "synapse-dead:0.1"}, "skips the retraining"),
        ({"aware": "delay-shift:0.1"}, "needs synapses with delays"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        trained(**settings)
