"""Lets a trainer or a server stop at a moment of its choosing after Ctrl-C or SIGTERM."""

import os
import signal
import threading
import time
from typing import Any, Self

from longtail.outages import stop_waiting

_ECHO_SECONDS = 0.1  # Wrappers such as `timeout` deliver one signal twice.


class Interrupted(KeyboardInterrupt):
    """Training was stopped by a signal, and saved at `step`."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}, and saved at step {step:,}")
        self.status = 128 + number


class StopRequest:
    """A context that defers the first Ctrl-C or SIGTERM, and only records it in `number`.

    A second signal ends the process. Only the main thread may handle signals, so on any other it
    does nothing.
    """

    def __init__(self) -> None:
        self.number: int | None = None
        self._time = 0.0
        self._replaced: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._replaced[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        stop_waiting(False)
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        if self.number is None:
            self.number, self._time = number, time.monotonic()
            stop_waiting()
        elif time.monotonic() - self._time > _ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)  # Process 1 of a container survives that.
