import logging
import threading

import sqlalchemy as sa
from playwright.sync_api import expect
from pydantic import BaseModel

from fanfold import Cron, Permanent, Range, Rows, status
from tests.rehearsal.conftest import accounts, fill

log = logging.getLogger("shop")
MARKUP = "<i id=injected>x</i>"


class Bonus(BaseModel):
    cents: int


def test_an_operator_rehearses_a_job_and_then_reads_its_logs(user, start_fleet):
    app, page, go_on = user.app, user.page, threading.Event()
    fill(app.engine())

    @app.job(over=Rows(accounts, where=accounts.c.id < 300), params=Bonus, concurrency=1)
    def bonus(batch, ctx):
        for row in batch:
            log.info("paying %d %s", row.id, MARKUP)
            if row.id == 298:
                assert ctx.dry_run or go_on.wait(60)
                raise Permanent(f"frozen {MARKUP}")
            ctx.add("paid", ctx.params.cents)
        more = accounts.c.cents + ctx.params.cents
        ctx.db.execute(accounts.update().where(batch.where).values(cents=more))

    start_fleet(app, threads=1)
    user.visit("/jobs/bonus")
    expect(page.get_by_text("Calls outside the database are real")).to_be_visible()
    user.fill("cents", "7")
    user.press("Dry run")
    expect(page.locator("main > h1 + p")).to_contain_text("Calls outside the database are real")
    expect(page.locator("#changes")).to_contain_text("accounts: 299 updated")
    expect(page.locator("#changes")).to_contain_text("cents: 10 -> 17")
    expect(page.locator("#counters")).to_contain_text("2,093")
    expect(page.locator("#errors")).to_contain_text(f"frozen {MARKUP}")
    expect(page.locator("#statements")).to_contain_text("UPDATE accounts")
    expect(page.locator("#sample")).to_contain_text("The whole run should take about")
    user.check_width()
    assert not status.runs(app.store).items
    with app.engine().connect() as connection:
        assert connection.scalar(sa.select(accounts.c.cents).filter_by(id=1)) == 10

    user.visit(f"/runs/{app.trigger(bonus, {'cents': 7}).id}")
    user.until_shown(f"paying 298 {MARKUP}")
    go_on.set()
    user.until_shown("rolled back paying 298", "#logs")
    user.press("All lines →")
    expect(page.locator("#line-1")).to_contain_text(f"paying 0 {MARKUP}")
    user.press("Later →")
    expect(page.locator("#line-201")).to_be_visible()
    user.check_width()
    assert not page.locator("#injected").count()


def test_the_api_rehearses_once_for_a_key_and_pages_through_logs(small_app, open_dashboard):
    seen = []

    @small_app.job(over=Range(0, 30))
    def count(batch, ctx):
        for n in batch:
            seen.append(n)
            log.info("%d", n)

    client, once = open_dashboard(small_app), {"idempotency-key": "a"}
    first, again = (
        client.post("/api/jobs/count/dry-run", json={"limit": 3}, headers=once).json() for _ in "12"
    )
    assert first == again and (first["items_done"], first["items_total"]) == (3, 30)
    assert seen == [0, 10, 20]
    assert client.post("/api/jobs/count/dry-run", json={"limit": 0}).status_code == 422
    assert "'count'" in client.post("/api/jobs/cuont/dry-run").json()["detail"]

    logs = f"/api/runs/{small_app.run(count).id}/logs"
    head = client.get(logs, params={"limit": 20}).json()
    rest = client.get(logs, params={"after": head["next"]}).json()
    assert sorted(int(line["message"]) for line in head["items"] + rest["items"]) == [*range(30)]
    assert (rest["next"], rest["total"]) == (None, 30)
    assert client.get("/api/runs/999/logs").status_code == 404


def test_lines_are_timed_in_the_zone_of_the_runs_story(small_app, open_dashboard):
    @small_app.job(schedule=Cron("0 2 * * *", tz="Asia/Tokyo"))
    def nightly(ctx):
        log.info("paid")

    client, run = open_dashboard(small_app), small_app.run(nightly)
    for path in (f"/runs/{run.id}", f"/runs/{run.id}/logs"):
        assert "JST</time> <b>INFO" in client.get(path).text
