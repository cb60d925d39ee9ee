from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engines.event.reference import any_network, any_spikes, simulate
from unscathed.data.spike_trains import SpikeTrains
from unscathed.engines.event.network import EventNetwork
from unscathed.engines.event.processor import Processor
from unscathed.faults.base import CATALOGUE, as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.support import threads
from unscathed.support.errors import InputError

seeds = st.integers(0, 2**32 - 1)
# The first and last lanes of both words of a mask, and a second block.
WATCHED = (0, 63, 64, 127, 129)
FAULTS = [name for name, kind in CATALOGUE.items() if kind.is_built_in() and kind.kind != "leak" and not kind.transient]


def assert_like_reference(network, spikes, steps, damage=None, raw=False, watched=WATCHED):
    network = replace(network, steps=steps)
    packed = network.prepare(spikes, raw=raw)
    full = network.run(packed, damage=damage, raster=True, charges=True)
    np.testing.assert_array_equal(network.respond(packed, damage), full.counts)
    np.testing.assert_array_equal(network.run(packed, steps, damage=damage).counts, full.counts)
    for sample in watched:
        counts, raster, charges = simulate(network, spikes[sample], steps, damage, sample, raw)
        np.testing.assert_array_equal(full.raster[sample], raster)
        np.testing.assert_array_equal(full.counts[sample], counts)
        np.testing.assert_allclose(full.charges[sample], charges, atol=1e-9)


@settings(max_examples=200)
@given(seeds)
def test_any_network_follows_the_reference(seed):
    rng = np.random.default_rng(seed)
    network = any_network(rng)
    assert_like_reference(network, any_spikes(rng, network, 130, 12), int(rng.integers(1, 60)))


@given(seeds)
def test_raw_inputs_are_added_unchanged(seed):
    rng = np.random.default_rng(seed)
    network = any_network(rng)
    shape = (130, 10, 2)
    values = rng.integers(0, 5, shape) if network.processor.weights else rng.integers(-16, 40, shape) / 4
    assert_like_reference(network, np.where(rng.random(shape) < 0.5, values, np.nan), 30, raw=True)


@pytest.mark.parametrize("window", ["", ",window=4:13"])
@pytest.mark.parametrize("fault", FAULTS)
def test_every_fault_follows_the_reference(fault, window):
    for seed in range(8):
        rng = np.random.default_rng([seed, *fault.encode()])
        network = any_network(rng, **({"discrete": True} if fault.startswith("bit") else {}))
        sites = network.sites.select("*" if seed % 2 else None)
        (damage,) = as_fault(fault + window).draw(sites, 0.4, rng)
        assert_like_reference(network, any_spikes(rng, network, 130, 15), 30, damage, watched=(1, 70, 129))


@pytest.mark.parametrize("discrete", [True, False])
def test_the_bits_of_a_threshold_are_those_of_the_processor(discrete):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        network = any_network(rng, discrete=discrete)
        sites, top = network.sites.select("*.threshold"), int(network.processor.max_threshold)
        (damage,) = as_fault("bit-flip" if discrete else "bit-stuck-1,bits=52-62").draw(sites, 0.9, rng)
        assert damage.sites == len(network.thresholds) * (top.bit_length() + 1 if discrete else 11)
        assert_like_reference(network, any_spikes(rng, network, 130, 15), 30, damage, watched=(1, 129))


@given(seeds, st.lists(st.sampled_from(FAULTS), min_size=2, max_size=4, unique=True))
def test_faults_combine_and_batches_equal_single_runs(seed, faults):
    rng = np.random.default_rng(seed)
    network = any_network(rng, steps=25, discrete=True)
    spikes = any_spikes(rng, network, 130, 10)
    fault = as_fault([name + (",window=3:9" if rng.random() < 0.2 else "") for name in faults])
    damages = [*fault.draw(network.sites, 0.3, rng, 3), Damage()]
    (batch,) = network.evaluate(network.prepare(spikes), damages)
    for damage, counts in zip(damages, batch.values, strict=True):
        for sample in (0, 129):
            np.testing.assert_array_equal(counts[sample], simulate(network, spikes[sample], 25, damage, sample)[0])


@settings(max_examples=60)
@given(seeds)
def test_edits_of_one_neuron_apply_in_order_from_any_first_sample(seed):
    rng = np.random.default_rng(seed)
    network = any_network(rng)
    edits, size = [], network.sites["output"].size
    for operation in rng.choice(["set", "add", "scale", "random", "drop", "remove"], 4, p=[0.19] * 5 + [0.05]):
        index = np.flatnonzero(rng.random(size) < 0.7)
        operand = rng.choice([0.2, 0.7] if operation == "drop" else [-1, -0.5, 0, 0.4, 0.5, 0.6, 1, 2], len(index))
        edits.append(Edit("output", index, str(operation), operand, key=seed + (operation == "drop")))
    damage = Damage(tuple(edits)).for_batch(int(rng.integers(200)), network.sites)
    assert_like_reference(network, any_spikes(rng, network, 130, 12), 20, damage)


