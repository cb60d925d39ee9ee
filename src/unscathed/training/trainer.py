"""What every trainer shares: scikit-learn's contract, and the way from raw rows to a model."""

from dataclasses import dataclass, replace
from math import inf, prod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from unscathed.data.dataset import as_dataset, take
from unscathed.data.outliers import Limit, find_limits, held_within
from unscathed.data.seen.records import SeenRows
from unscathed.engines.network import Network
from unscathed.models.decoders import Decoder, Votes
from unscathed.models.encoders import Columns, Encoder, Standardiser
from unscathed.models.model import Model, check_finite
from unscathed.support import limits, threads
from unscathed.support.errors import InputError, check_count, listing
from unscathed.support.identity import digest
from unscathed.support.progress import log
from unscathed.training.aware import Aware
from unscathed.training.checkpoints import Checkpointer
from unscathed.training.settings import check_settings


@dataclass(frozen=True)
class TrainingSet:
    """What a trainer learns from.

    Attributes
    ----------
    X
        Finite numbers of shape (samples, features): an array, or speech frames that are gathered when indexed.
    y, classes
        Each row's class, from 0, and the number of classes.
    aware
        The fault to train against, or None. `aware.draw(sites, rng)` draws damages.
    checkpointer
        `checkpointer.rng(name)` gives a random generator that follows from `random_state`.
    """

    X: Any
    y: np.ndarray
    classes: int
    aware: Aware | None
    checkpointer: Checkpointer

    def shuffled(self, most: int) -> tuple[Any, np.ndarray]:
        """At most so many of the rows and their classes, in a random order."""
        rows = self.checkpointer.rng("rows").permutation(len(self.y))[:most]
        return self.X[rows], self.y[rows]


class Learned(NamedTuple):
    """A trained network, with what turns rows into its inputs and its outputs into a score for each class.

    Without an encoder, the network takes rows like those of `TrainingSet.X`.
    """

    network: Network
    encoder: Encoder | None = None
    decoder: Decoder = Votes()


