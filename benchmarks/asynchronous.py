"""Asynchronous training on a local Ray cluster: lost updates, and AUC under faults.

`python -m benchmarks.asynchronous [updates] [frappe]`. Nothing here is timed.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import longtail as lt
from benchmarks import public
from benchmarks.harness import print_table
from longtail.distributed.servers.actors import Actor
from longtail.distributed.servers.client import Client
from longtail.distributed.servers.cluster import connected
from longtail.distributed.servers.server import ParameterServer
from longtail.distributed.servers.updates import Deltas, _read
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder
from longtail.table.shard import WHOLE

WORKERS, SERVERS = 4, 2
STEPS, IDS, IDS_PER_STEP = 200, 1000, 64
TIMEOUT = 1200
WAYS = ("gradient", "delta", "write-back")


def _counting() -> tuple[lt.nn.Embedding, lt.optim.SGD]:
    """Each update lowers a row by 1."""
    table = lt.Table(1, seed=0)
    table.upsert(np.arange(IDS), np.zeros((IDS, 1)))
    return lt.nn.Embedding(table), lt.optim.SGD([table], lr=1)


class _WriteBack(Deltas):
    """The baseline: a worker sends its new rows, and the last to arrive stand."""

    def take(self) -> Any:
        return [_read(self._tables[0], read[0].keys) for read in self._read]

    def give(self, taken: Any, repeated: int) -> None:
        self._tables[0].synced().upsert(taken.keys, taken.values, None, None)


class CountingServer(ParameterServer):
    def __init__(self) -> None:
        self.begin("gradient")

    def begin(self, way: str) -> None:
        model, optimizer = _counting()
        self._table = model.table
        super().__init__(model, [optimizer], WHOLE, "gradient" if way == "gradient" else "delta")
        if way == "write-back":
            self._protocol = _WriteBack(self._tables, 1)

    def applied(self) -> int:
        return -round(self._table.lookup(np.arange(IDS)).sum(dtype=np.float64))


class CountingWorker:
    def train(self, server: Actor, way: str, number: int, steps: int) -> int:
        """Returns how many updates it made. It pulls only after its own last push."""
        (model, optimizer), made = _counting(), 0
        client = Client(model, [server], TIMEOUT, "gradient" if way == "gradient" else "delta")
        if way == "write-back":
            client._protocol = _WriteBack(client._tables, 1)
        weights, rng = 1 / np.arange(1, IDS + 1), np.random.default_rng(number)
        for step in range(steps):
            keys = np.unique(rng.choice(IDS, IDS_PER_STEP, p=weights / weights.sum()))
            client.receive(client.pull([(model.table, keys)]))
            model(keys).sum().backward()
            if way != "gradient":
                optimizer.step()
            client.push(number, step)
            made += len(keys)
        client.flush()
        return made


def lost_updates(workers: int = WORKERS, steps: int = STEPS) -> dict[str, tuple[int, int]]:
    """For each way of updating, how many updates were made, and how many of them were lost."""
    results = {}
    with connected("local") as cluster:
        server = cluster.spawn("server", CountingServer)
        crew = [cluster.spawn(f"worker {n}", CountingWorker) for n in range(workers)]

        def run(way: str, steps: int) -> int:
            server.call("begin", way).result(TIMEOUT)
            calls = [one.call("train", server, way, n, steps) for n, one in enumerate(crew)]
            return sum(call.result(TIMEOUT) for call in calls)

        run("gradient", 1)  # So that none is still starting while another trains.
        for way in WAYS:
            made = run(way, steps)
            results[way] = made, made - server.call("applied").result(TIMEOUT)
        for actor in (server, *crew):
            actor.stop()
    return results


def updates() -> None:
    rows = [
        [way, f"{made:,}", f"{lost:,}", f"{lost / made:.1%}"]
        for way, (made, lost) in lost_updates().items()
    ]
    title = f"{WORKERS} workers, {STEPS:,} steps each, on {IDS:,} ids with Zipf's frequencies"
    print_table(title, ["update", "row updates", "lost", "share"], rows)


class Outcome(NamedTuple):
    """`items` has the lines of `metrics.jsonl` for finished work items."""

    auc: float
    samples: int
    items: list[dict[str, Any]]
    servers: dict[str, Any]
    log: str


def on_frappe(flags: Sequence[str] = (), *, faults: bool = False) -> Outcome:
    """With `faults`, worker 0 is slowed from the start, and worker 1 is killed in epoch 2."""
    files = public.files("frappe")
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        data = [files["train"], "--valid", files["valid"], "--label", "label", "--out", out]
        command = [sys.executable, "-m", "longtail", "train", *data, *flags]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        stack.enter_context(process), stack.callback(process.kill)
        assert process.stderr
        log, pids = "", {}
        for line in process.stderr:
            log += line
            if faults and (found := re.match(r"Worker (\d+) is process (\d+)", line)):
                pids.setdefault(int(found[1]), int(found[2]))
                if found[1] == "0":
                    stack.enter_context(_slowed(int(found[2])))
            if faults and line.startswith("epoch 2,") and pids[1]:
                os.kill(pids[1], signal.SIGKILL)
                pids[1] = 0
        if process.wait():
            raise RuntimeError(log)
        lines = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
        return Outcome(
            TrainedRun(out).evaluate([files["test"]]).metrics["label"].auc,
            RunFolder(out).read_result().samples,
            [line for line in lines if line["kind"] == "item"],
            next((line for line in lines if line["kind"] == "servers"), {}),
            log,
        )


def whole_epochs(outcome: Outcome) -> int:
    """How many epochs had every item finished, having checked that no other item was passed over.

    When a run stops early, each worker may still hold one.
    """
    done = [tuple(line["item"]) for line in outcome.items]
    last, each = max(epoch for epoch, _ in done), 1 + max(number for _, number in done)
    missing = {(epoch, n) for epoch in range(1, last) for n in range(each)} - set(done)
    if len(set(done)) < len(done) or len(missing) > WORKERS:
        raise RuntimeError(f"items were repeated, or these were passed over: {sorted(missing)}")
    return min((epoch for epoch, _ in missing), default=last) - 1


@contextlib.contextmanager
def _slowed(pid: int) -> Iterator[None]:
    """The process runs for a fifth of the time, until it or the block ends."""
    ended, process = threading.Event(), os.pidfd_open(pid)

    def pulse() -> None:
        with contextlib.suppress(ProcessLookupError):
            while not ended.wait(0.05):
                signal.pidfd_send_signal(process, signal.SIGSTOP)
                ended.wait(0.2)
                signal.pidfd_send_signal(process, signal.SIGCONT)

    (thread := threading.Thread(target=pulse)).start()
    try:
        yield
    finally:
        ended.set(), thread.join(), os.close(process)


RAY = ("--ray", "local", "--workers", str(WORKERS), "--servers", str(SERVERS))
CASES = {
    "one process": ((), False),
    "gradients": (RAY, False),
    "gradients, one worker killed and one slowed": (RAY, True),
    "deltas": ((*RAY, "--set", "ray.update=delta"), False),
}


def row(name: str) -> list[str]:
    flags, faults = CASES[name]
    outcome = on_frappe(flags, faults=faults)
    if not (counts := outcome.servers):
        return [name, f"{outcome.auc:.4f}", "", "", "", ""]
    taken = Counter(line["worker"] for line in outcome.items)
    return [
        name,
        f"{outcome.auc:.4f}",
        f"{counts['missed'] / counts['updates']:.1f} / {counts['most_missed']}",
        str(whole_epochs(outcome)),
        ", ".join(str(taken[worker]) for worker in range(WORKERS)),
        f"{counts['lost_inserts']:,}",
    ]


def frappe() -> None:
    if public.at_hand("frappe"):
        header = [
            "run",
            "test AUC",
            "updates missed, mean / most",
            "whole epochs",
            "items by worker",
            "lost inserts",
        ]
        title = f"DeepFM on Frappe, {WORKERS} workers and {SERVERS} servers"
        print_table(title, header, map(row, CASES))


def main() -> None:
    parts = {part.__name__: part for part in (updates, frappe)}
    names = sys.argv[1:] or list(parts)
    if unknown := set(names) - set(parts):
        sys.exit(f"no part is named {unknown.pop()!r}; choose from {', '.join(parts)}")
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
