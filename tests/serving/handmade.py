"""A small bundle written without torch, whose scores can be worked out by hand."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import onnx
import onnx.parser
from prometheus_client.parser import text_string_to_metric_families

import longtail as lt
from longtail.bundle.layout import (
    Layout,
    LookupSpec,
    NetworkSpec,
    Numbers,
    Output,
    TensorSource,
    Vectors,
)
from longtail.bundle.rows import Rows, encode, shape_for
from longtail.bundle.writer import Writer
from longtail.data.features import FeatureSpec, Id, IdList, Vector
from longtail.serving.server.listeners import Server
from longtail.serving.server.options import NamedBundle, ServerOptions

ROWS = {"ann": 1, "bob": 2, 7: 10, 2**53 + 1: 20, 2**64 - 1: 40, "red": 100, "blue": 200}
ROW = {"user": "ann", "item": 7, "tags": ["red"], "price": 0.5}
WITHOUT_TORCH = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("torch", "onnx", "onnxscript"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
sys.meta_path.insert(0, Absent())
"""
COMMAND = [sys.executable, "-c", WITHOUT_TORCH + "from longtail.cli import main; main()"]
"""`longtail`, where torch cannot be imported."""


class Handmade:
    """score = the rows of user, item and each of the tags, + price + bias. All share one table."""

    def __init__(self, path, ids=("user", "item"), dim=2, origin=None):
        self.path, self.rows, self.bias, self.origin = path, {}, 0.0, origin
        self._writer, self._shape = Writer(path), shape_for("ids", dim, None)
        features = {name: Id() for name in ids} | {"tags": IdList(), "price": Vector(size=1)}
        lookups = [
            LookupSpec(feature=name, sources=[TensorSource(table=0)]) for name in (*ids, "tags")
        ]
        tensors = {
            "rows": Vectors(lookups=lookups, shape=[len(lookups) * dim]),
            "price": Numbers(features=["price"], shape=[1]),
        }
        self.layout = Layout(
            spec=FeatureSpec(features=features),
            tables=[self._shape],
            networks=[NetworkSpec(tensors=tensors, gives=["out"])],
            outputs={"score": Output(tensor="out", column=0)},
            ignored=["click"],
        )

    def publish(self, rows=ROWS, removed=(), bias=0.0, full=False):
        """A delta where it can be one. Returns the version."""
        self.rows = {key: row for key, row in self.rows.items() if key not in removed} | rows
        self.bias = bias
        changes = [Rows(0, lt.keys(list(removed)), None), self._stored(rows)]
        every = [self._stored(self.rows)]
        return self._writer.write(
            self.layout,
            [self.network()],
            lambda: every,
            None if full else lambda: changes,
            self.origin,
        ).version

    def folder(self, version):
        return self.path / f"v{version:08d}"

    def network(self):
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 18]>
            net (float[B, N] rows, float[B, 1] price) => (float[B, 1] out) {{
                bias = Constant <value_float: float = {float(self.bias)}> ()
                axes = Constant <value_ints = [1]> ()
                total = ReduceSum(rows, axes)
                out = Sum(total, price, bias)
            }}""")
        return model.SerializeToString()

    def _stored(self, rows):
        vectors = np.zeros((len(rows), self._shape.dim), np.float32)
        vectors[:, -1] = list(rows.values())
        return Rows(0, lt.keys(list(rows)), encode(self._shape, vectors))


def serving(*bundles, **options):
    served = [NamedBundle.parse(str(bundle)) for bundle in bundles]
    return Server(served, ServerOptions(port=0, grpc_port=0, **{"workers": 2} | options))


@contextmanager
def command(*arguments, before=(), **environment):
    """`longtail serve` in a process of its own, with its `url` and `grpc_address`.

    `before` is a program to run it with, such as `prlimit`.
    """
    line = [*before, *COMMAND, "serve", *map(str, arguments), "--port", "0"]
    env = os.environ | environment
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            ready = re.fullmatch(r"Ready: REST at (.+), gRPC at (.+)\n", process.stdout.readline())
            process.url, process.grpc_address = ready.groups()
            yield process
        finally:
            process.kill()


def helpers(server):
    """The ids of a command's other processes."""
    return list(
        map(int, Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split())
    )


class Client:
    """Plain HTTP on one connection."""

    def __init__(self, url, context=None):
        address = urlsplit(url).netloc
        if context:
            self.connection = http.client.HTTPSConnection(address, timeout=60, context=context)
        else:
            self.connection = http.client.HTTPConnection(address, timeout=60)

    def send(self, path, body=None, headers=None):
        """The status, and the body as JSON if it is."""
        data = json.dumps(body) if isinstance(body, dict | list) else body
        self.connection.request("GET" if body is None else "POST", path, data, headers or {})
        self.response = self.connection.getresponse()
        text, is_json = self.response.read(), "json" in self.response.getheader("content-type", "")
        return self.response.status, json.loads(text) if is_json else text

    def score(self, row=ROW, path="/predict"):
        """The version and the score."""
        status, answer = self.send(path, {"rows": [row]})
        assert status == 200, answer
        return answer["version"], answer["outputs"]["score"][0]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, name
        return sum(found)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
