"""Transient flips in a feed-forward module, without running it whole for each.

The rows of a batch are inferences. Each starts from the undamaged run at its first flip, computes only the window
that a single flip has reached, and drops out once nothing differs any more.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from unscathed.engines.torch.runner import Runner
from unscathed.engines.torch.scan import patches
from unscathed.engines.torch.scan.graph import TracedGraph, Values, graph_of
from unscathed.engines.torch.scan.patches import Patch
from unscathed.engines.torch.scan.undamaged import UndamagedBlock, blocks
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.signals import flipped_values
from unscathed.faults.sites import Group
from unscathed.faults.upsets import Flips, flips

# Fewer inferences than this do not repay tracing the module and keeping its undamaged run.
_FEWEST = 100
# The numbers in the widest tensor of a batch of whole inferences, and how many times more with single flips.
_AT_ONCE, _MORE_WITH_PATCHES = 2**23, 8


class _Hits(NamedTuple):
    """The flips of one group. Their rows number the inferences of a batch."""

    group: Group
    flips: Flips


def takes(runner: Runner, damages: Sequence[Damage]) -> bool:
    """Whether `run` gives the lent module's outputs under these damages, and is worth it."""
    edits = [edit for damage in damages for edit in damage.edits]
    if not edits or any(edit.operation != "flip" for edit in edits):
        return False
    if any(len(damage.by_group()) < len(damage.edits) for damage in damages):
        return False
    graph = graph_of(runner) if len(damages) * len(runner.inputs) >= _FEWEST else None
    return graph is not None and all(_is_confirmed(runner, graph, name) for name in {edit.group for edit in edits})


def run(runner: Runner, damages: Sequence[Damage], out: np.ndarray) -> None:
    """Write the outputs under each damage into `out[damage, sample]`."""
    graph = graph_of(runner)
    assert graph
    for block in blocks(runner, graph, by_highest=False):
        rows = len(block.rows)
        found: dict[str, list[Flips]] = {}
        for place, damage in enumerate(damages):
            for edit in damage.edits:
                hit = flips(edit, runner.found.hooks[edit.group].group, block.rows)
                found.setdefault(edit.group, []).append(hit._replace(rows=hit.rows + place * rows))
        hits = {
            graph.hooked[name]: _Hits(
                runner.found.hooks[name].group, Flips(*map(np.concatenate, zip(*parts, strict=True)))
            )
            for name, parts in found.items()
        }
        outputs = _outputs(block, hits, np.tile(np.arange(rows), len(damages)))
        out[:, block.rows[0] : block.rows[-1] + 1] = outputs.reshape(len(damages), rows, *out.shape[2:])


