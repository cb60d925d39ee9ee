import numpy as np
import pytest

import unscathed as us
from unscathed.data.outliers import without_outliers
from unscathed.training.methods import trainer_for

IRIS = us.load_data("iris")
TRAIN, TEST = (IRIS.take(rows) for rows in IRIS.split())
QUICK = {"compact": {}, "reservoir": {}, "eons": {"generations": 30}, "whetstone": {}, "slayer": {}, "fixed-point": {}}


@pytest.mark.parametrize("method", QUICK)
def test_a_few_wild_cells_do_no_harm(method, caplog):
    X = TRAIN.X.copy()
    X[0], X[1, 3], X[2, 2:] = -999, -999, 1e9
    assert trainer_for(method, {"random_state": 0, **QUICK[method]}).fit(X, TRAIN.y).score(TEST.X, TEST.y) >= 0.88
    assert "7 training values lie far from all others" in caplog.text


@pytest.mark.parametrize("name", ["iris", "wine", "cancer", "digits"])
def test_sound_data_is_left_as_it_is(name):
    data = us.load_data(name)
    for split in range(10):
        rows = data.X[data.split(split)[0]]
        assert without_outliers(rows)[0] is rows


def test_wild_values_stay_apart_from_the_others():
    rows = np.r_[np.linspace(0, 4, 97), 5000, 7000, -999][:, None]
    tamed, counts = without_outliers(rows)
    assert counts == {0: 3} and tamed[97:, 0].tolist() == [5, 5, -1] and np.array_equal(tamed[:97], rows[:97])
    flags = np.r_[np.arange(99) % 2, -999][:, None]
    assert without_outliers(flags)[0].min() == -0.25


@pytest.mark.parametrize("method", ["compact", "fixed-point"])
@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_the_unit_of_a_feature_does_not_matter(method, unit):
    assert trainer_for(method, {"random_state": 0}).fit(TRAIN.X * unit, TRAIN.y).score(TEST.X * unit, TEST.y) > 0.9
