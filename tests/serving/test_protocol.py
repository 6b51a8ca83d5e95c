"""The Open Inference Protocol and `/predict`, through stock clients and by hand."""

import gzip
import subprocess
import sys

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from serving.handmade import ROW
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

INFER = "/v2/models/model/infer"
ARRAYS = {
    "user": np.array(["ann", "", "猫"], object),
    "item": np.array([2**53 + 1, 2**53, 2**64 - 1], np.uint64),
    "tags": np.array(["red|blue", "", "red"], object),
    "price": np.array([0.5, np.nan, 2], np.float32),
}
SCORES = [321.5, 0, 142]


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    """The client, with `tensors` to make its inputs."""
    module = getattr(tritonclient, request.param)
    address = server.grpc_address if request.param == "grpc" else server.url[len("http://") :]
    with module.InferenceServerClient(address) as client:
        client.tensors = lambda arrays, **how: [
            module.InferInput(
                name, array.shape, np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array, **how)
            for name, array in arrays.items()
        ]
        client.module = module
        yield client


def as_dict(answer):
    from google.protobuf.json_format import MessageToDict

    return (
        answer
        if isinstance(answer, dict)
        else MessageToDict(answer, preserving_proto_field_name=True)
    )


def test_health_and_metadata(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("model")
    assert triton.is_model_ready("model", "1")
    assert not triton.is_model_ready("model", "2")
    assert not triton.is_model_ready("other")
    assert as_dict(triton.get_server_metadata())["name"] == "longtail"
    model = as_dict(triton.get_model_metadata("model"))
    assert model["versions"] == ["1"]
    described = {one["name"]: one["datatype"] for one in model["inputs"] + model["outputs"]}
    assert described == dict.fromkeys(ARRAYS, "BYTES") | {"price": "FP32", "score": "FP32"}


def test_scores_come_with_the_version_and_the_request_id(triton):
    result = triton.infer("model", triton.tensors(ARRAYS), request_id="r1")
    assert result.as_numpy("score").tolist() == SCORES
    answer = as_dict(result.get_response())
    assert (answer["id"], answer["model_name"], answer["model_version"]) == ("r1", "model", "1")
    asked = [triton.module.InferRequestedOutput("score")]
    again = triton.infer("model", triton.tensors(ARRAYS), "1", outputs=asked)
    assert again.as_numpy("score").tolist() == SCORES


@pytest.mark.parametrize(
    ("changes", "scores"),
    [
        ({name: array[:, None] for name, array in ARRAYS.items()}, SCORES),
        ({"tags": np.array([["red", "blue"], ["", ""], ["", "red"]], object)}, SCORES),
        ({"tags": np.array([[7, 7, 8]], np.int32)}, [41.5, 20, 62]),
        ({"tags": np.empty((3, 0), np.int64), "user": np.array([b"bob"])}, [22.5, 2, 44]),
        ({"item": np.array([7.0, np.nan, 8]), "price": np.array([1], np.int8)}, [312, 1, 101]),
        ({"price": np.array([0.5, 0, 2], np.float16), "click": np.array([True])}, SCORES),
        ({name: array[:0] for name, array in ARRAYS.items()}, []),
    ],
)
def test_other_shapes_and_types(triton, changes, scores):
    result = triton.infer("model", triton.tensors(ARRAYS | changes))
    assert result.as_numpy("score").tolist() == scores


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"item": None}, "no values were given for 'item'"),
        ({"item": None, "itme": np.array([1])}, "no column 'itme'; did you mean 'item'"),
        ({"extra": np.array([1])}, "no column 'extra'"),
        ({"price": np.array(["dear"], object)}, "column 'price'"),
        ({"item": np.array([1.5])}, "column 'item': 1.5 cannot be an id"),
        ({"item": np.array([2**24], np.float32)}, "column 'item'.*cannot hold so large"),
        ({"item": np.array([[1, 2]])}, "column 'item'"),
        ({"item": np.zeros((3, 1, 1), np.int64)}, "'item' has the shape"),
        ({"item": np.array([1, 2])}, "'item' has 2"),
        ({"price": np.zeros((3, 2), np.float32)}, "column 'price'"),
        ({"price": np.array([np.inf], np.float32)}, "column 'price'"),
        ({"item": np.arange(101)}, "'item' has 101 rows, but a request may have 100"),
    ],
)
def test_a_wrong_column_type_or_shape_is_named(triton, changes, named):
    arrays = {name: array for name, array in (ARRAYS | changes).items() if array is not None}
    with pytest.raises(InferenceServerException, match=named) as caught:
        triton.infer("model", triton.tensors(arrays))
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_a_wrong_model_version_or_output_is_named(triton):
    inputs, wrong = triton.tensors(ARRAYS), [triton.module.InferRequestedOutput("scroe")]
    for arguments, named in [
        (("modle", inputs), r"(404|NOT_FOUND).*no model 'modle'; did you mean 'model'"),
        (("model", inputs, "3"), r"(404|NOT_FOUND).*is at version 1, not '3'"),
        (("model", inputs, "", wrong), r"(400|INVALID_ARGUMENT).*no output 'scroe'"),
    ]:
        with pytest.raises(InferenceServerException, match=named):
            triton.infer(*arguments)


