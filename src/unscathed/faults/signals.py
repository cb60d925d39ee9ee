"""What an edit does to the outputs of neurons while a network runs, for every engine that holds them in arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unscathed.faults.edit import Edit
from unscathed.faults.editing import storable
from unscathed.faults.sampling import as_indices, subkey, uniform_table
from unscathed.faults.sites import Group
from unscathed.faults.storage import Integer
from unscathed.faults.upsets import flips
from unscathed.support.errors import InputError

# After these operations, a neuron's output no longer depends on what it computed.
FORCING = ("remove", "set", "random")


def damage_outputs(
    outputs: Any,
    group: Group,
    edits: Sequence[Edit],
    samples: np.ndarray | None = None,
    step: int = 0,
    repeat: int | None = None,
) -> Any:
    """The outputs of a group of neurons under its edits. Gradients flow through what the edits leave.

    Parameters
    ----------
    outputs
        A NumPy array or a torch tensor of shape (samples, ..., neurons). It is not changed.
    samples
        Each row's place in its batch, by default 0, 1, 2, ...
    step
        The time step, for a network that has them.
    repeat
        How many of the group's `repeats` this inference has computed before this call. By default, one a step.
    """
    samples = np.arange(len(outputs)) if samples is None else samples
    for edit in edits:
        if edit.holds_at(step) and edit.operation == "flip":
            outputs = _flipped(outputs, edit, group, samples, step if repeat is None else repeat)
        elif edit.holds_at(step):
            index = as_indices(edit.index)
            old = outputs[..., :0] if edit.operation in FORCING else outputs[..., index]
            outputs = outputs.copy() if isinstance(outputs, np.ndarray) else outputs.clone()
            outputs[..., index] = edited_outputs(old, edit, group, samples, step)
    return outputs


def flipped_values(values: Any, masks: np.ndarray, group: Group) -> Any:
    """Some outputs of a group, as an array or a tensor, with the bits of the masks inverted in the group's format."""
    storage, is_array = group.storage, isinstance(values, np.ndarray)
    if not isinstance(storage, Integer) and str(values.dtype).removeprefix("torch.") != storage.name:
        raise InputError(f'"{group.name}" is said to put out {storage}, but computes {values.dtype}. Make them agree.')
    old = values if is_array else (values.detach().float() if storage.bits < 32 else values.detach()).cpu().numpy()
    with np.errstate(invalid="ignore"):
        new = storage.decode((words := storage.encode(old)) ^ masks)
    if isinstance(storage, Integer):
        # Several spikes in one step are more than the storage's one bit, and the others stay.
        new = new + (old - storage.decode(words))
    return new.astype(values.dtype) if is_array else values.new_tensor(new)


def _flipped(outputs: Any, edit: Edit, group: Group, samples: np.ndarray, repeat: int) -> Any:
    rows, sites, masks = flips(edit, group, samples)
    flat = outputs.reshape(len(samples), -1)
    sites = sites - repeat * group.size
    now = (sites >= 0) & (sites < flat.shape[1])
    if not now.any():
        return outputs
    flat = flat.copy() if isinstance(flat, np.ndarray) else flat.clone()
    flat[rows[now], sites[now]] = flipped_values(flat[rows[now], sites[now]], masks[now], group)
    return flat.reshape(outputs.shape)


def edited_outputs(old: Any, edit: Edit, group: Group, samples: np.ndarray, step: int = 0) -> Any:
    """What one edit makes of `old[sample, ..., neuron hit]`. The result can be broadcast to that shape."""

    def like_old(table: Any) -> Any:
        table = np.atleast_2d(table)
        table = table.reshape(len(table), *[1] * (old.ndim - 2), table.shape[-1])
        return table.astype(old.dtype) if isinstance(old, np.ndarray) else old.new_tensor(table.astype(np.float64))

    if edit.operation in FORCING:
        return like_old(forced_outputs(edit, group, samples))
    if edit.operation == "xor":
        return flipped_values(old, np.asarray(edit.operand, np.uint64), group)
    if edit.operation == "drop":
        chances = uniform_table(subkey(edit.key, step), samples + edit.first_sample, as_indices(edit.index))
        kept = like_old(chances >= edit.operand)
        if not group.spiking or not len(samples) or not chances.size or old.max() <= 1:
            return old * kept
        return _thinned(old, like_old(chances), edit.operand, kept)
    if edit.operation == "scale":
        zero = group.zero_at(edit.index)
        new = (
            old * like_old(edit.operand) + like_old(zero * (1.0 - edit.operand))
            if np.any(zero)
            else old * like_old(edit.operand)
        )
    else:
        new = old + like_old(edit.operand)
    if not isinstance(group.storage, Integer):
        return new
    # A level or a spike stays one. An output that was none, such as two spikes in one step, is not forced to be.
    new = new + (new.round() - new) * (old == old.round())
    return new.clip(old.clip(max=group.storage.low), old.clip(min=group.storage.high))


def _thinned(counts: Any, chances: Any, rate: Any, kept: Any) -> Any:
    """Where a neuron fires several spikes in one step, each is lost by itself. `kept` serves all other places."""
    from scipy.stats import binom

    def as_array(values: Any) -> np.ndarray:
        values = values if isinstance(values, np.ndarray) else values.detach().cpu().double().numpy()
        return np.broadcast_to(values, counts.shape)

    spikes, lost = as_array(counts), np.zeros(counts.shape)
    several = (spikes > 1) & (spikes == spikes.round()) & np.isfinite(spikes)
    keep = 1 - np.broadcast_to(rate, counts.shape)[several]
    left = binom.ppf(as_array(chances)[several].clip(1e-12, 1 - 1e-12), spikes[several], keep)
    # What `kept` would leave of them is corrected, so that the counts stay whole.
    lost[several] = (spikes * as_array(kept))[several] - left
    return counts * kept - (lost.astype(counts.dtype) if isinstance(counts, np.ndarray) else counts.new_tensor(lost))


def forced_outputs(edit: Edit, group: Group, samples: np.ndarray) -> np.ndarray:
    """What the neurons under an edit that is `FORCING` output, shape (1 or samples, neurons hit)."""
    index = as_indices(edit.index)
    if edit.operation == "random":
        shares = uniform_table(np.uint64(edit.key), samples + edit.first_sample, index)
        return level_at(shares, group, (group.flat if edit.highest is None else edit.highest)[index])
    level = group.zero_at(index) if edit.operation == "remove" else storable(edit.operand, group)
    return np.broadcast_to(level, (1, len(index)))


def level_at(shares: np.ndarray, group: Group, highest: np.ndarray) -> np.ndarray:
    """Turn uniform numbers in [0, 1) into uniform outputs of neurons, from their lowest to their `highest`."""
    low = lowest_output(group)
    return low + (
        np.floor(shares * (highest + 1.0 - low)) if isinstance(group.storage, Integer) else shares * (highest - low)
    )


def lowest_output(group: Group) -> float:
    if group.lowest is not None:
        return group.lowest
    return group.storage.low if isinstance(group.storage, Integer) else 0
