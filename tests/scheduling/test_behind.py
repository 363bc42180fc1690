"""Slots that cannot start on time: each has a run or a record, and windows tile."""

from datetime import timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanfold import App, Cron, Every, Permanent
from fanfold.testing import Clock
from fanfold_shared.schedules.behind import BUSY, MERGED, MISSED, OVERFLOW, PAUSED, SAME_DAY
from fanfold_shared.store.scheduling import overrides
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

HOURLY, MINUTELY = Cron("0 * * * *"), Cron("* * * * *")


@pytest.mark.parametrize(
    ("behind", "ran", "left_out"),
    [
        (None, ["01:00", "02:00", "03:00", "04:00", "05:00"], []),
        ("merge", ["01:00", "04:00", "05:00"], [(2, MERGED)]),
        ("skip", ["01:00", "05:00"], [(3, BUSY)]),
    ],
)
def test_behind_a_slow_run(toy, behind, ran, left_out):
    define(toy, HOURLY, behind=behind)
    with Clock(toy, START) as clock:
        clock.advance(4.5 * HOUR, work=False)
        assert [run.state for run in clock.runs()].count("running") == 1
        assert "run 1 is" in alerts(toy, "overdue")[0].message
        clock.advance(HOUR)
        runs = clock.runs()
    assert (times(runs), records(runs)) == (ran, left_out)
    assert {run.state for run in real(runs)} == {"succeeded"}
    assert_windows_tile(runs)


@pytest.mark.parametrize(
    ("behind", "ran", "left_out"),
    [
        ("all", ["01:00", "02:00", "03:00", "04:00", "05:00"], []),
        ("merge", ["01:00", "04:00", "05:00"], [(2, MERGED)]),
        ("replace", ["01:00", "04:00", "05:00"], [(2, MERGED)]),
        ("skip", ["01:00", "05:00"], [(3, MISSED)]),
    ],
)
def test_after_everything_was_down(toy, behind, ran, left_out):
    define(toy, HOURLY, behind=behind)
    with Clock(toy, START) as clock:
        clock.advance(HOUR)
        clock.jump(3.5 * HOUR)
        clock.advance(HOUR)
        runs = clock.runs()
    assert (times(runs), records(runs)) == (ran, left_out)
    assert_windows_tile(runs)


@pytest.mark.parametrize(
    ("schedule", "down"), [(Every(1, 1), 365 * DAY), (Cron("* * * * * ?"), 1800)]
)
def test_a_fast_schedule_comes_back_with_one_run_and_one_record(toy, schedule, down):
    define(toy, schedule)
    with Clock(toy, START) as clock:
        clock.jump(down)
        runs = clock.advance(0)
        assert records(runs) == [(down - 1, MERGED)]
        assert [run.window for run in real(runs)] == [(START, clock.now)]


def test_replace_cancels_scheduled_runs_and_never_a_manual_one(toy):
    define(toy, HOURLY, behind="replace")
    with Clock(toy, START) as clock:
        first, second = clock.advance(2 * HOUR, work=False)
        assert (first.state, second.state) == ("cancelled", "running")
        assert "Replaced" in first.reason
        manual = toy.trigger("job")
        clock.advance(3 * HOUR, work=False)
        assert manual.refresh().state == "running"
        clock.advance(0)
        assert [run.state for run in real(clock.runs())] == ["cancelled"] * 2 + ["succeeded"] * 2


def test_max_runs_go_at_once_and_manual_runs_are_never_merged(toy):
    define(toy, MINUTELY, max_runs=2)
    with Clock(toy, START) as clock:
        runs = real(clock.advance(300, work=False))
        assert [run.state for run in runs] == ["running", "running", "waiting"]
        manual = [toy.trigger("job") for _ in range(2)]
        clock.advance(120, work=False)
        clock.advance(0)
        assert [run.refresh().state for run in manual] == ["succeeded"] * 2


def test_a_backlog_alerts_and_has_a_bound(toy):
    define(toy, Every(1, 1), behind="all")
    with Clock(toy, START) as clock:
        clock.advance(12, work=False)
        assert [alert.message[:13] for alert in alerts(toy, "backlog")] == ["10 slots wait"]
        clock.jump(1500)
        clock.advance(2, work=False)
        runs = clock.runs()
        assert (len(real(runs)), records(runs)) == (1001, [(513, OVERFLOW)])
        assert len(alerts(toy, "backlog")) == 2


