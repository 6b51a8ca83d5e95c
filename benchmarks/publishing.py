"""What a real server serves while its trainer is fed well and badly. docs/publishing.md has it."""

import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks import public
from benchmarks.harness import print_table
from longtail.bundle.directory import Bundle

COLUMNS, LABEL = ["user_id", "video_id", "tab", "duration_ms", "time_ms"], "is_click"
COMMAND = [sys.executable, "-m", "longtail"]
FILE_ROWS, FILE_SECONDS = 2000, 0.4
FAULTS: dict[str, Callable[[pd.DataFrame], object]] = {
    "all zeros": lambda log: 0,
    "all ones": lambda log: 1,
    "flipped": lambda log: 1 - log[LABEL],
    "shuffled": lambda log: np.random.default_rng(0).permutation(log[LABEL]),
    "another column's": lambda log: log["video_id"] % 2,
}


@contextlib.contextmanager
def running(*arguments: object) -> Iterator[None]:
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Rig:
    """A bundle with its server, and the AUCs that it has served."""

    def __init__(self, home: Path, test: pd.DataFrame) -> None:
        self.home, self.test, self.port = home, test, free_port()
        self.aucs: dict[int, float] = {}

    def trainer(self, name: str, *flags: object) -> contextlib.AbstractContextManager[None]:
        (self.home / name).mkdir(exist_ok=True)
        given = ["--label", LABEL, "--out", self.home / f"{name}-run", *flags]
        return running("train", self.home / name, "--follow", "--publish", self.home / "b", *given)

    def add(self, name: str, rows: pd.DataFrame) -> None:
        rows.to_csv(draft := self.home / "draft", index=False)
        draft.rename(self.home / name / f"{time.time_ns()}.csv")

    def feed(self, name: str, log: pd.DataFrame, rest: float = 3) -> None:
        for start in range(0, len(log), FILE_ROWS):
            self.add(name, log[start : start + FILE_ROWS])
            self.watch(FILE_SECONDS)
        self.watch(rest)

    def watch(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            with contextlib.suppress(OSError):  # It is not ready yet.
                if self.scores(self.test[:1])[0] not in self.aucs:
                    version, scores = self.scores(self.test)
                    self.aucs[version] = roc_auc_score(self.test[LABEL], scores)
            time.sleep(0.1)

    def scores(self, rows: pd.DataFrame) -> tuple[int, list[float]]:
        body = json.dumps({"rows": rows[COLUMNS].to_dict("records")}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/predict", body) as reply:
            answer = json.load(reply)
        return answer["version"], answer["outputs"][LABEL]

    def held(self, name: str) -> int:
        return (self.home / f"{name}-run/metrics.jsonl").read_text().count('"kind": "held"')

    def delay(self, user: int) -> float:
        """The seconds until one new user's row moves that user's score."""
        rows, start = self.test.iloc[[0, 0]].assign(user_id=[user, -1]), time.monotonic()
        self.add("log", rows[:1])
        while np.ptp(self.scores(rows)[1]) < 1e-7:
            time.sleep(0.01)
        return time.monotonic() - start


def measure(rig: Rig, log: pd.DataFrame, later: pd.DataFrame) -> None:
    with rig.trainer("log"):
        rig.feed("log", log[:FILE_ROWS], rest=15)
        for _, day in log[FILE_ROWS:].groupby(log["time_ms"][FILE_ROWS:] // 86_400_000):
            rig.feed("log", day, rest=0)
        rig.watch(2)
        published, held = Bundle(rig.home / "b").latest(), rig.held("log")
        delays = [rig.watch(0.17 * n) or rig.delay(10**9 + n) for n in range(10)]
    print(f"Honest: {held} of {published + held} versions were held back")
    print(f"A row is served after {statistics.median(delays):.2f} s, at most {max(delays):.2f} s")
    good, rows = Bundle(rig.home / "b").latest(), []
    rig.watch(1)
    source = ("--warm-start", rig.home / "log-run")
    cases = {name: (later.assign(**{LABEL: f(later)}), source) for name, f in FAULTS.items()}
    cases["a cold run of 1,200 rows"] = later[:1200], ()
    cases["a diverged run"] = later, (*source, "--set", "optimizer.dense.lr=30")
    for number, (case, (broken, flags)) in enumerate(cases.items()):
        before, name = rig.aucs[good], f"case{number}"
        with rig.trainer(name, *flags):
            honest = later[: 10_000 if case in FAULTS else 0]
            rig.feed(name, pd.concat([honest, broken[len(honest) :]])[:FILE_ROWS], rest=15)
            rig.feed(name, pd.concat([honest, broken[len(honest) :]])[FILE_ROWS:])
        lowest, rig.aucs = min(a for v, a in rig.aucs.items() if v >= good), {good: before}
        rows.append([case, f"{before:.4f}", f"{lowest:.4f}", rig.held(name)])
        for words in ([good], ["--release"]):
            subprocess.run([*COMMAND, "rollback", rig.home / "b", *map(str, words)], check=True)
    print_table("Faults", ["fault", "served AUC", "its lowest", "held back"], rows)


def main() -> None:
    if not public.at_hand("kuairand"):
        return
    log, later, test = (
        pd.read_parquet(public.files("kuairand")[part], columns=[*COLUMNS, LABEL])
        for part in ("train", "valid", "test")
    )
    with tempfile.TemporaryDirectory() as home:
        rig = Rig(Path(home), test.sample(8000, random_state=0))
        ports = "--port", rig.port, "--grpc-port", free_port()
        with running("serve", rig.home / "b", "--wait", *ports):
            measure(rig, log.sort_values("time_ms"), later)


if __name__ == "__main__":
    main()
