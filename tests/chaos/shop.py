"""Jobs in each handler style, on the wallets and orders that a live application also writes."""

import time

import sqlalchemy as sa
from pydantic import BaseModel
from sqlalchemy.dialects import mysql
from sqlalchemy.orm import registry

from fanfold import Every, Rows

WALLETS = 40  # at the start
FEE = 7
FEE_JOB = "close_lapsed"
WINDOW_JOB = "refund_orders"
_ROW_SECONDS = 0.003  # between reading a wallet and writing it

metadata = sa.MetaData()
wallets = sa.Table(
    "wallets",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("state", sa.String(10), nullable=False, server_default="live"),
    sa.Column("cents", sa.BigInteger, nullable=False, server_default="0"),
)
orders = sa.Table(
    "orders",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("wallet_id", sa.Integer, nullable=False),
    sa.Column("cents", sa.BigInteger, nullable=False),
    sa.Column(
        "placed_at",
        sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql"),
        nullable=False,
        server_default=sa.text("CURRENT_TIMESTAMP(6)"),
        index=True,
    ),
)
# It has no unique key, which would hide a repeat.
refunds = sa.Table(
    "refunds", metadata, sa.Column("order_id", sa.Integer), sa.Column("run", sa.BigInteger)
)


class Wallet:
    pass


registry().map_imperatively(Wallet, wallets)


class Gift(BaseModel):
    cents: int


def define_jobs(app, db):
    # Few threads, so that those which wait for a frozen worker's wallets leave the bank enough.
    gift = {"params": Gift, "batch_size": 10, "concurrency": 2}

    @app.job(over=Rows(Wallet, db=db), **gift)
    def gift_by_orm(batch, ctx):
        for wallet in batch:
            time.sleep(_ROW_SECONDS)
            wallet.cents += ctx.params.cents

    @app.job(over=Rows(wallets, db=db), **gift)
    def gift_by_writing_back(batch, ctx):
        values = []
        for wallet in batch:
            time.sleep(_ROW_SECONDS)
            values.append({"id": wallet.id, "cents": wallet.cents + ctx.params.cents})
        ctx.db.execute(sa.text("UPDATE wallets SET cents = :cents WHERE id = :id"), values)

    @app.job(over=Rows(wallets, where=wallets.c.state == "lapsed", db=db), concurrency=1)
    def close_lapsed(batch, ctx):
        close = wallets.update().where(batch.where)
        time.sleep(10 * _ROW_SECONDS)
        ctx.db.execute(close.values(state="closed", cents=wallets.c.cents - FEE))

    def in_window(ctx):
        placed = orders.c.placed_at
        return Rows(orders, where=(placed >= ctx.window.start) & (placed < ctx.window.end), db=db)

    @app.job(over=in_window, schedule=Every(1), concurrency=1)
    def refund_orders(batch, ctx):
        for order in sorted(batch, key=lambda order: order.wallet_id):
            wallet = wallets.update().where(wallets.c.id == order.wallet_id)
            ctx.db.execute(wallet.values(cents=wallets.c.cents + order.cents))
            ctx.db.execute(refunds.insert(), {"order_id": order.id, "run": ctx.run_id})
