import threading

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel

from fanfold import Items, Range, Retry
from tests.web.conftest import TOKEN

MARKUP = '"><i id=injected>`x`</i>'


class Params(BaseModel):
    memo: str = ""


def test_an_operator_signs_in_triggers_watches_and_acts(user, start_fleet):
    app, page, memos, rows_allowed = user.app, user.page, set(), threading.Event()
    app.deployment.settings.web_token = TOKEN

    @app.job(over=Range(0, 400), params=Params)
    def accrue(batch, ctx):
        memos.add(ctx.params.memo)
        for _ in batch:
            while not (rows_allowed.wait(0.02) or ctx.stopping):
                pass

    start_fleet(app, threads=2)
    page.set_viewport_size(page.viewport_size | {"height": 400})
    user.visit("/jobs/accrue")
    user.fill("Token", TOKEN)
    page.keyboard.press("Enter")
    user.fill("memo", "by keyboard")
    page.keyboard.press("Enter")
    page.wait_for_url("**/runs/*")
    user.until_shown("Slowest shards")

    user.press("Limits")
    user.fill("Concurrency", "3")
    user.press("Apply")
    expect(page.locator("#dispatch")).to_contain_text("Concurrency3")
    user.press("Cancel")
    user.press("Cancel the run")
    user.press("Retry what is left")
    expect(page.get_by_role("button", name="Pause")).to_be_visible()

    top = page.locator("#tree > details > summary")
    expect(page.locator(".branch .node").first).to_be_visible()
    top.focus()
    page.keyboard.press("Enter")
    expect(page.locator(".branch").first).to_be_hidden()
    page.keyboard.press("Enter")
    rows_allowed.set()
    user.until_shown("succeeded", "#heading")
    expect(page.locator("#tree .is-running, #tree .is-queued, #tree .is-ready")).to_have_count(0)
    expect(page.locator(".branch .node").first).to_be_visible()
    expect(top).to_be_focused()
    assert page.evaluate("scrollY") > 0
    expect(top).to_be_in_viewport()
    assert page.locator(".lane rect").count() > 0
    assert memos == {"by keyboard"}


@pytest.mark.conditions(phone=True)
def test_users_text_stays_text_and_fits_a_phone(user, start_fleet):
    app, page = user.app, user.page

    @app.job(over=Items([MARKUP, "fine"]), params=Params, retry=Retry(attempts=1))
    def send(batch, ctx):
        for item in batch:
            if item == MARKUP:
                raise ValueError(f"{item} at amqp://user:hunter{1 + 1}@broker/ {'long' * 50}")

    start_fleet(app, threads=1)
    run = app.trigger(send, {"memo": MARKUP}, key=MARKUP).wait(60)
    here = f"/runs/{run.id}"
    for path in ("/", here, f"{here}/failed-rows", f"/runs?job={MARKUP}"):
        user.visit(path)
        expect(page.locator("[data-src]:empty:visible")).to_have_count(0)
        assert "<i id=injected>" in page.locator("body").inner_text()
        assert page.locator("#injected").count() == 0
        assert "hunter2" not in page.content()


def test_refreshing_spares_a_form_and_rests_in_a_hidden_tab(user):
    app, page = user.app, user.page
    app.job(name="send", params=Params)(lambda ctx: None)
    run = app.trigger("send")
    user.visit("/jobs/send")
    user.fill("memo", "half typed")
    run.cancel()
    user.until_shown("cancelled", f"#run-{run.id}")
    expect(page.get_by_label("memo")).to_have_value("half typed")
    expect(page.get_by_label("memo")).to_be_focused()

    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    page.evaluate(
        "() => { window.fetches = 0; fetch = () => (fetches++, Promise.reject(TypeError())) }"
    )
    page.clock.run_for(120_000)
    assert page.evaluate("fetches") == 0
    page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    user.until_shown("not up to date", "#notice")
