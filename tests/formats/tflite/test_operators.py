"""Small random TFLite files, with every operator and option, against the four runtimes."""

import numpy as np
import pytest

import unscathed as us
from tests.formats.tflite.files import RUNTIMES, File, run, without_softmax

IMAGE = (7, 6, 4)


def convolutions(f):
    x = f.conv(0, 9, (3, 2), (2, 1), fused="RELU")
    x = f.conv(x, 6, (2, 2), padding="VALID", dilation=(1, 2), per_channel=False, fused="RELU_N1_TO_1")
    return f.conv(x, 4, (3, 3), dilation=(2, 1), fused="RELU6", out=(0.06, -90))


def depthwise(f):
    x = f.conv(0, 12, (3, 3), depthwise=True)
    x = f.conv(x, 24, (2, 3), (2, 2), depthwise=True, fused="RELU6")
    return f.conv(x, 24, (2, 1), padding="VALID", dilation=(2, 1), depthwise=True, per_channel=False)


def dense(f):
    x = f.dense(0, 9, keep=True, per_channel=True, fused="RELU")
    return f.dense(f.dense(x, 30, bias=False), 11)


def arithmetic(f):
    x = f.binary("ADD", f.conv(0, 4), 0, "RELU")
    x = f.binary("SUB", f.binary("MUL", x, f.constant((4,)), out=(0.07, 5)), f.constant((1, 7, 1, 4)))
    gate = f.unary("LOGISTIC", f.mean(x, keep=True), (1 / 256, -128))
    return f.binary("ADD", f.constant((4,)), f.binary("MUL", x, gate), "RELU6")


def pools(f):
    x = f.pool(0, "AVERAGE_POOL_2D", (3, 4), (1, 1), "SAME")
    x = f.pool(x, "MAX_POOL_2D", (2, 3), (2, 1), "SAME", "RELU")
    return f.pool(x, "AVERAGE_POOL_2D", (2, 2), (1, 2), fused="RELU6")


def highest(f):
    return f.move("REDUCE_MAX", [0, f.numbers([1, 2])], (4,), "ReducerOptions")


def moves(f):
    x = f.pad(f.transpose(0, (3, 1, 2)), [(0, 1), (2, 0), (1, 1)])
    x = f.concatenate([x, f.pool(x, "MAX_POOL_2D", (2, 2), padding="SAME")], -1)
    x = f.move("SLICE", [x, f.numbers([0, 1, 0, 2]), f.numbers([1, 3, -1, 9])], (3, 9, 9))
    ends = f.numbers([0, 1, 5, -7]), f.numbers([1, 2, 9, 0]), f.numbers([1, 1, 2, 3])
    x = f.move("STRIDED_SLICE", [x, *ends], (5, 3), "StridedSliceOptions", beginMask=4, endMask=8, shrinkAxisMask=2)
    x = f.move("EXPAND_DIMS", [x, f.numbers([1])], (1, 5, 3))
    fill = f.tensor([1], "INT8", *f.quantisation(x), data=[77])
    x = f.move("PADV2", [x, f.numbers([(0, 0), (0, 0), (1, 0), (0, 0)]), fill], (1, 6, 3))
    return f.dense(f.reshape(f.move("SQUEEZE", [x], (6, 3), "SqueezeOptions", squeezeDims=[1]), (18,)), 5)


def rows_of_one_sample(f):
    """Converters put a sample's time steps on the first axis, in front of a dense layer."""
    rows = f.operator("RESHAPE", [0, f.numbers([42, 4])], f.tensor((42, 4), "INT8", *f.quantisation(0)))
    x = f.dense(rows, 3)
    f.graph.tensors[x].shape = [42, 3]
    return f.reshape(x, (126,))


def computed_shape(f):
    """Keras flattens a batch of any size so."""
    shape = f.operator("SHAPE", [0], f.tensor((4,), "INT32"), "ShapeOptions", outType=2)
    inputs = [shape, f.numbers([0]), f.numbers([1]), f.numbers([1])]
    batch = f.operator("STRIDED_SLICE", inputs, f.tensor((), "INT32"), "StridedSliceOptions", shrinkAxisMask=1)
    shape = f.operator("PACK", [batch, f.numbers(168)], f.tensor((2,), "INT32"), "PackOptions", valuesCount=2)
    return f.dense(f.move("RESHAPE", [0, shape], (168,)), 5)


def uint8_ends(f):
    f.graph.tensors[0].type, f.graph.tensors[0].quantization.zeroPoint = 3, [131]
    return f.unary("QUANTIZE", f.conv(f.unary("QUANTIZE", 0), 16), (0.05, 120), "UINT8")


