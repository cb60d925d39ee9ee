"""A trial of a SLAYER network and of a NIR graph, against snnTorch's forward pass. One thread each."""

from collections.abc import Callable
from itertools import pairwise
from types import ModuleType

import numpy as np
import torch

import unscathed as us
from benchmarks.common import peer, seconds, show
from unscathed.data.dataset import Dataset
from unscathed.engines.layered.nir.network import NirNetwork
from unscathed.engines.layered.nir.nodes import NirNode, NirRules
from unscathed.faults.synapse_faults import SynapseDead
from unscathed.models.evaluator import Evaluator
from unscathed.support import threads

STEPS = 100
BETA = 0.9


def trial(model: us.Model, X: np.ndarray, y: np.ndarray, trials: int) -> float:
    """A whole sweep's time over its trials, so preparing inputs, drawing, scoring and the table all count."""
    return seconds(lambda: us.sweep(model, X, y, rates=[0.1, 0.3], trials=trials // 2, jobs=1)) / trials


def snntorch_pass(snn: ModuleType, weights: list[np.ndarray], spikes: np.ndarray) -> Callable[[], np.ndarray]:
    cells = [snn.Leaky(beta=BETA, reset_mechanism="zero") for _ in weights]
    matrices = [torch.tensor(each, dtype=torch.float32) for each in weights]
    frames = torch.tensor(spikes, dtype=torch.float32).transpose(0, 1).contiguous()

    @torch.inference_mode()
    def forward() -> np.ndarray:
        voltages = [torch.zeros(len(spikes), len(each)) for each in weights]
        counts = torch.zeros_like(voltages[-1])
        for signal in frames:
            for layer, (cell, matrix) in enumerate(zip(cells, matrices, strict=True)):
                signal, voltages[layer] = cell(torch.nn.functional.linear(signal, matrix), voltages[layer])
            counts += signal
        return counts.numpy()

    return forward


def slayer(snn: ModuleType | None) -> None:
    data = us.load_data("cancer")
    train, test = map(data.take, data.split(0))
    model = us.Slayer(steps=STEPS, random_state=0).fit(train.X, train.y).model_
    spikes = np.asarray(model.encode(test.X))
    spikes = np.pad(spikes, [(0, 0), (0, STEPS - spikes.shape[1]), (0, 0)])
    theirs = snn and seconds(snntorch_pass(snn, list(model.network.weights), spikes), 1.0)
    show(
        "SLAYER 30-20-2, 188 samples, 100 steps: a trial",
        trial(model, test.X, test.y, 200),
        theirs,
        "snnTorch",
    )


def nir_graph(snn: ModuleType | None, density: float) -> None:
    rng = np.random.default_rng(0)
    weights = [rng.normal(0.1 / (784 * density), 0.04, (256, 784)), rng.normal(0.005, 0.06, (10, 256))]
    lif = {"tau": 1e-4 / (1 - BETA), "r": 1 / (1 - BETA), "v_leak": 0, "v_threshold": 1, "v_reset": 0}
    nodes = [NirNode("input", "Input", options={"shape": 784})]
    for number, weight in enumerate(weights, 1):
        nodes += [NirNode(f"fc{number}", "Linear", {"weight": weight}), NirNode(f"lif{number}", "LIF", lif)]
    nodes.append(NirNode("output", "Output"))
    model = us.Model(NirNetwork(tuple(nodes), tuple(pairwise(node.name for node in nodes)), NirRules(1e-4)))
    spikes = rng.integers(0, 200, (1000, STEPS, 784), np.uint8) < 200 * density
    labels, theirs = model.predict(spikes), None
    if snn:
        forward = snntorch_pass(snn, weights, spikes)
        theirs = seconds(forward)
        print(f"The two agree on {np.mean(forward().argmax(axis=1) == labels):.1%} of the predictions.")
    evaluator = Evaluator(model, Dataset(spikes, labels))
    ours = seconds(lambda: evaluator.score(SynapseDead().draw(evaluator.sites(), 0.1, rng)))
    show(f"NIR 784-256-10, 1,000 samples, 100 steps, {density:.0%} spikes: a trial", ours, theirs, "snnTorch")


def main() -> None:
    snn = peer("snntorch")
    with threads.limited(1):
        slayer(snn)
        for density in (0.02, 0.05, 0.13):
            nir_graph(snn, density)


if __name__ == "__main__":
    main()
