"""A user's own `nn.Module` as a network."""

import io
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from unscathed.engines.network import Chain, Size
from unscathed.engines.rounding import parse_storage
from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.libraries.exported import check_batches
from unscathed.engines.torch.libraries.known import declarations, declare
from unscathed.engines.torch.network import TensorBatch, TorchNetwork
from unscathed.engines.torch.pickling import pickled
from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.samples import Samples, as_samples
from unscathed.engines.torch.snapshot import lock_of
from unscathed.engines.torch.weights.handles import WeightHandle, as_values
from unscathed.engines.torch.weights.reading.reading import Reading, RunError
from unscathed.engines.torch.weights.references import flattened, joined
from unscathed.engines.torch.weights.saving import tensors_to_save
from unscathed.engines.torch.weights.stored import layers_of
from unscathed.engines.torch.weights.storing import as_hashed, checked_values, scales_of, stored_as
from unscathed.engines.torch.weights.survey import WeightSurvey
from unscathed.engines.torch.working import WorkingModule
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.support.errors import InputError, listing
from unscathed.support.identity import digest
from unscathed.support.progress import log


class _HeldWeights(NamedTuple):
    """A network's handles and sites, with the reading of the module that they were made from."""

    reading: Reading
    handles: dict[str, WeightHandle]
    sites: Sites


