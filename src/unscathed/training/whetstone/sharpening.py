"""Whetstone's activation, and the adaptive schedule that sharpens it."""

import numpy as np
import torch

_SIGNIFICANT = 0.15
# Five epochs of sharpening take a layer from 0 to 1, and one more is room for rounding.
_EPOCHS_A_LAYER = 6
# A loss on separable rows can go on falling for ever, so a pause is cut short.
_LONGEST_PAUSE = 4


def sharpened(sums: torch.Tensor, sharpness: float) -> torch.Tensor:
    """clip((x − 0.5)/(1.001 − s) + 0.5, 0, 1), which at s = 1 gives way to the step [x ≥ 0.5]."""
    if sharpness >= 1:
        return (sums >= 0.5).to(sums.dtype)
    slope = 1 / (1.001 - float(sharpness))
    return torch.nn.functional.hardtanh(sums * slope + (0.5 - 0.5 * slope), 0.0, 1.0)


class Sharpening:
    """Sharpens one layer at a time from the input side, and pauses while the loss recovers."""

    def __init__(self, layers: int, warm_up: int, batches: int) -> None:
        self.warm_up, self.batches = warm_up, batches
        self.most_epochs = warm_up + layers * _EPOCHS_A_LAYER * (1 + _LONGEST_PAUSE)
        self.sharpness = np.zeros(layers)
        # The reference loss, epochs since it fell, epochs into a pause, and whether sharpening is under way.
        self._memory = np.zeros(4)
        self._resting = False
        self.state = {"sharpness": self.sharpness, "schedule": self._memory}

    @property
    def finished(self) -> bool:
        return bool(self.sharpness[-1] == 1)

    def after_batch(self) -> None:
        if not self._memory[3] or self._resting:
            return
        layer = np.count_nonzero(self.sharpness == 1)
        self.sharpness[layer] += (0.25 if self.sharpness[layer] < 0.75 else 0.126) / self.batches
        if self.sharpness[layer] >= 0.999:
            self.sharpness[layer], self._resting = 1, True

    def after_epoch(self, epoch: int, loss: float) -> None:
        reference, stalled, paused, sharpening = self._memory.tolist()
        self._resting = False
        if epoch < self.warm_up:
            self._memory[0] = loss
            return
        change = (loss - reference) / max(reference, 1e-12)
        reference, stalled = (loss, 0) if change <= -_SIGNIFICANT else (reference, stalled + 1)
        paused += not sharpening
        if change >= _SIGNIFICANT if sharpening else stalled > 1 or paused >= _LONGEST_PAUSE:
            reference, stalled, paused, sharpening = loss, 0, 0, not sharpening
        self._memory[:] = reference, stalled, paused, sharpening
