"""The fixed engine against MRFI, PyTorchFI and a hand-written loop, and the speech front end.

    python -m benchmarks.fixed [MODEL CORPUS]

MODEL is a fixed-point model file, such as the speech study's ternary 4 × 1,024 network. Without it, a
network of that size is trained briefly on synthetic rows. The peers run the same weights as floats.
"""

import sys
import time
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.common import peer, seconds, show
from unscathed.data.dataset import Dataset
from unscathed.data.loading import load_data
from unscathed.data.speech.corpus import cepstra
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage
from unscathed.formats.model_file import read_model
from unscathed.models.evaluator import Evaluator
from unscathed.models.model import Model
from unscathed.support import threads
from unscathed.training.fixed_point.quantising import Grid
from unscathed.training.fixed_point.trainer import FixedPoint

FRAMES, BLOCK = 1000, 2**17
RANDOM = as_fault("weight-random")


def synthetic(rng: np.random.Generator) -> tuple[Model, Dataset]:
    y = rng.integers(0, 34, 40_000)
    data = Dataset(0.15 * rng.normal(size=(34, 429))[y] + rng.normal(size=(len(y), 429)), y)
    train, test = map(data.take, data.split())
    settings = {"epochs": 2, "retraining_epochs": 1, "pretraining_epochs": 0, "batch_size": 512}
    trainer = FixedPoint(width=1024, depth=4, learning_rate=0.002, random_state=0, **settings)
    return trainer.fit(train.X, train.y).model_, test


def as_module(model: Model, convolutions: bool = False) -> nn.Sequential:
    """The network in float32. PyTorchFI addresses weights by four indices, so it needs 1 × 1 convolutions."""
    network, layers = model.network, []
    for codes, bias, step, unit in zip(
        network.weights, network.biases, network.steps, Grid.of(network).units, strict=True
    ):
        layer = (partial(nn.Conv2d, kernel_size=1) if convolutions else nn.Linear)(*codes.shape[::-1])
        layer.weight.data.view(codes.shape).copy_(torch.from_numpy(codes * step))
        layer.bias.data.copy_(torch.from_numpy(bias * unit))
        layers += [layer, nn.Sigmoid()]
    return nn.Sequential(*layers[:-1]).eval()


def sweep_trial(evaluator: Evaluator, inputs: torch.Tensor, rng: np.random.Generator) -> None:
    fault, sites, truth = as_fault("synapse-dead"), evaluator.sites(), torch.from_numpy(evaluator.scorer.truth)
    ours = seconds(lambda: evaluator.score(fault.draw(sites, 0.1, rng)), 1)
    title = "a sweep trial, 10% of weights dead, drawing included"
    module = as_module(evaluator.model)
    weights = [(layer.weight, layer.weight.clone()) for layer in module[::2]]

    def by_hand() -> float:
        for weight, clean in weights:
            torch.mul(clean, torch.rand_like(clean) >= 0.1, out=weight)
        return float((module(inputs).argmax(dim=1) == truth).float().mean())

    show(title, ours, seconds(by_hand, 1), "float32 loop")
    if mrfi := peer("mrfi"):
        injector = {
            "type": "weight",
            "name": ["weight"],
            "enabled": True,
            # MRFI refuses a rate of exactly 0.1.
            "selector": {"method": "RandomPositionByRate", "poisson": True, "rate": 0.0999},
            "error_mode": {"method": "SetZero"},
            "module_type": ["Linear"],
        }
        faulty = mrfi.MRFI(as_module(evaluator.model), mrfi.EasyConfig({"faultinject": [injector]}))
        assert not torch.equal(faulty(inputs), faulty(inputs)), "MRFI injected nothing"
        show(title, ours, seconds(lambda: (faulty(inputs).argmax(dim=1) == truth).float().mean(), 1), "MRFI")


