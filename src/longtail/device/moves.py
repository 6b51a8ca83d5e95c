"""Keeps the device in step with the host's record of it.

Once the core has filled an arena, its record says that the rows have moved. Nothing may come
between that and the kernels that move them.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds slow enum conversions.
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from longtail.device import launch
from longtail.device.link import StagingArena
from longtail.device.mirror import Mirror, Transit


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off until the block ends, so that whoever catches it can still save."""
    in_main = threading.current_thread() is threading.main_thread()
    if not (in_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


def carry_out(
    arena: StagingArena,
    jobs: launch.Jobs,
    first_row_word: int,
    tiered: Sequence[Mirror],
    then: Callable[..., None] | None = None,
) -> None:
    """Sends the arena, moves its rows, launches `then`, and starts back those that must leave."""
    try:
        arena.send()
        if not tiered:
            return
        launch.exchange(jobs, arena.device)
        if then:
            then(jobs, arena.device)
        if launch.any_has(jobs, "leaving"):
            transit = Transit(arena, first_row_word, list(dict.fromkeys(tiered)))
            for mirror in tiered:
                mirror.transit = transit
    except BaseException:
        for mirror in tiered:  # If the host has every row, an empty tier will do.
            mirror.is_lost = mirror.is_dirty
            if not mirror.is_lost:
                mirror.core.clear()
        raise
