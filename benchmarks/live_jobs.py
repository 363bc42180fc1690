"""The tables and jobs of `benchmarks.live`. BENCH_GUARD=out takes the guard out."""

import os

import sqlalchemy as sa
from sqlalchemy.orm import registry

from benchmarks.race.workloads import WARM
from benchmarks.shapes import Shape
from benchmarks.work import RECORD, tally
from fanfold import App, Rows

MANY = Shape("many", 300_000)
FEW = Shape("few", 20_000)  # for the handlers that send a statement for each row
many, few = MANY.table, FEW.table
documents = sa.Table(
    "documents",
    sa.MetaData(),
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("length", sa.Integer, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
)


class Row:
    pass


registry().map_imperatively(Row, few)
app = App()


@app.job(over=Rows(WARM.table))
def warm(batch, ctx):
    result = tally(batch)
    ctx.db.execute(RECORD, result)


def set_based(batch, ctx):
    ctx.db.execute(many.update().where(batch.where).values(amount=many.c.amount + 1))


app.job(name="set-based", over=Rows(many))(set_based)
app.job(name="set-based-where", over=Rows(many, where=many.c.cost == 0))(set_based)


@app.job(over=Rows(many))
def bulk(batch, ctx):
    ctx.update(many, [{"id": row.id, "amount": row.amount + 1} for row in batch])


@app.job(name="write-back", over=Rows(few))
def write_back(batch, ctx):
    values = [{"key": row.id, "amount": row.amount + 1} for row in batch]
    ctx.db.execute(few.update().where(few.c.id == sa.bindparam("key")), values)


@app.job(over=Rows(Row))
def orm(batch, ctx):
    for row in batch:
        row.amount += 1


@app.job(name="other-table", over=Rows(many))
def other_table(batch, ctx):
    result = tally(batch)
    ctx.db.execute(RECORD, result)


@app.job(over=Rows(documents))
def measure_documents(batch, ctx):
    """It writes its source, so that the guard's own reads count too."""
    ctx.update(documents, [{"id": row.id, "length": len(row.body)} for row in batch])


if os.environ.get("BENCH_GUARD") == "out":
    from tests.safeguards import take_out

    take_out("guard")
