"""Which columns of text hold categories, and which hold ids, dates or comments that nothing can be learned from."""

import re

import numpy as np
import pandas as pd

ID_NAME = re.compile(r"(?i:(.*[\s_.-])?id|index|row|no\.?|#|unnamed: 0)|.*[a-z]I[dD]")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/])\d\d?\3\d\d(\d\d)?|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[ .-]+{_MONTH}[ .,-]+\d{{2,4}}"
    rf"|{_MONTH}[ .]+\d\d?,? \d{{4}})([T ,]+\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
_FEW, _MOST = 20, 200
_ROWS_A_CATEGORY = 3
_WORDS_A_SENTENCE = 4


def are_dates(texts: list[str]) -> bool:
    return bool(texts) and 10 * sum(_DATE.fullmatch(text.strip()) is not None for text in texts) >= 9 * len(texts)


def why_no_categories(name: str, values: np.ndarray | pd.Series) -> str | None:
    """Words that say why a text column should not be one-hot encoded, or None where it should."""
    counts = pd.Series(values).dropna().astype(str).str.casefold().value_counts()
    texts = counts.index[:1000].tolist()
    if are_dates(texts):
        return "holds dates"
    if len(counts) > _FEW and ID_NAME.fullmatch(name):
        return "holds ids"
    if len(counts) > min(_MOST, max(_FEW, counts.sum() / _ROWS_A_CATEGORY)):
        return f"has {len(counts):,} different texts"
    if len(counts) > 2 and counts.median() <= 2 and np.mean([len(t.split()) for t in texts]) >= _WORDS_A_SENTENCE:
        return "holds free text"
    return None
