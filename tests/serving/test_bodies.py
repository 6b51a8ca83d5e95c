"""The core reads a body as the plain way does, or else leaves it to that."""

import itertools
import json
import math
import struct
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serving.test_fuzz import _edits, _raw_inputs, edited

import longtail as lt
from longtail._core.features import Cells
from longtail.data.features import IdList
from longtail.data.features.encoder import Encoder
from longtail.serving.columns import absences
from longtail.serving.server import bodies, tensors
from longtail.serving.server.rpc import message
from longtail.serving.server.service import Query
from longtail.serving.server.workers import Scores

NAMES = ["a", "b", "long enough to be read by words", '猫"']
VERSION = SimpleNamespace(
    routes=SimpleNamespace(columns=frozenset(NAMES), optional=frozenset("b")),
    layout=SimpleNamespace(outputs=["score"]),
)
KEYS = Encoder(lambda position: [IdList().compile(position("x"), position)])

_scalars = (
    st.sampled_from([None, True, False, math.nan, -0.0, 2**63, -(2**63), -(2**63) - 1, 10**39])
    | st.integers()
    | st.floats(allow_infinity=False)
    | st.text(max_size=20)
)
_records = st.dictionaries(st.sampled_from(NAMES), _scalars | st.lists(_scalars, max_size=3))


def plain(cell):
    """Null, NaN and empty text are one, and so are bytes and text."""
    cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
    if isinstance(cell, list):
        return list(map(plain, cell))
    cell = cell.encode() if isinstance(cell, str) else cell
    return None if cell in (b"", None) or cell != cell else repr(cell)


def outcome(parse):
    try:
        query = parse(VERSION)
    except lt.LongtailError as error:
        return str(error)
    columns = {}
    for name, cells in query.columns.items():
        keys, offsets, *_, bad = KEYS({"x": cells})
        absent = plain(getattr(cells, "absent", None)) if name == "b" else None
        columns[name] = list(map(plain, cells)), keys.tolist(), offsets.tolist(), bad, absent
    return columns, set(query.given), query.outputs, query.rows


def agree(parse, reader):
    quick = outcome(parse)
    with mock.patch.object(bodies, reader, return_value=None):
        slow = outcome(parse)
    if not isinstance(slow, str):  # It may leave out the columns that no model reads.
        quick = {name: quick[0][name] for name in slow[0]}, *quick[1:]
    assert quick == slow


def rows_agree(body):
    agree(lambda version: bodies.parse_rows(body, 3, version), "read_rows")


@settings(max_examples=200)
@given(st.lists(_records, max_size=4), _records, st.booleans(), st.sampled_from([None, 1]), _edits)
def test_rows(rows, shared, escaped, indent, edits):
    shared = {name: value for name, value in shared.items() if name not in set().union(*rows)}
    request = {"outputs": ["]"], "rows": rows, "shared": shared}
    body = json.dumps(request, ensure_ascii=escaped, indent=indent).encode()
    assert bool(bodies.read_rows(body, 3)) == (0 < len(rows) <= 3) or "0" * 40 in body.decode()
    rows_agree(body)
    rows_agree(edited(body, edits))


@pytest.mark.parametrize(
    "value",
    [
        *rb"01 - -0 1. .5 1e 1E+2 +1 1e999 1e-999 0x1 -NaN Infinity nul truefalse".split(),
        *rb""" "\x41" "\'" "\ud800" "\ud83d\ude00" "\u00e" "\/" 'a' [1,] [[1]] {} """.split(),
        *(b'"\t"', b'"\xc0\x80"', b'"12345678\xff"', b"9" * 41, b"9" * 5000, b'1,"a":2', b"1,"),
        *(b'1}],"rows":[{"a":2', b'1}],"shared":{"a":2},"outputs":[{"b":2', b"1}]} {[{"),
    ],
)
def test_json_at_its_edges(value):
    rows_agree(b'{"rows": [{"a": %b}]}        ' % value)


def test_rows_with_keys_of_their_own_cannot_take_memory_by_the_square():
    body = json.dumps({"rows": [{str(n): 1} for n in range(1000)]}).encode()
    assert bodies.read_rows(body, 1000) is None
    many = dict.fromkeys(range(5000), 1)
    for request in ({"rows": [many]}, {"rows": [{}], "shared": many}):
        assert bodies.read_rows(json.dumps(request).encode(), 1000) is None


@pytest.mark.parametrize("shape", [(0,), (0, 2), (1,), (9000,), (3, 1), (50, 4)])
def test_an_answer_has_each_score_exactly_and_as_a_float(shape):
    bits = np.random.default_rng(0).integers(2**32, size=(*shape, 2), dtype=np.uint32)
    scores = np.nan_to_num(bits.view(np.float32))[..., 0]
    scores.flat[:3] = 0, 7, 2**70
    answer = json.loads(bodies.answer_rows(Scores(3, len(scores), {'"a"': scores, "b": scores})))
    assert repr(answer) == repr(
        {"outputs": dict.fromkeys(['"a"', "b"], scores.tolist()), "version": 3}
    )


def infer(inputs, edits=()):
    described = [
        {"name": n, "shape": shape, "datatype": kind, "parameters": {"binary_data_size": len(raw)}}
        for n, (kind, shape, raw) in inputs.items()
    ]
    head = json.dumps({"id": "}", "inputs": described}).encode()
    body = edited(head + b"".join(raw for *_, raw in inputs.values()), edits)
    return bodies.InferCall(body, b"%d" % len(head), 3).parse


