"""Defect maps: a Damage as CSV, with a row for each site."""

import csv
from itertools import groupby
from pathlib import Path

import numpy as np

from unscathed.data.tables.cells import plain, text_rows
from unscathed.faults.damage import Damage
from unscathed.faults.edit import KEYED_OPERATIONS, OPERATIONS, Edit
from unscathed.faults.sampling import as_indices
from unscathed.faults.sites import BIT_OPERATIONS
from unscathed.support import files, limits
from unscathed.support.errors import InputError, check_choice, reading

COLUMNS = ("group", "index", "operation", "operand", "window", "key")


def save_defects(damage: Damage, path: str | Path) -> None:
    """Write a damage as a defect map."""
    if damage.is_transient:
        raise InputError("transient flips are no defects of a chip, so no defect map holds them. Replay their trial.")
    with files.atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for edit in damage.edits:
            index = as_indices(edit.index)
            operands = np.broadcast_to(edit.operand, index.shape).tolist()
            window = "{}:{}".format(*edit.window) if edit.window else ""
            # In hexadecimal, a spreadsheet leaves 64-bit numbers as they are.
            key = hex(edit.key) if edit.operation in KEYED_OPERATIONS else ""
            written = hex if edit.operation in BIT_OPERATIONS else repr
            writer.writerows(
                (files.as_cell(edit.group), site, edit.operation, written(operand), window, key)
                for site, operand in zip(index.tolist(), operands, strict=True)
            )


def load_defects(path: str | Path) -> Damage:
    """Read a defect map. It needs the columns group, index and operation; operand, window and key may follow."""
    path = files.existing(path, limits.TEXT_BYTES)
    with reading(path, "defect map"):
        rows = text_rows(path)
        start = next((n for n, (_, row) in enumerate(rows) if set(COLUMNS[:3]) <= set(map(plain, row))), None)
        if start is None:
            raise InputError("it needs a header with the columns group, index and operation.")
        names = list(map(plain, rows[start][1]))
        defects = [
            _defect(line, dict(zip(names, map(str.strip, row), strict=False))) for line, row in rows[start + 1 :]
        ]
        edits = []
        for (group, operation, window, key), run in groupby(defects, key=lambda defect: defect[0]):
            _, sites, operands = zip(*run, strict=True)
            index, values = (
                np.array(sites, np.int64),
                np.array(operands, np.uint64 if operation in BIT_OPERATIONS else float),
            )
            # An edit names a site once, so a site that is listed again goes into a further edit.
            while len(index):
                distinct, first = np.unique(index, return_index=True)
                edits.append(Edit(group, distinct, operation, values[first], window, key))
                index, values = np.delete(index, first), np.delete(values, first)
    return Damage(tuple(edits), faulted=len(defects))


def _defect(line: int, cells: dict[str, str]) -> tuple[tuple, int, float]:
    try:
        operation, text = cells.get("operation", "").lower(), cells.get("operand", "")
        check_choice("operation", operation, (each for each in OPERATIONS if each != "flip"))
        if not text and operation not in ("remove", "random"):
            raise InputError(f'"{operation}" needs an operand.')
        operand = int(text, 0) if operation in BIT_OPERATIONS else float(text.replace(",", ".") or 0)
        window = tuple(map(int, cells["window"].split(":"))) if cells.get("window") else None
        key = int(cells.get("key") or "0", 0)
        if window and (len(window) != 2 or not 0 <= window[0] < window[1]):
            raise InputError("write a window as start:stop.")
        if not 0 <= key < 2**64 or (operation in BIT_OPERATIONS and not 0 <= operand < 2**64):
            raise InputError("a key or a bit mask must be from 0 to 2^64 − 1.")
        if operation not in ("set", *BIT_OPERATIONS) and not np.isfinite(operand):
            raise InputError(f'"{operation}" needs a finite operand.')
        return (
            (files.from_cell(cells["group"]), operation, window, key),
            int(cells["index"].removesuffix(".0")),
            operand,
        )
    except (ValueError, KeyError) as error:
        raise InputError(f"line {line}: {error}") from error
