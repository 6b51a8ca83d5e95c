"""`--cpus`; and CPU quotas and `--cache-ways`, on folders laid out like cgroups and resctrl."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from serving.handmade import Handmade, command

import longtail as lt
from longtail import cgroups, cpus, resctrl
from longtail.cpus import confine
from longtail.resctrl import Reservation

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="both flags need Linux")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Empty, as it is where nothing is mounted. No test may reach the machine's own."""
    (root := tmp_path / "resctrl").mkdir()
    monkeypatch.setenv("LONGTAIL_RESCTRL", str(root))
    return root


def mount(root, resources=("L3",), fewest=1, shareable="600"):
    """Two caches of 11 ways."""
    for resource in resources:
        (info := root / "info" / resource).mkdir(parents=True)
        for name, text in {
            "cbm_mask": "7ff",
            "min_cbm_bits": fewest,
            "shareable_bits": shareable,
        }.items():
            (info / name).write_text(f"{text}\n")
    (root / "info" / "last_cmd_status").write_text("ok\n")
    lines = [f"    {resource}:0=7ff;1=7ff\n" for resource in resources]
    (root / "schemata").write_text("".join(lines) + "    MB:0=100;1=100\n")


def masks(group):
    """The one mask that all of a group's caches have."""
    lines = [line for line in (group / "schemata").read_text().split() if line.startswith("L3")]
    (mask,) = {cache.split("=")[1] for line in lines for cache in line.split(";")}
    return mask


def state(root):
    return masks(root), sorted(map(masks, root.glob("longtail-*")))


@pytest.fixture(autouse=True)
def _kernel(root, monkeypatch):
    """Refuses the masks that Linux would on Intel's CPUs."""
    write = resctrl._write

    def checked(file, text, **options):
        if file.name == "schemata":
            mask = int(text.split("=")[1].split(";")[0], 16)
            modes = [one for one in root.glob("*/mode") if one.read_text() == "exclusive\n"]
            assert mask
            assert "0" not in f"{mask:b}".strip("0")
            assert not any(mask & int(masks(one.parent), 16) for one in modes)
        write(file, text, **options)

    monkeypatch.setattr(resctrl, "_write", checked)


@pytest.mark.parametrize("resources", [("L3",), ("L3CODE", "L3DATA")])
def test_ways_leave_the_default_group_and_come_back(root, resources):
    mount(root, resources)
    reservation = Reservation(3)
    (group,) = root.glob("longtail-*")
    assert (group / "schemata").read_text() == "".join(f"{one}:0=7;1=7\n" for one in resources)
    assert (masks(root), (group / "mode").read_text()) == ("7f8", "exclusive\n")
    reservation.release()
    reservation.release()
    assert state(root) == ("7ff", [])


def test_processes_get_ways_of_their_own_and_may_end_in_any_order(root):
    mount(root)
    first, second = Reservation(2), Reservation(3)
    for _ in range(3):
        assert state(root) == ("7e0", ["1c", "3"])
        first.release()
        first = Reservation(2)
    first.release()
    second.release()
    assert state(root) == ("7ff", [])


def test_other_groups_and_the_ways_of_devices_are_kept_clear_of(root):
    mount(root, shareable="1")
    top = Reservation(2)
    assert state(root) == ("1ff", ["600"])
    (root / "theirs").mkdir()
    (root / "theirs" / "schemata").write_text("L3:0=180;1=180\n")
    bottom = Reservation(2)
    with pytest.raises(lt.LongtailError, match="other groups there: theirs"):
        Reservation(6)
    assert state(root) == ("1fc", ["3", "600"])
    top.release()
    bottom.release()
    assert (state(root), masks(root / "theirs")) == (("7ff", []), "180")


@pytest.mark.parametrize(
    ("ways", "message"), [(0, "at least 1"), (1, "from 2 to 9"), (10, "from 2 to 9")]
)
def test_a_number_of_ways_that_cannot_be_had_is_refused(root, ways, message):
    mount(root, fewest=2)
    with pytest.raises(lt.LongtailError, match=message):
        Reservation(ways)
    assert state(root) == ("7ff", [])


@pytest.mark.parametrize(
    ("number", "message"), [(errno.EINVAL, "Overlaps with other group"), (errno.EACCES, "as root")]
)
def test_the_kernels_refusal_is_told_and_leaves_nothing(root, monkeypatch, number, message):
    mount(root)
    write = resctrl._write

    def refusing(file, text, **options):
        if file == root / "schemata":
            (root / "info" / "last_cmd_status").write_text("Overlaps with other group\n")
            raise OSError(number, os.strerror(number))
        write(file, text, **options)

    monkeypatch.setattr(resctrl, "_write", refusing)
    with pytest.raises(lt.LongtailError, match=message):
        Reservation(2)
    assert state(root) == ("7ff", [])


