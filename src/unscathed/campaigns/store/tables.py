"""The CSV files of a result folder."""

import codecs
import csv
import io
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unscathed.models.tasks.scale import Scale
from unscathed.support import files
from unscathed.support.errors import InputError, reading

_WHO = {"data": "category", "split": "int64", "method": "category", "network": "int64"}
_SORTED_BY = ("data", "method", "only", "split", "network", "rate", "trial")


def trial_columns(run: dict[str, Any]) -> dict[str, str]:
    """The columns of a run's trials.csv, with their types. Only a classifier's has "correct"."""
    correct = ["correct"] if Scale.of_run(run).column == "accuracy" else []
    counts = ["trial", "sites", "faulted", "altered", "samples", *correct, "changed", "nonfinite"]
    point = {"fault": "category", "only": "category", **({"count": "int64"} if "counts" in run["settings"] else {})}
    return {"task": "str", **_WHO, **point, "rate": "float64", **dict.fromkeys(counts, "int64"), "score": "float64"}


def network_columns(run: dict[str, Any]) -> dict[str, str]:
    """The columns of a run's networks.csv, with their types."""
    return {
        **_WHO,
        "neurons": "int64",
        "synapses": "int64",
        Scale.of_run(run).column: "float64",
        "g_0.3": "float64",
        "seconds": "float64",
        "input_neurons": "int64",
        "input_spikes": "float64",
        "bits": "int64",
        "baseline": "float64",
        "off_chip": "str",
    }


def one_line(name: object) -> str:
    """A name as a table holds it."""
    return " ".join(str(name).splitlines())


def line(cells: Iterable[Any]) -> str:
    """One row without its line end. Text that a spreadsheet would run is escaped."""
    text = io.StringIO()
    safe = (files.as_cell(one_line(cell)) if isinstance(cell, str) else cell for cell in cells)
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
    """A table with these columns. Names stay text, even those that look like numbers."""
    with reading(source, "table of results"):
        gaps = {name: ["", "nan"] for name, kind in columns.items() if kind == "float64"}
        table = pd.read_csv(
            io.BytesIO(content),
            dtype={name: object if kind == "category" else kind for name, kind in columns.items()},
            keep_default_na=False,
            na_values=gaps,
        )[list(columns)]
    for name in (name for name, kind in columns.items() if kind == "category"):
        codes, names = pd.factorize(table[name], sort=True)
        table[name] = pd.Categorical.from_codes(codes, pd.Index(map(files.from_cell, names), dtype="str"))
    return table


def _distinct(table: pd.DataFrame, source: object) -> pd.DataFrame:
    """Trials or networks with each of them once, under its own row number. Two unlike rows for one are refused."""
    key = [name for name in _SORTED_BY if name in table]
    if not table.duplicated(key).any():
        return table
    table = table[~table.drop(columns="seconds", errors="ignore").duplicated()]
    if (twice := table.duplicated(key)).any():
        raise InputError(
            f"{source}: line {twice.idxmax() + 2} has other results than an earlier line for the same "
            f"{'trial' if 'trial' in table else 'network'}. Delete both, and run the command again."
        )
    return table


def _check_names(table: pd.DataFrame, listed: dict[str, Sequence[str]], source: object) -> None:
    """Refuse rows of some data, method or selection that the run does not list, as when a spreadsheet changed one."""
    for column in listed.keys() & set(table):
        for name in sorted(set(table[column].cat.categories) - set(listed[column])):
            raise InputError(f'{source}: its {column} "{name}" is not one of this run. Was the file edited?')


@cache
def _without_rows(*columns: tuple[str, str]) -> pd.DataFrame:
    return parse(",".join(dict(columns)).encode(), dict(columns), None)


def read(content: bytes, columns: dict[str, str], listed: dict[str, Sequence[str]], source: object) -> pd.DataFrame:
    """The trials or the networks in a table's content, which may be cut short anywhere."""
    if (content := whole_lines(content)).strip() in (b"", ",".join(columns).encode()):
        return _without_rows(*columns.items()).copy()
    table = parse(content, columns, source)
    _check_names(table, listed, source)
    return _distinct(table, source)


def order(table: pd.DataFrame, listed: dict[str, Sequence[str]]) -> np.ndarray:
    """The rows' places once sorted, with names in the order that `listed` gives."""
    keys = [
        table[name].map({each: place for place, each in enumerate(listed[name])}).astype(float)
        if name in listed
        else table[name]
        for name in _SORTED_BY
        if name in table
    ]
    return np.lexsort(keys[::-1])


class TableLog:
    """A CSV table that grows by whole rows: in a file or, without a path, in memory."""

    def __init__(self, path: Path | None, columns: dict[str, str], listed: dict[str, Sequence[str]]) -> None:
        self.path, self.columns, self.listed = path, columns, listed
        self._memory = bytearray((",".join(columns) + "\n").encode())
        self._table: pd.DataFrame | None = None
        if path:
            self._prepare(path)

    def _prepare(self, path: Path) -> None:
        """Leave the file with our header and whole rows only, so that more can be appended."""
        content = path.read_bytes() if path.exists() else b""
        header = content.partition(b"\n")[0].removeprefix(codecs.BOM_UTF8).strip()
        if not self._memory.startswith(header) or (b"\n" in content and header != self._memory.strip()):
            raise InputError(f"{path}: its columns are not as they were written, so no row can be added. Restore it.")
        if not (whole := whole_lines(content)):
            files.write(path, bytes(self._memory))
        elif len(whole) < len(content):
            os.truncate(path, len(whole))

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
            self._table = read(self._content(), self.columns, self.listed, self.path)
        return self._table

    def sorted(self) -> pd.DataFrame:
        """Put the rows in order, each once, in the file too, so that it does not show which task finished first."""
        table = self.table()
        table = table.iloc[order(table, self.listed)]
        places = table.index.to_numpy()
        self._table = table = table.reset_index(drop=True)
        if np.any(np.diff(places) < 0) or self._content().count(b"\n") > 1 + len(table):
            header, *rows = filter(bytes.strip, self._content().splitlines(keepends=True))
            content = b"".join([header, *(rows[place] for place in places)])
            if self.path:
                files.write(self.path, content)
            else:
                self._memory[:] = content
        return table
