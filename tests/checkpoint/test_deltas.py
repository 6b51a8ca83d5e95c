import json
import shutil
import subprocess
import sys
import uuid

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain.models import Net, optimizers_of, train
from plain.state import model_state, random_keys, see, state

import longtail as lt
from longtail.checkpoint import chain
from longtail.errors import LongtailWarning


def manifest(path, version):
    return json.loads((path / f"v{version:08d}/manifest.json").read_text())


def parents(path):
    manifests = [json.loads(file.read_text()) for file in sorted(path.glob("v*/manifest.json"))]
    return {one["version"]: one["parent"] and one["parent"]["version"] for one in manifests}


def table_files(path, version):
    return {f.name: f.stat().st_size for f in path.glob(f"v{version:08d}/*.arrow")}


ACTIONS = ["step"] * 6 + ["delta"] * 4 + ["full", "upsert", "remove", "evict", "clear", "back"]
scripts = st.lists(
    st.tuples(st.sampled_from(ACTIONS), st.lists(st.integers(0, 25), max_size=20), st.booleans()),
    min_size=10,
    max_size=30,
)
policies = st.sampled_from(
    [
        [],
        [lt.evict.Idle(2)],
        [lt.evict.Capacity(6), lt.evict.SmallNorm(0.05, every=2)],
        [lt.evict.Capacity(5, by="frequency", every=3)],
    ]
)


@pytest.mark.parametrize("rule", lt.optim.__all__)
@pytest.mark.parametrize("admit", [None, lt.admit.Counter(3, 8), lt.admit.Bloom(3, 10)], ids=str)
@settings(max_examples=8)
@given(scripts, policies, st.sampled_from(["float32", "bfloat16"]), st.booleans())
def test_any_history_loads_to_the_same_state(rule, admit, script, evict, dtype, shrink):
    """Two directories follow the table, and a twin that resumes from each save must keep up."""

    def build():
        table = lt.Table(3, admit=admit, evict=evict, dtype=dtype, keep_strings=True)
        options = {"shrink": 0.1, "shrink_every": 4} if shrink and rule != "FTRL" else {}
        return lt.nn.Embedding(table), getattr(lt.optim, rule)([table], lr=0.1, **options)

    def apply(action, keys, model, optimizer):
        if action == "step":
            see(model.table, optimizer, keys)
        elif action == "upsert":
            model.table.upsert(keys, np.ones((len(keys), 3)))
        elif action == "remove":
            model.table.remove(keys)
        else:
            getattr(model.table, action)()

    paths, saved = [f"memory://{uuid.uuid4()}" for _ in range(2)], {}
    (model, optimizer), twin = build(), None
    for action, numbers, which in [("delta", [], False), *script, ("delta", [], False)]:
        if action in ("full", "delta"):
            version = lt.save(paths[which], model, [optimizer], delta=action == "delta")
            saved[paths[which], version] = state(model.table)
            twin = build()
            lt.load(paths[which], twin[0], [twin[1]])
        elif action == "back":
            path, version = list(saved)[len(numbers) % len(saved)]
            for one, its_optimizer in ((model, optimizer), twin):
                lt.load(path, one, [its_optimizer], version=version)
            assert state(model.table) == saved[path, version]
        else:
            for pair in ((model, optimizer), twin):
                apply(action, [f"id {number}" for number in numbers], *pair)
        assert state(twin[0].table) == state(model.table)


def test_a_rotating_bloom_filter_survives_deltas(tmp_path):
    saved, loaded = (lt.nn.Embedding(lt.Table(1, admit=lt.admit.Bloom(2, 10))) for _ in range(2))
    optimizer = lt.optim.SGD([saved.table])
    for step in range(8):
        see(saved.table, optimizer, random_keys(2000, step))
        lt.save(tmp_path, saved, delta=True)
        lt.load(tmp_path, loaded)
        assert state(loaded.table) == state(saved.table)
    assert parents(tmp_path)[5] == 4


