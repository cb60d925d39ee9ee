"""Which rows are scored, through training, files, protection and repair."""

import json

import numpy as np
import pandas as pd
import pytest

import unscathed as us
from unscathed.cli import main
from unscathed.data.dataset import as_dataset
from unscathed.training.methods import train


def noisy(rows, seed):
    """A table on which training rows score far better than others, so that a leak would show."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 6)), columns=list("abcdef")).assign(site=rng.choice(["n", "s"], rows))
    table.loc[::17, "b"] = np.nan
    return table.assign(label=np.where(table["a"] + 2 * rng.normal(size=rows) > 0, "yes", "no"))


TABLE, OTHER = noisy(150, 0), noisy(90, 1)


def dataset(table):
    return as_dataset(table.drop(columns="label"), table["label"])


def scored(model, table):
    first = us.sweep(model, dataset(table), rates=[0], trials=1).trials.iloc[0]
    return first["samples"], first["correct"]


def by_hand(model, table):
    return len(table), np.sum(model.predict(table.drop(columns="label")) == table["label"])


@pytest.fixture(scope="module")
def model():
    return train(us.Compact(synapses=20, random_state=0), dataset(TABLE))


def held_out(table, seed=0):
    return table.iloc[dataset(table).split(seed)[1]]


@pytest.mark.parametrize("to", [None, "risp", "nir"])
def test_a_table_saved_anew_is_still_known(model, tmp_path, capsys, to):
    path = tmp_path / {None: "m.safetensors", "risp": "m.json", "nir": "m.nir"}[to]
    us.export(model, path, to=to) if to else us.save(model, path)
    again = pd.concat([TABLE, OTHER[:1]]).sort_values("label")[TABLE.columns[::-1]].replace("yes", "Yes")
    again.to_csv(tmp_path / "t.csv", sep=";", decimal=",", float_format="%.7g")
    line = f"sweep {path} {tmp_path}/t.csv --rates 0 --trials 1 --json --out {tmp_path}/out"
    assert main(line.split()) == 0
    said, (rows, right) = capsys.readouterr(), by_hand(model, pd.concat([held_out(TABLE), OTHER[:1]]))
    assert json.loads(said.out)["table"][0]["accuracy"] == pytest.approx(right / rows)
    assert "learned from 100 of these rows" in said.err
    assert us.read_results(tmp_path / "out").run["notes"]["training rows"] == {"left out": 100, "scored": 0}


def test_a_model_fitted_in_python_knows_its_rows(tmp_path):
    model = us.Compact(synapses=20, random_state=0).fit(dataset(TABLE[:90]), None).model_
    assert scored(model, TABLE[::-1]) == by_hand(model, TABLE[90:])
    assert us.scan(model, dataset(TABLE)).samples == 60
    results = us.sweep(model, dataset(TABLE[:90]), rates=[0], trials=1)
    assert results.trials["samples"][0] == 90 and results.run["notes"]["training rows"] == {"left out": 0, "scored": 90}
    assert "learned from" in repr(results) and "learned from" in us.write_report(results, tmp_path).read_text("utf-8")


def test_rows_are_known_with_one_hot_labels_or_none():
    iris = us.load_data("iris")
    fitted = us.Compact(synapses=20, random_state=0).fit(iris.X[::2], iris.y[::2]).model_
    found = us.sweep(fitted, iris.X, np.eye(3)[iris.y], rates=[0], trials=1).trials
    assert (found["samples"][0], found["correct"][0]) == (75, np.sum(fitted.predict(iris.X[1::2]) == iris.y[1::2]))
    tuned = us.protect(us.Model(fitted.network, encoder=fitted.encoder, decoder=fitted.decoder), iris.X, budget=0.5)
    assert us.sweep(tuned, iris.X, iris.y, rates=[0], trials=1).trials["samples"][0] == 50


@pytest.mark.parametrize("harden", ["protect", "repair"])
def test_hardening_on_other_data_adds_to_what_is_known(model, harden):
    defects = us.Damage((us.Edit("synapses", np.arange(3), "remove"),))
    options = {"budget": 1} if harden == "protect" else {"defects": defects}
    hardened = getattr(us, harden)(model, dataset(OTHER), split_seed=2, **options)
    for table, unseen in ((TABLE, held_out(TABLE)), (OTHER, held_out(OTHER, 2))):
        assert scored(hardened, table) == scored(hardened, table[::-1]) == by_hand(hardened, unseen)
    assert scored(hardened, pd.concat([OTHER, TABLE]))[0] == 50 + 30


def test_hardening_on_the_sorted_table_chooses_on_the_training_rows(model):
    again = us.protect(model, dataset(TABLE.sort_values("a")), budget=1)
    assert scored(again, TABLE) == by_hand(again, held_out(TABLE))


def test_models_of_other_splits_and_columns_meet_on_rows_that_none_has_seen(model, tmp_path, capsys):
    fewer = train(us.Compact(synapses=20, random_state=0), dataset(TABLE.drop(columns="f")), 1)
    TABLE.to_csv(tmp_path / "t.csv", index=False)
    for name, each in (("fewer", fewer), ("all", model)):
        us.save(each, tmp_path / f"{name}.safetensors")
    line = f"sweep {tmp_path}/fewer.safetensors {tmp_path}/t.csv --against {tmp_path}/all.safetensors --rates 0"
    assert main([*line.split(), "--trials", "1", "--out", str(tmp_path / "out")]) == 0
    common = TABLE.loc[held_out(TABLE).index.intersection(held_out(TABLE, 1).index)]
    found = us.read_results(tmp_path / "out").trials[["samples", "correct"]]
    assert list(found.itertuples(index=False, name=None)) == [by_hand(fewer, common), by_hand(model, common)]


def test_a_model_that_has_seen_every_row_does_not_spoil_the_others_scores(model):
    models = {"part": model, "all": us.Reservoir(steps=50, random_state=0).fit(dataset(TABLE), None).model_}
    results = us.sweep(models, dataset(TABLE), rates=[0.2], trials=1)
    assert results.networks["accuracy"][0] == by_hand(model, held_out(TABLE))[1] / 50
    assert "that reservoir learned from" in results.warnings[0]
    damage = us.replay(results, results.trials["task"][1], models, dataset(TABLE))
    rows = dataset(held_out(TABLE))
    assert np.sum(models["all"].predict(rows.X, damage=damage) == rows.y) == results.trials["correct"][1]


def test_the_duplicate_in_iris_stays():
    data = us.load_data("iris")
    assert data.X[101].tolist() == data.X[142].tolist()
    model = us.Reservoir(steps=50, random_state=0).fit(data.X[::2], data.y[::2]).model_
    assert us.sweep(model, data.X[1::2], data.y[1::2], rates=[0], trials=1).trials["samples"][0] == 75


@pytest.mark.parametrize("name", ["banknote_authentication.csv", "breast-cancer-wisconsin.data", "winequality-red.csv"])
def test_published_tables_with_repeated_rows(outside_data, name):
    data = us.load_data(outside_data / "tables" / name)
    training, test = (data.take(rows) for rows in data.split())
    model = us.Reservoir(steps=50, random_state=0).fit(training.X, training.y).model_
    for rows in (test, data.take(np.argsort(data.y))):
        found = us.sweep(model, rows, rates=[0], trials=1).trials
        assert (found["samples"][0], found["correct"][0]) == (len(test), np.sum(model.predict(test.X) == test.y))
