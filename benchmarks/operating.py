"""What keeping logs costs a run, and how near a dry run's estimate comes to the run's time."""

import asyncio
import logging
import os
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase

from benchmarks import rig
from fanfold import App, Range, Rows
from fanfold.cli.service import collect_less_often
from tests import servers

log = logging.getLogger("shop")
tables = sa.MetaData()
accounts = sa.Table(
    "accounts",
    tables,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("owner", sa.Integer, nullable=False, index=True),
    sa.Column("cents", sa.Integer, nullable=False),
)
ledger = sa.Table(
    "ledger", tables, sa.Column("account", sa.Integer), sa.Column("cents", sa.Integer)
)
ROWS = 500_000
_NUMBERS = {
    "postgres": "generate_series(0, {last}) numbers(n)",
    "mariadb": "(SELECT seq AS n FROM seq_0_to_{last}) numbers",
    "sqlite": "(WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < {last}) "
    "SELECT n FROM s)",
}


class Base(DeclarativeBase):
    pass


class Account(Base):
    __table__ = accounts


def in_bulk(batch, ctx):
    ctx.insert(ledger, [{"account": row.id, "cents": row.cents // 100} for row in batch])


def in_sql(batch, ctx):
    ctx.db.execute(accounts.update().where(batch.where).values(cents=accounts.c.cents + 1))


def row_by_row(batch, ctx):
    for row in batch:
        ctx.db.execute(ledger.insert(), {"account": row.id, "cents": 1})


def by_objects(batch, ctx):
    for account in batch:
        account.cents += 1


def computing(batch, ctx):
    for _ in batch:
        sum(range(10_000))


def waiting(batch, ctx):
    for _ in batch:
        time.sleep(0.005)


async def call(row, ctx):
    await asyncio.sleep(0.05)


def first(rows, source=accounts):
    return Rows(source, where=accounts.c.id < rows)


def of_owners(rows):
    return Range(0, rows // 4).then(lambda owner: Rows(accounts, where=accounts.c.owner == owner))


# The rows, the source for so many rows, the handler, and the job's options.
SHAPES = {
    "bulk": (ROWS, first, in_bulk, {}),
    "sql": (ROWS, first, in_sql, {}),
    "row-by-row": (15_000, first, row_by_row, {}),
    "objects": (40_000, lambda rows: first(rows, Account), by_objects, {}),
    "computing": (15_000, first, computing, {}),
    "waiting": (5_000, first, waiting, {}),
    "small-batches": (10_000, first, in_bulk, {"batch_size": 10}),
    "parents": (10_000, of_owners, in_bulk, {}),
    "calls": (3_000, lambda rows: first(rows).map(call, concurrency=50), lambda b, ctx: [*b], {}),
}


@contextmanager
def loaded_app(kind, rows):
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.empty_database(kind, Path(folder)) as url,
        closing(App(url)) as app,
    ):
        tables.create_all(app.engine())
        with app.engine().begin() as connection:
            numbers = _NUMBERS[kind].format(last=rows - 1)
            fill = f"INSERT INTO accounts SELECT n, (n - n % 4) / 4, n FROM {numbers}"
            connection.execute(sa.text(fill))
            connection.exec_driver_sql(f"ANALYZE {'TABLE' * (kind == 'mariadb')} accounts")
        yield app


def timed(app, job):
    with app.engine().begin() as connection:  # or else each lap would write to a larger table
        empty = "DELETE FROM" if connection.dialect.name == "sqlite" else "TRUNCATE"
        connection.exec_driver_sql(f"{empty} ledger")
    began = time.monotonic()
    run = app.run(job)
    if run.state != "succeeded":
        raise SystemExit(f"{run}: {run.error}")
    return time.monotonic() - began


def estimates(app, names, shrink):
    print("| shape | rows | the dry run took | its estimate | the run took | estimate / run |")
    print("|---|---|---|---|---|---|")
    for name in names:
        rows, source, handler, options = SHAPES[name]
        job = app.job(name=name, over=source(rows // shrink), **options)(handler)
        report = app.run(job, dry_run=True)
        if report.has_failed:
            raise SystemExit(f"{report.error or report.errors[0].error}")
        guess, took = report.estimate.seconds, timed(app, job)
        times = " | ".join(f"{each:.1f} s" for each in (report.seconds, guess, took))
        print(f"| {name} | {report.items_total:,} | {times} | {guess / took:.2f} |", flush=True)


@contextmanager
def keeping_nothing(app):
    """Without the hooks that keeping needs, which FANFOLD_LOG_LINES=0 alone would leave in."""
    settings, kind = app.deployment.settings, logging.Logger
    before = settings.log_lines, kind.isEnabledFor, kind.filter
    settings.log_lines = 0
    kind.isEnabledFor, kind.filter = kind.isEnabledFor.__wrapped__, kind.filter.__wrapped__
    try:
        yield
    finally:
        settings.log_lines, kind.isEnabledFor, kind.filter = before


def logging_each_row(batch, ctx):
    payments = []
    for row in batch:
        log.info("Paying %d cents to account %d", row.cents // 100, row.id)
        payments.append({"account": row.id, "cents": row.cents // 100})
    ctx.insert(ledger, payments)


def log_costs(app, rows, laps):
    print("| the handler logs | rows | keeping nothing | keeping logs | cost |")
    print("|---|---|---|---|---|")
    cases = {
        "nothing": (in_bulk, logging.WARNING, rows),
        "each row, unprinted": (logging_each_row, logging.WARNING, rows),
        "each row, printed": (logging_each_row, logging.INFO, rows // 10),
    }
    with open(os.devnull, "w") as nowhere:
        logging.basicConfig(stream=nowhere)
        for number, (name, (handler, level, count)) in enumerate(cases.items()):
            job = app.job(name=f"logs{number}", over=first(count))(handler)
            logging.root.setLevel(level)
            timed(app, job)  # to warm up
            without, kept = [], []
            for _ in range(laps):
                with keeping_nothing(app):
                    without.append(timed(app, job))
                kept.append(timed(app, job))
            base, seconds = statistics.median(without), statistics.median(kept)
            times = f"{base:.2f} s | {seconds:.2f} s | {seconds / base - 1:+.1%}"
            print(f"| {name} | {count:,} | {times} |", flush=True)


def main():
    parser = rig.parser_for(__doc__)
    parser.add_argument("part", choices=["logs", "estimate"])
    parser.add_argument("--database", choices=list(_NUMBERS), default="postgres")
    parser.add_argument("--only", type=rig.names_from(SHAPES), default=list(SHAPES))
    parser.add_argument("--laps", type=rig.positive(int), default=5, help="of each case of logs")
    options = parser.parse_args()
    rows = ROWS // options.shrink
    with loaded_app(options.database, rows) as app:
        collect_less_often()  # as `fanfold run` does
        if options.part == "logs":
            log_costs(app, rows, options.laps)
        else:
            estimates(app, options.only, options.shrink)


if __name__ == "__main__":
    main()
