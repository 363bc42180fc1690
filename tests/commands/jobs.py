"""The app that the commands under test load. Files in their folder steer it."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import sqlalchemy as sa
from pydantic import BaseModel

from fanfold import App, Permanent, Range, Rows
from tests.pipeline import bank

app = App()

if Path("query-on-import").exists():
    with app.engine().connect() as connection:
        connection.execute(sa.select(1))
if Path("crash-on-import").exists():
    os._exit(3)


@app.job(over=Rows(bank.holdings), batch_size=20)
def accrue(batch, ctx):
    """Slow for as long as the file `slow` exists."""
    Path(f"busy-{os.getpid()}").touch()
    if Path("slow").exists():
        time.sleep(0.04 * len(batch))
    bank.touch(batch, ctx)


@app.job
def hang(ctx):
    Path(f"busy-{os.getpid()}").touch()
    time.sleep(600)


@app.job(over=Range(0, 10))
def picky(batch, ctx):
    for number in batch:
        if number == 7 and not Path("mended").exists():
            raise Permanent("\x1b[2J\nforged line postgresql://me:hunter2@db/x")


@app.job(queue="reports")
def report(ctx):
    logging.getLogger("mine").warning("in \x1b[31mred\nat amqp://me:hunter2@mq/")


@app.job
def on_a_thread(ctx):
    def write():
        with app.engine().begin() as connection:
            connection.execute(bank.holdings.delete())

    with ThreadPoolExecutor() as pool:
        pool.submit(write).result()


class Wishes(BaseModel):
    day: date
    ids: tuple[int, ...] = ()
    note: str = ""
    most: int | None = 5


@app.job(params=Wishes)
def echo(ctx):
    print(repr(ctx.params), ctx.scheduled_for.isoformat())


@app.job(over=Rows("holding"))
def no_table(batch, ctx): ...


@app.job(over=Rows("holdings", by=["acount"]))
def no_column(batch, ctx): ...
