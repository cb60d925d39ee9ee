"""The fault that a network is trained against."""

from dataclasses import dataclass

import numpy as np

from unscathed.faults.base import Fault, as_fault
from unscathed.faults.damage import Damage
from unscathed.faults.sites import Sites
from unscathed.support.errors import InputError, check_number

DEFAULT_RATE = 0.3


@dataclass(frozen=True)
class Aware:
    """A trainer's `aware` setting, parsed."""

    fault: Fault
    rate: float

    @classmethod
    def parse(cls, text: "str | Aware") -> "Aware":
        """From `fault:rate`, such as "synapse-dead:0.3"."""
        if isinstance(text, Aware):
            return text
        fault, _, written = str(text).rpartition(":")
        try:
            rate = float(written)
        except ValueError:
            raise InputError(f'write aware as FAULT:RATE, such as synapse-dead:0.3, not "{text}".') from None
        check_number("the rate to train against", rate, 0, 1)
        (chosen := as_fault(fault or "synapse-dead")).check_lasts("training against a fault")
        return cls(chosen, rate)

    @property
    def synapse_death(self) -> float | None:
        """The share of synapses that die, if the fault does nothing else. Methods have quick ways for that case."""
        plain = self.fault.removes == "synapses" and not self.fault.window
        return min(1.0, self.rate * self.fault.share) if plain else None

    def draw(self, sites: Sites, rng: np.random.Generator, n: int = 1) -> list[Damage]:
        return self.fault.draw(sites, self.rate, rng, n)

    def draw_around(self, sites: Sites, rng: np.random.Generator, n: int = 1) -> list[Damage]:
        """Damages at rates from 0 to twice ours, so that the network stays good on a sound chip too."""
        rates = rng.uniform(0, min(2 * self.rate, (1 + self.rate) / 2), n)
        return [self.fault.draw(sites, rate, rng)[0] for rate in rates]

    def __str__(self) -> str:
        return f"{self.fault}:{self.rate:g}"
