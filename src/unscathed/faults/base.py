"""What every fault shares: choosing groups, drawing damages, and being written as text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from math import isfinite
from typing import Any, ClassVar

import numpy as np

from unscathed.faults.damage import Damage
from unscathed.faults.edit import KEYED_OPERATIONS, Edit
from unscathed.faults.sampling import as_indices, count_of, part_of, sample, subkey
from unscathed.faults.sites import Group, Kind, Sites
from unscathed.support.errors import InputError, check_choice, check_count, check_number, listing
from unscathed.support.options import parse_settings

CATALOGUE: dict[str, type["Fault"]] = {}
# Every class that has taken a name. One that is defined again, as in a notebook, counts once.
_DEFINED_BY: dict[str, set[str]] = {}
Keys = Sequence[Any] | np.ndarray


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A way for hardware to fail. A subclass sets `name` and `kind`, and defines `edit`.

    Attributes
    ----------
    count
        "exact" hits floor or ceil of rate × sites; with "binomial" sites fail independently.
    window
        "start:stop" limits the fault to those steps of a spiking network.
    share
        This fault's rate as a multiple of the rate swept, for combining faults of unlike rates.
    """

    name: ClassVar[str]
    kind: ClassVar[Kind] = Kind.SYNAPSE
    needs: ClassVar[str] = "synapses"
    # What a user can do whose model should have such sites.
    remedy: ClassVar[str] = ""
    # False where the rate measures something else than a share of the sites, and all of them are hit.
    picks_sites: ClassVar[bool] = True
    # Whether it hits single inferences, and is no lasting defect of a chip.
    transient: ClassVar[bool] = False
    # For a fault that does nothing but remove: "synapses", "lines" or "neurons". A subclass does not inherit it.
    removes: ClassVar[str | None] = None
    # The built-in fault that stands in for this one where it cannot be scanned itself.
    scanned_as: ClassVar[str] = "weight-stuck"
    default_rates: ClassVar[tuple[float, ...]] = tuple(step / 10 for step in range(10))

    count: str = "exact"
    window: str | None = None
    share: float = 1.0

    def __init_subclass__(cls) -> None:
        check_choice("kind of site", cls.kind, Kind)
        cls.kind, cls.removes = Kind(cls.kind), vars(cls).get("removes")
        if "kind" in vars(cls) and cls.kind is not Kind.SYNAPSE and cls.needs == Fault.needs:
            cls.needs = f'sites of the kind "{cls.kind}"'
        if isinstance(name := vars(cls).get("name"), str):
            cls._check_is_free(name)
            CATALOGUE[name] = cls
            _DEFINED_BY.setdefault(name, set()).add(f"{cls.__module__}.{cls.__name__}")

    def __post_init__(self) -> None:
        self._check_name()
        check_choice("count", self.count, ("exact", "binomial"))
        check_number("share", self.share, 0, float("inf"))
        self._steps()

    def edit(self, group: Group, index: np.ndarray, rate: float, key: int) -> Edit:
        """What happens to the sites that were hit. `index` holds their flat positions, ascending.

        Whatever is random must follow from `key`. A built-in fault may get a mask as its `index`, which is quicker.
        """
        raise NotImplementedError

    def edits(self, group: Group, index: np.ndarray, rate: float, key: int) -> list[Edit]:
        """`edit`, which a fault may cut into parts that are quicker to apply."""
        return [self.edit(group, index, rate, key)]

    def variants(self, group: Group, index: np.ndarray) -> list[Edit]:
        """For a scan: one edit of all the sites at `index` for each value that the fault can give them."""
        edits = [self.edit(group, index, 1.0, 0)]
        if not self.is_built_in():
            # An edit that draws from its key has no one value to scan.
            first, other = self._checked([*edits, self.edit(group, index, 1.0, 1)], group)
            if not np.array_equal(first.operand, other.operand, equal_nan=True):
                raise self.unscannable(group)
        if edits[0].operation in KEYED_OPERATIONS:
            raise self.unscannable(group)
        return edits

    def unscannable(self, group: Group) -> InputError:
        return InputError(
            f'fault "{self.name}" has no finite list of single faults in "{group.name}", so it cannot be '
            "scanned. Sweep it, or scan synapse-dead, weight-stuck, bit-flip or neuron-dead."
        )

    def scannable(self, group: Group) -> "Fault":
        """This fault or, where it has no finite list of single faults in the group, the nearest built-in that has."""
        try:
            self.variants(group, np.arange(1))
        except InputError:
            return CATALOGUE[self.scanned_as]()
        return self

    @property
    def hits_bits(self) -> bool:
        """Whether its sites are single stored bits, or those of any member of a combined fault are."""
        return False

    def bit_positions(self, group: Group) -> tuple[int, ...] | None:
        """The bit that each of its `variants` hits, 0 for the least significant. None if it hits whole values."""
        return None

    def at_bit(self, bit: int) -> "Fault":
        """This fault, held to one bit position."""
        raise InputError(f'fault "{self}" does not hit single bits, so it has no curve for each bit.')

    def check_lasts(self, purpose: str) -> None:
        """Refuse a transient fault where a `purpose` needs lasting ones."""
        if passing := [part.name for part in self.parts if part.transient]:
            raise InputError(
                f'{purpose} needs faults that last, and "{passing[0]}" hits single inferences. '
                "Sweep or scan it, and use protect to clip the signals against it."
            )

    def fits(self, group: Group) -> bool:
        return group.kind == self.kind

    def by_default(self, group: Group) -> bool:
        return group.role == "hidden"

    def size(self, group: Group) -> int:
        """How many sites this fault sees in a group."""
        return group.size

    @property
    def parts(self) -> tuple["Fault", ...]:
        return (self,)

    def eligible(self, sites: Sites) -> list[Group]:
        return [g for g in sites if self.fits(g) and (sites.chosen or self.by_default(g))]

    def groups(self, sites: Sites) -> list[Group]:
        """The groups that this fault hits. Hitting none is an error."""
        self._check_name()
        groups = self.eligible(sites)
        if not groups:
            raise self._misfit(sites)
        if self.window and (untimed := [group.name for group in groups if not group.timed]):
            raise InputError(
                f"a window needs a network that runs in time steps, and {listing(untimed)} does not. "
                "Leave the window out."
            )
        return groups

    def draw(self, sites: Sites, rate: float, rng: np.random.Generator, n: int = 1) -> list[Damage]:
        """Draw `n` independent damages. Each uses one number of `rng`, so batches can be cut anywhere."""
        check_number("a rate", rate, 0, 1)
        return self.from_keys(sites, float(rate), rng.bit_generator.random_raw(n))

    def draw_exactly(self, sites: Sites, count: int, rng: np.random.Generator, n: int = 1) -> list[Damage]:
        """`draw`, with exactly `count` of the fault's sites hit in each damage. A bit fault's sites are bits.

        Like a rate, the count is multiplied by the fault's `share`, and holds for each member of a combined fault.
        """
        check_count("a count of faults", count, 0)
        return self.from_keys(sites, 0.0, rng.bit_generator.random_raw(n), int(count))

    def from_keys(self, sites: Sites, rate: float, keys: Keys, count: int | None = None) -> list[Damage]:
        """One damage for each 64-bit key, at `rate` or, if it is given, with exactly `count` faults."""
        groups = self.groups(sites)
        bounds = [0, *accumulate(self.size(group) for group in groups)]
        rate, window, built_in = min(1.0, rate * self.share), self._steps(), self.is_built_in()
        if count is not None:
            count = self._own_count(count, bounds[-1])
            rate = count / bounds[-1]
        share_hit, exact = rate if self.picks_sites else float(rate > 0), self.count == "exact" or count is not None
        damages = []
        for key in keys:
            hit = sample(key, bounds[-1], share_hit, exact, count)
            edits, faulted = [], 0
            for place, group in enumerate(groups):
                index = part_of(hit, bounds[place], bounds[place + 1])
                if hits := count_of(index):
                    own_key = int(subkey(key, -2 - place))
                    made = self.edits(group, index if built_in else as_indices(index), rate, own_key)
                    edits += _within(window, made if built_in else self._checked(made, group, own_key))
                    faulted += hits
            damages.append(Damage(tuple(edits), bounds[-1], faulted))
        return damages

    def single(self, group: Group, index: np.ndarray) -> list[Edit]:
        """`variants`, within this fault's window."""
        edits = self.variants(group, index)
        if not self.is_built_in():
            edits = self._checked(edits, group)
            if any(e.operation in KEYED_OPERATIONS or not np.array_equal(e.index, index) for e in edits):
                raise self.unscannable(group)
        if not (edits := _within(self._steps(), edits)):
            raise self.unscannable(group)
        return edits

    @classmethod
    def is_built_in(cls) -> bool:
        """Whether this very class is the package's. The tests check the edits of those, so that a sweep need not."""
        return cls.__module__.startswith("unscathed.")

    @classmethod
    def _check_is_free(cls, name: str) -> None:
        if name in CATALOGUE and CATALOGUE[name].is_built_in():
            raise InputError(f'"{name}" is the name of a built-in fault. Give {cls.__name__} another.')

    def _check_name(self) -> None:
        """Results know a fault by its name, so under another's name it would be taken for that one."""
        if self.is_built_in():
            return
        name, own = getattr(self, "name", None), type(self).__name__
        if not isinstance(name, str) or not re.fullmatch(r"[^\s,&=]([^,&=]*[^\s,&=])?", name):
            raise InputError(f'{own} needs a name without "," "&" or "=", such as: name = "my-fault".')
        self._check_is_free(name)
        if "name" not in vars(type(self)) and "name" not in vars(self):
            raise InputError(f'{own} inherits the name "{name}" from another fault. Give it a name of its own.')

    def _checked(self, edits: Sequence[Any], group: Group, key: int = 0) -> list[Edit]:
        """Copies of a user's edits of a group, if they pass every check. One without a key gets `key`."""
        for edit in edits:
            try:
                if not isinstance(edit, Edit):
                    raise InputError(f"it must return an Edit, not a {type(edit).__name__}.")
                if edit.group != group.name:
                    raise InputError(f'it was given "{group.name}" and edits "{edit.group}". Use group.name.')
                edit.check(group)
            except InputError as error:
                raise InputError(f'fault "{self.name}": {error}') from error
        # Without a key of its own, a random operation would draw the same numbers in every trial.
        return [replace(edit, key=edit.key or key) for edit in edits]

    def _own_count(self, count: int, size: int) -> int:
        """How many of its `size` sites this fault hits when `count` faults are asked for."""
        if not self.picks_sites:
            raise InputError(f'fault "{self.name}" acts on every site, so it has no count. Give it rates instead.')
        own = count * self.share
        if not isfinite(own) or abs(own - round(own)) > 1e-9 * own:
            raise InputError(
                f'a count of {count:,} makes {own:g} faults of "{self}". Choose counts that its share keeps whole.'
            )
        if round(own) > size:
            what = "bits" if self.hits_bits else "sites"
            raise InputError(f'fault "{self}" has {size:,} {what} to hit here, not {own:,.0f}. Give a lower count.')
        return round(own)

    def _steps(self) -> tuple[int, int] | None:
        if self.window is None:
            return None
        match = re.fullmatch(r"(\d{1,9}):(\d{1,9})", str(self.window))
        if not match or int(match[1]) >= int(match[2]):
            raise InputError(f'write a window as start:stop, such as 10:20, not "{self.window}".')
        return int(match[1]), int(match[2])

    def _misfit(self, sites: Sites) -> InputError:
        where = "the selection" if sites.chosen else "this model"
        message = f'fault "{self.name}" needs {self.needs}, and {where} has none.'
        if others := [group.name for group in sites if self.fits(group)]:
            message += f" Select other sites for it with --only: {listing(others)}."
        elif self.remedy:
            message += f" {self.remedy}"
        return InputError(f"{message}\nFaults that fit it: {listing(fitting(sites), 40)}.")

    def __str__(self) -> str:
        changed = [
            f"{field.name}={getattr(self, field.name)}"
            for field in fields(self)
            if getattr(self, field.name) != field.default
        ]
        return ",".join([self.name, *changed])


