"""The exact scan of a fixed-point network: laying out the network, the undamaged run and the faults."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from unscathed.engines.integer.network import FixedNetwork, Prepared, whole
from unscathed.engines.integer.scan_kernel import (
    PADDING,
    Faults,
    Run,
    Scratch,
    Wiring,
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

    def __init__(self, network: FixedNetwork) -> None:
        self.network = network
        widths = [-(-len(bias) // PADDING) * PADDING for bias in network.biases]
        self.starts = np.cumsum([0, *widths])
        columns = [
            np.pad(weights.T, ((0, 0), (0, width - len(weights)))).ravel()
            for weights, width in zip(network.weights[1:], widths[1:], strict=True)
        ]
        self.columns = np.concatenate(columns)
        self.column_starts = np.cumsum([0, 0, *map(len, columns)])
        reach = max(np.abs(w).sum(axis=1, dtype=np.int64).max() for w in network.weights[1:]) * network.top
        self.move_type = np.int16 if reach < 2**15 - 1 else np.int32
        self.runs: dict[int, Run] = {}

    def effects(self, inputs: Prepared, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        network, effects = self.network, Effects.none(variants)
        if effects.changed.size == 0:
            return effects
        faults = self._faults(group, variants)
        wiring = Wiring(
            self.starts,
            self.columns,
            self.column_starts,
            np.stack(network.thresholds),
            np.ascontiguousarray(scorer.owner, np.int64),
            network.levels // 2,
        )
        start = 0
        for number, batch in enumerate(inputs.batches):
            run = self._undamaged(inputs, number)
            if group.name != network.layers[faults.layer].weight.name:
                sources = np.ones((batch.shape[1], 1))
            elif faults.layer == 0:
                sources = batch.cpu().numpy().T
            else:
                sources = run.levels[:, self.starts[faults.layer - 1] : self.starts[faults.layer]]
            rows = slice(start, start := start + batch.shape[1])
            classes = (np.ascontiguousarray(each[rows], np.int64) for each in (scorer.clean, scorer.truth))
            rest = (np.ascontiguousarray(sources, np.int16), *classes, *effects)
            threads.spread(partial(self._part, wiring, run, faults, rest), len(faults.neurons))
        return effects

    def _part(self, wiring: Wiring, run: Run, faults: Faults, rest: tuple, first: int, stop: int) -> None:
        """Scan some of the neurons. No two parts write the same sites."""
        widest = np.diff(self.starts).max()
        flags = np.zeros(widest, np.uint8)
        scratch = Scratch(
            np.zeros(widest, self.move_type),
            flags,
            flags.view(np.uint64),
            np.zeros(widest, np.int64),
            np.zeros(widest, np.int16),
            np.zeros(self.network.top + 1, np.int64),
        )
        part = faults._replace(neurons=faults.neurons[first:stop], bounds=faults.bounds[first : stop + 1])
        scan = scan_hidden if faults.layer < len(wiring.thresholds) else scan_output
        scan(wiring, run, part, scratch, *rest)

    def _faults(self, group: Group, variants: Sequence[Edit]) -> Faults:
        depth, index = self.network.depth_of[group.name], as_indices(variants[0].index).astype(np.int64)
        if not 0 <= index.min() <= index.max() < group.size or np.any(np.diff(index) < 0):
            raise IndexError(f'a scan needs ascending sites of "{group.name}".')
        if group.kind.is_signal:
            limits = (0, self.network.top) if group.role == "hidden" else ()
            amounts = [whole(forced_outputs(edit, group, index[:0])[0], *limits) for edit in variants]
        else:
            amounts = [damaged(group, [edit])[index].astype(np.int64) - group.flat[index] for edit in variants]
        targets, sources = np.divmod(index, group.size // group.shape[0])
        bounds = np.flatnonzero(np.diff(targets, prepend=-1, append=-1))
        return Faults(depth, group.kind.is_signal, targets[bounds[:-1]], bounds, sources, np.stack(amounts, axis=1))

    def _undamaged(self, inputs: Prepared, batch: int) -> Run:
        if batch in self.runs:
            return self.runs[batch]
        network, signals = self.network, inputs.batches[batch].cpu()
        rows, bounds = np.arange(signals.shape[1]), np.iinfo(self.move_type)
        shape = (len(rows), self.starts[-2])
        accumulators, levels = np.zeros(shape, np.int64), np.zeros(shape, np.uint8)
        down, up = np.zeros(shape, self.move_type), np.zeros(shape, self.move_type)
        for depth, loaded in enumerate(network.load(inputs, {}, torch.device("cpu"))[0]):
            sums = network.sums(depth, loaded, signals)
            signals = network.activate(depth, loaded, sums, rows)
            if depth < len(network.thresholds):
                at = slice(self.starts[depth], self.starts[depth] + len(sums))
                accumulators[:, at] = (sums + loaded.bias[:, None]).numpy().T
                levels[:, at] = signals.numpy().T.astype(np.int16) + network.offset
                edges = np.concatenate([[-(2**40)], network.thresholds[depth], [2**40]])
                down[:, at] = (edges[:-1][levels[:, at]] - accumulators[:, at]).clip(bounds.min)
                up[:, at] = (edges[1:][levels[:, at]] - 1 - accumulators[:, at]).clip(max=bounds.max)
        outputs = np.ascontiguousarray(signals.numpy().T)
        margins = np.ptp(np.sort(outputs, axis=1)[:, -2:], axis=1)
        run = Run(accumulators, levels, down, up, outputs, margins)
        if sum(array.nbytes for kept in (run, *self.runs.values()) for array in kept) <= _KEPT_BYTES:
            self.runs[batch] = run
        return run