class Trainer(ClassifierMixin, BaseEstimator):
    """A training method, as a scikit-learn classifier. A subclass sets `method` and defines `learn`.

    Its settings are the arguments of its constructor, which only stores them. Two are understood here if it has them:
    `random_state` is the seed, and `aware` is a fault to train against, as "synapse-dead:0.3".

    Attributes
    ----------
    method
        The method's name in results.
    model_
        The trained model.
    """

    method: ClassVar[str]
    aware: str | None = None
    random_state: Any = None

    def check(self) -> None:
        """Refuse settings that cannot be trained with. Subclasses add their own."""
        if not isinstance(getattr(self, "method", None), str):
            raise InputError(f'{type(self).__name__} needs a name. Set one in the class, as method = "mine".')
        check_settings(self)
        if self.aware is not None:
            Aware.parse(self.aware)
        if self.random_state is not None and not isinstance(self.random_state, np.random.RandomState):
            check_count("random_state", self.random_state, 0)

    def step_work(self, rows: int, features: int) -> float:
        """About how many operations one gradient step takes, which decides whether threads can help."""
        return inf

    def learn(self, data: TrainingSet) -> Learned | Network | Model:
        """A network whose outputs score the classes. Of a model, such as `from_torch` gives, the parts are taken."""
        raise InputError(f"{type(self).__name__} must define learn(data).")

    def fit(self, X: Any, y: Any, *, checkpoints: str | Path | None = None) -> Self:
        """Train on rows `X`, shape (samples, features), and labels `y`.

        Text columns are one-hot encoded, gaps filled, and wild values moved to the edge of their feature's
        range. Long training saves its state in the folder `checkpoints`, if given, and goes on from there
        when it is given the same rows and settings again.
        """
        self.check()
        data = as_dataset(X, y)
        self.classes_, codes = _classes(data.y)
        rows, columns = data.X, None
        if isinstance(rows, np.ndarray) and rows.ndim == 2 and np.isnan(rows).any():
            rows = pd.DataFrame(rows)
        if isinstance(rows, pd.DataFrame):
            columns = Columns.fit(rows)
            rows = columns(rows)
        self.n_features_in_ = prod(data.X.shape[1:])
        check_count("the number of features", prod(rows.shape[1:]))
        check_finite(rows)
        seen = SeenRows.of(rows, data.y)
        bounds: tuple[Limit, ...] = ()
        if isinstance(rows, np.ndarray):
            rows = rows.reshape(len(rows), -1)
            rows = held_within(rows, bounds := _limits(rows, codes, columns))

        seed = self.random_state
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(2**31)
        # Named by all that fixes the training, so that no other training goes on from these checkpoints.
        settings = self.get_params() | {"random_state": None if self.random_state is None else int(seed)}
        folder = Path(checkpoints, digest(self.method, settings, data.fingerprint)) if checkpoints else None
        checkpointer = Checkpointer(int(seed), folder)
        aware = None if self.aware is None else Aware.parse(self.aware)
        with threads.limited(None, self.step_work(*rows.shape)):
            model = self._as_model(self.learn(TrainingSet(rows, codes, len(self.classes_), aware, checkpointer)))
        if model.encoder is None and (bounds or len(data.X.shape) != 2):
            # Only a model with an encoder flattens rows and limits wild values, as was done to the training rows.
            model = replace(model, encoder=Standardiser(np.zeros(rows.shape[1]), np.ones(rows.shape[1])))
        name, classes = self.method + ("+aware" if aware else ""), tuple(self.classes_.tolist())
        model = replace(model, method=name, classes=classes, columns=columns, seen=(seen,), limits=bounds)
        if model.network.output_width is None:
            _check_outputs(model, take(data.X, np.arange(2)))
        self.model_ = model
        return self

    def _as_model(self, learned: Any) -> Model:
        if isinstance(learned, Network):
            learned = Learned(learned)
        if not isinstance(learned, Learned | Model) or not isinstance(learned.network, Network):
            raise InputError(
                f"{type(self).__name__}.learn must return a us.Network, us.Learned(network, encoder, decoder) or "
                f"us.from_torch(module), but its network is a {type(getattr(learned, 'network', learned)).__name__}."
            )
        if isinstance(learned, Learned):
            return Model(learned.network, encoder=learned.encoder, decoder=learned.decoder)
        if learned.columns or learned.limits or learned.classes not in (None, tuple(range(len(self.classes_)))):
            raise InputError(
                f"{type(self).__name__}.learn returned a model with classes or table columns of its own. "
                "Its outputs must follow the class numbers in data.y, and its inputs be rows of data.X."
            )
        return learned

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        rows = as_dataset(X).X
        # A model without an encoder or columns would pass rows of any width to its network.
        if not self.model_.columns and (features := prod(rows.shape[1:])) != self.n_features_in_:
            raise InputError(f"the model takes {self.n_features_in_} features, but the data has {features}.")
        return self.model_.predict(rows)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _check_outputs(model: Model, rows: Any) -> None:
    shape, classes = model.network.respond(model.prepare(rows)).shape, len(model.classes or ())
    if shape != (len(rows), model.decoder.outputs_for(classes)) and (shape, classes) != ((len(rows), 1), 2):
        raise InputError(
            f"the trained network gives outputs of shape {shape} for {len(rows)} rows, which do not fit {classes} "
            "classes. It needs a row a sample, and an output a class."
        )


def _limits(rows: np.ndarray, y: np.ndarray, columns: Columns | None) -> tuple[Limit, ...]:
    if found := find_limits(rows, y):
        count = sum(np.count_nonzero((rows[:, at] < low) | (rows[:, at] > high)) for at, low, high in found)
        names = [f'"{columns.name_of(at)}"' if columns else f"feature {at + 1}" for at, _, _ in found]
        log.warning(
            f"{count:,} training values lie far from all others, in {listing(names, 6)}. "
            "The model takes such values as lying just outside the others' range."
        )
    return found


def _classes(y: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    if y is None or y.ndim != 1 or pd.isna(y).any():
        raise InputError("training needs one label for each row, and none may be missing.")
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise InputError(f'training needs at least two classes, but the training rows hold one class, "{classes[0]}".')
    if y.dtype.kind == "f" and np.any(classes % 1) and len(classes) > min(20, len(y) // 4):
        raise InputError(f"the labels are continuous ({len(classes):,} values in {len(y):,} rows), not classes.")
    limits.check_limit("the number of classes", len(classes), limits.CLASSES)
    return classes, codes
