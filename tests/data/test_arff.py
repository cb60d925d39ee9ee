import pytest

import unscathed as us

HEAD = "@relation r\n@attribute size numeric\n@attribute kind {1,2,NA}\n@attribute ok {no,'yes, 100%'}\n@data\n"
ROWS = "1.234,2,'yes, 100%'\n0,1,no\n?,NA,no\n7,?,no\n"
SPARSE = "{0 1.234, 1 2, 2 'yes, 100%'}\n{}\n{0 ?,1 NA}\n{0 7,1 ?}\n"
FORMS = {
    "plain": HEAD + ROWS,
    "sparse": HEAD + SPARSE,
    "comments": "% Isn't @data\n" + (HEAD + ROWS).replace("\n", " % it's so\n%\n\n"),
    "capitals and tabs": HEAD.replace("@attribute ", "@ATTRIBUTE\t").replace("@data", "@DATA ") + ROWS,
    "quotes and spaces": HEAD.replace(" ok {no,", " 'ok'{ \"no\" , ").replace("'}", "' }") + ROWS.replace(",n", " , n"),
    "a title with spaces": HEAD.replace("@relation r", "@relation my data") + ROWS,
    "integer with a range": HEAD.replace("numeric", "INTEGER [0, 9]") + ROWS,
    "Windows": "\ufeff" + (HEAD + ROWS).replace("\n", "\r\n"),
}


def read(tmp_path, text, **options):
    (tmp_path / "t.ARFF").write_bytes(text.encode())
    return us.load_data(tmp_path / "t.ARFF", **options)


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_that_weka_reads(tmp_path, form):
    data = read(tmp_path, FORMS[form])
    assert data.X.astype(object).fillna("gap").to_dict("list") == {
        "size": [1.234, 0, "gap", 7],
        "kind": ["2", "1", "NA", "gap"],
    }
    assert data.target == "ok" and data.y.tolist() == ["yes, 100%", "no", "no", "no"]


def test_dates_and_strings(tmp_path):
    head = "@relation r\n@attribute year date yyyy\n@attribute 'it\\'s' string\n@attribute c {0,1}\n@data\n"
    data = read(tmp_path, head + "2001,'1,5',0\n2001,'a \\'b\\'',1\n2003,12,?\n")
    assert data.X.to_dict("list") == {"it's": ["1,5", "a 'b'"]} and data.y.tolist() == [0, 1]
    assert '"year", which holds dates' in data.describe()


def test_a_numeric_attribute_as_the_target(tmp_path):
    data = read(tmp_path, HEAD + ROWS, task="regression", target="size")
    assert data.y.tolist() == [1.234, 0, 7] and list(data.X) == ["kind", "ok"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + ROWS + "%\n1,3,no\n", "line 11 has a value that its attribute does not list"),
        (HEAD + "1o,1,no\n", "line 6 has text in a numeric attribute"),
        (HEAD + ROWS + "1,1\n", "line 10 is no ARFF row of 3 values"),
        (HEAD + "1,1,no,{5}\n", "line 6 gives its row an ARFF weight"),
        (HEAD.replace("numeric", "relational") + ROWS, '"size" is relational'),
        (HEAD.replace("NA}", "'a'," * 50 + "not quoted}") + ROWS, "line 3 is no ARFF attribute"),
        (HEAD.replace("kind", "Size") + ROWS, "two columns"),
        (HEAD, "and then rows"),
        ("a,b\n1,2\n", "needs @attribute lines"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_what_cannot_be_read_is_named(tmp_path, text, message):
    with pytest.raises(us.InputError, match=message):
        read(tmp_path, text)
