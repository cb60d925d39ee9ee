"""Modules that keep other references to their weights, or copies of them."""

import pickle
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import unscathed as us
from tests.engines.torch.zoo import outputs_under, plain_outputs, ready
from unscathed.data.dataset import Dataset
from unscathed.faults.damage import Damage, Edit
from unscathed.models.evaluator import Evaluator
from unscathed.support.errors import InputError
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.gradient import defects
from unscathed.training.retraining import retrain

X = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))
DEAD = Damage((Edit("fc.weight", np.arange(0, 48, 3), "remove"),))
Pair = namedtuple("Pair", "name weight")


class Keeping(nn.Module):
    """Never calls `fc`. It keeps `keep(fc.weight)`, and multiplies by what `fetch` makes of that."""

    def __init__(self, keep, fetch=lambda kept: kept):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.head = nn.Linear(6, 8, bias=False), nn.Linear(8, 3)
        self.kept, self.fetch = keep(self.fc.weight), fetch

    def forward(self, x):
        return self.head(torch.tanh(x @ self.fetch(self.kept).t()))


def killed_by_hand(module):
    module.fc.weight.data.view(-1)[DEAD.edits[0].index] = 0
    return plain_outputs(module, X)


REFERENCES = {
    "list": (lambda w: [1, w], lambda kept: kept[1]),
    "tuple": (lambda w: (w.detach(),), lambda kept: kept[0]),
    "named tuple": (lambda w: Pair("fc", w), lambda kept: kept.weight),
    "nested": (lambda w: {"fc": [(w.data.t(),)]}, lambda kept: kept["fc"][0][0].t()),
    "flat view": (lambda w: w.detach().view(-1), lambda kept: kept.view(8, 6)),
    "slices": (lambda w: list(w.detach().split(2, dim=1)), lambda kept: torch.cat(kept[::-1], dim=1)),
    "parameter that is a slice": (lambda w: nn.Parameter(w.detach()[2:6]), lambda kept: kept.repeat(2, 1)),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_fault_reaches_a_reference(name):
    module = Keeping(*REFERENCES[name])
    kept, clean = module.kept, plain_outputs(module, X)
    network, inputs = ready(module, X)
    found = [network.respond(inputs, DEAD), *outputs_under(network, inputs, [DEAD] * 4)]
    found.append(pickle.loads(pickle.dumps(network)).respond(inputs, DEAD))
    assert module.kept is kept and np.array_equal(plain_outputs(module, X), clean)
    np.testing.assert_allclose(found, [killed_by_hand(module)] * 6, atol=1e-6)
    assert not np.allclose(found[0], clean, atol=1e-3)


@pytest.mark.parametrize("name", REFERENCES)
def test_training_under_damage_reaches_a_reference(name):
    module = Keeping(*REFERENCES[name])
    kept = module.kept
    with us.under_damage(module, "synapse-dead", 1.0, only="fc"):
        torch.testing.assert_close(module(X), module.head.bias.expand(12, 3))
    assert module.kept is kept


def test_repair_trains_a_weight_that_is_read_through_a_view(monkeypatch):
    monkeypatch.setattr(defects, "_FEWEST_STEPS", 1)
    model = us.from_torch(Keeping(*REFERENCES["flat view"]))
    evaluator = Evaluator(model, Dataset(np.asarray(X), np.arange(12) % 3))
    network, trained = model.network, retrain(evaluator, Damage(), Checkpointer(0)).network
    assert not np.allclose(trained.sites["fc.weight"].values, network.sites["fc.weight"].values)


OUT_OF_REACH = {
    "clone": (lambda w: w.detach().clone(),),
    "clone in a list": (lambda w: [w.detach().t().contiguous()], lambda kept: kept[0].t()),
    "scaled": (lambda w: w.detach() / w.detach().norm(dim=1, keepdim=True),),
    "rounded": (lambda w: w.detach().half(), lambda kept: kept.float()),
    "binarised": (lambda w: w.detach().sign(),),
    "joined to others": (lambda w: torch.cat([torch.randn(9, 6), w.detach()]), lambda kept: kept[9:]),
    "array": (lambda w: w.detach().numpy().copy(), torch.tensor),
    "closure": (lambda w: lambda: w, lambda kept: kept()),
    "object": (lambda w: SimpleNamespace(weight=w.t()), lambda kept: kept.weight.t()),
    "array view": (lambda w: w.detach().numpy(), torch.from_numpy),
    "view of another type": (lambda w: w.detach().view(torch.int32), lambda kept: kept.view(torch.float32)),
}


@pytest.mark.parametrize("name", OUT_OF_REACH)
@pytest.mark.parametrize("storage", [None, "int8"])
def test_what_a_fault_cannot_reach_is_refused(name, storage):
    with pytest.raises(InputError, match=r'"fc\.weight".* in forward\(\)'):
        us.sweep(us.from_torch(Keeping(*OUT_OF_REACH[name]), storage=storage), X, np.arange(12) % 3, jobs=1)


@pytest.mark.parametrize("name", ["clone", "closure"])
def test_training_refuses_it_too(name):
    module = Keeping(*OUT_OF_REACH[name])
    for _ in range(2):
        with pytest.raises(InputError, match=r'"fc\.weight"'), us.under_damage(module, "synapse-dead", 0.5, 0):
            module(X)


def test_the_refusal_names_the_copy_even_if_the_weight_is_read_in_vain():
    module = Keeping(*OUT_OF_REACH["clone in a list"])
    module.fetch = lambda kept: (module.fc(X), kept[0].t().to(module.fc.weight))[1]
    with pytest.raises(InputError, match=r'"kept\[0\]", which is an earlier copy of "fc\.weight"'):
        us.from_torch(module).predict(X)


def test_a_pruned_weight_that_its_layer_never_refreshes_is_refused():
    module = Keeping(lambda _: None)
    prune.l1_unstructured(module.fc, "weight", 0.5)
    module.fetch = lambda _: module.fc.weight
    with pytest.raises(InputError, match="earlier copy"):
        us.from_torch(module).predict(X)


class Copying(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(6, 8), nn.Linear(8, 3)
        self.turned = self.fc.weight.detach().t()

    def forward(self, x):
        return self.head(x @ self.turned)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_view_within_torchscript_is_refused():
    with pytest.raises(InputError, match=r'"fc\.weight" through a reference'):
        us.from_torch(torch.jit.script(Copying())).predict(X)


def test_a_fixed_matrix_beside_an_unused_layer_of_its_shape_is_no_copy_and_has_the_sites():
    module = Keeping(torch.randn_like)
    network, inputs = ready(module, X)
    found = network.respond(inputs, Damage((Edit("kept", np.arange(48), "remove"),)))
    np.testing.assert_allclose(found, module.head.bias.detach().expand(12, 3))
    assert "fc.weight" not in network.sites and "never reads" in network.left_out(inputs)["fc.weight"]


def test_a_weight_that_only_compiled_code_reads_is_no_copy():
    compiled = torch.jit.CompilationUnit("def doubled(w):\n    return 2 * w\n")
    module = Keeping(lambda _: None)
    module.fetch = lambda _: compiled.doubled(module.fc.weight)
    np.testing.assert_allclose(outputs_under(*ready(module, X), [DEAD])[0], killed_by_hand(module), atol=1e-6)


class Caching(nn.Module):
    def __init__(self, elsewhere):
        super().__init__()
        self.fc, self.head, self.cache = nn.Linear(6, 8, bias=False), nn.Linear(8, 3), None
        self.helper = SimpleNamespace(cache=None) if elsewhere else None

    def forward(self, x):
        holder = self.helper or self
        if holder.cache is None:
            holder.cache = self.fc.weight.detach().t().contiguous()
        return self.head(x @ holder.cache)


def test_a_cache_is_filled_anew_in_each_trial_or_else_refused():
    module = Caching(elsewhere=False)
    network, inputs = ready(module, X)
    found = outputs_under(network, inputs, [Damage(), DEAD])[1]
    np.testing.assert_allclose(found, killed_by_hand(module), atol=1e-6)
    # The module's own run has now filled the cache.
    for each in (module, Caching(elsewhere=True)):
        with pytest.raises(InputError, match="clear it if it is a cache"):
            us.from_torch(each).predict(X)


def test_parameters_may_share_memory_but_not_in_part():
    module, memory = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(2, 4)
    module[0].weight, module[1].weight = nn.Parameter(memory[:, :2]), nn.Parameter(memory[:, 2:])
    assert len(us.from_torch(module).network.sites.synapses()) == 2
    module[1].weight = nn.Parameter(memory[:, 1:3])
    with pytest.raises(InputError, match="share part of their memory"):
        us.from_torch(module)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_module_is_watched_as_any_other():
    damage = DEAD + Damage((Edit("fc", np.array([7]), "remove"),))
    module = nn.Sequential(OrderedDict(fc=nn.Linear(6, 8), relu=nn.ReLU(), head=nn.Linear(8, 3)))
    module.compile(backend="eager")
    (found,) = outputs_under(*ready(module, X), [damage])
    module.head.weight.data[:, 7] = 0
    np.testing.assert_allclose(found, killed_by_hand(module), atol=1e-6)
