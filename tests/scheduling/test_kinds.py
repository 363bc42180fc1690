"""Each kind of schedule, fired by the real ticker on a stepped clock."""

import threading
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from fanfold import After, Cron, Delay, Every, Permanent, UsageError
from fanfold.testing import Clock
from fanfold_dispatcher import ticker
from fanfold_shared.schedules import to_spec
from fanfold_shared.schedules.behind import PAUSED, REMOVED, UNKNOWN
from fanfold_shared.store import registry
from fanfold_shared.store.scheduling import job_schedule, overrides
from tests.scheduling.helpers import (
    DAY,
    HOUR,
    START,
    alerts,
    assert_windows_tile,
    define,
    real,
    records,
    times,
)
from tests.waiting import wait_until


def test_cron_gives_slot_and_window_in_its_zone_and_owes_nothing_for_the_past(toy):
    seen = []

    @toy.job(schedule=Cron("0 2 * * *", tz="Asia/Shanghai", skip=["2030-01-03"]))
    def job(ctx):
        seen.append((ctx.window.start.isoformat(), ctx.scheduled_for.isoformat()))

    with Clock(toy, START) as clock:
        assert_windows_tile(clock.advance(3 * DAY))
    assert seen == [
        ("2030-01-01T02:00:00+08:00", "2030-01-02T02:00:00+08:00"),
        ("2030-01-02T02:00:00+08:00", "2030-01-04T02:00:00+08:00"),
    ]


def test_every_keeps_its_phase_through_an_outage_and_failed_runs(toy):
    @toy.job(schedule=Every(HOUR, initial_delay=600))
    def job(ctx):
        raise Permanent("no")

    with Clock(toy, START) as clock:
        clock.advance(HOUR)
        clock.jump(1234.5)
        clock.advance(HOUR)
        assert times(clock.runs(), "%T.%f") == [f"0{n}:10:00.000000" for n in range(3)]
        assert {run.state for run in clock.runs()} == {"failed"}


def test_delay_counts_from_the_end_of_any_run(toy):
    define(toy, Delay(600, initial_delay=60))
    with Clock(toy, START) as clock:
        clock.advance(HOUR, work=False)
        clock.advance(15 * 60)
        toy.trigger("job")
        clock.advance(10 * 60)
        assert times(clock.runs()) == ["00:01", "01:10", "01:15", "01:25"]


def test_a_paused_delay_goes_on_when_resumed_and_after_a_cancel(toy):
    define(toy, Delay(600))
    with Clock(toy, START) as clock:
        clock.runs()[0].cancel()
        overrides.pause(toy.store, "job")
        clock.advance(HOUR)
        overrides.resume(toy.store, "job")
        clock.advance(600)
        assert times(clock.runs()) == ["00:00", "01:00", "01:10"]


def test_after_takes_the_slot_and_window_of_each_run_that_succeeds(toy):
    @toy.job(schedule=Cron("0 * * * *", tz="Asia/Tokyo"))
    def first(ctx):
        if ctx.scheduled_for.hour == 11:
            raise Permanent("no")

    hours = []
    toy.job(name="second", schedule=After(first))(lambda ctx: hours.append(ctx.scheduled_for.hour))
    define(toy, After("second"), "third")
    with Clock(toy, START) as clock:
        clock.advance(3 * HOUR)
        good = [run.window for run in clock.runs(first) if run.state == "succeeded"]
        assert [run.window for run in clock.runs("third")] == good
        assert hours == [10, 12]
        toy.trigger(first, slot=START + timedelta(hours=1), rerun=True)
        toy.trigger(first, slot=START - timedelta(hours=1))
        toy.trigger(first)
        clock.advance(0)
        assert hours == [10, 12, 10, 8, 12]
        overrides.pause(toy.store, "third")
        clock.advance(2 * HOUR)
        assert records(clock.runs("third")) == [(2, PAUSED)]


def test_after_refuses_a_circle_and_reports_a_job_that_does_not_exist(toy):
    define(toy, After("b"), "a")
    with pytest.raises(UsageError, match="b after a after b"):
        define(toy, After("a"), "b")
    with Clock(toy, START) as clock:
        clock.advance(60)
        (alert,) = alerts(toy, "schedule")
        assert "Unknown job 'b'" in alert.message


def test_a_one_off_run_starts_at_its_time_and_holds_up_no_slot(toy):
    define(toy, Cron("0 * * * *"), behind="skip")
    with Clock(toy, START) as clock:
        run = toy.trigger("job", at=START + timedelta(minutes=90))
        clock.advance(89 * 60)
        assert [each.state for each in clock.runs()] == ["waiting", "succeeded"]
        clock.advance(60)
        assert run.refresh().state == "succeeded"


class Listed:
    def __init__(self, *minutes):
        self.slots = [START + timedelta(minutes=each) for each in minutes]
        self.fault = None

    def next_after(self, moment):
        if self.fault:
            return self.fault(moment)
        return next((slot for slot in self.slots if slot > moment), None)


