"""What a job with `since=` remembers from one run to the next."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from fanfold_shared.db.database import Databases
from fanfold_shared.model import lanes
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import ShardRow
from fanfold_shared.model.states import FINAL, UNFINISHED
from fanfold_shared.sources.contract import DIGEST_BYTES
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.schema import marks, own_changes, runs, shards
from fanfold_shared.store.work import receipts
from fanfold_shared.store.work.shards import Claim

_OVERLAP = (
    own_changes.c.job_id == bindparam("job"),
    own_changes.c.high >= bindparam("low"),
    own_changes.c.low <= bindparam("high"),
)
_DIGESTS = select(own_changes.c.digests).where(*_OVERLAP)
_ANY = select(own_changes.c.id).where(*_OVERLAP).limit(1)


def latest(connection: Connection, job_id: int, column: str) -> dict[str, Any] | None:
    """The mark of the job's last run, as {"upto": stamp}, or None before its first."""
    query = select(marks).filter_by(job_id=job_id).order_by(marks.c.id.desc()).limit(1)
    mark = connection.execute(query).first()
    if mark and mark.stamp["column"] != column:
        raise UsageError(
            f"This job has followed {mark.stamp['column']}, and cannot tell which changes of "
            f"{column} it has done. To start again from all the rows, give it a new name."
        )
    return mark.stamp if mark else None


def advance(change: Change, claim: Claim, column: str, upto: Any) -> None:
    """An earlier mark stays for as long as its run may leave rows undone."""
    job_id = claim.row.job_id
    is_left = select(shards.c.id).where(shards.c.run_id == runs.c.id, *_undone()).exists()
    is_open = runs.c.taken_by.is_(None) & (runs.c.state.not_in(FINAL) | is_left)
    with_runs = marks.outerjoin(runs, runs.c.id == marks.c.run_id)
    query = select(marks.c.id, is_open).select_from(with_runs).where(marks.c.job_id == job_id)
    if spent := [mark for mark, is_kept in change.execute(query) if not is_kept]:
        change.execute(delete(marks).where(marks.c.id.in_(spent)))
    stamp = {"column": column, "upto": upto}
    change.execute(insert(marks), {"job_id": job_id, "run_id": claim.row.run_id, "stamp": stamp})


def _undone() -> tuple[Any, ...]:
    return shards.c.state.in_(UNFINISHED), shards.c.kind.in_(("plan", "work"))


def undone(connection: Connection, job_id: int) -> Sequence[Any]:
    """The unfinished shards of the job's earlier runs, each with its run's state."""
    of_run = (runs.c.state.label("run_state"), runs.c.token, runs.c.shape)
    query = (
        select(shards, *of_run)
        .join_from(marks, runs, runs.c.id == marks.c.run_id)
        .join(shards, shards.c.run_id == runs.c.id)
        .where(marks.c.job_id == job_id, runs.c.taken_by.is_(None), *_undone())
    )
    return connection.execute(query.order_by(shards.c.id)).all()


def take_over(change: Change, claim: Claim, left: Sequence[Any], databases: Databases) -> None:
    """Give the claim's run what these shards of ended runs have not done."""
    run = claim.row
    common = {"namespace": run.namespace, "run_id": run.run_id, "parent_id": run.id, "depth": 1}
    rows = []
    for shard in left:
        cursor, done = _progress(shard, shard.token, databases)
        if cursor != shard.upto:
            bounds = {"after": cursor, "cursor": cursor, "upto": shard.upto}
            lane = lanes.for_shard(shard.kind, run.queue, run.home)
            own = {"kind": shard.kind, "lane": lane, "size": max(shard.size - done, 0)}
            # It keeps failed_at, or a list of bad rows would look like an outage.
            afresh = {"origin": "rest", "state": "ready", "failed_at": shard.failed_at}
            rows.append(common | bounds | own | afresh)
    if rows:
        change.execute(insert(shards), rows)
    if taken := {shard.run_id for shard in left}:
        change.execute(update(runs).where(runs.c.id.in_(taken)).values(taken_by=run.run_id))


def _progress(shard: ShardRow, token: str, databases: Databases) -> tuple[str | None, int]:
    receipt = shard.receipt_db and receipts.close(databases[shard.receipt_db], token, shard)
    if receipt and receipt.checkpoints > shard.checkpoints:
        return receipt.cursor, receipt.done
    return shard.cursor, shard.done


def forget_own_changes(change: Change, job_id: int, needed: Iterable[tuple[float, float]]) -> None:
    """Delete the records that lie in none of these spans of stamps."""
    apart = ((own_changes.c.high < low) | (own_changes.c.low > high) for low, high in needed)
    change.execute(delete(own_changes).where(own_changes.c.job_id == job_id, *apart))


class StoredOwnChanges:
    """See `OwnChanges` for what each method does."""

    def __init__(self, store: Store, databases: Databases, job_id: int) -> None:
        self._store, self._databases, self._job_id = store, databases, job_id

    def any_in(self, low: float, high: float) -> bool:
        return bool(self._read(_ANY, low, high))

    def digests(self, low: float, high: float) -> set[bytes]:
        joined = b"".join(map(b64decode, self._read(_DIGESTS, low, high)))
        return {joined[at : at + DIGEST_BYTES] for at in range(0, len(joined), DIGEST_BYTES)}

    def _read(self, query: Any, low: float, high: float) -> Sequence[Any]:
        with self._store.reading() as connection:
            return connection.scalars(query, {"job": self._job_id, "low": low, "high": high}).all()

    def add(
        self, batch: Connection, db: str | None, low: float, high: float, digests: Sequence[bytes]
    ) -> None:
        # If the batch is rolled back after all, this record is of rows that nobody will meet.
        is_here = self._databases[db] is self._databases.own
        record = {"low": low, "high": high, "digests": b64encode(b"".join(digests)).decode()}
        with nullcontext(batch) if is_here else self._store.statement() as connection:
            connection.execute(insert(own_changes), {"job_id": self._job_id, **record})
