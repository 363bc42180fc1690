"""Notes about once a second how far a run has got, for its rate and the plot of its pace."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, insert, select

from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.next_action import ShardCount
from fanfold_shared.model.rows import RunRow
from fanfold_shared.model.run_clock import seconds_run
from fanfold_shared.store.core import Change
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.schema import readings
from fanfold_shared.store.work import totals

LATEST = 64  # so many are kept whole
_APART_SECONDS = 0.5
_SHARDS_PER_SECOND = 10_000  # a reading adds up the open shards, so a huge run gets fewer


class Terms(NamedTuple):
    """What a run works under. A resume, a retry or a new limit changes them."""

    idle_seconds: float
    rate: float | None
    concurrency: int | None

    @classmethod
    def of(cls, settings: JobSettings, run: RunRow) -> "Terms":
        concurrency = run.concurrency or settings.concurrency
        return cls(run.idle_seconds, run.rate or settings.rate, concurrency)


class Reading(NamedTuple):
    number: int
    seconds: float  # on the run's clock: its last commit, or now for the first under new terms
    done: int
    threads: int
    terms: Terms


_ADD = insert(readings)
_OF_RUN = readings.c.run_id == bindparam("run")
_NEWEST = (
    select(*readings.c[(*Reading._fields[:-1], *Terms._fields)])
    .where(_OF_RUN)
    .order_by(readings.c.number.desc())
)
_DELETE = delete(readings).where(_OF_RUN, readings.c.number == bindparam("old"))


def of_run(connection: Connection, run_id: int, most: int | None = None) -> list[Reading]:
    """The newest, oldest first."""
    rows = connection.execute(_NEWEST.limit(most), {"run": run_id}).all()
    return [Reading(*row[:4], Terms(*row[4:])) for row in reversed(rows)]  # type: ignore[call-arg]


def take(change: Change, job: LockedJob, run: RunRow, counts: Sequence[ShardCount]) -> None:
    now, terms = seconds_run(run, job.now) or 0, Terms.of(job.settings, run)
    if job.settings.plain or now < _APART_SECONDS:
        return
    last = next(iter(of_run(change.connection, run.id, 1)), None)
    apart = max(_APART_SECONDS, sum(count.shards for count in counts) / _SHARDS_PER_SECOND)
    if last and last.terms == terms and now - last.seconds < apart:
        return
    sums = totals.read(change.connection, run.id)
    if last and last.terms == terms:
        if sums.done <= last.done:
            return
        now = max(seconds_run(run, sums.committed_at) or 0, last.seconds)
    threads = sum(each.shards for each in counts if (each.kind, each.state) == ("work", "running"))
    number = last.number + 1 if last else 1
    values = {"run_id": run.id, "number": number, "seconds": now, "done": sums.done}
    change.execute(_ADD, values | {"threads": threads, **terms._asdict()})
    # Odd readings go at the age of 64, every other one of the rest at 128, and so on. That leaves
    # 32 for each doubling of age, or 400 of a day's.
    if (old := number - LATEST * (number & -number)) > 0:
        change.execute(_DELETE, {"run": run.id, "old": old})
