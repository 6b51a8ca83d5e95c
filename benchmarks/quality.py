"""Test AUC on public data, beside logistic regression, LightGBM and published figures.

`python -m benchmarks.quality [defaults] [others] [records]`. docs/quality.md gives the method and
the results. Finished runs are kept in build/quality; delete it to measure again.
"""

import functools
import hashlib
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc
import pyarrow.csv
import torch
from threadpoolctl import threadpool_limits

from benchmarks import baselines, public
from benchmarks.harness import print_table
from longtail.config.layers import parse_assignment

CACHE = Path(__file__).resolve().parents[1] / "build" / "quality"
SEEDS = (0, 1, 2)
FUNNEL = "census funnel"


class Case(NamedTuple):
    """A model on a set, with `key=value` settings separated by spaces."""

    data: str
    model: str
    settings: str = ""


# With the target for each label that has one.
DEFAULTS = {
    Case("criteo", "deepfm"): {"label": 0.765},
    Case("movietweetings", "deepfm"): {"liked": 0.752},
    Case("frappe", "deepfm"): {"label": 0.9842},
    Case("amazon_beauty", "deepfm"): {"label": 0.80},
    Case("amazon_beauty", "din"): {"label": 0.803},
    Case("census", "deepfm"): {"income": 0.952},
    Case("census", "mmoe"): {"income": 0.950, "never_married": 0.994},
    Case("census", "ple"): {"income": 0.950, "never_married": 0.994},
}
PUBLISHED = {
    ("frappe", "deepfm", "label"): 0.9842,
    ("census", "mmoe", "income"): 0.9359,
    ("census", "mmoe", "never_married"): 0.9927,
    ("census", "ple", "income"): 0.9522,
    ("census", "ple", "never_married"): 0.9945,
}
OTHERS = [
    *(Case("criteo", model) for model in ("lr", "wdl", "dlrm", "dcn", "dcnv2", "masknet")),
    *(Case("amazon_beauty", model, "train.epochs=2") for model in ("dssm", "dien", "bst")),
    *(Case("census", model, "train.epochs=2") for model in ("simple_multitask", "dbmtl")),
    Case(FUNNEL, "esmm", "train.epochs=2"),
]
_COSINE = "optimizer.schedule.kind=cosine"
# By set, the record for each label, and the candidates.
RECORDS: dict[str, tuple[dict[str, float], list[Case]]] = {
    "frappe": (
        {"label": 0.9861},
        [
            Case("frappe", "deepfm", settings)
            for settings in ("", "tables.dim=32", f"tables.dim=32 train.epochs=12 {_COSINE}")
        ],
    ),
    "census": (
        {"income": 0.9533, "never_married": 0.9948},
        [
            *(Case("census", model) for model in ("deepfm", "mmoe", "ple")),
            Case("census", "deepfm", f"train.epochs=4 {_COSINE}"),
        ],
    ),
}


def cached(key: Sequence[object], compute: Callable[[], Any]) -> Any:
    path = CACHE / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        result = {"key": key, "result": compute()}
        CACHE.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(".partial")).write_text(json.dumps(result))
        partial.replace(path)
    return json.loads(path.read_text())["result"]


def aucs(case: Case, seed: int, part: str) -> dict[str, float]:
    """By label, on the `valid` or the `test` file."""
    return cached([*case, seed], lambda: _train(case, seed))[part]


