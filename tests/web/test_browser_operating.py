"""An operator's actions count once and are told, and trouble with workers shows as what it is."""

import threading

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from fanfold import Cron, Range, status
from fanfold.web import auth
from tests.processes import Processes
from tests.status.test_stories import Payment
from tests.waiting import wait_until
from tests.web.conftest import free_port
from tests.web.test_users import ADA, READER


def runs_of(user):
    return status.runs(user.app.store).items


def define_pay(user, **options):
    user.app.job_row(user.app.job(name="pay", params=Payment, **options)(lambda ctx: None))


def sign_in(user, token):
    user.fill("Token", token)
    user.press("Sign in")


@pytest.fixture
def processes(user, tmp_path):
    settings = user.app.deployment.settings
    url, namespace = settings.database_url, settings.namespace
    with Processes("tests.web.jobs:app", tmp_path, url, namespace=namespace) as started:
        yield started


def test_a_trigger_whose_reply_is_dropped_makes_one_run(user):
    define_pay(user)
    user.serve(proxy=True)
    user.visit("/jobs/pay")
    user.fill("cents", "5")
    user.fill(user.page.locator("#trigger").get_by_label("Note"), "Ticket <7>")
    user.proxy.replies_to_drop = 1
    with user.page.expect_request(lambda request: request.method == "POST") as sent:
        user.press("Trigger")
    wait_until(lambda: not user.proxy.replies_to_drop)
    # Chromium sends it again by itself only on a connection that it had used before.
    headers = {"content-type": sent.value.headers["content-type"]}
    again = user.page.request.post(sent.value.url, data=sent.value.post_data, headers=headers)
    (run,) = runs_of(user)
    assert again.url.endswith(f"/runs/{run.id}") and run.key is None
    user.visit(f"/runs/{run.id}")
    expect(user.page.locator("#story li").first).to_contain_text("from the dashboard at 127.0.0.1")
    expect(user.page.locator("#story q")).to_have_text("Ticket <7>")


def test_a_key_with_another_amount_says_that_no_run_was_started(user):
    define_pay(user)
    first = user.app.trigger("pay", {"cents": 5}, key="order-1")
    user.visit("/jobs/pay")
    user.fill("cents", "500")
    user.press(user.page.get_by_text("More options"))
    user.fill(user.page.locator("[name=key]"), "order-1")
    user.press("Trigger")
    expect(user.page.get_by_role("alert")).to_contain_text(f"No run was started: run {first.id}")
    expect(user.page.get_by_role("alert")).to_be_in_viewport()
    assert len(runs_of(user)) == 1


def test_a_pause_is_told_with_its_note(user):
    define_pay(user, schedule=Cron("0 2 * * *"))
    run, page = user.app.trigger("pay"), user.page
    for path, name in ((f"/runs/{run.id}", "Pause"), ("/jobs/pay", "Pause the schedule")):
        user.visit(path)
        user.fill(page.get_by_placeholder("Note"), f"{name}, for the audit")
        user.press(name)
        expect(page.locator("#story")).to_contain_text(f"{name}, for the audit")
    told = status.job_events(user.app.store, "pay").items
    assert [event.kind for event in told] == ["paused", "paused", "triggered"]


def test_signing_in_keeps_the_link_and_signing_out_ends_the_session(user):
    define_pay(user)
    run, settings = user.app.trigger("pay", {"cents": 5}), user.app.deployment.settings
    settings.web_token, settings.web_read_tokens = ADA, f"rita:{READER}"
    user.visit("/runs?state=running&job=pay")
    sign_in(user, ADA)
    expect(user.page).to_have_url(f"{user.base}/runs?state=running&job=pay")
    cookies = user.page.context.cookies()
    assert [cookie["name"] for cookie in cookies] == [auth.COOKIE]
    user.press("Sign out")
    expect(user.page.get_by_label("Token")).to_be_visible()
    user.page.context.add_cookies(cookies)
    assert user.page.request.post(f"{user.base}/api/runs/{run.id}/cancel").status == 401

    user.visit(f"/runs/{run.id}")
    sign_in(user, READER)
    expect(user.page.locator("#user")).to_have_text("rita (read-only)")
    expect(user.page.locator("#heading")).to_contain_text("running")
    expect(user.page.locator("main").get_by_role("button")).to_have_count(0)


