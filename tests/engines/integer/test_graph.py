"""What an integer graph refuses, and how its ends and its sites read."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engines.integer.twin import requantised, twin
from unscathed.engines.integer.graph.activations import Rescale, Thresholds, fixed_point, rescaled
from unscathed.engines.integer.graph.codes import Codes, Weights
from unscathed.engines.integer.graph.ends import GraphInput, GraphOutput
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import Convolution, FullyConnected, Lookup, MaxPool, Sliding, SumPool
from unscathed.engines.integer.graph.moves import Pad, Reshape
from unscathed.engines.integer.network import IntegerNetwork
from unscathed.engines.integer.program.linear_tables import as_linear
from unscathed.faults.damage import Damage, Edit
from unscathed.support.errors import InputError

INT8 = Codes(zero=-5)
IMAGE = GraphInput("x", (4, 4, 2), INT8)
CONVOLUTION = Convolution(
    "a", ("x",), Weights(np.ones((3, 2, 2, 2), int), "OHWI"), np.zeros(3, int), Rescale(0.1), Codes(zero=7)
)


def graph_of(*layers, source=IMAGE):
    return IntegerGraph(source, layers, GraphOutput(layers[-1].name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 2}, "in 2 groups do not fit"),
        ({"bias": np.zeros(2, int)}, "2 biases do not fit"),
        ({"sources": ("b",)}, 'it reads "b"'),
        ({"sources": ("x", "x")}, "cannot take 2 inputs"),
        ({"name": "x"}, "a name of its own"),
        ({"name": "a.bias"}, "a name of its own"),
        ({"output": None}, "go together"),
        ({"sliding": Sliding(dilation=(4, 1))}, "does not fit an input"),
        ({"sliding": Sliding(padding=(2**24,) * 4)}, "past the limit"),
        ({"activation": Rescale([0.1, 0.2])}, "do not fit 3 channels"),
        ({"activation": Rescale(0.1, clamp=(0, 200))}, "the high end of a clamp"),
        ({"activation": Thresholds(np.zeros((3, 7), int))}, "of 256 codes"),
    ],
)
def test_a_malformed_layer_is_named(change, message):
    with pytest.raises(InputError, match=f'layer ".*": .*{message}'):
        graph_of(replace(CONVOLUTION, **change))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Codes(-128, 255), "the highest code"),
        (lambda: Codes(0, 3, 4), "a zero point"),
        (lambda: Weights(np.full((2, 2), 200), "OI"), "must lie from"),
        (lambda: Weights(np.ones((2, 2), int), "OI", zero=[0, 0, 0]), "3 zero points"),
        (lambda: Rescale(np.nan), "multipliers from 0"),
        (lambda: Thresholds(np.array([[2, 1]])), "must ascend"),
        (lambda: Sliding(stride=(0, 1)), "a stride"),
        (lambda: graph_of(Reshape("a", ("x",), (5, 6))), "cannot take the shape"),
        (lambda: graph_of(Pad("a", ("x",), ((2**20, 0), (2**20, 0), (0, 0)), 0)), "past the limit"),
        (lambda: graph_of(Lookup("a", ("x",), np.zeros(255, int), INT8)), "does not fit its input"),
        (lambda: graph_of(MaxPool("a", ("x",), (2, 2), Sliding(padding=(2, 0, 0, 0)))), "wholly in the padding"),
        (lambda: graph_of(SumPool("a", ("x",), (2, 2), Sliding(), {4: np.zeros(9, int)}, INT8)), "no table that fits"),
        (lambda: graph_of(CONVOLUTION, replace(CONVOLUTION, name="b")), 'nothing reads "a"'),
        (lambda: replace(graph_of(CONVOLUTION), ranges={"a": (8, 20)}), "the low end of a range"),
    ],
)
def test_malformed_parts_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("rounding", "codes"),
    [("even", [-5, -3, -7, 127]), ("away", [-4, -2, -8, 127]), ("even-with-zero", [-4, -2, -8, 127])],
)
def test_floats_are_quantised_and_integers_are_codes(rounding, codes):
    source = GraphInput("x", (4,), INT8, (("divide", 0.5),), rounding)
    assert source.encoded([[0.25, 1.25, -1.25, np.inf]]).tolist() == [codes]
    assert source.encoded([[1, 2, -3, 100]]).tolist() == [[1, 2, -3, 100]]
    for rows, message in [
        ([[0, 0, 0, 128]], "whole numbers from"),
        ([[0, 0, 0, np.nan]], "NaN"),
        ([[0.0]], "rows of 4"),
    ]:
        with pytest.raises(InputError, match=message):
            source.encoded(rows)


@pytest.mark.parametrize("rounding", ["twice-away", "twice-up", "once", "float"])
@pytest.mark.parametrize("clamp", [None, (7, 127)])
@pytest.mark.parametrize(
    "multipliers", [2.0 ** -np.arange(2, 34), np.geomspace(1e-11, 0.49, 32), np.geomspace(0.01, 1e8, 32)]
)
def test_rescaling_at_ties_and_past_32_bits(multipliers, clamp, rounding):
    rng = np.random.default_rng(0)
    layer = FullyConnected(
        "a",
        ("x",),
        Weights(np.ones((32, 1), int), "OI"),
        np.zeros(32, int),
        Rescale(multipliers, rounding, clamp),
        Codes(zero=7),
    )
    network, inputs = IntegerNetwork(graph_of(layer, source=GraphInput("x", (1,), INT8))), np.arange(-128, 128)[:, None]
    ties = ((rng.integers(-99, 99, (6, 32)) + 0.5) / multipliers).clip(-(2**31), 2**31 - 1)
    for biases in [*ties, np.full(32, 2**31 - 1), np.full(32, -(2**31))]:
        damage = Damage((Edit("a.bias", np.arange(32), "set", biases),))
        np.testing.assert_array_equal(network.respond(network.prepare(inputs), damage), twin(network, inputs, damage))
    for multiplier in multipliers if rounding != "float" else ():
        sums = rng.integers(-(2**31), 2**31, 99) >> rng.integers(0, 31, 99)
        np.testing.assert_array_equal(
            rescaled(sums, *fixed_point(multiplier), rounding), requantised(sums, multiplier, rounding)
        )


def test_sites_keep_the_layout_of_the_file():
    weights = Weights(np.arange(16).reshape(1, 2, 2, 4), "IHWO", zero=[0, 1, 2, 3])
    network = IntegerNetwork(graph_of(replace(CONVOLUTION, weights=weights, bias=None, groups=2)))
    assert [group.name for group in network.sites] == ["a.weight", "a", "a.accumulator"]
    group = network.sites["a.weight"]
    assert group.flat.tolist() == list(range(16)) and group.ends()[0].tolist() == [0, 1, 2, 3] * 4
    assert Damage((Edit("a.weight", np.array([6]), "remove"),)).values(group).ravel()[6] == 2
    dead = network.respond(network.prepare(np.ones((1, 4, 4, 2), int)), Damage((Edit("a", np.array([5]), "remove"),)))
    assert dead.shape == (1, 3, 3, 4) and np.flatnonzero(dead == 7).tolist() == [5]


def test_an_add_is_recognised_only_where_a_line_gives_every_entry():
    first, second = np.indices((256, 256))
    table = np.rint(0.7312 * (first - 9) + 0.4519 * (second - 140) + 30.2).clip(30, 255).astype(np.uint8)
    a, b, c, d = as_linear(table).tolist()
    np.testing.assert_array_equal(((first * a + second * b + c) >> d).clip(30, 255), table)
    table[100, 150] += 1
    assert as_linear(table) is None and as_linear((first * second // 256).astype(np.uint8)) is None
