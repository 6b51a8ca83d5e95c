"""Delimited text, as people and their programs save it."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail.data.formats.options import Reading
from longtail.data.source import Source, open_file
from longtail.errors import InvalidValueError

PLAIN = b"a,b\n007,18446744073709551615\nNA,\n"
ROWS = [{"a": "007", "b": "18446744073709551615"}, {"a": "NA", "b": ""}]


def zipped(**files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "zip": lambda data: zipped(log=data),
}
VARIANTS = {
    "csv": PLAIN,
    "tsv": PLAIN.replace(b",", b"\t"),
    "semicolons": PLAIN.replace(b",", b";")[:-1],
    "bars": PLAIN.replace(b",", b"|"),
    "hive": PLAIN.replace(b",", b"\x01"),
    **{
        f"several-{number}": PLAIN.replace(b",", separator)
        for number, separator in enumerate([b"::", b"||", b"|~|", b" :: ", b"~|~", b"###"])
    },
    "spaces": b'a b\n007 18446744073709551615\nNA ""\n',
    "padded": PLAIN.replace(b",", b" , "),
    "padded-quotes": b'a, "b"\n"007" , "18446744073709551615"\nNA, ""\n',
    "bom-crlf": b'\xef\xbb\xbf"a","b"\r\n"007",18446744073709551615\r\n\r\n"NA",""\r\n',
    "cr": PLAIN.replace(b"\n", b"\r"),
    "blank-rows": b"\n\na,b\n007,18446744073709551615\n  \n,\nNA,\n\n,\n",
    "title": b"Clicks by day\n\n" + PLAIN,
    "padded-title": b"Clicks by day,\n,\n" + PLAIN,
    "comments": b"# exported 2024-01-01\n# by, a, tool, of, ours\n" + PLAIN,
    "sep-line": b"sep=;\n" + PLAIN.replace(b",", b";"),
    "trailing-separator": PLAIN.replace(b"\n", b",\n"),
    "trailing-separator-in-rows": b"a,b\n" + PLAIN[4:].replace(b"\n", b",\n"),
    "trailing-separator-in-header": b"a,b,\n" + PLAIN[4:],
    "joined-exports": PLAIN.replace(b"NA", b"\xef\xbb\xbfa,b\nNA"),
    "header-case": b" A ,B" + PLAIN[3:],
    **{
        name: PLAIN.decode().encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    **{codec: compress(PLAIN) for codec, compress in COMPRESSORS.items()},
    **{
        f"{codec}-utf-16": pack(PLAIN.decode().encode("utf-16"))
        for codec, pack in COMPRESSORS.items()
    },
    "gzip-members": gzip.compress(PLAIN[:9], mtime=0) + gzip.compress(PLAIN[9:], mtime=0),
    "pzstd": b"\x50\x2a\x4d\x18\4\0\0\0size" + COMPRESSORS["zstd"](PLAIN),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_cells_arrive_as_written(write, read, name):
    assert read(write(VARIANTS[name]), columns=["a", "b"]) == ROWS


@pytest.mark.parametrize("header", [",0,1,y", "y,2023,2024,2025", ",a,y"])
def test_a_header_may_have_fewer_words_than_the_rows(write, header):
    names = header.split(",")
    source = Source(write(header + ("\n" + ",".join("pqrs"[: len(names)])) * 3))
    assert (source.columns, source.estimate_rows()) == (names, 3)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16", "utf-32"])
def test_only_a_byte_order_mark_overrules_the_encoding_that_is_set(write, read, encoding):
    path = write("a,b\ncafé,1\n".encode(encoding))
    assert read(path, reading=Reading(encoding="cp1252")) == [{"a": "café", "b": "1"}]


@pytest.mark.parametrize("name", ["имя", "一"])
def test_unmarked_utf_16_that_starts_beyond_latin_needs_its_encoding_set(write, read, name):
    path = write(f"{name},b\n1,2\n".encode("utf-16-le"))
    with pytest.raises(
        InvalidValueError, match=r"log\.csv (is not CSV.*data\.encoding|has no col)"
    ):
        read(path, columns=["b"])
    assert read(path, reading=Reading(encoding="utf-16-le")) == [{name: "1", "b": "2"}]


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_a_compressed_file_that_is_cut_or_changed_is_refused(write, read, codec):
    whole = COMPRESSORS[codec](b"a,b\n" + b"".join(b"%d,2\n" % n for n in range(99_999)))
    for content in (whole[:-30], whole[:40] + bytes(200) + whole[240:]):
        with pytest.raises(InvalidValueError, match=rf"log\.csv is a damaged {codec} file"):
            read(write(content))


def test_details_of_an_export_above_the_header_are_passed_over(write, read):
    path = write("Report,Clicks\nMade,2024-01-01\n\nday,user,item\n1,u,i\n")
    assert read(path) == [{"day": "1", "user": "u", "item": "i"}]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("user\titems\nu\ta,b,c\nv\td,e,f\n", [["u", "a,b,c"], ["v", "d,e,f"]]),
        ("tags\na|b|c\nd\ne,f\n", [["a|b|c"], ["d"], ["e,f"]]),
        ("x;y\n1,5;2,5\n3,5;4,5\n", [["1,5", "2,5"], ["3,5", "4,5"]]),
        ('a,b\n"x,""y""","1\n2"\n', [['x,"y"', "1\n2"]]),
        ('a\tb\n"Weird Al" Yankovic\t12" vinyl\n', [['"Weird Al" Yankovic', '12" vinyl']]),
        ("brand,n\nTotal,1\nTotal,\n", [["Total", "1"], ["Total", ""]]),
        ('a::b\n"x::y"::4: z\n::"1\n2"\n', [["x::y", "4: z"], ["", "1\n2"]]),
        ("1::Run, Ann (1999)::War|Noir\n", [["1", "Run, Ann (1999)", "War|Noir"]]),
        ("1::::3\n4::5::6\n7::8::\n", [["1", "", "3"], ["4", "5", "6"], ["7", "8", ""]]),
        ("1,std::map,0\n2,std::set,1\n", [["1", "std::map", "0"], ["2", "std::set", "1"]]),
        ("x|y||z\na|b||c\n", [["a", "b", "c"]]),
        ("a,b\n", []),
        ("a,b", []),
    ],
)
def test_separators_and_quotes_inside_cells_stay(write, read, content, rows):
    assert [list(row.values()) for row in read(write(content))] == rows


