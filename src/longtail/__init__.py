"""Longtail trains and serves recommendation models whose ids never stop growing.

Names load on first use, so importing the package is quick and only the torch parts load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from longtail.errors import LongtailError

if TYPE_CHECKING:
    from longtail import admit, distributed, evict, init, nn, optim, storage
    from longtail.checkpoint import load, save
    from longtail.exporting import export
    from longtail.graph import compile
    from longtail.nn.jagged import Jagged
    from longtail.nn.tabulated import tabulate
    from longtail.optim.clip import clip_grad_norm_
    from longtail.serving.predictor import Predictor
    from longtail.table.discovery import tables
    from longtail.table.keys import keys
    from longtail.table.table import Table
    from longtail.training.api import train
    from longtail.training.batches import Batches

__version__ = "0.1.0"
__all__ = [
    "Batches",
    "Jagged",
    "LongtailError",
    "Predictor",
    "Table",
    "admit",
    "clip_grad_norm_",
    "compile",
    "distributed",
    "evict",
    "export",
    "init",
    "keys",
    "load",
    "nn",
    "optim",
    "save",
    "storage",
    "tables",
    "tabulate",
    "train",
]

_HOMES = {
    "Batches": "training.batches",
    "Jagged": "nn.jagged",
    "Predictor": "serving.predictor",
    "Table": "table.table",
    "clip_grad_norm_": "optim.clip",
    "compile": "graph",
    "export": "exporting",
    "keys": "table.keys",
    "load": "checkpoint",
    "save": "checkpoint",
    "tables": "table.discovery",
    "tabulate": "nn.tabulated",
    "train": "training.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'longtail' has no attribute {name!r}")
        if name in _HOMES:
            globals()[name] = getattr(import_module(f"longtail.{_HOMES[name]}"), name)
            return globals()[name]
        return import_module(f"longtail.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
