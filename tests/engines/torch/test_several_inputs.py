"""Inputs that are a tuple or a dict of arrays."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import unscathed as us
from tests.engines.torch.zoo import draw, outputs_under, ready
from unscathed.engines.network import Network
from unscathed.engines.single_faults import Scorer
from unscathed.engines.torch import stacking
from unscathed.engines.torch.scan import scanning
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit

RNG = np.random.default_rng(0)
TOKENS, LENGTHS = RNG.integers(0, 9, (12, 5)), RNG.integers(1, 6, 12)
MASK = (np.arange(5) < LENGTHS[:, None]).astype(np.int64)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.hidden, self.head = nn.Embedding(9, 4), nn.Linear(4, 6), nn.Linear(6, 3, bias=False)

    def forward(self, tokens, mask, lengths):
        pooled = (self.embedding(tokens) * mask[..., None]).sum(1) / lengths[:, None]
        return self.head(self.hidden(pooled).relu())


class TakesDict(Masked):
    def forward(self, batch):
        return super().forward(**batch)


class TakesTuple(Masked):
    def forward(self, batch):
        return super().forward(*batch)


AS_TUPLE, AS_DICT = (TOKENS, MASK, LENGTHS), {"lengths": LENGTHS, "tokens": TOKENS, "mask": MASK}
FORMS = [(Masked, AS_TUPLE), (Masked, AS_DICT), (TakesDict, AS_DICT), (TakesTuple, AS_TUPLE)]


def by_hand(module):
    return Masked.forward(module, *map(torch.tensor, AS_TUPLE))


@pytest.mark.parametrize(("kind", "inputs"), FORMS)
def test_faults_equal_those_written_by_hand(kind, inputs):
    network, prepared = ready(module := kind(), inputs)
    damages = [Damage((Edit("embedding.weight", np.array([site]), "set", 3.0),)) for site in range(5)]
    found = outputs_under(network, prepared, [*damages, Damage((Edit("hidden", np.array([1, 2]), "remove"),))])
    twins = [deepcopy(module).requires_grad_(False) for _ in found]
    for site in range(5):
        twins[site].embedding.weight.view(-1)[site] = 3
    twins[5].head.weight[:, 1:3] = 0
    np.testing.assert_allclose(found, [by_hand(twin).numpy() for twin in twins], atol=1e-5)
    assert stacking.stack_size(network.runner(prepared))
    assert network.size(prepared) == (11 + 6 + 3, 36 + 24 + 18, 11)


@pytest.mark.parametrize(("kind", "inputs"), FORMS)
def test_a_scan_equals_brute_force(kind, inputs):
    network, prepared = ready(kind(), inputs)
    clean = network.respond(prepared)

    def compare(outputs, rows):
        moved = np.abs(outputs - clean[rows]).sum(axis=1, dtype=np.float64)
        return moved > 1e-3, moved

    scorer, runner = Scorer(compare, np.float64, None, clean, clean), network.runner(prepared)
    for name, fault in (
        ("embedding.weight", "weight-stuck"),
        ("hidden.weight", "synapse-dead"),
        ("hidden", "neuron-dead"),
    ):
        group = network.sites_on(prepared)[name]
        variants = as_fault(fault).single(group, np.arange(group.size))
        found, expected = (
            scan(network, prepared, group, variants, scorer) for scan in (type(network).scan, Network.scan)
        )
        assert expected.changed.any()
        np.testing.assert_allclose(found, expected, atol=1e-4)
        with runner.lent():
            assert (scanning.scan(runner, group, variants, scorer) is not None) == (kind is Masked)


def test_training_under_neuron_damage_takes_a_dict():
    module, inputs = Masked(), {name: torch.tensor(each) for name, each in AS_DICT.items()}
    with us.under_damage(module, "neuron-dead", 0.5, 1, inputs=inputs) as damage:
        found = module(**inputs)
    network, prepared = ready(module, inputs)
    np.testing.assert_allclose(found.detach(), network.respond(prepared, damage), atol=1e-6)
    assert not torch.allclose(found, by_hand(module))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (AS_DICT | {"idx": LENGTHS}, {}, r"forward\(tokens, mask, lengths\) cannot take the keys .*idx"),
        ((TOKENS, MASK), {}, "cannot take a tuple of 2 arrays: missing .*lengths"),
        (AS_DICT | {"mask": MASK[:5]}, {}, "'mask' has 5"),
        (AS_DICT | {"mask": ["yes"] * 12}, {}, "input 'mask' is of type <U3"),
        (AS_DICT | {"mask": [[1], [1, 0]] * 6}, {}, "input 'mask' must be an array with rows of one shape"),
        (AS_DICT | {"mask": {"inner": MASK}}, {}, "input 'mask' must be an array"),
        (AS_DICT | {"tokens": TOKENS + 0.0}, {}, r"cannot run on samples with .*tokens: torch.float32"),
        (AS_TUPLE, {"time_first": True}, "take one array"),
        (AS_TUPLE, {"stepwise": True}, "take one array"),
        ({}, {}, "at least one array"),
    ],
)
def test_inputs_that_do_not_fit_are_refused_by_name(inputs, options, message):
    with pytest.raises(us.InputError, match=message):
        network, prepared = ready(Masked(), inputs, **options)
        network.respond(prepared)


def test_steps_repeat_all_inputs():
    network, prepared = ready(module := Masked(), AS_DICT, steps=3)
    np.testing.assert_allclose(network.respond(prepared), 3 * by_hand(module).detach(), atol=1e-5)


def test_tokens_with_large_outputs_go_in_small_calls():
    module, sizes = nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 2**15), nn.AdaptiveMaxPool2d(1), nn.Flatten()), []
    module.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    network, prepared = ready(module, np.zeros((9, 64), np.int64))
    network.respond(prepared)
    assert sizes[-3:] == [4, 4, 1]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("nested", [False, True])
def test_an_encoder_whose_padding_changes_when_watched_is_refused(nested):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
            self.embedding, self.encoder = nn.Embedding(9, 4), nn.TransformerEncoder(layer, 2, None, nested)

        def forward(self, tokens, padding):
            return self.encoder(self.embedding(tokens), src_key_padding_mask=padding)

    network, prepared = ready(Tagger(), (TOKENS, MASK == 0))
    if nested:
        with pytest.raises(us.InputError, match="enable_nested_tensor=False"):
            network.sites_on(prepared)
    else:
        harmless = draw(network, prepared, "neuron-dead", 0.5)[0].edits[0]
        harmless.operation, harmless.operand = "scale", 1.0
        np.testing.assert_allclose(network.respond(prepared, Damage((harmless,))), network.respond(prepared), atol=1e-5)
