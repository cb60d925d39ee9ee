"""A model from a TFLite or an ONNX file with a user's data, in result folders, and in other processes."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch import nn

import unscathed as us
from tests.formats.onnx.files import quantise
from tests.formats.onnx.test_onnxruntime import made, plain
from tests.formats.onnx.test_qonnx import binary, from_brevitas
from tests.formats.tflite.files import File, run
from unscathed.cli import main
from unscathed.report import answers, scans

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 5, 3), np.uint8)
CODES = (PIXELS - 128).view(np.int8)
FLAT = CODES.reshape(12, -1)


def written(folder, scale):
    file = File(PIXELS.shape[1:], quantisation=(scale, -128))
    file.dense(file.conv(0, 4, out=(scale, 0)), 5, out=(scale, 0))
    (path := folder / "net.tflite").write_bytes(file.content())
    return path


@pytest.fixture
def path(tmp_path):
    """A model that was trained on pixels from 0 to 1."""
    return written(tmp_path, 1 / 255)


@pytest.mark.parametrize(
    ("X", "options"),
    [
        (CODES, {}),
        (CODES.astype(np.int64), {}),
        (PIXELS / 255, {}),
        (PIXELS, {"inputs": "pixels"}),
        (PIXELS.astype(np.float32), {"inputs": "pixels"}),
        (CODES.astype(float), {"inputs": "codes"}),
        (CODES.transpose(0, 3, 1, 2), {"layout": "NCHW"}),
        (CODES.transpose(0, 3, 1, 2).reshape(12, -1), {"layout": "NCHW"}),
        (pd.DataFrame(FLAT), {"layout": "NHWC", "inputs": "codes"}),
    ],
)
def test_each_form_of_the_same_images_gives_the_same(X, options, path):
    np.testing.assert_array_equal(us.load(path, **options).outputs(X), run(path.read_bytes(), CODES))


@pytest.mark.parametrize(
    ("X", "options", "words"),
    [
        (PIXELS, {}, "these cannot be"),
        (PIXELS // 2, {}, "these cannot be"),
        (PIXELS.astype(np.float32), {}, "far outside"),
        (CODES.astype(float), {}, "could be codes"),
        ((PIXELS > 127).astype(np.int64), {}, "could be either"),
        (PIXELS / 255 / 255, {}, "a few codes"),
        (CODES.transpose(0, 3, 1, 2), {}, "layout=NCHW"),
        (CODES.transpose(0, 2, 1, 3), {}, "takes samples of shape"),
        (CODES, {"layout": "NCHW"}, "in NCHW, samples have shape"),
        (FLAT, {}, "in which order their pixels come"),
        (PIXELS / 255, {"inputs": "codes"}, "codes run from -128 to 127"),
        (PIXELS / 255, {"inputs": "pixels"}, "pixels run from 0 to 255"),
        (CODES * np.nan, {}, "NaN"),
    ],
)
def test_data_that_could_be_misread_is_refused(X, options, words, path):
    with pytest.raises(us.InputError, match=words):
        us.load(path, **options).outputs(X)


def test_a_model_trained_on_raw_pixels_takes_them_as_floats(tmp_path):
    path = written(tmp_path, 1.0)
    expected = run(path.read_bytes(), CODES)
    np.testing.assert_array_equal(us.load(path).outputs(PIXELS.astype(float)), expected)
    np.testing.assert_array_equal(us.load(path, inputs="real").outputs(PIXELS), expected)
    with pytest.raises(us.InputError, match="a few codes"):
        us.load(path).outputs(PIXELS / 255)


def test_raw_colours_are_not_taken_for_the_codes_of_normalised_ones(tmp_path):
    source, X = made(lambda: ((3, 6, 5), nn.Conv2d(3, 2, 3)), tmp_path)
    path = quantise(source, X, tmp_path / "net.onnx", activations="QUInt8")
    with pytest.raises(us.InputError, match="not yet normalised"):
        us.load(path).outputs(PIXELS.transpose(0, 3, 1, 2))
    with pytest.raises(us.InputError, match="layout=NHWC"):
        us.load(path).outputs(X.transpose(0, 2, 3, 1))
    turned = us.load(path, layout="NHWC").outputs(X.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(turned, us.load(path).outputs(X))


def test_an_autoencoders_codes_are_not_scored_against_those_of_its_input(outside_data):
    codes = np.random.default_rng(0).integers(-128, 128, (4, 640), np.int8)
    with pytest.raises(us.InputError, match="codes of its input"):
        us.sweep(us.load(outside_data / "tiny/ad_autoencoder_int8.tflite"), codes, codes, task="regression")


def test_codes_are_not_scored_against_real_targets(path):
    y = us.load(path, outputs="real").outputs(CODES)
    np.testing.assert_array_equal(y, np.float32(run(path.read_bytes(), CODES)) * np.float32(1 / 255))
    with pytest.raises(us.InputError, match="outputs=real"):
        us.sweep(us.load(path), CODES, y, task="regression", rates=[0], trials=1)


def test_a_folder_of_images_is_swept_and_the_rule_is_recorded(path, tmp_path, capsys):
    for number, (image, logits) in enumerate(zip(PIXELS, run(path.read_bytes(), CODES, "xnnpack"), strict=True)):
        (folder := tmp_path / "images" / str(logits.argmax())).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    command = f"sweep {path} {tmp_path}/images --rates 0 0.1 --trials 2 --jobs 1 --out {tmp_path}/out".split()
    command += ["--set", "classes=[0,1,2,3,4]"]
    assert main([*command, "--rounding", "xnnpack"]) == 2
    assert "layout=NCHW" in capsys.readouterr().err
    assert main([*command, "layout=NCHW", "--rounding", "xnnpack"]) == 0
    assert '"rounding": "xnnpack"' in json.dumps(json.loads((tmp_path / "out/run.json").read_text()))
    assert pd.read_csv(tmp_path / "out/summary.csv").score[0] == 1
    # Another rule is other work.
    assert main([*command, "layout=NCHW"]) == 2


@pytest.mark.parametrize("kind", ["tflite", "onnx", "qonnx"])
def test_a_model_is_the_same_when_saved_or_sent_to_a_worker(kind, path, tmp_path):
    if kind == "onnx":
        path = quantise(*made(plain, tmp_path), tmp_path / "net.onnx")
    elif kind == "qonnx":
        path = from_brevitas(binary, tmp_path / "net.onnx")
    model = us.load(path, inputs="real")
    X = np.random.default_rng(0).random((8, *model.network.graph.input.shape)) * 2 - 1
    expected = model.outputs(X)
    us.save(model, tmp_path / "net.safetensors")
    for other in (us.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(other.outputs(X), expected)
        assert other.network.settings == model.network.settings


def test_a_scan_s_page_shows_each_weight_at_its_target_and_its_index(tmp_path):
    file = File((3, 3, 2))
    file.reshape(file.conv(0, 4, padding="VALID", depthwise=True, out=(0.05, 0)), (4,))
    (path := tmp_path / "net.tflite").write_bytes(file.content())
    model, X = us.load(path), file.codes(40)
    found = us.scan(model, X, fault="bit-flip")
    (maps,) = (each.figures["maps"] for each in scans.sections(found) if each.title == "Heat maps")
    worst = found.changed["depthwise1.weight"].max(axis=-1)
    np.testing.assert_array_equal(maps.axes[0].images[0].get_array(), [worst[..., out].ravel() for out in range(4)])
    first = answers.critical_sites(found, 1).iloc[0]
    (defects := tmp_path / "fault.csv").write_text(
        f"group,index,operation,operand\n{first['group']},{first['index']},set,{first['becomes']}"
    )
    us.export(model, faulty := tmp_path / "faulty.tflite", to="tflite", damage=us.load_defects(defects))
    assert (run(faulty.read_bytes(), X).argmax(axis=1) != model.predict(X)).sum() == worst.max() > 0


def test_an_autoencoder_s_outputs_are_not_taken_for_classes(tmp_path):
    file = File((100,))
    file.dense(file.dense(0, 8), 100)
    (path := tmp_path / "net.tflite").write_bytes(file.content())
    with pytest.raises(us.InputError, match="regression"):
        us.sweep(us.load(path), file.codes(5))


def test_a_model_file_does_not_pass_for_a_tflite_file(path, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", X=CODES)
    assert main(f"protect {path} {tmp_path}/data.npz --budget 1 --out {tmp_path}/safe.tflite".split()) == 2
    assert "export --to tflite" in capsys.readouterr().err
