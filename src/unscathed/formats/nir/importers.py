"""What the four frameworks' importers do with a graph. The tests hold each sentence against the importer itself."""

import numpy as np

from unscathed.engines.layered.nir.network import NirNetwork
from unscathed.engines.layered.nir.nodes import OURS
from unscathed.support.errors import listing

SNNTORCH, NORSE, SPIKINGJELLY, SINABS = "snnTorch 1.0", "Norse 1.1", "SpikingJelly 2.0", "Sinabs 3.1"
_COMMON = {"Input", "Output", "Affine", "Conv2d", "SumPool2d", "Flatten", "IF", "LIF"}
KINDS_READ = {
    SNNTORCH: _COMMON | {"Linear", "Conv1d", "AvgPool2d", "CubaLIF"},
    NORSE: _COMMON | {"Linear", "CubaLIF"},
    SPIKINGJELLY: _COMMON | {"Linear", "Conv1d", "AvgPool2d", "CubaLIF"},
    SINABS: _COMMON | {"LI"},
}
_CALLS = {
    SNNTORCH: "snntorch.import_nir.import_from_nir(graph)",
    NORSE: "norse.torch.from_nir(graph, dt={step:g})",
    SPIKINGJELLY: "nir_exchange.import_from_nir(graph, dt={step:g})",
    SINABS: "sinabs.from_nir(graph)",
}


def what_importers_do(network: NirNetwork, *, made_here: bool) -> dict[str, str]:
    """For each framework: "yes", "no" or "perhaps", a colon, and how to load the graph or why that fails.

    Only of a graph that was `made_here`, from one of this package's own networks, can the answer be yes.
    """
    made_here &= network.rules.framework == OURS
    answers, steps = {}, network.rules.steps
    lasting = f" summed over {steps:,} steps" if steps else "" if network.wiring.lagged else " in one step"
    for name, kinds in KINDS_READ.items():
        if missing := sorted({node.kind for node in network.nodes} - kinds):
            silently = ", and leaves out such a node without a word" if name in (NORSE, SINABS) else ""
            answers[name] = f"no: its importer has no {listing(missing)}{silently}"
        elif obstacle := _obstacle(name, network):
            answers[name] = f"no: {obstacle}"
        elif made_here:
            answers[name] = f"yes: {_CALLS[name].format(step=network.rules.step)} gives the same outputs{lasting}"
        else:
            answers[name] = "perhaps: it has these kinds of node, but runs them by its own rules, so compare outputs"
    return answers


def _obstacle(name: str, network: NirNetwork) -> str | None:
    thresholds = [node.arrays["v_threshold"] for node in network.nodes if "v_threshold" in node.arrays]
    if name in (SNNTORCH, SPIKINGJELLY) and any(map(np.ptp, thresholds)):
        return "it needs one threshold for all neurons of a layer"
    if name == SNNTORCH and network.wiring.lagged:
        return "its importer fails on a recurrent layer"
    if name == SNNTORCH and any(node.kind == "IF" for node in network.nodes):
        return "it refuses IF neurons, or turns them into leaky ones"
    return None
