"""A feed-forward module as a graph, so that a run can start anywhere and on any rows."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from unscathed.engines.network import Chain
from unscathed.engines.torch.libraries.known import is_cell
from unscathed.engines.torch.neurons.hooks import ActivationHook, HookRunner, clip, function_name
from unscathed.engines.torch.neurons.paths import ACTIVATIONS, kind_of
from unscathed.engines.torch.runner import TEST_ROWS, Runner
from unscathed.engines.torch.samples import Samples
from unscathed.engines.torch.scan.tracing import InPlaceWrites, trace
from unscathed.engines.torch.step import BinaryStep
from unscathed.engines.torch.weights.handles import WeightHandle
from unscathed.engines.torch.weights.reads import WeightReaders
from unscathed.faults.storage import Float

Values = dict[fx.Node, Any]

IDLE = frozenset({"identity", "dropout", "dropout1d", "dropout2d", "dropout3d", "contiguous"})
RESHAPES = frozenset({"flatten", "view", "reshape"})
_POOLS = tuple(f"{adaptive}{kind}pool" for adaptive in ("", "adaptive") for kind in ("max", "avg"))
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class TracedGraph:
    """A module's calls on samples of one shape. `graph_of` makes one, and every method needs the module lent."""

    def __init__(self, runner: Runner) -> None:
        self.handles, self.calling = runner.handles, runner.calling
        self._watch = WeightReaders(runner.handles)
        # What the module does with a weight while it is traced ends up in the graph as a constant.
        with self._watch.by(None):
            self.nodes = trace(runner.module)
        self.modules = {n: runner.module.get_submodule(str(n.target)) for n in self.nodes if n.op == "call_module"}
        self.constants = {
            n: operator.attrgetter(str(n.target))(runner.module) for n in self.nodes if n.op == "get_attr"
        }
        self._packed: Values = {}
        self.hooked: dict[str, fx.Node] = {}
        self.clips: dict[fx.Node, tuple[float, float]] = {}
        # The nodes that overwrite their first argument. What reads it afterwards is rewired to read them.
        self._in_place: set[fx.Node] = set()
        samples = runner.inputs.take(np.arange(2) % len(runner.inputs))
        self._observe(samples, runner.found.hooks.values())
        self._after: dict[fx.Node, list[fx.Node]] = {}
        self.of_inputs = {each for node in self._given(samples) for each in (node, *self.after(node))}
        self.clips = {self.hooked[name]: ends for name, ends in runner.working.ranges.items()}
        # The shapes that two rows have at each node.
        self.example = {node: _without_numbers(value) for node, value in self.run(samples).items()}
        self.widest = max(each[0].numel() for node, each in self.example.items() if self.per_sample(node, each))
        # A bound on how much each layer lengthens a change, once it is needed.
        self.gains: dict[fx.Node, float] = {}
        self.layers = list(filter(self._is_layer, self.nodes))
        last_users = {each: node for node in self.nodes for each in node.all_input_nodes}
        self.last_used_by = {n: [each for each in n.all_input_nodes if last_users[each] is n] for n in self.nodes}

    def after(self, start: fx.Node) -> list[fx.Node]:
        """The nodes that depend on `start`, in order."""
        if start not in self._after:
            reached = {start: None}
            for node in self.nodes:
                if any(each in reached for each in node.all_input_nodes):
                    reached[node] = None
            self._after[start] = list(reached)[1:]
        return self._after[start]

    def compute(
        self, node: fx.Node, value_of: Callable[[fx.Node], Any], keep: bool = True, clipped: bool = True
    ) -> Any:
        if node.op == "get_attr":
            return self.constants[node]
        args: Any = fx.map_arg(node.args, value_of)
        kwargs: Any = fx.map_arg(node.kwargs, value_of)
        if node.op == "output":
            return self.calling.answer(args[0])
        if node.op == "placeholder":
            return args[0]
        # An undamaged value must outlive the call that would overwrite it.
        if keep and node in self._in_place:
            args = (args[0].clone(), *args[1:])
        target: Any = self.modules.get(node, node.target)
        value = getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)
        return self.clipped(node, value) if clipped else value

    def per_sample(self, node: fx.Node, value: Any) -> bool:
        """Whether a node's value has a row for each sample."""
        return node in self.of_inputs and isinstance(value, torch.Tensor)

    def weight(self, layer: fx.Node) -> Any:
        return self.modules[layer].weight

    def packed_weight(self, convolution: fx.Node) -> torch.Tensor:
        """Its undamaged weight with the channels last, in which small windows are convolved fastest."""
        if convolution not in self._packed:
            self._packed[convolution] = self.weight(convolution).contiguous(memory_format=torch.channels_last)
        return self._packed[convolution]

    def clipped(self, node: fx.Node, value: Any) -> Any:
        return clip(value, *self.clips[node]) if node in self.clips else value

    def _given(self, samples: Samples) -> Values:
        """The values of the nodes that stand for the module's arguments."""
        args, kwargs = samples.map(torch.clone).arguments()
        nodes = {node.target: node for node in self.nodes if node.op == "placeholder"}
        return dict(zip(nodes.values(), args, strict=False)) | {nodes[key]: each for key, each in kwargs.items()}

    def run(self, samples: Samples) -> Values:
        """Every node's value on these samples."""
        values = self._given(samples)
        for node in self.nodes:
            if node not in values:
                values[node] = self.compute(node, values.__getitem__)
        return values

    def _observe(self, samples: Samples, hooks: Iterable[ActivationHook]) -> None:
        """Run the nodes as the module would, to see which hold neurons, read weights or write in place."""
        values = self._given(samples)
        writes = InPlaceWrites(values)

        def note(hook: ActivationHook, outputs: torch.Tensor, calls: int) -> torch.Tensor:
            # Neurons that run twice are not one node.
            if sum(map(bool, hook.routes)) == 1:
                self.hooked[hook.group.name] = node
            return outputs

        with HookRunner(hooks, note).active():
            for node in [each for each in self.nodes if each not in values]:
                with writes.by(node), self._watch.by(node):
                    values[node] = self.compute(node, values.__getitem__)
        self._in_place = writes.nodes

    def kind(self, node: fx.Node) -> str:
        """The name of what a node does, such as "relu". Empty for a user's function, or a module with a hook."""
        module = self.modules.get(node)
        if module is not None:
            return "" if module._forward_hooks or module._forward_pre_hooks else kind_of(module)
        own = node.op == "call_method" or str(getattr(node.target, "__module__", "")).startswith("torch")
        return kind_of(function_name(node.target)) if own else ""

    def _is_layer(self, node: fx.Node) -> bool:
        """A linear layer on flat rows or an ungrouped convolution, with weights that nothing else uses."""
        module: Any = self.modules.get(node)
        if type(module) not in _LAYERS or not self.kind(node) or len(node.args) != 1:
            return False
        if isinstance(module, nn.Linear):
            fits = self.example[node].ndim == 2
        else:
            fits = (
                module.groups == 1 and module.padding_mode == "zeros" and self.example[node].ndim == module.weight.ndim
            )
        return fits and node in self.of_inputs and self.only_call(module) is node

    def only_reader(self, handle: WeightHandle) -> fx.Node | None:
        """The call of a submodule that reads a stored tensor, if nothing else does."""
        readers = self._watch.readers[handle.group.name]
        return next(iter(readers)) if len(readers) == 1 and readers <= self.modules.keys() else None

    def only_call(self, module: nn.Module) -> fx.Node | None:
        """The one node that calls a submodule, if its tensors are its own and no other node reads them."""
        calls = [node for node, each in self.modules.items() if each is module]
        mine = [handle for handle in self.handles.values() if any(home.module is module for home in handle.homes)]
        if len(calls) == 1 and all(handle.owner is module and self.only_reader(handle) is calls[0] for handle in mine):
            return calls[0]
        return None

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that use a node's numbers, and not its shape alone."""
        return [
            user
            for user in node.users
            if self.kind(user) not in ("size", "dim") and not (user.target is getattr and user.args[1] == "shape")
        ]

    def channel_path(self, start: fx.Node) -> tuple[list[fx.Node], fx.Node | None]:
        """The calls after `start` that keep its neurons or channels apart, and the one layer that then reads them."""
        nodes: list[fx.Node] = []
        node = start
        while len(readers := self.readers(node)) == 1 and readers[0].args[:1] == (node,):
            if readers[0] in self.layers:
                return nodes, readers[0]
            if not self._keeps_apart(readers[0], flattened=self.example[node].shape[1] != self.example[start].shape[1]):
                break
            nodes.append(node := readers[0])
        return nodes, None

    def _keeps_apart(self, node: fx.Node, flattened: bool) -> bool:
        kind, module = self.kind(node), self.modules.get(node)
        before, after = self.example[node.all_input_nodes[0]], self.example[node]
        if not isinstance(after, torch.Tensor):
            return False
        if kind in RESHAPES:
            return after.shape == (len(before), before[0].numel())
        if len(node.all_input_nodes) > 1 or node.kwargs.get("training", False):
            return False
        if module is not None and (type(module) in NORMS or isinstance(module, BinaryStep)):
            tracked = getattr(module, "track_running_stats", True)
            return tracked and not flattened and bool(kind) and self.only_call(module) is node
        if kind.startswith(_POOLS):
            return before.ndim == int(kind[-2]) + 2 if kind[-2].isdigit() else False
        return kind in IDLE or (kind in ACTIVATIONS and kind != "prelu")

    def chains(self) -> Iterator[Chain]:
        for node in self.layers:
            path, end = self.channel_path(node)
            if end is not None:
                nodes, reader = [node, *path], self.modules[end]
                owners = list(map(self.modules.get, nodes))
                rows = [name for name, handle in self.handles.items() if handle.owner in owners]
                columns = [name for name, handle in self.handles.items() if handle.homes[0][:2] == (reader, "weight")]
                yield Chain(rows, columns, next((name for name, at in self.hooked.items() if at in nodes), None))