@pytest.mark.parametrize("words", [["train", "--out", "run"], ["serve", "bundle"]])
def test_without_resctrl_it_is_a_clear_error(root, words):
    line = [sys.executable, "-m", "longtail", *words, "--cache-ways", "2"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=root)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"through resctrl, and {root} has none" in done.stderr
    assert not list(root.iterdir())


@pytest.mark.parametrize("text", ["", "a", "1-0", "0,", "-1", "0-999999999999", "0-99999"])
def test_bad_cpus_are_refused(text):
    before = os.sched_getaffinity(0)
    with pytest.raises(lt.LongtailError, match=r"such as 0-3,8|-99999, which .* choose from"):
        confine(text)
    assert os.sched_getaffinity(0) == before


def test_a_server_is_confined_and_even_a_killed_ones_ways_come_back(root, tmp_path):
    mount(root)
    Handmade(tmp_path / "bundle").publish()
    cpu = max(os.sched_getaffinity(0))
    with command(tmp_path / "bundle", "--cpus", cpu, "--cache-ways", 4) as server:
        threads = [int(one.name) for one in Path(f"/proc/{server.pid}/task").iterdir()]
        assert len(threads) > 1
        assert all(os.sched_getaffinity(thread) == {cpu} for thread in threads)
        (tasks,) = root.glob("longtail-*/tasks")
        assert str(server.pid) in tasks.read_text().split()
        Reservation(1).release()
        server.send_signal(signal.SIGKILL)
    assert state(root) == ("7f0", ["f"])
    Reservation(1).release()
    assert state(root) == ("7ff", [])


def test_training_takes_as_many_threads_as_cores_and_hands_its_ways_back(root, tmp_path):
    mount(root)
    (tmp_path / "log.csv").write_text("user,y\n" + "a,1\nb,0\n" * 50)
    flags = f"--label y --model lr --epochs 1 --cpus {min(os.sched_getaffinity(0))} --cache-ways 2"
    line = [sys.executable, "-m", "longtail", "train", "log.csv", "--out", "run", *flags.split()]
    environment = {name: text for name, text in os.environ.items() if "NUM_THREADS" not in name}
    subprocess.run(line, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert '"threads": "1"' in (tmp_path / "run" / "start.json").read_text()
    assert (root / "schemata").read_text() == "L3:0=7ff;1=7ff\n"
    assert state(root) == ("7ff", [])


def lay_out_cgroups(folder, membership, files):
    for name, text in {"self/cgroup": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/one", {"pod/cpu.max": "125000 50000", "pod/one/cpu.max": "800000 100000"}, 3),
        ("3:cpuset:/other\n2:cpu,cpuacct:/docker/1\n0::/", version_1(400000), 4),
        ("2:cpu,cpuacct:/", version_1(-1), None),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "9900000 100000"}, None),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, membership, files, threads):
    lay_out_cgroups(tmp_path, membership, files)
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(cgroups, "MOUNTS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os, "environ", {})
    confine()
    assert cpus.cores() == (threads or 64)
    assert os.environ.get("OMP_NUM_THREADS") == (threads and str(threads))


@pytest.mark.parametrize("own", [{}, {"OMP_WAIT_POLICY": "active"}, {"GOMP_SPINCOUNT": "7"}])
def test_threads_spin_briefly_unless_the_user_has_chosen(monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    confine()
    os.environ.pop("OMP_NUM_THREADS", None)
    assert os.environ == {"OPENBLAS_THREAD_TIMEOUT": "16"} | (own or {"GOMP_SPINCOUNT": "3000"})


def test_torch_follows_the_quota_in_a_command_that_has_no_flag_for_cpus(tmp_path):
    lay_out_cgroups(tmp_path, "0::/", {"cpu.max": "100000 100000"})
    script = """
import pathlib, longtail.cgroups as cgroups, longtail.cli as cli
cgroups.PROC = cgroups.MOUNTS = pathlib.Path()
cli.app(["evaluate", "--help"], standalone_mode=False)
import torch
assert torch.get_num_threads() == 1
"""
    environment = {name: text for name, text in os.environ.items() if "NUM_THREADS" not in name}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
