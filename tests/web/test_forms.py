import json
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, ConfigDict, Field

from fanfold import Cron, Range, status
from fanfold.cli.options import parse_params
from fanfold_shared.store.work import control
from tests.status import history

TOKYO = ZoneInfo("Asia/Tokyo")


class Fee(BaseModel):
    model_config = ConfigDict(strict=True)

    amount: Decimal
    due: date


class Params(BaseModel):
    model_config = ConfigDict(strict=True)

    amounts: list[Decimal] = []
    cap: int | None = 100
    share: float = Field(0.1, le=1)
    count: int = 1
    prefix: str = "INV"
    fee: Fee | None = None
    extra: dict[str, Any] = {}


def stored_params(app):
    run = status.runs(app.store).items[0]
    return app.get_job("bill").parse_params(control.find(app.store, run.id).params)


def test_params_arrive_as_typed_and_each_fault_stands_beside_its_field(user):
    app, page = user.app, user.page
    app.job(name="bill", params=Params)(lambda ctx: None)
    history.register(app)
    user.visit("/jobs/bill")
    wrong = {"amounts": '[1, "x"]', "share": "7", "count": "many", "extra": "{"}
    for name, text in wrong.items():
        user.fill(page.locator(f"[name='param.{name}']"), text)
    user.press("Dry run")
    app.trigger("bill").cancel()
    user.until_shown("cancelled", "#runs")  # so the page of a refused form stays live
    user.press("Trigger")
    for name, words in zip(wrong, ("item 2", "less than", "integer", "JSON"), strict=True):
        field = page.locator(f"[name='param.{name}']")
        expect(field).to_have_value(wrong[name])
        assert words in field.locator("+ small").inner_text()
    expect(page.locator("[name='param.amounts']")).to_be_focused()
    expect(page.locator("[id='fault-param.amounts']")).to_be_in_viewport()

    right = {"amounts": "[0.10, 12345678901234567.89]", "share": ".5", "count": "007"}
    right |= {"fee": '{"amount": 1.10, "due": "2030-01-31"}', "extra": '{"a": 0.25}'}
    for name, text in right.items():
        user.fill(page.locator(f"[name='param.{name}']"), text)
    for label in ("None for cap", "Empty for prefix"):
        user.press(page.get_by_label(label))
    user.press("Trigger")
    expect(page.locator("#heading")).to_be_visible()
    assert json.loads(stored_params(app).model_dump_json()) == {
        **{"amounts": ["0.10", "12345678901234567.89"], "cap": None, "share": 0.5, "count": 7},
        **{"prefix": "", "fee": {"amount": "1.10", "due": "2030-01-31"}, "extra": {"a": 0.25}},
    }


def test_the_api_and_the_commands_take_a_strict_model_and_every_digit(small_app, open_dashboard):
    small_app.job(name="bill", params=Params)(lambda ctx: None)
    body = '{"params": {"fee": {"amount": 12345678901234567.890, "due": "2030-01-31"}}}'
    sent = {"content": body, "headers": {"content-type": "application/json"}}
    open_dashboard(small_app).post("/api/jobs/bill/trigger", **sent).raise_for_status()
    assert str(stored_params(small_app).fee.amount) == "12345678901234567.890"
    typed = ["amounts=[0.10, 12345678901234567.89]", "count=3"]
    params = parse_params(typed, small_app.get_job("bill"))
    assert (list(map(str, params.amounts)), params.count) == (["0.10", "12345678901234567.89"], 3)
    assert parse_params(typed, None)["amounts"] == [0.1, "12345678901234567.89"]


@pytest.mark.conditions(keyboard=False)
def test_a_double_click_does_not_undo_itself(user):
    app, page = user.app, user.page
    app.job(name="sweep", over=Range(0, 9), schedule=Cron("0 2 * * *"))(lambda batch, ctx: None)
    run = app.trigger("sweep")
    for path, what in ((f"/runs/{run.id}", ""), ("/jobs/sweep", " the schedule")):
        user.visit(path)
        for name, is_paused in (("Pause", True), ("Resume", False)):
            button = page.get_by_role("button", name=name + what, exact=True)
            box = button.bounding_box()
            middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
            page.mouse.click(*middle)
            expect(button).to_be_disabled()  # on the next page, where the second click lands
            assert button.bounding_box() == box
            page.mouse.click(*middle)
            page.reload()
            assert status.job(app.store, "sweep").is_paused == (is_paused and bool(what))
            assert (status.run(app.store, run.id).state == "paused") == (is_paused and not what)


