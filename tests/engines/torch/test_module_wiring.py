"""Scans, stacked runs and whole runs of randomly wired modules, against faults injected by hand."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.engines.torch.wiring import CLASSES, Wired
from tests.engines.torch.zoo import outputs_under
from unscathed.data.dataset import Dataset
from unscathed.faults.damage import Damage, Edit
from unscathed.formats.modules import from_torch
from unscathed.models.evaluator import Evaluator

SAMPLES, SITES = 16, 2
STORAGES = (None, "int8", None, "int4", "float16")
# Each can be stored in every format above.
LEVELS = (0.0, -6.0)


def by_hand(twin, steps, ranges, X, group=None, site=0, level=0.0):
    """The outputs with one site of the twin at `level`, and each layer's outputs held to its range."""

    def change(name, outputs):
        if group and name == group.name:
            outputs = outputs.clone()
            outputs[:, *np.unravel_index(site, outputs.shape[1:])] = level
        return outputs.clamp(*ranges[name]) if ranges else outputs

    twin.change = change
    if not group or group.kind == "neuron":
        return twin(X.clone()).numpy()
    values = twin.get_parameter(group.name).view(-1)
    clean, values[site] = values[site].item(), level * (steps[group.name].flatten()[site] if group.name in steps else 1)
    outputs, values[site] = twin(X.clone()), clean
    return outputs.numpy()


def tolerance(outputs):
    return 2e-4 * (1 + np.abs(outputs).max(axis=-1))


@pytest.mark.parametrize("seed", range(30))
def test_every_way_of_running_a_fault_equals_an_injection_by_hand(seed):
    module, storage, rng = Wired(seed), STORAGES[seed % len(STORAGES)], np.random.default_rng(seed)
    X, y = 2 * torch.randn(SAMPLES, *module.shape), rng.integers(0, CLASSES, SAMPLES)
    twin, steps = module.twin(storage)
    named = set()
    twin.change = lambda name, outputs: (named.add(name), outputs)[1]
    twin(X.clone())

    model = from_torch(module, storage=storage)
    if seed % 4 == 3:
        model = replace(model, network=model.network.clipped([model.prepare(X[:8])]))
    evaluator = Evaluator(model, Dataset(X.numpy(), y))
    network, inputs = model.network, evaluator.inputs
    inject = partial(by_hand, twin, steps, network.ranges, X)
    clean = inject()
    groups = [group for group in network.sites_on(inputs) if group.kind != "statistic"]
    left_out = network.left_out(inputs).keys() & dict(module.named_parameters())
    layers = {name for name in named if f"{name.partition(':')[0]}.weight" not in left_out}
    assert {group.name for group in groups} - named == dict(module.named_parameters()).keys() - left_out
    assert {group.name for group in groups} >= layers
    for name in left_out:
        twin.get_parameter(name).add_(1)
        np.testing.assert_array_equal(inject(), clean)
    for group in groups:
        index = np.sort(rng.permutation(group.size)[:SITES])
        variants = [Edit(group.name, index, "remove"), Edit(group.name, index, "set", LEVELS[1])]
        damages = [Damage((edit.narrowed([at]),)) for at in range(len(index)) for edit in variants]
        expected = np.array([inject(group, site, level) for site in index for level in LEVELS])

        # Four damages of one group are stacked where the module allows it.
        for found in (outputs_under(network, inputs, damages), [network.respond(inputs, each) for each in damages]):
            assert (np.abs(found - expected).max(axis=-1) <= tolerance(expected)).all(), group.name

        effects = network.scan(inputs, group, variants, evaluator.scorer)
        answers, before = expected.argmax(axis=-1), clean.argmax(axis=-1)
        # Rounding may decide a sample whose two highest outputs are close.
        ties = sum(np.diff(np.sort(each)[..., -2:])[..., 0] <= tolerance(each) for each in (expected, clean)).sum(
            axis=1
        )
        assert (np.abs(effects.changed.ravel() - (answers != before).sum(axis=1)) <= ties).all(), group.name
        gained = (answers == y).sum(axis=1) - (before == y).sum()
        assert (np.abs(effects.gained.ravel() - gained) <= ties).all(), group.name

    for chain in network.chains(inputs):
        rows, columns, _ = chain
        if rows and columns:
            order = np.roll(np.arange(network.sites[rows[0]].shape[0]), 1)
            values = {name: network.sites[name].values[order] for name in rows}
            for old in (network.sites[name] for name in columns):
                values[old.name] = old.values.reshape(old.shape[0], len(order), -1)[:, order].reshape(old.shape)
            assert (
                np.abs(network.reordered(chain, order).with_values(values).respond(inputs) - clean).max(axis=-1)
                <= tolerance(clean)
            ).all()
