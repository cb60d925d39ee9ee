"""Each supported operator of an ONNX file.

A value is a constant (an array or a `QuantisedConstant`), codes (a `CodedTensor`) or floats (a `RealTensor`).
QOperator's nodes are read as what they stand for: dequantise, compute, quantise.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.codes import Codes
from unscathed.engines.integer.graph.layers import Convolution, Sliding
from unscathed.formats.graphs.builder import INPUT, CodedTensor, GraphBuilder, all_codes, reduced
from unscathed.formats.onnx.constants import FOLDED, RESHAPES, new_shape, order_of, setting
from unscathed.formats.onnx.file import QONNX_OPERATORS, OnnxNode
from unscathed.formats.onnx.formulas import Averages, JoinedTensors, PairOfTensors, WeightedSums
from unscathed.formats.onnx.moves import MOVES, as_image, move_of, reduced_axes, sliding_of
from unscathed.formats.onnx.quantisers import CodeGrid, QuantisedConstant, check_fit, linear_grid, qonnx_grid
from unscathed.formats.onnx.reals import Dequantised, RealTensor
from unscathed.support.broadcasting import narrowest
from unscathed.support.errors import InputError

f32 = np.float32
_OPERATIONS = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}


def _real(value: Any) -> RealTensor:
    if not isinstance(value, RealTensor):
        raise InputError("it takes a constant or integers, where only float activations are supported.")
    return value


def _floats(value: Any) -> np.ndarray:
    value = value.real() if isinstance(value, QuantisedConstant) else value
    if not isinstance(value, np.ndarray):
        raise InputError("it takes activations, where only a constant is supported.")
    return value


def _weights(value: Any) -> QuantisedConstant:
    if isinstance(value, np.ndarray):
        raise InputError("its weights are floats. Quantise all layers.")
    if not isinstance(value, QuantisedConstant):
        raise InputError("it multiplies by activations, and only constant weights are supported.")
    return value


class NodeReader:
    """Reads nodes in the file's order. `lifted` names the int8 tensors that onnxruntime holds as uint8."""

    def __init__(self, builder: GraphBuilder, lifted: set[str]) -> None:
        self.builder, self.lifted = builder, lifted

    def read(self, node: OnnxNode, inputs: list[Any]) -> Any:
        if node.attributes.get("training_mode") or (node.operator == "Dropout" and any(inputs[2:])):
            raise InputError("it is in training mode. Export the model after eval().")
        if node.operator in ("Identity", "Dropout"):
            return inputs[0]
        if node.operator == "Shape":
            return np.array(inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")], np.int64)
        if inputs and isinstance(inputs[0], QuantisedConstant):
            if node.operator in RESHAPES:
                return inputs[0].reshaped(new_shape(node, inputs[0].shape, *inputs[1:]))
            if node.operator == "Transpose":
                return inputs[0].transposed(order_of(node, len(inputs[0].shape)))
        if node.operator in FOLDED and not any(isinstance(each, CodedTensor | RealTensor) for each in inputs):
            return np.asarray(
                FOLDED[node.operator](node, *(each if each is None else _floats(each) for each in inputs))
            )
        if node.operator not in OPERATORS:
            raise InputError("it is supported on constants only.")
        return OPERATORS[node.operator](self, node, *inputs)

    def _codes(self, value: Any, grid: CodeGrid) -> Any:
        if isinstance(value, RealTensor):
            return value.quantised(self.builder, grid)
        check_fit(_floats(value).shape, grid)
        return grid(_floats(value)).reshape(value.shape)

    def _values(self, codes: Any, grid: CodeGrid, memory: str) -> Any:
        if isinstance(codes, np.ndarray):
            return QuantisedConstant.of(codes if codes.dtype.kind in "iu" else codes.astype(np.int8), grid, memory)
        if not isinstance(codes, CodedTensor):
            raise InputError("it dequantises what is not quantised.")
        own = replace(codes.codes, zero=grid.codes.zero)
        if codes.source == INPUT and not self.builder.layers and not self.builder.input.rounding:  # type: ignore[union-attr]
            # Only here does a file that takes integers say what they stand for.
            codes = replace(self.builder.start(own, [("divide", grid.step)], "even"), shape=codes.shape)
        codes = self.builder.lookup("requantise", codes, all_codes(own), own)
        return RealTensor.of(Dequantised(codes, grid.step, grid.kernel))

    def quantise(self, node: OnnxNode, value: Any, scale: Any, zero: Any = None) -> Any:
        kind, axis = node.attributes.get("output_dtype") or np.uint8, node.attributes.get("axis", 1)
        rank = 0 if isinstance(value, RealTensor) else len(value.shape)
        codes = self._codes(value, linear_grid(scale, zero, kind, rank, axis, node.outputs[0] in self.lifted))
        return codes.astype(kind if zero is None else zero.dtype) if isinstance(codes, np.ndarray) else codes

    def dequantise(
        self, node: OnnxNode, codes: Any, scale: Any, zero: Any = None, axis: int = 1, place: int = 0
    ) -> Any:
        if isinstance(codes, np.ndarray):
            grid = linear_grid(scale, zero, codes.dtype, codes.ndim, node.attributes.get("axis", axis))
        else:
            kind = np.int8 if isinstance(codes, CodedTensor) and codes.codes.low < 0 else np.uint8
            grid = linear_grid(scale, zero, kind, lifted=node.inputs[place] in self.lifted)
        return self._values(codes, grid, node.inputs[place])

    def qonnx_quantise(self, node: OnnxNode, value: Any, *settings: Any) -> Any:
        grid = qonnx_grid(node, *settings)
        if isinstance(value, RealTensor):
            grid.codes  # noqa: B018 (this refuses what activations cannot have)
            grid = qonnx_grid(node, *(each.reshape(-1)[0, ...] for each in settings))
        return self._values(self._codes(value, grid), grid, node.inputs[0])

    def _biased(self, sums: WeightedSums, bias: Any) -> RealTensor:
        if bias is None:
            return RealTensor.of(sums)
        if biased := sums.with_bias(bias):
            return RealTensor.of(biased)
        return RealTensor.of(sums).then("add", _floats(bias))

    def convolution(self, node: OnnxNode, value: Any, kernel: Any, bias: Any = None) -> RealTensor:
        kernel, source = _weights(kernel), _real(value).as_codes()
        _, sliding, sides = sliding_of(node, source.shape, kernel.shape[2:])
        weights, scale = (kernel if len(sides) == 2 else kernel.reshaped(as_image(kernel.shape))).weights("OIHW")
        groups, image = node.attributes.get("group", 1), self.builder.reshape(source.tensor, as_image(source.shape))
        kind = "depthwise" if groups > 1 and weights.length("I") == 1 else "conv"
        add = partial(self.builder.add, kind, Convolution, [image], weights, sliding=sliding, groups=groups)
        sums = WeightedSums(add, (source.shape[0], len(scale), *sides), -1 - len(sides), source, scale, kernel.memory)
        if isinstance(bias, QuantisedConstant):
            return self._biased(sums, bias.reshaped(sums.scale.shape))
        return self._biased(sums, None if bias is None else sums.along_channels(_floats(bias)))

    def product(self, node: OnnxNode, value: Any, matrix: Any, bias: Any = None) -> RealTensor:
        matrix, source, settings = _weights(matrix), _real(value).as_codes(), node.attributes
        if (
            settings.get("transA")
            or settings.get("alpha", 1) != 1
            or (bias is not None and settings.get("beta", 1) != 1)
        ):
            raise InputError("transA, and an alpha or a beta other than 1, are not supported.")
        weights, scale = matrix.weights("OI" if settings.get("transB") else "IO")
        add = partial(self.builder.fully_connected, source.tensor, weights)
        return self._biased(WeightedSums(add, (*source.shape[:-1], len(scale)), -1, source, scale, matrix.memory), bias)

    def arithmetic(self, node: OnnxNode, first: Any, second: Any) -> RealTensor:
        operation = _OPERATIONS[node.operator.removeprefix("QLinear")]
        turned = not isinstance(first, RealTensor)
        value, other = (_real(second), first) if turned else (first, second)
        if operation == "divide" and (turned or isinstance(other, RealTensor)):
            raise InputError("it divides by activations, which is not supported.")
        adds_first = operation == "add" and not (value.steps or value.moves)
        if adds_first and isinstance(value.formula, WeightedSums) and (biased := value.formula.with_bias(other)):
            return RealTensor.of(biased)
        if isinstance(other, QuantisedConstant) and isinstance(value.formula, Dequantised) and operation != "divide":
            grid = other.grid
            if grid.storage.bits <= 8 and narrowest(grid.scale).size == narrowest(grid.zero).size == 1:
                stored = self.builder.stored(other.values.transpose(other.order), grid.codes, value.shape)
                other = RealTensor.of(Dequantised(stored, grid.step, grid.kernel))
        if isinstance(other, RealTensor):
            return RealTensor.of(PairOfTensors(operation, *((other, value) if turned else (value, other))))
        if turned and operation == "subtract":
            return value.then("multiply", -1).then("add", _floats(other))
        return value.then(operation, _floats(other))

    def batch_norm(self, node: OnnxNode, value: Any, *constants: Any) -> RealTensor:
        gain, shift, mean, variance = (_floats(each).reshape(-1, *[1] * (len(value.shape) - 2)) for each in constants)
        gain = 1 / np.sqrt(variance + f32(node.attributes.get("epsilon", 1e-5))) * gain
        return _real(value).then("multiply", gain).then("add", shift - mean * gain)

    def clip(self, node: OnnxNode, value: Any, low: Any = None, high: Any = None) -> Any:
        low = 0 if node.operator == "Relu" else np.ravel(setting(node, "min", low, -np.inf))[0]
        high = np.ravel(setting(node, "max", high, np.inf))[0]
        if isinstance(value, CodedTensor):
            # Brevitas writes fewer than 8 bits so, between a quantiser and its dequantiser.
            return self.builder.lookup("clip", value, all_codes(value.codes).clip(low, high), value.codes)
        return _real(value).then("maximum", low).then("minimum", high)

    def activation(self, node: OnnxNode, value: Any, slope: Any = None) -> RealTensor:
        name, settings = node.operator.removeprefix("QLinear"), node.attributes
        if name == "HardSigmoid":
            line = _real(value).then("multiply", settings.get("alpha", 0.2)).then("add", settings.get("beta", 0.5))
            return line.then("maximum", 0).then("minimum", 1)
        if name in ("LeakyRelu", "PRelu"):
            return _real(value).then("relu", settings.get("alpha", 0.01) if slope is None else _floats(slope))
        if settings.get("approximate", "none") != "none":
            raise InputError("its approximation by tanh is not supported.")
        return _real(value).then(name.lower(), settings.get("alpha", 1))

    def cast(self, node: OnnxNode, value: Any) -> RealTensor:
        if node.attributes["to"] != f32:
            raise InputError(f"it casts activations to {node.attributes['to']}, and only float32 is supported.")
        if isinstance(value, RealTensor):
            return value
        codes = Codes(value.codes.low, value.codes.high)
        return RealTensor.of(Dequantised(self.builder.lookup("requantise", value, all_codes(codes), codes), f32(1)))

    def move(self, node: OnnxNode, value: Any, *given: Any) -> Any:
        if isinstance(value, CodedTensor):
            if node.operator == "Pad":
                # Integers are padded with the code 0 by default, whatever that stands for.
                pads, fill, axes, *_ = (*given, None, None, None)
                given = pads, np.array(0) if fill is None else fill, axes
            return move_of(node, value.shape, *given).apply(self.builder, value)
        return _real(value).moved(self.builder, move_of(node, value.shape, *given))

    def average_pool(self, node: OnnxNode, value: Any) -> RealTensor:
        source, values = _real(value).as_summands()
        window, sliding, sides = sliding_of(node, source.shape, node.attributes["kernel_shape"])
        image, padded = self.builder.reshape(source.tensor, as_image(source.shape)), any(sliding.padding)
        whole = window == image.shape[2:] and not padded
        if node.attributes.get("count_include_pad") and padded:
            floor = replace(node, attributes=node.attributes | {"ceil_mode": 0})
            has_zero = not image.codes.bipolar and (values is None or values[image.codes.zero - image.codes.low] == 0)
            if not has_zero or sliding != sliding_of(floor, source.shape, node.attributes["kernel_shape"])[1]:
                raise InputError("count_include_pad is not supported with ceil_mode, or where no code stands for 0.")
            widths = [(0, 0), (0, 0), sliding.padding[:2], sliding.padding[2:]]
            image = self.builder.pad(image, widths, image.codes.zero)
            sliding = Sliding(sliding.stride, dilation=sliding.dilation, channels_first=True)
        shape = (*source.shape[:2], *sides)
        return RealTensor.of(
            Averages("avgpool", source, lambda pool: pool(image, window, sliding), shape, whole, values)
        )

    def mean(self, node: OnnxNode, value: Any, given: Any = None) -> RealTensor:
        source, values = _real(value).as_summands()
        axes, keep = reduced_axes(node, len(source.shape), given)
        kind, over = (
            "mean" if node.operator == "ReduceMean" else "avgpool",
            partial(self.builder.reduce, source.tensor, axes, keep),
        )
        return RealTensor.of(Averages(kind, source, over, reduced(source.shape, axes, keep), True, values))

    def concatenate(self, node: OnnxNode, *parts: Any) -> Any:
        axis = node.attributes["axis"]
        if all(isinstance(part, CodedTensor) for part in parts):
            return self.builder.concatenate(parts, axis)
        sources = [_real(part).formula for part in parts if not (_real(part).steps or part.moves)]
        grids = {(each.tensor.codes, each.scale) if isinstance(each, Dequantised) else None for each in sources}
        if len(sources) == len(parts) and len(grids) == 1 and None not in grids:
            tensor = self.builder.concatenate([part.formula.tensor for part in parts], axis)
            return RealTensor.of(replace(parts[0].formula, tensor=tensor))
        return RealTensor.of(JoinedTensors(parts, axis))

    def linear(self, node: OnnxNode, *inputs: Any) -> Any:
        """A QOperator node. Its inputs are threes of codes, scale and zero point, and the output's scale and zero."""
        function, count = _LINEAR[node.operator]
        # Scales for each channel lie along the weights' axis of outputs. The node's own axis is not theirs.
        axis = 0 if node.operator == "QLinearConv" or node.attributes.get("transB") else -1
        bare = replace(node, attributes={})
        if node.operator == "QLinearConcat":
            (scale, zero), places = inputs[:2], range(2, len(inputs), 3)
        else:
            rest, places = [*inputs[3 * count :], None, None, None], range(0, 3 * count, 3)
            bias, scale, zero = rest[:3] if node.operator == "QGemm" else (rest[2], *rest[:2])
        values = [self.dequantise(bare, *inputs[at : at + 3], axis=axis, place=at) for at in places]  # type: ignore[misc]
        if node.operator in ("QLinearConv", "QGemm") and bias is not None:
            both = np.ravel(inputs[1] * inputs[4])
            values.append(QuantisedConstant.of(bias.ravel(), linear_grid(both, None, bias.dtype, 1), ""))
        result = function(self, node, *values)
        if scale is None:
            return result
        source = next(value for value in values if isinstance(value, RealTensor))
        return self._codes(result, linear_grid(scale, zero, source.as_codes().kernel))


_R = NodeReader
# What each QOperator node computes, and how many quantised inputs it has.
_LINEAR: dict[str, tuple[Callable[..., Any], int]] = {
    "QLinearConv": (_R.convolution, 2),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), (_R.product, 2)),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (_R.arithmetic, 2)),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu"), (_R.activation, 1)),
    "QLinearAveragePool": (_R.average_pool, 1),
    "QLinearGlobalAveragePool": (_R.mean, 1),
    "QLinearConcat": (_R.concatenate, 0),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": _R.quantise,
    "DequantizeLinear": _R.dequantise,
    **dict.fromkeys(QONNX_OPERATORS, _R.qonnx_quantise),
    **dict.fromkeys(_LINEAR, _R.linear),
    "Conv": _R.convolution,
    **dict.fromkeys(("Gemm", "MatMul"), _R.product),
    **dict.fromkeys(_OPERATIONS, _R.arithmetic),
    "BatchNormalization": _R.batch_norm,
    **dict.fromkeys(("Relu", "Clip"), _R.clip),
    **dict.fromkeys(
        ("LeakyRelu", "PRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Elu", "Gelu", "Erf"), _R.activation
    ),
    "Cast": _R.cast,
    **dict.fromkeys(MOVES, _R.move),
    "AveragePool": _R.average_pool,
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _R.mean),
    "Concat": _R.concatenate,
}
KNOWN = {*OPERATORS, *FOLDED, "Identity", "Dropout", "Shape"}
