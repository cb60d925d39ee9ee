"""A feed-forward network that computes with integers alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from unscathed.engines.integer.engine import GraphNetwork
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.layer import Layer, depth_of
from unscathed.engines.integer.scan import Scanner
from unscathed.engines.integer.validation import check_inputs, check_network
from unscathed.engines.network import Chain, Differentiable, Network, Outputs, chunks
from unscathed.engines.single_faults import Effects, Scorer
from unscathed.engines.tensors import substitute
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import WorkingCopy, count_altered
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.faults.storage import Float, Integer
from unscathed.support.devices import check_device
from unscathed.support.errors import check_choice
from unscathed.support.identity import digest

_BATCH = 1024
# The most memory that prepared inputs spend on the undamaged signals.
_KEPT_BYTES = 2**28


@dataclass(eq=False)
class IntegerInputs:
    """Inputs in batches of shape (features, samples), and what is kept from one evaluation to the next."""

    network: "FixedNetwork"
    batches: list[torch.Tensor]
    samples: int
    copies: dict[str, WorkingCopy] = field(default_factory=dict)
    signals: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)
    scanner: Scanner | None = None

    def __len__(self) -> int:
        return self.samples


@dataclass(frozen=True, eq=False)
class FixedNetwork(Network):
    """Layers "fc1", "fc2", ... of logistic neurons, and a last layer whose accumulators are the outputs.

    A hidden neuron's level is the number of its layer's thresholds that `weights @ signals + bias` reaches.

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

    engine = "integer"

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    thresholds: tuple[np.ndarray, ...]
    steps: tuple[float, ...]
    input_step: float = 1.0
    levels: int = 3
    bias_bits: int = 32
    encoding: str = "twos-complement"

    def __post_init__(self) -> None:
        for name, value in check_network(vars(self)).items():
            object.__setattr__(self, name, value)

    @property
    def top(self) -> int:
        """The highest level of a hidden neuron."""
        return len(self.thresholds[0])

    @cached_property
    def layers(self) -> list[Layer]:
        codes = Integer(-(self.levels // 2), self.levels // 2, self.encoding)
        words = Integer(1 - 2 ** (self.bias_bits - 1), 2 ** (self.bias_bits - 1) - 1, self.encoding)
        layers: list[Layer] = []
        for number, (weights, bias, thresholds) in enumerate(
            zip(self.weights, self.biases, (*self.thresholds, None), strict=True), 1
        ):
            name = f"fc{number}"
            if thresholds is None:
                highest = weights.clip(0).sum(axis=1, dtype=np.float64) * self.top + bias
                neurons = Group(name, Kind.NEURON, highest, Float("float64"), "output")
            else:
                neurons = Group(name, Kind.NEURON, np.full(len(bias), self.top), Integer(0, self.top))
            weight = Group(f"{name}.weight", Kind.SYNAPSE, weights, codes)
            groups = weight, Group(f"{name}.bias", Kind.SYNAPSE, bias, words, "bias"), neurons
            offset = 128 if thresholds is not None and self.top > 127 else 0
            layers.append(Layer(*groups, thresholds, layers[-1].offset if layers else 0, offset))
        return layers

    @cached_property
    def sites(self) -> Sites:
        return Sites(group for layer in self.layers for group in layer[:3])

    def with_values(self, values: Mapping[str, np.ndarray]) -> "FixedNetwork":
        for name in values:
            check_choice("group", name, (group.name for group in self.sites if not group.kind.is_signal))
        weights = tuple(values.get(layer.weight.name, layer.weight.values) for layer in self.layers)
        biases = tuple(values.get(layer.bias.name, layer.bias.values) for layer in self.layers)
        return replace(self, weights=weights, biases=biases)

    def differentiable(self, inputs: IntegerInputs) -> Differentiable:
        """Levels are those of the tables, and have the slope of the sigmoid that the tables round."""
        samples = torch.cat([batch.T for batch in inputs.batches])

        def forward(rows: np.ndarray, values: Mapping[str, torch.Tensor], damage: Damage) -> torch.Tensor:
            signals, edits = samples[rows].float(), damage.by_group()
            for depth, layer in enumerate(self.layers):
                weights = values[layer.weight.name].view(layer.weight.shape)
                signals = torch.nn.functional.linear(signals, weights, values[layer.bias.name])
                if layer.thresholds is not None:
                    unit = self.steps[depth] * (1 / self.top if depth else self.input_step)
                    sums = signals.detach().int().view(1, -1)
                    levels = layer.outputs(sums, sums.new_zeros(1, dtype=torch.int64)).view_as(signals)
                    signals = substitute((signals * unit).sigmoid() * self.top, levels.float() + layer.offset)
                signals = damage_outputs(signals, layer.neurons, edits.get(layer.neurons.name, ()), rows)
            return signals

        return Differentiable([group for group in self.sites if group.kind.is_weight], forward)

    def chains(self, inputs: Any = None) -> list[Chain]:
        return [Chain([a.weight.name, a.bias.name], [b.weight.name], a.neurons.name) for a, b in pairwise(self.layers)]

    def prepare(self, inputs: Any, *, device: str = "cpu") -> IntegerInputs:
        """From whole numbers in −128..127, shape (samples, features)."""
        check_device(device)
        rows = check_inputs(inputs, self.input_width)
        batches = [
            torch.from_numpy(rows[start : start + _BATCH].T.copy()).to(device) for start in range(0, len(rows), _BATCH)
        ]
        return IntegerInputs(self, batches, len(rows))

    def _own(self, inputs: IntegerInputs) -> IntegerInputs:
        """These inputs, without what another network has kept in them."""
        return inputs if inputs.network is self else IntegerInputs(self, inputs.batches, inputs.samples)

    def evaluate(self, inputs: IntegerInputs, damages: Sequence[Damage]) -> Iterator[Outputs]:
        inputs = self._own(inputs)
        for chunk in chunks(damages, 8 * inputs.samples * self.output_width):
            values = np.empty((len(chunk), inputs.samples, self.output_width), np.int64)
            altered = [self._run(inputs, damage, out) for damage, out in zip(chunk, values, strict=True)]
            yield Outputs(values, np.array(altered, np.int64))

    def _run(self, inputs: IntegerInputs, damage: Damage, out: np.ndarray) -> int:
        edits = damage.by_group()
        last = len(self.layers) - 1
        first = min((depth_of(self.layers, self.sites[name]) for name in edits), default=last)
        loaded, altered = self._load(inputs, edits)
        keeps = inputs.samples * sum(map(len, self.biases)) <= _KEPT_BYTES
        for batch, signals in enumerate(inputs.batches):
            rows = np.arange(batch * _BATCH, batch * _BATCH + signals.shape[1])
            start = first if (batch, first) in inputs.signals else 0
            signals = inputs.signals.get((batch, start), signals)
            for depth in range(start, last + 1):
                if keeps and 0 < depth <= first:
                    inputs.signals[batch, depth] = signals
                layer, (weights, bias) = self.layers[depth], loaded[depth]
                signals = layer.outputs(layer.sums(weights, signals), bias)
                layer.damage(signals, edits.get(layer.neurons.name, ()), rows)
            out[rows[0] : rows[-1] + 1] = signals.cpu().numpy().T
        return altered

    def _load(self, inputs: IntegerInputs, edits: dict[str, list[Edit]]) -> tuple[list[tuple], int]:
        """Each layer's weights and bias under the edits, valid until the next call, and how many sites change."""
        values, altered = {group.name: group.flat for group in self.sites}, 0
        for name, each in edits.items():
            if (group := self.sites[name]).kind.is_signal:
                altered += count_altered(group, each)
                continue
            if name not in inputs.copies:
                inputs.copies[name] = WorkingCopy(group)
            altered += inputs.copies[name].damage(each)
            values[name] = inputs.copies[name].values
        device = inputs.batches[0].device
        return [each.tensors(values[each.weight.name], values[each.bias.name], device) for each in self.layers], altered

    def level_counts(self, inputs: IntegerInputs) -> np.ndarray:
        """How many outputs of the undamaged hidden neurons are at each level."""
        counts, (loaded, _) = np.zeros(self.top + 1, np.int64), self._load(inputs, {})
        for signals in inputs.batches:
            for layer, (weights, bias) in zip(self.layers[:-1], loaded[:-1], strict=True):
                signals = layer.outputs(layer.sums(weights, signals), bias)
                counts += torch.bincount(signals.ravel().int() + layer.offset, minlength=len(counts)).cpu().numpy()
        return counts

    def scan(self, inputs: IntegerInputs, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        # The kernel takes a faulty neuron to output one level for all samples.
        varying = group.kind.is_signal and any(edit.operation not in ("remove", "set") for edit in variants)
        if scorer.owner is None or varying:
            return super().scan(inputs, group, variants, scorer)
        inputs = self._own(inputs)
        inputs.scanner = inputs.scanner or Scanner(self.layers, inputs.batches)
        return inputs.scanner.effects(group, variants, scorer)

    @property
    def input_width(self) -> int:
        return self.weights[0].shape[1]

    @property
    def output_width(self) -> int:
        return len(self.weights[-1])

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), *self.thresholds)

    @property
    def settings(self) -> dict[str, Any]:
        return {"weight levels": self.levels, "signal bits": self.top.bit_length(), "encoding": self.encoding}


@dataclass(frozen=True, eq=False)
class IntegerNetwork(GraphNetwork):
    """Any integer graph, such as that of a TFLite or an ONNX file."""

    graph: IntegerGraph

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.graph.settings)
