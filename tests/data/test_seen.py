"""A model must know the rows that it learned from, and must not take other rows for them."""

import numpy as np
import pytest

import unscathed as us
from unscathed.data.seen.records import SeenRows


def continuous(rng, rows, features=12):
    return rng.normal(size=(rows, features)) * rng.choice([0.01, 1, 300], features), rng.integers(2, size=rows)


SOURCES = {
    "continuous": continuous,
    "one feature": lambda rng, rows: continuous(rng, rows, 1),
    "two features": lambda rng, rows: continuous(rng, rows, 2),
    "one decimal": lambda rng, rows: (rng.normal(size=(rows, 3)).round(1), rng.integers(3, size=rows)),
    "sixteen possible rows": lambda rng, rows: (rng.integers(2, size=(rows, 4)) * 1.0, rng.integers(2, size=rows)),
    "a thousand possible rows": lambda rng, rows: (rng.integers(10, size=(rows, 3)) / 3, rng.integers(2, size=rows)),
    "sparse": lambda rng, rows: (1.0 * (rng.random((rows, 2000)) < 0.005), rng.integers(2, size=rows)),
    "heavy tails": lambda rng, rows: (rng.lognormal(0, 6, (rows, 5)), rng.integers(2, size=rows)),
    "large offsets": lambda rng, rows: (rng.normal(size=(rows, 4)) + 50, rng.integers(2, size=rows)),
    "images": lambda rng, rows: (rng.integers(256, size=(rows, 3, 6, 6), dtype=np.uint8), rng.integers(9, size=rows)),
}


def trained(X, y, used):
    return SeenRows.of(X[:used], y[:used]).holding_out(X[used:], y[used:], "")


def contents(X, y):
    return sorted(zip(map(tuple, X.reshape(len(X), -1).tolist()), y.tolist(), strict=True))


def digits(count):
    return np.vectorize(lambda value: float(f"{value:.{count}g}"))


@pytest.mark.parametrize("source", [name for name in SOURCES if name not in ("one feature", "two features")])
@pytest.mark.parametrize("saved", [np.asarray, np.float32, digits(15), digits(6)], ids=["same", "float32", "15", "6"])
def test_exactly_the_held_out_rows_are_left(source, saved):
    rng = np.random.default_rng(1)
    X, y = SOURCES[source](rng, 301)
    record, order = trained(X[:300], y[:300], 200), rng.permutation(301)
    left = order[~record.recognise(saved(X[order]), y[order]).used]
    assert contents(X[left], y[left]) == contents(X[200:], y[200:])


@pytest.mark.parametrize("source", ["one feature", "two features"])
def test_crowded_rows_are_left_out_one_for_one(source):
    X, y = SOURCES[source](np.random.default_rng(2), 3000)
    found = SeenRows.of(X[:2000], y[:2000]).recognise(X[::-1].astype(np.float32), y[::-1]).used[::-1]
    # A neighbour that no one could tell from a training row may stand in for it.
    assert found.sum() == 2000 and found[:2000].mean() > 0.98


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("rows", [10, 100, 300, 2000])
def test_a_separate_test_set_stays_whole(source, rows):
    for seed in range(3):
        X, y = SOURCES[source](np.random.default_rng(seed), 300 + rows)
        assert not trained(X[:300], y[:300], 200).recognise(X[300:], y[300:]).used.any()


@pytest.mark.parametrize("source", ["continuous", "one decimal", "images"])
def test_part_of_the_table_and_copies_of_it(source):
    X, y = SOURCES[source](np.random.default_rng(3), 150)
    record = SeenRows.of(X[:100], y[:100])
    for rows in (np.arange(70, 120), np.arange(30), np.arange(300) % 150):
        np.testing.assert_array_equal(record.recognise(X[rows], y[rows]).used, rows < 100)


def test_one_training_row_among_others_that_could_not_equal_it_by_chance():
    X, y = continuous(np.random.default_rng(4), 600)
    assert np.flatnonzero(SeenRows.of(X[:100], y[:100]).recognise(X[99:], y[99:]).used).tolist() == [0]


def test_rows_that_training_repeated():
    X, y = continuous(np.random.default_rng(5), 150)
    oversampled = np.r_[np.arange(100), np.repeat(np.arange(10), 9)]
    np.testing.assert_array_equal(
        SeenRows.of(X[oversampled], y[oversampled]).recognise(X, y).used, np.arange(150) < 100
    )


def test_rounding_that_spoils_some_features():
    cancer = us.load_data("cancer")
    rng = np.random.default_rng(6)
    logged = np.c_[1.7e9 + rng.uniform(0, 9000, 300), rng.normal(size=(300, 5))], rng.integers(2, size=300)
    for (X, y), saved in (((cancer.X, cancer.y), lambda X: X.round(3)), (logged, np.float32)):
        found = trained(X, y, 200).recognise(saved(X[::-1]), y[::-1])
        assert np.array_equal(found.used[::-1], np.arange(len(X)) < 200) and not found.unsure


def test_rows_that_are_rounded_beyond_recognition_are_said_to_be():
    X, y = np.random.default_rng(7).normal(size=(300, 12)), np.arange(300) % 2
    record = trained(X, y, 200)
    assert record.recognise(X.round(1), y).used[:200].mean() > 0.9
    found = record.recognise((X * 3).round() / 3, y)
    assert found.unsure and 0 < found.used.sum() < 200


def test_new_measurements_at_the_same_places_are_new_rows():
    rng = np.random.default_rng(8)
    places, y = rng.uniform(0, 90, (200, 2)), rng.integers(2, size=200)
    first, second = (np.c_[places, rng.normal(size=(200, 2))] for _ in range(2))
    assert not SeenRows.of(first, y).recognise(second, y).used.any()
