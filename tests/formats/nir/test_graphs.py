from dataclasses import replace
from itertools import pairwise

import h5py
import nir
import numpy as np
import pytest
import torch
from scipy.signal import correlate
from torch.utils.data import DataLoader, TensorDataset

import unscathed as us
from unscathed.faults.base import as_fault
from unscathed.faults.damage import Damage, Edit

STEP = 0.25


def eighths(rng, *shape):
    """Numbers that keep short sums exact in any order."""
    return rng.integers(-8, 13, shape) / 8


def chain(shape, **nodes):
    nodes = {"input": nir.Input(np.array(shape)), **nodes, "output": nir.Output(np.array([1]))}
    return nir.NIRGraph(nodes, list(pairwise(nodes)), type_check=False)


def plain_neuron(node, inputs, firing=">", reset="value", floor=False):
    """Outputs and voltages, from the equations, for inputs of shape (samples, steps, neurons)."""
    p, current, v, outputs, voltages = vars(node), 0, np.zeros(inputs[:, 0].shape), [], []

    def fire(v):
        if firing == "multiple":
            return np.maximum(0, np.floor(v / p["v_threshold"]))
        return 1.0 * (v > p["v_threshold"] if firing == ">" else v >= p["v_threshold"])

    for x in inputs.swapaxes(0, 1):
        current = current + STEP / p["tau_syn"] * (p["w_in"] * x - current) if "tau_syn" in p else x
        tau, before = p.get("tau", p.get("tau_mem")), v
        out = v = v + STEP * (p["r"] * current if tau is None else (p["v_leak"] - v + p["r"] * current) / tau)
        if "v_threshold" in p:
            owed = fire(before) if reset in ("subtract-next-step", "subtract-snntorch") else 0
            out = fire(v := v - owed * p["v_threshold"])
            if reset in ("value", "zero"):
                v = np.where(out, p["v_reset"] * (reset == "value"), v)
            elif reset != "subtract-next-step":
                v = v - (out - owed) * p["v_threshold"]
            v = np.maximum(v, -p["v_threshold"]) if floor else v
        outputs.append(out)
        voltages.append(v)
    return np.stack(outputs, axis=1), np.stack(voltages, axis=1)


R, TAU, SYN, LEAK = np.array([[2, 4, 3], [0.5, 1, 0.25], [0.5, 0.25, 1], [0, 0.25, -0.5]])
FIRING = {"v_threshold": np.array([0.5, 1, 0.75]), "v_reset": np.array([0, -0.25, 0.25])}
NEURONS = [
    nir.I(R),
    nir.IF(R, **FIRING),
    nir.LI(TAU, R, LEAK),
    nir.LIF(TAU, R, LEAK, **FIRING),
    nir.CubaLI(SYN, TAU, R, LEAK, w_in=R / 2),
    nir.CubaLIF(SYN, TAU, R, LEAK, **FIRING, w_in=R / 2),
]


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"firing": ">=", "reset": "zero"},
        {"firing": "multiple", "reset": "subtract", "floor": True},
        {"firing": "multiple"},
        {"reset": "subtract-next-step"},
        {"reset": "subtract-snntorch"},
    ],
    ids=str,
)
@pytest.mark.parametrize("node", NEURONS, ids=lambda node: type(node).__name__)
def test_neurons_follow_their_equations(load, node, rules):
    x = eighths(np.random.default_rng(0), 6, 8, 3)
    run = load(chain([3], cell=node), step=STEP, **rules).network.run(x)
    outputs, voltages = plain_neuron(node, x, **rules)
    np.testing.assert_allclose(run.voltages["cell"], voltages, atol=1e-5)
    np.testing.assert_allclose(run.outputs, outputs.sum(axis=1), atol=1e-5)


