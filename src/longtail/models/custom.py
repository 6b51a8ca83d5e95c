"""Imports and adopts a user's own network, named as `package.module:Class`."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from pydantic import ConfigDict
from torch import Tensor, nn

from longtail.data.features import FeatureSpec
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.models.base import NetOptions, Network, Wants
from longtail.models.schema import Inputs, Schema, Task
from longtail.outputs import is_run
from longtail.wording import suggest

_named_models: set[str] = set()
opened_runs: set[Path] = set()
"""The folders that this process has read as runs, whichever of a run's files they lack."""
_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def note_named_model(flags: Iterable[Mapping[str, Any]]) -> None:
    """Trust a model that a command's own flags name, as opposed to a file that it reads."""
    sections = (layer.get("model") for layer in flags)
    _named_models.update(str(one.get("name")) for one in sections if isinstance(one, Mapping))


def import_model_module(model: str) -> ModuleType:
    """Imports the module of `module:Class`, from Python's path or else the working directory."""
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
    """An import hook that refuses untrusted code from a run's folder.

    It sees each file before it is imported: the module, its packages, and all that they import.
    """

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
    """Finds the run that holds a file, unless PYTHONPATH names it by its full path (not as `.`)."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    named = [Path(entry).resolve() for entry in entries if os.path.isabs(entry)]
    for parent in (*Path(file).absolute().parents, *Path(file).resolve().parents):
        folder = parent.resolve()
        a_run = folder in opened_runs or is_run(str(folder))
        if a_run and not any(entry.is_relative_to(folder) for entry in named):
            return folder
    return None


class CustomOptions(NetOptions):
    """The `[model]` section for a user's own network.

    The class is called with a `Schema`, and with the section's other keys as keywords. It gets
    first-order weights if its attribute `uses_wide` is true. The features whose `pooling` is
    `sequence` come as sequences if `uses_sequences` is true, and mean-pooled otherwise.
    """

    model_config = ConfigDict(extra="allow")
    wants_statistics = False

    def resolved(self, spec: FeatureSpec, tasks: Sequence[Task]) -> Self:
        signature = inspect.signature(self._network_class())
        try:
            signature.bind(None, **self._arguments)
        except TypeError as error:
            known = list(signature.parameters)[1:]
            unknown = [key for key in self._arguments if key not in known]
            hint = suggest(unknown[0], known) if unknown and known else None
            raise InvalidValueError(
                f"{self.name} cannot be called with a schema and the keys of [model]: {error}; "
                + (hint or "its __init__ must take the schema, then those keys as keywords")
            ) from None
        return self

    def wants(self, spec: FeatureSpec) -> Wants:
        kind = self._network_class()
        sequences = list(spec.sequences) if getattr(kind, "uses_sequences", False) else []
        wide = spec.keyed if getattr(kind, "uses_wide", False) else ()
        return Wants([name for name in spec.keyed if name not in sequences], wide, sequences)

    def build(self, schema: Schema) -> Network:
        made = self._network_class()(schema, **self._arguments)
        if next(made.parameters(), None) is None:
            raise InvalidValueError(f"{self.name} has no parameters; give it at least one layer")
        net = made if isinstance(made, Network) else _Adopted(schema, made)
        net.register_forward_hook(self._check_outputs)
        return net

    @property
    def _arguments(self) -> dict[str, Any]:
        return self.model_extra or {}

    def _check_outputs(self, net: Network, arguments: tuple[Inputs], outputs: Any) -> None:
        logits = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        wanted = (arguments[0].numbers.shape[0], len(net.schema.tasks))
        if not isinstance(logits, Tensor) or logits.shape != wanted:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InvalidValueError(
                f"{self.name} returned {got}; its forward must return logits of shape {wanted}, "
                "a row for each input row and a column for each label"
            )

    def _network_class(self) -> type[nn.Module]:
        if not _NAME.fullmatch(self.name) or ".py:" in self.name:
            raise InvalidValueError(
                f"model.name cannot be {self.name!r}; name your own model as module:Class, such as "
                "my_package.models:MyModel, with no folder and no .py"
            )
        path, _, name = self.name.partition(":")
        module = import_model_module(self.name)
        classes = [key for key, value in vars(module).items() if _is_network(value)]
        if not hasattr(module, name):
            hint = suggest(name, classes) if classes else "it defines no torch.nn.Module"
            raise InvalidValueError(f"the module {path!r} has no {name!r}; {hint}")
        kind: type[nn.Module] = getattr(module, name)
        if not _is_network(kind):
            raise InvalidTypeError(f"{self.name} must be a subclass of torch.nn.Module")
        return kind


class _Adopted(Network):
    """Gives a plain module the usual loss and scores."""

    def __init__(self, schema: Schema, module: nn.Module) -> None:
        super().__init__(schema)
        self.own = module

    def forward(self, inputs: Inputs) -> Any:
        return self.own(inputs)


def _is_network(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)
