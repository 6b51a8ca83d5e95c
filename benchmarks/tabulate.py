"""A table beside the net that it replaces: alone, pooled, and in a served DeepFM.

    python -m benchmarks.tabulate [library] [served] [--keep FOLDER]

With --keep, the runs and bundles are made only if FOLDER does not have them yet.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

import longtail as lt
from benchmarks.harness import interleave, print_table
from benchmarks.workloads import THREADS

BATCH, BAG, CHANNELS, RANGE = 4096, 32, 4, 3
NUMBERS, IDS = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
NETS = {
    "mlp": {"kind": "mlp"},
    "periodic": {"kind": "periodic"},
    "autodis": {"kind": "autodis"},
    "mlp, hidden 128, 128": {"kind": "mlp", "hidden": [128, 128]},
}
ROWS = (1, 100, 500)


def make_net(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Module:
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers)).requires_grad_(False)


def passes(function: Callable[..., Tensor], count: int, *inputs: Tensor) -> None:
    """Forward; then the inputs' gradients; then the gradients of those."""
    inputs = tuple(one.detach().requires_grad_(count > 1) for one in inputs)
    out = function(*inputs)
    if count > 1:
        cotangent = out.detach().requires_grad_(count > 2)
        grads = torch.autograd.grad(out, inputs, cotangent, create_graph=count > 2)
        if count > 2:
            torch.autograd.grad(grads, [*inputs, cotangent], [one.detach() for one in grads])


def compare(name: str, net: nn.Module, count: int = 1, *, pooled: bool = False) -> list[object]:
    dtype = next(net.parameters()).dtype
    table = lt.tabulate(net, -RANGE, RANGE, 1e-5 if dtype == torch.float32 else 1e-9)
    xs = torch.empty(8, BATCH, 1, dtype=dtype).uniform_(-RANGE, RANGE).unbind()
    weights, offsets = torch.randn(BATCH, CHANNELS), torch.arange(0, BATCH + 1, BAG)

    def net_pool(x: Tensor, w: Tensor) -> Tensor:
        return w.view(-1, BAG, CHANNELS).mT @ net(x).view(-1, BAG, table.width)

    functions = (net_pool, partial(table.pool, offsets=offsets)) if pooled else (net, table)
    rest = (weights,) if pooled else ()
    torch.testing.assert_close(*(one(xs[0], *rest) for one in functions), atol=1e-4, rtol=0)
    calls = {
        str(n): lambda i, one=one: passes(one, count, xs[i % len(xs)], *rest)
        for n, one in enumerate(functions)
    }
    interleave(calls, 1, 3)
    theirs, ours = interleave(calls, 10, 10 // count).values()
    return [name, len(table.knots) - 1, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.1f}x"]


def library() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    net = make_net(1, 32, 64, 128)
    rows = [
        compare("1-32-64-128, tanh", net),
        compare("with backward", net, 2),
        compare("pooled", net, pooled=True),
        compare("pooled, with backward", net, 2, pooled=True),
        compare("pooled, with double backward", net, 3, pooled=True),
        compare("float64, to 1e-9", make_net(1, 32, 64, 128).double()),
        compare("1-32-64-128, ReLU", make_net(1, 32, 64, 128, activation=nn.ReLU)),
        compare("1-8-8, tanh", make_net(1, 8, 8)),
    ]
    torch.set_num_threads(1)
    rows.append(compare("1-32-64-128, tanh, one thread", net))
    print_table(f"Tabulation, batch {BATCH}", ["", "pieces", "net ms", "table ms", "speed"], rows)


def draw(rows: int, seed: int) -> pa.Table:
    random = np.random.default_rng(seed)
    columns = {name: random.lognormal(2, 2, rows) for name in NUMBERS}
    columns |= {name: random.zipf(1.2, rows) % 10_000 for name in IDS}
    chance = 0.3 + 0.2 * np.sin(np.log1p(columns["I1"]))
    return pa.table(columns | {"label": random.random(rows) < chance})


def prepare(folder: Path) -> None:
    from longtail.exporting.command import export_run

    kinds = {name: {"kind": "id" if name in IDS else "number"} for name in NUMBERS + IDS}
    for number, numbers in enumerate(NETS.values()):
        run, settings = folder / f"run{number}", {"features": kinds, "model": {"numbers": numbers}}
        if not (folder / f"tables{number}").exists():
            with contextlib.redirect_stderr(io.StringIO()):
                lt.train(draw(20_000, 0), label="label", out=run, epochs=1, settings=settings)
            list(export_run(run, folder / f"nets{number}"))
            print(*export_run(run, folder / f"tables{number}", tabulate=True), sep="\n")


def served(folder: Path) -> None:
    fresh, table = draw(20 * max(ROWS), 1).drop_columns("label"), []
    for number, name in enumerate(NETS):
        predictors = {kind: lt.Predictor(folder / f"{kind}{number}") for kind in ("nets", "tables")}
        table.append([name])
        for rows in ROWS:
            asked = [fresh[i * rows : (i + 1) * rows].to_pydict() for i in range(20)]
            scores = (one.predict(asked[0])["label"] for one in predictors.values())
            np.testing.assert_allclose(*scores, atol=1e-5)
            calls = {
                kind: lambda i, one=one, asked=asked: one.predict(asked[i % len(asked)])
                for kind, one in predictors.items()
            }
            nets, tables = interleave(calls, 10, 4 + 60 // rows).values()
            table[-1].append(f"{nets:.3f} to {tables:.3f} ({nets / tables:.2f}x)")
    print_table("A request's ms, with nets and with tables", ["rows", *map(str, ROWS)], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["library", "served"])
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    if "library" in arguments.parts:
        library()
    if "served" in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            prepare(folder := arguments.keep or Path(scratch))
            served(folder)


if __name__ == "__main__":
    main()
