"""The dashboard's pages, and what their forms post to."""

from collections.abc import Mapping
from typing import Annotated, get_args

from fastapi import APIRouter, Query, Request, Response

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
from fanfold_shared.store import registry
from fanfold_shared.store.scheduling import job_schedule

router = APIRouter(include_in_schema=False)
_RECENT_RUNS = 10
_LATEST_LINES = 20
_SUGGESTED_NAMES = 200


@router.get("/")
def overview(request: Request, app: TheApp) -> Response:
    return page(request, "overview.html", fleet=status.overview(app.store))


@router.get("/jobs")
def jobs(request: Request, app: TheApp, search: str = "", after: str | None = None) -> Response:
    found = status.jobs(app.store, search or None, after)
    return page(request, "jobs.html", jobs=found, search=search)


@router.get("/jobs/{name}")
def job(request: Request, app: TheApp, name: str, at: str = "") -> Response:
    return _job_page(request, app, name, at=at)


def _job_page(
    request: Request,
    app: App,
    name: str,
    form: Mapping[str, str] | None = None,
    faults: Mapping[str, str] | None = None,
    *,
    at: str = "",
    asks_if_extra: bool = False,
) -> Response:
    """With the trigger form as it was filled in, and what is wrong with each of its fields."""
    found, code, refusal = status.job(app.store, name), app.deployment.jobs, None
    try:
        calendar = status.calendar(app.store, name, at, code) if found.schedule else None
    except UsageError as error:
        calendar, refusal = status.calendar(app.store, name, code=code), str(error)
    return page(
        request,
        "job.html",
        400 if faults else 200,
        job=found,
        calendar=calendar,
        at=at,
        runs=status.runs(app.store, name, limit=_RECENT_RUNS),
        events=status.job_events(app.store, name, limit=_RECENT_RUNS),
        fields=forms.fields_of(code[name]) if name in code else None,
        form=form or {},
        faults=faults or {},
        asks_if_extra=asks_if_extra,
        refusal=refusal,
    )


def asked_by(form: Mapping[str, str], app: App, name: str) -> actions.Trigger:
    zone = job_schedule.zone_of(job_schedule.head_of(app.store, app.job_row(name)))
    return actions.Trigger.from_form(form, app.deployment.jobs.get(name), zone)


def refuse_form(
    request: Request, app: App, name: str, form: Mapping[str, str], error: UsageError
) -> Response:
    faults = error.faults if isinstance(error, forms.WrongFields) else {"": str(error)}
    at = "" if "slot" in faults else form.get("slot", "")
    return _job_page(request, app, name, form, faults, at=at)


@router.post("/jobs/{name}")
def trigger(request: Request, app: TheApp, name: str, form: Form) -> Response:
    is_scheduled = registry.settings_of(app.job_row(name)).schedule
    try:
        asked = asked_by(form, app, name)
        if is_scheduled and not (asked.slot or asked.rerun or "extra" in form):
            return _job_page(request, app, name, form, asks_if_extra=True)
        return redirect(request, f"/runs/{asked.start(app, name)}")
    except UsageError as error:
        return refuse_form(request, app, name, form, error)


@router.post("/jobs/{name}/schedule/{action}")
def act_on_schedule(
    request: Request, app: TheApp, name: str, action: actions.ScheduleAction
) -> Response:
    actions.act_on_schedule(app, name, action)
    return redirect(request, f"/jobs/{name}")


@router.get("/runs")
def runs(
    request: Request,
    app: TheApp,
    job: str = "",
    state: str = "",
    first: Annotated[str, Query(alias="from")] = "",
    last: Annotated[str, Query(alias="to")] = "",
    after: int | None = None,
    before: int | None = None,
) -> Response:
    filters = {"job": job.strip(), "state": state, "from": first, "to": last}
    found, refusal = None, None
    try:
        found = status.runs(
            app.store, job.strip(), state, after, before=before, first=first, last=last
        )
    except UsageError as error:
        refusal = str(error)
    return page(
        request,
        "runs.html",
        404 if refusal else 200,
        runs=found,
        filters={name: value for name, value in filters.items() if value},
        states=get_args(RunState),
        names=sorted(app.deployment.jobs)[:_SUGGESTED_NAMES],
        refusal=refusal,
    )


@router.get("/runs/{run_id}")
def run(request: Request, app: TheApp, run_id: int) -> Response:
    found = status.run(app.store, run_id)
    return page(
        request,
        "run.html",
        run=found,
        pace=status.pace(app.store, run_id),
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
