"""The layers that only move codes about. They have no sites."""

from abc import abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.layers import GraphLayer, Signal, counts
from unscathed.support.errors import InputError, check_count


@dataclass(frozen=True, eq=False)
class Move(GraphLayer):
    @abstractmethod
    def moved(self, *sources: Any) -> np.ndarray:
        """The output for one sample's arrays, with −1 wherever it adds a cell."""

    def origins(self, *sources: Signal) -> np.ndarray:
        """For each cell of the output, its flat position in the sources laid end to end, or −1 for padding."""
        ends = np.cumsum([prod(source.shape) for source in sources])
        places = np.split(np.arange(ends[-1]), ends[:-1])
        return self.moved(*(each.reshape(source.shape) for each, source in zip(places, sources, strict=True)))


@dataclass(frozen=True, eq=False)
class Reshape(Move):
    shape: tuple[int, ...]

    def signal(self, source: Signal) -> Signal:
        counts("a shape", self.shape, len(self.shape), 1)
        if prod(map(int, self.shape)) != prod(source.shape):
            raise InputError(f"an input of shape {source.shape} cannot take the shape {self.shape}.")
        return Signal(self.shape, source.codes)

    def moved(self, source: np.ndarray) -> np.ndarray:
        return source.reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Transpose(Move):
    """Axis k of the output is axis `order[k]` of the input."""

    order: tuple[int, ...]

    def signal(self, source: Signal) -> Signal:
        if sorted(self.order) != list(range(len(source.shape))):
            raise InputError(f"{self.order} is no order of the axes of shape {source.shape}.")
        return Signal(tuple(source.shape[axis] for axis in self.order), source.codes)

    def moved(self, source: np.ndarray) -> np.ndarray:
        return source.transpose(self.order)


@dataclass(frozen=True, eq=False)
class Pad(Move):
    """`widths` has a pair (before, after) for each axis, and the new cells hold the code `fill`."""

    widths: tuple[tuple[int, int], ...]
    fill: int

    def signal(self, source: Any) -> Signal:
        if len(self.widths) != len(source.shape):
            raise InputError(f"padding for {len(self.widths)} axes does not fit shape {source.shape}.")
        for pair in self.widths:
            counts("padding", pair, 2, 0)
        check_count("the code that pads", self.fill, source.codes.low, source.codes.high)
        return Signal(tuple(n + sum(pair) for n, pair in zip(source.shape, self.widths, strict=True)), source.codes)

    def moved(self, source: np.ndarray) -> np.ndarray:
        return np.pad(source, self.widths, constant_values=-1)


@dataclass(frozen=True, eq=False)
class Crop(Move):
    """A slice: `ranges` has (start, stop, step) for each axis, with 0 ≤ start < stop and a step of at least 1."""

    ranges: tuple[tuple[int, int, int], ...]

    def signal(self, source: Signal) -> Signal:
        if len(self.ranges) != len(source.shape):
            raise InputError(f"a slice of {len(self.ranges)} axes does not fit shape {source.shape}.")
        for (start, stop, step), length in zip(self.ranges, source.shape, strict=True):
            check_count("a slice's start", start, 0, length - 1)
            check_count("a slice's stop", stop, start + 1, length)
            check_count("a slice's step", step, 1, 2**31)
        return Signal(tuple(len(range(*each)) for each in self.ranges), source.codes)

    def moved(self, source: np.ndarray) -> np.ndarray:
        return source[tuple(slice(*each) for each in self.ranges)]


@dataclass(frozen=True, eq=False)
class Concatenate(Move):
    """The sources, which have one format, joined along an axis."""

    axis: int

    def signal(self, first: Signal, *others: Signal) -> Signal:
        check_count("an axis", self.axis, -len(first.shape), len(first.shape) - 1)
        axis = self.axis % len(first.shape)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for shape, codes in others:
            if (len(shape), shape[:axis], shape[axis + 1 :], codes) != (len(first.shape), before, after, first.codes):
                raise InputError("its inputs must have one format, and the same shape but for one axis.")
        return Signal((*before, sum(each.shape[axis] for each in (first, *others)), *after), first.codes)

    def moved(self, *sources: np.ndarray) -> np.ndarray:
        return np.concatenate(sources, self.axis)
