import numpy as np
import pytest
import torch

import unscathed as us
from unscathed.data.spike_trains import SpikeTrains
from unscathed.engines.layered.slayer.kernels import convolve, delay
from unscathed.engines.layered.slayer.network import SlayerNetwork, SpikeResponse
from unscathed.faults.base import as_fault, fitting
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import damaged
from unscathed.faults.signals import damage_outputs

STEPS = 30


def alpha(peak, tau, cut):
    samples = [peak * t / tau * np.exp(1 - t / tau) for t in range(STEPS)]
    end = next((t for t in range(STEPS) if t > tau and abs(samples[t]) < cut), STEPS)
    return np.array(samples[:end] + [0.0] * (STEPS - end))


def plain_run(network, spikes, damage):
    """Each layer's spikes, by adding up every spike's kernel one step at a time."""
    neuron, sites, edits, samples = network.neuron, network.sites, damage.by_group(), np.arange(len(spikes))
    response = alpha(1, neuron.tau_response, neuron.response_cut)
    refractory = alpha(-neuron.refractory * neuron.threshold, neuron.tau_refractory, neuron.refractory_cut)

    def at(name, step):
        holding = [edit for edit in edits.get(name, ()) if edit.holds_at(step)]
        return damaged(sites[name], holding).reshape(sites[name].shape)

    def sent(name, fired):
        each = (
            damage_outputs(torch.tensor(fired[:, t]), sites[name], edits.get(name, ()), samples, t)
            for t in range(STEPS)
        )
        return np.stack(list(each), axis=1)

    spikes, layers = sent("input", spikes), {}
    for name in network.layers:
        potential = np.zeros((len(spikes), STEPS, sites[name].size))
        fired = np.zeros_like(potential)
        for step in range(STEPS):
            weights = at(f"{name}.weight", step)
            for source, late in enumerate(at(f"{name}.delay", step)):
                arrival = min(STEPS, step + late)
                kernel = np.outer(response[: STEPS - arrival], weights[:, source])
                potential[:, arrival:] += spikes[:, step, source, None, None] * kernel
            fired[:, step] = potential[:, step] >= at(f"{name}.threshold", step)
            potential[:, step:] += fired[:, step, None] * refractory[: STEPS - step, None]
        spikes = layers[name] = sent(name, fired)
    return layers


def example(cut=0.0):
    rng = np.random.default_rng(0)
    weights = (rng.normal(2, 6, (6, 4)), rng.normal(2, 5, (3, 6)))
    neuron = SpikeResponse(tau_response=3, response_cut=cut, refractory_cut=10 * cut)
    network = SlayerNetwork(weights, (rng.integers(0, 4, 4), rng.integers(0, 4, 6)), neuron, STEPS)
    return network, (rng.random((9, STEPS, 4)) < 0.25).astype(float)


@pytest.mark.parametrize("cut", [0.0, 0.3])
def test_spikes_are_those_of_the_plain_sum_of_kernels(cut):
    network, spikes = example(cut)
    expected = plain_run(network, spikes, Damage())
    assert all(0.05 < each.mean() < 0.6 for each in expected.values())
    np.testing.assert_equal(network.run(spikes), expected)


FAULTS = [name for name in fitting(example()[0].sites) if not name.startswith("bit-")]


@pytest.mark.parametrize("window", ["", ",window=5:12"])
@pytest.mark.parametrize("fault", [*FAULTS, "bit-flip,bits=18-23+31", "spike-drop & delay-shift & synapse-dead"])
def test_stacked_damages_match_the_plain_run(fault, window):
    network, spikes = example()
    drawn = as_fault(fault + window).draw(network.sites.select("*"), 0.3, np.random.default_rng(1), 2)
    damages = [Damage(), *drawn]
    (found,) = network.evaluate(network.prepare(spikes), damages)
    expected = [plain_run(network, spikes, damage)["fc2"].sum(axis=1) for damage in damages]
    np.testing.assert_equal(found.values, expected)
    assert (found.values[1:] != found.values[0]).any()
    assert found.altered[0] == 0 and found.altered[1:].all()


def test_trains_and_blocks_of_rows_change_nothing(monkeypatch):
    network, _ = example()
    trains = SpikeTrains(np.random.default_rng(0).integers(0, 8, (200, 4)).astype(np.uint8), 3)
    (damage,) = as_fault("spike-drop & neuron-random").draw(network.sites, 0.3, np.random.default_rng(0))
    whole = network.respond(network.prepare(np.asarray(trains)), damage)
    monkeypatch.setattr("unscathed.engines.layered.slayer.network._SIGNAL", 1)
    np.testing.assert_equal(network.respond(network.prepare(trains), damage), whole)


def test_a_later_batch_loses_the_spikes_of_its_own_samples():
    network, spikes = example()
    (damage,) = as_fault("spike-drop & neuron-random").draw(network.sites, 0.3, np.random.default_rng(0))
    later = network.respond(network.prepare(spikes[4:]), damage.for_batch(4, network.sites))
    np.testing.assert_equal(later, network.respond(network.prepare(spikes), damage)[4:])


