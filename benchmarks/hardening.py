"""What hardening gains, as means over split seeds 0-9 on test rows.

python -m benchmarks.hardening aware DATA[:TARGET] ...   each method, plain and +aware
python -m benchmarks.hardening protect DATA ...          against random sites and the largest weights
python -m benchmarks.hardening repair FASHION_FOLDER     at 20% stuck weights
"""

import logging
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import unscathed as us
from unscathed.analysis.intervals import t_interval
from unscathed.data.dataset import as_dataset
from unscathed.faults.base import as_fault
from unscathed.hardening.protect import most_worth
from unscathed.hardware.redundancy import TripleRedundancy
from unscathed.training.methods import train, trainer_for

SPLITS = range(10)
SPIKING = ("eons", "reservoir", "whetstone", "slayer")


def aware(sources: list[str]) -> None:
    methods = [*(method + twin for method in SPIKING for twin in ("", "+aware")), "compact"]
    for source in sources:
        path, _, target = source.partition(":")
        data = us.load_data(path, target=target or None)
        found = us.compare(data, methods=methods, networks=1, split_seed=SPLITS, rates=[0, 0.1, 0.2, 0.3], trials=100)
        table = found.table().set_index("method")[
            ["accuracy", "area", "low", "high", "synapses", "input_neurons", "input_spikes"]
        ]
        table["at 0.3"] = found.summary[found.summary["rate"] == 0.3].set_index("method")["accuracy"]
        table["seconds"] = found.networks.groupby("method")["seconds"].median()
        for method in SPIKING:
            clean, before = table.loc[method, ["accuracy", "at 0.3"]]
            table.loc[f"{method}+aware", "loss removed"] = (table.loc[f"{method}+aware", "at 0.3"] - before) / (
                clean - before
            )
        print(data.name, table.to_string(float_format="{:.4f}".format, na_rep=""), sep="\n", flush=True)


def protect(sources: list[str]) -> None:
    cases = [
        ("reservoir", "synapse-dead", 0.1),
        ("slayer", "synapse-dead", 0.3),
        ("whetstone", "synapse-dead", 0.3),
        ("fixed-point", "bit-flip", 0.1),
    ]
    budget = 0.4
    for data in map(us.load_data, sources):
        for method, fault, rate in cases:
            rows = []
            for split in SPLITS:
                model = train(trainer_for(method, {"random_state": split}), data, split)
                groups, rng = model.network.sites.synapses(), np.random.default_rng(split)
                models = {"none": model, "protect": us.protect(model, data, budget=budget, fault=fault)}
                for name, share in (("random", 0), ("largest", 1e6)):
                    worth = {group.name: share * np.abs(group.flat) + rng.random(group.size) for group in groups}
                    chosen = most_worth(groups, worth, "triple", budget * model.bits)
                    models[name] = replace(model, hardware=TripleRedundancy(chosen))
                summary = us.sweep(models, data, fault=fault, rates=[rate], trials=200).summary
                rows.append(dict(zip(summary["method"], summary["accuracy"], strict=True)))
            table = pd.DataFrame(rows)
            lead = t_interval((table["protect"] - table["largest"]).to_numpy())
            print(
                data.name,
                method,
                f"{fault}:{rate}",
                table.mean().round(3).to_dict(),
                f"lead {lead!r}",
                flush=True,
            )


def repair(folders: list[str]) -> None:
    import torch
    from torch import nn

    from examples import fashion_mnist

    training, (X, y) = (fashion_mnist.read_fashion(Path(folders[0]), part) for part in ("train", "t10k"))
    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    fashion_mnist.train(module, *training, epochs=10)
    model = us.from_torch(module)
    clean = np.mean(model.predict(X) == y)
    # The official test images are the held-out rows, so that repair may use all the training images.
    both = as_dataset(np.concatenate([training[0], X]), np.concatenate([training[1], y]))
    data = replace(both, test_rows=np.arange(len(both) - len(y), len(both)))
    for defects in as_fault("weight-stuck").draw(model.network.sites, 0.2, np.random.default_rng(0), 3):
        models = model, us.repair(model, data, defects=defects)
        before, after = (np.mean(each.predict(X, damage=defects) == y) for each in models)
        print(
            f"clean {clean:.4f}, defective {before:.4f}, repaired {after:.4f}: {after / clean:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    logging.getLogger("unscathed").setLevel(logging.ERROR)
    {part.__name__: part for part in (aware, protect, repair)}[sys.argv[1]](sys.argv[2:])
