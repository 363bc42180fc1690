"""Named tokens, the host application's users, sessions, guessing, and repeated requests."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI, HTTPException
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware

from fanfold import Cron, UsageError, status, web
from fanfold.web import auth, guessing, tokens
from tests.status.test_stories import Payment
from tests.web.conftest import AS_PAGE

ADA, BOB, READER = "ada-" + "0123456789" * 4, "bob-0123456789abc", "reader-0123456789"


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.fixture
def team(small_app):
    settings = small_app.deployment.settings
    settings.web_tokens, settings.web_read_tokens = f"ada:{ADA}, bob:{BOB}\n", f"rita:{READER}"
    small_app.job(name="pay", params=Payment, schedule=Cron("0 2 * * *"))(lambda ctx: None)
    small_app.job_row("pay")
    return small_app


def test_changes_are_recorded_under_the_tokens_name(team, open_dashboard):
    client = open_dashboard(team)
    body = {"params": {"cents": 5}, "note": "Ticket 7"}
    run = client.post("/api/jobs/pay/trigger", json=body, headers=bearer(ADA)).json()
    assert (run["triggered_by"], run["note"], run["notice"]) == ("ada", "Ticket 7", None)
    here = f"/api/runs/{run['id']}"
    for path in (f"{here}/pause", f"{here}/limits", "/api/jobs/pay/schedule/pause"):
        body = {"note": path} | ({"rate": 2} if "limits" in path else {})
        assert client.post(path, json=body, headers=bearer(BOB)).status_code == 200
    told = client.get("/api/jobs/pay/events", headers=bearer(READER)).json()["items"]
    assert [(each["kind"], each["by"], each["note"]) for each in told] == [
        ("paused", "bob", "/api/jobs/pay/schedule/pause"),
        ("limited", "bob", f"{here}/limits"),
        ("paused", "bob", f"{here}/pause"),
        ("triggered", "ada", "Ticket 7"),
    ]
    assert {each["via"] for each in told} == {"the API at 127.0.0.1"}
    assert status.job(team.store, "pay").why_paused == "by bob"
    for path in (f"{here}/events", "/api/jobs/pay/events"):
        page = client.get(path.removeprefix("/api"), headers=bearer(READER) | AS_PAGE)
        assert "Ticket 7" in page.text
        assert client.get(f"{path}?after=-1", headers=bearer(READER)).status_code == 404


def test_a_read_only_token_is_refused_every_change(team, open_dashboard):
    client = open_dashboard(team)
    described = client.get("/api/openapi.json", headers=bearer(READER)).json()["paths"]
    changes = [path for path, methods in described.items() if "post" in methods]
    assert len(changes) >= 6
    client.post("/sign-in", data={"token": READER})
    for path in (*changes, "/jobs/pay", "/runs/1/cancel"):
        answer = client.post(path)
        assert answer.status_code == 403 and "rita may only look" in answer.text, path
    assert client.get("/metrics").status_code == 200
    assert client.post("/sign-out").status_code == 303


@pytest.mark.parametrize(
    "entries, cause",
    [(ADA, "Entry 1 .* no name"), (f"a:{ADA} b:short", "Token 2"), (f"a:{ADA} b:{ADA}", "same")],
)
def test_a_wrong_list_of_tokens_is_refused_and_not_shown(make_app, monkeypatch, entries, cause):
    monkeypatch.setenv("FANFOLD_WEB_TOKENS", entries)
    with pytest.raises(UsageError, match=cause) as refusal:
        web.create_app(make_app())
    assert ADA not in str(refusal.value) and "short" not in str(refusal.value)


def test_signing_out_ends_one_session_on_every_server(app, open_dashboard):
    app.deployment.settings.web_tokens = f"ada:{ADA}"
    first, second = open_dashboard(app), open_dashboard(app)
    kept, ended = (first.post("/sign-in", data={"token": ADA}).cookies[auth.COOKIE] for _ in "12")

    def status_with(session):
        return second.get("/api/runs", headers={"cookie": f"{auth.COOKIE}={session}"}).status_code

    assert (status_with(kept), status_with(ended)) == (200, 200)
    first.post("/sign-out")
    assert (status_with(kept), status_with(ended)) == (200, 401)


def test_a_guesser_is_slowed_and_real_users_get_in(team, monkeypatch):
    """In process: no socket is involved, so the peer can be any address."""
    monkeypatch.setattr(guessing, "SECONDS_A_GUESS", 0.1)
    monkeypatch.setattr(guessing, "LONGEST_WAIT", 1)
    clock = SimpleNamespace(monotonic=lambda: 0)  # so that no guess lapses on a busy machine
    monkeypatch.setattr(guessing, "time", clock)
    dashboard = web.create_app(team)
    forged = tokens.Token("a wrong guess at it", web.User("x")).new_session()

    def client(address):
        transport = httpx.ASGITransport(dashboard, client=(address, 5000))
        return httpx.AsyncClient(transport=transport, base_url="http://dashboard.test")

    async def ask(address, headers):
        return (await client(address).get("/api/workers", headers=headers)).status_code

    async def check():
        browser = client("2001:db8::1")
        await browser.post("/sign-in", data={"token": BOB})
        assert await ask("2001:db8::1", bearer(ADA)) == 200
        ways = [bearer("wrong"), {"cookie": f"{auth.COOKIE}={forged}"}]
        began = time.monotonic()
        guesses = [ask(f"2001:db8::{n + 1:x}", ways[n % 2]) for n in range(60)]
        *guessed, right_guess, known, signed_in, elsewhere = await asyncio.gather(
            *guesses,
            ask("2001:db8::1", bearer(BOB)),
            ask("2001:db8::1", bearer(ADA)),
            browser.get("/api/workers"),
            ask("192.0.2.1", bearer(BOB)),
        )
        checked, seconds = guessed.count(401), time.monotonic() - began
        assert set(guessed) == {401, 429}
        assert checked <= guessing.FREE_GUESSES + seconds / guessing.SECONDS_A_GUESS
        assert (right_guess, known, signed_in.status_code, elsewhere) == (429, 200, 200, 200)
        clock.monotonic = lambda: seconds
        assert await ask("2001:db8::1", bearer(BOB)) == 200

    with ThreadPoolExecutor() as pool:  # this thread may have the browser's event loop
        pool.submit(asyncio.run, check()).result()


def test_the_host_applications_user_is_let_in_by_name(team, host_app):
    class ByHeader(AuthenticationBackend):
        async def authenticate(self, connection):
            return AuthCredentials(), SimpleUser(connection.headers.get("x-user", ""))

    async def user(request):
        name = request.headers.get("x-user")
        if name == "moved":
            raise HTTPException(303, headers={"location": "/login"})
        return web.User(name, read_only=True) if name == "rita" else name

    site = FastAPI()
    site.add_middleware(AuthenticationMiddleware, backend=ByHeader())
    site.mount("/both", web.create_app(team, user=user))
    team.deployment.settings.web_tokens = team.deployment.settings.web_read_tokens = None
    site.mount("/asked", web.create_app(team, user=lambda request: request.headers.get("x-user")))
    site.mount("/own", web.create_app(team, own_auth=True))
    client = host_app(site)

    def who(prefix, **headers):
        body = {"params": {"cents": 1}}
        answer = client.post(f"/{prefix}/api/jobs/pay/trigger", json=body, headers=headers)
        return answer.json()["triggered_by"] if answer.is_success else answer.status_code

    grace = {"x-user": "grace"}
    assert [who(prefix, **grace) for prefix in ("both", "asked", "own")] == ["grace"] * 3
    assert [who("both"), who("asked"), who("asked", **bearer(ADA))] == [401] * 3
    assert [who("both", **{"x-user": name}) for name in ("rita", "moved")] == [403, 303]
    assert who("both", **bearer(ADA)) == "ada"


def test_a_request_that_is_repeated_acts_once_however_late(team, open_dashboard):
    client = open_dashboard(team)
    client.headers.update(bearer(ADA))

    def trigger(cents):
        body, headers = {"params": {"cents": cents}}, {"idempotency-key": "order-1"}
        return client.post("/api/jobs/pay/trigger", json=body, headers=headers).json()

    first, other = trigger(5), trigger(500)
    assert other["id"] == first["id"] and other["notice"].startswith("No run was started")
    run, once = team.get_run(first["id"]), {"once": "a page"}
    for action, undo in (("pause", run.resume), ("cancel", run.retry)):
        for _ in range(2):
            assert client.post(f"/runs/{run.id}/{action}", data=once).status_code == 303
            assert undo().state == "running"
    for form in (once, {}, once):
        client.post(f"/jobs/pay/schedule/{'pause' if form else 'resume'}", data=form)
    assert not status.job(team.store, "pay").is_paused
    told = [event.kind for event in status.run(team.store, run.id).events]
    assert told[2:] == ["paused", "resumed", "cancelled", "retried"]

    ends = [
        client.post("/jobs/pay", data=once | {"param.cents": n, "extra": "on"}) for n in (1, 1, 2)
    ]
    same, again, changed = (end.headers["location"] for end in ends)
    assert same == again != changed
