"""A bundle's versions in Redis or Valkey: one hash for each, which never changes once it is whole.

The hash `longtail:1:VERSION_ID` has a field for each row that the version wrote: the table's number
as a uint32 and the key as an int64, both little-endian. The value is the row as the bundle stores
it. The field `whole` comes last. A hash expires ten minutes after its last reader has gone.
"""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.errors import InvalidValueError, StateError, StorageError
from longtail.serving.rows import Rows
from longtail.table.keys import KeyArray
from longtail.table.storage import Redis

LIFE_SECONDS = 600
CLAIM_SECONDS = 10
_TIMEOUT_SECONDS = 5
_BYTES_A_COMMAND = 256 << 10  # Redis serves nobody else while it runs one.
_WHOLE = "whole"
_FIELD = np.dtype([("table", "<u4"), ("key", "<i8")])
# The writer's mark is gone if the hash expired or was evicted while it was being filled.
_FINISH = """
if redis.call('HDEL', KEYS[1], ARGV[1]) == 0 then return 0 end
redis.call('HSET', KEYS[1], ARGV[2], '')
return 1
"""


def fields_of(tables: Any, keys: KeyArray) -> NDArray[np.void]:
    fields = np.empty(len(keys), _FIELD)
    fields["table"], fields["key"] = tables, keys
    return fields.view(f"V{_FIELD.itemsize}")


class Hashes:
    """Any threads may share it. Every failure of Redis is a `StorageError`."""

    def __init__(self, where: Redis) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise StateError("rows in Redis need its client: pip install redis") from None
        self._where, self._errors = where, (redis.RedisError, OSError)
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

    def hold(self, versions: Sequence[str]) -> None:
        """Keeps the versions from expiring, until `let_go`."""
        with self._lock:
            if not self._held:
                self._idle = threading.Event()
                threading.Thread(target=self._renew, args=[self._idle], daemon=True).start()
            self._held.update(versions)

    def let_go(self, versions: Sequence[str]) -> None:
        with self._lock:
            self._held -= Counter(versions)
            if not self._held:
                self._idle.set()
                self._client.connection_pool.disconnect()

    def write(self, version: str, rows: Iterable[Rows]) -> None:
        """Returns once the version is whole. Of a fleet, one server writes and the others wait."""
        name, mark = _name(version), f"writer {uuid.uuid4().hex}"
        claim = f"{name}:claim"
        with self._reporting():
            while not (
                self._client.expire(name, LIFE_SECONDS) and self._client.hexists(name, _WHOLE)
            ):
                # The claim only saves work: two writers would write the same.
                if not self._client.set(claim, mark, nx=True, ex=CLAIM_SECONDS):
                    time.sleep(0.01)
                    continue
                try:
                    return self._fill(name, claim, mark, rows)
                finally:
                    self._client.delete(claim)

    def _fill(self, name: str, claim: str, mark: str, rows: Iterable[Rows]) -> None:
        def send(*pairs: object) -> None:
            batch = self._client.pipeline().execute_command("HSET", name, *pairs)
            batch.expire(name, LIFE_SECONDS).expire(claim, CLAIM_SECONDS).execute()

        send(mark, "")
        for table, keys, data in rows:
            if data is None:
                continue
            values = np.ascontiguousarray(data).view(f"V{data.shape[1]}").ravel()
            step = _BYTES_A_COMMAND // (data.shape[1] + _FIELD.itemsize) + 1
            for start in range(0, len(keys), step):
                fields = fields_of(table, keys[start : start + step]).tolist()
                pairs = zip(fields, values[start : start + step].tolist(), strict=True)
                send(*(item for pair in pairs for item in pair))
        if not self._client.eval(_FINISH, 1, name, mark, _WHOLE):
            raise self._lost()

    def read(self, wanted: Mapping[str, NDArray[np.void]]) -> list[list[bytes | None]]:
        """For each version, its fields' values, in one round trip."""
        with self._reporting():
            batch = self._client.pipeline(transaction=False)
            for version, fields in wanted.items():
                batch.hmget(_name(version), [*fields.tolist(), _WHOLE])
            answers: list[list[bytes | None]] = batch.execute()
        if any(answer.pop() is None for answer in answers):
            raise self._lost()
        return answers

    def _renew(self, idle: threading.Event) -> None:
        while not idle.wait(LIFE_SECONDS / 10):
            with self._lock:
                versions = list(self._held)
            with suppress(*self._errors):  # The next turn tries again.
                batch = self._client.pipeline(transaction=False)
                for version in versions:
                    batch.expire(_name(version), LIFE_SECONDS)
                batch.execute()

    def _lost(self) -> StorageError:
        return StorageError(
            f"{self._where} has lost rows; give it enough memory and `maxmemory-policy "
            "noeviction`, then restart one server or publish a full version to refill it"
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except self._errors as error:
            # The library's message for a failed command repeats its arguments.
            reason = str(error).rpartition("caused error: ")[2][:200]
            raise StorageError(f"cannot use {self._where}: {reason}") from None


def _name(version: str) -> str:
    return f"longtail:1:{version}"
