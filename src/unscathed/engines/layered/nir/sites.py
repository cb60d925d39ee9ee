"""What a NIR graph stores, as groups of sites."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from unscathed.engines.layered.nir.nodes import NO_LEAK, NirNode, NirRules
from unscathed.engines.layered.nir.wiring import Edge, Wiring
from unscathed.faults.sites import Axes, Group, Kind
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
_CONSTANTS = {
    "r": "a neuron's input resistance, which no fault changes",
    "w_in": "a neuron's synaptic gain, which no fault changes",
    "tau_syn": "a synaptic time constant; leak-shift changes the membrane's",
    "v_leak": "a resting voltage, which no fault changes",
    "v_reset": "a reset voltage, which no fault changes",
}


class Sparse(NamedTuple):
    """The flat positions of a matrix that are synapses, and the target and source neuron of each."""

    positions: np.ndarray
    grid: tuple[np.ndarray, np.ndarray]


def arrays_of(node: NirNode, wiring: Wiring, rules: NirRules) -> dict[str, np.ndarray]:
    """A node's checked arrays under its own `rules`, with a value for each element, and delays in steps."""
    arrays = node.spread_arrays(wiring.given[node.name])
    for key, values in node.arrays.items():
        # Single precision leaves a τ of exactly one step a hair below it.
        if key.startswith("tau") and values.min() <= (rules.step * (1 - 1e-5) if rules.decay == "euler" else 0):
            raise node.error(
                f"has a {key} of {values.min():g}, below the step of {rules.step:g}, so it would diverge. "
                "Look at step: it must be the one that the graph was written for, which framework=NAME sets"
            )
    if rules.firing == "multiple" and np.any(arrays.get("v_threshold", 1) <= 0):
        raise node.error('has a threshold that is not positive, which firing="multiple" needs')
    if "delay" in arrays:
        arrays["delay"] = _in_steps(node, arrays["delay"], rules.step)
    return arrays | _from_rules(node, arrays, rules) if "r" in arrays else arrays


def _from_rules(node: NirNode, arrays: Mapping[str, np.ndarray], rules: NirRules) -> dict[str, np.ndarray]:
    """What the rules add to a neuron's arrays, or change. It follows the undamaged values, so no fault moves it."""
    ones = np.ones(arrays["r"].shape)
    added: dict[str, np.ndarray] = (
        {"v_reset": ones * rules.v_reset} if node.spiking and rules.v_reset is not None else {}
    )
    v_reset = added.get("v_reset", arrays.get("v_reset", 0 * ones))
    if rules.start != "zero":
        added["v_start"] = arrays.get("v_leak", v_reset) if rules.start == "v_leak" else v_reset
    if rules.floor is True and not node.spiking:
        raise node.error("has no threshold for floor=true to follow. Give its floor as a number")
    if rules.floor is not False:
        added["v_floor"] = -arrays["v_threshold"] if rules.floor is True else ones * rules.floor
    if node.membrane_tau and not (leaks := arrays[node.membrane_tau] < NO_LEAK * rules.step / 2).all():
        added["leaks"] = leaks
    if node.membrane_tau and not rules.norm_input:
        added["r"] = arrays["r"] / rules.share(arrays[node.membrane_tau])
    if rules.tau_syn is not None and "tau_syn" not in arrays:
        # As in Sinabs, the input decays in the step that it arrives in.
        share = rules.share(ones * rules.tau_syn)
        added |= {"tau_syn": ones * rules.tau_syn, "w_in": (1 - share) / share}
    return added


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
    kinds = set(Kind) if np.any(arrays.get("leaks", True)) else set(Kind) - {Kind.LEAK}
    return {key: f"{node}.{_STORED[key][0]}" for key in arrays if key in _STORED and _STORED[key][1] in kinds}


def left_out_of(node: NirNode, arrays: Mapping[str, np.ndarray], sparse: Mapping[str, Sparse]) -> dict[str, str]:
    """Each of a node's arrays and values that no fault can hit, with the reason."""
    found = {f"{node.name}.{key}": what for key, what in _CONSTANTS.items() if key in arrays and arrays[key].any()}
    if "r" in arrays and node.spiking:
        found[f"{node.name}.voltage"] = "a neuron's state; faults change what it sends"
    if node.kind.endswith("Pool2d"):
        found[node.name] = "a pool, which stores nothing and has no neurons"
    if (real := sparse.get(f"{node.name}.weight")) and not len(real.positions):
        found[f"{node.name}.weight"] = "wiring, which the chip does not store"
    return found


def groups_of(
    wiring: Wiring,
    arrays: Mapping[str, Mapping[str, np.ndarray]],
    timed: bool,
    sparse: Mapping[str, Sparse],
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
            if kind is Kind.LEAK and "leaks" in arrays[name]:
                values = np.where(arrays[name]["leaks"], values, np.inf)
            stored = Integer(0, longest_delay(arrays[name])) if kind is Kind.DELAY else Float(values.dtype.name)
            group = Group(group_name, kind, values, stored, "bias" if key == "bias" else role, timed=timed, layer=name)
            if kind is Kind.THRESHOLD:
                # A step compares in single precision, whatever type the file has.
                group = replace(group, bit_storage=Float())
            elif key == "weight" and "groups" in node.options:
                group = replace(group, axes=Axes(0, node.options["groups"][0], 0))
            elif key == "weight" and values.ndim == 3:
                # A stack of matrices, each with inputs and outputs of its own.
                group = replace(group, axes=Axes(1, len(values), 0))
            groups.append(replace(group, values=group.flat[real.positions], grid=real.grid) if real else group)
    if len({group.name for group in groups}) < len(groups):
        raise InputError("a node has the name of another node's weights or thresholds. Rename it.")
    return groups


def as_in_a_module(groups: Sequence[Group], wiring: Wiring) -> list[Group]:
    """The groups as the module has them that the graph was exported from, so that a seed draws the same damage.

    Weights come first, then neurons, then their constants in single precision. A module has no input neurons, so those
    come last and are hit only on request.
    """
    places = {name: place for place, name in enumerate(wiring.order_of_use)}

    def place(group: Group) -> tuple[int, int, bool]:
        part = 3 if group.role == "input" else 0 if group.kind.is_weight else 1 if group.kind.is_signal else 2
        return part, places[group.layer], group.kind is Kind.LEAK

    def adapted(group: Group) -> Group:
        if group.kind is Kind.THRESHOLD:
            return replace(group, values=group.values.astype(np.float32), storage=Float())
        return replace(group, on_request=group.role == "input")

    return [adapted(group) for group in sorted(groups, key=place)]
