"""The torch engine against a bare forward pass, and its scan against PyTorchFI."""

import time
import tracemalloc
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from benchmarks import resnet18
from benchmarks.common import peer, seconds, show
from unscathed.data.dataset import Dataset
from unscathed.faults.base import as_fault
from unscathed.formats.modules import from_torch
from unscathed.models.evaluator import Evaluator

TRIALS = {
    "synapse-dead": (1e-4, 0.01, 0.5),
    "weight-random": (0.01, 0.5),
    "weight-stuck": (0.01, 0.1),
    "weight-noise": (0.1,),
    "bit-flip": (1e-7, 1e-3, 0.01),
}


def mlp(activation: type[nn.Module]) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((429, 1024, 1024, 1024, 1024)):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers, nn.Linear(1024, 34))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def bench_of(module: nn.Module, X: torch.Tensor) -> Evaluator:
    """Give each layer's sums mean 0 and deviation 1, so that signals carry and every class is predicted."""
    with torch.no_grad():
        x = X
        for layer in module.eval().children():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                sums = layer(x).transpose(0, 1).flatten(1)
                spread = (sums - sums.mean(1, keepdim=True)).std()
                layer.bias.sub_(sums.mean(1)).div_(spread)
                layer.weight.div_(spread)
            x = layer(x)
    return Evaluator(from_torch(module), Dataset(X.numpy(), x.argmax(1).numpy()))


def in_turns(
    ours: Callable[[], object], theirs: Callable[[], object], rounds: int = 7, calls: int = 4
) -> tuple[float, float]:
    """Our median time, and the median ratio to theirs. Taking turns cancels changes in the machine's pace.

    A turn is several calls in a row, as in a sweep.
    """
    times = np.empty((rounds + 1, 2))
    for place in np.ndindex(times.shape):
        start = time.perf_counter()
        for _ in range(calls):
            (ours, theirs)[place[1]]()
        times[place] = (time.perf_counter() - start) / calls
    return tuple(np.median(np.c_[times[1:, 0], times[1:, 0] / times[1:, 1]], axis=0))


def trials() -> None:
    module, X, rng = mlp(nn.ReLU), torch.randn(1000, 429), np.random.default_rng(0)
    evaluator = bench_of(module, X)
    for name, rates in TRIALS.items():
        for rate in rates:

            def trial(name: str = name, rate: float = rate) -> None:
                evaluator.score(as_fault(name).draw(evaluator.model.network.sites, rate, rng))

            ours, ratio = in_turns(trial, torch.no_grad()(lambda: module(X)))
            show(f"4 × 1,024, {name} at {rate:g}: {ratio:.3f} bare passes", ours)
    weights = sum(group.size for group in evaluator.model.network.sites.synapses())
    evaluator = bench_of(module, X)
    tracemalloc.start()
    for _ in range(3):
        evaluator.score(as_fault("synapse-dead").draw(evaluator.model.network.sites, 0.5, rng))
    print(f"Arrays held by trials at 0.5: {tracemalloc.get_traced_memory()[1] / weights:.2f} bytes a weight")
    tracemalloc.stop()


def resnet_trials(count: int = 8) -> None:
    """A whole trial, with drawing and scoring, on so many images. Eight go into one call, as in the bare pass."""
    module, X, rng = resnet18.pretrained(), resnet18.images(count), np.random.default_rng(0)
    bare = torch.no_grad()(lambda: module(X))
    data = Dataset(X.numpy(), bare().argmax(1).numpy())
    for storage in (None, "int8"):
        evaluator = Evaluator(from_torch(module, storage=storage), data)
        for name, rate in (("synapse-dead", 1e-3), ("bit-flip", 1e-5), ("bit-flip", 1e-3)):

            def trial(name: str = name, rate: float = rate, evaluator: Evaluator = evaluator) -> None:
                evaluator.score(as_fault(name).draw(evaluator.model.network.sites, rate, rng))

            ours, ratio = in_turns(trial, bare, calls=1)
            show(
                f"ResNet-18, {count} images, {storage or 'float32'}, {name} at {rate:g}: {ratio:.3f} bare passes", ours
            )


def sparse_damage() -> None:
    module, rng = nn.Linear(10_000, 10_000), np.random.default_rng(0)
    network = from_torch(module).network
    runner = network.runner(network.prepare(torch.randn(1, 10_000)))

    def inject() -> None:
        (damage,) = as_fault("bit-flip").draw(network.sites, 1e-7, rng)
        with runner.lent():
            runner.install("weight", damage.edits)

    show("100 million weights, bit-flip at 1e-7: draw, apply and undo", seconds(inject))


def scans(title: str, module: nn.Module, X: torch.Tensor, count: int, name: str) -> None:
    """A uniform sample of single weight faults, undamaged run included."""
    evaluator, rng, fault = bench_of(module, X), np.random.default_rng(0), as_fault(name)
    network, groups = evaluator.model.network, evaluator.model.network.sites.synapses()
    weights, each = sum(group.size for group in groups), []
    for group in groups:
        index = np.sort(rng.choice(group.size, min(group.size, count // len(groups)), replace=False))
        start = time.perf_counter()
        effects = network.scan(evaluator.inputs, group, fault.single(group, index), evaluator.scorer)
        each.append((time.perf_counter() - start) / effects.changed.size)
    theirs = None
    if core := peer("pytorchfi.core"):
        injector = core.fault_injection(module, len(X), list(X.shape[1:]), [nn.Linear, nn.Conv2d])
        place = [0] if X.ndim == 4 else [None]

        @torch.no_grad()
        def one_fault() -> None:
            faulty = injector.declare_weight_fi(layer_num=[0], k=[0], dim1=[0], dim2=place, dim3=place, value=[0.0])
            faulty(X).argmax(1)

        theirs = seconds(one_fault)
    mean = sum(cost * group.size for cost, group in zip(each, groups, strict=True)) / weights
    show(f"scan, {title}, {name}: a fault, over all weights", mean, theirs, "PyTorchFI")
    show(f"    in its slowest layer, {groups[np.argmax(each)].name}", max(each), theirs, "PyTorchFI")


def main() -> None:
    torch.manual_seed(0)
    trials()
    if peer("huggingface_hub"):
        resnet_trials()
    sparse_damage()
    for name in ("synapse-dead", "weight-stuck,at=high"):
        scans("sigmoid MLP", mlp(nn.Sigmoid), torch.randn(1000, 429), 1500, name)
        scans("ReLU MLP", mlp(nn.ReLU), torch.randn(1000, 429), 300, name)
        scans("CNN", cnn(), torch.randn(1000, 1, 28, 28), 100, name)


if __name__ == "__main__":
    main()
