"""Fanfold's tables. A change here needs a revision in migrations/versions.

Columns named `*_at` or `*_since` hold seconds since 1970 on the database's clock. There are no
foreign keys: their locks would make a caller's open transaction hold up the fleet.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    false,
)
from sqlalchemy.dialects.mysql import LONGTEXT

from fanfold_shared.model import codec

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

LongText = Text().with_variant(LONGTEXT(), "mysql", "mariadb")
Id = BigInteger().with_variant(Integer(), "sqlite")
# Names differ by case, and ids are never used twice.
TABLE_OPTIONS: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
    "mariadb_engine": "InnoDB",
    "mariadb_charset": "utf8mb4",
    "mariadb_collate": "utf8mb4_bin",
    "sqlite_autoincrement": True,
}
_WITHOUT_ID = {name: value for name, value in TABLE_OPTIONS.items() if "sqlite" not in name}


class Moment(TypeDecorator[datetime]):
    """An instant as whole microseconds, which no session's time zone can shift."""

    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> int | None:
        return None if value is None else (value - _EPOCH) // _MICROSECOND

    def process_result_value(self, value: int | None, dialect: Dialect) -> datetime | None:
        return None if value is None else _EPOCH + value * _MICROSECOND


class ExactJson(TypeDecorator[Any]):
    """JSON in which Decimals survive."""

    impl = LongText
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return codec.dumps(value) if value else None

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return codec.loads(value) if value else {}


def _count(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False, server_default="0")


def _flag(name: str) -> Column[bool]:
    return Column(name, Boolean, nullable=False, server_default=false())


def _rate_bookings() -> list[Column[float]]:
    """The rate is spent up to `rate_at`, by rows that were booked at `booked_rate` a second."""
    names = ("rate_at", "booked_rate")
    return [Column(name, Double, nullable=False, server_default="0") for name in names]


metadata = MetaData()

# A job's row is also its lock: whatever changes the state of its runs locks it first.
jobs = Table(
    "fanfold_jobs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("namespace", String(64), nullable=False),
    Column("name", String(200), nullable=False),
    Column("definition", JSON, nullable=False),  # from the code of the process that started last
    Column("overrides", JSON, nullable=False),  # set by operators, or learned as it runs
    *_rate_bookings(),
    Column("rest_began", Double, nullable=False, server_default="0"),  # with the refused call
    Column("rest_until", Double, nullable=False, server_default="0"),  # as `RetryAfter` asked
    Column("due_at", Double),  # when a ticker should next look at the schedule
    Column("follows", String(200)),  # the job that its schedule is After
    Column("followed", JSON(none_as_null=True)),  # the schedule that gave the next two
    Column("last_slot", Moment),  # every slot up to here has its run or its record
    Column("next_slot", Moment),
    Column("covered_upto", Moment),  # where the next run's window starts
    Column("record_id", BigInteger),  # the skipped run that further slots are added to
    Column("resumed_at", Double),  # the slots before this fell in a pause
    Column("absent_since", Double),  # no live process has its code
    Column("problem", Text),  # why its schedule cannot fire
    _count("failures"),  # scheduled runs that failed in a row
    Column("forgotten_upto", Moment),  # retention has deleted runs of slots up to here
    UniqueConstraint("namespace", "name", name="fanfold_jobs_name"),
    Index("fanfold_jobs_due", "namespace", "due_at"),
    Index("fanfold_jobs_follows", "namespace", "follows"),
    **TABLE_OPTIONS,
)

