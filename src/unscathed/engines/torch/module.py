"""A user's own `nn.Module` as a network."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from unscathed.engines.network import Size
from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.libraries.known import declarations, declare
from unscathed.engines.torch.network import TensorBatch, TorchNetwork
from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.samples import Samples, as_samples
from unscathed.engines.torch.snapshot import borrowed, lock_of
from unscathed.engines.torch.weights.changes import content_of, versions_of
from unscathed.engines.torch.weights.finding import find_weights
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.reach import check_reach
from unscathed.engines.torch.weights.storing import checked_values, parse_storage, stored_as
from unscathed.engines.torch.working import WorkingModule
from unscathed.faults.sites import Sites
from unscathed.support.errors import InputError
from unscathed.support.identity import digest

# In a file of tensors, this marks the stored values of a group that a state dict has no plain tensor for.
CODES = "#codes"


class _FoundWeights(NamedTuple):
    """A module's weights and their sites, with the state of the module that they were found in."""

    handles: dict[str, WeightHandle]
    sites: Sites
    versions: list[tuple]
    content: list[tuple]


def is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_quantized


def check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"this takes a torch.nn.Module, not a {type(module).__name__}.")


@dataclass(frozen=True, eq=False, repr=False)
class ModuleNetwork(TorchNetwork):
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

    module: nn.Module
    calling: Calling = field(default_factory=Calling)
    storage: str | None = None
    scales: dict[str, float] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    build: Callable[[], nn.Module] | None = None

    def __post_init__(self) -> None:
        check_module(self.module)
        super().__post_init__()
        vars(self)["_runs"] = WeakSet()
        self._survey(thorough=True)

    def _survey(self, *, thorough: bool) -> _FoundWeights:
        """The weights and their sites, found again if the user has changed the module since.

        A `thorough` check reads every stored number. A quick one misses edits through `.data` or NumPy.
        """
        with lock_of(self.module):
            known: _FoundWeights | None = vars(self).get("_surveyed")
            versions = versions_of(self.module)
            if known and versions == known.versions and not thorough:
                return known
            content = content_of(self.module)
            if not known or (versions, content) != (known.versions, known.content):
                handles = self._find_weights()
                known = _FoundWeights(handles, Sites(handle.group for handle in handles.values()), versions, content)
                vars(self)["_surveyed"] = known
            return known

    @property
    def _current(self) -> _FoundWeights:
        """For what is read in every trial. The check is the quick one for as long as prepared inputs are in use."""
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

    @property
    def handles(self) -> dict[str, WeightHandle]:
        return self._survey(thorough=True).handles

    @property
    def sites(self) -> Sites:
        return self._current.sites

    def _working(self, known: WorkingModule | None, samples: Samples) -> WorkingModule:
        handles = self._survey(thorough=False).handles
        if known and known.handles is handles:
            return known
        device = samples.first.device
        if device.type != "cpu" and any(handle.like.is_quantized for handle in handles.values()):
            raise InputError("PyTorch runs eager int8 layers on the CPU only. Use --device cpu.")
        working = WorkingModule(self.module, handles, self.calling, self.ranges, device)
        check_reach(Runner(working, samples))
        vars(self)["_runs"].add(working)
        return working

    def _samples(self, inputs: Any, device: str) -> Samples:
        self.calling.check(samples := as_samples(inputs, device))
        return samples

    def prepare(self, inputs: Any, *, device: str = "cpu") -> TensorBatch:
        self._survey(thorough=True)
        return super().prepare(inputs, device=device)

    def sites_on(self, inputs: TensorBatch) -> Sites:
        return self.runner(inputs).sites

    def left_out(self, inputs: TensorBatch | None = None) -> dict[str, str]:
        return {} if inputs is None else self.runner(inputs).left_out

    def size(self, inputs: TensorBatch | None = None) -> Size:
        synapses = sum(group.size for group in self.sites.synapses())
        if inputs is None:
            return Size(0, synapses, 0)
        width = self.calling.width(inputs.samples)
        return Size(width + sum(hook.group.size for hook in self.runner(inputs).found.hooks.values()), synapses, width)

    @property
    def work(self) -> float:
        # A kernel is used at every position of its image; a hundred of them is typical.
        once = sum(
            handle.group.size * (100 if handle.like.ndim > 2 else 1) for handle in self._current.handles.values()
        )
        return max(1.0, float(once)) * (self.calling.steps or (25 if self.calling.stepwise else 1))

    @property
    def settings(self) -> dict[str, Any]:
        given = {**self.calling.settings, "storage": self.storage, "clipped": bool(self.ranges)}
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
            "options": {
                name: value for name, value in self.settings.items() if name not in ("output", "reset", "clipped")
            },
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

    def __repr__(self) -> str:
        return f"ModuleNetwork({type(self.module).__name__}, {self.sites})"

    def __reduce__(self) -> tuple:
        # As bytes, because multiprocessing would move the user's tensors into shared memory. The tensors
        # travel even with `build`, which may train or draw them anew.
        import cloudpickle

        parts = {each.name: getattr(self, each.name) for each in fields(self)}
        parts["declared"] = declarations(self.module)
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
    for name, adapter in parts.pop("declared").items():
        declare(type(parts["module"].get_submodule(name)), adapter)
    return ModuleNetwork(**parts)
