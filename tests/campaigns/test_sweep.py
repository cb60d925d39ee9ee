import json

import numpy as np
import pandas as pd
import pytest

import unscathed as us
from tests.models import example
from unscathed.campaigns.folder import locked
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
    assert results.area(0.3) == pytest.approx(np.trapezoid(means, means.index) / 0.3)
    assert results.area(0.3).low < results.area(0.3) < results.area(0.3).high
    assert results.trials["task"].is_unique


def test_a_trial_depends_on_its_identity_alone():
    whole = sweep(trials=300, jobs=1).trials
    pd.testing.assert_frame_equal(sweep(trials=300, jobs=2).trials, whole)
    part = sweep(rates=[0.1 + 0.2], trials=7).trials
    assert part.to_numpy().tolist() == whole[(whole["rate"] == 0.3) & (whole["trial"] < 7)].to_numpy().tolist()
    assert sweep(trials=300, seed=1).trials["correct"].tolist() != whole["correct"].tolist()


def test_an_area_needs_no_swept_zero():
    assert sweep(rates=[0.1, 0.3]).area(0.3) == pytest.approx(sweep().area(0.3))


def test_only_held_out_rows_of_a_models_own_data_are_scored(caplog):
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
    monkeypatch.delattr("unscathed.campaigns.trials.Protocol.run")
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
    gap = us.paired(results, sweep(fault="synapse-dead,share=0")).set_index("rate").loc[0.1]
    assert gap["difference"] == pytest.approx(1 - at["score"].mean())


def test_a_measure_of_ones_own():
    model, data = example("module")
    targets = model.network.respond(model.prepare(data.X))

    def error(outputs, y):
        return np.mean((outputs - y) ** 2)

    results = us.sweep(model, data.X, targets, measure=error, rates=[0, 1], trials=2)
    assert results.summary["accuracy"].tolist() == pytest.approx([0, np.mean(targets**2)])
