"""TENNLab's network JSON, for the RISP processor."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from unscathed.engines.event.network import EventNetwork
from unscathed.engines.event.processor import Processor
from unscathed.faults.storage import Integer
from unscathed.formats.model_file import KEY
from unscathed.formats.records import VERSION, check_version, from_fields, surroundings
from unscathed.models.model import Model
from unscathed.support import files
from unscathed.support.errors import InputError, check_choice, check_count
from unscathed.support.identity import digest

_INTEGER, _FLOAT, _BOOLEAN = 73, 68, 66
_NOISE = ("noisy_stddev", "stds")


def _number(text: str) -> float:
    """TENNLab writes whole numbers as 7 or as 7.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _processor(associated: dict[str, Any], encoding: str) -> Processor:
    name = (associated.get("other") or {}).get("proc_name", "risp")
    if name != "risp":
        raise InputError(f'it is for the processor "{name}", whose dynamics differ. Only "risp" is supported.')
    given = dict(associated["proc_params"])
    for key in _NOISE:
        if np.any(given.pop(key, 0)):
            raise InputError(f'it sets "{key}": random noise per event cannot be reproduced. Remove that setting.')
    given.pop("noisy_seed", None)
    if "tracked_timesteps" in given:
        raise InputError('it is for the processor "vrisp", whose dynamics differ. Only "risp" is supported.')
    for key in given:
        check_choice("RISP parameter", key, [field.name for field in fields(Processor) if field.name != "encoding"])
    needed = ["discrete", "max_delay", "min_threshold", "max_threshold", "min_potential"]
    if table := tuple(map(float, given.get("weights", ()))):
        given |= {"weights": table, "min_weight": min(table), "max_weight": max(table)}
    else:
        given["weights"] = ()
        needed += ["min_weight", "max_weight"]
    if absent := [key for key in needed if key not in given]:
        raise InputError(f'its proc_params lack "{absent[0]}".')
    return Processor(**given, encoding=encoding)


def _values(items: list[dict[str, Any]], properties: list[dict[str, Any]], name: str) -> list[float]:
    index = {each["name"]: each["index"] for each in properties}.get(name)
    if index is None:
        raise InputError(f'its Properties lack "{name}", which RISP needs.')
    check_count(f"the index of {name}", index, 0)
    values = [item["values"][index] for item in items]
    if strange := [value for value in values if not isinstance(value, int | float)]:
        raise InputError(f"a {name} is {json.dumps(strange[0])}, which is not a number.")
    return values


def read_tennlab(path: Path) -> Model:
    content = json.loads(path.read_bytes(), parse_float=_number)
    associated, properties = content["Associated_Data"], content["Properties"]
    ours = associated.get(KEY, {})
    if ours:
        check_version(ours["version"], VERSION, "network")
    processor = _processor(associated, ours.get("encoding", Processor.encoding))
    for node in content["Nodes"]:
        check_count("a node's id", node["id"], 0, 2**32 - 1)
    nodes, edges = sorted(content["Nodes"], key=lambda node: node["id"]), content["Edges"]
    number = {node["id"]: place for place, node in enumerate(nodes)}
    if len(number) < len(nodes):
        raise InputError("two of its nodes have the same id.")

    def neurons(ids: list[int], where: str) -> np.ndarray:
        if strangers := [each for each in ids if each not in number]:
            raise InputError(f"its {where} name node {strangers[0]}, which is not among its Nodes.")
        return np.array([number[each] for each in ids], np.int32)

    leaky = [processor.leak_mode == "all"] * len(nodes)
    if processor.leak_mode == "configurable":
        leaky = [value != 0 for value in _values(nodes, properties["node_properties"], "Leak")]
    network = EventNetwork(
        thresholds=np.array(_values(nodes, properties["node_properties"], "Threshold")),
        leaky=np.array(leaky),
        sources=neurons([edge["from"] for edge in edges], "Edges"),
        targets=neurons([edge["to"] for edge in edges], "Edges"),
        weights=np.array(_values(edges, properties["edge_properties"], "Weight")),
        delays=np.array(_values(edges, properties["edge_properties"], "Delay")),
        inputs=neurons(content["Inputs"], "Inputs"),
        outputs=neurons(content["Outputs"], "Outputs"),
        processor=processor,
        steps=ours.get("steps"),
        ids=None if list(number) == list(range(len(nodes))) else np.array(list(number), np.int64),
        names=tuple(str(node.get("name", "")) for node in nodes) if any("name" in node for node in nodes) else None,
    )
    return Model(network, **from_fields(ours.get("model", {"method": path.stem})))


