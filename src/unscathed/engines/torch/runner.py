"""One module on one set of inputs, run under damage after damage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.libraries.cells import clear_state, is_cell
from unscathed.engines.torch.neurons.discovery import Neurons, find_neurons
from unscathed.engines.torch.neurons.hooks import ActivationHook, HookRunner, clip
from unscathed.engines.torch.snapshot import ModuleSnapshot, ModuleState, borrowed, move
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import WorkingCopy, count_altered
from unscathed.faults.sites import Sites
from unscathed.support.errors import InputError, unknown

Ranges = Mapping[str, tuple[float, float]]
Edits = Mapping[str, Sequence[Edit]]
Listening = Callable[[], AbstractContextManager]


class Runner:
    """Everything that trials on the same inputs share. `neurons` spares the run that finds them."""

    def __init__(
        self,
        module: nn.Module,
        handles: dict[str, WeightHandle],
        calling: Calling,
        ranges: Ranges,
        inputs: torch.Tensor,
        neurons: Neurons | None = None,
    ) -> None:
        self.module, self.handles, self.calling, self.ranges = module, handles, calling, ranges
        self.inputs, self.device = inputs, inputs.device
        self.batch = calling.rows_at_once(inputs)
        # What shortcuts keep of the undamaged run.
        self.memo: dict[Any, Any] = {}
        self._declared = neurons
        self._copies: dict[str, WorkingCopy] = {}
        self._moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # Moving a module to a device leaves behind the references that it keeps in lists.
        self._resting = [
            (handle, self.tensor(handle, handle.group.flat))
            for handle in handles.values()
            if handle.differs or (handle.like.device != self.device and any(home.keys for home in handle.homes))
        ]
        self._snapshot: ModuleSnapshot | None = None
        self._clean: ModuleState = []
        self._step = 0
        self._time_axis: int | None = None
        self.output_shape = self._settle()

    def tensor(self, handle: WeightHandle, values: np.ndarray) -> torch.Tensor:
        writable = values if values.flags.writeable else values.copy()
        return handle.real(torch.from_numpy(writable).to(self.device))

    @contextmanager
    def lent(self) -> Iterator[None]:
        """The module, undamaged and on our device, with gradients off. Leaving undoes what was installed."""
        outer = self._snapshot, self._clean
        # In inference mode, tensors do not count the writes to them.
        with torch.inference_mode(False), borrowed(self.module) as snapshot, torch.no_grad():
            try:
                if outer[0]:
                    snapshot.rewind(outer[1])
                else:
                    move(snapshot, self.device, self._moved)
                    clear_state(snapshot.modules)
                    for handle, tensor in self._resting:
                        handle.install(tensor)
                self._snapshot, self._clean = snapshot, snapshot.state()
                snapshot.rewind(self._clean)
                yield
            finally:
                self._snapshot, self._clean = outer

    def forward(
        self,
        rows: np.ndarray,
        listening: Listening = nullcontext,
        windowed: Edits | None = None,
    ) -> torch.Tensor:
        """One batch through the lent module, as it stands. It keeps no state from the batch."""
        assert self._snapshot
        before = self._snapshot.state()
        self._snapshot.rewind(before)
        try:
            # A module that draws random numbers draws the same ones in every trial.
            with self._seeded(int(rows[0])):
                batch = self.inputs.index_select(0, torch.from_numpy(rows).to(self.device))
                on_step = self._clock(windowed or {})
                with listening():
                    outputs = self.calling(self.module, batch, on_step)
        finally:
            self._snapshot.rewind(before, original=True)
        outputs = outputs if self._time_axis is None else outputs.sum(self._time_axis)
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def batches(self) -> list[np.ndarray]:
        rows = np.arange(len(self.inputs))
        return [rows[start : start + self.batch] for start in range(0, len(rows), self.batch)]

    def run(self, damage: Damage, out: np.ndarray) -> int:
        """Write the lent module's outputs under one damage into `out`. Returns how many sites changed."""
        altered, forward = self.under(damage)
        for rows in self.batches():
            out[rows[0] : rows[-1] + 1] = forward(rows).cpu().numpy()
        return altered

    def under(self, damage: Damage) -> tuple[int, Callable[[np.ndarray], torch.Tensor]]:
        """Damage the lent module. Returns how many sites changed, and a function from rows to their outputs."""
        assert self._snapshot
        self._snapshot.rewind(self._clean)
        altered, windowed, of_neurons = 0, {}, {}
        for name, edits in damage.by_group().items():
            if name not in self.handles and name in self.neurons.hooks:
                of_neurons[name] = edits
                altered += count_altered(self.neurons.hooks[name].group, edits)
            elif any(edit.window for edit in edits):
                windowed[name] = edits
                altered += count_altered(self.handle(name).group, edits)
            else:
                altered += self.install(name, edits)
        return altered, lambda rows: self.forward(rows, self.damaging(of_neurons, rows), windowed)

    def handle(self, name: str) -> WeightHandle:
        if name in self.handles:
            return self.handles[name]
        if name not in self.neurons.constants:
            raise unknown("group", name, (group.name for group in self.sites))
        return self.neurons.constants[name]

    def install(self, name: str, edits: Sequence[Edit]) -> int:
        """Give the lent module one group's damaged values. Returns how many changed."""
        handle = self.handle(name)
        if name not in self._copies:
            self._copies[name] = WorkingCopy(handle.group)
        altered = self._copies[name].damage(edits)
        handle.install(self.tensor(handle, self._copies[name].values))
        return altered

    def damaging(self, edits: Edits, rows: np.ndarray) -> Listening:
        """What applies neuron edits, and then the clipping ranges, to the batch of `rows`."""
        if not edits and not self.ranges:
            return nullcontext

        def change(hook: ActivationHook, outputs: torch.Tensor, calls: int) -> torch.Tensor:
            name = hook.group.name
            if name in edits:
                outputs = hook.damage(outputs, edits[name], rows, self._step if self.calling.looped else calls)
            return clip(outputs, *self.ranges[name]) if name in self.ranges else outputs

        hooks = self.neurons.hooks if edits else self._found.hooks
        if strangers := self.ranges.keys() - hooks.keys():
            raise unknown("layer to clip", min(strangers), hooks)
        return HookRunner((hook for name, hook in hooks.items() if name in edits or name in self.ranges), change).active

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

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        torch.default_generator.manual_seed(seed)
        with torch.random.fork_rng([self.device]) if self.device.type == "cuda" else nullcontext():
            if self.device.type == "cuda":
                torch.cuda.default_generators[self.device.index].manual_seed(seed)
            yield

    def few_rows(self, other: bool = False) -> np.ndarray:
        """Row numbers for a small test call. With `other`, one more row, to find which axis holds the samples."""
        size = min(self.batch, len(self.inputs), self.calling.batch_size or 2)
        return np.arange(size + other) % len(self.inputs)

    def _settle(self) -> tuple[int, ...]:
        """Find the type of input that the module takes, and the shape of one sample's outputs."""
        rows, failure = self.few_rows(), None
        for inputs in _readings(self.inputs, self.module):
            self.inputs = inputs
            try:
                with self.lent():
                    shape = self.forward(rows).shape
                break
            except InputError:
                raise
            except Exception as error:
                failure = failure or error
        else:
            raise InputError(
                f"the module cannot run on samples of shape {tuple(self.inputs.shape[1:])}: "
                f"{type(failure).__name__}: {str(failure).rstrip('.')}. Check the data's shape."
            ) from failure
        if len(shape) == 3 and any(map(is_cell, self.module.modules())):
            # Recorded spikes, with the steps before or after the samples. Only another batch size tells.
            self._time_axis = 0 if shape[1] == len(rows) else 1
            if shape[0] == shape[1]:
                with self.lent():
                    self._time_axis = int(len(self.forward(self.few_rows(True))) != len(rows) + 1)
            shape = torch.Size([shape[1 - self._time_axis], shape[2]])
        if shape[0] != len(rows):
            raise InputError(
                f"the module returns shape {tuple(shape)} for {len(rows)} samples, not a row a sample. "
                "Pass output=, a function that reduces what it returns to that."
            )
        return tuple(shape[1:])

    @cached_property
    def neurons(self) -> Neurons:
        """The hooks, with the highest output seen in each group as its neurons' maximum."""
        if not self._declared:
            for name, hook in self._found.hooks.items():
                hook.group.values[...] = 1 if hook.group.spiking else self.extremes.get(name, (0, 0))[1]
        return self._found

    @cached_property
    def _found(self) -> Neurons:
        if self._declared:
            return self._declared

        def run(listening: Listening, other: bool) -> None:
            # A module that is written for one batch size leaves the samples on the first axis.
            with self.lent(), suppress(*[Exception] * other):
                self.forward(self.few_rows(other), listening)

        return find_neurons(self.module, self.handles, run)

    @cached_property
    def extremes(self) -> dict[str, tuple[float, float]]:
        """The lowest and the highest output of each group of neurons, undamaged and unclipped."""
        seen: dict[str, tuple[float, float]] = {}

        def note(hook: ActivationHook, outputs: torch.Tensor, calls: int) -> torch.Tensor:
            low, high = map(float, outputs.float().nan_to_num(0.0).aminmax())
            before = seen.get(hook.group.name, (low, high))
            seen[hook.group.name] = min(low, before[0]), max(high, before[1])
            return outputs

        hooks = self._found.hooks.values()
        with self.lent():
            for rows in self.batches():
                self.forward(rows, HookRunner(hooks, note).active)
        return seen

    @cached_property
    def sites(self) -> Sites:
        neurons, looped = self.neurons, self.calling.looped
        groups = [(handle.group, handle.owner in neurons.repeated) for handle in self.handles.values()]
        groups += [(hook.group, False) for hook in neurons.hooks.values()]
        groups += [(handle.group, False) for handle in neurons.constants.values()]
        return Sites(replace(g, timed=True) if (looped or again) and not g.timed else g for g, again in groups)


def _readings(inputs: torch.Tensor, module: nn.Module) -> Iterator[torch.Tensor]:
    """The inputs in each type that the module may want, the likeliest first."""
    real = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
    if inputs.is_floating_point():
        yield inputs.to(real)
        yield inputs.float()
        if torch.equal(inputs, inputs.round()):
            yield inputs.long()
    else:
        yield inputs
        yield inputs.long()
        yield inputs.to(real)
