"""A sparse recurrent network with delays."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unscathed.faults.damage import Damage, Edit, spans
from unscathed.faults.editing import apply_edit, count_altered, forced_outputs
from unscathed.faults.sampling import count_of
from unscathed.faults.sites import Group, Sites
from unscathed.faults.storage import Float, Integer
from unscathed.networks.event import kernel
from unscathed.networks.event.inputs import Packed, pack
from unscathed.networks.event.lanes import LANES
from unscathed.networks.event.processor import Processor
from unscathed.networks.event.validation import check_network
from unscathed.networks.network import Network, Outputs, Size, chunks
from unscathed.support import limits, threads
from unscathed.support.errors import InputError, check_count

# Visits to a synapse or neuron that take some ten times as long as starting a thread.
_WORTH_A_THREAD = 1_000_000


class State(NamedTuple):
    """Charges and spikes in flight after `time` steps. Pass it to `run` to carry on."""

    charges: np.ndarray
    ring: np.ndarray
    time: int


class Run(NamedTuple):
    """`counts[sample, output]`; on request `raster[sample, step, neuron]`, `charges[sample, neuron]`, `state`."""

    counts: np.ndarray
    raster: np.ndarray | None = None
    charges: np.ndarray | None = None
    state: State | None = None


class _Damaged(NamedTuple):
    """A batch of damages as the kernel takes it."""

    values: tuple[np.ndarray, ...]
    effects: np.ndarray
    altered: np.ndarray


def lane_type(bound: float, whole: bool) -> type:
    """The narrowest type that holds every number up to `bound` in magnitude."""
    return np.float64 if not whole or bound >= 2**31 else np.int32 if bound >= 2**15 else np.int16


@dataclass(frozen=True, eq=False)
class EventNetwork(Network):
    """Neurons are numbered from 0; `ids` and `names` hold what a TENNLab file called them.

    `inputs` and `outputs` list neurons by channel. `steps` is how long a model runs each sample; without
    it, as long as the input lasts.
    """

    engine = "event"

    thresholds: np.ndarray
    leaky: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    delays: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    processor: Processor = field(default_factory=Processor)
    steps: int | None = None
    ids: np.ndarray | None = None
    names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for name, array in check_network(vars(self)).items():
            object.__setattr__(self, name, array)

    @cached_property
    def members(self) -> dict[str, np.ndarray]:
        """The neurons of the groups "input", "hidden" and "output". One that is both counts as an output."""
        role = np.ones(len(self.thresholds), np.int8)
        role[self.inputs], role[self.outputs] = 0, 2
        return {name: np.flatnonzero(role == code) for code, name in enumerate(("input", "hidden", "output"))}

    @cached_property
    def sites(self) -> Sites:
        processor, grid = self.processor, (self.targets, self.sources)
        groups = [
            Group("synapses", "synapse", self.weights, processor.weight_storage, timed=True, grid=grid),
            Group(
                "synapses.delay", "delay", self.delays, Integer(1, processor.max_delay), timed=True, grid=grid
            ),
        ]
        for role, neurons in self.members.items():
            groups += [
                Group(role, "neuron", np.ones(len(neurons)), Integer(0, 1), role, spiking=True, timed=True),
                Group(
                    f"{role}.threshold",
                    "threshold",
                    self.thresholds[neurons],
                    Float("float64"),
                    role,
                    timed=True,
                ),
            ]
        return Sites(groups)

    def size(self, inputs: Any = None) -> Size:
        return Size(len(self.thresholds), len(self.weights), len(self.inputs))

    @property
    def work(self) -> float:
        return 4.0 * (len(self.thresholds) + len(self.weights)) * (self.steps or 100)

    @property
    def input_width(self) -> int:
        return len(self.inputs)

    @property
    def output_width(self) -> int:
        return len(self.outputs)

    @property
    def settings(self) -> dict[str, Any]:
        return {"steps": self.steps, **asdict(self.processor)}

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
        state: State | bool = False,
    ) -> Run:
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
            return self._run_in_full(
                packed, self._length(packed, steps), damage or Damage(), raster, charges, state
            )
        # A small network runs in microseconds, so all that can be is looked up rather than worked out.
        ready = packed.ready
        if ready[0] is not self or ready[1] != steps or type(steps) is not int:
            ready = packed.ready = self._ready(packed, steps)
        _, _, table, numbers, amounts, length, threaded = ready
        counts = np.empty((packed.samples, len(self.outputs)), np.int32)
        if threaded:

            def run_blocks(start: int, stop: int) -> None:
                part = counts[start * LANES : stop * LANES]
                kernel.count_spikes(
                    table, numbers, packed.masks[start:stop], _of_blocks(amounts, packed, start), length, part
                )

            threads.spread(run_blocks, len(packed.masks))
        else:
            kernel.count_spikes(table, numbers, packed.masks, amounts, length, counts)
        return tuple.__new__(Run, (counts, None, None, None))

    def evaluate(self, inputs: Packed, damages: Sequence[Damage]) -> Iterator[Outputs]:
        self._check_inputs(inputs)
        length = self._length(inputs, None)
        bytes_each = 16 * inputs.samples * len(self.outputs) + 32 * (len(self.weights) + len(self.thresholds))
        for batch in chunks(damages, bytes_each):
            counts = np.empty((len(batch), inputs.samples, len(self.outputs)), np.int32)
            if any(damage.windowed for damage in batch):
                counts[:] = [self._run_in_full(inputs, length, damage).counts for damage in batch]
                groups = [damage.by_group().items() for damage in batch]
                altered = [
                    sum(count_altered(self.sites[name], edits) for name, edits in each) for each in groups
                ]
                yield Outputs(counts, np.array(altered))
                continue
            hurt = self._damaged(batch)
            amounts = inputs.amounts_as(self._lane(inputs, length, self._reach_of(hurt.values)))
            kernel.run_damaged(self._layout, hurt.values, hurt.effects, inputs.masks, amounts, length, counts)
            yield Outputs(counts, hurt.altered)

    def _check_inputs(self, packed: Packed) -> None:
        if packed.masks.shape[2] != len(self.inputs) or (
            packed.processor is not self.processor
            and packed.processor.input_rules != self.processor.input_rules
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
        self._check_inputs(packed)
        length = self._length(packed, steps)
        key = (length, packed.largest, packed.whole)
        if key not in self._plans:
            if len(self._plans) > 8:
                self._plans.clear()
            clean = self._damaged([Damage()])
            lane = self._lane(packed, length, self._reach_of(clean.values))
            self._plans[key] = (*self._wire(clean, 0, lane), lane)
        table, numbers, lane = self._plans[key]
        threaded = packed.samples > LANES and len(numbers) * length * len(packed.masks) > _WORTH_A_THREAD
        return self, steps, table, numbers, packed.amounts_as(lane), length, threaded

    @cached_property
    def _order(self) -> np.ndarray:
        """Longest delay first: the order in which RISP adds simultaneous events, which floats can tell."""
        return np.argsort(-self.delays, kind="stable")

    @cached_property
    def _layout(self) -> tuple:
        processor, order = self.processor, self._order
        leaky = {"none": False, "all": True}.get(processor.leak_mode, self.leaky) | np.zeros_like(self.leaky)
        channels = np.full(len(leaky), -1, np.int32)
        channels[self.inputs] = np.arange(len(self.inputs))
        ends = (channels, self.outputs.copy())
        rules = (float(processor.min_potential), int(processor.fire_like_ravens))
        return (self.sources[order], self.targets[order], leaky, *ends, *rules)

    @cached_property
    def _fan_in(self) -> int:
        return int(np.bincount(self.targets, minlength=1).max())

    def _wire(self, hurt: _Damaged, whole: int, lane: type) -> tuple[np.ndarray, np.ndarray]:
        values = tuple(rows[0] for rows in hurt.values)
        return kernel.wire(self._layout, values, hurt.effects[0], whole, np.empty(0, lane))

    def _reach_of(self, values: tuple[np.ndarray, ...]) -> tuple[float, bool]:
        """A bound on any charge but for inputs, and whether every charge is a whole number."""
        weights, _, _, levels = values
        floor = self.processor.min_potential
        # Between steps a charge lies between the floor and the threshold; a step adds each synapse once.
        bound = max(-floor, np.abs(levels).max()) + self._fan_in * np.abs(weights).max(initial=0)
        return float(bound), self.processor.discrete and floor % 1 == 0 and not any(
            w % 1 for w in self.processor.weights
        )

    @staticmethod
    def _lane(packed: Packed, length: int, reach: tuple[float, bool]) -> type:
        return lane_type(max(reach[0] + packed.largest, length), reach[1] and packed.whole)

    def _damaged(self, damages: Sequence[Damage]) -> _Damaged:
        sites, count = self.sites, len(damages)
        touched = {edit.group for damage in damages for edit in damage.edits}
        kinds = {sites[name].kind for name in touched}

        def rows(clean: np.ndarray, kind: str) -> np.ndarray:
            return np.repeat(clean[None], count if kind in kinds else 1, axis=0)

        weights, delays = rows(self.weights, "synapse"), rows(self.delays, "delay")
        alive, thresholds = (
            rows(np.ones(len(self.weights), np.bool_), "synapse"),
            rows(self.thresholds, "threshold"),
        )
        effects = np.zeros((count, len(self.thresholds) if "neuron" in kinds else 0), kernel.EFFECT)
        altered = np.zeros(count, np.int64)
        for row, damage in enumerate(damages):
            for name, edits in damage.by_group().items():
                group = sites[name]
                for edit in edits:
                    if group.kind == "neuron":
                        altered[row] += self._set_effect(effects[row], edit, group)
                    elif group.kind == "threshold":
                        values = thresholds[row, self.members[group.role]]
                        altered[row] += apply_edit(values, edit, group)
                        thresholds[row, self.members[group.role]] = values
                    else:
                        altered[row] += apply_edit(
                            (delays if group.kind == "delay" else weights)[row], edit, group
                        )
                        if edit.operation == "remove":
                            alive[row][edit.index] = False
        if "delay" in kinds:
            delays = delays.clip(1, self.processor.max_delay)
        synapses = (
            rows.take(self._order, axis=1) for rows in (self.processor.delivered(weights), delays, alive)
        )
        return _Damaged((*synapses, self.processor.firing_levels(thresholds)), effects, altered)

    def _set_effect(self, effects: np.ndarray, edit: Edit, group: Group) -> int:
        neurons = self.members[group.role][edit.index]
        if edit.operation == "drop":
            effects["drop"][neurons] = 1 - (1 - effects["drop"][neurons]) * (1 - np.asarray(edit.operand))
            effects["drop_key"][neurons] = edit.key
        elif edit.operation == "random":
            effects["force"][neurons], effects["force_key"][neurons] = kernel.RANDOM, edit.key
        else:
            fires = forced_outputs(edit, group, np.arange(1))[0] > 0
            effects["force"][neurons] = np.where(fires, kernel.SATURATED, kernel.SILENT)
        return count_of(edit.index)

    def _run_in_full(
        self,
        packed: Packed,
        length: int,
        damage: Damage,
        raster: bool = False,
        charges: bool = False,
        state: State | bool = False,
    ) -> Run:
        """Simulate every neuron, one stretch of steps for each window of the damage."""
        if state and packed.masks.shape[1] > length:
            raise InputError("some input spikes come after the last step. Give those to the next run.")
        blocks, neurons = len(packed.masks), len(self.thresholds)
        stretches = [
            (span, self._damaged([Damage(tuple(edit for edit in damage.edits if edit.holds_at(span[0])))]))
            for span in spans(damage.edits, length)
        ] or [((0, 0), self._damaged([Damage()]))]
        longest = max(int(hurt.values[1].max(initial=1)) for _, hurt in stretches)
        longest = max(longest, int(self.delays.max(initial=1)) + 1)
        limits.check_limit(
            "neurons × the longest delay", neurons * longest / 2, limits.NEURON_STEPS_IN_FLIGHT
        )
        limits.check_limit(
            "the raster's size in bytes", raster * packed.samples * length * neurons, limits.ARRAY_BYTES
        )
        reaches = [self._reach_of(hurt.values) for _, hurt in stretches]
        # Charge built up under one stretch's threshold meets another stretch's weights.
        lane = self._lane(packed, length, (2 * max(reach[0] for reach in reaches), reaches[0][1]))
        lane = np.float64 if state else lane
        plans = [self._wire(hurt, longest, lane) for _, hurt in stretches]
        fresh = State(
            np.zeros((blocks, neurons * LANES), lane),
            np.zeros((blocks, kernel.ring_words(plans[0][0])), np.uint64),
            0,
        )
        if isinstance(state, State):
            if state.charges.shape != fresh.charges.shape or state.ring.shape != fresh.ring.shape:
                raise InputError("this state comes from another network or another number of samples.")
            fresh = State(state.charges.astype(lane), state.ring.astype(np.uint64), int(state.time))
        counts = np.zeros((blocks, len(self.outputs) * LANES), lane)
        spikes = np.zeros((blocks, raster * length * neurons * 2), np.uint64)
        shown = fresh.charges.copy()
        arrays = (fresh.charges, fresh.ring, counts, spikes, shown)

        def run_blocks(*bounds: int) -> None:
            for (span, hurt), plan in zip(stretches, plans, strict=True):
                timing = (*span, fresh.time)
                kernel.resume_plan(
                    *plan, packed.masks, packed.amounts_as(lane), timing, hurt.effects[0], arrays, bounds
                )

        threads.spread(run_blocks, blocks)

        def by_sample(lanes: np.ndarray, *shape: int) -> np.ndarray:
            return np.moveaxis(lanes.reshape(blocks, *shape, LANES), -1, 1).reshape(blocks * LANES, *shape)[
                : packed.samples
            ]

        fired = np.unpackbits(spikes.view(np.uint8), bitorder="little").view(np.bool_)
        return Run(
            by_sample(counts, len(self.outputs)).astype(np.int32),
            by_sample(fired, length, neurons) if raster else None,
            by_sample(shown, neurons).astype(np.float64) if charges else None,
            fresh._replace(time=fresh.time + length) if state else None,
        )


def _of_blocks(amounts: np.ndarray, packed: Packed, start: int) -> np.ndarray:
    return amounts if len(amounts) == 1 else amounts[start * (len(amounts) // len(packed.masks)) :]
