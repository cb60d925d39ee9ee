"""ONNX files that cannot be run, and weights in a file of their own."""

import numpy as np
import onnx
import pytest
from brevitas import nn as qnn
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import unscathed as us
from tests.formats.damaged import read_or_refused
from tests.formats.onnx import test_qonnx
from tests.formats.onnx.files import Net, quantise, quietly
from tests.formats.onnx.test_onnxruntime import made, residual, series
from tests.formats.onnx.test_qonnx import from_brevitas


def small(*after):
    return lambda: ((6,), nn.Sequential(nn.Linear(6, 5), *after, nn.Linear(5, 3)))


def refused(path, words, **options):
    with pytest.raises(us.InputError, match=words):
        us.load(path, **options)


def test_other_kinds_of_model_are_named(tmp_path):
    (source, X), path = made(small(), tmp_path), tmp_path / "net.onnx"
    refused(source, "it is a float model")
    with quietly():
        quantize_dynamic(source, path)
    refused(path, "it is a hybrid model")
    refused(quantise(source, X, path, activations="QInt16"), "int16 activations")
    refused(quantise(source, X, path), 'rounding rule for this file "xnnpack"', rounding="xnnpack")


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (small(nn.LayerNorm(5)), "it uses LayerNormalization, which"),
        (small(nn.Softmax(1)), "Softmax before the end"),
        (lambda: ((4, 4), Net(lambda net, x: net.one(x) @ x, one=nn.Linear(4, 4))), "multiplies by activations"),
        (
            lambda: ((4,), Net(lambda net, x: net.one(x - x.mean(0)), one=nn.Linear(4, 4))),
            "samples of a batch|not quantised",
        ),
        (lambda: ((4,), Net(lambda net, x: (net.one(x), x + 1), one=nn.Linear(4, 4))), "2 outputs"),
        (lambda: ((1, 4, 4), nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect")), 'mode "reflect"'),
    ],
)
def test_what_is_not_supported_is_named(build, words, tmp_path):
    refused(quantise(*made(build, tmp_path), tmp_path / "net.onnx"), words)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (lambda: [qnn.QuantLinear(6, 3)], "first layer takes floats"),
        (lambda: [qnn.QuantIdentity(), qnn.QuantLinear(6, 6), qnn.QuantLinear(6, 3)], "floats that are not quantised"),
        (lambda: [qnn.QuantIdentity(), nn.Linear(6, 3)], "its weights are floats"),
        (lambda: [qnn.QuantIdentity(bit_width=12), qnn.QuantLinear(6, 3)], "12-bit activations"),
    ],
)
def test_layers_that_brevitas_left_as_floats_are_named(layers, words, tmp_path):
    refused(from_brevitas(lambda: ((6,), nn.Sequential(*layers())), tmp_path / "net.onnx"), words)


def test_external_data_is_read_from_the_model_s_folder_alone(tmp_path):
    source, X = made(small(), tmp_path)
    whole, path = quantise(source, X, tmp_path / "whole.onnx"), tmp_path / "model" / "net.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(whole), path, save_as_external_data=True, location="net.data", size_threshold=0)
    np.testing.assert_array_equal(us.load(path).outputs(X), us.load(whole).outputs(X))
    outside = (path.parent / "net.data").rename(tmp_path / "net.data")
    refused(path, "Keep that file beside the model")
    (path.parent / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for location in ("../net.data", str(outside), "link"):
        for entry in (each for tensor in model.graph.initializer for each in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
        refused(path, "outside its own folder")


def test_a_few_bytes_cannot_ask_for_a_huge_constant(tmp_path):
    model = onnx.load(path := quantise(*made(small(), tmp_path), tmp_path / "net.onnx"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2**20, 2**20]), "sides"))
    model.graph.node.append(onnx.helper.make_node("ConstantOfShape", ["sides"], ["huge"]))
    model.graph.node.append(onnx.helper.make_node("Add", [model.graph.output[0].name, "huge"], ["sum"]))
    model.graph.output[0].name = "sum"
    onnx.save(model, path)
    refused(path, "past the limit")
    model.graph.initializer[-1].dims[:] = [2**30, 2**30]
    onnx.save(model, path)
    refused(path, "past the limit")


def example(kind, folder):
    if kind == "QONNX":
        return from_brevitas(test_qonnx.residual, folder / "whole.onnx").read_bytes()
    return quantise(*made(series if kind == "QDQ" else residual, folder), folder / "whole.onnx", kind).read_bytes()


@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "QONNX"])
def test_a_damaged_file_is_refused_or_runs(kind, tmp_path):
    read_or_refused(example(kind, tmp_path), tmp_path / "net.onnx")
