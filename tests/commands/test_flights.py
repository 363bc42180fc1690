"""The demo: as a whole command, and its job fired by a schedule on a fleet of processes."""

import os
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa

from examples.flights.check import compare
from examples.flights.load import load, read_flights
from tests.waiting import wait_until

FLIGHTS = 336_776
# A row that is locked may be about to be closed by a commit that was already sent.
HELD = sa.text(
    "SELECT run_id FROM fanfold_shards WHERE state = 'running' AND done < size AND kind = 'work' "
    "AND owner LIKE :owner FOR UPDATE SKIP LOCKED"
)
CLAIMS = sa.text("SELECT max(epoch) FROM fanfold_shards WHERE run_id = :run AND kind = 'work'")
ORIGIN = sa.text("SELECT origin FROM fanfold_runs WHERE id = :run")


@pytest.mark.unmigrated
@pytest.mark.parametrize(("kind", "flights"), [("postgres", 60_000), ("mariadb", FLIGHTS)])
def test_the_totals_are_exact_though_a_worker_is_killed(
    database_url, broker_url, make_fleet, make_app, flights, monkeypatch
):
    if flights < FLIGHTS:
        monkeypatch.setattr(
            "examples.flights.load.read_flights", lambda: islice(read_flights(), flights)
        )
    fleet = make_fleet(database_url, broker_url, app="examples.flights.jobs:app")
    fleet.environment["FLIGHTS_CRON"] = "*/2 * * * * *"
    assert load(fleet.engine) == flights
    victim, *_ = [fleet.start("worker", "--threads", 2) for _ in range(3)]
    for role in ("planner", "planner"):
        fleet.start(role, "--threads", 2)
    fleet.wait_until_joined()
    for role in ("ticker", "ticker"):
        fleet.start(role)

    def ask(query, **values):
        with fleet.engine.connect() as connection:
            return connection.scalar(query, values)

    def catch_with_a_shard():
        victim.send_signal(signal.SIGSTOP)  # so that it still holds the shard when it is killed
        wait_until(lambda: psutil.Process(victim.pid).status() == psutil.STATUS_STOPPED)
        if run_id := ask(HELD, owner=f"%:{victim.pid}:%"):
            return run_id
        victim.send_signal(signal.SIGCONT)

    run_id = wait_until(lambda: ask(HELD, owner=f"%:{victim.pid}:%") and catch_with_a_shard())
    victim.kill()
    run = make_app(database_url).get_run(run_id).wait(120)
    for command in fleet.started:  # the schedule would keep them busy
        command.kill_group()

    truth = compare(fleet.engine, run.id)
    assert (truth.flights, truth.wrong) == (flights, 0)
    assert (run.state, run.items_done) == ("succeeded", flights)
    assert run.counters["dollars"] == truth.dollars
    assert ask(CLAIMS, run=run_id) > 1
    assert ask(ORIGIN, run=run_id) != "manual"


def test_the_demo_runs_to_its_end(tmp_path):
    settings = {"FANFOLD_DATABASE_URL": f"sqlite:///{tmp_path}/demo.db", "FANFOLD_BROKER_URL": ""}
    demo = subprocess.run(
        [sys.executable, "-m", "examples.flights"],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert demo.returncode == 0, demo.stderr
    assert f"One SQL query agrees: {FLIGHTS:,} flights" in demo.stdout
