"""Fires schedules. Any number of tickers may do so at once, and each slot still gets one run."""

import logging
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace

from fanfold_dispatcher import due_slots
from fanfold_shared import schedules
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model import limits
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import FanfoldError
from fanfold_shared.model.rows import JobRow
from fanfold_shared.runtime.loop import in_background
from fanfold_shared.runtime.node import Node
from fanfold_shared.schedules import After
from fanfold_shared.schedules.behind import LATE_SECONDS
from fanfold_shared.store import live_code, registry
from fanfold_shared.store.scheduling import firing, job_schedule
from fanfold_shared.store.scheduling.firing import Tick

log = logging.getLogger("fanfold")

_LONGEST_WAIT = 0.5
_SHORTEST_WAIT = 0.001  # SQLite's clock moves no finer
_LOCKED_SECONDS = 0.02
_FAULT_SECONDS = 10.0
_ELSEWHERE_SECONDS = 2.0
_CODE_SECONDS = 2.0  # for a user's next_after to answer


def _needs_code(spec: schedules.Spec | None) -> bool:
    return spec is not None and spec["kind"] == "custom"


class Ticker:
    """The leader's duty: every schedule that the database can describe."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._store = node.store
        self._code: dict[str, frozenset[str]] = {}
        self._has_fresh_code = False
        self._put_off: dict[str, float] = {}  # jobs to leave alone, and until when

    def one_pass(self) -> float:
        """Fire a batch of the jobs that are due. Returns the seconds until the next pass."""
        self._has_fresh_code = False
        began = time.monotonic()
        self._put_off = {name: until for name, until in self._put_off.items() if until > began}
        rows = self._coming()
        if due := [row for row in rows if (row.due_at or 0) <= row.now]:
            self._apply([tick for row in due if (tick := self._tick(row))])
            return 0
        wake_at = [began + _LONGEST_WAIT, *self._put_off.values()]
        if rows:
            wake_at.append(time.monotonic() + (rows[0].due_at or 0) - rows[0].now)
        for row in rows:
            with suppress(Exception):  # it is reported when its time comes
                due_slots.warm(row)
        return max(min(wake_at) - time.monotonic(), _SHORTEST_WAIT)

    def _coming(self) -> list[JobRow]:
        return firing.due(self._store, _LONGEST_WAIT, but=self._put_off)

    def _tick(self, row: JobRow) -> Tick | None:
        spec = registry.settings_of(row).schedule
        if spec and not self._is_present(row.name):
            return Tick(row, is_absent=True)
        if not _needs_code(spec):
            return self._tick_or_problem(row)
        self._leave_alone(row.name, _ELSEWHERE_SECONDS)
        if not (row.due_at or row.absent_since):  # note when the wait for its code began
            return replace(due_slots.unchanged(row, row.problem), look_again=True)
        if row.due_at and row.now - row.due_at > LATE_SECONDS and not row.problem:
            problem = "Its schedule needs its code, and no ticker that has the code is firing it."
            firing.report(self._store, row.id, "overdue", problem)
        return None

    def _tick_or_problem(self, row: JobRow) -> Tick:
        try:
            schedule = job_schedule.schedule_of(row, self._node.jobs)
            for name in schedule.jobs if isinstance(schedule, After) else ():
                registry.require(self._store, name)
            return self._next_tick(row, schedule)
        except Exception as error:
            if not _needs_code(registry.settings_of(row).schedule) and is_transient(error):
                raise
            cause = limits.storable(in_words(error), limits.LABEL_CHARACTERS)
            if not row.problem:
                log.warning("The schedule of job %r is broken: %s", row.name, cause)
            return due_slots.unchanged(row, f"Its schedule cannot say when it fires. {cause}")

    def _next_tick(self, row: JobRow, schedule: schedules.Schedule | None) -> Tick:
        return due_slots.next_tick(row, schedule)

    def _is_present(self, name: str) -> bool:
        """Whether any live process has the job's code."""
        if name in self._node.jobs:
            return True
        if not self._has_fresh_code:
            self._code, self._has_fresh_code = (
                live_code.names_by_node(self._store, self._code),
                True,
            )
        return any(name in code for code in self._code.values())

    def _apply(self, batch: list[Tick]) -> None:
        patience = self._node.deployment.settings.stall_seconds
        try:
            for name in firing.apply(self._store, batch, patience) if batch else ():
                self._leave_alone(name, _LOCKED_SECONDS)
        except Exception as error:
            if is_transient(error):
                raise
            if len(batch) > 1:  # find the job at fault, and let the others fire
                for tick in batch:
                    self._apply([tick])
                return
            row = batch[0].row
            log.exception("Could not fire job %r", row.name)
            self._leave_alone(row.name, _FAULT_SECONDS)
            firing.report(self._store, row.id, "schedule", f"It cannot fire. {in_words(error)}")

    def _leave_alone(self, name: str, seconds: float) -> None:
        self._put_off[name] = time.monotonic() + seconds


class CodeTicker(Ticker):
    """Every ticker's duty: the schedules that only this process's code can work out."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._names = {
            name for name, job in node.jobs.items() if _needs_code(job.definition()["schedule"])
        }
        self._has_begun = False
        self._unanswered: dict[str, Future[Tick]] = {}

    def one_pass(self) -> float:
        if not self._names:
            return threading.TIMEOUT_MAX
        if not self._has_begun:
            if not self._node.joined.wait(_LONGEST_WAIT):
                return 0
            firing.look_again(self._store, self._names)  # a deploy may have changed their code
            self._has_begun = True
        return super().one_pass()

    def _coming(self) -> list[JobRow]:
        names = self._names - self._put_off.keys()
        return firing.due(self._store, _LONGEST_WAIT, among=names) if names else []

    def _tick(self, row: JobRow) -> Tick:
        return self._tick_or_problem(row)

    def _next_tick(self, row: JobRow, schedule: schedules.Schedule | None) -> Tick:
        """Users' code gets a thread, so that a call that hangs holds up no other schedule."""
        earlier = self._unanswered.get(row.name)
        if earlier is None or earlier.done():
            self._unanswered.pop(row.name, None)
            if earlier and not earlier.exception() and firing.still_holds(earlier.result(), row):
                return replace(earlier.result(), row=row)  # late, or slow code would never fire
            answer = in_background(lambda: due_slots.next_tick(row, schedule), "next-after")
            if wait([answer], _CODE_SECONDS).done:
                return answer.result()
            self._unanswered[row.name] = answer
        raise FanfoldError(f"Its next_after has not answered within {_CODE_SECONDS:g} s.")
