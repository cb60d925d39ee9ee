import numpy as np
import pytest
from scipy import stats

from unscathed.faults.base import as_fault
from unscathed.faults.sampling import as_indices, sample
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Float
from unscathed.support.errors import InputError

KEYS = np.random.default_rng(0).bit_generator.random_raw(3000)
# Small and large, for both the mask and the list of indices.
CASES = [(4, 0.1), (7, 0.5), (101, 0.9), (1000, 0.0013), (1000, 0.015), (5000, 0.3)]


@pytest.mark.parametrize(("size", "rate"), CASES)
def test_exact_counts_are_floor_or_ceil_with_the_right_mean(size, rate):
    drawn = [as_indices(sample(key, size, rate, True)) for key in KEYS]
    counts = np.array([len(np.unique(each)) for each in drawn])
    assert set(counts) <= {np.floor(size * rate), np.ceil(size * rate)}
    assert counts.mean() == pytest.approx(size * rate, abs=0.04)
    assert stats.chisquare(np.bincount(np.concatenate(drawn), minlength=size)).pvalue > 1e-3


@pytest.mark.parametrize(("size", "rate"), CASES)
def test_binomial_counts_have_binomial_moments(size, rate):
    drawn = [as_indices(sample(key, size, rate, False)) for key in KEYS]
    counts = np.array([len(each) for each in drawn])
    assert stats.binomtest(int(counts.sum()), size * len(KEYS), rate).pvalue > 1e-3
    assert counts.var() == pytest.approx(size * rate * (1 - rate), rel=0.12)


def layers(*sizes):
    return Sites(Group(f"fc{n}.weight", "synapse", np.ones(size, np.float32), Float()) for n, size in enumerate(sizes))


def test_sites_are_uniform_over_the_whole_selection():
    damages = as_fault("synapse-dead").draw(layers(10, 990), 0.1, np.random.default_rng(0), 2000)
    small = sum(len(as_indices(e.index)) for d in damages for e in d.edits if e.group == "fc0.weight")
    assert small / 200_000 == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize(("size", "count"), [(4, 1), (7, 7), (49, 1), (101, 90), (1000, 1), (1000, 19), (5000, 1500)])
def test_a_count_is_met_exactly_and_uniformly(size, count):
    damages = as_fault("synapse-dead,count=binomial").draw_exactly(layers(size), count, np.random.default_rng(0), 3000)
    drawn = [as_indices(damage.edits[0].index) for damage in damages]
    assert {len(np.unique(each)) for each in drawn} == {damage.faulted for damage in damages} == {count}
    assert stats.chisquare(np.bincount(np.concatenate(drawn), minlength=size)).pvalue > 1e-3


def test_a_count_is_of_bits_and_goes_by_each_members_share():
    fault, rng = as_fault(["synapse-dead,share=0.5", "bit-flip,bits=0-3"]), np.random.default_rng(0)
    for damage in fault.draw_exactly(layers(5, 20), 40, rng, 20):
        assert sum(len(as_indices(e.index)) for e in damage.edits if e.operation == "remove") == 20
        assert sum(np.bitwise_count(e.operand).sum() for e in damage.edits if e.operation == "xor") == 40
    assert rng.bit_generator.random_raw() == KEYS[20]
    assert not fault.draw_exactly(layers(5), 0, rng)[0].edits


@pytest.mark.parametrize(
    ("fault", "count", "cause"),
    [
        ("synapse-dead", 26, "has 25 sites"),
        ("bit-flip", 801, "has 800 bits"),
        ("synapse-dead,share=0.5", 3, "1.5 faults"),
        ("weight-noise", 1, "has no count"),
        ("synapse-dead", 1.5, "whole number"),
    ],
)
def test_a_count_that_cannot_be_met_is_refused(fault, count, cause):
    with pytest.raises(InputError, match=cause):
        as_fault(fault).draw_exactly(layers(5, 20), count, np.random.default_rng(0))


def test_a_batch_can_be_cut_anywhere():
    fault, sites = as_fault(["synapse-dead", "bit-flip"]), layers(50, 900)
    whole = fault.draw(sites, 0.01, np.random.default_rng(5), 5)
    rng = np.random.default_rng(5)
    parts = fault.draw(sites, 0.01, rng, 2) + fault.draw(sites, 0.01, rng, 3)

    def content(damages):
        return [[(e.group, e.index.tolist(), np.ravel(e.operand).tolist()) for e in d.edits] for d in damages]

    assert content(whole) == content(parts)
    assert content(whole)[0] != content(whole)[1]
