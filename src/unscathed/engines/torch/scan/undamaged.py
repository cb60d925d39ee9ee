"""What a scan keeps of a module's undamaged run."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.nn import functional

from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.samples import Samples
from unscathed.engines.torch.scan.graph import TracedGraph, Values
from unscathed.engines.torch.scan.margins import neuron_radii, radii

# How many activations stay in memory from one call to the next, for all batches together.
_KEPT = 2**27


class UndamagedBlock:
    """The undamaged run on some `rows`. Margins are used only `by_highest`: where the answer is the highest output."""

    def __init__(self, graph: TracedGraph, samples: Samples, rows: np.ndarray, by_highest: bool) -> None:
        self.graph, self.rows = graph, rows
        self.clean = graph.run(samples.take(rows))
        self.radii = radii(graph, self.clean) if by_highest else {}
        self.size = sum(each.numel() for node, each in self.clean.items() if graph.per_sample(node, each))
        self._unclipped: Values = {}
        self._feed: Values = {}
        self._neuron_radii: Values = {}
        # How many pairs of a fault and a sample have been followed from each node.
        self.followed: Counter[fx.Node] = Counter()

    def value_of(self, node: fx.Node, live: Values, samples: torch.Tensor) -> Any:
        """A node's damaged value if it is `live`, and else its undamaged one on these samples."""
        if node in live:
            return live[node]
        known = self.clean[node]
        if self.graph.per_sample(node, known):
            return known.index_select(0, samples)
        # Sizes, and tuples of tensors, depend on the rows too.
        if node in self.graph.of_inputs:
            return self.graph.compute(node, partial(self.value_of, live=live, samples=samples))
        return known

    def unclipped(self, node: fx.Node) -> torch.Tensor:
        """A node's undamaged value before its own clipping."""
        if node in self.graph.clips and node not in self._unclipped:
            self._unclipped[node] = self.graph.compute(node, self.clean.__getitem__, clipped=False)
        return (self._unclipped if node in self._unclipped else self.clean)[node]

    def feed(self, layer: fx.Node) -> torch.Tensor:
        """A layer's padded inputs, shape (channels, samples, ...). Only the last layer's are kept."""
        if layer not in self._feed:
            inputs = functional.pad(self.clean[layer.all_input_nodes[0]], padding_of(self.graph.modules[layer]))
            self._feed = {layer: inputs.transpose(0, 1).contiguous()}
        return self._feed[layer]

    def radius(self, node: fx.Node) -> torch.Tensor:
        """For each sample, a length of change at `node` that leaves the highest output the highest."""
        return self.radii[node] if node in self.radii else self.clean[node].new_zeros(len(self.rows))

    def radius_of_unit(self, node: fx.Node, own: slice, reader: fx.Node | None) -> torch.Tensor:
        """The same for a change in the columns `own` alone, which are one neuron or channel."""
        radius = self.radius(node)
        if reader not in self.radii or self.clean[node].ndim != 2:
            return radius
        assert reader
        columns = self.graph.weight(reader)[:, own]
        radius = torch.maximum(radius, (self.radii[reader] / columns.norm()).nan_to_num(0.0))
        # The tighter bound is worked out once doing without it has cost as much.
        if node not in self._neuron_radii and self.followed[node] > self.clean[self.graph.nodes[-1]].numel():
            self._neuron_radii[node] = neuron_radii(self.graph, self.clean, self.radii, node)
        tight = self._neuron_radii.get(node)
        return radius if tight is None or columns.shape[1] > 1 else torch.maximum(radius, tight[own.start])


def padding_of(layer: Any) -> list[int]:
    """The zeros that a layer puts before and after each axis of its input, the last axis first."""
    padding = getattr(layer, "padding", "valid")
    if padding == "same":
        totals = [gap * (size - 1) for gap, size in zip(layer.dilation, layer.kernel_size, strict=True)]
    else:
        totals = [] if padding == "valid" else [2 * each for each in padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def blocks(runner: Runner, graph: TracedGraph, by_highest: bool) -> Iterator[UndamagedBlock]:
    """The undamaged run on all samples. As much of it as memory allows is kept for the next call."""
    rows, kept, all_kept = np.arange(len(runner.inputs)), runner.memo.setdefault(by_highest, {}), runner.working.kept
    size = min(max(16, 2**22 // graph.widest), 4096, max(1, 2**25 // graph.widest))
    for start in range(0, len(rows), size):
        block = kept.get(start) or UndamagedBlock(graph, runner.inputs, rows[start : start + size], by_highest)
        if start not in kept and (not all_kept or block.size + sum(each.size for each in all_kept) <= _KEPT):
            kept[start] = block
            all_kept.add(block)
        yield block
