from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_iris

import unscathed as us
from tests.engines.event.reference import any_network, any_spikes
from unscathed.faults.base import as_fault
from unscathed.models.decoders import Votes
from unscathed.training import event_repair
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.event_repair import retrain_with_defects
from unscathed.training.spike_margin import MARGIN, mean_credit

X, y = load_iris(return_X_y=True)


@pytest.mark.parametrize("fault", ["synapse-dead", "weight-stuck"])
@pytest.mark.parametrize("trainer", [us.EONS(generations=100, random_state=0), us.Reservoir(random_state=0)])
def test_a_damaged_chip_recovers(trainer, fault):
    model = trainer.fit(X, y).model_
    damages = as_fault(fault).draw(model.network.sites, 0.2, np.random.default_rng(0), 9)
    accuracies = [np.mean(model.predict(X, damage=damage) == y) for damage in damages]
    damage, before = damages[np.argsort(accuracies)[2]], np.sort(accuracies)[2]
    network, decoder = retrain_with_defects(model.network, model.decoder, model.encode(X), y, damage, Checkpointer(0))
    after = np.mean(replace(model, network=network, decoder=decoder).predict(X, damage=damage) == y)
    assert 1 - after < (1 - before) / 2
    for name in ("sources", "targets", "delays"):
        np.testing.assert_array_equal(getattr(network, name), getattr(model.network, name))


@pytest.mark.parametrize("seed", range(12))
def test_any_processor_keeps_valid_values_and_never_does_worse(seed, monkeypatch):
    monkeypatch.setattr(event_repair, "_ROUNDS", 15)
    rng = np.random.default_rng(seed)
    network = any_network(rng, steps=20)
    spikes, labels = any_spikes(rng, network, 30, 10), rng.integers(0, 2, 30)
    (damage,) = as_fault(["synapse-dead", "threshold-shift"]).draw(network.sites, 0.3, rng)
    repaired, _ = retrain_with_defects(network, Votes(), spikes, labels, damage, Checkpointer(0))
    old, new = (mean_credit(n.run(spikes, damage=damage).counts, labels, MARGIN) for n in (network, repaired))
    assert new >= old - 1e-12


def test_a_readout_is_refitted_on_rows_that_lack_a_class():
    model = us.Reservoir(random_state=0).fit(X, y).model_
    rows = y != 1
    _, decoder = retrain_with_defects(
        model.network, model.decoder, model.encode(X[rows]), y[rows], us.Damage(), Checkpointer(0)
    )
    np.testing.assert_array_equal(replace(model, decoder=decoder).predict(X[rows]), y[rows])
