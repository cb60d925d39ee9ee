"""A table as a Dataset: which column is the label, and which are features."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.data.dataset import Dataset
from unscathed.data.tables.arff_files import read_arff
from unscathed.data.tables.categories import why_no_categories
from unscathed.data.tables.cells import LABEL_NAMES, Cells, Declared, filled, plain, read_cells
from unscathed.data.tables.columns import Column, decimal_marks
from unscathed.support import limits
from unscathed.support.errors import InputError, listing, unknown


@dataclass(frozen=True)
class Expected:
    """What a model wants of a table. Without `features`, it wants `width` columns by position."""

    width: int | None = None
    features: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    target: str | None = None
    header: tuple[str, ...] = ()
    classes: tuple[Any, ...] = ()

    def joined(self, others: Sequence["Expected"]) -> "Expected":
        """This, with the further columns that other models want. Columns by position stay as they are."""
        if not self.features:
            return self
        named = [self, *(each for each in others if not all(map(str.isdecimal, each.features)))]
        features, text = (
            dict.fromkeys(n for each in named for n in getattr(each, part)) for part in ("features", "text")
        )
        return replace(self, features=tuple(features), text=tuple(text))


def _find(name: str, names: list[str]) -> str:
    """A column by its name or, failing that, its number from 1."""
    for each in names:
        if plain(each) == plain(name):
            return each
    number = plain(name).removeprefix("column ")
    if number.isdecimal() and 1 <= int(number) <= len(names):
        return names[int(number) - 1]
    raise unknown("column", name, names)


def _columns(cells: Cells, names: list[str]) -> dict[str, Column]:
    sample = [cell for row in cells.rows[: 1 + 5000 // len(names)] for cell in row]
    marks = {"."} if cells.declared else decimal_marks(sample)
    found = zip(names, zip(*cells.rows, strict=True), cells.declared or [None] * len(names), strict=True)
    return {name: Column(name, column, cells.lines, marks, declared) for name, column, declared in found}


def _guess_quantity(columns: list[Column]) -> str:
    """The column that a regression predicts: the one called target or label, or else the last."""
    named = [column.name for column in columns if plain(column.name) in LABEL_NAMES and column.is_numeric]
    last = columns[-1]
    if len(named) == 1 and (plain(named[0]) not in ("y", "class") or named[0] == last.name):
        return named[0]
    if named:
        candidates = listing(dict.fromkeys([*named, last.name]))
        raise InputError(f"the target column is ambiguous: it could be {candidates}. Name it with --target.")
    return last.name


def _guess_label(columns: list[Column]) -> str:
    named = [column for column in columns if plain(column.name) in LABEL_NAMES]
    if len(named) > 1 or (named and plain(named[0].name) == "y"):
        named = [column for column in named if column.is_categorical]
    candidates = named or [column for column in columns if column.is_categorical and column.varies]
    words = [column for column in candidates if not column.is_numeric]
    first, last = columns[0], columns[-1]
    if len(named) == 1 or not candidates:
        return (named or [last])[0].name
    # In an ARFF file, the class comes last by convention.
    by_convention = last.declared is Declared.NOMINAL
    if not named and last in candidates and (by_convention or not words or (last in words and first not in words)):
        return last.name
    # A numeric last column may be a continuous target, so only labels in front are taken unasked.
    if candidates == [first] or (words == [first] == candidates[:1] and last not in candidates):
        return first.name
    raise InputError(
        f"the label column is ambiguous: it could be {listing(c.name for c in candidates)}"
        + ("" if last in candidates else f' ("{last.name}" has too many values)')
        + ". Name it with --target."
    )


def _names(cells: Cells, expected: Expected) -> list[str]:
    """The file's column names or, where it or the model's own table had none, the model's by position."""
    unnamed = all(name.startswith("column ") for name in expected.features)
    if expected.features and (unnamed or not cells.has_header):
        without_label = [name for name in expected.header if name != expected.target]
        for layout in (expected.header, without_label, expected.features):
            if len(layout) == len(cells.names):
                return list(layout)
    return cells.names


