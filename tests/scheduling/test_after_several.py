"""`After(a, b)` fires once both have succeeded for the same period."""

from datetime import timedelta

import pytest

from fanfold import After, Cron, Permanent, UsageError, status
from fanfold.testing import Clock
from fanfold_shared.schedules import parse
from tests.scheduling.helpers import DAY, HOUR, START, define


def states(clock):
    return [run.state for run in clock.runs("report")]


def failing_at(app, schedule, name, bad):
    @app.job(name=name, schedule=schedule)
    def job(ctx):
        if ctx.scheduled_for in bad:
            raise Permanent("no")


@pytest.mark.parametrize("order", [("early", "late"), ("late", "early")])
def test_it_waits_for_each_jobs_run_of_that_day(toy, order):
    bad = {START + timedelta(days=1, hours=3)}
    define(toy, Cron("0 2 * * *"), "early")
    failing_at(toy, Cron("0 3 * * *"), "late", bad)
    define(toy, After(*order), "report")
    with Clock(toy, START) as clock:
        clock.advance(2.5 * HOUR)
        assert "succeeded" not in states(clock)
        assert status.job(toy.store, "report").schedule.endswith("succeed, and waits for late")
        clock.advance(HOUR)
        assert states(clock) == ["succeeded"]
        clock.advance(2 * DAY)
        assert states(clock).count("succeeded") == 2
        bad.clear()
        clock.runs("late")[1].retry()
        clock.advance(1)
        assert states(clock) == ["succeeded"] * 3
        windows = [sorted(run.window for run in clock.runs(name)) for name in ("report", order[0])]
        assert windows[0] == windows[1]


def test_a_daily_job_waits_for_every_hour_of_an_hourly_one(toy):
    bad = {START + timedelta(hours=1)}
    define(toy, Cron("0 3 * * *"), "daily")
    failing_at(toy, Cron("0 * * * *"), "hourly", bad)
    define(toy, After("daily", "hourly"), "report")
    with Clock(toy, START) as clock:
        clock.advance(4 * HOUR)
        [waiting] = clock.runs("report")
        assert waiting.reason == "Waits for hourly to succeed for the same period."
        toy.trigger("hourly", slot=bad.pop(), rerun=True)
        clock.advance(1)
        assert states(clock) == ["succeeded"]


def test_jobs_with_no_schedule_fire_it_once_for_each_round(toy):
    define(toy, None, "a")
    define(toy, None, "b")
    define(toy, parse("after a, b"), "report")
    with Clock(toy, START) as clock:
        fired = []
        for name in "aabbabaa":
            toy.trigger(name)
            clock.advance(1)
            clock.advance(1)
            fired.append(states(clock).count("succeeded"))
        assert fired == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_circle_through_any_of_them_is_refused(toy):
    define(toy, After("a", "b"), "report")
    with pytest.raises(UsageError, match="b after report after b"):
        define(toy, After("a", "report"), "b")
