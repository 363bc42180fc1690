"""The jobs of a deployment that is upgraded. Each adds 1 to its own column of every account."""

import sqlalchemy as sa

from fanfold import After, App, Items, Retry, Rows
from fanfold.reconcile import Side, reconcile

ACCOUNTS = 40
NAMESPACE = "upgraded"
REGIONS = ("east", "west")
PAYING = (
    *("paused", "paused_in_levels", "set_aside", "owner_dead", "receipt_ahead", "held_back"),
    *("after_the_rest", "followed", "follower", "pruned", "half_pruned"),
)

metadata = sa.MetaData()
accounts = sa.Table(
    "accounts",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("region", sa.String(10), nullable=False),
    *(sa.Column(job, sa.Integer, nullable=False, server_default="0") for job in PAYING),
)
closings = sa.Table(
    "closings", metadata, sa.Column("run", sa.Integer), sa.Column("paid", sa.Integer)
)


def make_app(own_url, ledger_url, trouble=lambda job, account: None):
    """Both databases have the tables. `trouble` is called before each account is paid."""
    app = App(own_url, databases={"ledger": ledger_url}, namespace=NAMESPACE)
    sources = {
        "paused": Rows(accounts, by=["region"]),
        "paused_in_levels": Items(REGIONS).then(
            lambda region: Rows(accounts, where=accounts.c.region == region)
        ),
        "set_aside": Rows("accounts", where="id > 0"),
        "receipt_ahead": Rows(accounts, db="ledger"),
    }

    def define(name):
        @app.job(
            name=name,
            over=sources.get(name, Rows(accounts)),
            schedule=After("followed") if name == "follower" else None,
            retry=Retry(attempts=2, backoff=0.01),
            batch_size=4,
            concurrency=2,
        )
        def pay(batch, ctx):
            for account in batch:
                trouble(name, account)
            ctx.db.execute(
                accounts.update().where(batch.where).values({name: accounts.c[name] + 1})
            )
            ctx.add("paid", len(batch))

        @pay.on_success
        def close(ctx):
            ctx.db.execute(closings.insert(), {"run": ctx.run_id, "paid": ctx.counters["paid"]})

    for name in PAYING:
        define(name)
    reconcile(
        app,
        "reconciled",
        left=Side("accounts", where="id <= 5"),
        right=Side("accounts", db="ledger", where="id BETWEEN 2 AND 7"),
        key="id",
        compare=["region"],
    )
    return app
