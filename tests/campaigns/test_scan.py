import numpy as np
import pytest

import unscathed as us
from tests.examples import MAKERS, example
from unscathed.campaigns.scan import run as campaign
from unscathed.engines.single_faults import Effects
from unscathed.faults.base import as_fault
from unscathed.models.evaluator import Evaluator


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("name", ["synapse-dead", "bit-flip,bits=0-1", "neuron-saturated"])
def test_a_scan_is_each_fault_tried_alone(kind, name):
    model, data = example(kind)
    labels = np.roll(data.y, 1)
    found, fault, sites = (
        us.scan(model, data.X, labels, fault=name),
        as_fault(name),
        Evaluator(model, data).sites(),
    )
    for group, changed in found.changed.items():
        assert changed.shape[:-1] == sites[group].shape
        for site in range(0, sites[group].size, 5):
            for variant, edit in enumerate(fault.single(sites[group], np.array([site]))):
                predicted = model.predict(data.X, damage=us.Damage((edit,)))
                at = (*np.unravel_index(site, sites[group].shape), variant)
                assert changed[at] == np.sum(predicted != data.y)
                assert found.accuracy_change[group][at] == pytest.approx(
                    np.mean(predicted == labels) - np.mean(data.y == labels)
                )


@pytest.mark.parametrize("mistake", [np.zeros_like, lambda counts: counts[::-1], lambda counts: counts + (counts > 2)])
def test_a_wrong_shortcut_gives_way_to_whole_runs(mistake, tmp_path, monkeypatch, caplog):
    model, data = example("dense")
    right, protected, shortcut = us.scan(model, data), us.protect(model, data, budget=0.5), type(model.network).scan
    assert "differs from whole runs" not in caplog.text
    monkeypatch.setattr(type(model.network), "scan", lambda *given: Effects(*map(mistake, shortcut(*given))))
    np.testing.assert_equal(us.scan(model, data, out=tmp_path).changed, right.changed)
    np.testing.assert_equal(us.read_results(tmp_path).gained, right.gained)
    assert "differs from whole runs" in caplog.text
    if mistake is np.zeros_like:
        np.testing.assert_equal(us.protect(model, data, budget=0.5).protection.sites, protected.protection.sites)


def test_a_sample_agrees_with_the_whole():
    whole, some = (us.scan(*example("event"), fault="weight-random", margin=margin) for margin in (None, 0.05))
    tried = some.changed["synapses"] >= 0
    assert tried.shape == (47, 254) and tried.sum() == 373
    np.testing.assert_array_equal(some.changed["synapses"][tried], whole.changed["synapses"][tried])
    row = some.table().iloc[0]
    assert row["low"] < whole.table()["critical"][0] < row["high"]


def test_an_interrupted_scan_goes_on(tmp_path, monkeypatch):
    whole, run_block, sites = us.scan(*example("event")), campaign._run_block, []

    def counting(shared, block):
        sites.append(len(block.sites))
        if len(sites) == 3:
            sites[-1] = 0
            raise KeyboardInterrupt
        return run_block(shared, block)

    monkeypatch.setattr(campaign, "_run_block", counting)
    with pytest.raises(KeyboardInterrupt):
        us.scan(*example("event"), out=tmp_path)
    for _ in range(2):
        np.testing.assert_array_equal(
            us.scan(*example("event"), out=tmp_path).changed["synapses"], whole.changed["synapses"]
        )
    assert sum(sites) == 47


@pytest.mark.parametrize("margin", [None, 0.1])
def test_shards_merge(tmp_path, margin):
    options = {"fault": "bit-flip", "margin": margin}
    for shard in (0, 1):
        us.scan(*example("dense"), **options, out=tmp_path / str(shard), shard=f"{shard}/2")
    merged, whole = us.read_results(tmp_path / "0", tmp_path / "1"), us.scan(*example("dense"), **options)
    np.testing.assert_equal(merged.changed, whole.changed)
    assert merged.critical["site"].tolist() == whole.critical["site"].tolist()


def test_a_fault_without_a_list_of_values_is_refused():
    with pytest.raises(us.InputError, match="no finite list"):
        us.scan(*example("dense"), fault="weight-random")


def test_the_worst_case_is_worse_than_chance():
    model, data = example("dense")
    found = us.worst_case(model, data, faults=4)
    edits = [us.Edit(row.group, np.array([row.site]), "remove") for row in found[1:].itertuples()]
    held_out = data.take(data.split()[1])
    last = found.iloc[-1]
    assert last["accuracy"] == np.mean(model.predict(held_out.X, damage=us.Damage(tuple(edits))) == held_out.y)
    assert last["accuracy"] < last["low"]