GRAPHS = {
    **{each.__name__: each for each in (convolutions, depthwise, dense, arithmetic, pools, highest, moves)},
    "rows of one sample": rows_of_one_sample,
    "computed shape": computed_shape,
    "uint8 ends": uint8_ends,
    "groups": lambda f: f.conv(0, 6, groups=2),
    "mean": lambda f: f.mean(f.conv(0, 19), out=(0.01, 3)),
    "mean that keeps its axes": lambda f: f.mean(x := f.conv(0, 19), keep=True, out=f.quantisation(x)),
    "mean of a series": lambda f: f.mean(f.reshape(0, (42, 4)), (1,)),
    "mean of columns": lambda f: f.mean(0, (2,)),
    "mean of channels": lambda f: f.mean(0, (-1,)),
    "softmax": lambda f: f.unary("SOFTMAX", f.dense(0, 5), (1 / 256, -128), options="SoftmaxOptions", beta=1.0),
    **{name: lambda f, name=name: f.unary(name, 0) for name in ("QUANTIZE", "RELU", "RELU6", "HARD_SWISH")},
    "QUANTIZE to a coarser scale": lambda f: f.unary("QUANTIZE", 0, (0.19, 0)),
    "LEAKY_RELU": lambda f: f.unary("LEAKY_RELU", 0, options="LeakyReluOptions", alpha=0.2),
    "TANH": lambda f: f.unary("TANH", 0, (1 / 128, 0)),
}


def same_as_runtimes(content, X, path, runtimes=RUNTIMES):
    path.write_bytes(content)
    for name in runtimes:
        expected = run(without_softmax(content), X, name).reshape(len(X), -1)
        assert len(np.unique(expected)) > 1
        # Runtimes dequantise with errors of their own, which are far below one code.
        found = us.load(path, rounding=name).outputs(X).reshape(len(X), -1)
        np.testing.assert_allclose(found, expected, 0, 1e-5, err_msg=name)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_file_gives_what_each_runtime_gives(graph, seed, tmp_path):
    file = File(IMAGE, seed)
    GRAPHS[graph](file)
    X = file.codes(40)
    same_as_runtimes(file.content(), X.view(np.uint8) if graph == "uint8 ends" else X, tmp_path / "net.tflite")


def test_floats_are_quantised_as_each_runtime_does_even_halfway_between_codes(tmp_path):
    file = File((64,), dtype="FLOAT32")
    codes = file.unary("QUANTIZE", 0)
    file.unary("DEQUANTIZE", file.dense(codes, 20), dtype="FLOAT32")
    X = np.float32(np.arange(-320, 320).reshape(10, 64) / 2 * file.quantisation(codes)[0])
    same_as_runtimes(file.content(), X, tmp_path / "net.tflite")


def test_sums_overflow_as_in_each_runtime(tmp_path):
    file = File(IMAGE)
    file.conv(0, 8, out=(1e-5, 3))
    bias = [2**31 - 50, -(2**31) + 50, 2**30, -(2**30), 2**29, 2**24 + 1, 2**31 - 30_000, 0]
    file.model.buffers[-1].data = np.array(bias, np.int32).view(np.uint8)
    same_as_runtimes(file.content(), file.codes(40), tmp_path / "net.tflite")


def test_layers_are_named_by_kind_and_sites_keep_the_layout_of_the_file(tmp_path):
    file = File(IMAGE)
    x = file.binary("ADD", file.conv(file.conv(0, 4), 4, depthwise=True), 0)
    file.dense(file.pool(file.conv(x, 5, (1, 2)), "MAX_POOL_2D", (7, 6)), 3)
    (path := tmp_path / "named.bin").write_bytes(file.content())
    sites = us.load(path).network.sites
    assert {group.name: group.shape for group in sites.synapses()} == {
        "conv1.weight": (4, 3, 3, 4),
        "depthwise1.weight": (1, 3, 3, 4),
        "conv2.weight": (5, 1, 2, 4),
        "dense1.weight": (3, 5),
    }
    assert all(group.flat.tobytes() in file.content() for group in sites.synapses())
    assert "add1" in sites and "maxpool1" in sites


def test_a_single_output_is_real_so_that_its_sign_decides(tmp_path):
    file = File((6,))
    file.dense(0, 1, out=(0.05, 60))
    (path := tmp_path / "net.tflite").write_bytes(file.content())
    codes = run(file.content(), X := file.codes(50))
    np.testing.assert_array_equal(us.load(path, outputs="codes").outputs(X), codes)
    np.testing.assert_array_equal(us.load(path, classes=["no", "yes"]).predict(X) == "yes", codes[:, 0] > 60)
