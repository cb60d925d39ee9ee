"""Recognising the rows that a model has learned from, in whatever order, format or precision they come back."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from unscathed.data.dataset import blocks
from unscathed.data.seen.row_hashes import NOISE, RowHashes, finite
from unscathed.support.errors import InputError

# The widths of a cell, as shares of the median distance from a row to its nearest neighbour.
_FINE, _COARSE = 0.03, 0.3
_SAMPLE_ROWS, _SAMPLE_VALUES = 5000, 2**19
# More features than this are a signal or an image, whose values are all rounded alike.
_WIDEST_TABLE = 256
_TELLING_SHARE = 0.7


class Recognised(NamedTuple):
    """What a record says of some rows.

    Attributes
    ----------
    used
        A mask of the rows that the model has used.
    by_chance
        How many others equal a used row, as chance explains.
    relabelled
        Whether nearly all used rows come with another label than they had.
    unsure
        Whether the rows have been rounded so far that some used ones may have been missed.
    """

    used: np.ndarray
    by_chance: int = 0
    relabelled: bool = False
    unsure: bool = False


@dataclass(frozen=True, eq=False)
class SeenRows:
    """The rows of one data set that a model learned from or was tuned on.

    Attributes
    ----------
    hashes
        Of whole rows in fine cells; then in coarse ones; then, for a table, of its features of the smaller and of
        the larger scale alone. Rounding often spares one half, and all but the first serve rounded rows only.
    ties
        For each feature, the odds that two rows have the same value there. Rounding raises them.
    data
        The fingerprint of that data, where some of its rows were held out.
    """

    hashes: tuple[RowHashes, ...]
    ties: np.ndarray
    data: str = ""

    def __post_init__(self) -> None:
        if not self.hashes or any(np.shape(self.ties) != each.centre.shape for each in self.hashes):
            raise InputError("its record of the rows that it learned from is damaged.")

    def __len__(self) -> int:
        return len(self.hashes[0].keys)

    @classmethod
    def of(cls, rows: Any, labels: np.ndarray) -> "SeenRows":
        """A record of numeric `rows`, shape (samples, ...), and their `labels`."""
        sample = _sorted_sample(rows)
        centre, weights = _centre_and_weights(sample)
        ties = (_tied_pairs(sample, weights) + 1) / (_pairs(sample) + 1)
        hashes = RowHashes.of(rows, labels, centre, weights, ties, [_FINE, _COARSE])
        for half in np.array_split(np.argsort(weights), 2) if 1 < len(centre) <= _WIDEST_TABLE else ():
            hashes += RowHashes.of(rows, labels, centre, weights * np.isin(range(len(centre)), half), ties, [_FINE])
        return cls((hashes[0], *(each for each in hashes[1:] if each.distinct_share >= _TELLING_SHARE)), ties)

    def holding_out(self, rows: Any, labels: np.ndarray, data: str) -> "SeenRows":
        """This record, knowing that these other rows of the `data` with this fingerprint were not used."""
        return replace(self, hashes=tuple(each.holding_out(rows, labels) for each in self.hashes), data=data)

    def held_out_label(self, label: Any) -> bool:
        """Whether some row that was held out has this label."""
        return self.hashes[0].held_out_label(label)

    def recognise(self, rows: Any, labels: np.ndarray) -> Recognised:
        """Find the used rows among numeric `rows`. Those that equal a used one merely by chance are not marked."""
        none, (whole, *others) = np.zeros(len(rows), np.bool_), self.hashes
        if prod(rows.shape[1:]) != len(self.ties):
            return Recognised(none)
        found, unsure = whole.match(rows, labels, none), False
        if found.used.sum() < min(len(self), len(rows)) and self._are_rounded(rows):
            found = max((found, *(each.match(rows, labels, found.used) for each in others)), key=lambda m: m.used.sum())
            # As many rows as the data had are suspect even if none is recognised.
            suspect = found.used.any() or len(rows) == len(self) + len(whole.held_out)
            unsure = bool(suspect and found.used.sum() < min(len(self), len(rows)))
        used = found.used
        relabelled = used.sum() >= 10 and found.with_label[used].mean() < 0.2
        return Recognised(used, 0 if used.any() else int(found.equal.sum()), bool(relabelled), unsure)

    def _are_rounded(self, rows: Any) -> bool:
        """Whether some feature has clearly more ties than it had."""
        sample = _sorted_sample(rows)
        return bool(np.any(_tied_pairs(sample, self.hashes[0].weights) > 2 * self.ties * _pairs(sample) + 10))


def _sorted_sample(rows: Any) -> np.ndarray:
    """Evenly spaced rows, with each feature's values ascending."""
    count = min(len(rows), _SAMPLE_ROWS, max(16, _SAMPLE_VALUES // prod(rows.shape[1:])))
    sample = np.concatenate(list(blocks(rows[np.linspace(0, len(rows) - 1, count).astype(np.int64)])))
    return np.sort(finite(sample), axis=0)


def _centre_and_weights(ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's median, and one over the median distance from it among the values that differ from it."""
    centre = ascending[len(ascending) // 2]
    distances = np.sort(np.abs(ascending - centre), axis=0)
    equal = np.count_nonzero(distances <= 1e-12 * np.abs(centre) + 1e-300, axis=0)
    middle = np.minimum((equal + len(distances)) // 2, len(distances) - 1)
    scale = np.take_along_axis(distances, middle[None], axis=0)[0]
    return centre, 1 / np.where(equal < len(distances), scale, np.maximum(np.abs(centre), 1.0))


def _pairs(rows: np.ndarray) -> int:
    return len(rows) * (len(rows) - 1) // 2


def _tied_pairs(ascending: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each feature, how many pairs of rows have the same value."""
    place = np.arange(len(ascending))[:, None]
    starts = np.diff(ascending, axis=0, prepend=-np.inf) > NOISE / weights
    return (place - np.maximum.accumulate(place * starts, axis=0)).sum(axis=0)
