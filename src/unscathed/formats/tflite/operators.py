"""Each supported operator of a TFLite file as layers of an integer graph."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from scipy.special import expit

from unscathed.engines.integer.graph.activations import Rescale
from unscathed.engines.integer.graph.codes import Codes, Weights
from unscathed.engines.integer.graph.layers import Convolution, MaxPool, Sliding
from unscathed.formats.graphs.builder import CodedTensor, GraphBuilder, all_codes, checked_scale, same_padding
from unscathed.formats.tflite import runtimes
from unscathed.formats.tflite.file import FileOperator, FileTensor, name_of
from unscathed.formats.tflite.runtimes import MicroRuntime, Quantisation
from unscathed.support.errors import InputError, check_count

_RANGES = {"INT8": (-128, 127), "UINT8": (0, 255)}
_FUSED = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def quantisation(tensor: FileTensor) -> Quantisation:
    if tensor.type not in _RANGES or len(tensor.scale) != 1 or len(tensor.zero) != 1:
        raise InputError(f"its tensor {tensor.number} is not an 8-bit integer with one scale and one zero point.")
    check_count("a zero point", zero := int(tensor.zero[0]), *_RANGES[tensor.type])
    return Quantisation(checked_scale(tensor.scale)[0], zero)


def codes_of(tensor: FileTensor) -> Codes:
    zero = quantisation(tensor).zero
    return Codes(*_RANGES[tensor.type], zero)


class OperatorReader:
    """Reads operators in the file's order.

    Attributes
    ----------
    known
        What has been computed so far, by the tensor's number.
    stored
        The file's constant behind each group of stored sites, by the group's name.
    """

    def __init__(self, builder: GraphBuilder, runtime: MicroRuntime) -> None:
        self.builder, self.runtime = builder, runtime
        self.known: dict[int, CodedTensor] = {}
        self.stored: dict[str, FileTensor] = {}

    def read(self, operator: FileOperator) -> None:
        function, fewest = OPERATORS[operator.name]
        if len(operator.inputs) < fewest or None in operator.inputs[:fewest]:
            raise InputError("it lacks an input, so the file is damaged.")
        result, output = function(self, operator), operator.outputs[0]
        if prod(result.shape) != prod(output.shape):
            raise InputError(f"it gives shape {result.shape}, but the file says {output.shape}, so that is damaged.")
        # An operator that only moves codes ignores its output's zero point, but the next one goes by that.
        result = self.builder.lookup("requantise", result, all_codes(result.codes), codes_of(output))
        self.known[output.number] = self.builder.reshape(result, output.shape or (1,))

    def computed(self, tensor: FileTensor | None) -> CodedTensor:
        if tensor is None or tensor.number not in self.known:
            raise InputError("it reads a constant, a variable or a later result, where activations are supported.")
        return self.known[tensor.number]

    def _store(self, group: str, tensor: FileTensor) -> None:
        self.stored[group] = tensor
        self.builder.note_holder(tensor.buffer, group)

    def _ends(self, output: FileTensor, options: Any) -> tuple[int, int]:
        """The lowest and the highest code that the fused activation lets through."""
        name = name_of("ActivationFunctionType", options.FusedActivationFunction())
        if name not in _FUSED:
            raise InputError(f"its fused activation {name} is not supported.")
        low, high = map(quantisation(output).code_of, _FUSED[name])
        return max(low, -128), min(high, 127)

    def _weighted(self, operator: FileOperator, kind: str, layout: str, options: Any, add: Any) -> CodedTensor:
        (source, kernel, bias, *_), output = (*operator.inputs, None), operator.outputs[0]
        weights = Weights(kernel.values("INT8"), layout)
        if kernel.zero.any() or (len(kernel.scale) > 1 and kernel.axis != layout.index("O")):
            raise InputError("its weights must be symmetric, with one scale or one for each output channel.")
        rounding = self.runtime.rounding(kind, weights.length("O"))
        # A channel whose weights are all 0 may have the scale 0.
        scales = checked_scale(np.where(kernel.scale == 0, 1, kernel.scale)) * (kernel.scale != 0)
        multiplier = self.runtime.multiplier(quantisation(source), scales, quantisation(output))
        rescale = Rescale(multiplier, rounding, self._ends(output, options))
        result = add(weights, bias and bias.values("INT32").ravel(), rescale, codes_of(output))
        self._store(f"{result.source}.weight", kernel)
        if bias:
            self._store(f"{result.source}.bias", bias)
        return result

    def convolution(self, operator: FileOperator) -> CodedTensor:
        depthwise = operator.name == "DEPTHWISE_CONV_2D"
        kind, layout = ("depthwise", "IHWO") if depthwise else ("conv", "OHWI")
        options = operator.options("DepthwiseConv2DOptions" if depthwise else "Conv2DOptions")
        source, shape = self.computed(operator.inputs[0]), operator.inputs[1].values("INT8").shape
        if len(shape) != 4 or (depthwise and shape[0] != 1):
            raise InputError(f"its weights have shape {shape}, so the file is damaged.")
        sliding = _sliding(source, shape[1:3], options, (options.DilationHFactor(), options.DilationWFactor()))
        groups = source.shape[3] // shape[layout.index("I")]
        if depthwise and options.DepthMultiplier() * groups != shape[3]:
            raise InputError("its depth multiplier does not fit its weights, and runtimes differ on what to do then.")
        add = partial(self.builder.add, kind, Convolution, [source], sliding=sliding, groups=groups)
        return self._weighted(operator, "grouped" if groups > 1 and not depthwise else kind, layout, options, add)

    def fully_connected(self, operator: FileOperator) -> CodedTensor:
        options, source = operator.options("FullyConnectedOptions"), self.computed(operator.inputs[0])
        if options.WeightsFormat():
            raise InputError("its weights are shuffled, which is not supported.")
        width = np.atleast_1d(operator.inputs[1].values("INT8")).shape[-1]
        rows = self.builder.reshape(source, (prod(source.shape) // width, width))
        return self._weighted(operator, "dense", "OI", options, partial(self.builder.fully_connected, rows))

    def arithmetic(self, operator: FileOperator) -> CodedTensor:
        kind, inputs, output = operator.name.lower(), operator.inputs[:2], operator.outputs[0]
        sources = []
        for tensor, other in (inputs, inputs[::-1]):
            if tensor.data.size:
                sources.append(self.builder.stored(tensor.values("INT8"), codes_of(tensor), self.computed(other).shape))
                self._store(f"{sources[-1].source}.bias", tensor)
            else:
                sources.append(self.computed(tensor))
        a, b = (source.codes.centred(all_codes(source.codes)) for source in sources)
        function = self.runtime.multiply if kind == "mul" else self.runtime.add
        scales = quantisation(inputs[0]).scale, quantisation(inputs[1]).scale
        table = function(a[:, None], -b if kind == "sub" else b, scales, quantisation(output))
        ends = self._ends(output, operator.options(f"{kind.title()}Options"))
        return self.builder.pair(kind, sources[0], sources[1], table.clip(*ends), codes_of(output))

    def pool(self, operator: FileOperator) -> CodedTensor:
        options, source = operator.options("Pool2DOptions"), self.computed(operator.inputs[0])
        window = options.FilterHeight(), options.FilterWidth()
        sliding, ends = _sliding(source, window, options), self._ends(operator.outputs[0], options)
        if operator.name == "MAX_POOL_2D":
            result = self.builder.add("maxpool", MaxPool, [source], window, sliding)
            return self.builder.lookup("relu", result, all_codes(result.codes).clip(*ends), result.codes)

        def average(sums: np.ndarray, cells: int) -> np.ndarray:
            return runtimes.average(sums, cells).clip(*ends)

        return self.builder.sum_pool("avgpool", source, window, sliding, average, codes_of(operator.outputs[0]))

    def reduction(self, operator: FileOperator) -> CodedTensor:
        source, axes = self.computed(operator.inputs[0]), operator.inputs[1].numbers()
        keep, output = operator.options("ReducerOptions").KeepDims(), operator.outputs[0]
        scales: Any = {"source": quantisation(operator.inputs[0]), "output": quantisation(output)}
        average = partial(self.runtime.mean, **scales)
        if keep and len(source.shape) == 4 and sorted(axes) == [1, 2]:
            average = partial(self.runtime.image_mean, source.shape[3], **scales)

        def pool(image: CodedTensor, window: tuple[int, int], sliding: Sliding) -> CodedTensor:
            if operator.name == "REDUCE_MAX":
                return self.builder.add("maxpool", MaxPool, [image], window, sliding)
            return self.builder.sum_pool("mean", image, window, sliding, average, codes_of(output))

        return self.builder.reduce(source, axes, keep, pool)

    def activation(self, operator: FileOperator) -> CodedTensor:
        source, output, runtime = self.computed(operator.inputs[0]), operator.outputs[0], self.runtime
        size = prod(source.shape) // self.builder.batch
        slope = np.float32(operator.options("LeakyReluOptions").Alpha())
        if not 0 <= slope < 1e6:
            raise InputError(f"its slope of {slope:g} is not supported.")
        kind, function = {
            "QUANTIZE": ("requantise", partial(runtime.requantise, size)),
            "RELU": ("relu", runtimes.relu),
            "RELU6": ("relu", runtime.relu6),
            "LEAKY_RELU": ("relu", partial(runtime.leaky_relu, slope)),
            "HARD_SWISH": ("hardswish", runtimes.hard_swish),
            "LOGISTIC": ("sigmoid", partial(runtime.curve, expit)),
            "TANH": ("tanh", partial(runtime.curve, np.tanh)),
        }[operator.name]
        if operator.name == "QUANTIZE" and operator.inputs[0].type != output.type:
            function = partial(runtime.convert, size)
        codes, centred = codes_of(output), source.codes.centred(all_codes(source.codes))
        table = function(centred, quantisation(operator.inputs[0]), quantisation(output))  # type: ignore[operator]
        if table.ndim > 1:
            source = self.builder.reshape(source, (self.builder.batch, size))
        return self.builder.lookup(kind, source, table.clip(codes.low, codes.high), codes)

    def reshape(self, operator: FileOperator) -> CodedTensor:
        # As in TFLite Micro, the shape is the one that the file gives the output.
        return self.computed(operator.inputs[0])

    def transpose(self, operator: FileOperator) -> CodedTensor:
        return self.builder.transpose(self.computed(operator.inputs[0]), operator.inputs[1].numbers())

    def pad(self, operator: FileOperator) -> CodedTensor:
        source, widths, fill, *_ = (*operator.inputs, None)
        code = int(fill.values("INT8").flat[0]) if fill else quantisation(operator.outputs[0]).zero
        if np.shape(widths.numbers())[1:] != (2,):
            raise InputError("its padding is not a pair for each axis, so the file is damaged.")
        return self.builder.pad(self.computed(source), list(map(tuple, widths.numbers())), code)

    def concatenation(self, operator: FileOperator) -> CodedTensor:
        options, parts = operator.options("ConcatenationOptions"), list(map(self.computed, operator.inputs))
        if options.FusedActivationFunction() or len(set(map(quantisation, operator.inputs + operator.outputs))) > 1:
            raise InputError("its inputs and its output must have one scale and one zero point, and no activation.")
        return self.builder.concatenate(parts, options.Axis())

    def slice(self, operator: FileOperator) -> CodedTensor:
        source, settings = self.computed(operator.inputs[0]), [each.numbers() for each in operator.inputs[1:4]]
        if any(np.shape(each) != (len(source.shape),) for each in settings):
            raise InputError("only slices that name every axis are supported.")
        if operator.name == "SLICE":
            pairs = zip(*settings[:2], strict=True)
            return self.builder.crop(source, [slice(at, None if size < 0 else at + size) for at, size in pairs])
        options, slices = operator.options("StridedSliceOptions"), []
        if options.EllipsisMask() or options.NewAxisMask() or options.Offset() or min(settings[2]) < 1:
            raise InputError("slices with an ellipsis, new axes, offsets or steps backwards are not supported.")
        for axis, (start, stop, step) in enumerate(zip(*settings, strict=True)):
            start = 0 if options.BeginMask() >> axis & 1 else start
            if options.ShrinkAxisMask() >> axis & 1:
                slices.append(slice(start, start + 1 or None))
            else:
                slices.append(slice(start, None if options.EndMask() >> axis & 1 else stop, step))
        return self.builder.crop(source, slices)


def _sliding(source: CodedTensor, window: Any, options: Any, dilation: tuple[int, int] = (1, 1)) -> Sliding:
    if len(source.shape) != 4:
        raise InputError(f"it takes images, but its input has shape {source.shape}.")
    stride, padding = (options.StrideH(), options.StrideW()), name_of("Padding", options.Padding())
    if padding == "VALID":
        return Sliding(stride, dilation=dilation)
    if padding != "SAME":
        raise InputError(f"its padding is {padding}, so the file is damaged.")
    rows, columns = map(same_padding, source.shape[1:3], window, stride, dilation)
    return Sliding(stride, (*rows, *columns), dilation)


_R = OperatorReader
# What reads each operator, and the fewest inputs that it has.
OPERATORS: dict[str, tuple[Callable[[OperatorReader, FileOperator], CodedTensor], int]] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), (_R.convolution, 2)),
    "FULLY_CONNECTED": (_R.fully_connected, 2),
    **dict.fromkeys(("ADD", "SUB", "MUL"), (_R.arithmetic, 2)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), (_R.pool, 1)),
    **dict.fromkeys(("MEAN", "REDUCE_MAX"), (_R.reduction, 2)),
    **dict.fromkeys(("QUANTIZE", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH", "LOGISTIC", "TANH"), (_R.activation, 1)),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), (_R.reshape, 1)),
    "TRANSPOSE": (_R.transpose, 2),
    **dict.fromkeys(("PAD", "PADV2"), (_R.pad, 2)),
    "CONCATENATION": (_R.concatenation, 1),
    "SLICE": (_R.slice, 3),
    "STRIDED_SLICE": (_R.slice, 4),
}
