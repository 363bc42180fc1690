"""What the threads of one worker learn about a run, and share."""

import threading

from fanfold_workers.sizing import Ceiling, Cost
from fanfold_workers.sql.effects import Effects
from fanfold_workers.unit_of_work import Locks

_MOST_CONFLICTS_COUNTED = 4
_MOST_DEADLOCKS = 3


class Estimates:
    def __init__(self, earlier: "Estimates | None") -> None:
        """`earlier` is from the job's last run on this worker."""
        self.cost: Cost = earlier.cost.for_another_run() if earlier else Cost()
        self.holding: Cost = earlier.holding if earlier else Cost()  # of the time with locks held
        self.ceiling: Ceiling = earlier.ceiling if earlier else Ceiling()
        self.has_large_groups: bool = earlier.has_large_groups if earlier else False
        self.shares_commits = True  # until that has led to a deadlock, or held locks for long
        self.effects: Effects = Effects(earlier.effects if earlier else None)
        self._unused_rate = 0  # rows that were booked under `rate=`, and not done
        self._deadlocks = 0  # in a row
        self._locks: Locks | None = None
        self._conflicts = 0  # in a row, among batches that took no locks
        self._batches_to_lock = 0
        self._changing = threading.Lock()

    def after_success(self, cost: Cost, had_locks: bool) -> None:
        with self._changing:
            self.cost, self.ceiling = cost, self.ceiling.recovered()
            self._deadlocks = 0 if self.polls_for_locks else self._deadlocks
            if not had_locks:
                self._conflicts = 0

    @property
    def polls_for_locks(self) -> bool:
        """Until polling has failed several times in a row: only waiting in line gets a hot row."""
        return self._deadlocks < _MOST_DEADLOCKS

    def after_deadlock(self) -> None:
        self._deadlocks += 1

    def back_off(self, rows: int) -> None:
        with self._changing:
            self.ceiling = self.ceiling.backed_off(rows)

    def after_conflict(self, locks: Locks) -> None:
        """From the second conflict in a row, the next 3, 15, 63 or 255 batches lock at once."""
        with self._changing:
            self._locks = locks._replace(writes=())
            self._batches_to_lock = 4**self._conflicts - 1
            self._conflicts = min(self._conflicts + 1, _MOST_CONFLICTS_COUNTED)

    def locks_for_next_batch(self) -> Locks | None:
        with self._changing:
            if not self._batches_to_lock:
                return None
            self._batches_to_lock -= 1
            return self._locks

    def take_unused_rate(self, rows: int) -> int:
        with self._changing:
            taken = min(self._unused_rate, rows)
            self._unused_rate -= taken
            return taken

    def return_unused_rate(self, rows: int) -> None:
        with self._changing:
            self._unused_rate += rows
