"""What is particular to each task, and what each refuses."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn

import unscathed as us
from tests.examples import example
from unscathed.cli import main

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 4)).astype(np.float32)
TOKENS = RNG.integers(1, 7, (12, 5))


def wrapped(*layers, **options):
    torch.manual_seed(0)
    return us.from_torch(nn.Sequential(*(layer() for layer in layers)), **options)


def linear(outputs, **options):
    return wrapped(lambda: nn.Linear(4, outputs), **options)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)

    def forward(self, input_ids, attention_mask):
        return self.head(self.embedding(input_ids))


def error_rate(outputs, y):
    return np.mean(outputs.argmax(axis=1) != y)


@pytest.mark.parametrize(
    ("model", "given", "options", "message"),
    [
        (linear(1), (X, X[:, 0]), {}, 'task="regression"'),
        (linear(1), (X, np.arange(40) % 3), {}, "not among the model's classes"),
        (linear(1), (X,), {}, 'task="classification"'),
        (linear(3), (X, X[:, :3]), {}, 'task="regression"'),
        (linear(3), (X, X[:, :2]), {"task": "regression"}, "a target for each output"),
        (linear(1), (X, np.array(["a", "b"] * 20)), {"task": "regression"}, "finite numbers"),
        (linear(3), (X, np.arange(40) % 3), {"task": "regresion"}, 'Did you mean "regression"'),
        (linear(3), (X, np.arange(40) % 3), {"task": us.Regression}, "an instance of us.Task"),
        (linear(3), (X, np.arange(40) % 3), {"measure": lambda outputs, y: outputs[:, 0]}, "one number"),
        (linear(3), (X.reshape(-1, 4, 4)[:, :3], np.zeros((10, 3), int)), {}, "any of the axes 1, 2"),
        (linear(3), (X.reshape(-1, 2, 4),), {}, "us.Classification"),
        (linear(3), (X.reshape(-1, 2, 4), np.full((20, 2), 255)), {}, "ignore="),
        (us.from_torch(Tagger()), ({"input_ids": TOKENS, "attention_mask": TOKENS > 0}, TOKENS), {}, "shifts them"),
        (linear(3), (X,), {"rates": [0.1], "counts": [1]}, "not both"),
        (linear(3), (X, np.eye(4)[np.arange(40) % 4, :3]), {}, "multi_label=False"),
        (linear(2), (X, np.arange(40) % 2), {"task": us.Classification(threshold=0.3)}, "a threshold is for"),
        (linear(2), (X, np.arange(40) % 2), {"task": us.Classification(axis=5)}, "the axis must be"),
        (linear(2), (X,), {"task": us.Regression(tolerance=[0.1, 0.2])}, "tolerance must be a number"),
        (linear(2), (X,), {"measure": lambda outputs, y: None}, "one number, not NoneType"),
        (linear(2), (X,), {"measure": us.Measure(lambda o, y: 1, greater_is_better="False")}, "True or False"),
        (linear(2), (X,), {"measure": us.Measure(lambda o, y: 1, greater_is_better=True, bounds=(None, 1))}, "bounds"),
        (linear(3), (X,), {"counts": [13]}, "12 sites"),
        (linear(3), (X,), {"counts": [0.5]}, "whole number"),
        (linear(3), (X,), {"counts": [1], "fault": "weight-noise"}, "no count"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, given, options, message, tmp_path):
    with pytest.raises(us.InputError, match=message):
        us.sweep(model, *given, trials=1, out=tmp_path, **options)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize("names", [(0, 1), (-1, 1), (False, True), ("no", "yes")])
def test_one_logit_decides_between_two_labels(names):
    model = linear(1, classes=names if isinstance(names[0], str) else None)
    y = np.array(names)[(model.outputs(X)[:, 0] > 0).astype(int)]
    assert len(set(y)) == 2 and us.sweep(model, X, y, rates=[0], trials=1).summary["accuracy"][0] == 1
    if model.classes:
        np.testing.assert_array_equal(model.predict(X), y)
    else:
        with pytest.raises(us.InputError, match=r"model\.outputs"):
            model.predict(X)


def test_padding_is_neither_scored_nor_changed():
    model, lengths = us.from_torch(Tagger()), np.arange(12) % 4 + 2

    def padded(rows, width):
        mask = np.arange(width) < lengths[rows, None]
        return {"input_ids": np.pad(TOKENS, ((0, 0), (0, 9)))[rows, :width] * mask, "attention_mask": mask}

    short, long = ([padded(slice(at, at + 4), width + at // 4) for at in (0, 4, 8)] for width in (5, 9))
    one, two = (us.sweep(model, each, rates=[0.1], trials=10).trials[["changed", "score"]] for each in (short, long))
    pd.testing.assert_frame_equal(one, two)
    assert one["score"].min() < 1 and [len(row) for row in model.outputs(short)] == [5] * 4 + [6] * 4 + [7] * 4
    with pytest.raises(us.InputError, match="differ in shape"):
        us.sweep(model, short, measure=lambda outputs, y: 0.0)


def test_neurons_that_come_and_go_with_the_length_are_refused_and_others_are_not():
    layers = lambda: nn.Conv1d(1, 2, 3), nn.ReLU, lambda: nn.AdaptiveAvgPool1d(2), nn.Flatten
    model = wrapped(*layers, lambda: nn.Linear(4, 5), nn.Tanh, lambda: nn.Linear(5, 3))
    batches = [(torch.randn(4, 1, length), torch.arange(4) % 3) for length in (6, 9)]
    with pytest.raises(us.InputError, match='"0" differ in number'):
        us.sweep(model, batches, fault="neuron-dead", rates=[0], trials=1)
    assert us.sweep(model, batches, fault="neuron-dead", only="4", rates=[1], trials=1).trials["faulted"][0] == 5


def test_an_error_measure_mirrors_accuracy():
    model, data = example("module")
    plain = us.sweep(model, data, trials=40)
    mirrored = us.sweep(model, data, trials=40, measure=us.Measure(error_rate, greater_is_better=False, bounds=(0, 1)))
    np.testing.assert_allclose(mirrored.summary["score"], 1 - plain.summary["accuracy"], atol=1e-12)
    np.testing.assert_allclose(mirrored.summary["low"], 1 - plain.summary["high"], atol=0.01)
    assert mirrored.tolerated_rate() == pytest.approx(plain.tolerated_rate()) and plain.tolerated_rate().located
    pd.testing.assert_frame_equal(mirrored.chip_yield(), plain.chip_yield())
    assert mirrored.scale.name == "error_rate" and "correct" not in mirrored.trials


def test_a_bare_measure_is_asked_for_its_direction(tmp_path):
    model, data = example("module")
    result = us.sweep(model, data, trials=5, measure=error_rate)
    assert np.isnan(result.table()["tolerated_rate"][0]) and len(result.summary) == 10
    assert "no tolerated rate" in us.write_report(result, tmp_path).read_text()
    assert result.chip_yield(greater_is_better=False)["yield"].tolist()[::9] == [1, 0]
    needing = [
        result.tolerated_rate,
        result.chip_yield,
        lambda: us.scan(model, data, measure=error_rate),
        lambda: us.worst_case(model, data, measure=error_rate),
        lambda: us.protect(model, data, budget=1, measure=error_rate),
        lambda: us.repair(model, data, defects=us.Damage(), measure=error_rate),
    ]
    for call in needing:
        with pytest.raises(us.InputError, match="greater_is_better"):
            call()


@pytest.mark.parametrize(("bounds", "worst"), [((0, 9), 9), ((-np.inf, np.inf), np.inf)])
def test_a_trial_that_scores_nan_counts_as_the_worst(bounds, worst, tmp_path):
    model, data = example("module")
    clean = model.outputs(data)

    def fragile(outputs, y):
        return np.nan if np.abs(outputs - clean).mean() > 0.05 else 1.0

    measure = us.Measure(fragile, greater_is_better=False, bounds=bounds)
    us.sweep(model, data, measure=measure, rates=[0, 0.1], trials=40, out=tmp_path)
    result = us.read_results(tmp_path)
    share = np.mean(result.trials["score"][40:] == worst)
    assert 0 < share < 1 and result.summary["score"][1] == pytest.approx(1 - share + share * worst)
    assert result.chip_yield()["yield"][1] == pytest.approx(1 - share) and result.tolerated_rate().bracket == (0, 0.1)
    assert "Yield" in us.write_report(result, tmp_path).read_text()
    json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)


def test_the_interval_of_changed_is_binomial_where_a_trial_changes_all_or_nothing():
    result = us.sweep(linear(3), X[:1], rates=[0.4], trials=60)
    exact = stats.binomtest(int(result.trials["changed"].sum()), 60).proportion_ci(method="exact")
    assert exact.low > 0 and result.summary[["changed_low", "changed_high"]].iloc[0].tolist() == pytest.approx(
        exact, abs=0.01
    )


@pytest.mark.parametrize("fault", ["synapse-dead", "bit-flip", "neuron-dead"])
def test_counts_are_exact_and_resume(fault, tmp_path):
    model, data = example("module")
    options = {"fault": fault, "counts": [4, 1, 2], "out": tmp_path}
    us.sweep(model, data, trials=3, **options)
    result = us.sweep(model, data, trials=6, **options)
    pd.testing.assert_frame_equal(result.trials, us.sweep(model, data, trials=6, **options | {"out": None}).trials)
    assert result.trials["faulted"].tolist() == result.trials["count"].tolist() == [1] * 6 + [2] * 6 + [4] * 6
    np.testing.assert_allclose(result.summary["rate"], result.summary["count"] / result.trials["sites"][0])
    row = result.trials.iloc[-1]
    assert (model.predict(data.X, damage=us.replay(result, row["task"], model, data)) == data.y).sum() == row["correct"]
    assert result.table()["tolerated_count"][0] == result.tolerated_count()
    assert result.tolerated_rate().bracket[1] * row["sites"] == pytest.approx(result.tolerated_count().bracket[1])


def test_a_folder_of_another_task_is_refused(tmp_path):
    y = (X[:, :3] > 0).astype(float)
    us.sweep(linear(3), X, y, rates=[0.2], trials=2, out=tmp_path)
    with pytest.raises(us.InputError, match="other settings: task"):
        us.sweep(linear(3), X, y, rates=[0.2], trials=2, out=tmp_path, task="regression")


def test_rows_that_protection_was_chosen_on_are_left_out_of_batches_of_unlike_length():
    model, tokens = us.from_torch(Tagger()), RNG.integers(1, 7, (60, 12))

    def batches(size):
        for rows in np.array_split(np.arange(60), 60 // size):
            mask = np.arange(9 + size // 10 + rows[0] % 2) < 8
            ids = np.pad(tokens[rows, :8], ((0, 0), (0, len(mask) - 8)))
            yield {"input_ids": ids, "attention_mask": np.tile(mask, (len(rows), 1))}

    protected = us.protect(model, list(batches(5)), budget=1, rates=[0.1])
    assert us.sweep(protected, list(batches(15))[::-1], rates=[0], trials=1).trials["samples"][0] == 20


def test_data_without_targets_on_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(
        "from torch import nn\ndef dense():\n    return nn.Linear(4, 3)\ndef coder():\n    return nn.Conv2d(1, 1, 1)\n"
    )
    np.savez("rows.npz", X=X)
    pd.DataFrame(X, columns=list("abcd")).assign(label=np.arange(40) % 3).to_csv("rows.csv", index=False)
    (tmp_path / "pictures" / "cats").mkdir(parents=True)
    for number in range(3):
        Image.fromarray(RNG.integers(0, 255, (4, 4), np.uint8)).save(f"pictures/cats/{number}.png")
    for net, data, task, clean in [
        ("dense", "rows.npz", "regression", 0),
        ("dense", "rows.csv", "agreement", 1),
        ("coder", "pictures", "regression", 0),
    ]:
        given = ["--task", task, "--rates", "1", "--trials", "2", "--out", f"{data}.out", "--json"]
        assert main(["sweep", f"nets.py:{net}", data, *given]) == 0
        found = json.loads(capsys.readouterr().out)
        assert found["table"][0]["score"] == clean != found["summary"][-1]["score"]


def test_regression_on_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))\n"
    )
    outputs = us.load("net.py:build").outputs(X)[:, 0]
    pd.DataFrame(X, columns=list("abcd")).assign(price=outputs + 0.01).to_csv("t.csv", index=False)
    us.save_defects(us.Damage((us.Edit("0.weight", np.arange(8), "remove"),)), "chip.csv")
    given = ["net.py:build", "t.csv", "--task", "regression"]
    assert main(["sweep", *given[:2], "--out", "no"]) == 2 and "--task regression" in capsys.readouterr().err

    assert main(["sweep", *given, "--counts", "1", "4", "--trials", "5", "--out", "sweep", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["table"][0]["score"] == pytest.approx(0.01, rel=1e-3)
    assert main(["scan", *given, "--worst", "2", "--out", "scan"]) == 0
    assert "most RMSE added" in (shown := capsys.readouterr().out) and "worst RMSE" in shown
    assert main(["protect", *given, "--budget", "1", "--rates", "0.1", "--out", "p.safetensors", "--report", "p"]) == 0
    assert main(["repair", *given, "--defects", "chip.csv", "--out", "r.safetensors", "--report", "r"]) == 0
    assert "clean RMSE" in capsys.readouterr().out
    for folder in ("sweep", "scan", "p", "r"):
        page = (tmp_path / folder / "report.html").read_text()
        assert "RMSE" in page and "accuracy" not in page
