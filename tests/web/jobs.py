"""The app of the workers that browser tests start as processes. A file lets its handlers return."""

import time
from pathlib import Path

import sqlalchemy as sa

from fanfold import App, Range

app = App()


def wait_for_the_bank():
    while not Path("go").exists():
        time.sleep(0.05)


@app.job(over=Range(0, 40))
def hang(batch, ctx):
    for _ in batch:
        wait_for_the_bank()


@app.job
def write_then_work(ctx):
    ctx.db.execute(sa.text("INSERT INTO entries VALUES (1)"))
    wait_for_the_bank()


@app.job
def quick(ctx):
    pass
