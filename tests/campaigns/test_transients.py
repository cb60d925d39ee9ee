"""Sweeps of transient faults: the rate of silent data corruption, FIT, and what is done about it."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import unscathed as us
from unscathed.cli import main

FLIP = {"fault": "activation-flip", "counts": [1]}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3)).eval()
    X = 3 * torch.randn(300, 4)
    module[4].bias.data -= module(X).mean(0).detach()
    return us.from_torch(module), X.numpy(), module(X).argmax(1).numpy()


def test_corruption_has_the_binomial_interval_around_what_a_scan_finds(net):
    found = us.scan(*net, fault="activation-flip")
    exact = np.concatenate([each.ravel() for each in found.changed.values()]).mean() / 300
    results = us.sweep(*net, **FLIP)
    (row,) = results.corruption(upset_rate=2e-4).itertuples()
    changed = results.trials["changed"].sum()
    assert (row.sites, row.inferences, row.sdc) == (23 * 32, 30_000, changed / 30_000)
    assert (row.low, row.high) == pytest.approx(stats.binomtest(changed, 30_000).proportion_ci())
    assert row.low < exact < row.high
    assert (row.fit, row.fit_high) == pytest.approx((2e-4 * 736 * row.sdc, 2e-4 * 736 * row.high))


def test_layers_and_bits_each_give_what_a_scan_finds(net):
    found = us.scan(*net, fault="activation-flip,bits=29-31").by_bit()
    results = us.sweep(*net, fault="activation-flip,bits=29-31", counts=[1], per_layer=True, per_bit=True, trials=30)
    table = results.corruption()
    assert table["only"].tolist() == [f"{layer} | bit {bit}" for layer in "024" for bit in (29, 30, 31)]
    assert table["sites"].tolist() == [12] * 3 + [8] * 3 + [3] * 3
    np.testing.assert_allclose(table["sdc"], found["mean_changed"], atol=0.02)
    last = results.trials.iloc[-1]
    assert set(net[0].flips(net[1], us.replay(results, last["task"], *net))["bit"]) == {31}


def test_stored_bits_are_swept_one_by_one_too(net):
    trials = us.sweep(*net, fault="bit-flip,bits=0+30", rates=[1], per_bit=True, trials=1).trials
    assert trials["only"].tolist() == ["bit 0", "bit 30"] and trials["changed"][0] == 0 < trials["changed"][1]
    with pytest.raises(us.InputError, match="does not hit single bits"):
        us.sweep(*net, per_bit=True)


def test_clipping_removes_corruption():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 200), nn.ReLU(), nn.Linear(200, 100), nn.ReLU(), nn.Linear(100, 3))
    model, X = us.from_torch(module), torch.randn(300, 4).numpy()
    y = model.predict(X)
    clipped = us.protect(model, X[:200], y[:200], **FLIP)
    both = {"plain": model, "clipped": clipped}
    plain, safe = us.sweep(both, X[200:], y[200:], **FLIP, only=["0", "2"]).corruption().itertuples()
    assert safe.high < plain.low


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda net: us.sweep(*net, fault="activation-flip", upset_rate=1), "count of 1"),
        (lambda net: us.sweep(*net, fault="bit-flip", counts=[1], upset_rate=1), "one transient fault"),
        (lambda net: us.sweep(*net, fault="activation-flip,share=2", counts=[1], upset_rate=1), "count of 1"),
        (lambda net: us.sweep(*net, fault="activation-flip", counts=[737]), "736 bits to hit"),
        (lambda net: us.sweep(*net, fault="activation-flip,bits=32"), "bits from 0 to 31"),
        (lambda net: us.sweep(*net, fault="accumulator-flip"), "needs integer sums"),
        (lambda net: us.worst_case(*net, fault="activation-flip"), "needs faults that last"),
        (lambda net: us.Whetstone(aware="activation-flip:0.1").fit(*net[1:]), "needs faults that last"),
        (lambda net: us.protect(*net), "give a budget"),
    ],
)
def test_what_has_no_meaning_is_refused(net, call, cause):
    with pytest.raises(us.InputError, match=cause):
        call(net)


def test_the_command_gives_fit_for_the_newest_upset_rate_without_new_trials(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import torch\ndef build():\n    torch.manual_seed(0)\n    return torch.nn.Linear(4, 3)\n"
    )
    out, fits = tmp_path / "flight", []
    for rate in ("1e-3", "3e-3"):
        command = f"sweep {tmp_path}/net.py:build iris --fault activation-flip --counts 1 --trials 3 --json"
        assert main([*command.split(), "--upset-rate", rate, "--out", str(out)]) == 0
        (row,) = json.loads(capsys.readouterr().out)["corruption"]
        fits.append((row["fit"], (out / "trials.csv").stat().st_mtime_ns))
        page = (out / "report.html").read_text()
        assert f"{row['fit']:.3g} [" in page and f"{row['sdc']:.3%} [" in page and "Yield" not in page
    assert fits[1] == (pytest.approx(3 * fits[0][0]), fits[0][1]) and fits[0][0] > 0
