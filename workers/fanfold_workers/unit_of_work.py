"""What a worker needs from the transaction of one batch. `transaction.py` has it for SQLAlchemy."""

from typing import Protocol

from fanfold_shared.db.faults import Fault
from fanfold_shared.model.counters import Tally
from fanfold_shared.sources import BatchTransaction
from fanfold_workers.batch import BatchControl


class UnitOfWork(BatchTransaction, Protocol):
    """Begins when `connection_on` is first called, by the source, the handler or the checkpoint.

    The methods below are in the order of their calls.
    """

    tally: Tally

    @property
    def is_open(self) -> bool: ...

    @property
    def has_changed_parents(self) -> bool:
        """Whether it has written to a table of the batch's parents, which are cached."""

    def waited(self) -> float:
        """Seconds spent waiting for a connection, or for SQLite's write lock."""

    def lock_first(self) -> None:
        """Before the read: lock the rows that an earlier try lost to other writers."""

    def target_of(self, db: str | None) -> str | None:
        """The database that a batch which was read from `db` commits in."""

    def begin_handling(self, batch: BatchControl, db: str | None, read_seconds: float) -> None:
        """From here on, statements are the handler's."""

    def finish_handling(self) -> None:
        """Flush, and raise unless all that the handler wrote is there and overwrites nobody."""

    def explain_failure(self, error: Exception) -> None:
        """After a handler's error, raise what caused it, if that was a rollback or a conflict."""

    def classify(self, error: BaseException) -> Fault: ...

    def commit(self) -> None: ...

    def close(self) -> None:
        """Roll back whatever is not committed, and give the connection back."""

    def revoke(self) -> None:
        """Roll back from another thread, while the handler's may never return."""
