"""What follows from a NIR graph's edges: shapes, feedback, and the order in which nodes run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from math import prod

from unscathed.engines.layered.nir.nodes import NirNode, Shape
from unscathed.support import limits
from unscathed.support.errors import InputError, listing

Edge = tuple[str, str]
MOST_NODES = 4096


def reach(
    starts: Iterable[str],
    links: Mapping[str, Sequence[str]],
    passes: Callable[[str], bool] = lambda name: True,
) -> list[str]:
    """The names that `links` lead to from `starts`, nearest first, going on only from those that pass."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for name in found:
        for target in links[name] if passes(name) else ():
            if target not in seen:
                seen.add(target)
                found.append(target)
    return found


class Wiring:
    """A checked graph.

    Attributes
    ----------
    inputs, outputs
        The Input and the Output nodes, by name in alphabetical order.
    taken, given
        The shape of one sample that each node takes, and gives.
    lagged
        The edges that carry the previous step's signal: in each cycle, the one that leaves the neuron.
    """

    def __init__(self, nodes: Sequence[NirNode], edges: Sequence[Edge]) -> None:
        limits.check_limit("the number of nodes", len(nodes), MOST_NODES)
        limits.check_limit("the number of edges", len(edges), 16 * MOST_NODES)
        self.nodes = {node.name: node for node in nodes}
        if len(self.nodes) < len(nodes):
            raise InputError("two nodes have the same name.")
        self.sources: dict[str, list[str]] = {name: [] for name in self.nodes}
        self.targets: dict[str, list[str]] = {name: [] for name in self.nodes}
        for source, target in sorted(edges):
            if source not in self.nodes or target not in self.nodes:
                raise InputError(f'the edge from "{source}" to "{target}" names a node that is not there.')
            if self.nodes[target].kind == "Input":
                raise self.nodes[target].error(f'takes no edge, but has one from "{source}"')
            self.sources[target].append(source)
            self.targets[source].append(target)
        self.inputs, self.outputs = (
            sorted(node.name for node in nodes if node.kind == kind) for kind in ("Input", "Output")
        )
        if not self.inputs or not self.outputs:
            raise InputError("a graph needs an Input node and an Output node.")
        self._nearest_first = reach(self.inputs, self.targets)
        if stranded := sorted(set(self.nodes) - set(self._nearest_first)):
            raise InputError(f"no path leads from an input to the nodes {listing(stranded)}.")
        self.taken: dict[str, Shape] = {}
        self.given: dict[str, Shape] = {}
        self._find_shapes()
        self.lagged = self._feedback()
        self.order = self._order()

    def size(self, name: str) -> int:
        return prod(self.given[name])

    def _find_shapes(self) -> None:
        for name in self._nearest_first:
            node = self.nodes[name]
            known = [self.given[source] for source in self.sources[name] if source in self.given]
            self.taken[name] = known[0] if known else node.options["shape"]
            self.given[name] = node.shape_after(self.taken[name])
            limits.check_limit(f'the width of node "{name}"', self.size(name), limits.LAYER_WIDTH)
        for name, sources in self.sources.items():
            if len({self.size(source) for source in sources}) > 1:
                shapes = listing(f'{self.given[source]} from "{source}"' for source in sources)
                raise self.nodes[name].error(f"cannot add inputs of different sizes: {shapes}")

    def _feedback(self) -> set[Edge]:
        """The lagged edges. A cycle through several neurons has one, where it turns back towards the input."""
        neurons = {name: rank for rank, name in enumerate(self._nearest_first) if self.nodes[name].is_neuron}
        lagged = set()
        for name, rank in neurons.items():
            upstream = set(reach([name], self.sources))
            for target in upstream.intersection(self.targets[name]):
                ahead = reach([target], self.targets, lambda each: each not in neurons)
                if any(each in upstream and neurons.get(each, rank + 1) <= rank for each in ahead):
                    lagged.add((name, target))
        return lagged

    def _order(self) -> list[str]:
        needs = {
            name: [source for source in self.sources[name] if (source, name) not in self.lagged]
            for name in self._nearest_first
        }
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise InputError(f"the cycle {' → '.join(error.args[1])} passes through no neuron.") from None

    @property
    def order_of_use(self) -> list[str]:
        """`order`, but with a recurrent connection after the neurons that feed it, as a module lists its layers."""
        order = self.order.copy()
        for source, target in sorted(self.lagged):
            if self.sources[target] == [source] and target != source:
                order.remove(target)
                order.insert(order.index(source) + 1, target)
        return order

    def role(self, name: str) -> str:
        """Neurons are outputs if they reach an Output with no weights or other neurons between."""

        def plain(each: str) -> bool:
            return not self.nodes[each].is_neuron and "weight" not in self.nodes[each].arrays

        return "output" if set(reach(self.targets[name], self.targets, plain)) & set(self.outputs) else "hidden"
