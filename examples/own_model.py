"""Your own PyTorch model over Longtail's tables: train it, save it, export it and score with it.

Run `python examples/own_model.py OUT`.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import longtail as lt


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = lt.nn.Embedding(lt.Table(16, admit=lt.admit.Counter(3)))
        items = lt.Table(16, evict=lt.evict.Idle(steps=100_000))  # Two lookups share it.
        self.item, self.basket = lt.nn.Embedding(items), lt.nn.EmbeddingBag(items, mode="mean")
        self.head = nn.Sequential(nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, user, item, basket, offsets):
        x = torch.cat([self.user(user), self.item(item), self.basket(basket, offsets)], 1)
        return self.head(x).squeeze(1).sigmoid()


def draw(rows=256):
    """Made-up rows, in which even users like even items, and odd users odd ones."""
    user, item = 2**60 + torch.randint(200, (rows,)), torch.randint(100, (rows,))
    basket, offsets = torch.randint(100, (3 * rows,)), 3 * torch.arange(rows)
    return (user, item, basket, offsets), (user % 2 == item % 2).float()


def main(out):
    torch.manual_seed(0)
    model = Net()
    sparse = lt.optim.Adagrad(lt.tables(model), lr=0.05)
    dense = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(1, 301):
        inputs, clicks = draw()
        loss = nn.functional.binary_cross_entropy(model(*inputs), clicks)
        dense.zero_grad()
        loss.backward()
        sparse.step()
        dense.step()
        if step % 100 == 0:
            lt.save(out / "checkpoints", model, [sparse, dense], delta=True)
            print(f"step {step}: loss {loss.item():.4f}, {len(model.user.table)} users")

    features = ["user", "item", "basket"]
    lt.export(model, out / "bundle", features=features, example=draw(4)[0], outputs=["click"])
    with lt.Predictor(out / "bundle") as predictor:  # From here on, torch is not needed.
        scores = predictor.predict({"user": 2**60, "item": [2, 3], "basket": [[5, 6]]})["click"]
    print(f"An even user: {scores[0]:.2f} for item 2, {scores[1]:.2f} for item 3")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
