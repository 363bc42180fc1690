from collections import Counter
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from fanfold import After, Cron, Delay, Every, status
from fanfold_shared.schedules import behind
from fanfold_shared.store.scheduling import job_schedule
from tests.status import history
from tests.waiting import wait_until

NEW_YORK = ZoneInfo("America/New_York")
NIGHTLY = Cron("0 2 * * *", tz=NEW_YORK)


def night(day):
    return datetime(2025, 6, day, 2, tzinfo=NEW_YORK)


def add_skipped(app, job, first, last, slots, reason=behind.PAUSED):
    record = {"state": "skipped", "reason": reason, "started_at": None, "zone": str(NEW_YORK)}
    record |= {"first_slot": first, "slots": slots}
    return history.add_runs(app, job, [last.timestamp()], scheduled=False, **record)[0]


def june(app, paid=None):
    """The 9th was paid, the 10th failed, and the 11th to the 13th were skipped."""
    app.job(name="pay", schedule=NIGHTLY)(lambda ctx: paid.append(ctx.scheduled_for))
    history.register(app)
    for day, state in ((9, "succeeded"), (10, "failed")):
        history.add_runs(app, "pay", [night(day).timestamp()], state=state, zone=str(NEW_YORK))
    return add_skipped(app, "pay", night(11), night(13), 3)


def test_a_missed_day_is_run_with_one_click_and_reads_made_up(user, start_fleet):
    app, page, paid = user.app, user.page, []
    record = june(app, paid)
    alone = add_skipped(app, "pay", night(20), night(20), 1)
    start_fleet(app, threads=1)
    user.visit("/jobs/pay")
    expect(page.locator("#calendar")).to_contain_text("America/New_York")
    user.fill("Day to show", "2025-06-11")
    user.press("Show")
    expect(page.locator("#calendar h2")).to_have_text("June 2025")
    for name in ("2025-06-09 02:00:00 EDT, done", "2025-06-10 02:00:00 EDT, failed"):
        expect(page.get_by_role("link", name=name)).to_be_visible()
    user.press("Run 2025-06-12 02:00:00 EDT, skipped")
    user.until_shown("succeeded", "#heading")
    assert paid == [night(12)]

    user.visit(f"/runs/{alone}")
    user.press("Make it up…")
    user.press("Run 1 slot")
    user.until_shown("3 done", "#calendar")
    assert paid == [night(12), night(20)]
    expect(page.locator(f"#run-{record}")).to_contain_text("3 slots, 1 made up")
    expect(page.locator(f"#run-{alone} .state")).to_have_text("made up")


def test_a_span_is_backfilled_as_its_preview_showed(user):
    app, page = user.app, user.page
    june(app)
    user.visit("/jobs/pay/backfill?from=2020-01-01&to=2025-01-01")
    expect(page.locator("#refusal")).to_contain_text("more than 400 slots")
    user.fill("From", "2025-06-13")
    user.fill(page.get_by_label("To", exact=True), "2025-06-09")
    user.press("Preview")
    expect(page.locator("#refusal")).to_have_text("From 2025-06-13 is later than To 2025-06-09.")
    user.visit("/jobs/pay/backfill?from=2025-06-09&to=2025-06-13")
    expect(page.locator("#preview h2")).to_have_text("4 to run, 1 left out")
    assert len(status.runs(app.store).items) == 3

    app.trigger("pay", slot=night(11))
    user.press("Run 4 slots")
    expect(page.locator("#refusal")).to_contain_text("changed since the preview")
    user.press("Run 3 slots")
    expect(page.locator("#calendar h2")).to_have_text("June 2025")
    backfilled = (run for run in status.runs(app.store).items if run.origin == "backfill")
    assert [run.scheduled_for for run in backfilled] == [night(13), night(12)]
    assert not status.runs(app.store, state="failed").items


def test_an_extra_run_asks_and_a_slot_that_ran_early_is_not_next(user):
    app, page = user.app, user.page
    app.job(name="pay", schedule=Cron("0 2 1 1 *", tz=NEW_YORK))(lambda ctx: None)
    row = app.job_row("pay")
    first, second = job_schedule.next_firings(row, row.now, 2)
    user.visit("/jobs/pay")
    user.press("Trigger")
    expect(page.locator("#extra")).to_contain_text("This would be an extra run")
    expect(page.locator("#extra")).to_be_in_viewport()
    assert not status.runs(app.store).items
    user.press("Start an extra run")
    expect(page.locator("#dispatch")).to_contain_text("Originmanual")

    named = f"{first:%Y-%m-%d} 02:00:00 EST"
    for state in ("coming", "waiting"):
        user.visit(f"/jobs/pay?at={first:%Y-%m-%d}")
        user.fill(page.locator("select[name=slot]"), f"{named}, {state}")
        user.press("Trigger")
    refusal = page.locator("#trigger [role=alert]")
    expect(refusal).to_contain_text("trigger it with “Run the slot again”")
    expect(refusal).to_be_in_viewport()
    expect(page.locator(".figures")).to_contain_text(f"{second:%Y-%m-%d} 02:00 EST")


