"""A run's totals: those in its own row, and those still in its shards."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, and_, bindparam, case, func, select, update

from fanfold_shared.model import counters
from fanfold_shared.model.rows import RunRow
from fanfold_shared.model.states import UNFINISHED
from fanfold_shared.store.core import Change
from fanfold_shared.store.schema import runs, shards

_NOT_ROLLED_UP = (*UNFINISHED, "closed")
ROWS_LEFT = case((shards.c.size > shards.c.done, shards.c.size - shards.c.done), else_=0)
# One statement, so that a `roll_up` meanwhile counts nothing twice. Equal counters share a group.
_PARTS = (
    select(
        shards.c.state,
        shards.c.counters,
        func.count().label("shards"),
        func.sum(shards.c.done).label("done"),
        func.sum(ROWS_LEFT).label("rows_left"),
        func.max(case((shards.c.done > 0, shards.c.progressed_at))).label("progressed_at"),
    )
    .where(shards.c.run_id == bindparam("run"), shards.c.state.in_(_NOT_ROLLED_UP))
    # MySQL groups long text by its start, so a shard that has counters stands alone.
    .group_by(
        shards.c.state, shards.c.counters, case((shards.c.counters.is_not(None), shards.c.id))
    )
    .subquery()
)
_TOTALS = (
    select(
        runs.c.done.label("run_done"),
        runs.c.failed.label("run_failed"),
        runs.c.counters.label("run_counters"),
        runs.c.progressed_at.label("run_progressed_at"),
        _PARTS,
    )
    .outerjoin_from(runs, _PARTS, and_(runs.c.id == bindparam("run")))
    .where(runs.c.id == bindparam("run"))
)
_IS_CLOSED = shards.c.run_id == bindparam("run"), shards.c.state == "closed"
_ROLLED_UP = shards.c["id", "done", "counters", "progressed_at"]
_CLOSED = select(*_ROLLED_UP).where(*_IS_CLOSED)
_TAKE_CLOSED = update(shards).where(*_IS_CLOSED).values(state="done").returning(*_ROLLED_UP)
_MARK_DONE = (
    update(shards).where(shards.c.id.in_(bindparam("ids", expanding=True))).values(state="done")
)
_IDS_PER_STATEMENT = 5_000


@dataclass(frozen=True)
class Totals:
    done: int
    failed: int
    left: int  # an estimate, which covers only what has been planned
    counters: counters.Counters
    committed_at: float = 0  # when the last of `done` was


def read(connection: Connection, run_id: int) -> Totals:
    parts = connection.execute(_TOTALS, {"run": run_id}).all()
    return Totals(
        done=parts[0].run_done + sum(int(part.done or 0) for part in parts),
        failed=parts[0].run_failed
        + sum(int(part.rows_left) for part in parts if part.state == "failed"),
        left=sum(int(p.rows_left) for p in parts if p.state not in (None, "failed", "closed")),
        counters=counters.total(parts[0].run_counters, *(part.counters for part in parts)),
        committed_at=max(max(p.run_progressed_at or 0, p.progressed_at or 0) for p in parts),
    )


def roll_up(change: Change, run: RunRow) -> dict[str, Any]:
    """Mark the closed shards done, and return the run's values with their totals added.

    The caller holds the job's lock, and writes those values in the same transaction.
    """
    can_return = change.connection.dialect.update_returning
    closed = change.execute(_TAKE_CLOSED if can_return else _CLOSED, {"run": run.id}).all()
    for start in range(0, 0 if can_return else len(closed), _IDS_PER_STATEMENT):
        some = closed[start : start + _IDS_PER_STATEMENT]
        change.execute(_MARK_DONE, {"ids": [shard.id for shard in some]})
    return {
        "done": run.done + sum(shard.done for shard in closed),
        "counters": counters.total(run.counters, *(shard.counters for shard in closed)),
        "progressed_at": max(each.progressed_at or 0 for each in (run, *closed)) or None,
    }