@pytest.mark.parametrize(
    ("operation", "operand", "level"), [("scale", 1.0, None), ("add", 0.0, None), ("scale", 0.2, 0), ("add", 1.0, 1)]
)
def test_a_scaled_or_shifted_spike_is_still_a_spike_or_none(operation, operand, level):
    network, spikes = example()
    expected = network.run(spikes)["fc1"]
    if level is not None:
        expected[:, 5:12, :2] = level
    damage = Damage((Edit("fc1", np.arange(2), operation, operand, (5, 12)),))
    np.testing.assert_equal(network.run(spikes, damage=damage)["fc1"], expected)


def test_a_chain_can_be_reordered():
    network, spikes = example()
    ((rows, columns, _),), order = network.chains(), np.array([3, 0, 5, 1, 4, 2])
    moved = {name: network.sites[name].values[order] for name in rows}
    moved |= {name: network.sites[name].values[:, order] for name in columns}
    np.testing.assert_equal(network.with_values(moved).run(spikes)["fc2"], network.run(spikes)["fc2"])


def test_delays_truncate_and_take_the_stated_gradients():
    rng = np.random.default_rng(0)
    signal = torch.tensor(rng.random((1, 2, 8, 3)), dtype=torch.float32, requires_grad=True)
    delays, gradient = torch.tensor([[2.9, 0.4]], requires_grad=True), torch.rand(1, 2, 8, 3)
    late = delay(signal, delays)
    late.backward(gradient)
    assert torch.equal(late[0, 0, 2:], signal[0, 0, :-2]) and torch.equal(late[0, 1], signal[0, 1])
    assert torch.equal(signal.grad[0, 0, :-2], gradient[0, 0, 2:]) and not signal.grad[0, 0, -2:].any()
    change = np.diff(late.detach().numpy(), axis=2, prepend=0)
    np.testing.assert_allclose(delays.grad, -(gradient.numpy() * change).sum(axis=(2, 3)), atol=1e-5)


@pytest.fixture
def reference(outside_data):
    def read(name):
        return np.loadtxt(outside_data / "slayer" / f"{name}.txt", ndmin=2)

    def spikes(name, neurons):
        times, ids = read(name).T
        raster = np.zeros((1, 501, neurons), np.float32)
        raster[0, np.rint(times / 0.1).astype(int), ids.astype(int) - 1] = 1
        return raster[:, :500]

    def network(stage):
        neuron = SpikeResponse(10, 1, 1, 2, step=0.1, response_cut=0.01, refractory_cut=1e-4, tau_rho=0.1)
        return SlayerNetwork((read(f"w1{stage}"), read(f"w2{stage}")), (np.zeros(250), np.zeros(25)), neuron, 500)

    return read, spikes, network


def test_the_original_programs_spikes(reference):
    _, spikes, network = reference
    assert [kernel.length for kernel in network("learned").neuron.kernels(500)] == [77, 160]
    hidden = network("learned").run(spikes("spikeIn", 250))["fc1"]
    assert hidden.sum() == 289
    np.testing.assert_equal(hidden, spikes("spikeHid", 25))


def test_the_original_programs_gradients(reference):
    read, spikes, make = reference
    network, rows = make("Initial"), np.zeros((1, 1), int)
    values = {g.name: torch.tensor(g.values[None], dtype=torch.float32, requires_grad=True) for g in network.sites}
    signal = network.prepare(spikes("spikeIn", 250)).signal(rows)
    output = network.propagate(signal, rows, [{}], lambda group, edits: values[group.name])[-1]
    error = convolve(output - torch.tensor(spikes("spikeOut", 1))[None], network.neuron.kernels(500)[0])
    (0.5 * error.square().sum() * 0.1).backward()
    for layer in (1, 2):
        expected = read(f"gradW{layer}Initial")
        found = values[f"fc{layer}.weight"].grad[0].numpy()
        assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def test_a_flipped_exponent_leaves_counts():
    network, spikes = example()
    damage = Damage((Edit("fc1.weight", np.arange(24), "xor", np.uint64(1 << 30)),))
    assert np.isfinite(network.respond(network.prepare(spikes), damage)).all()


@pytest.mark.parametrize(
    ("weights", "delays", "message"),
    [
        ((np.ones((2, 3)), np.ones((2, 3))), (np.zeros(3),) * 2, "do not follow"),
        ((np.full((2, 3), np.nan),), (np.zeros(3),), "finite"),
        ((np.ones((2, 3)),), (np.full(3, -1),), "whole delay"),
        ((np.ones((2, 3)),), (np.zeros(2),), "whole delay"),
    ],
)
def test_malformed_networks_are_refused(weights, delays, message):
    with pytest.raises(us.InputError, match=message):
        SlayerNetwork(weights, delays)
