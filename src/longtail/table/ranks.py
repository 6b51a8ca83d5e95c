"""The processes that train one model together, as far as code without torch needs them."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from longtail.errors import LongtailError, StateError, StorageError

_T = TypeVar("_T")


class Ranks:
    """This class is one process alone. With several, all must make the same calls in order.

    Values travel as JSON.
    """

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that does what only one may do."""
        return self.rank == 0

    def all_to_all(self, messages: Sequence[bytes]) -> list[bytes]:
        """Sends a message to each rank, and returns the one from each."""
        return list(messages)

    def all_reduce_or(self, flags: int) -> int:
        """The bits that any rank has set. It is the cheapest call."""
        return flags

    def gather(self, value: _T) -> list[_T]:
        """Each rank's value."""
        if self.size == 1:
            return [value]
        return list(map(json.loads, self.all_to_all([json.dumps(value).encode()] * self.size)))

    def gather_results(self, work: Callable[[], _T]) -> list[_T]:
        """What `work` returns on each rank. If it raises on any, all raise the first such error."""
        if self.size == 1:
            return [work()]
        failure, outcome = None, dict[str, Any]()
        try:
            outcome["value"] = work()
        except Exception as error:
            failure, outcome = error, _described(error)
        outcomes = self.gather(outcome)
        for rank, one in enumerate(outcomes):
            if "value" not in one:
                raise failure if failure and one == outcome else _rebuilt(one, rank)
        return [one["value"] for one in outcomes]

    def run_on_all(self, work: Callable[[], _T]) -> _T:
        """As `gather_results`, but it returns only this rank's result, which may be anything."""
        own: list[_T] = []
        self.gather_results(lambda: own.append(work()))
        return own[0]

    def run_on_leader(self, work: Callable[[], _T]) -> _T:
        """Only the leader does the work. All get its result, or its error."""
        result: Any = self.gather_results(lambda: work() if self.leads else None)[0]
        return result  # type: ignore[no-any-return]


ALONE = Ranks()


def _described(error: Exception) -> dict[str, Any]:
    if isinstance(error, LongtailError):
        return {"kind": type(error).__name__, "message": str(error)}
    kind = StorageError if isinstance(error, OSError) else StateError
    return {"kind": kind.__name__, "message": f"{type(error).__name__}: {error}"}


def _rebuilt(outcome: dict[str, Any], rank: int) -> LongtailError:
    kinds = (kind for kind in _descendants(LongtailError) if kind.__name__ == outcome["kind"])
    kind = next(kinds, StateError)
    error = kind.__new__(kind)  # Its `__init__` may want more than a message.
    error.args = (f"on rank {rank}, {outcome['message']}",)
    return error


def _descendants(kind: type[LongtailError]) -> Iterator[type[LongtailError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _descendants(child)
