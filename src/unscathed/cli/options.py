"""Options that several commands share, spelled once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Several = Parameter(consume_multiple=True, show_default=False)

Data = Annotated[
    str, Parameter(help="iris, wine, cancer or digits; a table; an .npz with X and y; or a folder of images or speech.")
]
Source = Annotated[
    str, Parameter(help="A .safetensors model, a TENNLab JSON, a .nir, .tflite or .onnx file, or file.py:function.")
]
Folder = Annotated[Path, Parameter(help="The result folder. The same command again finishes what is missing.")]
File = Annotated[Path, Parameter(help="The file to write.")]
Faults = Annotated[
    list[str] | None,
    Parameter(help="name[,key=value...], by default synapse-dead. Repeat it to combine faults.", show_default=False),
]
Rates = Annotated[
    list[float] | None,
    Several,
    Parameter(help="By default 0, 0.1, ..., 0.9, or a log scale for bit faults, and more near the tolerated rate."),
]
Counts = Annotated[list[int] | None, Several, Parameter(help="Exact numbers of faults, in place of rates.")]
Task = Annotated[
    str | None,
    Parameter(help="classification, regression, or agreement with the undamaged answers, which needs no labels."),
]
Trials = Annotated[int, Parameter(help="Damages drawn for each network and rate.")]
Only = Annotated[
    list[str] | None, Several, Parameter(help="Globs that select groups of sites. `info MODEL` lists them.")
]
Seed = Annotated[int, Parameter(help="Fixes everything that is drawn at random.")]
SplitSeed = Annotated[int, Parameter(help="Fixes which third of the rows is held out.")]
Jobs = Annotated[int | None, Parameter(help="Cores to use; by default all that this process may.")]
Device = Annotated[str, Parameter(help="cpu or cuda. Event networks always run on the CPU.")]
Json = Annotated[bool, Parameter(help="Print the result alone, as JSON.", show_default=False)]
Force = Annotated[
    bool,
    Parameter(help="Write over files that unscathed did not write. An input is never replaced.", show_default=False),
]
Settings = Annotated[list[str] | None, Several, Parameter(name="--set", help="NAME=VALUE settings of the method.")]


@Parameter(name="*", group="Reading a table or images")
@dataclass(frozen=True)
class Table:
    target: Annotated[str | None, Parameter(help="The target column, by name or by number from 1.")] = None
    ignore: Annotated[list[str], Several, Parameter(help="Columns to leave out.")] = field(default_factory=list)
    keep: Annotated[
        list[str],
        Several,
        Parameter(help="Columns to use although they hold ids, dates or free text, or mix numbers and text."),
    ] = field(default_factory=list)
    size: Annotated[
        list[int] | None, Several, Parameter(help="Images: the side of a centre crop, or a height and a width.")
    ] = None
    channels: Annotated[int | None, Parameter(help="Images: 1 for grey or 3 for RGB.")] = None
    mean: Annotated[list[float] | None, Several, Parameter(help="Images: taken off each pixel from 0 to 1.")] = None
    std: Annotated[list[float] | None, Several, Parameter(help="Images: what each pixel is then divided by.")] = None


@Parameter(name="*", group="Reading a model")
@dataclass(frozen=True)
class Foreign:
    settings: Annotated[
        list[str],
        Several,
        Parameter(
            name="--set",
            help="NAME=VALUE for what a foreign model's file does not hold. TENNLab: steps, spikes, gap, ranges, "
            "complement, low, high. NIR: framework, step, reset. TFLite and ONNX: inputs, layout, outputs. "
            "PyTorch: storage, batch_size.",
        ),
    ] = field(default_factory=list)
    weights: Annotated[Path | None, Parameter(help="Tensors to load into a file.py:function module.")] = None
    rounding: Annotated[
        str | None,
        Parameter(
            help="The runtime whose arithmetic to follow. TFLite: tflite-micro (the default), litert-reference, litert "
            "or xnnpack. ONNX: onnxruntime (the default) or onnxruntime-int8."
        ),
    ] = None


@Parameter(name="*", group="Running")
@dataclass(frozen=True)
class Running:
    jobs: Jobs = None
    device: Device = "cpu"
    scheduler: Annotated[str | None, Parameter(help="The address of a Dask scheduler to run on.")] = None
    shard: Annotated[str | None, Parameter(help="I/N runs one share of N. `report` merges the folders.")] = None


NO_TABLE, NOT_FOREIGN, HERE = Table(), Foreign(), Running()
