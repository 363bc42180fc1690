"""The app that the processes of these tests run. Files in FAULTS_FOLDER steer and record it."""

import os
import signal
import time
from pathlib import Path

import sqlalchemy as sa
from pydantic import BaseModel

from fanfold import App, Retry, Rows
from tests.chaos.fleet import shorten_lease
from tests.faults.site import LEASE_SECONDS
from tests.pipeline import bank

shorten_lease(float(os.environ.get("FAULTS_LEASE_SECONDS", LEASE_SECONDS)))
folder = Path(os.environ["FAULTS_FOLDER"])
db = "ledger" if "FAULTS_LEDGER_URL" in os.environ else None
app = App(databases={db: os.environ["FAULTS_LEDGER_URL"]} if db else {})
holdings = Rows(bank.holdings, db=db)
# So that a fault which costs an attempt fails the run.
ONCE = Retry(attempts=1)


class Touch(BaseModel):
    row_seconds: float = 0
    hold_at: int | None = None  # the first batch with this row waits for the file `go`
    poison: int | None = None
    locks_notes: bool = False  # every batch needs the same row lock


class Linger(BaseModel):
    until: float
    burns_until: float


def record(name, line):
    with (folder / name).open("a") as file:
        file.write(f"{line}\n")


@app.job(over=holdings, params=Touch, retry=ONCE)
def touch(batch, ctx):
    ids = []
    for row in batch:
        ids.append(row.id)
        time.sleep(ctx.params.row_seconds)
        if row.id == ctx.params.poison:
            os.kill(os.getpid(), signal.SIGKILL)
    bank.touch(batch, ctx)
    if ctx.params.locks_notes:
        ctx.db.execute(bank.notes.update().where(bank.notes.c.note == "hot").values(note="hot"))
    if ctx.params.hold_at in ids and not (folder / "holder").exists():
        record("holder", os.getpid())
        while not (folder / "go").exists():
            time.sleep(0.01)
    record("workers", os.getpid())


@touch.on_success
def touched(ctx):
    bank.note(ctx, f"{ctx.counters['rows']} rows")


@app.job(params=Linger, retry=ONCE, max_runs=10)
def linger(ctx):
    record("calls", ctx.run_id)
    bank.note(ctx, str(ctx.run_id))
    while time.time() < ctx.params.until:
        sum(range(10_000)) if time.time() < ctx.params.burns_until else time.sleep(0.1)


@app.job(over=holdings, retry=ONCE)
def gains_a_hook(batch, ctx):
    bank.touch(batch, ctx)


if "FAULTS_NEW_CODE" in os.environ:
    gains_a_hook.on_success(touched)
    app.job(name="brand_new", over=holdings, retry=ONCE)(bank.touch)

if "FAULTS_QUERY_ON_IMPORT" in os.environ:
    with app.engine().connect() as connection:
        record("sessions", connection.scalar(sa.text("SELECT pg_backend_pid()")))
