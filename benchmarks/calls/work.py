"""The tables, and the call as each contender makes it."""

import asyncio
import http.client
import os
import threading
import time
from functools import cache

import aiohttp
import sqlalchemy as sa

from benchmarks.work import NOW

metadata = sa.MetaData()
orders = sa.Table(
    "orders",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("cents", sa.Integer, nullable=False),
)
scores = sa.Table(
    "scores",
    metadata,
    sa.Column("order_id", sa.Integer, nullable=False),
    sa.Column("score", sa.Integer, nullable=False),
    sa.Column("at", sa.Double, server_default=sa.text("extract(epoch FROM clock_timestamp())")),
)
CLOCK = sa.select(NOW)
_thread = threading.local()


@cache
def engine():
    return sa.create_engine(os.environ["BENCH_DATABASE_URL"], pool_size=8, max_overflow=0)


@cache
def client():
    """Made at first use, since aiohttp needs a running loop."""
    address = f"http://127.0.0.1:{os.environ['BENCH_PORT']}"
    return aiohttp.ClientSession(address, connector=aiohttp.TCPConnector(limit=0))


def read(after, upto):
    with engine().connect() as connection:
        return connection.execute(orders.select().where(orders.c.id.between(after + 1, upto))).all()


def save(results):
    with engine().begin() as connection:
        copying = connection.connection.cursor().copy("COPY scores (order_id, score) FROM STDIN")
        with copying as copy:
            for each in results:
                copy.write_row(each)


# The peers retry each call alone, and wait as they are told, so none of them pays twice.


async def score(order):
    while True:
        headers = {"Idempotency-Key": str(order.id)}
        async with client().get(f"/score/{order.id}", headers=headers) as answer:
            text = await answer.text()
        if answer.status == 200:
            return order.id, int(text)
        await asyncio.sleep(float(answer.headers.get("Retry-After", 1)))


def score_on_thread(order):
    if not hasattr(_thread, "line"):
        _thread.line = http.client.HTTPConnection("127.0.0.1", int(os.environ["BENCH_PORT"]))
    while True:
        headers = {"Idempotency-Key": str(order.id)}
        _thread.line.request("GET", f"/score/{order.id}", headers=headers)
        answer = _thread.line.getresponse()
        text = answer.read()
        if answer.status == 200:
            return order.id, int(text)
        time.sleep(float(answer.headers.get("Retry-After", 1)))
