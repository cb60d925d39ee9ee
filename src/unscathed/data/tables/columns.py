"""What a column of text cells holds: numbers, categories, labels or row ids."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from unscathed.data.labels import as_numbers
from unscathed.data.tables.categories import ID_NAME, are_dates
from unscathed.data.tables.cells import Declared, is_missing, is_number
from unscathed.support import limits
from unscathed.support.errors import InputError
from unscathed.support.files import from_cell

# A number as it is written with each decimal mark; the other mark may group thousands.
_WRITTEN = {
    ".": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}(,\d{3})+|(?=\.\d))(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+|(?=,\d))(,\d*)?([eE][+-]?\d+)?"),
}
_FEW_CLASSES = 20


def _tidy(cell: str) -> str:
    return re.sub(r"(?<=\d)[ \u00a0\u202f'’](?=\d{3})", "", cell.strip().replace("−", "-"))


def decimal_marks(cells: Sequence[str]) -> set[str]:
    """The decimal marks that these cells prove. 1,234 and 1.234 prove neither."""
    readings = ([mark for mark, form in _WRITTEN.items() if form.fullmatch(_tidy(cell))] for cell in cells)
    return {marks[0] for marks in readings if len(marks) == 1}


def _with_decimal_point(cell: str, value: float) -> str:
    """A cell that was read as `value`, with its own digits, a decimal point, and no thousands separator."""
    text = _tidy(cell)
    if re.fullmatch(r"[+-]?\d\.\d{6,}[eE][+-]\d\d", text):
        # NumPy's savetxt writes every number so, and the spelling means nothing.
        return np.format_float_positional(value, trim="-")
    plain = text.replace(",", "")
    with suppress(ValueError):
        if float(plain) == value:
            return plain
    return text.replace(".", "").replace(",", ".")


@dataclass(frozen=True)
class Column:
    """`marks` are the decimal marks that the table as a whole proves."""

    name: str
    cells: Sequence[str]
    lines: Sequence[int]
    marks: set[str]
    declared: Declared | None = None

    def is_gap(self, cell: str) -> bool:
        """Whether a cell marks a missing value. A declared category is none, even if it is called NA."""
        return not cell.strip() if self.declared is Declared.NOMINAL else is_missing(cell)

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, list[str]]:
        codes, distinct = pd.factorize(np.array(self.cells, dtype=object))
        return codes, distinct.tolist()

    @cached_property
    def _plain_numbers(self) -> np.ndarray | None:
        """The quick way, for the usual column of nothing but numbers with decimal points."""
        if "," not in self.marks and not any("_" in cell for cell in self.cells[:20]):
            with suppress(ValueError):
                values = np.array(self.cells, dtype=np.float64)
                return None if np.isinf(values).any() else values
        return None

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most of what is not missing is a number."""
        if self.declared is not None:
            return self.declared is Declared.NUMERIC
        if self._plain_numbers is not None:
            return True
        codes, distinct = self._distinct
        if are_dates([cell for cell in distinct[:100] if not is_missing(cell)]):
            return False
        votes = np.array([0 if is_missing(c) else 1 if is_number(_tidy(c)) else -1 for c in distinct])
        return bool(votes[codes].sum() >= 0)

    def _refuse(self, cell: str, why: str) -> InputError:
        line = self.lines[self.cells.index(cell)]
        return InputError(f'line {line}, column "{self.name}": "{cell.strip()}" {why}')

    @cached_property
    def numbers(self) -> np.ndarray:
        """Float values, NaN where missing."""
        if self._plain_numbers is not None:
            return self._plain_numbers
        codes, distinct = self._distinct
        marks = decimal_marks(distinct) or self.marks
        mark = next(iter(marks)) if len(marks) == 1 else "."
        values = np.full(len(distinct), np.nan)
        for place, cell in enumerate(distinct):
            text = _tidy(cell)
            if is_missing(text) or text in ("-", "."):
                continue
            if len(marks) != 1 and "," in text and is_number(text):
                raise self._refuse(cell, "may have a decimal comma or a thousands separator. Use one decimal mark.")
            if _WRITTEN[mark].fullmatch(text):
                values[place] = float(text.replace("," if mark == "." else ".", "").replace(",", "."))
            if not np.isfinite(values[place]):
                raise self._refuse(
                    cell,
                    "is not a number. Correct it, or name the column in --ignore, or in --keep to read it as text.",
                )
        return values[codes]

    @cached_property
    def texts(self) -> np.ndarray:
        """Text without padding, None where missing."""
        codes, distinct = self._distinct
        return np.array([None if self.is_gap(c) else from_cell(" ".join(c.split())) for c in distinct], object)[codes]

    @cached_property
    def _all_numbers(self) -> bool:
        return self.is_numeric and (
            self._plain_numbers is not None or all(is_missing(c) or is_number(c) for c in self._distinct[1])
        )

    @cached_property
    def _levels(self) -> np.ndarray:
        values = self.numbers if self._all_numbers else self.texts
        return pd.unique(values[~pd.isna(values)])

    @property
    def is_categorical(self) -> bool:
        """Whether it has few enough values to be the label."""
        count, rows = len(self._levels), len(self.cells)
        if self.declared in (Declared.NOMINAL, Declared.DATE):
            return self.declared is Declared.NOMINAL and count <= limits.CLASSES
        if not self._all_numbers:
            return count <= min(limits.CLASSES, max(_FEW_CLASSES, rows // 2))
        if np.any(self._levels % 1):
            return count <= min(_FEW_CLASSES, rows // 5)
        # A measurement in whole numbers has many values, and a tail of rare ones.
        rare = np.mean(np.unique(self.numbers, return_counts=True)[1] <= 2)
        return bool(count <= _FEW_CLASSES or (count <= limits.CLASSES and rare <= 0.1))

    @property
    def varies(self) -> bool:
        return len(self._levels) > 1

    def labels(self, trusted: bool, classes: Sequence[object] = ()) -> np.ndarray:
        """The column as labels: numbers where that loses nothing, and otherwise text.

        Labels that will be matched to a model's `classes` of text stay as they are written.
        """
        if not trusted and not self.is_categorical:
            nature = "is continuous" if self._all_numbers else "looks like a row id"
            hint = " For a quantity, give --task regression." if self._all_numbers else ""
            raise InputError(
                f'the label column "{self.name}" {nature}: it has {len(self._levels):,} values in '
                f"{len(self.cells):,} rows. Name a column of classes with --target, "
                f"or this one in --keep too if it does hold classes.{hint}"
            )
        codes, distinct = self._distinct
        names = [from_cell(" ".join(cell.split())) for cell in distinct]
        if self._all_numbers:
            values = self.numbers[np.unique(codes, return_index=True)[1]]
            names = [_with_decimal_point(name, value) for name, value in zip(names, values, strict=True)]
        if any(isinstance(each, str) for each in classes):
            return np.array(names)[codes]
        if self._all_numbers:
            # Classes that are numbers have no spelling to tell labels apart by.
            if (numbers := as_numbers(names)) is None and classes:
                numbers = as_numbers([np.format_float_positional(value, trim="-") for value in values])
            return (np.array(names) if numbers is None else numbers)[codes]
        if self.declared is not None and (numbers := as_numbers(names)) is not None:
            return numbers[codes]
        spellings: dict[str, str] = {}
        for label in self._levels:
            if len(label) > 1 and spellings.setdefault(label.casefold(), label) != label:
                raise InputError(
                    f'the labels "{spellings[label.casefold()]}" and "{label}" in "{self.name}" differ only in '
                    "letter case. Spell each class one way."
                )
        return np.array(names)[codes]

    def quantities(self) -> np.ndarray:
        """The column as the targets of a regression."""
        if not self.is_numeric:
            raise InputError(
                f'regression needs numbers to predict, but the column "{self.name}" holds categories or text. '
                "Name another with --target."
            )
        return self.numbers

    def looks_like_id(self, first: bool) -> bool:
        count = len(self.cells)
        if count < 10 or len(self._levels) < 0.9 * count:
            return False
        if not self.is_numeric:
            return True
        if not self._all_numbers or np.any(self._levels % 1):
            return False
        steps = np.diff(self.numbers)
        counting = np.ptp(self._levels) < count
        return bool(ID_NAME.fullmatch(self.name) or counting or (first and np.mean(steps >= 0) > 0.7))
