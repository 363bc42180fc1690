"""The models that the terminal, the JSON API and the dashboard show, with their paging and times.

Times are aware, in UTC. Fields of type `Text` may hold users' text. Passwords in URLs are hidden
here; escaping is left to whoever displays it.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, TypeVar, overload

from pydantic import AfterValidator, BaseModel

from fanfold_shared.model.error_text import without_passwords
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.states import RunState as RunState
from fanfold_shared.store.events import Kind
from fanfold_shared.store.reconciling import Verdict

Text = Annotated[str, AfterValidator(without_passwords)]
Item = TypeVar("Item")

PAGE = 50
LARGEST_PAGE = 500


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: int | str | None = None  # pass it as `after` for the next page


class TwoWayPage(Page[Item], Generic[Item]):
    previous: int | None = None  # pass it as `before` for the page before


class Reason(BaseModel):
    """Why something is not moving, and what to do about it."""

    code: Literal[
        "no_worker",
        "no_planner",
        "no_ticker",
        "unknown_job",
        "other_shape",
        "open_writers",
        "schedule",
        "turn",
        "start_time",
        "paused",
        "backoff",
        "held",
        "rate",
        "rest",
        "hours",
        "pace",
        "busy",
        "broker",
        "silent_node",
        "stuck",
        "write_lock",
    ]
    message: Text
    cure: Text
    is_fault: bool = True  # False where waiting is enough
    run_id: int | None = None  # the run that it waits behind
    stack: Text | None = None


class Event(BaseModel):
    at: datetime
    kind: Kind
    message: Text
    run_id: int | None  # None if it befell a job or the fleet
    by: str | None = None  # who did it, unless Fanfold did
    via: str | None = None  # from where
    note: Text | None = None

    def __str__(self) -> str:
        who = f" By {self.by}, from {self.via}." if self.by else ""
        return f"{self.message}{who}" + (f" Note: {self.note}" if self.note else "")


class RunSummary(BaseModel):
    id: int
    job: str
    state: RunState
    origin: str
    triggered_by: str | None  # None if its schedule made it
    note: Text | None
    key: Text | None
    queue: str
    scheduled_for: datetime
    zone: str  # of its schedule
    slots: int  # how many slots it covers: one skipped run may record many
    made_up: int  # how many of those skipped have been run since, with success
    reason: Text | None  # why it was skipped or replaced, or has not been released
    created_at: datetime
    start_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    seconds: float | None  # how long it has run, without pauses and the waits for a retry
    items_done: int
    items_failed: int
    items_left: int  # an estimate
    is_planning: bool  # so `items_left` may still grow
    progress: float | None  # the share of its rows that are done; 1 only once it has succeeded
    counters: dict[str, int | Decimal]
    verdict: Verdict | None = None  # of a reconciliation that has succeeded
    error: Text | None


class Level(BaseModel):
    depth: int
    shards: int
    states: dict[str, int]  # ready, queued, running, done, failed, cancelled
    items_done: int


class Activity(BaseModel):
    """A running shard."""

    shard_id: int
    run_id: int
    job: str
    kind: str
    node: str
    host: str | None  # None if its process has left the fleet
    slot: int
    after: Text  # its range; "" is the source's start
    upto: Text  # "" is the source's end
    key: Text | None  # the row in hand
    size: int
    items_done: int
    seconds: float  # since it was claimed
    checkpoint_age: float
    batch_seconds: float | None
    row_seconds: float | None
    stack: Text | None  # once a batch has taken a few seconds


class FailedRow(BaseModel):
    shard_id: int
    kind: str  # work, plan, or a hook: success, failure
    key: Text | None
    rows: int
    attempts: int
    error: Text
    traceback: Text
    node: str | None
    failed_at: datetime | None


class Calls(BaseModel):
    """Those of `.map`, over the whole fleet."""

    in_flight: int
    latency: float | None  # the mean, in seconds: lately, or overall once none is in flight
    answers: int
    refusals: int  # calls that raised RetryAfter
    retries: int  # calls that failed with attempts left


class RunDetail(RunSummary):
    params: Annotated[dict[str, Any], AfterValidator(without_passwords)]
    first_slot: datetime | None  # of those that a skipped run records
    window_start: datetime
    window_end: datetime
    concurrency: int | None  # the run's own limit, or else its job's
    rate_limit: float | None
    row_limit: int | None
    is_pruned: bool  # retention has taken its shards, so it cannot be retried
    rate: float | None  # rows a second: in the last half minute, or overall once it has ended
    seconds_left: float | None
    calls: Calls | None
    levels: list[Level]
    slowest: list[Activity]
    failed_rows: list[FailedRow]  # the first few
    why: list[Reason]  # empty while nothing holds it up
    events: list[Event]  # the latest of its story, oldest first


class Shard(BaseModel):
    """A node of the dispatch tree."""

    id: int
    parent_id: int | None
    depth: int
    kind: str
    origin: str  # run, plan, split (given away while running), rest
    state: str
    after: Text
    upto: Text
    size: int
    items_done: int
    children: int
    node: str | None
    slot: int | None
    attempts: int
    started_at: datetime | None
    seconds: float | None
    error: Text | None
    is_failing: bool  # or else `error` only says what it waits for


class Span(BaseModel):
    """A stretch of one thread's time. In a big run it stands for several shards."""

    start: float  # seconds after the timeline's start
    end: float
    shard_id: int  # the first
    shards: int
    items_done: int
    is_split: bool  # one of them came from a live split
    state: Literal["done", "running", "failed"]


