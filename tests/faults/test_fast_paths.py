"""The kernels for large groups against the plain ways to the same result."""

import numpy as np
import pytest

from unscathed.faults import sampling
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Edit
from unscathed.faults.editing import WorkingCopy, damaged
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Float, Integer

WEIGHTS = Group("w", "synapse", np.random.default_rng(0).normal(size=20_003).astype(np.float32), Float())


@pytest.mark.parametrize(("size", "rate"), [(10**6, 0.01), (10**11, 1e-8), (1000, 1e-300)])
def test_the_gaps_between_sites_are_those_of_the_logarithm(size, rate):
    key = np.uint64(7)
    uniform = np.array([sampling.uniform(key, n) for n in range(11_000)])
    sites = np.cumsum(1 + np.floor(np.log(1 - uniform) / np.log1p(-rate))) - 1
    np.testing.assert_array_equal(sampling.sample(key, size, rate, False), sites[sites < size])


@pytest.mark.parametrize("group", [WEIGHTS, Group("w", "synapse", np.zeros(2051, np.int32), Integer(-3, 3))])
def test_noise_is_the_same_through_a_mask_and_through_indices(group):
    mask = np.arange(group.size) % 5 > 0
    found = damaged(group, [Edit("w", mask, "noise", 2.0, key=3)])
    np.testing.assert_array_equal(found, damaged(group, [Edit("w", np.flatnonzero(mask), "noise", 2.0, key=3)]))
    assert (found - group.flat)[mask].std() == pytest.approx(2, rel=0.15)


def test_stuck_weights_in_two_masks_equal_the_one_edit():
    fault, mask = as_fault("weight-stuck"), np.arange(WEIGHTS.size) % 3 == 0
    parts = fault.edits(WEIGHTS, mask, 0.3, 11)
    assert len(parts) == 2
    np.testing.assert_array_equal(damaged(WEIGHTS, parts), damaged(WEIGHTS, [fault.edit(WEIGHTS, mask, 0.3, 11)]))


@pytest.mark.parametrize(("bits", "positions"), [("0-31", np.arange(32)), ("1-3", np.arange(1, 4))])
def test_bit_sites_land_in_their_words(bits, positions):
    hits = np.sort(np.random.default_rng(1).choice(50 * len(positions), 70, replace=False))
    expected = np.zeros(50, np.uint64)
    np.bitwise_or.at(expected, hits // len(positions), (1 << positions[hits % len(positions)]).astype(np.uint64))
    edit = as_fault(f"bit-flip,bits={bits}").edit(WEIGHTS, hits, 0.1, 0)
    np.testing.assert_array_equal(edit.index, np.flatnonzero(expected))
    np.testing.assert_array_equal(edit.operand, expected[expected > 0])


def test_a_working_copy_forgets_damage_of_any_size():
    copy, rng = WorkingCopy(WEIGHTS), np.random.default_rng(2)
    for rate in (0.001, 0.5, 0.018, 0.001, 0.0):
        (damage,) = as_fault("weight-random").draw(Sites([WEIGHTS]), rate, rng)
        copy.damage(damage.edits)
        np.testing.assert_array_equal(copy.values, damaged(WEIGHTS, damage.edits))
