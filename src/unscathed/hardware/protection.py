"""What the schemes of protection share: chosen words have spare storage, from which a wrong word may be put right."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from unscathed.faults.damage import Damage, Edit, hit_mask, spans
from unscathed.faults.editing import damaged_words
from unscathed.faults.sampling import as_indices
from unscathed.faults.sites import Group, Sites
from unscathed.hardware.hardware import Hardware
from unscathed.support.errors import InputError

_FOREVER = 2**31


@dataclass(frozen=True, eq=False)
class Protection(Hardware, ABC):
    """Synapses that are stored redundantly. Faults hit the spare storage too, but not the circuit that reads it.

    Attributes
    ----------
    scheme
        The subclass's name for users, and in files.
    sites
        For each group, the ascending flat positions that are protected.
    """

    scheme: ClassVar[str]
    sites: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    @abstractmethod
    def spare_bits(bits: int) -> int:
        """The bits that protecting one word of so many `bits` adds."""

    @abstractmethod
    def spares(self, group: Group, index: np.ndarray) -> list[Group]:
        """The spare storage for the sites at `index`. Each group has one entry for each of them."""

    @abstractmethod
    def read(self, words: list[np.ndarray], removed: list[np.ndarray], bits: int) -> tuple[np.ndarray, np.ndarray]:
        """The words that the network gets, and a mask of the sites that are dead.

        `words` and `removed` say what is stored, and what is gone: first in the sites themselves, then in each spare.
        """

    def check(self, sites: Sites) -> None:
        for name, index in self.sites.items():
            if index.dtype != np.int64 or index.ndim != 1 or np.any(np.diff(index) <= 0):
                raise InputError(f'the protected sites of "{name}" are not ascending whole numbers.')
            if not sites[name].kind.is_weight:
                raise InputError(f'only weights and biases can be protected, not "{name}".')
            Edit(name, index, "remove").check(sites[name])

    def extra_bits(self, sites: Sites) -> int:
        return sum(len(index) * self.spare_bits(sites[name].storage.bits) for name, index in self.sites.items())

    @property
    def pins_sites(self) -> bool:
        return bool(self.sites)

    @property
    def off_chip(self) -> list[str]:
        return ["the voters and error decoders"]

    def protects(self, group: Group, edit: Edit) -> np.ndarray:
        """Whether each site of the edit is protected."""
        return np.isin(as_indices(edit.index), self.sites.get(group.name, ()))

    def _spares(self, group: Group) -> list[Group]:
        if self not in group.memo:
            group.memo[self] = self.spares(group, self.sites[group.name])
        return group.memo[self]

    def expand(self, sites: Sites) -> Sites:
        return Sites([*sites, *(spare for name in self.sites for spare in self._spares(sites[name]))])

    def reduce(self, damage: Damage, sites: Sites) -> Damage:
        edits = damage.by_group()
        stores = {name: [sites[name], *self._spares(sites[name])] for name in self.sites}
        protected = {store.name for each in stores.values() for store in each}
        left = [edit for edit in damage.edits if edit.group not in protected]
        for name, index in self.sites.items():
            mine = [edits.get(store.name, []) for store in stores[name]]
            if not any(mine):
                continue
            left += [e.narrowed(~np.isin(as_indices(e.index), index, kind="table")) for e in mine[0]]
            for start, stop in spans((edit for each in mine for edit in each), _FOREVER):
                active = [[edit for edit in each if edit.holds_at(start)] for each in mine]
                window = None if (start, stop) == (0, _FOREVER) else (start, stop)
                left += self._unmended(stores[name], active, window)
        return Damage(tuple(edit for edit in left if len(edit.index)), damage.sites, damage.faulted)

    def _unmended(self, stores: list[Group], edits: list[list[Edit]], window: tuple[int, int] | None) -> list[Edit]:
        """What the protected sites of the first store read wrongly, when each store has its `edits`."""
        group, index = stores[0], self.sites[stores[0].name]
        pairs = list(zip(stores, edits, strict=True))
        words = [damaged_words(store, mine) for store, mine in pairs]
        removed = [hit_mask(store.size, (e for e in mine if e.operation == "remove")) for store, mine in pairs]
        words[0], removed[0] = words[0][index], removed[0][index]
        read, dead = self.read(words, removed, group.storage.bits)
        flips = read ^ group.storage.encode(group.flat[index])
        wrong = (flips != 0) & ~dead
        return [
            Edit(group.name, index[wrong], "xor", flips[wrong], window),
            Edit(group.name, index[dead], "remove", window=window),
        ]
