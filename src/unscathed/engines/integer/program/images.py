"""Which images a graph needs, and where each cell of each layer's output lies in them.

Reshaping, transposing, padding and joining only renumber cells. Bytes are moved where a layer that computes needs
its input in another order than it has, and the graph's input is put in each order that is needed beforehand.
"""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.codes import Codes
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.layers import Convolution, Lookup, Pool, StoredCodes, WeightedLayer
from unscathed.engines.integer.graph.moves import Move
from unscathed.engines.integer.kernels.vectors import BLOCK

ALIGNMENT = 64


def as_bytes(codes: Any, form: Codes) -> Any:
    """Codes as the kernels hold them. What one counts for is its byte less `zero_byte`."""
    return 2 * codes if form.bipolar else codes + 128 * (form.low < 0)


def as_codes(held: np.ndarray, form: Codes) -> np.ndarray:
    return held / 2 if form.bipolar else held - 128 * (form.low < 0)


def zero_byte(form: Codes) -> int:
    return 1 if form.bipolar else as_bytes(form.zero, form)


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def aligned(size: int, contents: Any = None) -> np.ndarray:
    """So many bytes from the start of a cache line, filled with the `contents` if there are any."""
    room = np.empty(size + ALIGNMENT, np.uint8)
    room = room[-room.ctypes.data % ALIGNMENT :][:size]
    if contents is not None:
        room[:] = contents
    return room


@dataclass(eq=False)
class StepImage:
    """What one step writes.

    Attributes
    ----------
    shape
        (height, width, channels).
    first
        The number of its first cell. Cells are numbered through the graph's input and then through all images.
    layer, sources
        The layer that it is the output of, and the images that this reads.
    copied
        For one that only moves bytes: the number of the cell that each is copied from, or −1 − the byte that it holds.
    rows
        For a table with several rows: that of each channel.
    border
        The rows above and below, and the columns to the left and right, that convolutions read.
    packed
        Whether its pixels follow each other without padding. Only an input with a few channels is.
    """

    shape: tuple[int, ...]
    form: Codes | None
    first: int
    layer: Any = None
    sources: list["StepImage"] = field(default_factory=list)
    copied: np.ndarray | None = None
    rows: np.ndarray | None = None
    border: tuple[int, ...] = (0, 0, 0, 0)
    is_input: bool = False
    packed: bool = False
    # Where it begins in an arena, its border included.
    start: int = 0

    @property
    def cells(self) -> np.ndarray:
        return np.arange(self.first, self.first + prod(self.shape)).reshape(self.shape)

    @property
    def pixel(self) -> int:
        return self.shape[2] if self.packed else rounded_up(self.shape[2], BLOCK) * (1 if self.form else 4)

    @property
    def row(self) -> int:
        return self.pixel * (self.shape[1] + sum(self.border[2:]))

    @property
    def origin(self) -> int:
        return self.start + self.border[0] * self.row + self.border[2] * self.pixel

    @property
    def stop(self) -> int:
        # The last tap of a packed image may reach three bytes past it.
        return self.start + rounded_up(self.row * (self.shape[0] + sum(self.border[:2])) + 3 * self.packed, ALIGNMENT)

    def places(self, cells: np.ndarray) -> np.ndarray:
        """The bytes from its first pixel to the cells with these numbers."""
        y, x, channel = np.unravel_index(cells - self.first, self.shape)
        return y * self.row + x * self.pixel + channel * (1 if self.form else 4)


