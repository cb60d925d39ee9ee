"""A feed-forward network that computes with integers alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from unscathed.engines.integer.levels import activate
from unscathed.engines.integer.products import product
from unscathed.engines.integer.validation import check_inputs, check_network
from unscathed.engines.network import Chain, Network, Outputs, Size, chunks
from unscathed.engines.single_faults import Effects, Scorer
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import WorkingCopy, count_altered
from unscathed.faults.sampling import as_indices
from unscathed.faults.signals import forced_outputs
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.faults.storage import Float, Integer
from unscathed.support.devices import check_device

_BATCH = 1024
# The most memory that prepared inputs spend on the undamaged signals.
_KEPT_BYTES = 2**28


class Layer(NamedTuple):
    """One layer's groups, and the table that its neurons read. The output layer has none."""

    weight: Group
    bias: Group
    neurons: Group
    thresholds: np.ndarray | None


class Loaded(NamedTuple):
    """A layer under one damage, on the device."""

    weights: torch.Tensor
    bias: torch.Tensor
    neuron_edits: Sequence[Edit]


@dataclass(eq=False)
class Prepared:
    """Inputs in batches of shape (features, samples), and what is kept from one evaluation to the next."""

    network: "FixedNetwork"
    batches: list[torch.Tensor]
    samples: int
    copies: dict[str, WorkingCopy] = field(default_factory=dict)
    signals: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)
    scanner: Any = None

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

    engine = "fixed"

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

    @property
    def offset(self) -> int:
        """What is taken off a hidden level so that it fits int8."""
        return 128 if self.top > 127 else 0

    @cached_property
    def layers(self) -> list[Layer]:
        codes = Integer(-(self.levels // 2), self.levels // 2, self.encoding)
        words = Integer(1 - 2 ** (self.bias_bits - 1), 2 ** (self.bias_bits - 1) - 1, self.encoding)
        layers = []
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
            layers.append(Layer(weight, Group(f"{name}.bias", Kind.SYNAPSE, bias, words, "bias"), neurons, thresholds))
        return layers

    @cached_property
    def sites(self) -> Sites:
        return Sites(group for layer in self.layers for group in layer[:3])

    @cached_property
    def depth_of(self) -> dict[str, int]:
        """The layer of each group, from 0."""
        return {group.name: place // 3 for place, group in enumerate(self.sites)}

    def with_values(self, values: Mapping[str, np.ndarray]) -> "FixedNetwork":
        weights = tuple(values.get(layer.weight.name, layer.weight.values) for layer in self.layers)
        biases = tuple(values.get(layer.bias.name, layer.bias.values) for layer in self.layers)
        return replace(self, weights=weights, biases=biases)

    def chains(self, inputs: Any = None) -> list[Chain]:
        return [Chain([a.weight.name, a.bias.name], [b.weight.name]) for a, b in pairwise(self.layers)]

    def prepare(self, inputs: Any, *, device: str = "cpu") -> Prepared:
        """From whole numbers in −128..127, shape (samples, features)."""
        check_device(device)
        rows = check_inputs(inputs, self.input_width)
        batches = [
            torch.from_numpy(rows[start : start + _BATCH].T.copy()).to(device) for start in range(0, len(rows), _BATCH)
        ]
        return Prepared(self, batches, len(rows))

    def _own(self, inputs: Prepared) -> Prepared:
        """What another network kept with its inputs is of no use to this one."""
        return inputs if inputs.network is self else Prepared(self, inputs.batches, inputs.samples)

    def evaluate(self, inputs: Prepared, damages: Sequence[Damage]) -> Iterator[Outputs]:
        inputs = self._own(inputs)
        for chunk in chunks(damages, 8 * inputs.samples * self.output_width):
            values = np.empty((len(chunk), inputs.samples, self.output_width), np.int64)
            altered = [self._run(inputs, damage, out) for damage, out in zip(chunk, values, strict=True)]
            yield Outputs(values, np.array(altered, np.int64))

    def _run(self, inputs: Prepared, damage: Damage, out: np.ndarray) -> int:
        edits = damage.by_group()
        last = len(self.layers) - 1
        first = min((self.depth_of[self.sites[name].name] for name in edits), default=last)
        loaded, altered = self.load(inputs, edits, inputs.batches[0].device)
        keeps = inputs.samples * sum(map(len, self.biases)) <= _KEPT_BYTES
        for batch, signals in enumerate(inputs.batches):
            rows = np.arange(batch * _BATCH, batch * _BATCH + signals.shape[1])
            start = first if (batch, first) in inputs.signals else 0
            signals = inputs.signals.get((batch, start), signals)
            for depth in range(start, last + 1):
                if keeps and 0 < depth <= first:
                    inputs.signals[batch, depth] = signals
                signals = self.activate(depth, loaded[depth], self.sums(depth, loaded[depth], signals), rows)
            out[rows[0] : rows[-1] + 1] = signals.cpu().numpy().T
        return altered

    def load(self, inputs: Prepared, edits: dict[str, list[Edit]], device: torch.device) -> tuple[list[Loaded], int]:
        """Every layer under the edits, and how many sites they change. It holds until the next call."""
        loaded, altered = [], 0
        for depth, layer in enumerate(self.layers):
            stored = []
            for group in (layer.weight, layer.bias):
                values = group.flat
                if group.name in edits:
                    if group.name not in inputs.copies:
                        inputs.copies[group.name] = WorkingCopy(group)
                    altered += inputs.copies[group.name].damage(edits[group.name])
                    values = inputs.copies[group.name].values
                stored.append(torch.from_numpy(values).view(group.shape).to(device))
            weights, bias = stored[0], stored[1].long()
            if depth and self.offset:
                bias += self.offset * weights.sum(dim=1, dtype=torch.int32).long()
            neuron_edits = edits.get(layer.neurons.name, [])
            altered += count_altered(layer.neurons, neuron_edits)
            loaded.append(Loaded(weights, bias, neuron_edits))
        return loaded, altered

    def sums(self, depth: int, loaded: Loaded, signals: torch.Tensor) -> torch.Tensor:
        """A layer's accumulators before its bias, shape (neurons, samples)."""
        return product(loaded.weights, signals, 2 ** (self.layers[depth].weight.storage.bits - 1))

    def activate(self, depth: int, loaded: Loaded, sums: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """What a layer sends on. `rows` are the samples' places in the data."""
        layer = self.layers[depth]
        if layer.thresholds is None:
            signals, low, high, offset = sums + loaded.bias[:, None], -(2**53), 2**53, 0
        else:
            signals = activate(sums, loaded.bias, layer.thresholds, self.offset)
            low, high, offset = 0, self.top, self.offset
        for edit in loaded.neuron_edits:
            forced = whole(forced_outputs(edit, layer.neurons, rows), low, high) - offset
            index = torch.tensor(as_indices(edit.index), dtype=torch.int64, device=signals.device)
            signals[index] = torch.from_numpy(forced).to(signals).T
        return signals

    def level_counts(self, inputs: Prepared) -> np.ndarray:
        """How many outputs of the undamaged hidden neurons are at each level."""
        counts = np.zeros(self.top + 1, np.int64)
        hidden = self.load(inputs, {}, inputs.batches[0].device)[0][:-1]
        for signals in inputs.batches:
            for depth, loaded in enumerate(hidden):
                signals = self.activate(depth, loaded, self.sums(depth, loaded, signals), np.empty(0))
                counts += torch.bincount(signals.ravel().int() + self.offset, minlength=len(counts)).cpu().numpy()
        return counts

    def scan(self, inputs: Prepared, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        from unscathed.engines.integer.scan import Scanner

        if scorer.owner is None or (group.kind.is_signal and any(v.operation == "random" for v in variants)):
            return super().scan(inputs, group, variants, scorer)
        inputs = self._own(inputs)
        inputs.scanner = inputs.scanner or Scanner(self)
        return inputs.scanner.effects(inputs, group, variants, scorer)

    def size(self, inputs: Any = None) -> Size:
        return Size(self.input_width + sum(map(len, self.biases)), int(self.work), self.input_width)

    @property
    def work(self) -> float:
        return float(sum(weights.size for weights in self.weights))

    @property
    def input_width(self) -> int:
        return self.weights[0].shape[1]

    @property
    def output_width(self) -> int:
        return len(self.weights[-1])

    @property
    def settings(self) -> dict[str, Any]:
        return {"weight levels": self.levels, "signal bits": self.top.bit_length(), "encoding": self.encoding}


def whole(values: np.ndarray, low: int = -(2**53), high: int = 2**53) -> np.ndarray:
    """The nearest integers that a neuron can output."""
    return np.rint(np.nan_to_num(values)).clip(low, high).astype(np.int64)
