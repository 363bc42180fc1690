import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Literal

import sqlalchemy as sa
from fastapi import FastAPI
from pydantic import BaseModel, Field

from fanfold import Cron, Range, Retry, web
from tests.proxy import Proxy
from tests.waiting import wait_until
from tests.web.conftest import AS_PAGE, TOKEN


class Inner(BaseModel):
    depth: int = 1


class Params(BaseModel):
    region: Literal["eu", "us"]
    rate: Decimal = Decimal("0.035")
    count: int = Field(3, alias="howMany")
    dry: bool = True
    day: date | None = None
    note: str = ""
    skip: list[int] = []
    inner: Inner = Inner()


def test_a_service_triggers_follows_and_retries_a_run(app, start_fleet, open_dashboard):
    broken = {7, 40}

    @app.job(over=Range(0, 60), params=Params, retry=Retry(attempts=1))
    def bill(batch, ctx):
        for number in batch:
            if number in broken:
                raise ValueError(f"no address for {number}")
            ctx.add("paid", ctx.params.rate)

    start_fleet(app, threads=2)
    client = open_dashboard(app)
    assert client.get("/api/scale").json() == {"replicas": 0}
    asked = {"params": {"region": "eu"}, "key": "january"}
    run_id = client.post("/api/jobs/bill/trigger", json=asked).json()["id"]
    assert client.post("/api/jobs/bill/trigger", json=asked).json()["id"] == run_id
    app.get_run(run_id).wait(60)

    def get(path, **query):
        return client.get(f"/api{path}", params=query).raise_for_status().json()

    here = f"/runs/{run_id}"
    assert (get(here)["state"], get(here)["items_done"]) == ("failed", 58)
    first = get(f"{here}/failed-rows", limit=1)
    rows = first["items"] + get(f"{here}/failed-rows", after=first["next"])["items"]
    assert {row["key"] for row in rows} == {"7", "40"}
    assert "in bill" in rows[0]["traceback"]
    top = get(f"{here}/tree")["items"][0]
    assert len(get(f"{here}/tree", parent=top["id"])["items"]) == top["children"] > 0
    assert sum(track["items_done"] for track in get(f"{here}/timeline")["tracks"]) == 58
    assert [run["id"] for run in get("/runs", job="bill", state="failed")["items"]] == [run_id]
    assert get("/jobs")["items"] == [get("/jobs/bill")]
    assert get("/workers")["items"][0]["queues"] == {"default": 2}
    assert get("/overview")["recent"][0]["id"] == run_id
    assert 'job_name="bill"' in client.get("/metrics").text
    for path in ("/", "/jobs", "/jobs/bill", "/runs", here, f"{here}/failed-rows"):
        assert "bill" in client.get(path).raise_for_status().text
    for path in ("/api/jobs/a%00", "/runs?job=%00"):
        assert client.get(path).status_code == 400
    assert client.post("/api/jobs/bill/trigger", json=asked | {"key": "\0"}).status_code == 400

    broken.clear()
    client.post(f"/api{here}/retry").raise_for_status()
    assert app.get_run(run_id).wait(60).state == "succeeded"
    assert get(here)["counters"] == {"paid": "2.100"}


def test_actions_limits_and_scale(small_app, open_dashboard):
    small_app.job(name="sweep", over=Range(0, 10), concurrency=5)(lambda batch, ctx: None)
    client = open_dashboard(small_app)
    here = f"/api/runs/{client.post('/api/jobs/sweep/trigger').json()['id']}"
    assert client.get("/api/scale").json() == {"replicas": 1}
    assert client.get("/api/scale?queue=other").json() == {"replicas": 0}

    def limits(**asked):
        run = client.post(f"{here}/limits", json=asked).json()
        return run["concurrency"], run["rate_limit"]

    assert limits(concurrency=2) == (2, None)
    assert limits(rate=9.5) == (2, 9.5)
    assert limits(concurrency=None) == (5, 9.5)
    states = [
        client.post(f"{here}/{each}").json()["state"] for each in ("pause", "resume", "cancel")
    ]
    assert states == ["paused", "running", "cancelled"]


def test_trigger_options(small_app, open_dashboard):
    small_app.job(name="sweep", over=Range(0, 10))(lambda batch, ctx: None)
    client = open_dashboard(small_app)

    def trigger(**asked):
        return client.post("/api/jobs/sweep/trigger", json=asked)

    slot = "2025-03-01T02:00:00Z"
    assert trigger(slot=slot).json()["scheduled_for"] == slot
    assert "rerun" in trigger(slot=slot).json()["detail"]
    assert trigger(slot=slot, rerun=True, limit=5).json()["row_limit"] == 5
    later = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    assert datetime.fromisoformat(trigger(at=later.isoformat()).json()["start_at"]) == later
    form = {"slot": "2025-03-01T02:00", "rerun": "on"}
    page = client.post("/jobs/sweep", data=form, follow_redirects=True)
    assert "2025-03-01 02:00:00 UTC" in page.text


