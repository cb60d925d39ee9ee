"""What every task must do, held against scores that scikit-learn or plain NumPy gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

import unscathed as us
from unscathed.faults.base import as_fault
from unscathed.models.evaluator import Evaluator

ROWS = 48


class AbsoluteError(us.Task):
    """A task from outside the package."""

    name = "MAE"
    greater_is_better = False
    bounds = (0, np.inf)

    def sample_scores(self, outputs, targets):
        return np.abs(outputs - targets).mean(axis=1)


class Cut(us.Source):
    def __init__(self, X, y, size):
        self._X, self._y, self._size = X, y, size

    def __len__(self):
        return len(self._X)

    def batches(self):
        for start in range(0, len(self), self._size):
            stop = min(len(self), start + self._size)
            yield us.Batch(self._X[start:stop], None if self._y is None else self._y[start:stop], start, stop)


@dataclass
class Case:
    """`score(outputs, y, clean)` and `changed(outputs, clean, y)` are the oracles."""

    module: nn.Module
    X: np.ndarray
    y: Any
    task: Any
    score: Any
    changed: Any

    def outputs(self, weights=None):
        with torch.no_grad():
            return torch.func.functional_call(self.module, weights or {}, torch.from_numpy(self.X)).numpy()


def make(name):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    width = {"one logit": 1, "probability": 1}.get(name, 3)
    layers = [nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, width), *[nn.Sigmoid()] * (name == "probability")]
    shape = (ROWS, 5)
    if "pixels" in name:
        layers, shape = [nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 3, 1)], (ROWS, 1, 4, 5)
    layers[2].bias.data.zero_()
    case = Case(nn.Sequential(*layers), 2 * rng.normal(size=shape).astype(np.float32), None, None, None, None)
    noisy = case.outputs() + 0.05 * rng.normal(size=case.outputs().shape)
    cut = 0.5 * (name == "probability")

    def by_row(flags):
        return flags.reshape(len(flags), -1).any(axis=1)

    if name in ("classes", "one-hot", "agreement", "F1", "pixels", "agreement of pixels"):
        case.y = None if "agreement" in name else noisy.argmax(axis=1)
        if name == "pixels":
            case.y[:, 0] = -100
        truth = case.outputs().argmax(axis=1) if case.y is None else case.y
        case.score = lambda out: metrics.accuracy_score(truth[truth >= 0], out.argmax(axis=1)[truth >= 0])
        case.changed = lambda out, clean: by_row((out.argmax(axis=1) != clean.argmax(axis=1)) & (truth >= 0))
        case.y = np.eye(3)[truth] if name == "one-hot" else case.y
        if name == "F1":
            case.task = us.Measure(
                lambda out, y: metrics.f1_score(y, out.argmax(1), average="macro"), greater_is_better=True
            )
            case.score = lambda out: case.task.function(out, truth)
    elif name in ("one logit", "probability", "labels"):
        case.y = (noisy > cut).astype(int).squeeze()
        case.score = lambda out: 1 - metrics.hamming_loss(case.y, (out > cut).squeeze())
        case.changed = lambda out, clean: by_row((out > cut) != (clean > cut))
    elif name == "own":
        case.y, case.task = noisy, AbsoluteError()
        case.score = lambda out: metrics.mean_absolute_error(noisy, out)
        case.changed = lambda out, clean: by_row(~np.isclose(out, clean, 1e-4, 1e-5))
    else:
        truth = noisy if name == "regression" else case.outputs().astype(float)
        case.y, case.task = noisy if name == "regression" else None, us.Regression()
        case.score = lambda out: metrics.mean_squared_error(truth, out) ** 0.5
        case.changed = lambda out, clean: by_row(np.abs(out - clean) > 0.01 * truth.std(axis=0))
    return case


CLASSIFIERS = ["classes", "one-hot", "one logit", "probability", "labels", "pixels"]
OTHERS = ["agreement", "agreement of pixels", "regression", "regression without targets", "F1", "own"]


@pytest.fixture(params=CLASSIFIERS + OTHERS)
def name(request):
    return request.param


@pytest.fixture
def case(name):
    return make(name)


def dead(case, damage):
    """The module's weights with those of a synapse-dead damage set to 0 by hand."""
    weights = {name: each.detach().clone() for name, each in case.module.named_parameters()}
    for edit in damage.edits:
        weights[edit.group].view(-1)[torch.as_tensor(edit.index)] = 0
    return weights


