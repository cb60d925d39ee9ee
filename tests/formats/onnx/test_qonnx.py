"""What Brevitas exports, against qonnx's executor."""

import numpy as np
import pytest
import torch
from brevitas import nn as qnn
from brevitas import quant
from brevitas.export import export_onnx_qcdq, export_qonnx
from torch import nn

import unscathed as us
from tests.formats.onnx.files import Net, quietly, run, run_qonnx

KEEP = {"return_quant_tensor": True}


def residual():
    def forward(net, x):
        x = net.first(net.stem(net.quantise(x)))
        x = net.after(x.value + net.second(net.norm(net.inner(x))).value)
        return net.head(net.average(net.highest(x)).flatten(1))

    by_channel = {"weight_scaling_per_output_channel": True, "bias_quant": quant.Int16Bias}
    return (3, 8, 8), Net(
        forward,
        quantise=qnn.QuantIdentity(**KEEP),
        stem=qnn.QuantConv2d(3, 8, 3, padding=1, weight_bit_width=4, **by_channel),
        inner=qnn.QuantConv2d(8, 8, 3, padding=1, groups=2, weight_bit_width=3),
        norm=nn.BatchNorm2d(8),
        **{name: qnn.QuantReLU(bit_width=4, **KEEP) for name in ("first", "second", "after")},
        highest=nn.MaxPool2d(2),
        average=qnn.TruncAvgPool2d(2, bit_width=4),
        head=qnn.QuantLinear(32, 5, weight_bit_width=3),
    )


def binary():
    weights = {"weight_quant": quant.SignedBinaryWeightPerTensorConst, "bias": False}
    return (2, 7, 7), nn.Sequential(
        qnn.QuantIdentity(bit_width=5),
        qnn.QuantConv2d(2, 6, 2, **weights),
        nn.BatchNorm2d(6),
        qnn.QuantIdentity(act_quant=quant.SignedBinaryActPerTensorConst),
        nn.MaxPool2d(2),
        qnn.QuantConv2d(6, 7, 3, padding=1, **weights),
        nn.BatchNorm2d(7),
        qnn.QuantIdentity(act_quant=quant.SignedBinaryActPerTensorConst),
        nn.Flatten(),
        qnn.QuantLinear(63, 4, **weights),
        nn.BatchNorm1d(4),
    )


def series():
    return (2, 12), nn.Sequential(
        qnn.QuantIdentity(act_quant=quant.ShiftedUint8ActPerTensorFloat),
        qnn.QuantConv1d(2, 4, 3, padding=1, weight_quant=quant.ShiftedUint8WeightPerTensorFloat),
        nn.MaxPool1d(2),
        qnn.QuantReLU(bit_width=3),
        nn.Flatten(),
        qnn.QuantLinear(24, 9, weight_bit_width=2),
        qnn.QuantTanh(bit_width=6),
        nn.Dropout(),
        qnn.QuantLinear(9, 3, output_quant=quant.Int8ActPerTensorFloat),
    )


def convolution_last():
    last = qnn.QuantConv1d(2, 3, 3, weight_scaling_per_output_channel=True)
    return (2, 6), nn.Sequential(qnn.QuantIdentity(), last, nn.BatchNorm1d(3), nn.Flatten(), nn.BatchNorm1d(12))


def trained(build):
    """Brevitas takes its scales from batches that it sees. Some batch norms are made to fall."""
    torch.manual_seed(0)
    shape, module = build()
    X = np.random.default_rng(0).normal(size=(60, *shape)).astype(np.float32)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.normal_(layer.weight)
            nn.init.normal_(layer.bias, std=0.3)
    with quietly():
        module(torch.from_numpy(X))
    return module.eval(), X


def from_brevitas(build, path):
    module, X = trained(build)
    with quietly():
        export_qonnx(module, torch.from_numpy(X[:1]), export_path=str(path), dynamo=False)
    return path


@pytest.mark.parametrize("build", [residual, binary, series, convolution_last])
def test_a_file_gives_what_the_executor_gives(build, tmp_path):
    path = from_brevitas(build, tmp_path / "net.onnx")
    X = np.random.default_rng(1).normal(size=(60, *build()[0])).astype(np.float32)
    expected = run_qonnx(path, X)
    assert len(np.unique(expected)) > 20
    # The executor sums the last layer in float32, and its errors are far below one step of that sum.
    np.testing.assert_allclose(us.load(path).outputs(X).reshape(expected.shape), expected, 0, 2e-6)


def test_a_first_layer_without_a_quantiser_takes_pixels(tmp_path):
    def build():
        pool = qnn.TruncAdaptiveAvgPool2d(1)
        layers = qnn.QuantConv2d(3, 6, 3), qnn.QuantReLU(bit_width=4, **KEEP), pool, nn.Flatten(), qnn.QuantLinear(6, 9)
        return (3, 6, 6), nn.Sequential(*layers)

    path, pixels = (
        from_brevitas(build, tmp_path / "net.onnx"),
        np.random.default_rng(0).integers(256, size=(40, 3, 6, 6)),
    )
    expected = run_qonnx(path, np.float32(pixels / 255))
    np.testing.assert_allclose(us.load(path, inputs="pixels").outputs(pixels), expected, 0, 2e-6)


def test_narrow_codes_in_standard_onnx_give_what_onnxruntime_gives(tmp_path):
    layers = qnn.QuantLinear(6, 9, weight_bit_width=4, bias=False), qnn.QuantReLU(bit_width=4), qnn.QuantLinear(9, 3)
    module, X = trained(lambda: ((6,), nn.Sequential(qnn.QuantIdentity(), *layers)))
    with quietly():
        export_onnx_qcdq(module, torch.from_numpy(X), export_path=str(path := tmp_path / "net.onnx"), dynamo=False)
    np.testing.assert_allclose(us.load(path).outputs(X), run(path, X), 0, 2e-6)


@pytest.mark.parametrize("name", ["TFC_1W1A", "TFC_2W2A"])
def test_finn_s_classifiers_give_just_what_the_executor_gives(name, outside_data):
    path, pixels = outside_data / "tiny" / f"{name}.onnx", np.load(outside_data / "tiny/mnist_1000.npz")["X"]
    expected = run_qonnx(path, pixels[:, None] / np.float32(255))
    model = us.load(path, inputs="pixels")
    np.testing.assert_array_equal(model.outputs(pixels), expected)
    assert model.bits == int(name[4]) * (784 * 64 + 2 * 64 * 64 + 64 * 10)
