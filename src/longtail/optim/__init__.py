"""Optimizers over tables. Each updates only the rows that backward reached."""

from longtail.optim.adagrad import Adagrad
from longtail.optim.adam import Adam
from longtail.optim.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam"]
