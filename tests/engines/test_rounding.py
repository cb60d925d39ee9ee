import numpy as np
import pytest
import torch

from unscathed.engines.rounding import parse_storage
from unscathed.faults.sites import Axes, Group
from unscathed.support.errors import InputError

WEIGHTS = (np.random.default_rng(0).normal(size=(4, 6, 3)) * np.logspace(-3, 0, 6)[:, None]).astype(np.float32)


def test_each_target_has_a_scale_as_in_pytorchs_own_quantiser():
    group, scale = parse_storage("int6").rounded(Group("w", "synapse", WEIGHTS, axes=Axes(1)))
    scales = torch.tensor(WEIGHTS).abs().amax((0, 2)) / 31
    theirs = torch.fake_quantize_per_channel_affine(torch.tensor(WEIGHTS), scales, torch.zeros(6).int(), 1, -31, 31)
    np.testing.assert_allclose(group.values * scale, theirs, rtol=1e-6)
    assert group.storage.bits == 6


def test_the_blocks_of_a_grouped_transposed_convolution_have_scales_of_their_own():
    group, _ = parse_storage("int8").rounded(Group("w", "synapse", WEIGHTS, axes=Axes(1, 2, 0)))
    assert (np.abs(group.values).reshape(2, 2, 6, 3).max((1, 3)) == 127).all()


def test_one_scale_a_tensor():
    group, scale = parse_storage("int4-sign-magnitude-per-tensor").rounded(Group("w", "synapse", WEIGHTS))
    assert scale == pytest.approx(np.abs(WEIGHTS).max() / 7) and str(group.storage) == "4-bit sign-magnitude"


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"])
def test_floats_round_as_in_pytorch(name):
    group, scale = parse_storage(name).rounded(Group("w", "synapse", WEIGHTS))
    kind, weights = getattr(torch, name), torch.tensor(WEIGHTS)
    if scale is not None:
        weights = weights / (weights.abs().amax((1, 2), keepdim=True) / torch.finfo(kind).max)
    np.testing.assert_array_equal(group.values, weights.to(kind).float())


@pytest.mark.parametrize("text", ["int1", "int17", "float8", "float16-per-tensor", "int8-per-row", 8])
def test_an_unknown_format_is_refused(text):
    with pytest.raises(InputError, match="unknown storage"):
        parse_storage(text)