class ArenaPlan:
    """The images in the order of running, with those of the input first.

    Attributes
    ----------
    cells
        For each layer, the number of each cell of its output, or −1 − the byte where that is padding.
    of_layer
        The image of each layer that does more than move.
    """

    def __init__(self, graph: IntegerGraph) -> None:
        self.graph, self.images, self.of_layer = graph, list[StepImage](), dict[str, StepImage]()
        self._inputs = self._count = prod(shape := graph.signals[graph.input.name].shape)
        self.cells = {graph.input.name: np.arange(self._inputs).reshape(shape)}
        for layer in graph.layers:
            self.cells[layer.name] = self._moved(layer) if isinstance(layer, Move) else self._computed(layer)
        last = self.cells[graph.output.source]
        if not self.images or last.min() < self.images[-1].first:
            last = self._gathered(last.reshape(1, 1, -1), graph.signals[graph.output.source].codes).cells
        self.images.sort(key=lambda image: not image.is_input)
        self.size = 0
        for image in self.images:
            image.start = self.size
            self.size = image.stop
        self.output_places = self.images[-1].places(last.ravel())

    def _add(self, shape: tuple[int, ...], form: Codes | None, **fields: Any) -> StepImage:
        self.images.append(StepImage(shape, form, self._count, **fields))
        self._count += prod(shape)
        return self.images[-1]

    def _moved(self, layer: Move) -> np.ndarray:
        sources = self.graph.sources_of(layer)
        padding = -1 - as_bytes(getattr(layer, "fill", 0), sources[0].codes)
        return np.concatenate([*(self.cells[name].ravel() for name in layer.sources), [padding]])[
            layer.origins(*sources)
        ]

    def _holder(self, cells: np.ndarray) -> StepImage | None:
        """The image that has just these cells, in any order."""
        first = cells.min()
        image = next((each for each in self.images if each.first == first), None)
        same = image and np.array_equal(np.sort(cells, axis=None, kind="stable"), image.cells.ravel())
        return image if same else None

    def _arranged(self, cells: np.ndarray, form: Codes) -> StepImage:
        """An image that holds the cells (height, width, channels)."""
        image = self._holder(cells)
        return image if image and np.array_equal(image.cells, cells) else self._copy(cells, form)

    def _copy(self, cells: np.ndarray, form: Codes | None) -> StepImage:
        if cells.max() < self._inputs:
            return self._add(cells.shape, form, copied=cells, is_input=True)
        return self._gathered(cells, form)

    def _gathered(self, cells: np.ndarray, form: Codes | None) -> StepImage:
        if (of_input := (cells >= 0) & (cells < self._inputs)).any():
            flat = self._copy(np.arange(self._inputs).reshape(1, 1, -1), form)
            cells = cells + of_input * flat.first
        firsts = [image.first for image in self.images]
        sources = [self.images[place - 1] for place in np.unique(np.searchsorted(firsts, cells[cells >= 0], "right"))]
        return self._add(cells.shape, form, copied=cells, sources=sources)

    def _computed(self, layer: Any) -> np.ndarray:
        (shape, form), formats = self.graph.signals[layer.name], [each.codes for each in self.graph.sources_of(layer)]
        given, order = [self.cells[name] for name in layer.sources], np.arange(prod(shape)).reshape(shape)
        if isinstance(layer, Convolution | Pool):
            axes = (1, 2, 0) if layer.sliding.channels_first else (0, 1, 2)
            order, wanted = order.transpose(axes), [given[0].transpose(axes)]
        elif isinstance(layer, WeightedLayer | StoredCodes):
            order, wanted = _as_image(order), list(map(_as_image, given))
        else:
            order = self._order_for(layer, order, given)
            wanted = [np.broadcast_to(cells, shape).ravel()[order] for cells in given]
        sources = [self._arranged(*each) for each in zip(wanted, formats, strict=True)]
        if isinstance(layer, Convolution):
            (source,) = sources
            source.border = tuple(map(max, source.border, layer.sliding.padding))
            source.packed = source.is_input and layer.groups == 1 and source.shape[2] < BLOCK
        image = self.of_layer[layer.name] = self._add(order.shape, form, layer=layer, sources=sources)
        if isinstance(layer, Lookup):
            image.rows = np.unravel_index(order[0, 0], shape)[layer.axis]
        cells = np.empty(order.size, np.int64)
        cells[order] = image.cells
        return cells.reshape(shape)

    def _order_for(self, layer: Any, positions: np.ndarray, given: list[np.ndarray]) -> np.ndarray:
        """A table works in the order that one of its inputs has, unless its rows then are no channels."""
        by_channel = isinstance(layer, Lookup) and len(layer.table) > 1
        for cells in given:
            if cells.size == positions.size and (image := self._holder(cells)):
                order = np.argsort(cells, axis=None, kind="stable").reshape(image.shape)
                rows = np.unravel_index(order, positions.shape)[layer.axis] if by_channel else np.zeros((1, 1, 1))
                if np.all(rows == rows[0, 0]):
                    return order
        return _as_image(np.moveaxis(positions, layer.axis, -1) if by_channel else positions)


def _as_image(cells: np.ndarray) -> np.ndarray:
    return cells.reshape(-1, *(1, *cells.shape)[-2:])
