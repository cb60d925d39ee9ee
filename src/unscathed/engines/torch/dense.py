"""A fully connected float network that a model file can hold."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from unscathed.engines.network import Chain, Differentiable, Network, Outputs, Size
from unscathed.engines.single_faults import Effects, Scorer
from unscathed.engines.torch.module import ModuleNetwork, Prepared, check_ranges
from unscathed.engines.torch.neurons.discovery import Neurons
from unscathed.engines.torch.neurons.hooks import ActivationHook, Route
from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.step import Step
from unscathed.engines.torch.weights.handles import WeightHandle, find_weights
from unscathed.engines.torch.weights.references import Reference
from unscathed.engines.torch.weights.storing import checked_values
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.faults.storage import Float, Integer
from unscathed.support import limits
from unscathed.support.errors import InputError, check_choice


class _Engine(ModuleNetwork):
    """Layers `fcN` and their activations `actN`, whose neurons need no run to be found."""

    _users_own = False

    def _layers(self) -> Iterator[tuple[str, Any, nn.Module, str]]:
        parts = dict(self.module.named_children())
        count = sum(name.startswith("fc") for name in parts)
        for number in range(1, count + 1):
            layer = parts[f"fc{number}"]
            yield (
                f"fc{number}",
                layer,
                parts.get(f"act{number}", layer),
                "hidden" if number < count else "output",
            )

    def _find_weights(self) -> dict[str, WeightHandle]:
        handles = find_weights(self.module)
        for name, _, last, role in self._layers():
            if isinstance(last, Step):
                group = Group(f"{name}.threshold", Kind.THRESHOLD, last.threshold.numpy(), Float(), role)
                handles[group.name] = WeightHandle(group, (Reference(last, "threshold"),), last.threshold)
        return handles

    def _declared_neurons(self) -> Neurons:
        hooks = {}
        for name, layer, last, role in self._layers():
            binary, top = isinstance(last, Step), np.ones(layer.out_features, np.float32)
            group = Group(name, Kind.NEURON, top, Integer(0, 1) if binary else Float(), role, spiking=binary)
            hooks[name] = ActivationHook(group, (Route((last,)),))
        return Neurons(hooks, {}, frozenset())


@dataclass(frozen=True, eq=False)
class DenseNetwork(Network):
    """Layers `fc1`, `fc2`, ... with `weights[layer][output, input]`.

    Hidden neurons apply `activation`: "sigmoid", or "step", which is 1 from 0.5 up. The output layer is
    linear, or a step too with `binary_output`. `ranges` clips the named layers' outputs.
    """

    engine = "torch"

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    activation: str = "sigmoid"
    binary_output: bool = False
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ("sigmoid", "step"))
        check_ranges(self.ranges)
        limits.check_limit("the number of weights", sum(map(np.size, self.weights)), limits.WEIGHTS)
        for name in ("weights", "biases"):
            arrays = tuple(np.array(each, np.float32, order="C") for each in getattr(self, name))
            if not all(np.isfinite(each).all() for each in arrays):
                raise InputError(f"the {name} must be finite. Did training diverge?")
            object.__setattr__(self, name, arrays)
        if not self.weights or len(self.weights) != len(self.biases):
            raise InputError("a dense network needs at least one layer, and one bias vector for each.")
        width = self.weights[0].shape[-1:]
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True), 1):
            if weight.ndim != 2 or not weight.size or weight.shape != (*bias.shape, *width):
                raise InputError(
                    f"layer {number} has weights of shape {weight.shape} and biases of {bias.shape}, which "
                    "do not fit each other or the layer before."
                )
            limits.check_limit("a layer's width", max(weight.shape), limits.LAYER_WIDTH)
            width = bias.shape
        for name in self.ranges:
            check_choice("layer to clip", name, (f"fc{n + 1}" for n in range(len(self.weights))))

    @cached_property
    def _engine(self) -> _Engine:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True), 1):
            layers[f"fc{number}"] = layer = nn.Linear(weight.shape[1], len(weight), device="meta")
            layer.weight, layer.bias = (nn.Parameter(torch.from_numpy(each), False) for each in (weight, bias))
            if number < len(self.weights):
                layers[f"act{number}"] = Step(len(bias)) if self.activation == "step" else nn.Sigmoid()
            elif self.binary_output:
                layers[f"act{number}"] = Step(len(bias))
        return _Engine(nn.Sequential(layers).eval(), ranges=self.ranges)

    @cached_property
    def sites(self) -> Sites:
        neurons = self._engine._declared_neurons().hooks.values()
        return Sites([*self._engine.sites, *(hook.group for hook in neurons)])

    def runner(self, inputs: Prepared) -> Runner:
        return self._engine.runner(inputs)

    def prepare(self, inputs: Any, *, device: str = "cpu") -> Prepared:
        samples = self._engine.prepare(inputs, device=device).samples.flatten(1)
        if samples.shape[1] != self.input_width:
            raise InputError(f"the network takes {self.input_width} inputs, but the data has {samples.shape[1]}.")
        return Prepared(samples.float())

    def evaluate(self, inputs: Prepared, damages: Sequence[Damage]) -> Iterator[Outputs]:
        return self._engine.evaluate(inputs, damages)

    def scan(self, inputs: Prepared, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        return self._engine.scan(inputs, group, variants, scorer)

    def size(self, inputs: Any = None) -> Size:
        neurons = self.input_width + sum(map(len, self.biases))
        return Size(neurons, sum(each.size for each in self.weights), self.input_width)

    @property
    def work(self) -> float:
        return float(self.size().synapses)

    @property
    def input_width(self) -> int:
        return self.weights[0].shape[1]

    @property
    def output_width(self) -> int:
        return len(self.biases[-1])

    @property
    def settings(self) -> dict[str, Any]:
        return {"activation": self.activation, "binary_output": self.binary_output, **self._engine.settings}

    def with_values(self, values: Mapping[str, np.ndarray]) -> "DenseNetwork":
        """This network with other weights or biases in some groups."""
        new = checked_values({group.name: group for group in self.sites if group.kind.is_weight}, values)
        weights = tuple(new.get(f"fc{n}.weight", old) for n, old in enumerate(self.weights, 1))
        biases = tuple(new.get(f"fc{n}.bias", old) for n, old in enumerate(self.biases, 1))
        return replace(self, weights=weights, biases=biases)

    def differentiable(self, inputs: Prepared) -> Differentiable:
        return self._engine.differentiable(inputs)

    def clipped(self, batches: Iterable[Prepared]) -> "DenseNetwork | None":
        engine = None if self.activation == "step" else self._engine.clipped(batches)
        return None if engine is None else replace(self, ranges=engine.ranges)

    def chains(self, inputs: Any = None) -> list[Chain]:
        """The hidden layers, all of which can be reordered."""
        hidden = range(1, len(self.weights))
        return [Chain([f"fc{n}.weight", f"fc{n}.bias"], [f"fc{n + 1}.weight"]) for n in hidden]

    def __reduce__(self) -> tuple:
        return DenseNetwork, tuple(getattr(self, each.name) for each in fields(self))
