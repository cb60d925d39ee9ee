"""A sparse recurrent network with delays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from unscathed.engines.event import kernel, wiring
from unscathed.engines.event.circuit import Circuit
from unscathed.engines.event.full_run import EventRun, EventState, run_in_full
from unscathed.engines.event.graph import EventGraph
from unscathed.engines.event.inputs import Packed, pack
from unscathed.engines.event.lanes import LANES
from unscathed.engines.event.pruning import can_matter
from unscathed.engines.network import Network, Outputs, Size, chunks
from unscathed.engines.single_faults import Effects, Scorer, one_by_one
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group
from unscathed.support import limits, threads
from unscathed.support.errors import InputError, check_choice, check_count

# Visits to a synapse or neuron that take some ten times as long as starting a thread.
_WORTH_A_THREAD = 1_000_000


@dataclass(frozen=True, eq=False)
class EventNetwork(EventGraph, Network):
    """A graph that runs by the rules of TENNLab's RISP processor."""

    engine = "event"
    thread_safe = True

    def with_values(self, values: Mapping[str, np.ndarray]) -> "EventNetwork":
        for name in values:
            check_choice("group", name, ["synapses", "synapses.delay", *(f"{role}.threshold" for role in self.members)])
        thresholds = self.thresholds.copy()
        for role, neurons in self.members.items():
            thresholds[neurons] = values.get(f"{role}.threshold", thresholds[neurons])
        weights, delays = values.get("synapses", self.weights), values.get("synapses.delay", self.delays)
        return replace(self, weights=weights, delays=delays, thresholds=thresholds)

    def value_ranges(self) -> dict[str, tuple[float, float]]:
        (low, high), (least, most) = self.processor.weight_range, self.processor.threshold_range
        # A network without negative weights or idle thresholds can be exported to NIR, and should stay so.
        if np.all(self.weights >= 0):
            low = max(low, type(low)(0))
        if np.all(self.thresholds >= 1):
            least = max(least, type(least)(1))
        ranges = {"synapses": (low, high)} | {f"{role}.threshold": (least, most) for role in self.members}
        return {name: ends for name, ends in ranges.items() if name in self.sites}

    def permuted(self, best_order: Callable[[list[Group]], np.ndarray]) -> "EventNetwork":
        """A sparse chip holds synapses and neurons in tables, so any entry can take any synapse or hidden neuron."""
        sites, hidden = self.sites, self.members["hidden"]
        synapses, neurons = np.arange(len(self.weights)), np.arange(len(self.thresholds))
        if len(synapses):
            synapses = best_order([sites["synapses"], sites["synapses.delay"]])
        if len(hidden):
            neurons[hidden] = hidden[best_order([sites["hidden"], sites["hidden.threshold"]])]
        place = np.argsort(neurons)
        return replace(
            self,
            **{name: getattr(self, name)[neurons] for name in ("thresholds", "leaky")},
            **{name: getattr(self, name)[synapses] for name in ("weights", "delays")},
            **{name: place[getattr(self, name)[synapses]] for name in ("sources", "targets")},
            names=self.names and tuple(self.names[neuron] for neuron in neurons),
        )

    def size(self, inputs: Any = None) -> Size:
        return Size(len(self.thresholds), len(self.weights), len(self.inputs))

    @property
    def work(self) -> float:
        # One vector operation serves many samples.
        return 0.4 * (len(self.thresholds) + len(self.weights)) * (self.steps or 100)

    @property
    def input_width(self) -> int:
        return len(self.inputs)

    @property
    def output_width(self) -> int:
        return len(self.outputs)

    @property
    def settings(self) -> dict[str, Any]:
        return {"steps": self.steps, **asdict(self.processor)}

    @property
    def diagram(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("sources", "targets", "inputs", "outputs")}

    def input_spikes(self, inputs: Packed) -> float:
        return int(np.bitwise_count(inputs.masks).sum()) / inputs.samples

    def prepare(self, inputs: Any, *, device: str = "cpu", raw: bool = False) -> Packed:
        """Pack `spikes[sample, step, input]`, in 0..1 with 0 for none. The engine always runs on the CPU.

        With `raw`, the values are added to the charge as they are, and NaN stands for none.
        """
        return pack(inputs, self.processor, len(self.inputs), raw)

    def run(
        self,
        spikes: Any,
        steps: int | None = None,
        *,
        damage: Damage | None = None,
        raster: bool = False,
        charges: bool = False,
        state: EventState | bool = False,
    ) -> EventRun:
        """Run every sample for `steps` steps.

        Parameters
        ----------
        spikes
            Shape (samples, steps, inputs), in 0..1 with 0 for none; or the result of `prepare`.
        raster, charges
            Also return every neuron's spikes, or its charge at the end.
        state
            True also returns the state at the end. A state from an earlier run carries on from there.
        """
        packed = spikes if type(spikes) is Packed else self.prepare(spikes)
        if damage is not None or raster or charges or state:
            self._check_inputs(packed)
            if damage is not None:
                damage.check(self.sites)
            length = self._length(packed, steps)
            return run_in_full(self._circuit, packed, length, damage or Damage(), raster, charges, state)
        # A small network runs in microseconds, so all that can be is looked up rather than worked out.
        ready = packed.ready
        if ready[0] is not self or ready[1] != steps or type(steps) is not int:
            ready = packed.ready = self._ready(packed, steps)
        _, _, table, numbers, amounts, length, threaded = ready
        counts = np.empty((packed.samples, len(self.outputs)), np.int32)
        if threaded:
            _count_on_threads(table, numbers, packed, length, counts)
        else:
            kernel.count_spikes(table, numbers, packed.masks, amounts, length, counts)
        return tuple.__new__(EventRun, (counts, None, None, None))

    def evaluate(self, inputs: Packed, damages: Sequence[Damage]) -> Iterator[Outputs]:
        self._check_inputs(inputs)
        length = self._length(inputs, None)
        bytes_each = 16 * inputs.samples * len(self.outputs) + 32 * (len(self.weights) + len(self.thresholds))
        for batch in chunks(damages, bytes_each):
            counts = np.empty((len(batch), inputs.samples, len(self.outputs)), np.int32)
            if any(edit.window for damage in batch for edit in damage.edits):
                counts[:] = [run_in_full(self._circuit, inputs, length, damage).counts for damage in batch]
                yield Outputs(counts, np.array([damage.altered(self.sites) for damage in batch]))
                continue
            chip, layout = self._circuit.damaged(batch), self._circuit.layout
            amounts = inputs.amounts_as(self._circuit.lane(inputs, length, [chip]))
            kernel.run_damaged(layout, chip.values, chip.effects, inputs.masks, amounts, length, counts)
            yield Outputs(counts, chip.altered)

    def scan(self, inputs: Packed, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        self._check_inputs(inputs)
        needed = can_matter(self._circuit, inputs, self._length(inputs, None), group, variants)
        return one_by_one(lambda damages: self.evaluate(inputs, damages), variants, scorer, needed)

    @cached_property
    def _circuit(self) -> Circuit:
        return Circuit(self)

    def _check_inputs(self, packed: Packed) -> None:
        if packed.masks.shape[2] != len(self.inputs) or (
            packed.processor is not self.processor and packed.processor.input_rules != self.processor.input_rules
        ):
            raise InputError("these inputs were prepared for another network. Prepare them with this one.")

    def _length(self, packed: Packed, steps: int | None) -> int:
        steps = (self.steps or packed.steps) if steps is None else steps
        if type(steps) is not int or not 0 <= steps <= limits.STEPS:
            check_count("steps", steps, 0, limits.STEPS)
        return int(steps) + self.processor.run_time_inclusive

    @cached_property
    def _plans(self) -> dict[tuple, tuple]:
        return {}

    def _ready(self, packed: Packed, steps: int | None) -> tuple:
        """All that `run` needs for an undamaged run, after the network and the `steps` for which it holds."""
        self._check_inputs(packed)
        length = self._length(packed, steps)
        key = (length, packed.largest, packed.whole)
        if key not in self._plans:
            if len(self._plans) > 8:
                self._plans.clear()
            clean = self._circuit.damaged([Damage()])
            lane = self._circuit.lane(packed, length, [clean])
            self._plans[key] = (*self._circuit.wire(clean, 0, lane), lane)
        table, numbers, lane = self._plans[key]
        threaded = packed.samples > LANES and len(numbers) * length * len(packed.masks) > _WORTH_A_THREAD
        return self, steps, table, numbers, packed.amounts_as(lane), length, threaded


def _count_on_threads(table: np.ndarray, numbers: np.ndarray, packed: Packed, steps: int, out: np.ndarray) -> None:
    amounts, healthy = packed.amounts_as(numbers.dtype.type), np.empty(0, wiring.EFFECT)

    def run_blocks(start: int, stop: int) -> None:
        kernel.run_plan(table, numbers, packed.masks, amounts, steps, healthy, start, out[start * LANES : stop * LANES])

    threads.spread(run_blocks, len(packed.masks))
