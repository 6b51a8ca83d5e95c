"""The server and `predict`, with DeepFM on Criteo's features, beside any other release.

    python -m benchmarks.server [http] [deltas] [file] [--keep FOLDER]

LONGTAIL_BENCH_BEFORE names another release's `longtail`, which trains on the same rows.
With --keep, the logs, runs and bundles are made only if FOLDER does not have them yet.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import longtail as lt
from benchmarks import serving, traffic
from benchmarks.harness import BEFORE, print_table
from benchmarks.serving import IDS, USER
from benchmarks.workloads import BATCH

USERS, ITEMS = 200_000, 50_000
CANDIDATES = (1, 100, 500)
ROUNDS, SPELL_SECONDS, BUSY = 6, 0.25, 4
DELTAS, DELTA_ROUNDS, RATE = 30, 6, 300
FORMS = {"Binary tensors": traffic.binary_request, "`/predict`": traffic.rows_request}
JOINED = "--label label --join users.parquet --join items.parquet"

Columns = dict[str, list[Any]]


def run(folder: Path, line: str, command: list[str] = traffic.LONGTAIL) -> None:
    subprocess.run([*command, *line.split()], cwd=folder, check=True, capture_output=True)


def events(random: np.random.Generator, rows: int) -> pa.Table:
    users, items = (random.zipf(1.05, rows) % count for count in (USERS, ITEMS))
    clicks = random.random(rows) < 0.15 + 0.2 * (items % 2)
    return pa.table({"label": clicks, "user_id": users, "item_id": items})


def prepare(folder: Path, beside: list[str]) -> None:
    """Makes `bundle`; `joined`, with the same columns in two side tables; and `other`."""
    if not (folder / "bundle").exists():
        serving.prepare(folder)
    if not (folder / "joined").exists():
        log = pq.read_table(folder / "train.parquet")
        for owner, count, names in [("user", USERS, USER), ("item", ITEMS, IDS[13:])]:
            side = log[:count].select(names).append_column(f"{owner}_id", pa.array(range(count)))
            pq.write_table(side, folder / f"{owner}s.parquet")
        pq.write_table(events(np.random.default_rng(0), len(log)), folder / "events.parquet")
        run(folder, f"train events.parquet {JOINED} --epochs 1 --config run.toml --out joined-run")
        run(folder, "export joined-run --out joined")
    if beside and not (folder / "other").exists():
        flags = "--label label --epochs 1 --config run.toml --out other-run"
        run(folder, f"train train.parquet {flags}", beside)
        run(folder, "export other-run --out other", beside)


def requests(folder: Path, candidates: int, count: int = 1000) -> list[tuple[Columns, Columns]]:
    """Users, each with candidates from all over the catalogue: as columns, and as ids alone."""
    random, asked = np.random.default_rng(1), []
    users, items = (pq.read_table(folder / f"{name}.parquet") for name in ("users", "items"))
    for _ in range(count):
        columns = users.take(random.choice(USERS, 1)).to_pydict()
        columns |= items.take(random.choice(ITEMS, candidates, replace=False)).to_pydict()
        asked.append((columns, {name: columns.pop(name) for name in ("user_id", "item_id")}))
    return asked


def over_http(folder: Path, beside: list[str]) -> None:
    """The other release is sent all columns, also where this one is sent only ids."""
    with ExitStack() as stack:
        servers = {
            "all": traffic.serving(folder / "bundle"),
            "ids": traffic.serving(folder / "joined"),
        }
        servers |= {"other": traffic.serving(folder / "other", command=beside)} if beside else {}
        ports = {name: stack.enter_context(server).port for name, server in servers.items()}
        table = []
        for candidates in CANDIDATES:
            whole, ids = zip(
                *requests(folder, candidates, 1000 if candidates < 500 else 200), strict=True
            )
            for form, make in FORMS.items():
                bodies = {"all": list(map(make, whole)), "ids": list(map(make, ids))}
                figures = _in_turns(ports, bodies | {"other": bodies["all"]})
                for sent in ("all", "ids"):
                    (ms, rate), theirs = figures[sent], figures.get("other")
                    table.append([candidates, form, sent, f"{ms:.2f}", f"{rate:,.0f}"])
                    if theirs:
                        table[-1] += [f"{theirs[0]:.2f}", f"{theirs[1]:,.0f}"]
                        table[-1] += [f"{theirs[0] / ms:.1f}x", f"{rate / theirs[1]:.1f}x"]
    header = ["candidates", "form", "columns", "ms", "requests/s"]
    header += ["other's ms", "other's requests/s", "by ms", "by requests/s"] if beside else []
    print_table(f"One user over HTTP: ms on one connection, requests/s on {BUSY}", header, table)


def _in_turns(
    ports: dict[str, int], bodies: dict[str, list[bytes]]
) -> dict[str, tuple[float, float]]:
    """Each server's median time alone, and its median rate when busy."""
    lines, times, rates = {}, defaultdict(list), defaultdict(list)
    for name, port in ports.items():
        lines[name] = [traffic.Connection(port) for _ in range(BUSY)]
        # A live server has met its items before, in each process.
        for body, line in itertools.product(
            bodies[name][: None if name == "ids" else 50], lines[name]
        ):
            line(body)
    for lap, name in itertools.product(range(ROUNDS), ports):
        start = lap * len(bodies[name]) // ROUNDS
        asked = bodies[name][start:] + bodies[name][:start]
        rates[name].append(traffic.flood(lines[name], asked[::-1], SPELL_SECONDS))
        times[name] += traffic.drive(lines[name][:1], asked, SPELL_SECONDS)
    return {name: (np.median(times[name]), np.median(rates[name])) for name in ports}


