"""Gives each due slot a waiting run with its window, or a record of why it got none."""

import uuid
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, bindparam, insert, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.rows import RunRow
from fanfold_shared.model.states import LIVE
from fanfold_shared.schedules.behind import BACKLOG_LIMIT, MERGED, Verdict, decide
from fanfold_shared.schedules.slots import TICK
from fanfold_shared.store import alerts, registry
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.scheduling import windows
from fanfold_shared.store.scheduling.windows import SlotRun, Span
from fanfold_shared.store.schema import runs, shards

_BACKLOG_ALERT = 10

_INSERT = insert(runs)
_UPDATE = update(runs).where(runs.c.id == bindparam("run"))
_EXTEND = _UPDATE.where(runs.c.reason == bindparam("why")).values(
    slots=runs.c.slots + bindparam("more")
)
_OPEN = (
    select(
        *runs.c["id", "job_id", "state", "origin", "scheduled_for", "waits_for"],
        *runs.c["window_start", "window_end"],
        *runs.c["created_at", "start_at", "started_at", "alerted_at"],
    )
    .where(runs.c.job_id.in_(bindparam("jobs", expanding=True)))
    .where(runs.c.state.in_(LIVE))
)
_OF_SLOT = select(runs.c.id).where(
    runs.c.job_id == bindparam("job"), runs.c.slot == bindparam("slot")
)


def new_run(namespace: str, job_id: int, now: float, **values: Any) -> dict[str, Any]:
    """The row of a waiting run. The sweeper starts it if nothing else does."""
    moment = values.get("scheduled_for") or datetime.fromtimestamp(now, UTC)
    defaults = {
        "namespace": namespace,
        "job_id": job_id,
        "token": uuid.uuid4().hex,
        "state": "waiting",
        "origin": "manual",
        "scheduled_for": moment,
        "window_start": moment,
        "window_end": moment,
        "zone": "UTC",
        "params": "{}",
        "created_at": now,
        "start_at": now,
        "wake_at": now,
    }
    return defaults | values


def open_runs(change: Change, job_ids: Collection[int]) -> dict[int, list[RunRow]]:
    """Each job's runs that have not ended, oldest first."""
    by_job: dict[int, list[RunRow]] = defaultdict(list)
    for run in sorted(change.execute(_OPEN, {"jobs": list(job_ids)}), key=lambda run: run.id):
        by_job[run.job_id].append(run)
    return by_job


def has_run(connection: Connection, job_id: int, slot: datetime | None) -> bool:
    return connection.execute(_OF_SLOT, {"job": job_id, "slot": slot}).first() is not None


