import numpy as np
import pandas as pd
import pytest

import unscathed as us

IRIS = us.load_data("iris")
TRAIN, TEST = IRIS.take(np.arange(0, 150, 2)), IRIS.take(np.arange(1, 150, 2))
NAMES = ["setosa", "versicolor", "virginica"]


def named(data, names):
    return np.array(names, object)[data.y]


def fitted(names):
    return us.Compact(synapses=12, random_state=0).fit(TRAIN.X, np.array(names)[TRAIN.y]).model_


def clean(model, X, y):
    return us.sweep(model, X, y, rates=[0], trials=1)


def table(tmp_path, labels, **options):
    pd.DataFrame(TEST.X, columns=list("abcd")).assign(label=labels).to_csv(tmp_path / "t.csv", index=False, **options)
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["1.1", "1.10", "1.2"], None),
        (["250.0", "250.00", "401.9"], None),
        (["007", "012", "100"], None),
        (["0", "00", "01"], None),
        (["1e30", "2e30", "5"], None),
        (["7", "7.0", "8.00"], [7, 7, 8]),
        (["9007199254740992", "9007199254740993", "-5"], [9007199254740992, 9007199254740993, -5]),
        (["0.5", "1.0", "2"], [0.5, 1, 2]),
        (["0,5", "1", "2,25"], [0.5, 1, 2.25]),
        ([f"{n:.18e}" for n in (0, 1, 2)], [0, 1, 2]),
    ],
)
def test_a_tables_labels_keep_their_names(tmp_path, written, read):
    y = us.load_data(table(tmp_path, named(TEST, written), sep=";", decimal="," if "," in written[0] else ".")).y
    assert y.tolist() == named(TEST, read or written).tolist()


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        (NAMES, ["Setosa", " versicolor", "VIRGINICA"]),
        (["a b", "c d", "e f"], ["a_b", "C-D", "e  f"]),
        ([1, 2, 3], ["1.0", "02", "3"]),
        (["007", "012", "100"], [7, 12, 100]),
        (["1.1", "1.10", "1.2"], ["1.1", "1.10", "1.2"]),
        (["a", "A", "b"], ["a", "A", "B"]),
        (["NA", "EU", "AS"], ["NA", "EU", "AS"]),
        ([0.1, 0.2, 0.3], np.float32([0.1, 0.2, 0.3]).tolist()),
    ],
)
def test_what_is_plainly_the_same_label_is_matched(tmp_path, classes, labels):
    model = fitted(classes)
    right = np.sum(model.predict(TEST.X) == named(TEST, classes))
    assert right > 65 and clean(model, TEST.X, named(TEST, labels)).trials["correct"][0] == right
    from_file = us.load_data(table(tmp_path, named(TEST, labels)), expected=model.expected)
    assert clean(model, from_file, None).trials["correct"][0] == right


@pytest.mark.parametrize(
    ("classes", "labels", "message"),
    [
        ([1, 2, 3], [0, 1, 2], "labels 0 are not among.*classes 3 are not"),
        (NAMES, ["Iris-setosa", *NAMES[1:]], "labels Iris-setosa are not among.*classes setosa are not"),
        (["1.1", "1.10", "1.2"], [1.1, 1.1, 1.2], '"1.1" could mean any of the classes 1.1, 1.10'),
        (["1.1", "1.2", "x"], ["1.1", "1.10", "x"], '"1.1" and "1.10" may be one class or two'),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(classes, labels, message):
    with pytest.raises(us.InputError, match=message):
        clean(fitted(classes), TEST.X, named(TEST, labels))


def test_a_misspelling_is_refused_and_a_new_class_is_named_and_counted(tmp_path):
    model, y = fitted(NAMES), named(TEST, NAMES)
    y[:4] = "setossa"
    with pytest.raises(us.InputError, match='Is it "setosa"'):
        clean(model, TEST.X, y)
    y[:4] = "pumila"
    results = clean(model, TEST.X, y)
    assert results.trials["score"][0] == np.mean(model.predict(TEST.X) == y)
    assert '"pumila" (4)' in results.warnings[0] and "pumila" in us.write_report(results, tmp_path).read_text("utf-8")


def test_a_class_that_only_the_test_rows_have_is_named_by_compare():
    y = named(IRIS, NAMES)
    y[IRIS.split(0)[1][:3]] = "pumila"
    results = us.compare(IRIS.X, y, methods=["compact"], networks=1, rates=[0], trials=1, jobs=1)
    assert '"pumila" (3)' in results.warnings[0]


@pytest.mark.parametrize("gap", [np.nan, None, pd.NA, "", "?"])
def test_rows_without_a_label_are_left_out_and_counted(gap):
    model, y = fitted([0, 1, 2]), TEST.y.astype(object)
    y[::5] = gap
    kept = np.arange(75) % 5 > 0
    results = clean(model, TEST.X, y.astype(float) if gap is np.nan else y)
    assert results.trials["score"][0] == np.mean(model.predict(TEST.X[kept]) == TEST.y[kept])
    assert results.warnings == ["Left out 15 rows without a label."]


def test_a_gap_in_a_list_of_names():
    y = [np.nan, *named(TEST, NAMES)[1:]]
    assert clean(fitted(NAMES), TEST.X, y).trials["samples"][0] == 74


def test_training_rows_show_that_known_labels_have_shifted():
    with pytest.raises(us.InputError, match="another label now"):
        clean(fitted([0, 1, 2]), IRIS.X[:100], IRIS.y[:100] + 1)


def test_labels_beside_a_dataset_replace_its_own():
    model, other = fitted([0, 1, 2]), (TEST.y + 1) % 3
    assert clean(model, TEST, other).trials["correct"][0] == np.sum(model.predict(TEST.X) == other)
