"""The spike-response neuron's loops over time, and SLAYER's gradients through them.

Signals are float32 `[..., neuron, step, sample]`, so that a layer is one matrix product and each loop here
runs over adjacent samples. A spike is stored as 1: its height 1/Ts and a convolution's factor Ts cancel.
"""

from math import e, exp
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit

# Keeps a decaying trace from becoming subnormal, which many processors handle a hundred times more slowly.
_FLOOR = np.float32(1e-20)


class Alpha(NamedTuple):
    """The kernel `gain · k · decay^k` at steps k below `length`, and 0 from there on."""

    gain: float
    decay: float
    length: int

    @classmethod
    def of(cls, peak: float, tau: float, cut: float, steps: int) -> "Alpha":
        """peak · (k/τ) · e^(1 − k/τ), ending before its first sample after the peak that is below `cut`."""
        k = np.arange(steps + 1)
        faded = (k > tau) & (np.abs(peak * k / tau * np.exp(1 - k / tau)) < cut)
        return cls(peak * e / tau, exp(-1 / tau), int(faded.argmax()) if faded.any() else steps + 1)


@njit(inline="always")
def _constants(kernel: Alpha) -> tuple:
    """For a recursion that gives the cut kernel: an input `length` steps old is taken out of both traces."""
    left = kernel.decay**kernel.length
    return np.float32(kernel.gain), np.float32(kernel.decay), np.float32(left), np.float32(kernel.length)


@njit(cache=True, nogil=True)
def _convolve(signal: np.ndarray, kernel: Alpha, backward: bool, result: np.ndarray) -> None:
    rows, steps, samples = signal.shape
    gain, decay, left, length = _constants(kernel)
    falling, rising = np.empty(samples, np.float32), np.empty(samples, np.float32)
    for row in range(rows):
        falling[:], rising[:] = 0, 0
        for count in range(steps):
            step = steps - 1 - count if backward else count
            if count >= kernel.length:
                old = step + kernel.length if backward else step - kernel.length
                for sample in range(samples):
                    falling[sample] -= left * signal[row, old, sample]
                    rising[sample] -= left * length * signal[row, old, sample]
            for sample in range(samples):
                result[row, step, sample] = gain * rising[sample]
                trace = falling[sample] + signal[row, step, sample] + _FLOOR
                falling[sample] = decay * trace
                rising[sample] = decay * (rising[sample] + trace)


@njit(cache=True, nogil=True)
def _fire(potential: np.ndarray, thresholds: np.ndarray, kernel: Alpha, spikes: np.ndarray) -> None:
    """Adds the refractory response to `potential` in place."""
    rows, steps, samples = potential.shape
    gain, decay, left, length = _constants(kernel)
    falling, rising = np.empty(samples, np.float32), np.empty(samples, np.float32)
    for row in range(rows):
        falling[:], rising[:] = 0, 0
        for step in range(steps):
            if step >= kernel.length:
                for sample in range(samples):
                    falling[sample] -= left * spikes[row, step - kernel.length, sample]
                    rising[sample] -= left * length * spikes[row, step - kernel.length, sample]
            threshold = thresholds[row, step]
            for sample in range(samples):
                level = potential[row, step, sample] + gain * rising[sample]
                spike = np.float32(level >= threshold)
                potential[row, step, sample], spikes[row, step, sample] = level, spike
                trace = falling[sample] + spike + _FLOOR
                falling[sample] = decay * trace
                rising[sample] = decay * (rising[sample] + trace)


def _rows(signal: torch.Tensor) -> np.ndarray:
    return signal.detach().cpu().contiguous().numpy().reshape(-1, *signal.shape[-2:])


def _blank(signal: torch.Tensor) -> torch.Tensor:
    return torch.empty(signal.shape, dtype=torch.float32)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, signal: torch.Tensor, kernel: Alpha, backward: bool) -> torch.Tensor:
        context.kernel, context.direction = kernel, backward
        result = _blank(signal)
        _convolve(_rows(signal), kernel, backward, _rows(result))
        return result.to(signal.device)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Convolve.apply(gradient, context.kernel, not context.direction), None, None


