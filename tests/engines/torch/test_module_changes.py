"""A model sees its module as it is now, however the user has changed it."""

import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import unscathed as us
from tests.engines.torch.zoo import mlp, plain_outputs, specimen
from unscathed.engines.torch.weights import survey as engine
from unscathed.faults.damage import Damage, Edit

X = 3 * torch.randn(30, 6, generator=torch.Generator().manual_seed(0))
Y = np.arange(30) % 3


def made():
    torch.manual_seed(0)
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.LeakyReLU(0.1), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 3)
    module = nn.Sequential(*layers).eval()
    prune.l1_unstructured(module[3], "weight", 0.5)
    return module


CHANGES = {
    "data": lambda m: m[5].weight.data.mul_(-3),
    "one number": lambda m: m[0].weight.detach().numpy().__setitem__((3, 4), 9),
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight.data.flip(0)),
    "state dict": lambda m: m.load_state_dict({name: each * 2 for name, each in m.state_dict().items()}),
    "layer": lambda m: m.__setitem__(5, nn.Linear(7, 3)),
    "activation": lambda m: m.__setitem__(4, nn.Sigmoid()),
    "statistics": lambda m: m[1].running_mean.data.add_(1),
    "new buffer": lambda m: setattr(m[1], "running_var", torch.full((8,), 9.0)),
    "mask": lambda m: m[3].weight_mask.data.fill_(1),
    "pruned weight": lambda m: m[3].weight_orig.data.mul_(-2),
    "attribute": lambda m: setattr(m[2], "negative_slope", -2.0),
}


class Sparse(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight.to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.weight, x.T).T


def described(sites):
    return [(group.name, group.values.tolist(), group.span) for group in sites]


def results(model):
    swept = us.sweep(model, X, Y, fault="weight-random", rates=[0, 0.2], trials=4, jobs=1)
    return swept.trials["correct"].tolist(), us.scan(model, X, Y, only="5", jobs=1).changed["5.weight"].tolist()


@pytest.mark.parametrize("storage", [None, "int8", "float16"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_equals_one_made_after_the_change(change, storage):
    module, twin = made(), made()
    model = us.from_torch(module, storage=storage)
    before = results(model)
    for each in (module, twin):
        torch.manual_seed(1)
        CHANGES[change](each)
    fresh = us.from_torch(twin, storage=storage)
    assert described(model.network.sites) == described(fresh.network.sites)
    assert model.network.fingerprint() == fresh.network.fingerprint()
    assert results(model) == results(fresh) != before


@pytest.mark.parametrize("name", ["float16", "bfloat16", "pruned", "scripted", "sparse"])
def test_new_inputs_see_an_edit_while_a_run_goes_on(name):
    module, inputs = specimen("relu" if name == "sparse" else name)
    if name == "sparse":
        module[0] = Sparse(module[0].weight.detach().relu())
    network = us.from_torch(module).network
    running, harmless = network.prepare(inputs), Damage((Edit("0.weight", np.arange(1), "add", 0.0),))
    before = network.respond(running, harmless)
    for weight in (each.data for each in module.parameters() if each.ndim > 1):
        (weight.values() if weight.is_sparse else weight).mul_(-1)
    after = network.respond(network.prepare(inputs), harmless)
    np.testing.assert_allclose(after, plain_outputs(module, inputs), rtol=1e-4, atol=1e-4)
    assert not np.allclose(after, before)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_new_weights_of_an_eager_int8_layer_are_seen():
    first, second = (torch.ao.quantization.quantize_dynamic(mlp().eval(), {nn.Linear}) for _ in range(2))
    network = us.from_torch(first).network
    first.load_state_dict(second.state_dict())
    assert described(network.sites) == described(us.from_torch(second).network.sites)


def test_trials_do_not_read_the_weights_again_and_a_run_ends_with_its_command(monkeypatch):
    looks, content_of = [], engine.content_of
    monkeypatch.setattr(engine, "content_of", lambda module: looks.append(1) or content_of(module))
    network = (model := us.from_torch(made())).network
    inputs = network.prepare(X)
    network.respond(inputs)
    looks.clear()
    assert network.sites is network.sites and network.respond(inputs).any() and not looks
    del inputs
    gc.disable()
    try:
        kept = [us.sweep(model, X, Y, trials=2, jobs=1), us.scan(model, X, Y, only="5", jobs=1), model.predict(X)]
        looks.clear()
        assert network.sites and looks and kept
    finally:
        gc.enable()


def test_the_fingerprint_of_a_module_stays_what_result_folders_hold():
    module = made()
    for tensor in module.parameters():
        tensor.data = torch.arange(tensor.numel()).view(tensor.shape) / 8 - 1
    module[3].weight_mask.copy_(torch.arange(56).view(7, 8) % 2)
    model = us.from_torch(module)
    assert model.network.fingerprint() == "b788ebdb156c4d08"
    model.predict(X)
    assert model.network.fingerprint() == "b788ebdb156c4d08"
