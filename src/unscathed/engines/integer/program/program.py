"""A graph as the table of steps that the kernels run."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import StoredCodes, WeightedLayer
from unscathed.engines.integer.kernels import records
from unscathed.engines.integer.kernels.boxes import NOWHERE
from unscathed.engines.integer.kernels.tiles import PIXELS, SUMS_PITCH
from unscathed.engines.integer.kernels.unweighted import copy_rows
from unscathed.engines.integer.program.constants import Fields, finishing_fields, runs_of, unweighted_fields
from unscathed.engines.integer.program.images import ALIGNMENT, ArenaPlan, StepImage, aligned, as_bytes, zero_byte
from unscathed.engines.integer.program.packing import WeightPacker
from unscathed.faults.sites import Sites

# Samples run side by side until each weight serves so many pixels while it is in the cache, if their images fit there.
_PIXELS_A_WEIGHT, _CACHE_BYTES = 16, 2**19
_OF_PACKER = ("kind", "distances", "taps_of_four", "shifts", "small", "input_zero")


class StepTable:
    """Records of steps, with the arrays that they point to, which live as long as it does."""

    def __init__(self, steps: np.ndarray, *kept: Any) -> None:
        self.steps, self.kept = steps, list(kept)

    def copy(self) -> "StepTable":
        return StepTable(self.steps.copy(), self)

    def address(self, array: np.ndarray) -> int:
        self.kept.append(array := np.ascontiguousarray(array))
        return array.ctypes.data

    def set(self, number: int, fields: Fields) -> None:
        step = self.steps[number]
        for name, value in fields.items():
            if name == "kept":
                self.kept.append(value)
            else:
                step[name] = self.address(value) if isinstance(value, np.ndarray) else value


class Program:
    """What the kernels need of an undamaged graph. It holds addresses, so it cannot go to another process.

    Attributes
    ----------
    numbers
        The step of each layer that has one.
    blank
        An arena before any run: zero points, and what pads.
    input_size
        The bytes at the start of an arena that hold the input.
    work, share_before
        For each step, a rough count of its operations, and the share of all that come before it.
    together
        How many samples run side by side.
    """

    def __init__(self, graph: IntegerGraph, sites: Sites) -> None:
        self.graph, self.sites, self.plan = graph, sites, (plan := ArenaPlan(graph))
        images = plan.images
        self.numbers = {name: images.index(image) for name, image in plan.of_layer.items()}
        weighted = (layer.name for layer in graph.layers if isinstance(layer, WeightedLayer))
        self.packers = {name: WeightPacker(plan.of_layer[name]) for name in weighted}
        self.weights = {name: packer.packed(sites[f"{name}.weight"].flat) for name, packer in self.packers.items()}
        # Arenas of whole pages would put the same pixel of each sample in one set of the cache.
        self.size = plan.size | ALIGNMENT
        self.table = StepTable(np.zeros(len(images), records.STEP))
        self.blank, self.sums_size = np.zeros(self.size, np.uint8), 0
        self._places: dict[str, np.ndarray] = {}
        self._input_runs: list[np.ndarray] = []
        for number, image in enumerate(images):
            self.blank[image.start : image.stop] = zero_byte(image.form) if image.form else 0
            self.table.set(number, self._geometry(image))
            self.table.set(number, self._contents(image, self.table.steps[number]))
        self.input_size = max((image.stop for image in images if image.is_input), default=0)
        steps = self.table.steps
        self.work = steps["height"] * steps["width"] * steps["pixel"] * (steps["taps"] + 4) * (steps["kind"] > 0)
        self.share_before = (np.cumsum(self.work) - self.work) / max(1, self.work.sum())
        reuse = self.work.sum() / max(1, (steps["pixel"] * steps["taps"]).sum())
        fitting = min(max(PIXELS, _CACHE_BYTES // self.size // PIXELS * PIXELS), records.CHUNK)
        self.together = 1 if reuse > _PIXELS_A_WEIGHT else fitting

    def _geometry(self, image: StepImage) -> Fields:
        fields = dict(zip(("height", "width", "channels"), image.shape, strict=True))
        fields |= {"row": image.row, "pixel": image.pixel, "origin": image.origin, "source": -1, "other": -1}
        fields |= dict.fromkeys(("tall", "wide", "down", "across"), 1) | {"ceiling": 255}
        if not (layer := image.layer):
            return fields
        fields |= zip(("source", "other"), map(self.plan.images.index, image.sources), strict=False)
        if sliding := getattr(layer, "sliding", None):
            tall, wide = ((length - 1) * step + 1 for length, step in zip(layer.window, sliding.dilation, strict=True))
            fields |= {"tall": tall, "wide": wide, "down": sliding.stride[0], "across": sliding.stride[1]}
            fields |= {"top": sliding.padding[0], "left": sliding.padding[2]}
        if image.form and (ends := self.graph.ranges.get(layer.name)):
            fields |= {"floor": as_bytes(ends[0], image.form), "ceiling": as_bytes(ends[1], image.form)}
        return fields

    def _contents(self, image: StepImage, step: Any) -> Fields:
        layer = image.layer
        if image.copied is not None:
            padding = image.copied < 0
            self.blank[image.origin + image.places(image.cells[padding])] = -1 - image.copied[padding]
            if not image.is_input:
                return self._gathering(image, image.copied)
            self._input_runs.append(runs_of(image.copied[~padding], image.origin + image.places(image.cells[~padding])))
            return {"kind": records.INPUT}
        if isinstance(layer, StoredCodes):
            runs = runs_of(np.arange(layer.values.size), self.places(layer.name))
            table = np.array([-1, self.table.address(runs), len(runs)])
            return {"kind": records.STORED, "table": table, "count": 1} | self.stored_fields(layer.name, {})
        if not isinstance(layer, WeightedLayer):
            return unweighted_fields(image)
        fields = {name: getattr(self.packers[layer.name], name) for name in _OF_PACKER}
        fields |= {"taps": len(fields["distances"]), "sums": self.sums_size}
        self.sums_size += 4 * prod(image.shape[:2]) * image.pixel
        return fields | self.stored_fields(layer.name, {}) | finishing_fields(layer) | _pixels(image, step)

    def _gathering(self, image: StepImage, copied: np.ndarray) -> Fields:
        parts = []
        for source in image.sources:
            own = (copied >= source.first) & (copied < source.first + prod(source.shape))
            runs = runs_of(source.places(copied[own]), image.places(image.cells[own]))
            parts.append((self.plan.images.index(source), self.table.address(runs), len(runs)))
        return {"kind": records.GATHER, "table": np.array(parts, np.int64), "count": len(parts)}

    def stored_fields(self, name: str, damaged: Mapping[str, np.ndarray], channels: Any = slice(None)) -> Fields:
        """The fields that follow from a layer's stored values, with flat `damaged` ones in place of some groups'.

        Those differ from the undamaged ones only in the output `channels`.
        """
        biases, weights = f"{name}.bias", f"{name}.weight"
        bias: Any = damaged.get(biases, self.sites[biases].flat) if biases in self.sites else None
        if name not in self.packers:
            return {"weights": as_bytes(bias, self.plan.of_layer[name].layer.output).astype(np.uint8)}
        packer, packed = self.packers[name], self.weights[name]
        if weights in damaged:
            packed = packer.packed(damaged[weights], None if isinstance(channels, slice) else packed, channels)
        fields: Fields = {"weights": packed.taps}
        same_biases = weights in damaged and biases not in damaged
        if packer.input_zero or not same_biases:
            fields["starts"] = packer.starts(packed, bias)
        if not same_biases:
            saturates = packer.layer.activation and packer.may_overflow(bias)
            fields["saturating"] = np.pad(bias, (0, packer.padded - len(bias))) if saturates else 0
        return fields

    def places(self, name: str) -> np.ndarray:
        """For each of a layer's outputs in the file's order, the bytes from its image's first pixel."""
        if name not in self._places:
            self._places[name] = self.plan.of_layer[name].places(self.plan.cells[name].ravel())
        return self._places[name]

    def laid_out(self, codes: np.ndarray) -> np.ndarray:
        """The start of an arena for each sample's input codes."""
        form, arenas = self.graph.input.codes, self.arenas(len(codes), self.input_size)
        held = np.ascontiguousarray(codes).reshape(len(codes), -1).view(np.uint8)
        held = held * np.uint8(2) if form.bipolar else held + np.uint8(as_bytes(0, form))
        for runs in self._input_runs:
            copy_rows(held, runs, arenas)
        return arenas

    def arenas(self, count: int, size: int | None = None) -> np.ndarray:
        size = self.size if size is None else size
        arenas = aligned(count * size).reshape(count, size)
        arenas[:] = self.blank[:size]
        return arenas


