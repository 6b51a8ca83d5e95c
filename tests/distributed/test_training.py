"""The trainer on several ranks."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from plain.ranks import free_port, on_ranks
from plain.runs import signal_in_step
from plain.sharded import assert_same, contents

import longtail as lt
from longtail.data.formats import columnar
from longtail.data.formats.columnar import ParquetFile
from longtail.data.formats.delimited import TextFile
from longtail.errors import InvalidValueError, LongtailError
from longtail.evaluation.runs import TrainedRun
from longtail.signals import Interrupted

QUICK = {"train.tensorboard": False, "model.hidden": [16], "tables.dim": 4}
# Nothing in it joins rows or draws random numbers, and nothing magnifies rounding.
PLAIN = {"name": "masknet", "structure": "serial", "dropout": 0, "blocks": 1, "width": 8}
EXACT = {
    "model": PLAIN,
    "train.tensorboard": False,
    "tables.dim": 4,
    "optimizer.dense": {"name": "sgd", "lr": 0.05},
    "optimizer.tables": {"name": "sgd", "lr": 1.0},
    "optimizer.max_grad_norm": 0.1,
    "tables.features.user_id": {"admit": {"kind": "counter", "min_count": 2}, "keep_strings": True},
    "tables.features.item_id.compact": {"kind": "dynamic_dim", "threshold": 3},
    "tables.features.tags.compact": {"kind": "hashed", "buckets": 50},
}


def train(rank, size, clicks, out, settings, stop=None, **flags):
    """`stop` is a rank, the step before which it gets a signal, and the signal."""
    flags = {"valid": clicks / "valid.csv", "epochs": 1, "batch_size": 256} | flags
    with signal_in_step(*stop[1:]) if stop and stop[0] == rank else contextlib.nullcontext():
        try:
            run = lt.train(clicks / "train.csv", label="click", out=out, settings=settings, **flags)
        except (Interrupted, LongtailError) as error:
            return type(error), str(error)
    return run.step, run.metrics


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def scores(run, clicks):
    return np.concatenate(
        [part["click"] for part in TrainedRun(run).predict([clicks / "valid.csv"])]
    )


@pytest.mark.parametrize("size", [2, 3])
def test_any_number_of_ranks_trains_and_publishes_the_same_model(size, clicks, tmp_path):
    one, many, bundle = tmp_path / "one", tmp_path / "many", tmp_path / "bundle"
    settings = EXACT | {"optimizer.auto_shrink": False}
    expected = train(0, 1, clicks, one, settings)
    published = settings | {"publish": {"bundle": str(bundle), "every": 0.001}}
    results = on_ranks(size, train, clicks, many, published)
    assert results == [results[0]] * size
    assert results[0][1]["click"] == pytest.approx(expected[1]["click"], abs=1e-3)
    assert_same([contents(TrainedRun(many).model)], contents(TrainedRun(one).model))
    for theirs, ours in zip(lines(many), lines(one), strict=True):
        assert theirs.get("tables") == ours.get("tables")
        assert theirs.get("loss") == pytest.approx(ours.get("loss"), abs=1e-5)
    served = lt.Predictor(bundle).predict(pd.read_csv(clicks / "valid.csv"))["click"]
    np.testing.assert_allclose(served, scores(many, clicks), atol=1e-5)
    assert any(json.loads(file.read_text())["parent"] for file in bundle.glob("v*/manifest.json"))


@pytest.mark.parametrize("cache", [True, False])
def test_a_signal_to_one_rank_stops_all_and_resuming_is_exact(cache, clicks, tmp_path):
    settings = QUICK | {"model.dropout": 0.3, "data.cache": cache, "data.shuffle_rows": 1000}
    whole = on_ranks(2, train, clicks, tmp_path / "whole", settings)
    stopped = on_ranks(2, train, clicks, tmp_path / "cut", settings, (1, 6, signal.SIGTERM))
    assert stopped == [(Interrupted, "Stopped by SIGTERM, and saved at step 6")] * 2
    assert on_ranks(2, train, clicks, tmp_path / "cut", settings) == whole
    assert (
        scores(tmp_path / "cut", clicks).tobytes() == scores(tmp_path / "whole", clicks).tobytes()
    )


def warm_with_few_rows(rank, size, clicks, out, source):
    return train(
        rank, size, clicks, out, {"train.tensorboard": False}, warm_start=source, batch_size=40
    )


def test_a_warm_start_on_more_ranks_than_a_batch_can_feed(clicks, tmp_path):
    before = train(0, 1, clicks, tmp_path / "old", QUICK)
    (few := tmp_path / "few").mkdir()
    pd.read_csv(clicks / "train.csv", nrows=90).to_csv(few / "train.csv", index=False)
    shutil.copy(clicks / "valid.csv", few)
    results = on_ranks(3, warm_with_few_rows, few, tmp_path / "new", tmp_path / "old")
    assert results == [results[0]] * 3
    assert results[0][1]["click"]["auc"] == pytest.approx(before[1]["click"]["auc"], abs=0.03)
    old, new = (lt.tables(TrainedRun(tmp_path / name).model) for name in ("old", "new"))
    assert all(new[name].contains(old[name].to_arrow()["key"]).all() for name in old)


def online(rank, size, folder, out):
    settings = EXACT | {"online.stop_when_idle": 0.2}
    warnings.filterwarnings("ignore", "the features were fitted|the result may differ")
    return lt.train(
        folder, label="click", out=out, follow=True, batch_size=256, settings=settings
    ).step


def test_online_training_on_two_ranks_is_that_of_one(clicks, tmp_path):
    (folder := tmp_path / "log").mkdir()
    shutil.copy(clicks / "train.csv", folder)
    assert (
        on_ranks(2, online, folder, tmp_path / "two")
        == [online(0, 1, folder, tmp_path / "one")] * 2
    )
    assert_same(
        *[
            [contents(TrainedRun(tmp_path / "two").model)],
            contents(TrainedRun(tmp_path / "one").model),
        ]
    )


@pytest.mark.slow
def test_online_training_resumes_on_any_number_of_ranks(clicks, tmp_path):
    (folder := tmp_path / "log").mkdir()
    log = pd.read_csv(clicks / "train.csv")
    for day, size in enumerate([2, 2, 1]):
        log[300 * day :][:300].to_csv(folder / f"{day}.csv", index=False)
        assert on_ranks(size, online, folder, tmp_path / "run") == [2 * day + 2] * size
    counts = TrainedRun(tmp_path / "run").model.tables_of("device")[0].to_arrow()["count"]
    assert sum(counts.to_pylist()) == log["device"][:900].count()


def counting_bytes(rank, size, log, out, cache):
    """Trains, and returns the bytes that this process read and split, and what came of it."""
    read, parsed = [], []
    read_span, stream, split = TextFile._read, TextFile._blocks_of, TextFile._split
    settings = EXACT | {"data.cache": cache}
    options = {"label": "click", "epochs": 1, "settings": settings, "skip_bad_rows": True}

    def counted_read(self, start, stop):
        read.append(stop - start)
        return read_span(self, start, stop)

    def counted_stream(self, file):
        for block, line in stream(self, file):
            read.append(len(block))
            yield block, line

    def counted_split(self, block, own):
        parsed.append(len(block) * bool(own))
        return split(self, block, own)

    counted = {"_read": counted_read, "_blocks_of": counted_stream, "_split": counted_split}
    with (
        mock.patch.multiple(TextFile, **counted),
        mock.patch.multiple("longtail.data.formats.lines", BLOCK_BYTES=4096, PROBE_BYTES=4096),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        lt.train(log, out=out, batch_size=256, **options)
    skipped = [str(one.message) for one in said if "skipped" in str(one.message)]
    return sum(parsed), skipped, sum(read)


@pytest.mark.parametrize("cache", [True, False])
def test_each_rank_reads_and_parses_its_share(cache, clicks, tmp_path):
    text = (clicks / "train.csv").read_text().splitlines(keepends=True)
    (log := tmp_path / "log.csv").write_text("".join([*text[:700], "bad,row\n", *text[700:]]))
    whole, skipped, read = counting_bytes(0, 1, log, tmp_path / "one", cache)
    shares = on_ranks(4, counting_bytes, log, tmp_path / "four", cache)
    assert sum(size for size, *_ in shares) == whole
    assert max(size for size, *_ in shares) <= 0.3 * whole
    assert max(size for *_, size in shares) <= 0.45 * read  # Finding the blocks is one more pass.
    assert shares[0][1] == skipped
    assert "line 701" in skipped[0]
    one, four = (TrainedRun(tmp_path / name) for name in ("one", "four"))
    assert one.config.features == four.config.features
    assert_same([contents(four.model)], contents(one.model))


def counting_rows(rank, size, log, out, cache):
    """Trains, and returns how many rows this process took from the files, and what it skipped."""
    rows, batches, blocks = [], ParquetFile._batches, TextFile._blocks

    def counted_batches(self, roots):
        for batch in batches(self, roots):
            rows.append(len(batch))
            yield batch

    def counted_blocks(self):
        for block in blocks(self):
            rows.append(block[0]().tobytes().count(b"\n"))
            yield block

    with (
        mock.patch.object(ParquetFile, "_batches", counted_batches),
        mock.patch.object(TextFile, "_blocks", counted_blocks),
        mock.patch.multiple(columnar, CHUNK_ROWS=32, _FEWEST_ROWS_A_PIECE=100),
        mock.patch("longtail.data.sharing._MOST_BYTES_IN_MEMORY", 10_000),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        settings = EXACT | {"data.cache": cache}
        options = {"label": "click", "epochs": 1, "settings": settings, "skip_bad_rows": True}
        lt.train(log, out=out, batch_size=256, **options)
    return sum(rows), [str(one.message) for one in said if "skipped" in str(one.message)]


@pytest.mark.parametrize("form", ["row groups", "compressed files", "one row group"])
def test_each_rank_reads_its_share_of_parquet_and_compressed_files(form, clicks, tmp_path):
    rows = pd.read_csv(clicks / "train.csv")
    rows.loc[700, "click"] = None
    (log := tmp_path / "log").mkdir()
    if form == "compressed files":
        for number, part in enumerate(np.array_split(rows.index, 15)):
            rows.loc[part].to_csv(log / f"{number:02}.csv.gz", index=False)
    else:
        rows.to_parquet(log / "all.parquet", row_group_size=70 if form == "row groups" else None)
    cache = form != "compressed files"
    whole, skipped = counting_rows(0, 1, log, tmp_path / "one", cache)
    shares = on_ranks(4, counting_rows, log, tmp_path / "four", cache)
    assert max(read for read, _ in shares) <= (1 if form == "one row group" else 0.3) * whole
    assert shares[0][1] == skipped
    assert (".csv.gz, line" if form == "compressed files" else "row 701") in skipped[0]
    one, four = (TrainedRun(tmp_path / name) for name in ("one", "four"))
    assert one.config.features == four.config.features
    assert_same([contents(four.model)], contents(one.model))


def on_own_file(rank, size, folder):
    os.chdir(folder)
    try:
        lt.train(f"{rank % 2}.csv", label="click", out="run", settings=QUICK)
    except LongtailError as error:
        return str(error)


def test_a_bad_row_or_another_file_stops_every_rank(clicks, tmp_path):
    text = (clicks / "train.csv").read_text()
    (tmp_path / "train.csv").write_text(f"{text}bad,row\n")
    shutil.copy(clicks / "valid.csv", tmp_path)
    for _, message in on_ranks(2, train, tmp_path, tmp_path / "run", QUICK):
        assert f"train.csv, line {text.count(chr(10)) + 1}: expected" in message
    for rank in (0, 1):
        shutil.copy(clicks / ("train.csv", "valid.csv")[rank], tmp_path / f"{rank}.csv")
    for message in on_ranks(2, on_own_file, tmp_path):
        assert "rank 1 differs from rank 0 in data.train" in message


def disagree(rank, size, clicks, out):
    return train(rank, size, clicks, out, QUICK, seed=rank)


def test_ranks_that_mean_different_runs_are_told_so(clicks, tmp_path):
    for kind, message in on_ranks(2, disagree, clicks, tmp_path / "run"):
        assert kind is InvalidValueError
        assert "rank 1 differs from rank 0 in seed: was 0, is now 1" in message
    assert not (tmp_path / "run").exists()


def test_torchrun_trains_with_one_voice(clicks, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = ["-m", "longtail", "train", clicks / "train.csv", "--label", "click", "--epochs", "1"]
    done = subprocess.run(
        [*launcher, *command, "--out", tmp_path / "run", "--set", "train.tensorboard=false"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The best model") == done.stderr.count("because") == 1
    assert TrainedRun(tmp_path / "run").evaluate([clicks / "valid.csv"]).metrics["click"].auc > 0.6
