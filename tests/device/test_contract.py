"""The storage contract: on a device, with any tier or none, a table is the host's bit for bit."""

import random

import numpy as np
import pytest
import torch
from plain.devices import put, same_bits, seen_from_the_host
from plain.state import DIMS, random_keys, state
from storage.test_contract import ACTIONS, FILTERS, POLICIES, Run

import longtail as lt
from longtail.storage import Device, Disk, Memory

# The suite's rows take 20 to 70 bytes, it has up to 4,000, and a batch has about 450.
STACKS = {
    "no tier": lambda path: None,
    "all fit": lambda path: [Device("1MiB")],
    "some fit": lambda path: [Device(30_000)],
    "less than a batch": lambda path: [Device(5000), Memory(15_000), Disk(path)],
    "no row": lambda path: [Device(1)],
}
RULES = {
    "SGD": {},
    "Adagrad": {"lr_decay": 0.1, "weight_decay": 0.1},
    "RowwiseAdagrad": {"initial_accumulator_value": 0.1, "maximize": True},
    "AdagradDecay": {"accumulator_decay_step": 2},
    "Adam": {},
    "AdamW": {},
    "AdamAsync": {"rmsprop": True},
    "FTRL": {"l1": 0.5, "l2": 0.1},
    "FTRL by group": {"l1": 2.0, "group_lasso": True},
    "FTRL at rest": {"lr": 0},
}


class DeviceRun(Run):
    def __init__(self, device, *arguments, **options):
        self.device = device
        super().__init__(*arguments, **options)

    def build(self):
        super().build()
        seen_from_the_host(self.model, self.device)


def _histories():
    """Every rule and every stack. The other pairs are left to a GPU and the long tests."""
    quick = set(
        zip([*STACKS, "some fit", "less than a batch", "some fit"], lt.optim.__all__, strict=True)
    )
    slow = [] if torch.cuda.is_available() else [pytest.mark.slow]
    for stack in STACKS:
        for rule in lt.optim.__all__:
            yield pytest.param(stack, rule, marks=[] if (stack, rule) in quick else slow)


@pytest.mark.parametrize(("stack", "rule"), list(_histories()))
def test_any_history_gives_the_same_table(tmp_path, device, stack, rule):
    data = random.Random(stack + rule)
    options = {
        "admit": data.choice(FILTERS),
        "evict": data.choice(POLICIES),
        "dtype": data.choice(["float32", "bfloat16", "float16"]),
    }
    host = Run(f"memory://{tmp_path}/host", None, rule, **options)
    other = DeviceRun(
        device, f"memory://{tmp_path}/other", STACKS[stack](tmp_path), rule, **options
    )
    length = 80 if device.type == "cuda" else 16
    for seed, action in enumerate([*data.choices(ACTIONS, k=length), "step", "resume"]):
        assert other.apply(action, seed) == host.apply(action, seed)
    assert state(other.table) == state(host.table)


@pytest.mark.parametrize(
    ("stack", "admit", "evict"),
    [
        ("all fit", FILTERS[0], POLICIES[1]),
        ("some fit", FILTERS[0], POLICIES[2]),
        ("some fit", FILTERS[1], POLICIES[3]),
        ("less than a batch", FILTERS[2], POLICIES[1]),
    ],
)
def test_filters_and_eviction_decide_the_same(tmp_path, device, stack, admit, evict):
    """With no read from the host in between, so that rows come and go while they are dirty."""
    host = Run(None, None, "Adagrad", admit=admit, evict=evict)
    other = DeviceRun(device, None, STACKS[stack](tmp_path), "Adagrad", admit=admit, evict=evict)
    for seed in range(100 if device.type == "cuda" else 12):
        assert other.apply("step", seed) == host.apply("step", seed)
    assert state(other.table) == state(host.table)
    assert other.table.stats().evicted > 0
    assert other.table.stats().tiers[0].hit_rate > 0


