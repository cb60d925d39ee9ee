"""Zero points, axes, narrow floats, and selecting groups."""

import numpy as np
import pytest
import torch

import unscathed as us
from unscathed.faults.base import as_fault
from unscathed.faults.editing import damaged_at
from unscathed.faults.sites import Axes, Sites
from unscathed.faults.storage import FLOAT8, Float, Integer
from unscathed.hardware.redundancy import TripleRedundancy

CODES = us.Group("w", "synapse", np.array([[10, 20, 30], [40, 50, 60]], np.uint8), zero=np.array([[20], [100]]))


def values(group, operation, index, operand=0.0):
    return us.Damage((us.Edit(group.name, np.array(index), operation, operand),)).values(group).ravel().tolist()


@pytest.mark.parametrize("index", [[0, 4], [True, False, False, False, True, False]])
def test_removing_and_scaling_go_by_the_zero_point(index):
    assert values(CODES, "remove", index) == [20, 20, 30, 40, 100, 60]
    assert values(CODES, "scale", index, -0.5) == [25, 20, 30, 40, 125, 60]
    assert damaged_at(CODES, us.Edit("w", np.array([2, 3]), "remove")).tolist() == [20, 100]


def test_noise_is_measured_from_the_zero_point():
    (damage,) = as_fault("weight-noise").draw(Sites([CODES]), 0.5, np.random.default_rng(0))
    assert damage.edits[0].operand == 30


def test_a_dead_binary_weight_lies_between_its_codes():
    group = us.Group("w", "synapse", np.array([0, 1], np.float32), Integer(0, 1), zero=0.5)
    assert values(group, "remove", [0, 1]) == [0.5, 0.5]
    with pytest.raises(us.InputError, match="zero point"):
        us.Group("w", "synapse", np.array([0, 1], np.uint8), zero=0.5)


def test_two_dead_copies_of_three_give_the_zero_point():
    hardware, sites = TripleRedundancy({"w": np.array([1, 5])}), Sites([CODES])
    damage = us.Damage((us.Edit("w", np.array([5]), "remove"), us.Edit("w#2", np.array([0, 1]), "remove")))
    assert hardware.reduce(damage, sites).values(CODES).ravel().tolist() == [10, 20, 30, 40, 50, 100]


def test_neurons_go_by_the_zero_point():
    group = us.Group("n", "neuron", np.array([5, 5]), Integer(-8, 7), zero=-2, lowest=-2)

    def outputs(operation, operand=0.0):
        return us.Damage((us.Edit("n", np.array([0]), operation, operand),)).outputs(group, np.full((400, 2), 4))

    assert outputs("remove")[0].tolist() == [-2, 4] and outputs("scale", 0.5)[0].tolist() == [1, 4]
    assert set(outputs("random")[:, 0]) == set(range(-2, 6))


@pytest.mark.parametrize(
    ("layer", "axes"),
    [
        (torch.nn.Conv1d(4, 6, 1, bias=False), Axes()),
        (torch.nn.Conv1d(4, 6, 1, groups=2, bias=False), Axes(0, 2, 0)),
        (torch.nn.Conv1d(4, 8, 1, groups=4, bias=False), Axes(0, 4, 0)),
        (torch.nn.ConvTranspose1d(4, 6, 1, bias=False), Axes(1)),
        (torch.nn.ConvTranspose1d(4, 6, 1, groups=2, bias=False), Axes(1, 2, 0)),
    ],
)
def test_the_ends_of_a_synapse_are_the_channels_that_it_joins(layer, axes):
    numbers = torch.arange(1.0, layer.weight.numel() + 1).view_as(layer.weight)
    joined = torch.func.functional_call(layer, {"weight": numbers}, torch.eye(4)[..., None])[..., 0].numpy()
    targets, sources = us.Group("w", "synapse", numbers.numpy(), axes=axes).ends()
    np.testing.assert_array_equal(joined[sources, targets], numbers.ravel())
    np.testing.assert_array_equal(axes.by_target(numbers.numpy()), [row[row > 0] for row in joined.T])


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_is_that_of_torch(name):
    storage, words, kind = Float(name), np.arange(256, dtype=np.uint8), getattr(torch, name)
    real = torch.from_numpy(words).view(kind).float().numpy()
    np.testing.assert_array_equal(storage.decode(words.astype(np.uint64)), real)
    group = us.Group("w", "synapse", real[np.isfinite(real)], storage)
    np.testing.assert_array_equal(storage.encode(group.values), words[np.isfinite(real)])
    scaled = torch.from_numpy(group.values * 1.3).clamp(*group.span).to(kind).float().tolist()
    assert values(group, "scale", np.arange(group.size), 1.3) == scaled


def test_a_layer_selects_all_under_it_but_biases_and_thresholds():
    def group(name, kind="synapse", role="hidden"):
        return us.Group(name, kind, np.ones(2, np.float32), role=role)

    names = ["layer1.0.conv.weight", "layer10.weight"]
    others = [group("layer1.0.conv.bias", role="bias"), group("layer1.0.lif.threshold", "threshold")]
    sites = Sites([*map(group, names), *others, group("layer1", "neuron"), group("layer1.0.lif", "neuron")])

    def hit(fault, only):
        return [each.name for each in as_fault(fault).groups(sites.select(only))]

    assert hit("bit-flip", None) == names and hit("bit-flip", "layer1") == names[:1]
    assert hit("bit-flip", "*.threshold") == hit("bit-flip", "layer1.0.lif") == ["layer1.0.lif.threshold"]
    assert hit("bit-flip", "layer1.*") == [names[0], *(each.name for each in others)]
    assert hit("neuron-dead", "layer1") == ["layer1", "layer1.0.lif"] and hit("neuron-dead", "layer1$") == ["layer1"]