def scan(evaluator: Evaluator, every: int = 1) -> tuple[float, dict[str, np.ndarray]]:
    """The time and `[changed, gained][site, variant]` of all random-weight faults in `every`-th row."""
    network, found, start = evaluator.model.network, {}, time.perf_counter()
    inputs = evaluator.model.prepare(evaluator.data.X)
    for group in RANDOM.groups(evaluator.sites()):
        rows = np.arange(group.size).reshape(group.shape)[::every]
        blocks = np.array_split(rows, -(-rows.size // BLOCK))
        effects = [network.scan(inputs, group, RANDOM.single(group, b.ravel()), evaluator.scorer) for b in blocks]
        found[group.name] = np.concatenate(effects, axis=1)
    return time.perf_counter() - start, found


def check_by_brute_force(evaluator: Evaluator, found: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    agreed, checked, clean = 0, 0, np.count_nonzero(evaluator.scorer.clean == evaluator.scorer.truth)
    for name, effects in found.items():
        for critical in (True, False):
            faults = np.argwhere((effects[0] > 0) == critical)
            for site, variant in rng.choice(faults, min(len(faults), 100 // len(found)), replace=False):
                edit = RANDOM.single(evaluator.sites()[name], np.array([site]))[variant]
                scores = evaluator.score([Damage((edit,))])
                agreed += (scores.changed[0], scores.total[0] - clean) == tuple(effects[:, site, variant])
                checked += 1
    print(f"{agreed} of {checked} faults, half of them critical, agree with brute force.")


def pytorchfi_fault(model: Model, inputs: torch.Tensor, rng: np.random.Generator) -> float | None:
    """The time of one fault, in the faster of two ways to lay out the samples."""
    if not (core := peer("pytorchfi.core")):
        return None
    module = as_module(model, convolutions=True)
    injector = core.fault_injection(module, 1, [inputs.shape[1], 1, 1], use_cuda=False)

    def one(batch: torch.Tensor) -> torch.Tensor:
        layer = int(rng.integers(len(module[::2])))
        row, column = (int(rng.integers(size)) for size in module[2 * layer].weight.shape[:2])
        place = {"k": [row], "dim1": [column], "dim2": [0], "dim3": [0]}
        return injector.declare_weight_fi(layer_num=[layer], value=[0.1], **place)(batch).argmax(dim=1)

    layouts = inputs[:, :, None, None], inputs.T.contiguous()[None, :, :, None]
    return min(seconds(partial(one, batch), 0.5) for batch in layouts)


def whole_scan(evaluator: Evaluator, larger: Evaluator, inputs: torch.Tensor, rng: np.random.Generator) -> None:
    scan(evaluator, every=512)
    with threads.limited(1):
        alone, found = scan(evaluator)
        theirs = pytorchfi_fault(evaluator.model, inputs, rng)
    faults = sum(effects[0].size for effects in found.values())
    critical = sum(np.count_nonzero(effects[0]) for effects in found.values())
    show(f"all {faults:,} random-weight faults ({critical / faults:.0%} critical), 1 thread", alone)
    show("a fault of the scan, 1 thread", alone / faults, theirs, "PyTorchFI")
    if threads.available() > 1:
        show(f"the same scan, {threads.available()} threads", scan(evaluator)[0])
    check_by_brute_force(evaluator, found, rng)
    few, many = (scan(each, every=8)[0] for each in (evaluator, larger))
    show(f"every 8th neuron, {len(larger):,} frames ({many / few:.1f}× the time of {len(evaluator):,})", many)


def features(rng: np.random.Generator) -> None:
    if peer("kaldi_native_fbank"):
        audio = (rng.normal(size=3 * 16_000) * 1000).astype(np.float32)
        taken = seconds(lambda: cepstra(audio, 16_000))
        show(f"features of 3 s of audio ({3 / taken:,.0f}× real time)", taken)


def main(model_file: str | None = None, corpus: str | None = None) -> None:
    rng = np.random.default_rng(0)
    if model_file and corpus:
        model, data = read_model(model_file), load_data(corpus)
        test = data.take(data.split()[1])
    else:
        model, test = synthetic(rng)
    rows = rng.permutation(len(test))
    evaluator, larger = (Evaluator(model, test.take(rows[:count])) for count in (FRAMES, 10 * FRAMES))
    print(f"{model.network.size().synapses:,} weights, {len(evaluator):,} frames, accuracy {evaluator.clean_score:.1%}")
    inputs = torch.from_numpy(model.encode(evaluator.data.X)) * model.network.input_step
    with torch.no_grad(), threads.limited(threads.available()):
        sweep_trial(evaluator, inputs, rng)
        whole_scan(evaluator, larger, inputs, rng)
    features(rng)


if __name__ == "__main__":
    main(*sys.argv[1:])
