"""One flipped activation an inference in float ResNet-18, against PyTorchFI with the very same flips."""

import time
from copy import deepcopy

import numpy as np
import pandas as pd
import torch
from torch import nn

import unscathed as us
from benchmarks import resnet18
from benchmarks.common import peer, show

IMAGES, TRIALS, COMPARED, BATCH = 32, 100, 10, 8


def by_pytorchfi(module: nn.Module, X: torch.Tensor, flips: list[pd.DataFrame]) -> tuple[np.ndarray, float] | None:
    """The answers under each trial's flips, −1 for none, and their time. The model is copied and hooked only once."""
    if not (core := peer("pytorchfi.core")):
        return None
    module = deepcopy(module)
    for layer in (each for each in module.modules() if isinstance(each, nn.ReLU)):
        # PyTorchFI notes the shape of each hooked layer's weight.
        layer.weight = torch.empty(0)
    # The group whose outputs each of the hooked layers gives, in the order in which PyTorchFI counts them.
    ends = {
        name: each for name, each in module.named_modules() if name.endswith(("act1", "act2", "downsample.1", "fc"))
    }
    groups = [name.replace("act", "conv").replace("sample.1", "sample.0") for name in ends]
    injector, now = core.fault_injection(module, BATCH, list(X.shape[1:]), [nn.ReLU, nn.BatchNorm2d, nn.Linear]), {}

    def flip(layer: nn.Module, _: tuple, outputs: torch.Tensor) -> None:
        for row, site, bit in now.get(names[layer], ()):
            outputs[row].view(-1).view(torch.int32)[site] ^= np.uint32(1 << bit).view(np.int32).item()

    faulty = injector.declare_neuron_fi(function=flip)
    names = {each: dict(zip(ends, groups, strict=True)).get(name) for name, each in faulty.named_modules()}
    answers, began = [], time.process_time()
    for trial in flips:
        for start in range(0, len(X), BATCH):
            now.clear()
            for sample, group, site, bit in trial.to_numpy()[start : start + BATCH]:
                now.setdefault(group, []).append((sample - start, site, bit))
            with torch.no_grad():
                outputs = faulty(X[start : start + BATCH])
            answers.append(torch.where(outputs.isfinite().all(1), outputs.argmax(1), -1))
    return torch.cat(answers).view(len(flips), -1).numpy(), time.process_time() - began


def main() -> None:
    if not peer("huggingface_hub"):
        return
    torch.set_num_threads(1)
    module, X = resnet18.pretrained(), resnet18.images(IMAGES)
    model = us.from_torch(module)
    us.sweep(us.from_torch(nn.Linear(2, 2)), torch.ones(40, 2), fault="activation-flip", counts=[1], trials=1)
    began = time.process_time()
    results = us.sweep(model, X, fault="activation-flip", counts=[1], trials=TRIALS, jobs=1)
    ours = (time.process_time() - began) / (TRIALS * IMAGES)
    damages = [us.replay(results, task, model, X) for task in results.trials["task"][:COMPARED]]
    theirs = by_pytorchfi(module, X, [model.flips(X, damage) for damage in damages])
    each = theirs and theirs[1] / (COMPARED * IMAGES)
    show(f"one activation flip, over a whole sweep of {TRIALS} trials × {IMAGES} images", ours, each, "PyTorchFI")
    if theirs:
        (outputs,) = model.network.evaluate(model.prepare(X), damages)
        same, changed = np.sum(model.decode(outputs.values) == theirs[0]), np.sum(theirs[0] != model.predict(X))
        print(f"{same} of {theirs[0].size} answers are the same. The flips change {changed}.")


if __name__ == "__main__":
    main()