def test_both_of_a_repeated_hour_can_be_run(user):
    app, page = user.app, user.page
    app.job(name="hourly", schedule=Cron("30 * * * *", tz=NEW_YORK))(lambda ctx: None)
    history.register(app)
    summer, winter = (datetime(2025, 11, 2, hour, 30, tzinfo=UTC) for hour in (5, 6))
    add_skipped(app, "hourly", summer, winter, 2)
    user.visit("/jobs/hourly?at=2025-11-02")
    expect(page.locator(".slot-rows dd").last.locator(".slot")).to_have_count(25)
    user.press("Run 2025-11-02 01:30:00 EST, skipped")
    expect(page.locator("#dispatch")).to_contain_text("2025-11-02 01:30:00 EST")
    assert status.runs(app.store).items[0].scheduled_for == winter


@pytest.mark.parametrize(
    ("expression", "at", "unit", "slots"),
    [
        ("* * * * * *", "2025-11-02T01:59:30-04:00", "minute", 60),
        ("* * * * *", "2025-11-02T01:10-05:00", "hour", 60),
        ("*/15 * * * *", "2025-11-02", "day", 100),
        ("*/15 * * * *", "2025-03-09", "day", 92),
        ("30 2 * * *", "2025-03-09", "month", 31),
        ("0 9 * * MON", "2025-03-09", "year", 52),
        ("0 0 29 2 *", "2025-03-09", "decade", 3),
        ("* 0 2 1 1 *", "2025-01-01T02:00", "minute", 60),
    ],
)
def test_pages_fit_the_schedule_and_join_up(small_app, expression, at, unit, slots):
    schedule = Cron(expression, tz=NEW_YORK)
    small_app.job(name="job", schedule=schedule)(lambda ctx: None)
    history.register(small_app)
    shown = status.calendar(small_app.store, "job", at)
    assert (shown.unit, len(shown.slots)) == (unit, slots)
    later, earlier = (
        status.calendar(small_app.store, "job", it) for it in (shown.later, shown.earlier)
    )
    for before, after in ((earlier, shown), (shown, later)):
        assert schedule.next_after(before.slots[-1].at).timestamp() == after.slots[0].at.timestamp()


def test_a_slot_whose_work_another_run_has_is_not_offered_as_missed(small_app):
    app = small_app
    app.job(name="pay", schedule=NIGHTLY)(lambda ctx: ctx.window)
    history.register(app)
    add_skipped(app, "pay", night(11), night(12), 2)
    history.add_runs(app, "pay", [night(13).timestamp()], window_start=night(10))
    add_skipped(app, "pay", night(15), night(15), 1, behind.MERGED)
    earlier_schedule = datetime.combine(night(17), time(5), NEW_YORK)
    yesterday = {"window_start": earlier_schedule - timedelta(days=1), "zone": str(NEW_YORK)}
    history.add_runs(app, "pay", [earlier_schedule.timestamp()], **yesterday)
    slots = status.calendar(app.store, "pay", "2025-06-01").slots
    assert [slot.at for slot in slots if slot.state == "covered"] == list(
        map(night, (11, 12, 15, 17))
    )
    assert Counter(slot.state for slot in slots) == {"covered": 4, "done": 2, "unrun": 25}


@pytest.mark.parametrize("schedule", [Every(0.05), Delay(3600)])
def test_schedules_with_no_times_of_their_own_show_their_runs(small_app, start_fleet, schedule):
    small_app.job(name="poll", schedule=schedule)(lambda ctx: None)
    start_fleet(small_app, threads=1)
    run = wait_until(lambda: status.runs(small_app.store, state="succeeded").items)[-1]
    shown = status.calendar(small_app.store, "poll", run.scheduled_for)
    assert run.id in [slot.run_id for slot in shown.slots]
    assert shown.is_timetable == isinstance(schedule, Every)


def test_a_follower_has_the_slots_and_the_zone_of_its_first_job(small_app, open_dashboard):
    small_app.job(name="pay", schedule=NIGHTLY)(lambda ctx: None)
    small_app.job(name="report", schedule=After("pay"))(lambda ctx: None)
    history.register(small_app)
    client = open_dashboard(small_app)
    shown = client.get("/api/jobs/report/slots?at=2025-06-11").json()
    assert datetime.fromisoformat(shown["slots"][0]["at"]) == night(1)
    assert "In America/New_York" in client.get("/jobs/report").text
