"""One row's call, its `ctx`, and the queue in which a shard's calls wait for their turn."""

import asyncio
import math
import threading
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import ClaimRow
from fanfold_shared.runtime.run_context import RunContext, RunFacts
from fanfold_shared.sources import Page
from fanfold_workers.calls.results import Result
from fanfold_workers.context import key_for, occasion_of

# The event loop changes it, except that the shard's thread may make an answered call new again.
State = Literal["new", "queued", "out", "backing_off", "answered", "failed"]


class Reading(NamedTuple):
    """A row as it was last read ahead."""

    page: Page
    ctx: "CallContext"
    number: int  # in the page
    fingerprint: str
    size: int  # in bytes
    ends_unit: bool


@dataclass(slots=True, eq=False)
class Call:
    place: str
    row: Reading
    queue: "Queue"
    state: State = "new"
    turn: int = 0  # a shard's calls start in this order
    is_urgent: bool = False
    attempts: int = 0
    began: float = 0.0
    task: asyncio.Task[None] | None = None
    is_running: bool = False
    result: Result | None = None
    error: BaseException | None = None

    def __lt__(self, other: "Call") -> bool:
        return self.turn < other.turn


@dataclass(eq=False)
class Queue:
    """What a shard's thread and the event loop share. Each number has only one writer."""

    woken: threading.Event = field(default_factory=threading.Event)
    # Each call gets a copy, which has the fields for its logs and nothing that another call set.
    context: Context = field(default_factory=copy_context)
    retries_in_place: bool = True
    is_stopped: bool = False
    waiting: list[Call] = field(default_factory=list)  # a heap
    out: set[Call] = field(default_factory=set)
    backing_off: set[Call] = field(default_factory=set)
    low_water: int = 0  # the shard's thread is woken when so few are waiting
    started: int = 0
    booked: float = math.inf  # how many may have started, under `rate=`
    answered: int = 0
    bytes_in: int = 0
    bytes_out: int = 0


def _no_database() -> NoReturn:
    raise UsageError(
        "The function given to map() runs outside any transaction, so its ctx has no db, session "
        "or add(). Return what is to be saved, and write it in the handler."
    )


class CallContext(RunContext):
    """The `ctx` of the function given to `.map`."""

    def __init__(self, facts: RunFacts, row: ClaimRow, page: Page) -> None:
        super().__init__(facts, _no_database)
        self._occasion = occasion_of(row, facts.follows_stamps)
        self._page = page

    @property
    def parents(self) -> tuple[Any, ...]:
        """The item of each outer level, outermost first."""
        return self._page.parents

    @property
    def session(self) -> NoReturn:
        _no_database()

    def add(self, *_: object) -> NoReturn:
        _no_database()

    def idempotency_key(self, item: Any) -> str:
        """The same whenever this item is done again, and the same as in the handler."""
        return key_for(self._occasion, self._page.identity(item))
