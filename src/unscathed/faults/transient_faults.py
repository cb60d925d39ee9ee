"""Faults that flip a bit of a value in flight, in one inference."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import ClassVar

import numpy as np

from unscathed.faults.base import Fault, Keys
from unscathed.faults.bit_faults import BitFault
from unscathed.faults.damage import Damage
from unscathed.faults.edit import Edit, Upsets
from unscathed.faults.sampling import subkey
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.support.errors import InputError, listing


@dataclass(frozen=True, kw_only=True)
class TransientFault(BitFault):
    """Each inference has flips of its own, which follow from the trial's key and the sample's number.

    A rate is the chance for each bit in each inference, and a count gives exactly so many flips an inference.
    """

    kinds: ClassVar[tuple[Kind, ...]]
    operation = "xor"
    transient = True
    default_rates = (0.0, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window:
            raise InputError(f'fault "{self.name}" hits any step of an inference, so it takes no window.')

    def fits(self, group: Group) -> bool:
        return group.kind in self.kinds and self.size(group) > 0

    def by_default(self, group: Group) -> bool:
        return group.role in ("hidden", "output")

    def groups(self, sites: Sites) -> list[Group]:
        if not self.eligible(sites) and (narrow := replace(self, bits=None).eligible(sites)):
            highest = max(group.storage.bits for group in narrow) - 1
            raise InputError(f'fault "{self}" names no bit that these values have. Choose bits from 0 to {highest}.')
        return super().groups(sites)

    def size(self, group: Group) -> int:
        return group.in_flight * len(self.positions(group))

    def from_keys(self, sites: Sites, rate: float, keys: Keys, count: int | None = None) -> list[Damage]:
        groups = self.groups(sites)
        *starts, total = accumulate(map(self.size, groups), initial=0)
        count = None if count is None else self._own_count(count, total)
        rate = min(1.0, rate * self.share) if count is None else count / total
        exact, expected = self.count == "exact" or count is not None, round(rate * total)
        damages = []
        for key in keys:
            edits = []
            for place, group in enumerate(groups if rate else ()):
                # Bits that flip independently can be drawn group by group, which is quicker.
                among = (starts[place], total) if exact else (0, self.size(group))
                upsets = Upsets(self.bit_positions(group), rate, exact, count, *among)
                own_key, every = int(key if exact else subkey(key, -2 - place)), np.broadcast_to(True, group.size)
                edits.append(Edit(group.name, every, "flip", upsets, key=own_key, altered=0 if place else expected))
            damages.append(Damage(tuple(edits), total, expected))
        return damages

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        if group.in_flight != group.size:
            raise InputError(
                f'one inference computes "{group.name}" {group.in_flight // group.size:,} times, and a scan cannot '
                "name one of those. Sweep it with counts=[1], or select other layers."
            )
        return super().variants(group, index)

    def scannable(self, group: Group) -> Fault:
        return self


class ActivationFlip(TransientFault):
    """A bit of a layer's output is inverted, in the format that the layer puts out."""

    name = "activation-flip"
    kind = Kind.NEURON
    kinds = (Kind.NEURON, Kind.ACTIVATION)
    needs = "layer outputs of a known format"
    remedy = (
        "It runs on integer models, and on modules whose signals are floats. Export a module that quantises its "
        "signals to ONNX, which gives their codes. The bare sums of a last layer take accumulator-flip."
    )

    def groups(self, sites: Sites) -> list[Group]:
        """A whole model's figure must not pass over hidden layers whose bits are not known."""
        groups = super().groups(sites)
        unknown = [g.name for g in sites if g.kind in self.kinds and g.role == "hidden" and not g.in_flight]
        if unknown and not sites.chosen:
            raise InputError(
                f"the outputs of {listing(unknown)} cannot be matched to inferences, as where only some samples use a "
                f'layer, so "{self.name}" cannot hit the whole model. Select the other layers with --only.'
            )
        return groups


class AccumulatorFlip(TransientFault):
    """A bit of an integer sum is inverted before the sum is requantised."""

    name = "accumulator-flip"
    kind = Kind.ACCUMULATOR
    kinds = (Kind.ACCUMULATOR,)
    needs = "integer sums"
