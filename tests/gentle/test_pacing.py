"""A fleet finds its pace on real servers, and says so."""

import threading
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from fanfold import Range, metrics, scale, status
from fanfold.status import doctor
from fanfold_shared.db import outsiders
from tests import own_servers
from tests.pipeline import bank
from tests.pipeline.bank import holdings
from tests.waiting import wait_until

servers = pytest.mark.parametrize("kind", ["postgres", "mariadb"])
ENDLESS = Range(0, 10**6)


def held_back(app, run):
    return next((each for each in status.why(app.store, run.id) if each.code == "pace"), None)


def sleep_in(db, seconds):
    sleep = sa.func.pg_sleep if db.dialect.name == "postgresql" else sa.func.sleep
    db.execute(sa.select(sleep(seconds)))


@contextmanager
def an_application(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        stop = threading.Event()

        def work():
            while not stop.wait(0.1):
                connection.execute(sa.select(1))

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


@servers
def test_threads_that_only_wait_for_each_other_go_and_come_back(app, database_url, start_fleet):
    bank.fill(app.engine(), 1)
    is_contended, inside = True, set()

    @app.job(over=ENDLESS, batch_size=1)
    def accrue(batch, ctx):
        inside.add(batch[0])
        try:
            if is_contended:
                ctx.db.execute(holdings.update().values(touched=holdings.c.touched + 1))
            sleep_in(ctx.db, 0.04)
        finally:  # a batch may be told to give way
            inside.remove(batch[0])

    start_fleet(app, threads=4)
    start_fleet(app, threads=4, ticker=False, planner=False)
    with an_application(database_url):
        run = app.trigger("accrue")
        wait_until(lambda: "one thread, as more" in getattr(held_back(app, run), "message", ""))
        wait_until(lambda: len(inside) == 1 and scale.replicas(app.store) == 1)
        assert b'fanfold_paced_threads{cause="load",job_name="accrue"}' in metrics.exposition(
            app.store
        )
        is_contended = False
        wait_until(lambda: len(inside) >= 4)
    run.cancel()


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("options, seconds", [({"gentle": False}, 0.04), ({}, 0)])
def test_jobs_that_opt_out_or_wait_elsewhere_keep_their_threads(
    app, database_url, options, seconds
):
    everyone = threading.Barrier(4, timeout=30)

    @app.job(over=Range(0, 16), batch_size=1, **options)
    def call(batch, ctx):
        sleep_in(ctx.db, seconds)
        threading.Event().wait(0.3 - 5 * seconds)
        everyone.wait()

    with an_application(database_url):
        assert app.run("call", threads=4).state == "succeeded"


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_row_that_waits_elsewhere_does_not_use_up_the_pace(app, database_url, start_fleet):
    bank.fill(app.engine(), 1)
    is_next_slow, slow_row_began, others_went_on = False, threading.Event(), threading.Event()

    @app.job(over=ENDLESS, batch_size=1)
    def accrue(batch, ctx):
        if slow_row_began.is_set():
            others_went_on.set()
        elif is_next_slow:
            slow_row_began.set()
            others_went_on.wait(60)
        ctx.db.execute(holdings.update().values(touched=holdings.c.touched + 1))
        sleep_in(ctx.db, 0.04)

    start_fleet(app, threads=4)
    with an_application(database_url):
        run = app.trigger("accrue")
        wait_until(lambda: "one thread" in getattr(held_back(app, run), "message", ""))
        wait_until(lambda: status.overview(app.store).queues[0].busy == 1)
        is_next_slow = True
        assert others_went_on.wait(30)
    run.cancel()


@pytest.fixture(scope="module")
def replicated():
    with own_servers.Postgres() as primary, own_servers.Standby(primary) as standby:
        yield primary, standby


def test_it_slows_down_while_a_replica_lags(replicated, make_app, start_fleet):
    primary, standby = replicated
    app = make_app(primary.url)
    bank.fill(app.engine(), 1)

    @app.job(over=ENDLESS, batch_size=1)
    def write(batch, ctx):
        bank.note(ctx, "written")
        sleep_in(ctx.db, 0.02)

    def says(text):
        return text in getattr(held_back(app, run), "message", "")

    start_fleet(app, threads=2)
    run = app.trigger("write")
    with sa.create_engine(standby.url, poolclass=sa.NullPool).connect() as replica:
        replica.execute(sa.func.pg_wal_replay_pause())
        wait_until(lambda: says("of the time, as a replica lags"))
        done = run.refresh().items_done
        wait_until(lambda: run.refresh().items_done > done)
        replica.execute(sa.func.pg_wal_replay_resume())
    wait_until(lambda: not says("replica"))
    run.cancel()


def test_doctor_names_the_grant_that_shows_the_lag(replicated, make_app):
    primary, _ = replicated
    admin = make_app(primary.url).engine()
    with admin.begin() as connection:
        connection.exec_driver_sql('CREATE USER "Batch"')
    app = make_app(primary.url.replace("postgres@", "Batch@"))
    database = app.deployment.databases.own
    check = wait_until(lambda: doctor._replica_lag(database))
    with admin.begin() as connection:
        connection.exec_driver_sql(check.cure.removeprefix("Run: "))
    assert doctor._replica_lag(database) is None


def test_outsiders_are_told_from_fanfolds_own_sessions(replicated, make_app):
    primary, _ = replicated
    app, other = make_app(primary.url), make_app(primary.url)
    with other.engine().connect() as ours:
        ours.execute(sa.select(1))
        wait_until(lambda: not outsiders.are_busy(app.deployment.databases.own))
        with an_application(primary.url):
            assert outsiders.are_busy(app.deployment.databases.own)