def test_too_large_a_request_is_refused(triton):
    inputs = triton.tensors(ARRAYS | {"user": np.array(["x" * 100_001], object)})
    with pytest.raises(InferenceServerException, match=r"413|RESOURCE_EXHAUSTED"):
        triton.infer("model", inputs)


def tensor(name, datatype, data, shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


JSON_INPUTS = [
    tensor("user", "BYTES", ["ann", None]),
    tensor("item", "INT64", [2**53 + 1, 2**53]),
    tensor("tags", "BYTES", [["red", "blue"], ["red", None]], [2, 2]),
    tensor("price", "FP32", [0.5, None]),
]


def test_json_tensors_keep_every_bit_of_an_id(client):
    outputs = [{"name": "score", "datatype": "FP32", "shape": [2], "data": [321.5, 100]}]
    answer = {"model_name": "model", "model_version": "1", "outputs": outputs}
    assert client.send(INFER, {"inputs": JSON_INPUTS}) == (200, answer)


@pytest.mark.parametrize(
    ("item", "named"),
    [
        (tensor("item", "INT64", ["7"]), "'item' is INT64, but holds '7'"),
        (tensor("item", "INT8", [128]), "'item' is INT8, which cannot hold 128"),
        (tensor("item", "INT64", [1], [2]), "'item' has 1 values, but its shape needs 2"),
        (tensor("item", "STRING", ["a"]), "'item' has the datatype 'STRING'"),
        (tensor("item", "INT64", [1], [-1]), "'item' has the shape [-1]"),
        (tensor("user", "BYTES", ["a"]), "'user' is given twice"),
        (tensor("item", "INT64", None, [1]), "'item' needs a list"),
        (
            tensor("item", "INT64", None, [1]) | {"parameters": {"binary_data_size": 8}},
            "0 bytes are left",
        ),
    ],
)
def test_a_malformed_tensor_is_named(client, item, named):
    status, answer = client.send(INFER, {"inputs": [JSON_INPUTS[0], item, *JSON_INPUTS[2:]]})
    assert status == 400
    assert named in answer["error"]


def test_typed_grpc_contents_get_typed_contents_back(server):
    request = service_pb2.ModelInferRequest(model_name="model")
    for name, datatype, contents in [
        ("user", "BYTES", {"bytes_contents": [b"bob"]}),
        ("item", "INT64", {"int64_contents": [2**53 + 1, 7]}),
        ("tags", "UINT64", {"uint64_contents": [2**64 - 1]}),
        ("price", "FP32", {"fp32_contents": [0.5, 0.25]}),
    ]:
        shape = [len(values) for values in contents.values()]
        request.inputs.add(name=name, datatype=datatype, shape=shape, contents=contents)
    with grpc.insecure_channel(server.grpc_address) as channel:
        answer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert answer.outputs[0].contents.fp32_contents == [62.5, 52.25]


def test_predict_takes_rows_and_shared_values(client):
    rows = [ROW, {"user": None, "item": 2**53 + 1, "tags": [], "price": None}, {"item": "7"}]
    answer = {"outputs": {"score": [111.5, 20, 10]}, "version": 1}
    assert client.send("/predict", {"rows": rows}) == (200, answer)
    shared = {"user": "bob", "tags": ["red", "blue"], "price": 1}
    for body, scores in [
        ({"shared": shared, "rows": [{"item": 7}, {"item": 8}]}, [313, 303]),
        ({"shared": ROW, "rows": [{}, {"click": 1}], "outputs": ["score"]}, [111.5, 111.5]),
        ({"shared": ROW, "rows": []}, []),
    ]:
        assert client.send("/predict/model", body)[1]["outputs"] == {"score": scores}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("{", "not JSON"),
        ([ROW], "must be a JSON object"),
        ({"instances": [ROW]}, "but has ['instances']"),
        ({"rows": ROW}, "`rows` must be a list"),
        ({"rows": [[1]]}, "row 1 must map"),
        ({"rows": [ROW | {"usr": 1}]}, "no column 'usr'"),
        ({"rows": [{"user": 1}]}, "'item', 'tags', 'price'"),
        ({"rows": [ROW | {"item": {"a": 1}}]}, "column 'item'"),
        ({"rows": [ROW], "shared": {"user": 1}}, "'user' is in both"),
        ({"rows": [ROW] * 101}, "101 rows, but a request may have 100"),
        ({"rows": [ROW | {"price": 3.4e38, "tags": []}], "outputs": [1]}, "list of names"),
    ],
)
def test_predict_names_what_is_wrong(client, body, named):
    status, answer = client.send("/predict", body)
    assert status == 400
    assert named in answer["error"]


