"""The torch engine: what every network that runs as an `nn.Module` has in common."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite, prod
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch

from unscathed.engines.network import Chain, Differentiable, Network, Outputs, chunks
from unscathed.engines.single_faults import Effects, Scorer
from unscathed.engines.torch import stacking
from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.samples import Samples
from unscathed.engines.torch.scan import in_flight, scanning
from unscathed.engines.torch.scan.graph import graph_of
from unscathed.engines.torch.working import WorkingModule
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group
from unscathed.support.errors import InputError

# What calling a submodule from Python takes, in operations of a scan.
_CALL_OF_A_LAYER = 1e6


@dataclass(eq=False)
class _WorkingModules:
    """What each network keeps for all batches of the same data. Another process starts without it."""

    modules: WeakKeyDictionary[Network, WorkingModule] = field(default_factory=WeakKeyDictionary)

    def __reduce__(self) -> tuple:
        return _WorkingModules, ()


class TensorBatch:
    """A batch of samples as tensors, with what each network keeps from running on it."""

    def __init__(self, samples: Samples, shared: _WorkingModules | None = None) -> None:
        self.samples, self.shared = samples, shared or _WorkingModules()
        self.runners: WeakKeyDictionary[Network, Runner] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.samples)

    def __reduce__(self) -> tuple:
        return TensorBatch, (self.samples, self.shared)


class TorchNetwork(Network):
    """A subclass is a dataclass with `ranges`: the lowest and highest output that groups of neurons are clipped to."""

    engine = "torch"
    ranges: dict[str, tuple[float, float]]

    def __post_init__(self) -> None:
        if not isinstance(self.ranges, dict) or not all(
            isinstance(ends, tuple) and len(ends) == 2 and all(map(isfinite, ends)) and ends[0] <= ends[1]
            for ends in self.ranges.values()
        ):
            raise InputError("each clipping range must be a finite lowest and highest output.")

    @abstractmethod
    def _samples(self, inputs: Any, device: str) -> Samples:
        """The inputs as tensors, checked for what can be told without running the module."""

    @abstractmethod
    def _working(self, known: WorkingModule | None, samples: Samples) -> WorkingModule:
        """The `known` one if it is still true, and else a new one."""

    def prepare(self, inputs: Any, *, device: str = "cpu") -> TensorBatch:
        return TensorBatch(self._samples(inputs, device))

    def prepare_like(self, first: TensorBatch, inputs: Any, *, device: str = "cpu") -> TensorBatch:
        # The form of the inputs is found on the first batch, whichever runs first.
        self.runner(first)
        return TensorBatch(self._samples(inputs, device), first.shared)

    def runner(self, inputs: TensorBatch) -> Runner:
        """What runs the module on these inputs. It is kept with them."""
        working = inputs.shared.modules[self] = self._working(inputs.shared.modules.get(self), inputs.samples)
        if self not in inputs.runners or inputs.runners[self].working is not working:
            inputs.runners[self] = Runner(working, inputs.samples)
        return inputs.runners[self]

    def output_shape(self, inputs: TensorBatch) -> tuple[int, ...]:
        return self.runner(inputs).profile.output_shape

    def evaluate(self, inputs: TensorBatch, damages: Sequence[Damage]) -> Iterator[Outputs]:
        runner = self.runner(inputs)
        shape = (len(inputs), *runner.profile.output_shape)
        for batch in chunks(damages, 4 * prod(shape)):
            outputs = Outputs(np.empty((len(batch), *shape), np.float32), np.zeros(len(batch), np.int64))
            # The module goes back before each yield: the caller may never come for the rest.
            with runner.lent():
                if in_flight.takes(runner, batch):
                    in_flight.run(runner, batch, outputs.values)
                    outputs.altered[:] = [sum(edit.altered or 0 for edit in damage.edits) for damage in batch]
                else:
                    _run_whole(runner, batch, outputs)
            yield outputs

    def scan(self, inputs: TensorBatch, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        runner = self.runner(inputs)
        with runner.lent():
            effects = scanning.scan(runner, group, variants, scorer)
        return effects or super().scan(inputs, group, variants, scorer)

    def scan_overhead(self, inputs: TensorBatch) -> float:
        runner = self.runner(inputs)
        with runner.lent():
            run_whole = not graph_of(runner) and not stacking.stack_size(runner)
        return run_whole * _CALL_OF_A_LAYER * len(list(runner.module.modules())) * (runner.calling.steps or 1)

    def differentiable(self, inputs: TensorBatch) -> Differentiable:
        runner = self.runner(inputs)
        handles = {name: handle for name, handle in runner.handles.items() if handle.trainable}
        if not handles:
            raise InputError("the module's weights are int8, and take no gradients. Repair it before converting.")

        def forward(rows: np.ndarray, values: Mapping[str, torch.Tensor], damage: Damage) -> torch.Tensor:
            with_gradients = torch.is_grad_enabled()
            with runner.lent():
                _, outputs_of = runner.under(damage)
                with torch.set_grad_enabled(with_gradients):
                    for name, stored in values.items():
                        handles[name].install(handles[name].real(stored))
                    return outputs_of(rows)

        return Differentiable([handle.group for handle in handles.values()], forward)

    def clipped(self, batches: Iterable[TensorBatch]) -> Self | None:
        """This network with each layer's outputs held to the range seen on `batches`, and NaN turned to 0."""
        ranges: dict[str, tuple[float, float]] = {}
        for inputs in batches:
            for name, (low, high, _) in self.runner(inputs).extremes.items():
                before = ranges.get(name, (low, high))
                ranges[name] = min(low, before[0]), max(high, before[1])
        return replace(self, ranges=ranges) if ranges else None  # type: ignore[type-var]

    def chains(self, inputs: TensorBatch) -> list[Chain]:
        """The hidden layers that can be reordered. A module that cannot be traced shows none."""
        runner = self.runner(inputs)
        with runner.lent():
            graph = graph_of(runner)
            return list(graph.chains()) if graph else []


def _run_whole(runner: Runner, damages: Sequence[Damage], outputs: Outputs) -> None:
    """Run the lent module under each damage: several at once where it is small, and the others in turn."""
    fit = [place for place, damage in enumerate(damages) if stacking.can_stack(runner, damage)]
    size = stacking.stack_size(runner) if len(fit) >= stacking.FEWEST else 0
    for start in range(0, len(fit), size) if size else ():
        places = fit[start : start + size]
        outputs.values[places], outputs.altered[places] = stacking.run_stacked(runner, [damages[at] for at in places])
    for place in sorted(set(range(len(damages))) - set(fit if size else ())):
        outputs.altered[place] = runner.run(damages[place], outputs.values[place])
