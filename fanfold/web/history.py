"""Who did what: its part of the API, and the pages that list it."""

from fastapi import APIRouter, Request, Response

from fanfold import status
from fanfold.status.models import PAGE, Event, Page
from fanfold.web import api
from fanfold.web.actions import TheApp
from fanfold.web.rendering import page

router = APIRouter(
    prefix="/api", dependencies=api.router.dependencies, responses=api.router.responses
)
pages = APIRouter(include_in_schema=False)


@router.get("/runs/{run_id}/events")
def list_run_events(
    app: TheApp, run_id: int, after: int | None = None, limit: api.Limit = PAGE
) -> Page[Event]:
    """The run's story, newest first."""
    return status.run_events(app.store, run_id, after, limit)


@router.get("/jobs/{name}/events")
def list_job_events(
    app: TheApp, name: str, after: str | None = None, limit: api.Limit = PAGE
) -> Page[Event]:
    """What people did to the job and its runs, newest first."""
    return status.job_events(app.store, name, after, limit)


@pages.get("/runs/{run_id}/events")
def run_events(request: Request, app: TheApp, run_id: int, after: int | None = None) -> Response:
    events = status.run_events(app.store, run_id, after)
    return page(request, "events.html", job=app.get_run(run_id).job, run_id=run_id, events=events)


@pages.get("/jobs/{name}/events")
def job_events(request: Request, app: TheApp, name: str, after: str | None = None) -> Response:
    events = status.job_events(app.store, name, after)
    return page(request, "events.html", job=name, run_id=None, events=events)
