"""Loading into a model that is not quite the saved one, or is not empty."""

import copy
import subprocess
import sys

import pytest
import torch
from plain.models import Net, optimizers_of, train
from plain.state import column, model_state, see

import longtail as lt
from longtail.checkpoint import loading
from longtail.checkpoint.files import Folder
from longtail.errors import LongtailWarning


def model_of(*names, width=2, **options):
    tables = {name: lt.nn.Embedding(lt.Table(2, **options)) for name in names}
    return torch.nn.ModuleDict(tables | {"head": torch.nn.Linear(width, 1)})


def test_tables_may_come_and_go_and_the_optimizer_may_change(tmp_path):
    old, new = model_of("kept", "dropped"), model_of("kept", "added", width=4)
    optimizer = lt.optim.Adagrad(lt.tables(old))
    see(old.kept.table, optimizer, [1, 2])
    lt.save(tmp_path, old, [optimizer])
    optimizer = lt.optim.Adam(lt.tables(new))
    with pytest.raises(lt.LongtailError, match="strict=False"):
        lt.load(tmp_path, new, [optimizer])
    report = lt.load(tmp_path, new, [optimizer], strict=False)
    assert report.loaded == ["table kept", "head.bias"]
    assert report.new == ["table added", "head.weight", "optimizer 0 (longtail.Adam)"]
    assert list(report.skipped) == ["table dropped", "head.weight"]
    assert "head.weight: saved as (1, 2), but is (1, 4)" in str(report)
    see(new.kept.table, optimizer, [2, 3])
    assert column(new.kept.table, "last_step") == {1: 1, 2: 2, 3: 2}
    assert new.kept.table.seed == old.kept.table.seed


def test_a_new_table_does_not_cost_the_dense_optimizer_its_state(tmp_path):
    old, new = model_of("kept"), model_of("kept", "added")
    saved, loaded = (torch.optim.Adam(model.parameters()) for model in (old, new))
    old.head.bias.sum().backward()
    saved.step()
    lt.save(tmp_path, old, [saved])
    assert lt.load(tmp_path, new, [loaded], strict=False).new == ["table added"]
    assert loaded.state[new.head.bias]["step"] == 1


def test_a_changed_width_is_refused_even_when_not_strict(tmp_path):
    lt.save(tmp_path, Net())
    with pytest.raises(lt.LongtailError, match="saved with dim 4"):
        lt.load(tmp_path, Net(dim=3), strict=False)


@pytest.mark.parametrize("admit", [None, lt.admit.Counter(3), lt.admit.Bloom(3, 100)], ids=str)
def test_saved_rows_stay_admitted_and_saved_counts_meet_the_new_filter(tmp_path, admit):
    old, new = model_of("t", admit=lt.admit.Counter(9)), model_of("t", admit=admit, dtype="float16")
    see(old.t.table, lt.optim.SGD([old.t.table]), [1] * 9 + [2] * 2)
    lt.save(tmp_path, old)
    lt.load(tmp_path, new)
    see(new.t.table, lt.optim.SGD([new.t.table]), [2])
    assert column(new.t.table, "count") == {1: 9, 2: 3}
    assert new.t.table.stats().pending == 0
    lt.save(tmp_path, new, delta=True)  # Its rows were rounded, so a delta would not do.
    lt.load(tmp_path, exact := model_of("t", admit=admit))
    assert exact.t.table.to_arrow().equals(new.t.table.to_arrow())


def test_counts_of_another_bloom_filter_are_dropped_with_a_warning(tmp_path):
    old, new = (model_of("t", admit=lt.admit.Bloom(2, capacity)) for capacity in (100, 10**6))
    see(old.t.table, lt.optim.SGD([old.t.table]), [1, 1, 2])
    lt.save(tmp_path, old)
    with pytest.warns(LongtailWarning, match="another Bloom filter"):
        lt.load(tmp_path, new)
    assert (len(new.t.table), new.t.table.describe(2).count) == (1, 0)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A saved model that counts as too large to hold twice, and has trained on."""
    monkeypatch.setattr(loading, "SPARE_BYTES", 0)
    model = Net()
    optimizers = optimizers_of(model)
    train(model, optimizers, [0])
    lt.save(tmp_path, model)
    model.saved = model_state(model)
    train(model, optimizers, [1])
    return model


def test_large_tables_are_kept_until_every_file_has_passed(tmp_path, large):
    before, file = model_state(large), tmp_path / "v00000001/table2-rows0.arrow"
    whole = file.read_bytes()
    file.write_bytes(whole[::-1])
    with pytest.raises(lt.LongtailError, match="checksum"):
        lt.load(tmp_path, large)
    assert model_state(large) == before
    file.write_bytes(whole)
    lt.load(tmp_path, large)
    assert model_state(large) == large.saved


def once_emptied(monkeypatch, model, action):
    """Runs `action` at the first read after the model's tables were emptied."""
    read, once = Folder.read, [action]

    def reading(self, name):
        if "table0" in name and "emptied" in repr(model.user.table) and once:
            once.pop()()
        return read(self, name)

    monkeypatch.setattr(Folder, "read", reading)


