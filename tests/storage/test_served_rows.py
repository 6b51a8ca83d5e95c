"""Every place for a bundle's rows gives each version's own, as a dict would."""

import random
import threading
import time
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from plain.redis_server import Restartable, redis_server
from serving.handmade import until

import longtail as lt
from longtail.bundle.rows import Rows, layer_of, shape_for
from longtail.errors import StorageError
from longtail.serving.stores import redis_hashes, redis_store, tiered
from longtail.serving.stores.tiers import storage_from_flags, store_for
from longtail.storage import Device, Disk, Mapped, Memory, Redis

SHAPES = [shape_for("a", 3, "int8"), shape_for("b", 4, None), shape_for("c", 8, "float16")]
KEYS = np.array(sorted([-(2**63), 2**63 - 1, *range(-100, 100)]))
STORES = {
    "disk": lambda path, url: Disk(path),
    "cache over disk": lambda path, url: [Memory("2MiB"), Disk(path)],
    "cache over a mapped file": lambda path, url: [Memory(40_000, "lru"), Mapped(path)],
    "four tiers": lambda path, url: [Memory("1MiB"), Memory(2000), Mapped(path, 6000), Disk(path)],
    "a mapped file over disk": lambda path, url: [Mapped(path, 6000), Disk(path)],
    "redis": lambda path, url: Redis(url()),
    "lfu over redis": lambda path, url: [Memory(5000), Redis(url())],
    "lru over redis": lambda path, url: [Memory("1MiB", "lru"), Redis(url())],
}


@pytest.fixture(scope="module")
def shared_redis():
    with redis_server() as server:
        yield server


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    return store_for(
        STORES[request.param](tmp_path, lambda: request.getfixturevalue("shared_redis")[0])
    )


@pytest.fixture(autouse=True)
def _rows_as_they_are(monkeypatch):
    """Views give the rows that they fetched, bytes that are NaN as floats included."""

    def checked(shapes, rows):
        layer_of(shapes, rows := list(rows))
        return {
            (t, int(k)): bytes(r) for t, keys, data in rows for k, r in zip(keys, data, strict=True)
        }

    monkeypatch.setattr(tiered, "layer_of", checked)
    monkeypatch.setattr(redis_store, "layer_of", checked)


def stamp():
    return SimpleNamespace(id=uuid.uuid4().hex)


def read(view, keys=KEYS):
    return view.layers(lambda: dict.fromkeys(range(len(SHAPES)), keys))[0]


def change(plain, seed, share=0.3):
    """A delta of random bytes, and the dict after it."""
    rng, parts, after = np.random.default_rng(seed), [], dict(plain)
    for table, shape in enumerate(SHAPES):
        removed, written = (rng.permutation(KEYS[rng.random(len(KEYS)) < share]) for _ in range(2))
        data = rng.choice(
            np.array([0, 1, 127, 128, 255], np.uint8), (len(written), shape.row_bytes)
        )
        parts += [Rows(table, removed, None)] * bool(plain) + [Rows(table, written, data)]
        after = {(t, k): row for (t, k), row in after.items() if t != table or k not in removed}
        after |= {(table, int(key)): bytes(row) for key, row in zip(written, data, strict=True)}
    return parts, after


def test_every_live_view_keeps_its_own_rows_through_applies_and_releases(store):
    parts, plain = change({}, 0, 0.7)
    live, dice = [(store.load(stamp(), SHAPES, parts), plain)], random.Random(0)
    for seed in range(1, 50):
        if len(live) > 1 and dice.random() < 0.55:
            live.pop(dice.choice([0, 0, dice.randrange(len(live))]))[0].release()
        else:
            view, plain = dice.choice([live[-1], *live])
            parts, after = change(plain, seed, dice.choice([0, 0.01, 0.3]))
            live.append((view.apply(stamp(), parts), after))
        for view, plain in live:
            assert read(view) == plain
    assert read(live[0][0], KEYS[:0]) == {}


def test_a_damaged_delta_leaves_the_view_as_it_was_and_can_be_tried_again(store):
    parts, plain = change({}, 0)
    view, version = store.load(stamp(), SHAPES, parts), stamp()
    parts, after = change(plain, 1)

    def damaged():
        yield from parts[:3]
        raise lt.errors.CheckpointError("damaged")

    with pytest.raises(lt.LongtailError, match="damaged"):
        view.apply(version, damaged())
    assert read(view) == plain
    assert read(view.apply(version, parts)) == after