def _property(name: str, kind: int, index: int, low: float, high: float) -> dict[str, Any]:
    return {
        "name": name,
        "type": kind,
        "index": index,
        "size": 1,
        "min_value": float(low),
        "max_value": float(high),
    }


def _parameters(processor: Processor) -> dict[str, Any]:
    parameters = asdict(processor) | {"spike_value_factor": processor.factor}
    unwanted = ["min_weight", "max_weight"] if processor.weights else ["weights", "inputs_from_weights"]
    unwanted += ["encoding", *(["spike_value_factor"] if processor.inputs_from_weights else [])]
    return {key: value for key, value in parameters.items() if key not in unwanted}


def to_tennlab(model: Model) -> dict[str, Any]:
    network = model.network
    if not isinstance(network, EventNetwork):
        raise InputError(
            f"RISP runs event networks (eons, reservoir, compact), and this {model.method} model is not one."
        )
    processor, storage = network.processor, network.processor.weight_storage
    kind, leak = _INTEGER if processor.discrete else _FLOAT, processor.leak_mode == "configurable"
    weight = _property("Weight", _INTEGER if isinstance(storage, Integer) else _FLOAT, 0, *processor.weight_range)
    ids = np.arange(len(network.thresholds)) if network.ids is None else network.ids
    values = np.column_stack([network.thresholds, network.leaky][: 1 + leak]).tolist()
    names = network.names or [""] * len(ids)
    edges = (ids[network.sources], ids[network.targets], network.weights, network.delays)
    return {
        "Properties": {
            "node_properties": [
                _property("Threshold", kind, 0, processor.min_threshold, processor.max_threshold),
                *([_property("Leak", _BOOLEAN, 1, 0, 1)] if leak else []),
            ],
            "edge_properties": [weight, _property("Delay", _INTEGER, 1, 1, processor.max_delay)],
            "network_properties": [],
        },
        "Nodes": [
            {"id": node, "values": each, **({"name": name} if name else {})}
            for node, each, name in zip(ids.tolist(), values, names, strict=True)
        ],
        "Edges": [
            {"from": source, "to": target, "values": each}
            for source, target, *each in zip(*(column.tolist() for column in edges), strict=True)
        ],
        "Inputs": ids[network.inputs].tolist(),
        "Outputs": ids[network.outputs].tolist(),
        "Network_Values": [],
        "Associated_Data": {
            "other": {"proc_name": "risp"},
            "proc_params": _parameters(processor),
            KEY: {
                "version": VERSION,
                "steps": network.steps,
                "encoding": processor.encoding,
                "model": surroundings(model),
            },
        },
    }


def write_tennlab(model: Model, path: Path) -> None:
    content = to_tennlab(model)
    content["Associated_Data"][KEY]["checksum"] = digest(content)
    files.write(path, json.dumps(content, indent=1) + "\n")


def is_unchanged_tennlab(path: Path) -> bool:
    """Whether a file is an export of ours that nobody has edited. One of version 1 has no checksum to tell by."""
    content = json.loads(path.read_bytes())
    checksum = content["Associated_Data"][KEY].pop("checksum", None)
    return checksum in (None, digest(content))
