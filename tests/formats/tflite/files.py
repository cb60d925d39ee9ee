"""Small TFLite files with random weights, and the runtimes that say what such a file computes."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_micro.python.tflite_micro import runtime

_RESOLVERS = {
    "litert-reference": OpResolverType.BUILTIN_REF,
    "litert": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}
RUNTIMES = ("tflite-micro", *_RESOLVERS)


def run(content, X, name="tflite-micro"):
    """The file's output for each row of X."""
    if name == "tflite-micro":
        micro = runtime.Interpreter.from_bytes(content, arena_size=2**23)
        shape, rows = micro.get_input_details(0)["shape"], []
        for row in X:
            micro.set_input(row.reshape(shape), 0)
            micro.invoke()
            rows.append(micro.get_output(0)[0].copy())
        return np.array(rows)
    lite = Interpreter(model_content=content, experimental_op_resolver_type=_RESOLVERS[name], num_threads=1)
    lite.allocate_tensors()
    (source,), (result,), rows = lite.get_input_details(), lite.get_output_details(), []
    for row in X:
        lite.set_tensor(source["index"], row.reshape(source["shape"]))
        lite.invoke()
        rows.append(lite.get_tensor(result["index"])[0])
    return np.array(rows)


def unpack(content):
    return schema.ModelT.InitFromPackedBuf(content)


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def without_softmax(content):
    """The same file, ending at its logits."""
    model = unpack(content)
    graph = model.subgraphs[0]
    for place, operator in enumerate(graph.operators):
        code = model.operatorCodes[operator.opcodeIndex]
        if max(code.builtinCode, code.deprecatedBuiltinCode) == schema.BuiltinOperator.SOFTMAX:
            graph.operators, graph.outputs, model.signatureDefs = graph.operators[:place], [operator.inputs[0]], None
    return pack(model)


