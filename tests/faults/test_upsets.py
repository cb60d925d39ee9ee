"""Transient flips: how many there are, where they fall, and what they make of a value."""

import struct

import numpy as np
import pytest
import torch
from scipy import stats

import unscathed as us
from unscathed.faults.base import as_fault
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Sites
from unscathed.faults.storage import Float, Integer
from unscathed.faults.upsets import flips

CODES = us.Group("codes", "neuron", np.full(5, 127), Integer(-128, 127), zero=-3)
FLOATS = us.Group("floats", "neuron", np.ones(30, np.float32), repeats=2)
SITES, BITS = Sites([CODES, FLOATS]), 5 * 8 + 30 * 2 * 32


def table(damage, samples):
    """A row a sample, and a column for each exposed bit of both groups, with 1 where it flips."""
    parts = []
    for group in SITES:
        words = np.zeros((len(samples), group.in_flight), np.uint64)
        for edit in damage.by_group().get(group.name, ()):
            rows, sites, masks = flips(edit, group, samples)
            words[rows, sites] = masks
        parts.append((words[..., None] >> np.arange(group.storage.bits, dtype=np.uint64)).reshape(len(samples), -1) & 1)
    return np.hstack(parts).astype(int)


@pytest.mark.parametrize("count", [0, 1, 3, 30, 64, 65, 900, BITS])
def test_each_inference_has_the_count_and_all_bits_are_equally_likely(count):
    (damage,) = as_fault("activation-flip").draw_exactly(SITES, count, np.random.default_rng(count))
    hit = table(damage, np.arange(min(12_000, 1 + 300_000 // max(1, count))))
    assert (damage.sites, damage.faulted, damage.altered(SITES)) == (BITS, count, count)
    assert (hit.sum(axis=1) == count).all()
    if 0 < count < BITS:
        assert stats.chisquare(hit.sum(axis=0)).pvalue > 1e-3


@pytest.mark.parametrize("rate", [1e-3, 0.1])
def test_at_a_rate_bits_flip_independently(rate):
    (damage,) = as_fault("activation-flip").draw(SITES, rate, np.random.default_rng(0))
    counts = table(damage, np.arange(4000)).sum(axis=1)
    assert stats.binomtest(counts.sum(), 4000 * BITS, rate).pvalue > 1e-3
    assert counts.var() == pytest.approx(BITS * rate * (1 - rate), rel=0.1)


def test_a_sample_meets_the_same_flips_in_any_batch():
    (damage,) = as_fault("activation-flip").draw_exactly(SITES, 2, np.random.default_rng(0))
    later = damage.for_batch(40, SITES)
    np.testing.assert_array_equal(table(later, np.array([3, 0])), table(damage, np.arange(50))[[43, 40]])


def test_bits_are_selected():
    (damage,) = as_fault("activation-flip,bits=7+30").draw(SITES, 1.0, np.random.default_rng(0))
    assert damage.sites == 5 + 30 * 2 * 2
    np.testing.assert_array_equal(damage.outputs(CODES, np.array([[0, 1, -1, 127, -128]])), [[-128, -127, 127, -1, 0]])


@pytest.mark.parametrize("as_given", [np.asarray, torch.from_numpy])
def test_a_flip_inverts_the_bits_of_a_float_in_its_own_repeat(as_given):
    (damage,) = as_fault("activation-flip").draw_exactly(Sites([FLOATS]), 3, np.random.default_rng(1))
    clean = np.random.default_rng(0).normal(size=(20, 2, 30)).astype(np.float32)
    expected = clean.reshape(20, -1).copy()
    for row, site, mask in zip(*flips(damage.edits[0], FLOATS, np.arange(20)), strict=True):
        (word,) = struct.unpack("I", struct.pack("f", expected[row, site]))
        (expected[row, site],) = struct.unpack("f", struct.pack("I", word ^ int(mask)))
    at_once = damage_outputs(as_given(clean), FLOATS, damage.edits)
    in_turn = [damage_outputs(as_given(clean[:, n]), FLOATS, damage.edits, repeat=n) for n in range(2)]
    for found in (np.asarray(at_once), np.stack(in_turn, axis=1)):
        np.testing.assert_array_equal(found.reshape(20, -1), expected)


def test_signals_of_another_format_than_declared_are_refused():
    group = us.Group("wide", "neuron", np.ones(3), Float("float64"))
    with pytest.raises(us.InputError, match="said to put out float64, but computes float32"):
        us.Damage((us.Edit("wide", np.arange(1), "xor", 1),)).outputs(group, np.ones((2, 3), np.float32))


def test_flips_are_no_defects(tmp_path):
    (damage,) = as_fault("activation-flip").draw_exactly(SITES, 1, np.random.default_rng(0))
    with pytest.raises(us.InputError, match="Replay their trial"):
        us.save_defects(damage, tmp_path / "chip.csv")
    with pytest.raises(us.InputError, match="not drawn for"):
        damage.check(Sites([CODES, us.Group("floats", "neuron", np.ones(30, np.float32), repeats=3)]))
