"""libsvm and libffm, and the formats that are refused with a command to convert them."""

import gzip
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from longtail.data.formats.options import Reading
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError

LIBSVM = "+1 3:1 7:0.5\n-1 2:1 3:0\n-1\n"
ROWS = [
    {"label": "+1", "features": "3|7", "features.value_7": 0.5},
    {"label": "-1", "features": "2", "features.value_7": 0.0},
    {"label": "-1", "features": "", "features.value_7": 0.0},
]
VARIANTS = {
    "plain": LIBSVM.encode(),
    "windows": LIBSVM.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": LIBSVM.encode("utf-16"),
    "tabs": LIBSVM.replace(" ", "\t").encode(),
    "padded": LIBSVM.replace(" ", "  ").replace("\n", " \n\n ").encode(),
    "comments": b"# made by us\n#\n" + LIBSVM.replace("\n", " # 9:1\n").encode(),
    "exponents": LIBSVM.replace("0.5", "+5E-1").replace(":1", ":1.").encode()[:-1],
    "gzip": gzip.compress(LIBSVM.encode()),
}


def inferred(*paths):
    return resolve(DataOptions(labels=["label"]), Source(paths)).spec


@pytest.mark.parametrize("name", VARIANTS)
def test_libsvm_gives_the_indices_that_are_not_zero_and_their_values(write, read, name):
    assert read(write(VARIANTS[name])) == ROWS


def test_libffm_gives_a_column_for_each_field(write, read):
    path = write("1 10:5:1 2:7:1 2:8:1 3:0:1.5\n0 2:9:1 10:6:1\n")
    assert read(path) == [
        {"label": "1", "field_2": "7|8", "field_3": "0", "field_3.value_0": 1.5, "field_10": "5"},
        {"label": "0", "field_2": "9", "field_3": "", "field_3.value_0": 0.0, "field_10": "6"},
    ]
    kinds = [feature.kind for feature in inferred(path).features.values()]
    assert kinds == ["id_list", "id", "number", "id"]


@pytest.mark.parametrize(("width", "density"), [(12, 0.8), (3000, 0.003)])
def test_what_scikit_learn_writes_is_read_back(tmp_path, read, small_blocks, width, density):
    matrix = scipy.sparse.random(200, width, density, "csr", rng=0)
    queries, path = np.arange(200) // 10, str(tmp_path / "log")
    dump_svmlight_file(matrix, np.arange(200) % 2, path, query_id=queries, comment="a: b")
    spec, rows = inferred(path), read(path)
    assert [int(row["qid"]) for row in rows] == queries.tolist()
    if width == 12:
        found = [[row[f"features.value_{n}"] for n in range(width)] for row in rows]
        np.testing.assert_allclose(found, matrix.toarray())
        assert len(spec.numbers) == width
    else:
        batch = spec.encode_good(next(Source(path).chunks(spec.columns)), only=spec.keyed[1:]).batch
        assert spec.keyed == ["qid", "weighted_features"]
        np.testing.assert_equal(batch.keys, matrix[: len(batch)].indices)
        np.testing.assert_allclose(batch.weights, matrix[: len(batch)].data, rtol=1e-6)


def test_a_later_file_gives_the_columns_of_training_whatever_it_has_itself(write, read):
    columns = ["field_0", "weighted_field_0", "field_0.value_5", "field_9", "field_9.value_1"]
    [row] = read(write("0:5:1 0:6:1\n"), columns=columns)
    assert list(row.values()) == ["5|6", "5:1|6:1", 1.0, "", 0.0]


def test_a_field_that_starts_late_is_found(write):
    path = write("1 0:5:1\n0 0:6:1\n" * 20_000 + "1 0:5:1 1:7:1\n0 0:5:1 1:8:1\n" * 2000)
    assert list(inferred(path).features) == ["field_0", "field_1"]


def test_fields_with_the_same_indices_are_no_histories_of_each_other(write):
    path = write("".join(f"{n % 2} 0:{n % 7}:1 1:{n % 5}:1 1:6:1\n" for n in range(99)))
    assert not inferred(path).sequences


