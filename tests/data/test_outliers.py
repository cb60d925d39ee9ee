import numpy as np
import pytest

import unscathed as us
from unscathed.data.outliers import find_limits
from unscathed.training.methods import trainer_for

IRIS = us.load_data("iris")
TRAIN, TEST = (IRIS.take(rows) for rows in IRIS.split())
QUICK = {"compact": {}, "reservoir": {}, "eons": {"generations": 30}, "whetstone": {}, "slayer": {}, "fixed-point": {}}


@pytest.mark.parametrize("method", QUICK)
def test_a_few_wild_cells_do_not_spoil_training(method, caplog):
    X = TRAIN.X.copy()
    X[0], X[1, 3], X[2, 2:] = -999, -999, 1e9
    assert trainer_for(method, {"random_state": 0, **QUICK[method]}).fit(X, TRAIN.y).score(TEST.X, TEST.y) >= 0.88
    assert "7 training values lie far from all others" in caplog.text


@pytest.mark.parametrize("name", ["iris", "wine", "cancer", "digits"])
def test_sound_data_is_left_as_it_is(name):
    data = us.load_data(name)
    for split in range(10):
        training = data.take(data.split(split)[0])
        assert find_limits(training.X, training.y) == ()


@pytest.mark.parametrize(
    ("values", "limits"),
    [
        (np.r_[np.linspace(0, 4, 97), 5000, 7000, -999], (-1, 5)),
        (np.r_[np.linspace(0, 4, 70), [-999] * 30], (-1, 5)),
        (np.r_[np.arange(99) % 2, -999], (-0.25, 1.25)),
        (np.r_[np.arange(499) % 25 == 0, -999], (-0.25, 1.25)),
    ],
    ids=["a few", "a code in many rows", "a flag", "a rare flag"],
)
def test_wild_values_end_up_just_outside_the_others(values, limits):
    assert find_limits(values[:, None]) == ((0, *limits),)


def test_far_values_that_mark_a_class_are_not_wild():
    y = np.repeat([0, 1, 2], [900, 20, 20])
    rows = np.random.default_rng(0).normal(size=(940, 1)) + 40 * y[:, None]
    assert find_limits(rows) and not find_limits(rows, y)


def test_a_saved_model_takes_wild_values_as_it_did_in_training(tmp_path):
    X, test = TRAIN.X.copy(), TEST.X.copy()
    X[::12, 1] = test[::3, 1] = -999
    us.save(us.Whetstone(random_state=0).fit(X, TRAIN.y).model_, tmp_path / "m.safetensors")
    assert np.mean(us.load(tmp_path / "m.safetensors").predict(test) == TEST.y) >= 0.9


@pytest.mark.parametrize("method", ["compact", "fixed-point"])
@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_the_unit_of_a_feature_does_not_matter(method, unit):
    assert trainer_for(method, {"random_state": 0}).fit(TRAIN.X * unit, TRAIN.y).score(TEST.X * unit, TEST.y) > 0.9
