"""Scores that would look plausible if they were wrong, against values worked out apart from the package."""

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_squared_error
from torch import nn
from torch.utils.data import DataLoader

import unscathed as us
from tests.models.test_tasks import X, linear, wrapped

FEW = {"rates": [0, 0.5], "trials": 4}


def clean(*given, **options):
    return us.sweep(*given, rates=[0], trials=1, **options).summary["score"][0]


def error(function, **options):
    return us.Measure(function, greater_is_better=False, **options)


class AbsoluteError(us.Task):
    name, greater_is_better = "error", False

    def __init__(self, power=1):
        self.power = power

    def sample_scores(self, outputs, targets):
        return (np.abs(outputs - targets) ** self.power).mean(axis=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda outputs, y: np.mean((outputs - y) ** 2),
        lambda outputs, y: np.mean((outputs[:, 0] - y) ** 2),
        lambda outputs, y: np.mean((outputs - y[:, None]) ** 2),
        mean_squared_error,
    ],
)
def test_a_single_output_meets_its_own_target_however_the_measure_is_written(function):
    model = linear(1)
    assert clean(model, X, model.outputs(X)[:, 0] + 0.5, measure=error(function)) == pytest.approx(0.25)


def test_a_measure_may_write_to_its_arguments():
    def in_place(outputs, y):
        y -= outputs
        outputs[:] = 0
        return np.abs(y).mean()

    model, y = linear(2), np.ones((40, 2))
    found = [us.sweep(model, X, y, measure=error(f), **FEW).trials for f in (in_place, lambda o, y: abs(y - o).mean())]
    assert found[0][["score", "changed"]].equals(found[1][["score", "changed"]]) and np.all(y == 1)


def test_a_task_that_writes_to_its_arguments_is_refused():
    class InPlace(AbsoluteError):
        def sample_scores(self, outputs, targets):
            outputs -= targets
            return np.abs(outputs).mean(axis=1)

    with pytest.raises(us.InputError, match="writes to its arguments"):
        clean(linear(2), X, np.ones((40, 2)), task=InPlace())


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("options", [{"task": AbsoluteError()}, {"measure": error(mean_squared_error)}])
def test_the_unit_of_the_outputs_changes_no_conclusion(options, labelled):
    found = []
    for unit in (1, 2.0**-24):
        model = wrapped(lambda: nn.Linear(4, 2), output=lambda outputs, unit=unit: unit * outputs)
        result = us.sweep(model, X, model.outputs(X) + unit / 8 if labelled else None, trials=10, **options)
        found.append((float(result.tolerated_rate()), result.trials["changed"].tolist()))
    assert found[0][0] == pytest.approx(found[1][0]) and found[0][0] < 0.3
    assert found[0][1] == found[1][1] and any(found[0][1])


def test_models_that_are_swept_together_are_held_to_the_smallest_drop():
    models = {"small": linear(2), "large": wrapped(lambda: nn.Linear(4, 2), output=lambda outputs: 100 * outputs)}
    own = us.sweep(models["small"], X, task="regression", **FEW).scale.drop
    for order in (models, dict(reversed(models.items()))):
        assert us.sweep(order, X, task="regression", **FEW).scale.drop == own


def test_tasks_of_other_settings_are_not_paired():
    first, same, other = (us.sweep(linear(2), X, task=AbsoluteError(power), **FEW) for power in (1, 1, 2))
    assert not us.paired(first, same)["difference"].any()
    with pytest.raises(us.InputError, match="one measure"):
        us.paired(first, other)


def test_seeds_agree_on_the_tolerated_rate_although_single_trials_are_wild():
    model = wrapped(lambda: nn.Linear(4, 16), nn.ReLU, lambda: nn.Linear(16, 2))
    found = [us.sweep(model, X, task="regression", fault="bit-flip", seed=seed).tolerated_rate() for seed in range(4)]
    assert max(each.low for each in found) <= min(each.high for each in found) < 1
    assert max(found) < 2 * min(found)


@pytest.mark.parametrize(("gap", "options"), [(np.nan, {}), (0, {"task": us.Classification(multi_label=False)})])
def test_one_hot_rows_without_a_class_are_left_out(gap, options):
    model = linear(3)
    labels = np.eye(3)[model.predict(X)]
    labels[0], labels[1] = gap, np.roll(labels[1], 1)
    assert clean(model, X, labels, **options) == 38 / 39


@pytest.mark.parametrize(
    ("gap", "options"),
    [
        (-100, {}),
        (255, {"task": us.Classification(ignore=255)}),
        (np.nan, {"measure": us.Measure(lambda o, y: np.mean(o.argmax(axis=1) == y), greater_is_better=True)}),
    ],
)
def test_samples_that_are_not_scored(gap, options):
    model = linear(3)
    labels = model.predict(X).astype(type(gap))
    labels[1], labels[2:6] = (labels[1] + 1) % 3, gap
    assert clean(model, X, labels, **options) == 35 / 36


def test_masks_hold_the_numbers_of_named_classes():
    model, images = wrapped(lambda: nn.Conv2d(1, 3, 1), classes=["sky", "road", "car"]), X.reshape(4, 1, 8, 5)
    masks = model.outputs(images).argmax(axis=1)
    assert clean(model, images, masks) == 1
    masks[:, 0] = 255
    with pytest.raises(us.InputError, match="ignore="):
        clean(model, images, masks)


def test_unsigned_outputs_do_not_wrap_around():
    task = us.Regression(tolerance=5)
    answers, undamaged = np.array([[10], [10]], np.uint8), np.array([[12], [20]], np.uint8)
    assert task.changed(answers, undamaged, np.zeros((2, 1))).tolist() == [False, True]


@pytest.mark.parametrize("fault", ["neuron-saturated", "neuron-random"])
def test_padding_does_not_set_what_a_faulty_neuron_puts_out(fault):
    class LoudPadding(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.hidden, self.head = nn.Embedding(9, 6), nn.Linear(6, 8), nn.Linear(8, 5)
            self.embedding.weight.data[0] *= 20

        def forward(self, input_ids, attention_mask):
            return self.head(self.hidden(self.embedding(input_ids)).relu())

    def padded(texts):
        tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}

    torch.manual_seed(0)
    model, texts = us.from_torch(LoudPadding()), [torch.randint(1, 9, (1 + n % 6,)) for n in range(12)]
    one, many = (us.sweep(model, DataLoader(texts, size, collate_fn=padded), fault=fault, **FEW) for size in (1, 6))
    assert one.trials["score"].tolist() == many.trials["score"].tolist() and one.trials["score"].min() < 1
