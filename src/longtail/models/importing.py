"""Imports the module of a user's own model, but no code from a run's folder unasked."""

import importlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from longtail.errors import InvalidValueError
from longtail.outputs import is_run

_named_models: set[str] = set()
opened_runs: set[Path] = set()
"""The folders that this process has read as runs, whichever of a run's files they lack."""


def note_named_model(flags: Iterable[Mapping[str, Any]]) -> None:
    """Trust a model that a command's own flags name, as opposed to a file that it reads."""
    sections = (layer.get("model") for layer in flags)
    _named_models.update(str(one.get("name")) for one in sections if isinstance(one, Mapping))


def import_model_module(model: str) -> ModuleType:
    """The module of `module:Class`, from wherever Python finds it or else the working directory."""
    name, guard = model.partition(":")[0], _Guard(model)
    sys.path.append(here := os.getcwd())
    sys.meta_path.insert(sys.meta_path.index(PathFinder), guard)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except (ImportError, SyntaxError) as error:
        raise InvalidValueError(
            f"the model's module {name!r} cannot be imported: {error}; it must be installed, on "
            "PYTHONPATH or in the working directory"
        ) from None
    finally:
        sys.meta_path.remove(guard)
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(here)]


class _Guard:
    """Sees each file before it is imported: the module, its packages, and all that they import."""

    def __init__(self, model: str) -> None:
        self._model = model

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        spec = None if self._model in _named_models else PathFinder.find_spec(name, path)
        if spec and spec.origin and (run := _unnamed_run_of(spec.origin)):
            raise InvalidValueError(
                f"the model {self._model} would run {spec.origin}, which is in the folder of the "
                f"run {run}; if you trust that code, run the command with PYTHONPATH={run}"
            )


def _unnamed_run_of(file: str) -> Path | None:
    """The run that holds the file. PYTHONPATH names a run by its full path only, not as `.`."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    named = [Path(entry).resolve() for entry in entries if os.path.isabs(entry)]
    for parent in (*Path(file).absolute().parents, *Path(file).resolve().parents):
        folder = parent.resolve()
        a_run = folder in opened_runs or is_run(str(folder))
        if a_run and not any(entry.is_relative_to(folder) for entry in named):
            return folder
    return None
