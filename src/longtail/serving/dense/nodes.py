"""Reads and writes the parts of an ONNX file that a rewrite needs. The rest passes through."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from numpy.typing import NDArray

Node: TypeAlias = Any
Model: TypeAlias = Any

# From onnx.proto, since a server lacks the `onnx` package. A star marks a repeated field.
_MESSAGES = {
    "Model": "7 graph Graph, 8 opset_import Opset*, 25 functions bytes*",
    "Opset": "1 domain string, 2 version int64",
    "Graph": "1 node Node*, 5 initializer Tensor*, 11 input Value*, 12 output Value*",
    "Node": "1 input string*, 2 output string*, 3 name string, 4 op_type string, "
    "5 attribute Attribute*, 7 domain string",
    "Attribute": "1 name string, 2 f float, 3 i int64, 5 t Tensor, 6 g Graph, 8 ints int64*, "
    "20 type int32",
    "Tensor": "1 dims int64*, 2 data_type int32, 8 name string, 9 raw_data bytes",
    "Value": "1 name string, 2 type Type",
    "Type": "1 tensor_type Elements, 4 sequence_type Items",
    "Elements": "1 elem_type int32",
    "Items": "1 elem_type Type",
}
_ELEMENTS = (
    "- float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64".split()  # noqa: SIM905
)
FLOATS, INTEGERS = "tensor(float)", "tensor(int64)"
_FLOAT, _INT, _TENSOR, _INTS = 1, 2, 4, 7  # The types of attributes.


def _classes() -> dict[str, Any]:
    file, field = (
        descriptor_pb2.FileDescriptorProto(name="onnx"),
        descriptor_pb2.FieldDescriptorProto,
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, label, kind in map(str.split, fields.split(",")):
            added = message.field.add(name=label, number=int(number))
            added.label = field.LABEL_REPEATED if "*" in kind else field.LABEL_OPTIONAL
            if (kind := kind.rstrip("*")) in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, kind
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _classes()


def read(file: bytes) -> tuple[Model, dict[str, NDArray[np.float32]]]:
    """Parses a file, and takes its float32 weights out of it."""
    model, weights = _CLASSES["Model"].FromString(file), {}
    for tensor in model.graph.initializer:
        if tensor.data_type == _ELEMENTS.index("float") and (data := tensor.raw_data):
            weights[tensor.name] = np.frombuffer(data, np.float32).reshape(tensor.dims)
            tensor.ClearField("raw_data")
    return model, weights


def header_of(models: Sequence[Model]) -> Model:
    """Makes a model with no graph, but with all that these models' nodes refer to."""
    header = _CLASSES["Model"]()
    for model in models:
        header.MergeFrom(model)
    opsets = {one.domain: one.version for one in header.opset_import}
    functions = list(dict.fromkeys(header.functions))
    for field in ("graph", "opset_import", "functions"):
        header.ClearField(field)
    header.MergeFrom(
        _CLASSES["Model"](
            opset_import=[{"domain": domain, "version": n} for domain, n in opsets.items()],
            functions=functions,
        )
    )
    return header


def write(
    header: Model,
    nodes: Iterable[Node],
    inputs: Mapping[str, str],
    outputs: Iterable[str],
    weights: Mapping[str, NDArray[np.float32]],
) -> bytes:
    """Makes a file. `inputs` has each one's type, as ONNX Runtime writes it."""
    model = _CLASSES["Model"]()
    model.CopyFrom(header)
    model.graph.node.extend(nodes)
    for name, kind in inputs.items():
        elements = {"tensor_type": {"elem_type": _ELEMENTS.index(kind.strip(")").split("(")[-1])}}
        listed = {"sequence_type": {"elem_type": elements}}
        model.graph.input.add(name=name, type=listed if kind.startswith("seq") else elements)
    for name in outputs:
        model.graph.output.add(name=name)
    for name, array in weights.items():
        model.graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=_ELEMENTS.index("float"),
            raw_data=array.tobytes(),
        )
    return bytes(model.SerializeToString())


def make(op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> Node:
    """Makes a node. An attribute is a float, an integer, a list of integers, or a tensor."""
    node = _CLASSES["Node"](op_type=op, input=inputs, output=outputs)
    for name, value in attributes.items():
        if isinstance(value, float):
            node.attribute.add(name=name, type=_FLOAT, f=value)
        elif isinstance(value, int):
            node.attribute.add(name=name, type=_INT, i=int(value))
        elif isinstance(value, list | tuple):
            node.attribute.add(name=name, type=_INTS, ints=value)
        else:
            node.attribute.add(name=name, type=_TENSOR, t=value)
    return node


def attributes(node: Node) -> dict[str, Any]:
    """Reads those that are floats, integers, or lists of integers."""
    return {
        one.name: {_FLOAT: one.f, _INT: one.i}.get(one.type, list(one.ints))
        for one in node.attribute
    }


def reads(node: Node) -> list[str]:
    """Lists the values that a node reads, and those that its subgraphs take from outside."""
    names = list(node.input)
    for graph in _subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names += [name for inner in graph.node for name in reads(inner) if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def renamed(node: Node, read_as: Callable[[str], str], outputs: Iterable[str]) -> Node:
    """Copies a node, with another name for each value that it reads, and with other outputs."""
    copy = _CLASSES["Node"]()
    copy.CopyFrom(node)
    copy.ClearField("name")
    copy.output[:] = outputs
    _rename(copy, {name: read_as(name) for name in reads(node)})
    return copy


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """Picks, in order, the nodes that some values are computed by."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]


def _rename(node: Node, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    for graph in _subgraphs(node):
        for inner in graph.node:
            _rename(inner, names)


def _subgraphs(node: Node) -> Iterator[Any]:
    return (one.g for one in node.attribute if one.HasField("g"))
