"""MODEL, whichever of its forms it has; and models written for other tools."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from unscathed.data.dataset import Dataset, take
from unscathed.data.outliers import find_limits, held_within
from unscathed.engines.event.network import EventNetwork
from unscathed.faults.damage import Damage
from unscathed.formats.model_file import read_header, read_model
from unscathed.formats.recognition import ModelForm, form_of
from unscathed.formats.tennlab import is_unchanged_tennlab, read_tennlab, write_tennlab
from unscathed.models.encoders import Columns, SpikeEncoder
from unscathed.models.model import Model
from unscathed.support import files, limits
from unscathed.support.errors import InputError, check_choice, check_number, reading
from unscathed.support.progress import log

EXPORTS = ("risp", "nir", "nir-native", "tflite")
_ENCODER = ("spikes", "gap", "ranges", "complement", "low", "high")


def load(source: str | Path, *, data: Dataset | None = None, **options: Any) -> Model:
    """Read a model file, a TENNLab JSON, a .nir, .tflite or .onnx file, or `file.py:function` for a PyTorch module.

    Parameters
    ----------
    data
        Gives a foreign TENNLab network its class names, and its encoder the ranges of the training rows.
    options
        For a TENNLab network: `steps`; its encoder's `spikes`, `gap`, `ranges`, `complement`, and `low` and
        `high` in place of `data`; `classes`; `encoding`. For a NIR graph: `framework`, `step` and the others
        of docs/nir.md. For a TFLite or ONNX file: `rounding`, `inputs`, `layout`, `outputs` and `classes`, as in
        docs/integer-models.md. For a module: `weights`, and those of `from_torch`.
    """
    form = form_of(source)
    if form is ModelForm.MODULE:
        from unscathed.formats.modules import read_module

        return read_module(str(source), **options)
    if form is None and Path(source).suffix.lower() in (".py", ".pt", ".pth", ".pkl"):
        raise InputError(
            f"{source} is not a model. Name a PyTorch module as file.py:function, where the function returns it."
        )
    if form is ModelForm.NIR:
        from unscathed.formats.nir.files import read_nir

        path = files.existing(source)
        with reading(path, "NIR graph"):
            return read_nir(path, **options)
    if form in (ModelForm.TFLITE, ModelForm.ONNX):
        return _read_integer_model(files.existing(source, limits.INTEGER_MODEL_BYTES), form, options)
    ours = form is ModelForm.MODEL_FILE
    path = files.existing(source, limits.ARRAY_BYTES if ours else limits.TEXT_BYTES)
    with reading(path, "model file" if ours else "TENNLab network"):
        model = read_model(path) if ours else read_tennlab(path)
    return configured(model, data, options)


def _read_integer_model(path: Path, form: ModelForm, options: Mapping[str, Any]) -> Model:
    from unscathed.formats.graphs.options import GraphOptions
    from unscathed.formats.onnx.reading import read_onnx
    from unscathed.formats.tflite.reading import read_tflite

    what, read = ("TFLite model", read_tflite) if form is ModelForm.TFLITE else ("ONNX model", read_onnx)
    _check_options(options, "an integer model", [each.name for each in fields(GraphOptions)])
    with reading(path, what):
        return read(path, GraphOptions(**options))


def _check_options(options: Mapping[str, Any], what: str, known: list[str]) -> None:
    for name in options:
        check_choice(f"option for {what}", name, known)


def configured(model: Model, data: Dataset | None, options: Mapping[str, Any]) -> Model:
    """Apply the `data` and `options` of `load`. A TENNLab file holds no number of steps, class names or encoder."""
    network = model.network
    if not isinstance(network, EventNetwork):
        _check_options(options, "this model", [])
        return model
    _check_options(options, "this model", ["steps", "classes", "encoding", *(() if model.encoder else _ENCODER)])
    if "steps" in options or "encoding" in options:
        processor = replace(network.processor, encoding=options.get("encoding", network.processor.encoding))
        model = replace(model, network=replace(network, steps=options.get("steps", network.steps), processor=processor))
    if "classes" in options:
        model = replace(model, classes=tuple(options["classes"]))
    elif model.classes is None and data is not None and data.y is not None:
        labels = np.unique(data.y)
        if len(labels) == len(network.outputs):
            model = replace(model, classes=tuple(labels.tolist()))
    settings = {name: options[name] for name in _ENCODER if name in options}
    if model.encoder or not (settings or (data is not None and len(data.X.shape) == 2)):
        return model
    if not options.get("steps", network.steps):
        raise InputError("a TENNLab file does not say how long to run. Give it steps, such as --set steps=50.")
    if "low" in settings or "high" in settings:
        low, high = settings.pop("low", 0), settings.pop("high", 1)
        check_number("ranges", ranges := settings.get("ranges", 1), 1, 64, whole=True)
        rows = np.empty((2, max(1, len(network.inputs) // (ranges * (2 if settings.get("complement") else 1)))))
        with reading("low and high", "range, one number or one for each feature"):
            rows[0], rows[1] = low, high
    elif data is not None and data.y is not None:
        training = data.split()[0]
        rows = take(data.X, training)
        if hasattr(rows, "columns"):
            model = replace(model, columns=Columns.fit(rows))
            rows = model.numbers(rows)
        rows = np.asarray(rows).reshape(len(rows), -1)
        rows = held_within(rows, find_limits(rows, data.y[training]))
        log.info(f"The encoder's ranges come from {len(rows):,} training rows (split seed 0).")
    else:
        raise InputError(
            "this network's encoder needs the features' range. Give it low and high, such as --set low=0 high=8."
        )
    try:
        return replace(model, encoder=SpikeEncoder.fit(rows, **settings))
    except InputError as error:
        raise InputError(f"{error} The options ranges and complement set how many inputs a feature has.") from error


def is_ours(path: Path) -> bool:
    """Whether a file is a model or an export just as unscathed wrote it."""
    try:
        if files.is_safetensors(path):
            content = read_header(path)
            return bool(read_model(path) if "model" in content else content)
        with path.open("rb") as file:
            if file.read(4) != b"\x89HDF":
                return is_unchanged_tennlab(files.existing(path, limits.TEXT_BYTES))
        from unscathed.formats.nir.files import is_unchanged_nir

        return is_unchanged_nir(path)
    except Exception:
        # Whatever keeps it from being read, it is not as we would have written it.
        return False


def export(model: Model, path: str | Path, *, to: str, damage: Damage | None = None) -> dict[str, str]:
    """Write a model for TENNLab's processor (`to="risp"`), as a NIR graph (`to="nir"`), or as a TFLite file.

    With `to="tflite"`, the model must come from such a file, and the new one holds the stored faults of `damage`.
    "nir-native" keeps the Threshold and Delay nodes that "nir" writes as neurons. For NIR, the result says whether each
    framework can load the graph.
    """
    check_choice("format", to, EXPORTS)
    if to == "tflite":
        from unscathed.formats.tflite.writing import write_tflite

        write_tflite(model, Path(path), damage or Damage())
    elif damage is not None:
        raise InputError("only a TFLite file can be written with faults in it.")
    elif to == "risp":
        write_tennlab(model, Path(path))
    else:
        from unscathed.formats.nir.files import write_nir

        return write_nir(model, Path(path), native=to == "nir-native")
    return {}
