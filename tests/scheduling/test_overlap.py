"""Whatever is skipped and then run by hand, each instant is in the window of one run."""

from datetime import timedelta
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanfold import After, App, Cron, Permanent, UsageError
from fanfold.testing import Clock
from fanfold_shared.store.scheduling import backfill, overrides, triggers
from tests.scheduling.helpers import HOUR, START, alerts, define

HOURLY = Cron("0 * * * *")


def hour(number):
    return START + timedelta(hours=number)


def recording(app, schedule, name="job", **options):
    """Defines a job, and returns the list of its runs' slots and windows, in hours."""
    seen = []

    @app.job(name=name, schedule=schedule, **options)
    def job(ctx):
        times = (ctx.scheduled_for, *ctx.window)
        seen.append(tuple((each - START) / timedelta(hours=1) for each in times))

    return seen


def skip_hours(clock, app, name, hours):
    overrides.pause(app.store, name)
    clock.advance(hours * HOUR)
    overrides.resume(app.store, name)


def test_a_backfill_of_a_pause_runs_its_slots_and_not_their_time_again(toy):
    seen = recording(toy, HOURLY)
    with Clock(toy, START) as clock:
        clock.advance(HOUR)
        skip_hours(clock, toy, "job", 2)
        clock.advance(HOUR)
        steps = backfill.plan(toy.store, toy.job_row("job"), hour(0), hour(4))
        assert ["empty window" in step.why for step in steps] == [False, False, True, True, False]
        again = backfill.plan(toy.store, toy.job_row("job"), hour(0), hour(2), rerun=True)
        assert [step.action for step in again] == ["run", "rerun", "rerun"]
        backfill.carry_out(toy.store, toy.job_row("job"), steps, triggers.Request())
        toy.trigger("job", slot=hour(3), rerun=True)
        clock.advance(0)
    assert seen == [(1, 0, 1), (4, 1, 4), (0, -1, 0), (2, 1, 1), (3, 2, 2), (3, 2, 3)]


@pytest.mark.parametrize("schedule", [HOURLY, After("first")])
def test_a_skipped_slot_that_is_run_before_the_next_firing_shares_the_time(toy, schedule):
    define(toy, HOURLY, "first")
    seen = recording(toy, schedule)
    with Clock(toy, START) as clock:
        clock.advance(HOUR)
        skip_hours(clock, toy, "job", 3)
        toy.trigger("job", slot=hour(3))
        clock.advance(HOUR)
    assert seen == [(1, 0, 1), (3, 1, 3), (5, 3, 5)]


def test_time_that_was_skipped_before_an_early_run_gets_a_run(toy):
    seen = recording(toy, HOURLY)
    with Clock(toy, START) as clock:
        toy.trigger("job", slot=hour(3))
        skip_hours(clock, toy, "job", 3)
        clock.advance(HOUR)
    assert seen == [(3, 2, 3), (2, 0, 2), (4, 3, 4)]


def test_a_follower_makes_up_what_it_skipped_and_leaves_what_failed_upstream(toy):
    broken = {3}

    @toy.job(schedule=HOURLY)
    def first(ctx):
        if ctx.scheduled_for.hour in broken:
            raise Permanent("no")

    seen = recording(toy, After(first))
    with Clock(toy, START) as clock:
        skip_hours(clock, toy, "job", 1)
        clock.advance(3 * HOUR)
        broken.clear()
        clock.runs(first)[2].retry()
        clock.advance(0)
    assert seen == [(2, 0, 2), (4, 3, 4), (3, 2, 3)]


def test_a_replaced_run_that_leaves_its_window_undone_raises_an_alert(toy):
    recording(toy, HOURLY, behind="replace")
    with Clock(toy, START) as clock:
        clock.advance(2 * HOUR, work=False)
        assert "fanfold retry 1" in alerts(toy, "overdue")[0].message


@settings(max_examples=6, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["all", "merge", "skip"]),
    st.lists(
        st.tuples(
            st.sampled_from(["work", "stall", "down", "skip", "slot", "slot", "move"]),
            st.sampled_from(["job", "follower"]),
            st.integers(0, 4),
        ),
        min_size=5,
        max_size=9,
    ),
)
def test_whatever_happens_the_windows_that_were_read_tile(behind, events):
    app = App()
    seen = [
        recording(app, HOURLY, behind=behind),
        recording(app, After("job"), "follower", behind=behind),
    ]
    with Clock(app, START) as clock:
        clock.advance(HOUR)
        minute = 0
        for event, name, count in events:
            if event == "skip":
                skip_hours(clock, app, name, count)
            elif event == "down":
                clock.jump(count * HOUR)
            elif event == "move":
                overrides.set_schedule(app.store, "job", Cron(f"{(minute := 10 * count)} * * * *"))
            elif event == "slot":
                slot = clock.now + timedelta(hours=count - 2, minutes=minute)
                try:
                    app.trigger(name, slot=max(slot, hour(1) + timedelta(minutes=minute)))
                except UsageError as refusal:
                    assert "rerun=True" in str(refusal)
            else:
                clock.advance(count * HOUR, work=event == "work")
        clock.advance(4 * HOUR)
    for runs in seen:
        spans = sorted((start, end) for _, start, end in runs if start < end)
        assert all(earlier[1] == later[0] for earlier, later in pairwise(spans)), spans
