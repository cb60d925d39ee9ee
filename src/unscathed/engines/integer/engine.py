"""What every network that is an integer graph can do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from unscathed.engines.integer.graph.codes import INT32
from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.groups import groups_of
from unscathed.engines.integer.graph.layers import FullyConnected
from unscathed.engines.integer.program.patches import GroupedEdits
from unscathed.engines.integer.program.program import Program
from unscathed.engines.integer.program.runner import KernelRunner, SharedRoom
from unscathed.engines.integer.program.scan import can_scan, scanned
from unscathed.engines.integer.sparse.scan import SparseScanner, is_level_chain
from unscathed.engines.network import Differentiable, Network, Outputs, chunks
from unscathed.engines.single_faults import Effects, Scorer
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.editing import apply_edit, count_altered
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Group, Sites
from unscathed.support.devices import check_device
from unscathed.support.processor import has_feature

_WORTH_BLAS = 2**19
# A program holds addresses, so it is no attribute of its network, which is copied and sent to other processes.
_PROGRAMS: WeakKeyDictionary["GraphNetwork", Program] = WeakKeyDictionary()


class BatchRunner(Protocol):
    def outputs(self, damages: Sequence[GroupedEdits], stored: Callable[[int], Mapping[str, np.ndarray]]) -> np.ndarray:
        """The last layer's codes or accumulators, shape (damages, samples, outputs), under each damage's edits.

        `stored(place of a damage)` gives the flat values of the stored groups that it hits.
        """


@dataclass(eq=False)
class IntegerInputs:
    """A batch as the graph's input codes, and what is kept of it from one evaluation to the next."""

    network: "GraphNetwork"
    codes: np.ndarray
    device: str
    room: SharedRoom

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def kernels(self) -> KernelRunner:
        return KernelRunner(self.room, self.codes)

    @cached_property
    def runner(self) -> BatchRunner:
        if self.device == "cpu" and not _suits_blas(self.network):
            return self.kernels
        from unscathed.engines.integer.tensors import TensorGraph, TensorRunner

        return TensorRunner(TensorGraph(self.network.graph, self.network.sites, self.device), self.codes)

    @cached_property
    def sparse_scanner(self) -> SparseScanner | None:
        return SparseScanner(self.kernels) if is_level_chain(self.room.program) else None


def _suits_blas(network: "GraphNetwork") -> bool:
    """Without AVX2 the kernels' products are plain ones, and a BLAS multiplies large matrices more quickly."""
    dense = all(isinstance(layer, FullyConnected) for layer in network.graph.computing)
    return dense and network.work > _WORTH_BLAS and not has_feature("avx2")


class GraphNetwork(Network):
    """A subclass has a `graph`. Scans run on the CPU, whatever the device."""

    engine = "integer"
    thread_safe = True
    graph: IntegerGraph

    @cached_property
    def sites(self) -> Sites:
        return Sites(groups_of(self.graph))

    def left_out(self, inputs: Any = None) -> dict[str, str]:
        return dict(self.graph.left_out)

    def prepare(self, inputs: Any, *, device: str = "cpu") -> IntegerInputs:
        check_device(device)
        return self._prepared(np.array(self.graph.input.encoded(inputs)), device)

    def prepare_like(self, first: IntegerInputs, inputs: Any, *, device: str = "cpu") -> IntegerInputs:
        return replace(self.prepare(inputs, device=device), room=self._own(first).room)

    def _prepared(self, codes: np.ndarray, device: str) -> IntegerInputs:
        if self not in _PROGRAMS:
            _PROGRAMS[self] = Program(self.graph, self.sites)
        return IntegerInputs(self, codes, device, SharedRoom(_PROGRAMS[self]))

    def _own(self, inputs: IntegerInputs) -> IntegerInputs:
        """These inputs, without what another network has kept in them."""
        if inputs.network is self:
            return inputs
        return self._prepared(replace(self.graph.input, reading=None).encoded(inputs.codes), inputs.device)

    def evaluate(self, inputs: IntegerInputs, damages: Sequence[Damage]) -> Iterator[Outputs]:
        inputs = self._own(inputs)
        for chunk in chunks(damages, 8 * len(inputs) * prod(self.output_shape())):
            yield self._outputs(inputs, [damage.by_group() for damage in chunk])

    def _outputs(self, inputs: IntegerInputs, damages: list[dict[str, list[Edit]]]) -> Outputs:
        sites, last = self.sites, self.graph.output.source
        signal, altered = self.graph.signals[last], np.zeros((2, len(damages)), np.int64)
        for place, edits in enumerate(damages):
            altered[0, place] = sum(
                count_altered(sites[n], each) for n, each in edits.items() if sites[n].kind.is_signal
            )
        # Bare accumulators are no bytes, and nothing reads them, so they are damaged here.
        late = [
            [edits.pop(name, []) for name in (f"{last}.accumulator", last) if not signal.codes] for edits in damages
        ]

        def stored(place: int) -> dict[str, np.ndarray]:
            edits = damages[place]
            values = {name: sites[name].flat.copy() for name in edits if not sites[name].kind.is_signal}
            altered[1, place] = sum(apply_edit(values[n], edit, sites[n]) for n in values for edit in edits[n])
            return values

        values = inputs.runner.outputs(damages, stored)
        for sums, both in zip(values, late, strict=True):
            if any(both):
                self._damage_sums(sums, *both)
        return Outputs(self.graph.output.decoded(values, signal), altered.sum(axis=0))

    def _damage_sums(self, sums: np.ndarray, flips: list[Edit], edits: list[Edit]) -> None:
        last = self.graph.output.source
        if flips:
            held = sums.clip(INT32.low, INT32.high)
            flipped = damage_outputs(held, self.sites[f"{last}.accumulator"], flips)
            np.copyto(sums, flipped, where=flipped != held)
        if edits:
            new = damage_outputs(sums.astype(np.float64), self.sites[last], edits)
            sums[:] = np.rint(np.nan_to_num(new)).clip(-(2**53), 2**53)

    def scan(self, inputs: IntegerInputs, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        inputs, group = self._own(inputs), self.sites[group.name]
        if inputs.sparse_scanner and inputs.sparse_scanner.takes(group, variants, scorer):
            return inputs.sparse_scanner.effects(group, variants, scorer)
        if can_scan(inputs.room.program, group, variants):
            return scanned(inputs.kernels, group, variants, scorer)
        return super().scan(inputs, group, variants, scorer)

    def differentiable(self, inputs: IntegerInputs, smooth: Mapping[str, Callable] | None = None) -> Differentiable:
        """`smooth` gives some layers' activations a slope of their own, as functions of the accumulators."""
        from unscathed.engines.integer.gradients import differentiable

        return differentiable(self.graph, self.sites, inputs.codes, inputs.device, smooth or {})

    def undamaged_codes(self, inputs: IntegerInputs) -> Iterator[tuple[str, np.ndarray]]:
        """A layer's name with its output codes, shape (samples, outputs), for all layers and some samples at a time."""
        return self._own(inputs).kernels.undamaged_codes()

    @cached_property
    def work(self) -> float:
        return float(self.graph.work)

    @property
    def input_width(self) -> int:
        return prod(self.graph.input.shape)

    @property
    def output_width(self) -> int | None:
        return shape[0] if len(shape := self.output_shape()) == 1 else None

    def output_shape(self, inputs: Any = None) -> tuple[int, ...]:
        return self.graph.output.shape(self.graph.signals[self.graph.output.source])