def read_table(
    path: Path,
    target: str | None,
    ignore: Sequence[str],
    keep: Sequence[str],
    expected: Expected | None,
    labelled: bool,
    continuous: bool,
) -> Dataset:
    """Read a table, whose targets are labels or `continuous`. Without `labelled`, it keeps every row and has none."""
    expected = expected or Expected()
    known = {plain(name) for name in (target or "", *expected.features) if name}
    cells = read_arff(path) if path.suffix.lower() == ".arff" else read_cells(path, known)
    names = _names(cells, expected)
    own_name = dict(zip(cells.names, names, strict=True))
    ignored, kept = ({own_name[_find(name, cells.names)] for name in given} for given in (ignore, keep))
    usable = [name for name in names if name not in ignored]
    if not usable:
        raise InputError("--ignore leaves no column.")
    notes = [f'left out "{name}"' for name in names if name in ignored]
    columns = _columns(cells, names)

    if target is not None:
        target = own_name[_find(target, cells.names)]
    elif labelled and expected.target:
        target = _find(expected.target, names)
    elif labelled or (not expected.features and expected.width not in (None, len(usable))):
        wanted = set(map(plain, expected.features))
        candidates = [columns[name] for name in usable if plain(name) not in wanted] or [columns[names[-1]]]
        target = _guess_quantity(candidates) if continuous else _guess_label(candidates)
    elif not expected.features and expected.width is None:
        # A module does not say how many features it takes, but such a name is not a feature's.
        target = next((name for name in usable if plain(name) in LABEL_NAMES - {"y"} and name not in kept), None)
        notes += [f'left out the labels in "{target}"'] if target else []

    labels = None
    if labelled and target is not None:
        place = names.index(target)
        # A model may know a class that is spelled as a gap is, such as NA for North America.
        column = columns[target]
        gaps = {cell for cell in set(column.cells) if column.is_gap(cell) and cell.strip() not in expected.classes}
        rows = [n for n, row in enumerate(cells.rows) if row[place] not in gaps and _has_features(row, place)]
        if not rows:
            raise InputError(f'no row has both features and a label in "{target}".')
        if len(rows) < len(cells.rows):
            marks = "".join(f' ("{cell}" is no label)' for cell in sorted({gap.strip() for gap in gaps} - {""}))
            notes.append(f"left out {len(cells.rows) - len(rows):,} rows without a label or without features{marks}")
            cells = replace(cells, rows=[cells.rows[n] for n in rows], lines=[cells.lines[n] for n in rows])
            columns = _columns(cells, names)
        trusted = target in kept or target == expected.target
        labels = columns[target].quantities() if continuous else columns[target].labels(trusted, expected.classes)

    if expected.features:
        features = _expected_features(columns, expected)
    else:
        features = _features([columns[name] for name in usable if name != target], names[0], kept, notes)
    X = pd.DataFrame(features)
    if missing := int(X.isna().sum().sum()):
        notes.append(f"{missing:,} missing values, which a model trained here fills from its training rows")
    target = target if labelled else None
    return Dataset(
        X, labels, path.stem, target=target, header=tuple(names), notes=tuple(notes), continuous=continuous
    ).labelled()


def _has_features(row: list[str], label: int) -> bool:
    return bool(row[label - 1].strip()) or filled(row) > 1


def _expected_features(columns: dict[str, Column], expected: Expected) -> dict[str, np.ndarray]:
    by_name = {plain(name): column for name, column in columns.items()}
    if absent := [name for name in expected.features if plain(name) not in by_name]:
        raise InputError(f"the model needs the columns {listing(absent)}, but the table has {listing(columns)}.")
    found = {name: by_name[plain(name)] for name in expected.features}
    return {name: column.texts if name in expected.text else column.numbers for name, column in found.items()}


def _features(columns: list[Column], first: str, kept: set[str], notes: list[str]) -> dict[str, Any]:
    """The columns to learn from. Text is marked as categorical, so that no trainer judges it again."""
    features = {}
    for column in columns:
        if column.name in kept:
            features[column.name] = _kept(column)
        elif reason := _why_left_out(column, column.name == first):
            notes.append(f'left out "{column.name}", which {reason} (--keep uses it)')
        else:
            features[column.name] = column.numbers if column.is_numeric else pd.Categorical(column.texts)
    if not features:
        remedy = "; ".join(notes) or "Separate columns by commas, semicolons, tabs or spaces"
        raise InputError(f"it has no feature columns. {remedy[0].upper()}{remedy[1:]}.")
    if words := [name for name, values in features.items() if values.dtype != np.float64]:
        notes.append(f"one-hot encoded {listing(words, 6)}")
    return features


def _why_left_out(column: Column, first: bool) -> str | None:
    if column.declared is Declared.DATE:
        return "holds dates"
    if column.looks_like_id(first):
        return "looks like a row id"
    if column.declared is Declared.NOMINAL and len(set(column.cells)) <= limits.CATEGORIES:
        return None
    return None if column.is_numeric else why_no_categories(column.name, column.texts)


def _kept(column: Column) -> np.ndarray | pd.Categorical:
    """Numbers, if the column holds nothing else, and otherwise text."""
    with suppress(InputError):
        if column.is_numeric:
            return column.numbers
    return pd.Categorical(column.texts)