def test_every_failure_is_json(client):
    status, answer = client.send("/nowhere")
    assert status == 404
    assert answer["error"].startswith("Not Found: GET '/nowhere'; try POST /predict")
    assert client.send("/predict")[0] == 405
    assert client.send("/v2/models/other")[0] == 404


def test_a_body_may_be_compressed_but_not_into_a_bomb(client):
    def send(data, encoding="gzip"):
        return client.send("/predict", data, {"content-encoding": encoding})[0]

    good = gzip.compress(b'{"rows": []}')
    assert [send(good), send(good[:-9]), send(b"junk"), send(good, "br")] == [200, 400, 400, 415]
    assert send(gzip.compress(b" " * 10**7)) == 413


def test_a_large_body_is_refused_before_it_is_sent(client):
    client.connection.putrequest("POST", "/predict")
    client.connection.putheader("content-length", str(10**12))
    client.connection.endheaders()
    assert client.connection.getresponse().status == 413
    client.connection.close()
    assert client.send("/predict", iter([b" " * 60_000] * 2))[0] == 413  # Chunked.


@pytest.mark.parametrize("order", [1, -1])
def test_the_server_and_tritonclient_share_a_process(order, bundle):
    imports = [
        "import longtail.serving.server.listeners",
        "import tritonclient.grpc, grpc_health.v1.health_pb2",
    ][::order]
    script = f"""
{imports[0]}
{imports[1]}
import sys
from longtail.serving.server.options import NamedBundle, ServerOptions
options = ServerOptions(port=0, grpc_port=0)
with longtail.serving.server.listeners.Server([NamedBundle(sys.argv[1])], options) as one:
    assert tritonclient.grpc.InferenceServerClient(one.grpc_address).is_model_ready("model")
"""
    subprocess.run([sys.executable, "-c", script, bundle.path], check=True)
