"""A server's settings, and the bundles that it holds."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from longtail.errors import InvalidValueError
from longtail.serving.stores.tiers import Storage
from longtail.table import checks

_FEWEST_BODIES = 16  # Of the largest size, that the budget has room for.
_ARGUMENT = re.compile(r"(?:(\w[\w.-]*)=)?(.+?)(?:@([0-9]{1,18}))?", re.ASCII | re.DOTALL)


class NamedBundle(NamedTuple):
    """A bundle under a name. With a `version` it is pinned, and otherwise followed."""

    path: str
    name: str = "model"
    version: int | None = None

    @classmethod
    def parse(cls, argument: str) -> Self:
        """`[NAME=]BUNDLE[@VERSION]`, unless the whole of it names a folder."""
        match = _ARGUMENT.fullmatch(argument)
        if match is None or os.path.isdir(argument):
            return cls(argument)
        name, path, version = match.groups()
        return cls(path, name or "model", int(version) if version else None)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """docs/serving.md describes each. A port of 0 is any free one."""

    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 8001
    processes: int = 1
    workers: int | None = None
    batch_rows: int = 64
    max_body_bytes: int = 16 << 20
    max_rows: int = 10_000
    max_queue: int = 1024
    max_inflight_bytes: int | None = None
    wait: bool = False
    ignore: frozenset[str] = frozenset()
    storage: Storage = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def __post_init__(self) -> None:
        for name in ("port", "grpc_port"):
            checks.integer(_flag(name), getattr(self, name), 0, 65_535)
        checks.integer("--processes", self.processes, 1, 1024)
        if self.workers is not None:
            checks.integer("--workers", self.workers, 1, 1024)
        for name in ("batch_rows", "max_body_bytes", "max_rows", "max_queue"):
            checks.integer(_flag(name), getattr(self, name), 1, 2**31 - 1)
        if not self.grpc_processes:
            raise InvalidValueError(
                f"--max-inflight-bytes is {self.inflight_bytes:,}, but must be at least "
                f"{_FEWEST_BODIES} times --max-body-bytes, which is {self.max_body_bytes:,}; "
                "change either"
            )
        if self.processes > 1 and self.storage is not None:
            raise InvalidValueError(
                "processes share only rows that are all in memory; leave out --processes, or else "
                "--memory, --spill, --redis and --tier"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidValueError("TLS needs both --tls-cert and --tls-key")
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise InvalidValueError("the token must be one word of printable ASCII, and not empty")

    @property
    def inflight_bytes(self) -> int:
        if self.max_inflight_bytes is None:
            return max(512 << 20, _FEWEST_BODIES * max(self.processes, 2) * self.max_body_bytes)
        return self.max_inflight_bytes

    @property
    def grpc_processes(self) -> int:
        """How many of the processes the budget lets take gRPC's messages."""
        return min(self.processes, self.inflight_bytes // (_FEWEST_BODIES * self.max_body_bytes))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
