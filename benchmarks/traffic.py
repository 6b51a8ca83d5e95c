"""A server in a process of its own, and clients that cost little beside it."""

import json
import re
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LONGTAIL = [sys.executable, "-m", "longtail"]


class Server(NamedTuple):
    port: int
    pid: int

    def memory(self) -> float:
        """The MiB of all its processes, with each shared page counted once."""
        others = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (self.pid, *others))
        return sum(int(re.search(r"Pss:\s+(\d+)", text)[1]) for text in texts) / 1024


@contextmanager
def running(
    *arguments: object, command: Sequence[str] = LONGTAIL, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([*command, *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def serving(*arguments: object, command: Sequence[str] = LONGTAIL) -> Iterator[Server]:
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with running("serve", *arguments, "--port", 0, command=command, **quiet) as process:
        yield Server(int(re.search(r":(\d+),", process.stdout.readline())[1]), process.pid)


def post(path: str, body: bytes, *headers: str) -> bytes:
    lines = [f"POST {path} HTTP/1.1", "host: localhost", f"content-length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def binary_request(columns: dict[str, list[Any]]) -> bytes:
    """As tritonclient sends it: text as BYTES, numbers as FP32."""
    inputs, tails = [], []
    for name, cells in columns.items():
        if text := isinstance(cells[0], str):
            tails.append(b"".join(struct.pack("<I", len(cell)) + cell.encode() for cell in cells))
        else:
            tails.append(np.array(cells, np.float32).tobytes())
        tensor = {"name": name, "shape": [len(cells)], "datatype": "BYTES" if text else "FP32"}
        inputs.append(tensor | {"parameters": {"binary_data_size": len(tails[-1])}})
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    length = f"inference-header-content-length: {len(head)}"
    return post("/v2/models/model/infer", b"".join([head, *tails]), length)


def rows_request(columns: dict[str, list[Any]]) -> bytes:
    several = max(map(len, columns.values())) > 1
    shared = {name: cells[0] for name, cells in columns.items() if several and len(cells) == 1}
    varying = {name: cells for name, cells in columns.items() if name not in shared}
    rows = [dict(zip(varying, row, strict=True)) for row in zip(*varying.values(), strict=True)]
    return post("/predict", json.dumps({"shared": shared, "rows": rows}).encode())


class Connection:
    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __del__(self) -> None:
        self._socket.close()

    def __call__(self, request: bytes) -> bytes:
        """The answer's body. Any status but 200 ends the benchmark."""
        self._socket.sendall(request)
        head, _, body = self._socket.recv(1 << 16).partition(b"\r\n\r\n")
        size = int(re.search(rb"content-length: (\d+)", head)[1])
        while len(body) < size:
            body += self._socket.recv(1 << 16)
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"a request failed: {head[:12]!r} {body!r}")
        return body


def drive(
    senders: Sequence[Callable[[Any], object]],
    requests: Sequence[Any],
    seconds: float,
    rate: float | None = None,
) -> list[float]:
    """Each request's milliseconds. A thread for each sender sends as soon as it has an answer.

    At a `rate`, requests keep to a timetable and are timed from it, so a stall counts in full.
    """
    start = time.perf_counter()

    def send(first: int) -> list[float]:
        times: list[float] = []
        while True:
            number = first + len(times) * len(senders)
            due = start + number / rate if rate else time.perf_counter()
            if due >= start + seconds:
                return times
            if rate:
                time.sleep(max(due - time.perf_counter(), 0))
            senders[first](requests[number % len(requests)])
            times.append(1000 * (time.perf_counter() - due))

    with ThreadPoolExecutor(len(senders)) as pool:
        return [one for times in pool.map(send, range(len(senders))) for one in times]
