"""Which rows a model may be scored on, and which may steer choices."""

from dataclasses import replace

import numpy as np

from unscathed.data.dataset import Dataset
from unscathed.networks.model import Model
from unscathed.support.errors import InputError
from unscathed.support.progress import log
from unscathed.training.methods import remembering


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"this needs a model, not a {type(model).__name__}. Pass a trainer's model_, or from_torch(module)."
        )


def _held_out(model: Model, data: Dataset) -> np.ndarray | None:
    """The rows that the model never saw, if this is the data that it was made from."""
    check_model(model)
    if model.origin is None:
        return None
    as_trained = data
    if model.columns and set(model.columns.names) <= set(getattr(data.X, "columns", ())):
        as_trained = replace(data, X=data.X[list(model.columns.names)])
    if model.origin.fingerprint != as_trained.fingerprint:
        return None
    rows = model.origin.held_out
    if rows.dtype.kind != "i" or rows.ndim != 1 or not np.isin(rows, np.arange(len(data))).all():
        raise InputError("the model's list of held-out rows is damaged. Save or export the model again.")
    return rows


def rows_to_score(model: Model, data: Dataset) -> tuple[Dataset, str]:
    """The held-out rows of the model's own data, or all rows of other data; and words that say which."""
    held_out = _held_out(model, data)
    if held_out is None:
        return data, f"all {len(data):,} rows"
    words = f"the {len(held_out):,} held-out rows of {len(data):,}"
    log.warning(f"The model was made from this data, so only {words} are scored.")
    return data.take(held_out), words


def rows_to_choose_on(model: Model, data: Dataset, split_seed: int) -> tuple[Model, Dataset, Dataset]:
    """The model, remembering the split; its training rows; and its held-out rows. Unknown data is split first."""
    held_out = _held_out(model, data)
    if held_out is None:
        model, held_out = remembering(model, data, split_seed), data.split(split_seed)[1]
    training = np.setdiff1d(np.arange(len(data)), held_out)
    log.info(f"Choosing on {len(training):,} training rows, and scoring on {len(held_out):,} held-out rows.")
    return model, data.take(training), data.take(held_out)


def at_most(data: Dataset, rows: int) -> Dataset:
    """Evenly spaced rows, where there are more than `rows`."""
    return data if len(data) <= rows else data.take(np.linspace(0, len(data) - 1, rows).astype(np.int64))
