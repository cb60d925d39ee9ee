"""Small modules of many kinds, and what their tests share."""

import threading
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from unscathed.faults.base import as_fault
from unscathed.formats.modules import from_torch


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.conv2 = nn.Conv2d(3, 4, (2, 3), stride=(1, 2), dilation=(2, 1), padding=(0, 1))
        self.fc1, self.fc2, self.relu = nn.Linear(16, 6), nn.Linear(6, 3), nn.ReLU(inplace=True)
        self.lock = threading.Lock()
        self.norm.running_mean.normal_(0, 0.2)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = functional.relu(functional.max_pool2d(self.norm(self.conv1(x)), 2))
        x = self.relu(self.conv2(x))
        x = functional.dropout(self.relu(self.fc1(x.view(x.size(0), -1))), training=self.training)
        return functional.log_softmax(self.fc2(x), dim=1)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.outer = (nn.Linear(6, 6) for _ in range(3))
        self.norm, self.last = nn.LayerNorm(6), nn.Linear(6, 3)

    def forward(self, x):
        x = torch.tanh(self.first(x))
        x = torch.relu(self.outer(functional.sigmoid(self.inner(x))) + x)
        return self.last(self.norm(x))


class Branching(nn.Module):
    """Its control flow depends on the data, so it can be neither traced nor stacked."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 5), nn.Linear(5, 3)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(x if x.sum() >= 0 else -x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[1][0][-1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.position = nn.Embedding(9, 8), nn.Parameter(torch.randn(1, 5, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
        self.head = nn.Linear(8, 9)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return {"logits": self.head(self.block(self.embedding(tokens) + self.position).mean(dim=1))}


def mlp(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(6, 8), activation(), nn.Linear(8, 7), activation(), nn.Linear(7, 3))


def _transposed():
    module = mlp()
    module[0].weight = nn.Parameter(torch.randn(6, 8).T)
    return module


def _pruned():
    module = mlp()
    prune.l1_unstructured(module[0], "weight", 0.5)
    return module


def _weight_normed():
    module = mlp()
    parametrizations.weight_norm(module[2])
    return module


def _volume():
    layers = nn.Conv3d(1, 2, 2), nn.PReLU(2), nn.ConvTranspose3d(2, 1, 2), nn.Flatten(), nn.Linear(27, 3)
    return nn.Sequential(*layers)


def _scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(mlp())


# How to make each module, and the shape of a sample; None for five tokens.
ZOO = {
    "relu": (mlp, (6,)),
    "sigmoid": (lambda: mlp(nn.Sigmoid), (6,)),
    "convolutional": (Convolutional, (2, 8, 8)),
    "residual": (Residual, (6,)),
    "branching": (Branching, (6,)),
    "recurrent": (Recurrent, None),
    "transformer": (Transformer, None),
    "transposed": (_transposed, (6,)),
    "pruned": (_pruned, (6,)),
    "weight-normed": (_weight_normed, (6,)),
    "volume": (_volume, (1, 3, 3, 3)),
    "scripted": (_scripted, (6,)),
    "float16": (lambda: mlp().half(), (6,)),
    "bfloat16": (lambda: mlp().bfloat16(), (6,)),
    "float64": (lambda: mlp().double(), (6,)),
}


def specimen(name, samples=11):
    """A module in training mode, and inputs for it."""
    make, shape = ZOO[name]
    torch.manual_seed(1)
    module = make()
    with torch.no_grad():
        # Large weights and small biases, so that predictions depend on the input.
        for tensor in module.parameters():
            tensor.mul_(4 if tensor.ndim > 1 else 0.5)
    rng = np.random.default_rng(0)
    return module, rng.integers(0, 9, (samples, 5)) if shape is None else rng.normal(size=(samples, *shape))


def plain_outputs(module, X):
    """What the module itself gives, in evaluation mode."""
    x = torch.as_tensor(X)
    with torch.no_grad():
        outputs = module.eval()(x.to(next(module.parameters()).dtype) if x.is_floating_point() else x)
    return (outputs["logits"] if isinstance(outputs, dict) else outputs).float().numpy()


def ready(module, X, **options):
    network = from_torch(module, **options).network
    return network, network.prepare(X)


def draw(network, inputs, fault, rate, n=1, only=None):
    return as_fault(fault).draw(network.sites_on(inputs).select(only), rate, np.random.default_rng(5), n)


def outputs_under(network, inputs, damages):
    return np.concatenate([chunk.values for chunk in network.evaluate(inputs, damages)])
