"""The dense state of a model and of its optimizers: capturing it, and putting it back."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from longtail.checkpoint import groups, tree
from longtail.checkpoint.report import LoadReport
from longtail.errors import CheckpointError, InvalidTypeError
from longtail.table.discovery import dense_only, plain_path, unwrapped


def as_list(optimizers: Any) -> list[Any]:
    """Checks and lists optimizers, schedulers, or anything with a state dict. One alone is fine."""
    listed = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    for one in listed:
        if not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
            raise InvalidTypeError(f"optimizers must be a list of optimizers, but has {one!r}")
    return listed


@contextmanager
def _without_tables() -> Iterator[None]:
    token = dense_only.set(True)
    try:
        yield
    finally:
        dense_only.reset(token)


def _model_state(model: Any) -> dict[str, Any]:
    with _without_tables():
        state: dict[str, Any] = unwrapped(model).state_dict()
    return state


def _kind(optimizer: Any) -> str:
    """Names a kind, as in "torch.Adam": lt.optim and torch.optim share names, but not state."""
    kind = type(optimizer)
    return f"{kind.__module__.partition('.')[0]}.{getattr(kind, '_saved_as', kind.__name__)}"


def capture(model: Any, optimizers: Sequence[Any]) -> bytes:
    state = {plain_path(name): value for name, value in _model_state(model).items()}
    saved = [
        {"kind": _kind(one), "groups": names, "state": one.state_dict()}
        for one, names in zip(optimizers, groups.named(model, optimizers), strict=True)
    ]
    return tree.encode({"model": state, "optimizers": saved})


class Restoration:
    """Saved dense state, matched against a model and its optimizers but not yet applied."""

    def __init__(self, data: bytes, model: Any, optimizers: Sequence[Any], report: LoadReport):
        saved = tree.decode(data)
        self._model = unwrapped(model)
        own = _model_state(model)
        self._entries = _match_model(saved["model"], own, report)
        self._optimizers = _match_optimizers(saved["optimizers"], model, optimizers, report)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Applies it, and takes it back if that or the block fails."""
        before = copy.deepcopy(_model_state(self._model))
        optimizers_before = [(one, one.state_dict()) for one, _ in self._optimizers]
        try:
            entries = copy.copy(before)  # With the modules' version metadata.
            entries.update(self._entries)
            self._put(entries, self._optimizers)
            yield
        except BaseException:
            self._put(before, optimizers_before)
            raise

    def _put(self, entries: dict[str, Any], optimizers: Sequence[tuple[Any, Any]]) -> None:
        try:
            with _without_tables():
                self._model.load_state_dict(entries)
            for optimizer, state in optimizers:
                optimizer.load_state_dict(state)
        except (RuntimeError, ValueError, KeyError) as error:
            raise CheckpointError(f"the saved dense state does not fit: {error}") from error


def _match_model(saved: dict[str, Any], own: dict[str, Any], report: LoadReport) -> dict[str, Any]:
    entries, left = {}, dict(saved)
    for own_name, value in own.items():
        name = plain_path(own_name)
        if name not in left:
            report.new.append(name)
        elif _shape(value) not in (None, _shape(left[name])):
            report.new.append(name)
            report.skipped[name] = f"saved as {_shape(left.pop(name))}, but is {_shape(value)}"
        else:
            entries[own_name] = left.pop(name)
            report.loaded.append(name)
    report.skipped.update(dict.fromkeys(left, "not in the model"))
    return entries


def _match_optimizers(
    saved: list[dict[str, Any]], model: Any, optimizers: Sequence[Any], report: LoadReport
) -> list[tuple[Any, Any]]:
    """Pairs each optimizer with a saved one of its kind and members. Others may stay unused."""
    matched, left, fresh = [], list(saved), set(report.new)
    for position, own in enumerate(groups.named(model, optimizers)):
        optimizer = optimizers[position]
        name = f"optimizer {position} ({_kind(optimizer)})"
        usable = all(map(fresh.isdisjoint, own))  # Or its state would have the wrong shapes.
        for index, one in enumerate(left if usable else ()):
            same_kind = one["kind"] == _kind(optimizer)
            if same_kind and (state := groups.fitted(one["state"], one["groups"], own)) is not None:
                matched.append((optimizer, state))
                report.loaded.append(name)
                del left[index]
                break
        else:
            report.new.append(name)
    return matched


def _shape(value: Any) -> tuple[int, ...] | None:
    known = torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
    return tuple(value.shape) if known else None
