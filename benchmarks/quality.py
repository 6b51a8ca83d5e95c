"""Test AUC with no settings, beside tuned logistic regression and LightGBM.

`python -m benchmarks.quality [public] [sizes]`. docs/quality.md gives the method and the results.
Finished runs are kept in build/quality; delete it to measure again.
"""

import functools
import hashlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from threadpoolctl import threadpool_limits

from benchmarks import baselines, public
from benchmarks.harness import print_table
from longtail.data.simulate import ClickSimulator

CACHE = Path(__file__).resolve().parents[1] / "build" / "quality"
SEEDS = (0, 1, 2)
# By job, the models with three seeds, and then those with one.
MODELS = {
    "kuairand": (["deepfm"], ["lr", "wdl", "dlrm", "dcn", "dcnv2", "masknet"]),
    "kuairand histories": (["deepfm"], ["din", "dien", "bst", "dssm"]),
    "kuairand tasks": (["mmoe"], ["simple_multitask", "ple", "dbmtl"]),
    "kuairand funnel": ([], ["esmm"]),
    "movietweetings": (["deepfm"], []),
    "frappe": (["deepfm"], []),
    "census": (["deepfm"], ["mmoe"]),
    "amazon_beauty": (["deepfm"], ["din"]),
    "criteo": (["deepfm"], []),
}
_KNOWN_BEFORE = ["user_id", "video_id", "tab", "duration_ms", "is_rand", "time_ms"]
_KUAIRAND: dict[str, dict[str, Any]] = {
    "": {"labels": ["is_click"]},
    "histories": {"labels": ["is_click"], "user": "user_id", "item": "video_id"},
    "tasks": {"labels": ["is_click", "long_view", "is_like"]},
    "funnel": {"labels": ["is_click", "long_view"]},
}
_SIZES = [
    (900_000, ""),
    (1_100_000, ""),
    (1_100_000, "--publish"),
    (10_000_000, "--epochs 1"),
    (10_000_000, ""),
]
_TEST_ROWS = 500_000


def cached(key: Sequence[object], compute: Callable[[], Any]) -> Any:
    path = CACHE / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        result = {"key": key, "result": compute()}
        CACHE.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(".partial")).write_text(json.dumps(result))
        partial.replace(path)
    return json.loads(path.read_text())["result"]


def data_of(job: str) -> tuple[dict[str, Any], str]:
    """A job's `[data]` section, and its test file."""
    name, _, variant = job.partition(" ")
    paths = public.files(name)
    if name != "kuairand":
        return public.data_section(name)["data"], paths["test"]
    sides = {"only": _KNOWN_BEFORE, "join": [paths["users"], paths["videos"]]}
    parts = {"train": paths["train"], "valid": paths["valid"]}
    return parts | sides | _KUAIRAND[variant], paths["test"]


def scores(job: str, model: str, seed: int) -> dict[str, dict[str, float]]:
    """By label: the test file's AUC and log loss, and the validation file's calibration."""

    def train() -> dict[str, dict[str, float | None]]:
        data, test = data_of(job)
        run, result = public.trained({"data": data, "seed": seed, "model": {"name": model}})
        valid = result.valid.metrics
        return {
            label: {"auc": m.auc, "logloss": m.logloss, "calibration": valid[label].calibration}
            for label, m in run.evaluate([test]).metrics.items()
        }

    found: dict[str, dict[str, float]] = cached([job, model, seed], train)
    return found


@functools.lru_cache(1)
def _encoded(job: str) -> baselines.Encoded:
    return baselines.Encoded(*data_of(job))


def peers(job: str, label: str) -> list[list[float]]:
    """The test AUC and log loss of logistic regression, and then of LightGBM."""
    columns = job if "histories" in job else job.split()[0]
    return [
        cached([columns, label, fit.__name__], lambda fit=fit: fit(_encoded(job), label))
        for fit in (baselines.logistic_regression, baselines.boosted_trees)
    ]


def _rows(job: str, model: str, seeds: Sequence[int]) -> Iterator[list[str]]:
    runs = [scores(job, model, seed) for seed in seeds]
    for label in runs[0]:
        aucs = [run[label]["auc"] for run in runs]
        mean = {key: statistics.mean(run[label][key] for run in runs) for key in runs[0][label]}
        yield [
            *(job, f"`{label}`", f"`{model}`", f"{mean['auc']:.4f} / {mean['logloss']:.4f}"),
            f"{max(aucs) - min(aucs):.4f}" if len(aucs) > 1 else "",
            f"{mean['calibration']:.3f}",
            *("{:.4f} / {:.4f}".format(*peer) for peer in peers(job, label)),
        ]


def on_public_data() -> None:
    rows = [
        row
        for job, groups in MODELS.items()
        if public.at_hand(job.split()[0])
        for models, seeds in zip(groups, (SEEDS, SEEDS[:1]), strict=True)
        for model in models
        for row in _rows(job, model, seeds)
    ]
    header = ["set", "label", "model", "AUC / log loss", "range", "calibration", "LR", "LightGBM"]
    print_table("Default settings", header, rows)


def _simulated(rows: int, flag: str) -> list[str]:
    world = ClickSimulator()
    with tempfile.TemporaryDirectory() as folder:
        test, log = f"{folder}/test.parquet", f"{folder}/log.parquet"
        pq.write_table(world.draw(_TEST_ROWS)[0], test)
        pq.write_table(world.draw(rows)[0], log)
        settings = {
            "--publish": {"publish": {"bundle": f"{folder}/bundle"}},
            "--epochs 1": {"train": {"epochs": 1}},
        }
        start = time.process_time()
        data = {"data": {"train": log, "labels": ["click"]}}
        run, result = public.trained(data, settings.get(flag, {}))
        seconds, metrics = time.process_time() - start, run.evaluate([test]).metrics["click"]
    figures = metrics.auc, metrics.logloss, metrics.calibration
    return [*map("{:.4f}".format, figures), f"{result.samples / rows:.0f}", f"{seconds:.0f}"]


def at_sizes() -> None:
    rows = [
        [f"{rows:,}", flag, *cached([rows, flag], functools.partial(_simulated, rows, flag))]
        for rows, flag in _SIZES
    ]
    header = ["rows", "flags", "AUC", "log loss", "calibration", "epochs", "CPU seconds"]
    print_table("Simulated clicks", header, rows)


def main() -> None:
    parts = {"public": on_public_data, "sizes": at_sizes}
    names = sys.argv[1:] or list(parts)
    if unknown := set(names) - set(parts):
        sys.exit(f"no part is named {unknown.pop()!r}; choose from {', '.join(parts)}")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for name in names:
            parts[name]()


if __name__ == "__main__":
    main()
