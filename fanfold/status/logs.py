"""What a run's code has logged."""

import logging
from datetime import UTC, datetime

from pydantic import BaseModel, Field

from fanfold.status.models import PAGE
from fanfold_shared.model import limits
from fanfold_shared.store import logs
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import control

MARKS = {"rolled_back": "rolled back", "unknown": "may have rolled back"}


class LogLine(BaseModel):
    number: int
    at: datetime
    level: str
    logger: str
    shard: int | None
    message: str
    batch: logs.Outcome = Field(description="What became of its batch. Null outside any batch.")

    @classmethod
    def of(cls, number: int, outcome: logs.Outcome, line: logs.Line) -> "LogLine":
        at, level, logger, shard, message = line
        return cls(
            number=number,
            at=datetime.fromtimestamp(at, UTC),
            level=logging.getLevelName(level),
            logger=limits.storable(logger, limits.NAME_CHARACTERS),
            shard=shard,
            message=limits.storable(message, limits.ERROR_CHARACTERS),
            batch=outcome,
        )

    @property
    def mark(self) -> str | None:
        return MARKS.get(self.batch or "")


class Logs(BaseModel):
    items: list[LogLine]
    next: int | None = Field(description="Pass it as `after` for the next page.")
    total: int = Field(description="How many lines the run has kept so far.")


def lines(store: Store, run_id: int, after: int | None = 0, limit: int = PAGE) -> Logs:
    """The lines past the number `after`, oldest first. With None, the latest."""
    control.find(store, run_id)
    total = logs.count(store, run_id)
    after = max(total - limit, 0) if after is None else min(max(after, 0), total)
    found = logs.read(store, run_id, after, min(limit, total - after)) if after < total else ()
    items = [LogLine.of(*each) for each in found]
    return Logs(items=items, next=after + limit if after + limit < total else None, total=total)
