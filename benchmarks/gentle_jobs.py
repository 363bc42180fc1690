"""The tables and jobs of `benchmarks.gentle`. Each job comes with no options, and tuned by hand."""

import time

import sqlalchemy as sa

from benchmarks.race.workloads import WARM
from benchmarks.work import RECORD, tally
from fanfold import App, Rows

SETTINGS = {
    "no options": {},
    "concurrency=1": {"concurrency": 1},
    "gentle=False": {"gentle": False},
}
SLOW_ROWS, SLOW_ROW_SECONDS = range(3_000, 3_030), 0.1

metadata = sa.MetaData()
accounts = sa.Table(
    "pgbench_accounts",
    metadata,
    sa.Column("aid", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("bid", sa.Integer),
    sa.Column("abalance", sa.Integer),
    sa.Column("filler", sa.CHAR(84)),
)
entries = sa.Table(
    "entries",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("total_id", sa.Integer, nullable=False),
    sa.Column("amount", sa.Integer, nullable=False),
)
totals = sa.Table(
    "totals",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("amount", sa.Integer, nullable=False),
)
app = App()


@app.job(over=Rows(WARM.table))
def warm(batch, ctx):
    ctx.db.execute(RECORD, tally(batch))


def name_of(handler, setting):
    return f"{handler.__name__}-{list(SETTINGS).index(setting)}"


def job(over):
    def define(handler):
        for setting, options in SETTINGS.items():
            app.job(name=name_of(handler, setting), over=over, **options)(handler)
        return handler

    return define


def raised(table, column):
    return table.update().values({column: table.c[column] + 1})


@job(Rows(accounts))
def bulk_update(batch, ctx):
    ctx.db.execute(raised(accounts, "abalance").where(batch.where))


@job(Rows(accounts))
def heavy_read(batch, ctx):
    digest = sa.func.md5(sa.func.concat(sa.func.repeat(accounts.c.filler, 4), "x", accounts.c.aid))
    ctx.add("digests", ctx.db.scalar(sa.select(sa.func.count(digest)).where(batch.where)))


@job(Rows(entries, where=entries.c.id < 3_000))
def hot_rows(batch, ctx):
    for entry in batch:
        ctx.db.execute(raised(totals, "amount").where(totals.c.id == entry.total_id))


@job(Rows(entries))
def write_in_loop(batch, ctx):
    for entry in batch:
        ctx.db.execute(raised(entries, "amount").where(entries.c.id == entry.id))
        time.sleep(SLOW_ROW_SECONDS * (entry.id in SLOW_ROWS))


@job(Rows(entries))
def write_then_loop(batch, ctx):
    ctx.db.execute(raised(entries, "amount").where(batch.where))
    for entry in batch:
        time.sleep(SLOW_ROW_SECONDS * (entry.id in SLOW_ROWS))


@job(Rows(entries, where=entries.c.id < 3_000))
def waits_elsewhere(batch, ctx):
    for entry in batch:
        time.sleep(0.01)
        ctx.db.execute(raised(entries, "amount").where(entries.c.id == entry.id))


@job(Rows(entries, where=entries.c.id < 3_000))
def waits_in_database(batch, ctx):
    sleep = sa.func.pg_sleep if ctx.db.dialect.name == "postgresql" else sa.func.sleep
    for _ in batch:
        ctx.db.execute(sa.select(sleep(0.03)))
