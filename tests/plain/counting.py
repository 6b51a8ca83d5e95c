"""A table whose rows count their updates: each occurrence of a key lowers its row by 1."""

import numpy as np

import longtail as lt
from longtail.distributed.servers.client import Client
from longtail.distributed.servers.server import ParameterServer
from longtail.table.shard import Shard


class Counting:
    def __init__(self, idle=None, rule="SGD"):
        evict = idle and lt.evict.Idle(idle)
        self.table = lt.Table(1, name="rows", init=lt.init.Constant(0.0), seed=0, evict=evict)
        self.model = lt.nn.Embedding(self.table)
        self.optimizer = getattr(lt.optim, rule)([self.table], lr=1)


class CountingServer(ParameterServer):
    def __init__(self, index, count, update, options):
        own = Counting(**options)
        super().__init__(own.model, [own.optimizer], Shard(index, count), update)


def lower_one_row(servers, update, worker, steps):
    """Each step has key 0, and one that never comes again."""
    own = Counting()
    client = Client(own.model, servers, 120, update)
    for number in range(steps):
        keys = np.array([0, 1 + worker * steps + number])
        client.receive(client.pull([(own.table, keys)]))
        own.model(keys).sum().backward()
        if update == "delta":
            own.optimizer.step()
        client.push(worker, number)
    client.flush()
