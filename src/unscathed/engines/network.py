"""What the three engines have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from unscathed.engines.single_faults import Effects, Scorer, one_by_one
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group, Sites


class Outputs(NamedTuple):
    """Raw `values[damage, sample, output]`, and how many sites each damage `altered`."""

    values: np.ndarray
    altered: np.ndarray


class Size(NamedTuple):
    neurons: int
    synapses: int
    input_neurons: int


class Chain(NamedTuple):
    """Reordering a hidden layer's neurons or channels leaves the function as it is, if these groups follow.

    `rows` follow along axis 0, and `columns` along axis 1. After a flatten, a channel is a block of columns.
    """

    rows: list[str]
    columns: list[str]


class Network(ABC):
    """An immutable network that lists its sites and evaluates batches of damages."""

    engine: ClassVar[str]

    @property
    @abstractmethod
    def sites(self) -> Sites:
        """The sites that are known without data."""

    def sites_on(self, inputs: Any) -> Sites:
        """All sites. A module's neurons show only when it runs, on `inputs` from `prepare`."""
        return self.sites

    @abstractmethod
    def prepare(self, inputs: Any, *, device: str = "cpu") -> Any:
        """Put a batch of samples in the form that the engine reads, once for many evaluations."""

    @abstractmethod
    def evaluate(self, inputs: Any, damages: Sequence[Damage]) -> Iterator[Outputs]:
        """The outputs under each damage, in order, in chunks of bounded size."""

    def scan(self, inputs: Any, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        """The effect of each variant on each of its sites, alone. The variants share one ascending index.

        Engines override this with shortcuts that give the same answer. One scan calls it for many blocks
        of sites, so what they keep of the undamaged run belongs with `inputs`.
        """
        return one_by_one(lambda damages: self.evaluate(inputs, damages), variants, scorer)

    @abstractmethod
    def with_values(self, values: Mapping[str, np.ndarray]) -> "Network":
        """This network with other stored weights in the groups named."""

    def chains(self, inputs: Any) -> list[Chain]:
        """The hidden layers that can be reordered."""
        return []

    @abstractmethod
    def size(self, inputs: Any = None) -> Size:
        """How large the network is. A module needs prepared `inputs` to count its neurons."""

    @property
    @abstractmethod
    def work(self) -> float:
        """A rough count of the operations that one sample takes, for cutting work into tasks."""

    @property
    def input_width(self) -> int | None:
        return None

    @property
    def output_width(self) -> int | None:
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """What besides its sites fixes the network's behaviour."""
        return {}

    def input_spikes(self, inputs: Any) -> float | None:
        """The mean number of spikes that go in for a sample, where inputs are spikes."""
        return None

    def respond(self, inputs: Any, damage: Damage | None = None) -> np.ndarray:
        """Raw outputs, shape (samples, outputs), for prepared inputs and one damage."""
        (chunk,) = self.evaluate(inputs, [damage or Damage()])
        return chunk.values[0]


def chunks(damages: Sequence[Damage], bytes_each: int) -> Iterator[Sequence[Damage]]:
    """Runs of damages that take about 32 MB together."""
    size = max(1, 2**25 // max(1, bytes_each))
    return (damages[start : start + size] for start in range(0, len(damages), size))
