"""Which form of model a MODEL argument names. This reads no more than a file's first bytes."""

import re
from enum import Enum, auto
from pathlib import Path

from unscathed.support.files import is_safetensors


class ModelForm(Enum):
    MODULE = auto()
    MODEL_FILE = auto()
    NIR = auto()
    TENNLAB = auto()
    TFLITE = auto()
    ONNX = auto()


_SUFFIXES = {
    ".safetensors": ModelForm.MODEL_FILE,
    ".nir": ModelForm.NIR,
    ".json": ModelForm.TENNLAB,
    ".tflite": ModelForm.TFLITE,
    ".onnx": ModelForm.ONNX,
    ".qonnx": ModelForm.ONNX,
}


def module_parts(source: str | Path) -> tuple[Path, str] | None:
    """The file and the function of `file.py:function`. None for any other argument."""
    match = re.fullmatch(r"(.+\.py):(\w+)", str(source))
    return (Path(match[1]), match[2]) if match else None


def file_of(source: str | Path) -> Path:
    """The file that an argument makes us read."""
    return parts[0] if (parts := module_parts(source)) else Path(source)


def form_of(source: str | Path) -> ModelForm | None:
    """The form of a model, by its content where that tells and otherwise by its name. None for what is no model."""
    if module_parts(source):
        return ModelForm.MODULE
    path = Path(source)
    form = _SUFFIXES.get(path.suffix.lower())
    if not path.is_file():
        return form
    if is_safetensors(path):
        return ModelForm.MODEL_FILE
    with path.open("rb") as file:
        start = file.read(256)
    if start[4:8] == b"TFL3":
        return ModelForm.TFLITE
    return form or (ModelForm.TENNLAB if start.lstrip().startswith(b"{") else None)
