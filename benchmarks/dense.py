"""Whole training steps under lt.compile, beside eager PyTorch, their GEMM floor and the peers.

`python -m benchmarks.dense [PART...]` runs some of the parts: standard, memory, zoo, mlp, fusions.
"""

import copy
import importlib.util
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils._python_dispatch import TorchDispatchMode

import longtail as lt
from benchmarks import contenders, dense_fusions, dense_mlp, networks
from benchmarks.harness import interleave, print_table
from benchmarks.workloads import BATCH, LR, ONE_HOT, THREADS
from benchmarks.zoo import model_and_batches
from longtail.graph.explain import intermediates

ROUNDS, TURN, BATCHES = 8, 5, 200
Step = Callable[[int], object]


def training(net: nn.Module, tables: contenders.Contender) -> Step:
    numbers, labels = torch.randn(BATCH, networks.NUMBERS), torch.rand(BATCH, 1).round()
    optimizer = torch.optim.Adagrad(net.parameters(), lr=LR, fused=True)

    def step(batch: int) -> None:
        binary_cross_entropy_with_logits(net(tables.lookup(batch), numbers), labels).backward()
        tables.update()
        optimizer.step()
        optimizer.zero_grad()

    return step


def torchrec(indices: np.ndarray) -> contenders.Contender:
    """Its fused collection: FBGEMM's table-batched kernels, with Adagrad inside backward."""
    from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    configs = [
        EmbeddingBagConfig(size, ONE_HOT.dim, name=name, feature_names=[name])
        for name, size in zip(ONE_HOT.features, ONE_HOT.sizes, strict=True)
    ]
    module = FusedEmbeddingBagCollection(
        configs, torch.optim.Adagrad, {"lr": LR}, device=torch.device("cpu")
    )
    offsets = torch.from_numpy(ONE_HOT.offsets())
    batches = [
        KeyedJaggedTensor(ONE_HOT.features, torch.from_numpy(batch.ravel()), offsets=offsets)
        for batch in indices
    ]
    return contenders.Contender(
        lambda batch: module(batches[batch % len(batches)]).values(), lambda: None, torch.empty(0)
    )


def page_faults(step: Step, calls: int = 20) -> float:
    """For each step, over a run of them with nothing in between."""
    for call in range(TURN):
        step(call)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for call in range(TURN, TURN + calls):
        step(call)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / calls


