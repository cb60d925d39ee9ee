"""The network contract, which every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any, ClassVar, NamedTuple

import numpy as np

from unscathed.engines.single_faults import Effects, Scorer, one_by_one
from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.support.errors import InputError
from unscathed.support.identity import digest


class MissingAbilityError(InputError, NotImplementedError):
    """A network was asked for something optional that it does not define."""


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
    # The group of the layer's own neurons, if faults can hit them.
    neurons: str | None = None


class Differentiable(NamedTuple):
    """A network on some prepared inputs, as a function of its weights that torch can differentiate.

    Attributes
    ----------
    groups
        The groups that can be trained.
    forward
        `forward(rows, values, damage)` gives the outputs, shape (len(rows), ...), for these rows of the inputs.
        `values` holds a flat tensor for each of the `groups`: what the chip stores there, in the units of
        `Group.values` and already damaged. `damage` holds the edits of all other groups.
    """

    groups: list[Group]
    forward: Callable[[np.ndarray, Mapping[str, Any], Damage], Any]


class _WatchedEdits(tuple):
    """Edits that know whether they have been gone through."""

    read = False

    def __iter__(self) -> Iterator[Edit]:
        self.read = True
        return super().__iter__()


class Network(ABC):
    """An immutable network that lists its sites, and gives its outputs for a batch of samples under damage.

    A subclass defines `sites`, and `forward` or, to run many damages at once, `evaluate`. With that it can be swept
    and scanned. Every other method has a default, and is overridden to be quicker or to gain an ability.
    """

    # The name that `unscathed info` shows.
    engine: ClassVar[str] = "own"
    # Whether evaluating releases the GIL and keeps no state, so that threads can run trials side by side.
    thread_safe: ClassVar[bool] = False
    # Whether a scan ranks faults by the answers that they change. That suits coarse outputs, whose near ties turn
    # right as often as wrong.
    ranks_by_changed: ClassVar[bool] = False
    # The most that one step of retraining by descent may move a weight, in the units of `Group.values`.
    largest_step: ClassVar[float] = np.inf

    def __init_subclass__(cls) -> None:
        # A subclass's `sites` may give a plain list of groups.
        declared = vars(cls).get("sites")
        if isinstance(declared, property | cached_property):
            get: Any = declared.fget if isinstance(declared, property) else declared.func
            sites: Any = type(declared)(wraps(get)(lambda self: Sites.of(get(self))))
            cls.sites = sites  # type: ignore[method-assign]
            sites.__set_name__(cls, "sites")
        elif declared is not None:
            raise InputError(f"{cls.__name__}.sites must be a property. Put @property above it.")

    @property
    @abstractmethod
    def sites(self) -> Sites:
        """The sites that are known without data. A subclass may return a list of `Group`s."""

    @property
    def guesses_sites(self) -> bool:
        """Whether `sites` is only a guess, until the network has run on data."""
        return False

    def sites_on(self, inputs: Any) -> Sites:
        """All sites. A module's neurons show only when it runs, on `inputs` from `prepare`."""
        return self.sites

    def left_out(self, inputs: Any = None) -> dict[str, str]:
        """Each tensor or layer that no fault can hit, with the reason. A module needs prepared `inputs` to tell."""
        return {}

    def missed(self, inputs: Any) -> dict[Group, str]:
        """What a user would expect faults to hit, and they do not: a stand-in for each such group, with the reason."""
        return {}

    def prepare(self, inputs: Any, *, device: str = "cpu") -> Any:
        """Put a batch of samples in the form that the engine reads, once for many evaluations."""
        return inputs

    def prepare_like(self, first: Any, inputs: Any, *, device: str = "cpu") -> Any:
        """`prepare` for a further batch of the same data. It may share what no sample changes with the `first`."""
        return self.prepare(inputs, device=device)

    def forward(self, inputs: Any, damage: Damage) -> np.ndarray:
        """The outputs for prepared inputs under one damage, shape (samples, ...).

        Read each group's stored values with `damage.values(group)`, and pass what each group of neurons computes
        through `damage.outputs(group, signals)`.
        """
        if type(self).evaluate is Network.evaluate:
            raise InputError(f"{type(self).__name__} must define forward(inputs, damage), or evaluate.")
        (chunk,) = self.evaluate(inputs, [damage])
        return chunk.values[0]

    def evaluate(self, inputs: Any, damages: Sequence[Damage]) -> Iterator[Outputs]:
        """The outputs under each damage, in order, in chunks of bounded size."""
        for damage in damages:
            # Finding the neurons can take a run of its own, which damage to known sites does without.
            sites = self.sites if all(edit.group in self.sites for edit in damage.edits) else self.sites_on(inputs)
            watched = replace(damage, edits=(edits := _WatchedEdits(damage.edits)))
            watched.asked = set()
            outputs = np.asarray(self.forward(inputs, watched))
            # A network that asks for no group at all may read the edits its own way.
            if (watched.asked or not edits.read) and (
                missed := [e.group for e in damage.edits if e.group not in watched.asked]
            ):
                raise InputError(
                    f'{type(self).__name__}.forward never applies the damage to "{missed[0]}", so faults there would '
                    "seem to do nothing. In every call, pass each group to damage.values or damage.outputs."
                )
            if not vars(self).get("_repeats"):
                self._check_repeats(inputs, damage, outputs.copy())
            yield Outputs(outputs[None], np.array([damage.altered(sites)]))

    def _check_repeats(self, inputs: Any, damage: Damage, outputs: np.ndarray) -> None:
        room = 1e-5 * np.abs(np.nan_to_num(outputs * 1.0, posinf=0, neginf=0)).max()
        if not np.allclose(self.forward(inputs, damage), outputs, 1e-4, room, equal_nan=True):
            raise InputError(
                f"{type(self).__name__}.forward gives other outputs when it is called again, which would look like "
                "a fault. It must keep no state, leave its inputs as they are, and seed its random numbers."
            )
        vars(self)["_repeats"] = True

    def respond(self, inputs: Any, damage: Damage | None = None) -> np.ndarray:
        """`forward`, undamaged by default."""
        return self.forward(inputs, damage or Damage())

    def check_undamaged(self, runs: Iterable[tuple[Any, np.ndarray]]) -> None:  # noqa: B027
        """Refuse undamaged behaviour that shows a wrong setting. `runs` gives each batch's inputs and outputs."""

    def fingerprint(self) -> str:
        """A hash that is the same for networks that compute the same from the same numbers."""
        parts = (part for g in self.sites for part in (g.name, str(g.storage), g.values, *(g.grid or ())))
        return digest(type(self).__qualname__, self.settings, *parts)

    @property
    def settings(self) -> dict[str, Any]:
        """What besides its sites fixes the network's behaviour."""
        return {}

    def size(self, inputs: Any = None) -> Size:
        """How large the network is. A module needs prepared `inputs` to count its neurons."""
        width = self.input_width or 0
        neurons = sum(g.size for g in self.sites if g.kind is Kind.NEURON and not (width and g.role == "input"))
        return Size(width + neurons, sum(group.size for group in self.sites.synapses()), width)

    @property
    def work(self) -> float:
        """A rough count of the operations that one sample takes, for cutting work into tasks."""
        return float(self.size().synapses)

    @property
    def weight_count(self) -> int:
        """About how many weights a damage is drawn over. Like `work`, it is the same before and after any run."""
        return sum(group.size for group in self.sites.synapses())

    @property
    def input_width(self) -> int | None:
        return None

    @property
    def output_width(self) -> int | None:
        return None

    def output_shape(self, inputs: Any) -> tuple[int, ...]:
        """The shape of one sample's outputs on prepared inputs, if that is known without running them all."""
        return (self.output_width or 1,)

    def input_spikes(self, inputs: Any) -> float | None:
        """The mean number of spikes that go in for a sample, where inputs are spikes."""
        return None

    # The abilities below are optional. Each default says that the network lacks it.

    def scan(self, inputs: Any, group: Group, variants: Sequence[Edit], scorer: Scorer) -> Effects:
        """The effect of each variant on each of its sites, alone. The variants share one ascending index.

        Engines override this with shortcuts that give the same answer. One scan calls it for many blocks
        of sites, so what they keep of the undamaged run belongs with `inputs`.
        """
        return one_by_one(lambda damages: self.evaluate(inputs, damages), variants, scorer)

    def scan_overhead(self, inputs: Any) -> float:
        """What each fault of a scan costs besides its arithmetic, in the units of `work`."""
        return 0.0

    def with_values(self, values: Mapping[str, np.ndarray]) -> "Network":
        """This network with other stored values in the groups named. `repair` needs it, and `protect` gains by it."""
        raise MissingAbilityError(
            f"this needs a network whose stored values can be replaced. Give {type(self).__name__} a method "
            "with_values(values), which returns a copy that holds them."
        )

    def value_ranges(self) -> dict[str, tuple[float, float]]:
        """For retraining without gradients: the groups that a search may change, each with its lowest and highest.

        Ends of type `int` say that the group holds only whole numbers, whatever its storage.
        """
        return {}

    def differentiable(self, inputs: Any) -> Differentiable | None:
        """For retraining by gradient descent on these prepared inputs."""
        return None

    def chains(self, inputs: Any) -> list[Chain]:
        """The hidden layers whose neurons can be reordered."""
        return []

    def reordered(self, chain: Chain, order: np.ndarray) -> "Network":
        """This network with what a chain's neurons have besides their groups, such as scales, put in this order."""
        return self

    def permuted(self, best_order: Callable[[list[Group]], np.ndarray]) -> "Network | None":
        """For a chip that keeps synapses or neurons in tables: this network with each table's entries reordered.

        `best_order(groups)` takes the groups that make up one table, with the synapses or neurons themselves first.
        It gives, for each place in the table, the entry to put there.
        """
        return None

    def clipped(self, batches: Iterable[Any]) -> "Network | None":
        """This network with its unbounded signals held to the ranges that they have on these prepared batches."""
        return None

    def tensor_file(self, header: Callable[[dict[str, Any]], dict[str, str]]) -> bytes | None:
        """For saving a network whose code no file can hold: its tensors, as the bytes of a safetensors file.

        `header` turns what else the network wants kept, as JSON values, into that file's metadata.
        """
        return None

    @property
    def diagram(self) -> dict[str, np.ndarray]:
        """For drawing a sparse network: the `sources` and `targets` of its synapses, its `inputs` and `outputs`."""
        return {}


def chunks(damages: Sequence[Damage], bytes_each: int) -> Iterator[Sequence[Damage]]:
    """Runs of damages that take about 32 MB together."""
    size = max(1, 2**25 // max(1, bytes_each))
    return (damages[start : start + size] for start in range(0, len(damages), size))
