"""Ray: joining a cluster or starting a private one, and its actors."""

import contextlib
import functools
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longtail.distributed.servers.actors import LostError
from longtail.errors import LongtailError, StateError

LOCAL = "local"

_RESENDS, _STARTS = 3, 3
_CONNECT_SECONDS = 10
_TOKEN = secrets.token_hex(32)  # One for the life of the process, since Ray reads it only once.
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_PRIVATE = {
    "include_dashboard": False,
    "_node_ip_address": "127.0.0.1",
    "num_cpus": min(os.cpu_count() or 1, 8),  # Only how many processes start at a time.
    "num_gpus": 0,
    "resources": {"TPU": 0},  # Or on a machine with one, Ray asks a metadata server about it.
}


def library() -> Any:
    try:
        import ray
    except ImportError:
        raise StateError("--ray needs Ray: pip install ray") from None
    return ray


@contextlib.contextmanager
def connected(address: str, threads: int = 1) -> Iterator["RayCluster"]:
    """Joins the cluster at HOST:PORT or "auto", or for "local" starts one that lasts the block.

    If this process has joined a cluster already, it is that one, and it is left running.

    Args:
        threads: for each actor. Except locally, Ray sets as many CPUs aside for it.
    """
    ray = library()
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            home = stack.enter_context(_private_home()) if address == LOCAL else None
            stack.callback(ray.shutdown)
            with _own_signal_handler():
                _start(home) if home else _join(address)
        yield RayCluster(threads, cpus=0 if address == LOCAL else threads)


@dataclass(frozen=True)
class RayCluster:
    threads: int
    cpus: int

    def spawn(self, name: str, kind: type, *arguments: Any) -> "RayActor":
        options = _remote_host().options(num_cpus=self.cpus, scheduling_strategy="SPREAD")
        home = None if self.cpus else os.environ.get("HOME")
        actor = RayActor(name, options.remote(self.threads, home))
        actor.handle.make.remote(kind, arguments)
        return actor


@dataclass(frozen=True)
class RayActor:
    name: str
    handle: Any

    def call(self, method: str, *arguments: Any, repeatable: bool = False) -> Future[Any]:
        entry = self.handle.run_repeatably if repeatable else self.handle.run
        outcome: Future[Any] = Future()
        sent = entry.remote(method, arguments).future()
        sent.add_done_callback(functools.partial(self._settle, outcome))
        return outcome

    def stop(self) -> None:
        library().kill(self.handle)

    def _settle(self, outcome: Future[Any], sent: Future[Any]) -> None:
        errors = library().exceptions
        if (error := sent.exception()) is None:
            outcome.set_result(sent.result())
        elif isinstance(error, errors.RayTaskError):
            cause = error.cause
            outcome.set_exception(cause if isinstance(cause, LongtailError) else error)
        elif isinstance(error, errors.OutOfMemoryError):
            outcome.set_exception(LostError(f"{self.name} was ended for lack of memory"))
        elif isinstance(error, errors.RayError):
            outcome.set_exception(LostError(f"{self.name} has died ({type(error).__name__})"))
        else:
            outcome.set_exception(error)


@functools.cache
def _remote_host() -> Any:
    ray = library()

    class LongtailActor:
        """Holds any object. Arrays among a call's arguments are read-only views of Ray's store."""

        def __init__(self, threads: int, home: str | None) -> None:
            os.environ["OMP_NUM_THREADS"] = str(threads)
            if home:  # For the credentials of object stores, which a private home lacks.
                os.environ["HOME"] = home
            self._threads = threads
            self._held: Any = None

        def make(self, kind: type, arguments: tuple[Any, ...]) -> None:
            import torch

            torch.set_num_threads(self._threads)
            try:
                self._held = kind(*arguments)
            except Exception as error:  # Raised from a constructor, it would pass for a death.
                self._held = error

        def run(self, method: str, arguments: tuple[Any, ...]) -> Any:
            if self._held is None:
                raise StateError(
                    "a process on the Ray cluster cannot import what it needs; install the same "
                    "Longtail, and any package that defines the model, on every node"
                )
            if isinstance(self._held, Exception):
                raise self._held
            return getattr(self._held, method)(*arguments)

        @ray.method(max_task_retries=_RESENDS)  # type: ignore[untyped-decorator]
        def run_repeatably(self, method: str, arguments: tuple[Any, ...]) -> Any:
            return self.run(method, arguments)

    return ray.remote(LongtailActor)


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        library().init(address=address, **_QUIET)
    except (OSError, RuntimeError) as error:
        raise StateError(
            f"cannot join the Ray cluster at {address}: {str(error).strip().splitlines()[0]}; run "
            "this on one of its nodes, with the address that `ray start --head` printed, or pass "
            "--ray local"
        ) from None


def _start(home: str) -> None:
    """Starts a private cluster, and tries again if that times out."""
    # Ray gives its own processes only seconds to start, which on a busy machine is too little.
    from ray._private import ray_constants

    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(private_settings(home)))
        name = "ENABLE_RAY_CLUSTER"  # It was read from the environment as Ray was imported.
        stack.callback(setattr, ray_constants, name, getattr(ray_constants, name))
        setattr(ray_constants, name, False)
        for tries_left in reversed(range(_STARTS)):
            try:
                library().init(LOCAL, **_PRIVATE, **_QUIET)
                return
            except Exception as error:
                if not (tries_left and "timed out" in str(error)):
                    raise StateError(f"a local Ray cluster did not start: {error}") from error
                library().shutdown()


def private_settings(home: str) -> dict[str, str]:
    """Returns the environment in which Ray keeps to loopback, given a `_private_home`."""
    return {
        "HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it swaps 127.0.0.1 for a public address.
        "RAY_worker_niceness": "0",  # Or any other process on the machine would starve them.
    }


@contextlib.contextmanager
def _private_home() -> Iterator[str]:
    """Makes a temporary home folder for Ray, with an empty bootstrap config."""
    # Without that file, Ray asks the clouds' metadata servers where it is, usage stats or not.
    with tempfile.TemporaryDirectory(prefix="longtail-ray-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield home


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextlib.contextmanager
def _own_signal_handler() -> Iterator[None]:
    """Undoes Ray's taking over of SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
