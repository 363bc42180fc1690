"""Shards that may be killing their process take turns in it, so that a death names its cause."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 2.0  # a batch that has run for longer is unlikely to be about to kill the process
_LONGEST_RESERVATION = 30.0  # then other jobs go on


class Turns:
    def __init__(self) -> None:
        self._has_suspect = False
        self._changed = threading.Condition()
        self._batches = 0
        self._reserved_until = 0.0

    @contextmanager
    def take(self, *, is_suspect: bool, is_last_chance: bool) -> Iterator[bool]:
        """Yields whether the batch may start. It waits a little, and then says no.

        Only one suspect runs at a time, and nothing at all starts beside its last chance.
        """
        with self._changed:
            may_start = self._changed.wait_for(
                lambda: self._is_free() and not (is_suspect and self._has_suspect), _PATIENCE
            )
            if may_start:
                self._has_suspect |= is_suspect
                if is_last_chance:
                    self._reserved_until = time.monotonic() + _LONGEST_RESERVATION
                    self._changed.wait_for(lambda: not self._batches, _PATIENCE)
                self._batches += 1
        try:
            yield may_start
        finally:
            if may_start:
                self._leave(is_suspect, is_last_chance)

    def _leave(self, is_suspect: bool, is_last_chance: bool) -> None:
        with self._changed:
            self._batches -= 1
            self._has_suspect &= not is_suspect
            if is_last_chance:
                self._reserved_until = 0
            self._changed.notify_all()

    def _is_free(self) -> bool:
        return time.monotonic() >= self._reserved_until


OF_THIS_PROCESS = Turns()
