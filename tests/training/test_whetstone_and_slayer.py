from functools import cache

import numpy as np
import pytest
import torch
from sklearn.base import clone

import unscathed as us
from unscathed.engines.layered.slayer.network import SlayerNetwork, SpikeResponse
from unscathed.faults.base import as_fault
from unscathed.models.evaluator import Evaluator
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.slayer.descent import DescentSettings, fit_counts
from unscathed.training.whetstone.sharpening import Sharpening, sharpened

BRIEF = {
    "whetstone": us.Whetstone(warm_up=1, random_state=0),
    "slayer": us.Slayer(updates=60, random_state=0),
}


@cache
def split(name):
    data = us.load_data(name)
    return tuple(map(data.take, data.split(0)))


@cache
def trained(trainer, name, **settings):
    rows = split(name)[0]
    return trainer(random_state=0, **settings).fit(rows.X, rows.y).model_


def under(model, rows, fault, rate):
    evaluator = Evaluator(model, rows)
    return evaluator.score(as_fault(fault).draw(evaluator.sites(), rate, np.random.default_rng(0), 40)).score.mean()


@pytest.mark.parametrize(("name", "counts"), [("iris", (680, 140)), ("wine", (860, 320)), ("cancer", (1000, 640))])
def test_defaults_learn_with_the_papers_synapse_counts(name, counts):
    for trainer, count in zip((us.Whetstone, us.Slayer), counts, strict=True):
        model = trained(trainer, name)
        assert model.network.size().synapses == count
        assert Evaluator(model, split(name)[1]).clean_score > 0.9


@pytest.mark.parametrize("trainer", [us.Whetstone, us.Slayer])
def test_aware_training_halves_the_loss(trainer):
    plain, aware, rows = (
        trained(trainer, "iris"),
        trained(trainer, "iris", aware="synapse-dead:0.3"),
        us.load_data("iris"),
    )
    losses = [Evaluator(plain, rows).clean_score - under(model, rows, "synapse-dead", 0.3) for model in (plain, aware)]
    assert losses[1] < losses[0] / 2


@pytest.mark.parametrize(
    ("method", "aware"),
    [
        ("whetstone", "bit-flip:0.01"),
        ("whetstone", "neuron-random & threshold-shift & weight-stuck:0.05"),
        ("slayer", "bit-flip:0.002"),
        ("slayer", "delay-shift & spike-drop & threshold-shift & neuron-saturated,window=2:6:0.1"),
    ],
)
def test_any_fault_can_be_trained_against(method, aware):
    rows = split("wine")[0]
    assert clone(BRIEF[method]).set_params(aware=aware).fit(rows.X, rows.y).score(rows.X, rows.y) > 0.85


@pytest.mark.parametrize("trainer", [us.Whetstone(warm_up=3), us.Slayer(updates=150)], ids=repr)
def test_many_classes_and_wide_layers(trainer):
    rng, y = np.random.default_rng(0), np.arange(1000) % 40
    X = rng.normal(size=(1000, 100)) + rng.normal(size=(40, 100))[y]
    assert trainer.set_params(random_state=0).fit(X[:800], y[:800]).score(X[800:], y[800:]) > 0.9


@pytest.mark.parametrize("method", BRIEF)
def test_deeper_networks(method):
    rows = split("wine")[0]
    trainer = clone(BRIEF[method]).set_params(hidden=[12, 8]).fit(rows.X, rows.y)
    assert [len(each) for each in trainer.model_.network.weights[:-1]] == [12, 8]
    assert trainer.score(rows.X, rows.y) > 0.85


@pytest.mark.parametrize(
    "trainer",
    [
        us.Whetstone(hidden=0),
        us.Whetstone(batch_norm="yes"),
        us.Whetstone(aware="delay-shift:0.1"),
        us.Slayer(steps=3),
        us.Slayer(true_rate=0.01),
        us.Slayer(tau_response=0),
        us.Slayer(device="cuda:99"),
    ],
    ids=repr,
)
def test_bad_settings_are_refused(trainer):
    with pytest.raises(us.InputError):
        trainer.fit(split("iris")[0].X, split("iris")[0].y)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("method", BRIEF)
