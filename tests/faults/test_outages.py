"""Every role waits for its servers, says that it is unhealthy meanwhile, and then goes on."""

import threading

import httpx
import pytest
import sqlalchemy as sa

from fanfold import RetryAfter, Rows
from fanfold_shared.model.errors import Unreachable
from tests.own_servers import free_ports
from tests.pipeline import bank
from tests.proxy import Proxy
from tests.waiting import wait_until


def status_of(url):
    try:  # there is no TLS, and loading certificates would take longer than the request
        return httpx.get(url, trust_env=False, verify=False).status_code
    except httpx.TransportError:
        return None


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_every_role_rides_out_the_database_and_the_broker(make_site, database_url, broker_url):
    with Proxy(database_url) as database, Proxy(broker_url) as broker:
        site = make_site(database_url, broker_url=broker.url, through=database.url)
        web_port, *ports = free_ports(5)
        roles = [("ticker",), ("planner",), ("worker", "--threads", 2), ("web", "--port", web_port)]

        def wait_for_health(status, ports=ports):
            for port in ports:
                url = f"http://127.0.0.1:{port}/healthz"
                wait_until(lambda url=url: status_of(url) == status)

        database.down()
        broker.down()
        for role, port in zip(roles, ports, strict=True):
            site.fleet.start(*role, "--health-port", port)
        wait_for_health(503)
        database.up()
        broker.up()
        wait_for_health(200)

        run = site.touch(hold_at=100)
        site.holder()
        database.down()
        site.let_go()
        wait_for_health(503)
        broker.down()
        database.up()
        wait_for_health(200, ports[3:])  # the dashboard needs no broker
        wait_for_health(503, ports[1:3])
        broker.up()
        wait_for_health(200)
        site.assert_exact(run)
        assert all(member.exit_code is None for member in site.fleet.members)
        for member in site.fleet.members:
            assert "Traceback" not in member.output()


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_pooled_connection_that_was_cut_counts_as_an_outage(database_url, make_app):
    with Proxy(database_url) as line:
        database = make_app(line.url).store.database
        assert database.answers()
        line.cut()
        with pytest.raises(Unreachable):
            database.autocommitting()
        with database.autocommitting() as connection:
            assert connection.scalar(sa.text("SELECT 1")) == 1


@pytest.mark.parametrize("restored_one", ["ledger", None])
def test_a_database_that_went_back_in_time_fails_the_run(
    new_database, make_app, start_fleet, restored_one
):
    app = make_app(
        new_database("postgres", migrated=True), databases={"ledger": new_database("mariadb")}
    )
    bank.fill(app.engine("ledger"), 100)

    halfway, restored = threading.Event(), threading.Event()

    @app.job(over=Rows(bank.holdings, db="ledger"), batch_size=5, concurrency=1)
    def accrue(batch, ctx):
        done = ctx.db.scalar(sa.text("SELECT SUM(touched) FROM holdings"))
        if done > 15 and not restored.is_set():
            halfway.set()
            raise RetryAfter(0.05)
        bank.touch(batch, ctx)

    process = start_fleet(app, threads=1)
    run = app.trigger("accrue")
    wait_until(halfway.is_set)
    run.pause()
    wait_until(lambda: not process.node.held)
    with app.engine(restored_one).begin() as restore:
        if restored_one:
            restore.execute(bank.holdings.update().values(touched=0))
            restore.exec_driver_sql("DELETE FROM fanfold_receipts")
        else:
            restore.exec_driver_sql(
                "UPDATE fanfold_shards SET cursor = after, done = 0, checkpoints = 0, "
                "receipt_checkpoints = 0 WHERE state = 'ready'"
            )
    restored.set()
    assert run.resume().wait(30).state == "failed"
    assert "has lost commits" in run.error
