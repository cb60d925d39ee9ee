"""Single faults of a feed-forward module, without running it whole for each.

A fault in a layer changes one neuron or channel. That one alone goes through its activation, and is added
to the next layer's undamaged sums. From there on the rows of a batch are pairs of a fault and a sample, and
a pair drops out once nothing has changed, or too little to reach the sample's margin.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional

from unscathed.engines.single_faults import Effects, Scorer
from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.scan.graph import NORMS, RESHAPES, TracedGraph, graph_of
from unscathed.engines.torch.scan.undamaged import UndamagedBlock, blocks
from unscathed.engines.torch.step import BinaryStep
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.faults.edit import KEYED_OPERATIONS, Edit
from unscathed.faults.editing import damaged_at
from unscathed.faults.signals import edited_outputs
from unscathed.faults.sites import Group

# The numbers in one tensor of pairs: few enough for the processor's cache.
_AT_ONCE = 2**19
# The same for the widest tensor that follows, as in a decoder: few enough for memory.
_WIDEST = 2**25

# Given faults of one neuron or channel, its outputs under each, shape (faults, samples, ...).
UnitOutputs = Callable[[UndamagedBlock, int, np.ndarray], torch.Tensor]


def scan(runner: Runner, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects | None:
    """The effects on the lent module, or None where only the plain way finds them."""
    if any(edit.window or edit.operation in KEYED_OPERATIONS for edit in variants):
        return None
    graph = graph_of(runner)
    if graph is None:
        return None
    runs = _PartialRuns(runner, graph, scorer, Effects.none(variants, scorer.gain_type))
    if group.kind.is_signal:
        start = graph.hooked.get(group.name)
        if start is None or graph.example[start].shape[1:] != group.shape:
            return None
        runs.by_unit(start, *_of_neurons(start, group, variants))
        return runs.effects
    handle = runner.handle(group.name)
    if (start := graph.only_reader(handle)) is None:
        return None
    if start in graph.layers and handle.kept is None and handle.like.ndim:
        runs.by_unit(start, *_of_weights(graph, start, handle, variants))
    else:
        runs.from_layer(start, handle, variants)
    return runs.effects


def _of_neurons(start: fx.Node, group: Group, variants: Sequence[Edit]) -> tuple[np.ndarray, UnitOutputs]:
    units, places = np.divmod(np.repeat(variants[0].index, len(variants)), group.size // group.shape[0])

    def outputs_of(block: UndamagedBlock, unit: int, faults: np.ndarray) -> torch.Tensor:
        clean = block.unclipped(start)[:, unit]
        damaged = clean.expand(len(faults), *clean.shape).clone(memory_format=torch.contiguous_format)
        sites, kinds = np.divmod(faults, len(variants))
        for kind in set(kinds.tolist()):
            (own,) = np.nonzero(kinds == kind)
            old = clean.reshape(len(clean), -1)[:, places[faults[own]]]
            new = edited_outputs(old, variants[kind].narrowed(sites[own]), group, block.rows)
            damaged.view(len(faults), len(clean), -1)[own, :, places[faults[own]]] = new.T
        return damaged

    return units, outputs_of


def _of_weights(
    graph: TracedGraph, start: fx.Node, handle: WeightHandle, variants: Sequence[Edit]
) -> tuple[np.ndarray, UnitOutputs]:
    """The neuron or channel that each fault changes, or −1 if its weight stays as it is; and its new outputs."""
    group, layer = handle.group, graph.modules[start]
    sites = np.repeat(variants[0].index, len(variants))
    with np.errstate(invalid="ignore", over="ignore"):
        shifts = np.stack([damaged_at(group, edit) for edit in variants], axis=1).ravel() - group.flat[sites]
        shifts = shifts * handle.scale_at(sites)
    units, places = np.divmod(sites, group.size // group.shape[0])
    units[shifts == 0] = -1

    def outputs_of(block: UndamagedBlock, unit: int, faults: np.ndarray) -> torch.Tensor:
        sums = block.unclipped(start)[:, unit]
        shift = torch.from_numpy(shifts[faults]).to(sums).view(-1, *[1] * sums.ndim)
        if group.role == "bias":
            return sums + shift
        return torch.addcmul(
            sums.contiguous(), shift, _sources(layer, block.feed(start), places[faults], sums.shape[1:])
        )

    return units, outputs_of


def _sources(layer: Any, inputs: torch.Tensor, places: np.ndarray, image: torch.Size) -> torch.Tensor:
    """What each weight of one neuron or channel multiplies, from padded `inputs[channel, sample, ...]`."""
    if isinstance(layer, nn.Linear):
        return inputs.index_select(0, torch.from_numpy(places).to(inputs.device))
    patches = []
    for channel, *offsets in zip(*np.unravel_index(places, layer.weight.shape[1:]), strict=True):
        axes = zip(offsets, layer.dilation, layer.stride, image, strict=True)
        spans = (slice(at * gap, at * gap + (size - 1) * stride + 1, stride) for at, gap, stride, size in axes)
        patches.append(inputs[channel, :, *spans])
    return torch.stack(patches)


class _PartialRuns:
    """Runs the part of the graph that each fault changes, and adds what that does to the `effects`."""

    def __init__(self, runner: Runner, graph: TracedGraph, scorer: Scorer, effects: Effects) -> None:
        self.graph, self.scorer, self.effects = graph, scorer, effects
        self.runner = runner

    def from_layer(self, start: fx.Node, handle: WeightHandle, variants: Sequence[Edit]) -> None:
        """Run the damaged layer whole, and what comes after it."""
        for block in blocks(self.runner, self.graph, self.scorer.owner is not None):
            samples = torch.arange(len(block.rows), device=self.runner.working.device)
            for fault, (site, kind) in enumerate(np.ndindex(self.effects.changed.shape)):
                if self.runner.install(handle.group.name, [variants[kind].narrowed(slice(site, site + 1))]):
                    value = self.graph.compute(start, block.clean.__getitem__)
                    self._finish(block, start, value, torch.full_like(samples, fault), samples)
            self.runner.install(handle.group.name, [])

    def by_unit(self, start: fx.Node, units: np.ndarray, outputs_of: UnitOutputs) -> None:
        """`units` holds the neuron or channel of `start` that each fault changes."""
        path, reader = self.graph.channel_path(start)
        order = np.flatnonzero(units >= 0)
        runs = np.split(order, np.flatnonzero(np.diff(units[order])) + 1) if len(order) else []
        for block in blocks(self.runner, self.graph, self.scorer.owner is not None):
            size = max(1, _AT_ONCE // block.clean[start][:, 0].numel())
            for run in runs:
                for faults in (run[at : at + size] for at in range(0, len(run), size)):
                    unit = int(units[faults[0]])
                    damaged = self.graph.clipped(start, outputs_of(block, unit, faults)).flatten(0, 1)[:, None]
                    for node in path:
                        damaged = self._through(node, unit, damaged)
                    self._spread(block, [start, *path][-1], reader, unit, damaged, faults)

    def _through(self, node: fx.Node, unit: int, damaged: torch.Tensor) -> torch.Tensor:
        """One neuron or channel through a call that keeps them apart."""
        module, one = self.graph.modules.get(node), slice(unit, unit + 1)
        if self.graph.kind(node) in RESHAPES:
            return damaged.flatten(1)
        if isinstance(module, BinaryStep):
            return self.graph.clipped(node, (damaged >= module.threshold[unit]).to(damaged.dtype))
        if isinstance(module, NORMS):
            tensors = (module.running_mean, module.running_var, module.weight, module.bias)
            own: list[Any] = [None if each is None else each[one] for each in tensors]
            return self.graph.clipped(node, functional.batch_norm(damaged, *own, eps=module.eps))  # type: ignore[misc]
        return self.graph.compute(node, lambda _: damaged, keep=False)

    def _spread(
        self,
        block: UndamagedBlock,
        node: fx.Node,
        reader: fx.Node | None,
        unit: int,
        damaged: torch.Tensor,
        faults: np.ndarray,
    ) -> None:
        """From one unit's new values at `node`, a row a pair, to whole rows for the pairs that matter."""
        width = damaged.shape[1]
        own = slice(unit * width, (unit + 1) * width)
        clean = block.clean[node]
        change = damaged.unflatten(0, (len(faults), -1)) - clean[:, own].contiguous()
        # Written so that NaN counts as a change.
        matters = ~(_length(change, 2) <= block.radius_of_unit(node, own, reader))
        which, samples = torch.nonzero(matters, as_tuple=True)
        block.followed[node] += len(which)
        numbers = torch.from_numpy(faults).to(which.device)[which]
        pairs = which * len(clean) + samples
        size = max(32, _AT_ONCE // block.clean[reader or node][0].numel())
        size = min(size, max(1, _WIDEST // self.graph.widest))
        for at in range(0, len(pairs), size):
            part = slice(at, at + size)
            if reader is None:
                value = clean.index_select(0, samples[part])
                value[:, own] = damaged.index_select(0, pairs[part])
            else:
                moved = change.flatten(0, 1).index_select(0, pairs[part])
                value = block.unclipped(reader).index_select(0, samples[part])
                layer: Any = self.graph.modules[reader]
                columns = layer.weight[:, own].contiguous()
                if isinstance(layer, nn.Linear):
                    value.addmm_(moved, columns.T)
                else:
                    convolve = getattr(functional, f"conv{columns.ndim - 2}d")
                    value += convolve(moved, columns, None, layer.stride, layer.padding, layer.dilation)
                value = self.graph.clipped(reader, value)
            self._finish(block, reader or node, value, numbers[part], samples[part])

    def _finish(
        self, block: UndamagedBlock, start: fx.Node, value: torch.Tensor, faults: torch.Tensor, samples: torch.Tensor
    ) -> None:
        """Run what follows `start` on pairs, and credit what has changed to its fault."""
        graph, live = self.graph, {start: value}
        if graph.nodes[-1] not in graph.after(start)[-1:]:
            # The module computes this and drops it.
            return
        for node in graph.after(start):
            source = node.all_input_nodes[0]
            if node in graph.layers and len(live) == 1 and source in live:
                length = _length(live[source] - block.clean[source].index_select(0, samples), 1)
                keep = torch.nonzero(~(length <= block.radius(source)[samples]))[:, 0]
                if not len(keep):
                    return
                if len(keep) < len(samples):
                    live[source], faults, samples = live[source].index_select(0, keep), faults[keep], samples[keep]
            live[node] = graph.compute(node, partial(block.value_of, live=live, samples=samples))
            for each in graph.last_used_by[node]:
                live.pop(each, None)
        rows, numbers = block.rows[samples.cpu().numpy()], faults.cpu().numpy()
        changed, gained = self.scorer.compare(live[graph.nodes[-1]].cpu().numpy(), rows)
        np.add.at(self.effects.changed.reshape(-1), numbers[changed], 1)
        np.add.at(self.effects.gained.reshape(-1), numbers[gained != 0], gained[gained != 0])


def _length(change: torch.Tensor, axis: int) -> torch.Tensor:
    """The Euclidean length over the axes from `axis` on."""
    flat = change.flatten(axis)
    return flat[..., 0].abs() if flat.shape[-1] == 1 else torch.linalg.vector_norm(flat, dim=-1)
