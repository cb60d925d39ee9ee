"""Recognising the rows that a model has learned from, in whatever order, format or precision they come back.

A row is scaled feature by feature and projected onto four fixed directions. That space is cut into cells
far smaller than the usual distance between two rows, and only a hash of each row's cell is kept. A row
that comes back with other last digits falls into the same cell, or into one that touches it.
"""

import zlib
from dataclasses import dataclass
from itertools import product
from math import lgamma, log, prod
from typing import Any

import numpy as np
import pandas as pd

from unscathed.data.chance import LEVEL, share_more_than_chance
from unscathed.data.dataset import blocks
from unscathed.data.labels import meaning
from unscathed.support.errors import InputError

_DIRECTIONS = 4
# A cell's width as a share of the median distance from a row to its nearest neighbour.
_CELL_WIDTH = 0.03
_NOISE = 1e-5
_SAMPLE_ROWS, _SAMPLE_VALUES = 5000, 2**19
# A key is a cell's hash with the label's hash in these bits.
_LABEL_BITS = np.uint64(2**16 - 1)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# Features are seldom independent, so rows are equal far more often than the features' own odds suggest.
_DEPENDENCE = 1e3


@dataclass(frozen=True, eq=False)
class SeenRows:
    """The rows of one data set that a model learned from or was tuned on.

    Attributes
    ----------
    centre, scale
        What standardises each feature, shape (features,).
    width
        The width of a cell.
    chance
        A high estimate of the odds that an unrelated row falls into a used row's cell.
    keys, held_out
        A hash of each row that was used, and of each row of the same data that was not.
    data
        The fingerprint of that data.
    """

    centre: np.ndarray
    scale: np.ndarray
    width: float
    chance: float
    keys: np.ndarray
    held_out: np.ndarray
    data: str = ""

    def __post_init__(self) -> None:
        vectors = all(np.ndim(each) == 1 for each in (self.centre, self.scale, self.keys, self.held_out))
        if not (
            vectors
            and self.keys.dtype == self.held_out.dtype == np.uint64
            and len(self.keys)
            and self.centre.shape == self.scale.shape
            and np.all(np.isfinite(self.centre) & (self.scale > 0))
            and self.width > 0
            and self.chance > 0
        ):
            raise InputError("its record of the rows that it learned from is damaged.")

    @classmethod
    def of(cls, rows: Any, labels: np.ndarray) -> "SeenRows":
        """A record of numeric `rows`, shape (samples, ...), and their `labels`."""
        features = prod(rows.shape[1:])
        count = min(len(rows), _SAMPLE_ROWS, max(16, _SAMPLE_VALUES // features))
        sample = np.concatenate(list(blocks(rows[np.linspace(0, len(rows) - 1, count).astype(np.int64)])))
        sample = np.sort(np.nan_to_num(sample), axis=0)
        centre, scale = _centre_and_scale(sample)
        points = _project(rows, centre, scale)
        dimensions = min(features, _DIRECTIONS)
        distances = _neighbour_distances(points, dimensions)
        width = _CELL_WIDTH * min(1.0, float(np.median(distances)))
        # A cell's volume against that of the ball which a row has to itself.
        crowded = float(np.mean((width / distances) ** dimensions)) / dimensions
        chance = max(crowded, _DEPENDENCE * len(rows) * _odds_of_equal_rows(sample, scale))
        keys = _hash(np.floor(points / width)) | _label_hashes(labels)
        return cls(centre, scale, width, chance, np.sort(keys), keys[:0])

    def keys_of(self, rows: Any, labels: np.ndarray) -> np.ndarray:
        return _hash(np.floor(_project(rows, self.centre, self.scale) / self.width)) | _label_hashes(labels)

    def held_out_label(self, label: Any) -> bool:
        """Whether some row that was held out has this label."""
        return bool(np.isin(_label_hashes(np.array([label])), self.held_out & _LABEL_BITS)[0])

    def find(self, rows: Any, labels: np.ndarray) -> np.ndarray:
        """A mask of the `rows` that were used. Rows that equal a used one merely by chance are not marked."""
        if prod(rows.shape[1:]) != len(self.centre):
            return np.zeros(len(rows), np.bool_)
        points = _project(rows, self.centre, self.scale) / self.width
        used, whole = (keys & ~_LABEL_BITS for keys in (self.keys, np.concatenate([self.keys, self.held_out])))
        own = _hash(np.floor(points))
        cells = _known_cells(points, own, whole)
        matched = _among(cells, used)
        if not matched.any():
            return matched
        never_repeats = len(np.unique(whole)) == len(whole)

        def beyond_chance(keys: np.ndarray) -> bool:
            # Where no two rows are equal, each match counts as a rare event, and one can be enough.
            count = np.count_nonzero(_among(keys, used))
            rare = never_repeats and count > 0 and count * log(len(keys) * self.chance) - lgamma(count + 1) < log(LEVEL)
            return bool(rare) or share_more_than_chance(used, keys)

        # Each used row accounts for one row here. Where several could be it, the closest likeness decides.
        found = _one_each(cells | _label_hashes(labels), self.keys, cells == own)
        found |= _one_each(cells, used, cells == own, taken=found)
        is_whole = len(self.held_out) and found.sum() >= 0.9 * len(used) and share_more_than_chance(whole, own)
        if not (is_whole or beyond_chance(own)):
            return np.zeros(len(rows), np.bool_)
        # If what is left is still too much like the used rows, it holds copies of them.
        return matched if beyond_chance(own[~found]) else found


def _centre_and_scale(ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's median, and the median distance from it among the values that differ from it."""
    centre = ascending[len(ascending) // 2]
    distances = np.sort(np.abs(ascending - centre), axis=0)
    equal = np.count_nonzero(distances <= 1e-12 * np.abs(centre), axis=0)
    middle = np.minimum((equal + len(distances)) // 2, len(distances) - 1)
    scale = np.take_along_axis(distances, middle[None], axis=0)[0]
    return centre, np.where(equal < len(distances), scale, np.maximum(np.abs(centre), 1.0))


def _project(rows: Any, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    # NumPy promises that this generator's numbers never change, and stored keys depend on them.
    directions = np.random.RandomState(0).standard_normal((len(centre), _DIRECTIONS)) / np.sqrt(len(centre))
    with np.errstate(over="ignore"):
        # The inverse sinh keeps the last digits of a huge value from moving its row far.
        points = np.concatenate(
            [np.arcsinh((block - centre) / scale) @ directions for block in map(_finite, blocks(rows))]
        )
    # The offset keeps a row that lies at the centre off the border of its cell.
    return np.nan_to_num(points, posinf=0, neginf=0) + np.pi


def _finite(block: np.ndarray) -> np.ndarray:
    return block if np.isfinite(block).all() else np.nan_to_num(block, posinf=0, neginf=0)


def _neighbour_distances(points: np.ndarray, dimensions: int) -> np.ndarray:
    """Distances from a point to the nearest one that differs from it, estimated from a sample."""
    from scipy.spatial import KDTree

    sample = points[:: -(-len(points) // _SAMPLE_ROWS)]
    distinct = np.unique(sample.round(9), axis=0)
    distances = KDTree(distinct).query(distinct, k=2)[0][:, 1]
    distances = distances[(distances > _NOISE) & np.isfinite(distances)]
    crowding = (len(sample) / len(points)) ** (1 / dimensions)
    return distances * crowding if len(distances) else np.array([0.01])


def _odds_of_equal_rows(ascending: np.ndarray, scale: np.ndarray) -> float:
    """The product over features of the odds that two rows have the same value there."""
    place = np.arange(len(ascending))[:, None]
    starts = np.diff(ascending, axis=0, prepend=-np.inf) > _NOISE * scale
    equal_pairs = (place - np.maximum.accumulate(place * starts, axis=0)).sum(axis=0)
    return float(np.prod((equal_pairs + 1) / (place.sum() + 1)))


def _hash(cells: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(cells), np.uint64)
    for numbers in cells.astype(np.int64).view(np.uint64).T:
        hashes = (hashes ^ (hashes >> np.uint64(29)) ^ numbers) * _MIXER
    return hashes & ~_LABEL_BITS


def _label_hashes(labels: np.ndarray) -> np.ndarray:
    if labels.ndim != 1:
        return np.zeros(1, np.uint64)
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    return np.array([zlib.crc32(meaning(label).encode()) for label in distinct], np.uint64)[codes] & _LABEL_BITS


def _among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    return pd.Index(keys).isin(known)


def _known_cells(points: np.ndarray, own: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each point's `own` cell or, where that is not known, a known one within half a cell's width."""
    cells, index = own.copy(), pd.Index(known).unique()
    lost = np.flatnonzero(index.get_indexer(own) < 0)
    corners = np.floor(points[lost] - 0.5)
    for step in product((0, 1), repeat=_DIRECTIONS):
        near = _hash(corners + step)
        hit = index.get_indexer(near) >= 0
        cells[lost[hit]] = near[hit]
    return cells


def _one_each(keys: np.ndarray, wanted: np.ndarray, first: np.ndarray, taken: np.ndarray | None = None) -> np.ndarray:
    """A mask of one place in `keys` for each entry of `wanted`. Those `taken`, then those marked `first`, lead."""
    order = np.lexsort((~first, ~(first if taken is None else taken), keys))
    ascending, wanted = keys[order], np.sort(wanted)
    rank = np.arange(len(keys)) - ascending.searchsorted(ascending)
    mask = np.empty(len(keys), np.bool_)
    mask[order] = rank < wanted.searchsorted(ascending, "right") - wanted.searchsorted(ascending)
    return mask