@settings(max_examples=150)
@given(_raw_inputs, _edits)
def test_tensors(inputs, edits):
    agree(infer(inputs), "read_inputs")
    agree(infer(inputs, edits), "read_inputs")


@pytest.mark.parametrize("shape", [[3], [3, 1], [1, 3], [3, 2], [0, 2], [2, 0]])
def test_every_datatype_is_read_in_place(shape):
    count, random = math.prod(shape), np.random.default_rng(0)
    texts = [random.bytes(n + 1) for n in range(count)]
    inputs = {"BYTES": ("BYTES", shape, b"".join(struct.pack("<I", len(t)) + t for t in texts))}
    bits = {f"{kind}{n}": n for kind in ("INT", "UINT") for n in (8, 16, 32, 64)}
    for kind, size in (bits | {"BOOL": 8, "FP32": 32, "FP64": 64}).items():
        inputs[kind] = kind, shape, random.bytes(count * size // 8 + 1)[1:]
    columns = infer(inputs)(VERSION).columns
    assert {type(cells) for cells in columns.values()} == {Cells}
    assert plain(list(columns["BYTES"])) == plain(
        np.array(texts, object).reshape(shape if shape[1:] != [1] else -1)
    )
    agree(infer(inputs), "read_inputs")


_KINDS = {"BOOL": "bool", "FP32": "fp32", "FP64": "fp64", "FP16": "fp32", "BYTES": "bytes"}
_KINDS |= {f"INT{n}": "int" for n in (8, 16, 32)} | {"INT64": "int64", "UINT64": "uint64"}
_KINDS |= {f"UINT{n}": "uint" for n in (8, 16, 32)}
_SHAPES = [[3], [3, 1], [1, 3], [3, 2], [0, 2], [2, 0]]


def values_for(kind, count):
    """Some of them are at the ends of the datatype's range."""
    if "INT" in kind:
        limits = np.iinfo(kind.lower())
        return ([int(limits.max), int(limits.min), 7] * count)[:count]
    some = {"BOOL": [True, False], "BYTES": ["猫", "", "12"]}.get(kind, [0.5, -3.0, math.nan])
    return (some * count)[:count]


def infer_json(tensor, edits=()):
    body = edited(json.dumps({"inputs": [{"name": "a", **tensor}]}).encode(), edits)
    return bodies.InferCall(body, None, 3).parse


@pytest.mark.parametrize("shape", _SHAPES)
def test_the_core_reads_json_data_of_every_datatype(shape):
    for kind in _KINDS:
        flat, width = values_for(kind, math.prod(shape)), math.prod(shape[1:])
        nested = [flat[row * width : (row + 1) * width] for row in range(shape[0])]
        for data in (flat, nested, [None] * len(flat)):
            given = {"data": data, "parameters": {"content_type": "np"}}
            parse = infer_json(given | {"shape": shape, "datatype": kind})
            assert type(parse(VERSION).columns["a"]) is Cells
            agree(parse, "read_inputs")


_near_limits = st.sampled_from(
    [sign * 2**n + by for n in (0, 7, 8, 32, 63, 64) for sign in (1, -1) for by in (-1, 0)]
)
_data = st.lists(_near_limits, max_size=2) | st.lists(_scalars, max_size=2)


@settings(max_examples=300)
@given(
    st.sampled_from(list(_KINDS)),
    st.sampled_from([[1], [2], [1, 2], [2, 1]]),
    _data | st.lists(_data | _scalars, max_size=2),
    _edits,
)
def test_json_data(kind, shape, data, edits):
    tensor = {"datatype": kind, "shape": shape, "data": data}
    agree(infer_json(tensor), "read_inputs")
    agree(infer_json(tensor, edits), "read_inputs")


def test_json_data_that_its_datatype_cannot_hold_is_left_to_be_refused():
    edges = [
        n * sign + by for n in (0, 128, 256, 2**63, 2**64) for sign in (1, -1) for by in (-1, 0)
    ]
    for kind, value in itertools.product(_KINDS, [*edges, "", math.nan, 1.0, True, [1, [2]]]):
        agree(infer_json({"datatype": kind, "shape": [1], "data": [value]}), "read_inputs")


def typed(kind, shape, **fields):
    contents = message("Tensor")(contents=fields).contents

    def parse(_):
        return Query({"a": tensors.typed_cells_of("a", kind, shape, contents, 3)}, "a", [])

    quick = outcome(parse)
    with mock.patch.object(tensors, "read_contents", return_value=None):
        assert quick == outcome(parse)
    return parse


@pytest.mark.parametrize("shape", _SHAPES)
def test_the_core_reads_typed_contents_and_leaves_those_that_do_not_fit(shape):
    for kind, field in _KINDS.items():
        values = values_for(kind, math.prod(shape))
        fields = {f"{field}_contents": [v.encode() if type(v) is str else v for v in values]}
        cells = typed(kind, shape, **fields)(VERSION).columns["a"]
        assert type(cells) is Cells or kind == "FP16"  # It has no field of its own.
        for other in _KINDS:
            typed(other, shape, **fields)
        typed(kind, [2], **fields)
        typed(kind, shape, **{"bool_contents": [True], "bytes_contents": [b"a"]} | fields)


def test_a_column_that_only_some_rows_have_stays_in_the_core():
    body = json.dumps({"rows": [{"a": 1}, {"a": 2, "b": None}, {"a": 3, "b": 4}]}).encode()
    columns = bodies.parse_rows(body, 3, VERSION).columns
    assert type(columns["b"]) is Cells
    assert {n: marks.tolist() for n, marks in absences(columns, "ab").items()} == {
        "b": [True, False, False]
    }
