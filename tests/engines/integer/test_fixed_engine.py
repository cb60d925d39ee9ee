"""The fixed engine against a plain int64 reference, and its scan against brute force."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engines.integer.twin import twin
from tests.scorers import class_scorer
from unscathed.engines.integer import engine
from unscathed.engines.integer.network import FixedNetwork
from unscathed.engines.integer.sparse import scan
from unscathed.engines.single_faults import one_by_one
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sampling import as_indices
from unscathed.faults.signals import forced_outputs
from unscathed.formats.model_file import read_model, save
from unscathed.models.model import Model
from unscathed.support import threads
from unscathed.support.errors import InputError
from unscathed.training.fixed_point.quantising import sigmoid_thresholds

FAULTS = [
    "synapse-dead", "weight-random", "weight-stuck", "weight-noise", "bit-flip", "bit-stuck-0", "bit-stuck-1",
    "row-dead,tile=4", "column-dead,tile=4", "neuron-dead", "neuron-saturated", "neuron-random",
    "neuron-random,per=trial", "bit-flip & synapse-dead & neuron-random & neuron-dead",
]  # fmt: skip
SCANNED = ["synapse-dead", "weight-random", "weight-stuck", "bit-flip", "bit-stuck-1"]
SCANNED += ["neuron-dead", "neuron-saturated", "neuron-random"]


def random_network(rng, widths, weight_levels=3, bits=3, encoding="twos-complement"):
    """Thresholds span the accumulators, so that neurons take many levels."""
    high, top = weight_levels // 2, 2**bits - 1
    weights, biases, tables = [], [], []
    for depth in range(len(widths) - 1):
        reach = int(high * (top if depth else 127) * widths[depth] ** 0.5 / 2) + 1
        weights.append(rng.integers(-high, high + 1, (widths[depth + 1], widths[depth])))
        centre = weights[-1].sum(axis=1) * top // 2 if depth else 0
        biases.append(rng.integers(-1, 2, widths[depth + 1]) - centre)
        tables.append(np.sort(rng.integers(-reach, reach + 1, top)))
    return FixedNetwork(weights, biases, tables[:-1], [1.0] * len(weights), 1.0, weight_levels, 32, encoding)


def reference(network, inputs, damage):
    edits, signals = damage.by_group(), inputs.astype(np.int64)
    for number in range(1, len(network.weights) + 1):
        weights, bias = (
            damaged(network.sites[name], edits.get(name, [])).reshape(network.sites[name].shape).astype(np.int64)
            for name in (f"fc{number}.weight", f"fc{number}.bias")
        )
        signals = signals @ weights.T + bias
        if number < len(network.weights):
            signals = (signals[:, :, None] >= network.thresholds[number - 1]).sum(axis=2)
        for edit in edits.get(f"fc{number}", []):
            at, hidden = as_indices(edit.index), number < len(network.weights)
            if edit.operation in ("add", "scale"):
                new = signals[:, at] + edit.operand if edit.operation == "add" else signals[:, at] * edit.operand
                signals[:, at] = np.rint(new.clip(0, network.top) if hidden else new)
            else:
                signals[:, at] = np.rint(forced_outputs(edit, network.sites[edit.group], np.arange(len(inputs))))
    return signals


def scorer_of(network, prepared, rng, owner=None):
    owner = np.arange(network.output_width) if owner is None else owner
    clean = owner[network.respond(prepared).argmax(axis=-1)]
    truth = np.where(rng.random(len(clean)) < 0.5, clean, rng.choice(owner, len(clean)))
    return class_scorer(lambda outputs: owner[outputs.argmax(axis=-1)], clean, truth, owner)


seeds = st.integers(0, 2**32)
weight_levels = st.sampled_from([3, 7, 15, 255])
signal_bits = st.sampled_from([1, 2, 3, 8])
encodings = st.sampled_from(["twos-complement", "sign-magnitude"])


@given(seeds, st.lists(st.integers(1, 20), min_size=3, max_size=5), weight_levels, signal_bits, encodings)
def test_every_fault_matches_the_reference(seed, widths, count, bits, encoding):
    rng = np.random.default_rng(seed)
    network = random_network(rng, widths, count, bits, encoding)
    inputs = rng.integers(-128, 128, (9, widths[0]))
    sites = network.sites.select(["*", "*.bias"])
    damages = [Damage(), *(as_fault(f).draw(sites, rate, rng)[0] for f in FAULTS for rate in (0.03, 0.4))]
    (found,) = network.evaluate(network.prepare(inputs), damages)
    for values, damage in zip(found.values, damages, strict=True):
        np.testing.assert_array_equal(values, reference(network, inputs, damage))


@pytest.mark.parametrize(("count", "bits"), [(3, 3), (15, 8), (127, 1), (255, 8)])
def test_large_layers_are_exact(count, bits):
    rng = np.random.default_rng(0)
    network = random_network(rng, [131, 70, 33, 5], count, bits)
    inputs = rng.integers(-128, 128, (1100, 131))
    prepared = network.prepare(inputs)
    for fault, only in [
        ("bit-flip", None),
        ("neuron-random", "fc2"),
        ("bit-flip", "fc3"),
        ("synapse-dead", "fc2"),
    ]:
        (damage,) = as_fault(fault).draw(network.sites.select(only), 0.2, rng)
        np.testing.assert_array_equal(network.respond(prepared, damage), reference(network, inputs, damage))


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_tables_round_the_sigmoid(bits):
    sums, top = np.arange(-900, 900), 2**bits - 1
    levels = np.searchsorted(sigmoid_thresholds(bits, 0.0123), sums, side="right")
    np.testing.assert_array_equal(levels, np.floor(top / (1 + np.exp(-0.0123 * sums)) + 0.5))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("count", "bits"), [(3, 3), (255, 8)])
def test_cuda_gives_the_same_integers(count, bits):
    rng = np.random.default_rng(0)
    network, inputs = random_network(rng, [1100, 70, 33, 5], count, bits), rng.integers(-128, 128, (50, 1100))
    on_gpu = network.prepare(inputs, device="cuda")
    for fault in FAULTS:
        (damage,) = as_fault(fault).draw(network.sites, 0.1, rng)
        np.testing.assert_array_equal(network.respond(on_gpu, damage), reference(network, inputs, damage))


def test_altered_counts_changed_codes():
    network = random_network(np.random.default_rng(0), [8, 8, 3])
    (damage,) = as_fault("synapse-dead").draw(network.sites, 1, np.random.default_rng(0))
    (found,) = network.evaluate(network.prepare(np.ones((2, 8))), [damage, damage])
    assert found.altered.tolist() == [sum(map(np.count_nonzero, network.weights))] * 2


def test_inputs_prepared_by_another_network_carry_nothing_over():
    rng = np.random.default_rng(0)
    first, second = random_network(rng, [8, 8, 3]), random_network(rng, [8, 8, 3])
    prepared = first.prepare(inputs := rng.integers(-128, 128, (20, 8)))
    first.respond(prepared)
    np.testing.assert_array_equal(second.respond(prepared), reference(second, inputs, Damage()))


def assert_scan_is_brute_force(network, prepared, scorer, group, variants):
    found = network.scan(prepared, group, variants, scorer)
    wanted = one_by_one(lambda damages: network.evaluate(prepared, damages), variants, scorer)
    np.testing.assert_array_equal(found, wanted)
    return found


@settings(max_examples=12)
@given(
    seeds,
    st.lists(st.integers(1, 5), min_size=3, max_size=5),
    st.sampled_from([3, 7]),
    signal_bits,
    encodings,
)
def test_the_scan_equals_brute_force(seed, widths, count, bits, encoding):
    rng = np.random.default_rng(seed)
    network = random_network(rng, widths, count, bits, encoding)
    prepared = network.prepare(rng.integers(-128, 128, (30, widths[0])))
    scorer = scorer_of(network, prepared, rng, rng.integers(0, 3, widths[-1]) if seed % 2 else None)
    for fault in map(as_fault, SCANNED):
        for group in filter(fault.fits, network.sites):
            if (fault.name, group.role) not in [("weight-random", "bias"), ("neuron-random", "output")]:
                variants = fault.single(group, np.arange(group.size))[::-1][:9]
                assert_scan_is_brute_force(network, prepared, scorer, group, variants)


@pytest.mark.parametrize(("count", "bits", "samples"), [(3, 3, 1030), (15, 8, 40)])
def test_the_scan_of_wide_layers_on_two_threads(monkeypatch, count, bits, samples):
    monkeypatch.setattr(scan, "_KEPT_BYTES", 2**20)
    rng = np.random.default_rng(1)
    network = random_network(rng, [40, 70, 130, 40, 6], count, bits)
    prepared = network.prepare(rng.integers(-128, 128, (samples, 40)))
    scorer = scorer_of(network, prepared, rng)
    for group in network.sites.synapses():
        # One stretch of a row, which takes the path that tries every level, and scattered sites.
        index = np.union1d(np.arange(20), rng.choice(group.size, 15))
        with threads.limited(2):
            found = assert_scan_is_brute_force(
                network, prepared, scorer, group, as_fault("bit-flip").single(group, index)
            )
        assert found.changed.any()


@pytest.mark.parametrize("bits", [3, 8])
@pytest.mark.parametrize("name", ["fc1", "fc3"])
@pytest.mark.parametrize(("operation", "operand"), [("scale", 1.0), ("scale", -0.3), ("scale", 2.6), ("add", 500.0)])
def test_neurons_can_be_scaled_and_shifted_in_runs_and_in_scans(operation, operand, name, bits):
    rng = np.random.default_rng(0)
    network, inputs = random_network(rng, [8, 6, 6, 3], 7, bits), rng.integers(-128, 128, (60, 8))
    prepared, edit = network.prepare(inputs), Edit(name, np.arange(3), operation, operand)
    damage = Damage((edit,))
    np.testing.assert_array_equal(network.respond(prepared, damage), reference(network, inputs, damage))
    assert_scan_is_brute_force(network, prepared, scorer_of(network, prepared, rng), network.sites[name], [edit])


def test_a_later_batch_meets_the_random_levels_of_its_own_samples():
    rng = np.random.default_rng(0)
    network, inputs = random_network(rng, [8, 6, 3]), rng.integers(-128, 128, (40, 8))
    (damage,) = as_fault("neuron-random").draw(network.sites, 0.5, rng)
    later = network.respond(network.prepare(inputs[25:]), damage.for_batch(25, network.sites))
    np.testing.assert_array_equal(later, reference(network, inputs, damage)[25:])


def test_a_decoder_without_owners_takes_the_plain_path():
    rng = np.random.default_rng(0)
    network = random_network(rng, [4, 4, 3])
    prepared = network.prepare(rng.integers(-128, 128, (30, 4)))
    lowest = network.respond(prepared).argmin(axis=-1)
    scorer, group = class_scorer(lambda outputs: outputs.argmin(axis=-1), lowest, lowest, None), network.sites["fc1"]
    found = assert_scan_is_brute_force(network, prepared, scorer, group, [Edit("fc1", np.arange(4), "remove")])
    assert found.changed.any()


def test_the_tables_are_part_of_the_fingerprint():
    network = random_network(np.random.default_rng(0), [6, 5, 3])
    shifted = replace(network, thresholds=(network.thresholds[0] + 1,))
    assert replace(network).fingerprint() == network.fingerprint() != shifted.fingerprint()


def test_the_fingerprint_is_that_of_stored_results():
    assert random_network(np.random.default_rng(0), [6, 5, 3]).fingerprint() == "4ad45aa03c7bec9d"


@pytest.mark.parametrize("name", ["activation-flip", "accumulator-flip"])
def test_flips_in_flight_match_the_twin_and_scan_exactly(name):
    rng, fault = np.random.default_rng(0), as_fault(name)
    network, inputs = random_network(rng, [9, 70, 20, 4]), rng.integers(-128, 128, (150, 9))
    prepared = network.prepare(inputs)
    for damage in [*fault.draw_exactly(network.sites, 1, rng, 4), *fault.draw(network.sites, 0.05, rng)]:
        np.testing.assert_array_equal(network.respond(prepared, damage), twin(network, inputs, damage))
    scorer = scorer_of(network, prepared, rng)
    for group in fault.groups(network.sites):
        assert assert_scan_is_brute_force(
            network, prepared, scorer, group, fault.single(group, np.arange(4))
        ).changed.any()


def test_a_large_network_goes_to_blas_without_avx2(monkeypatch):
    monkeypatch.setattr(engine, "has_feature", lambda name: False)
    rng = np.random.default_rng(0)
    network, inputs = random_network(rng, [1100, 500, 5], 255, 8), rng.integers(-128, 128, (9, 1100))
    (damage,) = as_fault("bit-flip & neuron-dead").draw(network.sites.select(["*", "*.bias"]), 0.1, rng)
    prepared = network.prepare(inputs)
    np.testing.assert_array_equal(network.respond(prepared, damage), reference(network, inputs, damage))
    assert "kernels" not in vars(prepared)


def test_the_model_file_keeps_the_network(tmp_path):
    rng = np.random.default_rng(0)
    network, inputs = random_network(rng, [6, 5, 3], 7, 2, "sign-magnitude"), rng.integers(-128, 128, (9, 6))
    save(Model(network), tmp_path / "net.safetensors")
    again = read_model(tmp_path / "net.safetensors").network
    assert again.settings == network.settings
    np.testing.assert_array_equal(again.respond(again.prepare(inputs)), reference(network, inputs, Damage()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"levels": 4}, "must be odd"),
        ({"weights": (np.full((5, 6), 2), np.ones((3, 5), int))}, "must lie from -1 to 1"),
        ({"weights": (np.ones((5, 6)), np.ones((3, 5), int))}, "array of integers"),
        ({"weights": (np.ones((5, 6), int), np.ones((3, 4), int))}, "fc2 do not fit"),
        ({"thresholds": (np.array([1, 2]),)}, "ascending thresholds"),
        ({"thresholds": (np.array([3, 2, 1]),)}, "ascending thresholds"),
        ({"steps": (1.0,)}, "at least two layers"),
        ({"steps": (1.0, float("nan"))}, "a step must be"),
    ],
)
def test_malformed_networks_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        replace(random_network(np.random.default_rng(0), [6, 5, 3]), **change)


@pytest.mark.parametrize("inputs", [np.zeros((2, 5)), np.full((2, 6), 0.5), np.full((2, 6), 128)])
def test_unfit_inputs_are_refused(inputs):
    with pytest.raises(InputError, match="network takes"):
        random_network(np.random.default_rng(0), [6, 5, 3]).prepare(inputs)