runs = Table(
    "fanfold_runs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("namespace", String(64), nullable=False),
    Column("job_id", BigInteger, nullable=False),
    Column("token", String(32), nullable=False),  # names the run outside this database
    Column("state", String(16), nullable=False),
    Column("waits_for", String(16)),  # what must release a waiting run before it may start
    Column("origin", String(16), nullable=False),  # manual, schedule, slot or backfill
    Column("key", String(200)),
    Column("triggered_by", String(200)),  # these three are empty if a schedule made it
    Column("triggered_via", String(200)),
    Column("note", Text),
    Column("holds", JSON),  # the causes of holding back that its events have told
    Column("scheduled_for", Moment, nullable=False),
    Column("slot", Moment),  # set on the one run that uses up a slot, and not on reruns
    # A skipped run is the record of this many slots, from first_slot to scheduled_for.
    Column("slots", BigInteger, nullable=False, server_default="1"),
    Column("first_slot", Moment),
    Column("reason", Text),  # why it was skipped or replaced, or is held back
    Column("zone", String(64), nullable=False),
    Column("window_start", Moment, nullable=False),
    Column("window_end", Moment, nullable=False),
    Column("params", LongText, nullable=False),
    Column("shape", Text),  # of its source, fixed by the first process to open it
    Column("queue", String(64), nullable=False),
    Column("home", String(128)),  # the one node that does the run, under app.run
    Column("concurrency", Integer),  # these two outrank the job's
    Column("rate", Double),
    *_rate_bookings(),  # of its own rate
    Column("row_limit", BigInteger),  # a canary pauses here
    _count("revision"),  # raised to make every owner hand back and read the run again
    Column("hooks", JSON),  # those of the code that works on it, where the definition is older
    Column("hook", String(16)),  # the hook that was last started
    Column("error", LongText),  # why the run as a whole failed, or is about to
    Column("held_since", Double),  # nearly everything fails, so only probes go out
    Column("probe_at", Double),
    Column("calls", JSON),  # the figures of `.map`, as model/call_figures.py has them
    _count("done"),  # these two cover the shards in state done
    Column("counters", ExactJson),
    _count("failed"),  # rows set aside in shards that retention has deleted
    _count("failures"),  # times it has ended failed; the first counts for pause_after_failures
    Column("created_at", Double, nullable=False),
    Column("start_at", Double, nullable=False),
    Column("started_at", Double),
    Column("progressed_at", Double),
    Column("ended_at", Double),
    Column("stopped_at", Double),  # these two are its own clock: see model/run_clock.py
    Column("idle_seconds", Double, nullable=False, server_default="0"),
    Column("alerted_at", Double),  # when it was last reported as stalled
    Column("pruned_at", Double),  # when retention took it, after which it cannot be retried
    _flag("is_pruning"),  # retention has yet to delete some of its shards or items
    Column("taken_by", BigInteger),  # under since=, the later run that does what it left undone
    Column("wake_at", Double),  # when the sweeper should next settle it
    # Racing tickers make one run.
    UniqueConstraint("job_id", "slot", name="fanfold_runs_slot"),
    Index("fanfold_runs_key", "job_id", "key"),
    Index("fanfold_runs_turn", "job_id", "state", "id"),
    Index("fanfold_runs_history", "job_id", "id"),
    Index("fanfold_runs_origin", "job_id", "origin", "id"),
    Index("fanfold_runs_calendar", "job_id", "scheduled_for"),
    Index("fanfold_runs_state", "namespace", "state", "ended_at"),
    Index("fanfold_runs_unpruned", "namespace", "pruned_at", "ended_at"),
    Index("fanfold_runs_pruning", "namespace", "is_pruning", "ended_at"),
    Index("fanfold_runs_wake", "namespace", "wake_at"),
    **TABLE_OPTIONS,
)

# Racing callers with one key make one run. As a unique index of the runs, on MySQL a caller who
# waited for another's commit would lock the gap in which the job's next runs belong.
keys = Table(
    "fanfold_keys",
    metadata,
    Column("job_id", BigInteger, primary_key=True, autoincrement=False),
    Column("key", String(200), primary_key=True),
    **_WITHOUT_ID,
)

