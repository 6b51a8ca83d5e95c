"""The Open Inference Protocol's and the health check's gRPC messages, as far as they are used.

They live in a pool of their own: clients' libraries put the same names in the default one, and
would clash with them on import.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from longtail.errors import InvalidValueError

SERVICE = "inference.GRPCInferenceService"

# Each field is "number type name", and a type that ends in [] is repeated.
_TENSOR = ["1 string name", "2 string datatype", "3 int64[] shape"]
_MODEL = ["1 string name", "2 string version"]
_CALL = ["1 string model_name", "2 string model_version", "3 string id"]
_MESSAGES = {
    "ServerLiveRequest": [],
    "ServerLiveResponse": ["1 bool live"],
    "ServerReadyRequest": [],
    "ServerReadyResponse": ["1 bool ready"],
    "ServerMetadataRequest": [],
    "ServerMetadataResponse": [*_MODEL, "3 string[] extensions"],
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": ["1 bool ready"],
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": [
        "1 string name",
        "2 string[] versions",
        "3 string platform",
        "4 TensorMetadata[] inputs",
        "5 TensorMetadata[] outputs",
    ],
    "TensorMetadata": _TENSOR,
    "ModelInferHead": _CALL,  # Enough of a request to queue it, and cheap to parse.
    "ModelInferRequest": [
        *_CALL,
        "5 InferTensor[] inputs",
        "6 InferRequestedOutputTensor[] outputs",
        "7 bytes[] raw_input_contents",
    ],
    "ModelInferResponse": [*_CALL, "5 InferTensor[] outputs", "6 bytes[] raw_output_contents"],
    "InferRequestedOutputTensor": ["1 string name"],
    "InferTensor": [*_TENSOR, "5 InferTensorContents contents"],
    "InferTensorContents": [
        "1 bool[] bool_contents",
        "2 int32[] int_contents",
        "3 int64[] int64_contents",
        "4 uint32[] uint_contents",
        "5 uint64[] uint64_contents",
        "6 float[] fp32_contents",
        "7 double[] fp64_contents",
        "8 bytes[] bytes_contents",
    ],
    "HealthCheckRequest": ["1 string service"],
    "HealthCheckResponse": ["1 int32 status"],
}


def _pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(
        name="oip.proto", package="inference", syntax="proto3"
    )
    for message, fields in _MESSAGES.items():
        file.message_type.add(name=message, field=[_field(*field.split()) for field in fields])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _field(number: str, kind: str, name: str) -> descriptor_pb2.FieldDescriptorProto:
    field = descriptor_pb2.FieldDescriptorProto(name=name, number=int(number))
    field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
    kind = kind.removesuffix("[]")
    if kind in _MESSAGES:
        field.type, field.type_name = field.TYPE_MESSAGE, f".inference.{kind}"
    else:
        field.type = getattr(field, f"TYPE_{kind.upper()}")
    return field


_POOL = _pool()


@cache
def message(name: str) -> Any:
    """The class of that name."""
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"inference.{name}"))


def parsed(name: str, data: bytes) -> Any:
    """Parses a client's message. Left to gRPC, a bad one would be called the server's fault."""
    try:
        return message(name).FromString(data)
    except DecodeError:
        raise InvalidValueError(f"the message is not a {name.replace('Head', 'Request')}") from None
