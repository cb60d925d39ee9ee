"""The two networks of the integer engine: any graph, and the fixed-point network that `FixedPoint` trains."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from unscathed.engines.integer.engine import GraphNetwork, IntegerInputs
from unscathed.engines.integer.graph.activations import Thresholds
from unscathed.engines.integer.graph.codes import Codes, Weights, settle
from unscathed.engines.integer.graph.ends import GraphInput, GraphOutput
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import FullyConnected, StoredCodes, WeightedLayer
from unscathed.engines.integer.validation import check_network
from unscathed.engines.network import Chain, Differentiable, MissingAbilityError
from unscathed.faults.sites import Kind, Sites
from unscathed.faults.storage import Integer
from unscathed.support.errors import InputError, check_choice
from unscathed.support.identity import digest


def _shaped(sites: Sites, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """New values for some stored groups, in those groups' shapes."""
    for name, each in values.items():
        check_choice("group", name, (group.name for group in sites if not group.kind.is_signal))
        if np.shape(each) not in (sites[name].shape, (sites[name].size,)):
            raise InputError(f'values of shape {np.shape(each)} do not fit "{name}", of shape {sites[name].shape}.')
    return {name: np.reshape(each, sites[name].shape) for name, each in values.items()}


@dataclass(frozen=True, eq=False)
class IntegerNetwork(GraphNetwork):
    """Any integer graph, such as that of a TFLite or an ONNX file."""

    ranks_by_changed = True
    # With its norms folded into the weights, a deep model loses what it has learned to steps of whole codes.
    largest_step = 0.25

    graph: IntegerGraph

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.graph.settings)

    def fingerprint(self) -> str:
        return digest(*self.graph.parts())

    def with_values(self, values: Mapping[str, np.ndarray]) -> "IntegerNetwork":
        values = _shaped(self.sites, values)
        for name, each in values.items():
            if self.sites[name].values.dtype.kind == "f":
                if np.any(each % 1):
                    raise MissingAbilityError(f'"{name}" holds only ±1, so it cannot store a weight of 0.')
                values[name] = each.astype(np.int8)
        layers = []
        for layer in self.graph.layers:
            weights, bias = (values.get(f"{layer.name}.{part}") for part in ("weight", "bias"))
            if isinstance(layer, WeightedLayer):
                layer = layer if bias is None else replace(layer, bias=bias)
                layer = layer if weights is None else replace(layer, weights=replace(layer.weights, values=weights))
            elif isinstance(layer, StoredCodes) and bias is not None:
                layer = replace(layer, values=bias)
            layers.append(layer)
        return IntegerNetwork(replace(self.graph, layers=tuple(layers)))

    def clipped(self, batches: Iterable[IntegerInputs]) -> "IntegerNetwork | None":
        """Each layer's codes held to those seen, and to its zero point. None if all take their whole format."""
        plain = IntegerNetwork(replace(self.graph, ranges={})) if self.graph.ranges else self
        formats: dict[str, Any] = {name: self.graph.signals[name].codes for name in self.graph.clippable}
        seen = {name: (form.zero, form.zero) for name, form in formats.items()}
        for inputs in batches:
            for name, codes in plain.undamaged_codes(inputs):
                if name in seen:
                    seen[name] = min(seen[name][0], int(codes.min())), max(seen[name][1], int(codes.max()))
        ranges = {name: ends for name, ends in seen.items() if ends[1] - ends[0] + 1 < 2 ** formats[name].storage.bits}
        return IntegerNetwork(replace(self.graph, ranges=ranges)) if ranges else None


@dataclass(frozen=True, eq=False)
class FixedNetwork(GraphNetwork):
    """Layers "fc1", "fc2", ... of logistic neurons, and a last layer whose accumulators are the outputs.

    A hidden neuron's level is the number of its layer's thresholds that `weights @ signals + bias` reaches.
    The inputs are whole numbers from −128 to 127.

    Attributes
    ----------
    weights
        int8 codes, shape (outputs, inputs), from −(levels − 1)/2 to (levels − 1)/2.
    biases
        int32, on the accumulator's grid, stored in `bias_bits` bits.
    thresholds
        For each hidden layer, 2**bits − 1 ascending int32 accumulator values.
    steps, input_step
        The real value of a weight of 1 in each layer, and of an input of 1. Only retraining reads them.
    encoding
        How signed codes are stored: "twos-complement" or "sign-magnitude".
    """

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    thresholds: tuple[np.ndarray, ...]
    steps: tuple[float, ...]
    input_step: float = 1.0
    levels: int = 3
    bias_bits: int = 32
    encoding: str = "twos-complement"

    def __post_init__(self) -> None:
        settle(self, **check_network(vars(self)))
        codes = Integer(-(self.levels // 2), self.levels // 2, self.encoding)
        words = Integer(1 - 2 ** (self.bias_bits - 1), 2 ** (self.bias_bits - 1) - 1, self.encoding)
        names = ["input", *(f"fc{number + 1}" for number in range(len(self.weights)))]
        activations = [*((Thresholds(table[None]), Codes(0, self.top)) for table in self.thresholds), (None, None)]
        layers = tuple(
            FullyConnected(name, (source,), Weights(weights, "OI", codes), bias, *activation, words)
            for (source, name), weights, bias, activation in zip(
                pairwise(names), self.weights, self.biases, activations, strict=True
            )
        )
        graph = IntegerGraph(GraphInput("input", self.weights[0].shape[1:], Codes()), layers, GraphOutput(names[-1]))
        settle(self, graph=graph, weights=tuple(layer.weights.values for layer in layers))

    @property
    def top(self) -> int:
        """The highest level of a hidden neuron."""
        return len(self.thresholds[0])

    def with_values(self, values: Mapping[str, np.ndarray]) -> "FixedNetwork":
        values = _shaped(self.sites, values)
        weights, biases = (
            tuple(values.get(f"fc{number}.{part}", own) for number, own in enumerate(arrays, 1))
            for part, arrays in (("weight", self.weights), ("bias", self.biases))
        )
        return replace(self, weights=weights, biases=biases)

    def differentiable(self, inputs: IntegerInputs, smooth: Any = None) -> Differentiable:
        """Levels are those of the tables, and have the slope of the sigmoid that the tables round."""
        units = [step * (1 / self.top if depth else self.input_step) for depth, step in enumerate(self.steps)]
        sigmoids = {
            layer.name: lambda sums, unit=unit: (sums * unit).sigmoid() * self.top
            for layer, unit in zip(self.graph.layers, units, strict=True)
        }
        return super().differentiable(inputs, sigmoids)

    def chains(self, inputs: Any = None) -> list[Chain]:
        pairs = pairwise(layer.name for layer in self.graph.layers)
        return [Chain([f"{a}.weight", f"{a}.bias"], [f"{b}.weight"], a) for a, b in pairs]

    def level_counts(self, inputs: IntegerInputs) -> np.ndarray:
        """How many outputs of the undamaged hidden neurons are at each level."""
        counts = [np.bincount(codes.ravel(), minlength=self.top + 1) for _, codes in self.undamaged_codes(inputs)]
        return np.sum(counts, axis=0)

    def fingerprint(self) -> str:
        groups = (group for group in self.sites if group.kind is not Kind.ACCUMULATOR)
        parts = (part for group in groups for part in (group.name, str(group.storage), group.values))
        return digest(digest(type(self).__qualname__, self.settings, *parts), *self.thresholds)

    @property
    def settings(self) -> dict[str, Any]:
        return {"weight levels": self.levels, "signal bits": self.top.bit_length(), "encoding": self.encoding}
