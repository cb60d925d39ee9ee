"""The places in a network where a fault can hit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from unscathed.faults.storage import Float, Integer, Storage
from unscathed.support.errors import InputError, check_choice, listing, unknown

_ON_SIGNALS = ("remove", "set", "add", "scale", "random", "drop")
# These change bits of a value in flight: "xor" the same in every sample, "flip" those drawn for each.
IN_FLIGHT = ("xor", "flip")
BIT_OPERATIONS = ("and", "or", "xor")
_ON_VALUES = ("set", "add", "scale", "random", "noise", *BIT_OPERATIONS)
# Kernels take no half floats, and cannot add to a truth value.
_WORKED_ON_AS = {"float16": "float32", "bool": "uint8"}


class Kind(StrEnum):
    """What a site is. A member equals its name in lower case, so `"neuron"` can be given for `Kind.NEURON`."""

    SYNAPSE = auto()
    DELAY = auto()
    NEURON = auto()
    THRESHOLD = auto()
    LEAK = auto()
    # A normalising layer's running mean or variance.
    STATISTIC = auto()
    # The check bits of an error-correcting code.
    CHECK = auto()
    # A layer's output that is no neuron's, such as a pool's.
    ACTIVATION = auto()
    # An integer sum before it is requantised.
    ACCUMULATOR = auto()

    @property
    def is_signal(self) -> bool:
        """Whether such a site is a value that is computed for each sample, rather than one that is stored."""
        return self in (Kind.NEURON, Kind.ACTIVATION, Kind.ACCUMULATOR)

    @property
    def is_weight(self) -> bool:
        """Whether such a site is a weight or a bias."""
        return self is Kind.SYNAPSE

    @property
    def operations(self) -> tuple[str, ...]:
        """The operations that an edit can apply to such a site."""
        if self.is_signal:
            return (*_ON_SIGNALS, *IN_FLIGHT) if self is Kind.NEURON else IN_FLIGHT
        return ("remove", *_ON_VALUES) if self in (Kind.SYNAPSE, Kind.CHECK) else _ON_VALUES


class Axes(NamedTuple):
    """How a dense array of synapses joins neurons. All axes but that of the `target` neurons are the sources'.

    In a grouped convolution the axis `grouped` is cut into so many `groups`, each with sources and targets of its own.
    """

    target: int = 0
    groups: int = 1
    grouped: int = 0

    def by_target(self, values: np.ndarray) -> np.ndarray:
        """An array of the synapses' shape as a matrix, with a row for each target and its own sources across."""
        blocks = (np.moveaxis(block, self.target, 0) for block in np.split(values, self.groups, self.grouped))
        return np.concatenate([block.reshape(len(block), -1) for block in blocks])


