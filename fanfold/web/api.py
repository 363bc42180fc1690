"""The JSON API, with `/healthz` and `/metrics`."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from fanfold import status
from fanfold.metrics import exposition
from fanfold.scale import replicas
from fanfold.status import models
from fanfold.status.models import LARGEST_PAGE, PAGE
from fanfold.web import actions
from fanfold.web.actions import TheApp
from fanfold_shared.model import actors, typed_json

Limit = Annotated[int, Query(ge=1, le=LARGEST_PAGE)]


class Problem(BaseModel):
    detail: str


class Triggered(models.RunDetail):
    notice: str | None  # why no run was started, if an earlier one has the key


class Scale(BaseModel):
    replicas: int


router = APIRouter(
    prefix="/api",
    # This only describes the token in OpenAPI. `auth.AccessControl` checks it.
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={
        "4XX": {"model": Problem, "description": "The request is wrong, or not allowed."},
        503: {"model": Problem, "description": "The database does not answer."},
    },
)
probes = APIRouter(include_in_schema=False, default_response_class=PlainTextResponse)


@probes.get("/healthz")
async def alive() -> str:
    """Does not check the database, since restarting the dashboard would not mend an outage."""
    return "ok"


@probes.get("/metrics")
def metrics(app: TheApp) -> Response:
    return Response(exposition(app.store), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/scale")
def get_scale(app: TheApp, queue: str | None = None, slots: actions.Count | None = None) -> Scale:
    """How many worker replicas the remaining work calls for, if each has `slots` threads."""
    return Scale(replicas=replicas(app.store, queue, slots))


@router.get("/overview")
def get_overview(app: TheApp) -> models.Overview:
    return status.overview(app.store)


@router.get("/jobs")
def list_jobs(
    app: TheApp, search: str | None = None, after: str | None = None, limit: Limit = PAGE
) -> models.Page[models.JobSummary]:
    return status.jobs(app.store, search, after, limit)


@router.get("/jobs/{name}")
def get_job(app: TheApp, name: str) -> models.JobSummary:
    return status.job(app.store, name)


@router.get("/jobs/{name}/slots")
def get_calendar(app: TheApp, name: str, at: str | None = None) -> models.Calendar:
    """The slots around `at`, which is a day or a time in the job's zone, or else around now."""
    return status.calendar(app.store, name, at, app.deployment.jobs)


async def _params_as_written(request: Request, app: TheApp, name: str) -> Any:
    """FastAPI reads the body's numbers as floats, which would round a Decimal."""
    job = app.deployment.jobs.get(name)
    try:
        params = typed_json.loads(await request.body(), has_model=bool(job))["params"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}  # it has none, or FastAPI refuses the body
    return job.read_params(params, strict=False) if job and isinstance(params, dict) else params


ParamsAsWritten = Annotated[Any, Depends(_params_as_written)]


@router.post("/jobs/{name}/trigger")
def trigger(
    app: TheApp,
    name: str,
    params: ParamsAsWritten,
    body: actions.Trigger | None = None,
    idempotency_key: Annotated[str | None, Header(description="Stands for `key`.")] = None,
) -> Triggered:
    """Hand a run to the fleet. With a `key`, the request is safe to repeat."""
    asked = body or actions.Trigger()
    asked.key = idempotency_key if asked.key is None else asked.key
    asked.params = params
    run = asked.send(app, name)
    return Triggered(**dict(status.run(app.store, run.id)), notice=run.notice)


@router.post("/jobs/{name}/schedule/{action}")
def act_on_schedule(
    app: TheApp, name: str, action: actions.ScheduleAction, body: actions.Noted | None = None
) -> models.JobSummary:
    """Pause or resume the job's schedule. Its runs are left alone."""
    with actors.noting(body.note if body else None):
        actions.act_on_schedule(app, name, action)
    return status.job(app.store, name)


@router.get("/runs")
def list_runs(
    app: TheApp,
    job: str | None = None,
    state: models.RunState | None = None,
    after: int | None = None,
    before: int | None = None,
    first: Annotated[str | None, Query(alias="from")] = None,
    last: Annotated[str | None, Query(alias="to")] = None,
    limit: Limit = PAGE,
) -> models.TwoWayPage[models.RunSummary]:
    """Newest first. `from` and `to` are days or times, in the job's zone or else in UTC."""
    return status.runs(app.store, job, state, after, limit, before=before, first=first, last=last)


@router.get("/runs/{run_id}")
def get_run(app: TheApp, run_id: int) -> models.RunDetail:
    return status.run(app.store, run_id)


@router.get("/runs/{run_id}/tree")
def get_tree(
    app: TheApp,
    run_id: int,
    parent: int | None = None,
    after: int | None = None,
    limit: Limit = PAGE,
) -> models.Page[models.Shard]:
    """One level of the dispatch tree: the children of the shard `parent`, or else the top."""
    return status.tree(app.store, run_id, parent, after, limit)


@router.get("/runs/{run_id}/timeline")
def get_timeline(app: TheApp, run_id: int) -> models.Timeline:
    return status.timeline(app.store, run_id)


@router.get("/runs/{run_id}/pace")
def get_pace(app: TheApp, run_id: int) -> models.Pace:
    """Its rate and threads over time, beside its limits."""
    return status.pace(app.store, run_id)


@router.get("/runs/{run_id}/failed-rows")
def list_failed_rows(
    app: TheApp, run_id: int, after: int | None = None, limit: Limit = PAGE
) -> models.Page[models.FailedRow]:
    return status.failed_rows(app.store, run_id, after, limit)


@router.post("/runs/{run_id}/limits")
def set_limits(app: TheApp, run_id: int, body: actions.Limits) -> models.RunDetail:
    body.apply(app, run_id)
    return status.run(app.store, run_id)


@router.post("/runs/{run_id}/{action}")
def act_on_run(
    app: TheApp, run_id: int, action: actions.RunAction, body: actions.Noted | None = None
) -> models.RunDetail:
    """Pause, resume, cancel or retry."""
    with actors.noting(body.note if body else None):
        actions.act_on_run(app, run_id, action)
    return status.run(app.store, run_id)


@router.get("/workers")
def list_workers(
    app: TheApp, after: str | None = None, limit: Limit = PAGE
) -> models.Page[models.Worker]:
    return status.workers(app.store, after, limit)
