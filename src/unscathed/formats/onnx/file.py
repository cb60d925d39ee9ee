"""The nodes and the constants of an ONNX file, read through the format's schema."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from unscathed.support import limits
from unscathed.support.errors import InputError, check_count, import_extra

_STANDARD = ("", "ai.onnx", "com.microsoft")
_QONNX = ("onnx.brevitas", "qonnx.custom_op.general", "finn.custom_op.general")
QONNX_OPERATORS = ("Quant", "IntQuant", "BipolarQuant", "Trunc")


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """An input that is left out is "". An operator of a domain that is not known has that domain in its name."""

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class OnnxFile:
    """The main graph of a file, with one input and one output.

    Attributes
    ----------
    shape, type
        Those of the input. A batch axis of any length has the length 1.
    """

    def __init__(self, path: Path) -> None:
        self._onnx, self._folder, self._bytes = import_extra("onnx", "onnx"), path.parent.resolve(), 0
        try:
            graph = self._onnx.load_model_from_string(path.read_bytes()).graph
        except import_extra("google.protobuf.message", "onnx").DecodeError as error:
            raise InputError("it is cut short or damaged, or is no ONNX file.") from error
        if not graph.node:
            raise InputError("it holds no graph, so it is empty or cut short.")
        limits.check_limit("the number of nodes", len(graph.node), 4 * limits.LAYERS)
        self.constants = {tensor.name: self._array(tensor) for tensor in graph.initializer}
        inputs = [each for each in graph.input if each.name not in self.constants]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise InputError(
                f"it has {len(inputs)} inputs and {len(graph.output)} outputs, and one of each is supported."
            )
        self.input, self.output, declared = inputs[0].name, graph.output[0].name, inputs[0].type.tensor_type
        self.type = self.dtype(declared.elem_type)
        lengths = [axis.dim_value for axis in declared.shape.dim]
        if not lengths or min(lengths[1:], default=lengths[0]) < 1:
            raise InputError("its input has no fixed shape. Export it with only the batch axis left open.")
        self.shape = (max(lengths[0], 1), *lengths[1:])
        self.nodes = list(map(self._node, graph.node))

    def dtype(self, number: int) -> np.dtype:
        if number not in self._onnx.helper.get_all_tensor_dtypes() or number == self._onnx.TensorProto.STRING:
            raise InputError(f"it has a tensor of type {number}, which holds no numbers.")
        return np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(number))

    def _node(self, node: Any) -> OnnxNode:
        known = node.domain in (_QONNX if node.op_type in QONNX_OPERATORS else _STANDARD)
        attributes = {}
        for attribute in node.attribute:
            value = self._onnx.helper.get_attribute_value(attribute)
            if isinstance(value, self._onnx.TensorProto):
                value = self._array(value)
            elif attribute.name in ("to", "output_dtype") and value:
                value = self.dtype(value)
            attributes[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value
        operator = str(node.op_type) if known else f"{node.domain}.{node.op_type}"
        return OnnxNode(operator[:80], str(node.name)[:80], tuple(node.input), tuple(node.output), attributes)

    def _array(self, tensor: Any) -> np.ndarray:
        check_count("the number of a tensor's axes", len(tensor.dims), 0, 8)
        for length in tensor.dims:
            check_count("the length of an axis", length, 0, limits.WEIGHTS)
        size = prod(tensor.dims) * self.dtype(tensor.data_type).itemsize
        self._bytes += size
        limits.check_limit("the size of its constants in bytes", self._bytes, limits.INTEGER_MODEL_BYTES)
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = self._external({each.key: each.value for each in tensor.external_data}, size)
            tensor.data_location = tensor.DEFAULT
        try:
            return self._onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise InputError(f"the constant {tensor.name[:80]!r} does not fill its shape, so it is damaged.") from error

    def _external(self, place: dict[str, str], size: int) -> bytes:
        location = place.get("location", "")
        path = (self._folder / location).resolve()
        if not path.is_relative_to(self._folder):
            raise InputError(f"its weights lie in {location!r}, outside its own folder, and are not read from there.")
        if not path.is_file():
            raise InputError(f"its weights lie in {location!r}, which is not there. Keep that file beside the model.")
        check_count("the offset of external data", offset := int(place.get("offset", 0)), 0, path.stat().st_size)
        check_count("the length of external data", length := int(place.get("length", size)), 0, size)
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