def _without_numbers(value: Any) -> Any:
    return torch.empty(value.shape, device="meta") if isinstance(value, torch.Tensor) else None


def graph_of(runner: Runner) -> TracedGraph | None:
    """The lent module's graph; None unless it gives the module's own outputs, for each sample by itself."""
    if "graph" not in runner.profile.memo:
        runner.profile.memo["graph"] = _checked_graph(runner) if _traceable(runner) else None
    return runner.profile.memo["graph"]


def _traceable(runner: Runner) -> bool:
    module, calling, handles = runner.module, runner.calling, runner.handles.values()
    coarse = any(isinstance(handle.group.storage, Float) and handle.like.element_size() < 4 for handle in handles)
    return not (
        calling.looped
        or calling.time_first
        or runner.inputs.together
        or coarse
        or not all(handle.plain for handle in handles)
        or module._forward_hooks
        or module._forward_pre_hooks
        or any(map(is_cell, module.modules()))
    )


def _checked_graph(runner: Runner) -> TracedGraph | None:
    rows = np.arange(TEST_ROWS) % len(runner.inputs)
    try:
        # Tracing leaves attributes on the module, which leaving this inner block removes.
        with runner.lent(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = TracedGraph(runner)
        whole, part = _checked_run(runner, graph, rows), graph.run(runner.inputs.take(rows[[3, 1, 1]]))
        for node in graph.of_inputs:
            if isinstance(whole[node], torch.Tensor):
                torch.testing.assert_close(part[node], whole[node][[3, 1, 1]], rtol=1e-3, atol=1e-4)
        # A compiled function can read a weight unseen. With other weights, the constant that it left is wrong.
        with runner.lent():
            for handle in runner.handles.values():
                if handle.group.kind.is_weight and graph.only_reader(handle):
                    handle.install(runner.working.tensor(handle, -0.75 * np.roll(handle.group.flat, 1)))
            _checked_run(runner, graph, rows)
    except Exception:
        return None
    return graph


def _checked_run(runner: Runner, graph: TracedGraph, rows: np.ndarray) -> Values:
    """Every node's value. Raises unless the last is what the module gives."""
    expected = runner.forward(rows, runner.damaging({}, rows))
    values = graph.run(runner.inputs.take(rows))
    torch.testing.assert_close(values[graph.nodes[-1]], expected, rtol=1e-4, atol=1e-5)
    return values