def _pixels(image: StepImage, step: Any) -> Fields:
    """Each pixel's window, number and place, and the last pixel's again until a tile is full."""
    (source,), count = image.sources, prod(image.shape[:2])
    numbers = np.minimum(np.arange(count + PIXELS), count - 1)
    y, x = np.divmod(numbers, image.shape[1])
    corners = (y * step["down"] - step["top"]) * source.row + (x * step["across"] - step["left"]) * source.pixel
    return {"corners": corners, "numbers": numbers, "targets": y * image.row + x * image.pixel}


class Workspace:
    """One thread's room to run in: the record of a run, with the arrays that it points to."""

    def __init__(self, program: Program, together: int) -> None:
        self.arenas, self.runs = program.arenas(together), np.zeros(1, records.RUN)
        self.sums = aligned(together * program.sums_size)
        self._arrays = {
            "work": self.arenas,
            "sums": self.sums,
            "chunk": aligned(records.CHUNK * SUMS_PITCH),
            **{name: np.tile(NOWHERE, (len(program.table.steps), 1)) for name in ("changed", "valid")},
            **{name: np.zeros(records.CHUNK, np.int64) for name in ("corners", "numbers", "targets")},
        }
        self.runs["work_pitch"] = program.size
        for name, array in self._arrays.items():
            self.runs[name] = array.ctypes.data

    def run(self, **fields: int) -> np.ndarray:
        """A record for one call of a kernel."""
        runs = self.runs.copy()
        for name, value in fields.items():
            runs[name] = value
        return runs
