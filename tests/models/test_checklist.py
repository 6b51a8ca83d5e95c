"""Every feature of the engine works with every model, from the config alone.

A feature joins by adding a check to this file: `@feature(settings...)` over a function that shows,
on a finished run, that the feature took effect.
"""

import functools
import json
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from plain.zoo import FEATURES, MULTI_TASK
from torch.utils._python_dispatch import TorchDispatchMode

import longtail as lt
from longtail._core import dense
from longtail.config.layers import build_config, parse_assignment
from longtail.data.batch import Batch
from longtail.evaluation.runs import TrainedRun
from longtail.graph import Compiled
from longtail.graph.repeats import Repeats
from longtail.models.recommender import Recommender
from longtail.models.statistics import Tally
from longtail.models.zoo import ZOO
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train

PERMUTING = "plain.zoo:Permuting"
MODELS = [*dict.fromkeys([*MULTI_TASK, *ZOO]), "plain.zoo:OwnNetwork"]
QUICK = [*MULTI_TASK[:4], "deepfm", "din"]  # The others meet each feature alone in the slow tests.
ROWS, BATCH = 384, 128
USER, ITEM = "tables.features.user_id", "tables.features.item_id"
CHECKLIST = {}


def feature(*settings):
    return lambda check: CHECKLIST.setdefault(check.__name__, (settings, check))


def small(model):
    """Narrow layers, since a CPU may have to emulate bfloat16."""
    fields = ZOO[model].model_fields if model in ZOO else {}
    lists = [key for key, field in fields.items() if isinstance(field.default, tuple)]
    return dict.fromkeys(lists, (8,)) | {k: 8 for k in fields if k.endswith(("width", "_dim"))}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """The users are past 2^53, and the items have a long tail."""
    random = np.random.default_rng(0)
    items = random.zipf(1.5, ROWS)
    click = random.random(ROWS) < np.where(items % 2, 0.9, 0.1)
    frame = pd.DataFrame(
        {
            "user_id": 2**62 + random.integers(0, 150, ROWS),
            "age": random.integers(18, 70, ROWS),
            "item_id": items,
            "item_history": [random.choice(items, n) for n in random.integers(0, 4, ROWS)],
            "click": click,
            "buy": click & (random.random(ROWS) < 0.5),
        }
    )
    frame.to_parquet(path := tmp_path_factory.mktemp("log") / "log.parquet")
    frame.assign(age=frame["age"] + 1).to_parquet(valid := path.with_name("valid.parquet"))
    return SimpleNamespace(frame=frame, path=str(path), valid=str(valid))


@pytest.fixture(scope="module")
def run_with(log, tmp_path_factory):
    @functools.cache
    def run(model, *settings, watched=True):
        base = {
            "data": {"train": log.path, "valid": log.valid, "labels": ["click", "buy"]},
            "features": {name: FEATURES[name] for name in log.frame.columns[:4]},
            "model": {"name": model} | small(model),
            "tables": {"dim": 4},
            "train": {"epochs": 1, "batch_size": BATCH, "tensorboard": False},
        }
        folder, seen = tmp_path_factory.mktemp("run"), Watch()
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "no bfloat16 instructions")
            if watched:
                patch.setattr(LocalBackend, "step", seen.around(LocalBackend.step))
                patch.setattr(Batch, "__init__", seen.making(Batch.__init__))
                patch.setattr(F, "linear", seen.multiplying(F.linear))
                patch.setattr(dense, "product", seen.rounding(dense.product))
            train(build_config(base, *map(parse_assignment, settings)), folder)
        trained = TrainedRun(folder)
        with torch.no_grad():
            logits = trained.model.eval()(trained.config.spec.encode(log.frame.to_dict("list")))
        assert logits.isfinite().all()
        assert logits.std(0).min() > 0
        return SimpleNamespace(
            folder=folder,
            seen=seen,
            logits=logits,
            tables_of=trained.model.tables_of,
            has_vectors=model != "lr",
            deeper=[f"model.{key}=[8, 8]" for key, size in small(model).items() if size == (8,)],
            frame=log.frame,
            without=functools.partial(run, model),
        )

    return run


