"""What the rows of Fanfold's tables hold. store/schema.py says what each column means.

These are protocols for mypy. At run time the objects are SQLAlchemy's own rows. The row of a query
that only one module runs is described in that module.
"""

from datetime import datetime
from typing import Any, Protocol

from fanfold_shared.model.counters import Counters
from fanfold_shared.model.states import RunState, ShardKind, ShardState, ShardWait


class StoredSettings(Protocol):
    """What `JobSettings.of` takes."""

    definition: dict[str, Any]
    overrides: dict[str, Any]


class RateBookings(Protocol):
    """How far ahead a rate is spent. A job has these, and so has a run with a rate of its own."""

    rate_at: float
    booked_rate: float


class JobRow(StoredSettings, RateBookings, Protocol):
    id: int
    namespace: str
    name: str
    rest_until: float
    due_at: float | None
    follows: str | None
    followed: dict[str, Any] | None
    last_slot: datetime | None
    next_slot: datetime | None
    covered_upto: datetime | None
    record_id: int | None
    resumed_at: float | None
    absent_since: float | None
    problem: str | None
    failures: int
    forgotten_upto: datetime | None
    now: float  # the database's clock when the row was read


class RunLimits(Protocol):
    """What `Allowance.of` takes."""

    concurrency: int | None
    rate: float | None
    row_limit: int | None
    held_since: float | None


class _RunFacts(RunLimits, Protocol):
    job_id: int
    token: str
    scheduled_for: datetime
    zone: str
    window_start: datetime
    window_end: datetime
    shape: str | None
    queue: str
    home: str | None
    revision: int
    hooks: list[str] | None


class RunRow(_RunFacts, RateBookings, Protocol):
    """Without `params`, which can be large."""

    id: int
    namespace: str
    state: RunState
    waits_for: str | None
    origin: str
    key: str | None
    triggered_by: str | None
    triggered_via: str | None
    note: str | None
    holds: list[str] | None
    slot: datetime | None
    slots: int
    first_slot: datetime | None
    reason: str | None
    hook: ShardKind | None
    error: str | None
    probe_at: float | None
    calls: dict[str, Any] | None
    done: int
    counters: Counters
    failed: int
    failures: int
    created_at: float
    start_at: float
    started_at: float | None
    progressed_at: float | None
    ended_at: float | None
    stopped_at: float | None
    idle_seconds: float
    alerted_at: float | None
    pruned_at: float | None
    is_pruning: bool
    taken_by: int | None
    wake_at: float | None


class NamedRun(RunRow, Protocol):
    job: str


class RunWithSettings(NamedRun, StoredSettings, Protocol):
    """With those of its job."""

    rest_until: float
    made_up: int | None  # how many slots of a skipped run have succeeded since


class WholeRun(RunWithSettings, Protocol):
    params: str


class _ShardFacts(Protocol):
    id: int
    namespace: str
    run_id: int
    parent_id: int | None
    depth: int
    kind: ShardKind
    lane: str
    epoch: int
    upto: str | None
    cursor: str | None
    size: int
    done: int
    counters: Counters
    checkpoints: int
    row_seconds: float | None
    receipt_db: str | None
    receipt_checkpoints: int
    attempts: int
    crashes: int
    trials: int
    failed_at: float | None


class ShardRow(_ShardFacts, Protocol):
    origin: str
    state: ShardState
    after: str | None
    owner: str | None
    slot: int | None
    label: str | None
    error: str | None
    not_before: float
    is_deferred: bool
    waits_for: ShardWait | None
    queued_at: float | None
    started_at: float | None
    progressed_at: float | None
    ended_at: float | None


class ClaimRow(_ShardFacts, _RunFacts, StoredSettings, Protocol):
    """A shard as it was when claimed, with its run and its job."""

    params: str
    run_origin: str
    rest_seconds: float  # until its job's rest ends, and negative after that
    job: str


class NodeRow(Protocol):
    """Without `jobs`, which can be thousands of names."""

    id: str
    namespace: str
    host: str
    pid: int
    tag: str
    roles: list[str]
    lanes: dict[str, int]
    activity: list[dict[str, Any]]
    problem: str | None
    started_at: float
    seen_at: float
