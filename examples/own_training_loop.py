"""Fault-aware training in a PyTorch loop of your own: one `with` around the forward pass.

python examples/own_training_loop.py [--quick]
"""

import argparse

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import unscathed as us


def train(X: np.ndarray, y: np.ndarray, rate: float, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser, rng = torch.optim.Adam(module.parameters(), 0.005), np.random.default_rng(0)
    inputs, labels = torch.tensor(X, dtype=torch.float32), torch.tensor(y)
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).split(32):
            with us.under_damage(module, "synapse-dead", rate, rng):
                loss = nn.functional.cross_entropy(module(inputs[rows]), labels[rows])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    return module


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train and sweep briefly")
    quick = parser.parse_args(arguments).quick
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.33, random_state=0)
    models = {
        name: us.from_torch(train(X_train, y_train, rate, epochs=20 if quick else 100))
        for name, rate in {"plain": 0.0, "aware": 0.3}.items()
    }
    result = us.sweep(models, X_test, y_test, rates=[0, 0.1, 0.2, 0.3], trials=20 if quick else 100)
    print(result.summary.to_string(index=False))


if __name__ == "__main__":
    main()
