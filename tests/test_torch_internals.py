"""torch's private modules are reached through `longtail.torch_internals` alone."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import longtail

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


def test_a_whole_run_never_loads_dynamo(tmp_path):
    code = """
import sys, longtail as lt, pyarrow as pa
log = pa.table({"user_id": list("abcd") * 100, "y": [0, 1] * 200})
lt.train(log, label="y", out="run", epochs=1)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
