"""A graph as the table of steps that the kernels run."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import StoredCodes, WeightedLayer
from unscathed.engines.integer.kernels import records
from unscathed.engines.integer.kernels.boxes import NOWHERE
from unscathed.engines.integer.kernels.tiles import SUMS_PITCH
from unscathed.engines.integer.kernels.unweighted import copy_rows
from unscathed.engines.integer.program.constants import Fields, finishing_fields, runs_of, unweighted_fields
from unscathed.engines.integer.program.images import ALIGNMENT, ArenaPlan, StepImage, aligned, as_bytes, zero_byte
from unscathed.engines.integer.program.packing import WeightPacker
from unscathed.faults.sites import Sites

# Samples run side by side until each weight serves so many pixels while it is in the cache, if their images fit there.
_PIXELS_A_WEIGHT, _CACHE_BYTES = 16, 2**19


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
    work
        For each step, a rough count of its operations.
    """

    def __init__(self, graph: IntegerGraph, sites: Sites) -> None:
        self.graph, self.sites, self.plan = graph, sites, (plan := ArenaPlan(graph))
        images = plan.images
        self.numbers = {name: images.index(image) for name, image in plan.of_layer.items()}
        self.packers = {
            layer.name: WeightPacker(plan.of_layer[layer.name], sites[f"{layer.name}.weight"])
            for layer in graph.layers
            if isinstance(layer, WeightedLayer)
        }
        self.weights = {name: packer.packed(sites[f"{name}.weight"].flat) for name, packer in self.packers.items()}
        # Arenas of whole pages would put the same pixel of each sample in one set of the cache.
        self.size = plan.size | ALIGNMENT
        self.table, self.blank, self.sums_size = StepTable(np.zeros(len(images), records.STEP)), aligned(self.size), 0
        self._places: dict[str, np.ndarray] = {}
        for number, image in enumerate(images):
            self.blank[image.start : image.stop] = zero_byte(image.form) if image.form else 0
            self.table.set(number, self._geometry(image) | self._contents(image))
        self.input_size = max((image.stop for image in images if image.is_input), default=0)
        steps = self.table.steps
        self.work = steps["height"] * steps["width"] * steps["pixel"] * (steps["taps"] + 4) * (steps["kind"] > 0)
        weights = (steps["pixel"] * steps["taps"]).sum()
        reuse = self.work.sum() / max(1, weights)
        self.together = (
            1 if reuse > _PIXELS_A_WEIGHT else int(np.clip(_CACHE_BYTES // self.size // 8 * 8, 8, records.CHUNK))
        )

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

    def _contents(self, image: StepImage) -> Fields:
        layer = image.layer
        if image.copied is not None:
            padding = image.copied < 0
            self.blank[image.origin + image.places(image.cells[padding])] = -1 - image.copied[padding]
            return {"kind": records.INPUT} if image.is_input else self._gathering(image, image.copied)
        if isinstance(layer, StoredCodes):
            runs = runs_of(np.arange(layer.values.size), self.places(layer.name))
            table = np.array([-1, self.table.address(runs), len(runs)])
            return {"kind": records.STORED, "table": table, "count": 1} | self.stored_fields(layer.name, {})
        if not isinstance(layer, WeightedLayer):
            return unweighted_fields(image)
        packer, sums = self.packers[layer.name], self.sums_size
        self.sums_size += 4 * prod(image.shape[:2]) * image.pixel
        fields = {
            name: getattr(packer, name)
            for name in ("kind", "distances", "taps_of_four", "shifts", "small", "input_zero")
        }
        return (
            fields
            | {"taps": len(packer.distances), "sums": sums}
            | self.stored_fields(layer.name, {})
            | finishing_fields(layer)
        )

    def _gathering(self, image: StepImage, copied: np.ndarray) -> Fields:
        parts = []
        for source in image.sources:
            own = (copied >= source.first) & (copied < source.first + prod(source.shape))
            runs = runs_of(source.places(copied[own]), image.places(image.cells[own]))
            parts.append((self.plan.images.index(source), self.table.address(runs), len(runs)))
        return {"kind": records.GATHER, "table": np.array(parts, np.int64), "count": len(parts)}

    def stored_fields(self, name: str, damaged: Mapping[str, np.ndarray]) -> Fields:
        """The fields that follow from a layer's stored values, with flat `damaged` ones in place of some groups'."""
        biases, weights = f"{name}.bias", f"{name}.weight"
        bias: Any = damaged.get(biases, self.sites[biases].flat) if biases in self.sites else None
        if name not in self.packers:
            return {"weights": as_bytes(bias, self.plan.of_layer[name].layer.output).astype(np.uint8)}
        packer = self.packers[name]
        packed = packer.packed(damaged[weights]) if weights in damaged else self.weights[name]
        starts, biases = packer.starts(packed, bias)
        saturates = bool(packer.layer.activation) and packer.may_overflow(bias)
        return {"weights": packed.taps, "starts": starts, "biases": biases, "saturates": saturates}

    def places(self, name: str) -> np.ndarray:
        """For each of a layer's outputs in the file's order, the bytes from its image's first pixel."""
        if name not in self._places:
            self._places[name] = self.plan.of_layer[name].places(self.plan.cells[name].ravel())
        return self._places[name]

    def laid_out(self, codes: np.ndarray) -> np.ndarray:
        """The start of an arena for each sample's input codes."""
        held = np.ascontiguousarray(codes).reshape(len(codes), -1).view(np.uint8)
        form = self.graph.input.codes
        held = held * np.uint8(2) if form.bipolar else held + np.uint8(as_bytes(0, form))
        arenas = self.arenas(len(codes), self.input_size)
        for image in self.plan.images:
            if image.is_input and image.copied is not None:
                own = image.copied >= 0
                copy_rows(held, runs_of(image.copied[own], image.origin + image.places(image.cells[own])), arenas)
        return arenas

    def arenas(self, count: int, size: int | None = None) -> np.ndarray:
        size = self.size if size is None else size
        arenas = aligned(count * size).reshape(count, size)
        arenas[:] = self.blank[:size]
        return arenas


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
