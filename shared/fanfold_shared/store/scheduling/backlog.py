"""Adds runs to a job's line, and keeps the record of each slot that gets no run."""

import uuid
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import bindparam, insert, select, update

from fanfold_shared.schedules.behind import BACKLOG_LIMIT, MERGED, Verdict, decide
from fanfold_shared.store import alerts
from fanfold_shared.store.core import Change, Record, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.schema import runs

_BACKLOG_ALERT = 10

_INSERT = insert(runs)
_UPDATE = update(runs).where(runs.c.id == bindparam("run"))
_EXTEND = _UPDATE.where(runs.c.reason == bindparam("why")).values(
    slots=runs.c.slots + bindparam("more")
)
_OPEN = (
    select(
        *runs.c["id", "job_id", "state", "origin", "scheduled_for", "window_end", "reason"],
        *runs.c["created_at", "start_at", "started_at", "alerted_at"],
    )
    .where(runs.c.job_id.in_(bindparam("jobs", expanding=True)))
    .where(runs.c.state.in_(("waiting", "running", "paused")))
)
_USER = select(*runs.c["id", "state", "zone", "window_start", "window_end"]).where(
    runs.c.job_id == bindparam("job"), runs.c.slot == bindparam("slot")
)
_USERS = (
    select(*runs.c["slot", "origin", "window_start"])
    .where(runs.c.job_id == bindparam("job"))
    .where(runs.c.slot.between(bindparam("first"), bindparam("last")))
    .order_by(runs.c.slot)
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


def add_run(change: Change, job_id: int, now: float, **values: Any) -> int:
    row = new_run(change.store.namespace, job_id, now, **values)
    inserted: Any = change.execute(_INSERT, row).inserted_primary_key
    return int(inserted[0])


def open_runs(change: Change, job_ids: Collection[int]) -> dict[int, list[Record]]:
    """Each job's runs that have not ended, oldest first."""
    by_job = defaultdict(list)
    for run in sorted(change.execute(_OPEN, {"jobs": list(job_ids)}), key=lambda run: run.id):
        by_job[run.job_id].append(run)
    return by_job


def user_of(change: Change, job_id: int, slot: datetime) -> Record | None:
    """The run that has used up the slot."""
    return change.execute(_USER, {"job": job_id, "slot": slot}).first()


class Backlog:
    """One locked job's line of runs. The caller writes `updates` to the job's row."""

    def __init__(
        self, change: Change, job: LockedJob, unfinished: Sequence[Record], zone: str
    ) -> None:
        self._change = change
        self._job = job
        self._zone = zone
        self.unfinished = [
            run for run in unfinished if run.start_at <= job.now or run.origin == "schedule"
        ]
        self.waiting = [
            run
            for run in self.unfinished
            if run.origin == "schedule" and run.state == "waiting" and not run.started_at
        ]
        ahead = sum(run.state != "paused" or bool(run.started_at) for run in self.unfinished)
        self.room: int = job.settings.max_runs - ahead
        self.added = 0
        self.updates: dict[str, Any] = {
            "covered_upto": job.row.covered_upto,
            "record_id": job.row.record_id,
        }

    def offer(
        self, slots: Sequence[datetime], behind: str, is_late: bool, **values: Any
    ) -> Verdict:
        """Give each due slot a run or a record, as `behind` says. `values` go into the runs."""
        verdict = decide(behind, slots, self.room, len(self.waiting), is_late)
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
        job, start = self._job, self.updates["covered_upto"] or slots[0]
        ending = {"scheduled_for": slots[-1], "ended_at": job.now}
        more = {"run": self.updates["record_id"], "why": reason, "more": len(slots), **ending}
        if not (more["run"] and self._change.execute(_EXTEND, more).rowcount):
            self.updates["record_id"] = self.add_run(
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
        return add_run(self._change, job.id, job.now, **common | values)

    def _unused(self, slots: Sequence[datetime]) -> Iterator[Sequence[datetime]]:
        """The stretches between slots that someone has run. Each needs its runs before the next."""
        if not slots:
            return
        first = min(self.updates["covered_upto"] or slots[0], slots[0])
        span = {"job": self._job.id, "first": first, "last": slots[-1]}
        for run in self._change.execute(_USERS, span).all():
            before, after = bisect_left(slots, run.slot), bisect_right(slots, run.slot)
            if before == after and run.origin != "backfill":
                continue  # it has had its turn, or comes on top of the schedule
            if before:
                yield slots[:before]
            slots = slots[after:]
            covered = self.updates["covered_upto"] or run.slot
            if run.window_start <= covered:
                self.updates["covered_upto"] = max(covered, run.slot)
        if slots:
            yield slots

    def _add_one_for(self, slots: Sequence[datetime], values: dict[str, Any]) -> None:
        # Only the last run can grow, or windows would overlap.
        last = self.waiting[-1] if self.waiting else None
        if last and last.window_end == self.updates["covered_upto"]:
            self._merge(last, slots[-1])
            self.record(slots[:-1], MERGED)
        else:
            self.record(slots[:-1], MERGED)
            self._add(slots[-1], values)

    def _add(self, slot: datetime, values: dict[str, Any]) -> None:
        window = {
            "window_start": min(self.updates["covered_upto"] or slot, slot),
            "window_end": slot,
        }
        self.add_run(scheduled_for=slot, slot=slot, **window | values)
        self.updates |= {"covered_upto": slot, "record_id": None}
        self.added += 1

    def _merge(self, run: Record, slot: datetime) -> None:
        moved = {"run": run.id, "scheduled_for": slot, "slot": slot, "window_end": slot}
        self._change.execute(_UPDATE, moved)
        self.record([run.scheduled_for], MERGED)
        self.updates["covered_upto"] = slot

    def _report_length(self, overflows: bool) -> None:
        before = len(self.waiting)
        length = before + self.added - max(self.room, 0)
        if overflows and self.updates["record_id"] != self._job.row.record_id:
            news = f"{BACKLOG_LIMIT:,} slots wait, which is the limit, so later ones are skipped."
        elif before < _BACKLOG_ALERT <= length:
            news = f"{length:,} slots wait their turn."
        else:
            return
        cure = 'Give the job more workers, a higher max_runs, or behind="merge".'
        alerts.record(self._change, "backlog", self._job.name, None, f"{news} {cure}")


def history(store: Store, after: int = 0, states: Collection[str] = ()) -> list[Record]:
    """The namespace's runs with ids above `after`, oldest first."""
    query = select(*runs.c["id", "job_id", "state", "start_at"]).order_by(runs.c.id)
    query = query.where(runs.c.namespace == store.namespace, runs.c.id > after)
    with store.reading() as connection:
        return list(connection.execute(query.where(runs.c.state.in_(states)) if states else query))