def test_the_slots_of_a_pause_are_recorded_even_if_no_ticker_saw_it(toy):
    define(toy, HOURLY)
    with Clock(toy, START) as clock:
        clock.advance(HOUR)
        overrides.pause(toy.store, "job")
        clock.advance(HOUR)
        clock.jump(2.5 * HOUR)
        overrides.resume(toy.store, "job")
        clock.advance(HOUR)
        runs = clock.runs()
    assert (times(runs), records(runs)) == (["01:00", "05:00"], [(3, PAUSED)])
    assert_windows_tile(runs)


def test_a_new_schedule_follows_what_the_old_one_owed_and_owes_nothing_itself(toy):
    define(toy, Cron("0 2 * * *"))
    with Clock(toy, START) as clock:
        clock.jump(10 * HOUR)
        overrides.set_schedule(toy.store, "job", Cron("0 3 * * *"))
        clock.advance(DAY)
        overrides.reset(toy.store, "job")
        clock.advance(DAY)
        runs = clock.runs()
    assert times(runs, "%d %H") == ["01 02", "02 03", "03 02"]
    assert_windows_tile(runs)


@pytest.mark.parametrize(
    ("old", "ran", "left_out"),
    [
        ("0 2 * * *", ["01 02", "02 02", "03 03"], [(1, SAME_DAY)]),
        ("0 2,14 * * *", ["01 02", "01 14", "02 02", "02 03", "03 03"], []),
        ("0 23 * * *", ["01 23", "02 03", "03 03"], []),
    ],
)
def test_a_nightly_job_that_is_moved_does_not_do_its_night_again(toy, old, ran, left_out):
    define(toy, Cron(old))
    with Clock(toy, START) as clock:
        clock.advance(DAY + 3 * HOUR)
        overrides.set_schedule(toy.store, "job", Cron("30 3 * * *"))
        clock.advance(DAY + HOUR)
        runs = clock.runs()
    assert (times(runs, "%d %H"), records(runs)) == (ran, left_out)
    assert_windows_tile(runs)


@pytest.mark.parametrize(
    ("old", "new", "days"),
    [
        (Cron("0 20 * * *"), Cron("0 9 * * *", tz="Asia/Shanghai"), ["01", "02"]),
        (Cron("0 4 * * *", tz="Asia/Shanghai"), Cron("0 1 * * *"), ["02"]),
        (Cron("0 20 * * *"), Cron("0 23 1 * *"), ["01", "01"]),
    ],
)
def test_a_day_is_the_one_that_the_handler_sees_and_no_month_is_skipped(toy, old, new, days):
    seen = []
    toy.job(name="job", schedule=old)(lambda ctx: seen.append(f"{ctx.scheduled_for:%d}"))
    with Clock(toy, START) as clock:
        clock.advance(21 * HOUR)
        overrides.set_schedule(toy.store, "job", new)
        clock.advance(6 * HOUR)
    assert seen == days


@pytest.mark.parametrize(
    ("moved_after", "new", "ran"),
    [
        (DAY + 3 * HOUR, Cron("0 2 * * *"), ["01 04", "02 02", "03 02"]),
        (DAY + 5 * HOUR, Cron("0 2 * * *"), ["01 04", "02 04", "03 02"]),
        (DAY + 3 * HOUR, Cron("0 9 * * *", tz="Asia/Shanghai"), ["01 04", "02 01", "03 01"]),
        (DAY + 3 * HOUR, Cron("0 2,14 * * *"), ["01 04", "02 14", "03 02"]),
        (3 * HOUR, Cron("0 2 * * *"), ["02 02", "03 02"]),
    ],
)
def test_a_nightly_job_that_is_moved_to_a_past_hour_keeps_its_night(toy, moved_after, new, ran):
    define(toy, Cron("0 4 * * *"))
    with Clock(toy, START) as clock:
        clock.advance(moved_after)
        overrides.set_schedule(toy.store, "job", new)
        clock.advance(2 * DAY + 3 * HOUR - moved_after)
        runs = clock.runs()
    assert (times(runs, "%d %H"), records(runs)) == (ran, [])
    assert_windows_tile(runs)