@pytest.mark.parametrize("fault", [lambda moment: 1 / 0, lambda moment: moment, exit])
def test_a_broken_schedule_alerts_once_stops_no_other_and_loses_no_slot(toy, fault):
    define(toy, own := Listed(1, 2, 4), "own", behind="all")
    define(toy, Cron("* * * * *"), "sound")
    with Clock(toy, START) as clock:
        own.fault = fault
        clock.advance(180)
        assert (times(clock.runs("own")), len(clock.runs("sound"))) == ([], 3)
        assert len(alerts(toy, "schedule")) == 1
        own.fault = None
        clock.advance(120)
        assert times(clock.runs("own")) == ["00:01", "00:02", "00:04"]
        assert toy.job_row("own").problem is None


def test_a_schedule_that_hangs_stops_no_other(toy, monkeypatch):
    monkeypatch.setattr(ticker, "_CODE_SECONDS", 0.5)
    define(toy, stuck := Listed(1), "stuck")
    define(toy, Listed(1, 2), "sound")
    over = threading.Event()
    with Clock(toy, START) as clock:
        stuck.fault = lambda moment: over.wait()
        assert times(clock.advance(120)) == ["00:01", "00:02"]
        assert "has not answered" in alerts(toy, "schedule")[0].message
    over.set()


@pytest.mark.parametrize(
    ("zone", "start", "gaps"),
    [
        ("America/New_York", "2030-11-03T04:00Z", {60}),
        ("America/New_York", "2030-11-03T06:10Z", {60}),  # inside the repeated hour
        ("Australia/Lord_Howe", "2030-04-06T13:00Z", {60, 30}),
    ],
)
def test_preview_ticking_and_catching_up_agree_when_clocks_go_back(toy, zone, start, gaps):
    define(toy, Cron("30 * * * *", tz=zone))
    with Clock(toy, start) as clock:
        coming = job_schedule.next_firings(toy.job_row("job"), clock.now.timestamp(), 4)
        preview = [slot.astimezone(UTC) for slot in coming]
        span = preview[-1] - datetime.fromisoformat(start)
        live = [run.scheduled_for for run in real(clock.advance(span))]
    with Clock(toy, start) as clock:
        clock.jump(span)
        caught_up = [run.scheduled_for for run in real(clock.advance(0))]
    assert preview == live == caught_up
    assert {(later - earlier).total_seconds() / 60 for earlier, later in pairwise(live)} == gaps


def test_a_misspelt_option_or_zone_gets_the_nearest_name(toy):
    with pytest.raises(UsageError, match="Did you mean 'max_runs'"):
        define(toy, Every(1), maxruns=2)
    with pytest.raises(UsageError, match="Asia/Shanghai"):
        define(toy, Cron("@daily", tz="Asia/Shangai"))


def test_a_slow_schedule_fires_and_is_sampled_once(toy, monkeypatch):
    monkeypatch.setattr(ticker, "_CODE_SECONDS", 0.5)
    define(toy, slow := Listed(1, 2, 3))
    over, asked, threads = threading.Event(), [], []

    def answer(moment):
        asked.append(moment)
        threads.append(threading.current_thread())
        over.wait()
        return Listed(1, 2, 3).next_after(moment)

    with Clock(toy, START) as clock:
        slow.fault = answer
        assert times(clock.advance(61)) == []
        over.set()
        threads[0].join()
        asked.clear()
        assert times(clock.advance(30)) == ["00:01"]
        assert asked == []  # the late answer was used
        assert times(clock.advance(30)) == ["00:02"]
        assert min(asked) >= START + timedelta(minutes=1)


@pytest.mark.parametrize(
    ("old", "new", "ran", "left_out"),
    [
        (Cron("0 * * * *"), None, [], [(3, REMOVED)]),
        (Listed(60, 120, 180), None, [], [(1, REMOVED), (1, UNKNOWN)]),
        (Listed(60, 120, 180), Cron("@daily"), ["01:00"], [(1, UNKNOWN)]),
    ],
)
def test_slots_owed_by_a_schedule_that_is_gone_leave_a_record(
    toy, monkeypatch, old, new, ran, left_out
):
    job = define(toy, old)
    with Clock(toy, START) as clock:
        clock.jump(3.5 * HOUR)
        deployed = job.definition() | {"schedule": new and to_spec(new)}
        monkeypatch.setattr(type(job), "definition", lambda job: deployed)
        registry.register(toy.store, {"job": deployed})
        clock.advance(0)
        assert (times(clock.runs()), records(clock.runs())) == (ran, left_out)


def test_the_clock_fires_the_follower_of_a_run_that_ended_before_it_looked(toy, monkeypatch):
    define(toy, Cron("0 * * * *"), "first")
    define(toy, After("first"), "second")
    with Clock(toy, START) as clock:
        fire = clock._fire

        def fire_and_fall_behind():
            fire()
            wait_until(lambda: all(run.state != "running" for run in clock.runs()))

        monkeypatch.setattr(clock, "_fire", fire_and_fall_behind)
        assert [run.state for run in clock.advance(HOUR)] == ["succeeded"] * 2
