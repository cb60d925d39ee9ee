"""The tensors and the operators of a TFLite file, read through the format's schema."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import numpy as np

from unscathed.support import limits
from unscathed.support.errors import InputError, check_count, import_extra

_DAMAGED = "it is cut short or damaged: its parts point outside the file."
_MOST_INPUTS = 1000


def schema() -> Any:
    return import_extra("tflite", "tflite")


@cache
def _names(enumeration: str) -> dict[int, str]:
    members = vars(getattr(schema(), enumeration)).items()
    return {number: name for name, number in members if not name.startswith("_")}


def name_of(enumeration: str, number: int) -> str:
    """What the schema calls a member of an enumeration such as "TensorType"."""
    return _names(enumeration).get(number, f"number {number}")


@contextmanager
def within_file() -> Iterator[None]:
    """The schema reads lazily, and raises these wherever an offset or a length is wrong."""
    try:
        yield
    except InputError:
        raise
    except (struct.error, TypeError, ValueError, IndexError, OverflowError) as error:
        raise InputError(_DAMAGED) from error


def _vector(values: Any) -> np.ndarray:
    # The schema gives 0 for a vector that is absent.
    return values if isinstance(values, np.ndarray) else np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class FileTensor:
    """`data` is a view of a constant's bytes in the file, and empty for a tensor that is computed."""

    number: int
    type: str
    shape: tuple[int, ...]
    scale: np.ndarray
    zero: np.ndarray
    axis: int
    buffer: int
    data: np.ndarray

    def values(self, *types: str) -> np.ndarray:
        """The values of a constant, which must have one of these types."""
        if not self.data.size:
            raise InputError(f"its tensor {self.number} is computed, where only a constant is supported.")
        if self.type not in types:
            raise InputError(f"its constant is {self.type.lower()}, where {types[0].lower()} is supported.")
        kind = np.dtype(self.type.lower()).newbyteorder("<")
        if min(self.shape, default=1) < 1 or prod(self.shape) * kind.itemsize != self.data.size:
            raise InputError(
                f"a constant of shape {self.shape} has {self.data.size:,} bytes. The file is damaged, or its "
                "weights are sparse or compressed."
            )
        return self.data.view(kind).reshape(self.shape)

    def numbers(self) -> list[Any]:
        """A short constant that sets an operator up, such as axes or padding."""
        values = self.values("INT32", "INT64")
        check_count("the number of an operator's settings", values.size, 1, 16)
        return np.atleast_1d(values).tolist()


@dataclass(frozen=True, eq=False)
class FileOperator:
    """An input that is left out is None."""

    name: str
    inputs: list[Any]
    outputs: list[Any]
    table: Any

    def options(self, kind: str) -> Any:
        """The operator's options, as the schema's class of this name."""
        table = self.table.BuiltinOptions()
        if table is None or name_of("BuiltinOptions", self.table.BuiltinOptionsType()) != kind:
            # A table without fields gives the schema's defaults.
            return getattr(schema(), kind).GetRootAs(struct.pack("<IHHi", 8, 4, 4, 4))
        options = getattr(schema(), kind)()
        options.Init(table.Bytes, table.Pos)
        return options


class TfliteFile:
    """The first subgraph of a file. Given a bytearray, its tensors' `data` can be written to."""

    def __init__(self, content: bytes | bytearray) -> None:
        if content[4:8] != b"TFL3":
            raise InputError('it is not a TFLite model: it lacks the mark "TFL3".')
        self.model = schema().Model.GetRootAs(content)
        if self.model.Version() != 3 or not self.model.SubgraphsLength():
            raise InputError("it holds no graph of version 3 of TFLite's schema.")
        self.graph = self.model.Subgraphs(0)
        limits.check_limit("the number of operators", self.graph.OperatorsLength(), limits.LAYERS)
        limits.check_limit("the number of tensors", self.graph.TensorsLength(), 4 * limits.LAYERS)
        self._tensors: dict[int, FileTensor] = {}
        self.inputs, self.outputs = self._all(self.graph.InputsAsNumpy()), self._all(self.graph.OutputsAsNumpy())
        self.operators = [self._operator(self.graph.Operators(n)) for n in range(self.graph.OperatorsLength())]

    def _all(self, numbers: Any) -> list[Any]:
        check_count("the number of inputs or outputs", len(_vector(numbers)), 0, _MOST_INPUTS)
        return [None if number == -1 else self._tensor(number) for number in _vector(numbers).tolist()]

    def _tensor(self, number: int) -> FileTensor:
        if number not in self._tensors:
            check_count("a tensor's number", number, 0, self.graph.TensorsLength() - 1)
            table = self.graph.Tensors(number)
            check_count("a buffer's number", table.Buffer(), 0, self.model.BuffersLength() - 1)
            check_count("the number of a tensor's axes", table.ShapeLength(), 0, 8)
            buffer, found = self.model.Buffers(table.Buffer()), table.Quantization()
            if buffer.Offset() > 1 or table.Sparsity() or (found and found.DetailsType()):
                raise InputError("it has tensors that are sparse, quantised in blocks, or stored behind the model.")
            self._tensors[number] = FileTensor(
                number,
                name_of("TensorType", table.Type()),
                tuple(_vector(table.ShapeAsNumpy()).tolist()),
                _vector(found and found.ScaleAsNumpy()),
                _vector(found and found.ZeroPointAsNumpy()),
                found.QuantizedDimension() if found else 0,
                table.Buffer(),
                _vector(buffer.DataAsNumpy()),
            )
        return self._tensors[number]

    def _operator(self, table: Any) -> FileOperator:
        check_count("an operator's number", table.OpcodeIndex(), 0, self.model.OperatorCodesLength() - 1)
        code = self.model.OperatorCodes(table.OpcodeIndex())
        name = name_of("BuiltinOperator", max(code.BuiltinCode(), code.DeprecatedBuiltinCode()))
        if name == "CUSTOM":
            name = f"the custom operator {(code.CustomCode() or b'')[:60].decode(errors='replace')!r}"
        return FileOperator(name, self._all(table.InputsAsNumpy()), self._all(table.OutputsAsNumpy()), table)
