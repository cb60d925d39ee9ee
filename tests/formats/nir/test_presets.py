"""Each preset against the framework itself, on files from that framework's own exporter."""

import json

import nir
import norse.torch as norse
import numpy as np
import pytest
import snntorch as snn
import torch
from spikingjelly.activation_based import nir_exchange

import unscathed as us
from tests.formats.nir.exported import CASES, dense, export, run
from unscathed.cli import main
from unscathed.formats.model_file import fingerprint


def graph_of(name):
    module, x = CASES[name].build()
    return export(CASES[name], module, x)


def step_by_step(network, x):
    state, outputs = None, []
    for step in range(x.shape[1]):
        found, _, _, state = network.run(x[:, step : step + 1].numpy(), state=state)
        outputs.append(found)
    return np.stack(outputs, axis=1)


@pytest.mark.parametrize("name", CASES)
def test_a_preset_gives_the_frameworks_own_spikes(load, name):
    case = CASES[name]
    module, x = case.build()
    model = load(export(case, module, x), framework=case.framework, **case.options)
    expected = run(case.framework, module, x)
    assert np.mean(expected != 0) > 0.03 and expected.std() > 0.1
    np.testing.assert_allclose(step_by_step(model.network, x), expected, atol=1e-5)
    assert not any("looks like" in words or "does not write" in words for words in model.assumptions)


@pytest.mark.parametrize("cell", ["leaky", "synaptic", "rleaky", "rsynaptic"])
def test_reset_zero_is_snntorchs_own_zero_reset(load, cell):
    case = CASES[f"snntorch {cell} zero delay=True"]
    module, x = case.build()
    model = load(export(case, module, x), framework="snntorch", reset="zero")
    np.testing.assert_equal(step_by_step(model.network, x), run("snntorch", module, x))
    assert "reset_delay=true" in model.assumptions[0]


def test_ties_with_the_threshold_fall_as_in_snntorch(load):
    """Quantised weights put many voltages exactly on the threshold, where a gain that is off by a bit would show."""
    case = CASES["snntorch leaky"]._replace(
        make=dense(lambda n: snn.Leaky(torch.linspace(0.5, 0.99, n), torch.ones(n), init_hidden=True))
    )
    module, x = case.build()
    for each in module.parameters():
        each.data = (each.data * 2).round() / 2
    model = load(export(case, module, x), framework="snntorch")
    np.testing.assert_equal(step_by_step(model.network, x), run("snntorch", module, x))


@pytest.mark.parametrize("mechanism", ["subtract", "zero"])
def test_rsynaptic_resets_late_even_without_a_delay(load, mechanism):
    name, options = (
        f"snntorch rsynaptic {mechanism} delay=True".removesuffix(" subtract delay=True"),
        {"reset_delay": False},
    )
    module, x = CASES[name].build()
    model = load(export(CASES[name], module, x), framework="snntorch", reset_mechanism=mechanism, **options)
    cell, spikes = module[1], []
    cell.init_hidden, cell.reset_delay, state = False, False, torch.zeros(3, len(x), 7)
    for step in x.unbind(1):
        z, current, _ = cell(module[0](step), *state)
        state = z, current, cell.mem
        spikes.append(z.detach())
    np.testing.assert_equal(model.network.run(x).spikes["1.lif"], torch.stack(spikes, 1).numpy())
    assert "RSynaptic is run as in snnTorch 1.0" in model.assumptions[-1]


def test_norses_unscaled_time_constants_are_recognised(load):
    case = CASES["norse lif"]
    module, x = case.build()
    model = load(norse.to_nir(module, x[:1, 0], dt=1), framework="norse")
    np.testing.assert_equal(step_by_step(model.network, x), run("norse", module, x))


def test_spikingjellys_step_is_read_from_its_gains(load):
    module, x = CASES["spikingjelly Conv1d"].build()
    model = load(nir_exchange.export_to_nir(module, x[:1, 0], dt=2e-3), framework="spikingjelly")
    assert model.network.settings["step"] == 2e-3 and not model.assumptions
    np.testing.assert_equal(step_by_step(model.network, x), run("spikingjelly", module, x))


