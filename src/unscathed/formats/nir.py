"""NIR files. docs/nir.md says what is read, and under which rules it runs."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from unscathed.engines.layered.nir.network import NirNetwork
from unscathed.engines.layered.nir.nodes import ARRAYS, OPTIONS, NirNode, NirRules
from unscathed.engines.layered.nir.wiring import MOST_NODES, Edge
from unscathed.formats.model_file import KEY
from unscathed.formats.nir_export import as_nir
from unscathed.formats.records import VERSION, check_version, from_fields, surroundings
from unscathed.models.model import Model
from unscathed.support import files, limits
from unscathed.support.errors import InputError, check_choice
from unscathed.support.identity import digest
from unscathed.support.progress import log

FRAMEWORKS = {
    "snntorch": NirRules(1e-4),
    # Norse 1.1 writes τ·dt in place of τ, so its default dt of 1e-3 takes a step of dt².
    "norse": NirRules(1e-6),
    "spikingjelly": NirRules(1e-4, ">="),
    "sinabs": NirRules(1.0, "multiple", "subtract", floor=True),
}
# What old files leave out.
_DEFAULTS = {"v_reset": 0.0, "w_in": 1.0, "start_dim": 1, "end_dim": -1, "groups": 1, "dilation": 1}
_DEEPEST = 64


def read_nir(path: str | Path, *, framework: str | None = None, classes: Any = None, **options: Any) -> Model:
    """Read a NIR graph. A file that another tool wrote needs `framework` or `step`.

    Parameters
    ----------
    framework
        "snntorch", "norse", "spikingjelly" or "sinabs": sets the rules that the `options` then override.
    classes
        The label of each output.
    options
        `step`, `firing`, `reset`, `floor`, `steps` and `readout`, as in `NirRules`.
    """
    given = {name: value for name, value in options.items() if value is not None}
    with h5py.File(files.existing(path), "r") as file:
        graph = _Reader().tree(file)["node"]
    if graph.get("type") != "NIRGraph":
        raise InputError(f"it holds a single {graph.get('type')} node, not a graph with inputs and outputs.")
    ours = json.loads(graph.get("metadata", {}).get(KEY, "{}"))
    if ours:
        check_version(ours.get("version"), VERSION, "NIR export")
    nodes, edges = _flattened(graph)
    if framework is not None:
        framework = str(framework).lower()
        check_choice("framework", framework, FRAMEWORKS)
        rules = replace(FRAMEWORKS[framework], framework=framework)
    elif ours or "step" in given or not any(node.timed for node in nodes):
        rules = NirRules(**ours.get("rules", {}))
    else:
        raise InputError(
            "a NIR file does not hold its time step. Name the framework that wrote it, such as --set "
            f"framework=snntorch (or {', '.join(list(FRAMEWORKS)[1:])}), or give the step, such as "
            "--set step=1e-4."
        )
    if rules.framework == "snntorch" and given.get("reset") == "subtract":
        given["reset"] = "subtract-snntorch"
    if framework == "snntorch" and "reset" not in given:
        log.info("Neurons reset to zero. For snn.Leaky's default, a subtraction, set reset=subtract-next-step.")
    rules = replace(rules, **given)
    if framework == "norse" and not ours:
        nodes = [_as_norse_runs(node, rules.step) for node in nodes]
    parts = {"method": "nir", **from_fields(ours.get("model", {}))}
    if classes is not None:
        parts["classes"] = tuple(classes)
    return Model(NirNetwork(tuple(nodes), tuple(edges), rules), **parts)


def _as_norse_runs(node: NirNode, step: float) -> NirNode:
    """Norse adds an input whole to a synaptic current or an IF voltage, yet writes gains of 1 for both."""
    if "w_in" in node.arrays and np.all(node.arrays["w_in"] == 1):
        return replace(node, arrays=node.arrays | {"w_in": node.arrays["tau_syn"] / step})
    if node.kind == "IF" and np.all(node.arrays["r"] == 1):
        return replace(node, arrays=node.arrays | {"r": node.arrays["r"] / step})
    return node


class _Reader:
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


def _flattened(graph: Mapping[str, Any], prefix: str = "") -> tuple[list[NirNode], list[Edge]]:
    """A graph's nodes and edges, with those of a nested graph under its name and a dot."""
    nodes: list[NirNode] = []
    pairs = np.reshape(graph["edges"], (-1, 2))
    edges = [(f"{prefix}{source}", f"{prefix}{target}") for source, target in pairs]
    for key, entry in graph["nodes"].items():
        name, kind = prefix + key, entry.get("type")
        if kind != "NIRGraph":
            values = {**_DEFAULTS, **entry}
            arrays, options = ({k: values[k] for k in keys.get(kind, ()) if k in values} for keys in (ARRAYS, OPTIONS))
            nodes.append(NirNode(name, kind, arrays, options))
            continue
        inner, inner_edges = _flattened(entry, f"{name}.")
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


def write_nir(model: Model, path: str | Path) -> None:
    """Write a model that NIR can express exactly. Its encoder, classes and rules ride in the metadata."""
    import nir

    network = as_nir(model)
    wiring, nodes = network.wiring, {}
    for node in network.nodes:
        taken, given = np.array(wiring.taken[node.name]), wiring.given[node.name]
        parts: dict[str, Any] = {key: np.array(values) for key, values in node.spread_arrays(given).items()}
        for key, value in node.options.items():
            single = key in ("groups", "start_dim", "end_dim") or node.kind == "Conv1d"
            parts[key] = value if isinstance(value, str) else value[0] if single else value
            if isinstance(parts[key], tuple) and key != "shape":
                parts[key] = np.array(node.along(key, 2))
        if node.kind in ("Input", "Output", "Flatten"):
            parts.pop("shape", None)
            parts["output_type" if node.kind == "Output" else "input_type"] = taken
        elif node.kind.startswith("Conv"):
            parts["input_shape"] = int(taken[-1]) if node.kind == "Conv1d" else tuple(taken[-2:])
        nodes[node.name] = getattr(nir, node.kind)(**parts)
    record = {"version": VERSION, "rules": asdict(network.rules), "model": surroundings(model)}
    graph = nir.NIRGraph(nodes, list(network.edges), metadata={KEY: json.dumps(record)}, type_check=False)
    with files.atomic(path) as scratch:
        nir.write(scratch, graph)
        with h5py.File(scratch, "r+") as file:
            file.attrs[KEY] = _checksum(file)


def is_unchanged_nir(path: Path) -> bool:
    """Whether a file is an export of ours that nobody has edited. One of version 1 has no checksum to tell by."""
    with h5py.File(path, "r") as file:
        ours = json.loads(_Reader().tree(file)["node"]["metadata"][KEY])
        return ours["version"] == 1 or file.attrs.get(KEY) == _checksum(file)


def _checksum(file: h5py.File) -> str:
    def parts(tree: Any) -> list[Any]:
        if isinstance(tree, dict):
            return [part for name in sorted(tree) for part in (name, *parts(tree[name]))]
        return [tree.tolist() if isinstance(tree, np.ndarray) and tree.dtype.hasobject else tree]

    return digest(*parts(_Reader().tree(file)))
