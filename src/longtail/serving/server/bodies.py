"""The bodies of REST requests and answers: the Open Inference Protocol's, and `/predict`'s.

The core reads the usual ones, and leaves here only what is not in rows or tensors. Any other, and
so each that is wrong, is read plainly.
"""

from typing import Any

from pydantic_core import from_json, to_json

from longtail._core.features import json_floats, read_inputs, read_rows
from longtail.errors import InvalidValueError
from longtail.serving.columns import from_records
from longtail.serving.refusals import shown
from longtail.serving.server.budget import json_cost
from longtail.serving.server.service import Query
from longtail.serving.server.tensors import cells_of
from longtail.serving.server.workers import Scores
from longtail.serving.version import Version

HEADER_LENGTH = "inference-header-content-length"
_NAMES = {dict: "an object", list: "a list", str: "text", int: "an integer", bool: "true or false"}


class InferCall:
    """One call of `infer`. With `header_length`, binary tensors follow that many bytes of JSON."""

    def __init__(self, body: bytes, header_length: bytes | None, max_rows: int) -> None:
        self._body, self._header_length, self._max_rows = body, header_length, max_rows
        self._id: str | None = None
        self._binary: dict[str, bool] = {}

    @property
    def cost(self) -> int:
        """The bytes that `parse` may take."""
        return json_cost(self._body, self._end_of_json())

    def parse(self, version: Version) -> Query:
        end = self._end_of_json()
        read = read_inputs(self._body, end, self._max_rows)
        request = json_object(self._body[:end], read and read[0])
        self._id = field(request, "id", str, None)
        binary = field(field(request, "parameters", dict, {}), "binary_data_output", bool, False)
        self._binary = {
            _name(output, "output"): field(_parameters(output), "binary_data", bool, binary)
            for output in field(request, "outputs", list, [])
        } or dict.fromkeys(version.layout.outputs, binary)
        columns = read[1] if read else self._columns(field(request, "inputs", list, []), end)
        return Query(columns, columns, list(self._binary))

    def answer(self, model: str, scores: Scores) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if binary tensors follow."""
        outputs, tails = [], []
        for name, values in scores.outputs.items():
            if self._binary[name]:
                tails.append(values.tobytes())
                contents = b'"parameters":{"binary_data_size":%d}' % values.nbytes
            else:
                contents = b'"data":' + json_floats(values.ravel())
            outputs.append(
                _with({"name": name, "datatype": "FP32", "shape": values.shape}, contents)
            )
        answer = {"model_name": model, "model_version": str(scores.version)}
        answer = answer if self._id is None else {"id": self._id, **answer}
        head = _with(answer, b'"outputs":[%b]' % b",".join(outputs))
        return (b"".join([head, *tails]), len(head)) if tails else (head, None)

    def _end_of_json(self) -> int:
        given, size = self._header_length, len(self._body)
        if given is None:
            return size
        if not (given.isdigit() and len(given) < 20 and int(given) <= size):
            raise InvalidValueError(
                f"{HEADER_LENGTH} is {shown(given)}, but the body has {size:,} bytes"
            )
        return int(given)

    def _columns(self, inputs: list[Any], start: int) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        body = self._body
        for tensor in inputs:
            name = _name(tensor, "input")
            if name in columns:
                raise InvalidValueError(f"the input {shown(name)} is given twice")
            size = _parameters(tensor).get("binary_data_size")
            if size is None:
                contents = tensor.get("data")
            elif type(size) is int and 0 <= size <= len(body) - start:
                contents, start = body[start : start + size], start + size
            else:
                raise InvalidValueError(
                    f"the input {shown(name)} has a binary_data_size of {shown(size)}, but "
                    f"{len(body) - start:,} bytes are left"
                )
            shape, datatype = tensor.get("shape"), tensor.get("datatype")
            columns[name] = cells_of(name, datatype, shape, contents, self._max_rows)
        if start != len(body):
            raise InvalidValueError(f"the last {len(body) - start:,} bytes belong to no input")
        return columns


def parse_rows(body: bytes, max_rows: int, version: Version) -> Query:
    """`{"rows": [{column: value}], "shared": {column: value}, "outputs": [name]}`"""
    read = read_rows(body, max_rows)
    request = json_object(body, read and read[0])
    if "rows" not in request or request.keys() - {"rows", "shared", "outputs"}:
        raise InvalidValueError(
            'the body must be {"rows": [{column: value}]}, perhaps with "shared" and "outputs", '
            f"but has {shown(list(request))}"
        )
    rows, shared = field(request, "rows", list, []), field(request, "shared", dict, {})
    outputs = field(request, "outputs", list, [])
    if len(rows) > max_rows:
        raise InvalidValueError(
            f"there are {len(rows):,} rows, but a request may have {max_rows:,}"
        )
    if not all(type(name) is str for name in outputs):
        raise InvalidValueError(f"`outputs` must be a list of names, not {shown(outputs)}")
    if read:
        _, columns, count = read
        return Query(columns, columns, outputs, count)
    columns, given = from_records(rows, version.routes.columns)
    if both := given.intersection(shared):
        raise InvalidValueError(f"{shown(min(both))} is in both `shared` and `rows`")
    columns |= {name: [value] for name, value in shared.items() if rows}
    return Query(columns, given.union(shared), outputs, len(rows))


def answer_rows(scores: Scores) -> bytes:
    outputs = [b"%b:%b" % (to_json(n), json_floats(values)) for n, values in scores.outputs.items()]
    return b'{"outputs":{%b},"version":%d}' % (b",".join(outputs), scores.version)


def _with(members: dict[str, Any], written: bytes) -> bytes:
    """Writes an object, and last in it a member that is JSON already."""
    return b"%b,%b}" % (to_json(members)[:-1], written)


def json_object(text: bytes, rest: bytes | None = None) -> dict[str, Any]:
    """Parses `text`, or only the `rest` of it that the core has left."""
    try:
        request = from_json(rest or text, cache_strings="keys")
    except ValueError as error:
        if rest:  # So that the message has the right place.
            return json_object(text)
        raise InvalidValueError(f"the body is not JSON: {error}") from None
    if type(request) is not dict:
        raise InvalidValueError(f"the body must be a JSON object, not {shown(request)}")
    return request


def field(holder: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    value = holder.get(key)
    if value is None:
        return default
    if type(value) is not kind:
        raise InvalidValueError(f"`{key}` must be {_NAMES[kind]}, not {shown(value)}")
    return value


def _name(tensor: Any, role: str) -> str:
    if type(tensor) is not dict or type(name := tensor.get("name")) is not str:
        raise InvalidValueError(f"each {role} must be an object with a `name`, not {shown(tensor)}")
    return name


def _parameters(tensor: dict[str, Any]) -> dict[str, Any]:
    given = tensor.get("parameters")
    return given if type(given) is dict else dict(field(tensor, "parameters", dict, {}))
