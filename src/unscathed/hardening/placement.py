"""Moving neurons and synapses to the places on a chip where its defects hurt least.

Every move here leaves the undamaged network's function as it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from unscathed.campaigns.scan.spot_check import checked_scan
from unscathed.engines.event.network import EventNetwork
from unscathed.engines.network import Network
from unscathed.faults.damage import Damage, Edit, hit_mask
from unscathed.faults.editing import damaged
from unscathed.faults.neuron_faults import NeuronDead
from unscathed.faults.sites import Group, Sites
from unscathed.faults.synapse_faults import SynapseDead
from unscathed.models.evaluator import Evaluator

# The assignment's time grows with the cube of a layer's width.
_WIDEST = 4096


def placed(evaluator: Evaluator, damage: Damage) -> Network:
    """The bench's network, rearranged for a chip with `damage`."""
    network = evaluator.model.network
    if isinstance(network, EventNetwork):
        return _place_events(network, evaluator, damage.by_group())
    sites, edits = evaluator.logical_sites(), damage.by_group()
    values: dict[str, np.ndarray] = {}
    for chain in network.chains(evaluator.inputs):
        axes = dict.fromkeys(chain.rows, 0) | dict.fromkeys(chain.columns, 1)
        if not chain.rows or not chain.columns or any(sites[name].grid is not None for name in axes):
            continue
        now = {name: values.get(name, sites[name].values) for name in axes}
        width = len(now[chain.rows[0]])
        if width <= _WIDEST:
            order = _best_order(sites, now, axes, edits, width)
            values |= {name: _reordered(now[name], axis, order) for name, axis in axes.items()}
    return network.with_values(values)


def _by_neuron(values: np.ndarray, axis: int, width: int) -> np.ndarray:
    return np.moveaxis(values, axis, 0).reshape(width, -1)


def _reordered(values: np.ndarray, axis: int, order: np.ndarray) -> np.ndarray:
    moved = _by_neuron(values, axis, len(order))[order].reshape(np.moveaxis(values, axis, 0).shape)
    return np.ascontiguousarray(np.moveaxis(moved, 0, axis))


def _stuck(group: Group, edits: Sequence[Edit]) -> tuple[np.ndarray, np.ndarray]:
    """Where the edits spoil a value, and what they make of it."""
    reach = 4 * max(map(abs, group.span))
    values = np.nan_to_num(damaged(group, edits).astype(float)).clip(-reach, reach)
    return hit_mask(group.size, edits).reshape(group.shape), values.reshape(group.shape)


def _best_order(
    sites: Sites,
    now: Mapping[str, np.ndarray],
    axes: Mapping[str, int],
    edits: Mapping[str, list[Edit]],
    width: int,
) -> np.ndarray:
    """The neuron to put in each place, so that the squared errors that reach the next layer are least."""
    weights = {name: _by_neuron(now[name], axes[name], width).astype(float) for name in axes if now[name].ndim > 1}
    power = [sum((each**2).sum(axis=1) for name, each in weights.items() if axes[name] == side) for side in (0, 1)]
    cost = np.zeros((width, width))
    for name, each in weights.items():
        if name in edits:
            spoiled, stuck = (_by_neuron(part, axes[name], width) for part in _stuck(sites[name], edits[name]))
            stuck = stuck * spoiled
            errors = each**2 @ spoiled.T - 2 * each @ stuck.T + (stuck**2).sum(axis=1)
            # An error on the way in is passed on by the outgoing weights, and the other way round.
            cost += errors * np.reshape(power[1 - axes[name]], (-1, 1))
        neurons = name.rpartition(".")[0]
        for edit in edits.get(neurons, ()) if axes[name] == 0 else ():
            lost = hit_mask(sites[neurons].size, [edit])
            cost += np.outer(power[0] * power[1], lost.reshape(width, -1).mean(axis=1))
    # Among equally good orders, neurons stay where they are.
    return linear_sum_assignment(cost.T - 1e-9 * np.abs(cost).max() * np.eye(width))[1]


def _harmless_first(evaluator: Evaluator, group: Group, edits: Sequence[Edit]) -> np.ndarray:
    """The order of a group's sites that puts the least critical ones in the places that the edits spoil."""
    spoiled = hit_mask(group.size, edits)
    dead = NeuronDead() if group.kind.is_signal else SynapseDead()
    harm = checked_scan(evaluator, dead, group, np.arange(group.size)).changed[:, 0]
    order = np.empty(group.size, np.int64)
    order[np.argsort(~spoiled, kind="stable")] = np.lexsort((np.abs(group.flat), harm))
    return order


def _place_events(network: EventNetwork, evaluator: Evaluator, edits: Mapping[str, list[Edit]]) -> EventNetwork:
    """A sparse chip holds synapses and neurons in tables, so any entry can take any synapse or hidden neuron."""
    synapses, neurons = np.arange(len(network.weights)), np.arange(len(network.thresholds))
    if spoiling := [edit for name in edits if name.startswith("synapses") for edit in edits[name]]:
        synapses = _harmless_first(evaluator, network.sites["synapses"], spoiling)
    if spoiling := [edit for name in edits if name.startswith("hidden") for edit in edits[name]]:
        hidden = network.members["hidden"]
        neurons[hidden] = hidden[_harmless_first(evaluator, network.sites["hidden"], spoiling)]
    place = np.argsort(neurons)
    return replace(
        network,
        **{name: getattr(network, name)[neurons] for name in ("thresholds", "leaky")},
        **{name: getattr(network, name)[synapses] for name in ("weights", "delays")},
        **{name: place[getattr(network, name)[synapses]] for name in ("sources", "targets")},
        names=network.names and tuple(network.names[neuron] for neuron in neurons),
    )