def test_readers_see_one_version_while_deltas_merge(store):
    parts, plain = change({}, 0)
    view = store.load(stamp(), SHAPES, parts)
    for seed in range(1, 8):
        parts, plain = change(plain, seed)
        old, view = view, view.apply(stamp(), parts)
        merging = threading.Thread(target=old.release)
        merging.start()
        while merging.is_alive():
            assert read(view) == plain
        assert read(view) == plain


def test_a_bundle_larger_than_its_memory_stays_within_it(tmp_path):
    shape, n = shape_for("wide", 256, None), 20_000
    data = np.random.default_rng(0).integers(0, 255, (n, shape.row_bytes), np.uint8)
    parts = [Rows(0, np.arange(i, i + 1000), data[i : i + 1000]) for i in range(0, n, 1000)]
    view = store_for([Memory("2MiB"), Disk(tmp_path)]).load(stamp(), [shape], parts)
    newer = view.apply(stamp(), [part._replace(data=part.data + 1) for part in parts])
    assert newer._stack[0].tables[0].stats().bytes < 2 << 20
    view.release()
    (found,) = newer.layers(lambda: {0: np.arange(0, n, 7)})
    assert found == {(0, key): bytes(data[key] + 1) for key in range(0, n, 7)}
    assert newer._stack == [newer._base]
    assert 1 << 20 < newer._base.tables[0].stats().bytes <= 2 << 20


