from itertools import combinations

import numpy as np
import pytest

from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Integer
from unscathed.hardware.error_correction import ErrorCorrection
from unscathed.hardware.redundancy import TripleRedundancy


def weights(count):
    return Sites([Group("w", "synapse", np.full(count, 37, np.int8), Integer(-127, 127))])


def read(protection, sites, damage):
    return damaged(sites["w"], protection.reduce(damage, sites).by_group().get("w", []))


def test_check_bits_are_those_of_the_usual_codes():
    assert [ErrorCorrection.spare_bits(bits) for bits in (4, 8, 16, 32, 64)] == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(("fault", "wrong"), [("synapse-dead", 0.216), ("bit-flip,bits=2", 0.216)])
def test_copies_fail_too(fault, wrong):
    """Two or three of three copies fail with probability 3r² − 2r³."""
    sites = weights(40_000)
    protection = TripleRedundancy({"w": np.arange(20_000)})
    (damage,) = as_fault(fault).draw(protection.expand(sites), 0.3, np.random.default_rng(0))
    spoiled = read(protection, sites, damage) != 37
    assert damage.sites == 80_000
    assert spoiled[:20_000].mean() == pytest.approx(wrong, abs=0.01)
    assert spoiled[20_000:].mean() == pytest.approx(0.3, abs=0.01)


def test_ecc_mends_any_one_flip_and_leaves_any_two():
    sites, protection = weights(1), ErrorCorrection({"w": np.arange(1)})
    bits = [("w", bit) for bit in range(8)] + [("w#check", bit) for bit in range(5)]
    for count in (1, 2):
        for flips in combinations(bits, count):
            damage = Damage(tuple(Edit(name, np.arange(1), "xor", 1 << bit) for name, bit in flips))
            unmended = 37 ^ sum(1 << bit for name, bit in flips if name == "w")
            assert read(protection, sites, damage).view(np.uint8)[0] == (37 if count == 1 else unmended)
