"""The hardware contract: where a network's sites lie on a chip, and what the chip's faults do to the network."""

from dataclasses import fields, is_dataclass
from pickle import PicklingError

import numpy as np

from unscathed.faults.damage import Damage, Edit
from unscathed.faults.sampling import count_of
from unscathed.faults.sites import Group, Sites
from unscathed.support.errors import InputError
from unscathed.support.identity import digest


class Hardware:
    """How a chip holds a network. Faults hit *physical* sites, and a network knows only its *logical* ones.

    This class holds each value once and as it is, so that the two are the same. A subclass overrides `expand` and
    `reduce`, and whichever of the others it can say more about.
    """

    def expand(self, sites: Sites) -> Sites:
        """The physical sites that hold the logical `sites`."""
        return sites

    def reduce(self, damage: Damage, sites: Sites) -> Damage:
        """What the network meets of a `damage` to physical sites. `sites` are the logical ones."""
        return damage

    def checked_reduce(self, damage: Damage, sites: Sites) -> Damage:
        """`reduce`, refusing edits that the sites cannot take. Those of groups that are not in `sites` just pass."""
        reduced = self.reduce(damage, sites)
        try:
            for edit in reduced.edits:
                if edit.group in sites:
                    edit.check(sites[edit.group])
        except InputError as error:
            raise InputError(f"{type(self).__name__}: {error}") from error
        return reduced

    def check(self, sites: Sites) -> None:
        """Refuse logical sites that this hardware was not made for."""

    def passes(self, group: Group, edit: Edit) -> np.ndarray | None:
        """For a scan: what becomes of the edit at each of its sites, if nothing else is hit.

        Returns
        -------
        A mask with an entry for each site of the edit: True where it reaches the network as it is, and False where
        it has no effect at all. None says that neither is known, and then `reduce` is asked for each fault.
        """
        return np.ones(count_of(edit.index), np.bool_) if type(self).reduce is Hardware.reduce else None

    @property
    def pins_sites(self) -> bool:
        """Whether it treats some sites otherwise than others, so that moving neurons would undo a choice."""
        return type(self).reduce is not Hardware.reduce

    def fingerprint(self) -> str:
        """A hash that is the same for hardware that does the same. By default, of its class's name and attributes."""
        from joblib import hash as hash_of

        state = [getattr(self, each.name) for each in fields(self)] if is_dataclass(self) else self.__getstate__()
        try:
            return digest(type(self).__qualname__, hash_of(state))
        except (PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"the attributes of {type(self).__name__} cannot be hashed: {error}. Give it a method fingerprint()."
            ) from error

    def extra_bits(self, sites: Sites) -> int:
        """The bits that it stores beyond those of the logical `sites`."""
        return 0

    @property
    def off_chip(self) -> list[str]:
        """Its parts that no fault can reach, in words."""
        return []


DIRECT = Hardware()
