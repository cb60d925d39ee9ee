import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import unscathed as us
from tests.examples import MAKERS, example
from unscathed.cli import main
from unscathed.faults.base import as_fault
from unscathed.hardening.placement import placed
from unscathed.hardening.protect import most_worth
from unscathed.hardware.redundancy import TripleRedundancy
from unscathed.models.evaluator import Evaluator
from unscathed.training.methods import train


@pytest.mark.parametrize("kind", MAKERS)
def test_protection_keeps_its_budget_and_the_clean_answers(kind, tmp_path):
    model, data = example(kind)
    protected = us.protect(model, data, budget=0.5, clip=False)
    assert 1.4 * model.bits < protected.bits <= 1.5 * model.bits
    np.testing.assert_array_equal(protected.predict(data.X), data.y)
    for name, changed in us.scan(protected, data).changed.items():
        assert not changed.ravel()[protected.protection.sites.get(name, [])].any()
    if kind != "module":
        us.save(protected, tmp_path / "model.safetensors")
        trials = [
            us.sweep(m, data, rates=[0.3], trials=5).trials
            for m in (protected, us.load(tmp_path / "model.safetensors"))
        ]
        assert trials[0].equals(trials[1])
        assert (
            trials[0]["sites"][0]
            == sum(len(each) * 2 for each in protected.protection.sites.values()) + model.network.size().synapses
        )


def rivals(data, split):
    """A reservoir's accuracy with random sites protected, with its largest weights, and with our choice."""
    model = train(us.Reservoir(random_state=split), data, split)
    (group,) = model.network.sites.synapses()

    def protecting(worth):
        return replace(
            model,
            hardware=TripleRedundancy(most_worth([group], {group.name: worth}, "triple", 0.4 * model.bits)),
        )

    models = {
        "random": protecting(np.random.default_rng(0).random(group.size)),
        "largest": protecting(np.abs(group.flat)),
        "ours": us.protect(model, data, budget=0.4),
    }
    return us.sweep(models, data, rates=[0.1], trials=200).summary["accuracy"]


def test_protection_beats_random_sites_and_the_largest_weights():
    random, largest, ours = np.mean([rivals(us.load_data("wine"), split) for split in range(3)], axis=0)
    assert ours > max(random, largest) + 0.01


def test_held_out_rows_do_not_steer_protection():
    model, data = example("dense")
    other = us.load_data("iris").X[: len(data)].copy()
    other[data.split()[0]] = data.X[data.split()[0]]
    first, second = (us.protect(model, X, data.y, budget=0.5) for X in (data.X, other))
    np.testing.assert_equal(first.protection.sites, second.protection.sites)
    np.testing.assert_equal(first.network.ranges, second.network.ranges)


def test_clipping_alone_keeps_outputs_finite():
    model, data = example("module")
    clipped = us.protect(model, data, budget=0, fault="bit-flip", scheme="ecc")
    trials = us.sweep(
        {"plain": model, "clipped": clipped}, data, fault="bit-flip,bits=30", rates=[0.3], trials=20
    ).trials
    spoiled = trials.groupby("method")["nonfinite"].sum()
    assert spoiled["plain"] > 0 == spoiled["clipped"]


def test_protection_that_does_not_help_is_left_out(caplog):
    """A bitwise vote on three noisy floats is further off than one of them. At 0.7, two of three die more often."""
    model, data = example("module")
    for options in ({"fault": "weight-noise"}, {"rates": [0.7]}):
        caplog.clear()
        same = us.protect(model, data, budget=2, clip=False, **options)
        assert same.protection is None and same.bits == model.bits and "does not help" in caplog.text
    assert us.protect(model, data, budget=2, clip=False, rates=[0.3]).bits == 3 * model.bits


def chip(model, data, fault, rate):
    return as_fault(fault).draw(Evaluator(model, data).sites(), rate, np.random.default_rng(1))[0]


@pytest.mark.parametrize("kind", [kind for kind in MAKERS if kind != "nir"])
def test_moving_neurons_keeps_the_function_and_repair_helps(kind):
    model, data = example(kind)
    defects = chip(model, data, ["weight-stuck", "neuron-dead,share=0.5"], 0.25)
    moved = replace(model, network=placed(Evaluator(model, data), defects))
    np.testing.assert_array_equal(moved.predict(data.X), data.y)
    assert any(
        not np.array_equal(a.values, b.values) for a, b in zip(model.network.sites, moved.network.sites, strict=True)
    )
    repaired = us.repair(model, data, defects=defects)
    before, after = (np.mean(each.predict(data.X, damage=defects) == data.y) for each in (model, repaired))
    assert after > before


MODULE = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
"""


def test_a_modules_tensors_go_through_the_commands(tmp_path, monkeypatch, capsys):
    from safetensors.torch import load_file

    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODULE)
    (tmp_path / "chip.csv").write_text("Group;Index;Operation;Operand\r\n0.weight;3;set;0,5\r\n2.weight;7;remove;\r\n")

    def run(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    outcome = run("repair net.py:build iris --defects chip.csv --out repaired.safetensors --report page")["table"]
    assert outcome[2]["accuracy"] > 0.9 and (tmp_path / "page/report.html").exists()
    layers = torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)
    torch.nn.Sequential(*layers).load_state_dict(load_file("repaired.safetensors"))
    data = us.load_data("iris")
    labels = np.array(run("predict net.py:build iris --weights repaired.safetensors --defects chip.csv")["predictions"])
    assert np.mean((labels == data.y)[data.split()[1]]) == outcome[2]["accuracy"]

    run(
        "protect net.py:build iris --weights repaired.safetensors --budget 0.5 --trials 3 "
        "--report both --out safe.safetensors"
    )
    assert run("info net.py:build --weights safe.safetensors")["bits"] == 112 * 32 * 1.5
    assert "Before and after" in (tmp_path / "both/report.html").read_text("utf-8")


def test_the_scorer_is_equation_2():
    data = us.load_data("iris")
    pipeline = make_pipeline(StandardScaler(), us.Reservoir(random_state=0))

    def score(scoring):
        return cross_val_score(pipeline, data.X, data.y, cv=2, scoring=scoring)

    # With every synapse dead the answer is always the same class, which is right a third of the time.
    np.testing.assert_allclose(score(us.resilience_scorer(rate=1, omega=0.25)), 0.25 * score("accuracy") + 0.75 / 3)