def cancel(user):
    user.press("Cancel")
    user.press("Cancel the run")
    expect(user.page.locator("#heading")).to_contain_text("cancelled")


def test_cancelling_brings_back_threads_that_hang(user, start_fleet):
    app, answered, callers = user.app, threading.Event(), []

    @app.job(over=Range(0, 40), batch_size=1)
    def hang(batch, ctx):
        callers.append(ctx)
        answered.wait()

    def worker():
        return status.workers(app.store).items[0]

    app.job(name="quick")(lambda ctx: None)
    start_fleet(app, threads=2)
    try:
        run = app.trigger(hang)
        wait_until(lambda: sum((it.batch_seconds or 0) > 1 for it in worker().activity) == 2)
        user.visit(f"/runs/{run.id}")
        cancel(user)
        seen = status.overview(app.store).queues[0].busy, worker().abandoned
        assert sum(seen) >= 2, "threads that hang were shown as free"
        assert app.trigger("quick").wait(60).state == "succeeded"
        user.visit("/workers")
        user.until_shown("2 calls of a handler did not return")
        expect(user.page.locator("main pre")).to_contain_text("answered.wait()")
        assert all(ctx.stopping for ctx in callers)
    finally:
        answered.set()
    wait_until(lambda: not worker().abandoned)
    assert (run.refresh().items_done, len(callers)) == (0, 2)


@pytest.mark.conditions(kind="sqlite")
def test_a_handler_that_holds_sqlites_lock_is_named_and_can_be_cancelled(user, processes):
    with processes.engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE entries (id int)"))
    processes.start("worker", "--threads", 2)
    processes.start("ticker")
    processes.wait_until_joined()
    wait_until(lambda: status.overview(user.app.store).leader)
    wait_until(lambda: status.jobs(user.app.store).items)
    run = user.app.trigger("write_then_work")
    user.visit(f"/runs/{run.id}")
    # By then the leases are old enough for a process to pass for silent.
    wait_until(lambda: any("for 6." in it.message for it in status.why(user.app.store, run.id)))
    user.until_shown("has held SQLite's one write lock")
    expect(user.page.locator(".callout")).to_have_count(1)
    expect(user.page.locator(".callout pre")).to_contain_text("wait_for_the_bank")
    assert [it.code for it in status.overview(user.app.store).problems] == ["write_lock"]
    cancel(user)
    expect(user.page.locator("#story")).to_contain_text("from the dashboard")
    assert user.app.trigger("quick").wait(60).state == "succeeded"
    with processes.engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM entries")) == 0
    assert not status.overview(user.app.store).losses


def test_a_killed_worker_leaves_an_event(user, processes, start_fleet):
    store, worker = user.app.store, processes.start("serve", "--threads", 2, "--port", free_port())
    processes.wait_until_joined()
    wait_until(lambda: status.jobs(store).items)
    run = user.app.trigger("hang")
    wait_until(lambda: status.overview(store).queues[0].busy == 2)
    worker.kill_group()
    with processes.engine.begin() as connection:  # as when no ticker is left to notice
        connection.execute(sa.text("UPDATE fanfold_nodes SET seen_at = seen_at - 30"))
    user.visit("/")
    expect(user.page.locator("main")).to_contain_text("0 of 0")

    start_fleet(user.app, threads=0, planner=False)
    user.visit(f"/runs/{run.id}")
    user.until_shown(f"Process {worker.pid} on ", "#story")
    expect(user.page.locator("#story")).to_contain_text("Its 2 shards were taken back")
    user.visit("/workers")
    expect(user.page.locator("#story")).to_contain_text(f"It was working on run {run.id}.")
