"""Local folders and fsspec URLs behave alike."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from plain.models import Net, optimizers_of, train
from plain.state import model_state

import longtail as lt
from longtail.checkpoint import lease
from longtail.checkpoint.files import open_folder


@pytest.fixture(params=["{}/a [1]*", "file://{}/b", "memory://{}/c [1]*", "dir::file://{}"])
def place(request, tmp_path):
    return request.param.format(tmp_path)


def test_deltas_and_pruning_work_anywhere(place):
    model, loaded = Net(), Net()
    optimizers = optimizers_of(model)
    for step in range(4):
        train(model, optimizers, [step])
        assert lt.save(place, model, optimizers, delta=step != 2, keep=1) == step + 1
    assert lt.load(place, loaded).version == 4
    assert model_state(loaded) == model_state(model)
    assert sorted(n for n in open_folder(place).names() if n[0] == "v") == [
        "v00000003",
        "v00000004",
    ]


def test_a_second_writer_is_refused_and_the_first_finishes(place):
    inside, go_on = threading.Event(), threading.Event()

    def pause(*_):
        inside.set()
        assert go_on.wait(60)

    first, loaded = Net(), Net()
    hook = first.register_state_dict_pre_hook(pause)
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(lt.save, place, first)
        assert inside.wait(60)
        with pytest.raises(lt.LongtailError, match="another writer"):
            lt.save(place, Net())
        go_on.set()
    hook.remove()
    assert saving.result() == lt.load(place, loaded).version == 1
    assert model_state(loaded) == model_state(first)


def test_a_dead_writers_lease_does_not_keep_others_out(tmp_path):
    url, system = f"memory://{tmp_path}", fsspec.filesystem("memory")
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    later = time.time() + 60
    for claim in [
        {"host": socket.gethostname(), "pid": dead.pid, "until": later},
        {"host": "elsewhere", "pid": 1, "until": time.time() - 1},
    ]:
        system.pipe_file(f"{url}/.lock", json.dumps(claim).encode())
        assert lt.save(url, Net())
    system.pipe_file(f"{url}/.lock", json.dumps(claim | {"until": later}).encode())
    with pytest.raises(lt.LongtailError, match="another writer"):
        lt.save(url, Net())


def test_a_lease_is_renewed_while_it_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 0.1)
    folder = open_folder(f"memory://{tmp_path}")
    with folder.locked():
        first, deadline = folder.read(".lock").tobytes(), time.monotonic() + 60
        while folder.read(".lock").tobytes() == first:
            assert time.monotonic() < deadline
    assert not folder.exists(".lock")


def test_a_writer_that_lost_its_lease_neither_writes_nor_cleans_up(tmp_path):
    url, stalled, other = f"memory://{tmp_path}", Net(), Net()

    def be_overtaken(*_):
        fsspec.filesystem("memory").rm_file(f"{url}/.lock")
        lt.save(url, other)

    stalled.register_state_dict_pre_hook(be_overtaken)
    with pytest.raises(lt.LongtailError, match="another writer took over"):
        lt.save(url, stalled)
    lt.load(url, loaded := Net())
    assert model_state(loaded) == model_state(other)


def test_an_unknown_scheme_is_refused():
    with pytest.raises(lt.LongtailError, match="cannot open nowhere://x"):
        lt.save("nowhere://x", Net())


def test_a_dir_url_names_the_folder_itself(tmp_path):
    lt.save(f"dir::file://{tmp_path}", Net())
    assert lt.load(tmp_path, Net()).version == 1
