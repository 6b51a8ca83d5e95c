"""What is where, what crosses, and that nothing is lost on the way."""

import multiprocessing
import signal
import threading

import numpy as np
import pytest
import torch
from plain.devices import put
from plain.state import state

import longtail as lt
from longtail.errors import LongtailWarning, NonFiniteGradientError, StateError
from longtail.optim.optimizer import step_all
from longtail.storage import Device, Disk, Memory
from longtail.table.state import state_of


class Counting:
    """A table whose every row is minus the number of times that it was seen."""

    def __init__(self, device, limit, dim=1, **options):
        storage = limit and Device(limit)
        self.table = lt.Table(dim, init=lt.init.Constant(0), storage=storage, **options)
        self.module = put(lt.nn.Embedding(self.table), device)
        self.optimizer = lt.optim.SGD([self.table], lr=1)

    def see(self, keys, repeated=0):
        self.module(keys).sum().backward()
        step_all([self.optimizer], repeated)

    def counts(self, keys):
        return (-self.table.lookup(keys)[:, 0]).tolist()

    @property
    def tier(self):
        return self.table.stats().tiers[0]


@pytest.fixture
def launches(monkeypatch, device):
    from longtail.device import launch

    names, run = [], launch._run

    def noting(kernel, jobs, field, *arguments, **constants):
        names.extend([kernel.fn.__name__] * launch.any_has(jobs, field))
        run(kernel, jobs, field, *arguments, **constants)

    monkeypatch.setattr(launch, "_run", noting)
    return names


@pytest.fixture
def traffic(monkeypatch, device):
    """The bytes that have gone up and down."""
    from longtail.device.link import DeviceLink

    counts = {"upload": 0, "download": 0}

    def noting(name, copy):
        def wrapper(self, source, target):
            counts[name] += source.nbytes
            return copy(self, source, target)

        return wrapper

    for name in counts:
        monkeypatch.setattr(DeviceLink, name, noting(name, getattr(DeviceLink, name)))
    return counts


def test_a_step_of_26_tables_takes_three_launches(device, launches):
    tables = {str(n): lt.Table(1 + n % 3, storage=Device(999)) for n in range(26)}
    module, optimizer = put(lt.nn.EmbeddingBagCollection(tables), device), lt.optim.SGD(tables)
    for expected in (["pool", "reduce", "exchange", "update"], ["pool", "reduce", "update"]):
        launches.clear()
        module(lt.Jagged(tables, range(26), range(27))).sum().backward()
        optimizer.step()
        assert launches == expected


@pytest.mark.parametrize(("limit", "rows"), [(None, 20), ("1MiB", 0)])
def test_only_distinct_rows_cross_and_none_that_the_tier_has(device, traffic, limit, rows):
    run, keys, row_bytes = Counting(device, limit, dim=64), np.arange(100) % 20, 4 * 64
    run.see(keys)
    traffic.update(upload=0, download=0)
    run.see(keys)
    assert rows * row_bytes <= traffic["upload"] <= rows * row_bytes + 3000  # Jobs and numbers.
    assert rows * row_bytes <= traffic["download"] <= rows * row_bytes + 128


def test_hot_rows_stay_while_cold_ones_pass_through(device):
    run = Counting(device, 4 * 30)
    for step in range(20):
        run.see([*range(10), *range(100 + 8 * step, 108 + 8 * step)])
    assert (run.tier.kind, run.tier.rows, run.tier.bytes) == ("device", 30, 4 * 30)
    assert run.tier.hit_rate == 1  # Cold ids are new, so only hot ones were found.
    assert run.counts([0, 9, 100, 259]) == [20, 20, 1, 1]


def test_the_tier_grows_up_to_its_limit_and_keeps_its_rows(device, monkeypatch):
    monkeypatch.setattr("longtail.device.mirror._LEAST", 4)
    run, sizes = Counting(device, 400), []
    for n in (5, 20, 45, 90, 150):
        run.see(range(n))
        sizes.append(run.tier.bytes)
    assert sizes == [24, 100, 200, 400, 400]
    assert run.counts([0, 19, 44, 89, 149]) == [5, 4, 3, 2, 1]


def test_asking_about_keys_brings_no_row_back(device, traffic):
    run = Counting(device, 999)
    run.see([1, 2])
    traffic["download"] = 0
    assert (len(run.table), run.table.contains([1]).all(), run.tier.rows) == (2, True, 2)
    assert traffic["download"] == 0


def test_an_evicted_key_starts_anew_in_its_old_row(device):
    run = Counting(device, 999, evict=lt.evict.Idle(1))
    for keys in ([1, 1, 2], [2], [2], [1]):
        run.see(keys)
    assert run.counts([1, 2]) == [1, 3]


@pytest.mark.parametrize("limit", [None, 999])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_gradient_that_is_not_finite_changes_no_table(device, limit, bad):
    tables = [lt.Table(2, name=name, storage=limit and Device(limit)) for name in "ab"]
    modules = [*(put(lt.nn.Embedding(one), device) for one in tables), lt.nn.Embedding(lt.Table(2))]
    tables.append(modules[2].table)
    optimizer = lt.optim.Adagrad(tables)

    def backward(*factors):
        for module, factor in zip(modules, factors, strict=True):
            (module([1, 2]).sum() * factor).backward()

    for _ in range(2):
        backward(1, 1, 1)
        optimizer.step()
    before = list(map(state, tables))
    for factors, blamed in [((1, bad, 1), "table 'b'"), ((1, 1, bad), "unnamed")]:
        backward(*factors)
        with pytest.raises(NonFiniteGradientError, match=blamed):
            optimizer.step()
        optimizer.step()  # The gradients are gone.
        assert list(map(state, tables)) == before


