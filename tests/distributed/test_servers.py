"""Servers and their clients, in threads. tests/training/test_ray.py has them in processes."""

import threading

import numpy as np
import pytest
import torch
from plain.cluster import Threads
from plain.counting import Counting, CountingServer, lower_one_row
from plain.state import column

import longtail as lt
from longtail.distributed.servers.actors import ServerLostError
from longtail.distributed.servers.client import Client
from longtail.distributed.servers.group import Group
from longtail.errors import CheckpointError, LongtailWarning
from longtail.table import snapshot
from longtail.table.state import state_of

UPDATES = pytest.mark.parametrize("update", ["gradient", "delta"])


@pytest.fixture
def cluster():
    with Threads() as threads:
        yield threads


def servers_on(cluster, update, count=2, **options):
    return [
        cluster.spawn(f"server {n}", CountingServer, n, count, update, options)
        for n in range(count)
    ]


class Worker(Counting):
    def __init__(self, servers, update, **options):
        super().__init__(**options)
        self.client, self.update = Client(self.model, servers, 30, update), update

    def work_out(self, keys):
        self.client.receive(self.client.pull([(self.table, np.array(keys))]))
        self.model(keys).sum().backward()
        if self.update == "delta":
            self.optimizer.step()

    def send(self, stream, number):
        self.client.push(stream, number)
        self.client.flush()


def group_of(servers, **options):
    own = Counting(**options)
    return Group(servers, own.model, [own.optimizer], 30)


def whole(servers, path, **options):
    """What the servers hold, by way of a checkpoint."""
    group_of(servers, **options).save(str(path), [], None)
    lt.load(path, (own := Counting(**options)).model)
    return own.table


@UPDATES
def test_concurrent_workers_lose_no_update_while_other_ids_are_evicted(cluster, tmp_path, update):
    servers = servers_on(cluster, update, idle=50)
    first = Worker(servers, update)
    first.work_out([0]), first.send("first", 0)
    threads = [
        threading.Thread(target=lower_one_row, args=(servers, update, n, 60)) for n in range(4)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    table = whole(servers, tmp_path)
    assert (table.lookup([0]).item(), column(table, "count")[0]) == (-241, 241)
    assert table.stats().evicted > 150
    assert group_of(servers).counts().most_missed > 1


@UPDATES
def test_a_push_that_is_sent_again_is_applied_once(cluster, tmp_path, update):
    def twice(actor, method, arguments):
        if method == "push":
            actor.held.push(*arguments)

    servers, cluster.meddle = servers_on(cluster, update), twice
    worker = Worker(servers, update)
    for number in (0, 1, 1, 0, 2):
        worker.work_out(list(range(20))), worker.send("stream", number)
    assert whole(servers, tmp_path).lookup(range(20)).ravel().tolist() == [-3] * 20
    assert group_of(servers).counts()[:2] == (3, 7)


def test_deltas_add_up_with_their_state_and_a_lost_first_insert_is_counted(cluster, tmp_path):
    servers = servers_on(cluster, "delta", rule="Adagrad")
    a, b = (Worker(servers, "delta", rule="Adagrad") for _ in range(2))
    a.work_out([1]), a.send("a", 0)  # Its row is -1, and its sum of squares 1.
    a.work_out([1, 2]), b.work_out([1, 1, 2, 2, 2])
    a.send("a", 1), b.send("b", 0)
    table = whole(servers, tmp_path, rule="Adagrad")
    assert table.lookup([1, 2]).ravel() == pytest.approx([-1 - 2**-0.5 - 2 / 5**0.5, -1])
    assert snapshot.dump(state_of(table))["state"].ravel().tolist() == [1 + 1 + 4, 1]
    assert column(table, "count") == {1: 4, 2: 1}
    assert group_of(servers).counts()[-2:] == (1, 0)


def test_a_delta_does_not_bring_back_an_evicted_row(cluster, tmp_path):
    servers = servers_on(cluster, "delta", idle=1)
    slow, fast = Worker(servers, "delta"), Worker(servers, "delta")
    fast.work_out([1]), fast.send("fast", 0)
    slow.work_out([1])
    for number in (1, 2):
        fast.work_out([2]), fast.send("fast", number)
    slow.send("slow", 0)
    assert column(whole(servers, tmp_path), "count") == {2: 2}
    assert group_of(servers).counts()[-2:] == (0, 1)


def test_saves_are_deltas_that_any_number_of_servers_load(cluster, tmp_path):
    servers = servers_on(cluster, "gradient")
    worker, group = Worker(servers, "gradient"), group_of(servers)
    for number, keys in enumerate([range(100), range(90, 110)]):
        worker.work_out(list(keys)), worker.send("stream", number)
        group.save(str(tmp_path / "two"), [], number)
    assert lt.checkpoint.directory.Directory(tmp_path / "two").manifest(2).parent.version == 1
    three = servers_on(cluster, "gradient", 3)
    assert group_of(three).load(str(tmp_path / "two"), []).extra == 1
    assert all(0 < stats["rows"].rows < 110 for stats in group_of(three).call_all("stats"))
    rows = whole(three, tmp_path / "three").lookup(range(110)).ravel()
    assert rows.tolist() == [-1] * 90 + [-2] * 10 + [-1] * 10


def test_a_part_that_one_server_finds_damaged_sends_all_to_the_version_before(cluster, tmp_path):
    servers = servers_on(cluster, "gradient")
    worker, group = Worker(servers, "gradient"), group_of(servers)
    for number in range(2):
        worker.work_out(list(range(50))), worker.send("stream", number)
        group.save(str(tmp_path / "saved"), [], None)
    (tmp_path / "saved/v00000002/table0-rows1.arrow").write_bytes(b"cut")
    with pytest.warns(LongtailWarning, match="loading version 1, the newest whole one"):
        group.load(str(tmp_path / "saved"), [])
    assert set(whole(servers, tmp_path / "again").lookup(range(50)).ravel()) == {-1}


def test_a_directory_that_a_server_does_not_share_is_refused(cluster, tmp_path):
    servers = servers_on(cluster, "gradient")
    with pytest.raises(CheckpointError, match="put the run on a shared file system"):
        group_of(servers).call_all("base", str(tmp_path), "the leader's run")


def test_a_silent_server_is_named(cluster):
    servers, awake = servers_on(cluster, "gradient"), threading.Event()
    cluster.meddle = lambda actor, *_: actor.name == "server 0" or awake.wait()
    client = Client((own := Counting()).model, servers, timeout=0.5)
    with pytest.raises(ServerLostError, match=r"server \d has not answered for 0.5 s"):
        client.receive(client.pull([(own.table, np.arange(5))]))
    awake.set()


def test_each_dense_parameter_has_one_server():
    model = torch.nn.Sequential(*(torch.nn.Linear(n, 10) for n in (30, 20, 10)))
    model[2].bias.requires_grad_(False)
    hands = lt.distributed.servers.dense.dealt(model, 2)
    assert [sum(map(torch.numel, hand)) for hand in hands] == [310, 310]