def _outputs(block: UndamagedBlock, hits: dict[fx.Node, _Hits], samples: np.ndarray) -> np.ndarray:
    """The outputs of inferences on these samples of the block. Those that start alike run together."""
    graph = block.graph
    outputs = block.clean[graph.nodes[-1]].cpu().numpy()[samples]
    first, count = np.full(len(samples), -1), np.zeros(len(samples), np.int64)
    for place, node in reversed(list(enumerate(graph.nodes))):
        if node in hits:
            first[hits[node].flips.rows] = place
            count += np.bincount(hits[node].flips.rows, minlength=len(samples))
    for place, single in sorted({*zip(first[count > 0].tolist(), (count[count > 0] == 1).tolist(), strict=True)}):
        alike = np.flatnonzero((first == place) & ((count == 1) == single))
        size = max(1, _AT_ONCE * (_MORE_WITH_PATCHES if single else 1) // graph.widest)
        for chosen in np.array_split(alike, -(-len(alike) // size)):
            batch = _Inferences(block, chosen, samples[chosen])
            batch.run(graph.nodes[place:], {n: _narrowed(hit, chosen) for n, hit in hits.items()}, single)
            if len(batch.numbers):
                outputs[batch.numbers] = batch.whole(graph.nodes[-1]).cpu().numpy()
    return outputs


def _narrowed(hits: _Hits, chosen: np.ndarray) -> _Hits:
    """The flips of the ascending `chosen` inferences, with rows that count those."""
    rows, sites, masks = hits.flips
    keep = np.isin(rows, chosen)
    return _Hits(hits.group, Flips(chosen.searchsorted(rows[keep]), sites[keep], masks[keep]))


class _Inferences:
    """Some inferences on their way through the graph.

    Attributes
    ----------
    numbers, samples
        For each inference that still differs from the undamaged run: its number, and its sample in the block.
    live
        Their values, whole or as a patch, at each changed node that is still to be read.
    """

    def __init__(self, block: UndamagedBlock, numbers: np.ndarray, samples: np.ndarray) -> None:
        self.block, self.graph, self.numbers = block, block.graph, numbers
        self.samples = torch.from_numpy(samples).to(block.clean[block.graph.nodes[-1]].device)
        self.live: Values = {}

    def run(self, nodes: list[fx.Node], hits: dict[fx.Node, _Hits], single: bool) -> None:
        """Go through the `nodes`, from the first that is hit. With a `single` flip each, none is hit after that."""
        for node in nodes:
            hit = node in hits and len(hits[node].flips.rows)
            if any(each in self.live for each in node.all_input_nodes):
                value = self._computed(node)
            elif not hit:
                value = None
            elif single and self.block.clean[node].ndim == 4:
                value, hit = self._flipped_pixels(node, hits[node]), False
            else:
                value = self.block.unclipped(node).index_select(0, self.samples)
            if hit:
                value = _flipped(value.clone(memory_format=torch.contiguous_format), *hits[node])
            if isinstance(value, Patch):
                self.live[node] = value._replace(values=self.graph.clipped(node, value.values))
            elif value is not None:
                self.live[node] = self.graph.clipped(node, value)
            for each in self.graph.last_used_by[node]:
                self.live.pop(each, None)
            # A change can end where it is added to something, or where a neuron or a pool ignores it.
            if (
                single
                and len(self.live) == 1
                and node in self.live
                and any(each in self.graph.modules for each in node.users)
            ):
                self._drop_unchanged(node)
                if not len(self.numbers):
                    return

    def whole(self, node: fx.Node) -> Any:
        if isinstance(self.live.get(node), Patch):
            self.live[node] = patches.whole(self.live[node], self.block.clean[node], self.samples)
        return self.block.value_of(node, self.live, self.samples)

    def _computed(self, node: fx.Node) -> Any:
        changed = {each: self.live[each] for each in node.all_input_nodes if each in self.live}
        patched = all(isinstance(each, Patch) for each in changed.values())
        if patched and (patch := patches.carried(self.block, node, changed, self.samples)):
            return patch
        for each in changed:
            self.whole(each)
        return self.graph.compute(
            node, partial(self.block.value_of, live=self.live, samples=self.samples), clipped=False
        )

    def _flipped_pixels(self, node: fx.Node, hits: _Hits) -> Patch:
        images = self.block.unclipped(node)
        channels, *pixel = np.unravel_index(hits.flips.sites, images.shape[1:])
        corners = self.samples.new_tensor(np.stack(pixel, axis=1))
        values = patches.cut(images, self.samples, corners, (1, 1)).contiguous()
        return Patch(_flipped(values, hits.group, hits.flips._replace(sites=channels)), corners)

    def _drop_unchanged(self, node: fx.Node) -> None:
        value, clean = self.live[node], self.block.clean[node]
        if isinstance(value, Patch):
            differs = value.values != patches.cut(clean, self.samples, value.corners, value.size)
        elif self.graph.per_sample(node, clean):
            differs = value != clean.index_select(0, self.samples)
        else:
            return
        keep = differs.any(dim=tuple(range(1, differs.ndim))) if differs.ndim > 1 else differs
        if not keep.all():
            self.live[node] = value.rows(keep) if isinstance(value, Patch) else value[keep]
            self.numbers, self.samples = self.numbers[keep.cpu().numpy()], self.samples[keep]


def _flipped(values: torch.Tensor, group: Group, hit: Flips) -> torch.Tensor:
    flat = values.view(len(values), -1)
    flat[hit.rows, hit.sites] = flipped_values(flat[hit.rows, hit.sites], hit.masks, group)
    return values


def _is_confirmed(runner: Runner, graph: TracedGraph, name: str) -> bool:
    """Whether a telling flip in a group comes out as in a whole run. That is found once for each group."""
    memo, group, node = runner.profile.memo, runner.found.hooks[name].group, graph.hooked.get(name)
    if (key := f"in flight: {name}") not in memo:
        fits = node is not None and node in graph.of_inputs and graph.example[node][0].numel() == group.in_flight
        memo[key] = node is not None and fits and _agrees(runner, graph, node, group)
    return memo[key]


def _agrees(runner: Runner, graph: TracedGraph, node: fx.Node, group: Group) -> bool:
    block, row = next(blocks(runner, graph, by_highest=False)), np.zeros(1, np.int64)
    # The top bit of the largest value: a float's sign. An "xor" hits each repeat of its site, so these flips do too.
    site = int(block.clean[node][0].abs().argmax()) % group.size
    edit = Edit(group.name, np.array([site]), "xor", np.uint64(1 << group.storage.bits - 1))
    quick = _outputs(block, {node: _Hits(group, flips(edit, group, row))}, row)
    plain = runner.forward(row, runner.damaging({group.name: [edit]}, row)).cpu().numpy()
    effect = np.abs(plain - block.clean[graph.nodes[-1]][:1].cpu().numpy()).max()
    return bool(np.abs(quick - plain).max() <= 0.01 * effect + 1e-5 * np.abs(plain).max())