class Watch:
    """What happened in the steps of a run."""

    def __init__(self):
        self.losses, self.lookups, self.rows, self.types, self.threads = [], [], set(), set(), set()
        self.makers = {}

    def around(self, step):
        def watched(backend, batch, **options):
            self.backend = backend
            self.threads.add(self.makers[id(batch)])
            with torch.nn.modules.module.register_module_forward_hook(self._note):
                self.losses.append(step(backend, batch, **options))
            tiers = backend.model.tables_of("user_id")[0].stats().tiers
            self.spilled = sum(tier.rows for tier in tiers[1:])
            return self.losses[-1]

        return watched

    def making(self, make):
        def watched(batch, *arguments, **keywords):
            make(batch, *arguments, **keywords)
            self.makers[id(batch)] = threading.current_thread()

        return watched

    def multiplying(self, linear):
        def watched(*arguments):
            self.types.add((product := linear(*arguments)).dtype)
            return product

        return watched

    def rounding(self, product):
        def watched(*arguments):
            self.types.add(torch.bfloat16 if arguments[-1] is True else torch.float32)
            return product(*arguments)

        return watched

    def _note(self, module, arguments, output):
        if isinstance(module, lt.nn.EmbeddingBagCollection):
            self.lookups.append(set(module.tables))
        elif isinstance(output, Repeats):
            self.lookups.append(set(module.plain.tables))
        elif type(module) is type(self.backend.model.net):  # Or its fused twin.
            self.rows.add(len(arguments[0].numbers))


def keys_in(table):
    return set(table.to_arrow()["key"].to_pylist())


def users_seen(run, times):
    counts = run.frame["user_id"].value_counts()
    chosen = set(counts.index[counts >= times])
    assert chosen
    assert times == 1 or len(chosen) < len(counts)
    return chosen


@feature()
def dynamic_tables(run):
    assert {frozenset(keys_in(t)) for t in run.tables_of("user_id")} == {
        frozenset(users_seen(run, 1))
    }


@feature(f"{USER}.admit.min_count=3", f"{ITEM}.admit={{kind='bloom', min_count=3, capacity=999}}")
def admission_filters(run):
    assert {frozenset(keys_in(t)) for t in run.tables_of("user_id")} == {
        frozenset(users_seen(run, 3))
    }
    assert 0 < len(run.tables_of("item_id")[0]) < len(run.without().tables_of("item_id")[0])


@feature(f"{USER}.evict.idle.steps=1", f"{ITEM}.evict.capacity.rows=10")
def eviction(run):
    users, items = run.tables_of("user_id")[0], run.tables_of("item_id")[0]
    assert set(users.to_arrow()["last_step"].to_pylist()) == {2, 3}
    assert users.stats().evicted > 0
    assert len(items) == 10


@feature(f"{USER}.compact={{kind='dynamic_dim', threshold=2}}")
def dynamic_dimension(run):
    first, *rest = run.tables_of("user_id")
    assert keys_in(first) == users_seen(run, 1)
    if run.has_vectors:
        assert (first.dim, rest[0].dim) == (1, 3)
        assert set() < keys_in(rest[0]) <= users_seen(run, 2)


@feature("tables.admit.min_count=3", "tables.compact={kind='adaptive', buckets=8}")
def adaptive(run):
    own, shared, *_ = run.tables_of("user_id")
    assert keys_in(own) == users_seen(run, 3)
    assert keys_in(shared) == set(range(8))


@feature("tables.compact={kind='multi_hash', buckets=[5, 7], combine='mul'}")
def multi_hash(run):
    assert [len(table) for table in run.tables_of("user_id")[:2]] == [5, 7]


@feature()
def fused_lookups(run):
    """A step reads all pooled vectors in one call into the core, and so each other part."""
    model = run.seen.backend.model
    parts = (
        model.statistics.tables if model.statistics else (),
        model.schema.fields,
        model.schema.wide,
    )
    assert run.seen.lookups == [set(names) for names in parts if names] * 3


@feature()
def smart_stage(run):
    off = run.without("data.prefetch=0")
    assert off.seen.threads == {threading.current_thread()}
    assert threading.current_thread() not in run.seen.threads
    assert torch.equal(run.logits, off.logits)


