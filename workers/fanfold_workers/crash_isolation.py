"""Shards that may be killing their process take turns in it, so that a death names its cause."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_PATIENCE = 2.0  # a batch that has run for longer is unlikely to be about to kill the process
_LONGEST_RESERVATION = 30.0  # then other jobs go on


class Turns:
    def __init__(self) -> None:
        self._suspects = threading.Lock()
        self._changed = threading.Condition()
        self._batches = 0
        self._reserved_until = 0.0

    @contextmanager
    def take(self, *, is_suspect: bool, is_last_chance: bool) -> Iterator[bool]:
        """Yields whether the batch may start. None does beside a suspect's last chance."""
        with self._suspects if is_suspect else nullcontext():
            with self._changed:
                may_start = self._changed.wait_for(self._is_free, _PATIENCE)
                if is_last_chance:
                    self._reserved_until = time.monotonic() + _LONGEST_RESERVATION
                    self._changed.wait_for(lambda: not self._batches, _PATIENCE)
                self._batches += 1
            try:
                yield may_start
            finally:
                with self._changed:
                    self._batches -= 1
                    if is_last_chance:
                        self._reserved_until = 0
                    self._changed.notify_all()

    def _is_free(self) -> bool:
        return time.monotonic() >= self._reserved_until


OF_THIS_PROCESS = Turns()
