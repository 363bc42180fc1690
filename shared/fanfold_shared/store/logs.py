"""The lines that a run's code has logged.

They are numbered from 1 with no gap, and each row of the table starts where the one before ends.
So two writers at once meet on the primary key, and a reader that follows a run misses nothing.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from logging import WARNING
from typing import Any, Literal, NamedTuple

from sqlalchemy import bindparam, exc, func, insert, select, update

from fanfold_shared.model import limits
from fanfold_shared.store.core import Store
from fanfold_shared.store.schema import logs, shards

# What became of the batch that logged a line. None is for a line from outside any batch.
Outcome = Literal["open", "committed", "rolled_back", "unknown"] | None
# Each has a bound of its own, so that a line for each row cannot crowd out the others.
Kind = Literal["information", "warnings and errors", "hooks"]
# The time, level, logger, shard and message. A plain tuple, since one is made for every line.
Line = tuple[float, int, str, int | None, str]

LINES_TOGETHER = 500
_OF_RUN = logs.c.run_id == bindparam("run")
_LAST = select(*logs.c["first", "lines", "used"]).where(_OF_RUN).order_by(logs.c.first.desc())
_LAST = _LAST.limit(1)
_ADD = insert(logs)


class Part(NamedTuple):
    """Up to LINES_TOGETHER lines, whose batches have one outcome."""

    outcome: Outcome
    lines: Sequence[Line]
    shard_id: int  # with the epoch, the claim that holds a batch which is open
    epoch: int


def weight(message: str) -> int:
    """How many lines it counts for."""
    return 1 + len(message) // limits.LOG_CHARACTERS_A_LINE


def add(
    store: Store, run_id: int, part: Part, kind_of: Callable[[int], Kind], most: int
) -> tuple[int | None, dict[Kind, int]]:
    """Store what fits. Returns its first line's number, and the room left for each kind.

    The room is negative once a line has been refused.
    """
    while True:
        # With no transaction, a process that freezes here holds up nobody else's lines.
        with suppress(exc.IntegrityError), store.database.autocommitting() as connection:
            last = connection.execute(_LAST, {"run": run_id}).first()
            first, used = (last.first + last.lines, last.used) if last else (1, {})
            if lines := list(_within(most, used, part.lines, kind_of)):
                row = {"run_id": run_id, "first": first, "lines": len(lines), "used": used}
                claim = {"outcome": part.outcome, "shard_id": part.shard_id, "epoch": part.epoch}
                connection.execute(_ADD, {**row, **claim, "content": json.dumps(lines)})
            return first if lines else None, {kind: most - spent for kind, spent in used.items()}


def _within(
    most: int, used: dict[Kind, int], lines: Sequence[Line], kind_of: Callable[[int], Kind]
) -> Iterator[Line]:
    """Counts the lines into `used`. A notice stands for the first of a kind that is refused."""
    for line in lines:
        kind = kind_of(line[1])
        if (spent := used.get(kind, 0)) <= most:
            used[kind] = spent = spent + weight(line[4])
            yield line if spent <= most else (line[0], WARNING, "fanfold", None, _full(kind, most))


def _full(kind: Kind, most: int) -> str:
    return (
        f"The run has reached its bound of {most:,} lines of {kind}, and keeps no more of them. "
        "FANFOLD_LOG_LINES sets the bound."
    )


def close(store: Store, run_id: int, firsts: Sequence[int], outcome: Outcome) -> None:
    """Record the end of a batch whose lines were stored while it was open."""
    these = logs.c.run_id == run_id, logs.c.first.in_(firsts)
    with store.database.autocommitting() as connection:
        connection.execute(update(logs).where(*these).values(outcome=outcome))


def count(store: Store, run_id: int) -> int:
    with store.reading() as connection:
        last = connection.execute(_LAST, {"run": run_id}).first()
    return int(last.first + last.lines - 1) if last else 0


def read(store: Store, run_id: int, after: int, most: int) -> Iterator[tuple[int, Outcome, Line]]:
    """The lines past the number `after`, each with its number."""
    of_run = logs.c.run_id == run_id
    start = select(func.max(logs.c.first)).where(of_run, logs.c.first <= after + 1)
    is_held = (shards.c.id == logs.c.shard_id) & (shards.c.epoch == logs.c.epoch)
    query = select(*logs.c["first", "outcome", "content"], shards.c.state).where(of_run)
    query = query.outerjoin_from(logs, shards, is_held).order_by(logs.c.first)
    with store.reading() as connection:
        span = logs.c.first.between(connection.scalar(start) or 1, after + most)
        rows: Sequence[Any] = connection.execute(query.where(span)).all()
    for row in rows:
        is_orphan = row.outcome == "open" and row.state != "running"  # its process may have died
        for number, line in enumerate(json.loads(row.content), row.first):
            if after < number <= after + most:
                yield number, "unknown" if is_orphan else row.outcome, line
