"""`lt.compile`, and the module that it returns."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from longtail.errors import InvalidTypeError

if TYPE_CHECKING:
    from longtail.graph.backend import CompilerBackend

_INNER = "_orig_mod"  # As torch.compile names it, so that whatever unwraps one unwraps the other.
_numbers = itertools.count()


def compile(module: nn.Module, static_alloc: bool = True) -> "Compiled":
    """A module that computes what `module` does, faster, with the same parameters and tables.

    The first call in each mode captures the forward and the backward, which takes seconds.

    Args:
        static_alloc: whether intermediates share a planned arena or, on a GPU, a CUDA graph.
    """
    if not isinstance(module, nn.Module):
        raise InvalidTypeError(
            f"lt.compile takes a torch.nn.Module, not {module!r}; "
            "make a function the forward of a module"
        )
    if not isinstance(static_alloc, bool):
        raise InvalidTypeError(f"static_alloc must be True or False, not {static_alloc!r}")
    return Compiled(getattr(module, _INNER, module), static_alloc)


class Compiled(nn.Module):
    """Stands for its module: attributes, the mode and the state dict are that module's own."""

    _orig_mod: nn.Module

    def __init__(
        self,
        module: nn.Module,
        static_alloc: bool,
        *,
        _without: Collection[str] = (),
        _whole: bool = False,
    ) -> None:
        super().__init__()
        self._modules[_INNER] = module
        vars(self)["_settings"] = static_alloc, _without, _whole
        self._register_state_dict_hook(_hide_inner)  # type: ignore[no-untyped-call]
        self._register_load_state_dict_pre_hook(_find_inner)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_hide_inner_in_errors)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Another capture, or an export, sees the plain module.
            return self._orig_mod(*args, **kwargs)
        backend = self._backend
        result = self._captured(self._orig_mod, *args, **kwargs)
        if not (backend.captures or backend.others or backend.eager):
            backend.note(
                "no graph was captured; look up tables before a loop or an nn.Sequential, not "
                "inside it"
            )
        if backend.unreported:
            backend.warn()
        return result

    def explain(self) -> str:
        """Print each captured graph with its fusions and its memory plan, and return that text."""
        from longtail.graph.explain import describe, describe_replay

        backend, lines = self._backend, []
        for number, capture in enumerate(backend.captures, 1):
            lines += [f"Graph {number} of {len(backend.captures)}", *describe(capture), ""]
        for number, replay in enumerate(backend.replays, 1):
            lines += [
                f"Graph {number} of {len(backend.replays)} on a GPU",
                *describe_replay(replay),
            ]
        if plain := backend.others - len(backend.replays):
            lines.append(f"Graphs on another device, run as captured: {plain}")
        lines += [f"Runs eagerly: {reason}" for reason in backend.eager]
        text = "\n".join(lines).strip() or "Nothing is captured until the module is called."
        print(text)
        return text

    @functools.cached_property
    def _backend(self) -> "CompilerBackend":
        from longtail.graph.backend import CompilerBackend  # Loads torch's compiler.

        return CompilerBackend(type(self._orig_mod).__name__, *self._settings[:2])

    @functools.cached_property
    def _captured(self) -> Callable[..., Any]:
        from longtail.graph.dynamo import configured

        options: dict[str, Any] = {"fullgraph": True, "dynamic": False} if self._settings[2] else {}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            options["isolate_recompiles"] = True
        # torch keeps its captures and its guesses at shapes by code object, so each has its own.
        code = _call.__code__.replace(co_name=f"call_{next(_numbers)}")
        entry = types.FunctionType(code, globals())
        return configured(torch.compile(entry, backend=self._backend, **options))

    @property
    def training(self) -> bool:
        return self._orig_mod.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "_settings" in vars(self):  # Not while `nn.Module` initialises this one.
            self._orig_mod.training = mode

    def __getattr__(self, name: str) -> Any:
        inner = vars(self).get("_modules", {}).get(_INNER)
        if inner is None or name.startswith("__"):
            raise AttributeError(name)
        return inner if name == _INNER else getattr(inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_settings" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)

    def register_buffer(self, *arguments: Any, **options: Any) -> None:
        self._orig_mod.register_buffer(*arguments, **options)

    def register_parameter(self, *arguments: Any, **options: Any) -> None:
        self._orig_mod.register_parameter(*arguments, **options)

    def add_module(self, *arguments: Any, **options: Any) -> None:
        self._orig_mod.add_module(*arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        """A copy captures for itself."""
        return {k: v for k, v in vars(self).items() if k not in ("_backend", "_captured")}


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _move(entries: dict[str, Any], old: str, new: str) -> None:
    moved = {key: entries.pop(key) for key in list(entries) if key.startswith(old)}
    entries |= {new + key.removeprefix(old): entry for key, entry in moved.items()}


def _hide_inner(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    _move(state, f"{prefix}{_INNER}.", prefix)


def _find_inner(state: dict[str, Any], prefix: str, *_: Any) -> None:
    _move(state, prefix, f"{prefix}{_INNER}.")


def _hide_inner_in_errors(_: nn.Module, keys: Any) -> None:
    for names in (keys.missing_keys, keys.unexpected_keys):
        names[:] = [name.replace(f"{_INNER}.", "") for name in names]