def test_several_ids_in_a_field_that_had_one_are_a_bad_row(write):
    spec = inferred(write("1 0:5:1\n0 0:6:1\n"))
    [chunk] = Source(write("1 0:5:1\n0 0:5:1 0:6:1\n")).chunks(spec.columns)
    with pytest.raises(InvalidValueError, match="line 2, column 'field_0'"):
        spec.encode(chunk)


@pytest.mark.parametrize("word", ["3", "3:", "3:x", "3:nan", "a:1", "1:2:3", "3:1é"])
def test_a_bad_entry_is_a_bad_row(write, read, word):
    path = write(f"1 1:1\n# note\n0 2:1 {word}\n0 4:1\n")
    with pytest.raises(InvalidValueError, match=f"line 3: '{word}' is not libsvm's index:value"):
        read(path)
    [chunk] = Source(path, skip_bad_rows=True).chunks(["features"])
    assert (chunk.cells["features"].to_pylist(), chunk.malformed.count) == (["1", "4"], 1)
    assert chunk.locate(1).endswith("line 4")


def test_a_block_may_have_no_good_row(write, small_blocks):
    path = write("1 0:1:1\n" * 20 + "# a note\n" * 50 + "oops\n" * 50)
    chunks = list(Source(path, skip_bad_rows=True).chunks(["label", "field_0", "field_0.value_1"]))
    assert (sum(map(len, chunks)), sum(c.malformed.count for c in chunks)) == (20, 50)


@pytest.mark.parametrize(
    ("content", "hint"),
    [("1 0:5:1\n", "libffm format, so its columns are 'label', 'field_0'"), ("5:1\n", "no labels")],
)
def test_a_column_that_is_missing_is_explained(write, read, content, hint):
    with pytest.raises(InvalidValueError, match=hint):
        read(write(content), columns=["click"])


@pytest.mark.parametrize(
    ("content", "reading", "columns"),
    [
        ("click\ttags\n1\t3:0.5 7:1\n", Reading(), ["click", "tags"]),
        ("1\t3:0.5 7:1\n", Reading(header=["click", "tags"]), ["click", "tags"]),
        ("1 | 17 | 42\n0 | 5 | 6\n", Reading(), ["column_1", "column_2", "column_3"]),
        ("1|Toy Story|5\n2|Big Fish|6\n", Reading(), ["column_1", "column_2", "column_3"]),
        ("1 | Toy Story | 5\n2 | Big Fish | 6\n", Reading(), ["column_1", "column_2", "column_3"]),
        ("123456," * 99 + "x\n", Reading(), [f"column_{n + 1}" for n in range(100)]),
    ],
)
def test_delimited_text_that_looks_alike_stays_delimited(write, content, reading, columns):
    assert Source(write(content), reading).columns == columns


def converted(path, name):
    """Runs the command in a file's refusal."""
    with pytest.raises(InvalidValueError, match=name) as refusal:
        Source(path)
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = str(refusal.value).splitlines()[-1]
    subprocess.run(command, shell=True, check=True, cwd=path.parent, env={"PATH": search})
    return next(path.parent.glob("converted.*"))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_vowpal_wabbit_is_refused_with_a_command_that_converts_it(write, read, end):
    lines = ["1 |user u17 |item-x i1 i2 | price:2.5", "-1 2.0 'tag|user u5 |item-x i3"]
    rows = read(converted(write(end.join(lines) + end, "our log.vw"), "Vowpal Wabbit"))
    assert [list(row.values()) for row in rows] == [
        ["1", "price", 2.5, "i1|i2", "u17"],
        ["-1", "", 0.0, "i3", "u5"],
    ]


@pytest.mark.parametrize(
    "line", ["1 | a:1 b", "|u u17 |i i4", "0 | price:.23", "1 1.0 zebra|n a b"]
)
def test_vowpal_wabbits_other_forms_are_named_too(write, line):
    with pytest.raises(InvalidValueError, match=r"Vowpal Wabbit.*unpack it"):
        Source(write(gzip.compress(f"{line}\n".encode())))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_refused_with_a_command_that_converts_it(tmp_path, read, save):
    save(path := tmp_path / "our log.npz", y=[1, 0], user=["a", "b"], x=[[0.5, 1], [2, 3]])
    assert read(converted(path, r"NumPy \.npz")) == [
        {"y": 1, "user": "a", "x": [0.5, 1]},
        {"y": 0, "user": "b", "x": [2, 3]},
    ]
