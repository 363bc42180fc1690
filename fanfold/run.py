"""A handle on one run."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Self

from sqlalchemy import Transaction

from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.counters import Zeroed
from fanfold_shared.model.durations import Duration, to_seconds
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import RunRow
from fanfold_shared.model.states import FINAL
from fanfold_shared.runtime.window import Window
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import control
from fanfold_shared.store.work.totals import Totals

_LONGEST_POLL_SECONDS = 0.25


class Promise(NamedTuple):
    """A run in a caller's transaction, which nobody else can see before its commit."""

    job: str
    row: RunRow
    transaction: Transaction | None


class Run:
    """Its fields are as last read. `refresh`, `wait` and each action read them again."""

    id: int
    job: str
    state: str
    scheduled_for: datetime
    window: Window
    items_done: int
    items_failed: int
    counters: Zeroed
    error: str | None  # why it failed
    reason: str | None  # why it was skipped or replaced, or is held back
    slots: int  # how many a skipped run stands for
    notice: str | None  # why the trigger that returned it started no run, if so

    def __init__(
        self,
        store: Store,
        run_id: int,
        go_on_here: Callable[[int], object] | None = None,
        promise: Promise | None = None,
        notice: str | None = None,
    ) -> None:
        self.id, self.notice = run_id, notice
        self._store = store
        self._go_on_here = go_on_here
        self._promise = promise
        if promise:
            self.job, self.state, self.error = promise.job, "waiting", None
            self._take_times(promise.row)
            self.items_done, self.items_failed, self.counters = 0, 0, Zeroed({})
        self.refresh()

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.job}: {self.state}, {self.items_done:,} done>"

    def _take_times(self, row: RunRow) -> None:
        self.scheduled_for, self.reason, self.slots = row.scheduled_for, row.reason, row.slots
        self.window = Window(row.window_start, row.window_end)

    def _is_stored(self) -> bool:
        """False while the transaction that triggered the run is open. Raises if it rolled back."""
        if not (promise := self._promise):
            return True
        is_open = promise.transaction is not None and promise.transaction.is_active
        with suppress(UsageError):
            # After a rollback SQLite gives the id to another run.
            if control.find(self._store, self.id).token == promise.row.token:
                self._promise = None
                return True
        if not is_open:
            raise UsageError(f"There is no run {self.id}: the transaction in db= was rolled back.")
        return False

    def _stored_id(self) -> int:
        if not self._is_stored():
            raise UsageError(f"Run {self.id} exists only once the transaction in db= commits.")
        return self.id

    def refresh(self) -> Self:
        if not self._is_stored():
            return self
        # The state is read first, so that a final state comes with final totals.
        row = control.find(self._store, self.id)
        has_begun = row.started_at is not None
        totals = control.totals_of(self._store, self.id) if has_begun else Totals(0, 0, 0, {})
        self.job, self.state = row.job, row.state
        self._take_times(row)
        self.items_done, self.items_failed = totals.done, totals.failed
        self.counters = Zeroed(totals.counters)
        self.error = control.cause_of_failure(self._store, row)
        return self

    def wait(self, timeout: Duration | None = None) -> Self:
        """Wait until the run ends, through any outage of the database. Raises TimeoutError."""
        began = time.monotonic()
        patience = (
            float("inf") if timeout is None else to_seconds(timeout, "timeout", allow_zero=True)
        )
        while True:
            waited = time.monotonic() - began
            try:
                has_ended = self._is_stored() and control.find(self._store, self.id).state in FINAL
                if has_ended or waited >= patience:
                    self.refresh()
                    if self.state in FINAL:
                        return self
            except Exception as error:
                if not is_transient(error):
                    raise
            if waited >= patience:
                raise TimeoutError(f"Run {self.id} is still {self.state} after {patience:g} s.")
            time.sleep(min(0.01 + waited / 50, _LONGEST_POLL_SECONDS, patience - waited))

    def pause(self, note: str | None = None) -> Self:
        """Have each thread commit its batch and stop. The run keeps its place under `max_runs`."""
        control.pause(self._store, self._stored_id(), note)
        return self.refresh()

    def resume(self, note: str | None = None) -> Self:
        """Go on: on the fleet, or here and to the end if the run came from `app.run`."""
        control.resume(self._store, self._stored_id(), note)
        return self._go_on()

    def cancel(self, note: str | None = None) -> Self:
        """End the run now. What has committed stays, and batches in hand roll back."""
        control.cancel(self._store, self._stored_id(), note)
        return self.refresh()

    def retry(self, note: str | None = None) -> Self:
        """Do what a failed or cancelled run left undone, where `resume` would."""
        control.retry(self._store, self._stored_id(), note)
        return self._go_on()

    def _go_on(self) -> Self:
        if self._go_on_here:
            self._go_on_here(self.id)
        return self.refresh()
