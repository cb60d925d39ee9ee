"""Laying out the network, the undamaged run and the faults for the sparse kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.activations import Thresholds
from unscathed.engines.integer.graph.codes import Codes
from unscathed.engines.integer.graph.layers import FullyConnected
from unscathed.engines.integer.program.images import rounded_up
from unscathed.engines.integer.program.program import Program
from unscathed.engines.integer.program.runner import KernelRunner
from unscathed.engines.integer.sparse.kernel import (
    PADDING,
    Faults,
    PackedLayers,
    Scratch,
    UndamagedLevels,
    scan_hidden,
    scan_output,
)
from unscathed.engines.single_faults import Effects, Scorer
from unscathed.faults.damage import Edit
from unscathed.faults.editing import damaged
from unscathed.faults.sampling import as_indices
from unscathed.faults.signals import forced_outputs
from unscathed.faults.sites import Group
from unscathed.support import threads

# Undamaged runs past this size are made again for each block of sites, which costs a tenth more time.
_KEPT_BYTES = 2**29
_BATCH = 1024


def is_level_chain(program: Program) -> bool:
    """Whether a graph is a plain chain of fully connected layers, and its last accumulators are its outputs.

    All hidden layers must have the same 2^n levels from 0, each by one table of thresholds.
    """
    graph = program.graph
    layers: Any = graph.layers
    if len(layers) < 2 or not all(isinstance(layer, FullyConnected) for layer in layers) or layers[-1].activation:
        return False
    *hidden, _ = layers
    top, source = hidden[0].output.high, graph.input
    return (
        not (graph.ranges or graph.output.steps or source.codes.zero or source.codes.bipolar or top & (top + 1))
        and len(source.shape) == 1
        and all(each.output == Codes(0, top) and isinstance(each.activation, Thresholds) for each in hidden)
        and all(len(each.activation.table) == 1 and not each.activation.falling.any() for each in hidden)
        and all(each.weights.layout == "OI" and each.weights.storage.low < 0 for each in layers)
        and not any(each.weights.zero.any() or program.packers[each.name].may_overflow(each.bias) for each in layers)
    )


class SparseScanner:
    """What one scan keeps between blocks of sites."""

    def __init__(self, runner: KernelRunner) -> None:
        layers: Any = runner.program.graph.layers
        self.runner, self.layers, self.names = runner, layers, [layer.name for layer in layers]
        self.thresholds = np.concatenate([layer.activation.table for layer in layers[:-1]])
        widths = [rounded_up(layer.channels, PADDING) for layer in layers]
        self.starts = np.cumsum([0, *widths])
        later = [layer.weights.values for layer in layers[1:]]
        self.largest_weight = max(int(np.abs(weights, dtype=np.int16).max()) for weights in later)
        columns = [
            np.pad(weights.T, ((0, 0), (0, width - len(weights)))).ravel()
            for weights, width in zip(later, widths[1:], strict=True)
        ]
        self.columns = np.concatenate(columns)
        self.column_starts = np.cumsum([0, 0, *map(len, columns)])
        reach = (
            max(np.abs(w, dtype=np.int16).sum(axis=1, dtype=np.int64).max() for w in later) * self.thresholds.shape[1]
        )
        self.move_type = np.int16 if reach < 2**15 - 1 else np.int32
        self.runs: dict[int, UndamagedLevels] = {}

    def takes(self, group: Group, variants: Sequence[Edit], scorer: Scorer) -> bool:
        """The kernel finds classes, and takes a faulty neuron to output one level for all samples."""
        varying = group.kind.is_signal and any(edit.operation not in ("remove", "set") for edit in variants)
        return scorer.owner is not None and not varying

    def effects(self, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        effects = Effects.none(variants)
        if effects.changed.size == 0:
            return effects
        faults = self._faults(group, variants)
        owner = np.ascontiguousarray(scorer.owner, np.int64)
        packed = PackedLayers(
            self.starts, self.columns, self.column_starts, self.thresholds, owner, self.largest_weight
        )
        for start in range(0, len(self.runner.codes), _BATCH):
            run, rows = self._undamaged(start), slice(start, start + _BATCH)
            if group.kind.is_signal or group.role == "bias":
                sources = np.ones((len(run.levels), 1))
            elif faults.layer == 0:
                sources = self.runner.codes[rows]
            else:
                sources = run.levels[:, self.starts[faults.layer - 1] : self.starts[faults.layer]]
            classes = (np.ascontiguousarray(each[rows], np.int64) for each in (scorer.clean, scorer.truth))
            rest = (np.ascontiguousarray(sources, np.int16), *classes, *effects)
            threads.spread(partial(self._part, packed, run, faults, rest), len(faults.neurons))
        return effects

    def _part(
        self, packed: PackedLayers, run: UndamagedLevels, faults: Faults, rest: tuple, first: int, stop: int
    ) -> None:
        """Scan some of the neurons. No two parts write the same sites."""
        widest = np.diff(self.starts).max()
        flags = np.zeros(widest, np.uint8)
        scratch = Scratch(
            np.zeros(widest, self.move_type),
            flags,
            flags.view(np.uint64),
            np.zeros(widest, np.int64),
            np.zeros(widest, np.int16),
            np.zeros(self.thresholds.shape[1] + 1, np.int64),
        )
        part = faults._replace(neurons=faults.neurons[first:stop], bounds=faults.bounds[first : stop + 1])
        scan = scan_hidden if faults.layer < len(packed.thresholds) else scan_output
        scan(packed, run, part, scratch, *rest)

    def _faults(self, group: Group, variants: Sequence[Edit]) -> Faults:
        depth, index = self.names.index(group.layer), as_indices(variants[0].index).astype(np.int64)
        if not 0 <= index.min() <= index.max() < group.size or np.any(np.diff(index) < 0):
            raise IndexError(f'a scan needs ascending sites of "{group.name}".')
        if group.kind.is_signal:
            forced = (np.nan_to_num(forced_outputs(edit, group, index[:0])[0]) for edit in variants)
            amounts = [np.rint(each).clip(-(2**53), 2**53).astype(np.int64) for each in forced]
        else:
            amounts = [damaged(group, [edit])[index].astype(np.int64) - group.flat[index] for edit in variants]
        targets, sources = np.divmod(index, group.size // group.shape[0])
        bounds = np.flatnonzero(np.diff(targets, prepend=-1, append=-1))
        return Faults(depth, group.kind.is_signal, targets[bounds[:-1]], bounds, sources, np.stack(amounts, axis=1))

    def _undamaged(self, start: int) -> UndamagedLevels:
        if start in self.runs:
            return self.runs[start]
        samples, bounds = np.arange(start, min(start + _BATCH, len(self.runner.codes))), np.iinfo(self.move_type)
        shape, (codes, sums) = (len(samples), self.starts[-2]), self.runner.undamaged_layers(samples)
        accumulators, levels = np.zeros(shape, np.int64), np.zeros(shape, np.uint8)
        down, up = np.zeros(shape, self.move_type), np.zeros(shape, self.move_type)
        for first, layer, thresholds in zip(self.starts, self.layers, self.thresholds, strict=False):
            at = slice(first, first + layer.channels)
            accumulators[:, at], levels[:, at] = sums[layer.name], codes[layer.name]
            edges = np.concatenate([[-(2**40)], thresholds, [2**40]])
            down[:, at] = (edges[:-1][levels[:, at]] - accumulators[:, at]).clip(bounds.min)
            up[:, at] = (edges[1:][levels[:, at]] - 1 - accumulators[:, at]).clip(max=bounds.max)
        outputs = sums[self.names[-1]].astype(np.int64, order="C")
        margins = np.ptp(np.sort(outputs, axis=1)[:, -2:], axis=1)
        run = UndamagedLevels(accumulators, levels, down, up, outputs, margins)
        if sum(array.nbytes for kept in (run, *list(self.runs.values())) for array in kept) <= _KEPT_BYTES:
            self.runs[start] = run
        return run
