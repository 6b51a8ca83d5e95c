"""Whole commands, from raw text to a finished model, beside Vowpal Wabbit and LightGBM.

Arguments: models, public sets (for the default model), `vw` and `lightgbm`, which each make one
pass, and `defaults`, which has no flags and stops by itself. LONGTAIL_BENCH_BEFORE names the
`longtail` command of another build to compare with. LONGTAIL_BENCH_ROWS and LONGTAIL_BENCH_ROUNDS
change the job's size and how often each is run, and the files are made once, in
LONGTAIL_BENCH_DATA if that is set.
"""

import functools
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks import public
from benchmarks.harness import BEFORE, interleave, print_table
from benchmarks.input import TYPES, log_file, some_rows
from longtail.data.formats.options import CRITEO_IDS, CRITEO_NUMBERS
from longtail.evaluation.evaluator import BinaryMetrics

MODELS = ("defaults", "deepfm", "lr", "mmoe", "dcnv2", "din")
ROWS = int(os.environ.get("LONGTAIL_BENCH_ROWS", 2_000_000))
ROUNDS = int(os.environ.get("LONGTAIL_BENCH_ROUNDS", 3))
GOAL = 0.69  # Of validation AUC on the simulated log.
TEST_ROWS = 100_000
BARE = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
VW = (sys.executable, "-m", "vowpalwabbit", "--quiet")

# LightGBM's own loader takes no ids as text, so its command has to number them first.
LIGHTGBM = """
import sys, lightgbm, pyarrow as pa, pyarrow.csv as csv
names = sys.argv[4:]
types = dict.fromkeys(names[14:], pa.dictionary(pa.int32(), pa.string()))
options = csv.ReadOptions(column_names=names), csv.ParseOptions(delimiter="\\t")
read = lambda path: csv.read_csv(path, *options, csv.ConvertOptions(column_types=types)).to_pandas()
if sys.argv[1] == "train":
    rows = read(sys.argv[2])
    data = lightgbm.Dataset(rows[names[1:]], rows["label"])
    lightgbm.train({"objective": "binary", "verbose": -1}, data).save_model(sys.argv[3])
else:
    print(*lightgbm.Booster(model_file=sys.argv[3]).predict(read(sys.argv[2])[names[1:]]))
"""


class Contender(NamedTuple):
    """Only `train` is timed. `auc` then measures its model on the test rows."""

    train: Callable[[], object]
    auc: Callable[[], float]
    seconds_to_goal: Callable[[], float | None] = lambda: None


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def auc_of(scores: str, test: pa.Table) -> float:
    with BinaryMetrics() as metrics:
        metrics.add(np.array(scores.split(), np.float32), test["label"].to_numpy())
        return metrics.result().auc


def longtail(command: str, flags: list[object], label: str, test: object, out: Path) -> Contender:
    started = []

    def train() -> None:
        shutil.rmtree(out, ignore_errors=True)
        started.append(time.time())
        run(command, "train", *flags, "--label", label, "--out", out)

    def auc() -> float:
        return json.loads(run(command, "evaluate", out, test, "--json"))["metrics"][label]["auc"]

    def seconds_to_goal() -> float | None:
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        checks = (line for line in lines if line["kind"] == "valid")
        times = (line["time"] for line in checks if line["metrics"][label]["auc"] >= GOAL)
        return next((one - started[-1] for one in times), None)

    return (
        Contender(train, auc, seconds_to_goal)
        if "--format=criteo" in flags
        else Contender(train, auc)
    )


def job(name: str, log: Path, test: Path) -> tuple[list[object], str, object] | None:
    """The flags, the label and the test file for a model or a public set."""
    if name in MODELS and name != "din":  # Criteo's layout has no history.
        flags = [] if name == "defaults" else ["--epochs=1", "--model", name]
        return [log, "--format=criteo", *flags], "label", test
    model, name = ("din", "amazon_beauty") if name == "din" else ("deepfm", name)
    if not public.at_hand(name):
        return None
    paths, options = public.files(name), public.SETS[name]
    others = [*options["labels"][1:], *options.get("ignore", ())]
    flags = [paths["train"], "--epochs=1", "--model", model]
    flags += ["--format", options.get("format", "auto")]
    return [*flags, *(f"--ignore={one}" for one in others)], options["labels"][0], paths["test"]