def convolve(signal: torch.Tensor, kernel: Alpha) -> torch.Tensor:
    """The kernel's response to a signal. Errors travel back in time by correlation with it."""
    return _Convolve.apply(signal, kernel, False)


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, current: torch.Tensor, thresholds: np.ndarray, kernels: tuple, surrogate: tuple
    ) -> torch.Tensor:
        potential, spikes = _blank(current), _blank(current)
        _convolve(_rows(current), kernels[0], False, _rows(potential))
        _fire(_rows(potential), thresholds.reshape(-1, current.shape[-2]), kernels[1], _rows(spikes))
        context.kept = potential, thresholds, kernels[0], surrogate
        return spikes.to(current.device)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        potential, thresholds, response, (height, width) = context.kept
        distance = (potential - torch.from_numpy(thresholds)[..., None]).abs_().mul_(-1 / width)
        error = distance.clamp_(min=-30).exp_().mul_(gradient.cpu())
        result = _blank(error)
        _convolve(_rows(error), response._replace(gain=response.gain * height), True, _rows(result))
        return result.to(gradient.device), None, None, None


def fire(
    current: torch.Tensor,
    thresholds: np.ndarray,
    kernels: tuple[Alpha, Alpha],
    surrogate: tuple[float, float],
) -> torch.Tensor:
    """The spikes of neurons whose weighted input spikes are `current`, under the `kernels` ε and ν.

    `thresholds` is `[..., neuron, step]`. A spike's slope is height · exp(−|u − θ| / width), by `surrogate`.
    """
    whole = np.array(np.broadcast_to(thresholds, current.shape[:-1]), np.float32, order="C")
    return _Fire.apply(current, whole, kernels, surrogate)


@njit(cache=True, nogil=True)
def _shift(signal: np.ndarray, shifts: np.ndarray, result: np.ndarray) -> None:
    rows, steps, samples = signal.shape
    for row in range(rows):
        source, target = signal[row].reshape(-1), result[row].reshape(-1)
        gap = min(abs(shifts[row]), steps) * samples
        kept = len(source) - gap
        if shifts[row] >= 0:
            target[:gap] = 0
            source, target = source[:kept], target[gap:]
        else:
            target[kept:] = 0
            source, target = source[gap:], target[:kept]
        for place in range(kept):
            target[place] = source[place]


def _shifted(signal: torch.Tensor, shifts: np.ndarray) -> torch.Tensor:
    if not shifts.any():
        return signal.view_as(signal)
    result = _blank(signal)
    _shift(_rows(signal), np.broadcast_to(shifts, signal.shape[:-2]).flatten(), _rows(result))
    return result.to(signal.device)


class _Delay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, signal: torch.Tensor, delays: torch.Tensor) -> torch.Tensor:
        context.shifts, context.shape = delays.detach().cpu().numpy().astype(np.int64), delays.shape
        late = _shifted(signal, context.shifts)
        context.save_for_backward(late)
        return late

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        (late,) = context.saved_tensors
        of_signal = of_delays = None
        if context.needs_input_grad[0]:
            of_signal = _shifted(gradient, -context.shifts)
        if context.needs_input_grad[1]:
            slope = late.neg()
            slope[..., 1:, :] += late[..., :-1, :]
            of_delays = slope.mul_(gradient).sum(dim=(-2, -1)).sum_to_size(context.shape)
        return of_signal, of_delays


def delay(signal: torch.Tensor, delays: torch.Tensor) -> torch.Tensor:
    """`signal[damage, neuron, step, sample]`, later by the whole steps of `delays[damage, neuron]`."""
    return _Delay.apply(signal.expand(max(len(signal), len(delays)), -1, -1, -1), delays)
