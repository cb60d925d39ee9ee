"""A fully connected float network that a model file can hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from unscathed.engines.network import Chain
from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.network import TensorBatch, TorchNetwork
from unscathed.engines.torch.neurons.discovery import Neurons
from unscathed.engines.torch.neurons.hooks import ActivationHook, Route
from unscathed.engines.torch.samples import Samples, as_samples
from unscathed.engines.torch.step import BinaryStep
from unscathed.engines.torch.weights.handles import WeightHandle, handle_of
from unscathed.engines.torch.weights.references import Reference
from unscathed.engines.torch.weights.storing import checked_values
from unscathed.engines.torch.working import WorkingModule
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.faults.storage import Float, Integer
from unscathed.support import limits
from unscathed.support.errors import InputError, check_choice


@dataclass(frozen=True, eq=False)
class DenseNetwork(TorchNetwork):
    """Layers `fc1`, `fc2`, ... with `weights[layer][output, input]`.

    Hidden neurons apply `activation`: "sigmoid", or "step", which is 1 from 0.5 up. The output layer is
    linear, or a step too with `binary_output`. `ranges` clips the named layers' outputs.
    """

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    activation: str = "sigmoid"
    binary_output: bool = False
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ("sigmoid", "step"))
        super().__post_init__()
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
    def _parts(self) -> tuple[nn.Module, dict[str, WeightHandle], Neurons]:
        """The module of layers `fcN` and activations `actN`; its stored values; its neurons, known without a run."""
        module, weights, thresholds, hooks = nn.Sequential(), {}, {}, {}
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True), 1):
            name, hidden = f"fc{number}", number < len(self.weights)
            role, binary = ("hidden", self.activation == "step") if hidden else ("output", self.binary_output)
            module.add_module(name, layer := nn.Linear(weight.shape[1], len(weight), device="meta"))
            layer.weight, layer.bias = (nn.Parameter(torch.from_numpy(each), False) for each in (weight, bias))
            for part, part_role in (("weight", "hidden"), ("bias", "bias")):
                homes, tensor = (Reference(layer, part),), getattr(layer, part)
                weights[f"{name}.{part}"] = handle_of(f"{name}.{part}", homes, tensor, role=part_role)
            if binary:
                module.add_module(f"act{number}", step := BinaryStep(len(bias)))
                group = Group(f"{name}.threshold", Kind.THRESHOLD, step.threshold.numpy(), Float(), role)
                thresholds[group.name] = WeightHandle(group, (Reference(step, "threshold"),), step.threshold)
            elif hidden:
                module.add_module(f"act{number}", nn.Sigmoid())
            group = Group(name, Kind.NEURON, np.ones_like(bias), Integer(0, 1) if binary else Float(), role, binary)
            hooks[name] = ActivationHook(group, (Route((module[-1],)),))
        return module.eval(), weights | thresholds, Neurons(hooks)

    @cached_property
    def sites(self) -> Sites:
        _, handles, neurons = self._parts
        return Sites([*(each.group for each in handles.values()), *(each.group for each in neurons.hooks.values())])

    def _working(self, known: WorkingModule | None, samples: Samples) -> WorkingModule:
        module, handles, neurons = self._parts
        return known or WorkingModule(module, handles, Calling(), self.ranges, samples.first.device, neurons)

    def _samples(self, inputs: Any, device: str) -> Samples:
        samples = as_samples(inputs, device)
        if len(samples.tensors) > 1:
            raise InputError(f"the network takes one array of inputs, but the data has {len(samples.tensors)}.")
        if samples.width != self.input_width:
            raise InputError(f"the network takes {self.input_width} inputs, but the data has {samples.width}.")
        return Samples({None: samples.first.reshape(len(samples), -1).float()})

    @property
    def input_width(self) -> int:
        return self.weights[0].shape[1]

    @property
    def output_width(self) -> int:
        return len(self.biases[-1])

    @property
    def settings(self) -> dict[str, Any]:
        clipped = {"clipped": True} if self.ranges else {}
        return {"activation": self.activation, "binary_output": self.binary_output, **clipped}

    def with_values(self, values: Mapping[str, np.ndarray]) -> "DenseNetwork":
        """This network with other weights or biases in some groups."""
        new = checked_values({group.name: group for group in self.sites if group.kind.is_weight}, values)
        weights = tuple(new.get(f"fc{n}.weight", old) for n, old in enumerate(self.weights, 1))
        biases = tuple(new.get(f"fc{n}.bias", old) for n, old in enumerate(self.biases, 1))
        return replace(self, weights=weights, biases=biases)

    def clipped(self, batches: Iterable[TensorBatch]) -> Self | None:
        return None if self.activation == "step" else super().clipped(batches)

    def chains(self, inputs: Any = None) -> list[Chain]:
        """The hidden layers, all of which can be reordered."""
        hidden = range(1, len(self.weights))
        return [Chain([f"fc{n}.weight", f"fc{n}.bias"], [f"fc{n + 1}.weight"], f"fc{n}") for n in hidden]

    def __reduce__(self) -> tuple:
        return DenseNetwork, tuple(getattr(self, each.name) for each in fields(self))
