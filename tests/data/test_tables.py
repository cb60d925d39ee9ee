import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

import unscathed as us
from unscathed.models.encoders import Columns

HEADER = ["Länge", "mass g", "site", "Species"]
ROWS = [
    [round(1.25 + 0.37 * n, 2), 3000 + 37 * n * n % 911, ["Île", "Dream"][n % 2], "abc"[n % 3] * 3] for n in range(24)
]


def text(rows=ROWS, header=HEADER, delimiter=",", comma=False, end="\n", **options):
    out = io.StringIO()
    cells = [[str(c).replace(".", ",") if comma and isinstance(c, float) else c for c in row] for row in rows]
    csv.writer(out, delimiter=delimiter, lineterminator=end, **options).writerows(([header] if header else []) + cells)
    return out.getvalue()


def read(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return us.load_data(path, **options)


SAVED = {
    "clean": text(),
    "semicolons and decimal commas": text(delimiter=";", comma=True),
    "quoted decimal commas": text(comma=True),
    "tabs": text(delimiter="\t"),
    "tabs and decimal commas": text(delimiter="\t", comma=True),
    "spaces": text(delimiter=" ").replace(" ", "   ").replace("mass   g", "mass g"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "BOM": text().encode("utf-8-sig"),
    "UTF-16": text(delimiter="\t").encode("utf-16"),
    "Windows-1252": text().encode("cp1252"),
    "CRLF": text(end="\r\n"),
    "CR": text(end="\r"),
    "title rows": "Field notes, 2024\n\nExported today\n" + text(),
    "padded title rows": "Field notes;;;\n;;;\n" + text(delimiter=";"),
    "empty rows": text().replace("\n", "\n,,,\n\n", 3),
    "padding": text().replace(",", " , "),
    "a delimiter ends each row": text(end=",\n"),
    "thousands": text([[a, f"{b:,}", *rest] for a, b, *rest in ROWS]),
    "pandas' index": text([[n, *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "R's row names": text([[n + 1, *row] for n, row in enumerate(ROWS)]),
    "a footnote": text() + "Source: our own\n",
}


def check(data, names=HEADER):
    assert list(data.X.columns) == names[:3] and data.target == names[3]
    assert data.X.to_numpy().tolist() == [row[:3] for row in ROWS]
    assert data.y.tolist() == [row[3] for row in ROWS]


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(tmp_path, form):
    data = read(tmp_path, SAVED[form])
    check(data)
    assert data.fingerprint == read(tmp_path, text()).fingerprint


@pytest.mark.parametrize(("word", "encoding"), [("瑰匠景艰", "utf-8"), ("58 ℃ № 7", "utf-8"), ("Ærø „€“", "cp1252")])
def test_text_keeps_its_letters(tmp_path, word, encoding):
    content = text([[a, b, word if a < 5 else "x", label] for a, b, _, label in ROWS], ["a", "b", "c", "label"])
    assert set(read(tmp_path, content.encode(encoding)).X["c"]) == {word, "x"}


def test_without_a_header(tmp_path):
    check(read(tmp_path, text(header=None), target="4"), [f"column {n}" for n in (1, 2, 3, 4)])


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Field notes"], [], HEADER, *ROWS]:
        book.active.append(row)
    book.save(tmp_path / "table.xlsx")
    check(us.load_data(tmp_path / "table.xlsx", target=" SPECIES"))


def test_a_small_workbook_that_spans_a_huge_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(tmp_path / "table.xlsx")
    with pytest.raises(us.InputError, match="past the limit"):
        us.load_data(tmp_path / "table.xlsx")


def test_a_hidden_sheet_is_not_a_second_table(tmp_path):
    book = openpyxl.Workbook()
    lists = book.create_sheet("Lists")
    for row in [HEADER, *ROWS]:
        book.active.append(row)
        lists.append(row[::-1])
    book.save(tmp_path / "table.xlsx")
    with pytest.raises(us.InputError, match="several sheets"):
        us.load_data(tmp_path / "table.xlsx")
    lists.sheet_state = "hidden"
    book.save(tmp_path / "table.xlsx")
    check(us.load_data(tmp_path / "table.xlsx"))


ROW = np.arange(300)
REMARKS = ["The nest was never seen full.", "Not enough blood for the test.", "It left before it was weighed."]
NO_CATEGORIES = {
    "Individual ID": [f"N{n // 10}A" for n in ROW],
    "bird": [f"N{n // 2}" for n in ROW],
    "laid": [f"2008-11-{1 + n % 9:02}" for n in ROW],
    "hatched": [f"{1 + n % 28}.12.2008" for n in ROW],
    "weighed": [f"{1 + n % 12} Jan 2009 10:30" for n in ROW],
    "remarks": [REMARKS[n % 3] if n < 5 else None for n in ROW],
}
CATEGORIES = {
    "version": [f"v1.{n % 2}.10" for n in ROW],
    "state": [f"state {n % 50}" for n in ROW],
    "answer": [["I do not agree at all", "I agree for the most part", "I have no view on it"][n % 3] for n in ROW],
}


def test_ids_dates_and_comments_are_not_one_hot_encoded(tmp_path, caplog):
    table = pd.DataFrame({"x": ROW / 7, **NO_CATEGORIES, **CATEGORIES, "label": ROW % 2})
    data = read(tmp_path, table.to_csv(index=False))
    assert list(data.X) == ["x", *CATEGORIES] and all(f'left out "{name}"' in data.describe() for name in NO_CATEGORIES)
    rows = table.drop(columns="label")
    assert Columns.fit(rows)(rows).shape == (300, 1 + 2 + 50 + 3) and '"bird"' in caplog.text
    kept = read(tmp_path, table.to_csv(index=False), keep=["bird"]).X
    assert Columns.fit(kept)(kept).shape == (300, 1 + 150 + 2 + 50 + 3)


def test_even_a_kept_column_has_a_limit():
    with pytest.raises(us.InputError, match='"note" has 1,500 different texts'):
        Columns.fit(pd.DataFrame({"note": [f"n{n // 2}" for n in range(3000)]}, dtype="category"))


def changed(row, column, value):
    rows = [list(each) for each in ROWS]
    rows[row][column] = value
    return text(rows)


def test_the_line_says_what_was_filled_and_left_out(tmp_path):
    rows = [[n + 100, *row] for n, row in enumerate(ROWS)]
    rows[0][1], rows[1][2], rows[2][3], rows[3][4] = "", "NA", "?", ""
    line = read(tmp_path, text(rows, ["ID", *HEADER])).describe()
    for words in (
        "23 rows",
        "3 features",
        '"Species" with 3 classes',
        "left out 1 row",
        '"ID", which looks like a row id',
        "3 missing",
    ):
        assert words in line


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (changed(5, 0, "3.1o"), {}, 'line 7, column "Länge": "3.1o" is not a number'),
        (changed(0, 0, "inf"), {}, 'line 2, column "Länge"'),
        (text(), {"target": "länge"}, '"Länge" is continuous'),
        (text(), {"target": "mass g"}, '"mass g" is continuous'),
        (text(), {"target": "Specie"}, 'Did you mean "Species"'),
        (text([row[::-1] for row in ROWS], HEADER[::-1]), {}, "ambiguous: it could be Species, site"),
        (changed(3, 3, "AAA"), {}, "differ only in letter case"),
        (text() + "1,2,3,4,5\n", {}, "line 26 has 5 cells"),
        (text(header=["a", "A", "b", "c"]), {}, 'two columns are called "a"'),
        (
            text([[f"1,{n}25", "aabb"[n % 4]] for n in range(9)], ["x", "label"]),
            {},
            "decimal comma or a thousands",
        ),
        ("", {}, "no table"),
        ("a,b,label\n", {}, "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\x81", {}, "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) and 0 < len(value) < 50 else "",
)
def test_what_is_unclear_is_named(tmp_path, content, options, message):
    with pytest.raises(us.InputError, match=message):
        read(tmp_path, content, **options)


@given(st.lists(st.tuples(st.integers(0, 600), st.integers(0, 30), st.binary(max_size=4)), min_size=1, max_size=4))
def test_a_damaged_table_is_read_or_refused(tmp_path_factory, cuts):
    content = bytearray(text().encode())
    for start, length, patch in cuts:
        content[start : start + length] = patch
    try:
        data = read(tmp_path_factory.mktemp("damaged"), bytes(content))
    except us.InputError as error:
        assert "table.csv" in str(error)
    else:
        assert len(data.y) == len(data.X) <= 28


def test_gaps_and_categories_come_from_the_training_rows():
    columns = Columns.fit(pd.DataFrame({"x": [1, 2, 9, np.nan], "site": ["b", "a", "b", None]}))
    later = pd.DataFrame({"other": [0, 0, 0], " SITE": ["A", None, "new"], "X": [np.nan, 100, 5]})
    assert columns(later).tolist() == [[2, 1, 0], [100, 0, 1], [5, 0, 0]]
    with pytest.raises(us.InputError, match="needs the columns x"):
        columns(later.drop(columns="X"))


def test_the_split_is_scikit_learns():
    for name, rows in (("iris", 50), ("wine", 59), ("cancer", 188)):
        data = us.load_data(name)
        expected = train_test_split(np.arange(len(data)), test_size=0.33, random_state=3)
        assert [part.tolist() for part in data.split(3)] == [part.tolist() for part in expected]
        assert len(expected[1]) == rows


def test_arrays_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "data.npz", X=np.array([[{}]], dtype=object), y=[0])
    with pytest.raises(us.InputError, match="allow_pickle=False"):
        us.load_data(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("name", "target", "shape", "classes"),
    [
        ("banknote_authentication.csv", None, (1372, 4), 2),
        ("breast-cancer-wisconsin.data", None, (699, 9), 2),
        ("penguins.csv", "species", (344, 7), 3),
        ("winequality-red.csv", None, (1599, 11), 6),
    ],
)
def test_published_tables_train(outside_data, name, target, shape, classes):
    data = us.load_data(outside_data / "tables" / name, target=target)
    assert (data.X.shape, len(set(data.y))) == (shape, classes)
    found = us.compare(data, methods=["whetstone"], networks=1, rates=[0], trials=1, jobs=1).networks
    assert found["accuracy"][0] > found["baseline"][0] + 0.05


def test_a_table_for_regression(tmp_path):
    rows = [[a, site, b] for a, b, site, _ in ROWS]
    data = read(tmp_path, text([*rows, [1.5, "Dream", "NA"]], ["a", "site", "mass"]), task="regression")
    assert data.y.dtype == float and data.y.tolist() == [row[2] for row in rows] and list(data.X) == ["a", "site"]
    assert f'24 rows, 2 features, target "mass" from 3000 to {max(data.y):g}' in data.describe()
    assert read(tmp_path, text(rows, ["target", "site", "mass"]), task="regression").target == "target"
    with pytest.raises(us.InputError, match="could be y, z"):
        read(tmp_path, text(rows, ["y", "site", "z"]), task="regression")
    with pytest.raises(us.InputError, match='"Species" holds categories'):
        read(tmp_path, text(), task="regression")


def test_a_table_for_agreement_needs_no_label(tmp_path):
    data = read(tmp_path, text([row[:2] for row in ROWS], HEADER[:2]), task="agreement")
    assert not data.has_targets and data.describe() == "Read table: 24 rows, 2 features."


def test_arrays_with_any_targets_or_none(tmp_path):
    def load(task=None, **arrays):
        np.savez(tmp_path / "d.npz", X=np.ones((30, 2)), **arrays)
        return us.load_data(tmp_path / "d.npz", task=task)

    assert load().y is None and load("agreement", labels=np.arange(30)).y is None
    assert load(y=np.ones((30, 4, 5))).describe().endswith("targets of shape (4, 5).")
    assert load("regression", y=np.arange(30)[:, None]).describe().endswith("targets from 0 to 29.")
    for options, message in (
        ({"labels": np.arange(30)}, "holds X, labels"),
        ({"task": "regression", "y": ["a"] * 30}, "needs numbers"),
        ({"task": "regression", "y": [np.inf] * 30}, "y is infinite"),
    ):
        with pytest.raises(us.InputError, match=message):
            load(**options)
