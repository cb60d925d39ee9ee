"""One module on one batch of samples, run under damage after damage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch

from unscathed.engines.torch.libraries.known import is_cell
from unscathed.engines.torch.neurons.discovery import Neurons, find_neurons
from unscathed.engines.torch.neurons.hooks import ActivationHook, HookRunner, clip
from unscathed.engines.torch.samples import Samples
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.reads import LargestResult
from unscathed.engines.torch.working import CallProfile, WorkingModule
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import count_altered
from unscathed.faults.sites import Sites
from unscathed.support.devices import raise_if_out_of_memory
from unscathed.support.errors import InputError, unknown

Edits = Mapping[str, Sequence[Edit]]
Listening = Callable[[], AbstractContextManager]

# No test call takes more different rows than this, unless the user has fixed the size of a call.
TEST_ROWS = 5
_MOST_PROFILES = 512


class Runner:
    """Everything that trials on the same batch share. Nothing else refers to the batch's samples."""

    def __init__(self, working: WorkingModule, samples: Samples) -> None:
        self.working, self.inputs = working, samples.in_form(working.form) if working.form else samples
        self.module, self.handles, self.calling = working.module, working.handles, working.calling
        self.lent = working.lent
        # What a scan keeps of the undamaged run.
        self.memo: dict[Any, Any] = {}
        self._step = 0
        # A test call on fewer rows shows less, so a larger batch does not rely on it.
        shapes = frozenset((key, each.shape[1:]) for key, each in samples.tensors.items()), min(len(samples), TEST_ROWS)
        self.profile = working.profiles.get(shapes) or CallProfile(neurons=working.neurons)
        if shapes not in working.profiles:
            self._make_profile()
            working.profiles[shapes] = self.profile
            if len(working.profiles) > _MOST_PROFILES:
                del working.profiles[next(iter(working.profiles))]

    def forward(
        self, rows: np.ndarray, listening: Listening = nullcontext, windowed: Edits | None = None
    ) -> torch.Tensor:
        """Some rows through the lent module, as it stands. It keeps no state from them."""
        snapshot = self.working.snapshot
        assert snapshot
        before = snapshot.state()
        snapshot.rewind(before)
        try:
            # A module that draws random numbers draws the same ones in every trial.
            with _seeded(int(rows[0]), self.working.device):
                samples, on_step = self.inputs.take(rows), self._clock(windowed or {})
                with listening():
                    outputs = self.calling(self.module, samples, on_step)
        finally:
            snapshot.rewind(before, original=True)
        return outputs if self.profile.time_axis is None else outputs.sum(self.profile.time_axis)

    def calls(self) -> list[np.ndarray]:
        """The rows of each call of the module."""
        rows, size = np.arange(len(self.inputs)), self.calling.rows_at_once(self.inputs, self.profile.largest)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def few_rows(self, other: bool = False) -> np.ndarray:
        """Row numbers for a small test call. With `other`, one more row, to find which axis holds the samples."""
        size = min(len(self.inputs), self.calling.batch_size or 2)
        return np.arange(size + other) % len(self.inputs)

    def run(self, damage: Damage, out: np.ndarray) -> int:
        """Write the lent module's outputs under one damage into `out`. Returns how many sites changed."""
        altered, forward = self.under(damage)
        for rows in self.calls():
            outputs, place = forward(rows), out[rows[0] : rows[-1] + 1]
            if outputs.shape != place.shape:
                raise InputError(
                    f"the module returns shape {tuple(outputs.shape)} for {len(rows)} samples, where {place.shape} "
                    "was expected from its first call. Pass output=, a function that gives each sample one shape."
                )
            place[...] = outputs.cpu().numpy()
        return altered

    def under(self, damage: Damage) -> tuple[int, Callable[[np.ndarray], torch.Tensor]]:
        """Damage the lent module. Returns how many sites changed, and a function from rows to their outputs."""
        self.working.undo()
        altered, windowed, of_neurons = 0, {}, {}
        for name, edits in damage.by_group().items():
            if name not in self.handles and name in self.found.hooks:
                of_neurons[name] = edits
                altered += count_altered(self.found.hooks[name].group, edits)
            elif any(edit.window for edit in edits):
                windowed[name] = edits
                altered += count_altered(self.handle(name).group, edits)
            else:
                altered += self.install(name, edits)
        return altered, lambda rows: self.forward(rows, self.damaging(of_neurons, rows), windowed)

    def handle(self, name: str) -> WeightHandle:
        if name in self.handles:
            return self.handles[name]
        if name not in self.found.constants:
            raise unknown("group", name, (group.name for group in self.sites))
        return self.found.constants[name]

    def install(self, name: str, edits: Sequence[Edit]) -> int:
        return self.working.install(self.handle(name), edits)

    def damaging(self, edits: Edits, rows: np.ndarray) -> Listening:
        """What applies neuron edits, and then the clipping ranges, to a call on `rows`."""
        ranges = self.working.ranges
        if not edits and not ranges:
            return nullcontext

        def change(hook: ActivationHook, outputs: torch.Tensor, calls: int) -> torch.Tensor:
            name = hook.group.name
            if name in edits:
                outputs = hook.damage(outputs, edits[name], rows, self._step if self.calling.looped else calls)
            return clip(outputs, *ranges[name]) if name in ranges else outputs

        # Edits that bring the highest outputs of all batches spare the pass that finds those of this one.
        told = all(edit.highest is not None for each in edits.values() for edit in each)
        hooks = (self.found if told else self.neurons).hooks
        if strangers := ranges.keys() - hooks.keys():
            raise unknown("layer to clip", min(strangers), hooks)
        return HookRunner((hook for name, hook in hooks.items() if name in edits or name in ranges), change).active

    def _clock(self, windowed: Edits) -> Callable[[int], None]:
        """Time is the step of our loop or, where the module loops itself, how often a layer has run."""
        active: dict[str, list[Edit]] = {}

        def update(name: str, step: int) -> None:
            now = [edit for edit in windowed[name] if edit.holds_at(step)]
            if now != active.get(name):
                active[name] = now
                self.install(name, now)

        def on_step(step: int) -> None:
            self._step = step
            for name in windowed:
                update(name, step)

        if not self.calling.looped:
            for name in windowed:
                self.handle(name).owner.register_forward_pre_hook(
                    lambda *_, name=name, steps=count(): update(name, next(steps)),  # noqa: B008
                    prepend=True,
                )
        return on_step

    def _first_call(self, rows: np.ndarray, listening: Listening) -> torch.Size:
        """Find the form of input that the module takes. Returns the shape of its outputs."""
        given, failures = self.inputs, []
        for form in [self.working.form] if self.working.form else given.forms(self.module):
            self.inputs = given.in_form(form)
            try:
                with self.lent():
                    shape = self.forward(rows, listening).shape
            except InputError:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                failures.append((str(self.inputs), error))
            else:
                # An error refers to this frame, and would keep the batch alive in a cycle.
                failures.clear()
                self.working.form = form
                return shape
        samples, failure = failures[0]
        raise InputError(
            f"the module cannot run on {samples}: {type(failure).__name__}: {str(failure).rstrip('.')}. "
            "Check the data's shape and type."
        ) from failure

    def _make_profile(self) -> None:
        rows, watch = self.few_rows(), LargestResult(self.handles)
        shape, time_axis = self._first_call(rows, lambda: watch), None
        if len(shape) == 3 and any(map(is_cell, self.module.modules())):
            # Recorded spikes, with the steps before or after the samples. Only another batch size tells.
            time_axis = 0 if shape[1] == len(rows) else 1
            if shape[0] == shape[1]:
                with self.lent():
                    time_axis = int(len(self.forward(self.few_rows(True))) == len(rows) + 1)
            shape = torch.Size([shape[1 - time_axis], shape[2]])
        if shape[0] != len(rows):
            raise InputError(
                f"the module returns shape {tuple(shape)} for {len(rows)} samples, not a row a sample. "
                "Pass output=, a function that reduces what it returns to that."
            )
        largest = max(1, max(watch.size, shape.numel()) // len(rows))
        self.profile = replace(self.profile, output_shape=tuple(shape[1:]), largest=largest, time_axis=time_axis)

    @property
    def found(self) -> Neurons:
        """The neurons that samples of this shape show. Their highest outputs are not filled in."""

        def run(listening: Listening, other: bool) -> int:
            rows = self.few_rows(other)
            try:
                with self.lent():
                    return len(self.forward(rows, listening))
            except Exception as error:
                # A module that is written for one batch size fails on the other.
                if not other or isinstance(error, MemoryError):
                    raise
                return 0

        if self.profile.neurons is None:
            self.profile.neurons = find_neurons(self.module, self.handles, run)
        return self.profile.neurons

    @cached_property
    def neurons(self) -> Neurons:
        """The neurons, each with the highest output that its group gives on this batch."""
        if self.working.neurons:
            return self.working.neurons
        hooks = {}
        for name, hook in self.found.hooks.items():
            highest = 1 if hook.group.spiking else self.extremes.get(name, (0, 0, 0))[2]
            hooks[name] = replace(hook, group=replace(hook.group, values=np.full_like(hook.group.values, highest)))
        return self.found._replace(hooks=hooks)

    @cached_property
    def extremes(self) -> dict[str, tuple[float, float, float]]:
        """Each group's lowest and highest output, undamaged and unclipped, and its highest outside any padding."""
        seen: dict[str, tuple[float, float, float]] = {}

        def note(hook: ActivationHook, outputs: torch.Tensor, calls: int) -> torch.Tensor:
            values = outputs.float().nan_to_num(0.0)
            low, high = map(float, values.aminmax())
            real = high if mask is None else float(hook.unpadded(values, mask[rows]).max())
            before = seen.get(hook.group.name, (low, high, real))
            seen[hook.group.name] = min(low, before[0]), max(high, before[1]), max(real, before[2])
            return outputs

        hooks, mask = self.found.hooks.values(), self.inputs.tensors.get("attention_mask")
        skips_padding = any(getattr(each, "use_nested_tensor", False) for each in self.module.modules())
        with self.lent():
            for rows in self.calls():
                outputs = self.forward(rows, HookRunner(hooks, note).active)
                if skips_padding and (self.forward(rows) - outputs).abs().max() > 0.02 * outputs.abs().max():
                    raise InputError(
                        "the module's outputs change when its neurons are watched: nn.TransformerEncoder then computes "
                        "at padded positions, and otherwise gives 0 there. Make it with enable_nested_tensor=False."
                    )
        return seen

    @cached_property
    def sites(self) -> Sites:
        neurons, looped = self.neurons, self.calling.looped
        groups = [(handle.group, handle.owner in neurons.repeated) for handle in self.handles.values()]
        groups += [(hook.group, False) for hook in neurons.hooks.values()]
        groups += [(handle.group, False) for handle in neurons.constants.values()]
        return Sites(replace(g, timed=True) if (looped or again) and not g.timed else g for g, again in groups)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    torch.default_generator.manual_seed(seed)
    with torch.random.fork_rng([device]) if device.type == "cuda" else nullcontext():
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
