"""What all batches of a run share: the borrowed module, and one working copy of each group that faults hit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

import numpy as np
import torch
from torch import nn

from unscathed.engines.torch.calling import Calling
from unscathed.engines.torch.neurons.discovery import Neurons
from unscathed.engines.torch.neurons.paths import PathFinder
from unscathed.engines.torch.samples import InputForm
from unscathed.engines.torch.snapshot import ModuleSnapshot, ModuleState, borrowed, move
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.patching import WorkingTensor
from unscathed.faults.damage import Edit
from unscathed.support.devices import computing_on

# For each kind of call that has passed the checks: the axis of the steps in the module's outputs, if they have one.
PassedChecks = dict[tuple, int | None]


@dataclass(eq=False)
class CallProfile:
    """What small test calls show of a module on samples of one shape. It holds no sample.

    Attributes
    ----------
    largest
        The numbers that one sample takes in the largest tensor that the module makes.
    time_axis
        Where the module returns a record of steps: their axis.
    watched
        What the test call that found the neurons saw, until a further one has been compared with it.
    deferred
        Whether that call has been left for when the neurons are needed, since the module passed it in an earlier run.
    memo
        What shortcuts have found out.
    """

    output_shape: tuple[int, ...] = ()
    largest: int = 1
    time_axis: int | None = None
    neurons: Neurons | None = None
    watched: PathFinder | None = None
    deferred: bool = False
    memo: dict[str, Any] = field(default_factory=dict)


class _Applied(NamedTuple):
    """The edits that a working copy holds now, how many sites they changed, and the tensor that it stands for."""

    # Held weakly, since an edit's mask is as long as its group.
    edits: tuple[ref[Edit], ...]
    altered: int
    tensor: torch.Tensor


@dataclass(eq=False, repr=False)
class WorkingModule:
    """A module with its weights, on one device. Giving its `neurons` spares the run that finds them."""

    module: nn.Module
    handles: dict[str, WeightHandle]
    calling: Calling
    ranges: Mapping[str, tuple[float, float]]
    device: torch.device
    neurons: Neurons | None = None

    def __post_init__(self) -> None:
        # The first batch shows the form, and the first batch of each shape the profile.
        self.form: InputForm | None = None
        self.profiles: dict[tuple, CallProfile] = {}
        self.checked: PassedChecks = {}
        # The undamaged activations that scans keep, which have one limit for all batches.
        self.kept: WeakSet[Any] = WeakSet()
        self._copies: WeakKeyDictionary[WeightHandle, WorkingTensor] = WeakKeyDictionary()
        self._applied: WeakKeyDictionary[WeightHandle, _Applied] = WeakKeyDictionary()
        self._moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # Moving a module to a device leaves behind the references that it keeps in lists.
        self._resting = [
            (handle, self.tensor(handle, handle.group.flat))
            for handle in self.handles.values()
            if handle.differs or (handle.like.device != self.device and any(home.keys for home in handle.homes))
        ]
        self.snapshot: ModuleSnapshot | None = None
        self._clean: ModuleState = []
        # The submodules that hold damaged values.
        self._damaged: set[nn.Module] = set()

    def tensor(self, handle: WeightHandle, values: np.ndarray) -> torch.Tensor:
        writable = values if values.flags.writeable else values.copy()
        return handle.real(torch.from_numpy(writable).to(self.device))

    @contextmanager
    def lent(self) -> Iterator[None]:
        """The module, undamaged and on our device, with gradients off. Leaving undoes what was installed."""
        # In inference mode, tensors do not count the writes to them.
        with computing_on(self.device), torch.inference_mode(False), borrowed(self.module) as snapshot, torch.no_grad():
            outer = self.snapshot, self._clean, self._damaged
            try:
                if outer[0]:
                    snapshot.rewind(outer[1])
                else:
                    move(snapshot, self.device, self._moved)
                    with seeded(0, self.device):
                        self.calling.clear(self.module)
                    for handle, tensor in self._resting:
                        handle.install(tensor)
                self.snapshot, self._clean, self._damaged = snapshot, snapshot.state(), set()
                snapshot.rewind(self._clean)
                yield
            finally:
                self.snapshot, self._clean, self._damaged = outer

    def undo(self) -> None:
        """Take all that `install` has put in out of the lent module."""
        assert self.snapshot
        self.snapshot.rewind(self._clean, only=self._damaged)
        self._damaged.clear()

    def install(self, handle: WeightHandle, edits: Sequence[Edit]) -> int:
        """Give the lent module one group's damaged values. Returns how many changed.

        The very same edits as last time, as for a further batch, are not applied again.
        """
        applied = self._applied.pop(handle, None)
        if applied is None or [edit() for edit in applied.edits] != list(edits):
            del applied
            if handle not in self._copies:
                self._copies[handle] = WorkingTensor(handle, self.device)
            applied = _Applied(tuple(map(ref, edits)), *self._copies[handle].damage(handle, edits))
        self._applied[handle] = applied
        self._damaged |= handle.layers
        handle.install(applied.tensor)
        return applied.altered


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    torch.default_generator.manual_seed(seed)
    with torch.random.fork_rng([device]) if device.type == "cuda" else nullcontext():
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
