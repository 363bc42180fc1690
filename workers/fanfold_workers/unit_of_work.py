"""What a worker needs from the transaction of one batch. `sql/` has it for SQLAlchemy."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from fanfold_shared.db.faults import Fault
from fanfold_shared.model.counters import Tally
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import BatchTransaction
from fanfold_workers.batch import BatchControl
from fanfold_workers.footprint import Footprint


class Write(NamedTuple):
    """A statement as the driver got it."""

    sql: str
    parameter_sets: Sequence[Any]


class Locks(NamedTuple):
    """What a try locks, after a conflict."""

    db: str | None
    tables: frozenset[str]  # rows of these are locked as they are read
    has_source: bool  # whether the source's table is among them
    writes: Sequence[Write] = ()  # the rows of these are locked before anything is read


class Conflict(Exception):
    """Another writer changed what the batch had read."""

    def __init__(self, locks: Locks) -> None:
        super().__init__(
            "Other writers keep changing what the handler reads, before it can commit. Read it "
            "with lock=True or FOR UPDATE, or read only the rows that the handler changes."
        )
        self.locks = locks


class EndedByHandler(UsageError):
    """The handler's writes may have committed without the progress, so it is not called again."""


class GaveWay(Exception):
    """The batch was rolled back to free its locks. That is no row's fault."""


class Deadlock(GaveWay):
    def __init__(self) -> None:
        super().__init__("The batch needed a lock whose holder seemed to wait for the batch's.")


class UnitOfWork(BatchTransaction, Protocol):
    """Begins when `connection_on` is first called, by the source, the handler or the checkpoint.

    The methods below are in the order of their calls.
    """

    tally: Tally
    footprint: Footprint

    @property
    def is_open(self) -> bool: ...

    def waited(self) -> float:
        """Seconds spent waiting for a connection, or for SQLite's write lock."""

    def lock_first(self) -> None:
        """Before the read: lock the rows that an earlier try lost to other writers."""

    def target_of(self, db: str | None) -> str | None:
        """The database that a batch which was read from `db` commits in."""

    def begin_handling(self, batch: BatchControl, db: str | None, read_seconds: float) -> None:
        """From here on, statements are the handler's."""

    def write_rows(self, db: str | None, table: Any, rows: Any, is_update: bool) -> int:
        """`ctx.insert` or `ctx.update`. Returns how many rows an update found."""

    def flush(self) -> None:
        """Write what the handler has changed in ORM objects."""

    def finish_handling(self) -> None:
        """Flush, and raise unless all that the handler wrote is there and overwrites nobody."""

    def explain_failure(self, error: Exception) -> None:
        """After a handler's error, raise what caused it, if that was a rollback or a conflict."""

    @property
    def may_be_shared(self) -> bool:
        """Whether another batch could follow, and find it as good as a transaction of its own."""

    def end_batch(self) -> None:
        """Before a further batch is read."""

    def admit(self, batch: BatchControl, db: str | None, read_seconds: float) -> bool:
        """Before a further batch is handled. False if it must wait for the next transaction."""

    @property
    def blocks_others(self) -> bool:
        """Whether it holds locks that other writers may want."""

    def classify(self, error: BaseException) -> Fault: ...

    def commit(self) -> None: ...

    def close(self) -> None:
        """Roll back whatever is not committed, and give the connection back."""

    def revoke(self) -> None:
        """Roll back from another thread, while the handler's may never return."""
