"""One contract for every pair of fault and kind of network."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest

import unscathed as us
from tests.examples import ALL_KINDS, MAKERS, example
from tests.outside import Inverted
from unscathed.faults.base import CATALOGUE, as_fault, fitting
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Sites
from unscathed.models.evaluator import Evaluator

BUILT_IN = [name for name, kind in CATALOGUE.items() if kind.is_built_in() and not kind.transient]


@pytest.fixture(autouse=True)
def forget_the_faults_that_a_test_defines():
    before = set(CATALOGUE)
    yield
    for name in set(CATALOGUE) - before:
        del CATALOGUE[name]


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


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_edits_of_every_fault_pass_the_checks(kind):
    """Sweeps trust the built-in faults, so this is where theirs are checked."""
    sites = Evaluator(*example(kind)).sites().select("*")
    for fault in [*(as_fault(name) for name in fitting(sites) if name in BUILT_IN), Inverted()]:
        rng = np.random.default_rng(0)
        for damage in [*fault.draw(sites, 0.01, rng, 5), *fault.draw(sites, 0.7, rng)]:
            damage.check(sites)
        for group in fault.groups(sites):
            if fault.scannable(group) is fault:
                Damage(tuple(fault.single(group, np.arange(group.size)))).check(sites)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_an_own_fault_is_swept_and_scanned(kind):
    model, data = example(kind)
    results = us.sweep(model, data, fault="weight-inverted", rates=[0.4], trials=3)
    trial = results.trials.nlargest(1, "changed").iloc[0]
    damage = us.replay(results, trial["task"], model, data)
    assert np.sum(model.predict(data.X, damage=damage) != data.y) == trial["changed"] > 0
    worst = us.scan(model, data, fault=Inverted()).critical.iloc[0]
    alone = Damage((us.Edit(worst["group"], np.array([worst["site"]]), "scale", -1.0),))
    assert np.sum(model.predict(data.X, damage=alone) != data.y) == worst["changed"] > 0


def making(edit, kind="synapse", **settings):
    """A fault whose edit is `edit(group's name, positions hit, key)`."""
    body = {"name": "made", "kind": kind, "edit": lambda self, g, i, rate, key: edit(g.name, i, key)}
    return type("Made", (us.Fault,), body)(**settings)


WRONG_EDITS = {
    "another group": ("synapse", lambda g, i, key: us.Edit("fc2.bias", i, "remove"), "Use group.name"),
    "unknown group": ("synapse", lambda g, i, key: us.Edit("fc9", i, "remove"), 'edits "fc9"'),
    "past the end": ("synapse", lambda g, i, key: us.Edit(g, i + 32, "remove"), "outside 0 to"),
    "negative": ("synapse", lambda g, i, key: us.Edit(g, -1 - i, "remove"), "outside 0 to"),
    "repeated": ("synapse", lambda g, i, key: us.Edit(g, np.tile(i, 2), "add", 1.0), "twice"),
    "float index": ("synapse", lambda g, i, key: us.Edit(g, i / 1, "remove"), "not float64"),
    "list": ("synapse", lambda g, i, key: us.Edit(g, i.tolist(), "remove"), "not a list"),
    "short mask": ("neuron", lambda g, i, key: us.Edit(g, np.ones(3, bool), "remove"), "mask of 3 sites"),
    "long operand": ("synapse", lambda g, i, key: us.Edit(g, i, "set", np.ones(len(i) + 1)), "one for each"),
    "text operand": ("synapse", lambda g, i, key: us.Edit(g, i, "set", "1"), "not a str"),
    "NaN": ("synapse", lambda g, i, key: us.Edit(g, i, "scale", np.nan), "finite"),
    "float bits": ("synapse", lambda g, i, key: us.Edit(g, i, "xor", 1.5), "integer bit mask"),
    "wide bits": ("synapse", lambda g, i, key: us.Edit(g, i, "xor", 1 << 32), "0 to 0xffffffff,"),
    "negative bits": ("synapse", lambda g, i, key: us.Edit(g, i, "and", ~4), "bit mask"),
    "bits of a neuron": ("neuron", lambda g, i, key: us.Edit(g, i, "or", 0), 'unknown operation on .* "or"'),
    "no spikes": ("neuron", lambda g, i, key: us.Edit(g, i, "drop", 0.5), "do not spike"),
    "no edit": ("synapse", lambda g, i, key: None, "not a NoneType"),
    "window": ("synapse", lambda g, i, key: us.Edit(g, i, "remove", window=(0, 2)), "takes no window"),
}


@pytest.mark.parametrize("campaign", [us.sweep, us.scan])
@pytest.mark.parametrize(("kind", "edit", "cause"), WRONG_EDITS.values(), ids=WRONG_EDITS)
def test_a_wrong_edit_is_refused(campaign, kind, edit, cause):
    with pytest.raises(us.InputError, match=f'fault "made": .*{cause}'):
        campaign(*example("dense"), fault=making(edit, kind))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda g, i, key: us.Edit(g, i, "drop", 1.5), "from 0 to 1"),
        (lambda g, i, key: us.Edit(g, i, "remove", window=(5, 5)), "window's stop"),
        (lambda g, i, key: us.Edit(g, i, "set", np.nan), "is NaN"),
    ],
)
def test_a_wrong_edit_of_spikes_is_refused(edit, cause):
    with pytest.raises(us.InputError, match=cause):
        us.sweep(*example("event"), fault=making(edit, "neuron"))


@pytest.mark.parametrize(
    "edit",
    [
        lambda g, i, key: us.Edit(g, i, "add", np.random.default_rng(key).normal(size=len(i))),
        lambda g, i, key: us.Edit(g, np.unique([*i, *(i ^ 1)]), "remove"),
    ],
)
def test_a_fault_that_draws_or_spreads_is_not_scanned(edit):
    with pytest.raises(us.InputError, match="no finite list of single faults"):
        us.scan(*example("dense"), fault=making(edit))


@pytest.mark.parametrize(("window", "expected"), [(None, [(2, 9)]), ("5:20", [(5, 9)]), ("9:20", [])])
def test_an_edit_keeps_its_own_window_within_the_faults(window, expected):
    fault = making(lambda g, i, key: us.Edit(g, i, "remove", window=(2, 9)), window=window)
    (damage,) = fault.draw(example("event")[0].network.sites, 0.5, np.random.default_rng(0))
    assert [edit.window for edit in damage.edits] == expected


def test_noise_without_a_key_still_differs_between_trials():
    group = example("dense")[0].network.sites["fc1.weight"]
    fault = making(lambda g, i, key: us.Edit(g, i, "noise", 0.1))
    first, second = fault.draw(Sites([group]), 1, np.random.default_rng(0), 2)
    assert np.mean(first.values(group) == second.values(group)) < 0.1


def test_a_misspelt_kind_is_refused():
    with pytest.raises(us.InputError, match='Did you mean "neuron"'):
        making(None, "neurons")


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(us.InputError, match="built-in fault"):
        type("Mine", (us.Fault,), {"name": "synapse-dead"})
    with pytest.raises(us.InputError, match="built-in fault"):
        type("Mine", (CATALOGUE["weight-stuck"],), {})()

    @dataclass(frozen=True, kw_only=True, slots=True)
    class Slotted(us.Fault):
        name: str = field(default="bit-flip")

    with pytest.raises(us.InputError, match="built-in fault"):
        Slotted()
    assert all(CATALOGUE[name].is_built_in() for name in BUILT_IN)


def test_own_faults_of_one_name_are_not_confused():
    @dataclass(frozen=True, kw_only=True, slots=True)
    class First(us.Fault):
        name = "namesake"
        size_of_step: int

    assert type(as_fault("namesake,size_of_step=1")) is First
    assert "namesake" not in fitting(example("dense")[0].network.sites)
    with pytest.raises(us.InputError, match='inherits the name "namesake"'):
        type("Child", (First,), {})(size_of_step=1)
    type("Second", (us.Fault,), {"name": "namesake"})
    with pytest.raises(us.InputError, match=r"First, .*Second"):
        as_fault("namesake")
