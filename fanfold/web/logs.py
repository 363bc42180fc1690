"""A run's logs: their part of the API, their part of the run's page, and a page of their own."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from fanfold import status
from fanfold.status import logs
from fanfold.status.models import PAGE
from fanfold.web import api
from fanfold.web.actions import TheApp
from fanfold.web.rendering import page

router = APIRouter(
    prefix="/api", dependencies=api.router.dependencies, responses=api.router.responses
)
pages = APIRouter(include_in_schema=False)

After = Annotated[int, Query(ge=0, description="The number of the last line that you have.")]
_LINES_A_PAGE = 200


@router.get("/runs/{run_id}/logs")
def list_logs(app: TheApp, run_id: int, after: After = 0, limit: api.Limit = PAGE) -> logs.Logs:
    """What the run's handlers, hooks and calls have logged, oldest first."""
    return logs.lines(app.store, run_id, after, limit)


@pages.get("/runs/{run_id}/logs")
def logs_page(request: Request, app: TheApp, run_id: int, after: int | None = None) -> Response:
    found, run = logs.lines(app.store, run_id, after, _LINES_A_PAGE), status.run(app.store, run_id)
    return page(request, "logs.html", run=run, logs=found, size=_LINES_A_PAGE)