@dataclass(frozen=True, eq=False)
class Group:
    """A named array of sites of one kind.

    Attributes
    ----------
    kind
        A `Kind`, or its name.
    values
        What the sites store. A neuron stores nothing; it has its highest output here.
    storage
        How a value is held. By default that follows from the type of `values`, and a spike is one bit.
    role
        "hidden" for what faults hit by default; "input", "output" or "bias" for what must be selected.
    spiking, timed
        Whether these neurons emit spikes, and whether damage here can be limited to a window of steps.
    grid
        For synapses that are not a dense array: the target and the source neuron of each.
    layer
        The layer or node that the group belongs to, where an engine needs to know that.
    spare_of
        For copies or check bits that hardware adds: the name of the network's own group that they serve.
    zero
        The code that stands for a real 0: a number, or an array that broadcasts to `values`. A removed site has it.
        One that is not whole, such as the 0.5 between the codes of ±1, needs `values` of a float type.
    axes
        For a dense array of synapses: which axis is which.
    bit_storage
        The format that bit faults see, where values are worked with in a wider `storage` than a chip keeps them in.
    lowest
        A neuron's lowest output. By default the lowest code of an integer storage, and 0 for floats.
    repeats
        How many values one inference computes for each of these signals, as for several tokens or steps. With 0, no
        transient fault can hit them. By default 1 for signals that are not `timed`, and otherwise 0.
    on_request
        Whether even a fault that goes by no role, such as spike-drop, hits these sites only if they are selected.
    """

    name: str
    kind: Kind
    values: np.ndarray
    storage: Storage = None  # type: ignore[assignment]
    role: str = "hidden"
    spiking: bool = False
    timed: bool = False
    grid: tuple[np.ndarray, np.ndarray] | None = None
    layer: str = ""
    spare_of: str | None = None
    zero: Any = 0
    axes: Axes = Axes()  # noqa: RUF009
    bit_storage: Storage | None = None
    lowest: float | None = None
    repeats: int | None = None
    on_request: bool = False
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if type(self.kind) is not Kind:
            check_choice("kind of site", self.kind, Kind)
            object.__setattr__(self, "kind", Kind(self.kind))
        if self.storage is None:
            values = np.asarray(self.values)
            object.__setattr__(self, "storage", self._usual_storage(values))
            object.__setattr__(
                self, "values", values.astype(_WORKED_ON_AS.get(values.dtype.name, values.dtype), copy=False)
            )
        if np.ndim(self.zero) or self.zero:
            object.__setattr__(self, "zero", self._checked_zero())

    def _checked_zero(self) -> Any:
        zero = np.asarray(self.zero)
        if np.broadcast_shapes(zero.shape, self.shape) != self.shape or np.any(zero.astype(self.values.dtype) != zero):
            raise InputError(f'the zero point of "{self.name}" does not fit the shape or the type of its values.')
        return zero.flat[0].item() if zero.size and np.all(zero == zero.flat[0]) else zero

    def _usual_storage(self, values: np.ndarray) -> Storage:
        dtype = values.dtype
        if dtype == np.bool_ or (self.kind.is_signal and (self.spiking or dtype.kind in "iu")):
            return Integer(0, int(values.max(initial=1)))
        if dtype.name in ("float16", "float32", "float64"):
            return Float(dtype.name)
        if dtype.kind in "iu" and dtype.itemsize < 8:
            return Integer(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        raise InputError(
            f'"{self.name}" holds {dtype}, which does not say how a chip stores it. Give it floats, or the integer '
            "type that the chip has, such as int8."
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def size(self) -> int:
        return self.values.size

    @cached_property
    def flat(self) -> np.ndarray:
        return np.ascontiguousarray(self.values).reshape(-1)

    @cached_property
    def span(self) -> tuple[float, float]:
        """The lowest and the highest value in the group."""
        return float(self.flat.min()), float(self.flat.max())

    @property
    def word(self) -> Storage:
        """The format of a site's bits."""
        return self.bit_storage or self.storage

    @cached_property
    def largest(self) -> float:
        """The largest magnitude in the group, counted from its zero point."""
        ends = self.values - self.zero.astype(np.float32) if np.ndim(self.zero) else np.subtract(self.span, self.zero)
        return float(np.abs(ends).max())

    @cached_property
    def _flat_zero(self) -> np.ndarray:
        return np.broadcast_to(self.zero.astype(self.values.dtype), self.shape).reshape(-1)

    def zero_at(self, index: Any = slice(None)) -> Any:
        """The zero point of the sites at these flat positions: one number, if it is the same for the whole group."""
        return self._flat_zero[index] if np.ndim(self.zero) else float(self.zero)

    def part(self, index: np.ndarray, **changes: Any) -> "Group":
        """The sites at these flat positions, as a group of their own."""
        return replace(self, values=self.flat[index], zero=self.zero_at(index), **changes)

    @property
    def in_flight(self) -> int:
        """How many values of this group a transient fault can hit in one inference."""
        return self.size * self.kind.is_signal * (not self.timed if self.repeats is None else self.repeats)

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The target and the source neuron of each synapse."""
        if self.grid is not None:
            return self.grid
        shape, (target, groups, grouped) = list(self.shape or (1,)), self.axes
        positions = list(np.indices(shape, sparse=True))
        shape[grouped] //= groups
        block, positions[grouped] = np.divmod(positions[grouped], shape[grouped])
        targets, sources = block * shape.pop(target) + positions.pop(target), block
        for position, length in zip(positions, shape, strict=True):
            sources = sources * length + position
        return np.broadcast_to(targets, self.shape or 1).ravel(), np.broadcast_to(sources, self.shape or 1).ravel()

    def is_named(self, pattern: str) -> bool:
        """Whether a pattern matches the group's own name. One that ends in "$" can match nothing else."""
        names = self.spare_of or self.name, self.former_name
        return any(name and _matches(name, pattern.removesuffix("$")) for name in names)

    @property
    def former_name(self) -> str | None:
        """What 0.1.0 called the leaks of an snnTorch cell. It still selects them."""
        return self.name.removesuffix("tau") + "beta" if self.kind is Kind.LEAK and self.name.endswith(".tau") else None

    def matches(self, pattern: str) -> bool:
        """A pattern names a group, or a layer that it lies under. Only the former selects a bias."""
        layers = accumulate((self.spare_of or self.name).split("."), "{}.{}".format)
        return self.is_named(pattern) or (self.role != "bias" and any(_matches(each, pattern) for each in layers))


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


class Sites:
    """A network's groups, in order. `chosen` tells that the user selected them, and `patterns` by what."""

    def __init__(self, groups: Iterable[Group], *, chosen: bool = False, patterns: Sequence[str] = ()) -> None:
        self._groups = {group.name: group for group in groups if group.size}
        self.chosen, self.patterns = chosen, patterns

    @classmethod
    def of(cls, groups: "Sites | Iterable[Group]") -> "Sites":
        """Sites as they are, or from a user's list of groups, which is checked."""
        if isinstance(groups, Sites):
            return groups
        groups = list(groups) if isinstance(groups, Iterable) else []
        if not groups or not all(isinstance(group, Group) for group in groups):
            raise InputError("a network's sites must be a list of Groups.")
        for group in groups:
            check_choice("role", group.role, ("hidden", "input", "output", "bias"))
        if len({group.name for group in groups}) < len(groups):
            raise InputError(f"each group needs a name of its own, not {listing(group.name for group in groups)}.")
        return cls(groups)

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups.values())

    def __contains__(self, name: str) -> bool:
        return name in self._groups

    def __getitem__(self, name: str) -> Group:
        if name not in self._groups:
            for group in (group for group in self if group.former_name == name):
                raise InputError(
                    f'"{name}" of version 0.1.0 is now "{group.name}", and holds τ = 1 / (1 − β) in place of β. '
                    "In a defect map, rename the group and convert its values. Run a sweep or a scan into a new folder."
                )
            raise unknown("group", name, self._groups)
        return self._groups[name]

    def __repr__(self) -> str:
        return f"Sites({listing(f'{group.name}: {group.size}' for group in self)})"

    def matching(self, only: str | Sequence[str] | None) -> "Sites":
        """The groups that match any of the glob patterns in `only`; all of them for none."""
        if not only:
            return self
        patterns = [only] if isinstance(only, str) else only
        return Sites((g for g in self if any(map(g.matches, patterns))), chosen=True, patterns=patterns)

    def select(self, only: str | Sequence[str] | None) -> "Sites":
        """Like `matching`, but it refuses a pattern that matches no group."""
        selected = self.matching(only)
        for pattern in selected.patterns if only else ():
            if not any(group.matches(pattern) for group in selected):
                raise InputError(f'"{pattern}" selects nothing. The groups are: {listing(self._groups)}.')
        return selected

    def synapses(self) -> list[Group]:
        return [group for group in self if group.kind.is_weight and group.role != "bias"]
