"""A NIR graph as a network, run step by step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from itertools import accumulate
from math import prod
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch

from unscathed.engines.layered.nir.inputs import Sequences, as_sequences
from unscathed.engines.layered.nir.nodes import OURS, NirNode, NirRules
from unscathed.engines.layered.nir.sites import (
    Sparse,
    arrays_of,
    as_in_a_module,
    exported_synapses,
    groups_of,
    left_out_of,
    longest_delay,
    stored_groups,
)
from unscathed.engines.layered.nir.steps import Memory, NodeStep, Signal, StepBuilder, dense
from unscathed.engines.layered.nir.wiring import Edge, Wiring
from unscathed.engines.network import Network
from unscathed.engines.rounding import parse_storage
from unscathed.faults.damage import Damage, Edit, spans
from unscathed.faults.editing import damaged
from unscathed.faults.signals import damage_outputs
from unscathed.faults.sites import Group, Sites
from unscathed.support import limits
from unscathed.support.devices import check_device, computing_on
from unscathed.support.errors import InputError, check_choice

# Samples run in blocks whose widest signal has about this many numbers, and so stays in a core's cache.
_SIGNAL = 2**16
# With fewer samples than this, outputs that stay at 0 may well be those samples' answer.
_TELLING_SAMPLES = 8
_NOTHING = torch.empty(0)


class NirState(NamedTuple):
    """What each node remembers, and last gave, after `time` steps."""

    memory: dict[str, Memory]
    signals: dict[str, Signal]
    time: int = 0


class _Stretch(NamedTuple):
    """Steps in which no window opens or closes, with what each node then does, and the edits of its neurons."""

    times: range
    steps: dict[str, NodeStep]
    neuron_edits: dict[str, tuple[Group, list[Edit]]]


class NirRun(NamedTuple):
    """`outputs[sample, output]`, each neuron node's `spikes` and `voltages`, and the `state` at the end.

    Recordings are `[sample, step, *shape]`, and a voltage is the one after any reset.
    """

    outputs: np.ndarray
    spikes: dict[str, np.ndarray]
    voltages: dict[str, np.ndarray]
    state: NirState


@dataclass(frozen=True, eq=False)
class NirNetwork(Network):
    """Nodes with no nested graphs, and edges as (source, target) names.

    Several Inputs, or Outputs, lie side by side in the order of their names.

    Attributes
    ----------
    storage, scales
        The format that weights are stored in, if not float32, and what each group's codes are multiplied by.
    from_module
        Whether a framework exported it from a module, whose order and formats of sites it then has.
    """

    engine = "layered"

    nodes: tuple[NirNode, ...]
    edges: tuple[Edge, ...]
    rules: NirRules = field(default_factory=NirRules)
    storage: str | None = field(default=None, metadata={"optional": True})
    scales: dict[str, np.ndarray] = field(default_factory=dict, metadata={"optional": True})
    from_module: bool = field(default=False, metadata={"optional": True})

    def __post_init__(self) -> None:
        if not isinstance(self.rules, NirRules) or not all(isinstance(node, NirNode) for node in self.nodes):
            raise InputError("a NIR network is made of NirNodes and NirRules.")
        for name in self.rules.nodes:
            check_choice("node of neurons", name, [node.name for node in self.nodes if node.is_neuron])
        widths = sum(map(self.wiring.size, self.wiring.order))
        limits.check_limit("the width of all nodes together", widths, 4 * limits.LAYER_WIDTH)
        limits.check_limit("the number of weights", self.size().synapses, limits.WEIGHTS)

    def __reduce__(self) -> tuple:
        return NirNetwork, tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.nodes, self.edges)

    @cached_property
    def _arrays(self) -> dict[str, dict[str, np.ndarray]]:
        return {node.name: arrays_of(node, self.wiring, self.rules.of(node)) for node in self.nodes}

    @property
    def _timed(self) -> bool:
        return bool(self.wiring.lagged) or any(node.timed for node in self.nodes)

    @property
    def _is_watched(self) -> bool:
        """Whether a wrong step is possible, so that undamaged runs are watched for its signs."""
        return self._timed and self.rules.framework != OURS

    @cached_property
    def sites(self) -> Sites:
        groups = groups_of(self.wiring, self._arrays, self._timed, self._sparse)
        groups = as_in_a_module(groups, self.wiring) if self.from_module else groups
        if self.storage is None:
            return Sites(groups)
        rounded, weights = parse_storage(self.storage).rounded, Sites(groups).synapses()
        return Sites(rounded(g, self.scales.get(g.name))[0] if g in weights else g for g in groups)

    def stored_as(self, storage: str) -> "NirNetwork":
        """This network with its weights rounded to a format. Biases stay float."""
        floats = replace(self, storage=None, scales={})
        rounded = {group.name: parse_storage(storage).rounded(group) for group in floats.sites.synapses()}
        scales = {name: scale for name, (_, scale) in rounded.items() if scale is not None}
        stored = replace(self, storage=storage, scales=scales)
        return stored.with_values({name: group.values for name, (group, _) in rounded.items()})

    def left_out(self, inputs: Any = None) -> dict[str, str]:
        nodes = (self.wiring.nodes[name] for name in self.wiring.order)
        return reduce(or_, (left_out_of(node, self._arrays[node.name], self._sparse) for node in nodes))

    @cached_property
    def _sparse(self) -> dict[str, Sparse]:
        # Of the graphs that this package makes, only those of event networks have delays.
        of_events = self.rules.framework == OURS and any(node.kind == "Delay" for node in self.nodes)
        return exported_synapses(self.wiring, self.edges) if of_events else {}

    def _whole(self, group: str, values: np.ndarray, like: np.ndarray) -> np.ndarray:
        """A node's array `like`, holding these values of its group's sites."""
        if group in self.scales:
            values = np.reshape(values, self.sites[group].shape) * self.scales[group]
        if group not in self._sparse:
            return np.reshape(values, like.shape)
        np.put(whole := like.copy(), self._sparse[group].positions, values)
        return whole

    def sites_on(self, inputs: Sequences) -> Sites:
        """Data tells whether the inputs are spikes, and the highest output of neurons that do not spike."""
        if self not in inputs.memo:
            groups = {group.name: group for group in self.sites}
            if not inputs.spiking:
                groups = {name: group for name, group in groups.items() if name not in self.wiring.inputs}
            tops = {name: np.zeros(g.size) for name, g in groups.items() if g.kind.is_signal and not g.spiking}
            for rows in self._blocks(inputs) if tops else ():
                for state in self._advance(inputs, rows, self._stretches(inputs, Damage())):
                    for name, top in tops.items():
                        np.fmax(top, dense(state.signals[name]).amax(dim=0).cpu().numpy(), out=top)
            groups |= {
                name: replace(groups[name], values=top.reshape(groups[name].shape)) for name, top in tops.items()
            }
            inputs.memo[self] = Sites(groups.values())
        return inputs.memo[self]

    def with_values(self, values: Mapping[str, np.ndarray]) -> "NirNetwork":
        """This network with other weights or biases in some groups."""
        nodes = dict(self.wiring.nodes)
        for name, array in values.items():
            if not self.sites[name].kind.is_weight:
                raise InputError(f'only weights and biases can be replaced, not "{name}".')
            owner = self.sites[name].layer
            key = next(key for key, group in stored_groups(owner, self._arrays[owner]).items() if group == name)
            arrays = nodes[owner].arrays | {key: self._whole(name, array, self._arrays[owner][key])}
            nodes[owner] = replace(nodes[owner], arrays=arrays)
        return replace(self, nodes=tuple(nodes.values()))

    @property
    def work(self) -> float:
        fan_in = {node.name: prod(node.arrays["weight"].shape[1:]) for node in self.nodes if "weight" in node.arrays}
        each = sum(self.wiring.size(name) * fan_in.get(name, 20) + 1000 for name in self.wiring.order)
        return float(each * (self.rules.steps or (100 if self._timed else 1)))

    @property
    def input_width(self) -> int:
        return sum(map(self.wiring.size, self.wiring.inputs))

    @property
    def output_width(self) -> int:
        return sum(map(self.wiring.size, self.wiring.outputs))

    @property
    def settings(self) -> dict[str, Any]:
        return self.rules.in_force | ({"storage": self.storage} if self.storage else {})

    def input_spikes(self, inputs: Sequences) -> float | None:
        return float(inputs.values.sum(dtype=np.float64)) / len(inputs) if inputs.spiking else None

    def prepare(self, inputs: Any, *, device: str = "cpu") -> Sequences:
        """Takes `[sample, step, *input]`, or `[sample, *input]` to hold for the rules' `steps`."""
        check_device(device)
        first, *others = self.wiring.inputs
        shape = (self.input_width,) if others else self.wiring.given[first]
        return as_sequences(inputs, shape, self.rules.steps, self._timed, device)

    def prepare_like(self, first: Sequences, inputs: Any, *, device: str = "cpu") -> Sequences:
        further = self.prepare(inputs, device=device)
        # A few samples of measured values may all be whole numbers.
        further.spiking &= first.spiking
        return further

    def forward(self, inputs: Sequences, damage: Damage) -> np.ndarray:
        stretches, outputs = self._stretches(inputs, damage), []
        watched = not damage.edits and self._is_watched
        spiking = [node.name for node in self.nodes if node.spiking]
        silent = watched and bool(spiking)
        for rows in self._blocks(inputs):
            total = _NOTHING
            for state in self._advance(inputs, rows, stretches):
                total = self._read(total, state)
                silent = silent and not any(dense(state.signals[name]).any() for name in spiking)
            outputs.append(total.cpu().numpy())
        values = np.concatenate(outputs)
        if watched:
            inputs.memo[self, "silent"] = silent
            if inputs.active and not np.isfinite(values).all():
                raise self._wrong_step("diverges")
        return values

    def respond(self, inputs: Sequences, damage: Damage | None = None) -> np.ndarray:
        """`forward`. Without a `damage`, these inputs count as all of the data, and must not leave it silent."""
        outputs = super().respond(inputs, damage)
        if damage is None:
            self.check_undamaged([(inputs, outputs)])
        return outputs

    def check_undamaged(self, runs: Iterable[tuple[Sequences, np.ndarray]]) -> None:
        """Refuse a network that is silent on all of the data. Single batches may well be."""
        samples, fired, answered = 0, False, False
        for inputs, outputs in runs if self._is_watched else ():
            samples += len(inputs) * bool(inputs.active)
            fired, answered = fired or not inputs.memo[self, "silent"], answered or bool(outputs.any())
            if fired and answered:
                return
        if samples and not fired:
            raise self._wrong_step("is silent: no neuron ever fires")
        if samples >= _TELLING_SAMPLES:
            raise self._wrong_step("is silent: its outputs stay at 0")

    def run(self, spikes: Any, *, damage: Damage | None = None, state: NirState | None = None) -> NirRun:
        """Run all samples together, and record every neuron.

        `spikes` is what `prepare` takes or gives. The `state` of an earlier run carries on from there.
        """
        inputs = spikes if isinstance(spikes, Sequences) else self.prepare(spikes)
        if damage is not None:
            damage.check(self.sites_on(inputs))
        neurons = [node for node in self.nodes if node.is_neuron]
        numbers = len(inputs) * inputs.steps * sum(self.wiring.size(node.name) for node in neurons)
        limits.check_limit("the recording's size in bytes", 8 * numbers, limits.ARRAY_BYTES)
        if state is not None:
            kept = [dense(each) for each in state.signals.values()]
            if set(state.signals) != set(self.wiring.order) or any(len(each) != len(inputs) for each in kept):
                raise InputError("this state comes from another network or another number of samples.")
            copies = {name: {key: t.clone() for key, t in each.items()} for name, each in state.memory.items()}
            state = state._replace(memory=copies)
        start = state.time if state else 0
        stretches = self._stretches(inputs, damage or Damage(), start)
        fired, voltages, total = defaultdict(list), defaultdict(list), _NOTHING
        for last in self._advance(inputs, range(len(inputs)), stretches, state):
            total = self._read(total, last)
            for node in neurons:
                if node.spiking:
                    fired[node.name].append(dense(last.signals[node.name]))
                if node.timed:
                    voltages[node.name].append(last.memory[node.name]["voltage"].clone())

        def stacked(recorded: Mapping[str, list[torch.Tensor]]) -> dict[str, np.ndarray]:
            return {
                name: torch.stack(steps, dim=1).unflatten(2, self.wiring.given[name]).cpu().numpy()
                for name, steps in recorded.items()
            }

        return NirRun(total.cpu().numpy(), stacked(fired), stacked(voltages), last)

    def _wrong_step(self, problem: str) -> InputError:
        return InputError(
            f"the undamaged network {problem}. Look at step, now {self.rules.step:g}: it must be the one "
            "that the graph was written for, which framework=NAME sets. Then look at the inputs' scale, and at the "
            "settings that were assumed."
        )

    def _blocks(self, inputs: Sequences) -> list[range]:
        widths = [self.wiring.size(name) for name in self.wiring.order if name not in self.wiring.inputs]
        rings = sum((longest_delay(each) + 1) * each["delay"].size for each in self._arrays.values() if "delay" in each)
        cached = max(32, _SIGNAL // max(widths)) * (1 if inputs.device == "cpu" else 32)
        size = max(1, min(cached, 2**26 // (self.input_width + sum(widths) + rings)))
        return [range(len(inputs))[start : start + size] for start in range(0, len(inputs), size)]

    def _step(self, name: str, edits: Mapping[str, Sequence[Edit]], device: str) -> NodeStep:
        arrays = dict(self._arrays[name])
        for key, group in stored_groups(name, arrays).items():
            if hits := edits.get(group):
                arrays[key] = self._whole(group, damaged(self.sites[group], hits), arrays[key])
        rules = self.rules.of(node := self.wiring.nodes[name])
        builder = StepBuilder(node, self.wiring.taken[name], arrays, rules, device)
        return builder.build(longest_delay(self._arrays[name]))

    def _stretches(self, inputs: Sequences, damage: Damage, start: int = 0) -> list[_Stretch]:
        if (self, "steps") not in inputs.memo:
            inputs.memo[self, "steps"] = {name: self._step(name, {}, inputs.device) for name in self.wiring.order}
        stretches = []
        for first, stop in spans(damage.edits, start + inputs.steps):
            holding = Damage(tuple(edit for edit in damage.edits if edit.holds_at(first))).by_group()
            steps = dict(inputs.memo[self, "steps"])
            for name in {self.sites[group].layer for group in holding if not self.sites[group].kind.is_signal}:
                steps[name] = self._step(name, holding, inputs.device)
            neurons = [name for name in holding if self.sites[name].kind.is_signal]
            neuron_edits = {name: (self.sites_on(inputs)[name], holding[name]) for name in neurons}
            stretches.append(_Stretch(range(max(first, start), stop), steps, neuron_edits))
        return stretches

    def _advance(
        self, inputs: Sequences, rows: range, stretches: list[_Stretch], state: NirState | None = None
    ) -> Iterator[NirState]:
        """The state after each step, for the samples `rows`."""
        wiring, samples = self.wiring, np.arange(rows.start, rows.stop)
        stops = accumulate(map(wiring.size, wiring.inputs))
        columns = {name: range(stop - wiring.size(name), stop) for name, stop in zip(wiring.inputs, stops, strict=True)}
        memory, before, start = state or NirState(
            {name: {} for name in wiring.order},
            {name: torch.zeros(len(rows), wiring.size(name), device=inputs.device) for name, _ in wiring.lagged},
        )
        with computing_on(inputs.device):
            for time, (_, steps, neuron_edits) in ((time, each) for each in stretches for time in each.times):
                now: dict[str, Signal] = {}
                for name in wiring.order:
                    parts = [(before if (each, name) in wiring.lagged else now)[each] for each in wiring.sources[name]]
                    if not parts:
                        parts = [inputs.at_step(rows, time - start, columns[name])]
                    signal = parts[0] if len(parts) == 1 else reduce(torch.add, map(dense, parts))
                    now[name] = steps[name](signal, memory[name], time)
                    if name in neuron_edits:
                        now[name] = damage_outputs(dense(now[name]), *neuron_edits[name], samples, time)
                yield NirState(memory, before := now, time + 1)

    def _read(self, total: torch.Tensor, state: NirState) -> torch.Tensor:
        parts = [dense(state.signals[name]) for name in self.wiring.outputs]
        now = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if total is _NOTHING or self.rules.readout == "last":
            return now
        return total + now if self.rules.readout == "sum" else torch.maximum(total, now)