@pytest.mark.parametrize("middle", [lambda path: Mapped(path, "6MiB"), lambda _: Memory("6MiB")])
def test_a_middle_tier_is_divided_among_the_tables_and_is_no_part_of_the_cache(tmp_path, middle):
    shapes, sizes = [shape_for(name, 64, None) for name in "abc"], [60_000, 20_000, 3]
    parts = [
        Rows(table, keys, np.full((len(keys), 256), table + 1, np.uint8))
        for table, size in enumerate(sizes)
        for keys in np.array_split(np.arange(size), size // 2000 + 1)
    ]
    view = store_for([Memory("4MiB"), middle(tmp_path), Disk(tmp_path)]).load(
        stamp(), shapes, parts
    )
    large, small, _ = (table.stats().tiers for table in view._base.tables.values())
    assert 5 << 20 < large[1].bytes + small[1].bytes <= 6 << 20
    assert large[1].rows > 2 * small[1].rows
    assert min(large[0].rows, large[2].rows) > 0
    assert read(view, np.arange(2)) == {
        (t, k): bytes([t + 1] * 256) for t in range(3) for k in (0, 1)
    }


def test_a_fleet_shares_one_copy_and_each_server_keeps_its_own_version():
    with redis_server() as (url, client, _):
        (full, first), versions = change({}, 0), [stamp(), stamp()]
        delta, second = change(first, 1)
        ahead = store_for(Redis(url)).load(versions[0], SHAPES, full).apply(versions[1], delta)
        writes = client.info("commandstats")["cmdstat_hset"]["calls"]
        behind = store_for([Memory("1MiB"), Redis(url)]).load(versions[0], SHAPES, full)
        assert (read(ahead), read(behind)) == (second, first)
        assert read(behind.apply(versions[1], delta)) == second
        assert client.info("commandstats")["cmdstat_hset"]["calls"] == writes
        assert client.dbsize() == 2


@pytest.mark.parametrize("policy", ["lfu", "lru"])
def test_cached_rows_and_unknown_ids_need_no_round_trip(policy):
    with redis_server() as (url, _, process):
        parts, plain = change({}, 0)
        view = store_for([Memory("1MiB", policy), Redis(url)]).load(stamp(), SHAPES, parts)
        for _ in range(5):
            read(view)
        process.kill()
        assert read(view) == plain
        with pytest.raises(StorageError, match=r"cannot use Redis\('redis://127.0.0.1"):
            read(view, np.array([12345]))


def test_rows_that_redis_lost_are_an_error_until_any_server_refills_them():
    with redis_server() as (url, client, _):
        (parts, plain), version = change({}, 0), stamp()
        view = store_for(Redis(url)).load(version, SHAPES, parts)
        client.flushall()
        with pytest.raises(StorageError, match="has lost rows"):
            read(view)
        assert view.failed
        store_for(Redis(url)).load(version, SHAPES, parts)
        assert read(view) == plain
        until(lambda: not view.failed)


class Eventful:
    """Rows with calls among them. Each call is made once, or with `always` on every pass."""

    def __init__(self, *items, always=False):
        self._items, self._always = list(items), always

    def __iter__(self):
        for item in list(self._items):
            if not callable(item):
                yield item
                continue
            self._items = [other for other in self._items if self._always or other is not item]
            item()


@pytest.mark.parametrize("before", [2, 3], ids=["between rows", "after the last row"])
@pytest.mark.parametrize("event", ["restart", "flush"])
def test_a_fill_during_which_redis_loses_rows_starts_again(tmp_path, event, before):
    with Restartable(tmp_path) as redis:

        def restart():
            redis.stop()
            redis.start()
            until(lambda: not redis.client.info()["loading"])

        parts, plain = change({}, 0)
        loss = restart if event == "restart" else redis.client.flushall
        rows = Eventful(parts[0], redis.client.save, *parts[1:before], loss, *parts[before:])
        assert read(store_for(Redis(redis.url)).load(stamp(), SHAPES, rows)) == plain


def test_a_redis_that_keeps_losing_rows_is_an_error(monkeypatch):
    monkeypatch.setattr(redis_hashes, "PATIENCE_SECONDS", 0.3)
    with redis_server() as (url, client, _):
        rows = Eventful(*change({}, 0)[0], client.flushall, always=True)
        with pytest.raises(StorageError, match=r"has lost rows.*noeviction"):
            store_for(Redis(url)).load(stamp(), SHAPES, rows)


def test_a_version_lives_while_it_is_served_and_then_expires(monkeypatch):
    monkeypatch.setattr(redis_hashes, "LIFE_SECONDS", 2)
    monkeypatch.setattr(redis_hashes, "LOOK_SECONDS", 0.1)
    with redis_server() as (url, client, _):
        parts, plain = change({}, 0)
        kept, gone = (store_for(Redis(url)).load(stamp(), SHAPES, parts) for _ in range(2))
        gone.release()
        while client.dbsize() == 2:
            time.sleep(0.05)
        time.sleep(0.3)
        assert read(kept) == plain


def test_a_full_or_locked_redis_is_named_without_its_password():
    parts, _ = change({}, 0)
    with (
        redis_server("--maxmemory", "1") as (url, *_),
        pytest.raises(StorageError, match="maxmemory"),
    ):
        store_for(Redis(url)).load(stamp(), SHAPES, parts)
    with redis_server("--requirepass", "right") as (url, *_), pytest.raises(StorageError) as caught:
        store_for(Redis(url.replace("//", "//:hunter2@"))).load(stamp(), SHAPES, parts)
    assert url in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: store_for(Memory(5)), "remove the limit, or add a Disk"),
        (lambda path: store_for([Device(5), Memory()]), "leave out the Device"),
        (lambda path: store_for([Memory(5), Mapped(path), Disk(path)]), "has no limit"),
        (lambda path: store_for([Disk(path), Redis("redis://127.0.0.1:1")]), "under one Memory"),
        (lambda path: Redis("127.0.0.1:1"), "must start with redis://"),
        (lambda path: lt.Table(1, storage=Redis("redis://127.0.0.1:1")), "for serving only"),
        (lambda path: storage_from_flags("1GiB", None, None), "needs --spill"),
        (lambda path: storage_from_flags(None, path, "redis://127.0.0.1:1"), "choose one"),
        (lambda path: storage_from_flags("1GiB", None, None, ["memory"]), "the whole stack"),
        (lambda path: storage_from_flags(None, None, None, ["ssd"]), "memory, mapped or disk"),
        (lambda path: storage_from_flags(None, None, None, ["disk"]), "needs a folder"),
        (lambda path: storage_from_flags(None, None, None, ["memory,1GiB"]), "takes limit="),
        (lambda path: storage_from_flags(None, None, None, ["memory,numa_node=999"]), "node 999"),
    ],
)
def test_storage_that_cannot_serve_is_refused(tmp_path, make, words):
    with pytest.raises(lt.LongtailError, match=words):
        make(tmp_path)
