"""What every network that is an integer graph can do."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from unscathed.engines.integer.graph.graph import IntegerGraph
from unscathed.engines.integer.graph.groups import groups_of
from unscathed.engines.network import Network, Outputs
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Sites


class GraphNetwork(Network):
    engine = "integer"
    graph: IntegerGraph

    @cached_property
    def sites(self) -> Sites:
        return Sites(groups_of(self.graph))

    def prepare(self, inputs: Any, *, device: str = "cpu") -> Any:
        return self.graph.input.encoded(inputs)

    def evaluate(self, inputs: Any, damages: Sequence[Damage]) -> Iterator[Outputs]:
        from unscathed.engines.integer.tensors import TensorGraph

        graph, runner = self.graph, TensorGraph(self.graph, self.sites, "cpu")
        for damage in damages:
            edits, parts = damage.by_group(), []
            stored = {
                n: runner.tensor(damage.values(self.sites[n]).ravel())
                for n in edits
                if not self.sites[n].kind.is_signal
            }
            for rows in np.array_split(np.arange(len(inputs)), -(-len(inputs) // 64)):
                signals = {graph.input.name: runner.tensor(inputs[rows]).float()}
                for layer in graph.layers:
                    signals[layer.name] = runner.run(layer, signals, stored, edits, rows)
                parts.append(signals[graph.output.source].flatten(1).numpy())
            values = graph.output.decoded(np.concatenate(parts), graph.signals[graph.output.source])
            yield Outputs(values[None], np.array([damage.altered(self.sites)]))

    @property
    def input_width(self) -> int:
        return prod(self.graph.input.shape)

    @property
    def output_width(self) -> int:
        return prod(self.graph.signals[self.graph.output.source].shape)