def _within(window: tuple[int, int] | None, edits: list[Edit]) -> list[Edit]:
    """The edits, limited to a fault's window. One with a window of its own holds where the two overlap."""
    if window is None:
        return edits
    for edit in edits:
        start, stop = edit.window or window
        edit.window = max(start, window[0]), min(stop, window[1])
    return [edit for edit in edits if edit.window and edit.window[0] < edit.window[1]]


@dataclass(frozen=True, kw_only=True)
class Combined(Fault):
    """Several faults at once, each drawn on its own at the rate swept."""

    members: tuple[Fault, ...]

    @property
    def parts(self) -> tuple[Fault, ...]:
        return self.members

    @property
    def hits_bits(self) -> bool:
        return any(member.hits_bits for member in self.members)

    def groups(self, sites: Sites) -> list[Group]:
        return list(dict.fromkeys(group for member in self.members for group in member.groups(sites)))

    def from_keys(self, sites: Sites, rate: float, keys: Keys, count: int | None = None) -> list[Damage]:
        drawn = [
            member.from_keys(sites, rate, [subkey(key, place) for key in keys], count)
            for place, member in enumerate(self.members)
        ]
        return [sum(parts, Damage()) for parts in zip(*drawn, strict=True)]

    def __str__(self) -> str:
        return " & ".join(map(str, self.members))


