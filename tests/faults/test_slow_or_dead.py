"""Slow is not dead, frozen is, and a row that kills its process is found."""

import signal
import time
import uuid

import pytest
import sqlalchemy as sa

from tests import servers
from tests.faults.site import LEASE_SECONDS
from tests.pipeline import bank
from tests.waiting import wait_until


def test_a_handler_outlasts_five_leases_and_the_brokers_timeouts(
    make_site, new_database, own_broker
):
    site = make_site(
        new_database("postgres", migrated=True), broker_url=f"{own_broker.url}?heartbeat=2"
    )
    lease = LEASE_SECONDS + 1  # its handlers keep both cores busy
    site.start(threads=4, FAULTS_LEASE_SECONDS=lease)
    # Its handlers want more connections than its pool has, which must not cost it its lease.
    site.start(threads=6, dispatchers=False, FANFOLD_POOL_SIZE=5, FAULTS_LEASE_SECONDS=lease)
    until = time.time() + 5 * lease
    burns = [until - 3 * lease] * 2 + [0] * 8  # twice as long as a starved lease would last
    runs = [site.app.trigger("linger", {"until": until, "burns_until": each}) for each in burns]
    assert {run.wait(60).state for run in runs} == {"succeeded"}
    assert sorted(site.recorded("calls")) == [run.id for run in runs]
    assert bank.noted(site.ledger) == sorted(str(run.id) for run in runs)
    site.assert_exact(site.touch())  # the threads still get messages


@pytest.mark.parametrize(("kind", "ledger"), [("mariadb", None), ("postgres", "postgres")])
def test_a_worker_freezes_with_rows_locked(make_site, new_database, database_url, ledger):
    site = make_site(database_url, ledger_url=ledger and new_database(ledger))
    with site.ledger.begin() as connection:
        connection.execute(bank.notes.insert(), {"note": "hot"})
    workers = site.start(workers=2, threads=1)
    # Every other thread then waits for the frozen worker's lock, and none is free to take over.
    run = site.touch(hold_at=1, locks_notes=True, row_seconds=0.002)
    frozen = site.holder()
    frozen.signal(signal.SIGSTOP)
    site.assert_exact(run, timeout=30)

    [other] = set(workers) - {frozen}
    other.signal(signal.SIGTERM)
    wait_until(lambda: other.exit_code == 0)
    site.let_go()
    frozen.signal(signal.SIGCONT)
    again = site.touch().wait(30)
    assert again.state == "succeeded"
    assert bank.touches(site.ledger) == {2: site.rows}


@pytest.fixture
def another_user(kind, database_url):
    """The URL of a user who may use the tables, but not see or end others' sessions."""
    name, url = f"fanfold_{uuid.uuid4().hex[:12]}", sa.make_url(database_url)
    if kind == "postgres":
        make = [
            f"CREATE ROLE {name} LOGIN PASSWORD 'x' IN ROLE pg_read_all_data, pg_write_all_data"
        ]
    else:
        make = [f"CREATE USER {name} IDENTIFIED BY 'x'", f"GRANT ALL ON {url.database}.* TO {name}"]
    admin = sa.create_engine(
        servers.require(kind), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
    )
    with admin.connect() as connection:
        for statement in make:
            connection.exec_driver_sql(statement)
        yield url.set(username=name, password="x").render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP USER {name}")


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_workers_end_the_sessions_that_the_ticker_may_not(another_user, make_site, database_url):
    site = make_site(database_url, rows=20)
    ticker = site.fleet.start("ticker", FANFOLD_DATABASE_URL=another_user)
    site.fleet.start("planner", FANFOLD_DATABASE_URL=another_user)
    site.start(workers=2, threads=1, dispatchers=False)
    site.wait_until_joined(ticker)
    run = site.touch(hold_at=1)
    site.holder().signal(signal.SIGSTOP)
    site.assert_exact(run, timeout=20)


def test_only_the_row_that_kills_its_process_is_set_aside(make_site, new_database):
    site = make_site(new_database("postgres", migrated=True), rows=600)
    workers = site.start(threads=4)
    run = site.touch(poison=40, row_seconds=0.005)

    def has_ended():
        if workers[-1].exit_code is not None:
            workers.append(site.fleet.start("worker", "--threads", 4))
        return run.refresh().state not in ("waiting", "running")

    wait_until(has_ended, timeout=90)
    assert (run.state, run.items_done, run.items_failed) == ("failed", site.rows - 1, 1)
    assert "process died" in run.error
    assert site.query("SELECT id FROM holdings WHERE touched <> 1") == [(40,)]
    assert len(site.query("SELECT id FROM fanfold_shards WHERE epoch > 1")) > 1  # bystanders
