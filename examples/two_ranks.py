"""The model of own_model.py, with its tables sharded over the ranks.

Run `torchrun --nproc-per-node 2 examples/two_ranks.py OUT`.
"""

import sys
from pathlib import Path

import torch
from own_model import Net, draw

import longtail as lt


def main(out):
    model = lt.distributed.shard(Net())  # Rank 0's seeds and weights win.
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)  # Each rank has its own rows.
    sparse = lt.optim.Adagrad(lt.tables(model), lr=0.05)
    dense = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        inputs, clicks = draw()
        loss = torch.nn.functional.binary_cross_entropy(model(*inputs), clicks)
        dense.zero_grad()
        loss.backward()
        sparse.step()
        dense.step()
    sys.stdout.write(f"Rank {rank} holds {len(lt.tables(model)['user'])} users\n")
    lt.save(out, model, [sparse, dense])  # Each rank writes its own rows.
    torch.distributed.destroy_process_group()

    if rank == 0:
        whole = Net().eval()
        lt.load(out, whole)
        inputs, clicks = draw(1000)
        right = (whole(*inputs).round() == clicks).float().mean()
        print(f"One process holds {len(whole.user.table)} users, and gets {right:.0%} right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
