"""Which rows a model may be scored on, and which may steer choices."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from unscathed.data.dataset import Dataset
from unscathed.data.labels import has_label, is_misspelling, never_seen
from unscathed.data.seen.records import Recognised, SeenRows
from unscathed.data.seen.summaries import WIDTH, summaries
from unscathed.data.source import Source
from unscathed.data.tables.cells import is_missing
from unscathed.models.model import Model, Origin
from unscathed.support.errors import InputError, listing
from unscathed.support.progress import log


@dataclass(frozen=True)
class ScoredRows:
    """The rows to score, with words that say which they are, and what a reader of the scores must know.

    Attributes
    ----------
    left_out, learned
        How many rows that a model has learned from were left out, and how many are scored for want of others.
    """

    data: Source
    words: str
    left_out: int = 0
    learned: int = 0
    warnings: tuple[str, ...] = ()

    @property
    def notes(self) -> dict[str, Any]:
        """What a run records of its rows."""
        return {
            "rows": self.words,
            "rows' fingerprint": self.data.fingerprint,
            "training rows": {"left out": self.left_out, "scored": self.learned},
            "warnings": self.warnings,
        }

    def announce(self) -> "ScoredRows":
        """Log which rows are scored."""
        if self.left_out:
            log.warning(
                f"The model has learned from {self.left_out:,} of these rows, or is tuned on them, "
                f"so only {self.words} are scored."
            )
        for warning in self.warnings:
            log.warning(warning)
        return self


def rows_to_score(models: Iterable[Model], data: Source, *, classes: bool = True) -> ScoredRows:
    """The rows that none of the models has learned from or, where there is none, all rows.

    With `classes`, the labels are checked as classes, and rows without one are left out.
    """
    models = list(models)
    usable = _usable(models, data, classes)
    warnings = [f"Left out {len(data) - len(usable):,} rows without a label."] if len(usable) < len(data) else []
    warnings += dict.fromkeys(words for model in models for words in model.assumptions)
    unseen = [rows[np.isin(rows, usable)] for rows in (_unseen(model, data, warnings, classes) for model in models)]
    # The rows keep the order of the shortest list, since a sample's random numbers follow its place.
    rows, *others = sorted(filter(len, unseen), key=len) or [usable]
    for allowed in others:
        rows = rows[np.isin(rows, allowed)]
    rows = rows if len(rows) else usable
    learned = max(np.count_nonzero(~np.isin(rows, each)) for each in unseen)
    if learned:
        who = (
            "the model"
            if len(models) == 1
            else listing(m.method for m, each in zip(models, unseen, strict=True) if not np.isin(rows, each).all())
        )
        warnings.append(
            f"For want of others, rows are scored that {who} learned from or was tuned on, so the scores flatter it. "
            "Give it rows that it has not seen."
        )
    scored = data if len(rows) == len(data) else data.take(rows)
    for model in filter(lambda model: classes and model.classes and _has_labels(data), models):
        warnings += never_seen(scored.y, _unknown(model, scored.y))
    which = "rows" if learned else "held-out rows"
    words = f"the {len(rows):,} {which} of {len(usable):,}" if len(rows) < len(usable) else f"all {len(rows):,} rows"
    words += " (training rows among them)" if learned else ""
    return ScoredRows(scored, words, len(usable) - len(rows), int(learned), tuple(dict.fromkeys(warnings)))


def rows_to_choose_on(
    model: Model, data: Source, split_seed: int, *, classes: bool = True
) -> tuple[Model, Source, ScoredRows]:
    """The model, which from now on remembers the rows that steer a choice; those rows; and the rows to score.

    Data that is mostly the model's training rows is parted into those and the rest. Other data is split first.
    """
    usable, unseen = _usable([model], data, classes), _unseen(model, data, [], classes)
    held_out = unseen[np.isin(unseen, usable)]
    if _own_held_out(model, data) is None and not 0 < len(held_out) <= len(usable) / 2:
        test = data.split(split_seed)[1]
        held_out = test[np.isin(test, held_out)] if np.isin(test, held_out).any() else held_out
    training = np.setdiff1d(usable, held_out)
    if not len(training):
        raise InputError(f"{data.name} has too few rows with a label to choose on some and score the others.")
    if model.origin is None and len(held_out):
        origin = Origin(data.name, data.fingerprint, held_out, split_seed, data.target, data.header)
        model = replace(model, origin=origin, fold=dict(data.fold) or model.fold)
    if len(new := np.intersect1d(training, unseen)):
        rows = model.numbers(data.X) if isinstance(data, Dataset) and not data.streams else summaries(data)
        labels = _labels(data.y, len(data))
        record = SeenRows.of(rows[new], labels[new])
        record = record.holding_out(rows[held_out], labels[held_out], data.fingerprint) if len(held_out) else record
        model = replace(model, seen=(*model.seen, record))
    scored = rows_to_score([model], data, classes=classes)
    log.info(f"Choosing on {len(training):,} rows, and scoring on {scored.words}.")
    return model, data.take(training), scored


def at_most(data: Source, rows: int) -> Source:
    """Evenly spaced rows, where there are more than `rows`."""
    return data if len(data) <= rows else data.take(np.linspace(0, len(data) - 1, rows).astype(np.int64))


def _has_labels(data: Source) -> bool:
    return data.y is not None and data.y.ndim == 1


def _labels(targets: np.ndarray | None, count: int) -> np.ndarray:
    """The labels that a record of rows keeps: none, unless each row has a single one."""
    return targets if targets is not None and targets.ndim == 1 else np.empty((count, 0))


def _usable(models: list[Model], data: Source, classes: bool) -> np.ndarray:
    """The numbers of the rows that have a label. Labels that a model might misread are refused."""
    for model in models:
        if not isinstance(model, Model):
            raise InputError(
                f"this needs a model, not a {type(model).__name__}. "
                "Pass a trainer's model_, from_torch(module) or us.Model(network)."
            )
    if not classes or not _has_labels(data):
        return np.arange(len(data))
    rows = np.flatnonzero(has_label(data.y))
    if not len(rows):
        raise InputError(f"no row of {data.name} has a label.")
    for model in models:
        if model.classes:
            # Rows that do not fit the model at all are the likelier mistake, so they are named first.
            model.encode(next(data.batches()).part(0, 1).inputs)
            labels = pd.unique(data.y[rows])
            # As in a table, "?" or "NA" is no label, unless the model has a class of that name.
            gaps = [label for label in labels[_unknown(model, labels)] if is_missing(str(label))]
            rows = rows[~pd.Index(data.y[rows]).isin(gaps)]
            _check_labels(model, labels[~pd.Index(labels).isin(gaps)])
    return rows


def _unknown(model: Model, y: np.ndarray) -> np.ndarray:
    """A mask of the labels that are scored, and are none of the model's classes."""
    return (model.truth(y, len(model.labels)) >= len(model.labels)) & ~model.is_unscored(y)


