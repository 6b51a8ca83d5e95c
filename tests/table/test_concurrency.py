"""Threads and forks. `make sanitize` runs these under ThreadSanitizer too."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from plain.state import column, random_keys, see

import longtail as lt
from longtail.table import snapshot
from longtail.table.state import state_of


def while_running(work, *watchers):
    """Calls each watcher over and over in a thread of its own until `work` returns."""
    done = threading.Event()

    def watch(watcher):
        watcher()
        while not done.is_set():
            watcher()

    with ThreadPoolExecutor(len(watchers)) as pool:
        futures = [pool.submit(watch, watcher) for watcher in watchers]
        try:
            work()
        finally:
            done.set()
        for future in futures:
            future.result()


def test_readers_see_whole_steps_of_all_tables_while_they_grow():
    torch.set_num_threads(3)
    tables = {name: lt.Table(32, init=lt.init.Constant(0)) for name in "ab"}
    trained, served = (lt.nn.EmbeddingBagCollection(tables) for _ in range(2))
    optimizer, watched = lt.optim.SGD(tables, lr=1), np.arange(500)

    def batch(keys):
        return lt.Jagged(["a", "b"], np.tile(keys, 2), np.arange(2 * len(keys) + 1))

    def train():
        for step in range(20):
            trained(batch(np.append(watched, random_keys(9000, step)))).sum().backward()
            optimizer.step()
            tables["a"].remove(random_keys(3000, step))

    def serve():
        with torch.no_grad():
            assert len(served(batch(watched)).unique()) == 1

    def look_up():
        assert len(np.unique(tables["b"].lookup(watched))) == 1

    while_running(train, serve, look_up)
    assert (tables["a"].lookup(watched) == -20).all()


def test_threads_that_train_one_table_lose_no_update():
    table = lt.Table(4, init=lt.init.Constant(0))
    optimizer = lt.optim.SGD([table], lr=1)

    def train(worker):
        for step in range(1000):
            see(table, optimizer, [0, 1 + 1000 * worker + step])

    with ThreadPoolExecutor(4) as pool:
        while_running(lambda: list(pool.map(train, range(4))), lambda: table.remove(range(1, 4001)))
    assert table.lookup([0]).tolist() == [[-4000] * 4]
    assert column(table, "count")[0] == 4000


def test_closing_under_readers_raises_instead_of_crashing():
    table, keys = lt.Table(8), random_keys(20_000)
    table.upsert(keys, np.ones((len(keys), 8)))

    def read_until_closed():
        while (table.lookup(keys) == 1).all():
            started.set()

    started = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read_until_closed) for _ in range(2)]
        started.wait(60)
        table.close()
        for reader in readers:
            with pytest.raises(lt.LongtailError, match="closed"):
                reader.result()


class Lookups(torch.utils.data.Dataset):
    def __init__(self, table, keys):
        self.table, self.keys = table, keys

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.table.upsert(["the child's own"], np.ones((1, 16)))
        return float(self.table.lookup(self.keys).min())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_use_a_table_that_another_thread_is_writing():
    torch.set_num_threads(2)
    table, keys = lt.Table(16), random_keys(30_000)
    rows = np.ones((len(keys), 16), np.float32)
    table.upsert(keys, rows)  # The parent's OpenMP threads now exist.
    loader = torch.utils.data.DataLoader(
        Lookups(table, keys),
        num_workers=2,
        timeout=60,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: torch.set_num_threads(2),
    )

    def load():
        for _ in range(3):
            assert [value.item() for value in loader] == [1, 1]

    while_running(load, lambda: table.upsert(keys, rows))
    assert len(table) == len(keys)


def test_threads_that_accumulate_lose_nothing_while_others_are_evicted():
    table = lt.Table(4, evict=lt.evict.Capacity(50, by="frequency"))
    optimizer, steps = lt.optim.SGD([table], lr=0), itertools.count()
    see(table, optimizer, [0] * 10)
    table.upsert([0], np.zeros((1, 4)))

    def add(_):
        return all(table.accumulate([0], -np.ones((1, 4)), [True]).item() for _ in range(1000))

    with ThreadPoolExecutor(4) as pool:
        while_running(
            lambda: list(pool.map(add, range(4))),
            lambda: see(table, optimizer, random_keys(200, next(steps))),
        )
    assert table.lookup([0]).tolist() == [[-4000] * 4]
    assert table.stats().evicted >= 150


def test_every_save_during_training_is_at_a_step_boundary(tmp_path):
    def build():
        zero, admit = lt.init.Constant(0), lt.admit.Counter(2)
        tables = {name: lt.Table(2, init=zero, admit=admit) for name in "ab"}
        return lt.nn.EmbeddingBagCollection(tables)

    model, steps = build(), itertools.count(1)
    optimizer = lt.optim.Adagrad(model.tables, lr=1)

    def train():  # Step n admits key n, and leaves key -n waiting.
        n = next(steps)
        model(lt.Jagged(["a", "b"], [0, 0, n, n, -n] * 2, [0, 5, 10])).sum().backward()
        optimizer.step()

    while_running(lambda: [lt.save(tmp_path, model, delta=n % 5 > 0) for n in range(20)], train)
    for version in range(1, 21):
        lt.load(tmp_path, loaded := build(), version=version)
        n = loaded.tables["a"].stats().clock
        for table in loaded.tables.values():
            saved = snapshot.dump(state_of(table))
            assert saved["key"].tolist() == list(range(n + 1 if n else 0))
            assert saved["pending_key"].tolist() == list(range(-n, 0))
            if n:
                assert saved["state"][:, 0].tolist() == [4 * n] + [4] * n
    assert n > 0
