import pickle

import numpy as np
import pytest

from unscathed.engines.torch.dense import DenseNetwork
from unscathed.faults.damage import Damage, Edit
from unscathed.formats.model_file import read_model, save
from unscathed.models.model import Model
from unscathed.support.errors import InputError

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(5, 4)), RNG.normal(size=(3, 5))
BIASES = RNG.normal(size=5), RNG.normal(size=3)
X = RNG.normal(size=(30, 4))


def test_sigmoid_layers_equal_their_equations():
    network = DenseNetwork(WEIGHTS, BIASES)
    hidden = 1 / (1 + np.exp(-(X @ WEIGHTS[0].T + BIASES[0])))
    hidden[:, 1], hidden[:, 3] = 0, 1
    damage = Damage((Edit("fc1", np.array([1]), "remove"), Edit("fc1", np.array([3]), "set", 1.0)))
    np.testing.assert_allclose(
        network.respond(network.prepare(X), damage), hidden @ WEIGHTS[1].T + BIASES[1], atol=1e-5
    )


def test_binary_neurons_fire_from_their_own_threshold():
    network = DenseNetwork(WEIGHTS, BIASES, "step", binary_output=True)
    hidden = X @ WEIGHTS[0].T + BIASES[0] >= np.array([0.5, 2, 0.5, 0.5, 0.5])
    damages = [Damage((Edit("fc1.threshold", np.array([1]), "scale", 4.0),))] * 5
    (chunk,) = network.evaluate(network.prepare(X), damages)
    np.testing.assert_array_equal(chunk.values, [hidden @ WEIGHTS[1].T + BIASES[1] >= 0.5] * 5)
    roles = {group.name: group.role for group in network.sites if group.spiking}
    assert roles == {"fc1": "hidden", "fc2": "output"} and network.size() == (12, 35, 4)


def test_ranges_and_new_values_are_saved(tmp_path):
    network = DenseNetwork(WEIGHTS, BIASES)
    inputs = network.prepare(X)
    clean = network.respond(inputs)
    network = network.clipped([inputs]).with_values({"fc2.bias": np.full(3, 100)})
    save(Model(network), tmp_path / "dense.safetensors")
    for copy in (read_model(tmp_path / "dense.safetensors").network, pickle.loads(pickle.dumps(network))):
        assert (copy.respond(inputs) == clean.max()).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((), ()), "at least one layer"),
        ((WEIGHTS[::-1], BIASES[::-1]), "do not fit"),
        (((np.ones(3),), (np.ones(3),)), "do not fit"),
        (((np.full((1, 1), np.nan),), (np.ones(1),)), "finite"),
        ((WEIGHTS, BIASES, "relu"), "unknown activation"),
        ((WEIGHTS, BIASES, "step", False, {"fc9": (0.0, 1.0)}), "unknown layer"),
        ((WEIGHTS, BIASES, "step", False, {"fc1": (1.0, 0.0)}), "clipping range"),
    ],
)
def test_malformed_networks_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        DenseNetwork(*arguments)