CELLS = st.text('ab1 \t,;"\r\né猫', max_size=20).map(lambda cell: cell.strip(" \t"))


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.tuples(st.just("k"), CELLS, CELLS), max_size=30),
    separator=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n"]),
    block=st.integers(1, 200),
    located=st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(
    tmp_path_factory, rows, separator, end, block, located
):
    lines, line = [], 2
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        for row in [("x", "y", "z"), *rows]:
            csv.writer(text := io.StringIO(), delimiter=separator).writerow(row)
            file.write(text.getvalue()[:-2] + end)
            lines.append(line - 1)
            line += len(text.getvalue().encode().splitlines())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.data.formats.lines.BLOCK_BYTES", block)
        patch.setattr("longtail.data.formats.lines._LOOK_BACK", 2)
        reader = open_file(path, Reading(separator=separator))
        if located:  # As several ranks do.
            limits = reader.limits()
            reader.spans = reader.checked_spans(limits, map(reader.guess_span, limits[:-1]))
        chunks = list(reader.chunks(["x", "y", "z"]))
    assert [tuple(row.values()) for chunk in chunks for row in chunk.cells.to_pylist()] == rows
    places = [chunk.locate(row) for chunk in chunks for row in range(len(chunk))]
    assert places == [f"{path}, line {number}" for number in lines[1:]]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.text("a:|§©", max_size=90).map("k{}k".format), max_size=20),
    separator=st.sampled_from(["::", ":|:", "|::", "§"]),
)
def test_a_long_separator_splits_as_python_does(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "long"
    rows = [f"{row}{separator}" * 2 + "k" if separator not in row else row for row in rows]
    path.write_text(
        "\n".join([separator.join("xyz"), *[separator.join("123")] * 30, *rows]), "utf-8"
    )
    source = Source(path, Reading(separator=separator, header=True), skip_bad_rows=True)
    found = [[*row.values()] for c in source.chunks(["x", "y", "z"]) for row in c.cells.to_pylist()]
    assert found[30:] == [cells for row in rows if len(cells := row.split(separator)) == 3]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    start=st.sampled_from([b"a,b\n", b"a::b\n", b'{"a": 1, "b": 2}\n', b'[\n{"a": 1,\n"b": 2},']),
    pieces=st.lists(st.sampled_from([*(bytes([c]) for c in b'{}[]",:\\ \n\r1u\xff\0'), b'"a":'])),
)
def test_any_bytes_give_rows_or_a_clear_error(tmp_path_factory, start, pieces):
    path = tmp_path_factory.getbasetemp() / "garbled"
    path.write_bytes(start + b"".join(pieces))
    try:
        for chunk in Source(path, skip_bad_rows=True).chunks(["a", "b"]):
            chunk.cells.validate(full=True)
    except InvalidValueError as error:
        assert str(path) in str(error)  # noqa: PT017


