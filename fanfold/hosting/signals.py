"""The first SIGTERM or SIGINT asks a process to stop. The second ends it at once."""

import os
import queue
import signal
from collections.abc import Callable
from contextlib import suppress


class Stop:
    """Like an Event for the main thread to wait on, but safe to set from a signal handler."""

    def __init__(self) -> None:
        self._is_set = False
        self._wakers: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._is_set = True
        self._wakers.put(None)

    def wait(self, seconds: float) -> bool:
        if not self._is_set:
            with suppress(queue.Empty):
                self._wakers.get(timeout=seconds)
        return self._is_set


def on_every_signal(handle: Callable[[int], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, frame: handle(received))


def on_signal(stop: Callable[[], object], before_exit: Callable[[], object] = lambda: None) -> None:
    def exit_now(number: int) -> None:
        try:
            before_exit()
        finally:
            os._exit(128 + number)

    def first(number: int) -> None:
        on_every_signal(exit_now)
        stop()

    on_every_signal(first)