@feature("train.micro_batches=2")
def micro_batches(run):
    whole = run.without()
    assert (run.seen.rows, whole.seen.rows) == ({BATCH // 2}, {BATCH})
    assert run.seen.losses == pytest.approx(whole.seen.losses, rel=1e-3)
    torch.testing.assert_close(run.logits, whole.logits, atol=0.01, rtol=0.01)


@feature("train.precision=bfloat16", "tables.dtype=bfloat16")
def bf16(run):
    deeper = run.without("train.precision=bfloat16", *run.deeper)  # A first layer may stay float32.
    assert (torch.bfloat16 in deeper.seen.types) == run.has_vectors
    assert {p.dtype for p in run.seen.backend.model.parameters()} == {torch.float32}
    assert (run.seen.losses != run.without().seen.losses) == run.has_vectors
    assert run.seen.losses == pytest.approx(run.without().seen.losses, rel=0.1)


def only_rule(run, kind):
    assert {type(each) for each in run.seen.backend.optimizers[:-1]} - {Tally} == {kind}
    assert run.tables_of("user_id")[0].stats().clock == 3
    assert not torch.equal(run.logits, run.without().logits)


@feature("optimizer.tables.name=adam_async", "optimizer.wide.name=adam_async")
def adam_async(run):
    only_rule(run, lt.optim.AdamAsync)


DECAY = "{name='adagrad_decay', accumulator_decay_step=1}"


@feature(f"optimizer.tables={DECAY}", f"optimizer.wide={DECAY}")
def adagrad_decay(run):
    only_rule(run, lt.optim.AdagradDecay)


@feature("train.checkpoint_every=2")
def delta_checkpoints(run):
    """The model that was loaded, from a full version and a delta, is the one that was trained."""
    newest = max(run.folder.glob("checkpoints/*/manifest.json"))
    assert all(table["delta"] for table in json.loads(newest.read_text())["tables"].values())
    assert torch.equal(run.logits, run.without().logits)


@feature("storage.tiers=[{kind='memory', limit='2KiB'}, {kind='disk'}]")
def storage_tiers(run):
    assert run.seen.spilled > 0
    assert torch.equal(run.logits, run.without().logits)


@feature("model.numbers.kind=periodic")
def nets_for_numbers(run):
    assert run.seen.backend.model.net.embedded == ["age"]
    assert run.seen.losses[1:] != run.without().seen.losses[1:]


@pytest.mark.parametrize("name", CHECKLIST)
@pytest.mark.parametrize(
    "model", [m if m in QUICK else pytest.param(m, marks=pytest.mark.slow) for m in MODELS]
)
def test_a_feature_works_with_a_model(run_with, model, name):
    settings, check = CHECKLIST[name]
    check(run_with(model, *settings))


@pytest.mark.parametrize("model", MODELS)
def test_a_model_learns_with_all_of_them_at_once(run_with, model):
    run = run_with(
        model,
        f"{USER}={{compact={{kind='dynamic_dim', threshold=2}}, evict.capacity.rows=99}}",
        f"{ITEM}={{compact={{kind='adaptive', buckets=8}}, admit.min_count=2}}",
        "tables.features.age.compact={kind='multi_hash', buckets=2}",
        f"optimizer.tables={DECAY}",
        "optimizer.features.user_id.name=adam_async",
        "optimizer.dense.lr=0.02",
        f"train.epochs={12 if model == 'dlrm' else 3}",  # It sees ids only in products.
        "train={micro_batches=2, precision='bfloat16', checkpoint_every=4}",
    )
    clicked = torch.tensor(run.frame["click"].to_numpy())
    assert (run.logits[clicked, :1] > run.logits[~clicked, 0]).float().mean() > 0.7


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("model", [*MULTI_TASK[:4], "deepfm", "bst"])
def test_compiled_steps_train_as_eager_ones_do(run_with, model, monkeypatch):
    """Compiling begins once batch norm has settled, after ten steps."""
    calls, forward = [], Compiled.forward
    monkeypatch.setattr(Compiled, "forward", lambda *given: calls.append(1) or forward(*given))
    settings = "train.epochs=4", "model.dropout=0"
    run = run_with(model, *settings, "train.compile=true", watched=False)
    assert calls
    torch.testing.assert_close(run.logits, run.without(*settings).logits, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(("model", "axes"), [("dlrm", {3}), ("bst", {3}), (PERMUTING, {3, 4})])
def test_bf16_goes_through_permutes(run_with, model, axes, monkeypatch):
    monkeypatch.setattr(Recommender, "fuses", False)
    permuted = set()

    class Permutes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator in (torch.ops.aten.permute.default, torch.ops.aten.transpose.int):
                permuted.add((args[0].dtype, args[0].ndim))
            return operator(*args, **kwargs or {})

    with Permutes():
        run = run_with(model, "train.precision=bfloat16")
    assert {(torch.bfloat16, count) for count in axes} <= permuted
    assert run.seen.losses == pytest.approx(run.without().seen.losses, rel=0.1)