@pytest.mark.parametrize("label", [["1"], []])
def test_the_criteo_format_names_columns_with_or_without_a_label(write, read, label):
    [row] = read(write("\t".join([*label, *map(str, range(39))]) + "\n"), reading="criteo")
    assert (row["I1"], row["I13"], row["C1"], row["C26"]) == ("0", "12", "13", "38")
    assert ("label" in row) == bool(label)


@pytest.mark.parametrize("content", ["1^caf\xe9\n", "a^b\n1^caf\xe9\n"])
def test_what_cannot_be_worked_out_can_be_said(write, read, content):
    reading = Reading(separator="^", encoding="cp1252", header=("a", "b"))
    assert read(write(content.encode("cp1252")), reading=reading) == [{"a": "1", "b": "café"}]


def test_json_lines_under_other_text_are_told_so(write, read):
    with pytest.raises(InvalidValueError, match="look like JSON, so remove the text"):
        read(write("```json\n" + '{"click": 1, "x": 2}\n' * 3), columns=["click"])


def test_a_file_without_a_header_is_told_so(write, read):
    with pytest.raises(InvalidValueError, match=r"is not a header.*column_3.*data\.header"):
        read(write("1,5,7\n0,3,2\n"), columns=["click"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'a,b\n\n"x\ny",1\n2\n', "line 5: expected 2 fields but found 1 in '2'"),
        (b"a,b\n1,2\n3,4\n5,6,\n", "line 4: expected 2 fields but found 3"),
        (b"a,b\n1,2\n3,caf\xe9\n", r"line 3, column 'b': b'caf\\xe9' is not UTF-8"),
        (b"a,b,caf\xe9\n1,2,3\n", r"line 1: b'caf\\xe9' is not UTF-8"),
        (b'a,b\n1,2\n3,"open\n4,5\n', "line 3: a quote is not closed"),
        (b'a,b\n1,2\n3,"open\n4,"5"\n', "line 3: a quote is not closed"),
        (b"a,b,c\n1,2,3\nTotal,,3\n", "line 3: 'Total,,3' looks like a row of totals"),
        (b"a,a,b\n1,2,3\n", "2 columns named 'a'"),
        (b"\x01\x02\x00\x00\x03 binary", "is not CSV"),
        (b"\x00\x01\x02\x00\x00\x03 binary", "is not utf-16-be text"),
        ("a,b\n1,2\n".encode("utf-16") + b"x", "is not utf-16"),
        (gzip.compress(b"a,b\n" + b"1,2\n" * 99_999, mtime=0)[:-20], "damaged gzip"),
        (pa.compress(b"a,b\n" + b"1,2\n" * 99_999, "zstd", asbytes=True)[:-9], "damaged zstd"),
        (zipped(one=PLAIN, other=PLAIN), "several files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_is_refused_by_name(write, read, content, message):
    with pytest.raises(InvalidValueError, match=rf"log\.csv.*{message}"):
        read(write(content), columns=["a", "b"])


def test_a_row_may_be_far_longer_than_a_block_but_not_endless(write, read, monkeypatch):
    assert len(read(write(b"a,b\n1," + b"x" * 3_000_000 + b"\n2,3\n"))[0]["b"]) == 3_000_000
    monkeypatch.setattr("longtail.data.formats.lines.MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(InvalidValueError, match="line 2: the line is too long"):
        read(write(b"a,b\n1," + b"x" * 5_000_000 + b"\n"))
    with pytest.raises(InvalidValueError, match="line 2: a quote is not closed"):
        read(write(b'a,b\n1,"x\n' + b"2,3\n" * 1_000_000))


def test_a_large_file_comes_in_chunks_that_know_their_lines(write, monkeypatch):
    monkeypatch.setattr("longtail.data.formats.lines.PROBE_BYTES", 1 << 20)
    source = Source([write("a,b\n" + "".join(f"{n},{n:040}\n" for n in range(100_000)))])
    *_, last = chunks = list(source.chunks(["a"]))
    assert max(map(len, chunks)) < 30_000
    assert last.locate(3).endswith(f"line {int(last.cells['a'][3].as_py()) + 2}")
    assert source.estimate_rows() == pytest.approx(100_000, rel=0.05)


def test_a_caller_can_read_the_records_itself(write):
    reader = open_file(path := write('Title\n\na,b\n1,"x\ny"\n2,"z', "day=3/log.csv"), Reading())
    size, lines = reader.cut(data := path.read_bytes()[reader.start :])
    chunk = reader.parse(data[:size], ["b", "day"], reader.first_line)
    assert (chunk.cells.to_pylist(), lines) == ([{"b": "x\ny", "day": "3"}], 2)
    assert chunk.locate(0).endswith("line 4")