def publish(folder: Path) -> None:
    """Has a trainer that follows a folder publish a delta for each new file, into `live`."""
    inbox, random = folder / "inbox", np.random.default_rng(2)
    inbox.mkdir()
    flags = f"{JOINED} --warm-start joined-run --out live-run --follow --publish live"
    flags += " --publish-every 0 --publish-anyway"
    with traffic.running(
        "train", inbox, *flags.split(), cwd=folder, stderr=subprocess.DEVNULL
    ) as trainer:
        for number in range(1, DELTAS + 2):
            pq.write_table(events(random, BATCH), draft := folder / f"{number}.parquet")
            draft.rename(inbox / draft.name)
            while len(list(folder.glob("live/v*/manifest.json"))) < number:
                assert trainer.poll() is None, "the trainer has failed"
                time.sleep(0.05)


def deltas(folder: Path, beside: list[str]) -> None:
    """A trainer's deltas come as from another machine: one each second, in every other spell."""
    if not (folder / "live").exists():
        publish(folder)
    first, *later = sorted(folder.glob("live/v*"))[: DELTAS + 1]
    asked = requests(folder, 100, 200)
    bodies = list(enumerate(traffic.rows_request(ids) for _, ids in asked))
    times, answers, memory, seconds = defaultdict(list), [], [], DELTAS // DELTA_ROUNDS

    def sender(port: int) -> Any:
        send = traffic.Connection(port)
        return lambda one: answers.append((one[0], send(one[1])))

    def ship(count: int) -> None:
        for _ in range(count):
            time.sleep(0.5)
            (staged / later[0].name).rename(mirror / later.pop(0).name)
            time.sleep(0.5)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        staged = shutil.copytree(folder / "live", Path(scratch, "staged"))
        mirror = Path(scratch, "mirror")
        shutil.copytree(staged, mirror, ignore=shutil.ignore_patterns("v0*"))
        (staged / first.name).rename(mirror / first.name)
        with traffic.serving(mirror) as server:
            senders = [sender(server.port) for _ in range(BUSY)]
            traffic.drive(senders, bodies, 2, RATE)
            for _, spell in itertools.product(
                range(DELTA_ROUNDS), ("Quiet", "A delta each second")
            ):
                shipping = pool.submit(ship, 0 if spell == "Quiet" else seconds)
                times[spell] += traffic.drive(senders, bodies, seconds, RATE)
                shipping.result()
                memory.append(server.memory())
    quiet = np.percentile(times["Quiet"], 99)
    table = [
        [
            spell,
            f"{len(some):,}",
            *serving.percentiles(some),
            f"{np.percentile(some, 99) / quiet:.2f}x",
        ]
        for spell, some in times.items()
    ]
    header = ["", "requests, none failed", "p50 ms", "p99 ms", "p99 to quiet"]
    print_table(f"100 candidates as ids, at {RATE} requests/s", header, table)
    print("\nMiB after each spell with deltas:", *(f"{one:.0f}" for one in memory[1::2]))
    _compare(folder / "live", [whole | ids for whole, ids in asked], answers)


def _compare(bundle: Path, asked: list[Columns], answers: list[tuple[int, bytes]]) -> None:
    """Holds each answer against a predictor that has only ever had that version."""
    by_version, worst = defaultdict(lambda: defaultdict(list)), 0.0
    for number, text in answers:
        answer = json.loads(text)
        by_version[answer["version"]][number].append(answer["outputs"]["label"])
    for version, given in by_version.items():
        with lt.Predictor(bundle, version=version) as predictor:
            for number, scores in given.items():
                worst = max(worst, np.abs(predictor.predict(asked[number])["label"] - scores).max())
    print(f"{len(answers):,} answers from {len(by_version)} versions are within {worst:.1e}")


def over_file(folder: Path, beside: list[str]) -> None:
    log, table = pq.read_table(folder / "train.parquet"), []
    commands = {"bundle": traffic.LONGTAIL} | ({"other": beside} if beside else {})
    for copies in (1, 5):
        with tempfile.TemporaryDirectory() as scratch:
            data, out = Path(scratch, "log.csv"), Path(scratch, "scores.csv")
            pyarrow.csv.write_csv(pa.concat_tables([log] * copies), data)
            for name, command in commands.items():
                start = time.perf_counter()
                with traffic.running(
                    "predict", folder / name, data, "--out", out, command=command
                ) as process:
                    peak = _peak(process)
                seconds = time.perf_counter() - start
                table.append([f"{copies * len(log):,}", name, f"{seconds:.1f}", f"{peak:,.0f}"])
    print_table("`predict`, from CSV to CSV", ["rows", "", "seconds", "peak MiB"], table)


def _peak(process: subprocess.Popen[str]) -> float:
    """Waits for its end. Its usage would count this process's memory too."""
    peak = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
        peak = int(status[0]) if status else peak
        time.sleep(0.02)
    assert process.returncode == 0
    return peak / 1024


def main() -> None:
    parts = {"http": over_http, "deltas": deltas, "file": over_file}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--keep", type=Path)
    arguments, beside = parser.parse_args(), [BEFORE] if BEFORE else []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        prepare(folder, beside)
        for name in arguments.parts:
            parts[name](folder, beside)


if __name__ == "__main__":
    main()
