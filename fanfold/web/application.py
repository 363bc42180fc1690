"""Builds the dashboard's ASGI app, and serves it on a port of its own."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from fanfold.app import App
from fanfold.web import api, pages, reconciled, signin
from fanfold.web.guard import Guard, checked_token
from fanfold.web.rendering import problem
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model import limits
from fanfold_shared.model.errors import FanfoldError, Unreachable, UsageError
from fanfold_shared.model.settings import faults_of

BODY_BYTES = 4 * limits.PARAMS_BYTES  # URL encoding can triple the size of the params


def create_app(app: App, token: str | None = None, *, own_auth: bool = False) -> FastAPI:
    """The dashboard and its API, to be served or mounted under any prefix.

    `token` defaults to FANFOLD_WEB_TOKEN. Without one, only this machine is served, unless
    `own_auth` says that the app or proxy around this one checks who calls, and the Host header.
    """
    checked = checked_token(app.deployment.settings.web_token if token is None else token)
    web = FastAPI(
        title="Fanfold",
        version=version("fanfold"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # both of FastAPI's viewers load scripts from another host
        redoc_url=None,
        max_body_size=BODY_BYTES,
        generate_unique_id_function=lambda route: route.name,
    )
    web.state.fanfold, web.state.token = app, checked
    web.add_middleware(Guard, token=checked, own_auth=own_auth)
    for router in (
        api.router,
        api.probes,
        pages.router,
        signin.router,
        reconciled.api,
        reconciled.pages,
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
