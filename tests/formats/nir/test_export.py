import json
from contextlib import suppress
from dataclasses import replace

import h5py
import nir
import norse.torch as norse
import numpy as np
import pytest
import sinabs
import torch
from snntorch.import_nir import import_from_nir
from spikingjelly.activation_based import nir_exchange

import unscathed as us
from tests.formats.nir.exported import CASES, export
from unscathed.cli import main
from unscathed.engines.event.network import EventNetwork
from unscathed.engines.event.processor import Processor
from unscathed.engines.torch.dense import DenseNetwork
from unscathed.formats.nir.importers import KINDS_READ, NORSE, SINABS, SNNTORCH, SPIKINGJELLY


@pytest.mark.parametrize(
    "trainer",
    [
        us.Whetstone(warm_up=1, random_state=0),
        us.Compact(synapses=20, random_state=0),
        us.FixedPoint(width=16, signal_bits=1, epochs=3, random_state=0),
    ],
    ids=lambda trainer: trainer.method,
)
def test_exported_models_give_the_same_outputs(trainer, tmp_path):
    data = us.load_data("iris")
    model = trainer.fit(data.X, np.array(["a", "b", "c"])[data.y]).model_
    us.export(model, tmp_path / "model.nir", to="nir")
    nir.read(tmp_path / "model.nir", type_check=True)
    again = us.load(tmp_path / "model.nir")
    np.testing.assert_equal(*(each.network.respond(each.prepare(data.X)) for each in (model, again)))
    np.testing.assert_equal(again.predict(data.X), model.predict(data.X))


def test_an_exported_step_fires_at_exactly_one_half(tmp_path):
    network = DenseNetwork((np.eye(2),), (np.zeros(2),), "step", binary_output=True)
    us.export(us.Model(network), tmp_path / "step.nir", to="nir")
    x = np.array([[0.5, np.nextafter(np.float32(0.5), np.float32(0))]], np.float32)
    assert us.load(tmp_path / "step.nir").network.run(x).outputs.tolist() == [[1, 0]]


def event_network(seed, **processor):
    rng = np.random.default_rng(seed)
    sources, targets = np.divmod(rng.choice(100, 18, replace=False), 10)
    return EventNetwork(
        rng.integers(1, 60, 10),
        rng.random(10) < 0.3,
        sources,
        targets,
        rng.integers(-30, 60, 18),
        rng.integers(1, 6, 18),
        np.arange(3),
        np.array([9, 2, 5, 7]),
        Processor(**{"min_potential": -10_000, "leak_mode": "configurable", **processor}),
        steps=40,
    )


@pytest.mark.parametrize("seed", range(12))
def test_recurrent_event_networks_export_exactly(seed, tmp_path):
    network = event_network(seed, threshold_inclusive=seed % 2 == 0, run_time_inclusive=seed % 3 == 0)
    us.export(us.Model(network), tmp_path / "events.nir", to="nir")
    nir.read(tmp_path / "events.nir", type_check=True)
    spikes = 1.0 * (np.random.default_rng(seed).random((6, 30, 3)) < 0.4)
    np.testing.assert_equal(us.load(tmp_path / "events.nir").network.run(spikes).outputs, network.run(spikes).counts)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: event_network(0, min_potential=-127), "floor"),
        (lambda: event_network(0, fire_like_ravens=True), "fire_like_ravens"),
        (lambda: replace(event_network(0), thresholds=np.zeros(10)), "threshold of 0"),
        (lambda: DenseNetwork((np.eye(2),) * 2, (np.zeros(2),) * 2), "sigmoid"),
        (lambda: us.Slayer(updates=1).fit(np.eye(2), [0, 1]).model_.network, "refractory"),
        (lambda: us.from_torch(torch.nn.Linear(2, 2)).network, "exporter"),
    ],
)
def test_what_does_not_fit_is_refused(make, reason, tmp_path):
    with pytest.raises(us.InputError, match=reason):
        us.export(us.Model(make()), tmp_path / "model.nir", to="nir")
    assert not list(tmp_path.iterdir())