def _warn_if_unlike(before_data: Sites, sites: Sites) -> None:
    old, new = (
        {group.name: (group.shape, group.storage, group.axes, np.sum(group.zero)) for group in each.synapses()}
        for each in (before_data, sites)
    )
    if names := [name for name in old | new if old.get(name) != new.get(name)]:
        log.warning(
            f"On data, the module shows other synapses in {listing(names, 5)} than were listed without it. Count bits "
            "and draw damages again, if you did so before its first run."
        )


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
        The format that float weights are rounded to, if any, and for some groups a fixed scale, or one a channel.
    values
        Stored values that replace the module's own, by group.
    ranges
        The lowest and the highest output that each group of neurons is clipped to.
    build
        Makes the module anew in another process. Without it, the module itself is pickled.
    survey
        What has been seen of the module's tensors. It passes to the networks that are made from this one.
    """

    module: nn.Module
    calling: Calling = field(default_factory=Calling)
    storage: str | None = None
    scales: dict[str, Any] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    build: Callable[[], nn.Module] | None = None
    survey: WeightSurvey = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        check_module(self.module)
        super().__post_init__()
        vars(self)["_runs"] = WeakSet()
        if self.survey is None or (self.survey.module, self.survey.calling) != (self.module, self.calling):
            vars(self)["survey"] = WeightSurvey(self.module, self.calling)
        self.survey.refresh(thorough=True)
        if self.storage is not None:
            parse_storage(self.storage)
        if self.values:
            self._weights(thorough=False)

    def _weights(self, *, thorough: bool) -> _HeldWeights:
        """A `thorough` look reads every stored number. A quick one misses edits through `.data` or NumPy."""
        self.survey.refresh(thorough=thorough)
        return self._as_surveyed()

    def _as_surveyed(self) -> _HeldWeights:
        """Made again if the user has changed the module, or if data has shown more of it."""
        with lock_of(self.module):
            known: _HeldWeights | None = vars(self).get("_known")
            if not known or known.reading is not self.survey.reading:
                handles = self._handles(self.survey.reading)
                sites = Sites(handle.group for handle in handles.values())
                if known and not known.reading.observed and known.reading.tensors is self.survey.tensors:
                    _warn_if_unlike(known.sites, sites)
                known = vars(self)["_known"] = _HeldWeights(self.survey.reading, handles, sites)
            return known

    @property
    def _current(self) -> _HeldWeights:
        """For what is read in every trial. The check is the quick one for as long as prepared inputs are in use."""
        return self._weights(thorough=not vars(self)["_runs"])

    def _handles(self, reading: Reading) -> dict[str, WeightHandle]:
        handles = dict(reading.handles)
        # Scales and values that do not fit a guess may yet fit what data shows.
        if_they_fit = suppress(InputError) if reading.guess else nullcontext()
        for name in handles if self.storage else ():
            with if_they_fit:
                handles[name] = stored_as(handles[name], parse_storage(str(self.storage)), self.scales.get(name))
        groups = {name: handle.group for name, handle in handles.items()}
        # Data may yet show a group that is not known without it.
        later = set() if reading.observed else {each.name for each in reading.tensors} - groups.keys()
        for name in (name for name in self.values if name not in later):
            with if_they_fit if name in groups else nullcontext():
                values = checked_values(groups, {name: self.values[name]})[name]
                handles[name] = handles[name].holding(values)
        timed = self.calling.looped
        return {name: replace(handle, group=replace(handle.group, timed=timed)) for name, handle in handles.items()}

    @property
    def handles(self) -> dict[str, WeightHandle]:
        return self._weights(thorough=True).handles

    @property
    def sites(self) -> Sites:
        """As the module was seen to use its tensors or, before it has run on any data, as its layers suggest."""
        return self._current.sites

    @property
    def guesses_sites(self) -> bool:
        return self._current.reading.guess

    def _working(self, known: WorkingModule | None, samples: Samples) -> WorkingModule:
        self.survey.refresh(thorough=False)
        device = samples.first.device
        if not known and device.type != "cpu" and any(packed for _, _, packed in layers_of(self.module)):
            raise InputError("PyTorch runs eager int8 layers on the CPU only. Use --device cpu.")
        try:
            form = self.survey.observe(samples)
        except RunError as error:
            # If the module cannot run on these samples at all, this says so.
            Runner(known or WorkingModule(self.module, {}, self.calling, {}, device), samples)
            raise InputError(
                f"the module fails when its operators are watched, to find its weights: {error}"
            ) from error
        handles = self._as_surveyed().handles
        if known and known.handles is handles:
            return known
        working = WorkingModule(self.module, handles, self.calling, self.ranges, device)
        working.form, working.checked = form, self.survey.checked
        vars(self)["_runs"].add(working)
        return working

    def _samples(self, inputs: Any, device: str) -> Samples:
        self.calling.check(samples := as_samples(inputs, device))
        check_batches(self.module, self.calling, len(samples))
        return samples

    def prepare(self, inputs: Any, *, device: str = "cpu") -> TensorBatch:
        self.survey.refresh(thorough=True)
        return super().prepare(inputs, device=device)

    def left_out(self, inputs: TensorBatch | None = None) -> dict[str, str]:
        tensors = self._current.reading.left_out
        if inputs is None:
            return dict(tensors)
        runner = self.runner(inputs)
        # A tensor that holds thresholds or leaks is no weight, but faults do reach it.
        names = {layer: name for name, layer in self.module.named_modules()}
        reached = {joined(names[each.hook.layer], each.attribute) for each in runner.found.constants.values()}
        return {name: reason for name, reason in tensors.items() if name not in reached} | runner.left_out

    def missed(self, inputs: TensorBatch) -> dict[Group, str]:
        neurons, matrices = self.runner(inputs).all_found, self._current.reading.unreachable
        return neurons.missed | {Group(name, Kind.SYNAPSE, np.ones((1, 1))): why for name, why in matrices.items()}

    def sites_on(self, inputs: TensorBatch) -> Sites:
        return self.runner(inputs).sites

    def size(self, inputs: TensorBatch | None = None) -> Size:
        if inputs is not None:
            self.runner(inputs)
        synapses = sum(group.size for group in self.sites.synapses())
        if inputs is None:
            return Size(0, synapses, 0)
        width = self.calling.width(inputs.samples)
        return Size(width + sum(hook.group.size for hook in self.runner(inputs).found.hooks.values()), synapses, width)

    @property
    def work(self) -> float:
        # A kernel is used at every position of its image; a hundred of them is typical.
        once = sum(each.numel() * (100 if each.ndim > 2 else 1) for each in self.survey.learned.values())
        return max(1.0, float(once)) * (self.calling.steps or (25 if self.calling.stepwise else 1))

    @property
    def weight_count(self) -> int:
        return sum(each.numel() for each in self.survey.learned.values() if each.ndim > 1)

    @property
    def settings(self) -> dict[str, Any]:
        given = {**self.calling.settings, "storage": self.storage, "clipped": bool(self.ranges)}
        return {name: value for name, value in given.items() if value}

    def tensor_file(self, header: Callable[[dict[str, Any]], dict[str, str]]) -> bytes:
        import safetensors.torch

        handles = self.handles
        scales = {name: scales_of(each) for name, each in handles.items() if each.scale is not None}
        if self.storage and self.guesses_sites and not self.values:
            # Rounding by a guess would spoil the tensors for good. They are rounded when the file is used.
            handles, scales = self.survey.reading.handles, self.scales
        content = {
            "options": {
                name: value for name, value in self.settings.items() if name not in ("output", "reset", "clipped")
            },
            "ranges": self.ranges,
            "channel scales": scales,
        }
        return safetensors.torch.save(tensors_to_save(self.module, handles), header(content))

    def fingerprint(self) -> str:
        """The same for the same layers, numbers and settings, whether or not the module has been run."""
        self.survey.refresh(thorough=True)
        layers = [(name, type(each).__name__) for name, each in self.module.named_modules()]
        learned = self.survey.learned
        for name, handle in self.handles.items() if self.values else ():
            if name in self.values:
                values = handle.group.values
                learned[name] = torch.from_numpy(values if handle.scale is None else values * handle.scale)
        form = parse_storage(self.storage) if self.storage else None
        parts = [part for name, each in learned.items() for part in (name, *as_hashed(as_values(each)[0], form))]
        buffers = [
            part.detach().cpu().to_dense().double().numpy()
            for each in self.module.modules()
            for name, tensor in each._buffers.items()
            if tensor is not None and name not in getattr(each, "_non_persistent_buffers_set", ())
            for part in flattened(name, tensor).values()
        ]
        return digest(layers, self.settings, self.ranges, *parts, *buffers)

    def reordered(self, chain: Chain, order: np.ndarray) -> "ModuleNetwork":
        scaled = {name: each for name, each in self.handles.items() if name in chain.rows and each.scale is not None}
        moved = {name: np.take(scales_of(each), order).tolist() for name, each in scaled.items() if each.scale.size > 1}  # type: ignore[union-attr]
        return replace(self, scales=self.scales | moved) if moved else self

    def with_values(self, values: Mapping[str, np.ndarray]) -> "ModuleNetwork":
        """This network with other stored values in some groups: integer codes where a group is quantised."""
        return replace(self, values={**self.values, **{name: np.array(new) for name, new in values.items()}})

    def __repr__(self) -> str:
        return f"ModuleNetwork({type(self.module).__name__}, {self.sites})"

    def __reduce__(self) -> tuple:
        # As bytes, because multiprocessing would move the user's tensors into shared memory. The tensors
        # travel even with `build`, which may train or draw them anew.
        parts = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "survey"}
        parts["declared"] = declarations(self.module)
        if self.build:
            parts["module"] = self.module.state_dict()
        return _unpickled, (pickled(parts),)


def _unpickled(content: bytes) -> ModuleNetwork:
    parts = torch.load(io.BytesIO(content), weights_only=False)
    if parts["build"]:
        state, parts["module"] = parts["module"], parts["build"]()
        parts["module"].load_state_dict(state)
    for name, adapter in parts.pop("declared").items():
        declare(type(parts["module"].get_submodule(name)), adapter)
    return ModuleNetwork(**parts)
