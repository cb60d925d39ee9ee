"""Exact products of 8-bit matrices, by the quickest routine that passes a test on this machine."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_EXACT_IN_FLOAT32 = 2**24
# Without VNNI, oneDNN adds pairs of products in 16 bits, which holds for weights that span no more.
_WIDEST_SPAN = 127
# Below this many multiplications, setting up an integer routine takes longer than it saves.
_WORTH_INTEGERS = 2**20


def _sums_fit_float32(weights: torch.Tensor, largest: int) -> bool:
    return weights.shape[1] * largest * 128 < _EXACT_IN_FLOAT32


def by_floats(weights: torch.Tensor, signals: torch.Tensor, largest: int = 128) -> torch.Tensor:
    """Exact on any device, TF32 included: the type is wide enough for every partial sum."""
    kind = torch.float32 if _sums_fit_float32(weights, largest) else torch.float64
    with torch.autocast(weights.device.type, enabled=False):
        return (weights.to(kind) @ signals.to(kind)).to(torch.int32)


def by_int_mm(weights: torch.Tensor, signals: torch.Tensor) -> torch.Tensor:
    return torch._int_mm(weights, signals)


def by_onednn(weights: torch.Tensor, signals: torch.Tensor) -> torch.Tensor:
    """The left factor must be unsigned, so the weights are raised, and a row of ones finds what that adds."""
    lift = -min(0, int(weights.min()))
    raised = torch.ones((len(weights) + 1, weights.shape[1]), dtype=torch.int8)
    torch.add(weights, lift, out=raised[:-1])
    packed = torch.ops.onednn.qlinear_prepack(signals.T.contiguous(), list(raised.shape))
    one, zero = torch.ones(1), torch.zeros(1, dtype=torch.int64)
    sums = torch.ops.onednn.qlinear_pointwise(
        raised.view(torch.uint8), 1.0, 0, packed, one, zero, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return sums[:-1].sub_(sums[-1], alpha=lift).to(torch.int32)


def _passes(routine: Product, low: int, high: int) -> bool:
    """Neither integer routine is public in torch, and some processors saturate, so each must prove itself."""
    rng = np.random.default_rng(0)
    weights, signals = rng.integers(low, high + 1, (67, 259)), rng.integers(-128, 128, (259, 70))
    weights[0], weights[1], signals[:, 0], signals[:, 1] = low, high, -128, 127
    try:
        found = routine(*(torch.from_numpy(each.astype(np.int8)) for each in (weights, signals)))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return np.array_equal(found.numpy(), weights @ signals)


@cache
def integer_routines() -> tuple[Product, ...]:
    """The routines that are quick and exact here. Without AVX-512 VNNI, `_int_mm` is a plain loop."""
    has = torch.cpu.get_capabilities()
    candidates = [
        (by_int_mm, has.get("avx512_vnni"), -128, 127),
        (by_onednn, has.get("avx2"), -64, _WIDEST_SPAN - 64),
    ]
    return tuple(routine for routine, quick, low, high in candidates if quick and _passes(routine, low, high))


def product(weights: torch.Tensor, signals: torch.Tensor, largest: int) -> torch.Tensor:
    """`weights[out, in] @ signals[in, sample]` as int32, for weights from −`largest` to `largest` − 1."""
    large = weights.numel() * signals.shape[1] >= _WORTH_INTEGERS and min(*weights.shape, *signals.shape) > 1
    if large and weights.is_cpu and torch.backends.mkldnn.enabled:
        routines = integer_routines()
        if by_int_mm in routines:
            return by_int_mm(weights, signals)
        if by_onednn in routines and 2 * largest - 1 <= _WIDEST_SPAN and _sums_fit_float32(weights, 2 * largest):
            return by_onednn(weights, signals)
    return by_floats(weights, signals, largest)