def test_an_exported_event_network_has_its_own_synapses_as_sites(tmp_path):
    data = us.load_data("iris")
    model = us.Compact(synapses=12, random_state=0).fit(data.X[::2], data.y[::2]).model_
    us.export(model, tmp_path / "net.nir", to="nir")
    ours, graph = (us.scan(each, data.X[1::2], data.y[1::2]) for each in (model, us.load(tmp_path / "net.nir")))
    changed = [sorted(np.concatenate([each.ravel() for each in found.changed.values()])) for found in (ours, graph)]
    assert changed[0] == changed[1] and len(changed[0]) == 12 and any(changed[0])


def run_in(framework, path, spikes, step):
    """The sum of the outputs over the steps, in the module that a framework's importer makes of the file."""
    graph, spikes = nir.read(path), torch.tensor(np.asarray(spikes), dtype=torch.float32)
    if framework == SINABS:
        outputs, _ = sinabs.from_nir(graph, batch_size=len(spikes))(spikes.flatten(0, 1))
        return outputs.unflatten(0, spikes.shape[:2]).sum(1).detach().numpy()
    importers = {NORSE: norse.from_nir, SPIKINGJELLY: nir_exchange.import_from_nir}
    module = import_from_nir(graph) if framework == SNNTORCH else importers[framework](graph, dt=step)
    total, state = 0, ()
    with torch.no_grad():
        for x in spikes.unbind(1):
            outputs, *state = module(x, *state)
            total = total + outputs
    return total.numpy()


def frameworks_that_agree(path, spikes, step, expected):
    found = []
    for framework in KINDS_READ:
        with suppress(Exception):
            outputs = run_in(framework, path, spikes, step)
            found += [framework] * (outputs.shape == expected.shape and np.allclose(outputs, expected, atol=1e-4))
    return found


def said_to_load(answers):
    assert all(answer.startswith(("yes", "no")) for answer in answers.values())
    return [framework for framework, answer in answers.items() if answer.startswith("yes")]


@pytest.mark.parametrize(
    "trainer",
    [us.Whetstone(warm_up=1, random_state=0), us.FixedPoint(width=16, signal_bits=1, epochs=3, random_state=0)],
    ids=lambda trainer: trainer.method,
)
def test_layers_of_steps_load_in_three_frameworks(trainer, tmp_path):
    data, path = us.load_data("iris"), tmp_path / "model.nir"
    model = trainer.fit(data.X, data.y).model_
    spikes, expected = np.asarray(model.encode(data.X))[:, None], model.outputs(data.X)
    said = said_to_load(us.export(model, path, to="nir"))
    assert said == frameworks_that_agree(path, spikes, 1e-4, expected) == [SNNTORCH, NORSE, SPIKINGJELLY]
    again = us.load(path)
    said = said_to_load(us.export(model, path, to="nir-native"))
    assert said == frameworks_that_agree(path, spikes, 1e-4, expected) == []
    assert repr(again.network.sites) == repr(us.load(path).network.sites)


@pytest.mark.parametrize("leak_mode", ["none", "all"])
@pytest.mark.parametrize("thresholds", ["alike", "unlike"])
def test_event_networks_load_with_relays_for_delays(thresholds, leak_mode, tmp_path):
    network, path = event_network(1, leak_mode=leak_mode), tmp_path / "events.nir"
    network = replace(network, thresholds=np.full(10, 20)) if thresholds == "alike" else network
    spikes = 1.0 * (np.random.default_rng(0).random((6, 40, 3)) < 0.4)
    expected, said = network.run(spikes).counts, said_to_load(us.export(us.Model(network), path, to="nir"))
    assert np.count_nonzero(expected.sum(axis=0)) > 1
    assert (
        said == frameworks_that_agree(path, spikes, 1, expected) == [NORSE, SPIKINGJELLY][: 1 + (thresholds == "alike")]
    )
    assert us.load(path).network.size().neurons == 3 + 10


def test_the_command_says_where_a_compact_network_loads(tmp_path, capsys):
    data, path = us.load_data("iris"), tmp_path / "net.nir"
    model = us.Compact(synapses=12, random_state=0).fit(data.X, data.y).model_
    us.save(model, tmp_path / "net.safetensors")
    assert main(["export", str(tmp_path / "net.safetensors"), "--to", "nir", "--out", str(path), "--json"]) == 0
    printed = capsys.readouterr()
    assert "Loads in Norse 1.1? Yes" in printed.err and "Loads in Sinabs 3.1? No" in printed.err
    spikes = np.asarray(model.encode(data.X[::10]))
    spikes = np.pad(spikes, [(0, 0), (0, model.network.steps - spikes.shape[1]), (0, 0)])
    found = frameworks_that_agree(path, spikes, 1, model.outputs(data.X[::10]))
    assert said_to_load(json.loads(printed.out)["loads_in"]) == found == [NORSE, SPIKINGJELLY]


