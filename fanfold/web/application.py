"""Builds the dashboard's ASGI app, and serves it on a port of its own."""

import asyncio
import logging
import socket
import threading
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from fanfold.app import App
from fanfold.hosting import health
from fanfold.web import actions, api, auth, history, logs, pages, reconciled, rehearsal, slots
from fanfold.web.auth import Access, AccessControl, FindUser, is_loopback
from fanfold.web.rendering import problem
from fanfold.web.tokens import HOW_TO_SET_A_TOKEN, tokens_of
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model import limits
from fanfold_shared.model.errors import FanfoldError, Unreachable, UsageError
from fanfold_shared.model.settings import faults_of

BODY_BYTES = 4 * limits.PARAMS_BYTES  # URL encoding can triple the size of the params

log = logging.getLogger("fanfold.web")
_GRACE_SECONDS = 3


def create_app(
    app: App, token: str | None = None, *, own_auth: bool = False, user: FindUser | None = None
) -> FastAPI:
    """The dashboard and its API, to be served or mounted under any prefix.

    `token` defaults to FANFOLD_WEB_TOKEN. Without one, only this machine is served, unless
    `own_auth` says that the app or proxy around this one checks who calls, and the Host header.
    `user(request)` lets in those who have signed in to the app around this one: it returns a name
    or a `User`, or None for nobody.
    """
    access = Access(app, tokens_of(app.deployment.settings, token), own_auth, user)
    web = FastAPI(
        title="Fanfold",
        version=version("fanfold"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # both of FastAPI's viewers load scripts from another host
        redoc_url=None,
        max_body_size=BODY_BYTES,
        generate_unique_id_function=lambda route: route.name,
        dependencies=[Depends(actions.as_the_user)],
    )
    web.state.fanfold, web.state.access = app, access
    web.add_middleware(AccessControl, access=access, explain=_explain)
    for router in (
        api.router,
        reconciled.router,
        history.router,
        history.pages,
        logs.router,
        logs.pages,
        rehearsal.router,
        rehearsal.pages,
        api.probes,
        pages.router,
        slots.router,
        reconciled.pages,
        auth.router,
    ):
        web.include_router(router)
    web.mount("/static", StaticFiles(packages=[("fanfold.web", "static")]))
    expected = (FanfoldError, HTTPException, RequestValidationError, ValidationError)
    for kind in (*expected, exc.DBAPIError, exc.TimeoutError):
        web.add_exception_handler(kind, _explain)
    return web


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = problem(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError | ValidationError):
        return problem(request, 422, f"Invalid request: {faults_of(error)}.")  # type: ignore[arg-type]
    if isinstance(error, UsageError):
        # The only mistake that a GET can make is to name something that does not exist.
        return problem(request, 404 if request.method == "GET" else 400, str(error))
    if isinstance(error, Unreachable):
        return problem(request, 503, str(error))
    if is_transient(error):
        return problem(request, 503, "The database is busy or went away. Try again.")
    raise error


def check_address(app: App, host: str) -> None:
    """Refuse an address that other machines can reach, unless a token is set."""
    if not tokens_of(app.deployment.settings) and not is_loopback(host):
        raise UsageError(
            f"Other machines could reach the dashboard on {host!r}, so it needs a token. "
            f"{HOW_TO_SET_A_TOKEN}"
        )


def serve(app: App, host: str, port: int, stop: threading.Event) -> None:
    """Serve until `stop` is set, on any thread. Signals are left to the caller."""
    check_address(app, host)
    config = uvicorn.Config(
        create_app(app),
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        date_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    with _listen(host, port) as listener:
        shown = f"[{host}]" if ":" in host else host
        log.info("The dashboard is at http://%s:%d", shown, listener.getsockname()[1])
        _Server(config, stop).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    listener = health.listen(host, port, "--port")
    # Turn off Nagle's algorithm, which holds a reply's body back until its headers are
    # acknowledged. Accepted connections inherit the option.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: threading.Event) -> None:
        super().__init__(config)
        self._stop = stop

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def main_loop(self) -> None:
        """Sleep until told to stop, where uvicorn's own loop wakes ten times a second."""
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()

        def relay() -> None:
            self._stop.wait()
            if not loop.is_closed():
                loop.call_soon_threadsafe(stopped.set)

        # A daemon, so that it cannot hold up the exit of a process that was interrupted.
        threading.Thread(target=relay, name="fanfold-web-stop", daemon=True).start()
        await stopped.wait()