def test_wrong_requests_say_what_is_wrong(small_app, open_dashboard):
    small_app.job(name="bill", params=Params)(lambda ctx: None)
    run = small_app.trigger("bill", {"region": "us"})
    client = open_dashboard(small_app)
    trigger = "/api/jobs/bill/trigger"
    for path, body, status, words in (
        ("/api/jobs/bil", None, 404, "Did you mean 'bill'"),
        (f"/api/runs/{10**30}", None, 404, "no run"),
        ("/api/runs?limit=0", None, 422, "limit"),
        ("/api/runs?state=busy", None, 422, "running"),
        (f"/api/runs/{run.id}/differences", None, 404, "not compared"),
        ("/api/jobs/bil/trigger", {}, 400, "Did you mean 'bill'"),
        (trigger, {}, 400, "region"),
        (trigger, {"params": {"regoin": "eu"}}, 400, "Did you mean 'region'"),
        (trigger, {"parms": {}}, 422, "parms"),
        (trigger, {"at": "2030-01-01T00:00"}, 422, "timezone"),
        (trigger, {"params": {"region": "eu"}, "key": "k" * 999}, 400, "key"),
        (f"/api/runs/{run.id}/retry", {}, 400, "Only a failed"),
        (f"/api/runs/{run.id}/limits", {"concurrency": 0}, 422, "concurrency"),
    ):
        answer = client.get(path) if body is None else client.post(path, json=body)
        assert (answer.status_code, words in answer.json()["detail"]) == (status, True), answer.text
    assert "Did you mean" in client.get("/jobs/bil", headers=AS_PAGE).text


def test_the_trigger_form_follows_the_params_model(small_app, open_dashboard):
    small_app.job(name="bill", params=Params)(lambda ctx: None)
    small_app.trigger("bill", {"region": "us"})
    client = open_dashboard(small_app)
    names = re.findall(r'name="param\.(\w+)"', client.get("/jobs/bill").text)
    assert names == list(Params.model_fields)
    typed = {"region": '"eu"', "rate": "0.10", "count": "", "dry": "false", "day": "2025-03-01"}
    form = {f"param.{name}": text for name, text in typed.items()} | {"param.note": "007"}
    refused = client.post("/jobs/bill", data=form | {"param.skip": "[1,"})
    assert refused.status_code == 400
    assert "It must be JSON" in refused.text and 'value="0.10"' in refused.text
    run_page = client.post("/jobs/bill", data=form | {"param.skip": "[1]"}).headers["location"]
    assert client.get(f"/api{run_page}").json()["params"] == {
        **{"region": "eu", "rate": "0.10", "count": 3, "dry": False, "day": "2025-03-01"},
        **{"note": "007", "skip": [1], "inner": {"depth": 1}},
    }


def test_a_schedule_is_paused_and_resumed(small_app, start_fleet, open_dashboard):
    small_app.job(name="yearly", schedule=Cron("0 0 1 1 *"))(lambda ctx: None)
    start_fleet(small_app, threads=0)
    client = open_dashboard(small_app)
    wait_until(lambda: client.get("/api/jobs/yearly").json().get("next_at"))
    page = client.post("/jobs/yearly/schedule/pause", follow_redirects=True)
    assert "Resume the schedule" in page.text
    assert client.post("/api/jobs/yearly/schedule/resume").json()["is_paused"] is False


def test_a_database_that_is_down_gives_503_and_no_password(new_database, make_app, open_dashboard):
    with Proxy(new_database("postgres")) as proxy:
        url = sa.make_url(proxy.url).update_query_dict({"sslpassword": "hunter2-secret"})
        client = open_dashboard(make_app(url))
        assert client.get("/api/scale").status_code == 200
        proxy.down()
        for path in ("/api/scale", "/metrics", "/", "/api/runs/1"):
            answer = client.get(path, headers=AS_PAGE)
            assert answer.status_code == 503
            assert "hunter2" not in answer.text and f":{url.password}@" not in answer.text
        assert client.get("/healthz").status_code == 200
        proxy.up()
        assert client.get("/api/scale").status_code == 200


def test_every_link_stays_under_the_prefix_it_is_mounted_at(small_app, host_app):
    small_app.job(name="a:b", over=Range(0, 3))(lambda batch, ctx: None)
    run = small_app.run("a:b")
    own = FastAPI()
    own.mount("/ops/fanfold", web.create_app(small_app, token=TOKEN))
    client = host_app(own)
    asked = client.get("/ops/fanfold/", headers=AS_PAGE, follow_redirects=True)
    assert asked.url.path == "/ops/fanfold/sign-in"
    assert (
        "Path=/ops/fanfold" in client.post(asked.url, data={"token": TOKEN}).headers["set-cookie"]
    )
    seen, found = set(), {"/ops/fanfold/"}
    while link := next(iter(found - seen), None):
        seen.add(link)
        assert link.startswith("/ops/fanfold/")
        answer = client.get(link).raise_for_status()
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        found |= set(re.findall(r'(?:href|src)="([^"#?][^"]*)"', answer.text))
    assert f"/ops/fanfold/runs/{run.id}/tree" in seen
    assert client.get("/ops/fanfold/api/openapi.json").json()["servers"] == [
        {"url": "/ops/fanfold"}
    ]
