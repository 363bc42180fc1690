"""A batch lets go of its locks for the application, which never loses a deadlock to it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from fanfold import Retry, Rows
from fanfold_shared.db.lock_waits import standing_of
from fanfold_workers import giving_way
from fanfold_workers.sizing import Cost, Timing
from tests import own_servers
from tests.pipeline import bank
from tests.pipeline.bank import holdings
from tests.waiting import wait_until

ONE_ATTEMPT = Retry(attempts=1)
servers = pytest.mark.parametrize("kind", ["postgres", "mariadb"])


@pytest.fixture
def application(database_url):
    engine = sa.create_engine(database_url, poolclass=sa.NullPool)
    bank.fill(engine, 40)
    return engine


def touch(row, by=1):
    return holdings.update().filter_by(id=row).values(touched=holdings.c.touched + by)


def write(engine, row):
    with engine.begin() as connection:
        connection.execute(touch(row, 0))


def is_waiting_to_update(engine):
    query = {
        "postgresql": "SELECT 1 FROM pg_stat_activity "
        "WHERE datname = current_database() AND wait_event_type = 'Lock'",
        "mysql": "SELECT 1 FROM information_schema.processlist "
        "WHERE db = DATABASE() AND info LIKE 'UPDATE holdings%' AND time_ms > 20",
    }
    with engine.connect() as connection:
        return connection.scalar(sa.text(query[engine.dialect.name]))


@pytest.mark.parametrize(
    "waits, standing",
    [
        ({}, (False, False)),
        ({2: [1]}, (True, False)),
        ({1: [2], 2: [3], 3: [2]}, (False, False)),
        ({1: [4, 2], 2: [3], 3: [1]}, (True, True)),
    ],
)
def test_who_waits_for_session_one(waits, standing):
    assert standing_of(1, waits) == standing


@pytest.mark.parametrize(
    "batches, rows",
    [
        ([(32, 0.01)], float("inf")),
        ([(1, 0.002), (1_001, 0.502)], 200),
        ([(1, 0.3)], 2),  # only a second size can show a fixed cost
        ([(1, 0.301), (101, 0.401)], 1_200),  # smaller batches would hold their locks as long
    ],
)
def test_the_rows_that_a_batch_may_lock(batches, rows):
    holding = Cost()
    for batch in batches:
        holding = holding.after(Timing(*batch))
    assert giving_way.most_rows(holding) == pytest.approx(rows)


def check_that_a_sealed_batch_gives_way(app, application):
    """Its first batch of several rows goes on only once the application has had one of them."""
    rows_by_call, stuck = [], []

    @app.job(over=Rows(holdings), retry=ONE_ATTEMPT)
    def accrue(batch, ctx):
        bank.touch(batch, ctx)
        rows_by_call.append(seen := [])
        for row in batch:
            seen.append(row.id)
            if len(batch) > 1 and not stuck:
                stuck.append(seen)
                write(application, row.id)

    run = app.run("accrue", threads=1)
    assert (run.state, run.counters, bank.touches(application)) == (
        "succeeded",
        {"rows": 40},
        {1: 40},
    )
    assert [len(seen) for seen in stuck] == [1]  # its loop went no further


@servers
def test_a_batch_that_cannot_be_cut_rolls_back_for_a_waiter(app, application):
    check_that_a_sealed_batch_gives_way(app, application)


@pytest.mark.parametrize("kind", ["postgres"])
def test_it_does_so_through_pgbouncer(database_url, make_app, application):
    with own_servers.PgBouncer(database_url) as pooler:
        check_that_a_sealed_batch_gives_way(make_app(pooler.url), application)


@servers
def test_a_loop_that_holds_locks_is_cut_short_and_nothing_is_done_twice(
    app, application, monkeypatch
):
    for name in ("sizing.BATCH_SECONDS", "giving_way.BATCH_SECONDS"):
        monkeypatch.setattr(f"fanfold_workers.{name}", 3600)
    calls, cut = [], []

    @app.job(over=Rows(holdings))
    def accrue(batch, ctx):
        for place, row in enumerate(batch):
            calls.append(row.id)
            ctx.db.execute(touch(row.id))
            if place == 1 and not cut:
                cut.append(pool.submit(write, application, row.id))
                wait_until(lambda: batch._is_cut)

    with ThreadPoolExecutor() as pool:
        assert app.run("accrue", threads=1).state == "succeeded"
    assert cut[0].result() is None
    assert (sorted(calls), bank.touches(application)) == (list(range(1, 41)), {1: 40})


@servers
@pytest.mark.parametrize("swallows", [False, True])
def test_the_batch_loses_a_deadlock_and_not_the_application(app, application, swallows):
    """The application is the smaller and waits first, so each server would choose it."""
    holds_many, calls = threading.Event(), []

    @app.job(retry=ONE_ATTEMPT)
    def settle(ctx):
        calls.append(1)
        others = holdings.update().where(holdings.c.id > 1)
        ctx.db.execute(others.values(touched=holdings.c.touched + 1))
        holds_many.set()
        if len(calls) == 1:
            wait_until(lambda: is_waiting_to_update(application))
        with suppress(*[Exception] * swallows):
            ctx.db.execute(touch(1))

    with ThreadPoolExecutor() as pool, application.connect() as connection:
        connection.execute(touch(1, 100))
        running = pool.submit(app.run, "settle")
        assert holds_many.wait(60)
        connection.execute(touch(2, 100))
        connection.commit()
        assert running.result().state == "succeeded"
    assert len(calls) > 1
    assert bank.touches(application) == {1: 38, 101: 2}


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_row_that_is_held_for_long_is_waited_for_in_line(app, application):
    calls = []

    @app.job(retry=ONE_ATTEMPT)
    def settle(ctx):
        calls.append(1)
        ctx.db.execute(touch(1))

    with ThreadPoolExecutor() as pool, application.connect() as connection:
        connection.execute(touch(1, 100))
        running = pool.submit(app.run, "settle")
        wait_until(lambda: len(calls) == 4 and is_waiting_to_update(application))
        connection.commit()
        assert (running.result().state, len(calls)) == ("succeeded", 4)
    assert bank.touches(application) == {0: 39, 101: 1}


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_handlers_own_nowait_still_fails_at_once(app, application):
    @app.job(retry=ONE_ATTEMPT)
    def peek(ctx):
        with pytest.raises(sa.exc.OperationalError, match="1205"):
            ctx.db.execute(holdings.select().filter_by(id=1).with_for_update(nowait=True))

    with application.connect() as connection:
        connection.execute(touch(1))
        assert app.run("peek").state == "succeeded"
