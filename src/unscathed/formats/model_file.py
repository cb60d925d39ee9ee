"""The model file: arrays in safetensors, and what they mean as JSON in its header."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from unscathed.formats.records import VERSION, check_version, from_record, is_storable, surroundings, to_record
from unscathed.hardware.hardware import DIRECT
from unscathed.models.model import Model
from unscathed.support import files
from unscathed.support.errors import InputError
from unscathed.support.identity import digest

KEY = "unscathed"


def header(content: dict[str, Any]) -> dict[str, str]:
    return {KEY: json.dumps({"version": VERSION, **content})}


def to_bytes(model: Model) -> bytes:
    if tensors := model.network.tensor_file(lambda content: header({"surroundings": surroundings(model), **content})):
        return tensors
    arrays: dict[str, np.ndarray] = {}
    record = to_record(model, arrays)
    return safetensors.numpy.save(arrays, header({"model": record, "checksum": _checksum(record, arrays)}))


def save(model: Model, path: str | Path) -> None:
    """Write a model file. For a user's own module it holds tensors only, which `weights=` loads."""
    if not isinstance(model, Model):
        raise InputError(f"only a model can be saved, not a {type(model).__name__}. A trainer's is its model_.")
    files.write(path, to_bytes(model))


def read_header(path: Path) -> dict[str, Any]:
    """Our part of a safetensors file's header; empty for a file that something else wrote."""
    with safe_open(path, "numpy") as file:
        content = json.loads((file.metadata() or {}).get(KEY, "{}"))
    if content:
        check_version(content.get("version"), VERSION, "model file")
    return content


def read_model(path: Path) -> Model:
    content = read_header(path)
    if "model" not in content:
        raise InputError(
            "it holds tensors but no model. Name the module as file.py:function, and this file in --weights."
        )
    arrays = safetensors.numpy.load_file(path)
    if content["checksum"] != _checksum(content["model"], arrays):
        raise InputError("its content does not match its checksum, so the file is damaged.")
    model = from_record(content["model"], arrays)
    if not isinstance(model, Model):
        raise InputError("it holds no model.")
    return model


def _checksum(record: Any, arrays: dict[str, np.ndarray]) -> str:
    return digest(record, *(arrays[name] for name in sorted(arrays)))


def fingerprint(model: Model) -> str:
    """The same for models that compute the same from the same numbers."""
    arrays: dict[str, np.ndarray] = {}
    # These change none of a model's answers, and result folders hold fingerprints without them.
    model = replace(model, seen=(), assumptions=())
    if not is_storable(model.hardware):
        return digest(fingerprint(replace(model, hardware=DIRECT)), model.hardware.fingerprint())
    if is_storable(model.network):
        return _checksum(to_record(model, arrays), arrays)
    return digest(_checksum(surroundings(model, arrays), arrays), model.network.fingerprint())
