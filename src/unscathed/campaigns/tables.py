"""The CSV files of a result folder."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.support import files
from unscathed.support.errors import reading

_COUNTS = ["trial", "sites", "faulted", "altered", "samples", "correct", "changed", "nonfinite"]
_WHO = {"data": "category", "split": "int64", "method": "category", "network": "int64"}
TRIALS = {
    "task": "str",
    **_WHO,
    "fault": "category",
    "only": "category",
    "rate": "float64",
    **dict.fromkeys(_COUNTS, "int64"),
    "score": "float64",
}
NETWORKS = {
    **_WHO,
    "neurons": "int64",
    "synapses": "int64",
    "accuracy": "float64",
    "g_0.3": "float64",
    "seconds": "float64",
    "input_neurons": "int64",
    "input_spikes": "float64",
    "bits": "int64",
    "baseline": "float64",
    "off_chip": "str",
}


def line(cells: Iterable[Any]) -> str:
    """One row without its line end. Text that a spreadsheet would run is escaped."""
    text = io.StringIO()
    safe = (files.as_cell(" ".join(cell.splitlines())) if isinstance(cell, str) else cell for cell in cells)
    csv.writer(text, lineterminator="").writerow("" if cell != cell else cell for cell in safe)
    return text.getvalue()


def to_csv(table: pd.DataFrame) -> str:
    text = table.select_dtypes(exclude=["number", "bool"])
    safe = {name: table[name].map(lambda cell: files.as_cell(str(cell))) for name in text}
    return table.assign(**safe).to_csv(index=False, lineterminator="\n")


def whole_lines(content: bytes) -> bytes:
    """Without a last row that an interruption left half written."""
    return content[: content.rfind(b"\n") + 1]


def parse(content: bytes, columns: dict[str, str], source: object) -> pd.DataFrame:
    with reading(source, "table of results"):
        gaps = {name: ["", "nan"] for name, kind in columns.items() if kind == "float64"}
        table = pd.read_csv(
            io.BytesIO(content),
            dtype=columns,
            keep_default_na=False,
            na_values=gaps,
        )[list(columns)]
    for name in table.select_dtypes("category"):
        table[name] = table[name].cat.rename_categories(files.from_cell)
    return table


def order(table: pd.DataFrame, listed: dict[str, Sequence[str]]) -> np.ndarray:
    """The rows' places once sorted, with names in the order that `listed` gives."""
    keys = [
        table[name].map({each: place for place, each in enumerate(listed[name])}).astype(float)
        if name in listed
        else table[name]
        for name in ("data", "method", "only", "split", "network", "rate", "trial")
        if name in table
    ]
    return np.lexsort(keys[::-1])


class Ledger:
    """A CSV table that grows by whole rows: in a file or, without a path, in memory."""

    def __init__(self, path: Path | None, columns: dict[str, str]) -> None:
        self.path, self.columns = path, columns
        self._memory = bytearray((",".join(columns) + "\n").encode())
        self._table: pd.DataFrame | None = None
        if path and path.exists():
            content = path.read_bytes()
            if (whole := whole_lines(content)) and len(whole) < len(content):
                with path.open("r+b") as file:
                    file.truncate(len(whole))
            if whole:
                return
        if path:
            files.write(path, bytes(self._memory))

    def append(self, rows: str) -> None:
        self._table = None
        if self.path is None:
            self._memory += rows.encode()
            return
        with self.path.open("ab") as file:
            file.write(rows.encode())

    def _content(self) -> bytes:
        return self.path.read_bytes() if self.path else bytes(self._memory)

    def table(self) -> pd.DataFrame:
        if self._table is None:
            self._table = parse(self._content(), self.columns, self.path)
        return self._table

    def sorted(self, listed: dict[str, Sequence[str]]) -> pd.DataFrame:
        """Put the rows in order, in the file too, so that it does not show which task finished first."""
        table = self.table()
        places = order(table, listed)
        if np.any(np.diff(places) < 0):
            self._table = table = table.iloc[places].reset_index(drop=True)
            header, *rows = filter(bytes.strip, self._content().splitlines(keepends=True))
            content = b"".join([header, *(rows[place] for place in places)])
            if self.path:
                files.write(self.path, content)
            else:
                self._memory[:] = content
        return table
