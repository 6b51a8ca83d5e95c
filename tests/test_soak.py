"""A trainer and a server run side by side on ids that never repeat, and neither grows."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from serving.handmade import Client, command, until

FILES, ROWS = 2400, 1024  # A version a file. The bounded caches are full by the second quarter.
SETTINGS = [
    "model.hidden=[16]",
    "tables.evict.capacity.rows=20000",
    "tables.features.user_id.keep_strings=true",
    "tables.features.item_id.admit={kind='bloom', min_count=2, capacity=50000}",
    "tables.features.shop_id.admit.min_count=2",
]


def rows_of(number):
    """Each user comes once and each item twice. Half of the shops never come again."""
    rng, serial = np.random.default_rng(number), number * ROWS + np.arange(ROWS)
    return pa.table({
        "user_id": [f"user {n}" for n in serial],
        "item_id": serial // 2,
        "shop_id": np.where(serial % 2, serial, -(serial // 4)),
        "price": rng.lognormal(size=ROWS),
        "click": rng.random(ROWS) < 0.3,
    })  # fmt: skip


def held(process):
    """Its resident MiB that are of no file, and its open files."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    kinds = ("RssAnon:", "RssShmem:")
    resident = sum(int(status.partition(kind)[2].split()[0]) for kind in kinds) / 1024
    return resident, len(list(Path(f"/proc/{process.pid}/fd").iterdir()))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat(tmp_path):
    clicks, run, bundle = tmp_path / "clicks", tmp_path / "run", tmp_path / "bundle"
    clicks.mkdir()

    def arrive(number):
        pq.write_table(rows := rows_of(number), draft := clicks / f"{number}.tmp")
        draft.rename(draft.with_suffix(".parquet"))
        return rows.drop_columns("click")

    arrive(0)
    line = [sys.executable, "-m", "longtail", "train", clicks, "--follow", "--label", "click"]
    line += ["--out", run, "--publish", bundle, "--publish-every", "0", "--checkpoint-every", "50"]
    line += [word for setting in SETTINGS for word in ("--set", setting)]
    samples = []
    with subprocess.Popen(line) as trainer:
        try:
            until(lambda: list(bundle.glob("v*/manifest.json")), seconds=600)
            with command(bundle) as server:
                client = Client(server.url)

                def version_for(rows):
                    status, answer = client.send("/predict", {"rows": rows})
                    assert status == 200, answer
                    return answer["version"]

                for number in range(1, FILES):
                    rows = arrive(number)[:20].to_pylist()
                    until(lambda: version_for(rows) > number)  # noqa: B023
                    samples.append((*held(trainer), *held(server)))
                assert client.metric("longtail_refused_versions_total") == 0
        finally:
            trainer.terminate()

    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    last = [one for one in lines if one["kind"] == "train"][-1]
    assert last["samples"] == FILES * ROWS
    assert all(
        last["tables"][f"{name}_id"]["evicted"] > 200_000 for name in ("user", "item", "shop")
    )
    assert len(list(bundle.glob("v*"))) < FILES
    quarter = FILES // 4
    slack = {"trainer, MiB": 20, "trainer, files": 4, "server, MiB": 10, "server, files": 4}
    for (name, allowed), series in zip(slack.items(), zip(*samples, strict=True), strict=True):
        medians = [statistics.median(series[at : at + quarter]) for at in range(0, FILES, quarter)]
        print(name, *(f"{median:.0f}" for median in medians))
        assert medians[3] <= medians[1] + allowed, name
