"""What trainers of dense layers share: the layers' widths, and weights under any damage."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unscathed.engines.tensors import under_edits
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import BIT_OPERATIONS, Group, Kind
from unscathed.support import limits
from unscathed.support.devices import check_device
from unscathed.support.errors import check_count
from unscathed.training.aware import Aware
from unscathed.training.gradient.descent import DrawDamages
from unscathed.training.trainer import Trainer

Hidden = int | Sequence[int] | None
# Under `aware`, each step runs this many damaged chips beside a sound one.
DAMAGED_CHIPS = 3


class DenseTrainer(Trainer):
    """A trainer of dense layers, whose setting `hidden` is the width of one hidden layer or a list of widths."""

    hidden: Hidden
    device: str

    def check(self) -> None:
        super().check()
        check_device(self.device)
        for width in self._hidden(2):
            check_count("hidden", width, 1, limits.NEURONS)

    def _hidden(self, classes: int) -> list[Any]:
        """By default there is one hidden layer, of the paper's 20 neurons for up to three classes."""
        if self.hidden is None:
            return [int(np.clip(6 * classes, 20, 256))]
        return list(self.hidden) if isinstance(self.hidden, list | tuple) else [self.hidden]

    def widths(self, inputs: int, classes: int, outputs: int) -> list[int]:
        widths = [inputs, *self._hidden(classes), outputs]
        limits.check_limit("the number of weights", float(np.dot(widths[:-1], widths[1:])), limits.WEIGHTS)
        return widths

    def step_work(self, rows: int, features: int) -> float:
        return 128.0 * features * float(np.max(self.hidden or 100))


def sound_and_damaged(aware: Aware | None) -> DrawDamages | None:
    return (lambda sites, rng: [Damage(), *aware.draw_around(sites, rng, DAMAGED_CHIPS)]) if aware else None


def under_bounded(master: torch.Tensor, group: Group, edits: Sequence[Sequence[Edit]]) -> torch.Tensor:
    """`under_edits`, with the huge values that flipped exponent bits give clamped, so that gradients stay finite."""
    if not any(edits):
        return master[None]
    whole = as_array(master).astype(group.values.dtype) if group.kind is Kind.DELAY else None
    used = under_edits(master, group, edits, whole)
    if not any(edit.operation in BIT_OPERATIONS for each in edits for edit in each):
        return used
    bound = 8 * float(master.detach().abs().max())
    return used.nan_to_num().clamp(-bound, bound)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy()