def test_base_and_deltas_restore_in_a_new_process(tmp_path):
    table = lt.Table(1, init=lt.init.Constant(1))
    model, optimizer = lt.nn.Embedding(table), lt.optim.SGD([table], lr=0.01)
    for step in range(40):
        see(table, optimizer, [key for key, n in enumerate([20, 40, 30, 10]) if step < n])
        if step % 7 == 4:
            lt.save(tmp_path, model, delta=True)
    assert parents(tmp_path) == {1: None, 2: 1, 3: 2, 4: 3, 5: 4, 6: 5}
    code = (
        "import sys, longtail as lt; model = lt.nn.Embedding(lt.Table(1));"
        "lt.load(sys.argv[1], model); print(model.table.lookup(range(4))[:, 0].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path])
    assert json.loads(printed) == pytest.approx([0.8, 0.6, 0.7, 0.9], abs=1e-5)


def test_a_delta_holds_only_what_changed_and_evaluation_changes_nothing(tmp_path):
    model = lt.nn.Embedding(table := lt.Table(16))
    optimizer = lt.optim.Adagrad([table])
    see(table, optimizer, range(50_000))
    lt.save(tmp_path, model)
    model.eval()(random_keys(10_000))
    assert table_files(tmp_path, lt.save(tmp_path, model, delta=True)) == {}
    see(table, optimizer, [1, 2, *range(-5000, 0)])
    table.remove([3, *range(-5000, 0)])  # The checkpoint never had those.
    sizes = table_files(tmp_path, lt.save(tmp_path, model, delta=True))
    assert sizes.keys() == {"table0-rows0.arrow", "table0-removed0.arrow"}
    assert sum(sizes.values()) < 3000


def test_a_long_or_heavy_chain_is_compacted(tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "MAX_DELTAS", 3)
    model = lt.nn.Embedding(lt.Table(256))
    for rows in (2000, 1, 1, 1, 1, 1500, 1500, 1):
        model.table.upsert(range(rows), torch.randn(rows, 256))
        lt.save(tmp_path, model, delta=True)
    assert list(parents(tmp_path).values()) == [None, 1, 2, 3, None, 5, 6, None]


def test_keeping_the_last_versions_keeps_what_they_need(tmp_path):
    model, loaded, kept = Net(), Net(), []
    optimizers = optimizers_of(model)
    for step, delta in enumerate([False, True, True, False, True, True]):
        train(model, optimizers, [step])
        lt.save(tmp_path, model, delta=delta, keep=2)
        kept.append(list(parents(tmp_path)))
        lt.load(tmp_path, loaded)
        assert model_state(loaded) == model_state(model)
    assert kept[2:] == [[1, 2, 3], [1, 2, 3, 4], [4, 5], [4, 5, 6]]


@pytest.fixture
def history(tmp_path):
    """A model, its optimizers, and its states at a base and three deltas."""
    model, states = Net(), {}
    optimizers = optimizers_of(model)
    for step in range(4):
        train(model, optimizers, [step])
        states[lt.save(tmp_path, model, optimizers, delta=True)] = model_state(model)
    return model, optimizers, states


def drop(path):
    shutil.rmtree(path / "v00000003")


def repeat(path):
    drop(path)
    shutil.copytree(path / "v00000002", path / "v00000003")


def swap(path):
    for old, new in ("39", "43", "94"):
        (path / f"v0000000{old}").rename(path / f"v0000000{new}")


def truncate(path):
    (path / "v00000003/table0-rows0.arrow").write_bytes(b"ARROW1")


def from_another_run(path):
    other = Net()
    for _ in range(3):
        lt.save(path / "other", other, delta=True)
    drop(path)
    (path / "other/v00000003").rename(path / "v00000003")


def from_another_branch(path):
    (path / "v00000004").rename(path / "aside")
    drop(path)
    lt.load(path, other := Net())
    other.user.table.remove(range(30))
    lt.save(path, other, delta=True)
    (path / "aside").rename(path / "v00000004")
    truncated = path / "v00000003/dense.safetensors"  # So that version 3 is out of the running too.
    truncated.write_bytes(b"")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (drop, "delta on version 3, but .*missing"),
        (repeat, "v00000003/manifest.json is version 2's"),
        (swap, "v00000004/manifest.json is version 3's"),
        (truncate, "v00000003/table0-rows0.arrow is damaged"),
        (from_another_run, "v00000003/manifest.json is from another run"),
        (from_another_branch, "v00000003 is not the same save"),
    ],
)
def test_a_broken_chain_is_refused_by_name_and_never_half_applied(tmp_path, history, damage, words):
    damage(tmp_path)
    loaded = Net()
    before = model_state(loaded)
    with pytest.raises(lt.LongtailError, match=words):
        lt.load(tmp_path, loaded, version=4)
    assert model_state(loaded) == before
    with pytest.warns(LongtailWarning, match="loading version 2"):
        lt.load(tmp_path, loaded)
    assert model_state(loaded) == history[2][2]


@pytest.mark.parametrize(
    "damage", [drop, repeat, swap, truncate, from_another_run, from_another_branch]
)
def test_no_delta_is_built_on_a_broken_chain(tmp_path, history, damage):
    model, _, states = history
    damage(tmp_path)
    lt.save(tmp_path, model, delta=True)
    assert lt.load(tmp_path, loaded := Net()).version == 5
    assert model_state(loaded) == states[4]


def test_rolling_back_and_going_on_branches_and_spoils_nothing(tmp_path, history):
    model, optimizers, states = history
    lt.load(tmp_path, model, optimizers, version=2)
    train(model, optimizers, [50])
    states[lt.save(tmp_path, model, optimizers, delta=True)] = model_state(model)
    assert parents(tmp_path)[5] == 2
    for version, expected in states.items():
        lt.load(tmp_path, model, version=version)
        assert model_state(model) == expected


def test_a_table_that_no_delta_can_describe_is_written_whole(tmp_path, history):
    model, _, _ = history
    model.user.load_state_dict(Net().user.state_dict())
    see(model.items.table, lt.optim.SGD([model.items.table]), [1])  # Its state goes.
    model.added = lt.nn.Embedding(lt.Table(1))
    tables = manifest(tmp_path, lt.save(tmp_path, model, delta=True))["tables"]
    assert [name for name, table in tables.items() if table["delta"]] == ["context.a.b"]
    loaded = Net()
    loaded.added = lt.nn.Embedding(lt.Table(1))
    lt.load(tmp_path, loaded)
    assert model_state(loaded) == model_state(model)
