"""Each format without a plain header trains, and its run and bundle read later files alike."""

import gzip
import re

import numpy as np
import pytest
from tfrecord import TFRecordWriter

import longtail as lt
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions
from longtail.evaluation.bundles import BundleScorer
from longtail.run.folder import RunFolder

SETTINGS = {"train.tensorboard": False}
PAIRS = np.random.default_rng(0).integers(20, size=(1300, 2)).tolist()
ROWS = [(int(user % 2 or item % 3 == 0), user, item) for user, item in PAIRS]


def text(header, line):
    def write(path, rows, *, labelled):
        lines = [header, *(line.format(*row, n) for n, row in enumerate(rows))]
        lines = [each if labelled else re.sub("<.*>", "", each) for each in lines if each]
        path.write_bytes(gzip.compress(re.sub("[<>]", "", "\n".join(lines)).encode()))

    return write


def records(path, rows, *, labelled):
    writer = TFRecordWriter(str(path))
    for click, user, item in rows:
        label = {"click": (click, "float")} if labelled else {}
        writer.write({"user": (user, "int"), "item": (b"i%d" % item, "byte"), **label})
    writer.close()


FORMATS = {
    "no header": ("column_1", text("", "<{0},>{1},{2}")),
    "words alone": ("column_3", text("", "u{1}\ti{2}<\t{0}>")),
    "movielens": ("column_2", text("", "{1}::<{0}::>{2}")),
    "row names": ("click", text("<click >user item", "{3} <{0} >{1} {2}")),
    "recbole": ("click", text("<click:float\t>a:token\tb:token", "<{0}\t>{1}\t{2}")),
    "libsvm": ("label", text("", "<{0} >{1}:1 10{2}:1")),
    "libffm": ("label", text("", "<{0} >0:{1}:1 1:{2}:1")),
    "tfrecord": ("click", records),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_run_and_its_bundle_read_later_files_as_they_learned(tmp_path, name):
    label, write = FORMATS[name]
    train, test, one = (tmp_path / each for each in ("train", "test", "one"))
    write(train, ROWS[:1000], labelled=True)
    write(test, ROWS[1000:], labelled=True)
    write(one, ROWS[1000:1001], labelled=False)
    run = lt.train(
        train, valid=test, label=label, out=tmp_path / "run", epochs=2, settings=SETTINGS
    )
    run.export(tmp_path / "bundle")
    [score, *_] = run.predict(test)[label].to_pylist()
    assert run.predict(one)[label].to_pylist() == pytest.approx([score], abs=1e-5)
    with BundleScorer(str(tmp_path / "bundle")) as bundle:
        measured = bundle.evaluate([test])
        [scored] = bundle.predict([one])
    assert measured.rows == 300
    assert measured.metrics[label].auc > 0.95
    assert scored[label].to_pylist() == pytest.approx([score], abs=1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_a_followed_folder_is_read_as_its_files_are(tmp_path, name):
    label, write = FORMATS[name]
    (logs := tmp_path / "logs").mkdir()
    write(logs / "a", ROWS, labelled=True)
    options = DataOptions(labels=[label])
    expected = resolve(options, options.open(logs))
    settings = SETTINGS | {"online.follow": True, "online.stop_when_idle": 0, "online.wait": 0}
    lt.train(logs, label=label, out=tmp_path / "run", settings=settings)
    config = RunFolder(tmp_path / "run").read_config()
    assert config.data.reading == expected.options.reading
    assert kinds(config.spec) == kinds(expected.spec)


def kinds(spec):
    return {name: (each.kind, each.mode) for name, each in spec.features.items()}