def _train(case: Case, seed: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        data, test = _funnel(Path(folder)) if case.data == FUNNEL else _as_given(case.data)
        settings = map(parse_assignment, case.settings.split())
        run, result = public.trained(data, {"seed": seed, "model": {"name": case.model}}, *settings)
        parts = {"valid": result.valid, "test": run.evaluate([test])}
    return {part: {k: m.auc for k, m in each.metrics.items()} for part, each in parts.items()}


def _as_given(name: str) -> tuple[dict[str, Any], str]:
    return public.data_section(name), public.files(name)["test"]


def _funnel(folder: Path) -> tuple[dict[str, Any], str]:
    """No set has a click and a conversion, so Census gets a label that implies another."""
    paths = {}
    for part, path in public.files("census").items():
        rows = pyarrow.csv.read_csv(path)
        married = pc.subtract(1, rows["never_married"])
        both = pc.multiply(married, rows["income"])
        rows = rows.drop_columns(["never_married", "income"])
        rows = rows.append_column("married", married).append_column("married_and_income", both)
        pyarrow.csv.write_csv(rows, paths.setdefault(part, str(folder / f"{part}.csv")))
    labels = ["married", "married_and_income"]
    return {"data": {"train": paths["train"], "valid": paths["valid"], "labels": labels}}, paths[
        "test"
    ]


def peers(name: str, label: str) -> list[str]:
    """The test AUCs of logistic regression and of LightGBM."""
    if name == FUNNEL:
        return ["", ""]
    data = functools.cache(lambda: baselines.Encoded(name))
    return [
        f"{cached([name, fit.__name__], lambda fit=fit: fit(data()))[label]:.4f}"
        for fit in (baselines.logistic_regression, baselines.boosted_trees)
    ]


def over_seeds(case: Case, label: str, goal: float | None) -> list[str]:
    """The mean test AUC, its range, and the goal."""
    scores = [aucs(case, seed, "test")[label] for seed in SEEDS]
    mean = statistics.mean(scores)
    verdict = "" if goal is None else f"{goal} {'met' if mean >= goal else 'missed'}"
    return [f"{mean:.4f}", f"{min(scores):.4f}-{max(scores):.4f}", verdict]


def defaults() -> None:
    rows = (
        [
            *(case.data, label, case.model),
            *over_seeds(case, label, targets.get(label)),
            *peers(case.data, label),
            PUBLISHED.get((case.data, case.model, label), ""),
        ]
        for case, targets in DEFAULTS.items()
        if _at_hand(case.data)
        for label in public.SETS[case.data]["labels"]
    )
    header = ["set", "label", "model", "test AUC", "seeds", "target", "LR", "LightGBM", "published"]
    print_table("Default settings, mean of three seeds", header, list(rows))


def others() -> None:
    rows = [
        [case.data, label, case.model, _code(case.settings), f"{auc:.4f}", *peers(case.data, label)]
        for case in OTHERS
        if _at_hand(case.data)
        for label, auc in aucs(case, SEEDS[0], "test").items()
    ]
    header = ["set", "label", "model", "settings", "test AUC", "LR", "LightGBM"]
    print_table("The other models, one seed", header, rows)


def records() -> None:
    for name, (goals, candidates) in RECORDS.items():
        if _at_hand(name):
            header = ["label", "model", "settings", "valid AUC", "test AUC", "seeds", "record"]
            rows = [row for label in goals for row in _attempt(label, goals[label], candidates)]
            print_table(f"For the record on {name}", header, rows)


def _attempt(label: str, goal: float, candidates: list[Case]) -> Iterator[list[str]]:
    """Only the candidate that is best on the validation file has its test AUC read."""
    valid = {case: aucs(case, SEEDS[0], "valid").get(label) for case in candidates}
    valid = {case: auc for case, auc in valid.items() if auc is not None}
    best = max(valid, key=valid.__getitem__)
    for case, auc in valid.items():
        test = over_seeds(case, label, goal) if case == best else [""] * 3
        yield [label, case.model, _code(case.settings), f"{auc:.5f}", *test]


def _code(text: str) -> str:
    return text and f"`{text}`"


def _at_hand(name: str) -> bool:
    return public.at_hand("census" if name == FUNNEL else name)


def main() -> None:
    parts = {part.__name__: part for part in (defaults, others, records)}
    names = sys.argv[1:] or list(parts)
    if unknown := set(names) - set(parts):
        sys.exit(f"no part is named {unknown.pop()!r}; choose from {', '.join(parts)}")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for name in names:
            parts[name]()


if __name__ == "__main__":
    main()
