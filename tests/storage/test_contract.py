"""Every stack of tiers gives the table that plain memory gives, bit for bit."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from plain.stacks import STACKS
from plain.state import random_keys, see, state

import longtail as lt

KEYS = random_keys(4000)
FILTERS = [None, lt.admit.Counter(2, 500), lt.admit.Bloom(2, 3000)]
POLICIES = [
    [],
    [lt.evict.Idle(4)],
    [lt.evict.Capacity(900), lt.evict.SmallNorm(0.05, every=3)],
    [lt.evict.Capacity(700, by="frequency", every=2)],
]
ACTIONS = ["step"] * 8 + ["upsert", "accumulate", "remove", "evict", "look", "delta", "resume"]


class Run:
    """A model and its optimizer, which can be resumed from its own deltas."""

    def __init__(self, folder, storage, rule, **options):
        self.folder, self.rule, self.options = folder, rule, options | {"storage": storage}
        self.build()

    def build(self):
        self.table = lt.Table(5, seed=1, **self.options)
        self.model = lt.nn.EmbeddingBag(self.table)
        shrink = {} if self.rule == "FTRL" else {"shrink": 0.1, "shrink_every": 5}
        self.optimizer = getattr(lt.optim, self.rule)([self.table], lr=0.1, **shrink)

    def apply(self, action, seed):
        rng = np.random.default_rng(seed)
        keys = KEYS[(len(KEYS) * rng.random(600) ** 3).astype(int)]
        rows = rng.standard_normal((600, 5), np.float32)
        self.table.prefetch(KEYS[seed % 3 :: 3])  # Some now, and some after they have changed.
        if action == "step":
            out = self.model(keys, np.arange(0, 600, 3))
            out.backward(torch.from_numpy(rows[:200]))
            self.optimizer.step()
            return out.detach().numpy().tobytes()
        if action in ("delta", "resume"):
            lt.save(self.folder, self.model, [self.optimizer], delta=True)
            if action == "resume":
                self.build()
                lt.load(self.folder, self.model, [self.optimizer])
            return None
        calls = {
            "upsert": lambda: self.table.upsert(keys, rows),
            "accumulate": lambda: self.table.accumulate(keys, rows, keys % 2 == 0).tobytes(),
            "remove": lambda: self.table.remove(keys[:200]),
            "evict": self.table.evict,
            "look": lambda: self.table.lookup(keys).tobytes(),
        }
        refused = action == "accumulate" and self.table.dtype != "float32"
        return calls["upsert" if refused else action]()


@pytest.mark.parametrize("rule", lt.optim.__all__)
@pytest.mark.parametrize("stack", STACKS)
def test_any_history_gives_the_same_table(tmp_path, stack, rule):
    data = random.Random(stack + rule)
    options = {
        "admit": data.choice(FILTERS),
        "evict": data.choice(POLICIES),
        "dtype": data.choice(["float32", "bfloat16", "float16"]),
    }
    plain = Run(f"memory://{tmp_path}/plain", None, rule, **options)
    tiered = Run(f"memory://{tmp_path}/tiered", STACKS[stack](tmp_path), rule, **options)
    for seed, action in enumerate([*data.choices(ACTIONS, k=30), "resume"]):
        assert tiered.apply(action, seed) == plain.apply(action, seed)
    assert state(tiered.table) == state(plain.table)


@pytest.mark.parametrize("evict", POLICIES, ids=range(len(POLICIES)))
@pytest.mark.parametrize("admit", FILTERS, ids=lambda admit: type(admit).__name__)
@pytest.mark.parametrize("stack", STACKS)
def test_filters_and_eviction_decide_the_same(tmp_path, stack, admit, evict):
    stacks = None, STACKS[stack](tmp_path)
    plain, tiered = (Run(None, one, "Adagrad", admit=admit, evict=evict) for one in stacks)
    for seed in range(15):
        assert tiered.apply("step", seed) == plain.apply("step", seed)
    assert state(tiered.table) == state(plain.table)
    assert sum(tier.rows for tier in tiered.table.stats().tiers) == len(plain.table) > 0


@pytest.mark.parametrize("dim", [1, 17, 1025])
@pytest.mark.parametrize("stack", STACKS)
def test_a_batch_of_many_pieces_and_a_new_optimizer(tmp_path, stack, dim):
    keys = random_keys(6_000_000 // (40 + 8 * dim))
    tables = [lt.Table(dim, seed=0, storage=one) for one in (None, STACKS[stack](tmp_path))]
    for table in tables:
        for rule in (lt.optim.Adagrad, lt.optim.Adam, lt.optim.SGD):
            see(table, rule([table], lr=0.1), keys)
    assert state(tables[1]) == state(tables[0])


@pytest.mark.parametrize("source", STACKS)
def test_a_checkpoint_loads_onto_any_other_stack(tmp_path, source):
    run = Run(tmp_path / "saved", STACKS[source](tmp_path), "Adam", evict=POLICIES[1])
    for seed, action in enumerate(["step", "step", "step", "delta"] * 4):
        run.apply(action, seed)
    for target in STACKS.values():
        model = lt.nn.EmbeddingBag(lt.Table(5, storage=target(tmp_path)))
        lt.load(tmp_path / "saved", model)
        assert state(model.table) == state(run.table)


@pytest.mark.parametrize("stack", STACKS)
def test_a_copy_has_tiers_of_its_own(tmp_path, stack):
    run = Run(None, STACKS[stack](tmp_path), "SGD")
    run.apply("step", 0)
    twin, before = copy.deepcopy(run.table), state(run.table)
    run.table.clear()
    run.apply("step", 1)
    assert (state(twin), twin.storage) == (before, run.table.storage)


@pytest.mark.parametrize("stack", STACKS)
def test_threads_may_look_up_during_steps_and_saves(tmp_path, stack, monkeypatch):
    monkeypatch.setattr("longtail.checkpoint.parts.PART_BYTES", 4000)
    plain, tiered = (Run(None, one, "Adagrad") for one in (None, STACKS[stack](tmp_path)))
    done = threading.Event()

    def look():
        while not done.is_set():
            tiered.table.lookup(np.random.default_rng().choice(KEYS, 50))

    readers = [threading.Thread(target=look) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        for seed in range(8):
            assert tiered.apply("step", seed) == plain.apply("step", seed)
        lt.save(f"memory://{tmp_path}", tiered.model)
    finally:
        done.set()
        for reader in readers:
            reader.join()
    loaded = lt.nn.EmbeddingBag(lt.Table(5))
    lt.load(f"memory://{tmp_path}", loaded)
    assert state(loaded.table) == state(plain.table)
