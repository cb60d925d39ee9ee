"""The torch engine: any `nn.Module` as a network."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import isfinite, prod
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import nn

from unscathed.engines.network import Chain, Differentiable, Network, Outputs, Size, chunks
from unscathed.engines.single_faults import Effects, Scorer
from unscathed.engines.torch import stacking
from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.changes import content_of, versions_of
from unscathed.engines.torch.neurons.discovery import Neurons
from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.scan import scanning
from unscathed.engines.torch.scan.graph import graph_of
from unscathed.engines.torch.snapshot import borrowed, lock_of
from unscathed.engines.torch.weights.handles import WeightHandle, find_weights
from unscathed.engines.torch.weights.reach import check_reach
from unscathed.engines.torch.weights.storing import checked_values, parse_storage, stored_as
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group, Sites
from unscathed.support.devices import check_device
from unscathed.support.errors import InputError
from unscathed.support.identity import digest

# In a file of tensors, this marks the stored values of a group that a state dict has no plain tensor for.
CODES = "#codes"


class Prepared:
    """Samples as one tensor, with what each network keeps from running on them."""

    def __init__(self, samples: torch.Tensor) -> None:
        self.samples = samples
        self.runners: WeakKeyDictionary[Network, Runner] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.samples)

    def __reduce__(self) -> tuple:
        return Prepared, (self.samples,)


class _Survey(NamedTuple):
    """A module's slots and their sites, with the state of the module that they were found in."""

    handles: dict[str, WeightHandle]
    sites: Sites
    versions: list[tuple]
    content: list[tuple]


def is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_quantized


def check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"this takes a torch.nn.Module, not a {type(module).__name__}.")


def check_ranges(ranges: Any) -> None:
    if not isinstance(ranges, dict) or not all(
        isinstance(ends, tuple) and len(ends) == 2 and all(map(isfinite, ends)) and ends[0] <= ends[1]
        for ends in ranges.values()
    ):
        raise InputError("each clipping range must be a finite lowest and highest output.")


