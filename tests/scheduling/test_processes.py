"""Tickers and workers as real processes, which get killed."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
import sqlalchemy as sa

from fanfold import Cron
from fanfold_shared.schedules import to_spec
from fanfold_shared.store import schema
from fanfold_shared.store.scheduling import overrides
from tests.processes import Processes
from tests.scheduling.helpers import rows
from tests.waiting import wait_until

APP = "tests.scheduling.jobs:app"


def runs_of(app, name):
    return rows(app.engine(), schema.runs, schema.runs.c.job_id == app.job_row(name).id)


def leader_among(app, tickers):
    with app.engine().connect() as connection:
        nodes = connection.scalars(sa.select(schema.leaders.c.node)).all()
    assert len(nodes) <= 1
    return next((each for each in tickers for node in nodes if f":{each.pid}:" in node), None)


@pytest.mark.parametrize("kind", ["postgres"])
def test_tickers_with_wrong_clocks_and_zones_fire_each_slot_once_as_leaders_die(
    app, database_url, namespace, tmp_path
):
    zones = {"TZ": "America/St_Johns", "PGTZ": "Pacific/Chatham"}
    with Processes(APP, tmp_path, database_url, namespace=namespace, env=zones) as fleet:
        tickers = [fleet.start("ticker", env={"CLOCK_AHEAD": ahead}) for ahead in (180, 180, None)]
        fleet.start("worker", "--threads", 2)
        fleet.wait_until_joined()
        leader = wait_until(lambda: leader_among(app, tickers))
        wait_until(lambda: runs_of(app, "pulse"))

        def move_to_a_coming_slot():
            slot = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=3)
            overrides.set_schedule(app.store, "daily", soon := Cron(f"{slot:%S %M %H} * * ?"))
            wait_until(lambda: app.job_row("daily").followed == to_spec(soon))
            row = app.job_row("daily")
            return slot in (row.next_slot, row.last_slot) and slot  # unless it was seen too late

        slot = wait_until(move_to_a_coming_slot)
        leader.kill()
        tickers.remove(leader)
        wait_until(lambda: leader_among(app, tickers)).stop()

        fired = len(runs_of(app, "pulse"))
        wait_until(lambda: [run.state for run in runs_of(app, "pulse")].count("succeeded") > fired)
        pulses = runs_of(app, "pulse")
        assert {b.slot - a.slot for a, b in pairwise(pulses)} == {timedelta(seconds=1)}
        assert all(run.slot.timestamp() <= run.created_at for run in pulses)
        assert pulses[-1].slot <= datetime.now(UTC)
        seen = datetime.fromisoformat((tmp_path / f"pulse-{pulses[0].id}").read_text())
        assert (seen, seen.utcoffset()) == (pulses[0].slot, timedelta(hours=5, minutes=45))
        assert [run.scheduled_for for run in wait_until(lambda: runs_of(app, "daily"))] == [slot]
        assert not any("Traceback" in each.log for each in fleet.started)


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_broadcast_reaches_each_worker_of_its_queue_and_outlives_one(
    app, database_url, namespace, tmp_path
):
    with Processes(APP, tmp_path, database_url, namespace=namespace) as fleet:
        fleet.start("ticker")
        fleet.start("planner")
        doomed = fleet.start("worker", "--queue", "caches", env={"HANG": 1})
        survivor = fleet.start("worker", "--queue", "caches")
        fleet.wait_until_joined()
        began = app.store.now()
        wait_until(lambda: app.store.now() > began + 1)  # the planner's view of the fleet is cached
        run = app.trigger("refresh")
        wait_until(lambda: list(tmp_path.glob(f"refresh-{doomed.pid}-*")))
        doomed.kill()
        assert run.wait(60).counters == {"index 0": 1, "index 1": 1}
        assert len(list(tmp_path.glob(f"refresh-{survivor.pid}-?-of-2"))) == 2
        assert not list(tmp_path.glob("pulse-*"))  # nobody serves its queue
