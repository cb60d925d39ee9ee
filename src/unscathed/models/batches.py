"""The batches of a data source, as a network's engine reads them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from unscathed.data.source import Batch, Source
from unscathed.engines.network import Network
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Sites
from unscathed.support.devices import naming_out_of_memory
from unscathed.support.errors import InputError

# Batches are cut to give at most so many outputs, and so many of the undamaged ones are kept.
_OUTPUTS, _KEPT_OUTPUTS = 2**24, 2**26


@dataclass(eq=False)
class PreparedBatch:
    """A batch with its prepared `inputs`. It `keeps` its undamaged outputs if there is room for them."""

    network: Network
    batch: Batch
    inputs: Any
    keeps: bool = True
    _kept: np.ndarray | None = None

    def undamaged(self) -> np.ndarray:
        outputs = self.outputs(Damage()) if self._kept is None else self._kept
        self._kept = outputs if self.keeps else None
        return outputs

    def outputs(self, damage: Damage) -> np.ndarray:
        outputs, samples = np.asarray(self.network.forward(self.inputs, damage)), self.batch.stop - self.batch.start
        if outputs.ndim < 2 or len(outputs) != samples:
            raise InputError(
                f"the network gives outputs of shape {outputs.shape} for {samples:,} samples. "
                "They need a row a sample, and at least one more axis."
            )
        return outputs


class PreparedBatches:
    """Data that fits in memory is prepared once. A stream is read and prepared again in each pass.

    Attributes
    ----------
    first
        The first batch's prepared inputs, once a pass has begun.
    """

    def __init__(self, network: Network, encode: Callable[[Any], Any], data: Source, device: str) -> None:
        self._network, self._encode, self._data, self._device = network, encode, data, device
        self.first: Any = None
        self._kept = None if data.streams else list(self._prepare())

    def __iter__(self) -> Iterator[PreparedBatch]:
        return self._prepare() if self._kept is None else iter(self._kept)

    def _prepare(self) -> Iterator[PreparedBatch]:
        room = _KEPT_OUTPUTS
        for batch in self._data.batches():
            whole, samples = self._one(batch), batch.stop - batch.start
            width = prod(self._network.output_shape(whole.inputs))
            size = max(1, _OUTPUTS // width)
            # A language model's outputs dwarf its inputs.
            parts = (
                whole if samples <= size else self._one(batch.part(at, at + size)) for at in range(0, samples, size)
            )
            for part in parts:
                room -= 0 if self._data.streams else width * (part.batch.stop - part.batch.start)
                part.keeps = room >= 0
                yield part

    @naming_out_of_memory()
    def _one(self, batch: Batch) -> PreparedBatch:
        network, encoded = self._network, self._encode(batch.inputs)
        if self.first is not None:
            return PreparedBatch(network, batch, network.prepare_like(self.first, encoded, device=self._device))
        self.first = network.prepare(encoded, device=self._device)
        return PreparedBatch(network, batch, self.first)

    def check_undamaged(self) -> None:
        """Let the network refuse what it does on all of the data. Only the batches that it asks for are run."""
        self._network.check_undamaged((each.inputs, each.undamaged()) for each in self)

    @cached_property
    def _merged(self) -> tuple[Sites, list[str], list[str]]:
        merged = self._merge()
        # A layer that only later batches use, such as an expert, is known to the earlier ones the second time.
        return self._merge() if merged[1] else merged

    def _merge(self) -> tuple[Sites, list[str], list[str]]:
        found = (self._network.sites_on(each.inputs) for each in self)
        first, unsteady, uneven = next(found), [], []
        groups = {group.name: group for group in first}
        for sites in found:
            for name in dict.fromkeys([*groups, *(group.name for group in sites)]):
                if name not in groups or name not in sites or sites[name].shape != groups[name].shape:
                    unsteady.append(name)
                    groups[name] = groups.get(name) or sites[name]
                elif groups[name].kind.is_signal:
                    groups[name] = replace(groups[name], values=np.maximum(groups[name].values, sites[name].values))
                    if groups[name].in_flight != sites[name].in_flight:
                        uneven.append(name)
        return Sites(groups.values()), unsteady, uneven

    @property
    def sites(self) -> Sites:
        """All of the network's sites, with each neuron's highest output over all batches."""
        return self._merged[0]

    def check_steady(self, names: Iterable[str], transient: bool = False) -> None:
        """Refuse damage to any of these groups that is not the same in all batches."""
        unknown = [name for name in names if name not in self._network.sites]
        for name in (name for name in unknown if name in self._merged[1]):
            raise InputError(
                f'the neurons of "{name}" differ in number from batch to batch, so a fault cannot name one. '
                "Pad all batches to one length, or select other groups."
            )
        for name in (name for name in unknown if transient and name in self._merged[2]):
            raise InputError(
                f'"{name}" computes more values for some samples than for others, so the bits exposed have no one '
                "number. Pad all batches to one length, or select other groups."
            )

    def sites_for(self, damages: list[Damage]) -> Sites:
        """`sites` or, where the damages hit only stored values that are known without data, just those."""
        known = self._network.sites
        edits = (edit for damage in damages for edit in damage.edits)
        stored = all(e.group in known and not (known[e.group].kind.is_signal or e.window) for e in edits)
        return known if stored else self.sites

    def met_by(self, damages: list[Damage], start: int, stop: int) -> list[Damage]:
        """Logical damages as the batch of the samples from `start` to `stop` meets them."""
        if stop - start == len(self._data):
            return damages
        sites = self.sites_for(damages)
        names = {edit.group for damage in damages for edit in damage.edits}
        self.check_steady(names, any(damage.is_transient for damage in damages))
        return [damage.for_batch(start, sites) for damage in damages]
