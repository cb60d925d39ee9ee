"""One batch on the CPU's kernels, under one damage after another."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.activations import wrapped
from unscathed.engines.integer.kernels import records
from unscathed.engines.integer.kernels.running import run_samples
from unscathed.engines.integer.program.images import as_codes
from unscathed.engines.integer.program.patches import GroupedEdits, add_patches, entries_a_sample
from unscathed.engines.integer.program.program import Program, StepTable, Workspace
from unscathed.faults.edit import Edit
from unscathed.faults.sampling import as_indices
from unscathed.support import threads

# Undamaged images are made for so many bytes at a time, and the batches of one data set keep so many.
_PART_BYTES, _KEPT_BYTES = 2**27, 2**29
# What making and storing them costs, in whole runs.
_COST_OF_IMAGES = 2
# The most entries that patches have at a time.
_ENTRIES = 2**21
# Less work than this is not worth a thread.
_WORTH_THREADS = 2**24
# Where one in so many of a layer's weights is damaged, or fewer, only their channels are packed and computed anew.
_SPARSE = 256
NO_PATCHES = np.zeros(0, records.PATCH)


class SharedRoom:
    """What the batches of one data set share: the memory for undamaged images, and workspaces that are free."""

    def __init__(self, program: Program) -> None:
        self.program, self.lock = program, threading.Lock()
        self._free: list[Workspace] = []
        # The size of each array that a batch keeps, for as long as that batch lives.
        self._kept: list[tuple[weakref.ref, int]] = []

    def has_room_for(self, size: int) -> bool:
        self._kept = [each for each in self._kept if each[0]() is not None]
        return size + sum(each[1] for each in self._kept) <= _KEPT_BYTES

    def count(self, arenas: np.ndarray) -> np.ndarray:
        self._kept.append((weakref.ref(arenas), arenas.nbytes))
        return arenas

    def spread(self, work: Callable[[Workspace, int, int], Any], size: int, operations: float) -> None:
        """Call `work(workspace, start, stop)` on parts of range(size), side by side if they take many operations."""

        def part(start: int, stop: int) -> None:
            try:
                workspace = self._free.pop()
            except IndexError:
                workspace = Workspace(self.program, self.program.together)
            work(workspace, start, stop)
            self._free.append(workspace)

        if operations < _WORTH_THREADS:
            part(0, size)
        else:
            threads.spread(part, size)


class KernelRunner:
    """Several threads may use it at once.

    A damage that spares the first layers, or hits few signals, starts from the samples' undamaged images. Those are
    made once such damages have come often enough to pay for them.
    """

    def __init__(self, room: SharedRoom, codes: np.ndarray) -> None:
        self.room, self.program, self.codes, self.inputs = room, room.program, codes, room.program.laid_out(codes)
        size = max(1, _PART_BYTES // self.program.size)
        self._parts = np.split(np.arange(len(codes)), range(size, len(codes), size))
        self._kept: dict[int, np.ndarray] = {}
        self._savings_so_far = 0.0

    def table(self, damaged: StepTable, clean: int = 0, pitch: int = 0) -> StepTable:
        """A copy that reads this batch, and undamaged arenas `pitch` apart, of which sample 0's would be at `clean`."""
        table = damaged.copy()
        steps, inputs = table.steps, table.steps["kind"] == records.INPUT
        steps["clean"] = steps["origin"] + np.where(inputs, self.inputs.ctypes.data, clean)
        steps["clean_pitch"] = np.where(inputs, self.program.input_size, pitch)
        return table

    def outputs(self, damages: Sequence[GroupedEdits], stored: Callable[[int], Any]) -> np.ndarray:
        program, last = self.program, self.program.plan.images[-1]
        held = np.empty((len(damages), len(self.codes), len(program.plan.output_places)), np.int32)
        savings = [self._saving(edits) for edits in damages]
        self._savings_so_far += sum(savings)
        pays = any(savings) and self._savings_so_far > _COST_OF_IMAGES
        biases: dict[int, np.ndarray | None] = {}
        loaded: dict[int, StepTable] = {}
        for samples in self._parts if pays else [np.arange(len(self.codes))]:
            clean = self._undamaged(samples, sum(savings)) if pays else None
            for place, edits in enumerate(damages):
                if not edits:
                    held[place, samples], biases[place] = self._last_layer[samples], getattr(last.layer, "bias", None)
                    continue
                if place not in loaded:
                    loaded = {place: self._loaded(edits, values := stored(place))}
                    biases[place] = None if last.form else values.get(f"{last.layer.name}.bias", last.layer.bias)
                self._run(loaded[place], edits, samples, clean if savings[place] else None, held[place])
        return as_codes(held, last.form) if last.form else self._unwrapped(held, biases)

    @cached_property
    def _last_layer(self) -> np.ndarray:
        held = np.empty((len(self.codes), len(self.program.plan.output_places)), np.int32)
        self._run(self.program.table, {}, np.arange(len(self.codes)), None, held)
        return held

    def _unwrapped(self, held: np.ndarray, biases: Mapping[int, Any]) -> np.ndarray:
        """Bare accumulators as they would be in 64 bits. Without the bias they fit 32."""
        sums, last = held.astype(np.int64), self.program.plan.images[-1]
        for place, bias in biases.items():
            if self.program.packers[last.layer.name].may_overflow(bias):
                own = bias[self.program.plan.output_places % last.pixel // 4].astype(np.int64)
                sums[place] = wrapped(sums[place] - own) + own
        return sums

    def _saving(self, edits: GroupedEdits) -> float:
        """About what share of a whole run the undamaged images would spare this damage."""
        program, groups = self.program, [self.program.sites[name] for name in edits]
        if not groups:
            return 0
        if all(group.kind.is_signal for group in groups):
            hit = (entries_a_sample(edit, group) or len(edit.index) for group in groups for edit in edits[group.name])
            if sum(hit) < 3:
                return 0.8
        share = program.share_before[min(program.numbers[group.layer] for group in groups)]
        return share if share > 0.05 else 0

    def _undamaged(self, samples: np.ndarray, saving: float) -> np.ndarray | None:
        """The samples' undamaged arenas, if they can be kept or if making them for one use pays."""
        with self.room.lock:
            if (first := samples[0]) not in self._kept and self.room.has_room_for(len(samples) * self.program.size):
                self._kept[first] = self.room.count(self._arenas_of(samples))
        if first in self._kept:
            return self._kept[first]
        return self._arenas_of(samples) if saving > _COST_OF_IMAGES else None

    def _run_undamaged(self, run: np.ndarray, samples: np.ndarray, together: int) -> None:
        """Leave each sample's images in an arena of its own."""
        table, size = self.table(self.program.table), self.program.size
        nothing = np.empty(0, np.int64), np.empty((len(self.codes), 0), np.int32)
        run_samples(table.steps, NO_PATCHES, run, samples, together, size, *nothing)

    def _arenas_of(self, samples: np.ndarray) -> np.ndarray:
        program, arenas = self.program, self.program.arenas(len(samples))

        def work(workspace: Workspace, start: int, stop: int) -> None:
            self._run_undamaged(workspace.run(work=arenas[start:].ctypes.data), samples[start:stop], program.together)

        self.room.spread(work, len(samples), len(samples) * program.work.sum())
        return arenas

    def undamaged_codes(self) -> Iterator[tuple[str, np.ndarray]]:
        for samples in self._parts:
            yield from self._codes_in(self._arenas_of(samples))

    def _codes_in(self, arenas: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        for name, image in self.program.plan.of_layer.items():
            if image.form:
                held = arenas.take(image.origin + self.program.places(name), axis=1)
                yield name, as_codes(held.astype(np.int16), image.form)

    def undamaged_layers(self, samples: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Each layer's codes, shape (samples, outputs), and its accumulators, shape (samples × pixels, channels)."""
        program, workspace, sums = self.program, Workspace(self.program, len(samples)), {}
        self._run_undamaged(workspace.run(keeps_sums=1), samples, len(samples))
        for name in program.packers:
            step = program.table.steps[program.numbers[name]]
            shape = (len(samples) * step["height"] * step["width"], step["pixel"])
            sums[name] = np.ndarray(shape, np.int32, workspace.sums, len(samples) * step["sums"])[:, : step["channels"]]
        return dict(self._codes_in(workspace.arenas)), sums

    def _loaded(self, edits: GroupedEdits, values: Mapping[str, np.ndarray]) -> StepTable:
        """The steps with these damaged stored values."""
        program, table = self.program, self.program.table.copy()
        for layer in {program.sites[name].layer for name in values}:
            own = [edit for name in (f"{layer}.weight", f"{layer}.bias") for edit in edits.get(name, ())]
            size = program.packers[layer].layer.weights.values.size if layer in program.packers else 0
            if 0 < _SPARSE * sum(len(edit.index) for edit in own) <= size:
                channels = np.unique(np.concatenate([self._channels(edit) for edit in own]))
                fields = program.stored_fields(layer, values, channels)
                first, last = (channels[0], channels[-1] + 1) if len(channels) else (0, 0)
            else:
                fields, first, last = program.stored_fields(layer, values), 0, program.plan.of_layer[layer].shape[2]
            table.set(program.numbers[layer], fields | {"first_damaged": first, "last_damaged": last})
        return table

    def _channels(self, edit: Edit) -> np.ndarray:
        group = self.program.sites[edit.group]
        return np.unravel_index(as_indices(edit.index), group.shape)[group.axes.target]

    def _run(self, loaded: StepTable, edits: GroupedEdits, samples: np.ndarray, clean: Any, held: np.ndarray) -> None:
        program, has_clean = self.program, clean is not None
        signals = {name: each for name, each in edits.items() if program.sites[name].kind.is_signal}
        entries = sum(entries_a_sample(edit, program.sites[name]) for name, each in signals.items() for edit in each)
        origin = clean.ctypes.data - int(samples[0]) * program.size if has_clean else 0
        size = max(1, int(_ENTRIES / max(1, entries)))
        for some in (samples[start : start + size] for start in range(0, len(samples), size)):
            table = self.table(loaded, origin, program.size)
            patches, first_hit = add_patches(program, table, signals, some) if signals else (NO_PATCHES, some)
            # Samples that run together begin at the first step that any of them needs.
            order = some[np.argsort(first_hit, kind="stable")] if program.together > 1 and has_clean else some
            self._launch(table, patches, order, has_clean, held)

    def _launch(self, table: StepTable, patches: np.ndarray, samples: np.ndarray, has_clean: bool, held: Any) -> None:
        program = self.program

        def work(workspace: Workspace, start: int, stop: int) -> None:
            run, places = workspace.run(has_clean=has_clean), program.plan.output_places
            run_samples(table.steps, patches, run, samples[start:stop], program.together, 0, places, held)

        self.room.spread(work, len(samples), len(samples) * program.work.sum())
