"""Users' own PyTorch modules: as objects, as `file.py:function`, and their tensors in a file."""

import importlib.util
import sys
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import getfullargspec
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.libraries.exported import as_module, fixed_batch
from unscathed.engines.torch.module import ModuleNetwork
from unscathed.engines.torch.weights.saving import load_tensors
from unscathed.formats.model_file import read_header
from unscathed.formats.recognition import module_parts
from unscathed.formats.records import from_fields
from unscathed.models.model import Model
from unscathed.support import files, limits
from unscathed.support.errors import InputError, check_choice, reading, unknown
from unscathed.support.identity import digest


def from_torch(
    module: nn.Module | torch.export.ExportedProgram,
    *,
    classes: Sequence[Any] | None = None,
    storage: str | None = None,
    steps: int | None = None,
    stepwise: bool = False,
    time_first: bool = False,
    batch_size: int | None = None,
    output: Callable[[Any], torch.Tensor] | None = None,
    reset: Callable[[Any], Any] | str | None = None,
) -> Model:
    """A model that runs `module` in evaluation mode. The module is neither copied nor changed.

    Parameters
    ----------
    classes
        The label of each output. Without them, labels are the outputs' numbers.
    storage
        Hold float synapses as "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int2" to "int16", or such as
        "int8-sign-magnitude". Integers and float8 have a scale for each channel, or one in all as in "int8-per-tensor".
    steps
        Call the module this many times with the same input, and sum its outputs.
    stepwise
        Inputs have shape (samples, steps, ...): call the module once a step, and sum its outputs.
    time_first
        Inputs have shape (samples, steps, ...), and the module takes (steps, samples, ...).
    batch_size
        Samples in one call. By default it follows from their size.
    output
        Turns what the module returns into a tensor with a row a sample. By default that is the first
        tensor, and a spiking module's record of steps is summed.
    reset
        Clears the state that the module keeps between calls: a function that takes the module, or the name of a
        method. The neurons of snnTorch, SpikingJelly and Sinabs need none.
    """
    module = as_module(module)
    batch_size = batch_size or fixed_batch(module, time_first)
    network = ModuleNetwork(module, Calling(steps, stepwise, time_first, batch_size, output, reset), storage)
    return Model(network, "module", None if classes is None else tuple(np.asarray(classes).tolist()))


def read_module(spec: str, /, weights: str | Path | None = None, **options: Any) -> Model:
    """The module that `file.py:function` returns, with the tensors in `weights`. This runs the file.

    `options` are those of `from_torch`.
    """
    for name in options:
        check_choice("option for a module", name, ["weights", *getfullargspec(from_torch).kwonlyargs])
    if not (parts := module_parts(spec)):
        raise InputError(f'name a module as file.py:function, not "{spec}".')
    file, function = parts
    build = partial(_build, files.existing(file, limits.TEXT_BYTES).resolve(), function)
    module = build()
    saved: dict[str, Any] = {}
    kept: dict[str, Any] = {}
    if weights is not None:
        path = files.existing(weights)
        with reading(path, "safetensors file of weights"):
            if zipfile.is_zipfile(path):
                raise InputError(
                    f"it is a pickle, which can run code. Load it yourself in {function}(), or write the state dict "
                    "with safetensors.torch.save_file."
                )
            content = read_header(path)
            if "model" in content:
                raise InputError("it is a whole model, so name it in place of the module.")
            kept = {"values": load_tensors(module, safetensors.torch.load_file(path), shifted="scales" in content)}
            if "scales" in content and str(content["options"].get("storage")).startswith("int"):
                # The first version had one scale a tensor, and no word for it.
                content["options"]["storage"] += "-per-tensor"
            if content:
                options = content["options"] | {k: v for k, v in options.items() if v is not None}
                saved = from_fields(content["surroundings"])
                kept["ranges"] = {name: tuple(ends) for name, ends in content["ranges"].items()}
                if options.get("storage") == content["options"].get("storage"):
                    kept["scales"] = dict(content.get("scales") or content.get("channel scales") or {})
    model: Any = from_torch(module, **options)
    saved |= {"method": function, "classes": model.classes or saved.get("classes")}
    return replace(model, network=replace(model.network, build=build, **kept), **saved)


def _build(path: Path, function: str) -> nn.Module:
    name = f"_unscathed_module_{digest(str(path))}"
    location = importlib.util.spec_from_file_location(name, path)
    assert location and location.loader
    # As when Python runs the file, it can import its neighbours.
    sys.path.insert(0, str(path.parent))
    try:
        # A function that draws its weights gives the same module each time, so that a campaign can resume.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            source = sys.modules[name] = importlib.util.module_from_spec(location)
            exec(compile(path.read_bytes(), path, "exec"), vars(source))
            if not callable(getattr(source, function, None)):
                own = (k for k, v in vars(source).items() if getattr(v, "__module__", None) == name)
                raise unknown(f"function of {path.name}", function, own)
            module = getattr(source, function)()
            module = as_module(module)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"running {path}:{function} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    if not isinstance(module, nn.Module):
        raise InputError(f"{path}:{function} must return a torch.nn.Module, not a {type(module).__name__}.")
    return module
