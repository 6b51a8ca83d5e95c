"""How the time of `explain` grows with the rows, and with the columns.

python -m benchmarks.explain
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import longtail as lt
from benchmarks.harness import print_table
from longtail.training.api import Run

ROWS, COLUMNS = (5000, 10_000, 20_000, 40_000, 400_000), (8, 16, 32, 64, 128)
USUAL_ROWS, USUAL_COLUMNS = 10_000, 16


def draw(rows: int, columns: int) -> pa.Table:
    random = np.random.default_rng(0)
    ids = {f"c{n}_id": random.zipf(1.2, rows) % 1000 for n in range(columns)}
    return pa.table(ids | {"click": random.random(rows) < 0.2 + 0.3 * (ids["c0_id"] % 2)})


def measure(run: Run, rows: int, columns: int, folder: Path) -> list[object]:
    pq.write_table(draw(rows, columns), path := folder / "rows.parquet")
    start = time.perf_counter()
    used = run.explain(path)["rows"]
    seconds = time.perf_counter() - start
    return [f"{rows:,}", columns, f"{used:,}", f"{seconds:.2f}", f"{seconds / rows / columns:.1e}"]


def main() -> None:
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        for columns in COLUMNS:
            with contextlib.redirect_stderr(io.StringIO()):
                out = Path(scratch, str(columns))
                run = lt.train(draw(4000, columns), label="click", out=out, epochs=1)
            run.explain(draw(100, columns))
            for rows in ROWS if columns == USUAL_COLUMNS else [USUAL_ROWS]:
                table.append(measure(run, rows, columns, Path(scratch)))
    header = ["rows", "columns", "rows used", "seconds", "seconds a cell"]
    print_table("`explain` on a DeepFM", header, table)


if __name__ == "__main__":
    main()
