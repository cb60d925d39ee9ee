"""A NIR file's HDF5, as nested dictionaries and as one flat graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from unscathed.engines.layered.nir.nodes import ARRAYS, OPTIONS
from unscathed.engines.layered.nir.wiring import MOST_NODES, Edge
from unscathed.support import limits
from unscathed.support.errors import InputError
from unscathed.support.identity import digest

# What old files leave out.
_DEFAULTS = {"v_reset": 0.0, "w_in": 1.0, "start_dim": 1, "end_dim": -1, "groups": 1, "dilation": 1}
_DEEPEST = 64


class FileNode(NamedTuple):
    """What makes a `NirNode`, just as a file has it: unchecked, and in the writer's own types of number."""

    name: str
    kind: str
    arrays: dict[str, Any]
    options: dict[str, Any]

    @property
    def is_early(self) -> bool:
        """Whether it is a spiking neuron from before NIR had a reset voltage."""
        return self.arrays.get("v_reset") is _DEFAULTS["v_reset"]

    def with_arrays(self, **arrays: Any) -> "FileNode":
        return self._replace(arrays=self.arrays | arrays)


def read_tree(file: h5py.File) -> dict[str, Any]:
    return _HdfReader().tree(file)


class _HdfReader:
    """HDF5 as nested dictionaries. A file can point into others, and a small one unpack to any size."""

    def __init__(self) -> None:
        self.bytes = self.items = 0

    def tree(self, group: h5py.Group, depth: int = 0) -> dict[str, Any]:
        limits.check_limit("the depth of its nesting", depth, _DEEPEST)
        found = {}
        for key in group:
            self.items += 1
            limits.check_limit("the number of its entries", self.items, 16 * MOST_NODES)
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                raise InputError(f'its entry "{key}" is a link, which a NIR graph never holds.')
            item = group[key]
            found[key] = self.tree(item, depth + 1) if isinstance(item, h5py.Group) else self._value(item)
        return found

    def _value(self, item: h5py.Dataset) -> Any:
        if item.external or item.is_virtual:
            raise InputError(f'its entry "{item.name}" is stored in another file.')
        self.bytes += (item.size or 0) * max(item.dtype.itemsize, 4)
        limits.check_limit("its unpacked size in bytes", self.bytes, 4 * limits.WEIGHTS)
        return item.asstr("utf-8")[()] if h5py.check_string_dtype(item.dtype) else item[()]


def flattened(graph: Mapping[str, Any], prefix: str = "") -> tuple[list[FileNode], list[Edge]]:
    """A graph's nodes and edges, with those of a nested graph under its name and a dot."""
    nodes: list[FileNode] = []
    pairs = np.reshape(graph["edges"], (-1, 2))
    edges = [(f"{prefix}{source}", f"{prefix}{target}") for source, target in pairs]
    for key, entry in graph["nodes"].items():
        name, kind = prefix + key, entry.get("type")
        if kind != "NIRGraph":
            values = {**_DEFAULTS, **entry}
            arrays, options = ({k: values[k] for k in keys.get(kind, ()) if k in values} for keys in (ARRAYS, OPTIONS))
            nodes.append(FileNode(name, kind, arrays, options))
            continue
        inner, inner_edges = flattened(entry, f"{name}.")
        ports = {end: [node.name for node in inner if node.kind == end] for end in ("Input", "Output")}
        edges = [(_port(a, name, ports["Output"]), _port(b, name, ports["Input"])) for a, b in edges] + inner_edges
        for port in (*ports["Input"], *ports["Output"]):
            through = [(a, b) for a, end in edges if end == port for start, b in edges if start == port]
            edges = [edge for edge in edges if port not in edge] + through
            limits.check_limit("the number of edges", len(edges), MOST_NODES)
        nodes += [node for node in inner if node.kind not in ports]
    return nodes, edges


def _port(end: str, graph: str, ports: list[str]) -> str:
    if end == graph and len(ports) != 1:
        raise InputError(f'an edge ends at the graph "{graph}", but does not say at which of its {len(ports)} ports.')
    return ports[0] if end == graph else end


def checksum(file: h5py.File) -> str:
    def parts(tree: Any) -> list[Any]:
        if isinstance(tree, dict):
            return [part for name in sorted(tree) for part in (name, *parts(tree[name]))]
        return [tree.tolist() if isinstance(tree, np.ndarray) and tree.dtype.hasobject else tree]

    return digest(*parts(read_tree(file)))
