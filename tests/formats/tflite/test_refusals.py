"""TFLite files that cannot be run."""

import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import unscathed as us
from tests.formats.damaged import read_or_refused
from tests.formats.tflite.files import File
from tests.formats.tflite.test_operators import GRAPHS, IMAGE


def retyped(activations, weights):
    def change(f):
        for tensor in f.graph.tensors:
            if tensor.type == schema.TensorType.INT8:
                tensor.type = getattr(schema.TensorType, weights if tensor.buffer else activations)

    return change


def setting(find, name, value):
    return lambda f: setattr(find(f), name, value)


def huge(f):
    f.graph.tensors[0].shape = [1, 2**20, 2**20, 4]


CHANGES = {
    "it is a float model": retyped("FLOAT32", "FLOAT32"),
    "it is a hybrid model": retyped("FLOAT32", "INT8"),
    "int16 activations": retyped("INT16", "INT8"),
    "works on uint8 activations": retyped("UINT8", "UINT8"),
    "constant is int4": retyped("INT8", "INT4"),
    "it uses GELU, which": lambda f: f.unary("GELU", 1),
    "SOFTMAX before the end": lambda f: f.dense(f.unary("SOFTMAX", 1), 3),
    "2 inputs": setting(lambda f: f.graph, "inputs", [0, 1]),
    "past the limit": huge,
    "size of the layers' tables": lambda f: f.pool(
        f.pad(1, [(0, 200), (0, 200), (0, 0)]), "AVERAGE_POOL_2D", (200, 200), padding="SAME"
    ),
    "scale is not a positive": setting(lambda f: f.graph.tensors[1].quantization, "scale", [float("nan")]),
    "must be symmetric": setting(lambda f: f.graph.tensors[2].quantization, "zeroPoint", [3] * 4),
    "has 7 bytes": setting(lambda f: f.model.buffers[1], "data", np.zeros(7, np.uint8)),
    "but the file says": setting(lambda f: f.graph.tensors[1], "shape", [1, 7, 6, 5]),
    "fused activation TANH": setting(lambda f: f.graph.operators[0].builtinOptions, "fusedActivationFunction", 4),
    "samples of a batch": lambda f: f.concatenate([1, 1], 0),
}


@pytest.mark.parametrize("words", CHANGES)
def test_the_cause_is_named(words, tmp_path):
    file = File(IMAGE)
    file.conv(0, 4)
    CHANGES[words](file)
    (path := tmp_path / "net.tflite").write_bytes(file.content())
    with pytest.raises(us.InputError, match=words):
        us.load(path)


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "not a TFLite model"), (b"\x1c\0\0\0TFL3\0\0", "cut short or damaged")]
)
def test_what_is_no_model_is_refused(content, words, tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(content)
    with pytest.raises(us.InputError, match=words):
        us.load(path)


def test_an_oversized_file_is_not_read(tmp_path):
    with (path := tmp_path / "net.tflite").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(us.InputError, match="past the limit"):
        us.load(path)


@pytest.mark.parametrize("extra", ["tflite", "onnx"])
def test_a_missing_extra_is_named(extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    (path := tmp_path / f"net.{extra}").write_bytes(b"\0\0\0\0TFL3" if extra == "tflite" else b"")
    with pytest.raises(us.InputError, match=f'the "{extra}" extra'):
        us.load(path)


@pytest.mark.parametrize("graph", ["depthwise", "arithmetic", "pools", "moves"])
def test_a_damaged_file_is_refused_or_runs(graph, tmp_path):
    file = File(IMAGE)
    GRAPHS[graph](file)
    read_or_refused(file.content(), tmp_path / "net.tflite")
