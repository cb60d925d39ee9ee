"""The options of `load` for integer models, and the model that a graph becomes under them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.ends import Arithmetic, GraphOutput
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.moves import Transpose
from unscathed.engines.integer.graph.reading import DataReading
from unscathed.engines.integer.network import IntegerNetwork
from unscathed.models.model import Model
from unscathed.support.errors import InputError, check_choice


@dataclass(frozen=True, kw_only=True)
class FileGraph:
    """What a reader has found in a file.

    Attributes
    ----------
    dequantising
        What makes real values of the output's codes, if the file says.
    channels_first
        Whether the format's layers take NCHW.
    """

    format: str
    graph: IntegerGraph
    dequantising: Arithmetic | None
    channels_first: bool
    takes_floats: bool
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class GraphOptions:
    """What a file does not say. docs/integer-models.md explains each."""

    rounding: str | None = None
    inputs: str | None = None
    layout: str | None = None
    outputs: str | None = None
    classes: Sequence[Any] | None = None

    def rule(self, known: Sequence[str]) -> str:
        """The rounding rule, of those that fit the file. The first is the default."""
        rule = known[0] if self.rounding is None else self.rounding
        check_choice("rounding rule for this file", rule, known)
        return rule

    def model(self, found: FileGraph) -> Model:
        graph, dequantising, channels_first = found.graph, found.dequantising, found.channels_first
        output, settings = graph.output, dict(graph.settings)
        outputs = self.outputs
        if outputs is None:
            # A single code says neither yes or no, nor how much, without its zero point and its scale.
            single = prod(graph.signals[output.source].shape) == 1
            outputs = "real" if output.steps or (single and dequantising) else "codes"
        check_choice("outputs", outputs, ("codes", "real"))
        if outputs == "codes":
            if output.steps and not dequantising:
                raise InputError("its outputs are computed with floats, so they have no codes.")
            output = GraphOutput(output.source)
        elif not output.steps:
            if not dequantising:
                raise InputError("it does not say what its output's codes stand for, so it gives codes only.")
            output = GraphOutput(output.source, dequantising)
        settings |= {name: value for name in ("inputs", "layout") if (value := getattr(self, name))}
        settings["outputs"] = outputs
        # A model from a framework with the other habit starts by turning its input.
        first, rank = graph.layers[0], len(graph.input.shape)
        turning = tuple(np.roll(np.arange(rank), 1 if channels_first else -1))
        turns = isinstance(first, Transpose) and first.order == turning
        reading = DataReading(self.inputs, self.layout, channels_first != turns, found.takes_floats)
        graph = replace(graph, input=replace(graph.input, reading=reading), output=output, settings=settings)
        classes = None if self.classes is None else tuple(self.classes)
        return Model(IntegerNetwork(graph), found.format, classes, assumptions=found.assumptions)