# The progress table. A shard is the range (after, upto] with a cursor. model/states.py explains
# its states and kinds, and model/lanes.py its lane.
shards = Table(
    "fanfold_shards",
    metadata,
    Column("id", Id, primary_key=True),
    Column("namespace", String(64), nullable=False),
    Column("run_id", BigInteger, nullable=False),
    Column("parent_id", BigInteger),
    _count("depth"),
    Column("kind", String(16), nullable=False),
    Column("origin", String(16), nullable=False),  # run, plan, split, or the rest of another
    Column("lane", String(140), nullable=False),
    Column("state", String(16), nullable=False),
    Column("after", LongText),
    Column("upto", LongText),
    Column("cursor", LongText),
    _count("size"),  # rows, as estimated
    _count("done"),
    Column("counters", ExactJson),
    _count("checkpoints"),  # stands for the cursor in fences
    Column("row_seconds", Double),  # the pace where it was split off
    _count("epoch"),
    Column("owner", String(128)),
    Column("slot", Integer),  # the number of its owner's thread
    Column("receipt_db", String(200)),  # a receipt there may be a batch ahead of this row
    _count("receipt_checkpoints"),  # that receipt has had at least this many
    _count("attempts"),
    _count("crashes"),  # owners that died, which narrows its batches
    _count("trials"),  # owners in a row that died while trying its next row alone
    Column("label", Text),  # the key of the row at fault, where the shard is only that row
    Column("error", LongText),
    Column("not_before", Double, nullable=False, server_default="0"),
    _flag("is_deferred"),  # its last attempt waits until the run has nothing else left
    Column("waits_for", String(16)),  # why its last owner could not start on it
    Column("queued_at", Double),
    Column("started_at", Double),
    Column("progressed_at", Double),
    Column("failed_at", Double),  # its first failure that may not be the row's fault
    Column("ended_at", Double),
    Index("fanfold_shards_run", "run_id", "state", "id"),
    Index("fanfold_shards_state", "state", "lane"),
    Index("fanfold_shards_tree", "run_id", "parent_id", "id"),
    **TABLE_OPTIONS,
)

