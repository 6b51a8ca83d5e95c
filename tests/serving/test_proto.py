"""The compiled form of protocol.proto, which the server loads."""

from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

from longtail.serving.server import rpc


def test_the_descriptors_are_those_of_the_proto_file(tmp_path):
    folder, out = Path(rpc.__file__).parent, tmp_path / "protocol.binpb"
    arguments = ["protoc", f"-I{folder}", f"--descriptor_set_out={out}", "protocol.proto"]
    assert protoc.main(arguments) == 0
    assert FileDescriptorSet.FromString(out.read_bytes()) == rpc.DESCRIPTORS, "run `make proto`"
