"""A job with a paid call for every row. A file keeps the service's books, through any crash."""

import asyncio
import os
import random
from collections import Counter, defaultdict
from pathlib import Path

import sqlalchemy as sa

from fanfold import RetryAfter, Rows

JOB = "score_loans"
LOANS = 120

metadata = sa.MetaData()
loans = sa.Table(
    "loans", metadata, sa.Column("id", sa.Integer, primary_key=True, autoincrement=False)
)
# It has no unique key, which would hide a repeat.
scores = sa.Table(
    "scores",
    metadata,
    sa.Column("run", sa.BigInteger),
    sa.Column("loan", sa.Integer),
    sa.Column("receipt", sa.String(32)),
)


async def score(loan, ctx):
    if random.random() < 0.002:
        raise RetryAfter(0.05)
    await asyncio.sleep(1.5 if loan.id == 5 else random.uniform(0.005, 0.05))
    key = ctx.idempotency_key(loan)
    with open(os.environ["CHAOS_CALLS"], "a") as books:
        books.write(f"{ctx.run_id} {loan.id} {key}\n")
    return key


def define_job(app, db):
    @app.job(name=JOB, over=Rows(loans, db=db).map(score))
    def save(batch, ctx):
        rows = [{"run": ctx.run_id, "loan": loan.id, "receipt": key} for loan, key in batch]
        ctx.db.execute(scores.insert(), rows)


def open_loans(engine):
    metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(loans.insert(), [{"id": n} for n in range(LOANS)])


def audit(engine, run_ids, path):
    """Each loan has one score in each run, and a call that was repeated kept its key."""
    keys = defaultdict(list)
    for run, loan, key in map(str.split, Path(path).read_text().splitlines()):
        keys[int(run), int(loan)].append(key)
    with engine.connect() as connection:
        saved = connection.execute(scores.select()).all()
    due = Counter((run, loan) for run in run_ids for loan in range(LOANS))
    assert Counter((row.run, row.loan) for row in saved) == due, "scores were lost or repeated"
    wrong = [row for row in saved if set(keys[row.run, row.loan]) != {row.receipt}]
    assert not wrong, f"these were not called with one key: {wrong[:5]}"
    return {"calls": len(due), "calls repeated": sum(map(len, keys.values())) - len(due)}