class Allocations(TorchDispatchMode):
    """Adds up the new tensors that operators make for the rows of a batch."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not any(one.alias_info for one in operator._schema.returns):
            tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(result))
            self.bytes += sum(x.nbytes for x in tensors if "unsafe" not in str(operator))
        return result


def memory(compiled: nn.Module, *inputs: object) -> list[str]:
    """The arena; and its share of the intermediates, before the fusions and after."""
    net = copy.deepcopy(compiled._orig_mod)
    leaves = [x for x in torch.utils._pytree.tree_leaves(inputs) if x.requires_grad]
    with Allocations() as made:
        output = net(*inputs)
        grads = torch.autograd.grad(output.sum(), [*leaves, *net.parameters()])
    eager = made.bytes - sum(x.nbytes for x in (output, *grads))
    pool = compiled._backend.captures[-1].pool
    shares = (f"{pool.plan.size / total:.2f}" for total in (eager, intermediates(pool)))
    return [f"{pool.plan.size / 2**20:.1f}", *shares]


def race(steps: dict[str, Step], warm: int) -> dict[str, float]:
    for step in steps.values():
        for call in range(warm):
            step(call)
    return interleave(steps, ROUNDS, TURN)


MEMORY = ["arena, MiB", "÷ eager's intermediates", "÷ those left after fusion"]


def standard() -> None:
    indices = ONE_HOT.indices(BATCHES)
    ours = contenders.longtail(ONE_HOT, indices)
    peer = torchrec(indices) if importlib.util.find_spec("torchrec") else None
    if peer is None:
        print("TorchRec is not installed, so its column is empty; docs/performance.md says how.")
    for batch in range(BATCHES):
        for tables in filter(None, (ours, peer)):
            tables.lookup(batch).backward(ours.grad)
            tables.update()
    times = []
    for kind in (networks.DLRM, networks.DeepFM):
        net = kind()
        compiled = lt.compile(copy.deepcopy(net))
        steps = {"compiled": training(compiled, ours), "eager": training(copy.deepcopy(net), ours)}
        steps["floor"] = networks.gemm_floor(net)
        if peer:
            steps["TorchRec"] = training(net, peer)
        ms = race(steps, warm=3)
        times.append(
            [kind.__name__, *(f"{ms[n]:.1f}" if n in ms else "" for n in _STANDARD)]
            + [f"{ms['compiled'] / ms['floor']:.2f}"]
            + [f"{ms[n] / ms['compiled']:.2f}" if n in ms else "" for n in ("eager", "TorchRec")]
        )
    ratios = ["÷ floor", "eager ÷ compiled", "TorchRec ÷ compiled"]
    print_table("A whole step, ms", ["", *_STANDARD, *ratios], times)


def standard_memory() -> None:
    tables = contenders.longtail(ONE_HOT, ONE_HOT.indices(ROUNDS * TURN), filled=False)
    for batch in range(ROUNDS * TURN):
        tables.step(batch)
    rows = []
    for kind in (networks.DLRM, networks.DeepFM):
        compiled = lt.compile(kind())
        faults = [f"{page_faults(training(net, tables)):.0f}" for net in (compiled, kind())]
        inputs = tables.grad.clone().requires_grad_(), torch.randn(BATCH, networks.NUMBERS)
        rows.append([kind.__name__, *faults, *memory(compiled, *inputs)])
    print_table("Memory", ["", "page faults a step", "eager", *MEMORY], rows)


_STANDARD = ["compiled", "eager", "TorchRec", "floor"]


def zoo_training(model: nn.Module, net: nn.Module, batches: list) -> Step:
    dense = torch.optim.Adagrad(net.parameters(), lr=LR, fused=True)
    optimizers = dense, lt.optim.Adagrad(lt.tables(model), lr=LR)

    def step(number: int) -> None:
        batch = batches[number % len(batches)]
        model.loss(net(model.look_up(batch)), batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def zoo_rows() -> Iterator[list[str]]:
    for name in ("din", "mmoe", "ple"):
        model, batches = model_and_batches(name, 4 * TURN)
        twin = copy.deepcopy(model)
        compiled = lt.compile(model.net)
        steps = {
            "compiled": zoo_training(model, compiled, batches),
            "eager": zoo_training(twin, twin.net, batches),
        }
        ms = race(steps, warm=len(batches))
        faults = (f"{page_faults(step):.0f}" for step in steps.values())
        gain = f"{ms['eager'] / ms['compiled']:.2f}"
        costs = memory(compiled, model.look_up(batches[0]))
        yield [name, *(f"{t:.1f}" for t in ms.values()), gain, *faults, *costs]


def zoo() -> None:
    header = ["", "compiled", "eager", "eager ÷ compiled", "page faults a step", "eager", *MEMORY]
    print_table("A whole step of the zoo's models, ms", header, zoo_rows())


PARTS = {
    "standard": standard,
    "memory": standard_memory,
    "zoo": zoo,
    "mlp": dense_mlp.main,
    "fusions": dense_fusions.main,
}


def run(name: str) -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    PARTS[name]()


def main() -> None:
    """Each part in a process of its own, since page faults depend on what malloc has seen."""
    for name in sys.argv[1:] or PARTS:
        # Huge pages for torch's own memory, which is TorchRec's fastest setting.
        extra = {"THP_MEM_ALLOC_ENABLE": "1"} if name == "standard" else {}
        command = [sys.executable, "-c", f"from benchmarks.dense import run; run({name!r})"]
        subprocess.run(command, env=os.environ | extra, check=True)


if __name__ == "__main__":
    main()