class Backlog:
    """One locked job's unfinished runs, and those being added. The caller then calls `save`."""

    def __init__(
        self, change: Change, job: LockedJob, unfinished: Sequence[RunRow], zone: str
    ) -> None:
        self._change = change
        self._job = job
        self._zone = zone
        self.unfinished = [
            run
            for run in unfinished
            if run.origin == "schedule" or (run.start_at <= job.now and not run.waits_for)
        ]
        self.waiting = [
            run
            for run in self.unfinished
            if run.origin == "schedule" and run.state == "waiting" and not run.started_at
        ]
        ahead = sum(run.state != "paused" or bool(run.started_at) for run in self.unfinished)
        self.room: int = job.settings.max_runs - ahead
        self.added = 0
        self.covered_upto = job.row.covered_upto  # where the next scheduled run's window starts
        self.record_id = job.row.record_id  # the skipped run that further slots are added to
        self._near: Sequence[SlotRun] = ()
        self._taken: list[Span] = []  # time that new windows must leave out

    def save(self, **others: Any) -> None:
        """Write the job's row."""
        own = {"covered_upto": self.covered_upto, "record_id": self.record_id}
        registry.write(self._change, self._job.id, **own, **others)

    def offer(
        self, slots: Sequence[datetime], behind: str, is_late: bool, **values: Any
    ) -> Verdict:
        """Give each due slot a run or a record, as `behind` says. `values` go into the runs."""
        verdict = decide(behind, slots, self.room, len(self.waiting), is_late)
        if verdict.to_run:
            self._look_around(Span(min(self.covered_upto or slots[0], slots[0]), slots[-1]))
        if verdict.reason == MERGED:
            for stretch in self._unused(slots):
                self._add_one_for(stretch, values)
        else:
            for stretch in self._unused(verdict.to_run):
                for slot in stretch:
                    self._add(slot, values)
            self.record(verdict.left_out, verdict.reason)
        if behind == "all":
            self._report_length(bool(verdict.left_out))
        return verdict

    def record(self, slots: Sequence[datetime], reason: str) -> None:
        """Slots that follow one another for one reason share a record."""
        if not slots:
            return
        job, start = self._job, self.covered_upto or slots[0]
        ending = {"scheduled_for": slots[-1], "ended_at": job.now}
        more = {"run": self.record_id, "why": reason, "more": len(slots), **ending}
        if not (more["run"] and self._change.execute(_EXTEND, more).rowcount):
            self.record_id = self.add_run(
                **ending,
                state="skipped",
                reason=reason,
                slots=len(slots),
                first_slot=slots[0],
                window_start=start,  # and empty: the next run's covers this time
                window_end=start,
                wake_at=None,
            )

    def add_run(self, **values: Any) -> int:
        job = self._job
        common = {"origin": "schedule", "zone": self._zone, "queue": job.settings.queue}
        row = new_run(self._change.store.namespace, job.id, job.now, **common | values)
        inserted: Any = self._change.execute(_INSERT, row).inserted_primary_key
        return int(inserted[0])

    def add_out_of_turn(self, slot: datetime, wanted: Span, **values: Any) -> None:
        """A run for a slot that is not the next, over the time that no other run has."""
        self._look_around(wanted)
        self._add_over(wanted, slot, values)

    def _look_around(self, span: Span) -> None:
        """Find the runs that people have asked for in the span."""
        connection, row = self._change.connection, self._job.row
        self._near = windows.runs_near(connection, row.id, span)
        self._taken = windows.of(self._near) + windows.not_done_upstream(connection, row, span)

    def _unused(self, slots: Sequence[datetime]) -> Iterator[Sequence[datetime]]:
        """The stretches of `slots` between those that have a run already."""
        for run in self._near:
            if before := bisect_left(slots, run.slot):
                yield slots[:before]
            slots = slots[bisect_right(slots, run.slot) :]
        if slots:
            yield slots

    def _add_one_for(self, slots: Sequence[datetime], values: dict[str, Any]) -> None:
        # The last waiting run can take the slots, if the time up to them adjoins its window.
        last, slot = self.waiting[-1] if self.waiting else None, slots[-1]
        to_do = windows.gaps(Span(self.covered_upto or slot, slot), self._taken)
        if last and to_do == [Span(last.window_end, slot)]:
            moved = {"run": last.id, "scheduled_for": slot, "slot": slot, "window_end": slot}
            self._change.execute(_UPDATE, moved)
            self.record([last.scheduled_for], MERGED)
            self.covered_upto = slot
            self.record(slots[:-1], MERGED)
        else:
            self.record(slots[:-1], MERGED)
            self._add(slot, values)

    def _add(self, slot: datetime, values: dict[str, Any]) -> None:
        self._add_over(Span(min(self.covered_upto or slot, slot), slot), slot, values)
        self.covered_upto, self.record_id = max(self.covered_upto or slot, slot), None

    def _add_over(self, wanted: Span, slot: datetime, values: dict[str, Any]) -> None:
        """A window is one stretch, so the run takes the last one that no other run has."""
        *earlier, window = windows.gaps(wanted, self._taken) or [Span(wanted.start, wanted.start)]
        for gap in earlier:
            self._fill(gap, values)
        self.add_run(scheduled_for=slot, slot=slot, **window.as_columns(), **values)
        self.added += 1

    def _fill(self, gap: Span, values: dict[str, Any]) -> None:
        """For skipped time that lies before another run's window, such as one that ran early."""
        if self._job.settings.reads_window:
            is_used = any(run.slot == gap.end for run in self._near)
            slot = gap.end - TICK if is_used else gap.end
            self.add_run(scheduled_for=gap.end, slot=slot, **gap.as_columns(), **values)
            self.added += 1
            return
        # A run would repeat a skipped slot. The time is booked to the next, for `After` jobs.
        for run in self._near:
            if run.window_start == gap.end < run.window_end:
                self._change.execute(_UPDATE, {"run": run.id, "window_start": gap.start})

    def _report_length(self, overflows: bool) -> None:
        before = len(self.waiting)
        length = before + self.added - max(self.room, 0)
        if overflows and self.record_id != self._job.row.record_id:
            news = f"{BACKLOG_LIMIT:,} slots wait, which is the limit, so later ones are skipped."
        elif before < _BACKLOG_ALERT <= length:
            news = f"{length:,} slots wait their turn."
        else:
            return
        cure = 'Give the job more workers, a higher max_runs, or behind="merge".'
        alerts.record(self._change, "backlog", self._job.name, None, f"{news} {cure}")


def can_move(store: Store) -> bool:
    """Whether a run is running, other than those whose shards all wait for a later time."""
    left = select(shards.c.id).where(shards.c.run_id == runs.c.id)
    left = left.where(shards.c.state.in_(["ready", "queued", "running", "closed"]))
    waits = (shards.c.state == "ready") & (shards.c.not_before > NOW)
    query = select(runs.c.id).filter_by(namespace=store.namespace, state="running")
    with store.reading() as connection:
        moving = query.where(left.where(~waits).exists() | ~left.exists())
        return connection.execute(moving.limit(1)).first() is not None


def history(store: Store, after: int = 0, states: Collection[str] = ()) -> list[RunRow]:
    """The namespace's runs with ids above `after`, oldest first."""
    query = select(*runs.c["id", "job_id", "state", "start_at"]).order_by(runs.c.id)
    query = query.where(runs.c.namespace == store.namespace, runs.c.id > after)
    with store.reading() as connection:
        return list(connection.execute(query.where(runs.c.state.in_(states)) if states else query))
