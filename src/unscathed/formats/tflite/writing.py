"""A TFLite model's own file again, with other weights and biases in it."""

import struct
from collections import Counter
from pathlib import Path

import numpy as np

from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.faults.damage import Damage
from unscathed.formats.records import to_record
from unscathed.formats.tflite.file import FileTensor, TfliteFile, schema
from unscathed.formats.tflite.reading import graph_of
from unscathed.models.model import Model
from unscathed.support import files
from unscathed.support.errors import InputError, import_extra
from unscathed.support.identity import digest
from unscathed.support.progress import log

# Places among the fields of the schema's tables.
_VERSION_OF_MODEL, _BUFFERS_OF_MODEL, _BUFFER_OF_TENSOR = 0, 4, 2
_ALIGNMENT = 16


def write_tflite(model: Model, path: Path, damage: Damage) -> None:
    """Only the bytes of values that differ change, unless the file keeps two tensors in one buffer."""
    graph = getattr(model.network, "graph", None)
    if graph is None or graph.file is None:
        raise InputError("only a model that was read from a .tflite file can be written as one.")
    values = _stored_values(model, damage)
    content = bytearray(graph.file)
    file = TfliteFile(content)
    changed: dict[FileTensor, np.ndarray] = {}
    _, stored = graph_of(file, graph.settings["rounding"])
    for name, tensor in stored.items():
        new = np.frombuffer(values[name].astype(tensor.type.lower()).tobytes(), np.uint8)
        if not np.array_equal(changed.setdefault(tensor, new), new):
            first = next(other for other in stored if stored[other] is tensor)
            raise InputError(f'"{first}" and "{name}" are one tensor in the file, so they need the same faults.')
    changed = {tensor: new for tensor, new in changed.items() if not np.array_equal(new, tensor.data)}
    users = Counter(file.graph.Tensors(number).Buffer() for number in range(file.graph.TensorsLength()))
    shared = {tensor: new for tensor, new in changed.items() if users[tensor.buffer] > 1}
    for tensor in changed.keys() - shared.keys():
        tensor.data[:] = changed[tensor]
    if shared:
        log.info("The file kept equal tensors in one buffer. Each that has a fault now has a buffer of its own.")
    written = _with_own_buffers(file, content, shared) if shared else bytes(content)
    wanted = model.network.with_values(values).graph  # type: ignore[attr-defined]
    if _layers(graph_of(TfliteFile(written), graph.settings["rounding"])[0].graph) != _layers(wanted):
        raise InputError(
            "this model differs from its file in more than weights and biases, as after clipping or reordering, "
            "and the file cannot hold that. Export the model that it was made from."
        )
    if model.protection:
        log.warning("The file holds no copies or check bits. It has the values that are read after correction.")
    files.write(path, written)


def _stored_values(model: Model, damage: Damage) -> dict[str, np.ndarray]:
    sites = model.network.sites
    damage.check(model.physical(sites))
    if passing := [edit.group for edit in damage.edits if edit.group in sites and sites[edit.group].kind.is_signal]:
        raise InputError(
            f'a file holds weights and biases, so it cannot hold the fault in "{passing[0]}", whose values are '
            "computed as the model runs. Leave those rows out of the defect map."
        )
    logical = model.logical(damage)
    return {group.name: logical.values(group) for group in sites if not group.kind.is_signal}


def _layers(graph: IntegerGraph) -> str:
    arrays: dict[str, np.ndarray] = {}
    return digest(to_record((graph.layers, dict(graph.ranges)), arrays), *arrays.values())


def _with_own_buffers(file: TfliteFile, content: bytearray, tensors: dict[FileTensor, np.ndarray]) -> bytes:
    """The file behind a new root table, whose list of buffers has one more for each of these tensors.

    A flatbuffer's offsets are relative and point forward, so the old content serves as it is.
    """
    builder, root, count = import_extra("flatbuffers", "tflite").Builder(), file.model._tab, file.model.BuffersLength()
    for number, tensor in enumerate(tensors, count):
        table = file.graph.Tensors(tensor.number)._tab
        struct.pack_into("<I", content, table.Pos + table.Offset(4 + 2 * _BUFFER_OF_TENSOR), number)

    def aligned(data: bytes) -> int:
        builder.Prep(_ALIGNMENT, len(data))
        return builder.CreateByteVector(data)

    # The builder counts back from the end, and a vector's content follows its length.
    start = aligned(bytes(content)) - 4
    buffers = [start - file.model.Buffers(number)._tab.Pos for number in range(count)]
    for new in tensors.values():
        data = aligned(new.tobytes())
        schema().BufferStart(builder)
        schema().BufferAddData(builder, data)
        buffers.append(schema().BufferEnd(builder))
    schema().ModelStartBuffersVector(builder, len(buffers))
    for buffer in reversed(buffers):
        builder.PrependUOffsetTRelative(buffer)
    vector = builder.EndVector()
    schema().ModelStart(builder)
    schema().ModelAddVersion(builder, file.model.Version())
    schema().ModelAddBuffers(builder, vector)
    for field in range(len(builder.current_vtable)):
        if field not in (_VERSION_OF_MODEL, _BUFFERS_OF_MODEL) and (offset := root.Offset(4 + 2 * field)):
            builder.PrependUOffsetTRelativeSlot(field, start - root.Indirect(root.Pos + offset), 0)
    builder.Finish(schema().ModelEnd(builder), b"TFL3")
    return bytes(builder.Output())