@pytest.mark.parametrize("seed", range(4))
def test_long_runs(seed):
    rng = np.random.default_rng(seed)
    network = any_network(rng, neurons=8, synapses=30, max_delay=300)
    assert_like_reference(network, any_spikes(rng, network, 2, 40), 3000, watched=(1,))


def chain(thresholds, sources, targets, weights, inputs, outputs, **processor):
    ones = np.ones(len(weights))
    leaky = np.zeros(len(thresholds))
    return EventNetwork(thresholds, leaky, sources, targets, weights, ones, inputs, outputs, Processor(**processor))


def test_a_count_can_pass_16_bits():
    network = chain([1], [0], [0], [1], [0], [0])
    assert network.run(np.ones((1, 1, 1)), steps=40_000).counts.tolist() == [[40_000]]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("fan_in", "top"), [(256, 127), (259, 127), (600, 127), (3, 2**14), (3, 2**31 - 1)])
def test_no_sum_overflows(fan_in, top, sign):
    limits = {"min_weight": -top, "max_weight": top, "max_threshold": top, "min_potential": -top}
    every = np.arange(fan_in)
    network = chain([top] * (fan_in + 1), every, [fan_in] * fan_in, [sign * top] * fan_in, every, [fan_in], **limits)
    spikes = np.ones((1, 3, fan_in))
    assert network.run(spikes, steps=5).counts.item() == (3 if sign > 0 else 0)
    assert network.run(spikes, steps=5, charges=True).charges[0, -1] == (0 if sign > 0 else -top)


def test_a_dead_synapse_is_not_a_weight_of_zero():
    network = chain([1, 0], [0], [1], [0], [0], [1])
    (dead,) = as_fault("synapse-dead").draw(network.sites, 1, np.random.default_rng(0))
    counts = [network.run(np.ones((1, 1, 1)), steps=3, damage=damage).counts.item() for damage in (None, dead)]
    assert counts == [1, 0]


@given(seeds)
def test_carried_state_equals_one_long_run(seed):
    rng = np.random.default_rng(seed)
    network = any_network(rng, run_time_inclusive=False)
    spikes, state, rasters = any_spikes(rng, network, 130, 30), True, []
    for start, stop in ((0, 7), (7, 8), (8, 30)):
        run = network.run(spikes[:, start:stop], stop - start, raster=True, charges=True, state=state)
        state = run.state
        rasters.append(run.raster)
    whole = network.run(spikes, 30, raster=True, charges=True)
    np.testing.assert_array_equal(np.concatenate(rasters, axis=1), whole.raster)
    np.testing.assert_array_equal(run.charges, whole.charges)


@pytest.mark.parametrize("seed", range(4))
def test_threads_change_nothing(seed):
    rng = np.random.default_rng(seed)
    network = any_network(rng, neurons=60, synapses=600)
    spikes, counts = any_spikes(rng, network, 700, 20), []
    for count in (1, 3):
        with threads.limited(count):
            counts += [network.run(spikes, 500).counts, network.run(spikes, 500, charges=True).counts]
    assert all(np.array_equal(counts[0], other) for other in counts)


def test_every_form_of_input_gives_the_same_counts():
    rng = np.random.default_rng(1)
    network = chain([1, 1, 200 - 73], [0, 1], [2, 2], [70, 90], [0, 1], [2])
    trains = SpikeTrains(rng.integers(0, 6, (200, 2)).astype(np.uint8), 3)
    expected = network.run(trains, 20).counts
    assert expected.any()
    for dtype in (np.bool_, np.uint8, np.int64, np.float16, np.float32, np.float64):
        for order in "CF":
            np.testing.assert_array_equal(network.run(np.array(trains, dtype, order=order), 20).counts, expected)


@pytest.mark.parametrize(
    ("spikes", "steps", "message"),
    [
        (np.ones((2, 3)), 5, "shape"),
        (np.ones((2, 3, 2)), 5, "shape"),
        (np.full((2, 3, 1), 2.0), 5, "0..1"),
        (np.full((2, 3, 1), -0.5), 5, "0..1"),
        (np.full((2, 3, 1), np.nan), 5, "0..1"),
        (np.ones((2, 3, 1)), -1, "steps"),
        (np.ones((2, 3, 1)), 2.5, "steps"),
    ],
)
def test_bad_runs_are_refused(spikes, steps, message):
    with pytest.raises(InputError, match=message):
        chain([1], [0], [0], [1], [0], [0]).run(spikes, steps)


def test_inputs_and_state_of_another_network_are_refused():
    small, large = chain([1], [0], [0], [1], [0], [0]), chain([1, 1], [0], [1], [1], [0], [1], max_weight=7)
    spikes = np.ones((1, 2, 1))
    with pytest.raises(InputError, match="prepared for another"):
        large.run(small.prepare(spikes), 5)
    with pytest.raises(InputError, match="state comes from another"):
        large.run(spikes, 5, state=small.run(spikes, 5, state=True).state)