class Track(BaseModel):
    node: str
    slot: int
    busy_seconds: float
    items_done: int
    spans: list[Span]


class Timeline(BaseModel):
    started_at: datetime | None
    seconds: float
    tracks: list[Track]
    slots: int  # all threads that took part; `tracks` may show fewer
    shards: int
    splits: int
    is_merged: bool
    evenness: float | None  # the threads' mean busy time over the busiest one's: 1 is even
    utilization: float | None  # the share of the threads' time that was spent on this run


class PaceStep(BaseModel):
    start: float  # seconds on the run's own clock, which stops for pauses
    end: float
    rate: float  # rows a second
    threads: float  # busy with its rows, on average
    rate_limit: float | None
    concurrency: int | None
    idle_seconds: float  # how long the clock had stood still, if it went on in this step


class Pace(BaseModel):
    seconds: float
    steps: list[PaceStep]


class PastRun(BaseModel):
    id: int
    state: RunState
    scheduled_for: datetime
    ended_at: datetime | None
    seconds: float | None
    verdict: Verdict | None = None


CalendarUnit = Literal["decade", "year", "month", "week", "day", "hour", "minute", "second"]
SlotState = Literal[
    "done",
    "failed",
    "cancelled",
    "waiting",
    "running",
    "paused",
    "skipped",
    "missed",  # overdue, as no ticker leads
    "covered",  # another slot's run has its work
    "coming",
    "unrun",  # past, with no run and no record
]


class Slot(BaseModel):
    at: datetime
    state: SlotState
    why: Text
    run_id: int | None


class Calendar(BaseModel):
    zone: str
    unit: CalendarUnit  # the time from `start` to `end`
    start: datetime
    end: datetime
    slots: list[Slot]
    is_cut: bool  # even a second has more slots than a page holds
    is_timetable: bool  # its slots can be listed, and so backfilled
    earlier: datetime | None  # pass one of these as `at` for another page
    later: datetime | None


class JobSummary(BaseModel):
    name: str
    queue: str
    schedule: Text | None  # in words
    zone: str
    is_overridden: bool = False  # an operator's schedule outranks the code's
    is_paused: bool = False
    why_paused: str | None = None  # such as "by ada"
    problem: Text | None = None  # why its schedule cannot fire
    next_at: datetime | None
    concurrency: int | None
    rate: float | None
    max_runs: int
    is_plain: bool
    last_success_at: datetime | None = None
    history: list[PastRun] = []  # newest first


class Worker(BaseModel):
    """A process of the fleet, whatever its roles."""

    id: str
    host: str
    pid: int
    roles: list[str]
    queues: dict[str, int]  # threads by queue
    slots: int
    busy: int
    abandoned: int  # calls that were cancelled or timed out, and have not returned
    abandoned_stack: Text | None  # where the oldest of them is
    is_leader: bool
    is_silent: bool
    silence: float  # seconds since it renewed its lease
    started_at: datetime
    problem: Text | None
    activity: list[Activity]


class Queue(BaseModel):
    name: str
    workers: int
    slots: int
    busy: int
    queued: int


class Alert(BaseModel):
    id: int
    kind: str
    job: str
    run_id: int | None
    message: Text
    repeats: int
    created_at: datetime


class ActiveRun(RunSummary):
    rate: float | None
    seconds_left: float | None
    why: list[Reason]


class Overview(BaseModel):
    namespace: str
    now: datetime
    leader: str | None
    processes: int
    planner_slots: int
    queues: list[Queue]
    run_counts: dict[str, int]  # waiting, running, paused
    active: list[ActiveRun]  # running ones first; `run_counts` covers those left out
    recent: list[RunSummary]
    alerts: list[Alert]
    problems: list[Reason]
    losses: list[Event]  # the processes that died or froze in the last week, newest first


@overload
def to_datetime(seconds: float) -> datetime: ...
@overload
def to_datetime(seconds: None) -> None: ...
def to_datetime(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def format_duration(seconds: float) -> str:
    """Such as "0.4 s", "3 min 20 s" or "2 d 4 h"."""
    for size, unit, small, small_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "min"),
        (60, "min", 1, "s"),
    ):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} {seconds % size // small:.0f} {small_unit}"
    return f"{max(seconds, 0):.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def rows_to_read(limit: int) -> int:
    """How many rows to read, so as to know whether another page follows."""
    if not 1 <= limit <= LARGEST_PAGE:
        raise UsageError(f"A page holds 1 to {LARGEST_PAGE} items, not {limit}.")
    return limit + 1


def check_id(value: int | None) -> None:
    if value is not None and not 0 <= value < 2**63:
        raise UsageError(f"{value} is not an id. Pass one from an earlier answer.")


def paged(rows: Sequence[object], limit: int, items: list[Item], key: str = "id") -> Page[Item]:
    """A page of `items`. `rows` has one row more than `limit` if another page follows."""
    return Page(items=items, next=getattr(rows[limit - 1], key) if len(rows) > limit else None)
