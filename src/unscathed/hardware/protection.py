"""Redundant storage. It turns logical sites into physical ones, and physical damage into logical."""

from dataclasses import dataclass, field, replace

import numpy as np

from unscathed.faults.damage import Damage, Edit, hit_mask, spans
from unscathed.faults.editing import damaged
from unscathed.faults.sampling import as_indices
from unscathed.faults.sites import BIT_OPERATIONS, Group, Kind, Sites
from unscathed.faults.storage import Integer
from unscathed.hardware.hardware import Hardware
from unscathed.support.errors import InputError, check_choice

SCHEMES = ("triple", "ecc")
_FOREVER = 2**31


def _hamming_columns(bits: int) -> list[int]:
    """The syndrome of each data bit: the numbers from 3 up that are no power of two."""
    return [number for number in range(3, 2 * bits + 3) if number & (number - 1)][:bits]


def extra_bits(scheme: str, bits: int) -> int:
    """The bits that protecting one word adds: two copies, or a SEC-DED Hamming code's check bits."""
    return 2 * bits if scheme == "triple" else _hamming_columns(bits)[-1].bit_length() + 1


def _parity(words: np.ndarray) -> np.ndarray:
    return (np.bitwise_count(words) & 1).astype(np.uint64)


def _check_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """The Hamming bits of each word, shifted left by one, and an overall parity bit."""
    syndrome = np.zeros_like(words)
    for bit, column in enumerate(_hamming_columns(bits)):
        syndrome ^= ((words >> np.uint64(bit)) & np.uint64(1)) * np.uint64(column)
    return (syndrome << np.uint64(1)) | (_parity(words) ^ _parity(syndrome))


def _corrected(words: np.ndarray, checks: np.ndarray, bits: int) -> np.ndarray:
    """What a SEC-DED decoder returns: one flip mended, two left alone, three perhaps made worse."""
    syndrome = (_check_bits(words, bits) ^ checks) >> np.uint64(1)
    odd = _parity(words) ^ _parity(checks)
    for bit, column in enumerate(_hamming_columns(bits)):
        words = words ^ (((syndrome == column) * odd) << np.uint64(bit))
    return words


def _removed(group: Group, edits: list[Edit]) -> np.ndarray:
    return hit_mask(group.size, (edit for edit in edits if edit.operation == "remove")).astype(np.int8)


@dataclass(frozen=True, eq=False)
class Protection(Hardware):
    """The synapses that are stored redundantly.

    Attributes
    ----------
    scheme
        "triple" keeps three copies and votes bit by bit. "ecc" adds Hamming check bits.
        The voter and the decoder are taken to be fault-free; the copies and check bits are not.
    sites
        For each group, the ascending flat positions that are protected.
    """

    scheme: str = "triple"
    sites: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("scheme", self.scheme, SCHEMES)

    def check(self, sites: Sites) -> None:
        for name, index in self.sites.items():
            if index.dtype != np.int64 or index.ndim != 1 or np.any(np.diff(index) <= 0):
                raise InputError(f'the protected sites of "{name}" are not ascending whole numbers.')
            Damage((Edit(name, index, "remove"),)).check(sites)

    def extra_bits(self, sites: Sites) -> int:
        return sum(len(i) * extra_bits(self.scheme, sites[n].storage.bits) for n, i in self.sites.items())

    def passes(self, group: Group, edit: Edit) -> np.ndarray | None:
        protected = np.isin(edit.index, self.sites.get(group.name, ()))
        return (
            ~protected if self.scheme == "triple" or edit.operation in BIT_OPERATIONS or not protected.any() else None
        )

    @property
    def pins_sites(self) -> bool:
        return bool(self.sites)

    @property
    def off_chip(self) -> list[str]:
        return ["the voters and error decoders"]

    def _spares(self, group: Group) -> list[Group]:
        if self not in group.memo:
            index, bits = self.sites[group.name], group.storage.bits
            values, (targets, sources) = group.flat[index], group.ends()
            if self.scheme == "triple":
                grid = (targets[index], sources[index])
                spares = [
                    replace(group, name=f"{group.name}#{n}", values=values, grid=grid, spare_of=group.name)
                    for n in (2, 3)
                ]
                for spare in spares:
                    vars(spare)["span"] = group.span
            else:
                checks = _check_bits(group.storage.encode(values), bits).astype(np.int32)
                storage = Integer(0, 2 ** extra_bits("ecc", bits) - 1)
                spares = [
                    Group(
                        f"{group.name}#check",
                        Kind.CHECK,
                        checks,
                        storage,
                        group.role,
                        timed=group.timed,
                        spare_of=group.name,
                    )
                ]
            group.memo[self] = spares
        return group.memo[self]

    def expand(self, sites: Sites) -> Sites:
        """The physical sites: the logical ones, and their copies or check bits."""
        return Sites([*sites, *(spare for name in self.sites for spare in self._spares(sites[name]))])

    def reduce(self, damage: Damage, sites: Sites) -> Damage:
        """What is left of physical damage once it is voted on or corrected. `sites` are the logical ones."""
        edits = damage.by_group()
        left = [edit for edit in damage.edits if edit.group.partition("#")[0] not in self.sites]
        for name, index in self.sites.items():
            stores = [sites[name], *self._spares(sites[name])]
            mine = [edits.get(store.name, []) for store in stores]
            if not any(mine):
                continue
            left += [e.narrowed(~np.isin(as_indices(e.index), index, kind="table")) for e in mine[0]]
            for start, stop in spans((edit for each in mine for edit in each), _FOREVER):
                active = [[edit for edit in each if edit.holds_at(start)] for each in mine]
                window = None if (start, stop) == (0, _FOREVER) else (start, stop)
                left += self._survivors(stores, active, index, window)
        return Damage(tuple(edit for edit in left if len(edit.index)), damage.sites, damage.faulted)

    def _survivors(
        self, stores: list[Group], edits: list[list[Edit]], index: np.ndarray, window: tuple[int, int] | None
    ) -> list[Edit]:
        group = stores[0]
        words = [store.storage.encode(damaged(store, mine)) for store, mine in zip(stores, edits, strict=True)]
        gone = [_removed(store, mine) for store, mine in zip(stores, edits, strict=True)]
        if self.scheme == "triple":
            first, second, third = words[0][index], words[1], words[2]
            read = (first & second) | (first & third) | (second & third)
            dead = gone[0][index] + gone[1] + gone[2] >= 2
        else:
            read = _corrected(words[0][index], words[1], group.storage.bits)
            dead = gone[0][index] == 1
        flips = read ^ group.storage.encode(group.flat[index])
        wrong = (flips != 0) & ~dead
        return [
            Edit(group.name, index[wrong], "xor", flips[wrong], window),
            Edit(group.name, index[dead], "remove", window=window),
        ]
