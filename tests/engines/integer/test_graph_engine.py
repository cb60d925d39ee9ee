"""Random integer graphs on the kernels and on tensors against their plain twin, and their scans against brute force."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unscathed as us
from tests.engines.integer.graphs import random_graph
from tests.engines.integer.twin import twin, twin_signals
from unscathed.engines.integer.program import runner, scan
from unscathed.engines.integer.tensors import TensorGraph, TensorRunner
from unscathed.engines.single_faults import Scorer, one_by_one
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sites import Sites
from unscathed.formats.model_file import fingerprint
from unscathed.support import threads
from unscathed.support.processor import has_feature

FAULTS = [
    "synapse-dead", "weight-random", "weight-noise", "bit-flip", "bit-stuck-1", "column-dead,tile=4", "neuron-dead",
    "neuron-saturated", "neuron-random", "activation-flip", "accumulator-flip",
]  # fmt: skip
SCANNED = ["synapse-dead", "bit-flip", "neuron-dead", "neuron-saturated", "activation-flip", "accumulator-flip"]


def damages_of(network, rng):
    """Each fault at one site and at many, in all groups and in one; then mixtures, and edits that no fault makes."""
    everything, damages = Sites(network.sites, chosen=True), []
    for fault in map(as_fault, FAULTS):
        if groups := [group.name for group in everything if fault.fits(group)]:
            one = network.sites.select(f"{rng.choice(groups)}$")
            damages += [*fault.draw(everything, 0.05, rng), *fault.draw(one, 0.3, rng)]
            for sites in (everything, one) if fault.picks_sites else ():
                damages += fault.draw_exactly(sites, 1, rng)
    for group in everything:
        if group.kind.is_signal:
            index = rng.choice(group.size, min(3, group.size), replace=False)
            if group.in_flight:
                masks = rng.integers(0, 2**group.storage.bits, len(index))
                damages.append(Damage((Edit(group.name, index, "xor", masks),)))
            if group.kind == "neuron":
                shifted = Edit(group.name, index, "add", rng.integers(-9, 9, len(index)) / 2)
                damages += [Damage((shifted,)), Damage((Edit(group.name, index, "scale", 1.7),))]
    mixtures = [sum(rng.choice(damages, 3), Damage()) for _ in range(8)] if damages else []
    return [Damage(), *damages, *mixtures]


def assert_is_twin(network, inputs, damages, prepared):
    found = np.concatenate([chunk.values for chunk in network.evaluate(prepared, damages)])
    for values, damage in zip(found, damages, strict=True):
        np.testing.assert_array_equal(values, twin(network, inputs, damage), str(damage.edits))
    return found


def check_runs(seed, samples=5, **sizes):
    rng = np.random.default_rng(seed)
    network, inputs = random_graph(rng, samples, **sizes)
    return assert_is_twin(network, inputs, damages_of(network, rng), network.prepare(inputs))


def exact_scorer(clean):
    """Any change in any output shows, in a gain that differs with each."""
    weights = np.random.default_rng(0).integers(1, 2**10, clean[0].size)

    def compare(outputs, rows):
        change = np.rint(8 * (outputs.astype(np.float64) - clean[rows])).reshape(len(outputs), -1)
        return change.any(axis=1), change % 2**20 @ weights

    return Scorer(compare, np.float64, None, clean, clean)


def check_scans(seed, samples=4, **sizes):
    rng = np.random.default_rng(seed)
    network, inputs = random_graph(rng, samples, **sizes)
    prepared, changed = network.prepare(inputs), 0
    scorer = exact_scorer(network.respond(prepared))
    for fault in map(as_fault, SCANNED):
        for group in filter(fault.fits, network.sites):
            index = np.sort(rng.choice(group.size, min(3, group.size), replace=False))
            variants = fault.single(group, index)
            variants = variants if len(variants) <= 8 else variants[3::4]
            found = network.scan(prepared, group, variants, scorer)
            wanted = one_by_one(lambda damages: network.evaluate(prepared, damages), variants, scorer)
            np.testing.assert_array_equal(found, wanted, f"{fault} in {group.name}")
            changed += found.changed.sum()
    return changed


def on_tensors(network, inputs, device):
    prepared = network.prepare(inputs)
    prepared.runner = TensorRunner(TensorGraph(network.graph, network.sites, device), prepared.codes)
    return prepared


@pytest.mark.parametrize("seed", range(24))
def test_every_fault_matches_the_twin(seed):
    check_runs(seed)


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_the_scan_equals_brute_force(seed):
    check_scans(seed)


@pytest.mark.parametrize(
    ("seed", "sizes"), [(1, {"side": 20, "widths": (3, 18)}), (2, {"side": 1, "widths": (70, 96)})]
)
def test_large_images_and_wide_layers_on_two_threads_in_little_memory(monkeypatch, seed, sizes):
    for name, value in {"_WORTH_THREADS": 0, "_PART_BYTES": 2**15, "_KEPT_BYTES": 2**15, "_ENTRIES": 2**9}.items():
        monkeypatch.setattr(runner, name, value)
    monkeypatch.setattr(scan, "_PAIRS", 32)
    with threads.limited(2):
        assert len(np.unique(check_runs(seed, 70 // sizes["side"], **sizes))) > 9
        assert check_scans(seed, 9, **sizes)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("seed", range(10))
def test_tensors_give_the_same_integers(seed, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    network, inputs = random_graph(rng := np.random.default_rng(seed), 5)
    assert_is_twin(network, inputs, damages_of(network, rng)[::3], on_tensors(network, inputs, device))


@pytest.mark.parametrize("seed", range(12))
def test_the_function_that_is_descended_is_the_graph(seed):
    network, inputs = random_graph(rng := np.random.default_rng(seed), 9, widths=(2, 5))
    (damage,) = as_fault("weight-stuck & neuron-dead").draw(Sites(network.sites, chosen=True), 0.1, rng)
    (groups, forward), edits, rows = (
        network.differentiable(network.prepare(inputs)),
        damage.by_group(),
        np.array([7, 2]),
    )
    values = {g.name: torch.tensor(damaged(g, edits.pop(g.name, ()))).float().requires_grad_() for g in groups}
    outputs = forward(rows, values, Damage(tuple(edit for each in edits.values() for edit in each)))
    np.testing.assert_allclose(outputs.detach(), twin(network, inputs, damage)[rows], 1e-6)
    outputs.sum().backward()
    assert all(each.grad.isfinite().all() for each in values.values())


def test_threads_can_share_prepared_inputs():
    network, inputs = random_graph(rng := np.random.default_rng(3), 40)
    prepared, damages = network.prepare(inputs), damages_of(network, rng)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda damage: network.respond(prepared, damage), damages))
    np.testing.assert_array_equal(found, [network.respond(network.prepare(inputs), damage) for damage in damages])


@pytest.mark.parametrize("seed", range(8))
def test_files_and_copies_keep_the_network(seed, tmp_path):
    network, inputs = random_graph(np.random.default_rng(seed), 3)
    model, expected = us.Model(network), network.respond(network.prepare(inputs))
    us.save(model, tmp_path / "net.safetensors")
    for again in (us.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(model))):
        assert (fingerprint(again), again.network.fingerprint()) == (fingerprint(model), network.fingerprint())
        np.testing.assert_array_equal(again.network.respond(again.network.prepare(inputs)), expected)


@pytest.mark.parametrize("seed", range(6))
def test_new_values_equal_the_damage_that_sets_them(seed):
    network, inputs = random_graph(rng := np.random.default_rng(seed), 4)
    (damage,) = as_fault("weight-random").draw(Sites(network.sites, chosen=True), 0.3, rng)
    other = network.with_values({name: damage.values(network.sites[name]) for name in damage.by_group()})
    assert other.fingerprint() != network.fingerprint()
    np.testing.assert_array_equal(other.respond(network.prepare(inputs)), twin(network, inputs, damage))


def test_clipping_holds_each_layer_to_the_codes_seen():
    network, inputs = random_graph(rng := np.random.default_rng(5), 4, side=2, widths=(5,))
    network = replace(network, graph=replace(network.graph, ranges={}))
    clipped, seen = (
        network.clipped([network.prepare(part) for part in np.split(inputs, 2)]),
        twin_signals(network, inputs),
    )
    assert clipped.graph.ranges
    for name, ends in clipped.graph.ranges.items():
        codes = np.append(seen[name], network.sites[name].zero)
        assert ends == (codes.min(), codes.max())
    prepared, (damage,) = clipped.prepare(inputs), as_fault("activation-flip").draw(network.sites, 0.2, rng)
    np.testing.assert_array_equal(clipped.respond(prepared), twin(network, inputs))
    assert not np.array_equal(clipped.respond(prepared, damage), twin(network, inputs, damage))


@pytest.mark.parametrize(("cpu", "features"), [("generic", ""), ("haswell", "+avx2")])
def test_lesser_cpus(cpu, features):
    if features and not has_feature(features[1:]):
        pytest.skip(f"this CPU lacks {features}")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", "tests.engines.integer.test_graph_engine"], env=environment, check=True)


if __name__ == "__main__":
    for each in range(10):
        check_runs(each)
