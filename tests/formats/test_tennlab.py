import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_iris

import unscathed as us
from tests.engines.event.reference import any_network, any_spikes
from unscathed.formats.tennlab import to_tennlab

X, y = load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[y]
TRAINERS = {
    "eons": lambda: us.EONS(generations=15, random_state=0),
    "reservoir": lambda: us.Reservoir(random_state=0),
    "compact": lambda: us.Compact(synapses=12, swaps=0, random_state=0),
}


@pytest.fixture
def content():
    network = any_network(np.random.default_rng(0), 6, 10, discrete=True, leak_mode="configurable")
    assert not network.processor.weights
    return to_tennlab(us.Model(network))


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "network.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return us.load(path)

    return load


@pytest.mark.parametrize("seed", range(30))
def test_any_network_comes_back_the_same(load, seed):
    rng = np.random.default_rng(seed)
    network = any_network(rng, steps=30)
    neurons = len(network.thresholds)
    if seed % 2:
        network = replace(network, ids=3 * np.arange(neurons) + 5, names=tuple("abcdefghijkl"[:neurons]))
    content = to_tennlab(us.Model(network))
    loaded, spikes = load(content), any_spikes(rng, network, 20, 10)
    assert to_tennlab(loaded) == content
    np.testing.assert_array_equal(
        loaded.network.run(spikes, raster=True).raster, network.run(spikes, raster=True).raster
    )


@pytest.mark.parametrize("method", TRAINERS)
def test_an_export_is_the_whole_model(tmp_path, method):
    model = TRAINERS[method]().fit(X, NAMES).model_
    us.export(model, tmp_path / "model.json", to="risp")
    loaded = us.load(tmp_path / "model.json")
    assert loaded.method == method
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


def test_files_as_tennlab_writes_them(content, load):
    expected = load(content).network
    for kind in ("node_properties", "edge_properties"):
        content["Properties"][kind].sort(key=lambda each: each["name"])
    content["Nodes"].reverse()
    content["Associated_Data"] = {"proc_params": content["Associated_Data"]["proc_params"]}
    content["Associated_Data"]["proc_params"]["max_delay"] *= 1.0
    loaded = load(content).network
    for name in ("thresholds", "leaky", "weights", "delays", "sources", "inputs"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(expected, name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_another_tool_saved_again(load, encoding):
    model = TRAINERS["eons"]().fit(X, NAMES).model_
    content = json.loads(json.dumps(to_tennlab(model)), parse_int=float)
    text = json.dumps(content, indent=2, sort_keys=True).replace("\n", "\r\n")
    np.testing.assert_array_equal(load(text.encode(encoding)).predict(X), model.predict(X))


def parameters(content):
    return content["Associated_Data"]["proc_params"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c["Associated_Data"]["other"].update(proc_name="caspian"), "caspian"),
        (lambda c: parameters(c).update(tracked_timesteps=16), "vrisp"),
        (lambda c: parameters(c).update(noisy_stddev=0.1), "noisy_stddev"),
        (lambda c: parameters(c).update(stds=[0, 0.1]), "stds"),
        (lambda c: parameters(c).update(leak_mod="all"), 'Did you mean "leak_mode"'),
        (lambda c: parameters(c).pop("min_potential"), "min_potential"),
        (lambda c: parameters(c).update(min_potential=3), "min_potential"),
        (lambda c: parameters(c).update(max_delay=10**9), "max_delay"),
        (lambda c: c["Edges"].append(c["Edges"][0]), "same synapse twice"),
        (lambda c: c["Nodes"].append(c["Nodes"][0]), "same id"),
        (lambda c: c["Nodes"][0].update(id=0.5), "id"),
        (lambda c: c["Edges"][0].update(to=99), "node 99"),
        (lambda c: c["Edges"][0].update(values=[1, 0]), "delay is 0"),
        (lambda c: c["Edges"][0].update(values=[0.5, 1]), "weight is 0.5"),
        (lambda c: c["Edges"][0].update(values=[1000, 1]), "weight is 1000"),
        (lambda c: c["Properties"]["edge_properties"][0].update(index=-1), "index"),
        (lambda c: c.pop("Inputs"), "Inputs"),
        (lambda c: c["Associated_Data"]["unscathed"].update(version=99), "version 99"),
    ],
)
def test_refusals_name_the_cause(content, load, spoil, message):
    spoil(content)
    with pytest.raises(us.InputError, match=message):
        load(content)


def places(value):
    """Every container and key within some JSON."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    10**6,
    2**40,
    10**30,
    1e300,
    float("nan"),
    float("inf"),
    "",
    "7",
    [],
    {},
    [[1]],
]


@pytest.mark.parametrize("method", ["eons", "reservoir"])
def test_a_damaged_file_is_refused_or_runs(load, method):
    small = {"hidden": 3, "synapses": 8, "steps": 30, "ranges": 1}
    trainer = TRAINERS[method]().set_params(**small, **({"outputs": 3} if method == "reservoir" else {}))
    text, rng = json.dumps(to_tennlab(trainer.fit(X, NAMES).model_)), np.random.default_rng(0)
    refused = 0
    for trial in range(1200):
        content = json.loads(text)
        every = list(places(content))
        holder, key = every[rng.integers(len(every))]
        if trial % 8 == 0:
            content = bytearray(text.encode())
            content[rng.integers(len(content))] = rng.integers(256)
            content = bytes(content[: rng.integers(len(content))] if trial % 16 else content)
        elif trial % 8 == 1:
            del holder[key]
        else:
            holder[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
        try:
            assert len(load(content).predict(X[:3])) == 3
        except us.InputError:
            refused += 1
    assert refused > 600


@pytest.mark.parametrize("seed", range(40))
def test_risp_gives_the_same_counts_for_any_network(seed):
    peer = pytest.importorskip("benchmarks.risp_peer", reason="TENNLab's bindings are not installed")
    rng = np.random.default_rng(seed)
    network = any_network(rng)
    spikes = any_spikes(rng, network, 20, 15)
    assert network.run(spikes, 60).counts.tolist() == peer.Risp(network).counts(peer.events_of(spikes), 60)


@pytest.mark.parametrize("method", TRAINERS)
def test_risp_gives_the_same_counts_for_trained_networks(method):
    peer = pytest.importorskip("benchmarks.risp_peer", reason="TENNLab's bindings are not installed")
    model = TRAINERS[method]().fit(X, y).model_
    spikes, network = np.asarray(model.encode(X)), model.network
    assert network.run(spikes).counts.tolist() == peer.Risp(network).counts(peer.events_of(spikes), network.steps)
