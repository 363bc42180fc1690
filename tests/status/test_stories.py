"""Who did what and why, and what else befell a run."""

import threading
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from pydantic import BaseModel

from fanfold import Cron, Items, Permanent, Range, Retry, RetryAfter, UsageError, status
from fanfold_shared.model import actors
from fanfold_shared.model.actors import Actor
from fanfold_shared.store.scheduling import overrides
from fanfold_shared.store.schema import events
from fanfold_shared.store.work import control
from tests.status import history
from tests.status.test_commands import fanfold  # noqa: F401
from tests.status.test_retention import clean
from tests.waiting import wait_until

ME = actors.on_this_machine("Python").name


class Payment(BaseModel):
    cents: int = 0


def story(app, run):
    return status.run(app.store, run.id).events


def kinds(app, run):
    return [event.kind for event in story(app, run)]


def stored_events(app):
    with app.engine().connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(events))


def test_a_story_is_in_order_and_each_action_counts_once(app, start_fleet):
    is_mended = threading.Event()

    @app.job(over=Items([1, 2]))
    def pay(batch, ctx):
        if 2 in list(batch) and not is_mended.is_set():
            raise Permanent("no such account")

    run = app.trigger(pay, note="Ticket 7, at postgresql://me:hunter2@db \0")
    with actors.acting(Actor("ada", "a test")):
        run.pause("Wait for the close").pause("again")
    for _ in range(2):
        control.set_limits(app.store, run.id, "Gently", rate=500)
    run.resume().resume().cancel("Wrong day").cancel().retry().retry()
    start_fleet(app, threads=1)
    assert run.wait(60).state == "failed"
    is_mended.set()
    assert run.retry(note="Mended").wait(60).retry().resume().state == "succeeded"

    told = story(app, run)
    assert [(event.kind, event.by, event.note) for event in told] == [
        ("triggered", ME, "Ticket 7, at postgresql://me:***@db \\x00"),
        ("started", None, None),
        ("paused", "ada", "Wait for the close"),
        ("limited", ME, "Gently"),
        ("resumed", ME, None),
        ("cancelled", ME, "Wrong day"),
        ("retried", ME, None),
        ("failed", None, None),
        ("retried", ME, "Mended"),
        ("succeeded", None, None),
    ]
    assert told[3].message == "Changed rate from the job's to 500."
    assert "no such account" in told[7].message
    assert [event.at for event in told] == sorted(event.at for event in told)

    def all_pages(read, subject):
        found, after = [], None
        while True:
            page = read(app.store, subject, after, 2)
            found, after = found + page.items, page.next
            if after is None:
                return found

    assert all_pages(status.run_events, run.id) == told[::-1]
    later = app.trigger(pay)
    of_people = [story(app, later)[0], *(event for event in told[::-1] if event.by)]
    assert all_pages(status.job_events, "pay") == of_people


def test_a_run_that_nothing_happens_to_stores_no_event(one_app):
    one_app.job(name="one", over=Items([1]))(lambda batch, ctx: None)
    run = one_app.run("one", note="By hand")
    assert kinds(one_app, run) == ["triggered", "started", "succeeded"]
    assert stored_events(one_app) == 0
    with pytest.raises(UsageError, match="at most 1,000"):
        one_app.trigger("one", note="x" * 1001)
    assert len(status.runs(one_app.store).items) == 1


def test_a_run_that_a_handler_triggers_names_that_handlers_run(one_app):
    one_app.job(name="inner")(lambda ctx: None)
    one_app.job(name="outer")(lambda ctx: one_app.trigger("inner", db=ctx.db) and None)
    outer = one_app.run("outer")
    (event,) = status.job_events(one_app.store, "inner").items
    assert (event.by, event.via) == ("the job outer", f"run {outer.id}")


