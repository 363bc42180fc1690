"""Nothing is tried for ever, and nothing piles up."""

import gc
import threading

import psutil
import pytest
import sqlalchemy as sa

from fanfold import Permanent, Range, Retry, Rows, UsageError
from fanfold_workers import crash_isolation
from tests.pipeline import bank
from tests.pipeline.bank import holdings
from tests.waiting import wait_until

on_servers = pytest.mark.parametrize("kind", ["postgres", "mariadb"])
HANG_UP = {
    "postgres": "SELECT pg_terminate_backend(pg_backend_pid())",
    "mariadb": "KILL CONNECTION_ID()",
}


@pytest.fixture(autouse=True)
def no_pause_after_a_setback(monkeypatch):
    monkeypatch.setattr("fanfold_workers.failure._SETBACK_SECONDS", 0)


@on_servers
def test_a_row_that_always_loses_its_connection_is_set_aside(app, kind):
    bank.fill(app.engine(), 40)

    @app.job(over=Rows(holdings), retry=Retry(attempts=2, backoff=0))
    def accrue(batch, ctx):
        bank.touch(batch, ctx)
        if any(row.id == 17 for row in batch):
            ctx.db.exec_driver_sql(HANG_UP[kind])

    run = app.run("accrue", threads=1)
    assert (run.items_done, run.items_failed) == (39, 1)
    assert bank.touches(app.engine()) == {1: 39, 0: 1}


@on_servers
@pytest.mark.parametrize(("losses", "state"), [(2, "succeeded"), (99, "failed")])
def test_a_plain_job_loses_its_connection_twice_for_free(app, kind, losses, state):
    calls = []

    @app.job(retry=Retry(attempts=1))
    def tidy(ctx):
        calls.append(1)
        ctx.db.exec_driver_sql(HANG_UP[kind] if len(calls) <= losses else "SELECT 1")

    assert (app.run("tidy").state, len(calls)) == (state, 3)


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_row_that_another_holds_for_ever_is_set_aside_with_its_cause(app):
    bank.fill(app.engine(), 20)

    @app.job(over=Rows(holdings), retry=Retry(attempts=1))
    def accrue(batch, ctx):
        ctx.db.exec_driver_sql("SET LOCAL lock_timeout = '20ms'")
        bank.touch(batch, ctx)

    with app.engine().begin() as other:
        other.execute(holdings.select().filter_by(id=7).with_for_update())
        run = app.run("accrue", threads=1)
    assert (run.items_done, run.items_failed) == (19, 1)
    assert "lock timeout" in run.error


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_canary_counts_the_rows_that_fail(app, start_fleet):
    seen = set()

    @app.job(over=Range(0, 3_000))
    def risky(batch, ctx):
        seen.update(batch)
        raise Permanent

    start_fleet(app)
    run = app.trigger("risky", limit=30)
    wait_until(lambda: run.refresh().state != "running" and run.items_failed)
    assert (run.state, run.items_failed, len(seen)) == ("paused", 30, 30)


@on_servers
def test_a_timeout_leaves_no_socket_open(app):
    thaw, process = threading.Event(), psutil.Process()

    @app.job(over=Range(0, 15), timeout=0.02, retry=Retry(attempts=1), batch_size=1)
    def hang(batch, ctx):
        ctx.db.execute(sa.select(1))
        thaw.wait()

    gc.collect()
    before = process.num_fds()
    try:
        assert app.run("hang", threads=2).items_failed == 15
        app.close()
        assert process.num_fds() - before < 3
    finally:
        thaw.set()


@pytest.mark.parametrize("kind", ["sqlite"])
def test_childless_parents_write_nothing_to_the_database_that_they_come_from(
    new_database, database_url, make_app
):
    app = make_app(database_url, databases={"ro": new_database("sqlite"), "main": database_url})
    bank.fill(app.engine("ro"), 500)

    def children(parent):
        return Rows(holdings, where=holdings.c.id == (parent.id if parent.id == 500 else 0))

    source = Rows(holdings, db="ro").then(children).then(lambda _: Rows(holdings, db="main"))
    bank.fill(app.engine(), 3)
    app.job(name="job", over=source)(bank.touch)
    assert app.run("job", threads=1).items_done == 3
    assert not sa.inspect(app.engine("ro")).has_table("fanfold_receipts")


def test_a_suspect_does_not_wait_for_ever_behind_another(monkeypatch):
    monkeypatch.setattr(crash_isolation, "_PATIENCE", 0)
    turns, suspect = crash_isolation.Turns(), {"is_suspect": True, "is_last_chance": False}
    with turns.take(**suspect) as first, turns.take(**suspect) as second:
        assert first and not second
    with turns.take(**suspect) as later:
        assert later


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_python_without_the_interpreter_lock_is_refused(app, monkeypatch):
    monkeypatch.setattr("sys._is_gil_enabled", lambda: False, raising=False)
    app.job(name="job")(lambda ctx: None)
    with pytest.raises(UsageError, match="PYTHON_GIL=1"):
        app.run("job")
