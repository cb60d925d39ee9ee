"""One contract for every pair of fault and kind of network."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import unscathed as us
from tests.examples import MAKERS, example
from unscathed.faults.base import CATALOGUE, as_fault, fitting
from unscathed.models.evaluator import Evaluator

BUILT_IN = [name for name, kind in CATALOGUE.items() if kind.__module__.startswith("unscathed")]


def documented():
    """The table in docs/faults.md, as the set of (fault, kind of network) that it marks."""
    text = (Path(__file__).parents[2] / "docs/faults.md").read_text("utf-8").partition("## Which faults fit")[2]
    header, _, *rows = (
        [c.strip(" `") for c in line.split("|")[1:-1]]
        for line in re.findall(r"^\|.*", text.partition("\n## ")[0], re.M)
    )
    assert [row[0] for row in rows] == sorted(BUILT_IN)
    assert header[1:] == list(MAKERS)
    return {(row[0], kind) for row in rows for kind, mark in zip(header, row, strict=True) if mark == "yes"}


def outputs(evaluator, damages):
    return np.concatenate([chunk.values for chunk in evaluator.model.network.evaluate(evaluator.inputs, damages)])


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_contract(name, kind, tmp_path):
    model, data = example(kind)
    evaluator, fault = Evaluator(model, data), as_fault(name)
    if (name, kind) not in documented():
        with pytest.raises(us.InputError, match=r"Faults that fit it: .*synapse-dead"):
            us.sweep(model, data, fault=name)
        return
    assert name in fitting(evaluator.sites())
    trials = us.sweep(model, data, fault=replace(fault, count="exact"), rates=[0, 0.3, 1], trials=6).trials
    clean, some, every = (trials[trials["rate"] == rate] for rate in (0, 0.3, 1))
    assert (clean["faulted"] == 0).all() and (clean["changed"] == 0).all() and (clean["score"] == 1).all()
    assert (every["faulted"] == every["sites"]).all() and (trials["altered"] <= trials["faulted"]).all()
    assert ((some["faulted"] - (0.3 if fault.picks_sites else 1) * some["sites"]).abs() < 1).all()
    assert (trials["correct"] + trials["changed"] == len(data)).all()

    damages = fault.draw(evaluator.sites(fault), 0.02 if name.startswith("bit") else 0.5, np.random.default_rng(0), 5)
    together = outputs(evaluator, damages)
    assert any(not np.array_equal(each, evaluator.clean_outputs) for each in together)
    alone = np.concatenate([outputs(evaluator, [damage]) for damage in reversed(damages)])[::-1]
    assert np.mean(model.decode(alone) != model.decode(together)) < 0.01
    np.testing.assert_array_equal(model.network.respond(evaluator.inputs), evaluator.clean_outputs)

    us.save_defects(damages[0], tmp_path / "chip.csv")
    again = us.load_defects(tmp_path / "chip.csv")
    np.testing.assert_array_equal(outputs(evaluator, [again])[0], alone[0])
    first_rows = model.predict(data.X[:25], damage=again)
    if name not in ("neuron-saturated", "neuron-random") or kind not in ("module", "nir"):
        np.testing.assert_array_equal(first_rows, model.predict(data.X, damage=again)[:25])


@pytest.mark.parametrize("kind", MAKERS)
def test_faults_combine(kind):
    model, data = example(kind)
    sizes = [
        us.sweep(model, data, fault=fault, rates=[1], trials=1).trials for fault in ("weight-stuck", "neuron-dead")
    ]
    both = us.sweep(model, data, fault=["weight-stuck", "neuron-dead"], rates=[1], trials=1).trials
    assert both["faulted"][0] == sum(each["sites"][0] for each in sizes)


@pytest.mark.parametrize("kind", ["event", "slayer", "nir"])
@pytest.mark.parametrize("name", ["synapse-dead", "neuron-saturated", "spike-drop"])
def test_a_window_limits_a_fault(kind, name):
    model, data = example(kind)
    evaluator = Evaluator(model, data)
    (damage,) = as_fault(name).draw(evaluator.sites(), 0.5, np.random.default_rng(0))

    def within(*window):
        return outputs(evaluator, [us.Damage(tuple(replace(edit, window=window) for edit in damage.edits))])[0]

    always = outputs(evaluator, [damage])[0]
    np.testing.assert_array_equal(within(0, 1000), always)
    np.testing.assert_array_equal(within(500, 1000), evaluator.clean_outputs)
    assert not np.array_equal(within(3, 12), always) and not np.array_equal(within(3, 12), evaluator.clean_outputs)


def test_a_window_needs_time_steps():
    with pytest.raises(us.InputError, match="time steps"):
        us.sweep(*example("dense"), fault="synapse-dead,window=0:5")


def test_selection():
    model, data = example("dense")

    def sites(only):
        return us.sweep(model, data, only=only, rates=[0.5], trials=1).trials["sites"][0]

    assert [sites(only) for only in (None, "fc1", "fc1.*", "*.bias", ["fc1", "fc2.bias"])] == [
        56,
        32,
        40,
        11,
        35,
    ]
    with pytest.raises(us.InputError, match="selects nothing"):
        sites("conv*")


@pytest.mark.parametrize("campaign", [us.sweep, us.scan])
def test_an_operation_that_the_sites_lack_is_refused(campaign):
    class Flip(us.Fault):
        kind = "neuron"

        def edit(self, group, index, rate, key):
            return us.Edit(group.name, index, "xor", 0)

    Flip.name = "flip"
    with pytest.raises(us.InputError, match=r'unknown operation on .* "xor"'):
        campaign(*example("module"), fault=Flip())


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(us.InputError, match="built-in fault"):
        type("Mine", (us.Fault,), {"name": "synapse-dead"})