def test_a_bad_pass_spoils_those_after_it_and_so_does_a_bad_norm(device):
    run = Counting(device, 999)
    (run.module([1]).sum() * torch.nan).backward()
    with pytest.raises(NonFiniteGradientError, match="is NaN"):
        run.see([2])
    run.module.extra = torch.nn.Parameter(torch.ones(1))
    (run.module([1]).sum().cpu() + run.module.extra * torch.inf).backward()
    assert not lt.clip_grad_norm_(run.module, 1).isfinite()
    with pytest.raises(NonFiniteGradientError, match="clip_grad_norm_"):
        run.optimizer.step()
    assert len(run.table) == 0


@pytest.mark.parametrize("limit", [None, 999])
def test_zero_grad_and_loading_discard_the_gradient(device, limit):
    run = Counting(device, limit)
    run.see([1])
    saved = run.module.state_dict()
    for discard in (run.optimizer.zero_grad, lambda: run.module.load_state_dict(saved)):
        run.module([1, 2]).sum().backward()
        discard()
        run.see([3])
        assert run.counts([1, 2, 3]) == [1, 0, 1]


@pytest.mark.parametrize("limit", [None, 999])
def test_the_host_and_a_device_may_share_a_table(device, limit):
    run = Counting(device, limit)
    on_host = lt.nn.Embedding(run.table)
    run.see([1, 2])
    assert on_host([1]).item() == -1
    (on_host([1, 3]).sum() + run.module([1, 2]).sum().cpu()).backward()
    assert lt.clip_grad_norm_(run.module, 99).item() == pytest.approx(6**0.5)
    run.optimizer.step()
    on_host([2]).sum().backward()
    run.optimizer.step()
    assert run.module([1, 2, 3]).flatten().tolist() == [-3, -3, -1]


def test_a_new_optimizer_may_change_the_state(device):
    results = []
    for where in (device, None):
        run = Counting(where, where and 999, dim=3, seed=0)
        for rule in (lt.optim.Adam, lt.optim.Adagrad, lt.optim.AdagradDecay):
            run.optimizer = rule([run.table], lr=0.1)
            run.see([1, 2]), run.see([2, 3])
        results.append(state(run.table))
    assert results[0] == results[1]


def test_a_tier_that_training_leaves_unused_is_announced(device):
    run = Counting(None, 999)
    run.optimizer.step()
    with pytest.warns(LongtailWarning, match=r'call model.to\("cuda"\)'):
        run.see([1])


def test_ctrl_c_waits_until_the_rows_have_moved(device, monkeypatch, request):
    from longtail.device import launch

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    run, exchange = Counting(device, 8), launch.exchange
    run.see([1, 2])
    run.module([3, 4]).sum().backward()

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        exchange(*arguments)

    monkeypatch.setattr(launch, "exchange", interrupted)
    for call in (run.optimizer.step, lambda: run.module([1, 2])):
        with pytest.raises(KeyboardInterrupt):
            call()
    assert run.counts([1, 2, 3, 4]) == [1, 1, 1, 1]


def test_stale_rows_are_never_passed_off_as_the_newest(device, monkeypatch, tmp_path):
    run = Counting(device, 999)
    run.see([1])
    lt.save(tmp_path, run.module)
    run.see([1])
    with monkeypatch.context() as patch:
        patch.setattr("longtail.device.launch.update", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run.see([1])
    for call in (
        lambda: run.counts([1]),
        lambda: run.see([1]),
        lambda: lt.save(tmp_path, run.module),
    ):
        with pytest.raises(StateError, match="load a checkpoint"):
            call()
    lt.load(tmp_path, run.module)
    run.see([1])
    assert run.counts([1]) == [2]


def test_threads_may_read_during_steps(device):
    run, done, seen = Counting(device, 4 * 8), threading.Event(), []
    keys = np.arange(12)

    def read():
        while not done.wait(0.001):
            seen.append(set(run.counts(keys)))

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for _ in range(steps := 200 if device.type == "cuda" else 10):
            run.see(keys)
    finally:
        done.set()
        reader.join()
    assert {len(values) for values in seen} == {1}
    assert run.counts(keys) == [steps] * 12


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_that_it_cannot_reach_the_device(device):
    run, context = Counting(device, 999), multiprocessing.get_context("fork")
    run.see([1])

    def read():
        with pytest.raises(StateError, match="forked process"):
            run.counts([1])

    child = context.Process(target=read)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_repeated_data_trains_rows_and_counts_nothing(device):
    counting = Counting(device, 4096, admit=lt.admit.Counter(2))
    for repeated in range(3):
        counting.see([1, 2, 2], repeated)
    assert counting.counts([1, 2]) == [0, 6]
    assert [counting.table.describe(key).count for key in (1, 2)] == [1, 2]


def test_the_host_may_spill_under_rows_that_the_device_has_changed(device, tmp_path):
    counting, keys = Counting(device, 4096), np.arange(50)
    for step in range(6):
        if step == 3:
            state_of(counting.table).store_in([Device(4096), Memory(400), Disk(tmp_path)])
        counting.see(keys)
    assert counting.counts(keys) == [6] * 50
    assert [tier.rows > 0 for tier in counting.table.stats().tiers] == [True] * 3
