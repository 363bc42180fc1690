import signal
import time

import pytest

from tests.own_servers import PgBouncer
from tests.pipeline import bank
from tests.waiting import wait_until

CLAIMS = "SELECT sum(epoch) FROM fanfold_shards"


@pytest.fixture
def site(make_site, new_database, broker_url):
    return make_site(new_database("postgres", migrated=True), broker_url=broker_url)


def test_sigterm_in_mid_batch_costs_no_attempt(site):
    [worker] = site.start(threads=1)
    run = site.touch(hold_at=20)  # the job allows one attempt
    site.holder().signal(signal.SIGTERM)
    wait_until(lambda: "is stopping" in worker.output())
    site.let_go()
    wait_until(lambda: worker.exit_code is not None)
    assert worker.exit_code == 0
    assert 20 <= run.refresh().items_done < site.rows
    spent = "state = 'running' OR attempts > 0 OR crashes > 0"
    assert not site.query(f"SELECT id FROM fanfold_shards WHERE {spent}")
    site.start(dispatchers=False)
    site.assert_exact(run)


def test_old_workers_leave_a_new_job_to_new_ones_without_a_busy_loop(site):
    site.start(workers=2, dispatchers=False)
    site.start(workers=0, FAULTS_NEW_CODE=1)
    run = site.app.trigger("brand_new")
    site.wait_for_reason(run, "unknown_job")
    [(before,)] = site.query(CLAIMS)
    time.sleep(2)
    [(after,)] = site.query(CLAIMS)
    assert after - before < 25 * len(site.query("SELECT id FROM fanfold_shards"))
    site.start(dispatchers=False, FAULTS_NEW_CODE=1)
    assert run.wait(60).state == "succeeded"
    assert bank.touches(site.ledger) == {1: site.rows}


def test_an_old_worker_leaves_a_new_hook_to_a_new_one(site):
    site.start(dispatchers=False)
    site.start(workers=0, FAULTS_NEW_CODE=1)
    run = site.app.trigger("gains_a_hook")
    seen = "SELECT id FROM fanfold_shards WHERE kind = 'success' AND ended_at IS NOT NULL"
    wait_until(lambda: site.query(seen))
    site.start(dispatchers=False, FAULTS_NEW_CODE=1)
    site.assert_exact(run)


def test_children_share_no_connection_that_was_opened_on_import(site):
    site.start(workers=0)
    site.fleet.start("worker", "--processes", 4, "--threads", 1, FAULTS_QUERY_ON_IMPORT=1)
    wait_until(lambda: len(site.query("SELECT id FROM fanfold_nodes")) == 6)
    site.assert_exact(site.touch(row_seconds=0.005))
    assert len(set(site.recorded("sessions"))) == 5  # the parent's too


def test_twenty_workers_share_five_connections_through_pgbouncer(
    make_site, new_database, broker_url
):
    url = new_database("postgres")
    with PgBouncer(url, pool_size=5) as bouncer:
        site = make_site(url, broker_url=broker_url, through=bouncer.url, rows=4000)
        site.start(workers=20, threads=1, FAULTS_LEASE_SECONDS=19)
        site.assert_exact(site.touch(row_seconds=0.005))
        assert len(set(site.recorded("workers"))) > 5
        for member in site.fleet.members:
            assert "WARNING" not in member.output()
            assert "Handing the shard back" not in member.output()
