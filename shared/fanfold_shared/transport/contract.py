"""How processes wake each other. SQL is the truth, so any message may be lost or doubled.

A message names one shard, and goes to one thread of a lane (see model/lanes.py). A notification
names a topic, and goes to every process.
"""

from collections.abc import Callable, Sequence
from typing import Protocol


class Inbox(Protocol):
    """One thread's subscription to a lane. It is given one shard at a time."""

    def take(self, timeout: float | None = None) -> int | None:
        """Acknowledge the shard taken before, and wait for the next. None once closed.

        Raises TimeoutError if none comes in time.
        """

    def step_aside(self) -> None:
        """The thread has found other work. Give messages to others until it calls `take`."""

    def close(self) -> None:
        """Take no more, and wake a waiting `take`. Safe to call from any thread."""


class Transport(Protocol):
    """Safe to use from any thread. No method raises or waits because the broker is away."""

    @property
    def problem(self) -> str | None:
        """Why messages are not moving now, in words that hold no secret."""

    def publish(self, lane: str, shard_ids: Sequence[int]) -> None:
        """Tell one thread of the lane about each shard."""

    def inbox(self, lane: str) -> Inbox: ...

    def leave_to_others(self, shard_id: int) -> None:
        """This process cannot do the shard, so give other processes a chance to take it first."""

    def notify(self, topic: str) -> None:
        """Tell every listening process, this one included, to look at the tables now."""

    def listen(self, on_notification: Callable[[str], None]) -> None:
        """Have each notification's topic passed to a callback, which must return at once."""

    def flush(self, timeout: float) -> bool:
        """Wait until all that was published is confirmed, and say whether it was."""

    def close(self) -> None: ...
