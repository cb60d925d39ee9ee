"""An ONNX file as a model."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.codes import Codes
from unscathed.formats.graphs.builder import CodedTensor, GraphBuilder, refuse_unsupported
from unscathed.formats.graphs.options import FileGraph, GraphOptions
from unscathed.formats.onnx.constants import RESHAPES
from unscathed.formats.onnx.file import QONNX_OPERATORS, OnnxFile, OnnxNode
from unscathed.formats.onnx.formulas import FloatInput
from unscathed.formats.onnx.operators import KNOWN, NodeReader
from unscathed.formats.onnx.reals import Dequantised, RealTensor
from unscathed.models.model import Model
from unscathed.support import limits
from unscathed.support.errors import InputError

_SOFTMAXES = ("Softmax", "LogSoftmax", "QLinearSoftmax")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_HYBRID = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulNBits")
_REMEDY = "Quantise it with onnxruntime's quantize_static, or export it from Brevitas."


def read_onnx(path: Path, options: GraphOptions) -> Model:
    file = OnnxFile(path)
    nodes, output = _up_to_logits(file.nodes, file.output)
    nodes = _needed(nodes, output)
    operators = dict.fromkeys(node.operator for node in nodes)
    is_qonnx = not operators.keys().isdisjoint(QONNX_OPERATORS)
    _check_supported(list(operators))
    rounding = options.rule(["qonnx"] if is_qonnx else ["onnxruntime", "onnxruntime-int8"])
    builder = GraphBuilder(file.shape)
    reader = NodeReader(builder, _held_as_uint8(nodes, output) if rounding == "onnxruntime" else set())
    with np.errstate(all="ignore"):
        last = _run(reader, nodes, {**file.constants, file.input: _input(file, builder, options)}).get(output)
    if not isinstance(last, CodedTensor | RealTensor):
        raise InputError("its output does not depend on its input.")
    tensor, steps = last.as_output(builder) if isinstance(last, RealTensor) else (last, ())
    has_codes = isinstance(last, RealTensor) and isinstance(last.formula, Dequantised) and not last.steps
    found = FileGraph(
        format="qonnx" if is_qonnx else "onnx",
        graph=builder.finish(tensor, steps, {"rounding": rounding}),
        dequantising=steps if has_codes else None,
        channels_first=True,
        takes_floats=file.type == np.float32,
        assumptions=builder.assumptions,
    )
    return options.model(found)


def _input(file: OnnxFile, builder: GraphBuilder, options: GraphOptions) -> CodedTensor | RealTensor:
    if file.type == np.float32 and _has_input_quantiser(file):
        return RealTensor.of(FloatInput(builder.input_shape))
    if file.type == np.float32:
        if options.inputs != "pixels":
            raise InputError(
                "its first layer takes floats that are not quantised. Give the model a quantiser there or, if those "
                "are 8-bit pixels divided by 255, say so with --set inputs=pixels (inputs= in Python)."
            )
        step = np.float32(1 / 255)
        return RealTensor.of(Dequantised(builder.start(Codes(0, 255), [("divide", step)], "even"), step))
    if file.type not in (np.int8, np.uint8):
        raise InputError(f"its input is {file.type}, and float32, int8 and uint8 are supported.")
    return builder.start(Codes(np.iinfo(file.type).min, np.iinfo(file.type).max))


def _has_input_quantiser(file: OnnxFile) -> bool:
    floats = {file.input}
    for node in (each for each in file.nodes if not floats.isdisjoint(each.inputs)):
        if node.operator in ("Conv", "Gemm", "MatMul"):
            return False
        if node.operator not in ("QuantizeLinear", "Shape", *QONNX_OPERATORS):
            floats.update(node.outputs[:1])
    return True


def _run(reader: NodeReader, nodes: list[OnnxNode], values: dict[str, Any]) -> dict[str, Any]:
    computed = 0
    for node in nodes:
        where = f"{node.operator} {node.name!r}" if node.name else node.operator
        try:
            if absent := [name for name in node.inputs if name and name not in values]:
                raise InputError(f"it reads {absent[0][:80]!r}, which no node before it gives as its first output.")
            result = values[node.outputs[0]] = reader.read(node, [values[n] if n else None for n in node.inputs])
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise InputError(f"{where} has inputs or settings that do not fit it, so the file is damaged.") from error
        computed += np.size(result if isinstance(result, np.ndarray) else getattr(result, "values", 0))
        limits.check_limit("the size of its computed constants", computed, limits.WEIGHTS // 2)
    return values


def _up_to_logits(nodes: list[OnnxNode], output: str) -> tuple[list[OnnxNode], str]:
    """Leave off a final softmax, with whatever converts or reshapes its result."""
    name = output
    for node in reversed(nodes):
        if node.outputs[:1] != (name,):
            continue
        if node.operator in _SOFTMAXES and node.inputs and node.attributes.get("axis") != 0:
            if node.operator != "QLinearSoftmax":
                return nodes, node.inputs[0]
            logits = replace(node, operator="DequantizeLinear", inputs=node.inputs[:3], attributes={})
            return [logits if each is node else each for each in nodes], name
        if node.operator not in (*_CONVERSIONS, *RESHAPES, "Identity") or not node.inputs:
            break
        name = node.inputs[0]
    return nodes, output


def _needed(nodes: list[OnnxNode], output: str) -> list[OnnxNode]:
    wanted, needed = {output}, []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(filter(None, node.inputs))
            needed.append(node)
    return needed[::-1]


def _check_supported(operators: list[str]) -> None:
    if hybrid := [name for name in operators if name in _HYBRID]:
        raise InputError(f"it is a hybrid model, with integer weights but float activations ({hybrid[0]}). {_REMEDY}")
    if not any("Quant" in name or name.startswith(("QLinear", "QGemm")) or "." in name for name in operators):
        raise InputError(f"it is a float model. {_REMEDY} For faults in floats, give the PyTorch module.")
    unknown = [name for name in operators if name not in KNOWN]
    refuse_unsupported([f"{name} before the end" if name in _SOFTMAXES else name for name in unknown])


def _held_as_uint8(nodes: list[OnnxNode], output: str) -> set[str]:
    """On x86-64, onnxruntime turns an int8 tensor into uint8 where one operator alone reads it."""
    readers: dict[str, list[OnnxNode]] = defaultdict(list)
    for node in (each for each in nodes if each.operator != "Shape"):
        for name in node.inputs:
            readers[name].append(node)
    lifted = set()
    for name in (node.outputs[0] for node in nodes if node.operator == "QuantizeLinear"):
        if [node.operator for node in readers[name]] == ["DequantizeLinear"]:
            floats = readers[name][0].outputs[0]
            if len(readers[floats]) + (floats == output) == 1:
                lifted.add(name)
    return lifted