def plain_convolution(x, weight, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0)] + [(padding, padding)] * (x.ndim - 1))
    maps = []
    for number, kernel in enumerate(weight):
        wide = np.zeros((len(kernel), *(dilation * (k - 1) + 1 for k in kernel.shape[1:])))
        wide[(slice(None), *[slice(None, None, dilation)] * (x.ndim - 1))] = kernel
        part = np.split(x, groups)[number * groups // len(weight)]
        maps.append(correlate(part, wide, "valid", "direct")[(0, *[slice(None, None, stride)] * (x.ndim - 1))])
    return np.array(maps)


def stateless_cases():
    rng, pair = np.random.default_rng(0), np.array([2, 2])
    w, b, stack = eighths(rng, 4, 5), eighths(rng, 4), eighths(rng, 2, 4, 5)
    line, square, ones = eighths(rng, 4, 2, 3), eighths(rng, 4, 1, 3, 2), np.ones((2, 1, 2, 2))
    return {
        "Linear": ([5], nir.Linear(w), lambda x: w @ x),
        "Linear over rows": ([3, 5], nir.Linear(w), lambda x: x @ w.T),
        "stacked Linear": ([2, 5], nir.Linear(stack), lambda x: np.einsum("koi,ki->ko", stack, x)),
        "Affine": ([1, 5], nir.Affine(w, b), lambda x: w @ x[0] + b),
        "Scale": ([4], nir.Scale(b), lambda x: x * b),
        "Threshold": ([4], nir.Threshold(b), lambda x: x > b),
        "Flatten": ([2, 3, 2], nir.Flatten(np.array([2, 3, 2]), 0), lambda x: x),
        "Conv1d": (
            [2, 9],
            nir.Conv1d(9, line, 2, 1, 2, 1, b),
            lambda x: plain_convolution(x, line, 2, 1, 2, 1) + b[:, None],
        ),
        "same Conv1d": (
            [2, 9],
            nir.Conv1d(9, line, 1, "same", 1, 1, 0 * b),
            lambda x: plain_convolution(x, line, 1, 1, 1, 1),
        ),
        "Conv2d": (
            [2, 6, 7],
            nir.Conv2d((6, 7), square, 2, 1, 1, 2, b),
            lambda x: plain_convolution(x, square, 2, 1, 1, 2) + b[:, None, None],
        ),
        "SumPool2d": (
            [2, 5, 4],
            nir.SumPool2d(pair, pair, pair // 2),
            lambda x: plain_convolution(x, ones, 2, 1, 1, 2),
        ),
        "AvgPool2d": (
            [2, 5, 4],
            nir.AvgPool2d(pair, pair // 2, 0 * pair),
            lambda x: plain_convolution(x, ones / 4, 1, 0, 1, 2),
        ),
    }


@pytest.mark.parametrize("density", [1, 0.1])
@pytest.mark.parametrize("case", stateless_cases())
def test_stateless_nodes_and_their_round_trip(load, tmp_path, case, density):
    (shape, node, plain), rng = stateless_cases()[case], np.random.default_rng(1)
    x = eighths(rng, 5, 4, *shape) * (rng.random((5, 4, *shape)) < density)
    model = load(chain(shape, node=node))
    us.export(model, tmp_path / "again.nir", to="nir")
    expected = [sum(np.ravel(plain(step)) for step in sample) for sample in x]
    for each in (model, us.load(tmp_path / "again.nir")):
        np.testing.assert_equal(each.network.respond(each.prepare(x)), expected)


def test_delays_and_readouts(load):
    x, graph = np.arange(1.0, 13).reshape(1, 4, 3), chain([3], late=nir.Delay(np.array([0, 1, 3]) * STEP))
    for readout, expected in {"sum": [22, 15, 3], "last": [10, 8, 3], "max": [10, 8, 3]}.items():
        assert load(graph, step=STEP, readout=readout).network.run(x).outputs.tolist() == [expected]


def recurrent(load):
    """A nested recurrent layer with scalar parameters, then delays and a leaky readout."""
    rng, one = np.random.default_rng(2), np.array(1.0)
    inner = chain([5], lif=nir.LIF(one / 2, 2 * one, 0 * one, one))
    inner.nodes["back"] = nir.Affine(eighths(rng, 5, 5) - 0.5, eighths(rng, 5) / 2)
    inner.edges += [("back", "lif"), ("lif", "back")]
    late, readout = nir.Delay(np.array([0, 1, 2, 1, 0]) * STEP), nir.LI(TAU, R, LEAK)
    graph = chain(
        [4],
        fc1=nir.Linear(eighths(rng, 5, 4)),
        rec=inner,
        late=late,
        fc2=nir.Linear(eighths(rng, 3, 5)),
        li=readout,
    )
    return graph, load(graph, step=STEP).network, (rng.random((40, 12, 4)) < 0.3).astype(np.uint8)


def test_a_cycle_lags_on_the_edge_that_leaves_the_neuron(load):
    graph, network, x = recurrent(load)
    back, v, z, spikes = graph.nodes["rec"].nodes["back"], 0, np.zeros((40, 5)), []
    for step in x.swapaxes(0, 1):
        v = v / 2 + step @ graph.nodes["fc1"].weight.T + z @ back.weight.T + back.bias
        spikes.append(z := v > 1)
        v = v * ~z
    assert 0.1 < np.mean(spikes) < 0.9
    np.testing.assert_equal(network.run(x).spikes["rec.lif"], np.stack(spikes, axis=1))


def test_a_stepwise_run_equals_a_whole_one(load):
    _, network, x = recurrent(load)
    (damage,) = as_fault("spike-drop & synapse-dead,window=3:7").draw(network.sites, 0.3, np.random.default_rng(0))
    state, voltages = None, []
    for step in range(12):
        *_, found, state = network.run(x[:, step : step + 1], damage=damage, state=state)
        voltages.append(found["li"])
    np.testing.assert_equal(np.concatenate(voltages, axis=1), network.run(x, damage=damage).voltages["li"])


FAULTS = "synapse-dead weight-random weight-stuck weight-noise bit-flip,bits=22 row-dead column-dead delay-shift"
FAULTS += " neuron-dead neuron-saturated neuron-random threshold-shift leak-shift spike-drop"


@pytest.mark.parametrize("fault", FAULTS.split())
def test_faults_hold_within_their_window_whatever_the_blocks(load, monkeypatch, fault):
    _, network, x = recurrent(load)
    monkeypatch.setattr("unscathed.engines.layered.nir.network._SIGNAL", 1)
    inputs = network.prepare(x)
    (damage,) = as_fault(f"{fault},window=5:9").draw(network.sites_on(inputs), 0.6, np.random.default_rng(0))
    clean, damaged = network.run(x), network.run(x, damage=damage)
    differs = (damaged.voltages["li"] != clean.voltages["li"]).any(axis=(0, 2))
    assert not differs[:5].any() and differs[5:].any()
    np.testing.assert_allclose(network.respond(inputs, damage), damaged.outputs, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(network.respond(inputs), clean.outputs, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("group", "key"), [("cell.tau", "tau"), ("cell.threshold", "v_threshold")])
def test_a_shift_is_the_same_as_another_parameter(load, group, key):
    x, node = eighths(np.random.default_rng(0), 6, 8, 3), NEURONS[3]
    damage = Damage((Edit(group, np.array([1]), "scale", 2.0),))
    run = load(chain([3], cell=node), step=STEP).network.run(x, damage=damage)
    shifted = replace(node, **{key: getattr(node, key) * [1, 2, 1]})
    np.testing.assert_equal(run.voltages["cell"], plain_neuron(shifted, x)[1])


def test_a_graph_survives_both_files_and_a_sweep(load, tmp_path):
    _, network, x = recurrent(load)
    model = us.Model(network, classes=("a", "b", "c"))
    us.save(model, tmp_path / "model.safetensors")
    us.export(model, tmp_path / "model.nir", to="nir")
    assert set(nir.read(tmp_path / "model.nir").nodes) == {node.name for node in network.nodes}
    for name in ("model.safetensors", "model.nir"):
        again = us.load(tmp_path / name)
        assert again.classes == model.classes and again.network.settings == network.settings
        np.testing.assert_equal(again.network.run(x).outputs, network.run(x).outputs)
    trials = us.sweep(model, x, model.predict(x), fault="neuron-dead", rates=[0, 1], trials=2, jobs=1).trials
    assert trials.groupby("rate").faulted.max().tolist() == [0, 5]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_agrees_with_the_cpu(load):
    _, network, x = recurrent(load)
    (damage,) = as_fault("spike-drop & synapse-dead").draw(network.sites, 0.3, np.random.default_rng(0))
    found = [network.respond(network.prepare(x, device=device), damage) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*found, atol=1e-4)


def test_a_step_is_never_guessed_and_a_wrong_one_is_named(load):
    graph = chain([3], cell=NEURONS[3])
    with pytest.raises(us.InputError, match="does not hold its time step"):
        load(graph)
    with pytest.raises(us.InputError, match=r'node "cell".*below the step'):
        load(graph, step=1)
    with pytest.raises(us.InputError, match=r"silent.*Look at step"):
        load(graph, framework="snntorch").predict(np.ones((2, 5, 3)))
    with pytest.raises(us.InputError, match="steps=100"):
        load(graph, step=STEP).predict(np.ones((2, 3)))
    held = load(graph, step=STEP, steps=5).network
    np.testing.assert_equal(held.run(np.ones((2, 3))).outputs, held.run(np.ones((2, 5, 3))).outputs)


def test_malformed_graphs_are_refused(load, tmp_path):
    with pytest.raises(us.InputError, match=r'node "fc".*do not fit'):
        load(chain([3], fc=nir.Linear(np.ones((2, 4)))))
    with pytest.raises(us.InputError, match="not finite"):
        load(chain([1], fc=nir.Linear(np.full((1, 1), np.nan))))
    loop = chain([2], fc=nir.Linear(np.eye(2)))
    loop.edges.append(("fc", "fc"))
    with pytest.raises(us.InputError, match="passes through no neuron"):
        load(loop)
    with h5py.File(tmp_path / "graph.nir", "r+") as file:
        file["node/elsewhere"] = h5py.ExternalLink(str(tmp_path / "other.nir"), "/")
    with pytest.raises(us.InputError, match="is a link"):
        us.load(tmp_path / "graph.nir")
    (tmp_path / "graph.nir").write_text("not HDF5")
    with pytest.raises(us.InputError, match="not a readable NIR graph"):
        us.load(tmp_path / "graph.nir")


def test_silence_is_judged_on_all_batches(load):
    model = load(chain([3], cell=nir.IF(np.ones(3), np.ones(3))), step=1)
    weak, strong, nothing = (np.full((8, 4, 3), level, np.float32) for level in (0.1, 0.6, 0))

    def run(*parts):
        data = DataLoader(TensorDataset(torch.tensor(np.concatenate(parts))), batch_size=8)
        return us.sweep(model, data, fault="neuron-dead", only="cell", rates=[0], trials=1), model.outputs(data)

    assert run(weak, weak, strong)[1].sum(axis=1).tolist() == [0] * 16 + [6] * 8
    for parts in ([nothing, weak], [weak, weak]):
        with pytest.raises(us.InputError, match="no neuron ever fires"):
            run(*parts)


def test_silent_outputs_are_counted_over_small_batches(load):
    model = load(chain([3], cell=nir.IF(np.ones(3), np.ones(3)), fc=nir.Linear(np.zeros((2, 3)))), step=1)
    assert not model.outputs(np.ones((4, 4, 3))).any()
    with pytest.raises(us.InputError, match="outputs stay at 0"):
        model.outputs(DataLoader(TensorDataset(torch.ones(8, 4, 3)), batch_size=2))


def test_a_dead_line_stays_within_its_group_of_channels(load):
    weight = np.ones((4, 1, 2, 2))
    sites = load(chain([2, 3, 3], conv=nir.Conv2d((3, 3), weight, 1, 0, 1, 2, np.zeros(4)))).network.sites
    targets, sources = (each.reshape(weight.shape) for each in sites["conv.weight"].ends())
    assert targets[:, 0, 0, 0].tolist() == [0, 1, 2, 3] and len(np.unique(sources)) == 8
    assert np.array_equal(sources[0], sources[1]) and not np.isin(sources[0], sources[2]).any()


def test_what_no_fault_hits_is_listed(load):
    network = load(chain([3], cell=NEURONS[5]), step=STEP).network
    names = ["r", "w_in", "tau_syn", "v_leak", "v_reset", "voltage"]
    assert list(network.left_out()) == [f"cell.{name}" for name in names]


def test_storage_rounds_the_weights_and_faults_hit_their_codes(load, tmp_path):
    rng = np.random.default_rng(0)
    weight, bias, x = rng.normal(size=(3, 5)), rng.normal(size=3), rng.normal(size=(4, 5))
    model = load(chain([5], fc=nir.Affine(weight, bias)), storage="int4")
    scale = np.abs(weight).max(axis=1, keepdims=True) / 7
    codes = np.rint(weight / scale)
    flipped = codes.copy()
    flipped[0, 1] = int(codes[0, 1]) ^ 1
    us.save(model, tmp_path / "model.safetensors")
    us.export(model, tmp_path / "model.nir", to="nir")
    np.testing.assert_allclose(nir.read(tmp_path / "model.nir").nodes["fc"].weight, codes * scale, rtol=1e-6)
    for each in (model, us.load(tmp_path / "model.safetensors"), us.load(tmp_path / "model.nir")):
        for damage, held in ((None, codes), (Damage((Edit("fc.weight", np.array([1]), "xor", 1),)), flipped)):
            np.testing.assert_allclose(each.outputs(x, damage=damage), x @ (held * scale).T + bias, atol=1e-5)


def test_the_nir_papers_single_neuron(outside_data):
    inputs, voltage, _ = np.loadtxt(outside_data / "nir/lif_norse.csv", delimiter=",").T
    run = us.load(outside_data / "nir/lif_norse.nir", step=1e-4).network.run(inputs[None, :, None])
    assert np.flatnonzero(run.spikes["1"]).tolist() == [460, 510, 710, 760]
    assert np.abs(run.voltages["1"].ravel() - voltage).max() < 1e-6


def test_the_nir_papers_recurrent_network(outside_data):
    model = us.load(outside_data / "nir/braille_noDelay_bias_zero.nir", framework="snntorch", reset="zero")
    x = np.load(outside_data / "nir/braille_test0_input.npy")[None]
    hidden = model.network.run(x).spikes["lif1.lif"][0]
    np.testing.assert_equal(hidden, np.load(outside_data / "nir/snntorch_activity_noDelay_bias_zero.npy"))
    assert hidden.sum() == 119 and model.predict(x).tolist() == [1]


@pytest.mark.parametrize(("options", "right"), [({"framework": "sinabs", "floor": -1}, 96), ({"step": 1}, 100)])
def test_the_nir_papers_convolutional_network(outside_data, options, right):
    numbers, labels = np.loadtxt(outside_data / "nmnist/test100.txt", dtype=int).T
    frames = np.zeros((100, 300, 2, 34, 34), np.uint8)
    for sample, number in zip(frames, numbers, strict=True):
        events = np.fromfile(outside_data / f"nmnist/{number}.bs2", np.uint8).reshape(-1, 5).astype(int)
        x, y, high, middle, low = events.T
        step = ((high & 127) << 16 | middle << 8 | low) // 1000
        np.add.at(sample, tuple(each[step < 300] for each in (step, high >> 7, y, x)), 1)
    assert np.sum(us.load(outside_data / "nir/cnn_sinabs.nir", **options).predict(frames) == labels) == right
