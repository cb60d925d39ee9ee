import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import unscathed as us
from tests.examples import example
from unscathed.campaigns.store.folder import locked
from unscathed.report.answers import answer
from unscathed.training.methods import remembering

MODEL, DATA = example("event")


def sweep(**options):
    return us.sweep(MODEL, DATA, **{"rates": [0, 0.1, 0.3], "trials": 30, **options})


def test_scores_are_those_of_the_replayed_damage():
    results = sweep()
    for row in results.trials.iloc[25::13].itertuples():
        predicted = MODEL.predict(DATA.X, damage=us.replay(results, row.task, MODEL, DATA))
        assert row.correct == np.sum(predicted == DATA.y) and row.score == row.correct / 60
    means = results.trials.groupby("rate")["score"].mean()
    assert results.area(0.1) == pytest.approx((means[0] + means[0.1]) / 2)
    assert results.area(0.1).low < results.area(0.1) < results.area(0.1).high
    assert results.trials["task"].is_unique


def test_a_trial_depends_on_its_identity_alone():
    whole = sweep(trials=300, jobs=1).trials
    pd.testing.assert_frame_equal(sweep(trials=300, jobs=2).trials, whole)
    part = sweep(rates=[0.1 + 0.2], trials=7).trials
    assert part.to_numpy().tolist() == whole[(whole["rate"] == 0.3) & (whole["trial"] < 7)].to_numpy().tolist()
    assert sweep(trials=300, seed=1).trials["correct"].tolist() != whole["correct"].tolist()


def test_an_area_needs_no_swept_zero():
    assert sweep(rates=[0.1, 0.2, 0.3]).area(0.3) == pytest.approx(sweep(rates=[0, 0.1, 0.2, 0.3]).area(0.3))


@pytest.mark.parametrize("options", [{"rates": [0.9]}, {"rates": [0, 0.3]}, {"rates": None, "fault": "bit-flip"}])
def test_no_area_is_read_off_rates_that_were_not_run(options):
    results = sweep(**options)
    assert results.table()["area"].isna().all() and results.networks["g_0.3"].isna().all()
    assert not any(name.startswith("g_") for name in answer(results))
    for rate in (0.1, 0.3):
        with pytest.raises(us.InputError, match="do not support"):
            results.area(rate)


def test_default_rates_locate_the_tolerated_rate_and_leave_the_area_alone():
    results = sweep(rates=None, trials=200)
    found = results.tolerated_rate()
    assert found.low <= found.bracket[0] <= found <= found.bracket[1] <= min(found.high, 1.25 * found.bracket[0])
    assert set(found.bracket) <= set(results.trials["rate"])
    lower, higher = sweep(rates=[found / 1.4, found * 1.4], trials=4000, seed=1).summary["accuracy"]
    assert lower > 0.95 > higher
    assert results.area(0.3) == sweep(rates=[0.1, 0.2, 0.3], trials=200).area(0.3)


def test_given_rates_only_bracket_the_tolerated_rate():
    results = sweep(rates=[0.001, 0.5])
    assert results.tolerated_rate().bracket == (0.001, 0.5) and set(results.trials["rate"]) == {0.001, 0.5}
    assert answer(results)["tolerated rate"].tolist() == ["between 0.001 and 0.5"]


def test_a_model_of_version_1_knows_only_its_exact_data(caplog):
    model = remembering(MODEL, DATA, 0)
    assert set(us.sweep(model, DATA.X, DATA.y, trials=1).trials["samples"]) == {20}
    assert "20 held-out rows" in caplog.text
    assert set(us.sweep(model, DATA.X[1:], DATA.y[1:], trials=1).trials["samples"]) == {59}


def test_labels_match_whatever_their_type():
    assert us.sweep(MODEL, DATA.X, DATA.y.astype(str), rates=[0], trials=1).trials["score"][0] == 1
    with pytest.raises(us.InputError, match="not among the model's classes"):
        us.sweep(MODEL, DATA.X, DATA.y + 10)


def test_more_trials_add_rows_and_a_rerun_adds_none(tmp_path, monkeypatch):
    sweep(out=tmp_path / "grown", trials=10)
    sweep(out=tmp_path / "grown")
    sweep(out=tmp_path / "whole")
    assert (tmp_path / "grown/trials.csv").read_bytes() == (tmp_path / "whole/trials.csv").read_bytes()
    monkeypatch.delattr("unscathed.campaigns.trials.InjectionPlan.run")
    assert len(sweep(out=tmp_path / "whole").trials) == 90


@pytest.mark.parametrize("kept", [0, 17, 150, 1000, 3333, -1])
def test_a_file_cut_anywhere_is_finished(tmp_path, kept):
    sweep(out=tmp_path)
    whole = (tmp_path / "trials.csv").read_bytes()
    (tmp_path / "trials.csv").write_bytes(whole[:kept])
    sweep(out=tmp_path)
    assert (tmp_path / "trials.csv").read_bytes() == whole


