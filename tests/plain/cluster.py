"""Ray's actors as threads of this process, so that a test can meddle with any call."""

import pickle
from concurrent.futures import Future, ThreadPoolExecutor

from longtail.distributed.servers.actors import LostError

_actors = {}


class Threads:
    """`meddle(actor, method, arguments)` runs on an actor's thread before each of its calls.

    Attributes:
        actors: by name, the latest.
        calls: the names of actor and method, for each call that was made.
    """

    def __init__(self, meddle=None):
        self.meddle, self.actors, self.calls = meddle, {}, []
        self._all = []

    def spawn(self, name, kind, *arguments):
        self.actors[name] = actor = ThreadActor(self, name, kind(*_sent(arguments)))
        self._all.append(actor)
        return actor

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for actor in self._all:
            actor.stop()
        for actor in self._all:
            actor.thread.shutdown()
            del _actors[id(actor)]


class ThreadActor:
    def __init__(self, cluster, name, held):
        self.cluster, self.name, self.held, self.dead = cluster, name, held, False
        self.thread = ThreadPoolExecutor(1, name)
        _actors[id(self)] = self

    def call(self, method, *arguments, repeatable=False) -> Future:
        self.cluster.calls.append((self.name, method))
        return self.thread.submit(self._run, method, _sent(arguments))

    def stop(self):
        self.dead = True

    def die(self):
        self.stop()
        raise LostError(f"{self.name} has died")

    def _run(self, method, arguments):
        if self.dead:
            self.die()
        if self.cluster.meddle:
            self.cluster.meddle(self, method, arguments)
        return _sent(getattr(self.held, method)(*arguments))

    def __reduce__(self):
        return _find, (id(self),)


def _find(key):
    return _actors[key]


def _sent(value):
    """A copy whose arrays are read-only, as Ray's are."""
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