def test_a_job_that_is_moved_before_its_first_run_keeps_that_day(toy):
    define(toy, Cron("0 2 * * *"))
    with Clock(toy, START + timedelta(hours=3)) as clock:
        clock.advance(60)
        overrides.set_schedule(toy.store, "job", Cron("30 3 * * *"))
        assert times(clock.advance(HOUR)) == ["03:30"]


def test_a_slot_that_was_run_ahead_of_its_time_is_not_run_again(toy):
    define(toy, HOURLY)
    with Clock(toy, START) as clock:
        toy.trigger("job", slot=START + timedelta(hours=1))
        runs = clock.advance(2 * HOUR)
    assert times(runs) == ["01:00", "02:00"]
    assert_windows_tile(runs)


def test_the_breaker_pauses_after_failures_in_a_row(toy):
    @toy.job(schedule=HOURLY, pause_after_failures=2)
    def job(ctx):
        if ctx.scheduled_for.hour != 2:
            raise Permanent("no")

    with Clock(toy, START) as clock:
        states = [run.state for run in clock.advance(6 * HOUR)]
        assert states == ["failed", "succeeded", "failed", "failed", "skipped"]
        assert "after 2 failed runs" in alerts(toy, "breaker")[0].message
        overrides.resume(toy.store, "job")
        assert [run.state for run in clock.advance(3 * HOUR)] == ["failed", "failed", "skipped"]


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["all", "merge", "skip", "replace"]),
    st.integers(1, 2),
    st.lists(
        st.tuples(
            st.sampled_from(["work", "stall", "down", "pause", "resume"]), st.integers(0, 200)
        ),
        min_size=4,
        max_size=8,
    ),
)
def test_whatever_happens_each_slot_is_counted_once_and_windows_tile(behind, max_runs, events):
    define(app := App(), MINUTELY, behind=behind, max_runs=max_runs)
    with Clock(app, START) as clock:
        for event, seconds in [("work", 60), *events, ("resume", 0), ("work", 60)]:
            if event in ("pause", "resume"):
                getattr(overrides, event)(app.store, "job")
            elif event == "down":
                clock.jump(seconds)
            else:
                clock.advance(seconds, work=event == "work")
        runs = clock.runs()
        assert sum(run.slots for run in runs) == (clock.now - START) // timedelta(minutes=1)
    assert_windows_tile(runs)


@pytest.mark.parametrize(
    ("behind", "hours"), [("all", [1, 2, 3, 4, 5, 6]), ("merge", [1, 3, 4, 6])]
)
def test_catching_up_goes_round_a_slot_that_was_run_by_hand(toy, behind, hours):
    define(toy, HOURLY, behind=behind)
    with Clock(toy, START) as clock:
        clock.advance(1.5 * HOUR)
        toy.trigger("job", slot=START + timedelta(hours=4))
        clock.jump(5 * HOUR)
        clock.advance(0)
        runs = sorted(real(clock.runs()), key=lambda run: run.scheduled_for)
    assert [run.scheduled_for.hour for run in runs] == hours
    assert_windows_tile(runs)


def test_the_breaker_counts_a_run_once_however_often_it_is_retried(toy):
    @toy.job(schedule=HOURLY, pause_after_failures=2)
    def job(ctx):
        raise Permanent("no")

    with Clock(toy, START) as clock:
        (run,) = clock.advance(HOUR)
        for _ in range(2):
            run.retry()
            clock.advance(0)
        assert [run.state for run in clock.advance(2 * HOUR)] == ["failed", "skipped"]


def test_a_day_that_was_run_early_is_not_repeated_when_the_job_is_moved(toy):
    define(toy, Cron("0 20 * * *"))
    with Clock(toy, START) as clock:
        clock.advance(DAY)
        toy.trigger("job", slot=START.date() + timedelta(days=1))
        overrides.set_schedule(toy.store, "job", Cron("0 22 * * *"))
        clock.advance(2 * DAY)
        assert times(clock.runs(), "%d %H") == ["01 20", "02 20", "03 22"]