def test_each_command_takes_a_note(one_app, fanfold):  # noqa: F811
    one_app.job(name="close", schedule=Cron("0 2 * * *", tz="Asia/Tokyo"))(lambda ctx: None)
    run = fanfold(one_app, "trigger", "close", "--at", "2999-01-01", "--note", "one", "--json")
    assert (run["triggered_by"], run["note"]) == (ME, "one")
    commands = [
        *(["pause", run["id"]], ["limit", run["id"], "--rate", 5], ["resume", run["id"]]),
        *(["cancel", run["id"]], ["retry", run["id"]], ["schedule", "close", "--pause"]),
        ["schedule", "close", "--resume"],
        ["backfill", "close", "--from", "2020-01-01", "--to", "2020-01-02", "--yes"],
        ["schedule", "close", "--set", "0 3 * * *"],
    ]
    for number, command in enumerate(commands):
        shown = fanfold(one_app, *command, "--note", f"why {number}")
    assert 'Changed the schedule from "at 02:00 every day (Asia/Tokyo)" to "at 03:00' in shown
    assert "Backfilled 2 slots, from 2020-01-01 02:00 JST to 2020-01-02 02:00 JST." in shown
    told = status.job_events(one_app.store, "close").items[::-1]
    assert [event.note for event in told] == ["one", *(f"why {n}" for n in range(len(commands)))]
    assert all(event.by == ME and event.via.startswith("the command line on ") for event in told)
    assert status.runs(one_app.store).items[0].note == "why 7"
    assert f"Paused. By {ME}, from the command line" in fanfold(one_app, "status", run["id"])


def test_a_key_that_is_used_again_says_that_no_run_was_started(one_app, caplog):
    one_app.job(name="pay", params=Payment)(lambda ctx: None)
    first = one_app.trigger("pay", {"cents": 5}, key="k")
    assert first.notice is None
    assert "other params" not in one_app.trigger("pay", {"cents": "5"}, key="k").notice
    assert not caplog.records
    with one_app.engine().begin() as connection:
        again = one_app.trigger("pay", {"cents": 500}, key="k", db=connection)
    assert again.id == first.id
    assert again.notice.startswith("No run was started") and "other params" in again.notice
    assert again.notice in caplog.text


def test_it_tells_what_held_a_run_back(one_app, start_fleet, monkeypatch):
    monkeypatch.setattr("fanfold_shared.store.work.settle.SETTLE_SECONDS", 0.05)
    is_up = threading.Event()
    now = datetime.now(UTC)
    closed = f"{now + timedelta(hours=2):%H:%M}-{now + timedelta(hours=3):%H:%M}"

    @one_app.job(over=Range(0, 60), retry=Retry(backoff=0.01), batch_size=1)
    def outage(batch, ctx):
        if not is_up.is_set():
            raise ConnectionError("the gateway is down")

    @one_app.job(over=Range(0, 1))
    def resting(batch, ctx):
        if not is_up.is_set():
            raise RetryAfter(0.3)

    one_app.job(name="nightly", over=Range(0, 1), during=closed)(lambda batch, ctx: None)
    start_fleet(one_app, threads=2)
    causes = {"outage": "the gateway is down", "resting": "RetryAfter", "nightly": closed}
    runs = {name: one_app.trigger(name) for name in causes}
    for name, run in runs.items():
        wait_until(lambda run=run: "held" in kinds(one_app, run))
        assert causes[name] in story(one_app, run)[2].message
    is_up.set()
    assert kinds(one_app, runs["outage"].wait(60))[2:] == ["held", "released", "succeeded"]
    assert kinds(one_app, runs["resting"].wait(60))[2:] == ["held", "succeeded"]
    assert kinds(one_app, runs["nightly"].cancel())[2:] == ["held", "cancelled"]


def test_events_go_with_their_run_or_after_a_year(one_app):
    one_app.job(name="close", schedule=Cron("0 2 * * *"))(lambda ctx: None)
    kept, live = one_app.trigger("close", key="k").cancel(), one_app.trigger("close").pause()
    one_app.trigger("close").cancel()
    overrides.pause(one_app.store, "close")

    def age(days):
        with one_app.engine().begin() as connection:
            connection.execute(
                events.update().values(created_at=events.c.created_at - days * 86400)
            )
        history.age(one_app, days)
        clean(one_app)
        told = status.job_events(one_app.store, "close").items
        return {event.run_id for event in told if event.kind != "triggered"}

    assert age(31) == {kept.id, live.id, None}
    assert age(335) == {kept.id, live.id}
    assert stored_events(one_app) == 2
