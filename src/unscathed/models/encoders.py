"""From raw rows to what a network takes. Everything here is fitted on training rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unscathed.data.dataset import blocks
from unscathed.data.labels import label_names
from unscathed.data.spike_trains import SpikeTrains
from unscathed.data.tables.categories import why_no_categories
from unscathed.data.tables.cells import plain
from unscathed.support import limits
from unscathed.support.errors import InputError, check_count, listing
from unscathed.support.progress import log


def power_of_two_near(rows: np.ndarray) -> np.ndarray:
    """A unit for each feature. Dividing by it is exact, and keeps the squares of huge or tiny values finite."""
    return np.ldexp(1.0, np.frexp(np.abs(rows).max(axis=0))[1])


def check_vectors(what: str, *arrays: np.ndarray) -> None:
    if any(a.ndim != 1 or len(a) != len(arrays[0]) or not np.isfinite(a).all() for a in arrays):
        raise InputError(f"{what} must be finite lists of one length.")


def _category_names(values: pd.Series) -> pd.Series:
    return (
        pd.Series(label_names(values)).str.normalize("NFKC").str.strip().str.casefold().mask(values.isna().to_numpy())
    )


@dataclass(frozen=True, eq=False)
class Columns:
    """A table's columns as numbers: gaps take the training median or mode, and text is one-hot encoded.

    `categories` is None for a numeric column, and empty for one that is left out. A category that training never
    saw sets no input.
    """

    names: tuple[str, ...]
    categories: tuple[tuple[str, ...] | None, ...]
    fill: tuple[float | str, ...]

    @classmethod
    def fit(cls, table: pd.DataFrame) -> "Columns":
        categories: list[tuple[str, ...] | None] = []
        fill: list[float | str] = []
        for name, values in table.items():
            if pd.api.types.is_numeric_dtype(values) or values.isna().all():
                categories.append(None)
                fill.append(float(values.astype(float).median()) if values.notna().any() else 0.0)
            elif values.dtype != "category" and (reason := why_no_categories(str(name), values)):
                log.warning(f'Left out "{name}", which {reason}. --keep, or the dtype "category", uses it.')
                categories.append(())
                fill.append("")
            else:
                counts = _category_names(values).value_counts().sort_index()
                if len(counts) > limits.CATEGORIES:
                    raise InputError(
                        f'column "{name}" has {len(counts):,} different texts, past the limit of '
                        f"{limits.CATEGORIES:,} categories. Leave it out with --ignore."
                    )
                categories.append(tuple(counts.index))
                fill.append(counts.idxmax())
        return cls(tuple(map(str, table.columns)), tuple(categories), tuple(fill))

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.categories) == len(self.fill):
            raise InputError("the columns' names, categories and fill values differ in number.")

    def name_of(self, feature: int) -> str:
        """The column that a feature comes from."""
        ends = np.cumsum([1 if each is None else len(each) for each in self.categories])
        return self.names[ends.searchsorted(feature, "right")]

    def _arranged(self, X: Any) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            given = {plain(name): name for name in X.columns}
            if all(plain(name) in given for name in self.names):
                return X[[given[plain(name)] for name in self.names]]
            if not all(name.isdecimal() for name in self.names):
                absent = [name for name in self.names if plain(name) not in given]
                raise InputError(f"the model needs the columns {listing(absent)}, which the data lacks.")
        if X.shape[1:] != (len(self.names),):
            raise InputError(f"the model takes {len(self.names)} features, but the data has shape {X.shape}.")
        return pd.DataFrame(X)

    def __call__(self, X: Any) -> np.ndarray:
        table, parts = self._arranged(X), []
        if set(self.categories) == {None} and set(table.dtypes) == {np.dtype(np.float64)}:
            # Going through a wide table column by column takes longer than most sweeps of it.
            numbers = table.to_numpy()
            return np.ascontiguousarray(np.where(np.isnan(numbers), self.fill, numbers))
        for name, categories, fill, (_, values) in zip(
            self.names, self.categories, self.fill, table.items(), strict=True
        ):
            if categories is not None:
                codes = pd.Index(categories, dtype=str).get_indexer(_category_names(values).fillna(fill))
                parts.append(codes == np.arange(len(categories))[:, None])
                continue
            try:
                parts.append(values.to_numpy(np.float64, na_value=fill)[None])
            except (TypeError, ValueError) as error:
                raise InputError(f'column "{name}" must hold numbers: {error}.') from error
        return np.concatenate(parts, dtype=np.float64).T.copy()


@dataclass(frozen=True, eq=False)
class Standardiser:
    """(x − mean) / scale as float32 or, given a `step`, as 8-bit multiples of it."""

    mean: np.ndarray
    scale: np.ndarray
    step: float | None = None

    def __post_init__(self) -> None:
        check_vectors("the means and scales", self.mean, self.scale)

    @classmethod
    def fit(cls, X: Any) -> "Standardiser":
        mean = sum(block.sum(axis=0) for block in blocks(X)) / len(X)
        unit = power_of_two_near(next(blocks(X)))
        scale = unit * np.sqrt(sum((((block - mean) / unit) ** 2).sum(axis=0) for block in blocks(X)) / len(X))
        return cls(np.asarray(mean), np.where(scale > 1e-12 * np.abs(mean), scale, 1.0))

    @property
    def features(self) -> int:
        return len(self.mean)

    @property
    def width(self) -> int:
        return len(self.mean)

    def __call__(self, X: Any) -> np.ndarray:
        scaled = ((block - self.mean) / self.scale for block in blocks(X))
        if self.step is None:
            return np.concatenate([block.astype(np.float32) for block in scaled])
        return np.concatenate([np.rint(block / self.step).clip(-127, 127).astype(np.int8) for block in scaled])


@dataclass(frozen=True, eq=False)
class SpikeEncoder:
    """Input k gets ceil(spikes · (x − start) / (stop − start)) spikes for its feature x, within 0..spikes.

    Where `start` is above `stop` the ramp falls, which makes the input a complement.
    """

    features: int
    feature: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    spikes: int = 10
    gap: int = 1

    def __post_init__(self) -> None:
        check_count("the number of features", self.features)
        check_count("spikes", self.spikes, 1, 255)
        check_count("gap", self.gap, 1, limits.STEPS // self.spikes)
        check_vectors("the encoder's features, starts and stops", self.feature, self.start, self.stop)
        if self.feature.dtype.kind != "i" or np.any((self.feature < 0) | (self.feature >= self.features)):
            raise InputError("the encoder reads a feature that is not there.")

    @classmethod
    def fit(
        cls, X: Any, *, spikes: int = 10, gap: int = 1, ranges: int = 1, complement: bool = False
    ) -> "SpikeEncoder":
        """`ranges` ramps a feature, each overlapping half of the next, that span the rows' range together."""
        check_count("ranges", ranges, 1, 64)
        ends = np.array([(block.min(axis=0), block.max(axis=0)) for block in blocks(X)])
        knots = np.linspace(ends[:, 0].min(axis=0), ends[:, 1].max(axis=0), ranges + 2, axis=1)
        return cls.from_ramps(knots[:, :-2], knots[:, 2:], complement, spikes, gap)

    @classmethod
    def from_ramps(cls, start: np.ndarray, stop: np.ndarray, complement: bool, spikes: int, gap: int) -> "SpikeEncoder":
        """From ramps of shape (features, ranges). A ramp's complement is the input after it."""
        if complement:
            start, stop = np.stack([start, stop], axis=-1), np.stack([stop, start], axis=-1)
        feature = np.repeat(np.arange(len(start)), start[0].size)
        return cls(len(start), feature, start.ravel(), stop.ravel(), spikes, gap)

    @property
    def width(self) -> int:
        return len(self.feature)

    def subset(self, inputs: np.ndarray, gap: int) -> "SpikeEncoder":
        return SpikeEncoder(
            self.features, self.feature[inputs], self.start[inputs], self.stop[inputs], self.spikes, gap
        )

    def __call__(self, X: Any) -> SpikeTrains:
        span = np.where(self.stop == self.start, np.inf, self.stop - self.start)
        counts = []
        for block in blocks(X):
            # The margin keeps a value that lies on a boundary from rounding up by one spike.
            exact = self.spikes * (block[:, self.feature] - self.start) / span - 1e-9
            counts.append(np.ceil(exact).clip(0, self.spikes).astype(np.uint8))
        return SpikeTrains(np.concatenate(counts), self.gap)


Encoder = Standardiser | SpikeEncoder
