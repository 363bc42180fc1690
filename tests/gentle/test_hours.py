"""`during=` keeps a job to its hours."""

import random
import threading
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from fanfold import Cron, Range, metrics, scale, status, testing
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.hours import Hours
from fanfold_shared.store import registry
from fanfold_shared.store.work import stalls
from tests.waiting import wait_until

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.mark.parametrize(
    "hours, now, opens",
    [
        ("01:00-05:00", "2027-01-04T01:00+01:00", None),
        ("01:00-05:00", "2027-01-04T05:00+01:00", "2027-01-05T01:00+01:00"),
        (" 22:00 - 5:30", "2027-01-04T03:00+01:00", None),
        ("22:00-24:00", "2027-01-04T00:00+01:00", "2027-01-04T22:00+01:00"),
        ("02:30-04:00", "2027-03-28T01:00+01:00", "2027-03-28T03:00+02:00"),  # 02:30 is skipped
        ("02:00-03:00", "2027-03-28T01:00+01:00", "2027-03-29T02:00+02:00"),
        ("01:00-02:30", "2027-10-31T02:10+01:00", None),  # the hour's second pass
    ],
)
def test_when_it_opens(hours, now, opens):
    found = Hours.parse(hours).opens_at(datetime.fromisoformat(now).timestamp(), BERLIN)
    assert found == (opens and datetime.fromisoformat(opens).timestamp())


def test_it_agrees_with_the_clock_on_the_wall():
    chance = random.Random(1)
    for _ in range(2_000):
        start, end = (time(*divmod(each, 60)) for each in chance.sample(range(1440), 2))
        now = datetime(2027, 5, 1, tzinfo=BERLIN) + timedelta(seconds=chance.randrange(10**7))
        is_inside = (start <= now.time()) ^ (end <= now.time()) ^ (end < start)
        opens = Hours(start, end).opens_at(now.timestamp(), BERLIN)
        assert (opens is None) == is_inside
        if opens:
            assert datetime.fromtimestamp(opens, BERLIN).time() == start
            assert 0 < opens - now.timestamp() < 86_400


@pytest.mark.parametrize("text", ["1-5", "01:00", "25:00-03:00", "03:00-03:00", "1am-5am", ""])
def test_other_spellings_are_refused(make_app, text):
    with pytest.raises(UsageError, match="during="):
        make_app().job(name="job", during=text)(lambda ctx: None)


def hours_from_now(first, last, zone=UTC):
    now = datetime.now(zone)
    return f"{now + timedelta(hours=first):%H:%M}-{now + timedelta(hours=last):%H:%M}"


def set_hours(app, during):
    registry.register(app.store, {"job": app.get_job("job").definition() | {"during": during}})


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_run_rests_outside_the_hours_of_its_schedules_zone(app, start_fleet, monkeypatch):
    monkeypatch.setattr("fanfold_shared.store.work.rests._RENEWED_SECONDS", 2.5)
    tokyo, done, alerts, go_on = ZoneInfo("Asia/Tokyo"), [], [], threading.Event()
    app.on_alert(alerts.append)
    yearly = Cron("0 0 1 6 *", tz="Asia/Tokyo")

    @app.job(name="job", over=Range(0, 10**4), schedule=yearly, during=hours_from_now(-1, 1))
    def job(batch, ctx):
        for n in batch:
            done.append(n)
            go_on.wait(0.02)

    def is_resting():
        reasons = [(each.code, each.is_fault) for each in status.why(app.store, run.id)]
        return reasons == [("hours", False)] and not status.overview(app.store).queues[0].busy

    start_fleet(app, threads=2)
    run = app.trigger("job")
    wait_until(is_resting)
    assert (done, scale.replicas(app.store)) == ([], 0)
    assert b'fanfold_runs_outside_hours{job_name="job"} 1' in metrics.exposition(app.store)

    set_hours(app, hours_from_now(-1, 1, tokyo))
    wait_until(lambda: done)
    set_hours(app, hours_from_now(2, 3, tokyo))
    wait_until(is_resting)
    assert 0 < run.refresh().items_done == len(done) < 10**4
    stalls.report(app.store, 0.001)

    go_on.set()
    set_hours(app, hours_from_now(-1, 1, tokyo))
    assert run.wait(30).state == "succeeded"
    assert (sorted(done), alerts) == (list(range(10**4)), [])


def test_a_test_does_not_wait_for_the_hours(make_app):
    job = make_app().job(name="job", during=hours_from_now(2, 3))(lambda ctx: None)
    assert testing.run(job).state == "succeeded"
