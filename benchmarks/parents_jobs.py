"""The tables and jobs of `benchmarks.parents`."""

import sqlalchemy as sa

from benchmarks.race.workloads import WARM
from benchmarks.shapes import Shape
from benchmarks.work import RECORD, tally
from fanfold import App, Rows

PARENTS = Shape("parents", 30_000)
CHILDREN = Shape("children", 90_000, account="1 + (n - n % 3) / 3")
parents, children = PARENTS.table, CHILDREN.table
# It writes the parent's row, with a value that leaves the table as the next lap expects it.
MARK = parents.update().where(parents.c.id == sa.bindparam("parent")).values(cost=0)
FAMILIES = Rows(parents).then(lambda parent: Rows(children, where=children.c.account == parent.id))

app = App()


@app.job(over=FAMILIES)
def insert(batch, ctx):
    ctx.db.execute(RECORD, tally(batch))


@app.job(over=FAMILIES)
def update(batch, ctx):
    ctx.db.execute(MARK, {"parent": ctx.parents[0].id})
    insert(batch, ctx)


app.job(name="warm", over=Rows(WARM.table))(lambda batch, ctx: ctx.db.execute(RECORD, tally(batch)))
