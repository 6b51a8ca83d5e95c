"""A bundle's versions in Redis or Valkey: one hash for each, which never changes once it is whole.

The hash `longtail:1:VERSION_ID` has a field for each row that the version wrote: the table's number
as a uint32 and the key as an int64, both little-endian. The value is the row as the bundle stores
it. The field `whole` comes last. A hash expires ten minutes after its last reader has gone.

While a hash is being filled, a field of the writer's own counts the rows in it. A flush, an
eviction or a restart from a snapshot takes the count back with the rows, so the writer can tell.
"""

import math
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakMethod

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.rows import Rows
from longtail.errors import InvalidValueError, StateError, StorageError
from longtail.serving.refusals import log
from longtail.serving.stores.base import StoreDownError
from longtail.table.keys import KeyArray
from longtail.table.storage import Redis

LIFE_SECONDS = 600
CLAIM_SECONDS = 10
LOOK_SECONDS = 0.5  # Between looks for lost versions.
PATIENCE_SECONDS = 10  # For how long a write is tried again.
_PAUSE_SECONDS = 0.2
_TIMEOUT_SECONDS = 5
_BYTES_A_COMMAND = 256 << 10  # Redis serves nobody else while it runs one.
_WHOLE = "whole"
_FIELD = np.dtype([("table", "<u4"), ("key", "<i8")])
_FINISH = """
if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return 0 end
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[3], '')
return 1
"""
_NOT_WHOLE = """
local places = {}
for place, name in ipairs(KEYS) do
    if redis.call('HEXISTS', name, ARGV[1]) == 0 then table.insert(places, place - 1) end
end
return places
"""


def fields_of(tables: Any, keys: KeyArray) -> NDArray[np.void]:
    fields = np.empty(len(keys), _FIELD)
    fields["table"], fields["key"] = tables, keys
    return fields.view(f"V{_FIELD.itemsize}")