def in_vw_format(path: Path) -> Path:
    """Numbers go in by their logarithm's bucket, as is usual for this data."""
    if (made := path.with_suffix(".vw")).exists():
        return made
    options = pyarrow.csv.ReadOptions(column_names=list(TYPES), block_size=64 << 20)
    types = pyarrow.csv.ConvertOptions(column_types=TYPES, strings_can_be_null=True)
    blocks = pyarrow.csv.open_csv(path, options, pyarrow.csv.ParseOptions(delimiter="\t"), types)
    with (draft := made.with_suffix(".tmp")).open("wb") as file:
        for rows in blocks:
            buckets = [pc.floor(pc.multiply(pc.log1p(rows[n]), 4)) for n in CRITEO_NUMBERS]
            cells = [*(one.cast(pa.string()) for one in buckets), *map(rows.column, CRITEO_IDS)]
            named = [pc.binary_join_element_wise(f"{i}", x, "=") for i, x in enumerate(cells)]
            label = pc.if_else(pc.equal(rows["label"], 1), "1 |", "-1 |")
            lines = pc.binary_join_element_wise(label, *named, " ", null_handling="skip")
            pyarrow.csv.write_csv(pa.table([lines], ["line"]), file, BARE)
    return draft.rename(made)


def peers(
    wanted: list[str], log: Path, test_file: Path, test: pa.Table, out: Path
) -> dict[str, Contender]:
    found, model = {}, out / "vw"
    if "vw" in wanted and importlib.util.find_spec("vowpalwabbit"):
        rows, scored = in_vw_format(log), ("-t", "-d", in_vw_format(test_file), "-p", "/dev/stdout")
        options = ("--loss_function", "logistic", "-b", 24, "-l", 0.1, "-f", model)
        found["Vowpal Wabbit"] = Contender(
            functools.partial(run, *VW, "-d", rows, *options),
            lambda: auc_of(run(*VW, "-i", model, *scored), test),
        )
    script, rest = (sys.executable, "-c", LIGHTGBM), (out / "lightgbm", *TYPES)
    if "lightgbm" in wanted:
        found["LightGBM"] = Contender(
            functools.partial(run, *script, "train", log, *rest),
            lambda: auc_of(run(*script, "score", test_file, *rest), test),
        )
    return found


def main(folder: Path, out: Path) -> None:
    wanted = sys.argv[1:] or [*MODELS, *public.SETS, "vw", "lightgbm"]
    log, test_file = log_file(folder, ROWS), folder / "criteo-test.tsv"
    test = some_rows(np.random.default_rng(2**32), TEST_ROWS)
    pyarrow.csv.write_csv(test, test_file, BARE)
    builds = {"": str(Path(sys.executable).with_name("longtail"))}
    if BEFORE:
        builds[", before"] = BEFORE
    contenders = peers(wanted, log, test_file, test, out)
    for name in (name for name in (*MODELS, *public.SETS) if name in wanted):
        for suffix, command in builds.items() if (found := job(name, log, test_file)) else ():
            contenders[name + suffix] = longtail(command, *found, out / (name + suffix))
    calls = {name: lambda _, one=one: one.train() for name, one in contenders.items()}
    ms = interleave(calls, ROUNDS, 1, average=statistics.mean)
    rows = []
    for name, contender in contenders.items():
        gain = f"{ms[f'{name}, before'] / ms[name]:.2f}x" if f"{name}, before" in ms else ""
        soon = f"{seconds:.1f}" if (seconds := contender.seconds_to_goal()) else ""
        rows.append([name, f"{ms[name] / 1000:.1f}", f"{contender.auc():.4f}", soon, gain])
    title = f"Training on {ROWS:,} rows, the mean of {ROUNDS}"
    print_table(title, ["", "Seconds", "Test AUC", f"Seconds to {GOAL}", "Beside before"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(os.environ.get("LONGTAIL_BENCH_DATA") or scratch), Path(scratch))
