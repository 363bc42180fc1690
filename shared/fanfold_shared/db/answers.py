"""Remembers what a database has answered, so that many threads ask each question once."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

# Then a thread asks by itself. The first may be waiting for a connection that this one holds.
_PATIENCE_SECONDS = 1.0


class Answers:
    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._asking: dict[Hashable, threading.RLock] = {}

    def once(self, question: Hashable, ask: Callable[[], T]) -> T:
        """The first answer stands."""
        if question not in self._known:
            turn = self._asking.setdefault(question, threading.RLock())
            has_turn = turn.acquire(timeout=_PATIENCE_SECONDS)
            try:
                if question not in self._known:
                    self._known.setdefault(question, ask())
            finally:
                if has_turn:
                    turn.release()
        answer: T = self._known[question]
        return answer