class RedisHashes:
    """Writes and reads versions, from any threads. Every failure of Redis is a `StorageError`.

    Attributes:
        lost: The versions that are held, but were not whole at the last look.
    """

    def __init__(self, where: Redis) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise StateError("rows in Redis need its client: pip install redis") from None
        self._where, self._errors = where, redis.exceptions
        try:
            self._client: Any = redis.Redis.from_url(
                where.url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1),  # Enough for a connection that has gone stale.
            )
        except ValueError as error:
            # It may quote a piece of the password.
            reason = error if "@" not in where.url else "check it, and percent-encode its password"
            raise InvalidValueError(f"cannot use {where}: {reason}") from None
        self._held: Counter[str] = Counter()
        self._lock, self._idle = threading.Lock(), threading.Event()
        self.lost, self._looking = frozenset[str](), threading.Lock()
        self._renewed = time.monotonic()

    def hold(self, versions: Sequence[str]) -> None:
        """Keeps the versions from expiring, and looks out for their loss, until `release`."""
        with self._lock:
            if not self._held:
                self._idle = threading.Event()
                arguments = WeakMethod(self._maintain), self._idle
                threading.Thread(target=_repeat, args=arguments, daemon=True).start()
            self._held.update(versions)

    def release(self, versions: Sequence[str]) -> None:
        with self._lock:
            self._held -= Counter(versions)
            if not self._held:
                self._idle.set()
                self._client.connection_pool.disconnect(inuse_connections=False)

    def write(self, version: str, rows: Iterable[Rows]) -> None:
        """Writes a version whole. After a short outage or a loss, it starts again."""
        assert not isinstance(rows, Iterator)
        mark, deadline = f"writer {uuid.uuid4().hex}", math.inf
        while True:
            try:
                with self._reporting():
                    self._write_once(_name(version), mark, rows)
                break
            except StoreDownError:
                deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
                if time.monotonic() >= deadline:
                    raise
                # After a failover, the name may lead to another server.
                self._client.connection_pool.disconnect(inuse_connections=False)
                time.sleep(_PAUSE_SECONDS)
        with self._looking:
            self.lost -= {version}

    def _write_once(self, name: str, mark: str, rows: Iterable[Rows]) -> None:
        """Fills a hash, or waits for the server of the fleet that has claimed it."""
        client, claim = self._client, f"{name}:claim"
        while not (client.expire(name, LIFE_SECONDS) and client.hexists(name, _WHOLE)):
            # The claim only saves work: two writers would write the same.
            client.set(claim, mark, nx=True, ex=CLAIM_SECONDS)
            if client.get(claim) != mark.encode():
                time.sleep(0.01)
                continue
            try:
                return self._fill(name, claim, mark, rows)
            finally:
                client.delete(claim)

    def _fill(self, name: str, claim: str, mark: str, rows: Iterable[Rows]) -> None:
        def send(pairs: list[bytes], count: int) -> Any:
            batch = self._client.pipeline().hget(name, mark)
            batch.execute_command("HSET", name, mark, count, *pairs)
            return batch.expire(name, LIFE_SECONDS).expire(claim, CLAIM_SECONDS).execute()[0]

        send([], count := 0)
        for pairs in _commands(rows):
            if send(pairs, after := count + len(pairs) // 2) != b"%d" % count:
                raise self._loss()
            count = after
        if not self._client.eval(_FINISH, 1, name, mark, count, _WHOLE):
            raise self._loss()

    def read(self, wanted: Mapping[str, NDArray[np.void]]) -> list[list[bytes | None]]:
        """Fetches the values of some fields of each version, in one round trip."""
        with self._reporting():
            batch = self._client.pipeline(transaction=False)
            for version, fields in wanted.items():
                batch.hmget(_name(version), [*fields.tolist(), _WHOLE])
            answers: list[list[bytes | None]] = batch.execute()
            if any(answer.pop() is None for answer in answers):
                if self.lost.isdisjoint(wanted):
                    self._check_for_loss()
                raise self._loss()
        return answers

    def _maintain(self) -> None:
        with suppress(StorageError), self._reporting():  # The next turn tries again.
            self._check_for_loss()
            if time.monotonic() > self._renewed + LIFE_SECONDS / 10:
                batch = self._client.pipeline(transaction=False)
                for version in self._versions():
                    batch.expire(_name(version), LIFE_SECONDS)
                batch.execute()
                self._renewed = time.monotonic()

    def _check_for_loss(self) -> None:
        with self._looking:  # So that a late answer cannot undo a refill.
            versions = self._versions()
            places = self._client.eval(_NOT_WHOLE, len(versions), *map(_name, versions), _WHOLE)
            if places and not self.lost:
                log.warning("%s", self._loss())
            self.lost = frozenset(versions[place] for place in places)

    def _versions(self) -> list[str]:
        with self._lock:
            return list(self._held)

    def _loss(self) -> StorageError:
        return StoreDownError(
            f"{self._where} has lost rows, which the next refresh writes again; unless it was "
            "flushed or restarted, give it more memory and `maxmemory-policy noeviction`"
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        errors = self._errors
        try:
            yield
        except StorageError:
            raise
        except (errors.RedisError, OSError) as error:
            away = errors.ConnectionError, errors.TimeoutError, errors.ReadOnlyError
            passes = isinstance(error, away) and not isinstance(error, errors.AuthenticationError)
            # The library's message for a failed command repeats its arguments.
            reason = str(error).rpartition("caused error: ")[2][:200]
            kind = StoreDownError if passes else StorageError
            raise kind(f"cannot use {self._where}: {reason}") from None


def _repeat(method: WeakMethod[Callable[[], None]], idle: threading.Event) -> None:
    """Calls a method again and again, until `idle` is set or nobody else has its object."""
    while not idle.wait(LOOK_SECONDS) and (call := method()):
        call()
        del call


def _commands(rows: Iterable[Rows]) -> Iterator[list[bytes]]:
    """Fields and values in turn, as many at a time as one command should carry."""
    for table, keys, data in rows:
        if data is None:
            continue
        values = np.ascontiguousarray(data).view(f"V{data.shape[1]}").ravel()
        step = _BYTES_A_COMMAND // (data.shape[1] + _FIELD.itemsize) + 1
        for start in range(0, len(keys), step):
            fields = fields_of(table, keys[start : start + step]).tolist()
            pairs = zip(fields, values[start : start + step].tolist(), strict=True)
            yield [item for pair in pairs for item in pair]


def _name(version: str) -> str:
    return f"longtail:1:{version}"
