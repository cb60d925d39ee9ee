"""Data in many batches: what they share, and that a sample's result does not depend on its batch."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import unscathed as us
from tests.engines.torch.zoo import draw, mlp, outputs_under, ready, specimen
from unscathed.engines.single_faults import Scorer
from unscathed.engines.torch.scan import undamaged
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import WorkingCopy


class Flattening(nn.Module):
    """Runs a layer on the tokens of all samples as one axis, in some `order`."""

    def __init__(self, order):
        super().__init__()
        torch.manual_seed(0)
        self.order, self.hidden, self.head = order, nn.Linear(3, 5), nn.Linear(5, 2)

    def forward(self, x):
        samples, tokens, _ = x.shape
        if self.order == "by sample":
            x = self.hidden(x.flatten(0, 1)).relu().view(samples, tokens, 5)
        elif self.order == "by step":
            x = self.hidden(x.transpose(0, 1).flatten(0, 1)).relu().view(tokens, samples, 5).transpose(0, 1)
        elif self.order == "shared":
            x = x[..., :1] * self.hidden(torch.eye(tokens, 3)).relu()
        else:
            kept = x[..., 0] > 0
            x = x.new_zeros(samples, tokens, 5).index_put((kept,), self.hidden(x[kept]).relu())
        return self.head(x)


SEQUENCES = np.random.default_rng(1).normal(size=(11, 4, 3))


def scan_of(network, inputs, name="0.weight"):
    clean, group = network.respond(inputs).argmax(1), network.sites[name]
    scorer = Scorer(lambda out, rows: (out.argmax(1) != clean[rows], 0 * rows), np.int32, np.arange(3), clean, clean)
    return network.scan(inputs, group, as_fault("weight-stuck").single(group, np.arange(group.size)), scorer).changed


@pytest.mark.parametrize("order", ["by sample", "by step", "shared"])
@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_a_samples_random_neurons_do_not_depend_on_its_batch(order, batch_size):
    network, whole = ready(Flattening(order), SEQUENCES)
    (damage,) = draw(network, whole, "neuron-random", 0.6)
    expected, sites = network.respond(whole, damage), network.sites_on(whole)
    assert not np.allclose(expected, network.respond(whole))
    network, first = ready(Flattening(order), SEQUENCES[:1], batch_size=batch_size)
    for start, stop in ((0, 1), (1, 5), (5, 8), (8, 11)):
        batch = network.prepare_like(first, SEQUENCES[start:stop])
        np.testing.assert_allclose(
            network.respond(batch, damage.for_batch(start, sites)), expected[start:stop], atol=1e-6
        )


def test_rows_that_belong_to_no_known_sample_take_no_fault_for_each_sample():
    network, inputs = ready(module := Flattening("unpadded"), SEQUENCES)
    with pytest.raises(us.InputError, match='rows of "hidden" cannot be matched'):
        outputs_under(network, inputs, draw(network, inputs, "neuron-random", 1.0))
    (dead,) = outputs_under(network, inputs, draw(network, inputs, "neuron-dead", 1.0))
    np.testing.assert_allclose(dead, module.head.bias.detach().expand(11, 4, 2))


def test_batches_of_unlike_length_have_their_own_outputs_and_neurons():
    module = nn.Sequential(nn.Conv1d(1, 2, 1), nn.ReLU(), nn.Conv1d(2, 1, 1))
    network, first = ready(module, torch.ones(2, 1, 3))
    second = network.prepare_like(first, X := torch.ones(2, 1, 5))
    np.testing.assert_allclose(network.respond(second), module(X).detach())
    assert [network.sites_on(each)["0"].shape for each in (first, second)] == [(2, 3), (2, 5)]
    with pytest.raises(us.InputError, match="10 neurons in one batch and 6 in another"):
        network.respond(second, Damage((Edit("0", np.arange(1), "remove"),)).for_batch(2, network.sites_on(first)))


def test_further_batches_share_the_damaged_weights_and_the_test_calls(monkeypatch):
    module, calls, applied, damage_once = nn.Sequential(nn.Linear(500, 500)), [], [], WorkingCopy.damage
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(WorkingCopy, "damage", lambda *given: applied.append(1) or damage_once(*given))
    X, network = torch.randn(21, 2, 500), us.from_torch(module).network
    first, *others = pickle.loads(
        pickle.dumps([first := network.prepare(X[0]), *(network.prepare_like(first, x) for x in X[1:])])
    )
    damages = [Damage((Edit("0.weight", np.arange(500), "set", level),)) for level in (1.0, 2.0)]
    network.respond(first, damages[0])
    calls.clear()
    tracemalloc.start()
    found = [[network.respond(each, damage)[:, 0] for each in others] for damage in damages]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(applied), len(calls)) == (2, 40) and peak < module[0].weight.nbytes
    np.testing.assert_allclose(found, [level * X[1:].sum(2) + module[0].bias[0].item() for level in (1, 2)], atol=1e-3)


@pytest.mark.parametrize(
    ("further", "message"),
    [(np.full((2, 5), 0.5), "took the first batch as torch.int64"), ({"tokens": [[1]]}, "one array")],
)
def test_a_batch_unlike_the_first_is_refused(further, message):
    module, X = specimen("recurrent")
    network, first = ready(module, X.astype(float))
    with pytest.raises(us.InputError, match=message):
        network.respond(network.prepare_like(first, further))


@pytest.mark.parametrize("name", ["relu", "residual"])
def test_a_dropped_batch_is_freed_at_once(name):
    module, X = specimen(name)
    network, first = ready(module, X[:1])
    damages = draw(network, first, "synapse-dead", 0.3, 5) + draw(network, first, "neuron-random", 0.5)
    gc.disable()
    try:
        batch = network.prepare_like(first, X.astype(np.float32))
        outputs_under(network, batch, damages)
        scan_of(network, batch, next(iter(network.sites)).name)
        held = [weakref.ref(batch.samples.first), *map(weakref.ref, network.runner(batch).working.kept)]
        del batch
        assert len(held) == 2 and not any(each() is not None for each in held)
    finally:
        gc.enable()


def test_scans_of_many_batches_keep_one_budget(monkeypatch):
    monkeypatch.setattr(undamaged, "_KEPT", 1200)
    torch.manual_seed(0)
    network, whole = ready(mlp(), X := 9 * torch.randn(100, 6))
    batches = [network.prepare_like(whole, part) for part in X.split(10)]
    found = sum(scan_of(network, each) for each in batches)
    assert 0 < sum(block.size for block in network.runner(whole).working.kept) <= 1200
    assert found.any() and np.array_equal(found, scan_of(network, whole))
