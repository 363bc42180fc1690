"""The `ctx` that handlers and hooks get."""

import hashlib
from collections.abc import Callable, Mapping
from datetime import UTC
from typing import TYPE_CHECKING, Any

from fanfold_shared.model import codec, counters
from fanfold_shared.model.counters import Amount, Counters
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import ClaimRow
from fanfold_shared.runtime.run_context import Params, RunContext, RunFacts
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.batch import BatchControl
from fanfold_workers.unit_of_work import UnitOfWork

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_WHOLE_CALL: Any = object()


class Context(RunContext[Params]):
    """`db` is a connection in the batch's transaction, which commits with the progress."""

    def __init__(
        self,
        facts: RunFacts,
        claim: Claim,
        batch: BatchControl,
        transaction: UnitOfWork,
        db: str | None,
        is_stopping: Callable[[], bool],
        run_counters: Counters | None,
    ) -> None:
        super().__init__(facts, lambda: transaction.connection_on(db))
        self._claim = claim
        self._batch = batch
        self._transaction = transaction
        self._db = db
        self._is_stopping = is_stopping
        self._run_counters = run_counters

    @property
    def parents(self) -> tuple[Any, ...]:
        """The batch's item of each outer level, outermost first."""
        self._batch.were_parents_read = True
        return self._batch.page.parents

    @property
    def session(self) -> "Session":
        """An ORM session on `db`. Its `commit()` only flushes."""
        return self._transaction.session_on(self._db)

    @property
    def counters(self) -> Mapping[str, Amount]:
        """The run's totals, in hooks. One that nothing was added to reads as 0."""
        if self._run_counters is None:
            raise UsageError("ctx.counters is for hooks: the totals are known when the rows end.")
        return counters.Zeroed(counters.total(self._run_counters, self._transaction.tally.counters))

    @property
    def stopping(self) -> bool:
        """Whether the worker is stopping, or the run was paused or cancelled.

        A call that has seen this be true is rolled back and made again later, since nobody can
        tell how much of its work it did.
        """
        return self._is_stopping()

    def insert(self, table: Any, rows: Any) -> None:
        """Insert dicts or a data frame into a Table, a model or a table's name, in bulk."""
        self._transaction.write_rows(self._db, table, rows, is_update=False)

    def update(self, table: Any, rows: Any) -> int:
        """Update the rows that have these primary keys, in bulk. Returns how many it found."""
        return self._transaction.write_rows(self._db, table, rows, is_update=True)

    def add(self, name: str, amount: Amount = 1) -> None:
        """Add to one of the run's counters. It counts if the batch commits."""
        self._transaction.tally.add(name, amount)

    def idempotency_key(self, item: Any = _WHOLE_CALL) -> str:
        """A key for an effect outside the database, the same whenever this item is done again.

        A plain job or a hook passes nothing, or a name for each of its effects.
        """
        row = self._claim.row
        is_one_call = row.kind != "work" or self._claim.settings.plain
        if is_one_call:
            identity = "" if item is _WHOLE_CALL else codec.dumps(item)
        elif item is _WHOLE_CALL:
            raise UsageError("Pass ctx.idempotency_key() the batch's item that the key is for.")
        else:
            identity = self._batch.page.identity(item)
        return key_for(occasion_of(row, self._facts.follows_stamps and not is_one_call), identity)


def occasion_of(row: ClaimRow, follows_stamps: bool) -> str:
    """What all the idempotency keys of a shard have in common."""
    # Manual runs can share an instant, and each is an occasion of its own.
    slot = row.token if row.run_origin == "manual" else row.scheduled_for.astimezone(UTC)
    # Under since= a later run may finish this one's rows, so their stamps are the occasion.
    return "\n".join((row.namespace, row.job, "" if follows_stamps else str(slot), row.kind))


def key_for(occasion: str, identity: str) -> str:
    return hashlib.sha256(f"{occasion}\n{identity}".encode(errors="surrogatepass")).hexdigest()[:32]
