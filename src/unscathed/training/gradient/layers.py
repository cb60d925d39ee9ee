"""What Whetstone and SLAYER share: their layers' widths, and descent under any damage."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unscathed.engines.tensors import under_edits
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import BIT_OPERATIONS, Group, Kind
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count
from unscathed.training.aware import Aware
from unscathed.training.gradient.descent import DrawDamages

Hidden = int | Sequence[int] | None
# Under `aware`, each step runs this many damaged chips beside a sound one.
DAMAGED_CHIPS = 3


def hidden_widths(hidden: Hidden, classes: int) -> list[int]:
    """The hidden layers. By default there is one, of the paper's 20 neurons for up to three classes."""
    if hidden is None:
        return [int(np.clip(6 * classes, 20, 256))]
    widths: list[Any] = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
    for width in widths:
        check_count("hidden", width, 1, limits.NEURONS)
    return widths


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be true or false, not {value!r}.")


def check_layers(widths: Sequence[int]) -> None:
    limits.check_limit("the number of weights", float(np.dot(widths[:-1], widths[1:])), limits.WEIGHTS)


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
