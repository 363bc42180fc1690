"""Tickers on real time, in fleets whose members differ in their code."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise

import pytest
import sqlalchemy as sa

from fanfold import After, Broadcast, Every
from fanfold.hosting.process import Process
from fanfold.status import doctor
from fanfold_dispatcher import ticker
from fanfold_shared.runtime.node import Node
from fanfold_shared.schedules.behind import ABSENCE_SECONDS, ABSENT
from fanfold_shared.store import registry, schema
from fanfold_shared.store.scheduling import overrides
from tests.proxy import Proxy
from tests.scheduling.helpers import alerts, define, rows
from tests.waiting import wait_until

PERIOD = timedelta(seconds=0.25)
QUICK = Every(PERIOD)


class InCode:
    def next_after(self, moment):
        return moment + PERIOD


def runs_of(app, name="job"):
    return rows(app.engine(), schema.runs, schema.runs.c.job_id == app.job_row(name).id)


def assert_no_slot_lost_or_doubled(runs, period=PERIOD):
    assert {b.scheduled_for - a.scheduled_for for a, b in pairwise(runs)} == {period}


@contextmanager
def worker_of(app):
    with Process(app.deployment).add_worker(2) as process:
        wait_until(process.node.joined.is_set)
        yield


def test_tickers_that_all_believe_they_lead_make_one_run_a_slot(app):
    for number in range(3):
        define(app, Every(0.05), f"job{number}", behind="all")
    nodes = [Node(app.deployment, app.store, app.deployment.jobs) for _ in range(3)]
    nodes[0].join()

    def tick(node):
        own = ticker.Ticker(node)
        while len(runs_of(app, "job2")) < 10:
            time.sleep(own.one_pass())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(tick, nodes))
    for name in app.deployment.jobs:
        assert_no_slot_lost_or_doubled(runs_of(app, name), timedelta(seconds=0.05))


@pytest.mark.parametrize("kind", ["postgres"])
def test_jobs_that_only_a_standby_knows_fire_and_a_locked_job_stops_none(
    app, database_url, make_app, start_fleet
):
    leader = start_fleet(make_app(database_url), threads=0)
    wait_until(lambda: leader._leader.is_leading)
    define(app, QUICK, behind="all")
    define(app, InCode(), "custom", behind="all")
    define(app, QUICK, "locked")
    start_fleet(app)
    with app.store.change() as change:
        registry.lock(change, app.job_row("locked").id)
        for name in ("job", "custom"):
            wait_until(lambda name=name: len(runs_of(app, name)) >= 4)
            assert_no_slot_lost_or_doubled(runs_of(app, name))
    assert leader._leader.is_leading


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_the_ticker_is_unhealthy_while_the_database_is_down_and_then_fires(
    app, database_url, make_app, start_fleet
):
    with Proxy(database_url) as proxy:
        define(through := make_app(proxy.url), QUICK, behind="all")
        with Process(through.deployment).add_ticker() as process:
            wait_until(lambda: process.node.joined.is_set() and runs_of(app))
            proxy.down()
            wait_until(lambda: process.problem)
            slot = app.job_row("job").next_slot + PERIOD
            wait_until(lambda: app.store.now() > slot.timestamp())
            proxy.up()
            wait_until(lambda: runs_of(app)[-1].slot > slot and not process.problem)
    assert_no_slot_lost_or_doubled(runs_of(app))


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_job_whose_code_is_gone_stops_and_loses_slots_only_after_a_long_absence(
    app, database_url, make_app, start_fleet
):
    start_fleet(make_app(database_url), threads=0)
    define(app, QUICK, behind="all")

    def come_back_and_go():
        before = len(runs_of(app))
        with worker_of(app):
            wait_until(lambda: len(runs_of(app)) > before + 1)
        wait_until(lambda: app.job_row("job").absent_since)
        owed = app.job_row("job").next_slot
        wait_until(lambda: app.store.now() > (owed + 2 * PERIOD).timestamp())
        assert runs_of(app)[-1].scheduled_for < owed

    come_back_and_go()
    come_back_and_go()
    assert_no_slot_lost_or_doubled(runs_of(app))
    with app.engine().begin() as connection:
        long_ago = schema.jobs.c.absent_since - ABSENCE_SECONDS
        connection.execute(sa.update(schema.jobs).values(absent_since=long_ago))
    come_back_and_go()
    runs = runs_of(app)
    assert [run.reason for run in runs if run.state == "skipped"] == [ABSENT]
    assert sum(run.slots for run in runs) == (runs[-1].slot - runs[0].slot) // PERIOD + 1


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_follower_waits_for_its_code_and_an_override_outlives_a_deploy(
    app, database_url, make_app, start_fleet
):
    define(app, None)
    define(old := make_app(database_url), After("job"), "follower", queue="old")
    old.job_row("follower")
    overrides.set_queue(app.store, "follower", "default")
    start_fleet(app)
    app.trigger("job").wait(60)
    wait_until(lambda: app.job_row("follower").absent_since)
    (held,) = runs_of(app, "follower")
    assert held.state == "waiting"
    define(new := make_app(database_url), After("job"), "follower", queue="new")
    with worker_of(new):
        assert app.get_run(held.id).wait(60).state == "succeeded"
    assert registry.settings_of(app.job_row("follower")).queue == "default"


@pytest.mark.parametrize("kind", ["postgres"])
def test_runs_left_on_a_queue_that_nobody_serves_follow_their_job(
    app, database_url, make_app, start_fleet
):
    define(old := make_app(database_url), None, queue="old")
    stranded = [old.trigger("job"), old.trigger("job")]
    define(app, None)
    start_fleet(app)
    assert [run.wait(20).state for run in stranded] == ["succeeded"] * 2


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_schedule_whose_code_no_ticker_has_raises_an_alert(
    app, database_url, make_app, start_fleet, monkeypatch
):
    monkeypatch.setattr(ticker, "LATE_SECONDS", 0)
    monkeypatch.setattr(ticker, "_ELSEWHERE_SECONDS", 0.1)
    define(app, InCode())
    with worker_of(app):
        start_fleet(make_app(database_url), threads=0)
        (alert,) = wait_until(lambda: alerts(app, "overdue"))
        assert "no ticker that has the code" in alert.message
        start_fleet(app)
        wait_until(lambda: runs_of(app) and not app.job_row("job").problem)


def test_old_code_that_starts_and_stops_leaves_nothing_reverted(app, database_url, make_app):
    define(app, Every(60), queue="new", concurrency=2)
    define(old := make_app(database_url), Every(600), queue="old")
    with worker_of(app):
        with worker_of(old):
            assert app.job_row("job").definition["queue"] == "old"
            (check,) = (each for each in doctor.examine(app).checks if each.name == "code of job")
            assert "schedule, queue, concurrency" in check.message
        assert app.job_row("job").definition == app.get_job("job").definition()
        assert "code of job" not in {check.name for check in doctor.examine(app).checks}


@pytest.mark.parametrize("kind", ["postgres"])
def test_the_leader_undoes_what_old_code_left_when_it_died(
    app, database_url, make_app, start_fleet
):
    define(app, None, queue="new")
    start_fleet(app, threads=0)
    define(old := make_app(database_url), None, queue="old")
    (dead := Node(old.deployment, old.store, old.deployment.jobs)).join()
    assert app.job_row("job").definition["queue"] == "old"
    with app.engine().begin() as connection:
        connection.execute(sa.update(schema.nodes).filter_by(id=dead.id).values(seen_at=0))
    old.close()
    wait_until(lambda: app.job_row("job").definition["queue"] == "new")


def test_schedules_go_on_after_the_table_of_leaders_is_emptied(app, start_fleet):
    process = start_fleet(app, threads=0, planner=False)
    wait_until(lambda: process._leader.is_leading)
    with app.engine().begin() as connection:
        connection.execute(sa.delete(schema.leaders))

    def leader():
        with app.engine().connect() as connection:
            return connection.scalar(sa.select(schema.leaders.c.node))

    assert wait_until(leader) == process.node.id


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_broadcast_leaves_out_a_worker_that_lacks_the_job(
    app, database_url, make_app, start_fleet
):
    seen = []
    app.job(name="job", over=Broadcast())(lambda batch, ctx: seen.extend(batch))
    start_fleet(app)
    with worker_of(make_app(database_url)):
        assert app.trigger("job").wait(30).state == "succeeded"
    assert seen == [(0, 1)]
