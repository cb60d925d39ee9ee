"""Hashes of rows that do not depend on their last digits.

A row is scaled feature by feature and projected onto four fixed directions. That space is cut into cells
far smaller than the usual distance between two rows, and only a hash of each row's cell is kept. A row
that comes back with other last digits falls into the same cell, or into one that touches it.
"""

import zlib
from dataclasses import dataclass, replace
from itertools import product
from math import lgamma, log
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unscathed.data.dataset import blocks
from unscathed.data.labels import meaning
from unscathed.data.seen.chance import LEVEL, share_more_than_chance
from unscathed.support.errors import InputError

_DIRECTIONS = 4
NOISE = 1e-5
_SAMPLE_ROWS = 5000
# A key is a cell's hash with the label's hash in these bits.
_LABEL_BITS = np.uint64(2**16 - 1)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# Features are seldom independent, so rows are equal far more often than the features' own odds suggest.
_DEPENDENCE = 1e3


class Matches(NamedTuple):
    """Masks over some rows: those that are used rows, those that equal one, and those that have its label too."""

    used: np.ndarray
    equal: np.ndarray
    with_label: np.ndarray


@dataclass(frozen=True, eq=False)
class RowHashes:
    """The hashes of one data set's rows, as some of their features show them.

    Attributes
    ----------
    centre, weights
        A row x is scaled as (x − centre) × weights, each of shape (features,). A weight of 0 hides a feature.
    width
        The width of a cell.
    chance
        A high estimate of the odds that an unrelated row falls into a used row's cell.
    keys, held_out
        A hash of each row that a model used, and of each row of the same data that it did not.
    """

    centre: np.ndarray
    weights: np.ndarray
    width: float
    chance: float
    keys: np.ndarray
    held_out: np.ndarray

    def __post_init__(self) -> None:
        if not (
            all(np.ndim(each) == 1 for each in (self.centre, self.weights, self.keys, self.held_out))
            and self.keys.dtype == self.held_out.dtype == np.uint64
            and self.centre.shape == self.weights.shape
            and np.isfinite(self.centre).all()
            and self.weights.any()
            and min(len(self.keys), self.width, self.chance) > 0
        ):
            raise InputError("its record of the rows that it learned from is damaged.")

    @classmethod
    def of(
        cls,
        rows: Any,
        labels: np.ndarray,
        centre: np.ndarray,
        weights: np.ndarray,
        ties: np.ndarray,
        widths: list[float],
    ) -> list["RowHashes"]:
        """Hashes for each of some `widths`, which are shares of the median distance between neighbouring rows.

        `ties` holds, for each feature, the odds that two rows have the same value there.
        """
        points, dimensions = _project(rows, centre, weights), min(int(np.count_nonzero(weights)), _DIRECTIONS)
        distances, found = _neighbour_distances(points, dimensions), []
        for width in (share * min(1.0, float(np.median(distances))) for share in widths):
            # A cell's volume against that of the ball which a row has to itself.
            crowded = np.mean((width / distances) ** dimensions) / dimensions
            chance = max(crowded, _DEPENDENCE * len(rows) * np.prod(ties[weights > 0]))
            keys = np.sort(_hash(np.floor(points / width)) | _label_hashes(labels))
            found.append(cls(centre, weights, width, float(chance), keys, keys[:0]))
        return found

    def holding_out(self, rows: Any, labels: np.ndarray) -> "RowHashes":
        cells = _hash(np.floor(_project(rows, self.centre, self.weights) / self.width))
        return replace(self, held_out=np.sort(cells | _label_hashes(labels)))

    def held_out_label(self, label: Any) -> bool:
        return bool(np.isin(_label_hashes(np.array([label])), self.held_out & _LABEL_BITS)[0])

    @property
    def distinct_share(self) -> float:
        """The share of the used rows that these hashes tell apart."""
        return len(np.unique(self.keys & ~_LABEL_BITS)) / len(self.keys)

    def match(self, rows: Any, labels: np.ndarray, known: np.ndarray) -> Matches:
        """Find the used rows among `rows`. Where several could be one, those marked `known` are taken first."""
        points = _project(rows, self.centre, self.weights) / self.width
        used, whole = (keys & ~_LABEL_BITS for keys in (self.keys, np.concatenate([self.keys, self.held_out])))
        own = _hash(np.floor(points))
        cells = _known_cells(points, own, whole)
        equal, labelled = _among(cells, used), cells | _label_hashes(labels)
        if not equal.any():
            return Matches(equal, equal, equal)
        never_repeats = len(np.unique(whole)) == len(whole)

        def beyond_chance(keys: np.ndarray) -> bool:
            # Where no two rows are equal, each match counts as a rare event, and one can be enough.
            count = int(np.count_nonzero(_among(keys, used)))
            rare = never_repeats and count > 0 and count * log(len(keys) * self.chance) - lgamma(count + 1) < log(LEVEL)
            return rare or share_more_than_chance(used, keys)

        # Each used row accounts for one row here, and the closest likeness decides which.
        found = _one_each(labelled, self.keys, known, cells == own)
        found = _one_each(cells, used, found, known, cells == own)
        is_whole = len(self.held_out) and found.sum() >= 0.9 * len(used) and share_more_than_chance(whole, own)
        if not (is_whole or beyond_chance(own)):
            found[:] = False
        elif beyond_chance(own[~found]):
            # What is left is still too much like the used rows, so it holds copies of them.
            found = equal
        # Labels can disagree only where each row had a single one, and has one now.
        comparable = labels.ndim == 1 and np.any(self.keys & _LABEL_BITS)
        return Matches(found, equal, _among(labelled, self.keys) if comparable else equal)


def finite(block: np.ndarray) -> np.ndarray:
    return block if np.isfinite(block).all() else np.nan_to_num(block, posinf=0, neginf=0)


def _project(rows: Any, centre: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # NumPy promises that this generator's numbers never change, and stored keys depend on them.
    directions = np.random.RandomState(0).standard_normal((len(centre), _DIRECTIONS))
    directions /= np.sqrt(np.count_nonzero(weights))
    with np.errstate(over="ignore", invalid="ignore"):
        # The inverse sinh keeps the last digits of a huge value from moving its row far.
        points = [np.arcsinh((finite(block) - centre) * weights) @ directions for block in blocks(rows)]
    # The offset keeps a row that lies at the centre off the border of its cell.
    return finite(np.concatenate(points)) + np.pi


def _neighbour_distances(points: np.ndarray, dimensions: int) -> np.ndarray:
    """Distances from a point to the nearest one that differs from it, estimated from a sample."""
    from scipy.spatial import KDTree

    sample = points[:: -(-len(points) // _SAMPLE_ROWS)]
    distinct = np.unique(sample.round(9), axis=0)
    distances = KDTree(distinct).query(distinct, k=2)[0][:, 1]
    distances = distances[(distances > NOISE) & np.isfinite(distances)]
    crowding = (len(sample) / len(points)) ** (1 / dimensions)
    return distances * crowding if len(distances) else np.array([0.01])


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


def _one_each(keys: np.ndarray, wanted: np.ndarray, *preferred: np.ndarray) -> np.ndarray:
    """A mask of one place in `keys` for each entry of `wanted`. The masks `preferred` break ties, in their order."""
    order = np.lexsort((*(~mask for mask in reversed(preferred)), keys))
    ascending, wanted = keys[order], np.sort(wanted)
    rank = np.arange(len(keys)) - ascending.searchsorted(ascending)
    mask = np.empty(len(keys), np.bool_)
    mask[order] = rank < wanted.searchsorted(ascending, "right") - wanted.searchsorted(ascending)
    return mask