def test_a_sweep_gives_the_oracles_scores(case, name, tmp_path):
    model, clean = us.from_torch(case.module), case.outputs()
    result = us.sweep(model, case.X, case.y, task=case.task, rates=[0, 0.3], trials=4, out=tmp_path)
    assert result.trials["changed"].sum() > 0
    for row in result.trials.itertuples():
        outputs = case.outputs(dead(case, us.replay(result, row.task, model, case.X, case.y)))
        assert row.score == pytest.approx(case.score(outputs), abs=1e-6)
        assert row.changed == case.changed(outputs, clean).sum()
    stored = us.read_results(tmp_path)
    for table in (stored.summary, stored.table(), stored.networks):
        assert ("accuracy" in table) == (name in CLASSIFIERS)
    np.testing.assert_allclose(stored.summary["score"], result.trials.groupby("rate")["score"].mean())
    assert (stored.summary["changed_low"] <= stored.summary["changed"]).all()
    assert stored.summary["changed"][1] < stored.summary["changed_high"][1] or stored.summary["changed"][1] == 1


@pytest.mark.parametrize("fault", ["synapse-dead", "neuron-random"])
def test_scores_do_not_depend_on_the_batches(case, fault):
    whole, cut = (
        us.sweep(
            us.from_torch(case.module), Cut(case.X, case.y, size), task=case.task, fault=fault, rates=[0.5], trials=3
        )
        for size in (ROWS, 7)
    )
    assert whole.trials["changed"].tolist() == cut.trials["changed"].tolist() and whole.trials["changed"].any()
    np.testing.assert_allclose(whole.trials["score"], cut.trials["score"], rtol=1e-5)


@pytest.mark.parametrize("size", [ROWS, 20])
def test_a_scan_gives_the_oracles_effects(case, size, tmp_path, caplog):
    us.scan(us.from_torch(case.module), Cut(case.X, case.y, size), task=case.task, out=tmp_path)
    found, clean = us.read_results(tmp_path), case.outputs()
    assert "quick scan" not in caplog.text
    for group, changes in found.score_change.items():
        for site in range(changes.size):
            outputs = case.outputs(dead(case, us.Damage((us.Edit(group, np.array([site]), "remove"),))))
            assert changes.flat[site] == pytest.approx(case.score(outputs) - case.score(clean), abs=1e-5)
            assert found.changed[group].flat[site] == case.changed(outputs, clean).sum()
    worst = max(
        -found.scale.sign("a test") * each.flat[site]
        for each in found.score_change.values()
        for site in range(each.size)
    )
    assert found.table()["most_lost"].max() == pytest.approx(worst) and worst > 0


def test_a_destroyed_chip_is_neither_tolerated_nor_yield(case):
    model = us.from_torch(case.module)
    result = us.sweep(model, case.X, case.y, task=case.task, rates=[0, 1], trials=3)
    assert result.tolerated_rate().bracket == (0, 1) and result.chip_yield()["yield"].tolist() == [1, 0]


def test_outputs_that_are_not_finite_are_the_worst(case):
    evaluator = Evaluator(
        us.from_torch(case.module), us.Source.take(Cut(case.X, case.y, ROWS), np.arange(ROWS)), task=case.task
    )
    ruin = us.Damage((us.Edit("2.bias", np.arange(len(case.module[2].bias)), "set", np.nan),))
    scores = evaluator.score([ruin, *as_fault("synapse-dead").draw(evaluator.sites(), 0.2, np.random.default_rng(0))])
    assert scores.changed[0] == scores.nonfinite[0] == ROWS and scores.nonfinite[1] == 0
    assert evaluator.scale.sign("a test") * (scores.score[1] - scores.score[0]) > 0


def test_the_worst_case_is_worse_than_chance(case):
    found = us.worst_case(us.from_torch(case.module), case.X, case.y, task=case.task, faults=3)
    sign = 1 if case.task is None or case.task.greater_is_better else -1
    assert sign * (found["random"].iloc[-1] - found.iloc[-1, 4]) > 0


@pytest.mark.parametrize("name", ["one logit", "pixels", "agreement", "regression", "own"])
def test_hardening_helps_on_other_rows(case):
    model, sign = us.from_torch(case.module), 1 if case.task is None or case.task.greater_is_better else -1
    protected = us.protect(model, case.X, case.y, task=case.task, budget=1, rates=[0.1])
    both = us.sweep({"plain": model, "protected": protected}, case.X, case.y, task=case.task, rates=[0.1], trials=200)
    assert sign * both.paired("plain", "protected")["difference"].iloc[-1] > 0 and both.trials["samples"].max() < ROWS

    defects = us.Damage((us.Edit("0.weight", np.arange(1), "remove"), us.Edit("2.bias", np.arange(1), "add", 0.7)))
    repaired = us.repair(model, case.X, case.y, task=case.task, defects=defects)
    before, after = (case.score(each.outputs(case.X, damage=defects)) for each in (model, repaired))
    assert sign * (after - before) > 0
