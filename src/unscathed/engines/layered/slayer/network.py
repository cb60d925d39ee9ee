"""A feed-forward network of spike-response neurons with axonal delays, as SLAYER trains them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from unscathed.data.spike_trains import SpikeTrains
from unscathed.engines.layered.slayer.kernels import Alpha, delay, fire
from unscathed.engines.network import Chain, Differentiable, Network, Outputs, chunks
from unscathed.engines.tensors import substitute
from unscathed.faults.damage import Damage, Edit, spans
from unscathed.faults.editing import count_altered, damaged
from unscathed.faults.sampling import as_indices
from unscathed.faults.signals import FORCING, edited_outputs
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.faults.storage import Float, Integer
from unscathed.support import limits
from unscathed.support.devices import check_device, computing_on
from unscathed.support.errors import InputError, check_count, check_number

# A group's values under each list of edits, stacked. Training passes one that lets gradients through.
Under = Callable[[Group, Sequence[Sequence[Edit]]], torch.Tensor]

# Signals are cut and stacked to about this many numbers, which stay in a core's cache.
_SIGNAL = 2**18
_KEPT_NUMBERS = 2**26


@dataclass(frozen=True)
class SpikeResponse:
    """u = W(ε ∗ s_in) + ν ∗ s_out, and the neuron fires where u ≥ θ. Times are in the unit of `step`.

    ε(t) = (t/τs)·e^(1 − t/τs) and ν(t) = −refractory·θ·(t/τr)·e^(1 − t/τr). Each ends before its first sample
    after the peak that is below its cut. The slope of a spike is taken to be
    ρ = scale_rho/(tau_rho·θ)·exp(−|u − θ|/(tau_rho·θ)).
    """

    threshold: float = 10.0
    tau_response: float = 10.0
    tau_refractory: float = 1.0
    refractory: float = 2.0
    step: float = 1.0
    response_cut: float = 0.0
    refractory_cut: float = 0.0
    tau_rho: float = 1.0
    scale_rho: float = 1.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            check_number(name, value, 0 if name == "refractory" or name.endswith("_cut") else 1e-6, 1_000_000)

    def kernels(self, steps: int) -> tuple[Alpha, Alpha]:
        """ε and ν."""
        depth = -self.refractory * self.threshold
        return (
            Alpha.of(1.0, self.tau_response / self.step, self.response_cut, steps),
            Alpha.of(depth, self.tau_refractory / self.step, self.refractory_cut, steps),
        )

    @property
    def surrogate(self) -> tuple[float, float]:
        width = self.tau_rho * self.threshold
        return self.step * self.scale_rho / width, width


@dataclass(eq=False)
class Trains:
    """Input spikes, which are spread over the steps a few rows at a time."""

    spikes: SpikeTrains | np.ndarray
    steps: int
    device: str
    kept: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.spikes)

    def signal(self, rows: np.ndarray) -> torch.Tensor:
        """`[part, input, step, sample]` for the samples `rows[part, sample]`."""
        if isinstance(self.spikes, SpikeTrains):
            counts = torch.from_numpy(self.spikes.counts[rows].transpose(0, 2, 1).astype(np.float32, order="C"))
            number, between = np.divmod(np.arange(self.steps), self.spikes.gap)
            needed = torch.from_numpy(np.where(between, 256, number).astype(np.float32)).to(self.device)
            return (counts.to(self.device)[:, :, None] - needed[:, None]).clamp_(0, 1)
        given = torch.from_numpy(self.spikes[rows]).to(self.device).permute(0, 3, 2, 1)
        return torch.nn.functional.pad(given, (0, 0, 0, self.steps - given.shape[2])).contiguous()

    def blocks(self, width: int) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Runs of rows with their signal, for a network whose widest layer is `width`."""
        parts = -(-len(self) // max(64, 4 * _SIGNAL // (width * self.steps)))
        for start, stop in pairwise(len(self) * part // parts for part in range(parts + 1)):
            rows = np.arange(start, stop)[None]
            signal = self.kept[start, stop] if (start, stop) in self.kept else self.signal(rows)
            if signal[..., 0].numel() * stop <= _KEPT_NUMBERS:
                self.kept[start, stop] = signal
            yield rows, signal


@dataclass(frozen=True, eq=False)
class SlayerNetwork(Network):
    """Layer k has `weights[k][target, source]`, and `delays[k][source]` in whole steps.

    Its outputs are the last layer's spike counts over `steps` steps.
    """

    engine = "layered"

    weights: tuple[np.ndarray, ...]
    delays: tuple[np.ndarray, ...]
    neuron: SpikeResponse = field(default_factory=SpikeResponse)
    steps: int = 100

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 2, limits.STEPS)
        weights = tuple(np.array(each, np.float32, order="C") for each in self.weights)
        if not weights or any(w.ndim != 2 or not w.size or not np.isfinite(w).all() for w in weights):
            raise InputError("each layer's weights must be a finite matrix.")
        if any(len(first) != second.shape[1] for first, second in pairwise(weights)):
            raise InputError(f"layers of shapes {[w.shape for w in weights]} do not follow each other.")
        delays = tuple(map(np.asarray, self.delays))
        if [d.shape for d in delays] != [w.shape[1:] for w in weights] or any(
            np.any(d % 1 != 0) or d.min() < 0 or d.max() >= self.steps for d in delays
        ):
            raise InputError(f"each layer needs a whole delay from 0 to {self.steps - 1} for each source.")
        if not isinstance(self.neuron, SpikeResponse):
            raise InputError("the neuron must be a SpikeResponse.")
        widest = max(max(w.shape) for w in weights)
        limits.check_limit("the widest layer × the steps", widest * self.steps, limits.LAYER_WIDTH)
        object.__setattr__(self, "weights", weights)
        object.__setattr__(self, "delays", tuple(d.astype(np.int32) for d in delays))

    @property
    def layers(self) -> list[str]:
        return [f"fc{number + 1}" for number in range(len(self.weights))]

    @cached_property
    def sites(self) -> Sites:
        def neurons(name: str, count: int, role: str) -> Group:
            return Group(name, Kind.NEURON, np.ones(count), Integer(0, 1), role, spiking=True, timed=True)

        groups = [neurons("input", self.input_width, "input")]
        for name, weights, delays in zip(self.layers, self.weights, self.delays, strict=True):
            role = "output" if name == self.layers[-1] else "hidden"
            thresholds = np.full(len(weights), self.neuron.threshold, np.float32)
            groups += [
                Group(f"{name}.weight", Kind.SYNAPSE, weights, Float(), timed=True),
                Group(f"{name}.delay", Kind.DELAY, delays, Integer(0, self.steps - 1), timed=True),
                neurons(name, len(weights), role),
                Group(f"{name}.threshold", Kind.THRESHOLD, thresholds, Float(), role, timed=True),
            ]
        return Sites(groups)

    def with_values(self, values: Mapping[str, np.ndarray]) -> "SlayerNetwork":
        """This network with other weights or delays, by the name of their group."""
        for name in values:
            if self.sites[name].kind not in (Kind.SYNAPSE, Kind.DELAY):
                raise InputError(f'only weights and delays can be replaced, not "{name}".')

        def arrays(part: str) -> tuple[np.ndarray, ...]:
            groups = (self.sites[f"{layer}.{part}"] for layer in self.layers)
            return tuple(np.reshape(values.get(g.name, g.values), g.shape) for g in groups)

        return replace(self, weights=arrays("weight"), delays=arrays("delay"))

    def differentiable(self, inputs: Trains) -> Differentiable:
        def forward(rows: np.ndarray, values: Mapping[str, torch.Tensor], damage: Damage) -> torch.Tensor:
            def under(group: Group, _: Any) -> torch.Tensor:
                return values[group.name].view(1, *group.shape)

            return self.propagate(inputs.signal(rows[None]), rows[None], [damage.by_group()], under)[-1][0].sum(dim=1).T

        return Differentiable([group for group in self.sites if group.kind in (Kind.SYNAPSE, Kind.DELAY)], forward)

    def chains(self, inputs: Any = None) -> list[Chain]:
        """The hidden layers, all of which can be reordered. A neuron takes its axon's delay along."""
        return [Chain([f"{a}.weight", f"{b}.delay"], [f"{b}.weight"], a) for a, b in pairwise(self.layers)]

    @property
    def work(self) -> float:
        return float(self.steps * sum(w.size + 40 * len(w) for w in self.weights))

    @property
    def input_width(self) -> int:
        return self.weights[0].shape[1]

    @property
    def output_width(self) -> int:
        return len(self.weights[-1])

    @property
    def settings(self) -> dict[str, Any]:
        return {"steps": self.steps, **asdict(self.neuron)}

    def input_spikes(self, inputs: Trains) -> float:
        spikes = inputs.spikes.counts if isinstance(inputs.spikes, SpikeTrains) else inputs.spikes
        return float(spikes.sum(dtype=np.float64)) / len(inputs)

    def prepare(self, inputs: Any, *, device: str = "cpu") -> Trains:
        """Takes an encoder's trains, or `spikes[sample, step, input]`."""
        check_device(device)
        if isinstance(inputs, SpikeTrains):
            shape: tuple[int, ...] = (len(inputs), inputs.steps, inputs.counts.shape[1])
        else:
            inputs = np.asarray(inputs, np.float32)
            shape = inputs.shape
            if not np.isfinite(inputs).all():
                raise InputError("input spikes must be finite.")
        if len(shape) != 3 or not shape[0] or shape[1] > self.steps or shape[2] != self.input_width:
            raise InputError(
                f"this network takes spikes of shape (samples, at most {self.steps} steps, "
                f"{self.input_width} inputs), not {shape}."
            )
        return Trains(inputs, self.steps, device)

    def evaluate(self, inputs: Trains, damages: Sequence[Damage]) -> Iterator[Outputs]:
        widest = max(max(w.shape) for w in self.weights)
        stack = max(1, _SIGNAL // (max(map(len, self.weights)) * self.steps * len(inputs)))
        for batch in chunks(damages, 4 * len(inputs) * self.output_width):
            edits = [damage.by_group() for damage in batch]
            counts = np.empty((len(batch), len(inputs), self.output_width), np.float32)
            for rows, signal in inputs.blocks(widest):
                for start in range(0, len(batch), stack):
                    with computing_on(inputs.device):
                        spikes = self.propagate(signal, rows, edits[start : start + stack])[-1]
                    counts[start : start + stack, rows[0]] = spikes.sum(dim=2).mT.cpu().numpy()
            altered = [sum(count_altered(self.sites[n], each[n]) for n in each) for each in edits]
            yield Outputs(counts, np.array(altered))

    def run(self, spikes: Any, *, damage: Damage | None = None) -> dict[str, np.ndarray]:
        """Each layer's spikes by name, shape (samples, steps, neurons), for what `prepare` takes or gives."""
        inputs = spikes if isinstance(spikes, Trains) else self.prepare(spikes)
        damage = damage or Damage()
        damage.check(self.sites)
        blocks = inputs.blocks(max(max(w.shape) for w in self.weights))
        found = [[s[0].bool() for s in self.propagate(x, rows, [damage.by_group()])] for rows, x in blocks]
        return {
            name: torch.cat(parts, dim=2).permute(2, 1, 0).cpu().numpy()
            for name, parts in zip(self.layers, zip(*found, strict=True), strict=True)
        }

    @cached_property
    def _kernels(self) -> tuple[Alpha, Alpha]:
        return self.neuron.kernels(self.steps)

    def propagate(
        self,
        signal: torch.Tensor,
        rows: np.ndarray,
        damages: Sequence[Mapping[str, Sequence[Edit]]],
        under: Under | None = None,
    ) -> list[torch.Tensor]:
        """Each layer's `spikes[damage, neuron, step, sample]`: the pass that evaluation and training share.

        `signal` and `rows` are as in `Trains.signal`, with one part for all damages or one for each. An
        array that no damage has touched keeps a first axis of 1. A window on weights or delays holds for
        the spikes that are sent within it.
        """

        def edits(*names: str) -> list[Edit]:
            return [edit for damage in damages for name in names for edit in damage.get(name, ())]

        def values(name: str, step: int, source: Under) -> torch.Tensor:
            holding = [[edit for edit in damage.get(name, ()) if edit.holds_at(step)] for damage in damages]
            return source(self.sites[name], holding if any(holding) else [[]])

        spikes = _damaged_spikes(signal, self.sites["input"], [d.get("input", ()) for d in damages], rows)
        layers = []
        for name in self.layers:
            weight, late, threshold = f"{name}.weight", f"{name}.delay", f"{name}.threshold"
            currents = []
            for start, stop in spans(edits(weight, late), self.steps):
                sent = spikes
                if stop - start < self.steps:
                    sent = torch.nn.functional.pad(spikes[:, :, start:stop], (0, 0, start, self.steps - stop))
                arriving = delay(sent, values(late, start, under or _stored))
                currents.append(_weighted(values(weight, start, under or _stored).to(sent.device), arriving))
            current = sum(currents[1:], currents[0])
            stack = len(damages) if edits(threshold) else 1
            levels = np.empty((stack, current.shape[1], self.steps), np.float32)
            for start, stop in spans(edits(threshold), self.steps):
                levels[:, :, start:stop] = values(threshold, start, _stored).numpy()[:, :, None]
            current = current.expand(max(stack, len(current)), -1, -1, -1)
            spikes = fire(current, levels, self._kernels, self.neuron.surrogate)
            spikes = _damaged_spikes(spikes, self.sites[name], [d.get(name, ()) for d in damages], rows)
            layers.append(spikes)
        return layers


def _stored(group: Group, edits: Sequence[Sequence[Edit]]) -> torch.Tensor:
    return torch.from_numpy(np.stack([damaged(group, each) for each in edits])).view(-1, *group.shape)


def _weighted(weights: torch.Tensor, spikes: torch.Tensor) -> torch.Tensor:
    flat = spikes.flatten(2)
    current = weights.flatten(0, 1) @ flat[0] if len(flat) == 1 else weights.expand(len(flat), -1, -1) @ flat
    return current.view(-1, weights.shape[1], *spikes.shape[2:])


def _damaged_spikes(
    spikes: torch.Tensor, group: Group, edits: Sequence[Sequence[Edit]], rows: np.ndarray
) -> torch.Tensor:
    """Neuron edits on whole spike trains. They act on the axon: the neuron itself goes on as before."""
    if not any(edits):
        return spikes
    sent = np.array(spikes.detach().cpu().expand(len(edits), -1, -1, -1).numpy(), order="C")
    slope = np.ones_like(sent) if spikes.requires_grad else None
    for place, each in enumerate(edits):
        samples = rows[place % len(rows)]
        for edit in each:
            index, window = as_indices(edit.index), slice(*edit.window or (None,))
            if edit.operation != "drop":
                old = sent[place][index[:0] if edit.operation in FORCING else index, window]
                sent[place][index, window] = edited_outputs(old.T, edit, group, samples).T
                if slope is not None and edit.operation in FORCING:
                    slope[place][index, window] = 0
            elif steps := range(sent.shape[2])[window]:
                spike, edit = np.ones((1, 1), np.float32), replace(edit, index=index)
                passed = np.transpose([edited_outputs(spike, edit, group, samples, step) for step in steps], (2, 0, 1))
                for array in (sent,) if slope is None else (sent, slope):
                    array[place][index, window] *= passed
    slopes = None if slope is None else torch.from_numpy(slope).to(spikes.device)
    return substitute(spikes, torch.from_numpy(sent).to(spikes.device), slopes)
