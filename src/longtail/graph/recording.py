"""One graph at one shape as a CUDA graph, which reads and writes the same addresses every time.

Inputs that move are copied in, and results are copied out. Only what a forward saves for its
backward stays where it is, and the recording is not replayed while any tensor can see that.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from longtail.torch_internals import foreach_copy_, storage_id, storage_use_count

Record: TypeAlias = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]
"""Records a function without running it. Returns its unwritten results, and its replay."""
_Maker: TypeAlias = Callable[[Sequence[Any], Sequence[Tensor]], Any]
"""Gives one result, from a call's inputs and its copies."""


class Recording:
    """A recording of `run`, to be called in its place on inputs with the same layout.

    Args:
        fixed: The inputs that every replay will find at the same address.
        visible: How many results, from the first, the caller may keep.

    Attributes:
        lent: The addresses of the saved results that lie in its own memory,
        passed: and of those that lie in its fixed inputs.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        inputs: Sequence[Any],
        fixed: Collection[int],
        visible: int,
        record: Record,
    ) -> None:
        self.last_call = 0
        self.lent: set[int] = set()
        self.passed: set[int] = set()
        self._moving = [i for i, x in enumerate(inputs) if _has_data(x) and i not in fixed]
        own = list(inputs)
        for i in self._moving:
            own[i] = inputs[i].new_empty_strided(inputs[i].shape, inputs[i].stride())
        self._expanded = [k for k, i in enumerate(self._moving) if 0 in own[i].stride()]
        self._staged = [_unexpanded(own[i]) for i in self._moving]
        results, self._replay = record(functools.partial(run, *own))
        self._sources: list[Tensor] = []  # Of the copies.
        self._watched: set[int] = set()  # The storages of what it lends.
        self._makers = self._sort(results, own, visible)
        del results, own  # Only its own references may be counted.
        self._idle_counts = self._counts()

    def is_idle(self) -> bool:
        return self._counts() == self._idle_counts

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        given = [inputs[i] for i in self._moving]
        for k in self._expanded:
            given[k] = _unexpanded(given[k])
        if given:
            foreach_copy_(self._staged, given)
        self._replay()
        copies = [torch.empty_like(x) for x in self._sources]
        if copies:
            foreach_copy_(copies, self._sources)
        return [make(inputs, copies) for make in self._makers]

    def _counts(self) -> list[int]:
        return list(map(storage_use_count, self._watched))

    def _sort(self, results: Sequence[Any], own: Sequence[Any], visible: int) -> list[_Maker]:
        """Choose how each result is returned, so that it shares memory as the graph's own does."""
        shown = [storage_id(x) for x in results[:visible] if _has_data(x)]
        copied: dict[int, int] = {}
        makers = []
        for place, x in enumerate(results):
            if not _has_data(x):
                makers.append(_constant(x))
                continue
            storage, viewed = storage_id(x), _viewed(x, own)
            if viewed is not None and (place < visible or viewed not in self._moving):
                makers.append(_view_of_input(x, viewed, own[viewed]))
                if place >= visible:
                    self.passed.add(x.data_ptr())
            elif place >= visible:
                self._watched.add(storage)
                self.lent.add(x.data_ptr())
                makers.append(_constant(x))
            else:
                whole = shown.count(storage) == 1 and _fills_its_storage(x)
                if storage not in copied:
                    copied[storage] = len(self._sources)
                    self._sources.append(x if whole else _bytes_of(x))
                makers.append(_copy(x, copied[storage], whole))
        return makers


def _has_data(x: Any) -> bool:
    return isinstance(x, Tensor) and x.numel() > 0


def _bytes_of(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def _fills_its_storage(x: Tensor) -> bool:
    same = torch.empty_like(x, device="meta").stride() == x.stride()
    return same and x.nbytes == x.untyped_storage().nbytes()


def _unexpanded(x: Tensor) -> Tensor:
    """Undo any broadcast, since nothing can be copied to a tensor whose elements repeat."""
    if 0 not in x.stride():
        return x
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def _viewed(x: Tensor, inputs: Sequence[Any]) -> int | None:
    """The input whose memory this is."""
    kind = storage_id(x), x.dtype
    found = (i for i, y in enumerate(inputs) if _has_data(y) and (storage_id(y), y.dtype) == kind)
    return next(found, None)


def _constant(x: Any) -> _Maker:
    return (lambda *_: x.detach()) if isinstance(x, Tensor) else (lambda *_: x)


def _view_of_input(x: Tensor, i: int, base: Tensor) -> _Maker:
    if x is base:
        return lambda inputs, _: inputs[i]
    shape, strides, offset = x.shape, x.stride(), x.storage_offset() - base.storage_offset()
    return lambda given, _: given[i].as_strided(shape, strides, given[i].storage_offset() + offset)


def _copy(x: Tensor, k: int, whole: bool) -> _Maker:
    if whole:
        return lambda _, copies: copies[k]
    layout = x.storage_offset(), x.shape, x.stride()
    return lambda _, copies: x.new_empty(0).set_(copies[k].untyped_storage(), *layout)
