"""A small model with every kind of module, and a shared table."""

import torch

import longtail as lt


class Net(torch.nn.Module):
    def __init__(self, dim=4, **options):
        super().__init__()
        items = lt.Table(dim, **options)
        self.user = lt.nn.Embedding(lt.Table(dim, **options))
        self.items = lt.nn.EmbeddingBag(items)
        self.context = lt.nn.EmbeddingBagCollection({"a.b": lt.Table(1, **options), "item": items})
        self.head = torch.nn.Sequential(
            torch.nn.Linear(3 * dim + 1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )

    def forward(self, user, items):
        jagged = lt.Jagged(["a.b", "item"], items[:, :2].T.flatten(), range(2 * len(user) + 1))
        return self.head(torch.cat([self.user(user), self.items(items), self.context(jagged)], 1))


def batch(step, size=16):
    generator = torch.Generator().manual_seed(step)
    return [torch.randint(60, shape, generator=generator) for shape in ((size,), (size, 5))]


def optimizers_of(model, sparse=lt.optim.Adam):
    return [torch.optim.Adam(model.parameters(), lr=0.01), sparse(lt.tables(model), lr=0.01)]


def train(model, optimizers, steps):
    for step in steps:
        (model(*batch(step)) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
