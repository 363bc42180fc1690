"""The work that every contender does: sleep each row's cost, and insert one row for each batch."""

import os
from time import sleep

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

SLOW_HOST_FACTOR = 4
_CLOCKS = {
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
    "mysql": "(UNIX_TIMESTAMP(SYSDATE(6)) + 0e0)",
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
}


class Now(sa.ColumnElement):
    """Seconds since 1970 on the database's clock. The stopwatch owes nothing to what it times."""

    type = sa.Double()
    inherit_cache = True
    _traverse_internals = ()


@compiles(Now)
def _read_the_clock(element, compiler, **options):
    return _CLOCKS[compiler.dialect.name]


NOW = Now()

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
