"""torch's private modules are reached through `longtail.torch_internals` alone."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import torch

import longtail
from longtail.models.recurrence import GRU

PRIVATE = re.compile(r"torch(\.\w+)*\._[^_]|torch\.fx\.experimental")


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (module + alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_no_other_file_names_them():
    files = Path(longtail.__file__).parent.rglob("*.py")
    users = {path.name for path in files if any(map(PRIVATE.match, dotted_names(path)))}
    assert users == {"torch_internals.py"}


def test_a_gru_learns_though_torch_wrongly_says_that_it_is_being_exported(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)  # As 2.11's compiler does.
    gru, real = GRU(2), torch.ones(3, 4, dtype=torch.bool)
    gru(torch.randn(3, 4, 2), real.float(), real).sum().backward()
    assert all(weight.grad.any() for weight in gru.parameters())


def test_a_whole_run_never_loads_dynamo(tmp_path):
    code = """
import sys, longtail as lt, pyarrow as pa
log = pa.table({"user_id": list("abcd") * 100, "y": [0, 1] * 200})
lt.train(log, label="y", out="run", epochs=1)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