def test_limits_open_as_they_are_in_force(user):
    app, page = user.app, user.page
    app.job(name="sweep", over=Range(0, 9), concurrency=5)(lambda batch, ctx: None)
    run, rate = app.trigger("sweep"), page.get_by_role("spinbutton", name="Rate")
    user.visit(f"/runs/{run.id}")
    user.press("Limits")
    user.fill(rate, "999")
    user.press("Close")
    control.set_limits(app.store, run.id, rate=50)
    user.press("Limits")
    expect(rate).to_have_value("50.0")

    control.set_limits(app.store, run.id, rate=70, concurrency=2)
    user.fill(rate, "5")
    user.fill(rate, "50.0")
    user.press("Apply")
    expect(page.locator("#dispatch")).to_contain_text("Concurrency2 Rate limit50")


def test_a_refusal_shows_on_the_page_where_the_user_is(user):
    app, page = user.app, user.page
    app.job(name="sweep", over=Range(0, 9))(lambda batch, ctx: None)
    run, refusal = app.trigger("sweep"), page.locator("#refusal")
    user.visit(f"/runs/{run.id}")
    user.press("Limits")
    user.fill(page.get_by_role("spinbutton", name="Rate"), "0")
    user.press("Apply")
    expect(refusal).to_have_text("Rate should be greater than 0.")

    page.evaluate("document.querySelector('main').removeAttribute('data-live')")
    run.cancel()
    user.press("Pause")
    expect(refusal).to_contain_text("its state is cancelled. Use “Retry” to do what is left.")
    expect(refusal).to_be_in_viewport()
    assert page.url == f"{user.base}/runs/{run.id}"
    page.reload()
    expect(refusal).to_have_count(0)


def test_a_refusal_leads_back_to_no_other_site(small_app, open_dashboard):
    client = open_dashboard(small_app)
    own = str(client.base_url)
    for source in (
        "http://example.com/runs",
        f"{own}//example.com",
        f"{own}/\\example.com",
        "http://[",
    ):
        headers = {"accept": "text/html", "referer": source}
        assert client.post("/runs/1/pause", headers=headers).status_code == 400


def test_last_weeks_run_is_found_by_job_and_day_and_by_paging(user):
    app, page = user.app, user.page
    for name in ("pay", "Überweisung"):
        app.job(name=name, schedule=Cron("0 2 * * *", tz=TOKYO))(lambda ctx: None)
    history.register(app)
    first = datetime(2025, 1, 1, 2, tzinfo=TOKYO).timestamp()
    for name in ("pay", "Überweisung"):
        days = [first + day * history.DAY for day in range(110)]
        history.add_runs(app, name, days, zone=str(TOKYO))
    dates = page.locator("#runs time")

    user.visit("/runs?job=pay")
    for link, newest in (
        ("Older runs →", "03-01"),
        ("Older runs →", "01-10"),
        ("← Newer runs", "03-01"),
        ("← Newer runs", "04-20"),
    ):
        user.press(link)
        expect(dates.first).to_have_text(f"2025-{newest} 02:00 JST")
    expect(page.get_by_role("link", name="Newer runs")).to_have_count(0)

    user.fill("From", "2025-02-03")
    user.fill(page.get_by_label("To", exact=True), "2025-02-04")
    user.press("Filter")
    expect(dates).to_have_text(["2025-02-04 02:00 JST", "2025-02-03 02:00 JST"])
    expect(dates.first).to_be_in_viewport(ratio=1)
    user.fill("Job", "pai")
    user.press("Filter")
    expect(page.locator("#refusal")).to_contain_text("Did you mean 'pay'")

    user.visit("/jobs")
    user.fill("Search by name", " u\N{COMBINING DIAERESIS}berWEIS ")
    page.keyboard.press("Enter")
    expect(page.locator("tbody a.strong")).to_have_text(["Überweisung"])