chunks = Table(
    "fanfold_items",
    metadata,
    Column("run_id", BigInteger, primary_key=True, autoincrement=False),
    Column("scope", String(64), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("content", LongText, nullable=False),
    **TABLE_OPTIONS,
)

# What a run's code has logged. store/logs.py explains the numbering.
logs = Table(
    "fanfold_logs",
    metadata,
    Column("run_id", BigInteger, primary_key=True, autoincrement=False),
    Column("first", BigInteger, primary_key=True, autoincrement=False),  # its first line's number
    Column("lines", Integer, nullable=False),
    Column("content", LongText, nullable=False),
    Column("outcome", String(16)),  # of their batches
    Column("shard_id", BigInteger, nullable=False),  # with the epoch, who holds an open batch
    Column("epoch", BigInteger, nullable=False),
    Column("used", JSON, nullable=False),  # of the run's bounds, up to and with these lines
    **_WITHOUT_ID,
)

# How far a run had got at some moments, and under which limits. See work/readings.py.
readings = Table(
    "fanfold_readings",
    metadata,
    Column("run_id", BigInteger, primary_key=True, autoincrement=False),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("seconds", Double, nullable=False),
    Column("done", BigInteger, nullable=False),
    Column("threads", Integer, nullable=False),
    Column("idle_seconds", Double, nullable=False),
    Column("rate", Double),
    Column("concurrency", Integer),
    **_WITHOUT_ID,
)

# Where each run of a job with since= ends. The newest is where the job's next run starts.
marks = Table(
    "fanfold_marks",
    metadata,
    Column("id", Id, primary_key=True),
    Column("job_id", BigInteger, nullable=False),
    Column("run_id", BigInteger, nullable=False),
    Column("stamp", ExactJson, nullable=False),  # its column, and its value as "upto"
    Index("fanfold_marks_job", "job_id", "id"),
    Index("fanfold_marks_run", "run_id"),
    **TABLE_OPTIONS,
)

# The rows to which one batch of such a job gave new stamps, from low to high as numbers.
own_changes = Table(
    "fanfold_own_changes",
    metadata,
    Column("id", Id, primary_key=True),
    Column("job_id", BigInteger, nullable=False),
    Column("low", Double, nullable=False),
    Column("high", Double, nullable=False),
    Column("digests", LongText, nullable=False),
    Index("fanfold_own_changes_span", "job_id", "high", "low"),
    **TABLE_OPTIONS,
)

# One row for each process. Renewing seen_at is its lease on every shard that it owns.
nodes = Table(
    "fanfold_nodes",
    metadata,
    Column("id", String(128), primary_key=True),
    Column("namespace", String(64), nullable=False),
    Column("host", String(255), nullable=False),
    Column("pid", Integer, nullable=False),
    Column("tag", String(32), nullable=False),
    Column("roles", JSON, nullable=False),
    Column("lanes", JSON, nullable=False),  # threads by lane
    Column("jobs", JSON, nullable=False),  # the definitions that its code has, by name
    Column("activity", JSON, nullable=False),  # what each busy thread is doing
    Column("problem", Text),
    Column("started_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    **TABLE_OPTIONS,
)

# Asks every process to end the sessions that carry this tag, since only some may have the right.
evictions = Table(
    "fanfold_evictions",
    metadata,
    Column("id", Id, primary_key=True),
    Column("namespace", String(64), nullable=False),
    Column("tag", String(32), nullable=False),
    Column("created_at", Double, nullable=False),
    **TABLE_OPTIONS,
)

# How hard the fleet may work each database that its jobs write to.
paces = Table(
    "fanfold_paces",
    metadata,
    Column("namespace", String(64), primary_key=True),
    Column("address", String(64), primary_key=True),  # a digest of its host, port and name
    Column("state", JSON, nullable=False),  # a DatabasePace, from model/pace.py
    **_WITHOUT_ID,
)

leaders = Table(
    "fanfold_leaders",
    metadata,
    Column("namespace", String(64), primary_key=True),
    Column("node", String(128), nullable=False),
    Column("expires_at", Double, nullable=False),
    **TABLE_OPTIONS,
)

alerts = Table(
    "fanfold_alerts",
    metadata,
    Column("id", Id, primary_key=True),
    Column("namespace", String(64), nullable=False),
    Column("kind", String(16), nullable=False),
    Column("job", String(200), nullable=False),
    Column("run_id", BigInteger),
    Column("message", Text, nullable=False),
    _count("repeats"),  # later alerts of the same kind and job that this one stands for
    Column("created_at", Double, nullable=False),
    Column("send_at", Double),  # empty once it is delivered, or given up
    _count("attempts"),
    Column("reached", JSON),  # the receivers that have it already
    Index("fanfold_alerts_due", "namespace", "send_at"),
    Index("fanfold_alerts_latest", "namespace", "job", "kind", "id"),
    **TABLE_OPTIONS,
)

# What happened to a run, to a job if there is no run, or to the fleet if there is neither.
events = Table(
    "fanfold_events",
    metadata,
    Column("id", Id, primary_key=True),
    Column("namespace", String(64), nullable=False),
    Column("job_id", BigInteger),
    Column("run_id", BigInteger),
    Column("kind", String(16), nullable=False),
    Column("message", Text, nullable=False),
    Column("actor", String(200)),  # these four are an Actor, from model/actors.py
    Column("via", String(200)),
    Column("note", Text),
    Column("request", String(64)),
    Column("created_at", Double, nullable=False),
    Index("fanfold_events_run", "run_id", "id"),
    Index("fanfold_events_job", "job_id", "id"),
    Index("fanfold_events_request", "request"),
    **TABLE_OPTIONS,
)

# The dashboard's sessions that were ended before their time.
sign_outs = Table(
    "fanfold_sign_outs",
    metadata,
    Column("session", String(64), primary_key=True),
    Column("expires_at", Double, nullable=False),
    **_WITHOUT_ID,
)

# This one lives in each other database that a job writes to, and commits with the job's writes.
receipts = Table(
    "fanfold_receipts",
    MetaData(),
    Column("run_token", String(32), primary_key=True),
    Column("shard_id", BigInteger, primary_key=True, autoincrement=False),
    _count("epoch"),
    Column("cursor", LongText),
    _count("done"),
    Column("counters", ExactJson),
    _count("checkpoints"),
    Column("created_at", Double, nullable=False),
    **TABLE_OPTIONS,
)
