"""Progress that commits with a handler's writes in a database other than Fanfold's own."""

import weakref
from typing import Any

from sqlalchemy import bindparam, exc, insert, inspect, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.db.database import Database
from fanfold_shared.model.errors import ClaimLost, MissingTable, UsageError
from fanfold_shared.model.rows import ShardRow
from fanfold_shared.store.core import Executes
from fanfold_shared.store.migrate import changing_schema
from fanfold_shared.store.schema import receipts
from fanfold_shared.store.work.shards import Claim, Progress

_THIS = (receipts.c.run_token == bindparam("run"), receipts.c.shard_id == bindparam("shard"))
_LOCK = select(receipts).where(*_THIS).with_for_update()
_ADD = insert(receipts).values(created_at=NOW)
_WRITE = update(receipts).where(*_THIS)
_CHECKPOINT = _WRITE.where(
    receipts.c.epoch == bindparam("at_epoch"), receipts.c.checkpoints == bindparam("previous")
)
_with_table: weakref.WeakSet[Database] = weakref.WeakSet()


def ensure_table(database: Database) -> None:
    if database in _with_table:
        return
    with database.reading() as connection:
        exists = inspect(connection).has_table(receipts.name)
    if not exists:
        cure = (
            "A job keeps its progress where it writes: let this user create the table "
            "fanfold_receipts there, or name a database that takes writes with writes_to=."
        )
        with changing_schema(database, cure) as connection:
            receipts.create(connection, checkfirst=True)
    _with_table.add(database)


def recover(database: Database, claim: Claim) -> Progress:
    """`take_over` for a new claim, in the database that its row's `receipt_db` names."""
    return take_over(database, claim, at_least=claim.row.receipt_checkpoints)


def take_over(
    database: Database, claim: Claim, at_least: int = 0, is_again: bool = False
) -> Progress:
    """Fence out earlier owners, and return the progress: the receipt's, if that is ahead."""
    ensure_table(database)
    this = {"run": claim.row.token, "shard": claim.id}
    progress = claim.progress
    try:
        with database.transaction() as connection:
            receipt = connection.execute(_LOCK, this).first()
            if receipt and receipt.epoch > claim.row.epoch:
                raise ClaimLost(f"shard {claim.id} has a later owner")
            checkpoints, done = (receipt.checkpoints, receipt.done) if receipt else (0, 0)
            if checkpoints < at_least:
                raise _disagreement(str(database), database, claim, done)
            # The shard's row follows each commit here, so it is never more than one behind.
            if checkpoints > progress.checkpoints + 1:
                raise _disagreement("Fanfold's own database", database, claim, done)
            if receipt and receipt.checkpoints > progress.checkpoints:
                progress = Progress(*(getattr(receipt, field) for field in Progress._fields))
            values = {"epoch": claim.row.epoch, **progress._asdict()}
            if receipt:
                connection.execute(_WRITE, this | values)
            else:
                connection.execute(_ADD, {"run_token": this["run"], "shard_id": claim.id, **values})
    except exc.IntegrityError:
        return take_over(database, claim, at_least)  # another owner inserted it meanwhile
    except MissingTable:
        if is_again:
            raise
        _with_table.discard(database)  # it was dropped, and `at_least` shows whether that matters
        return take_over(database, claim, at_least, is_again=True)
    return progress


def _disagreement(behind: str, database: Database, claim: Claim, done: int) -> UsageError:
    return UsageError(
        f"{behind} has lost commits of this run, as after a restore or a failover: shard "
        f"{claim.id} has done {claim.progress.done:,} rows by Fanfold's tables, and {done:,} by "
        f"fanfold_receipts in {database}. Other shards may differ too. Restore both databases to "
        "the same moment, or start a new run with a `where` that finds the rows still undone."
    )


def checkpoint(connection: Executes, claim: Claim, progress: Progress) -> None:
    fence = claim.fence | {"run": claim.row.token, "previous": claim.progress.checkpoints}
    if not connection.execute(_CHECKPOINT, fence | progress._asdict()).rowcount:
        raise ClaimLost(f"shard {claim.id} has a later owner")


def close(database: Database, token: str, shard: ShardRow) -> Any:
    """Fence out the last owner of a shard whose run has ended, and return its receipt."""
    this = {"run": token, "shard": shard.id}
    try:
        with database.transaction() as connection:
            fence = {"epoch": shard.epoch + 1}
            if receipt := connection.execute(_LOCK, this).first():
                connection.execute(_WRITE, this | fence)
            else:
                connection.execute(_ADD, {"run_token": token, "shard_id": shard.id, **fence})
    except exc.IntegrityError:
        return close(database, token, shard)  # that owner inserted it meanwhile
    return receipt