@dataclass(frozen=True, eq=False, repr=False)
class ModuleNetwork(Network):
    """A user's module. It is never copied and never written to.

    The user may go on changing it. `prepare` and `fingerprint` see every change, and so does `sites` except
    during a run: from the first use of prepared inputs until they are dropped.

    Attributes
    ----------
    storage, scales
        The format that float weights are rounded to, if any, and fixed integer steps for some groups.
    values
        Stored values that replace the module's own, by group.
    ranges
        The lowest and the highest output that each group of neurons is clipped to.
    build
        Makes the module anew in another process. Without it, the module itself is pickled.
    """

    engine = "torch"
    # A module that we built ourselves never changes, and reads its weights in the plain way.
    _users_own: ClassVar[bool] = True

    module: nn.Module
    calling: Calling = field(default_factory=Calling)
    storage: str | None = None
    scales: dict[str, float] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    build: Callable[[], nn.Module] | None = None

    def __post_init__(self) -> None:
        check_module(self.module)
        check_ranges(self.ranges)
        vars(self)["_runs"] = WeakSet()
        self._survey(thorough=True)

    def _survey(self, *, thorough: bool) -> _Survey:
        """The slots and their sites, found again if the user has changed the module since.

        A `thorough` look reads every stored number. A quick one misses edits through `.data` or NumPy.
        """
        with lock_of(self.module):
            known: _Survey | None = vars(self).get("_surveyed")
            if known and not self._users_own:
                return known
            versions = versions_of(self.module)
            if known and versions == known.versions and not thorough:
                return known
            content = content_of(self.module) if self._users_own else []
            if not known or (versions, content) != (known.versions, known.content):
                handles = self._find_weights()
                known = _Survey(handles, Sites(handle.group for handle in handles.values()), versions, content)
                vars(self)["_surveyed"] = known
            return known

    @property
    def _current(self) -> _Survey:
        """For what is read in every trial: the look is quick during a run, which lasts as long as its inputs."""
        return self._survey(thorough=not vars(self)["_runs"])

    def _find_weights(self) -> dict[str, WeightHandle]:
        handles = find_weights(self.module)
        if self.storage is not None:
            storage = parse_storage(self.storage)
            handles = {name: stored_as(handle, storage, self.scales.get(name)) for name, handle in handles.items()}
        groups = {name: handle.group for name, handle in handles.items()}
        handles |= {name: handles[name].holding(new) for name, new in checked_values(groups, self.values).items()}
        timed = self.calling.looped
        return {name: replace(handle, group=replace(handle.group, timed=timed)) for name, handle in handles.items()}

    def _declared_neurons(self) -> Neurons | None:
        return None

    @property
    def handles(self) -> dict[str, WeightHandle]:
        return self._survey(thorough=True).handles

    @property
    def sites(self) -> Sites:
        return self._current.sites

    def runner(self, inputs: Prepared) -> Runner:
        handles = self._survey(thorough=False).handles
        if self not in inputs.runners or inputs.runners[self].handles is not handles:
            runner = Runner(self.module, handles, self.calling, self.ranges, inputs.samples, self._declared_neurons())
            if self._users_own:
                check_reach(runner)
            inputs.runners[self] = runner
            vars(self)["_runs"].add(inputs)
        return inputs.runners[self]

    def output_shape(self, inputs: Any) -> tuple[int, ...]:
        return self.runner(inputs).output_shape

    def sites_on(self, inputs: Prepared) -> Sites:
        return self.runner(inputs).sites

    def prepare(self, inputs: Any, *, device: str = "cpu") -> Prepared:
        check_device(device)
        if not isinstance(inputs, torch.Tensor):
            # Lazy speech frames turn into an array only when sliced.
            array = np.asarray(inputs if isinstance(inputs, list) else inputs[:])
            if array.dtype.kind not in "biuf":
                raise InputError(f"a module takes numbers, but the data is of type {array.dtype}.")
            inputs = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        if inputs.ndim < 2 + self.calling.stepwise or not inputs.numel():
            wanted = "(samples, steps, ...)" if self.calling.stepwise else "(samples, ...)"
            raise InputError(f"the inputs must have shape {wanted}, not {tuple(inputs.shape)}.")
        handles = self.handles
        if device != "cpu" and not all(handle.plain or not handle.like.is_quantized for handle in handles.values()):
            raise InputError("PyTorch runs eager int8 layers on the CPU only. Use --device cpu.")
        return Prepared(inputs.detach().to(device))

    def evaluate(self, inputs: Prepared, damages: Sequence[Damage]) -> Iterator[Outputs]:
        runner = self.runner(inputs)
        shape = (len(inputs), *runner.output_shape)
        for batch in chunks(damages, 4 * prod(shape)):
            outputs = Outputs(np.empty((len(batch), *shape), np.float32), np.zeros(len(batch), np.int64))
            # The module goes back before each yield: the caller may never come for the rest.
            with runner.lent():
                fit = [place for place, damage in enumerate(batch) if stacking.can_stack(runner, damage)]
                size = stacking.stack_size(runner) if len(fit) >= stacking.FEWEST else 0
                for start in range(0, len(fit), size) if size else ():
                    places = fit[start : start + size]
                    stacked = stacking.run_stacked(runner, [batch[place] for place in places])
                    outputs.values[places], outputs.altered[places] = stacked
                for place in sorted(set(range(len(batch))) - set(fit if size else ())):
                    outputs.altered[place] = runner.run(batch[place], outputs.values[place])
            yield outputs

    def scan(self, inputs: Prepared, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        runner = self.runner(inputs)
        with runner.lent():
            effects = scanning.scan(runner, group, variants, scorer)
        return effects or super().scan(inputs, group, variants, scorer)

    def size(self, inputs: Prepared | None = None) -> Size:
        synapses = sum(group.size for group in self.sites.synapses())
        if inputs is None:
            return Size(0, synapses, 0)
        width = prod(inputs.samples.shape[1 + self.calling.stepwise :])
        return Size(width + sum(g.size for g in self.sites_on(inputs) if g.kind.is_signal), synapses, width)

    @property
    def work(self) -> float:
        # A kernel is used at every position of its image; a hundred of them is typical.
        once = sum(
            handle.group.size * (100 if handle.like.ndim > 2 else 1) for handle in self._current.handles.values()
        )
        return max(1.0, float(once)) * (self.calling.steps or (25 if self.calling.stepwise else 1))

    @property
    def settings(self) -> dict[str, Any]:
        calling = {each.name: getattr(self.calling, each.name) for each in fields(self.calling)}
        calling["output"] = calling["output"] and getattr(calling["output"], "__name__", "custom")
        given = {**calling, "storage": self.storage, "clipped": bool(self.ranges)}
        return {name: value for name, value in given.items() if value}

    def tensor_file(self, header: Callable[[dict[str, Any]], dict[str, str]]) -> bytes:
        import safetensors.torch

        handles, tensors = self.handles, {}
        with borrowed(self.module):
            for name, handle in handles.items():
                if handle.plain and handle.differs:
                    handle.install(handle.real(torch.tensor(handle.group.flat)))
                elif not handle.plain and (handle.differs or not isinstance(handle.like, nn.Parameter)):
                    tensors[name + CODES] = torch.tensor(handle.group.values).contiguous()
            for name, tensor in self.module.state_dict().items():
                if is_plain(tensor):
                    tensors[name] = tensor.to_dense().cpu().clone(memory_format=torch.contiguous_format)
        content = {
            "options": {name: value for name, value in self.settings.items() if name not in ("output", "clipped")},
            "ranges": self.ranges,
            "scales": {name: float(s.scale) for name, s in handles.items() if s.plain and s.scale is not None},
        }
        return safetensors.torch.save(tensors, header(content))

    def fingerprint(self) -> str:
        """The same for the same layers, numbers and settings."""
        layers = [(name, type(each).__name__) for name, each in self.module.named_modules()]
        stored = [
            part
            for name, handle in self.handles.items()
            for part in (name, handle.group.values, None if handle.scale is None else handle.scale.tolist())
        ]
        buffers = [
            tensor.detach().cpu().to_dense().double().numpy()
            for each in self.module.modules()
            for name, tensor in each._buffers.items()
            if tensor is not None and name not in getattr(each, "_non_persistent_buffers_set", ())
        ]
        return digest(layers, self.settings, self.ranges, *stored, *buffers)

    def with_values(self, values: Mapping[str, np.ndarray]) -> "ModuleNetwork":
        """This network with other stored values in some groups: integer codes where a group is quantised."""
        return replace(self, values={**self.values, **{name: np.array(new) for name, new in values.items()}})

    def differentiable(self, inputs: Prepared) -> Differentiable:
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

    def clipped(self, batches: Iterable[Prepared]) -> "ModuleNetwork | None":
        """This network with each layer's outputs held to the range seen on `batches`, and NaN turned to 0."""
        ranges: dict[str, tuple[float, float]] = {}
        for inputs in batches:
            for name, (low, high) in self.runner(inputs).extremes.items():
                before = ranges.get(name, (low, high))
                ranges[name] = min(low, before[0]), max(high, before[1])
        return replace(self, ranges=ranges) if ranges else None

    def chains(self, inputs: Prepared) -> list[Chain]:
        """The hidden layers that can be reordered. A module that cannot be traced shows none."""
        runner = self.runner(inputs)
        with runner.lent():
            graph = graph_of(runner)
            return list(graph.chains()) if graph else []

    def __repr__(self) -> str:
        return f"ModuleNetwork({type(self.module).__name__}, {self.sites})"

    def __reduce__(self) -> tuple:
        # As bytes, because multiprocessing would move the user's tensors into shared memory. The tensors
        # travel even with `build`, which may train or draw them anew.
        import cloudpickle

        parts = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.build:
            parts["module"] = self.module.state_dict()
        # Pickle alone would turn a view of a weight into a copy.
        torch.save(parts, content := io.BytesIO(), pickle_module=cloudpickle)
        return _unpickled, (content.getvalue(),)


def _unpickled(content: bytes) -> ModuleNetwork:
    parts = torch.load(io.BytesIO(content), weights_only=False)
    if parts["build"]:
        state, parts["module"] = parts["module"], parts["build"]()
        parts["module"].load_state_dict(state)
    return ModuleNetwork(**parts)
