"""The work that every contender does: sleep each row's cost, and insert one row for each batch."""

import os
from time import sleep

import sqlalchemy as sa

from fanfold_shared.db.clock import NOW

SLOW_HOST_FACTOR = 4

results = sa.Table(
    "results",
    sa.MetaData(),
    sa.Column("rows_done", sa.BigInteger, nullable=False),
    sa.Column("total", sa.BigInteger, nullable=False),
    sa.Column("at", sa.Double, nullable=False, default=NOW),
)
RECORD = results.insert()


def slowness(shape):
    """How many times longer this host sleeps on that shape's rows."""
    return SLOW_HOST_FACTOR if shape.slow_host and os.environ.get("BENCH_HOST") == "1" else 1


def tally(rows, factor=1):
    count = total = 0
    for row in rows:
        if cost := row.cost:
            sleep(cost * factor)
        count += 1
        total += row.amount
    return {"rows_done": count, "total": total}
