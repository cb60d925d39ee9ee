"""Small models of every engine, made without training, and data that they answer."""

from functools import cache

import numpy as np

from tests.outside import Perceptron
from unscathed.data.dataset import Dataset
from unscathed.engines.event.network import EventNetwork
from unscathed.models.encoders import SpikeEncoder, Standardiser
from unscathed.models.model import Model

X = np.random.default_rng(0).normal(size=(60, 4))


def _event():
    rng = np.random.default_rng(1)
    pairs = [(i, j) for i in range(4) for j in range(4, 12)] + [(i, j) for i in range(7, 12) for j in range(4, 7)]
    sources, targets = np.array(pairs).T
    network = EventNetwork(
        rng.integers(40, 128, 12),
        np.zeros(12),
        sources,
        targets,
        rng.integers(-25, 60, len(pairs)),
        rng.integers(1, 6, len(pairs)),
        np.arange(4),
        np.arange(4, 7),
        steps=30,
    )
    return Model(network, "event", (0, 1, 2), encoder=SpikeEncoder.fit(X, gap=2))


def _layers(rng):
    weights = tuple(rng.normal(size=shape).astype(np.float32) for shape in [(8, 4), (3, 8)])
    return weights, (np.zeros(8, np.float32), -weights[1].sum(axis=1) / 2)


def _dense():
    from unscathed.engines.torch.dense import DenseNetwork

    network = DenseNetwork(*_layers(np.random.default_rng(2)), "sigmoid")
    return Model(network, "dense", (0, 1, 2), encoder=Standardiser.fit(X))


def _module():
    import torch

    import unscathed as us

    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3, bias=False)
    return us.from_torch(torch.nn.Sequential(*layers))


def _trained(method, **settings):
    from unscathed.training.methods import trainer_for

    return trainer_for(method, {"random_state": 0, **settings}).fit(X, X[:, :3].argmax(axis=1)).model_


def _nir():
    import tempfile
    from pathlib import Path

    import nir

    import unscathed as us

    weights, _ = _layers(np.random.default_rng(3))

    def neurons(count):
        ones = np.ones(count, np.float32)
        return nir.LIF(tau=4 * ones, r=4 * ones, v_leak=0 * ones, v_threshold=ones)

    graph = nir.NIRGraph.from_list(nir.Linear(weights[0]), neurons(8), nir.Linear(np.abs(weights[1])), neurons(3))
    with tempfile.TemporaryDirectory() as folder:
        nir.write(Path(folder, "graph.nir"), graph)
        return us.load(Path(folder, "graph.nir"), step=1.0)


def _graph():
    """A convolution over the four features as an image, and a fully connected layer."""
    from unscathed.engines.integer.graph import activations, codes, ends, graph, layers, moves
    from unscathed.engines.integer.network import IntegerNetwork

    rng, rescale = np.random.default_rng(6), activations.Rescale(0.01)
    kernel, matrix = rng.integers(-127, 128, (4, 2, 1, 1)), rng.integers(-99, 100, (3, 8))
    steps = (
        moves.Reshape("image", ("x",), (2, 2, 1)),
        layers.Convolution(
            "conv", ("image",), codes.Weights(kernel, "OHWI"), np.full(4, 9), rescale, codes.Codes(0, 255)
        ),
        moves.Reshape("flat", ("conv",), (8,)),
        layers.FullyConnected("dense", ("flat",), codes.Weights(matrix, "OI"), np.zeros(3, int)),
    )
    source = ends.GraphInput("x", (4,), codes.Codes(), (("multiply", 20),), "even")
    return Model(IntegerNetwork(graph.IntegerGraph(source, steps, ends.GraphOutput("dense"))))


def _own():
    (first, second), _ = _layers(np.random.default_rng(5))
    return Model(Perceptron(first, second - second.mean(axis=1, keepdims=True)))


MAKERS = {
    "event": _event,
    "fixed-point": lambda: _trained("fixed-point", width=8, depth=2),
    "whetstone": lambda: _trained("whetstone", hidden=8),
    "slayer": lambda: _trained("slayer", hidden=8, updates=40),
    "dense": _dense,
    "module": _module,
    "nir": _nir,
}
# These, an integer graph such as a TFLite file gives, and a network of a user's own.
_OTHERS = {"graph": _graph, "own": _own}
ALL_KINDS = [*MAKERS, *_OTHERS]


@cache
def example(kind):
    """A model, and rows labelled with its own answers."""
    model = (MAKERS | _OTHERS)[kind]()
    rows = X
    if kind == "nir":
        rows = (np.random.default_rng(4).random((60, 20, 4)) < 1 / (1 + np.exp(-3 * X[:, None]))).astype(np.float32)
    return model, Dataset(rows, model.predict(rows))
