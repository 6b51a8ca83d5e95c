"""Servers that share one Redis give right scores through its flushes and outages, and rollbacks."""

import threading
from contextlib import ExitStack, closing

import pytest
from plain.redis_server import Restartable
from serving.handmade import ROW, Client, Handmade, serving, until

import longtail as lt
from longtail.bundle.directory import Bundle
from longtail.errors import LongtailWarning, StorageError
from longtail.serving.columns import as_columns
from longtail.serving.follower import Follower
from longtail.serving.loader import Loader
from longtail.serving.stores import redis_hashes
from longtail.serving.stores.tiers import store_for
from longtail.storage import Memory, Redis

SCORES = {1: 111.5, 2: 12.5, 3: 313.5, 4: 314.5, 5: 304.5}


@pytest.fixture
def redis(tmp_path):
    with Restartable(tmp_path) as redis:
        yield redis


@pytest.fixture
def bundle(tmp_path):
    """Versions 1 and 4 are full."""
    bundle = Handmade(tmp_path / "bundle")
    bundle.publish()
    bundle.publish({"ann": 2}, removed=["red"])
    bundle.publish({"ann": 3, "red": 300})
    bundle.publish({"ann": 4}, full=True)
    bundle.publish({}, removed=[7])
    return bundle


def score(version):
    return version.score(as_columns([ROW], version.routes.columns))["score"][0]


@pytest.mark.parametrize("pinned", [None, 3])
def test_a_flush_is_noticed_with_no_request_and_a_refresh_refills(redis, bundle, pinned):
    with closing(Follower(bundle.path, version=pinned, storage=Redis(redis.url))) as follower:
        assert not follower.current.view.failed
        redis.client.flushall()
        until(lambda: follower.current.view.failed)
        follower.refresh()
        assert not follower.current.view.failed
        assert score(follower.current) == SCORES[pinned or 5]


def test_a_snapshot_that_lacks_the_last_delta_fails_only_the_versions_that_need_it(redis, bundle):
    loader = Loader(Bundle(bundle.path), store_for(Redis(redis.url)), 1)
    older = loader.load(2, None)
    redis.client.save()
    newer = loader.load(3, older)
    redis.stop()
    redis.start()
    until(lambda: newer.view.failed)
    assert not older.view.failed
    assert (score(older), score(loader.load(3, None))) == (SCORES[2], SCORES[3])


def test_servers_refill_a_redis_that_comes_back_empty(redis, bundle):
    with ExitStack() as stack:
        servers = [serving(f"{bundle.path}{at}", storage=Redis(redis.url)) for at in ("", "", "@2")]
        clients = [Client(stack.enter_context(server).url) for server in servers]
        redis.stop()
        assert [client.send("/predict", {"rows": [ROW]})[0] for client in clients] == [503] * 3
        bundle.publish({"ann": 6})
        redis.start()
        for client, right in zip(clients, [(6, 306.5), (6, 306.5), (2, SCORES[2])], strict=True):

            def is_back(client=client, version=right[0]):
                status, answer = client.send("/predict", {"rows": [ROW]})
                assert status in (200, 503)
                return status == 200 and answer["version"] == version

            until(is_back)
            assert client.score() == right
            until(lambda client=client: client.send("/v2/health/ready")[0] == 200)


def test_a_server_that_starts_before_redis_waits_for_it(redis, bundle):
    redis.stop()
    (later := threading.Timer(0.5, redis.start)).start()
    with lt.Predictor(bundle.path, storage=Redis(redis.url)) as predictor:
        assert predictor.predict([ROW])["score"][0] == SCORES[5]
    later.join()


def test_a_long_outage_delays_no_version_beyond_its_end(redis, bundle, monkeypatch):
    monkeypatch.setattr(redis_hashes, "PATIENCE_SECONDS", 0.3)
    with lt.Predictor(bundle.path, storage=Redis(redis.url)) as predictor:
        redis.stop()
        for value in 6, 7:
            bundle.publish({"ann": value})
        with pytest.warns(LongtailWarning, match="version 7.*cannot use Redis") as caught:
            assert not predictor.refresh()
        assert len(caught) == 1
        with pytest.raises(StorageError, match="cannot use Redis"):
            predictor.predict([ROW])
        redis.start()
        until(lambda: predictor._follower.current.view.failed)
        assert predictor.refresh()
        assert (predictor.version, predictor.predict([ROW])["score"][0]) == (7, 307.5)


@pytest.mark.parametrize("expired", [False, True])
def test_servers_go_back_and_forward_each_in_its_own_time(redis, bundle, expired):
    tiers = [Redis(redis.url)], [Memory("1MiB"), Redis(redis.url)], [Redis(redis.url)]
    loaders = [Loader(Bundle(bundle.path), store_for(each), 1) for each in tiers]
    served = [loader.load(5, None) for loader in loaders]
    for number in 4, 5, 2, 3, 1, 5, 3, 2, 5:
        for at, loader in enumerate(loaders):
            old, served[at] = served[at], loader.load(number, served[at])
            assert score(old) == SCORES[old.number]  # As a request that is still under way would.
            old.view.release()
            if expired:
                held = {f"longtail:1:{id}".encode() for v in served for id in v.view._ids.values()}
                for name in set(redis.client.keys()) - held:
                    redis.client.delete(name)
            assert [score(version) for version in served] == [SCORES[v.number] for v in served]
    assert [(version.number, version.view.failed) for version in served] == [(5, False)] * 3
