import time

import pytest
from playwright.sync_api import expect

from fanfold import Permanent, Range, RetryAfter, status
from fanfold_shared.model.run_clock import Point, recent_rate
from fanfold_shared.store.work import control, readings, settle
from tests.waiting import wait_until


def commits(times, rows):
    return [Point(0, 0), *(Point(at, rows * n) for n, at in enumerate(times, 1))]


@pytest.mark.parametrize(
    ("points", "now", "rate"),
    [
        (commits([0.1], 5), 0.5, None),
        (commits(range(9, 100), 50), 99.9, 50),  # a slow start is not held against it
        (commits(range(20, 300, 20), 4), 281, 0.2),  # just after a rare commit
        (commits(range(20, 300, 20), 4), 299, 0.2),  # and just before the next
        (commits(range(1, 100), 50), 115, 25),  # it has hung for half of the half minute
        (commits(range(1, 100), 50), 131, 0),
        (commits([*range(1, 50), *range(600, 631)], 50), 630.5, 50),  # and has got over that
    ],
)
def test_the_rate_follows_the_last_half_minutes_commits(points, now, rate):
    assert recent_rate(points, now) == pytest.approx(rate)


def figure(page, name):
    return page.locator(f"#progress dt:text-is('{name}') + dd").inner_text().split()


def test_the_rate_is_the_new_one_after_a_pause_and_is_plotted_beside_its_limits(user, start_fleet):
    app, page = user.app, user.page
    app.job(name="send", over=Range(0, 20_000), rate=200)(lambda batch, ctx: list(batch))
    start_fleet(app, threads=2)
    run = app.trigger("send")
    wait_until(lambda: run.refresh().items_done >= 600)
    user.visit(f"/runs/{run.id}")
    user.press("Pause")
    user.press("Limits")
    user.fill(page.get_by_role("spinbutton", name="Rate"), "20")
    user.press("Apply")
    paused = status.run(app.store, run.id)
    user.press("Resume")
    wait_until(lambda: run.refresh().items_done >= paused.items_done + 160)

    page.reload()
    seen = status.run(app.store, run.id)
    assert float(figure(page, "Rate")[0]) == pytest.approx(20, rel=0.1)
    assert seen.seconds_left == pytest.approx(seen.items_left / 20, rel=0.1)
    pace = status.pace(app.store, run.id)
    assert (pace.steps[0].rate_limit, pace.steps[-1].rate_limit) == (200, 20)
    plotted = sum(step.rate * (step.end - step.start) for step in pace.steps)
    assert plotted == pytest.approx(seen.items_done, rel=0.05)
    expect(page.locator("#pace .plot").first.locator(".break")).to_have_count(1)
    assert page.locator("#pace .limit").count() == page.locator("#pace rect.as-rate").count() > 3
    expect(page.locator("main .wrong, main .bad")).to_have_count(0)


def test_a_failed_run_is_not_all_done_and_its_retry_does_not_count_the_wait(user, start_fleet):
    app, page, broken = user.app, user.page, {3}

    @app.job(over=Range(0, 10))
    def pay(batch, ctx):
        if broken & set(batch):
            raise Permanent("no account")

    start_fleet(app, threads=1)
    run = app.trigger(pay).wait(60)
    user.visit("/")
    expect(page.locator("#fleet [id^=alert]").get_by_role("link", name="pay")).to_be_visible()
    user.visit(f"/runs/{run.id}")
    assert figure(page, "Progress") == ["90%"]
    with app.engine().begin() as connection:
        times = ", ".join(f"{it}_at = {it}_at - 7200" for it in ("started", "stopped", "ended"))
        connection.exec_driver_sql(f"UPDATE fanfold_runs SET {times}")
    broken.clear()
    user.press("Retry what is left")
    user.until_shown("succeeded", "#heading")
    assert figure(page, "Progress") == ["100%"] and "h" not in figure(page, "Duration")
    assert status.job(app.store, "pay").history[0].seconds < 120


def test_a_wait_that_a_service_asked_for_is_not_shown_as_an_error(user, start_fleet):
    @user.app.job(over=Range(0, 10))
    def send(batch, ctx):
        raise RetryAfter(600)

    start_fleet(user.app, threads=1)
    user.visit(f"/runs/{user.app.trigger(send).id}")
    user.until_shown("It waits", "#tree")
    expect(user.page.locator("main .wrong, main .bad")).to_have_count(0)


def test_a_long_runs_readings_are_thinned_and_still_cover_all_of_it(small_app):
    app = small_app
    app.job(name="long", over=Range(0, 10))(lambda batch, ctx: None)
    run = app.trigger("long")
    job_id, began = control.find(app.store, run.id).job_id, time.time()
    with settle.settling(app.store, job_id, run.id) as (change, job):
        for second in range(1, 601):
            now = began + second
            settle.write_run(change, run.id, done=7 * second, progressed_at=now)
            readings.take(change, job._replace(now=now), settle.read_run(change, run.id), [])
        kept = [reading.number for reading in readings.of_run(change.connection, run.id)]
    assert kept[-readings.LATEST :] == list(range(537, 601))
    assert len(kept) < 180 and max(map(int.__sub__, kept, [0, *kept])) <= 16
