"""Optimizers over tables. Each updates only the rows that backward reached."""

# Users' pickles name each optimizer's module, so none may move.

from longtail.optim.adagrad import Adagrad, RowwiseAdagrad
from longtail.optim.adagrad_decay import AdagradDecay
from longtail.optim.adam import Adam, AdamAsync, AdamW
from longtail.optim.ftrl import FTRL
from longtail.optim.sgd import SGD

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "AdagradDecay",
    "Adam",
    "AdamAsync",
    "AdamW",
    "RowwiseAdagrad",
]
