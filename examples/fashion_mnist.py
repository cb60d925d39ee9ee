"""Bit flips in a convolutional network, with its weights stored as float32 and as int8.

    python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist --out flips
    python examples/fashion_mnist.py --quick

The folder holds Fashion-MNIST's four .gz files, as Debian's dataset-fashion-mnist installs them.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import unscathed as us

Split = tuple[np.ndarray, np.ndarray]


def read_fashion(folder: Path, part: str) -> Split:
    def content(kind: str, header: int) -> np.ndarray:
        packed = (folder / f"{part}-{kind}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    images = content("images-idx3", 16).reshape(-1, 1, 28, 28)
    return images / np.float32(255), content("labels-idx1", 8).astype(np.int64)


def read_digits() -> tuple[Split, Split]:
    X, y = load_digits(return_X_y=True)
    images = (X / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    return (images[:1300], y[:1300]), (images[1300:], y[1300:])


def network(side: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * (side // 4) ** 2, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def train(module: nn.Module, X: np.ndarray, y: np.ndarray, epochs: int) -> None:
    images, labels = torch.from_numpy(X), torch.from_numpy(y)
    optimiser = torch.optim.Adam(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=epochs * -(-len(y) // 128))
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).split(128):
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(images[rows]), labels[rows]).backward()
            optimiser.step()
            schedule.step()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="the folder of Fashion-MNIST")
    parser.add_argument("--quick", action="store_true", help="use scikit-learn's digits and few trials")
    parser.add_argument("--out", type=Path, help="a folder for the trials")
    options = parser.parse_args(arguments)
    if options.quick:
        training, (X, y) = read_digits()
    elif options.folder and (options.folder / "train-images-idx3-ubyte.gz").is_file():
        training, (X, y) = read_fashion(options.folder, "train"), read_fashion(options.folder, "t10k")
    else:
        parser.error("name the folder that holds train-images-idx3-ubyte.gz, or pass --quick")

    torch.manual_seed(0)
    module = network(X.shape[-1])
    train(module, *training, epochs=12 if options.quick else 3)

    models = {"float32": us.from_torch(module), "int8": us.from_torch(module, storage="int8-per-tensor")}
    result = us.sweep(
        models,
        X[:2000],
        y[:2000],
        fault="bit-flip",
        rates=[0, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2],
        trials=5 if options.quick else 20,
        out=options.out,
    )
    print(result.summary.to_string(index=False))
    if options.out:
        result.plot().savefig(options.out / "bit-flips.svg")


if __name__ == "__main__":
    main()
