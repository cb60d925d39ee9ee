"""Labels as names: which rows have one, and which class each of them means."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from unscathed.support.errors import InputError, listing

UNKNOWN = -1
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?")
_WHOLE = re.compile(r"[+-]?(0|[1-9]\d{0,17})(\.0*)?")
# A number without leading or trailing zeros, but for the one in 2.0.
_SHORTEST = re.compile(r"[+-]?((0|[1-9]\d{0,14})(\.0)?|(0|[1-9]\d*)?\.\d*[1-9])")
_LONG_WORD = 5


def label_names(labels: Any) -> np.ndarray:
    """Labels as text, so that 1, 1.0 and "1" are one class."""
    codes, distinct = pd.factorize(np.asarray(labels), use_na_sentinel=False)
    return np.array([_name(label) for label in distinct.tolist()], dtype=object)[codes]


def has_label(y: np.ndarray) -> np.ndarray:
    """A mask of the rows whose label is not NaN, None or blank."""
    codes, distinct = pd.factorize(y)
    return np.array([*(bool(str(label).strip()) for label in distinct), False])[codes]


def as_numbers(names: Sequence[str]) -> np.ndarray | None:
    """The labels as numbers, or None where a number would lose how one is spelled, as with 007 or 1.10."""
    if all(_WHOLE.fullmatch(name) for name in names):
        return np.array([int(name.partition(".")[0]) for name in names], np.int64)
    return np.array(names, np.float64) if all(_SHORTEST.fullmatch(name) for name in names) else None


@lru_cache(4096, typed=True)
def meaning(label: Any) -> str:
    """What labels have in common if they differ only in letter case, spacing, or how a number is written."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    text = {"true": "1", "false": "0"}.get(text, text)
    if not _NUMBER.fullmatch(text):
        return re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", text)
    number = Decimal(text)
    # Seven digits are what a label keeps in a float32 array.
    return str(int(number)) if number == int(number) else f"{float(number):.7g}"


def match_labels(labels: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """For each of some distinct labels, the place of the class that it means, or UNKNOWN.

    A class of the very same name comes first, then one that is plainly the same. A label that could mean
    two classes is refused, and so are two codes such as 1.1 and 1.10 that would fall into one class.
    """
    by_name: dict[str, int] = {}
    by_meaning: dict[str, list[int]] = {}
    for place, each in enumerate(classes):
        if by_name.setdefault(_name(each), place) == place:
            by_meaning.setdefault(meaning(each), []).append(place)
    found: list[int] = []
    spellings: dict[int, str] = {}
    for label in labels:
        alike = by_meaning.get(meaning(label), [])
        # A number has lost its spelling, so it cannot choose between classes that differ in nothing else.
        if _name(label) in by_name and (isinstance(label, str) or not isinstance(classes[alike[0]], str)):
            alike = [by_name[_name(label)]]
        if len(alike) > 1:
            raise InputError(
                f'the label "{label}" could mean any of the classes {listing(classes[place] for place in alike)}. '
                "Give the labels as text, spelled as the model spells them."
            )
        found.append(alike[0] if alike else UNKNOWN)
        if alike and isinstance(classes[alike[0]], str) and _is_code(label):
            other = spellings.setdefault(alike[0], label)
            if other != label and not (_WHOLE.fullmatch(other) and _WHOLE.fullmatch(label)):
                raise InputError(
                    f'the labels "{other}" and "{label}" may be one class or two, and the model knows only '
                    f'"{classes[alike[0]]}". Spell them alike, or leave out the rows of the other class.'
                )
    return np.array(found, np.int64)


def _name(label: Any) -> str:
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def _is_code(label: Any) -> bool:
    """Whether a label is text in which the spelling may be all that tells two classes apart."""
    return isinstance(label, str) and (len(label) == 1 or _NUMBER.fullmatch(label) is not None)


def never_seen(y: np.ndarray, unknown: np.ndarray) -> list[str]:
    """A sentence on the rows, marked `unknown`, whose class a model was not trained on; none without such rows."""
    counts = pd.Series(label_names(y[unknown])).value_counts()
    named = listing((f'"{name}" ({count:,})' for name, count in counts.items()), 8)
    words = f"{counts.sum():,} of the rows scored are of a class that training never saw, and count as wrong: {named}."
    return [words] if len(counts) else []


def is_misspelling(label: Any, other: Any) -> bool:
    """Whether two labels differ by one slip of the keyboard in a long word."""
    first, second = meaning(label).split(), meaning(other).split()
    if len(first) != len(second):
        return False
    differing = [pair for pair in zip(first, second, strict=True) if pair[0] != pair[1]]
    if len(differing) != 1 or not all(word.isalpha() and len(word) >= _LONG_WORD for word in differing[0]):
        return False
    one, two = ({word, *(word[:at] + word[at + 1 :] for at in range(len(word)))} for word in differing[0])
    return bool(one & two)
