"""Reading and writing NIR files. docs/nir.md says what is read, and under which rules it runs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from unscathed.engines.event.network import EventNetwork
from unscathed.engines.layered.nir.network import NirNetwork
from unscathed.engines.layered.nir.nodes import NirNode, NirRules
from unscathed.engines.layered.nir.wiring import Edge
from unscathed.formats.model_file import KEY
from unscathed.formats.nir import portable
from unscathed.formats.nir.export import as_nir, from_events
from unscathed.formats.nir.frameworks import neurons_of
from unscathed.formats.nir.hdf5 import FileNode, checksum, flattened, read_tree
from unscathed.formats.nir.importers import what_importers_do
from unscathed.formats.nir.settings import NirSettings, foreign_network
from unscathed.formats.records import VERSION, check_version, from_fields, from_record, surroundings, to_record
from unscathed.models.model import Model
from unscathed.support import files
from unscathed.support.errors import InputError
from unscathed.support.progress import log

_EDITED = (
    "This export of an event network has been edited, so it runs as it stands: its relays count as neurons, and all "
    "entries of its matrices as synapses."
)


def read_nir(
    path: str | Path, /, *, framework: str | None = None, classes: Any = None, storage: Any = None, **options: Any
) -> Model:
    """Read a NIR graph. A file that another tool wrote needs `framework` or `step`.

    Parameters
    ----------
    framework
        "snntorch", "norse", "spikingjelly" or "sinabs": sets the rules that the `options` then override.
    classes
        The label of each output.
    storage
        The format that the weights are rounded to, such as "int8".
    options
        Those of `NirRules`, `input_shape`, and the framework's own. "NODE.NAME" sets one for a single node.
    """
    settings = NirSettings(framework, options)
    with h5py.File(files.existing(path), "r") as file:
        graph = read_tree(file)["node"]
    if graph.get("type") != "NIRGraph":
        raise InputError(f"it holds a single {graph.get('type')} node, not a graph with inputs and outputs.")
    nodes, edges = flattened(graph)
    if ours := json.loads(graph.get("metadata", {}).get(KEY, "{}")):
        check_version(ours.get("version"), VERSION, "NIR export")
        network, assumed = _own_network(nodes, edges, ours, settings)
    else:
        network, assumed = foreign_network(nodes, edges, settings)
    parts = {"method": "nir", **from_fields(ours.get("model", {}))}
    if classes is not None:
        parts["classes"] = tuple(classes)
    # What was assumed before an export may be just what the settings change now.
    parts["assumptions"] = (*(() if framework or options else parts.get("assumptions", ())), *assumed)
    model = Model(network if storage is None else network.stored_as(storage), **parts)
    for words in model.assumptions:
        log.warning(words)
    return model


def _own_network(
    nodes: Sequence[FileNode], edges: Sequence[Edge], record: Mapping[str, Any], settings: NirSettings
) -> tuple[NirNetwork, list[str]]:
    """A graph that this package wrote, with its Threshold and Delay nodes again, so that faults hit what is real."""
    further = from_fields(record.get("network", {}))
    network = NirNetwork(tuple(NirNode(*each) for each in nodes), tuple(edges), NirRules(**record.get("rules", {})))
    network, assumed = replace(portable.with_thresholds(network, record.get("thresholds", [])), **further), []
    if "events" in record:
        events = from_record(record["events"], {})
        if portable.why_delays_stay(events) is None and _same_graph(network, portable.as_one_layer(events)):
            network = from_events(events)
        else:
            network, assumed = replace(network, rules=replace(network.rules, framework=None)), [_EDITED]
    if "input_shape" in settings.graph or "dt" in settings.graph:
        raise InputError("this graph was exported by unscathed, and holds its own input_shape and step.")
    base = replace(settings.preset.rules, framework=settings.preset.name) if settings.preset.name else network.rules
    neurons = neurons_of([FileNode(each.name, each.kind, each.arrays, each.options) for each in network.nodes])
    return replace(network, rules=settings.rules(base, neurons)), assumed


def _same_graph(one: NirNetwork, other: NirNetwork) -> bool:
    def content(network: NirNetwork) -> dict[tuple, np.ndarray]:
        arrays = {node: node.spread_arrays(network.wiring.given[node.name]) for node in network.nodes}
        return {(node.name, node.kind, key): values for node, each in arrays.items() for key, values in each.items()}

    first, second = content(one), content(other)
    same_parts = sorted(one.edges) == sorted(other.edges) and first.keys() == second.keys()
    return same_parts and all(np.array_equal(values, second[key]) for key, values in first.items())


def write_nir(model: Model, path: str | Path, *, native: bool = False) -> dict[str, str]:
    """Write a model that NIR can express exactly. Returns, for each framework, whether it can load the graph.

    Unless `native`, Threshold and Delay nodes are written as neurons where that is possible. The model's encoder,
    classes and rules ride in the metadata.
    """
    import nir

    network = whole = as_nir(model)
    record: dict[str, Any] = {"version": VERSION, "model": surroundings(model)}
    if not native and isinstance(model.network, EventNetwork):
        if reason := portable.why_delays_stay(model.network):
            log.info(f"The graph keeps its Delay nodes: {reason}.")
        else:
            network, record["events"] = portable.as_one_layer(model.network), to_record(model.network, None)
    elif not native:
        network = portable.without_thresholds(network)
        record["thresholds"] = [node.name for node in whole.nodes if node.kind == "Threshold"]
    further = {name: getattr(network, name) for name in ("storage", "scales", "from_module")}
    record["network"] = {name: to_record(value, None) for name, value in further.items() if value}
    record["rules"] = network.rules.in_force
    nodes = {node.name: getattr(nir, node.kind)(**_arguments(node, network)) for node in network.nodes}
    graph = nir.NIRGraph(nodes, list(network.edges), metadata={KEY: json.dumps(record)}, type_check=False)
    with files.atomic(path) as scratch:
        nir.write(scratch, graph)
        with h5py.File(scratch, "r+") as file:
            file.attrs[KEY] = checksum(file)
    return what_importers_do(network, made_here=whole is not model.network)


def _arguments(node: NirNode, network: NirNetwork) -> dict[str, Any]:
    """What the `nir` package makes this node from."""
    taken, given = np.array(network.wiring.taken[node.name]), network.wiring.given[node.name]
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
    return parts


def is_unchanged_nir(path: Path) -> bool:
    """Whether a file is an export of ours that nobody has edited. One of version 1 has no checksum to tell by."""
    with h5py.File(path, "r") as file:
        ours = json.loads(read_tree(file)["node"]["metadata"][KEY])
        return ours["version"] == 1 or file.attrs.get(KEY) == checksum(file)