def _train(device, rule, shapes, steps, bags=6):
    """One collection of tables with these (dim, dtype). On a device, 5 rows of each fit."""
    tables = {
        str(n): lt.Table(dim, seed=n, dtype=dtype, storage=device and Device(60 * dim + 40))
        for n, (dim, dtype) in enumerate(shapes)
    }
    module = seen_from_the_host(lt.nn.EmbeddingBagCollection(tables, "mean"), device)
    shrink = {} if "FTRL" in rule else {"shrink": 0.1, "shrink_every": 3}
    optimizer = getattr(lt.optim, rule.split()[0])(tables, **{"lr": 0.1} | RULES[rule] | shrink)
    rng, keys, outputs = np.random.default_rng(0), random_keys(3 * bags), []
    for _ in range(steps):
        offsets = np.append(0, rng.integers(4, size=bags * len(tables)).cumsum())
        out = module(lt.Jagged(tables, rng.choice(keys, offsets[-1]), offsets))
        out.backward(torch.from_numpy(rng.standard_normal(out.shape, np.float32)))
        optimizer.step()
        outputs.append(out.detach().numpy().tobytes())
    return outputs, [state(table) for table in tables.values()]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_at_dims_on_both_sides_of_a_tile(device, rule):
    shapes = [(1, "float16"), (15, "float32"), (16, "bfloat16"), (17, "float32")]
    if on_gpu := device.type == "cuda":
        shapes = [(dim, dtype) for dim in DIMS for dtype in ("float32", "bfloat16", "float16")]
    steps = 10 if on_gpu else 3
    assert _train(device, rule, shapes, steps) == _train(None, rule, shapes, steps)


def test_rows_of_several_tiles(device):
    shapes = [(31, "float32"), (32, "float16"), (33, "bfloat16"), (129, "float32")]
    assert _train(device, "RowwiseAdagrad", shapes, 3) == _train(None, "RowwiseAdagrad", shapes, 3)


@pytest.mark.real_tiles
def test_keys_and_bags_of_several_tiles(device):
    shapes = [(17, "float32")]
    assert _train(device, "Adam", shapes, 3, bags=33) == _train(None, "Adam", shapes, 3, bags=33)


def test_every_rule_of_the_core_is_covered():
    table = lt.Table(1)
    optimizers = [getattr(lt.optim, n.split()[0])([table], **own) for n, own in RULES.items()]
    names = {one._rule(one.param_groups[0])[0] for one in optimizers}
    assert names == set(lt._core.device.RULES)


def test_a_key_with_terms_on_both_sides_of_the_unrolled_loop(device):
    from longtail.device.launch import TILES

    unroll = TILES["reduce"]["UNROLL"]
    keys = np.repeat(np.arange(5), [1, unroll - 1, unroll, unroll + 1, 2 * unroll + 3])
    keys, grad = np.random.default_rng(0).permutation(keys), torch.randn(len(keys), 3)
    rows = []
    for where in (None, device):
        module = put(lt.nn.Embedding(lt.Table(3, seed=0)), where)
        optimizer = lt.optim.SGD([module.table], lr=1)
        module(keys).backward(grad.to(where))
        optimizer.step()
        rows.append(torch.from_numpy(module.table.lookup(range(5))))
    assert same_bits(*rows)


def test_tiny_and_huge_values_round_as_on_the_host(device):
    magnitudes = np.float32([0, 1e-42, 1e-9, 3e-8, 6e-5, 6.2e-5, 1, 65500, 1e6, 1e17])
    grad = torch.from_numpy(np.stack([magnitudes, -magnitudes]))
    for dtype in ("float32", "bfloat16", "float16"):
        states = []
        for where in (None, device):
            options = {"init": lt.init.Constant(0), "storage": where and Device(999)}
            module = put(lt.nn.Embedding(lt.Table(10, seed=0, dtype=dtype, **options)), where)
            optimizer = lt.optim.SGD([module.table], lr=1)
            for _ in range(2):
                module([-1, 2**62]).backward(grad.to(where))
                optimizer.step()
            states.append(state(module.table))
        assert states[0] == states[1]
