"""Our networks as NIR graphs that compute exactly the same."""

from collections.abc import Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from itertools import pairwise, zip_longest

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from unscathed.engines.event.network import EventNetwork
from unscathed.engines.integer.network import FixedNetwork, IntegerNetwork
from unscathed.engines.layered.nir.network import NirNetwork
from unscathed.engines.layered.nir.nodes import OURS, NirNode, NirRules
from unscathed.engines.layered.nir.wiring import Edge, Wiring
from unscathed.engines.layered.slayer.network import SlayerNetwork
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.models.model import Model
from unscathed.support import limits
from unscathed.support.errors import InputError

# float32 holds every whole number, and every half, below this.
_EXACT = 2**23


def _refusal(reason: str) -> InputError:
    return InputError(f"NIR cannot express this model exactly: {reason}. A model file (.safetensors) keeps it.")


def as_nir(model: Model) -> NirNetwork:
    """The model's network as a graph, or a refusal that says what does not fit."""
    if model.protection:
        raise _refusal("it has no node for the copies and check bits that protect the weights")
    match network := model.network:
        case NirNetwork():
            return network
        case DenseNetwork():
            return _from_dense(network)
        case FixedNetwork():
            return _from_fixed(network)
        case EventNetwork():
            return from_events(network)
        case IntegerNetwork():
            raise _refusal("its layers round their sums to integer codes, and NIR has no node that does")
        case SlayerNetwork():
            raise _refusal("SLAYER's neurons have a refractory response, and NIR's have only a reset")
    raise InputError(
        "the code of a PyTorch module, or of a network of your own, cannot be turned into NIR here. Use the exporter "
        "of the framework that it is written in, such as snntorch.export_nir."
    )


def _layers(weights: Sequence[np.ndarray], biases: Sequence[np.ndarray], thresholds: Sequence[float]) -> NirNetwork:
    """Affine layers, of which the first ones are each followed by one of the `thresholds`."""
    nodes = [NirNode("input", "Input", options={"shape": weights[0].shape[1]})]
    for number, (weight, bias) in enumerate(zip(weights, biases, strict=True), 1):
        nodes.append(NirNode(f"fc{number}", "Affine", {"weight": weight, "bias": bias}))
        if number <= len(thresholds):
            nodes.append(NirNode(f"step{number}", "Threshold", {"threshold": np.array(thresholds[number - 1])}))
    nodes.append(NirNode("output", "Output"))
    return NirNetwork(tuple(nodes), tuple(pairwise(node.name for node in nodes)), NirRules(framework=OURS))


def _from_dense(network: DenseNetwork) -> NirNetwork:
    if network.activation != "step" and len(network.weights) > 1:
        raise _refusal(f"it has no node for {network.activation} neurons")
    if network.ranges:
        raise _refusal("it has no node that clips a layer's range")
    # NIR fires above its threshold, and a step at it.
    below = float(np.nextafter(np.float32(0.5), np.float32(0)))
    return _layers(network.weights, network.biases, [below] * (len(network.weights) - 1 + network.binary_output))


def _from_fixed(network: FixedNetwork) -> NirNetwork:
    if network.top > 1:
        raise _refusal(f"its hidden neurons have {network.top + 1} levels, and a Threshold node has two")
    pairs = zip(network.weights, network.biases, strict=True)
    if max(128 * np.abs(w, dtype=float).sum(axis=1).max() + np.abs(b, dtype=float).max() for w, b in pairs) >= _EXACT:
        raise _refusal("its sums can pass what single precision holds")
    # snnTorch takes a voltage of 0 above a negative threshold for a spike, so the bias lifts such a threshold.
    lifts = [max(0, 1 - int(table[0])) for table in network.thresholds]
    biases = [np.asarray(bias, np.int64) + lift for bias, lift in zip_longest(network.biases, lifts, fillvalue=0)]
    thresholds = [table[0] + lift - 0.5 for table, lift in zip(network.thresholds, lifts, strict=True)]
    return _layers(network.weights, biases, thresholds)


