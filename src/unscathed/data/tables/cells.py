"""A table file as a header and rows of text cells."""

import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from itertools import islice
from pathlib import Path

from unscathed.support import files, limits
from unscathed.support.errors import InputError, listing

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
LABEL_NAMES = frozenset({"label", "labels", "class", "target", "y"})
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_NUMBER = re.compile(r"[+\-−]?(\d[\d.,]*\d|[.,]?\d+|\d+\.)([eE][+-]?\d+)?")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Each delimiter's head start: commas and spaces also occur inside numbers and words.
_DELIMITERS = {"\t": 0.6, ";": 0.55, "|": 0.3, ",": 0.0, " ": -0.34}
_SAMPLE = 300

Row = tuple[int, list[str]]


class Declared(Enum):
    """What a file says that a column holds."""

    NUMERIC = auto()
    NOMINAL = auto()
    STRING = auto()
    DATE = auto()


@dataclass(frozen=True)
class Cells:
    """`rows` all have a cell for each of `names`; `lines` gives each row's place in the file.

    `declared` has an entry for each column, in a format that declares them.
    """

    names: list[str]
    has_header: bool
    rows: list[list[str]]
    lines: list[int]
    declared: tuple[Declared, ...] = ()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def plain(name: str) -> str:
    """A column's name as it is matched: whatever its letter case and padding."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _split(text: str, delimiter: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    source = (line.strip() for line in lines) if delimiter == " " else lines
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader if any(map(str.strip, row)))


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(row) for _, row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _plausibility(text: str, delimiter: str) -> float:
    """A delimiter must cut most lines. The more of the cells that it leaves are numbers, the likelier it is."""
    rows = list(islice(_split(text, delimiter), _SAMPLE))
    width = _usual_width(rows) if rows else 0
    if width < 2:
        return -1.0
    cells = [cell for _, row in rows if len(row) == width for cell in row if cell.strip()]
    return sum(map(is_number, cells)) / len(cells) + _DELIMITERS[delimiter]


def read_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    # A table has too little prose to judge by, so the strictest encoding that fits is taken, however it reads.
    fitting = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=100.0)
    texts = (str(match) for match in sorted(fitting, key=lambda match: _ENCODINGS.index(match.encoding)))
    if (text := next(texts, None)) is None or "\0" in text:
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    return text


def text_rows(path: Path) -> list[Row]:
    """The rows of a delimited text file that are not empty, with their line numbers."""
    text = read_text(path)
    head = text[: 2**18]
    return list(_split(text, max(_DELIMITERS, key=lambda delimiter: _plausibility(head, delimiter))))


def _check_sheet_sizes(path: Path) -> None:
    """One stray cell far from the table would have the reader fill in all the cells between."""
    with zipfile.ZipFile(path) as archive:
        for content in (archive.read(name) for name in archive.namelist() if "worksheets/" in name):
            columns = set(re.findall(rb' r="([A-Z]{1,3})', content))
            rows = set(re.findall(rb' r="[A-Z]*(\d+)"', content))
            width = max((reduce(lambda n, letter: 26 * n + letter - 64, name, 0) for name in columns), default=0)
            limits.check_limit("a sheet's size in cells", width * max(map(int, rows), default=0), limits.SHEET_CELLS)


def _workbook_rows(path: Path) -> list[Row]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    if path.suffix.lower() != ".xls":
        files.check_unpacked_size(path, limits.TEXT_BYTES)
        _check_sheet_sizes(path)
    book = CalamineWorkbook.from_path(path)
    sheets = {}
    for name in (each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible):
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        if sheet.height > 1 and sheet.width > 1:
            sheets[name] = sheet
    if len(sheets) > 1:
        raise InputError(f"it has tables on several sheets ({listing(sheets)}). Save the one you want alone.")
    rows = [row for sheet in sheets.values() for row in sheet.to_python(skip_empty_area=False)]
    cells = ([str(v).removesuffix(".0") if isinstance(v, float) else str(v) for v in row] for row in rows)
    return [(line, row) for line, row in enumerate(cells, 1) if filled(row)]


def _find_header(rows: list[Row], width: int, known: set[str]) -> tuple[list[str] | None, int]:
    """The header, if there is one, and the place of the first row of data. Title rows come before both."""
    sample = [row for _, row in rows[:_SAMPLE] if len(row) >= width]
    numeric = [
        column
        for column in range(width)
        if (cells := [row[column] for row in sample[1:] or sample if not is_missing(row[column])])
        and 2 * sum(map(is_number, cells)) >= len(cells)
    ]
    usual = sorted(map(filled, sample))[len(sample) // 2]
    header = None
    for place, (_, row) in enumerate(rows[:_SAMPLE]):
        numbers = sum(is_number(row[c]) for c in numeric if c < len(row))
        words = sum(not is_number(row[c]) and not is_missing(row[c]) for c in numeric if c < len(row))
        if header and (numbers > 0 or not numeric or not words):
            return header, place
        if 2 * filled(row) <= usual and not (numbers and len(row) >= width):
            continue
        unique = [cell for c, cell in enumerate(row[:width]) if sum(r[c] == cell for r in sample) <= 1]
        counting = [cell for cell in row if cell] == [str(n) for n in range(filled(row))] and width > 3
        named = any(plain(cell) in known and not is_number(cell) for cell in unique)
        if words > numbers or named or counting or (not numeric and len(unique) == width):
            header = row
        elif len(row) >= width:
            return header, place
    return header, len(rows)


def read_cells(path: Path, known: set[str]) -> Cells:
    """Read a text table or a workbook. `known` holds column names that mark a row as the header."""
    rows = _workbook_rows(path) if path.suffix.lower() in WORKBOOKS else text_rows(path)
    if not rows:
        raise InputError("it holds no table.")
    width = _usual_width(rows[:_SAMPLE])
    header, start = _find_header(rows, width, known | LABEL_NAMES)
    rows = rows[start:]
    if not rows:
        raise InputError("it has a header but no rows.")
    if header and len(header) < width:
        # R leaves the column of row names without a heading; a delimiter may also end each row.
        padding = [""] * (width - len(header))
        header = padding + header if rows[0][1][-1].strip() else header + padding
    width = max(width, len(header or ()))
    for line, row in rows:
        if len(row) != width:
            if filled(row[width:]) or (1 < len(row) < width and filled((header or ["?"] * width)[len(row) :])):
                raise InputError(f"line {line} has {len(row)} cells, but the table has {width} columns.")
            row[:] = (row + [""] * width)[:width]
    used = [c for c in range(width) if (header and header[c].strip()) or any(r[c].strip() for _, r in rows)]
    body = [row if len(used) == width else [row[c] for c in used] for _, row in rows]
    names = column_names(header[c] if header else "" for c in used)
    return Cells(names, header is not None, body, [line for line, _ in rows])


def column_names(headings: Iterable[str]) -> list[str]:
    names = [files.from_cell(" ".join(name.split())) or f"column {place}" for place, name in enumerate(headings, 1)]
    if twice := [name for name, count in Counter(map(plain, names)).items() if count > 1]:
        raise InputError(f'two columns are called "{twice[0]}". Rename one.')
    return names