@pytest.mark.parametrize("error", [OSError("the disk has gone"), KeyboardInterrupt()], ids=repr)
def test_tables_that_a_failed_load_emptied_refuse_use(tmp_path, monkeypatch, large, error):
    def fail():
        raise error

    optimizer = lt.optim.SGD([large.user.table])
    once_emptied(monkeypatch, large, fail)
    with pytest.raises((lt.LongtailError, KeyboardInterrupt), match=r"now empty.*disk has gone|^$"):
        lt.load(tmp_path, large)
    for use in (
        lambda: large.user([1]),
        lambda: large.user.table.lookup([1]),
        optimizer.step,
        large.state_dict,
        lambda: lt.save(tmp_path, large, keep=1),
    ):
        with pytest.raises(lt.LongtailError, match="'user' was emptied for a load"):
            use()
    large.items.table.clear()
    assert len(large.items.table) == 0
    lt.load(tmp_path, large)
    assert model_state(large) == large.saved


def test_a_load_whose_version_is_pruned_meanwhile_takes_the_newest(tmp_path, monkeypatch, large):
    lt.load(tmp_path, writer := Net())
    train(writer, optimizers_of(writer), [5])
    once_emptied(monkeypatch, large, lambda: lt.save(tmp_path, writer, keep=1))
    assert lt.load(tmp_path, large).version == 2
    assert model_state(large) == model_state(writer)


def test_large_tables_are_kept_if_a_value_is_out_of_their_range(tmp_path, large):
    large.user.table.upsert([1], [[1e5] * 4])
    lt.save(tmp_path, large)
    narrow = Net(dtype="float16")
    train(narrow, optimizers_of(narrow), [0])
    before = model_state(narrow)
    with pytest.raises(lt.LongtailError, match="saved rows of table 'user'"):
        lt.load(tmp_path, narrow)
    assert model_state(narrow) == before


def multi_hash(*settings):
    return lt.nn.MultiHashEmbedding(lt.Table(2), lt.Table(2), *settings)


@pytest.mark.parametrize(
    ("build", "saved", "other"),
    [
        (lambda n: lt.nn.AdaptiveEmbedding(lt.Table(2), n), 100, 101),
        (lambda n: multi_hash((7, n)), 100, 101),
        (lambda combine: multi_hash(7, combine), "add", "mul"),
        (lambda n: lt.nn.DynamicDimEmbedding([lt.Table(2), lt.Table(2)], n), 100, 101),
    ],
)
def test_other_compact_settings_are_refused_even_when_not_strict(tmp_path, build, saved, other):
    lt.save(tmp_path, model := copy.deepcopy(build(saved)))
    lt.load(tmp_path, build(saved))
    words = f"is used with .*{other}.*, but was saved with .*{saved}"
    with pytest.raises(lt.LongtailError, match=words):
        lt.load(tmp_path, build(other), strict=False)
    with pytest.raises(lt.LongtailError, match=words):
        build(other).load_state_dict(model.state_dict())


MEASURE = """
import sys, numpy as np, longtail as lt
def peak_extra(call):
    status = lambda field: int(open("/proc/self/status").read().split(field + ":")[1].split()[0])
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    call(sys.argv[1], model)
    return (status("VmHWM") - before) >> 10
model, rows = lt.nn.Embedding(lt.Table(256)), np.ones((10_000, 256), "float32")
for start in range(0, 1_000_000, len(rows)):
    model.table.upsert(np.arange(start, start + len(rows)), rows)
print(peak_extra(lt.save), peak_extra(lt.load), len(model.table))
"""


@pytest.mark.slow
def test_saving_and_loading_a_gigabyte_needs_no_second_copy(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path])
    save_mb, load_mb, rows = map(int, printed.split())
    assert max(save_mb, load_mb) < 192
    assert rows == 1_000_000
