"""The lanes compile differently for each kind of CPU, so this file also runs itself as the lesser ones."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numba import njit
from numba.core.codegen import get_host_cpu_features

from unscathed.engines.event import lanes


@njit
def operate(values, words, out, masks):
    given, mask = lanes.load(values, 0), lanes.load_mask(words, 0)
    lanes.store(out, 0, lanes.add_where(mask, given, -7))
    lanes.store(out, 1, lanes.add_where(mask, given, given))
    lanes.store(out, 2, lanes.zero_where(mask, lanes.raised_to(given, -3)))
    lanes.store(out, 3, lanes.zero_from(given, 5))
    lanes.store(masks, 0, lanes.both(lanes.reaches(given, 5), lanes.every_lane()))
    lanes.store(masks, 1, lanes.either(mask, lanes.no_lane()))
    return lanes.worth_adding(mask)


def test_lanes_act_as_arrays_do():
    rng = np.random.default_rng(0)
    for dtype in (np.int16, np.int32, np.float64):
        for mask in [*np.eye(128, dtype=np.bool_), rng.random(128) < 0.5]:
            values = rng.integers(-20, 20, 128).astype(dtype)
            out, masks = np.zeros((4, 128), dtype), np.zeros(4, np.uint64)
            assert operate(values, np.packbits(mask, bitorder="little").view(np.uint64), out, masks)
            sums = [values - 7 * mask, values + values * mask]
            np.testing.assert_array_equal(out, [*sums, values.clip(-3) * ~mask, values * (values < 5)])
            bits = np.unpackbits(masks.view(np.uint8), bitorder="little")
            np.testing.assert_array_equal(bits.reshape(2, 128), [values >= 5, mask])


@pytest.mark.parametrize(("cpu", "features"), [("generic", ""), ("haswell", "+avx2")])
def test_lesser_cpus(cpu, features):
    if features not in get_host_cpu_features():
        pytest.skip(f"this CPU lacks {features}")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    test_lanes_act_as_arrays_do()
