"""Models that microcontrollers run, against what the runtimes give, with and without faults."""

import numpy as np
import pytest

import unscathed as us
from tests.formats.tflite.files import RUNTIMES, run, unpack, without_softmax

CLASSIFIERS = {"kws": ("kws_dscnn_int8", "kws_1000", 901), "cifar10": ("resnet8_int8", "cifar10_100", 88)}


@pytest.fixture
def tiny(outside_data):
    return outside_data / "tiny"


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_logits_are_tflite_micro_s_on_all_inputs(name, tiny):
    file, inputs, right = CLASSIFIERS[name]
    model, data = us.load(tiny / f"{file}.tflite"), np.load(tiny / f"{inputs}.npz")
    logits = model.outputs(data["X"])
    np.testing.assert_array_equal(logits, np.load(tiny / "recorded_outputs.npz")[f"{name}_micro_logits"])
    assert (logits.argmax(axis=1) == data["y"]).sum() == right


@pytest.mark.parametrize("rounding", RUNTIMES[1:])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_logits_are_litert_s_under_its_rules(name, rounding, tiny):
    file, inputs, _ = CLASSIFIERS[name]
    path, X = tiny / f"{file}.tflite", np.load(tiny / f"{inputs}.npz")["X"][: None if rounding == "xnnpack" else 50]
    expected = run(without_softmax(path.read_bytes()), X, rounding)
    np.testing.assert_array_equal(us.load(path, rounding=rounding).outputs(X), expected)


@pytest.mark.parametrize("rounding", RUNTIMES)
@pytest.mark.parametrize(("file", "width"), [("ad_autoencoder_int8", 640), ("micro_speech_int8", 1960)])
def test_other_models_give_the_runtimes_outputs_on_random_codes(file, width, rounding, tiny):
    path, X = tiny / f"{file}.tflite", np.random.default_rng(0).integers(-128, 128, (30, width), np.int8)
    expected = run(without_softmax(path.read_bytes()), X, rounding)
    np.testing.assert_array_equal(us.load(path, rounding=rounding).outputs(X), expected)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_flipped_bits_give_tflite_micro_s_logits(name, tiny):
    """The bits are flipped in the file's bytes here, so this checks the sites' addresses too."""
    file, inputs, _ = CLASSIFIERS[name]
    model, X = us.load(tiny / f"{file}.tflite"), np.load(tiny / f"{inputs}.npz")["X"]
    content, rng = without_softmax((tiny / f"{file}.tflite").read_bytes()), np.random.default_rng(0)
    parsed = unpack(bytearray(content))
    graph = parsed.subgraphs[0]
    tensors = [graph.tensors[n] for each in graph.operators if len(each.inputs) == 3 for n in each.inputs[1:]]
    groups, changed = [group for group in model.network.sites if group.kind.is_weight], 0
    starts = [content.index(parsed.buffers[tensor.buffer].data.tobytes()) for tensor in tensors]
    assert len(set(starts)) == len(groups)
    for trial in range(200):
        group, start, rows = groups[trial % len(groups)], starts[trial % len(groups)], X[rng.choice(len(X), 1)]
        bits = group.storage.bits
        # Every other round goes to the two highest bits, where a bias can make its sum overflow.
        site, bit = rng.integers(group.size), int(rng.integers(bits - 2 if trial // len(groups) % 2 else 0, bits))
        faulty = bytearray(content)
        faulty[start + site * bits // 8 + bit // 8] ^= 1 << bit % 8
        damage = us.Damage((us.Edit(group.name, np.array([site]), "xor", np.uint64(1 << bit)),))
        logits = model.outputs(rows, damage=damage)
        np.testing.assert_array_equal(logits, run(bytes(faulty), rows), f"{group.name}[{site}], bit {bit}")
        changed += np.any(logits != model.outputs(rows))
    assert changed > 100


def test_repair_wins_back_most_of_what_defects_cost(tiny, monkeypatch):
    monkeypatch.setattr("unscathed.training.gradient.defects._FEWEST_STEPS", 40)
    model, data = us.load(tiny / "kws_dscnn_int8.tflite"), np.load(tiny / "kws_1000.npz")
    X, y = data["X"], data["y"]
    defects = us.Damage((us.Edit("conv1.weight", np.array([641, 669]), "xor", np.uint64(0x80)),))
    repaired = us.repair(model, X[::8], y[::8], defects=defects, jobs=1)
    sound, defective, mended = (
        (each.predict(X[1::2], damage=damage) == y[1::2]).mean()
        for each, damage in ((model, None), (model, defects), (repaired, defects))
    )
    assert mended > (sound + defective) / 2 > defective
