"""Graphs without Threshold and Delay nodes, which the importers of snnTorch, Norse, SpikingJelly and Sinabs lack."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from unscathed.engines.event.network import EventNetwork
from unscathed.engines.layered.nir.network import NirNetwork
from unscathed.engines.layered.nir.nodes import OURS, NirNode, NirRules
from unscathed.formats.nir.export import EventCharges

# The only step that snnTorch's importer knows, and SpikingJelly's default.
USUAL_STEP = 1e-4
# One layer's recurrent matrix is dense, and takes 64 MB at this size.
MOST_NEURONS = 4096


def forgetful(name: str, threshold: np.ndarray, step: float) -> NirNode:
    """Neurons that keep nothing from step to step. SpikingJelly reads such a CubaLIF, but no such LIF."""
    constants = {"tau_syn": step, "tau_mem": step, "r": 1, "w_in": 1, "v_leak": 0, "v_reset": 0}
    return NirNode(
        name, "CubaLIF", {key: np.array(value) for key, value in constants.items()} | {"v_threshold": threshold}
    )


def without_thresholds(network: NirNetwork) -> NirNetwork:
    """The same, with forgetful neurons for Threshold nodes, unless the rules make neurons differ from those."""
    rules = network.rules
    thresholds = [node for node in network.nodes if node.kind == "Threshold"]
    if not any(node.timed for node in network.nodes) and not network.wiring.lagged:
        rules = replace(rules, step=USUAL_STEP)
    plain = NirRules(rules.step, reset="value")
    own = [rules.of(node) for node in thresholds]
    if not own or any(
        replace(each, steps=None, readout="sum", framework=None, firing=">", start="zero", reset="value") != plain
        or each.firing == "multiple"
        or each.reset not in ("value", "zero")
        for each in own
    ):
        return network
    nodes = [forgetful(n.name, n.arrays["threshold"], rules.step) if n in thresholds else n for n in network.nodes]
    return replace(network, nodes=tuple(nodes), rules=rules)


def with_thresholds(network: NirNetwork, names: list[str]) -> NirNetwork:
    """Undo `without_thresholds` for those of the nodes named that still keep nothing."""

    def restored(node: NirNode) -> NirNode:
        if node.name in names and node.kind == "CubaLIF":
            expected = forgetful(node.name, threshold := node.arrays["v_threshold"], network.rules.step).arrays
            if all(np.all(node.arrays[key] == values) for key, values in expected.items()):
                return NirNode(node.name, "Threshold", {"threshold": threshold})
        return node

    return replace(network, nodes=tuple(map(restored, network.nodes)))


def _relays(network: EventNetwork) -> np.ndarray:
    """How many relays each neuron needs: one for each step of its longest delay but the first."""
    counts = np.zeros(len(network.thresholds), np.int64)
    np.maximum.at(counts, network.sources, network.delays.astype(np.int64) - 1)
    return counts


def why_delays_stay(network: EventNetwork) -> str | None:
    if (count := len(network.thresholds) + int(_relays(network).sum())) > MOST_NEURONS:
        return f"with relays in place of delays it would have {count:,} neurons, and {MOST_NEURONS:,} is the limit"
    if len(set(EventCharges(network).leaky)) > 1:
        return "only some of its neurons leak, so they cannot be one layer"
    return None


def as_one_layer(network: EventNetwork) -> NirNetwork:
    """An event network as one recurrent layer, in which a spike takes one step along any synapse.

    After the network's own neurons comes a chain of relays for each. The k-th repeats the neuron's spikes k steps late,
    and a synapse with a delay of k + 1 starts there.
    """
    charges, relays, own = EventCharges(network), _relays(network), len(network.thresholds)
    count, first, level = own + relays.sum(), own + np.cumsum(relays) - relays, charges.levels.max()
    before = np.arange(own, count) - 1
    before[first[relays > 0] - own] = np.flatnonzero(relays)
    recurrent = np.zeros((count, count), np.float32)
    recurrent[np.arange(own, count), before] = level
    late = network.delays.astype(np.int64) - 1
    np.add.at(
        recurrent,
        (network.targets, np.where(late, first[network.sources] + late - 1, network.sources)),
        charges.weights,
    )
    neurons, threshold = np.arange(count), np.concatenate([charges.levels, np.full(count - own, level)]) - 0.5
    layer = NirNode("neurons", "IF", {"r": np.array(1), "v_threshold": threshold, "v_reset": np.array(0)})
    chain = [
        NirNode("input", "Input", options={"shape": len(network.inputs)}),
        NirNode("inputs", "Linear", {"weight": (neurons[:, None] == network.inputs) * charges.charge}),
        forgetful("neurons", threshold, 1) if charges.leaky[0] else layer,
        NirNode("outputs", "Linear", {"weight": network.outputs[:, None] == neurons}),
        NirNode("output", "Output"),
    ]
    # Norse answers with the node that it runs last, which depends on the order of the edges.
    edges = [("neurons", "synapses"), ("synapses", "neurons"), *pairwise(node.name for node in chain)]
    nodes = (*chain, NirNode("synapses", "Linear", {"weight": recurrent}))
    return NirNetwork(nodes, tuple(edges), NirRules(steps=charges.steps, framework=OURS))
