"""What only a fresh process can show."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import longtail as lt


def run(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_tables_and_keys_work_without_loading_torch():
    result = run(
        "import sys, longtail as lt\n"
        "print('numpy' in sys.modules)\n"
        "table = lt.Table(2)\n"
        "table.upsert(lt.keys(['a']), [[1, 2]])\n"
        "print(table.lookup(['a']).tolist(), 'torch' in sys.modules)"
    )
    assert result.stdout == "False\n[[1.0, 2.0]] False\n", result.stderr


def test_a_server_and_every_command_load_with_only_the_serve_group():
    root = Path(__file__).parent.parent
    listed = tomllib.loads((root / "pyproject.toml").read_text())
    extra = {*listed["project"]["dependencies"]} - {*listed["dependency-groups"]["serve"]}
    absent = [name.partition(">")[0].replace("-", "_") for name in extra]
    result = run(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "import longtail.cli, longtail.evaluation.comparison, longtail.evaluation.importance\n"
        "from longtail.serving.server.listeners import Server\n"
        "from longtail.serving.server.options import NamedBundle, ServerOptions\n"
        f"bundle = NamedBundle({str(root / 'tests/serving/format1/published')!r})\n"
        "with Server([bundle], ServerOptions(port=0, grpc_port=0)) as server: print(server.url)"
    )
    assert "torch" in absent
    assert result.stdout.startswith("http://"), result.stderr


def test_the_instruction_set_can_be_chosen():
    code = "import longtail as lt; lt.Table(1); print(lt._core.current_isa())"
    assert run(code, LONGTAIL_ISA="baseline").stdout == "baseline\n"
    assert "LONGTAIL_ISA is 'mmx'" in run(code, LONGTAIL_ISA="mmx").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_close_returns_the_memory_at_once():
    result = run(
        "import gc, numpy as np, longtail as lt\n"
        "gc.disable()\n"
        "resident = lambda: int(open('/proc/self/statm').read().split()[1]) * 4096\n"
        "table, keys, rows = lt.Table(64), np.arange(10**6), np.ones((10**6, 64), 'float32')\n"
        "before = resident()\n"
        "table.upsert(keys, rows)\n"
        "full = resident()\n"
        "table.close()\n"
        "print((full - before) >> 20, (resident() - before) >> 20)"
    )
    full, closed = map(int, result.stdout.split())
    assert full > 240
    assert closed < 10


@pytest.mark.skipif(sys.platform != "linux", reason="relies on RLIMIT_AS")
def test_running_out_of_memory_raises_and_keeps_the_rows():
    result = run(
        "import resource, numpy as np, longtail as lt\n"
        "table, rows, n = lt.Table(256), np.ones((20_000, 256), 'float32'), 0\n"
        "table.upsert(np.arange(20_000), rows)\n"
        "size = int(open('/proc/self/statm').read().split()[0]) * 4096\n"
        "resource.setrlimit(resource.RLIMIT_AS, (size + (300 << 20), -1))\n"
        "try:\n"
        "    for n in range(20_000, 10**7, 20_000): table.upsert(np.arange(n, n + 20_000), rows)\n"
        "except MemoryError:\n"
        "    print(len(table) == n, table.lookup([0, n - 1, n])[:, 0].tolist())"
    )
    assert result.stdout == "True [1.0, 1.0, 0.0]\n", result.stderr


def test_every_public_name_exists():
    assert all(getattr(lt, name) is not None for name in lt.__all__)
    assert not hasattr(lt, "Tabel")
