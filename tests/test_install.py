"""Each way to install gives a working command, in a new environment outside the checkout.

These need the package index. LONGTAIL_TEST_TORCH names the torch to try beside the pinned one.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parent.parent
PINNED = "--constraint", ROOT / "constraints.txt"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """Without `compiler`, nothing but its own programs is on the path."""

    def __init__(self, folder, compiler):
        self.folder, programs = folder, folder / "venv" / "bin"
        run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        path = [str(programs), *([os.environ["PATH"]] if compiler else [])]
        self.variables = os.environ | {"PATH": os.pathsep.join(path), "PYTHONPATH": ""}
        self._pip = sys.executable, "-m", "pip", "--python", programs / "python"

    def install(self, *arguments):
        self.run(*self._pip, "install", "--quiet", "--no-compile", *arguments)

    def run(self, *command):
        return run(*command, cwd=self.folder, env=self.variables)

    def demo(self):
        lines = self.run("longtail", "demo", "--out", "demo").splitlines()
        assert float(next(line for line in lines if "AUC" in line).split()[1]) > 0.7
        assert any('{"outputs":{"click":[0.' in line for line in lines)
        assert "system-ui" in (self.folder / "demo/run/report.html").read_text()


@pytest.fixture
def environment(tmp_path_factory):
    made = []

    def make(compiler=False):
        made.append(Environment(tmp_path_factory.mktemp("install"), compiler))
        return made[-1]

    yield make
    for one in made:
        shutil.rmtree(one.folder)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    return next(dist.glob("*.whl"))


def test_the_wheel_holds_the_package_and_one_core(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("longtail/")}
    sources = run("git", "ls-files", "longtail", cwd=ROOT / "src").split()
    assert {"longtail/py.typed", "longtail/_core/__init__.pyi", *sources} <= names
    assert [name.partition(".")[0] for name in names if name.endswith(".so")] == ["longtail/_core"]


def test_the_wheel_needs_no_compiler_and_its_server_no_torch(wheel, environment):
    trainer, server = environment(), environment()
    trainer.install(*PINNED, wheel)
    trainer.demo()
    code = "import longtail as lt; lt.Table(1); print(open('/proc/self/maps').read())"
    openmp = {word for word in trainer.run("python", "-c", code).split() if "libgomp" in word}
    assert [Path(path).parent.parent.name for path in openmp] == ["torch"]

    server.install("--group", f"{ROOT / 'pyproject.toml'}:serve")
    server.install("--no-deps", wheel)
    assert not list(server.folder.glob("venv/lib/*/site-packages/torch"))
    demo = trainer.folder / "demo"
    command = "longtail", "predict", demo / "bundle", demo / "test.csv"
    assert server.run(*command) == trainer.run(*command)
    code = (
        "from longtail.serving.server.listeners import Server; from urllib.request import urlopen\n"
        "from longtail.serving.server.options import NamedBundle, ServerOptions\n"
        f"bundle = NamedBundle({str(demo / 'next-item-bundle')!r})\n"
        "with Server([bundle], ServerOptions(port=0, grpc_port=0)) as server:\n"
        "    print(urlopen(server.url + '/recommend', b'{}').read().decode())"
    )
    assert len(set(json.loads(server.run("python", "-c", code))["items"])) == 10


def test_the_wheel_works_with_another_torch(wheel, environment):
    other = environment()
    other.install(wheel, f"torch=={os.environ.get('LONGTAIL_TEST_TORCH', '2.14.1')}")
    other.demo()
    flags = "--label", "click", "--epochs", "1", "--set", "train.compile=true"
    other.variables["PYTHONWARNINGS"] = "error:lt.compile,error:the network cannot be captured"
    other.run("longtail", "train", "demo/test.csv", "--out", "compiled", *flags)


def test_the_sdist_installs(dist, environment):
    built = environment(compiler=True)
    built.install(*PINNED, next(dist.glob("*.tar.gz")))
    built.demo()


def test_the_last_commit_installs_from_git(environment):
    built = environment(compiler=True)
    built.install(*PINNED, f"longtail @ git+{ROOT.as_uri()}")
    built.demo()


AT_THE_FLOORS = """
import json, sys, urllib.request, uuid
import pyarrow as pa, pyarrow.parquet as pq
from longtail.checkpoint.files import open_folder
from longtail.data.cells import plain
from longtail.data.source import Source
from longtail.serving.server.options import NamedBundle, ServerOptions
from longtail.serving.server.listeners import Server

table = pa.table({"id": pa.array([uuid.UUID(int=1).bytes], pa.uuid())})
pq.write_table(table, "ids.parquet", store_schema=False)
[chunk] = Source("ids.parquet").chunks(["id"])
assert plain(chunk.cells["id"]).to_pylist() == [str(uuid.UUID(int=1))]
with open_folder("memory://saves").locked():
    pass
with Server([NamedBundle(sys.argv[1])], ServerOptions(port=0, grpc_port=0)) as server:
    print(urllib.request.urlopen(server.url + "/v2/models/model").read().decode())
"""


def test_a_server_works_with_the_oldest_versions_that_are_allowed(wheel, environment):
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["serve"]
    oldest = environment()
    oldest.install(*(each.replace(">=", "==") for each in wanted))
    oldest.install("--no-deps", wheel)
    assert "--port" in oldest.run("longtail", "serve", "--help")
    bundle = ROOT / "tests/serving/format1/published"
    assert json.loads(oldest.run("python", "-c", AT_THE_FLOORS, bundle))["outputs"]