WRITERS = {
    "snntorch leaky": "snnTorch",
    "snntorch rsynaptic": "snnTorch",
    "norse lif": "Norse",
    "norse box": "Norse",
    "spikingjelly IF": "SpikingJelly",
    "spikingjelly LIF": "SpikingJelly",
    "spikingjelly CUBALIF": "SpikingJelly",
    "sinabs LIF": "Sinabs",
    "sinabs from_model": "Sinabs",
}


@pytest.mark.parametrize("name", WRITERS)
def test_no_preset_or_the_wrong_one_is_refused_or_doubted(load, name):
    graph, right = graph_of(name), CASES[name].framework
    hint = f"looks like the work of {WRITERS[name]}: set framework={right}"
    with pytest.raises(us.InputError, match=hint):
        load(graph)
    assert hint in load(graph, step=1e-7).assumptions[0]
    for wrong in {"snntorch", "norse", "spikingjelly", "sinabs"} - {right}:
        try:
            said = " ".join(load(graph, framework=wrong).assumptions)
        except us.InputError as error:
            said = str(error)
        assert hint in said, wrong


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reset_mechanism": "hard"}, "unknown reset_mechanism"),
        ({"reset_delay": "no"}, "true or false"),
        ({"reset": "zero", "reset_delay": False}, "only one of the two"),
        ({"2.reset": "zero"}, 'unknown node of neurons "2"'),
        ({"1.step": 1}, "unknown option for one node"),
        ({"rest": "zero"}, 'Did you mean "reset"'),
        ({"dt": 1}, "needs framework=norse"),
        ({"floor": "low"}, "floor, unless it is true or false, must be a number"),
        ({"input_shape": [8]}, "do not fit"),
    ],
)
def test_settings_that_make_no_sense_are_refused(load, options, message):
    with pytest.raises(us.InputError, match=message):
        load(graph_of("snntorch leaky"), framework="snntorch", **options)


def test_only_what_the_user_left_open_is_said_to_be_assumed(load):
    graph = graph_of("snntorch leaky")
    (words,) = (plain := load(graph, framework="snntorch")).assumptions
    assert "reset_mechanism=subtract, reset_delay=true" in words
    told = load(graph, framework="snntorch", reset_mechanism="subtract", reset_delay=True)
    assert not told.assumptions and fingerprint(told) == fingerprint(plain)
    assert "reset_delay=False" in load(graph, framework="snntorch", reset="subtract").assumptions[0]


def test_rules_and_assumptions_survive_both_files(load, tmp_path):
    case = CASES["sinabs floored integrator"]
    module, x = case.build()
    model = load(export(case, module, x), framework="sinabs", **case.options)
    us.save(model, tmp_path / "model.safetensors")
    us.export(model, tmp_path / "model.nir", to="nir")
    for again in (us.load(tmp_path / "model.safetensors"), us.load(tmp_path / "model.nir")):
        assert again.assumptions == model.assumptions and again.network.settings == model.network.settings
        np.testing.assert_equal(again.outputs(x), model.outputs(x))


def test_the_terminal_info_and_the_page_say_what_was_assumed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    nir.write("net.nir", graph_of("snntorch leaky"))
    np.savez("data.npz", X=CASES["snntorch leaky"].build()[1].numpy(), y=np.arange(12) % 4)
    options, words = ["--set", "framework=snntorch", "3.reset_mechanism=none"], "reset_mechanism=subtract"
    assert main(["info", "net.nir", "--json", *options]) == 0
    assert words in json.loads(capsys.readouterr().out)["assumed"]
    assert main(["sweep", "net.nir", "data.npz", "--rates", "0.5", "--trials", "2", "--out", "out", *options]) == 0
    assert capsys.readouterr().err.count(words) == 1 and words in (tmp_path / "out/report.html").read_text()
    assert words in us.read_results("out").warnings[0]
