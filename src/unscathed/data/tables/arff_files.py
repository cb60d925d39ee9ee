"""A file in Weka's ARFF format as a table's cells."""

import re
from pathlib import Path

import arff

from unscathed.data.tables.cells import Cells, Declared, column_names, read_text
from unscathed.support import limits
from unscathed.support.errors import InputError

_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_VALUE = rf"""(?:{_QUOTED}|[^\s,'"{{}}]++)"""
_BEFORE_COMMENT = re.compile(rf"(?:{_QUOTED}|[^%])*+")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]++)\s*(.+)", re.IGNORECASE)
_TYPES = {
    Declared.NOMINAL: re.compile(rf"\{{\s*{_VALUE}(?:\s*,\s*{_VALUE})*+\s*\}}"),
    Declared.NUMERIC: re.compile(r"(numeric|real|integer)(\s*[\[(].*)?", re.IGNORECASE),
    Declared.STRING: re.compile("string", re.IGNORECASE),
    Declared.DATE: re.compile(r"date(\s.*)?", re.IGNORECASE),
}
_WEIGHT = re.compile(r",\s*\{\s*[\d.eE+-]+\s*\}$")


def _attribute(number: int, line: str) -> tuple[str, Declared, str]:
    """An attribute's name, its type, and that type as liac-arff can take it.

    That library knows no dates, cuts the decimals off an `integer`, and takes ages over a malformed list of values.
    """
    if match := _ATTRIBUTE.fullmatch(line):
        name = re.sub(r"\\(.)", r"\1", match[1][1:-1]) if match[1][0] in "'\"" else match[1]
        for declared, form in _TYPES.items():
            if form.fullmatch(match[2]):
                return name, declared, {Declared.NOMINAL: match[2], Declared.NUMERIC: "real"}.get(declared, "string")
        if match[2].lower() == "relational":
            raise InputError(f'the ARFF attribute "{name}" is relational, a table in each row. Flatten it in Weka.')
    raise InputError(
        f"line {number} is no ARFF attribute: {line[:60]!r}. It needs a name, and then numeric, string, date or a "
        "list such as {red,'dark blue'}, with quotes around whatever holds a space."
    )


def read_arff(path: Path) -> Cells:
    """Dense or sparse rows. A `?` becomes an empty cell."""
    lines = [
        _BEFORE_COMMENT.findall(line)[0] if "%" in line else line for line in re.split(r"\r\n?|\n", read_text(path))
    ]
    lines = [line.strip() for line in lines]
    start = next((number for number, line in enumerate(lines, 1) if line.lower() == "@data"), 0)
    header = [(n, line) for n, line in enumerate(lines[:start], 1) if line and not line.lower().startswith("@relation")]
    attributes = [_attribute(*each) for each in header[:-1]]
    numbers = [number for number, line in enumerate(lines, 1) if line and number > start]
    if not attributes or not numbers:
        raise InputError("an ARFF file needs @attribute lines, then a line @data, and then rows.")
    limits.check_limit("its size in cells", len(numbers) * len(attributes), limits.SHEET_CELLS)
    if weighted := next((number for number in numbers if _WEIGHT.search(lines[number - 1])), None):
        raise InputError(f"line {weighted} gives its row an ARFF weight, but all rows count alike here. Remove it.")
    names, declared, types = zip(*attributes, strict=True)
    tidy = ["@relation table", *(f"@attribute a{place} {each}" for place, each in enumerate(types)), "@data"]
    rows: list[list[str]] = []
    try:
        for row in arff.load([*tidy, *lines[start:]], return_type=arff.DENSE_GEN)["data"]:
            rows.append([_cell(value) for value in row])
    except (arff.ArffException, ValueError) as error:
        number = numbers[len(rows)]
        cause = {
            arff.BadNominalValue: "has a value that its attribute does not list",
            arff.BadNumericalValue: "has text in a numeric attribute",
        }
        raise InputError(
            f"line {number} {cause.get(type(error), f'is no ARFF row of {len(names)} values between commas')}: "
            f"{lines[number - 1][:60]!r}."
        ) from error
    return Cells(column_names(names), True, rows, numbers, declared)


def _cell(value: float | str | None) -> str:
    return "" if value is None else repr(value).removesuffix(".0") if isinstance(value, float) else value
