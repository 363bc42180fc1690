import asyncio
import signal
import socket
import threading
import time

import httpx
import pytest
from fastapi import FastAPI

from fanfold import web
from fanfold.web import auth, tokens
from fanfold.web.application import BODY_BYTES
from fanfold_shared.model.errors import UsageError
from tests.web.conftest import AS_PAGE, TOKEN, client_of, free_port

BEARER = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def with_token(monkeypatch, no_settings_from_the_shell):
    monkeypatch.setenv("FANFOLD_WEB_TOKEN", TOKEN)


def waiting_run(app):
    app.job(name="nightly")(lambda ctx: None)
    return app.trigger("nightly")


def status_for_peer(asgi, peer, **headers):
    """In process: no socket is involved, so the peer can be any address."""

    async def ask():
        transport = httpx.ASGITransport(asgi, client=(peer, 5000))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return (await client.get("/api/jobs", headers=headers)).status_code

    return asyncio.run(ask())


def test_an_open_address_needs_a_long_token(make_app, monkeypatch):
    for host in ("127.0.0.1", "::1", "localhost"):
        web.check_address(make_app(), host)
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example"):
        with pytest.raises(UsageError, match="FANFOLD_WEB_TOKEN"):
            web.check_address(make_app(), host)
    monkeypatch.setenv("FANFOLD_WEB_TOKEN", "admin")
    with pytest.raises(UsageError, match="at least 16"):
        web.check_address(make_app(), "0.0.0.0")
    with pytest.raises(UsageError, match="at least 16"):
        web.create_app(make_app(), token="")
    monkeypatch.setenv("FANFOLD_WEB_TOKEN", TOKEN)
    web.check_address(make_app(), "0.0.0.0")


def test_a_taken_port_is_a_usage_error(small_app):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="--port"):
        web.serve(small_app, "127.0.0.1", taken.getsockname()[1], threading.Event())


def test_serving_on_the_main_thread_leaves_signals_alone(small_app):
    port, stop, seen = free_port(), threading.Event(), []

    def look():
        try:
            with client_of(port) as client:
                seen.extend([client.get("/healthz").text, signal.getsignal(signal.SIGTERM)])
        finally:
            stop.set()

    threading.Thread(target=look).start()
    web.serve(small_app, "127.0.0.1", port, stop)
    assert seen == ["ok", signal.getsignal(signal.SIGTERM)]


def test_a_page_on_another_site_cannot_cancel_a_run(small_app, open_dashboard):
    run, client = waiting_run(small_app), open_dashboard(small_app)
    state = run.state
    for path in (f"/runs/{run.id}/cancel", f"/api/runs/{run.id}/cancel"):
        for headers in (
            {"sec-fetch-site": "cross-site"},
            {"sec-fetch-site": "same-site"},
            {"origin": "https://other.example"},
            {"origin": "http://127.0.0.1:1"},
            {"origin": "null"},
        ):
            assert client.post(path, headers=headers).status_code == 403
        assert client.get(path).status_code == 405
    assert run.refresh().state == state
    own = {"origin": str(client.base_url).rstrip("/")}
    assert client.post(f"/runs/{run.id}/cancel", headers=own).status_code == 303
    assert run.refresh().state == "cancelled"


def test_without_a_token_only_loopback_host_headers_are_served(small_app, open_dashboard):
    client = open_dashboard(small_app)
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "["):
        for path in ("/", "/api/runs", "/metrics"):
            assert client.get(path, headers={"host": host} | AS_PAGE).status_code == 403
    for host in ("localhost:8080", "127.0.0.1", "[::1]:80"):
        assert client.get("/api/runs", headers={"host": host}).status_code == 200


def test_a_mounted_dashboard_is_closed_to_other_machines_by_default(small_app):
    def mounted(**options):
        own = FastAPI()
        own.mount("/", web.create_app(small_app, **options))
        return own

    assert status_for_peer(mounted(), "127.0.0.1") == 200
    assert status_for_peer(mounted(), "192.0.2.1") == 403
    assert status_for_peer(mounted(), "127.0.0.1", forwarded="for=192.0.2.1") == 403
    assert status_for_peer(mounted(own_auth=True), "192.0.2.1") == 200
    assert status_for_peer(mounted(token=TOKEN), "192.0.2.1") == 401
    assert status_for_peer(mounted(token=TOKEN), "192.0.2.1", **BEARER) == 200


def test_the_token_guards_every_route_but_health(with_token, small_app, open_dashboard):
    client = open_dashboard(small_app)
    described = client.get("/api/openapi.json", headers=BEARER).json()["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods]
    for method, path in [*routes, ("get", "/metrics"), ("get", "/"), ("post", "/runs/1/cancel")]:
        assert client.request(method, path).status_code == 401, path
    for wrong in (b"Bearer", b"Bearer \xe9", f"Bearer {TOKEN}x", f"Basic {TOKEN}"):
        assert client.get("/api/runs", headers={"authorization": wrong}).status_code == 401
    assert client.get("/api/runs", params={"token": TOKEN}).status_code == 401
    assert client.get("/api/runs", headers=BEARER | {"host": "ops.example"}).status_code == 200
    assert client.get("/healthz").status_code == 200


def test_signing_in_gives_a_cookie_that_is_not_the_token(with_token, small_app, open_dashboard):
    client = open_dashboard(small_app)
    assert client.get("/runs", headers=AS_PAGE).headers["location"] == "/sign-in?next=%2Fruns"
    assert client.post("/sign-in", data={"token": "wrong"}).status_code == 401
    answer = client.post("/sign-in", data={"token": TOKEN, "next": "//other.example"})
    cookie = answer.headers["set-cookie"]
    assert answer.headers["location"] == "/other.example"
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
    assert client.get("/runs").status_code == 200
    assert client.post("/runs/1/pause", headers={"sec-fetch-site": "same-site"}).status_code == 403
    client.post("/sign-out")
    assert client.get("/runs").status_code == 401


def test_a_session_ends_with_time_or_its_token(with_token, small_app, open_dashboard, monkeypatch):
    client = open_dashboard(small_app)
    of_another_token = tokens.Token(TOKEN[::-1], web.User("ada")).new_session()
    monkeypatch.setattr(tokens, "SESSION_SECONDS", -1)
    expired = tokens.Token(TOKEN, web.User("ada")).new_session()
    prolonged = expired._replace(expires=int(time.time()) + 999)
    for session in (of_another_token, expired, prolonged, "x.y"):
        cookie = {"cookie": f"{auth.COOKIE}={session}"}
        assert client.get("/api/runs", headers=cookie).status_code == 401


def test_bodies_are_bounded(small_app, open_dashboard):
    waiting_run(small_app)
    client = open_dashboard(small_app)
    for path in ("/api/jobs/nightly/trigger", "/jobs/nightly", "/sign-in"):
        of_unstated_length = iter([b" " * (BODY_BYTES + 1)])
        assert client.post(path, content=of_unstated_length).status_code == 413
    assert len(client.get("/api/runs").json()["items"]) == 1