def test_cuda_trains_and_agrees_with_the_cpu(method):
    rows = split("wine")[0]
    trainer = clone(BRIEF[method]).set_params(device="cuda", aware="synapse-dead & neuron-dead:0.1")
    predicted = trainer.fit(rows.X, rows.y).model_.predict(rows.X, device="cuda")
    assert np.mean(predicted == rows.y) > 0.85 and np.mean(predicted == trainer.predict(rows.X)) > 0.97


@pytest.mark.parametrize("batch_norm", [False, True])
def test_whetstone_ends_strictly_binary(batch_norm):
    model, rows = trained(us.Whetstone, "wine", batch_norm=batch_norm), split("wine")[1]
    signal = model.encode(rows.X)
    for weights, bias in zip(model.network.weights, model.network.biases, strict=True):
        signal = signal @ weights.T + bias >= 0.5
    np.testing.assert_equal(model.network.respond(model.prepare(rows.X)), signal)
    assert np.mean(signal.reshape(-1, 3, 10).sum(axis=2).argmax(axis=1) == rows.y) > 0.9


def test_the_activation_sharpens_into_a_step():
    sums = torch.tensor([0.0, 0.4, 0.5, 0.7, 2.0])
    np.testing.assert_allclose(sharpened(sums, 0.501), [0, 0.3, 0.5, 0.9, 1], atol=1e-6)
    assert sharpened(sums, 1).tolist() == [0, 0, 1, 1, 1]


def follow(losses):
    schedule, trace = Sharpening(layers=2, warm_up=2, batches=10), []
    for epoch in range(schedule.most_epochs):
        for _ in range(10):
            if not schedule.finished:
                schedule.after_batch()
        schedule.after_epoch(epoch, losses(epoch))
        trace.append(schedule.sharpness.round(2).tolist())
    return trace


def test_the_schedule_sharpens_in_order_and_pauses_when_the_loss_rises():
    trace = follow(lambda epoch: 1.0 if epoch < 4 else 2.0)
    assert [first for first, _ in trace[:9]] == [0, 0, 0, 0, 0.25, 0.25, 0.25, 0.5, 0.75]
    assert all(first == 1 for first, second in trace if second)


@pytest.mark.parametrize("losses", [lambda e: 0.5**e, lambda e: 2.0**e, lambda e: 0.0, lambda e: np.nan])
def test_the_schedule_always_ends(losses):
    assert follow(losses)[-1] == [1, 1]


def test_slayer_learns_a_task_that_only_delays_can_solve():
    # Each class is an order of two spikes. Neither alone makes an output fire, and as they come they are too
    # far apart to do so together. The weights stay as they are.
    spikes = np.zeros((2, 70, 4))
    spikes[0, 2, [0, 2]] = spikes[0, 16, [1, 3]] = spikes[1, 16, [0, 2]] = spikes[1, 2, [1, 3]] = 1
    weights = 5.5 * np.array([[1, 1, 0, 0], [0, 0, 1, 1]])
    network = SlayerNetwork((weights,), (np.zeros(4),), SpikeResponse(tau_response=5, tau_rho=0.3), 70)
    inputs = network.prepare(spikes)
    assert not network.respond(inputs).any()

    def fitted(delay_rate):
        settings = DescentSettings(200, 8, learning_rate=0, delay_rate=delay_rate, targets=(0.1, 0))
        return fit_counts(network, inputs, np.arange(2), settings, Checkpointer(0))

    np.testing.assert_equal(fitted(0.2).weights, network.weights)
    np.testing.assert_equal(fitted(0.2).respond(inputs) > 0, np.eye(2))
    assert not fitted(0).respond(inputs).any()


def test_slayer_reports_a_silent_layer(caplog):
    clone(BRIEF["slayer"]).fit(np.ones((10, 3)), np.arange(10) % 2)
    assert "layer fc1 is silent" in caplog.text


def test_slayer_takes_the_papers_code():
    X = np.array([[0.0], [0.01], [0.5], [1.0]])
    model = us.Slayer(span="range", spikes=10, updates=1).fit(X, [0, 0, 1, 1]).model_
    assert model.encode(X).counts.ravel().tolist() == [0, 1, 5, 10]