class EventCharges:
    """An event network's numbers as its processor uses them, checked against NIR's IF neuron."""

    def __init__(self, network: EventNetwork) -> None:
        processor, count = network.processor, len(network.thresholds)
        self.weights = np.asarray(processor.delivered(network.weights), np.float64)
        self.levels = processor.firing_levels(network.thresholds)
        self.leaky = processor.leaks(network.leaky)
        self.charge = float(processor.input_rules.amounts(np.ones(1))[0])
        self.steps = network.steps and network.steps + processor.run_time_inclusive
        if not processor.discrete or np.any(self.weights % 1) or self.charge % 1:
            raise _refusal("its charges are not whole numbers, so their sums depend on the order of events")
        if processor.fire_like_ravens:
            raise _refusal("with fire_like_ravens, a neuron is reset a step after it fires")
        if processor.run_time_inclusive and not self.steps:
            raise _refusal("with run_time_inclusive it needs a number of steps, such as --set steps=50")
        if self.levels.min() <= 0:
            raise _refusal(
                f"neuron {self.levels.argmin()} has a threshold of 0 or less. It fires only when an event "
                "arrives, where NIR's would fire at every step"
            )
        targets = np.concatenate([network.targets, network.inputs])
        amounts = np.concatenate([self.weights, np.full(len(network.inputs), self.charge)])
        drop = np.bincount(targets, amounts.clip(max=0), count) * ~self.leaky * (self.steps or limits.STEPS)
        if drop.min() < max(processor.min_potential, -_EXACT):
            raise _refusal(
                f"negative weights may take neuron {drop.argmin()} down to the floor of "
                f"{processor.min_potential:g} (min_potential), and NIR's neurons have no floor"
            )
        if (np.bincount(targets, np.abs(amounts), count) + self.levels).max() >= _EXACT:
            raise _refusal("its charges can pass what single precision holds")

    def population(self, name: str, members: np.ndarray) -> NirNode:
        ones = np.ones(len(members))
        arrays = {"r": ones, "v_threshold": self.levels[members] - 0.5, "v_reset": 0 * ones}
        if self.leaky[members[0]]:
            return NirNode(name, "LIF", arrays | {"tau": ones, "v_leak": 0 * ones})
        return NirNode(name, "IF", arrays)


def _depths(network: EventNetwork) -> np.ndarray:
    """Each neuron's layer: the longest way to it, on which the neurons of a cycle count as one."""
    count = len(network.thresholds)
    links = coo_array((np.ones(len(network.sources)), (network.sources, network.targets)), shape=(count, count))
    parts, part = connected_components(links, connection="strong")
    before: dict[int, set[int]] = {each: set() for each in range(parts)}
    for source, target in zip(part[network.sources], part[network.targets], strict=True):
        if source != target:
            before[target].add(source)
    depth = np.zeros(parts, np.int64)
    for each in TopologicalSorter(before).static_order():
        depth[each] = max((depth[source] + 1 for source in before[each]), default=0)
    return depth[part]


def from_events(network: EventNetwork) -> NirNetwork:
    """Layers of IF neurons. Between two, a matrix copies spikes onto synapses, which delay and weigh."""
    events, sources, targets = EventCharges(network), network.sources, network.targets
    limits.check_limit("neurons × synapses", len(events.levels) * len(sources), limits.WEIGHTS // 8)
    layer = np.unique(2 * _depths(network) + events.leaky, return_inverse=True)[1]
    members = [np.flatnonzero(layer == each) for each in range(layer.max() + 1)]
    nodes = [NirNode("input", "Input", options={"shape": len(network.inputs)}), NirNode("output", "Output")]
    edges: list[Edge] = []

    def link(source: str, between: Sequence[NirNode], target: str) -> None:
        nodes.extend(between)
        edges.extend(pairwise([source, *(node.name for node in between), target]))

    def matrix(name: str, rows: np.ndarray, columns: np.ndarray, values: np.ndarray | float = 1.0) -> NirNode:
        return NirNode(name, "Linear", {"weight": (rows[:, None] == columns) * values})

    for number, neurons in enumerate(members):
        name = f"layer{number}"
        nodes.append(events.population(name, neurons))
        # Even a layer that nothing feeds has to hang from the input.
        if np.isin(network.inputs, neurons).any() or not np.isin(targets[layer[sources] < number], neurons).any():
            link("input", [matrix(f"{name}_inputs", neurons, network.inputs, events.charge)], name)
        if np.array_equal(neurons, network.outputs):
            link(name, [], "output")
        elif np.isin(network.outputs, neurons).any():
            link(name, [matrix(f"{name}_outputs", network.outputs, neurons)], "output")
    for first, second in np.unique(np.stack([layer[sources], layer[targets]], axis=1), axis=0):
        name, synapses = f"from{first}to{second}", (layer[sources] == first) & (layer[targets] == second)
        between = [
            matrix(f"{name}_copies", sources[synapses], members[first]),
            NirNode(f"{name}_delays", "Delay", {"delay": network.delays[synapses]}),
            matrix(name, members[second], targets[synapses], events.weights[synapses]),
        ]
        link(f"layer{first}", between, f"layer{second}")
    # An edge that closes a cycle already takes one step.
    closing = {target.replace("_copies", "_delays") for _, target in Wiring(nodes, edges).lagged}
    nodes = [replace(n, arrays={"delay": n.arrays["delay"] - 1}) if n.name in closing else n for n in nodes]
    return NirNetwork(tuple(nodes), tuple(edges), NirRules(steps=events.steps, framework=OURS))
