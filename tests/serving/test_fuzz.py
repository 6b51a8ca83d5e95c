"""Whatever a client sends, the answer is scores or a 4xx."""

import json

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serving.handmade import ROW, Client

from longtail.serving.server.rpc import SERVICE, message

_DATATYPES = ["BYTES", "BOOL", "INT8", "INT64", "UINT64", "FP16", "FP32", "FP64", "BF16", ""]
_EDGES = [
    0,
    1,
    -1,
    2,
    2**31,
    2**63,
    2**64,
    10**400,
    1e308,
    "red|blue",
    "|",
    "\ud800",
    "1e999",
    "\0",
]
_scalars = st.none() | st.booleans() | st.floats() | st.text(max_size=4) | st.sampled_from(_EDGES)
_json = st.recursive(
    _scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=5,
)
_edits = st.lists(
    st.tuples(st.integers(0, 10**6), st.integers(0, 3), st.binary(max_size=3)), max_size=2
)
_RAW = {
    "user": ("BYTES", [2], b"\3\0\0\0ann\0\0\0\0"),
    "item": ("INT64", [2], bytes(16)),
    "tags": ("INT8", [1, 3], b"\7\7\0"),
    "price": ("FP32", [2, 1], bytes(8)),
}
_tensors = st.tuples(
    st.sampled_from(_DATATYPES),
    st.lists(st.sampled_from([0, 1, 2, 3, -1, 2**31, 2**62]), max_size=3),
    st.sampled_from([0, 1, 2, 4, 8, 16]).flatmap(lambda n: st.binary(min_size=n, max_size=n)),
)
_raw_inputs = st.dictionaries(st.sampled_from(list(_RAW)), _tensors, max_size=1).map(_RAW.__or__)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@st.composite
def mutated(draw, document):
    """A good document, with other JSON in a place or two."""
    holder = json.loads(json.dumps([document]))
    for _ in range(draw(st.integers(0, 2))):
        *path, last = draw(st.sampled_from(list(places(holder))[1:]))
        parent = holder
        for key in path:
            parent = parent[key]
        parent[last] = draw(_json)
    return json.dumps(holder[0]).encode()


def edited(data, edits):
    for place, removed, added in edits:
        place %= len(data) + 1
        data = data[:place] + added + data[place + removed :]
    return data


@pytest.fixture(scope="module")
def post(server):
    client, statuses = Client(server.url), set()

    def send(*request):
        status, answer = client.send(*request)
        assert status in (200, 400), answer
        assert status == 200 or answer["error"]
        statuses.add(status)

    yield send
    assert statuses == {200, 400}
    assert client.score() == (1, 111.5)


@settings(max_examples=300)
@given(
    mutated(
        {
            "rows": [{"item": 7, "tags": ["red"], "price": 1}] * 2,
            "shared": {"user": 1},
            "outputs": ["score"],
        }
    )
)
def test_predict(post, body):
    post("/predict", body)


_JSON_REQUEST = {
    "id": "a",
    "parameters": {"binary_data_output": False},
    "outputs": [{"name": "score", "parameters": {"binary_data": True}}],
    "inputs": [
        {"name": "user", "datatype": "BYTES", "shape": [1], "data": ["ann"]},
        {"name": "item", "datatype": "INT64", "shape": [2], "data": [7, 8]},
        {"name": "tags", "datatype": "UINT8", "shape": [1, 2], "data": [[7, 8]]},
        {"name": "price", "datatype": "FP64", "shape": [2], "data": [1, 0.5]},
    ],
}


@settings(max_examples=300)
@given(mutated(_JSON_REQUEST))
def test_json_tensors(post, body):
    post("/v2/models/model/infer", body)


@settings(max_examples=300)
@given(_raw_inputs, _edits, st.sampled_from(["{}", "{}", "{}", "{}0", "-{}", "", "²", "9" * 5000]))
def test_binary_tensors(post, inputs, edits, length):
    described = [
        {
            "name": name,
            "datatype": kind,
            "shape": shape,
            "parameters": {"binary_data_size": len(raw)},
        }
        for name, (kind, shape, raw) in inputs.items()
    ]
    head = json.dumps({"inputs": described}).encode()
    body = edited(head + b"".join(raw for *_, raw in inputs.values()), edits)
    post(
        "/v2/models/model/infer",
        body,
        {"inference-header-content-length": length.format(len(head))},
    )


@settings(max_examples=100)
@given(_edits, st.sampled_from([b"", b"[" * 50_000, b"\xff\xfe"]))
def test_damaged_text(post, edits, prefix):
    post("/predict", prefix + edited(json.dumps({"rows": [ROW]}).encode(), edits))


@pytest.fixture(scope="module")
def infer(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield channel.unary_unary(f"/{SERVICE}/ModelInfer")


@settings(max_examples=300)
@given(_raw_inputs, _edits, st.booleans())
def test_grpc(infer, inputs, edits, typed):
    request = message("ModelInferRequest")(model_name="model")
    for name, (datatype, shape, raw) in inputs.items():
        contents = request.inputs.add(name=name, datatype=datatype, shape=shape).contents
        if typed:
            (contents.fp32_contents if len(raw) % 4 else contents.int_contents).extend(raw[:2])
        else:
            request.raw_input_contents.append(raw)
    try:
        infer(edited(request.SerializeToString(), edits), timeout=60)
        code = grpc.StatusCode.OK
    except grpc.RpcError as error:
        code = error.code()
    assert code.name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")
