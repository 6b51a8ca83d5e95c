"""`longtail serve`."""

import gc
import logging
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longtail.cli.flags import CacheWays, Cpus
from longtail.cpus import confine

_TOKEN = "LONGTAIL_TOKEN"
_SWITCH_SECONDS = 0.00002  # Or a request could wait 5 ms, several times, for a delta's Python.


def serve(
    bundles: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]BUNDLE[@VERSION]...",
            help="Each is followed live, unless a VERSION pins it. NAME defaults to `model`.",
        ),
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="For REST. 0 takes any free port.")] = 8000,
    grpc_port: Annotated[int | None, Option(help="For gRPC. [default: the next port]")] = None,
    processes: Annotated[
        int | None, Option(help="They share one copy of the rows. [default: one for each core]")
    ] = None,
    workers: Annotated[
        int | None,
        Option(help="Threads that score, in each process. [default: one for each core, up to 8]"),
    ] = None,
    batch_rows: Annotated[int, Option(help="Join waiting requests up to this many rows.")] = 64,
    max_body_bytes: Annotated[int, Option(help="A larger request gets 413.")] = 16 << 20,
    max_rows: Annotated[int, Option(help="A request with more gets 400.")] = 10_000,
    max_queue: Annotated[int, Option(help="With this many waiting, a request gets 503.")] = 1024,
    max_inflight_bytes: Annotated[
        int | None,
        Option(
            help="Memory for all requests together. Beyond it, 503. "
            "[default: 256 MiB a process, and at least 512]"
        ),
    ] = None,
    wait: Annotated[
        bool, Option("--wait", help="Wait, live but not ready, for a BUNDLE that does not exist.")
    ] = False,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Accept this column though no model reads it. Repeatable."),
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="For each bundle's rows. The rest go to --spill or --redis."),
    ] = None,
    spill: Annotated[
        str | None, Option(metavar="FOLDER", help="Keep rows in a scratch file here.")
    ] = None,
    redis: Annotated[
        str | None,
        Option(metavar="URL", help="Keep rows in Redis or Valkey, shared with other servers."),
    ] = None,
    tier: Annotated[
        list[str] | None,
        Option(
            metavar="KIND,KEY=VALUE...",
            help="Any other stack, from the top: mapped,path=/pmem,limit=64GiB. Repeatable.",
        ),
    ] = None,
    token_file: Annotated[
        Path | None, Option(metavar="FILE", help=f"Require this bearer token. Or set {_TOKEN}.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="A PEM certificate.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    cpus: Cpus = None,
    cache_ways: CacheWays = None,
) -> None:
    """Serve bundles over REST and gRPC, and follow their new versions."""
    confine(cpus, cache_ways)

    from longtail.serving.server.limits import ask_for_descriptors
    from longtail.serving.server.listeners import Server
    from longtail.serving.server.options import NamedBundle, ServerOptions
    from longtail.serving.server.team import default_processes
    from longtail.serving.stores.tiers import storage_from_flags
    from longtail.signals import StopRequest

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("longtail").setLevel(logging.INFO)
    storage = storage_from_flags(memory, spill, redis, tier or ())
    token = token_file.read_text("latin-1") if token_file else os.environ.get(_TOKEN)
    options = ServerOptions(
        host=host,
        port=port,
        grpc_port=(port and port + 1) if grpc_port is None else grpc_port,
        processes=default_processes(storage) if processes is None else processes,
        workers=workers,
        batch_rows=batch_rows,
        max_body_bytes=max_body_bytes,
        max_rows=max_rows,
        max_queue=max_queue,
        max_inflight_bytes=max_inflight_bytes,
        wait=wait,
        ignore=frozenset(ignore or ()),
        storage=storage,
        token=token and token.strip(),
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
    served = [NamedBundle.parse(argument) for argument in bundles]
    ask_for_descriptors()
    sys.setswitchinterval(_SWITCH_SECONDS)
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # While it waits or loads.
    with ExitStack() as until_drained, Server(served, options) as server:
        gc.freeze()  # Or else each full collection stalls every request to walk the libraries.
        stop = until_drained.enter_context(StopRequest())
        print(f"Ready: REST at {server.url}, gRPC at {server.grpc_address}", flush=True)
        while stop.number is None:
            time.sleep(0.1)
