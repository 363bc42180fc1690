"""A bank in which any row that is done twice, or not at all, shows in a balance."""

import os
import time

import sqlalchemy as sa
from pydantic import BaseModel

from fanfold import App, Every, Rows
from tests.chaos import scoring, shop
from tests.chaos.fleet import shorten_lease
from tests.safeguards import take_out

ACCOUNTS = 240  # in each branch
LEASE_SECONDS = 3

metadata = sa.MetaData()
accounts = sa.Table(
    "accounts",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("branch", sa.String(20), nullable=False),
    sa.Column("customer", sa.Integer),
    sa.Column("balance", sa.BigInteger, nullable=False, server_default="0"),
    sa.Index("accounts_by_customer", "customer", "id"),
)
# Every batch of a branch updates its one row here, so a frozen worker's locks stop the others.
tills = sa.Table(
    "tills",
    metadata,
    sa.Column("branch", sa.String(20), primary_key=True),
    sa.Column("paid", sa.BigInteger, nullable=False, server_default="0"),
)
# These two have no unique key, which would hide a repeat.
closings = sa.Table(
    "closings", metadata, sa.Column("run", sa.BigInteger), sa.Column("paid", sa.BigInteger)
)
ticks = sa.Table("ticks", metadata, sa.Column("second", sa.Double))


class Terms(BaseModel):
    interest: int  # differs by run, so that a miss in one cannot make up for a repeat in another


def work_on(account):
    time.sleep(0.02 if account.id % ACCOUNTS < 25 else 0.002)  # a slow cluster, to cause splits


def pay(ctx, which):
    balance = accounts.c.balance + ctx.params.interest
    ctx.db.execute(accounts.update().where(which).values(balance=balance))


def read_then_pay(batch, ctx):
    for account in batch:
        work_on(account)
    pay(ctx, batch.where)


def pay_then_read(batch, ctx):
    pay(ctx, batch.where)
    for account in batch:
        work_on(account)


def pay_in_tens(batch, ctx):
    ids = []
    for account in batch:
        work_on(account)
        ids.append(account.id)
        if len(ids) == 10:
            pay(ctx, accounts.c.id.in_(ids))
            ids = []
    pay(ctx, accounts.c.id.in_(ids))


BRANCHES = {
    "north": (read_then_pay, {}),
    "south": (pay_then_read, {"by": ["customer"]}),
    "west": (pay_in_tens, {"lock": True}),
}


def define_branch(app, branch, db):
    handler, options = BRANCHES[branch]
    over = Rows(accounts, where=accounts.c.branch == branch, db=db, **options)

    # Small batches commit often, which lets the faults follow each other closely.
    @app.job(name=branch, over=over, params=Terms, batch_size=25)
    def accrue(batch, ctx):
        handler(batch, ctx)
        paid = len(batch) * ctx.params.interest
        till = tills.update().where(tills.c.branch == branch)
        ctx.db.execute(till.values(paid=tills.c.paid + paid))
        ctx.add("paid", paid)

    @accrue.on_success
    def close_day(ctx):
        ctx.db.execute(closings.insert(), {"run": ctx.run_id, "paid": ctx.counters["paid"]})


def make_app(database_url, ledger_url, namespace, under_django):
    db = "ledger" if ledger_url else None
    others = {db: ledger_url} if db else {}
    if under_django:
        from tests.chaos import django_shop

        app = django_shop.make_app(database_url, others, namespace, db)
    else:
        app = App(database_url, databases=others, namespace=namespace)
    for branch in BRANCHES:
        define_branch(app, branch, db)
    shop.define_jobs(app, db)
    scoring.define_job(app, db)

    @app.job(schedule=Every(1), behind="all", max_runs=4, writes_to=db)
    def tick(ctx):
        ctx.db.execute(ticks.insert(), {"second": ctx.scheduled_for.timestamp()})

    return app


def open_accounts(engine):
    metadata.create_all(engine)
    rows = [
        {"id": place * ACCOUNTS + n, "branch": branch, "customer": None if n % 3 else n % 40}
        for place, branch in enumerate(BRANCHES)
        for n in range(ACCOUNTS)
    ]
    with engine.begin() as connection:
        connection.execute(accounts.insert(), rows)
        connection.execute(tills.insert(), [{"branch": branch} for branch in BRANCHES])


if "CHAOS_LEDGER_URL" in os.environ:  # in the fleet's processes
    shorten_lease(LEASE_SECONDS)
    for safeguard in os.environ.get("CHAOS_WITHOUT", "").split():
        take_out(safeguard)
    _GIVEN = ("FANFOLD_DATABASE_URL", "CHAOS_LEDGER_URL", "FANFOLD_NAMESPACE", "CHAOS_DJANGO")
    app = make_app(*map(os.environ.get, _GIVEN))
