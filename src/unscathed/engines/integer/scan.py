"""The exact scan of an integer network: laying out the network, the undamaged run and the faults."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from unscathed.engines.integer.layer import Layer, depth_of
from unscathed.engines.integer.scan_kernel import (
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


class Scanner:
    """What one scan keeps between blocks of sites."""

    def __init__(self, layers: Sequence[Layer], batches: Sequence[torch.Tensor]) -> None:
        self.layers, self.batches = layers, batches
        self.thresholds = np.stack([layer.thresholds for layer in layers if layer.thresholds is not None])
        widths = [-(-layer.bias.size // PADDING) * PADDING for layer in layers]
        self.starts = np.cumsum([0, *widths])
        later = [layer.weight.values for layer in layers[1:]]
        self.largest_weight = max(int(np.abs(weights).max()) for weights in later)
        columns = [
            np.pad(weights.T, ((0, 0), (0, width - len(weights)))).ravel()
            for weights, width in zip(later, widths[1:], strict=True)
        ]
        self.columns = np.concatenate(columns)
        self.column_starts = np.cumsum([0, 0, *map(len, columns)])
        reach = max(np.abs(w).sum(axis=1, dtype=np.int64).max() for w in later) * self.thresholds.shape[1]
        self.move_type = np.int16 if reach < 2**15 - 1 else np.int32
        self.runs: dict[int, UndamagedLevels] = {}

    def effects(self, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        effects = Effects.none(variants)
        if effects.changed.size == 0:
            return effects
        faults = self._faults(group, variants)
        owner = np.ascontiguousarray(scorer.owner, np.int64)
        packed = PackedLayers(
            self.starts, self.columns, self.column_starts, self.thresholds, owner, self.largest_weight
        )
        start = 0
        for number, batch in enumerate(self.batches):
            run = self._undamaged(number)
            if group.name != self.layers[faults.layer].weight.name:
                sources = np.ones((batch.shape[1], 1))
            elif faults.layer == 0:
                sources = batch.cpu().numpy().T
            else:
                sources = run.levels[:, self.starts[faults.layer - 1] : self.starts[faults.layer]]
            rows = slice(start, start := start + batch.shape[1])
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
        depth, index = depth_of(self.layers, group), as_indices(variants[0].index).astype(np.int64)
        if not 0 <= index.min() <= index.max() < group.size or np.any(np.diff(index) < 0):
            raise IndexError(f'a scan needs ascending sites of "{group.name}".')
        if group.kind.is_signal:
            amounts = [self.layers[depth].nearest(forced_outputs(edit, group, index[:0])[0]) for edit in variants]
        else:
            amounts = [damaged(group, [edit])[index].astype(np.int64) - group.flat[index] for edit in variants]
        targets, sources = np.divmod(index, group.size // group.shape[0])
        bounds = np.flatnonzero(np.diff(targets, prepend=-1, append=-1))
        return Faults(depth, group.kind.is_signal, targets[bounds[:-1]], bounds, sources, np.stack(amounts, axis=1))

    def _undamaged(self, batch: int) -> UndamagedLevels:
        if batch in self.runs:
            return self.runs[batch]
        signals, bounds = self.batches[batch].cpu(), np.iinfo(self.move_type)
        shape = (signals.shape[1], self.starts[-2])
        accumulators, levels = np.zeros(shape, np.int64), np.zeros(shape, np.uint8)
        down, up = np.zeros(shape, self.move_type), np.zeros(shape, self.move_type)
        for depth, layer in enumerate(self.layers):
            weights, bias = layer.tensors(layer.weight.flat, layer.bias.flat, signals.device)
            sums = layer.sums(weights, signals)
            signals = layer.outputs(sums, bias)
            if layer.thresholds is not None:
                at = slice(self.starts[depth], self.starts[depth] + len(sums))
                accumulators[:, at] = (sums + bias[:, None]).numpy().T
                levels[:, at] = signals.numpy().T.astype(np.int16) + layer.offset
                edges = np.concatenate([[-(2**40)], layer.thresholds, [2**40]])
                down[:, at] = (edges[:-1][levels[:, at]] - accumulators[:, at]).clip(bounds.min)
                up[:, at] = (edges[1:][levels[:, at]] - 1 - accumulators[:, at]).clip(max=bounds.max)
        outputs = np.ascontiguousarray(signals.numpy().T)
        margins = np.ptp(np.sort(outputs, axis=1)[:, -2:], axis=1)
        run = UndamagedLevels(accumulators, levels, down, up, outputs, margins)
        if sum(array.nbytes for kept in (run, *self.runs.values()) for array in kept) <= _KEPT_BYTES:
            self.runs[batch] = run
        return run
