"""What each fault does to stored values, against what its definition says."""

import struct

import numpy as np
import pytest
from scipy import stats

from unscathed import InputError
from unscathed.faults.base import as_fault
from unscathed.faults.editing import count_altered, damaged
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Float, Integer


def under(fault, values, storage, rate, kind="synapse"):
    group = Group("layer.weight", kind, values, storage)
    (damage,) = as_fault(fault).draw(Sites([group]), rate, np.random.default_rng(0))
    return damaged(group, damage.edits).reshape(values.shape), damage, count_altered(group, damage.edits)


def test_a_random_weight_takes_each_other_level_equally_often():
    before = np.tile(np.array([-1, 0, 1], np.int8), 4000)
    after, damage, altered = under("weight-random", before, Integer(-1, 1), 1.0)
    assert altered == damage.faulted == len(before)
    for level in (-1, 0, 1):
        values, counts = np.unique(after[before == level], return_counts=True)
        assert set(values) == {-1, 0, 1} - {level}
        assert stats.chisquare(counts).pvalue > 1e-3


def test_a_random_float_is_uniform_over_its_groups_range():
    after, _, _ = under("weight-random", np.linspace(-1, 3, 5000), Float("float64"), 1.0)
    assert stats.kstest(after, stats.uniform(-1, 4).cdf).pvalue > 1e-3


def test_noise_is_gaussian_in_units_of_the_largest_magnitude():
    before = np.linspace(-4, 2, 20_000)
    after, _, _ = under("weight-noise", before, Float("float64"), 0.1)
    assert stats.kstest(after - before, stats.norm(0, 0.4).cdf).pvalue > 1e-3


def test_a_dead_zero_is_faulted_but_not_altered():
    _, damage, altered = under("synapse-dead", np.array([0, 1, 0, -1], np.int8), Integer(-1, 1), 1.0)
    assert (damage.sites, damage.faulted, altered) == (4, 4, 2)


@pytest.mark.parametrize(("at", "expected"), [("low", {-3}), ("high", {5}), ("either", {-3, 5}), (2, {2})])
def test_stuck_weights(at, expected):
    after, _, _ = under(f"weight-stuck,at={at}", np.tile(np.arange(-3, 6, dtype=np.int8), 9), Integer(-7, 7), 1.0)
    assert set(after) == expected


@pytest.mark.parametrize(
    ("fault", "storage", "before", "after"),
    [
        ("bit-flip,bits=7", Integer(-127, 127), 5, -123),
        ("bit-flip,bits=7", Integer(-127, 127, "sign-magnitude"), 5, -5),
        ("bit-flip,bits=0", Integer(-127, 127, "sign-magnitude"), -4, -5),
        ("bit-flip,bits=0", Integer(-1, 1), -1, -2),
        ("bit-stuck-0,bits=0-1", Integer(-127, 127), 7, 4),
        ("bit-stuck-1,bits=0+3", Integer(0, 15), 2, 11),
        ("bit-flip,bits=31", Float("float32"), 1.5, -1.5),
        ("bit-flip,bits=30", Float("float32"), 1.0, np.inf),
        ("bit-flip,bits=10", Float("float16"), 1.0, 0.5),
        ("bit-flip,bits=6", Float("bfloat16"), 1.0, 1.5),
    ],
)
def test_bits_are_those_of_the_storage_format(fault, storage, before, after):
    values = np.array([before], np.int8 if isinstance(storage, Integer) else np.float32)
    assert under(fault, values, storage, 1.0)[0][0] == after


@pytest.mark.parametrize("rate", [0.001, 0.3])
def test_k_flips_change_k_bits(rate):
    before = np.random.default_rng(1).normal(size=500).astype(np.float32)
    after, damage, altered = under("bit-flip,count=exact", before, Float(), rate)
    words = (struct.unpack("500I", each.tobytes()) for each in (before, after))
    flipped = sum(bin(a ^ b).count("1") for a, b in zip(*words, strict=True))
    assert flipped == damage.faulted == altered == 16_000 * rate


def test_equal_weights_stick_at_the_storable_ends():
    assert set(under("weight-stuck", np.full(50, 7, np.int8), Integer(-7, 7), 1.0)[0]) == {-7, 7}


def test_a_delay_moves_one_step_and_stays_legal():
    before = np.tile([1.0, 2.0, 3.0], 100)
    after, _, _ = under("delay-shift", before, Integer(1, 3), 1.0, "delay")
    assert set(np.abs(after - before)) == {1}
    assert set(after[before == 2]) == {1, 3} and set(after[before != 2]) == {2}


@pytest.mark.parametrize(("fault", "along"), [("row-dead", 0), ("column-dead", 1)])
def test_a_dead_line_is_one_tile_long(fault, along):
    after, damage, _ = under(f"{fault},tile=4", np.ones((8, 12), np.float32), Float(), 0.5)
    lines = np.moveaxis(after, along, -1).reshape(-1, 4)
    assert set(lines.sum(axis=1)) == {0, 4}
    assert (damage.sites, damage.faulted) == (24, 12) and after.sum() == 48


def test_no_later_fault_revives_a_dead_synapse():
    group = Group("w", "synapse", np.ones(50), Float("float64"))
    (damage,) = as_fault(["synapse-dead", "weight-noise"]).draw(Sites([group]), 0.5, np.random.default_rng(0))
    assert np.count_nonzero(damaged(group, damage.by_group()["w"]) == 0) == 25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("synapse-ded", 'Did you mean "synapse-dead"'),
        ("bit-flip,bit=3", 'Did you mean "bits"'),
        ("bit-flip,bits=high", "write bit positions"),
        ("neuron-dead,window=9:3", "start:stop"),
        ("synapse-dead,count", "name=value"),
        ("threshold-shift,factor=-1", "factor must be"),
    ],
)
def test_a_miswritten_fault_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        as_fault(text)


def test_a_fault_reads_back_from_its_text():
    fault = as_fault(["bit-flip,bits=23-30,count=exact,share=0.01", "neuron-random,per=trial,window=3:9"])
    assert as_fault(str(fault)) == fault
