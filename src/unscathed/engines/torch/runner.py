"""One module on one batch of samples, run under damage after damage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch

from unscathed.engines.torch.libraries.known import is_cell
from unscathed.engines.torch.neurons.checking import FirstCall, compare, watch
from unscathed.engines.torch.neurons.discovery import IDLE, Neurons, with_late_layers
from unscathed.engines.torch.neurons.hooks import ActivationHook, Change, HookRunner
from unscathed.engines.torch.neurons.injection import Injection
from unscathed.engines.torch.neurons.state import leftover_hint
from unscathed.engines.torch.neurons.timing import check_steps, record_axis
from unscathed.engines.torch.samples import Samples
from unscathed.engines.torch.snapshot import ModuleState
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.reads import LargestResult
from unscathed.engines.torch.working import CallProfile, WorkingModule, seeded
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import count_altered
from unscathed.faults.sampling import count_of
from unscathed.faults.sites import Group, Sites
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
        # Each holds one entry, which is replaced when a further layer shows.
        self._filled: dict[Neurons, Neurons] = {}
        self._sites: dict[Neurons, Sites] = {}
        # A test call on fewer rows shows less, so a larger batch does not rely on it.
        shapes = frozenset((key, each.shape[1:]) for key, each in samples.tensors.items()), min(len(samples), TEST_ROWS)
        self.profile = working.profiles.get(shapes) or CallProfile(neurons=working.neurons)
        if shapes not in working.profiles:
            self._make_profile(shapes)
            working.profiles[shapes] = self.profile
            if len(working.profiles) > _MOST_PROFILES:
                del working.profiles[next(iter(working.profiles))]

    def forward(
        self, rows: np.ndarray, listening: Listening = nullcontext, windowed: Edits | None = None
    ) -> torch.Tensor:
        """Some rows through the lent module, as it stands. It keeps no state from them."""
        outputs = self._call(rows, listening, windowed)
        return outputs if self.profile.time_axis is None else outputs.sum(self.profile.time_axis)

    def _call(
        self, rows: np.ndarray, listening: Listening, windowed: Edits | None = None, *, after: ModuleState | None = None
    ) -> torch.Tensor:
        """What the module returns. With `after`, it starts from that state, once that is cleared."""
        snapshot = self.working.snapshot
        assert snapshot
        before = snapshot.state()
        snapshot.rewind(after or before)
        try:
            # The user's own reset may clear state that lies outside the module, where rewinding does not reach.
            if after or self.calling.reset is not None:
                with seeded(0, self.working.device):
                    self.calling.clear(self.module)
            # A module that draws random numbers draws the same ones in every trial.
            with seeded(int(rows[0]), self.working.device):
                samples, on_step = self.inputs.take(rows), self._clock(windowed or {})
                with listening():
                    return self.calling(self.module, samples, on_step)
        finally:
            snapshot.rewind(before, original=True)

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
            try:
                outputs, place = forward(rows), out[rows[0] : rows[-1] + 1]
            except (RuntimeError, IndexError) as error:
                raise_if_out_of_memory(error)
                if len(rows) >= (size := self.calling.batch_size or 0):
                    raise
                raise InputError(
                    f"the module fails on a call of {len(rows)} samples, fewer than batch_size={size}: {error}. "
                    f"Give each batch a multiple of {size} samples, or have forward() take the size from its input."
                ) from error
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
            if name not in self.handles:
                if group := self._group(name):
                    of_neurons[name] = edits
                altered += count_altered(group, edits) if group else sum(count_of(edit.index) for edit in edits)
            elif any(edit.window for edit in edits):
                windowed[name] = edits
                altered += count_altered(self.handle(name).group, edits)
            else:
                altered += self.install(name, edits)
        return altered, lambda rows: self.forward(rows, self.damaging(of_neurons, rows), windowed)

    def _group(self, name: str) -> Group | None:
        """A group of neurons, thresholds or leaks. None if it belongs to a layer that only other batches use."""
        # The groups of a layer that few samples use show only in a whole pass.
        neurons = self.found if name in self.found.hooks or name in self.found.constants else self.neurons
        if known := neurons.hooks.get(name) or neurons.constants.get(name):
            return known.group
        if any(f"{name}.".startswith(f"{layer}.") for layer in neurons.idle):
            return None
        return self.sites[name]

    def handle(self, name: str) -> WeightHandle:
        if name not in self.handles:
            raise unknown("group of weights", name, self.handles)
        return self.handles[name]

    def install(self, name: str, edits: Sequence[Edit]) -> int:
        return self.working.install(self.handle(name), edits)

    def damaging(self, edits: Edits, rows: np.ndarray) -> Listening:
        """What applies neuron edits, and then the clipping ranges, to a call on `rows`."""
        ranges = self.working.ranges
        if not edits and not ranges:
            return nullcontext
        # Edits that bring the highest outputs of all batches spare the pass that finds those of this one.
        told = all(edit.highest is not None for name in edits if name in self.found.hooks for edit in edits[name])
        neurons = self.found if told and ranges.keys() <= self.found.hooks.keys() else self.neurons
        return Injection(neurons, edits, ranges, rows, (lambda: self._step) if self.calling.looped else None).active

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
                owner = self.handle(name).owner
                self.found.repeated.get(owner, owner).register_forward_pre_hook(
                    lambda *_, name=name, steps=count(): update(name, next(steps)),  # noqa: B008
                    prepend=True,
                )
        return on_step

    def _first_call(self, rows: np.ndarray, listening: Listening) -> FirstCall:
        """Find the form of input that the module takes."""
        given, failures, left = self.inputs, [], []

        @contextmanager
        def keeping() -> Iterator[None]:
            with listening():
                yield
            assert self.working.snapshot
            left.append(self.working.snapshot.state())

        for form in [self.working.form] if self.working.form else given.forms(self.module):
            self.inputs = given.in_form(form)
            try:
                with self.lent():
                    outputs = self._call(rows, keeping)
            except InputError:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                failures.append((str(self.inputs), error))
            else:
                # An error refers to this frame, and would keep the batch alive in a cycle.
                failures.clear()
                self.working.form = form
                return FirstCall(rows, outputs, left.pop())
        samples, failure = failures[0]
        hint = leftover_hint(self.module, failure)
        if not hint and self.is_spiking:
            hint = " For a spiking module, steps=, stepwise= or time_first= say where the time steps are."
        if self.calling.batch_size is None:
            hint += " If it is written for one size of batch, pass batch_size=."
        raise InputError(
            f"the module cannot run on {samples}: {type(failure).__name__}: {str(failure).rstrip('.')}. "
            f"Check the data's shape and type.{hint}"
        ) from failure

    @property
    def is_spiking(self) -> bool:
        return any(map(is_cell, self.module.modules()))

    def _make_profile(self, shapes: tuple) -> None:
        rows, largest = self.few_rows(), LargestResult(self.handles)
        first = self._first_call(rows, lambda: largest)
        shape, time_axis = first.outputs.shape, None
        if (call := (shapes, shape, self.working.device)) in self.working.checked:
            time_axis, self.profile.deferred = self.working.checked[call], True
        # Whether the module keeps state does not depend on the samples' shape.
        elif self.profile.neurons is None and (not self.working.profiles or self.is_spiking):
            self.profile.watched = seen = watch(self.working, self._call, rows, first)
            if self.is_spiking:
                self.profile.neurons, other, more = compare(self.working, self._call, seen, self.few_rows(True))
                self.profile.watched = None
                check_steps(self.calling, seen, other)
                time_axis = record_axis(shape, more, seen, self.calling.looped)
            self.working.checked[call] = time_axis
        shape = torch.Size(size for axis, size in enumerate(shape) if axis != time_axis)
        if shape[0] != len(rows):
            raise InputError(
                f"the module returns shape {tuple(shape)} for {len(rows)} samples, not a row a sample. "
                "Pass output=, a function that reduces what it returns to that."
            )
        each = max(1, max(largest.size, shape.numel()) // len(rows))
        self.profile = replace(self.profile, output_shape=tuple(shape[1:]), largest=each, time_axis=time_axis)

    @property
    def found(self) -> Neurons:
        """The neurons that samples of this shape have shown. Their highest outputs are not filled in."""
        if self.profile.neurons is None:
            first = self._first_call(self.few_rows(), nullcontext) if self.profile.deferred else None
            seen = self.profile.watched or watch(self.working, self._call, self.few_rows(), first)
            rows = np.arange(seen.samples + 1) % len(self.inputs)
            self.profile.neurons, self.profile.watched = compare(self.working, self._call, seen, rows).neurons, None
        return self.profile.neurons

    @property
    def neurons(self) -> Neurons:
        """All neurons that this batch uses, each with the highest output that its group gives on it."""
        if self.working.neurons:
            return self.working.neurons
        if self.found.idle:
            _ = self.extremes
        # Another batch may have shown further layers since.
        if self.found not in self._filled:
            filled = self._with_highest()
            self._filled = {self.found: filled}
        return self._filled[self.found]

    def _with_highest(self) -> Neurons:
        hooks = {}
        for name, hook in self.found.hooks.items():
            highest = 1 if hook.group.spiking else self.extremes.get(name, (0, 0, 0))[2]
            hooks[name] = replace(hook, group=replace(hook.group, values=np.full_like(hook.group.values, highest)))
        return replace(self.found, hooks=hooks)

    @property
    def all_found(self) -> Neurons:
        """`found`, with the layers that few samples use. Only those call for the pass over the whole batch."""
        return self.neurons if self.found.idle else self.found

    @property
    def left_out(self) -> dict[str, str]:
        """The layers, thresholds and leaks that no fault of neurons can hit, each with the reason."""
        return self.all_found.left_out | dict.fromkeys(self.all_found.idle, IDLE)

    @cached_property
    def extremes(self) -> dict[str, tuple[float, float, float]]:
        """Each group's lowest and highest output, undamaged and unclipped, and its highest outside any padding."""
        seen: dict[str, tuple[float, float, float]] = {}

        def note(hook: ActivationHook, outputs: torch.Tensor, step: int) -> torch.Tensor:
            if not outputs.numel():
                return outputs
            values = outputs.float().nan_to_num(0.0)
            low, high = map(float, values.aminmax())
            real = high if mask is None else float(hook.unpadded(values, mask[rows]).max())
            before = seen.get(hook.group.name, (low, high, real))
            seen[hook.group.name] = min(low, before[0]), max(high, before[1]), max(real, before[2])
            return outputs

        mask = self.inputs.tensors.get("attention_mask")
        skips_padding = any(getattr(each, "use_nested_tensor", False) for each in self.module.modules())
        with self.lent():
            for rows in self.calls():
                outputs = self._with_all_hooks(rows, note)
                if skips_padding and (self.forward(rows) - outputs).abs().max() > 0.02 * outputs.abs().max():
                    raise InputError(
                        "the module's outputs change when its neurons are watched: nn.TransformerEncoder then computes "
                        "at padded positions, and otherwise gives 0 there. Make it with enable_nested_tensor=False."
                    )
        return seen

    def _with_all_hooks(self, rows: np.ndarray, change: Change) -> torch.Tensor:
        """A call with a hook on all neurons, also on those of a layer that these rows are the first to use."""
        known, woken = self.found, set()

        @contextmanager
        def listening() -> Iterator[None]:
            with ExitStack() as stack:
                for layer in known.idle.values():
                    stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: woken.add(layer)))
                stack.enter_context(HookRunner(known.hooks.values(), change).active())
                yield

        outputs = self.forward(rows, listening)
        if not woken:
            return outputs
        seen = watch(self.working, self._call, rows)
        late = compare(self.working, self._call, seen, np.append(rows, rows[0])).neurons
        self.profile.neurons = with_late_layers(self.module, known, late, woken)
        return self._with_all_hooks(rows, change)

    @property
    def sites(self) -> Sites:
        if (neurons := self.neurons) not in self._sites:
            self._sites = {neurons: self._sites_with(neurons)}
        return self._sites[neurons]

    def _sites_with(self, neurons: Neurons) -> Sites:
        looped = self.calling.looped
        groups = [(handle.group, handle.owner in neurons.repeated) for handle in self.handles.values()]
        groups += [(hook.group, False) for hook in neurons.hooks.values()]
        groups += [(constant.group, False) for constant in neurons.constants.values()]
        return Sites(replace(g, timed=True) if (looped or again) and not g.timed else g for g, again in groups)
