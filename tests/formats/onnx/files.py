"""PyTorch modules as quantised ONNX files, and the runtimes that say what such a file computes."""

import logging
import warnings
from contextlib import contextmanager

import numpy as np
import onnxruntime
import torch
from llvmlite.binding import get_host_cpu_features
from onnxruntime import quantization
from torch import nn


class Net(nn.Module):
    """A module from its layers and a function of itself and its input."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


@contextmanager
def quietly():
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def export(module, X, path, dynamic=True, dynamo=False):
    with quietly():
        axes = {"x": {0: "batch"}} if dynamic else None
        arguments = (torch.from_numpy(X[:3]),)
        torch.onnx.export(
            module.eval(), arguments, path, input_names=["x"], dynamic_axes=axes, dynamo=dynamo, verbose=False
        )
    return path


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, X):
        self.batches = ({"x": X[start : start + 3]} for start in range(0, 12, 3))

    def get_next(self):
        return next(self.batches, None)


def quantise(source, X, path, form="QDQ", activations="QInt8", weights="QInt8", per_channel=False, **extra):
    with quietly():
        quantization.quantize_static(
            source,
            path,
            Calibration(X),
            quantization.QuantFormat[form],
            per_channel=per_channel,
            # Without VNNI, onnxruntime lets pairs of products saturate at 16 bits, which 7-bit weights cannot reach.
            reduce_range=not get_host_cpu_features().get("avx512vnni"),
            activation_type=quantization.QuantType[activations],
            weight_type=quantization.QuantType[weights],
            extra_options=extra,
        )
    return path


def run(path, X, rounding="onnxruntime", batch=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.add_session_config_entry("session.qdqisint8allowed", str(int(rounding == "onnxruntime-int8")))
    session = onnxruntime.InferenceSession(path, options)
    name, batch = session.get_inputs()[0].name, batch or len(X)
    parts = [session.run(None, {name: X[start : start + batch]})[0] for start in range(0, len(X), batch)]
    return np.concatenate(parts).reshape(len(X), -1)


def run_qonnx(path, X):
    """The executor starts a session for each node, so all samples go through it as one batch."""
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx
    from qonnx.transformation.change_batchsize import ChangeBatchSize
    from qonnx.transformation.infer_shapes import InferShapes
    from qonnx.util.cleanup import cleanup_model

    with quietly():
        model = cleanup_model(ModelWrapper(str(path))).transform(ChangeBatchSize(len(X))).transform(InferShapes())
        (outputs,) = execute_onnx(model, {model.graph.input[0].name: X}).values()
    return outputs.reshape(len(X), -1)
