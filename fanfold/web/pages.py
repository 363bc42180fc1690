"""The dashboard's pages, and what their forms post to."""

from collections.abc import Mapping
from typing import Any, get_args
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from fanfold import status
from fanfold.app import App
from fanfold.reconcile import differences
from fanfold.status import logs
from fanfold.status.models import RunState
from fanfold.web import actions, forms
from fanfold.web.actions import TheApp
from fanfold.web.forms import Form
from fanfold.web.rendering import page, redirect
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.settings import faults_of

router = APIRouter(include_in_schema=False)
_RECENT_RUNS = 10
_LATEST_LINES = 20


@router.get("/")
def overview(request: Request, app: TheApp) -> Response:
    return page(request, "overview.html", fleet=status.overview(app.store))


@router.get("/jobs")
def jobs(request: Request, app: TheApp, search: str = "", after: str | None = None) -> Response:
    found = status.jobs(app.store, search or None, after)
    return page(request, "jobs.html", jobs=found, search=search)


@router.get("/jobs/{name}")
def job(request: Request, app: TheApp, name: str) -> Response:
    return _job_page(request, app, name, {}, None)


def _job_page(
    request: Request, app: App, name: str, form: Mapping[str, str], refusal: str | None
) -> Response:
    code = app.deployment.jobs.get(name)
    return page(
        request,
        "job.html",
        400 if refusal else 200,
        job=status.job(app.store, name),
        runs=status.runs(app.store, name, limit=_RECENT_RUNS),
        events=status.job_events(app.store, name, limit=_RECENT_RUNS),
        fields=forms.fields_of(code) if code else None,
        form=form,
        refusal=refusal,
    )


@router.post("/jobs/{name}")
def trigger(request: Request, app: TheApp, name: str, form: Form) -> Response:
    asked: dict[str, Any] = {key: form[key] for key in ("key", "limit", "rerun") if key in form}
    # A browser's time fields have no zone. Their labels say UTC.
    asked |= {key: f"{form[key]}Z" for key in ("at", "slot") if key in form}
    try:
        params = forms.params_from(form, app.deployment.jobs.get(name))
        run_id = actions.Trigger(params=params, **asked).start(app, name)
    except ValidationError as error:
        return _job_page(request, app, name, form, f"{faults_of(error)}.")
    except UsageError as error:
        return _job_page(request, app, name, form, str(error))
    return redirect(request, f"/runs/{run_id}")


@router.post("/jobs/{name}/schedule/{action}")
def act_on_schedule(
    request: Request, app: TheApp, name: str, action: actions.ScheduleAction
) -> Response:
    actions.act_on_schedule(app, name, action)
    return redirect(request, f"/jobs/{name}")


@router.get("/runs")
def runs(
    request: Request, app: TheApp, job: str = "", state: str = "", after: int | None = None
) -> Response:
    found = status.runs(app.store, job or None, state or None, after)
    return page(request, "runs.html", runs=found, job=job, state=state, states=get_args(RunState))


@router.get("/runs/{run_id}")
def run(request: Request, app: TheApp, run_id: int) -> Response:
    found = status.run(app.store, run_id)
    return page(
        request,
        "run.html",
        run=found,
        slot=found.scheduled_for.astimezone(ZoneInfo(found.zone)),
        summary=differences.summary(app.store, run_id),
        logs=logs.lines(app.store, run_id, None, _LATEST_LINES),
        timeline=status.timeline(app.store, run_id),
    )


@router.get("/runs/{run_id}/tree")
def branch(
    request: Request, app: TheApp, run_id: int, parent: int | None = None, after: int | None = None
) -> Response:
    shards = status.tree(app.store, run_id, parent, after)
    return page(request, "branch.html", run_id=run_id, parent=parent, shards=shards)


@router.get("/runs/{run_id}/failed-rows")
def failed_rows(request: Request, app: TheApp, run_id: int, after: int | None = None) -> Response:
    rows = status.failed_rows(app.store, run_id, after)
    return page(request, "failed_rows.html", run=status.run(app.store, run_id), rows=rows)


@router.post("/runs/{run_id}/limits")
def set_limits(request: Request, app: TheApp, run_id: int, form: Form) -> Response:
    # Only fields that the user changed are applied. An unchanged one may show the job's limit,
    # which must not be copied to the run.
    names = actions.Limits.model_fields
    asked = {name: form.get(name) for name in names if form.get(name) != form.get(f"was.{name}")}
    actions.Limits.model_validate(asked).apply(app, run_id)
    return redirect(request, f"/runs/{run_id}")


@router.post("/runs/{run_id}/{action}")
def act_on_run(request: Request, app: TheApp, run_id: int, action: actions.RunAction) -> Response:
    actions.act_on_run(app, run_id, action)
    return redirect(request, f"/runs/{run_id}")


@router.get("/workers")
def workers(request: Request, app: TheApp, after: str | None = None) -> Response:
    return page(
        request,
        "workers.html",
        workers=status.workers(app.store, after),
        losses=status.losses(app.store),
    )
