"""Moving neurons and synapses to the places on a chip where its defects matter least.

Every move here leaves the undamaged network's function as it is.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from scipy.optimize import linear_sum_assignment

from unscathed.campaigns.scan.spot_check import checked_scan
from unscathed.engines.network import Network
from unscathed.faults.damage import Damage, Edit, hit_mask
from unscathed.faults.editing import damaged
from unscathed.faults.neuron_faults import NeuronDead
from unscathed.faults.sites import Axes, Group, Sites
from unscathed.faults.synapse_faults import SynapseDead
from unscathed.models.evaluator import Evaluator

# The assignment's time grows with the cube of a layer's width.
_WIDEST = 4096


def placed(evaluator: Evaluator, damage: Damage) -> Network:
    """The evaluator's network, rearranged for a chip with `damage`. One that cannot be is returned as it is."""
    network, sites, edits = evaluator.model.network, evaluator.logical_sites(), damage.by_group()
    if (permuted := network.permuted(partial(_least_critical_first, evaluator, edits))) is not None:
        return permuted
    values: dict[str, np.ndarray] = {}
    for chain in network.chains(evaluator.inputs):
        axes = dict.fromkeys(chain.rows, 0) | dict.fromkeys(chain.columns, 1)
        if not chain.rows or not chain.columns or not all(_is_plain(sites[name]) for name in axes):
            continue
        now = {name: values.get(name, sites[name].values) for name in axes}
        width = len(now[chain.rows[0]])
        if width <= _WIDEST:
            order = _best_order(sites, now, axes, edits, width, chain.neurons)
            values |= {name: _reordered(now[name], axis, order) for name, axis in axes.items()}
            network = network.reordered(chain, order)
    try:
        return network.with_values(values) if values else network
    except NotImplementedError:
        return network


def _is_plain(group: Group) -> bool:
    """Whether it is a dense array with its targets first, in which 0 stands for 0."""
    return group.grid is None and group.axes == Axes() and not np.any(group.zero)


def _by_neuron(values: np.ndarray, axis: int, width: int) -> np.ndarray:
    return np.moveaxis(values, axis, 0).reshape(width, -1)


def _reordered(values: np.ndarray, axis: int, order: np.ndarray) -> np.ndarray:
    moved = _by_neuron(values, axis, len(order))[order].reshape(np.moveaxis(values, axis, 0).shape)
    return np.ascontiguousarray(np.moveaxis(moved, 0, axis))


def _stuck(group: Group, edits: Sequence[Edit]) -> tuple[np.ndarray, np.ndarray]:
    """Where the edits hit a value, and what they make of it."""
    reach = 4 * max(map(abs, group.span))
    values = np.nan_to_num(damaged(group, edits).astype(float)).clip(-reach, reach)
    return hit_mask(group.size, edits).reshape(group.shape), values.reshape(group.shape)


def _best_order(
    sites: Sites,
    now: Mapping[str, np.ndarray],
    axes: Mapping[str, int],
    edits: Mapping[str, list[Edit]],
    width: int,
    neurons: str | None,
) -> np.ndarray:
    """The neuron to put in each place, so that the squared errors that reach the next layer are least."""
    weights = {name: _by_neuron(now[name], axes[name], width).astype(float) for name in axes if now[name].ndim > 1}
    power = [sum((each**2).sum(axis=1) for name, each in weights.items() if axes[name] == side) for side in (0, 1)]
    cost = np.zeros((width, width))
    for name, each in weights.items():
        if name in edits:
            hit, stuck = (_by_neuron(part, axes[name], width) for part in _stuck(sites[name], edits[name]))
            stuck = stuck * hit
            errors = each**2 @ hit.T - 2 * each @ stuck.T + (stuck**2).sum(axis=1)
            # An error on the way in is passed on by the outgoing weights, and the other way round.
            cost += errors * np.reshape(power[1 - axes[name]], (-1, 1))
    for edit in edits.get(neurons or "", ()):
        lost = hit_mask(sites[edit.group].size, [edit])
        cost += np.outer(power[0] * power[1], lost.reshape(width, -1).mean(axis=1))
    # Among equally good orders, neurons stay where they are.
    return linear_sum_assignment(cost.T - 1e-9 * np.abs(cost).max() * np.eye(width))[1]


def _least_critical_first(evaluator: Evaluator, edits: Mapping[str, list[Edit]], table: list[Group]) -> np.ndarray:
    """The order of a table's entries that puts the least critical ones in the places that the edits hit."""
    group = table[0]
    hit, order = hit_mask(group.size, (e for each in table for e in edits.get(each.name, ()))), np.arange(group.size)
    if hit.any():
        dead = NeuronDead() if group.kind.is_signal else SynapseDead()
        changed = checked_scan(evaluator, dead, group, np.arange(group.size)).changed[:, 0]
        order[np.argsort(~hit, kind="stable")] = np.lexsort((np.abs(group.flat), changed))
    return order