def test_delays_stay_where_only_some_neurons_leak(tmp_path):
    answers = us.export(us.Model(event_network(0)), tmp_path / "events.nir", to="nir")
    assert all(answer.startswith("no: its importer has no Delay") for answer in answers.values())


def test_an_edited_export_runs_as_it_stands(tmp_path):
    network, path = event_network(1, leak_mode="none"), tmp_path / "events.nir"
    us.export(us.Model(network), path, to="nir")
    with h5py.File(path, "r+") as file:
        file["node/nodes/outputs/weight"][:] *= 2
    model, spikes = us.load(path), np.ones((2, 40, 3))
    np.testing.assert_equal(model.outputs(spikes), 2 * network.run(spikes).counts)
    assert "edited" in model.assumptions[0]


def one_node_of_each_kind():
    one, pair, image = np.ones(2, np.float32), np.array([1, 1]), [2, 1, 1]
    kernel = np.ones((2, 2, 1, 1), np.float32)
    flat = [
        *(nir.Linear(np.diag(one)), nir.Affine(np.diag(one), one), nir.Scale(one), nir.Delay(one), nir.Threshold(one)),
        *(nir.I(one), nir.IF(one, one), nir.LI(2 * one, one, 0 * one), nir.LIF(2 * one, one, 0 * one, one)),
        *(nir.CubaLI(one, one, one, 0 * one), nir.CubaLIF(one, one, one, 0 * one, one)),
    ]
    images = [nir.Conv2d((1, 1), kernel, 1, 0, 1, 1, one), nir.Flatten(np.array(image), 0)]
    images += [nir.SumPool2d(pair, pair, 0 * pair), nir.AvgPool2d(pair, pair, 0 * pair)]
    shaped = [*((node, [2]) for node in flat), *((node, image) for node in images)]
    return [*shaped, (nir.Conv1d(1, kernel[..., 0], 1, 0, 1, 1, one), [2, 1])]


@pytest.mark.parametrize(("node", "shape"), one_node_of_each_kind(), ids=lambda each: type(each).__name__)
def test_the_kinds_of_node_that_each_importer_reads(node, shape, tmp_path):
    nodes = {"input": nir.Input(np.array(shape)), "node": node}
    nir.write(tmp_path / "node.nir", nir.NIRGraph(nodes, [("input", "node")]))
    importers = {
        SNNTORCH: import_from_nir,
        NORSE: norse.from_nir,
        SPIKINGJELLY: lambda graph: nir_exchange.import_from_nir(graph, dt=1),
        SINABS: lambda graph: sinabs.from_nir(graph, batch_size=1),
    }
    for framework, importer in importers.items():
        graph = nir.read(tmp_path / "node.nir")
        if framework == SNNTORCH and isinstance(node, nir.CubaLIF):
            graph.nodes["node"].tau_mem = 1e-4 * node.tau_mem
        try:
            is_read = "node" in dict(importer(graph).named_children())
        except (ValueError, AttributeError):
            is_read = False
        assert is_read == (type(node).__name__ in KINDS_READ[framework]), framework


@pytest.mark.parametrize(
    ("name", "reason", "error"),
    [
        ("snntorch rsynaptic", "recurrent layer", AttributeError),
        ("snntorch leaky", "one threshold", AssertionError),
        ("spikingjelly IF", "IF neurons", AssertionError),
    ],
)
def test_what_snntorch_is_said_to_fail_on(load, tmp_path, name, reason, error):
    module, x = CASES[name].build()
    model = load(export(CASES[name], module, x), framework=CASES[name].framework)
    assert reason in us.export(model, tmp_path / "again.nir", to="nir")[SNNTORCH]
    with pytest.raises(error):
        import_from_nir(nir.read(tmp_path / "again.nir"))