FaultLike = str | Fault | Sequence[str | Fault]


def fitting(sites: Sites) -> list[str]:
    """The names of the faults that fit some of these sites."""
    names = []
    for name in CATALOGUE:
        # A user's fault may have a namesake, or settings without a default, and then cannot be asked.
        with suppress(TypeError, InputError):
            names += [name] if as_fault(name).eligible(sites) else []
    return names


def _kinds_in(fault: str) -> list[type[Fault]]:
    return [CATALOGUE.get(part.partition(",")[0].strip(), Fault) for part in fault.split("&")]


def is_transient(fault: str) -> bool:
    """Whether a fault, written as text, has transient parts alone, so that all inferences are independent."""
    return all(kind.transient for kind in _kinds_in(fault))


def has_log_rates(fault: str) -> bool:
    """Whether a fault, written as text, has a part that is swept on a log scale by default, as bit faults are."""
    return any(0 < rate < 0.01 for kind in _kinds_in(fault) for rate in kind.default_rates)


def as_fault(fault: FaultLike) -> Fault:
    """A fault from `name[,key=value...]`, from several of those, or as it is."""
    if isinstance(fault, Fault):
        return fault
    if isinstance(fault, str) and "&" not in fault:
        name, *pairs = (part.strip() for part in fault.split(","))
        check_choice("fault", name, CATALOGUE)
        if len(_DEFINED_BY[name]) > 1:
            raise InputError(
                f'"{name}" is the name of {listing(sorted(_DEFINED_BY[name]))}. Give each fault a name of its own.'
            )
        kind = CATALOGUE[name]
        return kind(**parse_settings(pairs, (field.name for field in fields(kind)), f"setting of {name}"))
    given = fault.split("&") if isinstance(fault, str) else fault
    members = tuple(part for each in given for part in as_fault(each).parts)
    if not members:
        raise InputError("name at least one fault.")
    return members[0] if len(members) == 1 else Combined(members=members)
