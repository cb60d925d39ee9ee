"""A TFLite file as a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from unscathed.formats.graphs.builder import GraphBuilder, refuse_unsupported
from unscathed.formats.graphs.options import FileGraph, GraphOptions
from unscathed.formats.tflite.file import FileOperator, FileTensor, TfliteFile, within_file
from unscathed.formats.tflite.operators import OPERATORS, OperatorReader, codes_of, quantisation
from unscathed.formats.tflite.runtimes import RUNTIMES
from unscathed.models.model import Model
from unscathed.support.errors import InputError, listing

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_SOFTMAXES = ("SOFTMAX", "LOG_SOFTMAX")
_CONVERT = "Convert it with full-integer quantisation to int8."


def read_tflite(path: Path, options: GraphOptions) -> Model:
    content = path.read_bytes()
    with within_file():
        found, _ = graph_of(TfliteFile(content), options.rule(list(RUNTIMES)))
    return options.model(replace(found, graph=replace(found.graph, file=np.frombuffer(content, np.uint8))))


def graph_of(file: TfliteFile, rounding: str) -> tuple[FileGraph, dict[str, FileTensor]]:
    """A file's graph, and the constant behind each group of stored sites."""
    if len(file.inputs) != 1 or len(file.outputs) != 1 or None in file.inputs + file.outputs:
        raise InputError(
            f"it has {len(file.inputs)} inputs and {len(file.outputs)} outputs, and one of each is supported."
        )
    (first,), (last,), operators = file.inputs, file.outputs, _needed(file)
    builder, takes_floats, gives_floats = GraphBuilder(first.shape), first.type == "FLOAT32", last.type == "FLOAT32"
    if takes_floats and operators and operators[0].name == "QUANTIZE" and operators[0].inputs == [first]:
        first = operators.pop(0).outputs[0]
    operators, last = _up_to_logits(operators, last)
    _check_supported(operators)
    reader = OperatorReader(builder, RUNTIMES[rounding])
    reader.known[first.number] = builder.start(codes_of(first), *reader.runtime.input(quantisation(first).scale))
    for operator in operators:
        try:
            with np.errstate(all="ignore"):
                reader.read(operator)
        except InputError as error:
            raise InputError(f"operator {file.operators.index(operator)} ({operator.name}): {error}") from error
    scale, zero = quantisation(last)
    dequantising = (("subtract", zero), ("multiply", scale))
    graph = builder.finish(reader.computed(last), dequantising if gives_floats else (), {"rounding": rounding})
    found = FileGraph(
        format="tflite",
        graph=graph,
        dequantising=dequantising,
        channels_first=False,
        takes_floats=takes_floats,
        assumptions=builder.assumptions,
    )
    return found, reader.stored


def _needed(file: TfliteFile) -> list[FileOperator]:
    """The operators that the output depends on, without those that only work out a reshape's shape."""
    wanted, operators = {file.outputs[0].number}, []
    for operator in reversed(file.operators):
        if any(output and output.number in wanted for output in operator.outputs):
            inputs = operator.inputs[:1] if operator.name in _RESHAPES else operator.inputs
            wanted.update(tensor.number for tensor in inputs if tensor)
            operators.append(operator)
    return operators[::-1]


def _up_to_logits(operators: list[FileOperator], last: FileTensor) -> tuple[list[FileOperator], FileTensor]:
    """Leave off a final dequantisation, and a final softmax with whatever converts or reshapes its result."""
    end, tensor = len(operators), last
    for place in reversed(range(len(operators))):
        operator = operators[place]
        if operator.outputs != [tensor] or not operator.inputs or (tensor := operator.inputs[0]) is None:
            break
        if operator.name in _SOFTMAXES:
            if operator.name == "SOFTMAX" and not operator.options("SoftmaxOptions").Beta() > 0:
                raise InputError("its softmax has a beta that is not positive, so it does not keep the order.")
            end, last = place, tensor
        elif operator.name == "DEQUANTIZE" and end == place + 1:
            end, last = place, tensor
        elif operator.name not in ("QUANTIZE", "DEQUANTIZE", *_RESHAPES):
            break
    return operators[:end], last


def _check_supported(operators: list[FileOperator]) -> None:
    for operator in (each for each in operators if each.name in _WEIGHTED and None not in each.inputs[:2]):
        match [tensor.type for tensor in operator.inputs[:2]]:
            case ["FLOAT32" | "FLOAT16", "INT8" | "UINT8" | "INT4"]:
                raise InputError(f"it is a hybrid model, with integer weights but float activations. {_CONVERT}")
            case ["FLOAT32" | "FLOAT16", _]:
                raise InputError(f"it is a float model: its {operator.name} computes with floats. {_CONVERT}")
            case ["INT16", _]:
                raise InputError(f"it has int16 activations, and only int8 ones are supported. {_CONVERT}")
    names = dict.fromkeys(operator.name for operator in operators if operator.name not in OPERATORS)
    inside = [*_SOFTMAXES, "DEQUANTIZE"]
    refuse_unsupported([f"{name} before the end" if name in inside else name for name in names])
    for operator in operators:
        if len(operator.outputs) != 1:
            raise InputError(f"its {operator.name} has {len(operator.outputs)} outputs, so it is damaged.")
        # A model may take and give uint8, and convert at its ends.
        allowed = {"INT8", "UINT8"} if operator.name == "QUANTIZE" else {"INT8"}
        types = {tensor.type for tensor in (*operator.inputs[:1], *operator.outputs) if tensor}
        if others := sorted(types - allowed):
            raise InputError(f"its {operator.name} works on {listing(others).lower()} activations. {_CONVERT}")
