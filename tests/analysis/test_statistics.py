import numpy as np
import pandas as pd
import pytest
from scipy import stats

from unscathed.analysis import curves
from unscathed.analysis.figures.curves import pareto_front
from unscathed.analysis.intervals import bounded_interval, share_interval, t_interval
from unscathed.analysis.sample_sizes import faults_for_margin, trials_for_precision
from unscathed.analysis.tolerance import next_rates, tolerated_rate
from unscathed.models.tasks.scale import Scale


def table(*rows, rates=(0, 0.1, 0.2, 0.3)):
    return pd.DataFrame(rows, columns=pd.Index(rates, dtype=float))


@pytest.mark.parametrize(("scores", "area"), [((0.94, 0.894, 0.752, 0.624), 0.81), ((0.94, 0.918, 0.868, 0.76), 0.88)])
def test_the_papers_areas(scores, area):
    assert round(curves.area(table(scores), 0.3), 2) == area


def test_an_area_rests_on_steps_of_a_tenth_alone():
    assert curves.area(table((1, 0, 0.8, 0.4, 0), rates=(0, 0.05, 0.1, 0.2, 0.5)), 0.2) == pytest.approx(0.75)
    for rates, upto in (((0, 0.1, 0.5), 0.3), ((0, 0.1, 0.2), 0.3), ((0, 0.1, 0.2), 0.15)):
        assert np.isnan(curves.area(table((1, 0.8, 0), rates=rates), upto))


def one_trial_each(scores, rates=(0, 0.1, 0.2, 0.3)):
    return pd.DataFrame({"split": 0, "network": 0, "trial": 0, "rate": rates, "score": scores})


def test_a_wild_trial_counts_as_twenty_drops_towards_the_tolerated_rate():
    trials = pd.concat(one_trial_each((1.0, 1.0, 1.0), (0, 0.1, 0.12)).assign(trial=n) for n in range(40))
    trials.loc[(trials["rate"] > 0) & (trials["trial"] == 0), "score"] = 1e30
    trials.loc[(trials["rate"] > 0.1) & trials["trial"].isin([1, 2]), "score"] = np.inf
    # One wild trial in 40 costs half the drop, and three cost one and a half.
    assert tolerated_rate(trials, Scale("error", False, 0, np.inf, drop=0.5)) == pytest.approx(0.11)


def test_the_tolerated_rate_is_the_first_fall():
    wide = tolerated_rate(one_trial_each((0.9, 0.88, 0.82, 0.9)), Scale())
    assert (wide, wide.bracket, wide.located, repr(wide)) == (0.1, (0.1, 0.2), False, "between 0.1 and 0.2")
    narrow = tolerated_rate(one_trial_each((0.9, 0.88, 0.82), (0, 0.1, 0.12)), Scale())
    assert narrow == pytest.approx(0.11) and narrow.located
    assert tolerated_rate(one_trial_each((0.9, 0.9, 0.9, 0.89)), Scale()) == np.inf


@pytest.mark.parametrize(("scale", "networks"), [(0.003, 1), (0.9, 1), (1e-9, 1), (0.003, 5)])
def test_the_search_finds_a_known_tolerated_rate_among_catastrophic_trials(scale, networks):
    """A trial is ruined with odds 1 − exp(−rate / scale), and then loses half, so a tenth of the trials is 5 points."""
    rng, truth, found = np.random.default_rng(0), -scale * np.log(0.9), []
    for _ in range(20):
        trials, rates = pd.DataFrame(), [0, 1e-4, 1e-3, 1e-2, 0.1]
        while rates:
            new = pd.MultiIndex.from_product([[0], range(networks), rates, range(100 // networks)])
            new = new.to_frame(index=False, name=["split", "network", "rate", "trial"])
            new["score"] = 1 - 0.5 * (rng.random(len(new)) > np.exp(-new["rate"] / scale))
            rates = next_rates(trials := pd.concat([trials, new]), Scale())
        found.append(tolerated_rate(trials, Scale(), pooled=True))
    assert all(each.located for each in found)
    assert np.mean([0.75 < each / truth < 1.33 for each in found]) >= 0.8
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.9


def test_intervals_agree_with_scipy():
    exact = stats.binomtest(3, 40).proportion_ci(method="exact")
    share, gaffke = share_interval(3, 40), bounded_interval(np.arange(40) < 3.0)
    assert (share.low, share.high) == pytest.approx(tuple(exact))
    assert (gaffke.low, gaffke.high) == pytest.approx(tuple(exact), abs=0.008)
    values = np.random.default_rng(0).normal(size=9)
    ours = t_interval(values)
    assert (ours.low, ours.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_leveugles_sample_size():
    assert faults_for_margin(3_647_488, 0.01) == 9579
    assert faults_for_margin(10, 0.01) == 10


def scores(rng, count, catastrophic):
    return np.where(rng.random(count) < catastrophic, 0.1, rng.binomial(20, 0.95, count) / 20)


@pytest.mark.parametrize("catastrophic", [0, 0.002, 0.01, 0.1])
@pytest.mark.parametrize("sized", [False, True])
def test_intervals_cover_the_true_mean(catastrophic, sized):
    rng, truth = np.random.default_rng(0), 0.95 - 0.85 * catastrophic
    counts = [trials_for_precision(scores(rng, 100, catastrophic), 0.02) if sized else 100 for _ in range(300)]
    found = [bounded_interval(scores(rng, count, catastrophic)) for count in counts]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.93
    if sized:
        assert np.mean([max(each - each.low, each.high - each) <= 0.02 for each in found]) >= 0.85


def test_many_distinct_values_give_the_usual_width():
    values = np.random.default_rng(0).beta(5, 2, 20_000)
    ours, student = bounded_interval(values), t_interval(values)
    assert ours.high - ours.low == pytest.approx(student.high - student.low, rel=0.1)


def test_the_pareto_front():
    assert pareto_front(np.array([30, 10, 20, 20, 40]), np.array([0.7, 0.5, 0.8, 0.6, 0.9])).tolist() == [
        1,
        2,
        4,
    ]
