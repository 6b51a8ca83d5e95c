import json

import pytest

from longtail.data.encoding import encoded
from longtail.data.features import FeatureSpec, Id
from longtail.data.formats.jsonl import parse_messages
from longtail.data.source import Source
from longtail.errors import InvalidValueError

OBJECTS = [
    {"id": 2**64 - 1, "name": 'é"猫\n😀', "user": {"zip": "007"}, "tags": [1, "}"]},
    {"name": " x ", "id": 1.5, "user": None, "ok": True},
] * 5
ROWS = [
    {"id": str(2**64 - 1), "name": 'é"猫\n😀', "user.zip": "007", "ok": ""},
    {"id": "1.5", "name": " x ", "user.zip": "", "ok": "true"},
] * 5


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, OBJECTS)),
        "\ufeff" + "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in OBJECTS),
        "// clicks\n" + ",\n".join(json.dumps(each, separators=",:") for each in OBJECTS),
        "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
        json.dumps(OBJECTS),
        json.dumps(OBJECTS, indent=1),
        "\n".join(map(json.dumps, OBJECTS)).encode("utf-16"),
    ],
    ids=["lines", "bom-crlf", "comment", "indented", "array", "indented-array", "utf-16"],
)
def test_values_arrive_as_written(write, read, small_blocks, content):
    path = write(content, "log.json")
    assert read(path, columns=list(ROWS[0])) == ROWS
    assert Source(path).columns == ["id", "name", "user.zip", "tags", "ok"]


def test_a_key_that_first_appears_late_is_found_and_one_that_never_does_is_refused(
    write, read, small_blocks
):
    path = write('{"a": 1}\n' * 200 + '{"b": 2}\n')
    assert read(path, columns=["b"])[-2:] == [{"b": ""}, {"b": "2"}]
    with pytest.raises(InvalidValueError, match="has no column 'c'"):
        read(path, columns=["c"])


@pytest.mark.parametrize(
    "line", ['{"a": 1', '{"a": oops}', '{"a": "\\ud800"}', "[1]", '{"a" 1}', '{"a": ' + "[" * 999]
)
def test_a_malformed_line_is_named_and_costs_no_other(write, read, line):
    path = write(f'{{"a": 1}}\n\n{line}\n{{"a": 2}}\n', "log.jsonl")
    with pytest.raises(InvalidValueError, match=r"log\.jsonl, line 3: this is not a JSON object"):
        read(path)
    [chunk] = Source(path, skip_bad_rows=True).chunks(["a"])
    assert (chunk.cells["a"].to_pylist(), chunk.malformed.count) == (["1", "2"], 1)


def test_an_array_is_no_id_but_text_that_looks_like_one_is(write):
    source = Source(write('{"A": "[1, 5]"}\n{"A": [1, 5]}\n'))
    with pytest.raises(InvalidValueError, match=r"line 2, column 'a': '\[1, 5\]' has a type"):
        list(encoded(source, FeatureSpec(features={"a": Id()})))


def test_messages_are_rows_too():
    chunk = parse_messages([b'{"a":\n1}', b"oops", b'{"b": 2}'], None, "message {}".format)
    assert chunk.cells.to_pylist() == [{"a": "1", "b": ""}, {"a": "", "b": "2"}]
    assert chunk.locate(1) == "message 2"
    assert chunk.malformed.examples[0].startswith("message 1: this is not a JSON object")


def test_a_key_of_a_message_is_found_as_a_column_of_a_file_is():
    chunk = parse_messages([b'{"user_id": 3, "A": 1}'], ["userId", "a", "A"], str)
    assert chunk.cells.to_pylist() == [{"userId": "3", "a": "", "A": "1"}]
