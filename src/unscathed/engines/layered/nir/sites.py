"""What a NIR graph stores, as groups of sites."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from unscathed.engines.layered.nir.nodes import NirNode, NirRules
from unscathed.engines.layered.nir.wiring import Edge, Wiring
from unscathed.faults.sites import Group, Kind
from unscathed.faults.storage import Float, Integer
from unscathed.support import limits
from unscathed.support.errors import InputError
from unscathed.support.progress import log

# The arrays that faults can reach: how each one's group ends its name, and the group's kind.
_STORED = {
    "weight": ("weight", Kind.SYNAPSE),
    "bias": ("bias", Kind.SYNAPSE),
    "scale": ("scale", Kind.SYNAPSE),
    "delay": ("delay", Kind.DELAY),
    "threshold": ("threshold", Kind.THRESHOLD),
    "v_threshold": ("threshold", Kind.THRESHOLD),
    "tau": ("tau", Kind.LEAK),
    "tau_mem": ("tau", Kind.LEAK),
}


class Sparse(NamedTuple):
    """The flat positions of a matrix that are synapses, and the target and source neuron of each."""

    positions: np.ndarray
    grid: tuple[np.ndarray, np.ndarray]


def arrays_of(node: NirNode, wiring: Wiring, rules: NirRules) -> dict[str, np.ndarray]:
    """A node's checked arrays, with a value for each element, and delays in steps."""
    arrays = node.spread_arrays(wiring.given[node.name])
    for key, values in node.arrays.items():
        # Single precision leaves a τ of exactly one step a hair below it.
        if key.startswith("tau") and values.min() < rules.step * (1 - 1e-5):
            raise node.error(
                f"has a {key} of {values.min():g}, below the step of {rules.step:g}, so it would diverge. "
                "Look at step: it must be the one that the graph was written for, which framework=NAME sets"
            )
    if rules.firing == "multiple" and np.any(arrays.get("v_threshold", 1) <= 0):
        raise node.error('has a threshold that is not positive, which firing="multiple" needs')
    if "delay" in arrays:
        arrays["delay"] = _in_steps(node, arrays["delay"], rules.step)
    return arrays


def _in_steps(node: NirNode, delays: np.ndarray, step: float) -> np.ndarray:
    steps = np.rint(delays / step)
    if steps.min() < 0 or steps.max() > limits.DELAY:
        raise node.error(f"has delays outside 0 to {limits.DELAY:,} steps of {step:g}. Look at step")
    in_flight = prod(steps.shape) * (steps.max() + 2)
    limits.check_limit(f'the width × the delay of node "{node.name}"', in_flight, limits.NEURON_STEPS_IN_FLIGHT)
    if np.abs(steps - delays / step).max() > 0.01:
        log.warning(f'The delays of node "{node.name}" are rounded to whole steps of {step:g}.')
    return steps.astype(np.int32)


def longest_delay(arrays: Mapping[str, np.ndarray]) -> int:
    """NIR sets no range for delays. Ours leaves room for the longest to grow by a step."""
    return int(arrays["delay"].max()) + 1 if "delay" in arrays else 0


def exported_synapses(wiring: Wiring, edges: Sequence[Edge]) -> dict[str, Sparse]:
    """The real synapses of each matrix in a graph that was exported from an event network.

    There one matrix copies spikes onto the synapses, a Delay follows, and a second matrix weighs them. Only the
    weights in the second are synapses. All else in the matrices is wiring, which the chip does not store.
    """
    before, found = {target: source for source, target in edges}, {}
    for name, node in wiring.nodes.items():
        if (weight := node.arrays.get("weight")) is None:
            continue
        targets = columns = sources = np.empty(0, np.int64)
        if wiring.nodes[before[name]].kind == "Delay":
            columns, targets = np.nonzero(weight.T)
            sources = wiring.nodes[before[before[name]]].arrays["weight"].argmax(axis=1)[columns]
        found[f"{name}.weight"] = Sparse(targets * weight.shape[-1] + columns, (targets, sources))
    return found


def stored_groups(node: str, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The name of the group for each of a node's arrays that faults can reach."""
    return {key: f"{node}.{_STORED[key][0]}" for key in arrays if key in _STORED}


def groups_of(
    wiring: Wiring, arrays: Mapping[str, Mapping[str, np.ndarray]], timed: bool, sparse: Mapping[str, Sparse]
) -> list[Group]:
    groups = []
    for name in wiring.order:
        node = wiring.nodes[name]
        role = "input" if node.kind == "Input" else wiring.role(name) if node.is_neuron else "hidden"
        if node.is_neuron or (node.kind == "Input" and timed):
            spiking, tops = node.spiking or role == "input", np.ones(wiring.given[name], np.float32)
            groups.append(
                Group(name, Kind.NEURON, tops, Integer(0, 1) if spiking else Float(), role, spiking, timed, layer=name)
            )
        for key, group_name in stored_groups(name, arrays[name]).items():
            kind, values, real = _STORED[key][1], arrays[name][key], sparse.get(group_name)
            stored = Integer(0, longest_delay(arrays[name])) if kind is Kind.DELAY else Float(values.dtype.name)
            group = Group(group_name, kind, values, stored, "bias" if key == "bias" else role, timed=timed, layer=name)
            groups.append(replace(group, values=group.flat[real.positions], grid=real.grid) if real else group)
    if len({group.name for group in groups}) < len(groups):
        raise InputError("a node has the name of another node's weights or thresholds. Rename it.")
    return groups