def _check_labels(model: Model, labels: np.ndarray) -> None:
    """Refuse distinct `labels` among which one that the model lacks may be another name for one of its classes."""
    unknown = labels[_unknown(model, labels)].tolist()
    unknown = [label for label in unknown if not any(record.held_out_label(label) for record in model.seen)]
    present = {model.labels[place] for place in model.truth(labels, len(model.labels)) if place < len(model.labels)}
    absent = [
        name for name in dict.fromkeys(model.labels) if name not in present and model.fold.get(name, name) is not None
    ]
    remedy = "Spell the labels as the model does, or leave out those rows."
    if unknown and absent:
        raise InputError(
            f"the labels {listing(unknown, 8)} are not among the model's classes, and its classes {listing(absent, 8)} "
            f"are not among the labels, so they may be the same under other names. {remedy}"
        )
    for label, name in ((label, name) for label in unknown for name in present if is_misspelling(label, name)):
        raise InputError(f'the label "{label}" is not among the model\'s classes. Is it "{name}"? {remedy}')


def _own_held_out(model: Model, data: Source) -> np.ndarray | None:
    """The rows that were held out, if this is exactly the data that the model was made from."""
    if model.origin is None:
        return None
    as_trained = data
    if isinstance(data, Dataset):
        X, y = data.X, data.y
        if model.columns and set(model.columns.names) <= set(getattr(X, "columns", ())):
            X = X[list(model.columns.names)]
        if _has_labels(data) and y.dtype.kind == "U" and model.classes and not isinstance(model.classes[0], str):
            y = pd.to_numeric(y, errors="coerce")
        as_trained = data if X is data.X and y is data.y else replace(data, X=X, y=y)
    if model.origin.fingerprint not in (as_trained.fingerprint, data.fingerprint):
        return None
    rows = model.origin.held_out
    if rows.dtype.kind != "i" or rows.ndim != 1 or not np.isin(rows, np.arange(len(data))).all():
        raise InputError("the model's list of held-out rows is damaged. Save or export the model again.")
    return rows


def _unseen(model: Model, data: Source, warnings: list[str], classes: bool) -> np.ndarray:
    """The numbers of the rows that the model has neither learned from nor been tuned on. It adds any `warnings`."""
    rows, records = _own_held_out(model, data), model.seen
    if rows is None:
        # Where data comes split, a model of unknown origin has presumably learned from its training part.
        rows = np.arange(len(data)) if data.test_rows is None else data.test_rows
    elif model.origin:
        records = tuple(record for record in records if record.data != model.origin.fingerprint)
    for record in records:
        if not len(rows):
            break
        # A stream gives the rows that are taken from it in its own order.
        rows = np.sort(rows) if data.streams else rows
        found = _recognise(record, model, data if np.array_equal(rows, np.arange(len(data))) else data.take(rows))
        if found.relabelled and classes:
            raise InputError(
                f"{found.used.sum():,} of these rows are ones that the model learned from, but nearly all have another "
                "label now, so the classes seem to be named or numbered otherwise. Give the labels as in training."
            )
        if found.unsure:
            warnings.append(
                "These rows have been rounded since the model learned from some of them, so not all of those may have "
                "been recognised. To be sure, give the values with the digits that they had."
            )
        if found.by_chance:
            log.info(
                f"{found.by_chance:,} of these rows equal one that the model has seen, as chance explains. They stay."
            )
        rows = rows[~found.used]
    return rows


def _recognise(record: SeenRows, model: Model, data: Source) -> Recognised:
    """What a record says of the data's rows, read as it was made: from their summaries, or from themselves."""
    if len(record.ties) == WIDTH and not model.columns:
        found = record.recognise(summaries(data), _labels(data.y, len(data)))
        if found.used.any():
            return found
    parts = [
        Recognised(np.zeros(batch.stop - batch.start, np.bool_))
        if isinstance(batch.inputs, tuple | dict)
        else record.recognise(model.numbers(batch.inputs), _labels(batch.targets, batch.stop - batch.start))
        for batch in data.batches()
    ]
    used, by_chance, relabelled, unsure = zip(*parts, strict=True)
    return Recognised(np.concatenate(used), sum(by_chance), any(relabelled), any(unsure))