def test_other_settings_and_other_writers_are_refused(tmp_path):
    sweep(out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*") if path.suffix}
    with pytest.raises(us.InputError, match=r"seed \(0 against 4\)"):
        sweep(out=tmp_path, seed=4)
    with locked(tmp_path), pytest.raises(us.InputError, match="another process"):
        sweep(out=tmp_path)
    assert before == {path: path.read_bytes() for path in before}


def test_someone_elses_files_are_left_alone(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(us.InputError, match=r"summary.csv"):
        sweep(out=tmp_path)
    assert (tmp_path / "summary.csv").read_text() == "mine"


def test_shards_merge_to_the_whole(tmp_path):
    folders = [tmp_path / str(n) for n in (1, 2, 3)]
    counts = [len(sweep(out=folder, trials=300, shard=f"{folder.name}/3").trials) for folder in folders]
    assert sum(counts) == 900 and min(counts) > 0
    merged = us.read_results(*folders, folders[0])
    assert merged.trials.to_numpy().tolist() == sweep(trials=300).trials.to_numpy().tolist()
    sweep(out=tmp_path / "other", fault="neuron-dead")
    with pytest.raises(us.InputError, match=r"do not belong together.*fault"):
        us.read_results(folders[0], tmp_path / "other")


def test_a_newer_folder_is_refused(tmp_path):
    sweep(out=tmp_path)
    run = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(run | {"version": 2}))
    for attempt in (lambda: us.read_results(tmp_path), lambda: sweep(out=tmp_path)):
        with pytest.raises(us.InputError, match=r"format version 2.*Upgrade"):
            attempt()


def test_precision_sizes_the_trials():
    summary = sweep(precision=0.02).summary
    assert (summary["accuracy"] - summary["low"]).max() <= 0.02 and (
        summary["high"] - summary["accuracy"]
    ).max() <= 0.02
    assert summary["trials"].min() > sweep(precision=0.05).summary["trials"].max()


def test_per_layer_yield_and_pairs():
    model, data = example("dense")
    layers = us.sweep(model, data, per_layer=True, rates=[0.5], trials=2).trials
    assert dict(zip(layers["only"], layers["sites"], strict=True)) == {"fc1.weight": 32, "fc2.weight": 24}
    results = sweep()
    at = results.trials[results.trials["rate"] == 0.1]
    assert results.chip_yield(0.8).set_index("rate")["yield"][0.1] == np.mean(at["score"] >= 0.8)
    twins = us.sweep({"a": MODEL, "b": MODEL}, DATA, rates=[0.3], trials=30)
    assert twins.paired("a", "b")["difference"].tolist() == [0, 0]
    other = sweep(seed=1)
    gap = us.paired(results, other).set_index("rate").loc[0.1]
    assert gap["difference"] == pytest.approx(other.summary["accuracy"][1] - at["score"].mean())


def test_unlike_sweeps_are_not_paired():
    with pytest.raises(us.InputError, match=r'one fault.*"synapse-dead" and "weight-random"'):
        us.paired(sweep(), sweep(fault="weight-random"))
    with pytest.raises(us.InputError, match="one fault"):
        us.paired(*(us.sweep(*example("dense"), only=only, rates=[0.1], trials=2) for only in ("fc1", "fc2")))
    with pytest.raises(us.InputError, match="one measure"):
        us.paired(sweep(measure=lambda out, y: out.max()), sweep(measure=lambda out, y: out.min()))
    with pytest.raises(us.InputError, match="same rows"):
        us.paired(
            *(us.sweep(MODEL, DATA.take(np.arange(start, start + 30)), rates=[0.1], trials=2) for start in (0, 30))
        )


@pytest.mark.parametrize("name", ["2024", "007", "1e3", "True", "NA", "nan", " padded ", "two\nlines", 8])
def test_a_name_stays_text(tmp_path, name):
    model, data = example("module")
    for trials in (1, 2):
        us.sweep({name: model}, replace(data, name=str(name)), only="0", rates=[0.5], trials=trials, out=tmp_path)
    stored, text = us.read_results(tmp_path), str(name).replace("\n", " ")
    assert stored.trials[["data", "method", "only"]].to_numpy().tolist() == [[text, text, "0"]] * 2


def test_a_measure_of_ones_own():
    model, data = example("module")
    targets = model.network.respond(model.prepare(data.X))

    def error(outputs, y):
        return np.mean((outputs - y) ** 2)

    results = us.sweep(model, data.X, targets, measure=error, rates=[0, 1], trials=2)
    assert results.summary["accuracy"].tolist() == pytest.approx([0, np.mean(targets**2)])


def test_a_trial_whose_measure_is_nan_is_not_dropped():
    model, data = example("module")
    clean = model.network.respond(model.prepare(data.X))

    def mostly_one(outputs, y):
        return np.nan if np.abs(outputs - clean).mean() > 0.05 else 1.0

    results = us.sweep(model, data, measure=mostly_one, rates=[0, 0.1], trials=40)
    assert 0 < results.trials["score"].isna().sum() < 40
    assert results.summary["accuracy"].isna().tolist() == [False, True] and np.isnan(results.area(0.1))
    assert results.tolerated_rate(greater_is_better=True).bracket == (0, 0.1)


def test_a_loader_of_three_items_is_refused():
    from torch import tensor
    from torch.utils.data import DataLoader, TensorDataset

    loader = DataLoader(TensorDataset(tensor(DATA.X), tensor(0 * DATA.y), tensor(DATA.y)), batch_size=16)
    with pytest.raises(us.InputError, match="3 items"):
        us.sweep(MODEL, loader)
