"""What onnxruntime's quantiser makes of PyTorch modules, against onnxruntime."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import unscathed as us
from tests.formats.onnx.files import Net, export, quantise, run


def plain():
    return (3, 9, 8), nn.Sequential(
        nn.Conv2d(3, 6, (3, 2), padding=1, dilation=(1, 2)),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv2d(6, 12, 3, padding=1, groups=6),
        nn.ReLU6(),
        nn.AvgPool2d(2, 1, 1),
        nn.Conv2d(12, 4, 2, stride=2, groups=2, bias=False),
        nn.LeakyReLU(0.1),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.Flatten(),
        nn.Linear(36, 10),
        nn.Tanh(),
        nn.Linear(10, 5, bias=False),
    )


def residual():
    def forward(net, x):
        x = F.relu(net.stem((x - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.7))
        x = F.relu(x + net.inner(x))
        x = x * torch.sigmoid(net.gate(F.adaptive_avg_pool2d(x, 1)))
        x = torch.cat([x, F.hardswish(net.side(F.pad(x, (1, 0, 0, 1))))], 1)
        x = F.adaptive_avg_pool2d(x, 1)
        return net.head(x.view(x.size(0), -1))

    convolutions = {"stem": (3, 8, 3), "inner": (8, 8, 3, 1, 1), "gate": (8, 8, 1), "side": (8, 3, 2)}
    layers = {name: nn.Conv2d(*sizes) for name, sizes in convolutions.items()}
    return (3, 7, 7), Net(forward, **layers, head=nn.Linear(11, 6))


def series():
    def forward(net, x):
        x = F.avg_pool1d(F.max_pool1d(F.relu(net.conv(x)), 2), 2, 1)
        x = F.relu(net.each(x.transpose(1, 2)))[:, 1:]
        return net.head(x.reshape(x.shape[0], -1))

    return (2, 16), Net(
        forward, conv=nn.Conv1d(2, 5, 3, padding=2, dilation=2), each=nn.Linear(5, 4), head=nn.Linear(24, 3)
    )


def lenet():
    """The quantiser leaves the tanh and the pool after it as floats."""
    layers = nn.Conv2d(1, 4, 3), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(4, 4, 2), nn.Tanh()
    return (1, 8, 8), nn.Sequential(*layers, Net(lambda net, x: x.mean((2, 3))), nn.Linear(4, 8))


def curves():
    def forward(net, x):
        x = F.gelu(net.second(F.elu(net.first(x)) + x))[:, -1]
        return net.last(net.slopes(net.norm(F.hardsigmoid(F.silu(x)))))

    layers = {name: nn.Linear(6, 6) for name in ("first", "second", "last")}
    return (4, 6), Net(forward, **layers, norm=nn.BatchNorm1d(6), slopes=nn.PReLU(6))


def made(build, folder, samples=60, **options):
    torch.manual_seed(0)
    shape, module = build()
    X = np.random.default_rng(0).normal(size=(samples, *shape)).astype(np.float32)
    return export(module, X, folder / "float.onnx", **options), X


@pytest.fixture(scope="module", params=[plain, residual, series, lenet, curves])
def exported(request, tmp_path_factory):
    return made(request.param, tmp_path_factory.mktemp("onnx"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "ActivationSymmetric": True},
        {"activations": "QUInt8", "per_channel": True},
        {"activations": "QUInt8", "weights": "QUInt8", "AddQDQPairToWeight": True},
        {"form": "QOperator", "activations": "QUInt8", "per_channel": True},
        {"form": "QOperator", "activations": "QUInt8", "weights": "QUInt8", "per_channel": True},
        {"form": "QOperator"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_file_gives_what_onnxruntime_gives(exported, options, tmp_path):
    source, X = exported
    path = quantise(source, X, tmp_path / "net.onnx", **options)
    for rounding in ("onnxruntime", "onnxruntime-int8"):
        expected = run(path, X, rounding)
        assert len(np.unique(expected)) > 20
        np.testing.assert_array_equal(us.load(path, rounding=rounding).outputs(X), expected, rounding)


def test_a_file_from_the_dynamo_exporter_gives_what_onnxruntime_gives(tmp_path):
    source, X = made(residual, tmp_path, dynamo=True)
    path = quantise(source, X, tmp_path / "net.onnx", activations="QUInt8", per_channel=True)
    np.testing.assert_array_equal(us.load(path).outputs(X), run(path, X))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_file_may_take_and_give_codes(form, tmp_path):
    source, X = made(plain, tmp_path)
    whole = quantise(source, X, tmp_path / "whole.onnx", form, activations="QUInt8")
    model = onnx.load(whole)
    first, last = next(node for node in model.graph.node if "x" in node.input), model.graph.node[-1]
    for end, node, name in (
        (model.graph.input[0], first, first.output[0]),
        (model.graph.output[0], last, last.input[0]),
    ):
        end.name, end.type.tensor_type.elem_type = name, onnx.TensorProto.UINT8
        model.graph.node.remove(node)
    onnx.save(model, path := tmp_path / "net.onnx")
    codes = np.random.default_rng(0).integers(256, size=X.shape, dtype=np.uint8)
    np.testing.assert_array_equal(us.load(path).outputs(codes), run(path, codes))
    scale, zero = (
        onnx.numpy_helper.to_array(t) for n in last.input[1:] for t in model.graph.initializer if t.name == n
    )
    np.testing.assert_array_equal(np.float32(us.load(path).outputs(X) - zero) * scale, run(whole, X))


def test_a_file_for_a_fixed_batch_takes_any_number_of_samples(tmp_path):
    source, X = made(series, tmp_path, dynamic=False)
    path = quantise(source, X, tmp_path / "net.onnx")
    np.testing.assert_array_equal(us.load(path).outputs(X[:50]), run(path, X, batch=3)[:50])


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_final_softmax_is_left_off(form, tmp_path):
    source, X = made(lambda: ((6,), nn.Sequential(nn.Linear(6, 4), nn.Softmax(1))), tmp_path)
    path = quantise(source, X, tmp_path / "net.onnx", form)
    logits = torch.from_numpy(us.load(path).outputs(X))
    np.testing.assert_allclose(logits.softmax(1), run(path, X), atol=2 / 255)


def test_sites_keep_the_layout_of_the_file(tmp_path):
    source, X = made(series, tmp_path)
    path = quantise(source, X, tmp_path / "net.onnx")
    sites = us.load(path).network.sites
    stored = {group.name: group for group in sites if not group.kind.is_signal}
    assert {name: group.shape for name, group in stored.items()} == {
        "conv1.weight": (5, 2, 1, 3),
        "conv1.bias": (5,),
        "dense1.weight": (5, 4),
        "constant1.bias": (1, 4),
        "dense2.weight": (3, 24),
        "dense2.bias": (3,),
    }
    assert all(group.flat.tobytes() in path.read_bytes() for group in sites.synapses())