class File:
    """A file under construction. Each method adds an operator, and returns the number of its output."""

    def __init__(self, shape, seed=0, dtype="INT8", quantisation=None):
        self.rng = np.random.default_rng(seed)
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []
        self.input = self.activation(shape, quantisation, dtype)
        self.graph.inputs = [self.input]

    def content(self):
        self.graph.outputs = list(self.graph.operators[-1].outputs)
        return pack(self.model)

    def codes(self, samples):
        return self.rng.integers(-128, 128, (samples, *self.shape(self.input)), np.int8)

    def shape(self, tensor):
        return tuple(self.graph.tensors[tensor].shape[1:])

    def quantisation(self, tensor):
        found = self.graph.tensors[tensor].quantization
        return found.scale[0], found.zeroPoint[0]

    def tensor(self, shape, dtype, scale=None, zero=0, data=None, axis=0):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = [int(size) for size in shape], getattr(schema.TensorType, dtype)
        tensor.name = f"tensor_{len(self.graph.tensors)}"
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(np.float32(scale)).tolist()
            tensor.quantization.zeroPoint = [int(zero)] * np.size(scale)
            tensor.quantization.quantizedDimension = axis
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(data, dtype.lower()).tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def activation(self, shape, quantisation=None, dtype="INT8"):
        if dtype == "FLOAT32":
            return self.tensor((1, *shape), dtype)
        scale, zero = quantisation or (self.rng.uniform(0.02, 0.08), self.rng.integers(-60, 40))
        return self.tensor((1, *shape), dtype, scale, zero)

    def numbers(self, values):
        return self.tensor(np.shape(values), "INT32", data=values)

    def constant(self, shape):
        data = self.rng.integers(-128, 128, shape)
        return self.tensor(shape, "INT8", self.rng.uniform(0.01, 0.03), self.rng.integers(-50, 50), data)

    def operator(self, name, inputs, output, options=None, **settings):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex, operator.inputs, operator.outputs = len(self.model.operatorCodes), inputs, [output]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")()
            if "fused" in settings:
                settings["fusedActivationFunction"] = getattr(schema.ActivationFunctionType, settings.pop("fused"))
            for key, value in settings.items():
                assert hasattr(operator.builtinOptions, key)
                setattr(operator.builtinOptions, key, value)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return output

    def _parameters(self, x, shape, axis, per_channel, bias):
        channels = shape[axis]
        spread = 1 / 80 / np.sqrt(np.prod(shape) / channels)
        scale = np.float32(spread * self.rng.uniform(0.5, 1.5, channels if per_channel else 1))
        weights = self.tensor(shape, "INT8", scale, 0, self.rng.integers(-127, 128, shape), axis * per_channel)
        if not bias:
            return [x, weights, -1]
        values = self.rng.integers(-3000, 3000, channels)
        return [x, weights, self.tensor([channels], "INT32", scale * np.float32(self.quantisation(x)[0]), 0, values)]

    def _window(self, x, kernel, stride, padding, dilation=(1, 1)):
        reach = [(k - 1) * d if padding == "VALID" else 0 for k, d in zip(kernel, dilation, strict=True)]
        size = [-(-(n - r) // s) for n, r, s in zip(self.shape(x), reach, stride, strict=False)]
        return size, {"padding": getattr(schema.Padding, padding), "strideH": stride[0], "strideW": stride[1]}

    def conv(
        self, x, channels, kernel=(3, 3), stride=(1, 1), padding="SAME", dilation=(1, 1), fused="NONE", groups=1,
        per_channel=True, depthwise=False, out=None,
    ):  # fmt: skip
        size, settings = self._window(x, kernel, stride, padding, dilation)
        settings |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1], "fused": fused}
        output, sources = self.activation((*size, channels), out), self.shape(x)[-1]
        if depthwise:
            inputs = self._parameters(x, (1, *kernel, channels), 3, per_channel, True)
            settings["depthMultiplier"] = channels // sources
            return self.operator("DEPTHWISE_CONV_2D", inputs, output, "DepthwiseConv2DOptions", **settings)
        inputs = self._parameters(x, (channels, *kernel, sources // groups), 0, per_channel, True)
        return self.operator("CONV_2D", inputs, output, "Conv2DOptions", **settings)

    def dense(self, x, units, fused="NONE", per_channel=False, bias=True, keep=False, out=None):
        shape = self.shape(x)
        inputs = self._parameters(x, (units, shape[-1] if keep else np.prod(shape)), 0, per_channel, bias)
        output = self.activation((*shape[:-1], units) if keep else (units,), out)
        return self.operator("FULLY_CONNECTED", inputs, output, "FullyConnectedOptions", fused=fused, keepNumDims=keep)

    def pool(self, x, name, kernel, stride=(1, 1), padding="VALID", fused="NONE"):
        size, settings = self._window(x, kernel, stride, padding)
        output = self.activation((*size, self.shape(x)[-1]), self.quantisation(x))
        settings |= {"filterHeight": kernel[0], "filterWidth": kernel[1], "fused": fused}
        return self.operator(name, [x], output, "Pool2DOptions", **settings)

    def binary(self, name, x, y, fused="NONE", out=None):
        shape = np.broadcast_shapes(*(tuple(self.graph.tensors[each].shape) for each in (x, y)))
        return self.operator(name, [x, y], self.activation(shape[1:], out), f"{name.title()}Options", fused=fused)

    def mean(self, x, axes=(1, 2), keep=False, out=None):
        shape = np.zeros((1, *self.shape(x))).sum(axes, keepdims=keep).shape[1:]
        output = self.activation(shape, out)
        return self.operator("MEAN", [x, self.numbers(axes)], output, "ReducerOptions", keepDims=keep)

    def unary(self, name, x, out=None, dtype="INT8", options=None, **settings):
        return self.operator(name, [x], self.activation(self.shape(x), out, dtype), options, **settings)

    def move(self, name, inputs, shape, options=None, **settings):
        """An operator that only moves codes, and so keeps the quantisation of its first input."""
        return self.operator(name, inputs, self.activation(shape, self.quantisation(inputs[0])), options, **settings)

    def reshape(self, x, shape):
        return self.move("RESHAPE", [x, self.numbers([1, *shape])], shape)

    def pad(self, x, pads):
        shape = [size + sum(pad) for size, pad in zip(self.shape(x), pads, strict=True)]
        return self.move("PAD", [x, self.numbers([(0, 0), *pads])], shape)

    def transpose(self, x, order):
        return self.move("TRANSPOSE", [x, self.numbers([0, *order])], [self.shape(x)[axis - 1] for axis in order])

    def concatenate(self, parts, axis):
        shape = np.concatenate([np.zeros((1, *self.shape(part))) for part in parts], axis).shape[1:]
        return self.move("CONCATENATION", parts, shape, "ConcatenationOptions", axis=axis)
