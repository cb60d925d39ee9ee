"""A model's parts as JSON and named arrays, and back. Only the classes listed here can be rebuilt."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from typing import Any

import numpy as np

from unscathed.engines.network import Network
from unscathed.hardware.hardware import DIRECT, Hardware
from unscathed.hardware.schemes import SCHEMES
from unscathed.support.errors import InputError, check_choice, check_count

# The version of a stored model, in every format that holds one.
VERSION = 2
# A model's fields that version 1 lacks. They are left out where empty, which keeps such a model's fingerprint.
_SINCE_VERSION_2 = ("seen", "limits", "assumptions")
# A stored name must keep its meaning and its fields for as long as the format's version stands.
_CLASSES = {
    "Model": "models.model",
    "Origin": "models.model",
    "SeenRows": "data.seen.records",
    "RowHashes": "data.seen.row_hashes",
    "Columns": "models.encoders",
    "Standardiser": "models.encoders",
    "SpikeEncoder": "models.encoders",
    "Votes": "models.decoders",
    "Readout": "models.decoders",
    "Processor": "engines.event.processor",
    "EventNetwork": "engines.event.network",
    "FixedNetwork": "engines.integer.network",
    "IntegerNetwork": "engines.integer.network",
    "IntegerGraph": "engines.integer.graph.graph",
    "DataReading": "engines.integer.graph.reading",
    "Integer": "faults.storage",
    **dict.fromkeys(("GraphInput", "GraphOutput"), "engines.integer.graph.ends"),
    **dict.fromkeys(("Codes", "Weights"), "engines.integer.graph.codes"),
    **dict.fromkeys(("Rescale", "Thresholds"), "engines.integer.graph.activations"),
    **dict.fromkeys(("FullyConnected", "Convolution", "Sliding", "StoredCodes"), "engines.integer.graph.layers"),
    **dict.fromkeys(("MaxPool", "SumPool", "FloatPool", "Lookup", "PairLookup"), "engines.integer.graph.layers"),
    **dict.fromkeys(("Reshape", "Transpose", "Pad", "Crop", "Concatenate"), "engines.integer.graph.moves"),
    "DenseNetwork": "engines.torch.dense",
    "SlayerNetwork": "engines.layered.slayer.network",
    "SpikeResponse": "engines.layered.slayer.network",
    "NirNetwork": "engines.layered.nir.network",
    "NirNode": "engines.layered.nir.nodes",
    "NirRules": "engines.layered.nir.nodes",
}


def is_storable(part: object) -> bool:
    """Whether a part of a model is of one of the classes that a file can hold, and not of a subclass or a namesake."""
    if isinstance(part, Hardware):
        return type(part) in (Hardware, *SCHEMES.values())
    return type(part).__module__ == f"unscathed.{_CLASSES.get(type(part).__name__)}"


def to_record(value: Any, arrays: dict[str, np.ndarray] | None, path: str = "model") -> Any:
    """Arrays go into `arrays` under their path or, without it, into the record itself."""
    if type(value) in SCHEMES.values():
        sites = to_record(value.sites, arrays, f"{path}.sites")
        return {"class": "Protection", "fields": {"scheme": value.scheme, "sites": sites}}
    if is_dataclass(value) or isinstance(value, Network | Hardware):
        if not is_storable(value):
            raise InputError(
                f"a file holds no code, so it cannot hold this model's {type(value).__name__}, which is a class of "
                "your own. Save that part yourself, and make the model from it again."
            )
        parts = {name: to_record(part, arrays, f"{path}.{name}") for name, part in _stored_fields(value).items()}
        return {"class": type(value).__name__, "fields": parts}
    if isinstance(value, np.ndarray):
        if arrays is None and value.dtype == np.uint64 and value.ndim == 1:
            # Other tools' JSON readers would round such large numbers.
            return {"hashes": b64encode(value.astype("<u8").tobytes()).decode()}
        if arrays is None:
            return {"values": value.tolist(), "dtype": value.dtype.name}
        arrays[path] = np.array(value, order="C")
        return {"array": path}
    if isinstance(value, dict):
        return {"pairs": [[key, to_record(each, arrays, f"{path}.{key}")] for key, each in value.items()]}
    if isinstance(value, tuple | list):
        return [to_record(each, arrays, f"{path}.{place}") for place, each in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _stored_fields(value: Any) -> dict[str, Any]:
    """A dataclass's fields under the names that files give them. A model's hardware is stored as "protection"."""
    parts = {}
    for each in (each for each in fields(value) if each.init):
        name, part = each.name, getattr(value, each.name)
        # A field that came later is stored only where it is used, so that older models keep their fingerprints.
        if each.metadata.get("optional") and part == (type(part)() if each.default is MISSING else each.default):
            continue
        if name == "hardware":
            parts["protection"] = None if type(part) is Hardware else part
        elif name not in _SINCE_VERSION_2 or len(part):
            parts[name] = part
    return parts


def from_record(record: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match record:
        case {"class": "Protection", "fields": {"scheme": scheme, "sites": sites}}:
            check_choice("scheme", scheme, SCHEMES)
            return SCHEMES[scheme](from_record(sites, arrays))
        case {"class": str(name), "fields": dict(parts)}:
            check_choice("part of a model", name, _CLASSES)
            kind = getattr(import_module(f"unscathed.{_CLASSES[name]}"), name)
            return kind(**from_fields(parts, arrays))
        case {"array": str(path)}:
            return arrays[path]
        case {"values": values, "dtype": str(dtype)} if dtype.rstrip("0123456789") in (
            "int",
            "uint",
            "float",
            "bool",
        ):
            return np.array(values, dtype)
        case {"hashes": str(text)}:
            return np.frombuffer(b64decode(text, validate=True), "<u8").astype(np.uint64)
        case {"pairs": list(pairs)}:
            return {key: from_record(each, arrays) for key, each in pairs}
        case list():
            return tuple(from_record(each, arrays) for each in record)
        case dict():
            raise InputError(f"it holds a part that is not known: {sorted(record)}.")
    return record


def surroundings(model: Any, arrays: dict[str, np.ndarray] | None = None) -> dict[str, Any]:
    """Everything of a model but its network, for formats that store the network their own way."""
    parts = _stored_fields(model).items()
    return {name: to_record(part, arrays, f"model.{name}") for name, part in parts if name != "network"}


def from_fields(record: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
    """Stored fields, such as those of `surroundings`, as the keywords of their class."""
    parts = {name: from_record(each, arrays or {}) for name, each in record.items()}
    if "protection" in parts:
        parts["hardware"] = parts.pop("protection") or DIRECT
    return parts


def check_version(found: Any, known: int, what: str) -> None:
    check_count("the format's version", found)
    if found > known:
        raise InputError(
            f"it is a {what} of format version {found}, and this release reads versions up to {known}. "
            "Upgrade unscathed."
        )
