from itertools import product

import numpy as np
import pytest
from sklearn.datasets import load_wine

import unscathed as us
from unscathed.models.encoders import SpikeEncoder
from unscathed.training.compact.ramp_votes import _Search
from unscathed.training.compact.trainer import build

X, y = load_wine(return_X_y=True)
# Ramp, class and twins. Ramp 0 votes twice for one class, and once for another.
VOTES = np.array([[0, 0, 2], [0, 0, 1], [3, 0, 1], [0, 1, 3], [5, 1, 1]])


@pytest.mark.parametrize("spacing", [1, 3])
def test_outputs_add_their_votes_and_twins_stand_in_for_each_other(spacing):
    ramps = SpikeEncoder.fit(X)
    network, encoder, _ = build(ramps, VOTES, 3, spacing)
    counts, inputs = ramps(X).counts.astype(int), network.prepare(encoder(X))
    expected = np.column_stack([2 * counts[:, 0] + counts[:, 3], counts[:, 0] + counts[:, 5], 0 * y])
    np.testing.assert_array_equal(network.respond(inputs), expected)
    single = [us.Damage((us.Edit("synapses", np.array([site]), "remove"),)) for site in range(8)]
    assert sum(np.array_equal(network.respond(inputs, damage), expected) for damage in single) == 5


def test_the_closed_form_equals_the_mean_over_every_damage():
    counts, levels, death = np.random.default_rng(0).integers(0, 11, (6, 4)), np.linspace(0, 1.3, 11), 0.3
    votes, labels = VOTES[:3], np.array([0, 1, 0, 1])
    signs, mean = np.where(labels == 0, -1, 1), 0
    for dead in map(np.array, product([False, True], repeat=4)):
        kept = [not dead[:2].all(), not dead[2], not dead[3]]
        mean += np.where(dead, death, 1 - death).prod() * np.exp(signs * (kept @ levels[counts[votes[:, 0]]]))
    effect = _Search(counts.astype(np.float32), labels, 2, levels, death).effect(votes)
    np.testing.assert_allclose(effect.sum(axis=0), signs * np.log(mean))


@pytest.mark.parametrize("budget", [1, 7, 50])
def test_the_budget_holds_and_every_input_is_used(budget):
    model = us.Compact(synapses=budget, random_state=0).fit(X, y).model_
    network = model.network
    assert len(network.weights) == budget
    assert network.weights.min() >= 0
    assert set(network.sources) == set(network.inputs) == set(range(model.encoder.width))


def test_a_budget_past_the_longest_delay_goes_to_twins():
    model = us.Compact(synapses=260, swaps=0, sharpness=0.05, random_state=0).fit(X[:130, :2], y[:130]).model_
    spikes, network = model.encode(X[:, :2]), model.network
    expected = np.zeros((len(X), 2), int)
    voters = dict(zip(zip(network.targets, network.delays, strict=True), network.sources, strict=True))
    for (target, _), source in voters.items():
        expected[:, target - len(network.inputs)] += spikes.counts[:, source]
    assert network.delays.max() == 127
    np.testing.assert_array_equal(network.run(spikes).counts, expected)


def test_training_under_damage_buys_twins_and_resilience():
    scores, twins = [], []
    for aware in ("synapse-dead:0", "synapse-dead:0.5"):
        model = us.Compact(aware=aware, random_state=0).fit(X, y).model_
        scores.append(us.sweep(model, X, y, rates=[0.5], trials=500).trials.query("rate > 0").score.mean())
        twins.append(50 - len(set(zip(model.network.targets, model.network.delays, strict=True))))
    assert twins[1] > twins[0] + 10
    assert scores[1] > scores[0] + 0.01
