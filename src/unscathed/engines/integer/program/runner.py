"""One batch on the CPU's kernels, under one damage after another."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.activations import wrapped
from unscathed.engines.integer.kernels import records
from unscathed.engines.integer.kernels.running import run_samples
from unscathed.engines.integer.program.images import as_codes
from unscathed.engines.integer.program.patches import add_patches, entries_a_sample
from unscathed.engines.integer.program.program import Program, StepTable, Workspace
from unscathed.faults.edit import Edit
from unscathed.faults.sampling import as_indices
from unscathed.support import threads

# Undamaged images are made for so many bytes at a time, and the batches of one data set keep so many.
_PART_BYTES, _KEPT_BYTES = 2**27, 2**29
_ENTRIES = 2**21
# Less work than this is not worth a thread.
_WORTH_THREADS = 2**24
# Up to so many damaged values of a layer, only their channels are computed anew.
_FEW_VALUES = 64
NO_PATCHES = np.zeros(0, records.PATCH)


class SharedRoom:
    """What the batches of one data set share: the memory for undamaged images, and workspaces that are free."""

    def __init__(self, program: Program) -> None:
        self.program, self.bytes_left, self.lock = program, _KEPT_BYTES, threading.Lock()
        self._free: list[Workspace] = []

    def spread(self, work: Callable[[Workspace, int, int], Any], samples: int, operations: float) -> None:
        """Call `work(workspace, start, stop)` on parts of the samples, side by side if they take many operations."""

        def part(start: int, stop: int) -> None:
            workspace = None
            with suppress(IndexError):
                workspace = self._free.pop()
            work(workspace := workspace or Workspace(self.program, self.program.together), start, stop)
            self._free.append(workspace)

        if operations < _WORTH_THREADS:
            part(0, samples)
        else:
            threads.spread(part, samples)


class KernelRunner:
    """Several threads may use it at once."""

    def __init__(self, room: SharedRoom, codes: np.ndarray) -> None:
        self.room, self.program, self.inputs = room, room.program, room.program.laid_out(codes)
        self.codes = codes
        self._part = max(1, _PART_BYTES // self.program.size)
        self._kept: dict[int, np.ndarray] = {}

    def table(self, damaged: StepTable, clean: int = 0, pitch: int = 0) -> StepTable:
        """A copy that reads this batch, and the undamaged arenas of which sample 0 would be at `clean`."""
        table = damaged.copy()
        steps, inputs = table.steps, table.steps["kind"] == records.INPUT
        steps["clean"] = steps["origin"] + np.where(inputs, self.inputs.ctypes.data, clean)
        steps["clean_pitch"] = np.where(inputs, self.program.input_size, pitch)
        return table

    def outputs(self, damages: Sequence[Mapping[str, list[Edit]]], stored: Callable[[int], Any]) -> np.ndarray:
        program, count = self.program, len(self.inputs)
        held = np.empty((len(damages), count, len(program.plan.output_places)), np.int32)
        savings = [self._saving(edits) for edits in damages]
        loaded: dict[int, StepTable] = {}
        biases = []
        for start in range(0, count, self._part):
            samples = np.arange(start, min(start + self._part, count))
            clean = self._undamaged(samples, sum(savings)) if any(savings) else None
            for place, edits in enumerate(damages):
                if place not in loaded:
                    loaded = {place: self._loaded(edits, values := stored(place))}
                    biases += [] if start else [self._overflowing_biases(values)]
                self._run(loaded[place], edits, samples, clean if savings[place] else None, held[place])
        if form := program.graph.signals[program.graph.output.source].codes:
            return as_codes(held, form)
        sums = held.astype(np.int64)
        for own, bias in zip(sums, biases, strict=True):
            if bias is not None:
                own[:] = wrapped(own - bias) + bias
        return sums

    def _saving(self, edits: Mapping[str, list[Edit]]) -> float:
        """About what share of the work the undamaged images would spare this damage."""
        program, work = self.program, self.program.work
        first, few = len(work), True
        for name, each in edits.items():
            group = program.sites[name]
            first = min(first, program.numbers[group.layer])
            values = sum(entries_a_sample(e, group) if e.operation == "flip" else len(e.index) for e in each)
            few &= group.kind.is_signal and values < 2
        saving = 0.8 if few else work[:first].sum() / max(1, work.sum())
        return saving if edits and saving > 0.05 else 0

    def _undamaged(self, samples: np.ndarray, saving: float) -> np.ndarray | None:
        """The samples' undamaged arenas, if they can be kept or if making them for one use pays."""
        program, room, first = self.program, self.room, int(samples[0])
        with room.lock:
            if first in self._kept:
                return self._kept[first]
            if len(samples) * program.size <= room.bytes_left:
                room.bytes_left -= len(samples) * program.size
                self._kept[first] = self.arenas_of(samples)
                return self._kept[first]
        return self.arenas_of(samples) if saving > 2 else None

    def arenas_of(self, samples: np.ndarray) -> np.ndarray:
        """The undamaged images of some consecutive samples."""
        program, table = self.program, self.table(self.program.table)
        arenas, places = program.arenas(len(samples)), program.plan.output_places[:0]
        outputs = np.empty((len(self.inputs), 0), np.int32)

        def work(workspace: Workspace, start: int, stop: int) -> None:
            run = workspace.run(work=arenas.ctypes.data + start * program.size)
            run_samples(
                table.steps, NO_PATCHES, run, samples[start:stop], program.together, program.size, places, outputs
            )

        self.room.spread(work, len(samples), len(samples) * program.work.sum())
        return arenas

    def undamaged_codes(self) -> Iterator[tuple[str, np.ndarray]]:
        for start in range(0, len(self.inputs), self._part):
            yield from self._codes_in(self.arenas_of(np.arange(start, min(start + self._part, len(self.inputs)))))

    def _codes_in(self, arenas: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        for name, image in self.program.plan.of_layer.items():
            if image.form:
                yield (
                    name,
                    as_codes(
                        arenas.take(image.origin + self.program.places(name), axis=1).astype(np.int16), image.form
                    ),
                )

    def undamaged_layers(self, samples: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Each layer's codes, shape (samples, outputs), and its accumulators, shape (samples × pixels, channels)."""
        program, workspace, table = self.program, Workspace(self.program, len(samples)), self.table(self.program.table)
        places, outputs = program.plan.output_places[:0], np.empty((len(self.inputs), 0), np.int32)
        run_samples(table.steps, NO_PATCHES, workspace.run(keeps_sums=1), samples, len(samples), 0, places, outputs)
        sums = {}
        for name in program.packers:
            step = table.steps[program.numbers[name]]
            shape = (len(samples) * step["height"] * step["width"], step["pixel"])
            sums[name] = np.ndarray(shape, np.int32, workspace.sums, len(samples) * step["sums"])[:, : step["channels"]]
        return dict(self._codes_in(workspace.arenas)), sums

    def _loaded(self, edits: Mapping[str, list[Edit]], values: Mapping[str, np.ndarray]) -> StepTable:
        program, table = self.program, self.program.table.copy()
        for layer in {program.sites[name].layer for name in values}:
            step = table.steps[number := program.numbers[layer]]
            first, last = 0, step["channels"]
            own = [edit for name in (f"{layer}.weight", f"{layer}.bias") for edit in edits.get(name, ())]
            if layer in program.packers and 0 < sum(len(edit.index) for edit in own) <= _FEW_VALUES:
                channels = np.concatenate([self._channels(edit) for edit in own])
                first, last = channels.min(initial=last), channels.max(initial=-1) + 1
            table.set(number, program.stored_fields(layer, values) | {"first_damaged": first, "last_damaged": last})
        return table

    def _channels(self, edit: Edit) -> np.ndarray:
        group = self.program.sites[edit.group]
        return np.unravel_index(as_indices(edit.index), group.shape)[group.axes.target]

    def _overflowing_biases(self, values: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """The bias of each output, where bare accumulators may have wrapped in the kernel."""
        program, layer = self.program, self.program.plan.images[-1].layer
        if program.plan.images[-1].form or layer.bias is None:
            return None
        bias = values.get(f"{layer.name}.bias", layer.bias)
        channels = program.plan.output_places % program.plan.images[-1].pixel // 4
        return bias[channels].astype(np.int64) if program.packers[layer.name].may_overflow(bias) else None

    def _run(
        self, loaded: StepTable, edits: Mapping[str, list[Edit]], samples: np.ndarray, clean: Any, held: np.ndarray
    ) -> None:
        program, has_clean = self.program, clean is not None
        signals = {name: each for name, each in edits.items() if program.sites[name].kind.is_signal}
        entries = sum(entries_a_sample(e, program.sites[name]) for name, each in signals.items() for e in each)
        origin = clean.ctypes.data - int(samples[0]) * program.size if has_clean else 0
        size = max(1, int(_ENTRIES / max(1, entries)))
        for some in (samples[start : start + size] for start in range(0, len(samples), size)):
            table = self.table(loaded, origin, program.size)
            patches, first_hit = add_patches(program, table, signals, some)
            # Samples that run together begin at the first step that any of them needs.
            order = some[np.argsort(first_hit, kind="stable")] if program.together > 1 and len(patches) else some
            self._launch(table, patches, order, has_clean, held)

    def _launch(self, table: StepTable, patches: np.ndarray, samples: np.ndarray, has_clean: bool, held: Any) -> None:
        program = self.program

        def work(workspace: Workspace, start: int, stop: int) -> None:
            run, places = workspace.run(has_clean=has_clean), program.plan.output_places
            run_samples(table.steps, patches, run, samples[start:stop], program.together, 0, places, held)

        self.room.spread(work, len(samples), len(samples) * program.work.sum())
