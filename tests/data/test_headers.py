"""Files with no header, with one that lacks the index's name, and with RecBole's types."""

import gzip

import pandas as pd
import pytest

from longtail.config.upgrade import upgraded
from longtail.data.formats.options import Reading
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError

NUMBERED = ("column_1", "column_2", "column_3")


def cells(rows):
    return [list(row.values()) for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        "17,42,1 5,6,0 7,8,1",
        "17,42,1",
        "1,1,1 2,2,2",
        "u17,i42,yes u5,i6,no u7,i8,no",
        "alice,book,1 bob,pen,0",
        "ann,pen,yes ann,cup,no bob,pen,no",
        "NA,,1 5,6,0 7,8,1",
        "1,,0 2,pen,1 3,cup,0",
        "2024-01-01,ann,x 2024-01-02,bob,y",
        "1,2,0 3,4,1 5,unknown,1 " + "6,7,0 " * 30,
    ],
)
@pytest.mark.parametrize("separator", [*",;\t| ", "::"])
def test_a_first_row_of_data_is_kept_and_the_columns_are_numbered(write, read, rows, separator):
    rows = [row.split(",") for row in rows.split()]
    if separator == " ":
        rows = [[cell or "NA" for cell in row] for row in rows]
    found = read(write("".join(separator.join(row) + "\n" for row in rows)))
    assert found == [dict(zip(NUMBERED, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        "0,1,2\n5,6,0\n7,8,1\n",
        "y,2023,2024\n1,5,6\n0,7,8\n",
        "f1,f2,f3\n5,6,0\n7,8,1\n",
        "user,item,click\nann,pen,click\nbob,cup,view\n",
        "user,item,click\nu1,i1,click\nu2,i2,view\n",
        "user,item,click\n" * 2 + "ann,pen,yes\nbob,cup,no\n",
    ],
)
def test_a_header_is_not_taken_for_a_row(write, read, content):
    rows = read(write(content))
    assert (list(rows[0]), len(rows)) == (content.split()[0].split(","), 2)


@pytest.mark.parametrize(
    "above",
    [
        "Clicks\n\n",
        "Clicks\nof May\n\n",
        "Clicks,,\n,,\n",
        "# by, a\n# tool\n",
        "sep=,\n",
        "\ufeff\n",
    ],
)
def test_a_title_above_rows_with_no_header_is_passed_over(write, above):
    [chunk] = Source(write(above + "17,42,1\r\n5,6,0\r\n7,8,1\r\n")).chunks(["column_1"])
    assert chunk.cells["column_1"].to_pylist() == ["17", "5", "7"]
    assert chunk.locate(0).endswith(f"line {len(above.splitlines()) + 1}")


def test_decimal_commas_are_not_separators(write, read):
    assert cells(read(write("17;4,5;1\n5;2,5;0\n"))) == [["17", "4,5", "1"], ["5", "2,5", "0"]]


@pytest.mark.parametrize(
    ("content", "reading", "columns"),
    [
        ("ann,pen,yes\nbob,cup,no\n", Reading(labels=["column_3"]), NUMBERED),
        ("guest,42,1\n5,6,0\n", Reading(labels=["column_3"]), NUMBERED),
        ("0,1,2\n5,6,0\n", Reading(labels=["column_1"]), NUMBERED),
        ("17,42,1\n5,6,0\n", Reading(labels=["1"]), NUMBERED),
        ("ann,pen,yes\nbob,cup,no\n", Reading(header=False), NUMBERED),
        ("y,2023,2024\nyes,5,6\n", Reading(labels=["y"]), ("y", "2023", "2024")),
        ("17,42,1\n5,6,0\n", Reading(header=True), ("17", "42", "1")),
        ("a,b,c\n5,6,0\n", Reading(default_header=NUMBERED), ("a", "b", "c")),
    ],
)
def test_the_label_and_the_settings_decide_a_doubtful_first_line(write, content, reading, columns):
    assert tuple(Source(write(content), reading).columns) == columns


def test_later_files_are_read_as_the_training_data_was(write, read):
    options = DataOptions(labels=["column_1"])
    reading = resolve(options, options.open(write("1;ann;a,b\n0;bob;c\n0;cy;d\n"))).options.reading
    assert read(write("ann;a,b\n"), reading=reading) == [{"column_2": "ann", "column_3": "a,b"}]
    with pytest.raises(InvalidValueError, match="rows of 4 fields, but the training data has 3"):
        read(write("7;1;ann;a\n"), reading=reading)


def test_a_header_of_numbers_stays_one_without_its_label(write, read):
    options = DataOptions(labels=["y"])
    reading = resolve(options, options.open(write("y,10,20\nyes,5,6\nno,7,8\n"))).options.reading
    assert read(write("20,10\n6,5\n"), reading=reading) == [{"20": "6", "10": "5"}]
    stored = {"format_version": 1, "data": {"rates": {}}, "features": {"10": {"kind": "id"}}}
    assert upgraded(stored)["data"]["header"] is True


def test_training_files_with_no_header_must_be_equally_wide(write):
    options = DataOptions(labels=["column_1"])
    source = options.open([write("1,5,6\n0,7,8\n", "a.csv"), write("1,1,5,6\n", "b.csv")])
    with pytest.raises(InvalidValueError, match=r"b\.csv has rows of 4 fields"):
        resolve(options, source)


@pytest.mark.parametrize("index", [[0, 1, 2], [9, 4, 6], ["r1", "r2", "r3"], ["x", "y", "z"]])
@pytest.mark.parametrize("separator", ",\t ")
@pytest.mark.parametrize("users", [["5", "6", "5"], ["ann", "bob", "cy"]])
def test_a_header_may_lack_the_name_of_the_index(write, read, index, separator, users):
    frame = pd.DataFrame({"user": users, "click": ["yes", "no", "no"]}, index)
    path = write(gzip.compress(frame.to_csv(sep=separator, index_label=False).encode()))
    assert read(path) == frame.to_dict("records")
    assert list(resolve(DataOptions(labels=["click"]), Source(path)).spec.features) == ["user"]


def test_a_later_file_whose_last_column_is_empty_keeps_its_index(write, read):
    options = DataOptions(labels=["click"])
    reading = resolve(options, options.open(write("user,click\n0,5,1\n1,6,0\n"))).options.reading
    assert read(write("user,click\n0,7,\n"), reading=reading) == [{"user": "7", "click": ""}]
    assert read(write("user,click,\n0,7,1,\n")) == [{"user": "7", "click": "1"}]


@pytest.mark.parametrize("index", [[0, 1], [1, 2, 3], [f"r{n * n}" for n in range(10)]])
def test_row_names_beside_an_empty_last_column_are_not_guessed_at(write, read, index):
    text = pd.DataFrame({"user": "7", "note": ""}, index).to_csv(index_label=False)
    with pytest.raises(InvalidValueError, match=r"is a row's name, start the header with a sep"):
        read(write(text))
    assert read(write("," + text))[0] == {"user": "7", "note": ""}
    assert read(write(text.replace("note", "note,")))[0] == {"user": str(index[0]), "note": "7"}


def test_a_last_column_that_is_the_label_tells_that_rows_end_with_a_separator(write, read):
    options, rows = DataOptions(labels=["click"]), "".join(f"{n},{n % 2},\n" for n in range(20))
    reading = resolve(options, options.open(write("user,click\n" + rows))).options.reading
    assert read(write("user,click\n" + rows), reading=reading)[3] == {"user": "3", "click": "1"}
    assert read(write("user,age\n" + rows), reading=reading)[3] == {"user": "3", "age": "1"}


def test_a_first_field_that_repeats_is_no_index(write, read):
    with pytest.raises(InvalidValueError, match="line 2: expected 2 fields but found 3"):
        read(write("user,price\n7,1,5\n7,2,5\n"))


def typed(write, mark=" "):
    rows = [
        (n % 2, n % 5, n % 7, 978300000 + n * 9000, "Film-Noir War", f"{n % 3} 4", "2 " * (n % 3))
        for n in range(60)
    ]
    header = "y:float age:token zip:float timestamp:float class:token_seq v:float_seq w:float_seq"
    lines = ["\t".join(str(cell).strip().replace(" ", mark) for cell in row) for row in rows]
    return write("\n".join([header.replace(" ", "\t"), *lines]), "log.inter")


@pytest.mark.parametrize("mark", " ,")
def test_recboles_types_decide_the_kinds(write, mark):
    features = resolve(DataOptions(labels=["y"]), Source(typed(write, mark))).spec.features
    assert {name: feature.kind for name, feature in features.items()} == {
        "age": "id",
        "zip": "number",
        "timestamp": "timestamp",
        "class": "id_list",
        "v": "vector",
        "w": "number",
    }
    assert {features[name].separator for name in ("class", "v", "w")} == {mark}


def test_a_name_may_be_given_with_its_type(write, read):
    options = DataOptions(labels=["y:float"], only=["age:token"])
    assert list(resolve(options, Source(typed(write))).spec.features) == ["age"]
    assert read(typed(write), columns=["age:token"])[1] == {"age:token": "1"}


@pytest.mark.parametrize(
    ("header", "columns"), [("A:TOKEN,b", "A,b"), ("a:token,a:float", "a:token,a:float")]
)
def test_names_lose_their_types_if_they_then_still_differ(write, header, columns):
    assert Source(write(f"{header}\n1,2\n")).columns == columns.split(",")
